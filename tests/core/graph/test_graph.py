"""The compiled graph routines against dense, plain twins."""

from itertools import combinations

import numpy as np
import pytest
from scipy.sparse import csr_array, eye_array
from scipy.sparse.csgraph import connected_components

from mkcf.core.graph import csr as graph
from mkcf.core.graph import fusion, linkage, moves, multilevel
from mkcf.core.graph.consensus import consensus
from mkcf.core.kernels import SparseKernel
from mkcf.core.quality.choose_k import graph_quality
from mkcf.core.quality.confidence import confidence
from mkcf.core.quality.metrics import scores


def affinity(seed, nodes=40, density=0.2):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.uniform(0.1, 1, (nodes, nodes)) * (rng.random((nodes, nodes)) < density), 1)
    return (upper + upper.T).astype(np.float32).astype(np.float64)


def arrays(matrix):
    rows = csr_array(matrix)
    return rows.indptr.astype(np.int64), rows.indices.astype(np.int32), rows.data.astype(np.float32)


def as_graph(A):
    return graph.Graph(*arrays(A), A.sum(axis=1))


def as_kernel(A):
    degree = A.sum(axis=1)
    K = (eye_array(len(A)) + A / np.sqrt(np.outer(degree, degree))) / 2
    return SparseKernel(*arrays(K), degree.astype(np.float32))


def dense(sparse):
    return csr_array((sparse.data, sparse.indices, sparse.indptr), (sparse.nodes,) * 2).toarray()


def association(A, labels):
    member = np.eye(labels.max() + 1)[labels]
    between = member.T @ A @ member
    return np.sum(between.diagonal() / between.sum(axis=1))


LABELS = np.arange(40, dtype=np.int32) % 4
ONES = np.ones(3000, np.int64)


def test_contraction_sums_the_edges_between_groups():
    A, member = affinity(0), np.eye(4)[LABELS]
    coarse = graph.contract(as_graph(A), LABELS)
    np.testing.assert_allclose(dense(coarse), member.T @ A @ member, rtol=1e-6)
    np.testing.assert_allclose(coarse.volume, A.sum(axis=1) @ member)


def test_added_edges_run_both_ways():
    A = affinity(0)
    wider = graph.add_edges(as_graph(A), np.array([[39, 0, 5], [0, 7, 39]]), np.array([1.0, 2, 3]))
    A[[39, 0, 5, 0, 7, 39], [0, 7, 39, 39, 0, 5]] += [1, 2, 3] * 2
    np.testing.assert_allclose(dense(wider), A, rtol=1e-6)
    np.testing.assert_allclose(wider.volume, A.sum(axis=1))


def test_scaled_edges_give_new_volumes():
    A = affinity(0)
    scaled = graph.scale_edges(as_graph(A), lambda starts, ends: 1 + starts + 2 * ends)
    A *= 1 + np.arange(40)[:, None] + 2 * np.arange(40)
    np.testing.assert_allclose(dense(scaled), A, rtol=1e-6)
    np.testing.assert_allclose(scaled.volume, A.sum(axis=1), rtol=1e-6)


def test_sharpening_squares_and_rescales():
    A = affinity(0)
    scale = np.sqrt(A.sum(axis=1) / (A**2).sum(axis=1))
    sharp = graph.sharpen(as_graph(A))
    np.testing.assert_allclose(dense(sharp), A**2 * np.outer(scale, scale), rtol=1e-5)


def test_the_holding_resolution_is_where_modularity_would_first_merge_two_clusters():
    A, member = affinity(0), np.eye(4)[LABELS]
    between, volume = member.T @ A @ member * (1 - np.eye(4)), A.sum(axis=1) @ member
    resolution = multilevel.holding_resolution(as_graph(A), LABELS)
    gains = between - resolution * np.outer(volume, volume) / A.sum()
    assert gains.max() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_refining_lowers_the_normalised_cut_and_empties_no_cluster(seed):
    A = affinity(seed)
    labels = moves.refine(as_graph(A), LABELS, np.random.default_rng(0))
    assert set(labels) == {0, 1, 2, 3}
    assert association(A, labels) > association(A, LABELS) + 0.5


