"""How much each kernel counts in the fused graph.

Arrays that say something about each other count alike. An array is only ever judged by labels
that it has not shaped, since a partition fits whatever it is given, noise included.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.core.graph.csr import Graph, contract, scale_edges
from mkcf.core.graph.fusion import agreement, fuse
from mkcf.core.graph.multilevel import coarsen, find_supernodes, louvain
from mkcf.core.kernels import SparseKernel
from mkcf.core.start.counts import Candidate, chance_replication, find_candidates
from mkcf.core.start.tuning import TUNING
from mkcf.types import Floats, Labels, Mask


class Fusion(NamedTuple):
    """How kernels become one graph."""

    weights: Floats  # summing to 1
    # Where unrelated arrays each have clusters of their own: the samples that none of them part.
    intersections: Labels | None = None

    def graph(self, kernels: Sequence[SparseKernel]) -> Graph:
        graph, groups = fuse(kernels, self.weights), self.intersections
        if groups is None:
            return graph
        return scale_edges(
            graph, lambda i, j: np.where(groups[i] == groups[j], 1, TUNING.weak_link)
        )


class _Structure(NamedTuple):
    """What some related arrays show by themselves."""

    kernels: Mask
    best: Candidate
    chance: float


def weigh_kernels(
    kernels: Sequence[SparseKernel],
    arrays: NDArray[np.int64],
    most_clusters: int,
    min_size: int,
    seed: int,
) -> Fusion:
    """`arrays` numbers the array that each kernel comes from.

    The largest set of related arrays is used. Another joins it only if it has clear clusters
    that `most_clusters` leaves room for, or samples that would otherwise have no edge.
    """
    rng = np.random.default_rng(seed)
    related = _related_arrays(kernels, arrays, rng)
    if len(related) == 1:
        return Fusion(_shares(related[0]))
    structures = [_structure(kernels, chosen, min_size, rng) for chosen in related]
    structures.sort(
        key=lambda one: (-len(set(arrays[one.kernels])), -one.best.between_halves / one.chance)
    )
    kept, count = structures[:1], structures[0].best.quality.clusters
    for other in structures[1:]:
        product = count * other.best.quality.clusters
        if other.best.between_halves > TUNING.most_chance and product <= most_clusters:
            kept, count = [*kept, other], product
    used = np.any([one.kernels for one in kept], axis=0)
    for other in structures:
        if (_linked(kernels, other.kernels) & ~_linked(kernels, used)).any():
            used |= other.kernels
    return Fusion(_shares(used), _intersections(kernels, kept, rng) if len(kept) > 1 else None)


def _related_arrays(
    kernels: Sequence[SparseKernel], arrays: NDArray[np.int64], rng: np.random.Generator
) -> list[Mask]:
    """The kernels of each set of arrays that are related, directly or through others."""
    sets, widest = arrays.copy(), {array: r for r, array in enumerate(arrays.tolist())}
    for array, own in widest.items():
        if (sets == sets[0]).all():
            break
        labels = coarsen(fuse(kernels, arrays == array), 1, 1, rng)[-1]
        for r in widest.values():
            if sets[r] != sets[own] and _agrees(kernels[r], labels):
                sets[sets == sets[r]] = sets[own]
    return [sets == name for name in np.unique(sets)]


def _agrees(kernel: SparseKernel, labels: Labels) -> bool:
    volume = np.bincount(labels, kernel.degree)
    if not volume.any():
        return False
    by_chance, edges = np.sum((volume / volume.sum()) ** 2), np.count_nonzero(kernel.data) / 2
    error = float(np.sqrt(by_chance / edges))
    return agreement(kernel, labels) > max(TUNING.standard_errors * error, TUNING.least_agreement)


def _structure(
    kernels: Sequence[SparseKernel], chosen: Mask, min_size: int, rng: np.random.Generator
) -> _Structure:
    chance, graph = chance_replication(kernels, _shares(chosen)), fuse(kernels, chosen)
    supernodes = find_supernodes(graph, 1, rng)
    graph = contract(graph, supernodes)
    best = find_candidates(graph, np.bincount(supernodes), min_size, chance, rng)[0]
    return _Structure(chosen, best, chance)


def _intersections(
    kernels: Sequence[SparseKernel], structures: list[_Structure], rng: np.random.Generator
) -> Labels:
    groups = np.zeros(len(kernels[0].degree), np.int64)
    for chosen, best, _ in structures:
        if best.between_halves > TUNING.most_chance:
            labels = louvain(fuse(kernels, chosen), best.resolution, rng)
            groups = np.unique(groups * len(labels) + labels, return_inverse=True)[1]
    return groups.astype(np.int32)


def _linked(kernels: Sequence[SparseKernel], chosen: Mask) -> Mask:
    """The samples that have an edge in one of these kernels."""
    return np.asarray(sum(kernels[r].degree for r in np.flatnonzero(chosen).tolist())) > 0


def _shares(chosen: Mask) -> Floats:
    return np.asarray(chosen / chosen.sum())
