"""How firmly each sample belongs to its cluster, and which is the most central."""

import numpy as np

from mkcf.core.graph.edges import NO_GROUP, Edges, Graph
from mkcf.core.jit import compiled
from mkcf.types import Floats, Indices, Labels, Singles

WALK = 2  # steps


def confidence(graph: Graph, labels: Labels) -> Singles:
    """The chance that a short random walk from a sample stays inside the sample's cluster.

    The walk follows the closeness. It is lowered for a sample whose edges are over twice as long
    as those of its neighbours, in proportion. A sample with no edge or no cluster gets 0.
    """
    everywhere, ones = np.zeros(graph.nodes, np.int32), np.ones(graph.nodes)
    total = np.maximum(_gather(graph, everywhere, ones), 1e-300)
    stays = ones
    for _ in range(WALK):
        stays = _gather(graph, labels, stays) / total
    shortness = total / np.maximum(graph.degree, 1e-30)
    of_neighbors = _gather(graph, everywhere, shortness) / total
    nearness = np.minimum(2 * shortness / np.maximum(of_neighbors, 1e-300), 1)
    return np.minimum(stays * nearness, 1).astype(np.float32)


def representatives(graph: Graph, labels: Labels) -> Indices:
    """Each cluster's most central member: the one with the most closeness to central members."""
    centrality = np.ones(graph.nodes)
    for _ in range(WALK + 1):
        centrality = _gather(graph, labels, centrality)
    most = np.zeros(labels.max() + 2)  # the last is that of NO_GROUP
    np.maximum.at(most, labels, centrality)
    central = np.flatnonzero((centrality == most[labels]) & (labels != NO_GROUP))
    return central[np.unique(labels[central], return_index=True)[1]].astype(np.int32)


def _gather(graph: Graph, labels: Labels, values: Floats) -> Floats:
    """For each sample, the values of its neighbours in its own cluster, weighted by closeness."""
    sums = np.zeros(graph.nodes)
    graph.run(_add_within, labels, values, sums)
    return sums


@compiled
def _add_within(edges: Edges, labels: Labels, values: Floats, sums: Floats) -> None:
    for edge in edges:
        if labels[edge.row] == labels[edge.column] != NO_GROUP:
            sums[edge.row] += edge.closeness * values[edge.column]
