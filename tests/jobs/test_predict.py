import os
import re
import shutil
from pathlib import Path

import anndata
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array, csc_array, csr_array, random_array, save_npz
from scipy.spatial.distance import cdist

import mkcf
from benchmarks.datasets import load
from mkcf.core import voting
from mkcf.core.metrics import contingency, scores
from tests.helpers import blobs, needs_data, read_tsv, refused, run, squared_distances, write_zarr
from tests.io.dataset.common import Said

OLD = 200
POINTS, TRUTH = blobs(260)
DISTANCES = squared_distances(POINTS)
KERNEL = np.exp(-DISTANCES / 40)


def fit(inputs, clusters=4, method="smkcf", kernels=(), **building):
    store = mkcf.build_kernels(inputs, force=True, **building)
    return mkcf.cluster(store, clusters, "fit", method=method, kernels=kernels)


def joint_accuracy(result, prediction):
    return scores(np.concatenate([result.labels, prediction.labels]), TRUTH)["acc"]


def assert_same(one, other):
    np.testing.assert_array_equal(one.labels, other.labels)
    np.testing.assert_allclose(one.confidence, other.confidence, atol=1e-5)


def write_csv(path, points, names, ids=None):
    ids = ids or [f"s{row}" for row in range(len(points))]
    rows = [["id", *names], *([name, *row] for name, row in zip(ids, points.tolist(), strict=True))]
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


@needs_data
def test_held_out_usps_digits_are_labelled_as_well_as_the_fitted_ones():
    (digits,), truth = load("usps")
    result = fit(digits[:7500], 10)
    digit_of = linear_sum_assignment(-contingency(result.labels, truth[:7500]).toarray())[1]
    prediction, codes = mkcf.predict("fit", digits[7500:]), np.unique(truth, return_inverse=True)[1]
    right = digit_of[prediction.labels] == codes[7500:]
    assert len(right) == 1798
    assert abs(right.mean() - np.mean(digit_of[result.labels] == codes[:7500])) < 0.02
    assert prediction.confidence[~right].mean() < prediction.confidence[right].mean() - 0.2
    noise = np.random.default_rng(0).uniform(-1, 1, (50, 256))
    assert mkcf.predict("fit", noise).confidence.max() < 0.2


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("method", ["smkcf", "asnmf-srp", "nmf", "rnmf", "gnmf"])
def test_new_samples_join_their_neighbours_under_every_method(method, preset):
    points = POINTS - POINTS.min()
    result = fit(points[:OLD], method=method, preset=preset)
    assert joint_accuracy(result, mkcf.predict("fit", points[OLD:])) >= (
        scores(result.labels, TRUTH[:OLD])["acc"] - 0.02
    )


def test_the_vote_is_that_of_a_plain_twin():
    """The paper's kernels on raw features: both rankings, with clusters that overlap."""
    points = np.random.default_rng(0).random((260, 5)) * 8
    result = fit(points[:OLD], preset="paper", scale="none", kernels=["X@poly2", "X@gauss1"])
    spread = squared_distances(points[:OLD]).mean()
    kernels = {
        "X@poly2": (1 + points[OLD:] @ points[:OLD].T) ** 2,
        "X@gauss1": np.exp(-squared_distances(points)[OLD:, :OLD] / (2 * spread)),
    }
    votes = 0
    for name, kernel in kernels.items():
        kept = np.where(kernel >= np.sort(kernel)[:, [-10]], kernel, 0)
        shares = kept / kept.sum(axis=1, keepdims=True)
        votes += result.run["kernel_weights"][name] * shares @ np.eye(4)[result.labels]
    prediction = mkcf.predict(result, points[OLD:])
    assert votes.max(axis=1).min() < 0.6
    np.testing.assert_array_equal(prediction.labels, votes.argmax(axis=1))
    assert (prediction.confidence <= votes.max(axis=1) + 1e-6).all()


