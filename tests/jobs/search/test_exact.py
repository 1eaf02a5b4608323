"""The exact search, with pairs ruled out by sketches, and on millions of sparse features."""

import re

import numpy as np
import pytest
from scipy.sparse import csr_array, save_npz

from mkcf.core.neighbors.lists import Neighbors
from mkcf.core.neighbors.pairwise import Panel, Sketcher, compare
from mkcf.memory import BASELINE, MIB
from tests import twins
from tests.helpers import refused, run
from tests.jobs.search.common import build


def nearly_flat(samples, features, rng):
    """Small whole numbers near a subspace of six dimensions, so that distances are exact."""
    flat = rng.integers(3, size=(samples, 6)) @ rng.integers(-2, 3, (6, features))
    return (flat + (rng.random((samples, features)) < 0.01)).astype(np.float32)


@pytest.mark.parametrize("dot", [False, True])
@pytest.mark.parametrize("size", [2.0**-40, 1, 2.0**40])
def test_sketches_change_no_list_even_where_their_bound_is_tight(dot, size):
    X = nearly_flat(1300, 100, np.random.default_rng(0)).astype(np.float64)
    X[:, 90:] = X[:, :10] + 100
    columns = np.arange(95, dtype=np.int32)
    sketcher = Sketcher(np.linalg.svd(X[:, :95], False).Vh[:90].T, columns)
    points, samples = np.float32(size * X), np.arange(len(X), dtype=np.int32)
    lists = Neighbors.empty(len(X), 20, np.float32)
    a, b = (
        Panel(samples[rows], points[rows], lists.take(rows), dot, sketcher.sketch(points[rows]))
        for rows in (slice(700), slice(700, None))
    )
    for pair in ((a, a), (b, b), (a, b)):
        compare(*pair)
    scores = X @ X.T if dot else 2 * X @ X.T - (X**2).sum(axis=1)
    np.testing.assert_array_equal(lists.indices, twins.neighbors(scores, 20))


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_sketches_are_used_where_they_pay_and_change_nothing(preset, monkeypatch):
    rng = np.random.default_rng(0)
    flat, noise = nearly_flat(3000, 400, rng), rng.standard_normal((3000, 400))
    options = {"scale": "none", "metric": "euclidean", "preset": preset, "neighbors": 5}
    plain = build(flat, **options)
    monkeypatch.setattr("mkcf.jobs.search.points.LEAST_OPERATIONS", 0)
    sketched = build(flat, **options)
    assert "Sketches" in sketched.notes and "Sketches" not in plain.notes
    np.testing.assert_array_equal(sketched.indices, plain.indices)
    np.testing.assert_array_equal(sketched.values, plain.values)
    assert "Sketches" not in build(noise, **options).notes


@pytest.mark.parametrize("search", ["exact", "approx"])
def test_the_plan_for_millions_of_sparse_features_is_enough_and_close(search):
    rng = np.random.default_rng(0)
    columns = np.sort(rng.integers(4_200_000, size=(2000, 100)), axis=1).ravel()
    X = csr_array((np.ones(len(columns)), columns, 100 * np.arange(2001)), (2000, 4_200_000))
    save_npz("x.npz", X)
    command = "build-kernels", "x.npz", "--search", search, "--max-memory"
    budget = int(re.search(r"--max-memory (\d+)M", refused(*command, "100M"))[1])
    peak, idle = run(*command, f"{budget}M").peak_mib, run(*command, "1G", "--dry-run").peak_mib
    assert peak < budget and peak - idle > 0.6 * (budget - BASELINE / MIB)
