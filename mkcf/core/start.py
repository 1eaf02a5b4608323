"""The multilevel start: coarsen the fused graph, merge its pieces, and refine on the way back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mkcf.core.fusion import fuse, fusion_memory, kernel_weights
from mkcf.core.graph import (
    Floats,
    Graph,
    Labels,
    contract,
    find_pieces,
    normalized_cut,
    refine,
    renumber,
)
from mkcf.core.kernels import SparseKernel
from mkcf.core.linkage import average_linkage, cut_tree

PIECES_PER_CLUSTER = 5
WEIGHT_ROUNDS = 4


@dataclass(frozen=True)
class Start:
    """Labels with exactly the clusters asked for, kernel weights that sum to 1, and remarks."""

    labels: Labels
    weights: Floats
    notes: tuple[str, ...]


def start_memory(samples: int, kernel_entries: Sequence[int], clusters: int) -> int:
    """Peak bytes of `multilevel_start`, beyond the largest kernel."""
    graph = fusion_memory(samples)
    # No kernel is loaded while the graph and one contraction of it are held.
    return max(graph, 2 * graph + 40 * samples - 8 * max(kernel_entries)) + 4096 * clusters


def multilevel_start(
    kernels: Sequence[SparseKernel], clusters: int, seed: int, restarts: int | None = None
) -> Start:
    """Weigh the kernels and partition their fused graph, holding one kernel at a time."""
    rng = np.random.default_rng(seed)
    weights = np.full(len(kernels), 1 / len(kernels))
    for _ in range(WEIGHT_ROUNDS):
        labels = _partition(fuse(kernels, weights), clusters, rng)
        previous, weights = weights, kernel_weights(kernels, labels)
        if np.abs(weights - previous).sum() < 0.01:
            break
    graph = fuse(kernels, weights)
    tries = (_partition(graph, clusters, rng) for _ in range(restarts or 1))
    return Start(min(tries, key=lambda labels: normalized_cut(graph, labels)), weights, ())


def _partition(graph: Graph, clusters: int, rng: np.random.Generator) -> Labels:
    levels = [np.arange(graph.nodes, dtype=np.int32)]
    coarse = graph
    while True:
        pieces = find_pieces(coarse, PIECES_PER_CLUSTER * clusters, rng)
        if not clusters <= pieces.max() + 1 < coarse.nodes:
            break
        levels.append(pieces[levels[-1]])
        del coarse
        coarse = contract(graph, levels[-1])
    groups = renumber(cut_tree(average_linkage(coarse)[: coarse.nodes - clusters], coarse.nodes))
    rank = np.argsort(np.argsort(-np.bincount(groups, coarse.volume), kind="stable"))
    labels = (rank % clusters).astype(np.int32)[groups][levels[-1]]
    del coarse
    for level in levels[:0:-1]:
        of_piece = np.empty(level.max() + 1, np.int32)
        of_piece[level] = labels
        labels = refine(contract(graph, level), of_piece, rng)[level]
    return refine(graph, labels, rng)
