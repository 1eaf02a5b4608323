"""Judging partitions of one graph into different numbers of clusters."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mkcf.core.graph.csr import cut_and_modularity
from mkcf.core.graph.fusion import affinity_within
from mkcf.core.kernels import SparseKernel
from mkcf.types import Floats, Labels

RUNNERS_UP = 3
# Small clusters are stable partly by chance, so merit falls with this power of their number.
# Clusters that no edge joins pay nothing.
THRIFT = 0.05
# Shares of the best merit. Under the first a number is no runner-up; from the second it is close.
WORTH_NAMING, CLOSE = 0.5, 0.9


class Quality(NamedTuple):
    """What is known of a partition without true labels."""

    clusters: int
    stability: float  # the mean ARI between it and the partitions of halves of the samples
    cut: float
    modularity: float
    beats_chance: bool = True  # whether it replicates better than one round cloud would

    @property
    def merit(self) -> float:
        """Modularity alone prefers too many clusters, and stability alone too few."""
        if not self.beats_chance:
            return self.stability - 2  # behind the answer that there is one cluster
        thrift = self.clusters ** -min(self.cut, THRIFT)
        return float(max(self.stability, 0) * max(self.modularity, 0) * thrift)


def graph_quality(
    kernels: Sequence[SparseKernel], weights: Floats, labels: Labels
) -> tuple[float, float]:
    """`cut_and_modularity` on the fused graph, with one kernel in use at a time."""
    inside, volume = np.zeros((2, labels.max() + 1))
    for r in np.flatnonzero(weights).tolist():
        kernel = kernels[r]
        within = affinity_within(kernel, labels, np.ones(len(labels)))
        inside += weights[r] * np.bincount(labels, within)
        volume += weights[r] * np.bincount(labels, kernel.degree)
        del kernel
    return cut_and_modularity(inside, volume)


def ranked(qualities: Iterable[Quality]) -> list[Quality]:
    """The best partition into each number of clusters, best first."""
    best: dict[int, Quality] = {}
    for quality in sorted(qualities, key=lambda quality: (-quality.merit, quality.clusters)):
        best.setdefault(quality.clusters, quality)
    return list(best.values())


def describe_choice(ranking: Sequence[Quality]) -> dict[str, Any]:
    """How far the best is ahead, in a word, and the numbers that come next."""
    best = ranking[0].merit
    others = [other for other in ranking[1 : 1 + RUNNERS_UP] if other.merit > WORTH_NAMING * best]
    return {
        "verdict": "close" if others and others[0].merit >= CLOSE * best else "clear",
        "runners_up": [other.clusters for other in others],
    }
