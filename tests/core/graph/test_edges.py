"""Graphs in blocks, against SciPy."""

import numpy as np
import pytest
from scipy.sparse import csr_array, diags_array

from mkcf.core.graph.edges import Graph, join
from tests.core.graph.common import graph_of, matrix_of, random_affinity


@pytest.mark.parametrize(("nodes", "groups"), [(12, 5), (20_000, 7), (20_000, 15_000)])
def test_contracting_sums_the_edges_between_groups(nodes, groups):
    affinity = random_affinity(nodes, 20, seed=0)
    labels = np.random.default_rng(1).permutation(nodes).astype(np.int32) % (groups + 1) - 1
    kept = np.flatnonzero(labels >= 0)
    members = csr_array((np.ones(len(kept)), (kept, labels[kept])), (nodes, groups))
    expected = members.T @ affinity @ members
    expected -= diags_array(expected.diagonal())

    coarse = graph_of(affinity, gain=3).contract(labels)
    assert abs(matrix_of(coarse) - expected).max() < 1e-4 * expected.max()
    assert abs(matrix_of(coarse, "closeness") - 3 * expected).max() < 1e-3 * expected.max()
    np.testing.assert_allclose(coarse.degree, expected.sum(axis=1), rtol=1e-5)
    assert coarse.edges == expected.count_nonzero()
    assert (np.diff(join(coarse.map(np.copy))["row"]) >= 0).all()


def test_graphs_add_up():
    parts = [random_affinity(300, 6, seed) for seed in range(3)]

    def weighted(number, edges):
        edges["affinity"] *= number
        return edges

    total = Graph.sum([graph_of(part) for part in parts], weighted)
    assert abs(matrix_of(total) - parts[1] - 2 * parts[2]).max() < 1e-6


def test_no_bit_depends_on_the_room_or_the_threads():
    affinity, labels = random_affinity(20_000, 20, seed=0), np.arange(20_000, dtype=np.int32) // 3
    roomy, tight = graph_of(affinity), graph_of(affinity, room=0, threads=2)
    first, second = (join(graph.contract(labels).map(np.copy)) for graph in (roomy, tight))
    assert first.tobytes() == second.tobytes()


def test_a_graph_gives_its_room_back():
    graph = graph_of(random_affinity(100, 6, seed=0), room=10**6)
    workspace = graph.workspace
    assert workspace.room == 10**6 - 16 * graph.edges
    del graph
    assert workspace.room == 10**6
