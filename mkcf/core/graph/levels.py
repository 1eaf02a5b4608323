"""Which numbers of clusters a tree holds: those that two disjoint halves of the samples both find.

Replication tells clusters from noise. Runs with other seeds would not, as they all see the same
accidents of the sample. Every graph here has the tree's places as its nodes.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mkcf.core.graph.cuts import Cutter, attach, ends_after, runs, weakest_splits
from mkcf.core.graph.edges import NO_GROUP, Edges, Graph, join, row_end
from mkcf.core.graph.tree import Tree, grow
from mkcf.core.graph.tuning import CLEAR, DIFFERENT, LEVEL_STEP, MANY_EDGES, THRIFT
from mkcf.core.jit import compiled
from mkcf.types import Floats, Indices, Labels, Mask, Positions

MOST_HALVINGS = 4
MOST_LEVELS = 6
PROBES = 2**13  # the samples on which halves are compared
PROBE_EDGES = 2**19  # and their edges, at most


class Level(NamedTuple):
    """What is known of a cut without true labels."""

    clusters: int  # less the specks
    stability: float  # the mean ARI between the clusters of two halves
    modularity: float
    merit: float


def halvings_for(graph: Graph) -> int:
    return min(max(1, MANY_EDGES // (1 + graph.edges)), MOST_HALVINGS)


def judge(
    cutter: Cutter, halvings: int, seed: int, counts: Sequence[int] | None = None
) -> list[Level]:
    """The levels with these numbers of clusters, or with the tree's own, by rising number."""
    tree, graph = cutter.tree, cutter.graph
    counts = list(counts or _natural_counts(tree))
    rng = np.random.default_rng(seed)
    # Drawing by the rank of a sample's degree keeps the order of the rows from deciding anything.
    by_degree = np.argsort(graph.degree, kind="stable").astype(np.int32)
    is_probe = np.zeros(graph.nodes, np.bool_)
    probes = min(PROBES, 1 + PROBE_EDGES * graph.nodes // (1 + graph.edges))
    is_probe[rng.permutation(by_degree)[:probes]] = True
    edges = join(graph.map(lambda block: block[is_probe[block["row"]]]))
    stability = np.zeros(len(counts))
    for _ in range(halvings):
        is_first = np.zeros(graph.nodes, np.bool_)
        is_first[rng.permutation(by_degree)[::2]] = True
        halves = [_votes(cutter, half, edges, counts) for half in (is_first, ~is_first)]
        stability += [_rand_index(*pair) for pair in zip(*halves, strict=True)]
    stability = np.maximum(stability / halvings, 0)
    inside, by_chance = np.transpose([_shares(tree, graph, edges, count) for count in counts])
    modularity = np.maximum(inside - by_chance, 0)
    # Clusters that no edge joins pay nothing for their number.
    merit = stability * modularity * np.array(counts) ** -np.minimum(1 - inside, THRIFT)
    columns = stability.tolist(), modularity.tolist(), merit.tolist()
    return list(map(Level, counts, *columns))


def choose(cutter: Cutter, levels: Sequence[Level]) -> Level:
    """The best level among those that keep apart what stands apart."""
    tree = cutter.tree

    def is_fine_enough(level: Level) -> bool:
        following = weakest_splits(tree, level.clusters + 1)
        return not len(following) or following[-1] >= tree.apart

    return max(filter(is_fine_enough, levels), key=lambda level: level.merit, default=levels[-1])


def others(levels: Sequence[Level], clusters: int) -> list[Level]:
    """Levels that differ from a result with so many clusters and from each other, best first."""
    counts, found = [clusters], []
    for level in sorted(levels, key=lambda level: -level.merit):
        if level.merit > 0 and all(_differ(level.clusters, count) for count in counts):
            counts.append(level.clusters)
            found.append(level)
    return found[: MOST_LEVELS - 1]


def describe_choice(levels: Sequence[Level], chosen: Level, is_kept: bool) -> dict[str, Any]:
    """How sure the choice is, in a word, and the numbers that come next.

    Unless the chosen level `is_kept`, some of its borders were not real and were given up.
    """
    rivals = [level for level in others(levels, chosen.clusters) if level.merit > chosen.merit / 2]
    if not is_kept:
        return {"verdict": "clear" if chosen.stability < CLEAR else "uncertain", "runners_up": []}
    is_close = any(rival.merit >= CLEAR * chosen.merit for rival in rivals)
    verdict = "close" if is_close else "clear" if chosen.stability >= CLEAR else "uncertain"
    return {"verdict": verdict, "runners_up": [rival.clusters for rival in rivals[:3]]}


def nest(cutter: Cutter, labels: Labels, counts: Sequence[int], own: int) -> list[Labels]:
    """These labels, which are at level `own`, among coarser and finer ones that nest exactly."""
    coarser, finer = [labels], [labels]
    for count in sorted((count for count in counts if count < own), reverse=True):
        coarser.append(_merged(coarser[-1], cutter.labels(cutter.level(count))))
    for count in sorted(count for count in counts if count > own):
        cut = cutter.level(count)
        finer.append(_divided(cutter.graph, finer[-1], runs(cut.ends), cut.is_core))
    return [*coarser[:0:-1], *finer]


def _merged(labels: Labels, coarse: Labels) -> Labels:
    """Each cluster goes whole to the coarse one that has most of it, or else stays by itself."""
    pairs, sizes = _pairs(labels, coarse)[::2]
    target = np.full(labels.max() + 2, NO_GROUP, np.int32)  # the last is that of NO_GROUP
    by_size = np.argsort(sizes, kind="stable")
    target[pairs[0, by_size]] = pairs[1, by_size]  # the largest is written last
    target = np.where(target == NO_GROUP, coarse.max() + 1 + np.arange(len(target)), target)
    target[:-1] = np.unique(target[:-1], return_inverse=True)[1]
    target[-1] = NO_GROUP
    return np.asarray(target[labels], np.int32)


def _divided(graph: Graph, labels: Labels, pieces: Labels, is_core: Mask) -> Labels:
    """Each core stays in the cluster that has most of it. The other samples join one of theirs."""
    (parents, piece), numbers, sizes = _pairs(labels, pieces)
    by_size = np.argsort(sizes, kind="stable")
    largest_of_piece = np.empty(len(is_core), np.intp)
    largest_of_piece[piece[by_size]] = by_size
    largest_of_parent = np.zeros(labels.max() + 2, np.intp)
    largest_of_parent[parents[by_size]] = by_size
    is_kept = np.zeros(len(sizes), np.bool_)
    is_kept[largest_of_piece[is_core]] = is_kept[largest_of_parent[:-1]] = True
    is_kept &= parents != NO_GROUP
    kept = np.where(is_kept, np.cumsum(is_kept) - 1, NO_GROUP).astype(np.int32)
    found = attach(graph.contract(numbers), kept, parents)
    is_left = (found == NO_GROUP) & (parents != NO_GROUP)
    found[is_left] = kept[largest_of_parent[parents[is_left]]]
    return np.asarray(found[numbers])


def _pairs(first: Labels, second: Labels) -> tuple[Labels, Labels, Positions]:
    """The pairs of labels that occur, as two rows; each sample's pair; and each pair's size."""
    base = int(second.max()) + 2
    keys = (first.astype(np.int64) + 1) * base + second + 1
    # Places in a row mostly share a pair, so there is little to sort.
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    found, numbers = np.unique(keys[starts], return_inverse=True)
    own = np.repeat(numbers.astype(np.int32), np.diff(starts, append=len(keys)))
    return np.array(np.divmod(found, base), np.int32) - 1, own, np.bincount(own)


def _differ(one: int, other: int) -> bool:
    return max(one, other) >= DIFFERENT * min(one, other)


def _natural_counts(tree: Tree) -> list[int]:
    """From each range of counts, the one after which the linkage rises most."""
    samples = len(tree.order)
    steps = np.arange(np.log(samples) / np.log(LEVEL_STEP))
    edges = np.unique(np.round(LEVEL_STEP**steps).astype(int)).tolist()
    counts = [1]
    for low, high in pairwise(edges[1:]):
        splits = weakest_splits(tree, high)[low - 2 :]
        linkage = np.log(tree.linkage[splits].astype(np.float64) + 1e-300)
        rise = np.diff(linkage) + 1e9 * np.diff((splits >= tree.apart).astype(int))
        counts.append(low + int(rise.argmax()))
    return counts


def _ends(tree: Tree, count: int) -> Indices:
    return ends_after(tree, weakest_splits(tree, count))


def _shares(tree: Tree, graph: Graph, edges: Edges, count: int) -> tuple[float, float]:
    """The share of these edges' affinity that lies within a level's pieces, and that by chance."""
    ends = _ends(tree, count)
    piece = np.searchsorted(ends, edges["row"], side="right")
    is_inside = (ends[piece - 1] <= edges["column"]) & (edges["column"] < ends[piece])
    volume = np.add.reduceat(graph.degree, ends[:-1], dtype=np.float64)
    if not len(edges):
        return 1.0, 1.0
    inside = np.average(is_inside, weights=edges["affinity"])
    return float(inside), float(np.sum((volume / volume.sum()) ** 2))


def _votes(cutter: Cutter, half: Mask, edges: Edges, counts: Sequence[int]) -> list[Labels]:
    """At each level of a half's own tree, the piece to which each row of the edges is closest."""
    if not half.any():
        return [np.full(len(np.unique(edges["row"])), NO_GROUP, np.int32)] * len(counts)
    numbers = np.where(half, np.cumsum(half) - 1, NO_GROUP).astype(np.int32)
    groups = cutter.tree.ends(cutter.tree.apart)
    apart = np.searchsorted(groups, np.flatnonzero(half), side="right").astype(np.int32)
    tree = grow(cutter.graph.contract(numbers), [apart])
    places = np.where(half[edges["column"]], tree.places()[numbers[edges["column"]]], NO_GROUP)
    # With each row's voters sorted by place, those of one piece come together at every level.
    order = np.lexsort((places, edges["row"]))
    voters = edges[order]
    voters["column"] = places[order]
    return [_closest_pieces(voters, _ends(tree, count)) for count in counts]


@compiled
def _closest_pieces(voters: Edges, ends: Indices) -> Labels:
    closest = np.full(len(voters), NO_GROUP, np.int32)
    rows = first = 0
    while first < len(voters):
        last = row_end(voters, first)
        most, total, piece = 0.0, 0.0, 0
        for edge in voters[first:last]:
            if edge.column >= ends[piece]:
                piece, total = np.searchsorted(ends, edge.column, side="right"), 0.0
            total += edge.closeness
            if piece and total > most:
                most, closest[rows] = total, piece
        rows += 1
        first = last
    return closest[:rows].copy()


def _rand_index(first: Labels, second: Labels) -> float:
    """The adjusted Rand index of the samples that both have labelled."""
    known = (first != NO_GROUP) & (second != NO_GROUP)
    first, second = first[known].astype(np.int64), second[known]
    joint = np.unique(first * (1 + second.max(initial=0)) + second, return_counts=True)[1]
    both, one, other = (
        float(sizes @ (sizes - 1)) for sizes in (joint, np.bincount(first), np.bincount(second))
    )
    by_chance = one * other / max(1, len(first) * (len(first) - 1))
    most = (one + other) / 2 - by_chance
    return (both - by_chance) / most if most else 1.0


def _smoothed(values: Floats) -> Floats:
    padded = np.concatenate([values[:1], values, values[-1:]])
    return np.asarray((padded[:-2] + 2 * values + padded[2:]) / 4)
