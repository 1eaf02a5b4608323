"""What a view is searched on, and rows that are wild, empty or all the same."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import mkcf
from tests.helpers import blobs, squared_distances
from tests.jobs.search.common import assert_nearest, build, counts, purity


def test_cells_get_components_and_words_do_not():
    cells, kinds = counts(400, 9000, total=400, shared=0.85)
    words = counts(400, 9000, total=60, shared=0.2)[0]
    assert "components" not in build(words).notes
    plain = build(cells, scale="sqrt")
    assert "components" not in plain.notes
    reduced = build(cells)
    assert "on 30 principal components" in reduced.notes
    assert purity(reduced.indices, kinds) > purity(plain.indices, kinds)
    labels = mkcf.cluster("kernels.zarr", 4, "result").labels
    assert np.mean(mkcf.predict("result", cells).labels == labels) > 0.97


@pytest.mark.parametrize(("value", "dtype"), [(9.97e36, "f8"), (-1e25, "f4"), (1e140, "f8")])
@pytest.mark.parametrize("scale", [None, "none", "standard", "minmax"])
def test_an_extreme_row_leaves_the_others_their_neighbours(value, dtype, scale):
    X = blobs()[0].astype(dtype)
    clean = build(X, scale=scale)
    built = build(np.vstack([X, np.full((1, 8), value, dtype)]), scale=scale)
    np.testing.assert_array_equal(built.indices[:-1], clean.indices)
    np.testing.assert_allclose(built.values[:-1], clean.values, rtol=1e-4)
    assert "1 of 201 rows, first row 200" in built.warnings and not clean.warnings


@pytest.mark.parametrize("features", [120, 600])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_extreme_value_in_a_wide_view_is_harmless(features, sparse):
    X, truth = counts(300, features, 30, shared=0) if sparse else blobs(300, features)
    X = X.toarray() if sparse else X
    X[3, X[3].argmax()] = 9.97e36
    for options in ({}, {"scale": "none", "metric": "euclidean"}):
        assert purity(build(X, **options).indices, truth) > 0.97


@pytest.mark.parametrize("units", [1, 10.0 ** np.arange(8)])
def test_a_few_wild_values_do_not_decide_the_scaling(units):
    X = blobs(1000)[0]
    clean = build(X * units)
    X[0, 0], X[1, 1] = 1e4, -1e4
    built = build(X * units)
    assert (
        ("different units" in built.notes)
        == ("different units" in clean.notes)
        == (np.ndim(units) == 1)
    )
    np.testing.assert_allclose(np.median(built.values), np.median(clean.values), rtol=0.02)


@pytest.mark.parametrize("features", [8, 300])
def test_zero_and_identical_rows_are_counted(features):
    X = blobs(200, features)[0]
    X[:30], X[30:75], X[75:80] = 0, X[30], X[75]
    indices, _, _, _, warnings = build(X)
    assert "30 of 200 rows are all zero" in warnings
    assert np.flatnonzero(indices[:, 0] < 0).tolist() == list(range(30))
    assert "45 of 200 rows are identical" in warnings
    assert "12 of 12 rows are identical" in build(np.ones((12, features))).warnings
    assert "12 of 12 rows are identical" in build(np.zeros((12, features))).warnings


def test_rows_that_differ_only_in_the_signs_of_zeros_are_identical():
    X = blobs(200, 30)[0]
    X[:45] = X[0]
    X[:, 10:] = 0 * np.random.default_rng(0).normal(size=(200, 20))
    assert "45 of 200 rows are identical" in build(X, scale="unit").warnings


@pytest.mark.parametrize("sparse", [False, True])
def test_leaving_surplus_copies_out_changes_no_distance(sparse):
    rng = np.random.default_rng(0)
    distinct = rng.integers(1, 4, (40, 60)) * (rng.random((40, 60)) < (0.03 if sparse else 1))
    X = distinct[np.minimum(rng.geometric(0.1, 600), 39)]
    built = build(csr_array(X) if sparse else X, scale="none", metric="euclidean")
    assert_nearest(built.indices, built.values, squared_distances(X))
