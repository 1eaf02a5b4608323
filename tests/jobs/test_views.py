"""What a view is searched on, and rows that are wild, empty or all the same."""

from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

import mkcf
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.io.store.store import Store
from mkcf.jobs.markers import is_embedding
from mkcf.result import dense
from tests.helpers import blobs, squared_distances
from tests.jobs.search.common import Heard, assert_nearest, build, counts, purity


def deep_counts(rng, truth, genes=6000):
    change = np.exp(rng.normal(size=(3, genes)) * (rng.random((3, genes)) < 0.05))
    depths = rng.choice([0.3, 3], (len(truth), 1))
    return rng.poisson(rng.lognormal(2, 1.5, genes) * change[truth] * depths)


def panel_of_counts(rng, truth):
    return deep_counts(rng, truth, genes=500)


def estimated_counts(rng, truth):
    return panel_of_counts(rng, truth) * rng.uniform(0.9, 1.1, 500)


def components(rng, truth):
    scores = rng.normal(size=(len(truth), 120)) * np.geomspace(1, 0.01, 120)
    scores[:, 0] += 15 * (truth - 1)
    return scores


def flags_and_small_measurements(rng, truth):
    measured = rng.normal(1, 0.05, (len(truth), 3)) + 0.5 * np.eye(3)[truth]
    return np.c_[measured, rng.random((len(truth), 4)) < [0.5, 0.5, 0.5, 0.05]]


def mixed_units_with_heaped_values(rng, truth):
    incomes = rng.normal(50_000, 9000, len(truth))
    incomes = np.where(rng.random(len(truth)) < 0.9, incomes.round(-4), incomes.round())
    return np.c_[incomes, rng.normal(10, 1, (len(truth), 3)) + 8 * np.eye(3)[truth]]


def raw_cytometry(rng, truth):
    bright = np.eye(4)[truth] * rng.lognormal(8, 0.8, (len(truth), 4))
    return bright + rng.normal(0, 40, bright.shape)


def places_along_a_road(rng, truth):
    return np.c_[np.full(len(truth), 48), 3 * truth] + rng.normal(0, 0.03, (len(truth), 2))


def levels(rng, truth):
    day = 2 + np.sin(np.linspace(0, 20, 150))
    return day * 2.0 ** truth[:, None] * rng.normal(1, 0.05, (len(truth), 150))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (deep_counts, "deep counts, so log(1 + counts per 10,000)"),
        (panel_of_counts, "counts or sparse amounts, so --scale sqrt --metric cosine"),
        (estimated_counts, "lacks some, so --scale sqrt --metric cosine"),
        (components, "principal components, so --scale none --metric euclidean\n"),
        (flags_and_small_measurements, "yes/no columns beside measurements"),
        (mixed_units_with_heaped_values, "columns in different units"),
        (raw_cytometry, "long tails compressed"),
        (places_along_a_road, "one unit, so --scale none --metric euclidean\n"),
        (levels, "level more than in shape, so --scale none --metric euclidean\n"),
    ],
)
def test_the_rule_keeps_the_groups_and_predict_follows_it(make, said):
    truth = np.random.default_rng(0).permutation(360) % 3
    X = make(np.random.default_rng(1), truth)
    built = build(X[:300])
    assert said in built.notes and purity(built.indices, truth[:300]) > 0.97
    assert is_embedding(Store(Path("kernels.zarr")), 0) == (make is components)
    result = mkcf.cluster("kernels.zarr", 3)
    labels = np.append(result.labels, mkcf.predict(result, X[300:]).labels)
    assert mkcf.evaluate(labels, truth)["ari"] > 0.95


def test_the_rule_holds_when_the_most_abundant_genes_are_dropped():
    X = deep_counts(np.random.default_rng(0), np.arange(60) % 3)
    assert "deep counts" in build(X[:, np.argsort(X.sum(axis=0))[:-200]]).notes


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize("features", [8, 200])
def test_rows_with_gaps_are_judged_by_the_values_that_they_have(form, features):
    X, truth = blobs(400, features)
    X = (X + 50) * 10.0 ** (np.arange(features) % 4)
    is_gap = np.random.default_rng(0).random(X.shape) < 0.2
    holed = np.where(is_gap, np.nan, X)
    built = build(form(holed[:300]), missing="skip")
    assert f"{is_gap[:300].any(axis=1).sum()} rows lack some values" in built.notes
    assert purity(built.indices, truth[:300]) > 0.97
    stored = Store(Path("kernels.zarr")).features(0)
    stored = dense(next(row_blocks(stored, reading_memory(stored))))
    np.testing.assert_array_equal(stored[~is_gap[:300]], X[:300][~is_gap[:300]])
    result = mkcf.cluster("kernels.zarr", 4)
    found = mkcf.predict(result, form(holed[300:]), missing="skip")
    assert mkcf.evaluate(np.append(result.labels, found.labels), truth)["ari"] > 0.95


@pytest.mark.parametrize("scale", [None, "none", "standard"])
def test_predict_takes_counts_that_lack_a_few_genes(scale):
    truth = np.arange(90) % 3
    X = panel_of_counts(np.random.default_rng(0), truth)
    for name, columns in (("old.csv", slice(None)), ("new.csv", slice(5, None))):
        genes = ",".join(f"gene{number}" for number in range(500)[columns])
        np.savetxt(name, X[:, columns], "%d", ",", header=genes, comments="")
    build("old.csv", scale=scale)
    result, heard = mkcf.cluster("kernels.zarr", 3), Heard()
    assert np.mean(mkcf.predict(result, "new.csv", reporter=heard).labels == result.labels) > 0.9
    assert "lacks 5 of the 500 features" in heard.warnings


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
