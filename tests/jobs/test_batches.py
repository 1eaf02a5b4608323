"""`--batch`, in the build and in `predict`."""

from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import random_array

import mkcf
from benchmarks.datasets import load
from tests.helpers import DATA, blobs, needs_data
from tests.jobs.search.common import Heard, build, counts, purity

RAW = {"scale": "none", "metric": "euclidean"}


def saved(labels, name="batch.npy"):
    np.save(name, labels)
    return name


def shifted_blobs():
    """Four groups in three batches, which lie much farther apart than the groups do."""
    X, truth = blobs(600)
    batch = np.arange(600) % 3
    return X + 30 * np.random.default_rng(1).standard_normal((3, 8))[batch], truth, batch


def batches_of(kinds, shift=0.0, own=0.0, features=20, seed=0):
    """A batch for each list of kinds. It is shifted as a whole, and each kind on its own."""
    rng = np.random.default_rng(seed)
    truth = np.concatenate([rng.choice(some, 300) for some in kinds])
    batch = np.repeat(np.arange(len(kinds)), 300)
    centers = rng.normal(0, 4, (truth.max() + 1, features))
    shifts = rng.normal(0, shift, (len(kinds), 1, features))
    shifts = shifts + rng.normal(0, own, (len(kinds), *centers.shape))
    X = centers[truth] + shifts[batch, truth] + rng.standard_normal((len(truth), features))
    return X, truth, batch


def mixing(indices, truth, batch):
    """The share of neighbours from other batches, against that among the samples of each kind."""
    alike = truth == truth[:, None]
    expected = (alike & (batch != batch[:, None])).sum(axis=1) / alike.sum(axis=1)
    return (1 - purity(indices, batch)) / expected.mean()


@pytest.mark.parametrize(
    ("kinds", "shift", "own", "preset"),
    [
        ([[0, 1, 2, 3]] * 3, 30, 0, "default"),
        ([[0, 1, 2, 3]] * 3, 30, 0, "paper"),
        ([[0, 1, 2, 3]] * 2, 1, 1, "default"),
        ([[0, 1], [1, 2], [2, 3]], 1, 0.5, "default"),
        ([[0], [1], [0, 1]], 1, 0, "default"),
        ([[0, 1, 2, 3], [1, 2, 3, 4], [0, 0, 0, 0, 1, 4]], 8, 0.5, "default"),
    ],
)
def test_the_batches_mix_within_each_kind(kinds, shift, own, preset):
    X, truth, batch = batches_of(kinds, shift, own)
    assert mixing(build(X, **RAW).indices, truth, batch) < 0.3
    built = build(X, batch=saved(batch), preset=preset, **RAW)
    assert purity(built.indices, truth) > 0.99 and mixing(built.indices, truth, batch) > 0.8
    assert not built.warnings


@pytest.mark.parametrize(
    ("kinds", "features"), [([[0], [1], [2]], 20), ([[0, 1], [2, 3]], 20), ([[0], [1]], 2)]
)
def test_batches_that_share_no_kind_stay_as_they_are(kinds, features):
    X, _, batch = batches_of(kinds, features=features)
    X[batch == 1] += 10
    plain, built = build(X), build(X, batch=saved(batch))
    np.testing.assert_array_equal(built.values, plain.values)
    assert "stay as they are: 0, 1" in built.warnings


def test_batches_of_one_cloud_that_lie_close_are_joined():
    X, truth, batch = batches_of([[0], [0]], features=60)
    X[batch == 1] += 0.85
    assert mixing(build(X).indices, truth, batch) < 0.3
    built = build(X, batch=saved(batch))
    assert mixing(built.indices, truth, batch) > 0.9 and not built.warnings


def test_an_extreme_row_does_not_move_its_batch():
    X, truth, batch = shifted_blobs()
    X[0] = 9.97e36
    indices = build(X, batch=saved(batch)).indices
    assert purity(indices, truth) > 0.99 and purity(indices, batch) < 0.4


def test_words_are_narrowed_so_that_they_can_be_corrected():
    X, truth = counts(600, 3000, total=40, shared=0)
    X, batch = X.tolil(), np.arange(600) % 2
    X[batch == 1, :15] = 2
    assert purity(build(X.tocsr()).indices, batch) > 0.9
    built = build(X.tocsr(), batch=saved(batch))
    assert "on 50 principal components, with the batches corrected" in built.notes
    assert purity(built.indices, truth) > 0.95 and purity(built.indices, batch) < 0.7


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_wide_view_is_corrected_on_components_whatever_its_scale(preset):
    X, truth, batch = batches_of([[0, 1, 2]] * 2, 3, 0.5, features=400)
    if preset == "default":  # the polynomial kernels would overflow
        X *= 1e25
        X[0] = 1e60
    built = build(X, batch=saved(batch), preset=preset, **RAW)
    assert "on 50 principal components" in built.notes
    assert purity(built.indices, truth) > 0.99 and mixing(built.indices, truth, batch) > 0.8
    result = mkcf.cluster("kernels.zarr", 3)
    found = mkcf.predict(result, X[1:], batch=saved(batch[1:]))
    assert np.mean(found.labels == result.labels[1:]) > 0.95