@pytest.mark.parametrize("scale", ["none", "unit", "standard", "minmax", "tfidf", "counts"])
@pytest.mark.parametrize("fitted_form", [np.asarray, csr_array])
@pytest.mark.parametrize("density", [0.03, 0.4])
def test_the_form_of_new_samples_makes_no_difference(scale, fitted_form, density):
    counts = np.ceil(9 * random_array((260, 150), density=density, rng=0).toarray())
    counts[-1] = 1  # far denser than anything that was fitted
    result = fit(fitted_form(counts[:OLD]), scale=scale)
    dense = mkcf.predict(result, counts[OLD:])
    assert_same(dense, mkcf.predict(result, csc_array(counts[OLD:]), threads=1))
    # Alone, a sample can only be scaled by what the store holds.
    alone = mkcf.predict(result, counts[OLD + 7 : OLD + 8])
    assert (alone.labels[0], alone.confidence[0]) == pytest.approx(
        (dense.labels[7], dense.confidence[7]), abs=1e-5
    )
    assert np.mean(mkcf.predict(result, counts[:OLD]).labels == result.labels) > 0.8


def test_views_are_matched_by_name_or_else_in_order():
    views = {"a": POINTS[:, :4], "b": 100 * POINTS[:, 4:]}
    np.savez("old.npz", **{name: view[:OLD] for name, view in views.items()})
    np.savez("new.npz", **{name: view[OLD:] for name, view in views.items()})
    result = fit("old.npz")
    by_name = mkcf.predict(result, ["new.npz::b", "new.npz::a"])
    assert joint_accuracy(result, by_name) > 0.98
    assert_same(by_name, mkcf.predict(result, [view[OLD:] for view in views.values()]))
    with pytest.raises(mkcf.InputError, match=r"2 arrays \(a, b\), but the input has 1 array"):
        mkcf.predict(result, views["a"][OLD:])  # as wide as both
    assert len(mkcf.predict(fit("old.npz", kernels="b"), "new.npz::b").labels) == 60


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize(("role", "matrix"), [("kernel", KERNEL), ("distance", DISTANCES)])
def test_blocks_of_kernels_and_distances(role, matrix, preset):
    result = fit(matrix[:OLD, :OLD], role=role, preset=preset)
    prediction = mkcf.predict(result, matrix[OLD:, :OLD])
    assert joint_accuracy(result, prediction) > 0.98
    assert_same(prediction, mkcf.predict(result, coo_array(matrix[OLD:, :OLD])))
    with pytest.raises(mkcf.InputError, match="a column for each of the 200 old ones"):
        mkcf.predict(result, matrix[:OLD, OLD:])


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_a_block_has_no_diagonal_to_pass_over(form):
    result = fit(KERNEL[:OLD, :OLD])
    np.testing.assert_array_equal(mkcf.predict(result, form(np.eye(OLD))).labels, result.labels)


def test_a_stack_of_blocks_in_either_order_of_axes():
    noise = np.exp(-squared_distances(np.random.default_rng(1).standard_normal((260, 8))) / 16)
    stack = np.stack([noise, KERNEL])
    result = fit(stack[:, :OLD, :OLD])
    first = mkcf.predict(result, stack[:, OLD:, :OLD])
    assert joint_accuracy(result, first) > 0.98
    write_zarr("new.zarr", (16, 64, 2), K=stack[:, OLD:, :OLD].transpose(1, 2, 0))
    assert_same(first, mkcf.predict(result, "new.zarr"))


def test_a_blocks_named_columns_are_matched_to_the_old_samples():
    ids = [f"s{row}" for row in range(OLD)]
    result = fit(write_csv("old.csv", KERNEL[:OLD, :OLD], ids))

    def check(names, columns=slice(OLD)):
        return mkcf.predict("fit", write_csv("new.csv", KERNEL[OLD:, columns], names))

    assert joint_accuracy(result, check(ids)) == 1
    assert_same(check(ids), check([f"V{column}" for column in range(OLD)]))
    assert_same(check(ids), check(ids[::-1], slice(OLD - 1, None, -1)))
    with pytest.raises(mkcf.InputError, match="no column for 1 of the old samples, such as 's0'"):
        check(["other", *ids[1:]])


def write_edges(path, edges):
    Path(path).write_text("".join("\t".join(map(str, edge)) + "\n" for edge in edges))
    return path


