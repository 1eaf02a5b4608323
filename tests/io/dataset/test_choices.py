from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import mkcf
from tests.helpers import blobs, read_tsv, run
from tests.io.dataset.common import assembled, lines, table, values

KEPT = [True, False, True, True, False]


@pytest.fixture(autouse=True)
def _data():
    table("x.csv", "abcde", "wxyz")


def reversed_anndata():
    obs = pd.DataFrame({"pass_qc": KEPT}, list("abcde"))[::-1]
    anndata.AnnData(obs=obs).write_h5ad("qc.h5ad")
    return "qc.h5ad::obs/pass_qc"


def with_columns():
    frame = pd.DataFrame({"depth": range(5), "ok": KEPT}, list("abcde"))[::-1]
    frame.to_csv("qc.csv", index_label="id")
    return "qc.csv::ok"


@pytest.mark.parametrize(
    "choice",
    [
        lambda: lines("names", "d", "", "a", "c", "a"),
        lambda: lines("words", *KEPT),
        lambda: lines("digits", "keep", *map(int, KEPT)),
        lambda: np.save("mask.npy", KEPT) or "mask.npy",
        lambda: np.save("names.npy", list("acd")) or "names.npy",
        reversed_anndata,
        with_columns,
    ],
)
def test_every_form_of_a_choice_keeps_the_same_samples(choice):
    found = assembled("x.csv", keep_samples=choice())
    assert (found.ids, found.warnings) == (list("acd"), "")
    assert_array_equal(found.views[0], values("acd", "wxyz"))


@pytest.mark.parametrize(("option", "known"), [("keep_samples", "ab"), ("keep_features", "xy")])
def test_unknown_names_are_counted_and_none_found_is_an_error(option, known):
    found = assembled("x.csv", **{option: lines("some", *known, "p", "q", "r")})
    assert "3 of its 5 names are not among" in found.warnings
    with pytest.raises(mkcf.InputError, match="names none of the"):
        assembled("x.csv", **{option: lines("none", "p", "q")})
    with pytest.raises(mkcf.InputError, match="is empty"):
        assembled("x.csv", **{option: lines("empty")})


def test_a_mask_of_another_length_is_refused():
    with pytest.raises(mkcf.InputError, match="has 4 values for 5 samples"):
        assembled("x.csv", keep_samples=lines("mask", *KEPT[:4]))
    with pytest.raises(mkcf.InputError, match="match the features of no input"):
        assembled("x.csv", keep_features=lines("mask", *KEPT))


def test_a_view_that_a_list_of_features_does_not_concern_stays_whole():
    found = assembled("x.csv", table("y.csv", "abcde", "uv"), keep_features=lines("list", "z", "w"))
    assert_array_equal(np.hstack(found.views), values("abcde", "wzuv"))
    assert "says nothing of y.csv" in found.warnings


def test_batches_are_matched_by_id_and_only_kept_samples_need_one():
    batch = lines("batches.csv", "id,batch", "e,late", "d,late", "b,early", "a,early")
    with pytest.raises(mkcf.InputError, match="no batch for 1 samples, such as 'c'"):
        assembled("x.csv", batch=batch)
    batches = assembled("x.csv", batch=batch, keep_samples=lines("keep", *"abde")).dataset.batches
    assert [batches.names[code] for code in batches.codes] == ["early", "early", "late", "late"]


def test_batches_of_one_sample_are_refused_by_a_build_but_not_by_predict():
    points, names = blobs()[0], np.array(list("abcd"))
    np.save("each.npy", np.arange(200))
    with pytest.raises(mkcf.InputError, match="200 batches for 200 samples"):
        mkcf.build_kernels(points, batch="each.npy")
    store = mkcf.build_kernels(points, batch=lines("old", *np.tile(names, 50)))
    result = mkcf.cluster(store, 4)
    np.save("new.npy", names)
    assert_array_equal(mkcf.predict(result, points[:4], batch="new.npy").labels, result.labels[:4])


@pytest.mark.parametrize("ids", [None, [f"=cell\\{row}" for row in range(200)]])
def test_one_cluster_is_clustered_again_through_a_pipe(ids):
    """Samples without ids go by their row numbers, and others as labels.tsv escapes them."""
    np.savez("data.npz", X=blobs()[0], **{"ids": ids} if ids else {})
    mkcf.cluster(mkcf.build_kernels("data.npz"), 4, "all")
    labels = read_tsv("all/labels.tsv")
    chosen = [name for name, c in zip(labels["id"], labels["cluster"], strict=True) if c == "3"]
    run("build-kernels", "data.npz", "--keep-samples", "-", "-o", "three", input="\n".join(chosen))
    mkcf.cluster("three", 2, "again")
    assert read_tsv(Path("again/labels.tsv"))["id"] == chosen
