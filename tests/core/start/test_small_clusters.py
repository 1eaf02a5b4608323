import numpy as np
import pytest
from scipy.sparse import csr_array

from mkcf.core.graph.csr import Graph
from mkcf.core.start.small_clusters import NO_GROUP, candidates, merge_arbitrary

AGREED = np.repeat(np.arange(2, dtype=np.int32), 10)
JOINED, SHIFTED = np.zeros_like(AGREED), np.roll(AGREED, 4)


def two_cliques(crossing):
    """`crossing` is about the share of each clique's edge weight that leads to the other."""
    matrix = csr_array(np.where(AGREED[:, None] == AGREED, 1, crossing).astype(np.float32))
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
    merged = merge_arbitrary(two_cliques(crossing), np.ones(20), halves, AGREED, most=1)
    assert len(set(merged)) == clusters


def test_small_groups_leave_a_cluster_for_the_other_samples():
    groups = np.r_[0, 0, 1, 2, np.full(6, NO_GROUP)]
    assert candidates(groups, clusters=3)[:4].tolist() == [0, 0, 1, NO_GROUP]


def test_no_group_stands_out_where_most_samples_are_in_one():
    assert set(candidates(np.array([0, 1, 2, NO_GROUP]), clusters=4)) == {NO_GROUP}
