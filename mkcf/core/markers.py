"""The features that set a cluster apart from the other samples, found from sums over the rows.

The score is Cohen's d (Cohen, "Statistical Power Analysis for the Behavioral Sciences", 1988) with
the two variances averaged, so that a small cluster's spread counts as much as that of the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.blocks import SparseRows
from mkcf.core.jit import compiled
from mkcf.types import Block, Floats, Labels, Positions

VARIANCE_FLOOR = 0.01  # of the overall variance; it keeps a perfect separation finite
CLEAR = 0.5  # the score that Cohen calls a medium effect
NEGLIGIBLE = 1e-4  # scores below this come from rounding


class Contrast(NamedTuple):
    """A cluster against the other samples, with an entry for each feature."""

    score: Floats
    mean_in: Floats
    mean_out: Floats
    share_in: Floats  # of the samples in which the feature is not zero
    share_out: Floats


class Sums:
    """Each feature's sum, sum of squares and number of non-zeros, in some clusters and overall."""

    def __init__(self, clusters: Sequence[int], features: int) -> None:
        """`clusters` rise. Samples with any other label count only among the rest."""
        self._clusters = np.array(clusters, np.int32)
        self._sizes = np.zeros(len(clusters) + 1, np.int64)
        self._sums = np.zeros((len(clusters) + 1, features, 3))  # the last row is for all samples
        self._origin: Floats | None = None

    @staticmethod
    def memory(clusters: int, features: int) -> int:
        """Peak bytes, including those of one `contrast` and of `strongest` on it."""
        return 8 * features * (3 * (clusters + 1) + 16)

    def add(self, block: Block, labels: Labels) -> None:
        """`block` holds float64 values."""
        is_wanted = np.isin(labels, self._clusters)
        groups = np.where(is_wanted, np.searchsorted(self._clusters, labels), -1).astype(np.int32)
        np.add.at(self._sizes, groups[is_wanted], 1)
        self._sizes[-1] += len(labels)
        if isinstance(block, csr_array):
            _add_sparse(SparseRows.of(block), groups, self._sums)
            return
        if self._origin is None:  # measured from a sample, a large offset costs no precision
            self._origin = block[0].copy()
        _add_dense(np.ascontiguousarray(block), self._origin, groups, self._sums)

    def contrast(self, cluster: int) -> Contrast:
        """Every score is 0 if the cluster holds no sample, or all of them."""
        group = np.searchsorted(self._clusters, cluster)
        size, samples = self._sizes[group], self._sizes[-1]
        own, overall = self._sums[group], self._sums[-1]
        mean_in, variance_in, share_in = _moments(own, size)
        mean_out, variance_out, share_out = _moments(overall - own, samples - size)
        variance = (variance_in + variance_out) / 2 + VARIANCE_FLOOR * _moments(overall, samples)[1]
        score = np.zeros(len(variance))
        if 0 < size < samples:
            np.divide(mean_in - mean_out, np.sqrt(variance), out=score, where=variance > 0)
        if self._origin is not None:
            mean_in = np.where(share_in > 0, mean_in + self._origin, 0)
            mean_out = np.where(share_out > 0, mean_out + self._origin, 0)
        return Contrast(score, mean_in, mean_out, share_in, share_out)


def strongest(score: Floats, top: int, gains_first: bool) -> Positions:
    """The best features by the size of their score, or with those clearly higher ahead of all."""
    candidates = np.flatnonzero(np.abs(score) > NEGLIGIBLE)
    scores = score[candidates]
    return candidates[np.lexsort((-np.abs(scores), gains_first & (scores < CLEAR)))[:top]]


def _moments(sums: Floats, samples: int) -> tuple[Floats, Floats, Floats]:
    """The mean, the variance and the share of non-zeros."""
    mean, mean_square, share = sums.T / max(samples, 1)
    return mean, np.maximum(mean_square - mean**2, 0), share


@compiled
def _add_sparse(block: SparseRows, groups: Labels, sums: Floats) -> None:
    indptr, indices, data = block
    for row in range(len(groups)):
        for entry in range(indptr[row], indptr[row + 1]):
            _count(sums, groups[row], indices[entry], data[entry], 0.0)


@compiled
def _add_dense(block: Floats, origin: Floats, groups: Labels, sums: Floats) -> None:
    for row in range(len(groups)):
        for column in range(len(origin)):
            _count(sums, groups[row], column, block[row, column], origin[column])


@compiled
def _count(sums: Floats, group: int, column: int, value: float, origin: float) -> None:
    """Add a value to the overall sums, and to its group's unless that is -1."""
    offset = value - origin
    for row in (len(sums) - 1, np.int64(group)):
        if row >= 0:
            sums[row, column, 0] += offset
            sums[row, column, 1] += offset * offset
            sums[row, column, 2] += value != 0
