"""What `cluster` does with its options."""

import numpy as np
import pytest

import mkcf
from benchmarks.datasets import load
from mkcf.core.metrics import scores
from tests.helpers import blobs, gaussian_kernel, needs_data, write_zarr


@pytest.fixture
def source():
    kernels = [gaussian_kernel(blobs(features=2, clusters=6, seed=seed)[0]) for seed in range(3)]
    return write_zarr("data.zarr", KH=np.stack(kernels[:2]), rbf=kernels[2])


@pytest.mark.parametrize("options", [{"neighbors": 8}, {"preset": "paper"}])
def test_options_of_the_build_can_be_given_later(source, options):
    later = mkcf.cluster(mkcf.build_kernels(source, "wide"), 5, **options)
    sooner = mkcf.cluster(mkcf.build_kernels(source, "narrow", **options), 5)
    assert later.trace["objective"] == sooner.trace["objective"]
    np.testing.assert_array_equal(later.labels, sooner.labels)


@pytest.mark.parametrize(
    ("names", "count"), [(["rbf"], 3), (["KH"], 6), (["KH.1"], 3), (["rbf@5", "KH.0"], 4)]
)
def test_kernels_are_picked_by_name(source, names, count):
    used = mkcf.cluster(mkcf.build_kernels(source), 5, kernels=names).run["kernel_weights"]
    assert len(used) == count
    assert all(name.startswith(tuple(names)) for name in used)


def test_restarts_keep_the_lowest_objective(source):
    store = mkcf.build_kernels(source, preset="paper")
    one, four = (
        np.array([mkcf.cluster(store, 9, seed=s, restarts=n).run["objective"] for s in range(4)])
        for n in (1, 4)
    )
    assert (four <= one).all()
    assert (four < one).any()


def test_convergence_is_judged_on_the_part_that_varies():
    store = mkcf.build_kernels(np.random.default_rng(0).random((20_000, 3)), preset="paper")
    objective = mkcf.cluster(store, 3, tol=1e-5, max_iter=8, kernels="X@linear").trace["objective"]
    assert (objective[4] - objective[5]) / objective[5] < 1e-5  # a plain tolerance would stop here
    assert len(objective) == 9
    assert (np.diff(objective) < 0).all()


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize(("samples", "clusters"), [(2, 1), (2, 2), (3, 2), (9, 9), (30, 29)])
def test_tiny_inputs_get_exactly_the_clusters_asked_for(preset, samples, clusters):
    result = mkcf.cluster(mkcf.build_kernels(blobs(samples, 5)[0], preset=preset), clusters, "out")
    assert set(result.labels) == set(range(clusters))
    assert np.isfinite(result.trace["objective"]).all()


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("X", [np.zeros((40, 3)), np.ones((40, 3)), -np.ones((40, 40))])
def test_data_without_structure_gives_no_nan(preset, X):
    result = mkcf.cluster(mkcf.build_kernels(X, preset=preset), 3, "out")
    assert set(result.labels) - {-1} == {0, 1, 2}
    assert np.isfinite(result.confidence).all()


@needs_data
def test_the_published_method_comes_near_its_published_accuracy():
    (X,), truth = load("mnist4k")
    store = mkcf.build_kernels(X, preset="paper")
    runs = [scores(mkcf.cluster(store, 10, seed=seed).labels, truth)["acc"] for seed in range(3)]
    assert np.mean(runs) > 0.618 - 0.05
