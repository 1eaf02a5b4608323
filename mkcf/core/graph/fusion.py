"""One graph from many kernels, and how far each kernel agrees with a clustering."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from mkcf.core.graph.csr import Graph, Rows, sum_within, trimmed
from mkcf.core.jit import compiled
from mkcf.core.kernels import SparseKernel
from mkcf.types import Floats, Indices, Labels, Singles


def row_limit(samples: int) -> int:
    """How many edges a sample keeps: 36, or more while the graph stays under 1.5 million."""
    return min(samples, max(36, min(512, 1_500_000 // samples)))


def fusion_memory(samples: int) -> int:
    """Peak bytes of `fuse`, beyond the one kernel that is loaded."""
    return samples * (8 * row_limit(samples) + 56)


def fuse(kernels: Sequence[SparseKernel], weights: ArrayLike) -> Graph:
    """sum_r weight_r A_r, where a row that outgrows `row_limit` drops its weakest edges.

    A sample that has no edges in some kernels has its others raised to make up for them.
    """
    shares, scales = np.asarray(weights, np.float64), {}
    present: Floats = np.zeros(1)
    scale, entries = 0, 0
    for r in np.flatnonzero(shares).tolist():
        kernel = kernels[r]
        # An array's kernels come one after another, and widen.
        scales[r] = scale = scale + 1 if len(kernel.data) >= entries else 1
        entries, present = len(kernel.data), present + shares[r] * (kernel.degree > 0)
        del kernel
    # An edge is multiplied by the geometric mean of the boosts of its ends.
    boosts = shares.sum() / np.where(present > 0, present, np.inf)
    table = _Table.empty(len(boosts))
    # Each array's narrowest kernel goes first: a newcomer can't displace a sum of several scales.
    for r in sorted(scales, key=lambda r: (scales[r], -shares[r])):
        table.add(kernels[r], shares[r] * boosts)
    return table.packed()


def fused_affinity(kernels: Sequence[SparseKernel], weights: ArrayLike) -> csr_array:
    """The fused graph as a symmetric matrix with no diagonal; it takes 4 x `fusion_memory`."""
    graph = fuse(kernels, weights)
    rows = csr_array((graph.data, graph.indices, graph.indptr), (graph.nodes, graph.nodes))
    rows.sort_indices()
    return rows.maximum(rows.T)


def affinity_within(kernel: SparseKernel, labels: Labels, values: Floats) -> Floats:
    """A x, using only the edges whose two ends share a label."""
    root = np.sqrt(kernel.degree, dtype=np.float64)
    scaled = root * values
    # K's diagonal is 1/2, and A has none.
    return np.maximum(root * (2 * sum_within(Rows(*kernel[:3]), labels, scaled) - scaled), 0)


def agreement(kernel: SparseKernel, labels: Labels) -> float:
    """The share of a kernel's edge weight that lies inside clusters, less the share by chance."""
    volume = np.bincount(labels, kernel.degree)
    if not (total := volume.sum()):
        return 0.0
    inside = affinity_within(kernel, labels, np.ones(len(labels))).sum()
    return float(inside / total - np.sum((volume / total) ** 2))


class _Table(NamedTuple):
    """Rows of a fixed width, filled kernel by kernel and then packed in place."""

    indices: Indices
    data: Singles
    lengths: NDArray[np.int64]
    width: int

    @classmethod
    def empty(cls, samples: int) -> "_Table":
        width = row_limit(samples)
        indices, data = np.empty(samples * width, np.int32), np.empty(samples * width, np.float32)
        return cls(indices, data, np.zeros(samples, np.int64), width)

    def add(self, kernel: SparseKernel, weights: Floats) -> None:
        root = np.sqrt(2 * weights * kernel.degree)
        _add(self, kernel, root, np.zeros(len(root), np.float32))

    def packed(self) -> Graph:
        indptr = np.concatenate([[0], np.cumsum(self.lengths)])
        graph = Graph(indptr, self.indices, self.data, np.zeros(len(self.lengths)))
        _pack(graph, self.width)
        return trimmed(graph)


@compiled
def _pack(graph: Graph, width: int) -> None:
    indptr, indices, data, volume = graph
    for row in range(len(volume)):
        for edge in range(indptr[row], indptr[row + 1]):
            place = row * width + edge - indptr[row]
            indices[edge], data[edge] = indices[place], data[place]
            volume[row] += data[edge]


@compiled
def _add(table: _Table, kernel: SparseKernel, root: Floats, pending: Singles) -> None:
    """`pending` is all zero, and holds one row's new weights until they are placed."""
    (kept_indices, kept_data, lengths, width), (indptr, indices, data, _) = table, kernel
    for row in range(len(lengths)):
        first = row * width
        end = first + lengths[row]
        for edge in range(indptr[row], indptr[row + 1]):
            if indices[edge] != row:
                pending[indices[edge]] = data[edge] * root[row] * root[indices[edge]]
        for place in range(first, end):
            kept_data[place] += pending[kept_indices[place]]
            pending[kept_indices[place]] = 0
        weakest = -1
        for edge in range(indptr[row], indptr[row + 1]):
            column = indices[edge]
            weight = pending[column]
            pending[column] = 0
            if weight > 0 and end < first + width:
                kept_indices[end], kept_data[end] = column, weight
                end += 1
            elif weight > 0:
                if weakest < 0:
                    weakest = first
                    for place in range(first, end):
                        if kept_data[place] < kept_data[weakest]:
                            weakest = place
                if weight > kept_data[weakest]:
                    kept_indices[weakest], kept_data[weakest] = column, weight
                    weakest = -1
        lengths[row] = end - first
