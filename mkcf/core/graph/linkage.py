"""Average linkage on a sparse graph, and cutting its tree without wasting clusters on outliers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.core.graph.csr import Graph, contract, renumber
from mkcf.core.graph.moves import absorb
from mkcf.core.jit import compiled
from mkcf.types import Floats, Indices, Labels


class _Groups(NamedTuple):
    """The groups so far. Each is named by its first node, and its nodes form a linked list."""

    owner: Labels  # each node's group
    following: Indices  # each node's successor in its group, or -1
    last: Indices
    volume: Floats
    ceiling: Floats  # the height of the merge that made each group


class _Walk(NamedTuple):
    chain: Indices  # each group in it is the best neighbour of the one before
    link: Floats  # the weight from the chain's last group to each other; zero between steps
    linked: Indices  # those that it has an edge to


def merge_order(graph: Graph) -> NDArray[np.int32]:
    """(merges, 2): a group and the one it absorbs, by falling w(A, B) / (vol A vol B)."""
    nodes = np.arange(graph.nodes, dtype=np.int32)
    merges, heights = np.empty((graph.nodes, 2), np.int32), np.full(graph.nodes, -1.0)
    ends, ceiling = np.full_like(nodes, -1), np.full(graph.nodes, np.inf)
    groups = _Groups(nodes.copy(), ends, nodes, graph.volume.copy(), ceiling)
    walk = _Walk(np.empty_like(nodes), np.zeros(graph.nodes), np.empty_like(nodes))
    _follow_chains(graph, groups, walk, merges, heights)
    return merges[np.argsort(-heights, kind="stable")[: np.count_nonzero(heights >= 0)]]


def connected_components(graph: Graph) -> Labels:
    """Each node's connected component."""
    return groups_after(merge_order(graph), graph.nodes)


def agglomerate(graph: Graph, clusters: int, floor: float) -> Labels:
    """Exactly `clusters` groups, of a graph with at least as many nodes.

    Merging stops when the groups with a volume of `floor` have fallen to that number. They are
    kept, and the others join their strongest neighbours.
    """
    merges = merge_order(graph)[: graph.nodes - clusters]
    large = _count_large(merges, graph.volume, floor)
    stop = len(merges) - int(np.argmax(large[::-1]))  # the last peak
    while stop < len(merges) and large[stop] > clusters:
        stop += 1
    groups = groups_after(merges[:stop], graph.nodes)
    kept = np.argsort(-np.bincount(groups, graph.volume), kind="stable")[:clusters].astype(np.int32)
    while len(spare := np.delete(np.arange(groups.max() + 1), kept)):
        joined = absorb(contract(graph, groups), spare)
        if joined.max() == groups.max():
            break
        groups, kept = joined[groups], joined[kept]
    # No edge says where the remaining components belong, so deal them out, smallest cluster first.
    label = np.empty(groups.max() + 1, np.int32)
    label[kept], label[spare] = np.arange(clusters)[::-1], np.arange(len(spare)) % clusters
    return label[groups]


def _count_large(merges: NDArray[np.int32], volume: Floats, floor: float) -> list[int]:
    """How many groups reach `floor`, at first and after each merge."""
    volumes, counts = volume.tolist(), [int(np.count_nonzero(volume >= floor))]
    for kept, absorbed in merges.tolist():
        before = int(volumes[kept] >= floor) + int(volumes[absorbed] >= floor)
        volumes[kept] += volumes[absorbed]
        counts.append(counts[-1] - before + (volumes[kept] >= floor))
    return counts


def groups_after(merges: NDArray[np.int32], nodes: int) -> Labels:
    """Each node's group, once these rows of `merge_order` are done."""
    owner = np.arange(nodes)
    owner[merges[:, 1]] = merges[:, 0]
    while not np.array_equal(higher := owner[owner], owner):
        owner = higher
    return renumber(owner)


@compiled
def _follow_chains(
    graph: Graph, groups: _Groups, walk: _Walk, merges: Indices, heights: Floats
) -> None:
    """The nearest-neighbour chain (Murtagh, "A survey of recent advances in hierarchical
    clustering algorithms", 1983): walk from group to best neighbour, and merge where the walk
    meets itself.

    A merge never raises a score, so this finds the greedy merges, though out of order.
    """
    indptr, indices, data, _ = graph
    owner, following, last, volume, ceiling = groups
    chain, link, linked = walk
    done = 0
    for start in range(len(owner)):
        length = 0
        while length > 0 or owner[start] == start:
            if length == 0:
                chain[0], length = start, 1
            group = node = chain[length - 1]
            count = 0
            while node >= 0:
                for edge in range(indptr[node], indptr[node + 1]):
                    other = owner[indices[edge]]
                    if other != group:
                        if link[other] == 0:
                            linked[count] = other
                            count += 1
                        link[other] += data[edge]
                node = following[node]
            best, height = -1, -1.0
            for place in range(count):
                other = linked[place]
                score = link[other] / (volume[group] * volume[other])
                if score > height:
                    best, height = other, score
                link[other] = 0
            if best < 0 and length == 1:
                break
            if best < 0:  # a row that was cut short does not return every edge
                best, height = chain[length - 2], 0.0
            place = length - 2
            while place >= 0 and chain[place] != best:
                place -= 1
            if place < 0:
                chain[length] = best
                length += 1
                continue
            length = place
            # The lower name survives, so `start` keeps its own until its component is whole.
            best, group = min(best, group), max(best, group)
            heights[done] = ceiling[best] = min(height, min(ceiling[best], ceiling[group]))
            merges[done, 0], merges[done, 1] = best, group
            done += 1
            volume[best] += volume[group]
            following[last[best]] = node = group
            last[best] = last[group]
            while node >= 0:
                owner[node] = best
                node = following[node]
