"""Clusters from a tree. Every graph here has the tree's places as its nodes."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from mkcf.catalog import Links
from mkcf.core.graph.borders import evidence
from mkcf.core.graph.edges import NO_GROUP, Edges, Graph, row_end
from mkcf.core.graph.fusion import Fused, components
from mkcf.core.graph.tree import Tree, grow
from mkcf.core.graph.tuning import PIECES, SPECK
from mkcf.core.jit import compiled
from mkcf.types import Floats, Indices, Labels, Mask, Positions

TESTED = 16  # of a group's splits, before it is taken for one cloud


class Cut(NamedTuple):
    """Runs of places. Some are the cores of clusters, and the rest are specks."""

    ends: Indices  # from 0 to the number of places
    is_core: Mask

    @property
    def clusters(self) -> int:
        return int(np.count_nonzero(self.is_core))


def runs(ends: Indices) -> Labels:
    """The run that each place is in."""
    return np.repeat(np.arange(len(ends) - 1, dtype=np.int32), np.diff(ends))


class Cutter:
    """Cuts one tree in any number of ways."""

    def __init__(self, tree: Tree, graph: Graph, is_empty: Mask, min_size: int) -> None:
        self.tree, self.graph, self.min_size = tree, graph, min_size
        self._is_empty = is_empty
        self._groups = tree.ends(tree.apart)  # of those that stand apart
        self._evidence: dict[int, float] = {}

    @classmethod
    def of(cls, fused: Fused, is_empty: Mask, min_size: int = 1) -> "Cutter":
        """Grow the graph's tree, and renumber the graph by its places."""
        tree = grow(fused.graph, fused.partitions, fused.bridges)
        return cls(tree, fused.graph.contract(tree.places()), is_empty[tree.order], min_size)

    def into(self, clusters: int) -> Cut:
        """Exactly so many clusters. A speck that stands apart gets one if a border is arbitrary."""
        splits = weakest_splits(self.tree, clusters, self.min_size)
        cut = self._largest(ends_after(self.tree, splits), clusters)
        inner = splits[splits >= self.tree.apart]
        least = max(SPECK * self.graph.nodes / clusters, self.min_size)
        sizes = self._sizes(self._groups)
        specks = int(np.count_nonzero((sizes < least) & (sizes >= self.min_size)))
        if not specks or not len(inner):
            return cut
        undone = self._arbitrary(inner, specks)
        if not undone:
            return cut
        cut = _undo(self.tree, cut, undone)
        # The clusters that are now free go to the largest of the groups that have none.
        is_whole = np.isin(cut.ends, self._groups)
        waiting = self._sizes(cut.ends) * (is_whole[:-1] & is_whole[1:] & ~cut.is_core)
        cut.is_core[np.argsort(-waiting, kind="stable")[: clusters - cut.clusters]] = True
        return cut

    def natural(self, level: int) -> Cut:
        """A level with every group that stands apart as a cluster, and with no cloud divided."""
        splits = weakest_splits(self.tree, level, self.min_size)
        ends = np.union1d(ends_after(self.tree, splits), self._groups)
        cut = self._largest(ends, len(splits) + 1)
        cut = _undo(self.tree, cut, self.clouds(splits))
        group = np.searchsorted(self._groups, cut.ends[:-1], side="right") - 1
        has_core = np.bincount(group, cut.is_core) > 0
        # A group with no core is made whole again.
        kept = has_core[group] | np.isin(cut.ends[:-1], self._groups)
        ends = np.append(cut.ends[:-1][kept], cut.ends[-1])
        is_core = (cut.is_core | ~has_core[group])[kept]
        is_core &= self._sizes(self._groups)[group[kept]] >= self.min_size
        return Cut(ends, is_core) if is_core.any() else Cut(ends[[0, -1]], np.ones(1, np.bool_))

    def level(self, clusters: int) -> Cut:
        """The tree's weakest splits, with no regard to whether they are real."""
        splits = weakest_splits(self.tree, clusters, self.min_size)
        return self._largest(ends_after(self.tree, splits), clusters)

    def clouds(self, splits: Positions) -> list[int]:
        """Of these splits, the ones that divide a group in which none of them is a real border."""
        inner = splits[splits >= self.tree.apart]
        group = np.searchsorted(self._groups, self.tree.borders[inner], side="right") - 1
        divided = np.unique(group)
        largest = divided[np.argsort(-np.diff(self._groups)[divided], kind="stable")[:TESTED]]
        own_splits = (inner[group == number].tolist() for number in largest)
        return [split for own in own_splits if not self._any_real(own) for split in own]

    def evidence(self, split: int) -> float:
        if split not in self._evidence:
            self._evidence[split] = evidence(self.tree, self.graph, split)
        return self._evidence[split]

    def labels(self, cut: Cut) -> Labels:
        """Each speck joins the cluster to which it is closest, if anything links it to one."""
        pieces = runs(cut.ends)
        clusters = np.where(cut.is_core, np.cumsum(cut.is_core) - 1, NO_GROUP).astype(np.int32)
        if not cut.is_core.all():
            clusters = attach(self.graph.contract(pieces, self.tree.bridges), clusters)
        labels = clusters[pieces]
        if self.min_size > 1:
            is_small = np.diff(self._groups) < self.min_size
            labels[np.repeat(is_small, np.diff(self._groups)) & ~cut.is_core[pieces]] = NO_GROUP
        return labels

    def evened(self, labels: Labels) -> Labels | None:
        """Other labels if these leave nearly everything in one cluster that has real borders.

        Where fine groups are barely linked, linkage peels them off one by one. The pieces of a
        finer cut are then merged with their volumes squared, which takes the small ones first.
        """
        clusters, sizes = int(labels.max()) + 1, np.bincount(labels + 1)[1:]
        if clusters == 1 or sizes.max() < sizes.sum() / 2 or PIECES * clusters > sizes.sum():
            return None
        splits = weakest_splits(self.tree, PIECES * clusters, self.min_size)
        in_largest = labels[self.tree.borders[splits]] == sizes.argmax()
        in_largest &= labels[self.tree.borders[splits] - 1] == sizes.argmax()
        if not in_largest.any():
            return None
        pieces = self.labels(self.level(PIECES * clusters))
        coarse = self.graph.contract(pieces, self.tree.bridges)
        volume = np.bincount(pieces + 1, self.graph.degree)[1:].astype(np.float32)
        top = grow(coarse, volume=volume, power=2)
        if top.unlinked >= clusters:
            return None
        merged = runs(top.ends(clusters - 1))[top.places()]
        even = np.where(pieces == NO_GROUP, NO_GROUP, merged[pieces]).astype(np.int32)
        is_better = modularity(self.graph, even) > 2 * modularity(self.graph, labels)
        return even if is_better and self._any_real(splits[in_largest].tolist()) else None

    def zones(self, labels: Labels) -> Labels:
        """For each cluster its zone: samples may move only between the clusters of one zone.

        Those are the clusters that share a group. So groups that stand apart stay whole.
        """
        clusters, labelled = int(labels.max()) + 1, labels != NO_GROUP
        groups = runs(self._groups)
        shared = Links(labels[labelled], clusters + groups[labelled], labels)
        return components(clusters + len(self._groups), [shared])[:clusters]

    def _any_real(self, splits: list[int]) -> bool:
        return any(split < self.tree.apart or self.evidence(split) > 1 for split in splits[:TESTED])

    def _arbitrary(self, splits: Positions, most: int) -> list[int]:
        """Up to `most` of these splits, from the last, with no real border at or below them."""
        found: list[int] = []
        real: list[int] = []
        for split in reversed(splits.tolist()):
            branch = self.tree.branch(split)
            if any(branch.start < border < branch.stop for border in real):
                continue
            if self.evidence(split) > 1:
                real.append(int(self.tree.borders[split]))
            else:
                found.append(split)
            if len(found) == most or len(real) == TESTED:
                break
        return found

    def _sizes(self, ends: Indices) -> Indices:
        """Of these runs. An empty sample is a run of its own, and counts as none."""
        return np.asarray(np.diff(ends) - self._is_empty[ends[:-1]] * (np.diff(ends) == 1))

    def _largest(self, ends: Indices, clusters: int) -> Cut:
        is_core = np.zeros(len(ends) - 1, np.bool_)
        is_core[np.argsort(-self._sizes(ends), kind="stable")[:clusters]] = True
        return Cut(ends, is_core)


