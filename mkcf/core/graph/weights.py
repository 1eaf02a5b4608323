"""How much each array counts in the fused graph.

Arrays that say something about each other count alike. An array is only ever judged by labels
that it has not shaped, since a partition fits whatever it is given, noise included.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mkcf.core.graph.cuts import Cutter
from mkcf.core.graph.fusion import Array, fuse
from mkcf.core.graph.levels import Level, choose, clouds, halvings_for, judge
from mkcf.core.graph.tree import grow, runs, speck_size
from mkcf.core.graph.tuning import CLEAR, LEAST_AGREEMENT, STANDARD_ERRORS
from mkcf.types import Floats, Labels, Positions


class Weighing(NamedTuple):
    weights: Floats  # of the arrays, summing to 1
    # Where unrelated arrays each have clusters of their own: the samples that none of them part.
    intersections: Labels | None = None


class _Structure(NamedTuple):
    """What some related arrays show by themselves."""

    arrays: Positions
    level: Level
    labels: Labels
    clusters: int

    @property
    def is_clear(self) -> bool:
        return self.clusters > 1 and self.level.stability >= CLEAR


def weigh(arrays: Sequence[Array], most_clusters: int, seed: int) -> Weighing:
    """The largest set of related arrays is used.

    Another joins it only if both have clear clusters, whose product is `most_clusters` at most.
    """
    related = _related(arrays)
    if len(related) == 1:
        return Weighing(np.full(len(arrays), 1 / len(arrays)))
    structures = [_structure(arrays, chosen, seed) for chosen in related]
    structures.sort(key=lambda one: (-len(one.arrays), one.clusters == 1, -one.level.merit))
    first, *others = structures
    used, clusters, groups = first.arrays, first.clusters, first.labels.astype(np.int64)
    for other in others:
        if first.is_clear and other.is_clear and clusters * other.clusters <= most_clusters:
            used, clusters = np.append(used, other.arrays), clusters * other.clusters
            groups = np.unique(groups * (other.clusters + 1) + other.labels, return_inverse=True)[1]
    weights = np.bincount(used, minlength=len(arrays)) / len(used)
    return Weighing(weights, groups.astype(np.int32) if len(used) > len(first.arrays) else None)


def _related(arrays: Sequence[Array]) -> list[Positions]:
    """The sets of arrays that are related, directly or through others."""
    sets = np.arange(len(arrays))
    for own, array in enumerate(arrays):
        if (sets == sets[0]).all():
            break
        tree = grow(array.graph())
        size = len(tree.order) ** 0.5
        labels = runs(tree.ends_after(tree.weakest_splits(round(size), speck_size(size))))[
            tree.places()
        ]
        for other in range(len(arrays)):
            if sets[other] != sets[own] and _agrees(arrays[other], labels):
                sets[sets == sets[other]] = sets[own]
    return [np.flatnonzero(sets == name) for name in np.unique(sets)]


def _agrees(array: Array, labels: Labels) -> bool:
    """Whether the array lists more pairs within these groups than chance would."""
    first, second = (labels[end] for end in array.some_pairs[:2])
    if not len(first):
        return False
    sizes = [np.bincount(end, minlength=labels.max() + 1) for end in (first, second)]
    by_chance = float(sizes[0] @ sizes[1]) / len(first) ** 2
    error = np.sqrt(by_chance / len(first))
    return bool(
        np.mean(first == second) - by_chance > max(STANDARD_ERRORS * error, LEAST_AGREEMENT)
    )


def _structure(arrays: Sequence[Array], chosen: Positions, seed: int) -> _Structure:
    fused = fuse([arrays[number] for number in chosen], np.full(len(chosen), 1 / len(chosen)))
    cutter = Cutter(fused, is_empty=fused.graph.degree == 0)
    del fused
    level = choose(cutter.tree, judge(cutter, halvings_for(cutter.graph), seed))
    cut = cutter.natural(level.clusters, clouds(cutter, level))
    return _Structure(chosen, level, cutter.labels(cut)[cutter.tree.places()], cut.clusters)
