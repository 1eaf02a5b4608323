"""The tree, against average linkage done one merge at a time."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from sklearn.metrics import adjusted_rand_score

from mkcf.core.graph import tree as trees
from mkcf.core.graph.edges import make_edges
from mkcf.core.graph.members import confidence, representatives
from mkcf.core.graph.tree import grow, runs
from tests.core.graph.common import graph_of, matrix_of, random_affinity


def labels_after(tree, splits):
    return runs(tree.ends(splits))[tree.places()]


def average_linkage(closeness, volume):
    """The labels after each merge."""
    labels = np.arange(len(volume))
    while len(set(labels)) > 1:
        members = labels[:, None] == np.unique(labels)
        linkage = members.T @ closeness @ members / np.outer(volume @ members, volume @ members)
        np.fill_diagonal(linkage, -1)
        first, second = np.unique(labels)[list(np.unravel_index(linkage.argmax(), linkage.shape))]
        labels = np.where(labels == second, first, labels)
        yield labels


@pytest.mark.parametrize("seed", range(4))
def test_with_no_tolerance_the_rounds_give_exact_average_linkage(seed, monkeypatch):
    monkeypatch.setattr(trees, "TOLERANCES", (1.00001, 1.00001))
    affinity = random_affinity(60, 12, seed)
    graph = graph_of(affinity, np.random.default_rng(seed).uniform(0.3, 3, affinity.nnz // 2))
    tree = grow(graph)
    for labels in average_linkage(matrix_of(graph, "closeness").toarray(), graph.degree):
        assert adjusted_rand_score(labels, labels_after(tree, len(set(labels)) - 1)) == 1


def test_every_split_comes_before_those_in_its_branch():
    tree = grow(graph_of(random_affinity(500, 8, seed=0)))
    for split in range(tree.unlinked, len(tree.borders)):
        branch, earlier = tree.branch(split), tree.borders[:split]
        assert not ((earlier > branch.start) & (earlier < branch.stop)).any()


def test_a_star_takes_few_rounds():
    leaves = np.arange(1, 5000)
    graph = graph_of(coo_array((np.ones(len(leaves)), (0 * leaves, leaves)), (5000, 5000)))
    files, new_scratch = [], graph.workspace.new_scratch
    graph.workspace.room = 0  # so that each round opens two files
    graph.workspace.new_scratch = lambda: files.append(None) or new_scratch()
    assert sorted(grow(graph).order) == list(range(5000))
    assert 0 < len(files) / 2 < 100


def test_partitions_are_completed_first_and_bridges_join_what_the_edges_do_not():
    # Four linked pairs of nodes. Edges join pairs 0 and 1 strongly, and a bridge joins 0 and 2.
    affinity = np.kron(np.eye(4), [[0, 1], [1, 0]])
    affinity[1, 2] = affinity[2, 1] = 9
    pairs = np.arange(8, dtype=np.int32) // 2
    tree = grow(graph_of(affinity), [pairs], lambda _: make_edges(*np.int32([[0], [4]]), 0.1, 0.1))
    assert tree.splits_apart == [1, 3]
    for splits, groups in ((1, [0, 0, 0, 1]), (2, [0, 0, 1, 2]), (3, [0, 1, 2, 3])):
        assert adjusted_rand_score(np.repeat(groups, 2), labels_after(tree, splits)) == 1


def test_confidence_and_representatives_are_as_on_the_dense_matrix():
    affinity, rng = random_affinity(80, 10, seed=0), np.random.default_rng(0)
    graph = graph_of(affinity, rng.lognormal(0, 2, affinity.nnz // 2))
    labels = rng.integers(-1, 3, 80).astype(np.int32)
    closeness = matrix_of(graph, "closeness").toarray().astype(float)
    within = closeness * ((labels[:, None] == labels) & (labels >= 0))
    total = closeness.sum(axis=1)
    stays = np.linalg.matrix_power(within / total[:, None], 2).sum(axis=1)
    shortness = total / graph.degree
    nearness = np.minimum(2 * shortness / (closeness @ shortness / total), 1)
    assert nearness.min() < 0.5
    np.testing.assert_allclose(confidence(graph, labels), stays * nearness, rtol=1e-4)
    centrality = np.linalg.matrix_power(within, 3).sum(axis=1)
    expected = [np.argmax(centrality * (labels == cluster)) for cluster in range(3)]
    assert representatives(graph, labels).tolist() == expected
