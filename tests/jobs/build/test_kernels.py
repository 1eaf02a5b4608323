"""What a build stores, against the plain equations, and whatever form the input has."""

import h5py
import numpy as np
import pytest
import zarr
from scipy.sparse import csr_array, random_array
from scipy.spatial.distance import cdist

import mkcf
from tests import twins
from tests.helpers import blobs, gaussian_kernel, squared_distances, write_zarr
from tests.jobs.search.common import assert_nearest


def stored(name, store="kernels.zarr"):
    return zarr.open_array(f"{store}/{name}", mode="r")[:]


def assert_same_stores(first, second):
    first, second = (zarr.open_group(path, mode="r") for path in (first, second))
    names = [name for name in first.attrs["mkcf"]["arrays"] if not name.startswith("views/")]
    assert len(names) >= 7
    for name in names:
        np.testing.assert_array_equal(first[name][:], second[name][:], err_msg=name)


@pytest.fixture(scope="module")
def tied():
    """Two kernels with many ties and duplicate rows, large enough for several parts."""
    points = np.random.default_rng(0).integers(4, size=(2300, 6))
    products = points @ points.T
    return np.stack([products, products**2 // 7]).astype(np.float32)


def test_precomputed_kernels_follow_the_paper():
    rbf = gaussian_kernel(blobs()[0])
    centered = rbf - rbf.mean(axis=0) - rbf.mean(axis=1)[:, None] + rbf.mean()
    write_zarr("data.zarr", chunks=(64, 48), rbf=rbf, centered=centered)
    kernels = mkcf.read_kernels(mkcf.build_kernels("data.zarr", preset="paper", neighbors=80))
    assert list(kernels) == ["centered", "rbf"]
    for name, dense in (("rbf", rbf), ("centered", centered)):
        assert isinstance(kernels[name], csr_array)
        expected = twins.sparse_kernel(dense, twins.neighbors(dense, 80))
        np.testing.assert_allclose(kernels[name].toarray(), expected, atol=1e-6)
    indices = stored("rankings/1/indices")
    np.testing.assert_array_equal(stored("rankings/1/values"), np.take_along_axis(rbf, indices, 1))
    np.testing.assert_array_equal(stored("rankings/1/diagonal"), rbf.diagonal())


@pytest.mark.parametrize("scale", ["unit", "none"])
@pytest.mark.parametrize("sparse", [False, True])
def test_features_give_the_papers_twelve_kernels(scale, sparse):
    X = random_array((150, 900), density=0.045, rng=0).toarray() if sparse else blobs(150)[0] + 9
    store = mkcf.build_kernels(csr_array(X) if sparse else X, preset="paper", scale=scale)
    if scale == "unit":
        X = X / np.linalg.norm(X, axis=1, keepdims=True)
    pairs = zip(mkcf.read_kernels(store).values(), twins.twelve_kernels(X, 10), strict=True)
    for kernel, expected in pairs:
        np.testing.assert_allclose(kernel.toarray(), expected, atol=1e-6)


@pytest.mark.parametrize("factor", [1e-30, 1, 1e30])
def test_raw_distances_are_stored_whatever_their_size(factor):
    X = (blobs()[0] + 1000) * factor
    mkcf.build_kernels(X, scale="none", metric="euclidean", preset="paper")
    distances, indices = squared_distances(X), stored("rankings/1/indices")
    np.testing.assert_array_equal(indices, twins.neighbors(-distances, 10))
    expected = np.take_along_axis(distances, indices, axis=1)
    np.testing.assert_allclose(stored("rankings/1/values"), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("layers_last", "chunks", "options"),
    [
        (False, (1, 100, 2300), {"threads": 1}),
        (False, (2, 2300, 70), {"max_memory": "230M"}),
        (False, (1, 333, 777), {"threads": 3}),
        (True, (2300, 9, 2), {}),
        (True, (500, 500, 1), {"max_memory": "230M"}),
    ],
)
@pytest.mark.parametrize("form", ["zarr 2", "sharded zarr", "hdf5"])
def test_chunks_format_budget_and_threads_change_nothing(tied, layers_last, chunks, options, form):
    stack = tied.transpose(1, 2, 0) if layers_last else tied
    if form == "hdf5":
        with h5py.File("data", "w") as file:
            file.create_dataset("K", data=stack, chunks=chunks, dtype=">u2")
    elif form == "zarr 2":
        write_zarr("data", chunks, zarr_format=2, K=stack)
    else:
        shards = tuple(2 * side for side in chunks)
        zarr.open_group("data").create_array("K", data=stack, chunks=chunks, shards=shards)
    mkcf.build_kernels("data", **options)
    mkcf.build_kernels(tied, "plain.zarr")
    assert_same_stores("kernels.zarr", "plain.zarr")
    np.testing.assert_array_equal(stored("rankings/0/indices"), twins.neighbors(tied[0], 20))


@pytest.mark.parametrize("search", ["exact", "approx"])
def test_features_give_one_store_for_any_form_budget_and_threads(search):
    X = np.random.default_rng(0).integers(3, size=(3000, 9))
    X[100:160] = X[7]
    options = {"scale": "none", "metric": "euclidean", "search": search}
    mkcf.build_kernels(X, "plain.zarr", threads=1, **options)
    mkcf.build_kernels(write_zarr("x.zarr", (3000, 2), X=X), "a.zarr", max_memory="228M", **options)
    mkcf.build_kernels(csr_array(X.astype(np.float32)), "b.zarr", threads=3, **options)
    assert_same_stores("plain.zarr", "a.zarr")
    assert_same_stores("plain.zarr", "b.zarr")
    if search == "exact":
        lists = (stored(f"rankings/0/{name}", "a.zarr") for name in ("indices", "values"))
        assert_nearest(*lists, cdist(X, X, "sqeuclidean"))


def test_sparse_features_are_searched_exactly_across_parts():
    X = random_array((2500, 3000), density=0.01, rng=0, format="csr").ceil()
    mkcf.build_kernels(X, scale="none", metric="euclidean")
    expected = twins.neighbors(2 * (X @ X.T).toarray() - X.sum(axis=1), 20)
    np.testing.assert_array_equal(stored("rankings/0/indices"), expected)


def test_a_zero_row_is_no_hub_under_the_cosine():
    X = np.random.default_rng(0).standard_normal((200, 300))
    X[5] = 0
    mkcf.build_kernels(X, scale="unit", metric="cosine")
    assert 5 not in stored("rankings/0/indices")


def test_the_approximate_search_reaches_and_reports_its_recall():
    rng = np.random.default_rng(0)
    X = np.tanh(rng.standard_normal((12000, 6)) @ rng.standard_normal((6, 40)))
    options = {"scale": "none", "metric": "euclidean"}
    mkcf.build_kernels(X, "exact.zarr", **options)
    mkcf.build_kernels(X, search="approx", **options)
    true, found = stored("rankings/0/indices", "exact.zarr"), stored("rankings/0/indices")
    recall = (true[:, :, None] == found[:, None, :]).any(axis=2).mean()
    assert 0.98 <= recall < 1
    reported = zarr.open_group("kernels.zarr", mode="r").attrs["mkcf"]["rankings"][0]["recall"]
    assert reported == pytest.approx(recall, abs=0.01)


def test_the_approximate_search_fills_the_lists_of_outliers():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4000, 2)) * rng.choice([1, 1e4], (4000, 1), p=[0.99, 0.01])
    mkcf.build_kernels(X, search="approx", scale="none", metric="euclidean")
    assert stored("rankings/0/indices").min() >= 0
