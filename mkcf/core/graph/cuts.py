"""Clusters from a tree. Every graph here has the tree's places as its nodes."""

from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from mkcf.catalog import Links
from mkcf.core.graph.borders import valley_depth
from mkcf.core.graph.edges import NO_GROUP, Edges, Graph, row_end
from mkcf.core.graph.fusion import Fused, components
from mkcf.core.graph.tree import grow, runs, speck_size
from mkcf.core.graph.tuning import CHANCE_DEPTH, LEAST_REFINED, PIECES, TESTED
from mkcf.core.jit import compiled
from mkcf.types import Floats, Indices, Labels, Mask, Positions


class Cut(NamedTuple):
    """Runs of places. Some are the cores of clusters, and the rest are specks."""

    ends: Indices  # from 0 to the number of places
    is_core: Mask

    @property
    def clusters(self) -> int:
        return int(np.count_nonzero(self.is_core))


class Cutter:
    """Grows a graph's tree, and cuts it in any number of ways."""

    def __init__(self, fused: Fused, is_empty: Mask, min_size: int = 1) -> None:
        """An empty sample is in no cluster, unless there are too few others."""
        self.tree = tree = grow(fused.graph, fused.partitions, fused.bridges)
        self.graph = fused.graph.contract(tree.places())
        self.spread, self._min_size = fused.spread, min_size
        self._is_empty = is_empty[tree.order]
        # Cutting off an empty sample gives no cluster.
        unlinked = slice(tree.unlinked)
        tree.smaller[unlinked][self._is_empty[tree.borders[unlinked]]] = 0
        self._groups = tree.ends(tree.apart)  # of those that stand apart
        self._depth = cache(partial(valley_depth, tree, self.graph))

    def into(self, clusters: int) -> Cut:
        """Exactly so many clusters.

        A small group that stands apart gets one, unless it would replace a border beyond doubt.
        """
        tree, mean = self.tree, self.graph.nodes / clusters
        small = max(mean / PIECES, self._min_size)
        splits = tree.weakest_splits(clusters, max(speck_size(mean), self._min_size), small)
        group_sizes = self._sizes(self._groups)
        small_groups = np.count_nonzero((group_sizes < small) & (group_sizes >= self._min_size))
        # They dispute the last splits. One that is beyond doubt stands, with all those before it.
        disputed = splits[splits >= tree.apart][::-1][:small_groups].tolist()
        tested = range(0, len(disputed), 1 + len(disputed) // TESTED)
        given_up = next((n for n in tested if self._is_beyond_doubt(disputed[n])), len(disputed))
        standing = splits[: len(splits) - given_up]
        if not given_up:
            return self._largest(tree.ends_after(standing), clusters)

        cut = self._largest(tree.ends_after(standing, tree.apart), len(standing) + 1)
        is_group_end = np.isin(cut.ends, self._groups)
        is_waiting = is_group_end[:-1] & is_group_end[1:] & ~cut.is_core
        waiting_sizes = self._sizes(cut.ends) * is_waiting
        chosen = np.argsort(-waiting_sizes, kind="stable")[:given_up]
        cut.is_core[chosen[waiting_sizes[chosen] >= self._min_size]] = True
        return cut if cut.clusters == clusters else self.level(clusters)

    def natural(self, level: int, clouds: list[int]) -> Cut:
        """A level with every group that stands apart as a cluster, and these groups left whole."""
        level = min(level, 1 + int(np.count_nonzero(self.tree.smaller >= self._min_size)))
        ends = self.tree.ends_after(self._splits(level), self.tree.apart)
        is_core = self._largest(ends, level).is_core
        group = np.searchsorted(self._groups, ends[:-1], side="right") - 1
        is_divided = np.bincount(group, is_core) > 1
        is_divided[clouds] = False
        is_kept = is_divided[group] | np.isin(ends[:-1], self._groups)
        is_core |= ~is_divided[group]
        is_core &= self._sizes(self._groups)[group] >= self._min_size
        if not is_core.any():  # all samples are empty
            return Cut(ends[[0, -1]], np.ones(1, np.bool_))
        return Cut(np.append(ends[:-1][is_kept], ends[-1]), is_core[is_kept])

    def level(self, clusters: int) -> Cut:
        """The tree's weakest splits, whether they are real or not."""
        return self._largest(self.tree.ends_after(self._splits(clusters)), clusters)

    def clouds(self, level: int) -> list[int]:
        """The groups that a level divides with no real border. Only the largest are tested."""
        splits = self._splits(level)
        inner = splits[splits >= self.tree.apart]
        group = np.searchsorted(self._groups, self.tree.borders[inner], side="right") - 1
        divided = np.unique(group)
        largest = divided[np.argsort(-np.diff(self._groups)[divided], kind="stable")[:TESTED]]
        tested = {one: inner[group == one][:TESTED].tolist() for one in largest.tolist()}
        return [one for one, own in tested.items() if not any(map(self._is_real, own))]

    def labels(self, cut: Cut) -> Labels:
        """Each speck joins the cluster to which it is closest, if anything links it to one."""
        pieces = runs(cut.ends)
        clusters = np.where(cut.is_core, np.cumsum(cut.is_core) - 1, NO_GROUP).astype(np.int32)
        if not cut.is_core.all():
            clusters = attach(self.graph.contract(pieces, self.tree.bridges), clusters)
        labels = clusters[pieces]
        if self._min_size > 1:
            sizes = np.diff(self._groups)
            is_small = np.repeat(sizes < self._min_size, sizes)
            labels = keep_clusters(np.where(is_small, np.int32(NO_GROUP), labels), labels)
        return labels

    def evened(self, labels: Labels) -> Labels:
        """The labels, or others if these leave nearly all in one cluster that has real borders.

        Where fine groups are barely linked, linkage peels them off one by one. The pieces of a
        finer cut are then merged with their volumes squared, which joins the small ones first.
        """
        sizes = np.bincount(labels + 1)[1:]
        clusters, samples = len(sizes), sizes.sum()
        if clusters == 1 or sizes.max() < samples / 2 or PIECES * clusters > samples:
            return labels
        pieces = self.labels(self.level(PIECES * clusters))
        volume = np.bincount(pieces + 1, self.graph.degree)[1:].astype(np.float32)
        top = grow(self.graph.contract(pieces, self.tree.bridges), volume=volume, power=2)
        if top.unlinked >= clusters:
            return labels
        even = np.append(runs(top.ends(clusters - 1))[top.places()], np.int32(NO_GROUP))[pieces]
        if modularity(self.graph, even) <= 2 * modularity(self.graph, labels):
            return labels
        splits = self._splits(PIECES * clusters)
        borders, is_largest = self.tree.borders[splits], labels == sizes.argmax()
        within = splits[is_largest[borders - 1] & is_largest[borders]]
        is_allowed = np.bincount(even + 1)[1:].min() >= self._min_size
        return (
            even
            if is_allowed and any(map(self._is_beyond_doubt, within[:TESTED].tolist()))
            else labels
        )

    def zones(self, labels: Labels) -> Labels:
        """Each cluster's zone. Clusters share one if they share a group that stands apart.

        A tiny cluster has its own, since the affinity of its samples must go mostly to outsiders.
        """
        clusters = int(labels.max()) + 1
        may_move = (labels != NO_GROUP) & (np.bincount(labels + 1) >= LEAST_REFINED)[labels + 1]
        shared = Links(labels, clusters + runs(self._groups), labels).take(may_move)
        return components(clusters + len(self._groups), [shared])[:clusters]

    def _splits(self, clusters: int) -> Positions:
        least = max(speck_size(self.graph.nodes / clusters), self._min_size)
        return self.tree.weakest_splits(clusters, least)

    def _is_real(self, split: int) -> bool:
        """Chance makes deeper valleys in few dimensions, where the degrees vary little."""
        by_chance = np.interp(self.spread, list(CHANCE_DEPTH), list(CHANCE_DEPTH.values()))
        return bool(self._depth(split) > by_chance)

    def _is_beyond_doubt(self, split: int) -> bool:
        """Whether a border is real even if the halves of the samples are not asked."""
        return split < self.tree.apart or self._depth(split, 1 / 2) > 1

    def _sizes(self, ends: Indices) -> Indices:
        """Of these runs. An empty sample is a run of its own, and counts as none."""
        sizes = np.diff(ends)
        return np.where((sizes == 1) & self._is_empty[ends[:-1]], 0, sizes)

    def _largest(self, ends: Indices, clusters: int) -> Cut:
        is_core = np.zeros(len(ends) - 1, np.bool_)
        is_core[np.argsort(-self._sizes(ends), kind="stable")[:clusters]] = True
        return Cut(ends, is_core)


def attach(graph: Graph, labels: Labels, parents: Labels | None = None) -> Labels:
    """Give each node with no label the one that it is closest to, among nodes of its own parent."""
    parents = np.zeros(graph.nodes, np.int32) if parents is None else parents
    while True:
        spread = labels.copy()
        graph.run(_spread, labels, int(labels.max()) + 1, parents, spread)
        if np.array_equal(spread, labels):
            return labels
        labels = spread


def keep_clusters(labels: Labels, previous: Labels, least: int = 1) -> Labels:
    """The labels, except that no sample leaves a cluster that would fall under `least` samples."""
    while True:
        sizes = np.bincount(labels + 1, minlength=previous.max() + 2)
        returns = (sizes < least)[previous + 1] & (labels != previous)
        if not returns.any():
            return labels
        labels = np.where(returns, previous, labels)


def modularity(graph: Graph, labels: Labels) -> float:
    """The share of the affinity that lies within clusters, less the share by chance."""
    volume = np.bincount(labels + 1, graph.degree)[1:]
    total = float(graph.degree.sum(dtype=np.float64)) or 1.0
    return float(inside(graph, labels).sum() / total - np.sum((volume / total) ** 2))


def inside(graph: Graph, labels: Labels) -> Floats:
    """The affinity within each cluster."""
    clusters = int(labels.max()) + 1

    def sums(edges: Edges) -> Floats:
        own = labels[edges["row"]]
        within = edges["affinity"] * (own == labels[edges["column"]])
        return np.bincount(own + 1, within, clusters + 1).astype(np.float64)

    return np.asarray(reduce(np.add, graph.map(sums))[1:])


@compiled
def _spread(edges: Edges, labels: Labels, count: int, parents: Labels, spread: Labels) -> None:
    totals = np.zeros(count + 1)  # for each label; the last is that of NO_GROUP
    first = 0
    while first < len(edges):
        row, last = edges[first].row, row_end(edges, first)
        if labels[row] == NO_GROUP:
            most = 0.0
            for edge in edges[first:last]:
                label = labels[edge.column]
                if label != NO_GROUP and parents[edge.column] == parents[row]:
                    totals[label] += edge.closeness
                    if totals[label] > most:
                        most = totals[label]
                        spread[row] = label
            for edge in edges[first:last]:
                totals[labels[edge.column]] = 0
        first = last
