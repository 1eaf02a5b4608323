import numpy as np
import pytest
from scipy.sparse import csr_array

from mkcf.core.graph.csr import Graph
from mkcf.core.start.small_clusters import NO_GROUP, candidates, merge_arbitrary

AGREED = np.repeat(np.arange(2, dtype=np.int32), 10)
JOINED, SHIFTED = np.zeros_like(AGREED), np.roll(AGREED, 4)


def cliques(weights):
    """Ten nodes for each row of `weights`, which holds the weight of each edge between two."""
    matrix = csr_array(np.kron(weights, np.ones((10, 10))).astype(np.float32))
    rows = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data
    return Graph(*rows, matrix.sum(axis=1).astype(np.float64))


@pytest.mark.parametrize(
    ("crossing", "halves", "clusters"),
    [
        (0.002, [AGREED] * 4, 2),
        (0.002, [SHIFTED] * 4, 1),
        (0.002, [JOINED] * 4, 1),
        (0.002, [SHIFTED, AGREED] * 2, 2),
        (1.0, [SHIFTED] * 4, 2),
    ],
)
def test_a_border_goes_if_most_halves_carry_more_across_it_than_its_edges_do(
    crossing, halves, clusters
):
    graph = cliques([[1, crossing], [crossing, 1]])
    assert len(set(merge_arbitrary(graph, np.ones(20), halves, AGREED, most=1))) == clusters


@pytest.mark.parametrize(("real_crossing", "clusters"), [(0.001, 2), (0.01, 3)])
def test_a_border_stays_if_it_is_cleaner_than_a_real_one(real_crossing, clusters):
    graph = cliques([[1, 0.002, 0], [0.002, 1, real_crossing], [0, real_crossing, 1]])
    labels = np.repeat(np.arange(3, dtype=np.int32), 10)
    merged = merge_arbitrary(graph, np.ones(30), [labels // 2] * 4, labels, most=2)
    assert len(set(merged)) == clusters


def test_small_groups_leave_a_cluster_for_the_other_samples():
    groups = np.r_[0, 0, 1, 2, np.full(6, NO_GROUP)]
    assert candidates(groups, clusters=3)[:4].tolist() == [0, 0, 1, NO_GROUP]


def test_no_group_stands_out_where_most_samples_are_in_one():
    assert set(candidates(np.array([0, 1, 2, NO_GROUP]), clusters=4)) == {NO_GROUP}
