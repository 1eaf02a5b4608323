"""Which numbers of clusters a tree holds: those that two disjoint halves of the samples both find.

Replication tells clusters from noise. Runs with other seeds would not, as they all see the same
accidents of the sample. Every graph here has the tree's places as its nodes.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.core.blocks import ratio
from mkcf.core.graph.cuts import Cut, Cutter, attach
from mkcf.core.graph.edges import NO_GROUP, Edges, Graph, join, row_end
from mkcf.core.graph.tree import Tree, grow, runs, speck_size
from mkcf.core.graph.tuning import (
    CHANCE_DEPTH,
    CHANCE_STABILITY,
    CLEAR,
    DIFFERENT,
    LEVEL_STEP,
    MANY_EDGES,
    OWN_VOTE,
    TESTED,
    THRIFT,
)
from mkcf.core.jit import compiled
from mkcf.types import Floats, Labels, Mask, Positions

MOST_HALVINGS = 8
MOST_LEVELS = 6
PROBE_EDGES = 2**17  # The halves are compared on samples that have about so many edges.


class Level(NamedTuple):
    """What is known of a cut without true labels."""

    clusters: int  # less the specks
    stability: float  # the mean ARI between the clusters of two halves
    merit: float  # 0 if the halves of one cloud would agree as well
    together: float  # the chance that two samples are in one cluster


def halvings_for(graph: Graph) -> int:
    """A small graph needs more, and can afford them."""
    return min(max(1, MANY_EDGES // (2 * graph.edges + 1)), MOST_HALVINGS)


def judge(
    cutter: Cutter, halvings: int, seed: int, counts: Sequence[int] | None = None
) -> list[Level]:
    """The levels with these rising numbers of clusters, or else with the tree's own."""
    tree, graph = cutter.tree, cutter.graph
    counts = counts or _natural_counts(tree)
    rng = np.random.default_rng(seed)
    # Drawing by the rank of a sample's degree keeps the order of the rows from deciding anything.
    by_degree = np.argsort(graph.degree, kind="stable").astype(np.int32)

    def draw(samples: int) -> Mask:
        is_drawn = np.zeros(graph.nodes, np.bool_)
        is_drawn[rng.permutation(by_degree)[:samples]] = True
        return is_drawn

    is_probe = draw(1 + PROBE_EDGES * graph.nodes // (1 + graph.edges))
    edges = join(graph.map(lambda block: block[is_probe[block["row"]]]))
    # A hub is everyone's neighbour, so its vote says little.
    edges["closeness"] /= graph.degree[edges["column"]]
    groups = runs(tree.ends(tree.apart))
    of_probes = groups[np.unique(edges["row"])]
    # A level that divides no group needs no halves.
    inner = [count for count in counts if _divides_a_group(tree, count)]
    agreement = np.zeros(len(inner))
    for _ in range(halvings if len(inner) and len(edges) else 0):
        is_first = draw(graph.nodes // 2)
        first = _half_labels(graph, groups, is_first, edges, inner)
        second = _half_labels(graph, groups, ~is_first, edges, inner)
        agreement += list(map(partial(_rand_index, of_probes), first, second))
    stability, smoothed = np.ones((2, len(counts)))
    if inner:
        is_inner = np.isin(counts, inner)
        stability[is_inner] = np.maximum(agreement / halvings, 0)
        smoothed[is_inner] = _smoothed(stability[is_inner], inner)

    measures = [_measure(tree, graph, edges, count) for count in counts]
    inside, modularity, size, together = np.transpose(measures)
    # Halves agree by chance: on small clusters, and in few dimensions, where degrees vary little.
    least, small, flat = CHANCE_STABILITY
    chance = np.maximum(least, small / np.sqrt(size) + min(flat / cutter.spread**2, 1 / 2))
    beyond_chance = np.maximum(smoothed - chance, 0)
    # Clusters that no edge joins pay nothing for their number.
    thrift = np.array(counts) ** -np.minimum(1 - inside, THRIFT)
    merit = np.cbrt(beyond_chance) * modularity * thrift
    return list(map(Level, counts, stability.tolist(), merit.tolist(), together.tolist()))


def choose(tree: Tree, levels: Sequence[Level]) -> Level:
    """The level that agrees best with the good ones, among those that keep groups apart.

    Merit often has a broad top, on which the seed would pick the highest point. So the levels vote.
    """
    candidates = _fine_enough(tree, levels)
    _, stability, merit, together = np.transpose(candidates)
    votes = merit**2 * stability
    # Of two nested clusterings, the adjusted Rand index follows from their pairs alone.
    finer, coarser = np.minimum.outer(together, together), np.maximum.outer(together, together)
    by_chance = finer * coarser
    agreement = ratio(finer - by_chance, (finer + coarser) / 2 - by_chance, 1)
    return candidates[np.argmax(agreement @ votes * votes**OWN_VOTE)]


def _fine_enough(tree: Tree, levels: Sequence[Level]) -> list[Level]:
    return [one for one in levels if _divides_a_group(tree, one.clusters + 1)] or [levels[-1]]


def clouds(cutter: Cutter, level: Level) -> list[int]:
    """The groups that a level divides although each is one cloud.

    The halves of a long cloud agree too, but on many clusters only if it has few dimensions. And
    where hubs hold most of the edges, a sliding cut sees only them.
    """
    has_many_dimensions = cutter.spread > np.mean(list(CHANCE_DEPTH))
    is_exempt = (has_many_dimensions and level.clusters > TESTED) or cutter.spread > 1
    if is_exempt and level.merit > 0:
        return []
    return cutter.clouds(level.clusters)


def others(tree: Tree, levels: Sequence[Level], clusters: int) -> list[Level]:
    """Levels that differ from a result with so many clusters and from each other, best first.

    After the best of all come those of groups that stand apart.
    """
    best, apart = choose(tree, levels), [splits + 1 for splits in tree.splits_apart]
    counts, found = [clusters], []
    for level in sorted(
        levels, key=lambda one: (one != best, one.clusters not in apart, -one.merit)
    ):
        ratios = np.maximum(counts, level.clusters) / np.minimum(counts, level.clusters)
        if level.merit > 0 and ratios.min() >= DIFFERENT:
            counts.append(level.clusters)
            found.append(level)
    return found[: MOST_LEVELS - 1]


def describe_choice(cutter: Cutter, levels: Sequence[Level], chosen: Level) -> dict[str, Any]:
    """How sure the choice is, in a word, and the numbers of clusters that come next."""
    if clouds(cutter, chosen) or not chosen.merit:
        # What the halves agree on may be real, though it has no valley.
        return {"verdict": "uncertain" if chosen.merit else "clear", "runners_up": []}
    rivals = others(cutter.tree, _fine_enough(cutter.tree, levels), chosen.clusters)
    rivals = sorted(
        (one for one in rivals if one.merit > chosen.merit / 2), key=lambda one: -one.merit
    )
    verdict = "clear" if chosen.stability >= CLEAR else "uncertain"
    if rivals and rivals[0].merit >= np.sqrt(CLEAR) * chosen.merit:
        verdict = "close"
    return {"verdict": verdict, "runners_up": [rival.clusters for rival in rivals[:3]]}


def nest(cutter: Cutter, labels: Labels, counts: Sequence[int], own: int) -> list[Labels]:
    """These labels, which are at level `own`, among coarser and finer ones that nest exactly."""
    coarser, finer = [labels], [labels]
    for count in sorted((count for count in counts if count < own), reverse=True):
        coarser.append(_merged(coarser[-1], cutter.labels(cutter.level(count))))
    for count in sorted(count for count in counts if count > own):
        finer.append(_divided(cutter.graph, finer[-1], cutter.level(count)))
    return [*coarser[:0:-1], *finer]


class _Overlaps(NamedTuple):
    """The pairs of a cluster and a piece that share samples, from the fewest to the most."""

    clusters: Labels
    pieces: Labels
    of_sample: Labels

    @classmethod
    def of(cls, labels: Labels, pieces: Labels) -> "_Overlaps":
        base = int(pieces.max()) + 2
        keys = (labels.astype(np.int64) + 1) * base + pieces + 1
        # Places in a row mostly share a pair, so there is little to sort.
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        lengths = np.diff(starts, append=len(keys))
        pairs, numbers = np.unique(keys[starts], return_inverse=True)
        by_size = np.argsort(np.bincount(numbers, lengths), kind="stable")
        own_clusters, own_pieces = np.array(np.divmod(pairs[by_size], base), np.int32) - 1
        ranks = np.argsort(by_size).astype(np.int32)
        return cls(own_clusters, own_pieces, np.repeat(ranks[numbers], lengths))


def _last_of_each(labels: Labels, count: int) -> Positions:
    """Where each label occurs last. NO_GROUP has one more entry, at the end."""
    lasts = np.zeros(count + 1, np.intp)
    np.maximum.at(lasts, labels, np.arange(len(labels)))
    return lasts


def _merged(labels: Labels, coarse: Labels) -> Labels:
    """Each cluster goes whole to the coarse one that has most of it, or else stays by itself."""
    overlaps, clusters = _Overlaps.of(labels, coarse), int(labels.max()) + 1
    targets = overlaps.pieces[_last_of_each(overlaps.clusters, clusters)[:-1]]
    targets = np.where(targets == NO_GROUP, coarse.max() + 1 + np.arange(clusters), targets)
    numbers = np.unique(targets, return_inverse=True)[1]
    return np.append(numbers, NO_GROUP).astype(np.int32)[labels]


def _divided(graph: Graph, labels: Labels, cut: Cut) -> Labels:
    """Each core stays in the cluster that has most of it. The other samples join one of theirs."""
    overlaps = _Overlaps.of(labels, runs(cut.ends))
    largest_of_cluster = _last_of_each(overlaps.clusters, int(labels.max()) + 1)
    largest_of_piece = _last_of_each(overlaps.pieces, len(cut.is_core))
    is_kept = np.zeros(len(overlaps.clusters), np.bool_)
    is_kept[largest_of_piece[:-1][cut.is_core]] = True
    is_kept[largest_of_cluster[:-1]] = True
    is_kept &= overlaps.clusters != NO_GROUP
    kept = np.where(is_kept, np.cumsum(is_kept) - 1, NO_GROUP).astype(np.int32)
    found = attach(graph.contract(overlaps.of_sample), kept, overlaps.clusters)
    is_left = (found == NO_GROUP) & (overlaps.clusters != NO_GROUP)
    found[is_left] = kept[largest_of_cluster[overlaps.clusters[is_left]]]
    return found[overlaps.of_sample]


def _splits(tree: Tree, count: int) -> Positions:
    return tree.weakest_splits(count, speck_size(len(tree.order) / count))


def _divides_a_group(tree: Tree, count: int) -> bool:
    return bool((_splits(tree, count) >= tree.apart).any())


def _natural_counts(tree: Tree) -> list[int]:
    """Those of the plain groups and, from each range, the one after which linkage rises most."""
    steps = np.arange(1, np.log(len(tree.order)) / np.log(LEVEL_STEP))
    bounds = np.unique(np.round(LEVEL_STEP**steps).clip(2).astype(int)).tolist()
    counts = {1, *(splits + 1 for splits in tree.splits_apart)}
    for low, high in pairwise(bounds):
        splits = _splits(tree, high)[low - 2 :]
        linkage = np.log(tree.linkage[splits].astype(np.float64) + 1e-300)
        leaves_groups = np.diff(splits >= tree.apart)
        counts.add(low + int(np.where(leaves_groups, np.inf, np.diff(linkage)).argmax()))
    return sorted(counts)


def _measure(tree: Tree, graph: Graph, edges: Edges, count: int) -> tuple[float, ...]:
    """Of a level: the share of these edges' affinity within its pieces, its modularity, the size of
    a typical sample's piece, and the chance that two samples share a piece.
    """
    ends = tree.ends_after(_splits(tree, count))
    sizes = np.diff(ends).astype(np.float64)
    typical = float(np.exp(np.average(np.log(sizes), weights=sizes)))
    together = float(sizes @ (sizes - 1)) / max(1, graph.nodes * (graph.nodes - 1))
    if not len(edges):
        return 1, 0, typical, together
    pieces = runs(ends)
    is_inside = pieces[edges["row"]] == pieces[edges["column"]]
    inside = float(np.average(is_inside, weights=edges["affinity"].astype(np.float64)))
    volume = np.add.reduceat(graph.degree, ends[:-1], dtype=np.float64)
    modularity = max(0.0, inside - float(np.sum((volume / volume.sum()) ** 2)))
    return inside, modularity, typical, together


def _half_labels(
    graph: Graph, groups: Labels, half: Mask, edges: Edges, counts: Sequence[int]
) -> list[Labels]:
    """At each level of a half's own tree, the piece to which each row of the edges is closest."""
    numbers = np.where(half, np.cumsum(half, dtype=np.int32) - 1, np.int32(NO_GROUP))
    tree = grow(graph.contract(numbers), [groups[half]])
    places = np.append(tree.places(), np.int32(NO_GROUP))[numbers[edges["column"]]]
    places[groups[edges["row"]] != groups[edges["column"]]] = NO_GROUP
    # With each row's voters sorted by place, those of one piece come together at every level.
    order = np.lexsort((places, edges["row"]))
    voters = edges[order]
    voters["column"] = places[order]
    all_ends = (tree.ends_after(_splits(tree, count), tree.apart) for count in counts)
    return [_closest(voters, runs(ends)) for ends in all_ends]


@compiled
def _closest(voters: Edges, pieces: Labels) -> Labels:
    closest = np.empty(len(voters), np.int32)
    rows = first = 0
    while first < len(voters):
        last = row_end(voters, first)
        most, total = 0.0, 0.0
        piece = closest[rows] = NO_GROUP
        for edge in voters[first:last]:
            if edge.column != NO_GROUP:
                total = edge.closeness + (total if pieces[edge.column] == piece else 0)
                piece = pieces[edge.column]
                if total > most:
                    most = total
                    closest[rows] = piece
        rows += 1
        first = last
    return closest[:rows].copy()


def _rand_index(groups: Labels, first: Labels, second: Labels) -> float:
    """The Rand index of the samples that both have labelled, adjusted for chance in each group.

    So agreeing on the groups that stand apart earns nothing.
    """
    is_known = (first != NO_GROUP) & (second != NO_GROUP)
    first, second, groups = first[is_known], second[is_known], groups[is_known]

    def pairs_in_each_group(labels: NDArray[np.integer]) -> Floats:
        _, examples, sizes = np.unique(labels, return_index=True, return_counts=True)
        return np.bincount(groups[examples], sizes * (sizes - 1.0), groups.max(initial=0) + 1)

    joint = first.astype(np.int64) * (1 + second.max(initial=0)) + second
    both, one, other, every = map(pairs_in_each_group, (joint, first, second, groups))
    by_chance = np.sum(one * other / np.maximum(every, 1))
    most = (one + other).sum() / 2 - by_chance
    return float((both.sum() - by_chance) / most) if most > 1e-9 * by_chance else 0.0


def _smoothed(stability: Floats, counts: Sequence[int]) -> Floats:
    """A few halvings give noisy figures, so half of each is taken from the levels beside it."""
    is_near = np.divide(counts[1:], counts[:-1]) <= DIFFERENT
    before = np.append(stability[0], np.where(is_near, stability[:-1], stability[1:]))
    after = np.append(np.where(is_near, stability[1:], stability[:-1]), stability[-1])
    smoothed = (before + 2 * stability + after) / 4
    # Halves that agree almost wholly were not just lucky.
    return np.asarray(np.where(stability > CLEAR**0.5, np.maximum(smoothed, stability), smoothed))