def test_small_batches_and_a_single_one_get_warnings():
    X = random_array((60, 9000), density=0.01, rng=0, format="csr")
    built = build(X, batch=saved(np.arange(60) // 55), scale="none", metric="cosine")
    assert "1 of the batches have fewer than 20 samples" in built.warnings
    built = build(X, batch=saved(np.zeros(60, int)))
    assert "no effect" in built.warnings and "corrected" not in built.notes


def test_predict_follows_for_known_batches_new_ones_and_none():
    X, truth, batch = shifted_blobs()
    old, unseen = np.flatnonzero(batch < 2), batch == 2
    build(X[old], batch=saved(batch[old]))
    labels = mkcf.cluster("kernels.zarr", 4, "result").labels
    cluster_of = np.array([np.bincount(labels[truth[old] == kind]).argmax() for kind in range(4)])
    one_kind = (batch == 1) & (truth == 2)  # their own mean would misplace them
    for rows, named in ((one_kind, True), (one_kind, False), (unseen, True), (batch >= 0, True)):
        heard, options = Heard(), {"batch": saved(batch[rows], "new.npy")} if named else {}
        found = mkcf.predict("result", X[rows] + 0.01, reporter=heard, **options)
        np.testing.assert_array_equal(found.labels, cluster_of[truth[rows]])
        assert found.confidence.mean() > 0.8 and "no effect" not in heard.warnings
    heard = Heard()
    assert mkcf.predict("result", X[unseen], reporter=heard).confidence.max() < 0.1
    assert "add --batch" in heard.notes and "far" in heard.warnings


def right_share(found, old_labels, old_truth, truth):
    kinds = range(old_truth.max() + 1)
    cluster_of = np.array([np.bincount(old_labels[old_truth == kind]).argmax() for kind in kinds])
    return np.mean(found.labels == cluster_of[truth])


@pytest.mark.parametrize("features", [20, 200])
def test_a_new_batch_is_corrected_against_a_store_that_had_none(features):
    X, truth, batch = batches_of([[0, 1, 2, 3], [0, 0, 0, 1, 2]], 4, 0.3, features)
    old, new = batch == 0, batch == 1
    build(X[old] + 20)
    labels = mkcf.cluster("kernels.zarr", 4, "result").labels
    assert mkcf.predict("result", X[new] + 20).confidence.mean() < 0.3
    heard = Heard()
    found = mkcf.predict("result", X[new] + 20, batch=saved(batch[new]), reporter=heard)
    assert right_share(found, labels, truth[old], truth[new]) == 1
    assert found.confidence.mean() > 0.7 and not heard.warnings


@pytest.mark.parametrize("stored_as", ["files", "labels"])
def test_a_new_file_is_not_taken_for_the_old_batch_of_its_name(stored_as):
    X, truth, batch = shifted_blobs()
    Path("later").mkdir()
    for number, name in enumerate(["a.npy", "b.npy", "later/a.npy"]):
        np.save(name, X[batch == number])
    if stored_as == "files":
        build(["a.npy", "b.npy"], stack=True, batch="input")
    else:
        build(np.vstack([X[batch == 0], X[batch == 1]]), batch=saved(np.repeat(["a", "b"], 200)))
    labels = mkcf.cluster("kernels.zarr", 4, "result").labels
    found = mkcf.predict("result", "later/a.npy", stack=True, batch="input")
    old_truth = np.concatenate([truth[batch == 0], truth[batch == 1]])
    assert right_share(found, labels, old_truth, truth[batch == 2]) == 1
    assert found.confidence.mean() > 0.8


@needs_data
@pytest.mark.parametrize(("name", "least"), [("two_protocols", 0.9), ("jurkat_293t", 0.95)])
def test_real_cell_lines(name, least):
    (X,), truth = load(name, shuffle=False)
    build(X, batch=saved(np.load(DATA / f"{name}.npz")["batch"]))
    assert mkcf.evaluate(mkcf.cluster("kernels.zarr", len(set(truth))), truth)["ari"] > least