def fit_edges(matrix, role, is_edge):
    edges = ((f"s{i}", f"s{j}", matrix[i, j]) for i, j in np.argwhere(is_edge[:OLD, :OLD]))
    write_edges("old.txt", ([f"s{row}"] for row in range(OLD)))
    return fit(write_edges("old.tsv", edges), role=role, layout="edges", ids="old.txt")


@pytest.mark.parametrize(("role", "matrix"), [("kernel", KERNEL), ("distance", DISTANCES)])
def test_hits_give_what_their_block_gives(role, matrix):
    """They come in any order and either way round, some twice, among pairs that are no hits."""
    result, rng = fit_edges(matrix, role, KERNEL > 0.5), np.random.default_rng(0)
    block = np.where(KERNEL > 0.5, matrix, 0)[OLD:, :OLD]
    worse = 0.9 if role == "kernel" else 1.1
    hits = [(f"n{i}", f"s{j}", block[i, j]) for i, j in np.argwhere(block)]
    hits += [(old, new, worse * value) for new, old, value in hits[::3]]
    hits = [(b, a, value) if rng.random() < 0.5 else (a, b, value) for a, b, value in hits]
    hits += [("s0", "s1", 0.7), ("n0", "n1", 0.7), ("n2", "n2", 1)]
    write_edges("hits.tsv", rng.permutation(hits))
    write_edges("new.txt", ([f"n{row}"] for row in range(60)))
    found = mkcf.predict(result, "hits.tsv", layout="edges", ids="new.txt")
    assert joint_accuracy(result, found) > 0.98
    assert_same(found, mkcf.predict(result, csr_array(block)))
    unlisted = mkcf.predict(result, "hits.tsv", layout="edges")
    assert len(unlisted.ids) > 55
    np.testing.assert_array_equal(unlisted.labels, found.labels[[int(n[1:]) for n in unlisted.ids]])


def test_a_sample_without_a_hit_is_in_no_cluster():
    result = fit_edges(DISTANCES, "distance", KERNEL > 0.5)
    hits = [("copy", "s7", "x", 0), ("alone", "alone", "x", 0), ("a", "b", "x", 1)]
    write_edges("hits.tsv", hits)
    write_edges("new.txt", zip(["silent", "copy", "alone", "a", "b"]))
    call = "predict", "fit", "hits.tsv", "--layout", "edges", "--value-column", 4, "-o", "out.tsv"
    assert "4 of 5 samples have no neighbour" in run(*call, "--ids", "new.txt").stderr
    assert read_tsv("out.tsv")["cluster"] == ["-1", str(result.labels[7]), "-1", "-1", "-1"]
    options = {"layout": "edges", "value_column": "4"}
    write_edges("some.txt", zip(["copy", "alone"]))
    assert mkcf.predict("fit", "hits.tsv", keep_samples="some.txt", **options).ids == [
        "copy",
        "alone",
    ]
    with pytest.raises(mkcf.InputError, match="a hit of 'a', which neither"):
        mkcf.predict("fit", "hits.tsv", ids="some.txt", **options)
    with pytest.raises(mkcf.InputError, match="no sample is new"):
        mkcf.predict("fit", "old.tsv", layout="edges")
    said = Said()
    mkcf.predict("fit", write_edges("other.tsv", hits[1:]), reporter=said, **options)
    assert "written alike" in said.warnings
    with pytest.raises(mkcf.InputError, match="built from features"):
        mkcf.predict(fit(POINTS), "hits.tsv", **options)


def test_unsure_samples_are_left_out_and_keep_their_confidence():
    result, new = fit(POINTS[:OLD]), np.vstack([POINTS[OLD:], POINTS[:5] + 100])
    plain, strict = mkcf.predict(result, new), mkcf.predict(result, new, min_confidence=0.25)
    np.testing.assert_array_equal(strict.labels, [*plain.labels[:-5], *[-1] * 5])
    np.testing.assert_array_equal(strict.confidence, plain.confidence)
    with pytest.raises(mkcf.UsageError, match="from 0 to 1"):
        mkcf.predict(result, new, min_confidence=25)


