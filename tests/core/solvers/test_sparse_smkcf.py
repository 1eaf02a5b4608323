"""The sparse solver, against the same steps on dense matrices."""

from itertools import islice

import numpy as np
import pytest
from scipy.sparse import csr_array

from mkcf.core.solvers.factors import top_rows
from mkcf.core.solvers.sparse_smkcf import SparseSmkcf
from tests.core.graph.common import graph_of, random_affinity
from tests.core.solvers import twin


def planted(samples, clusters):
    labels = np.arange(samples, dtype=np.int32) % clusters
    affinity = random_affinity(samples, 30, seed=0).tocoo()
    affinity.data *= np.where(labels[affinity.row] == labels[affinity.col], 5 * clusters, 1)
    return affinity.tocsr(), labels


@pytest.mark.parametrize("zones", [[0, 0, 0, 0], [0, 1, 0, 2]])
def test_each_step_is_the_projected_gradient_step(zones):
    (affinity, labels), zones = planted(120, 4), np.int32(zones)
    root = np.sqrt(affinity.sum(axis=1))
    K = (np.eye(120) + affinity.toarray() / np.outer(root, root)) / 2
    allowed = zones[labels, None] == zones
    U = np.eye(4)[labels] * root[:, None]
    U /= np.linalg.norm(U, axis=0)
    solver = SparseSmkcf(graph_of(affinity), labels, zones)
    gains = []
    for gain in islice(solver.iterate(), 5):
        np.testing.assert_allclose(solver.factor(np.arange(120)).toarray(), U, atol=1e-5)
        assert solver.labels(labels, 1).tolist() == (U * (root @ U)).argmax(axis=1).tolist()
        objective, U = twin.confined_step(K, U, allowed)
        assert 60 - gain == pytest.approx(objective, rel=1e-6)
        gains.append(gain)
    assert len(gains) == 5


def test_the_objective_falls_with_more_clusters_than_a_zone_or_a_row_holds():
    affinity, labels = planted(6000, 600)
    solver = SparseSmkcf(graph_of(affinity), labels, np.zeros(600, np.int32))
    gains = list(islice(solver.iterate(), 6))
    assert len(gains) > 2 and (np.diff(gains) > 0).all()
    assert set(solver.labels(labels, 1)) == set(range(600))
    assert solver.factor(np.arange(6000)).nnz <= 16 * 6000


def test_top_rows_are_the_same_dense_and_sparse():
    rng = np.random.default_rng(0)
    factor = rng.integers(0, 5, (50, 6)) * (rng.random((50, 6)) < np.linspace(0, 1, 6))
    factor = factor.astype(np.float32)
    np.testing.assert_array_equal(top_rows(csr_array(factor)), top_rows(factor))
