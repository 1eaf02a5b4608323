"""Sparse kernels from weighted neighbour lists: Eq. 1-3 of the SMKCF paper."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.core.jit import compiled
from mkcf.core.neighbors.lists import NONE
from mkcf.spans import spans
from mkcf.types import Floats, Indices, Singles

BLOCK_ENTRIES = 2**16


class Pattern(NamedTuple):
    """Where a kernel may be nonzero. Kernels from the same neighbours share one."""

    indptr: NDArray[np.int64]
    indices: Indices


class SparseKernel(NamedTuple):
    """K = (I + D^-1/2 A D^-1/2) / 2 as symmetric CSR, with sorted indices and its diagonal.

    It may hold stored zeros. Off the diagonal, A_ij = 2 K_ij sqrt(degree_i degree_j).
    """

    indptr: NDArray[np.int64]
    indices: Indices
    data: Singles
    degree: Singles


def most_entries(samples: int, width: int) -> int:
    return samples * min(samples, 2 * width + 1)


def kernel_memory(samples: int, entries: int) -> int:
    return 8 * entries + 12 * samples


def symmetric_pattern(neighbors: Indices, width: int) -> Pattern:
    """Each sample, its first `width` neighbours, and the samples that have it among theirs."""
    samples = len(neighbors)
    one_way = np.zeros((samples, width), np.bool_)
    indptr = np.zeros(samples + 1, np.int64)
    _count(neighbors, one_way, indptr[1:])
    np.cumsum(indptr, out=indptr)
    indices = np.empty(indptr[-1], np.int32)
    _fill(neighbors, one_way, indptr, indptr[:-1].copy(), indices)
    return Pattern(indptr, indices)


def sparse_kernel(
    pattern: Pattern, neighbors: Indices, width: int, weigh: Callable[[slice], Floats]
) -> SparseKernel:
    """Eq. 1-3, where `weigh(rows)` gives kappa for those rows' first `width` neighbours."""
    samples = len(neighbors)
    data, degree = np.zeros(len(pattern.indices), np.float32), np.zeros(samples)
    cursors = pattern.indptr[:-1].copy()
    for rows in spans(samples, max(1, BLOCK_ENTRIES // width)):
        S = row_shares(weigh(rows), neighbors[rows, :width])
        _symmetrize(pattern, neighbors, rows.start, S, cursors, data, degree)
    _normalize(pattern, np.where(degree > 0, degree, np.inf) ** -0.5, data)
    return SparseKernel(*pattern, data, degree.astype(np.float32))


def row_shares(kappa: Floats, neighbors: Indices) -> Floats:
    """Eq. 1. A neighbour whose kappa is not positive gets no share."""
    shares = np.where(neighbors == NONE, 0.0, np.maximum(kappa, 0.0))
    for norm in (np.max, np.sum):  # by the largest first, so that the sum cannot overflow
        divisor = norm(shares, axis=1, keepdims=True)
        shares /= np.where(divisor > 0, divisor, 1)
    return shares


@compiled
def _count(neighbors: Indices, one_way: NDArray[np.bool_], lengths: NDArray[np.int64]) -> None:
    samples, width = one_way.shape
    for row in range(samples):
        lengths[row] += 1
        for rank in range(width):
            other = neighbors[row, rank]
            if other != NONE:
                returned = False
                for place in range(width):
                    returned |= neighbors[other, place] == row
                one_way[row, rank] = not returned
                lengths[row] += not returned
                lengths[other] += 1


@compiled
def _fill(
    neighbors: Indices,
    one_way: NDArray[np.bool_],
    indptr: NDArray[np.int64],
    ends: NDArray[np.int64],
    indices: Indices,
) -> None:
    samples, width = one_way.shape
    for row in range(samples):  # those that point at a sample arrive in order
        for rank in range(-1, width):
            other = row if rank < 0 else neighbors[row, rank]
            if other != NONE:
                indices[ends[other]] = row
                ends[other] += 1
    for row in range(samples):  # the few that don't point back are sorted in
        for rank in range(width):
            if one_way[row, rank]:
                place = ends[row]
                while place > indptr[row] and indices[place - 1] > neighbors[row, rank]:
                    indices[place] = indices[place - 1]
                    place -= 1
                indices[place] = neighbors[row, rank]
                ends[row] += 1


@compiled
def _symmetrize(
    pattern: Pattern,
    neighbors: Indices,
    first_row: int,
    shares: Floats,
    cursors: NDArray[np.int64],
    data: Singles,
    degree: Floats,
) -> None:
    """Eq. 2: add some rows of S / 2, and their transpose, to A."""
    indptr, indices = pattern
    for row in range(first_row, first_row + len(shares)):
        for rank in range(shares.shape[1]):
            half = np.float32(shares[row - first_row, rank] / 2)
            if half > 0:
                other, place = neighbors[row, rank], indptr[row]
                for at in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    place += indices[at] < other
                while indices[cursors[other]] != row:  # rows come in order
                    cursors[other] += 1
                data[place] += half
                data[cursors[other]] += half
                degree[row] += half
                degree[other] += half


@compiled
def _normalize(pattern: Pattern, inverse_root: Floats, data: Singles) -> None:
    """Eq. 3, in place."""
    indptr, indices = pattern
    for row in range(len(inverse_root)):
        for place in range(indptr[row], indptr[row + 1]):
            scale = inverse_root[row] * inverse_root[indices[place]]
            data[place] = 0.5 if indices[place] == row else data[place] * scale / 2
