"""The average-linkage tree of a graph, built in rounds of one pass over the edges each.

In a round every group may join its nearest one, unless that has a much nearer one of its own. This
is the idea of "TeraHAC: Hierarchical Agglomerative Clustering of Trillion-Edge Graphs".
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.core.graph.edges import TINY, Edges, Graph, join, regroup
from mkcf.core.graph.tuning import MANY_EDGES, SPECK, TOLERANCES
from mkcf.core.jit import compiled, compiled_inner
from mkcf.types import Indices, Labels, Positions, Singles

NOBODY = -1


@dataclass(frozen=True)
class Tree:
    """The nodes in an order in which every branch is a run of consecutive places.

    So each of the splits lies between two places, and any cut is a set of such borders. The splits
    are listed from the weakest link to the strongest. Those between groups that nothing links come
    first, then the others between groups that stand apart, then those within a group.
    """

    order: Indices  # the node at each place
    borders: Indices  # for each split, the first place of its right side
    left: Indices  # the size of its left side
    right: Indices
    smaller: Indices  # the lesser of the two
    linkage: Singles
    # How many splits give the groups that nothing links, and each finer set that stands apart.
    splits_apart: list[int]
    bridges: Edges  # the nearest pairs between such groups, by their places

    @property
    def unlinked(self) -> int:
        return self.splits_apart[0]

    @property
    def apart(self) -> int:
        return self.splits_apart[-1]

    def places(self) -> Indices:
        """Each node's place."""
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places), dtype=np.int32)
        return places

    def branch(self, split: int) -> slice:
        """The places that a split divides."""
        border = int(self.borders[split])
        return slice(border - int(self.left[split]), border + int(self.right[split]))

    def ends(self, splits: int) -> Indices:
        """Where the pieces start and end, once the first so many splits are made."""
        borders = np.sort(self.borders[:splits])
        return np.concatenate([[0], borders, [len(self.order)]], dtype=np.int32)

    def ends_after(self, splits: Positions, least: int = 0) -> Indices:
        """Of the pieces, after these splits, all weaker ones, and at least the first so many.

        Groups that nothing links are always split.
        """
        return self.ends(max(int(splits.max(initial=-1)) + 1, self.unlinked, least))

    def weakest_splits(self, clusters: int, least: float, least_apart: float = 0) -> Positions:
        """The first splits that give so many clusters, each of `least` nodes if that can be.

        One between groups that stand apart also needs `least_apart` on each side.
        """
        for size, size_apart in ((least, least_apart), (least, 0), (least / 2, 0), (1, 0), (0, 0)):
            is_large_enough = self.smaller >= size
            is_large_enough[: self.apart] &= self.smaller[: self.apart] >= size_apart
            splits = np.flatnonzero(is_large_enough)[: clusters - 1]
            if len(splits) == clusters - 1:
                break
        return splits


def speck_size(mean: float) -> float:
    """A group is a speck if it is smaller than this, among clusters of this mean size."""
    share, root_share = SPECK
    return max(share * mean, root_share * math.sqrt(mean))


def runs(ends: Indices) -> Labels:
    """The run that each place is in."""
    return np.repeat(np.arange(len(ends) - 1, dtype=np.int32), np.diff(ends))


class _Groups(NamedTuple):
    """The branches so far. Each is a chain of nodes, and a node of the contracted graph."""

    head: Indices
    tail: Indices
    size: Indices
    volume: Singles
    weakest: Singles  # linkage, among its merges in this stage


class _Merges(NamedTuple):
    """For each node, the merge that put another after it in a chain."""

    following: Indices
    left: Indices
    right: Indices
    linkage: Singles
    stage: NDArray[np.int16]


def grow(
    graph: Graph,
    partitions: Sequence[Labels] = (),
    bridges: Callable[[Labels], Edges] = lambda _: join([]),
    volume: Singles | None = None,
    power: int = 1,
) -> Tree:
    """Merge by the closeness between two groups over the product of their volumes, to this power.

    The groups of each partition are completed before any is joined to another. Once the graph's
    edges can do no more within the first, `bridges` gives further ones.
    A node's volume is its degree, unless it is given.
    """
    growth = _Growth(graph, graph.degree if volume is None else volume, power)
    stages = [*partitions, None]
    growth.merge_within(stages[0], 0)
    across = growth.add_edges(bridges)
    for stage, partition in enumerate(stages, 1):
        growth.merge_within(partition, stage)
    return growth.finish(across)


