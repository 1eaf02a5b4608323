"""Average linkage on a sparse graph."""

import heapq

import numpy as np
from numpy.typing import NDArray

from mkcf.core.graph import Graph


def average_linkage(graph: Graph) -> NDArray[np.int64]:
    """Merge the pair with the highest w(A, B) / (vol A vol B) until no edge joins two groups.

    Returns (merges, 2): the group that survives and the one that it absorbs, each named by a node.
    A merge never raises a group's best score, so a stale score in the heap is an upper bound.
    """
    owner = np.arange(graph.nodes)
    volume = graph.volume.copy()
    rows = {
        node: (graph.indices[first:last], graph.data[first:last].astype(np.float64))
        for node, (first, last) in enumerate(zip(graph.indptr, graph.indptr[1:], strict=False))
        if (graph.indices[first:last] != node).any()
    }
    members = {node: [node] for node in rows}
    heap = [(-np.inf, node) for node in rows]
    merges = []
    while heap:
        _, group = heapq.heappop(heap)
        if group not in rows:
            continue
        ends, weights = rows[group]
        outside = owner[ends] != group
        ends, places = np.unique(owner[ends[outside]], return_inverse=True)
        weights = np.bincount(places, weights[outside])
        rows[group] = ends, weights
        if not len(ends):
            continue
        scores = weights / (volume[group] * volume[ends])
        score, other = float(scores.max()), int(ends[scores.argmax()])
        if not heap or -score <= heap[0][0]:
            if len(members.setdefault(other, [other])) > len(members[group]):
                group, other = other, group
            empty = ends[:0], weights[:0]
            both = rows.get(group, empty), rows.pop(other, empty)
            rows[group] = np.concatenate([b[0] for b in both]), np.concatenate([b[1] for b in both])
            owner[members[other]] = group
            members[group] += members.pop(other)
            volume[group] += volume[other]
            merges.append((group, other))
        heapq.heappush(heap, (-score, group))
    return np.array(merges, np.int64).reshape(-1, 2)


def cut_tree(merges: NDArray[np.int64], nodes: int) -> NDArray[np.int64]:
    """Each node's group after `merges`."""
    owner = np.arange(nodes)
    for kept, absorbed in merges[::-1].tolist():
        owner[absorbed] = owner[kept]
    return owner
