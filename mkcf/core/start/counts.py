"""How many clusters a graph holds: those that two disjoint halves of its nodes both find.

Replication tells clusters from noise. Runs with other seeds would not, as they all see the same
accidents of the sample.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.graph.csr import Graph, partition_quality, scale_edges
from mkcf.core.graph.multilevel import by_modularity, louvain
from mkcf.core.kernels import SparseKernel
from mkcf.core.quality.choose_k import WORTH_NAMING, Quality
from mkcf.core.quality.metrics import adjusted_rand_index
from mkcf.core.start.tuning import TUNING
from mkcf.types import Floats, Labels

FALLING_RESOLUTIONS = (*(2.0**-power for power in (0, 1, 2, 3, 5, 7, 9, 12)), 0)
# The weight of a node outside a half: it still follows its neighbours, but sways none. Scaling by
# a power of two can be undone exactly.
LEFT_OUT = 2.0**-7


class Replication(NamedTuple):
    """Mean ARIs of the partitions of halves."""

    between_halves: float
    with_whole: float


class Candidate(NamedTuple):
    quality: Quality
    resolution: float
    between_halves: float


def chance_replication(kernels: Sequence[SparseKernel], weights: Floats) -> float:
    """What a graph from these kernels would reach if its samples were one round cloud."""
    spread = 0.0
    for r in np.flatnonzero(weights).tolist():
        degree = kernels[r].degree
        if len(degree := degree[degree > 0]):
            spread += weights[r] * degree.std() / degree.mean()
    return TUNING.chance / max(float(spread), TUNING.chance / TUNING.most_chance)


def find_candidates(
    graph: Graph, sizes: NDArray[np.int64], min_size: int, chance: float, rng: np.random.Generator
) -> list[Candidate]:
    """Partitions by modularity at many resolutions, best first. Each node is `sizes` samples.

    The resolution falls from 1 until nothing is left to merge, and rises until no finer partition
    can win. The best is then tried a little higher and lower.
    """
    found = [Candidate(Quality(1, stability=1, cut=0, modularity=0), 0, 0)]

    modularities = [0.0]

    def is_too_fine(quality: Quality, resolution: float) -> bool:
        return resolution > 1 and quality.modularity <= TUNING.near_peak * max(modularities)

    def consider(resolution: float) -> Quality:
        """Returns the quality that the partition would have if it were wholly stable."""
        labels = louvain(graph, resolution, rng)
        count = max(1, int(np.count_nonzero(np.bincount(labels, sizes) >= min_size)))
        ideal = Quality(count, 1, *partition_quality(graph, labels))
        is_new = count > 1 and all(count != other.quality.clusters for other in found)
        modularities.append(ideal.modularity)
        is_new &= not is_too_fine(ideal, resolution)
        if is_new and ideal.merit > WORTH_NAMING * found[0].quality.merit:
            between, stable = replicate(graph, sizes, labels, count, resolution, chance, rng)
            quality = ideal._replace(stability=stable, beats_chance=between > chance)
            found.append(Candidate(quality, resolution, between))
            found.sort(key=lambda candidate: -candidate.quality.merit)
        return ideal

    for resolution in FALLING_RESOLUTIONS:
        if (ideal := consider(resolution)).clusters <= 1 or ideal.cut < 1e-6:
            break
    for resolution in (2**power for power in range(1, graph.nodes.bit_length())):
        ideal = consider(resolution)
        if ideal.merit <= found[0].quality.merit or is_too_fine(ideal, resolution):
            break
    if best := found[0].resolution:
        consider(best / 2**0.5)
        consider(best * 2**0.5)
    return found


def replicate(
    graph: Graph,
    sizes: NDArray[np.int64],
    labels: Labels,
    clusters: int,
    resolution: float,
    chance: float,
    rng: np.random.Generator,
) -> Replication:
    halves = partition_halves(graph, clusters, 0, resolution, rng)
    pairs = zip(halves[::2], halves[1::2], strict=True)
    between = np.mean([_likeness(first, second, sizes) for first, second in pairs])
    with_whole = np.mean([_likeness(half, labels, sizes) for half in halves])
    # The samples of a supernode stay together in every half. That is no evidence, unless the
    # clusters are tighter than any piece of a round cloud in as many dimensions.
    tight = max((TUNING.most_chance - chance) ** 2, TUNING.clean_cut)
    if sizes.max() > 1 and partition_quality(graph, labels)[0] > tight:
        between -= _likeness(np.arange(graph.nodes, dtype=np.int32), labels, sizes)
    return Replication(float(between), float(with_whole))


def partition_halves(
    graph: Graph, clusters: int, least_share: float, resolution: float, rng: np.random.Generator
) -> list[Labels]:
    """Labels for all the nodes, by a random half of them, then by the other half, and so on.

    A cluster needs `least_share` of the volume.
    """
    partitions = []
    for _ in range(TUNING.halvings):
        is_first = rng.permutation(graph.nodes) % 2 == 0
        for half in (is_first, ~is_first):
            with _weighted(graph, np.where(half, 1, LEFT_OUT).astype(np.float32)) as thinned:
                floor = least_share * thinned.volume.sum()
                partitions.append(by_modularity(thinned, clusters, floor, resolution, rng))
    return partitions


def _likeness(first: Labels, second: Labels, sizes: NDArray[np.int64]) -> float:
    return adjusted_rand_index(csr_array((sizes, (first, second))))


@contextmanager
def _weighted(graph: Graph, weights: NDArray[np.float32]) -> Iterator[Graph]:
    """The graph with each edge times the weights of its ends. It borrows the graph's arrays."""
    yield scale_edges(graph, lambda starts, ends: weights[starts] * weights[ends])
    scale_edges(graph, lambda starts, ends: 1 / (weights[starts] * weights[ends]))
