"""One graph from the lists of one or more arrays, and the groups that are plainly apart in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mkcf.catalog import Links, Ranking, Recipe
from mkcf.core.graph.edges import TINY, Edges, Graph, Workspace, block_edges, join, make_edges
from mkcf.core.graph.tuning import (
    AGREEMENT_POWER,
    BRIDGE_WEIGHT,
    MOST_GAIN,
    PAIRWISE_POWER,
    PLAIN_GAP,
    PLAIN_SHARE,
)
from mkcf.core.jit import compiled
from mkcf.core.kernels import list_shares
from mkcf.core.neighbors.lists import NONE, Neighbors
from mkcf.spans import spans
from mkcf.types import Floats, Indices, Labels, Mask, Reals, Singles

SOME_PAIRS = 2**16  # stand for all the listed ones


@dataclass(frozen=True)
class Lists:
    """What a store knows of one array, and the kernels that are wanted from it."""

    ranking: Ranking
    kernels: dict[Recipe, float]  # each with its share of the array's weight
    shape: tuple[int, int]  # samples, neighbours
    read: Callable[[slice], Neighbors]
    forest: Callable[[], Links | None]  # with scores for values, from the best to the worst
    # Groups of copies fill their own lists. If there are many, this gives pairs that join each
    # group to those around it, and what they would weigh if the lists went on.
    around_copies: Callable[[Labels], tuple[Links, Floats] | None]


class Fused(NamedTuple):
    graph: Graph
    bridges: Callable[[Labels], Edges]  # the nearest pairs that join these groups to each other
    partitions: list[Labels]  # into groups that are plainly apart, from the finest
    spread: float  # of an array's degrees, over their mean. It grows with the dimensions.


class Array:
    """One array's lists, with the lengths of their edges measured."""

    def __init__(self, lists: Lists, workspace: Workspace) -> None:
        self._lists, self._workspace = lists, workspace
        samples, width = lists.shape
        self._spans = spans(samples, max(1, block_edges(samples) // (2 * width)))
        self._needs_positive = (
            lists.ranking.measure == "similarity" and lists.ranking.zero_is_unrelated
        )
        self.has_list = np.zeros(samples, np.bool_)
        self._edge_counts = np.zeros(samples, np.int32)
        self._best = -np.inf  # of all scores
        self._diagonal: Reals | None = None
        self.some_pairs = self._survey()
        lengths = self._lengths(self.some_pairs)
        if not lengths.any():
            lengths = self._lengths(self.forest())
        self._median = float(np.median(lengths[lengths > 0])) if lengths.any() else 1.0
        self.gaps = self._find_gaps()

    def graph(self, is_alone: bool = True, only: Mask | None = None) -> Graph:
        """The sum of the array's kernels: Eq. 1 and 2 of the SMKCF paper.

        Among other arrays, its first ranks and its lengths count for less. `only` picks the lists.
        """
        if only is None:
            around, list_weights = self._around(self.links_within(0))
        else:
            around, list_weights = join([]), only.astype(np.float32)

        is_pairwise = self._lists.ranking.measure in ("similarity", "distance")
        power = PAIRWISE_POWER if is_pairwise and is_alone else 1

        def edges_of(rows: slice | None) -> Edges:
            if rows is None:
                return around
            block = self._lists.read(rows)
            shares = np.zeros(block.indices.shape)
            for recipe, weight in self._lists.kernels.items():
                own = list_shares(recipe, self._lists.ranking, block)[1]
                shares[:, : own.shape[1]] += weight * own
            if not is_alone:
                shares = np.sqrt(shares)
                shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
            shares *= list_weights[rows, None]
            is_edge = shares > TINY
            return self._edges(_pairs(rows, block, is_edge), shares[is_edge] / 2, power)

        return Graph(edges_of, [*self._spans, None], self._edge_counts, self._workspace)

    def bridges(self, groups: Labels) -> Edges:
        """Edges between groups that the lists may leave apart only because they are short."""
        forest = self.forest()
        nearest = forest.take(groups[forest.first] != groups[forest.second])
        around = [self._around(self.links_within(gap))[0] for gap in self.gaps[:1]]
        return join([self._edges(nearest, BRIDGE_WEIGHT), *around])

    def forest(self) -> Links:
        forest = self._lists.forest() or Links(*np.empty((3, 0), np.int32))
        return forest.take(forest.values > 0) if self._needs_positive else forest

    def links_within(self, remoteness: float) -> Links:
        forest = self.forest()
        return forest.take(self._remoteness(forest.values) <= remoteness)

    def _survey(self) -> Links:
        """Count the edges, and return some of them, taken evenly."""
        samples, width = self._lists.shape
        stride = 1 + samples * width // SOME_PAIRS
        taken, diagonals = [], []
        blocks = self._workspace.map(self._lists.read, self._spans)
        for rows, block in zip(self._spans, blocks, strict=True):
            is_edge = self._is_edge(block)
            self.has_list[rows] = is_edge[:, 0]
            self._edge_counts[rows] += width
            # With a number of another type, this is many times slower.
            np.add.at(self._edge_counts, block.indices[is_edge], np.int32(1))
            self._best = max(self._best, float(block.scores[:, 0].max()))
            is_edge[np.arange(rows.start, rows.stop) % stride > 0] = False
            taken.append(_pairs(rows, block, is_edge))
            if self._lists.ranking.sign > 0:
                diagonals.append(block.diagonal)
        # A few self-loops in a graph are no diagonal.
        if diagonals and (np.concatenate(diagonals)[self.has_list] > 0).all():
            self._diagonal = np.concatenate(diagonals)
            self._best = max(self._best, float(self._diagonal.max()))
        return Links(*map(np.concatenate, zip(*taken, strict=True)))

    def _around(self, copies: Links) -> tuple[Edges, Singles]:
        """The edges around the groups that these links join, and what each list then weighs."""
        samples = len(self.has_list)
        groups = components(samples, [copies])
        found = self._lists.around_copies(groups) if len(copies.values) else None
        if not found:
            return join([]), np.ones(samples, np.float32)
        is_wanted = self.has_list[found[0].second]  # an empty row stays empty
        pairs, weights = found[0].take(is_wanted), found[1][is_wanted]
        sizes = np.bincount(groups)
        given_away = np.bincount(groups[pairs.first], weights, len(sizes)) / sizes
        # A pair's weight is spread over the members of its two groups, who take turns. Each
        # gets several edges, if that many fit in a block.
        counts = np.ceil(min(4, 1 + block_edges(samples) // samples) * weights).astype(np.int64)
        pairs = pairs.take(np.repeat(np.arange(len(counts)), counts))
        members, starts = np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes
        ends = groups[np.array(pairs[:2])]
        first, second = members[starts[ends] + np.arange(counts.sum()) % sizes[ends]]
        affinity = np.repeat(weights / np.maximum(counts, 1), counts) / 2
        edges = self._edges(Links(first, second, pairs.values), affinity)
        return edges, (1 - given_away).astype(np.float32)[groups]

    def _edges(self, pairs: Links, affinity: Floats | float, power: int = 1) -> Edges:
        gain = self._median / np.maximum(self._lengths(pairs), self._median / MOST_GAIN)
        closeness = np.maximum(affinity * gain**power, TINY)
        return make_edges(pairs.first, pairs.second, affinity, closeness)

    def _is_edge(self, block: Neighbors) -> Mask:
        is_listed: Mask = block.indices != NONE
        return is_listed & (block.scores > 0) if self._needs_positive else is_listed

    def _lengths(self, pairs: Links) -> Floats:
        """Distances, in the kernel's own space if its diagonal is known."""
        if self._diagonal is not None:
            ends = self._diagonal[pairs.first] / 4.0 + self._diagonal[pairs.second] / 4.0
            return np.asarray(np.sqrt(np.maximum(ends - pairs.values / 2.0, 0)), np.float64)
        # The best pair of a kernel with no diagonal need not be a pair of copies.
        return self._remoteness(pairs.values) + (0.01 if self._needs_positive else 0)

    def _remoteness(self, scores: Reals) -> Floats:
        """A length that follows from the score alone, and so keeps the order of the forest."""
        scores = scores.astype(np.float64)
        if self._lists.ranking.sign < 0:
            is_squared = self._lists.ranking.measure == "sqeuclidean"
            return np.sqrt(np.abs(scores)) if is_squared else np.maximum(-scores, 0)
        if self._needs_positive:
            return np.asarray(np.maximum(np.log(self._best / scores), 0))
        return np.sqrt(np.maximum(self._best - scores, 0))

    def _find_gaps(self) -> list[float]:
        """The remoteness just under each plain gap's far side, from the lowest."""
        steps = self._remoteness(self.forest().values)
        steps = steps[steps > 0]
        jumps = np.flatnonzero(steps[1:] >= PLAIN_GAP * steps[:-1]) + 1
        # A pair's value in a list and in the forest may differ by rounding.
        gaps = 0.99 * steps[jumps[jumps >= PLAIN_SHARE * len(steps)]]

        def are_empty(rows: slice) -> list[bool]:
            block = self._lists.read(rows)
            listed = self._remoteness(block.scores[self._is_edge(block)])
            return [not ((listed < gap) & (listed > gap / PLAIN_GAP)).any() for gap in gaps]

        if len(gaps):
            gaps = gaps[np.all(list(self._workspace.map(are_empty, self._spans)), axis=0)]
        return list(gaps.tolist())


def fuse(arrays: Sequence[Array], weights: Floats, fallbacks: Sequence[Array] = ()) -> Fused:
    """The graph of these arrays. A sample that none of them has takes its lists in `fallbacks`."""
    lacking = ~np.any([array.has_list for array in arrays], axis=0)
    helpful = [array for array in fallbacks if (array.has_list & lacking).any()]
    graphs = [array.graph(is_alone=len(arrays) == 1) for array in arrays]
    spread = float(weights @ [_spread(graph) for graph in graphs])
    spread *= 1.25 if len(arrays) > 1 else 1  # what flattening the lists took away
    graph = _sum_of(graphs, weights) if len(arrays) > 1 else graphs.pop()
    del graphs
    if helpful:
        borrowed = [array.graph(only=lacking) for array in helpful]
        graph = Graph.sum([graph, *borrowed], lambda _, edges: edges)

    def bridges(groups: Labels) -> Edges:
        own = (array.bridges(groups) for array in arrays)
        return join(_rescaled(e, w * e["affinity"]) for e, w in zip(own, weights, strict=True))

    # Groups are plainly apart only if they are so in every array.
    partitions = [
        components(graph.nodes, list(map(Array.links_within, arrays, gaps)))
        for gaps in zip(*(array.gaps for array in arrays), strict=False)
    ]
    return Fused(graph, bridges, partitions, spread)


def _pairs(rows: slice, block: Neighbors, chosen: Mask) -> Links:
    firsts = np.repeat(np.arange(rows.start, rows.stop, dtype=np.int32), chosen.sum(axis=1))
    return Links(firsts, block.indices[chosen], block.scores[chosen])


def _spread(graph: Graph) -> float:
    degrees = graph.degree[graph.degree > 0].astype(np.float64)
    return max(float(degrees.std() / degrees.mean()), 1e-3) if len(degrees) else 1.0


def _sum_of(graphs: list[Graph], weights: Floats) -> Graph:
    """That several arrays list a pair says more than its rank in one of them."""
    present = sum(weight * (one.degree > 0) for one, weight in zip(graphs, weights, strict=True))
    # A sample that is absent from some arrays has its edges in the others raised.
    boost = np.where(present > 0, present, 1) ** -0.5

    def lowered(number: int, edges: Edges) -> Edges:
        share = weights[number] * boost[edges["row"]] * boost[edges["column"]]
        return _rescaled(edges, (share * edges["affinity"]) ** AGREEMENT_POWER)

    def raised(_: int, edges: Edges) -> Edges:
        return _rescaled(edges, edges["affinity"] ** (1 / AGREEMENT_POWER))

    total = Graph.sum(graphs, lowered)
    graphs.clear()
    return Graph.sum([total], raised)


def _rescaled(edges: Edges, affinity: Reals) -> Edges:
    """The edges with another affinity, and the same gain for their length."""
    gain = edges["closeness"] / np.maximum(edges["affinity"], TINY)
    edges["closeness"] = np.maximum(gain * affinity, TINY)
    edges["affinity"] = affinity
    return edges


def components(samples: int, forests: Iterable[Links]) -> Labels:
    """The groups that these links join, numbered in the order of their first samples."""
    parents = np.arange(samples, dtype=np.int32)
    for links in forests:
        _unite(parents, links.first.astype(np.int32), links.second.astype(np.int32))
    is_root = parents == np.arange(samples)
    return np.asarray(np.cumsum(is_root, dtype=np.int32)[parents] - 1)


@compiled
def _unite(parents: Indices, firsts: Indices, seconds: Indices) -> None:
    """Union-find. Afterwards each sample's parent is the first sample of its group."""
    for link in range(len(firsts)):
        one, other = firsts[link], seconds[link]
        while parents[one] != one or parents[other] != other:
            parents[one] = parents[parents[one]]
            parents[other] = parents[parents[other]]
            one, other = parents[one], parents[other]
        parents[max(one, other)] = min(one, other)
    for sample in range(len(parents)):
        parents[sample] = parents[parents[sample]]
