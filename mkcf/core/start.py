"""The multilevel start: weigh the kernels, partition their sum many ways, take the consensus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mkcf.core import islands
from mkcf.core.consensus import consensus, consensus_memory
from mkcf.core.fusion import agreement, fuse, fusion_memory
from mkcf.core.graph import Floats, Graph, Labels, add_edges, contract, refine, sharpen
from mkcf.core.kernels import SparseKernel
from mkcf.core.linkage import AVERAGE, Linkage
from mkcf.core.multilevel import coarsen, partitions

RESTARTS = 4
WEIGHT_ROUNDS = 4
# A kernel's agreement, relative to the best, at which it has full weight, and below which none.
FULL_AGREEMENT, LEAST_AGREEMENT = 0.3, 0.1
# Louvain resolutions per cluster, which the restarts take in turn.
RESOLUTIONS = (4, 12)
SHARP_RESOLUTIONS = (8, 5)
LINKAGES = (AVERAGE, Linkage(by_boundary=True), Linkage(balance=0.3), Linkage(True, 0.4))

# From the kernels' weights and each sample's piece, the pieces' centres.
Locate = Callable[[Floats, Labels], NDArray[np.float32]]


@dataclass(frozen=True)
class Start:
    """Labels with exactly the clusters asked for, kernel weights that sum to 1, and remarks."""

    labels: Labels
    weights: Floats
    notes: tuple[str, ...]


def start_memory(
    samples: int,
    kernel_entries: Sequence[int],
    clusters: int,
    restarts: int | None = None,
    locating: int = 0,
) -> int:
    """Peak bytes of `multilevel_start`, beyond the largest kernel, if `locate` takes so many."""
    graph = fusion_memory(samples)
    proposals = 4 * samples * len(LINKAGES) * (restarts or RESTARTS)
    # No kernel is loaded during a contraction of the graph, or the consensus.
    working = max(2 * graph + 40 * samples, graph + locating, consensus_memory(samples, clusters))
    return max(graph, working + proposals - 8 * max(kernel_entries)) + 2**23


def multilevel_start(
    kernels: Sequence[SparseKernel],
    clusters: int,
    seed: int,
    restarts: int | None = None,
    locate: Locate | None = None,
) -> Start:
    """Holds one kernel at a time. `locate` is called only if the graph has islands to place."""
    weights = _weigh(kernels, clusters, seed)
    rng = np.random.default_rng(seed)
    graph = fuse(kernels, weights)
    pieces = coarsen(graph, max(RESOLUTIONS) * clusters, clusters, rng)[-1]
    coarse = contract(graph, pieces)
    del graph
    notes = islands.describe(coarse, pieces, clusters, locate is not None)
    bridges = locate and islands.find_bridges(
        coarse, pieces, clusters, partial(locate, weights), rng
    )
    del coarse, pieces

    def bridged() -> Graph:
        return add_edges(fuse(kernels, weights), *bridges) if bridges else fuse(kernels, weights)

    sharp, plain = divmod(restarts or RESTARTS, 2)
    proposals = _propose(graph := bridged(), clusters, np.resize(RESOLUTIONS, sharp + plain), rng)
    proposals += _propose(sharpen(graph), clusters, np.resize(SHARP_RESOLUTIONS, sharp), rng)
    del graph
    labels = consensus(proposals, clusters)
    del proposals
    return Start(refine(bridged(), labels, rng), weights, notes)


def _weigh(kernels: Sequence[SparseKernel], clusters: int, seed: int) -> Floats:
    """Equal weights for kernels that agree with a quick partition, and none for those that don't.

    A partition fits whatever it is given, noise included. So the rounds favour the best kernels
    steeply, until the others are judged by labels that they have hardly shaped.
    """
    rng = np.random.default_rng(seed)
    weights = np.full(len(kernels), 1 / len(kernels))
    for _ in range(WEIGHT_ROUNDS):
        graph = fuse(kernels, weights)
        levels = coarsen(graph, min(RESOLUTIONS) * clusters, clusters, rng)
        labels = refine(graph, partitions(graph, levels, clusters, [AVERAGE], rng)[0], rng)
        del graph, levels
        agreements = np.maximum([agreement(kernels[r], labels) for r in range(len(kernels))], 1e-6)
        agreements /= agreements.max()
        previous, weights = weights, agreements**2 / np.sum(agreements**2)
        if np.abs(weights - previous).sum() < 0.05:
            break
    weights = np.minimum(agreements / FULL_AGREEMENT, 1) ** 2 * (agreements >= LEAST_AGREEMENT)
    return np.asarray(weights / weights.sum())


def _propose(
    graph: Graph, clusters: int, resolutions: Floats, rng: np.random.Generator
) -> list[Labels]:
    proposals: list[Labels] = []
    for resolution in resolutions.tolist():
        levels = coarsen(graph, resolution * clusters, clusters, rng)
        proposals.extend(partitions(graph, levels, clusters, LINKAGES, rng))
    return proposals