@pytest.mark.parametrize("form", ["euclidean", "cosine", "distance", "kernel"])
def test_a_new_sample_joins_its_nearest_old_one_within_the_threshold(form):
    points = np.random.default_rng(0).normal(1, 3, (260, 3))
    distances = cdist(points, points[:OLD], "cosine" if form == "cosine" else "euclidean")
    limit = np.median(distances[OLD:].min(axis=1))
    data = {"distance": distances, "kernel": 100 - distances}.get(form, points)
    options = {"metric": form, "scale": "none"} if data is points else {"role": form}
    store = mkcf.build_kernels(data[:OLD], **options)
    result = mkcf.cluster(store, threshold=100 - limit if form == "kernel" else limit)
    nearest = result.labels[distances[OLD:].argmin(axis=1)]
    expected = np.where(distances[OLD:].min(axis=1) <= limit, nearest, -1)
    found = mkcf.predict(result, data[OLD:])
    np.testing.assert_array_equal(found.labels, expected)
    np.testing.assert_array_equal(found.confidence > 0, expected >= 0)


def test_a_value_at_the_threshold_is_within_it():
    kernel = np.kron(np.eye(2), np.full((3, 3), 0.9)).astype(np.float32)
    np.fill_diagonal(kernel, 1)
    result = mkcf.cluster(mkcf.build_kernels(kernel), threshold=0.7)
    block = np.float32([[0.7], [0.699]]) * np.eye(6, dtype=np.float32)[5]
    assert mkcf.predict(result, block).labels.tolist() == [result.labels[5], -1]


def test_a_sample_among_those_in_no_cluster_is_in_none():
    points = np.vstack([POINTS[:OLD], 200 + POINTS[:5] / 10])
    result = mkcf.cluster(mkcf.build_kernels(points, scale="none"), "auto", min_size=10)
    assert result.labels[OLD:].tolist() == [-1] * 5
    np.testing.assert_array_equal(mkcf.predict(result, points + 0.01).labels, result.labels)


def test_the_winners_are_those_of_a_plain_count_among_any_number_of_clusters():
    rng = np.random.default_rng(0)
    choices = rng.choice(np.array([-1, 0, 1, 2**31 - 1], np.int32), (300, 9))
    shares = rng.random(choices.shape)
    rows = zip(choices, shares, strict=True)
    expected = [max(own, key=lambda choice: part[own == choice].sum()) for own, part in rows]
    np.testing.assert_array_equal(voting.winners(choices, shares), expected)


def with_gaps(view, absent, square=False):
    view = view.copy()
    view[absent] = np.nan
    if square:
        view[:, absent] = np.nan
    return view


def test_a_sample_is_judged_by_the_views_that_it_has():
    views, turn = {"a": POINTS, "b": np.hstack([POINTS, -POINTS[:, :1]])}, np.arange(260) % 3
    gaps = [with_gaps(view, turn == number) for number, view in enumerate(views.values())]
    np.savez("old.npz", a=gaps[0][:OLD], b=gaps[1][:OLD])
    result = fit("old.npz", missing="skip")
    both = mkcf.predict(result, [view[OLD:] for view in gaps], missing="skip")
    assert joint_accuracy(result, both) == 1
    assert np.median(both.confidence[turn[OLD:] != 2]) > 0.9
    said = Said()
    alone = mkcf.predict(result, views["b"][OLD:], reporter=said)  # known by its width
    assert "judged by b alone" in said.warnings
    np.testing.assert_allclose(*(one.confidence[turn[OLD:] == 0] for one in (alone, both)))
    nothing = np.full((60, 8), np.nan)
    assert_same(alone, mkcf.predict(result, [nothing, views["b"][OLD:]], missing="skip"))


def test_a_block_may_have_columns_for_old_samples_that_its_kernel_lacked():
    absent = np.arange(OLD) % 3 == 0
    result = fit([with_gaps(KERNEL[:OLD, :OLD], absent, True), KERNEL[:OLD, :OLD]], missing="skip")
    block = KERNEL[OLD:, :OLD]
    full = mkcf.predict(result, [block, block])
    assert joint_accuracy(result, full) == 1
    assert_same(full, mkcf.predict(result, [block[:, ~absent], block]))


