"""The approximate search where sketches place the samples: on sparse points, and on wide ones."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import mkcf
from tests.helpers import run
from tests.jobs.search.common import build, counts, recall


def words():
    return counts(3000, 6000, total=40, shared=0.1, kinds=25)[0]


def wide():
    rng = np.random.default_rng(0)
    return np.tanh(rng.standard_normal((3000, 6)) @ rng.standard_normal((6, 300)))


@pytest.mark.parametrize("make", [words, wide])
def test_the_recall_is_reached_and_reported_for_any_budget_and_threads(make):
    X = make()
    exact, found = build(X, scale="unit"), build(X, scale="unit", search="approx", threads=1)
    measured = np.mean(found.values <= exact.values[:, -1:])
    assert 0.975 < measured < 1 and recall(found.indices, exact.indices) > 0.95
    assert found.recall == pytest.approx(measured, abs=0.01)
    same = found.indices == exact.indices
    np.testing.assert_array_equal(found.values[same], exact.values[same])
    with pytest.raises(mkcf.BudgetError) as refusal:
        build(X, scale="unit", search="approx", threads=3, max_memory="10M")
    tight = build(X, scale="unit", search="approx", threads=3, max_memory=refusal.value.needed)
    np.testing.assert_array_equal(tight.indices, found.indices)


def test_a_share_uses_the_sketches_of_the_process_that_made_the_index():
    np.save("x.npy", wide())
    whole = build("x.npy", scale="unit", search="approx")
    command = "build-kernels", "x.npy", "-o", "parts.zarr", "--scale", "unit", "--search", "approx"
    run(*command, "--part", "1/2")
    merged = mkcf.build_kernels("x.npy", "parts.zarr", scale="unit", search="approx")
    for name, kernel in mkcf.read_kernels("kernels.zarr").items():
        assert (kernel != mkcf.read_kernels(merged)[name]).nnz == 0
    assert whole.recall < 1


@pytest.mark.parametrize("row", [np.ones(8), np.ones(300), np.eye(300)[0], np.zeros(300)])
def test_rows_that_are_all_the_same(row):
    built = build(csr_array(np.tile(row, (2500, 1))), search="approx", scale="unit")
    assert built.recall == 1 and not built.values.any() and built.indices.min() >= 0


def test_the_bound_of_the_sketches_changes_nothing(monkeypatch):
    lists = []
    for cost in (0, 1e9):  # at which the bound always pays, and never does
        monkeypatch.setattr("mkcf.jobs.search.points.LONE_PAIR_COST", cost)
        lists.append(build(wide(), scale="unit", search="approx"))
    np.testing.assert_array_equal(lists[0].indices, lists[1].indices)
    np.testing.assert_array_equal(lists[0].values, lists[1].values)
