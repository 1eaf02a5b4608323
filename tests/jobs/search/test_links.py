"""The spanning forest in a store, ties in its lists, and what is no link."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array, random_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

import mkcf
from mkcf.io.store.store import Store
from tests.helpers import write_zarr
from tests.io.layouts import text
from tests.jobs.build.test_kernels import assert_same_stores
from tests.jobs.search.common import Heard, assert_best_forest

PLAIN = {"scale": "none", "metric": "euclidean"}


def built(data, output="kernels.zarr", **options):
    return Store(mkcf.build_kernels(data, output, force=True, **options))


def lineages(samples, seed=0):
    """Groups of about 30 near copies, in species. Short lists cannot link them."""
    rng = np.random.default_rng(seed)
    count = samples // 30
    centers = rng.normal(0, 30, (5, 6))[np.arange(count) % 5] + rng.normal(0, 3, (count, 6))
    return centers[rng.integers(count, size=samples)] + rng.normal(0, 0.01, (samples, 6))


def in_shares(data, **options):
    """Build in three shares, lose a part, and merge."""
    for part in ("3/3", "1/3", "2/3"):
        mkcf.build_kernels(data, "shares.zarr", part=part, **options)
    parts = sorted(Path("shares.zarr.partial").glob("parts-*/*.npz"))
    assert len(parts) > 1
    parts[0].unlink()
    return mkcf.build_kernels(data, "shares.zarr", **options)


@pytest.mark.parametrize("layout", [None, "upper", "lower"])
def test_the_forest_of_a_large_matrix_is_exact_however_it_is_cut(layout):
    rng = np.random.default_rng(0)
    D = cdist(*[lineages(2200)] * 2).round().astype(np.float32)
    D += rng.integers(2, size=D.shape) * (1 - np.eye(len(D)))  # neither symmetric nor free of ties
    D[rng.random(D.shape) < 0.1] = np.nan
    np.fill_diagonal(D, 0)
    if layout:
        D = np.triu(D) + np.triu(D, 1).T
    options = {"role": "distance", "layout": layout, "missing": "skip", "neighbors": 3}
    store = built(write_zarr("d.zarr", (300, 500), D=D), threads=2, **options)
    assert_best_forest(store.links(0), -D, sign=-1)
    assert_same_stores(store.path, in_shares(write_zarr("e.zarr", (100, 2200), D=D), **options))


@pytest.mark.parametrize("form", ["dense", "tied", "sparse"])
def test_the_forest_of_features_is_exact_however_it_is_cut(form):
    X = (
        lineages(2300)
        if form == "dense"
        else (lineages(2300) + np.random.default_rng(0).random((2300, 6))).round()
    )
    if form == "sparse":
        X = random_array((2300, 400), density=0.01, rng=0).ceil().toarray()
    data = csr_array(X) if form == "sparse" else X
    store = built(data, neighbors=4, threads=2, **PLAIN)
    if form == "dense":  # The points are rounded to float32.
        X = X.astype(np.float32).astype(float)
    assert_best_forest(store.links(0), -cdist(X, X, "sqeuclidean"), -1, 0.01 * (form == "dense"))
    assert_same_stores(store.path, in_shares(data, neighbors=4, threads=1, **PLAIN))


def test_an_approximate_search_links_the_groups_that_its_lists_leave_apart():
    X = lineages(6000)
    exact, found = (built(X, f"{s}.zarr", search=s, **PLAIN).links(0) for s in ("exact", "approx"))
    assert len(found.values) == len(X) - 1
    true_values = ((X[found.first] - X[found.second]) ** 2).sum(axis=1)
    np.testing.assert_allclose(found.values, true_values, 0.01)
    assert exact.values.sum() <= found.values.sum() < 1.05 * exact.values.sum()


def test_links_are_numbered_among_all_samples():
    X = lineages(300)
    X[::7] = np.nan
    store = built([X, lineages(300, seed=1)], missing="skip", **PLAIN)
    assert_best_forest(store.links(0), -cdist(X, X, "sqeuclidean"), -1, 0.01)


@pytest.mark.parametrize("form", ["matrix", "copies"])
def test_ties_favour_no_row(form):
    groups = np.arange(900) % 3
    data = np.eye(3)[groups] if form == "copies" else 1.0 + (groups[:, None] == groups)
    store = built(data, **PLAIN if form == "copies" else {"preset": "paper", "role": "kernel"})
    indices = store.ranking_arrays(0)[0]
    assert (groups[indices] == groups[:, None]).all()
    assert all(len({row, *listed}) == 1 + len(listed) for row, listed in enumerate(indices))
    listings = np.bincount(indices.ravel(), minlength=900) / indices.shape[1]
    assert listings.max() < 2.5 and 0.9 < listings[:100].mean() < 1.1


def test_a_graph_of_high_degree_keeps_its_tied_edges_and_only_those():
    rng = np.random.default_rng(0)
    pairs = np.argwhere(np.triu(rng.random((200, 200)) < 0.3, 1))
    store = built(text("plain.tsv", pairs), layout="edges")
    assert store.neighbors == 20 < store.list_width(0)
    for kernel in mkcf.read_kernels(store.path).values():
        assert kernel.nnz == 2 * len(pairs) + 200
    weighted = text("weighted.tsv", [(i, j, rng.random()) for i, j in pairs])
    assert built(weighted, layout="edges", role="kernel").list_width(0) == 20
    assert built("plain.tsv", layout="edges", neighbors=20).list_width(0) == 20


def species(across):
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.repeat(np.arange(24), [30, 20, 10, 5] + [2] * 10 + [1] * 10))
    branch = rng.uniform(0.01, 0.02, len(truth))
    D = np.where(truth[:, None] == truth, branch[:, None] + branch, across)
    return truth, D * (1 - np.eye(len(D)))


@pytest.mark.parametrize("form", ["square", "upper", "edges once", "edges twice"])
def test_the_worst_value_is_no_link_if_most_pairs_have_it(form):
    truth, D = species(1.0)
    data, layout = D, {"square": None, "upper": "upper"}.get(form, "edges")
    if layout == "edges":
        pairs = np.argwhere(np.tri(len(D)) + (form == "edges twice"))
        data = text("d.tsv", [(*pair[:: 1 - pair.sum() % 2 * 2], D[*pair]) for pair in pairs])
    store = built(data, role="distance", layout=layout)
    assert store.rankings[0].unrelated == 1
    assert_best_forest(store.links(0), np.where(D < 1, -D, np.nan), sign=-1)
    assert_best_forest(store.links(0, every_pair=True), -D, sign=-1)
    for kernel in mkcf.read_kernels(store.path).values():
        assert connected_components(kernel)[0] == truth.max() + 1


def test_the_worst_weight_of_a_sparse_graph_is_a_link():
    pairs = np.argwhere(np.triu(np.random.default_rng(0).random((60, 60)) < 0.4, 1))
    edges = [(*ends, 1 + (i == 0)) for i, j in pairs for ends in ((i, j), (j, i))]
    store = built(text("g.tsv", edges), layout="edges", role="kernel")
    assert store.rankings[0].unrelated is None and len(store.links(0).values) == 59


@pytest.mark.parametrize("form", ["features", "kernel"])
def test_an_empty_row_has_no_list_and_is_in_none(form):
    X = np.random.default_rng(0).standard_normal((100, 200))
    X[[0, 57]] = 0
    store = built(X if form == "features" else X @ X.T, reporter=(heard := Heard()), neighbors=80)
    indices, links = store.ranking_arrays(0)[0], store.links(0)
    assert_array_equal(np.flatnonzero(indices[:, 0] < 0), [0, 57])
    assert not np.isin([0, 57], np.r_[indices.ravel(), links.first, links.second]).any()
    assert "2 of 100" in heard.warnings