class _Growth:
    def __init__(self, graph: Graph, volume: Singles, power: int) -> None:
        nodes = graph.nodes
        self._graph, self._power = graph, power
        self._group_of = np.arange(nodes, dtype=np.int32)
        self._groups = _Groups(
            head=np.arange(nodes, dtype=np.int32),
            tail=np.arange(nodes, dtype=np.int32),
            size=np.ones(nodes, np.int32),
            volume=np.where(volume > 0, volume, 1).astype(np.float32),
            weakest=np.empty(nodes, np.float32),
        )
        self._merges = _Merges(
            following=np.full(nodes, NOBODY, np.int32),
            left=np.zeros(nodes, np.int32),
            right=np.zeros(nodes, np.int32),
            linkage=np.zeros(nodes, np.float32),
            stage=np.zeros(nodes, np.int16),
        )

    def merge_within(self, partition: Labels | None, stage: int) -> None:
        """Merge until no edge is left within any group of the partition."""
        self._groups.weakest[:] = np.inf
        while self._graph.edges:
            graph, groups = self._graph, self._groups
            parts = np.zeros(graph.nodes, np.int32) if partition is None else partition[groups.head]
            nearest = np.full(graph.nodes, NOBODY, np.int32)
            linkage = np.zeros(graph.nodes, np.float32)
            graph.run(_find_nearest, groups.volume**self._power, parts, nearest, linkage)
            if (nearest == NOBODY).all():
                return
            least, most = TOLERANCES
            tolerance = min(max(least, 1 + (graph.edges / MANY_EDGES) ** 2), most)
            turns = np.argsort(-linkage, kind="stable")
            joined = _merge(
                groups, self._merges, turns, nearest, linkage, tolerance, self._power, stage
            )
            remains = joined == np.arange(graph.nodes)
            numbers = np.cumsum(remains, dtype=np.int32)[joined] - 1
            del parts, nearest, linkage, turns, joined
            self._groups = _Groups(*(array[remains] for array in groups))
            self._group_of = numbers[self._group_of]
            self._graph = graph.contract(numbers)

    def add_edges(self, between: Callable[[Labels], Edges]) -> Edges:
        """Add the edges between nodes that `between` gives for the present groups."""
        graph = self._graph
        edges = between(self._group_of) if graph.nodes > 1 else join([])
        if len(edges):
            unchanged = np.arange(graph.nodes, dtype=np.int32)
            self._graph = graph.contract(unchanged, regroup(edges, self._group_of))
        return edges

    def finish(self, bridges: Edges) -> Tree:
        """Chain what is left, from the largest group to the smallest."""
        groups, merges = self._groups, self._merges
        by_size = np.argsort(-groups.size, kind="stable")
        tails = groups.tail[by_size[:-1]]
        merges.following[tails] = groups.head[by_size[1:]]
        merges.left[tails] = np.cumsum(groups.size[by_size[:-1]])
        merges.right[tails] = groups.size[by_size[1:]]
        merges.stage[tails] = np.iinfo(np.int16).max
        order = _chain(merges.following, groups.head[by_size[0]])
        ends = order[:-1]
        left, right = merges.left[ends], merges.right[ends]
        linkage, stage = merges.linkage[ends], merges.stage[ends]
        # A split comes before those below it. Among unlinked groups the larger are split off first.
        size = np.where(stage == np.iinfo(np.int16).max, right, left + right)
        splits = np.lexsort((-size, linkage, -stage)).astype(np.int32)
        places = np.empty_like(order)
        places[order] = np.arange(len(order), dtype=np.int32)
        of_each_stage = np.unique(-stage[stage > 0], return_counts=True)[1]
        return Tree(
            order,
            splits + 1,
            left[splits],
            right[splits],
            np.minimum(left, right)[splits],
            linkage[splits],
            splits_apart=sorted({len(tails), *np.cumsum(of_each_stage).tolist()}),
            bridges=regroup(bridges, places),
        )


@compiled
def _find_nearest(
    edges: Edges, volume: Singles, parts: Labels, nearest: Indices, linkage: Singles
) -> None:
    """Each row's strongest link within its part. A hash breaks ties, so that no row is favoured."""
    for edge in edges:
        row, column = edge.row, edge.column
        strength = max(edge.closeness / volume[row] / volume[column], TINY)
        if strength < linkage[row] or parts[row] != parts[column]:
            continue
        if strength > linkage[row] or _hash(row, column) > _hash(row, nearest[row]):
            nearest[row] = column
            linkage[row] = strength


@compiled_inner
def _hash(one: int, other: int) -> np.uint64:
    mixed = (np.uint64(min(one, other)) << np.uint64(32)) | np.uint64(max(one, other))
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)


@compiled
def _merge(
    groups: _Groups,
    merges: _Merges,
    turns: NDArray[np.intp],
    nearest: Indices,
    linkage: Singles,
    tolerance: float,
    power: int,
    stage: int,
) -> Indices:
    """One round. Returns the group that each has joined, which may be itself.

    Several can join one group, until its growth has weakened their links too much. So a star takes
    few rounds.
    """
    joined = np.arange(len(turns)).astype(np.int32)
    volume_before = groups.volume.copy()
    has_merged = np.zeros(len(turns), np.bool_)
    for guest in turns:
        host = nearest[guest]
        if host == NOBODY or has_merged[guest] or joined[host] != host:
            continue
        strength = linkage[guest] * (volume_before[host] / groups.volume[host]) ** power
        if strength * tolerance < linkage[host]:
            continue
        # No merge counts as stronger than those below it.
        groups.weakest[host] = min(strength, groups.weakest[host], groups.weakest[guest])
        end = groups.tail[host]
        merges.following[end] = groups.head[guest]
        merges.left[end] = groups.size[host]
        merges.right[end] = groups.size[guest]
        merges.linkage[end] = groups.weakest[host]
        merges.stage[end] = stage
        groups.tail[host] = groups.tail[guest]
        groups.size[host] += groups.size[guest]
        groups.volume[host] += groups.volume[guest]
        joined[guest] = host
        has_merged[guest] = has_merged[host] = True
    return joined


@compiled
def _chain(following: Indices, head: int) -> Indices:
    order = np.empty_like(following)
    for place in range(len(order)):
        order[place] = head
        head = following[head]
    return order
