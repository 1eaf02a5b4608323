import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mkcf
from tests.helpers import blobs, run

HEADER = "id\tcluster\tconfidence\n"


def write_labels(ids):
    rows = (f"{name}\t{label}\t1\n" for name, label in zip(ids, "0011", strict=True))
    Path("labels.tsv").write_text(HEADER + "".join(rows))


def accuracy(truth, *options):
    done = run("evaluate", "labels.tsv", "-", "--json", *options, input=truth)
    return json.loads(done.stdout)["acc"], done.stderr


def test_rows_are_joined_on_id():
    write_labels("abcd")
    assert accuracy("id,label\nd,x\na,y\nextra,z\nc,x\nb,y\n")[0] == 1


def test_rows_without_ids_are_paired_in_order():
    write_labels("abcd")
    assert accuracy("5\n5\n5\n7\n")[0] == 0.75


def test_samples_without_a_true_label_are_counted():
    write_labels("abcd")
    score, message = accuracy("id,label\na,x\nb,x\nc,NA\n")
    assert score == 1
    assert "2 of the 4 samples" in message


@pytest.mark.parametrize(
    ("ids", "truth", "words"),
    [
        ("abcd", "1\n1\n2\n", "has 4 labels but"),
        ("abcd", "id,label\ne,x\nf,x\ng,y\nh,y\n", "share no id"),
        ("abcd", "id,label\na,x\na,x\nc,y\nd,y\n", "more than once"),
        ("0123", "id,label\n1,x\n2,x\n3,y\n4,y\n", "numbers its samples from 0"),
    ],
)
def test_a_doubtful_pairing_is_refused(ids, truth, words):
    write_labels(ids)
    Path("truth.csv").write_text(truth)
    with pytest.raises(mkcf.InputError, match=words):
        mkcf.evaluate("labels.tsv", "truth.csv")
    if truth.startswith("id"):
        assert mkcf.evaluate("labels.tsv", "truth.csv", id_column="none")["acc"] == 1


def test_a_sweep_gets_a_row_for_each_of_its_results():
    points, truth = blobs(80)
    np.save("truth.npy", truth)
    mkcf.sweep(mkcf.build_kernels(points), [2, 4, 10], "sweep")
    mkcf.cluster("kernels.zarr", 4, "sweep/a-stranger-k4")
    Path("sweep/a-stranger-k4/labels.tsv").unlink()
    header, *rows = map(str.split, run("evaluate", "sweep", "truth.npy").stdout.splitlines())
    assert header == ["clusters", "acc", "nmi", "nmi_max", "ari", "purity"]
    assert [row[0] for row in rows] == ["2", "4", "10"]
    for clusters, *row in rows:
        alone = mkcf.evaluate(f"sweep/smkcf-k{clusters}", truth)
        assert row == [f"{score:.4f}" for score in alone.values()]
    assert mkcf.evaluate("sweep", truth)["ari"][1] == 1


def test_results_and_predictions_in_memory_are_joined_on_id():
    truth = np.arange(40) // 20
    points = np.random.default_rng(0).random((40, 2)) + 9 * truth[:, None]
    Path("x.csv").write_text(
        "id,x,y\n" + "".join(f"s{i},{x},{y}\n" for i, (x, y) in enumerate(points))
    )
    Path("y.csv").write_text(
        "id,label\n" + "".join(f"s{i},{truth[i]}\n" for i in range(39, -1, -1))
    )
    result = mkcf.cluster(mkcf.build_kernels("x.csv"), 2)
    assert mkcf.evaluate(result, "y.csv")["acc"] == 1
    assert mkcf.evaluate(mkcf.predict(result, "x.csv"), "y.csv")["acc"] == 1
    shutil.rmtree("kernels.zarr")
    assert mkcf.evaluate(result, truth)["acc"] == 1
    with pytest.raises(mkcf.InputError, match="pass the result's labels"):
        mkcf.evaluate(result, "y.csv")


@pytest.mark.parametrize("truth", [["a", "a", "b", None], np.array([1, 1, 2, np.nan])])
def test_labels_in_memory_may_have_gaps(truth):
    assert mkcf.evaluate([0, 0, 1, 0], truth)["purity"] == 1
    with pytest.raises(mkcf.InputError, match="one label for each sample"):
        mkcf.evaluate(np.eye(4), truth)


def test_each_sample_in_no_cluster_counts_as_a_cluster_of_its_own():
    Path("labels.tsv").write_text(HEADER + "a\t0\t1\nb\t0\t1\nc\t-1\t0\nd\t-1\t0\n")
    score, message = accuracy("id,label\na,x\nb,x\nc,y\nd,y\n")
    assert score == 0.75
    assert "2 of the 4 samples are in no cluster" in message
    for labels in ([0, 0, -1, -1], np.array([0, 0, -1, -1])):
        assert mkcf.evaluate(labels, [5, 5, 6, 7])["ari"] == 1