def weakest_splits(tree: Tree, clusters: int, min_size: int = 1) -> Positions:
    """The first splits that give so many clusters. One that cuts off a speck gives none."""
    smaller = np.minimum(tree.left, tree.right)
    for least in (max(SPECK * len(tree.order) / clusters, min_size), min_size, 1):
        splits = np.flatnonzero(smaller >= least)[: clusters - 1]
        if len(splits) == clusters - 1:
            break
    return splits


def ends_after(tree: Tree, splits: Positions) -> Indices:
    """Of the pieces, once these splits and all weaker ones are made. None has unlinked parts."""
    return tree.ends(max(int(splits.max(initial=-1)) + 1, tree.unlinked))


def _undo(tree: Tree, cut: Cut, splits: list[int]) -> Cut:
    """The cut with the branch of each of these splits as one core."""
    is_kept, is_core = np.ones(len(cut.ends), np.bool_), cut.is_core.copy()
    for branch in map(tree.branch, splits):
        first, last = np.searchsorted(cut.ends, [branch.start, branch.stop])
        is_kept[first + 1 : last] = False
        is_core[first] = True
    return Cut(cut.ends[is_kept], is_core[is_kept[:-1]])


def attach(graph: Graph, labels: Labels, parents: Labels | None = None) -> Labels:
    """Give each node with no label the one that it is closest to, among nodes of its own parent."""
    parents = np.zeros(graph.nodes, np.int32) if parents is None else parents
    while True:
        spread = labels.copy()
        graph.run(_spread, labels, parents, spread)
        if np.array_equal(spread, labels):
            return labels
        labels = spread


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
        return np.bincount(
            own + 1, edges["affinity"] * (own == labels[edges["column"]]), clusters + 1
        )

    return np.asarray(reduce(np.add, graph.map(sums))[1:])


@compiled
def _spread(edges: Edges, labels: Labels, parents: Labels, spread: Labels) -> None:
    first = 0
    while first < len(edges):
        row, last = edges[first].row, row_end(edges, first)
        if labels[row] == NO_GROUP:
            voters = edges[first:last]
            votes = np.empty(len(voters), np.int32)
            for place, edge in enumerate(voters):
                is_related = parents[edge.column] == parents[row]
                votes[place] = labels[edge.column] if is_related else NO_GROUP
            most, total, before = 0.0, 0.0, NO_GROUP
            for voter in np.argsort(votes):
                total = voters[voter].closeness + (total if votes[voter] == before else 0)
                before = votes[voter]
                if before != NO_GROUP and total > most:
                    most, spread[row] = total, before
        first = last