def test_a_block_and_features_vote_together():
    result = fit([KERNEL[:OLD, :OLD], POINTS[:OLD]], with_features=True)
    said = Said()
    prediction = mkcf.predict(result, [KERNEL[OLD:, :OLD], POINTS[OLD:]], reporter=said)
    assert (joint_accuracy(result, prediction), said.warnings) == (1, "")
    np.savez("new.npz", X1=POINTS[OLD:])
    assert joint_accuracy(result, mkcf.predict(result, "new.npz")) == 1


def test_a_few_missing_counts_are_zeros():
    counts, genes = np.random.default_rng(0).poisson(1, (260, 30)), [f"g{j}" for j in range(30)]
    fit(write_csv("old.csv", counts[:OLD], genes), scale="counts")
    said, new = Said(), counts[OLD:]
    found = mkcf.predict("fit", write_csv("new.csv", new[:, 3:], genes[3:]), reporter=said)
    assert "lacks 3 of the 30 features" in said.warnings
    assert_same(found, mkcf.predict("fit", new * (np.arange(30) >= 3)))
    anndata.AnnData(csr_array(new[:, 3:]), var={"var_names": genes[3:]}).write_h5ad("new.h5ad")
    assert_same(found, mkcf.predict("fit", "new.h5ad"))
    with pytest.raises(mkcf.InputError, match="lacks 4 of the 30 features"):
        mkcf.predict("fit", write_csv("new.csv", new[:, 4:], genes[4:]))


def test_features_are_matched_by_name():
    names, order = [f"gene{j}" for j in range(8)], np.random.default_rng(0).permutation(8)
    fit(write_csv("old.csv", POINTS[:OLD], names))
    plain = mkcf.predict("fit", write_csv("plain.csv", POINTS[OLD:], names))
    shuffled = np.column_stack([100 * POINTS[OLD:, 0], POINTS[OLD:, order]])
    write_csv("shuffled.csv", shuffled, ["other", *np.array(names)[order]])
    assert_same(plain, mkcf.predict("fit", "shuffled.csv"))
    assert_same(plain, mkcf.predict("fit", POINTS[OLD:]))
    with pytest.raises(mkcf.InputError, match=r"lacks 1 of the 8 features .*'gene7'"):
        mkcf.predict("fit", write_csv("renamed.csv", POINTS[OLD:], [*names[:7], "other"]))
    with pytest.raises(mkcf.InputError, match="'gene0' names more than one feature"):
        mkcf.predict("fit", write_csv("twice.csv", shuffled, ["gene0", *names]))
    with pytest.raises(mkcf.InputError, match=r"has 7 features, but old in .* has 8"):
        mkcf.predict("fit", POINTS[OLD:, :7])


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("role", ["features", "kernel", "distance"])
def test_a_sample_far_from_everything_has_a_low_confidence(role, preset):
    points = np.vstack([POINTS, 10 * POINTS[:3], 1e30 * POINTS[:1]])
    distances = squared_distances(points)[:, :OLD]
    data = {"features": points, "kernel": np.exp(-distances / 40), "distance": distances}[role]
    result = fit(data[:OLD], role=role, preset=preset, scale="none")
    confidence = mkcf.predict(result, data[OLD:]).confidence
    assert np.median(confidence[:-4]) > 0.9
    assert confidence[-4:].max() < 0.05


@pytest.mark.parametrize("features", [8, 300])
def test_a_sample_beside_many_duplicates_is_not_far(features):
    points = blobs(200, features)[0]
    result = fit(np.vstack([points, np.tile(points[0], (40, 1))]))
    assert mkcf.predict(result, points[0] + [[0], [1e-3]]).confidence.min() > 0.9


def test_the_command_prints_or_writes_a_table_of_labels():
    names = [f"gene{j}" for j in range(8)]
    fit(write_csv("old.csv", POINTS[:OLD], names))
    write_csv("new.csv", np.vstack([POINTS[:2], 50 * POINTS[:1]]), names, ["a", "=b", "c"])
    done = run("predict", "fit", "new.csv")
    assert "1 of 3 samples lie far from all the old ones" in done.stderr
    for _ in range(2):  # its own table may be replaced
        mkcf.predict("fit", "new.csv", "out.tsv")
    assert Path("out.tsv").read_text() == done.stdout
    table = read_tsv("out.tsv")
    assert (list(table), table["id"]) == (["id", "cluster", "confidence"], ["a", "\\=b", "c"])
    assert table["cluster"][:2] == read_tsv("fit/labels.tsv")["cluster"][:2]


