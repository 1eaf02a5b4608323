"""How firmly each sample belongs to its cluster."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mkcf.core.graph.fusion import affinity_within
from mkcf.core.kernels import SparseKernel

STEPS = 2


def confidence(
    kernels: Sequence[SparseKernel], weights: ArrayLike, labels: NDArray[np.integer]
) -> NDArray[np.float32]:
    """The chance that a short random walk from a sample stays inside the sample's cluster.

    The walk follows sum_r weight_r A_r. A sample with no edge gets 0.
    """
    shares = np.asarray(weights, np.float64)
    clusters = np.ascontiguousarray(labels, np.int32)
    stays = np.ones(len(clusters))
    for _ in range(STEPS):
        inside, degree = np.zeros((2, len(clusters)))
        for r in np.flatnonzero(shares).tolist():
            kernel = kernels[r]
            inside += shares[r] * affinity_within(kernel, clusters, stays)
            degree += shares[r] * kernel.degree
            del kernel
        stays = inside / np.where(degree > 0, degree, 1)
    return np.minimum(stays, 1).astype(np.float32)