def test_louvain_moves_find_cliques():
    A = (LABELS[:, None] == LABELS) * (1 - np.eye(40)) + 0.05 * affinity(0)
    found = moves.find_communities(as_graph(A), 1, np.random.default_rng(0))
    assert scores(found, LABELS)["ari"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_linkage_makes_the_greedy_merges(seed):
    A = affinity(seed) + np.diag(np.linspace(0.5, 3, 40))
    volume = A.sum(axis=1)
    groups, expected = {node: [node] for node in range(40)}, []

    def score(pair):
        a, b = (groups[name] for name in pair)
        return A[np.ix_(a, b)].sum() / (volume[a].sum() * volume[b].sum())

    while len(groups) > 1:
        expected.append(list(max(combinations(groups, 2), key=score)))
        groups[expected[-1][0]] += groups.pop(expected[-1][1])
    assert linkage.merge_order(as_graph(A)).tolist() == expected


def test_components_are_scipys():
    A = affinity(1, 80, 0.02)
    count, expected = connected_components(A)
    assert count > 5
    assert scores(linkage.connected_components(as_graph(A)), expected)["ari"] == 1


def test_an_outlier_joins_its_neighbour_and_takes_no_cluster():
    A = np.pad((LABELS[:, None] == LABELS) + 0.01, (0, 2))
    A[40, 41] = A[41, 40] = 0.5
    A[40, 3] = A[3, 40] = 1e-5
    labels = linkage.agglomerate(as_graph(A), 4, floor=5)
    assert scores(labels, np.r_[LABELS, 3, 3])["ari"] == 1


def test_the_consensus_outvotes_each_partitions_own_mistakes():
    rng, truth = np.random.default_rng(0), np.arange(3000) % 5
    guesses = np.where(rng.random((9, 3000)) < 0.05, rng.integers(5, size=(9, 3000)), truth)
    renamed = [rng.permutation(5).astype(np.int32)[guess] for guess in guesses]
    assert scores(consensus(renamed, np.ones(9), ONES, 30), truth)["acc"] == 1


def test_one_partition_with_many_votes_outweighs_two_with_few():
    first, second = np.arange(3000, dtype=np.int32) % 2, np.arange(3000, dtype=np.int32) // 1500
    agreed = consensus([second, second, first], np.array([1, 1, 3]), ONES, 30)
    assert scores(agreed, first)["acc"] == 1


def test_fusion_confidence_and_quality_follow_the_weighted_sum():
    parts, weights = [affinity(seed) for seed in range(3)], np.array([0.3, 0, 0.7])
    kernels, A = list(map(as_kernel, parts)), np.tensordot(weights, parts, 1)
    np.testing.assert_allclose(fusion.fused_affinity(kernels, weights).toarray(), A, rtol=1e-5)
    inside, degree = A * (LABELS[:, None] == LABELS), A.sum(axis=1)
    walk = inside / degree[:, None]
    expected = (walk @ walk).sum(axis=1)
    np.testing.assert_allclose(confidence(kernels, weights, LABELS), expected, atol=1e-6)
    modularity = inside.sum() / A.sum() - np.sum((np.bincount(LABELS, degree) / A.sum()) ** 2)
    expected = 1 - association(A, LABELS) / 4, modularity
    assert graph_quality(kernels, weights, LABELS) == pytest.approx(expected, abs=1e-6)
    assert fusion.agreement(as_kernel(A), LABELS) == pytest.approx(modularity, abs=1e-6)


def test_a_full_row_keeps_its_strongest_edges(monkeypatch):
    monkeypatch.setattr(fusion, "row_limit", lambda samples: 5)
    A = affinity(0, density=0.6)
    strongest = A * (np.sort(A)[:, [-5]] <= A)
    np.testing.assert_allclose(dense(fusion.fuse([as_kernel(A)], [1])), strongest, rtol=1e-5)


def test_full_rows_favour_no_view_for_coming_first(monkeypatch):
    monkeypatch.setattr(fusion, "row_limit", lambda samples: 5)
    first = affinity(0, density=0.9) * (LABELS[:, None] == LABELS)
    second = affinity(1, density=0.3) * (LABELS[:, None] != LABELS)
    kernels = [as_kernel(A * (least < A)) for A in (first, second) for least in (0.3, 0.2, 0)]
    kept = dense(fusion.fuse(kernels, np.ones(6)))
    assert 0.3 < kept[second > 0].sum() / kept.sum() < 0.7


def test_a_sample_is_not_the_weaker_for_being_in_fewer_kernels():
    A = affinity(0, density=0.5)
    lacking = as_kernel(A[:20, :20])
    indptr = np.r_[lacking.indptr, np.full(20, lacking.indptr[-1])]
    lacking = lacking._replace(indptr=indptr, degree=np.pad(lacking.degree, (0, 20)))
    fused = dense(fusion.fuse([as_kernel(A), lacking], [0.5, 0.5]))
    np.testing.assert_allclose(fused[:20, :20], A[:20, :20], rtol=1e-5)
    np.testing.assert_allclose(fused[20:, 20:], A[20:, 20:], rtol=1e-5)