def test_the_output_never_replaces_anything_else():
    fit(POINTS[:OLD, :2])
    Path("notes.txt").write_text("mine")
    mkcf.predict("fit", POINTS[OLD:, :2], "new.tsv")  # its two columns pass for features
    os.link("new.tsv", "alias.tsv")
    causes = {"notes.txt": "is not an", "alias.tsv": "is an input", "fit/labels.tsv": "a result"}
    for output, cause in causes.items():
        before = Path(output).read_bytes()
        with pytest.raises(mkcf.InputError, match=cause):
            mkcf.predict("fit", "new.tsv", output)
        assert Path(output).read_bytes() == before


def test_the_store_is_found_after_a_move_and_checked():
    Path("a").mkdir()
    mkcf.cluster(mkcf.build_kernels(POINTS[:OLD], "a/k.zarr"), 4, "a/fit")
    expected = mkcf.predict("a/fit", POINTS[OLD:])
    shutil.copytree("a/fit", "alone")
    assert_same(expected, mkcf.predict("alone", POINTS[OLD:]))
    Path("a").rename("b")
    assert_same(expected, mkcf.predict("b/fit", POINTS[OLD:]))
    with pytest.raises(mkcf.InputError, match=r"no longer at .* --store"):
        mkcf.predict("alone", POINTS[OLD:])
    assert_same(expected, mkcf.predict("alone", POINTS[OLD:], store="b/k.zarr"))
    mkcf.build_kernels(POINTS[:OLD][::-1], "b/k.zarr", force=True)
    for result, store in (("b/fit", None), ("alone", "b/k.zarr")):
        with pytest.raises(mkcf.InputError, match="made from another store"):
            mkcf.predict(result, POINTS[OLD:], store=store)


def test_bad_inputs_are_explained_and_write_nothing():
    fit(POINTS[:OLD])
    with pytest.raises(mkcf.InputError, match="NaN at row 0, column 0"):
        mkcf.predict("fit", np.full((3, 8), np.nan), "out.tsv")
    with pytest.raises(mkcf.InputError, match="mkcf cluster wrote"):
        mkcf.predict("kernels.zarr", POINTS, "out.tsv")
    fit(POINTS[:OLD], features=False)
    with pytest.raises(mkcf.InputError, match="built with --no-features"):
        mkcf.predict("fit", POINTS, "out.tsv")
    assert not Path("out.tsv").exists()


def _wide(rows):
    return np.random.default_rng(rows).random((rows, 40_000), np.float32)


def _sparse(rows):
    return random_array((rows, 50_000), density=0.004, rng=rows, format="csr", dtype=np.float32)


@pytest.mark.parametrize(
    ("make_old", "make_new"),
    [
        pytest.param(lambda: _wide(600), lambda: _wide(20), id="many old"),
        pytest.param(lambda: _wide(30), lambda: _wide(600), id="many new"),
        pytest.param(lambda: _sparse(500), lambda: _sparse(40_000), id="sparse"),
        pytest.param(lambda: KERNEL, lambda: np.tile(KERNEL, (300, 1)), id="block"),
    ],
)
def test_the_least_budget_is_kept(make_old, make_new):
    """One side takes more than the room that the budget leaves."""
    fit(make_old())
    new = make_new()
    name = "new.npy" if isinstance(new, np.ndarray) else "new.npz"
    np.save(name, new) if name == "new.npy" else save_npz(name, new, compressed=False)
    message = refused("predict", "fit", name, "--max-memory", "201M")
    least = int(re.search(r"--max-memory (\d+)M", message)[1])
    done = run("predict", "fit", name, "--max-memory", f"{least}M", "--threads", 4)
    assert done.peak_mib <= least <= 270
    assert done.stdout.count("\n") == new.shape[0] + 1
    Path(name).unlink()
