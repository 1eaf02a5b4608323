"""A factor U in which each sample holds a few concepts, and the kernels' products with it.

The products go one concept at a time. A column of U, of E = KU or of KE is nonzero only near its
cluster, so the work follows the number of edges and no samples x concepts matrix is formed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.jit import compiled
from mkcf.core.kernels import SparseKernel
from mkcf.types import Floats, Indices, Labels

UNUSED = -1
CONCEPTS_PER_SAMPLE = 4
# Columns have about unit length, so a small cluster's entries are large, and it would capture every
# sample with one edge to it. It is therefore kept out of clusters over this many times its size.
SIZE_RATIO = 4


class ShortRows(NamedTuple):
    """A sparse matrix whose rows have a fixed number of places."""

    columns: Indices  # UNUSED in the places after a row's last entry
    values: Floats  # zero in those places

    @classmethod
    def starting_with(cls, first_columns: Indices, width: int) -> "ShortRows":
        columns = np.full((len(first_columns), width), UNUSED, np.int32)
        columns[:, 0] = first_columns
        return cls(columns, np.zeros(columns.shape))

    def to_csr(self, columns: int) -> csr_array:
        """Without its zeros."""
        stored = self.values != 0
        index_type = np.int32 if stored.size < 2**31 else np.int64
        indptr = np.zeros(len(stored) + 1, index_type)
        np.cumsum(stored.sum(axis=1), out=indptr[1:])
        return csr_array(
            (self.values[stored], self.columns[stored], indptr), (len(stored), columns)
        )


class Columns(NamedTuple):
    """A sparse matrix in CSC form."""

    indptr: NDArray[np.int64]
    rows: Indices
    values: Floats

    @classmethod
    def of(cls, matrix: ShortRows, columns: int) -> "Columns":
        csc = matrix.to_csr(columns).tocsc()
        return cls(csc.indptr.astype(np.int64), csc.indices.astype(np.int32, copy=False), csc.data)


class Accumulator(NamedTuple):
    """A sparse sum of non-negative terms, as in Gustavson's matrix product (1978).

    Compiled loops keep count of the nonzero places, and leave `values` all zero when they finish.
    """

    values: Floats
    nonzero: Indices

    @classmethod
    def of_length(cls, length: int) -> "Accumulator":
        return cls(np.zeros(length), np.empty(length + 1, np.int32))


class Workspace(NamedTuple):
    """What one thread needs for one concept."""

    E: Accumulator  # its column of KU
    KE: Accumulator
    concepts: Accumulator  # its row of a concepts x concepts matrix
    factors: Floats  # the nonzero values of E, in the order of `E.nonzero`

    @classmethod
    def sized(cls, samples: int, concepts: int) -> "Workspace":
        E, KE, row = map(Accumulator.of_length, (samples, samples, concepts))
        return cls(E, KE, row, np.empty(samples))


def start_from_labels(
    kernels: Sequence[SparseKernel], weights: Floats, labels: Labels, concepts: int
) -> ShortRows:
    """One-hot columns of unit length, with places for the concepts that a sample has most edges to.

    A sample's first place is its own cluster.
    """
    U, sizes = ShortRows.starting_with(labels, CONCEPTS_PER_SAMPLE), np.bincount(labels)
    U.values[:, 0], tally = 1, Accumulator.of_length(concepts)
    for r in np.flatnonzero(weights).tolist():
        _add_nearby_concepts(kernels[r], weights[r], labels, sizes, U, tally)
    U.values.fill(0)
    U.values[:, 0] = sizes[labels] ** -0.5
    return U


@compiled
def fill_gram(
    kernel: SparseKernel,
    U: ShortRows,
    by_concept: Columns,
    concepts: Indices,
    gram: ShortRows,
    work: Workspace,
) -> float:
    """Fill these concepts' rows of E'E = U'KE with their largest entries.

    Returns their share of tr(U'KU).
    """
    E, KE, (overlaps, partners), quadratic = work.E.values, work.KE.values, work.concepts, 0.0
    for concept in concepts:
        reached, count = _multiply_twice(kernel, by_concept, concept, work), np.int64(0)
        for sample in work.KE.nonzero[:reached]:
            for place in range(CONCEPTS_PER_SAMPLE):
                held, value = U.columns[sample, place], U.values[sample, place]
                if value * KE[sample] > 0:
                    partners[count] = held
                    count += overlaps[held] == 0
                    overlaps[held] += value * KE[sample]
                    quadratic += value * E[sample] * (held == concept)
            E[sample] = KE[sample] = 0
        _move_largest(work.concepts, count, gram, np.int64(concept))
    return quadratic


@compiled
def add_descent(
    kernel: SparseKernel,
    U: ShortRows,
    by_concept: Columns,
    concepts: Indices,
    whitening: ShortRows,
    descent: Floats,
    work: Workspace,
) -> None:
    """Add these concepts' terms of KH - KU = (KE) W - E to `descent`, at the places of U."""
    E, KE, W = work.E.values, work.KE.values, work.concepts.values
    for concept in concepts:
        partners = whitening.columns[concept]
        for place in range(len(partners)):
            if partners[place] != UNUSED:
                W[partners[place]] = whitening.values[concept, place]
        for sample in work.KE.nonzero[: _multiply_twice(kernel, by_concept, concept, work)]:
            for place in range(CONCEPTS_PER_SAMPLE):
                held = U.columns[sample, place]
                if held != UNUSED:
                    descent[sample, place] += KE[sample] * W[held] - E[sample] * (held == concept)
            E[sample] = KE[sample] = 0
        for partner in partners:
            W[partner] = 0


@compiled
def _multiply_twice(kernel: SparseKernel, U: Columns, concept: int, work: Workspace) -> np.int64:
    """A concept's columns of E and of KE. Returns how many samples KE reaches.

    K has a diagonal, so those include every sample that E reaches.
    """
    first, last = U.indptr[concept], U.indptr[concept + 1]
    near = _add_rows(kernel, U.rows[first:last], U.values[first:last], work.E)
    for place in range(near):
        work.factors[place] = work.E.values[work.E.nonzero[place]]
    return _add_rows(kernel, work.E.nonzero[:near], work.factors, work.KE)


@compiled
def _add_rows(kernel: SparseKernel, rows: Indices, factors: Floats, total: Accumulator) -> np.int64:
    """Sum these rows of the kernel, each times its factor. Returns how many places are nonzero."""
    (indptr, indices, data, _), (sums, nonzero) = kernel, total
    count = np.uint64(0)  # unsigned indices spare numba its check for negative ones
    for place in range(len(rows)):
        row, factor = rows[place], factors[place]
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, term = np.uint32(indices[edge]), factor * data[edge]
            nonzero[count] = column  # it stays only if the count rises, which spares a branch
            count += np.uint64((sums[column] == 0) & (term > 0))
            sums[column] += term
    return np.int64(count)


@compiled
def _move_largest(total: Accumulator, count: np.int64, matrix: ShortRows, row: np.int64) -> None:
    """Empty a sum into a row: the row's first column stays, and the largest others follow it."""
    columns, values = matrix.columns[row], matrix.values[row]
    values[0], total.values[columns[0]] = total.values[columns[0]], 0
    for place in range(1, len(columns)):
        columns[place], values[place] = UNUSED, 0
    for column in total.nonzero[:count]:
        value, place = total.values[column], len(columns) - 1
        total.values[column] = 0
        if place > 0 and value > values[place]:
            while place > 1 and value > values[place - 1]:
                columns[place], values[place] = columns[place - 1], values[place - 1]
                place -= 1
            columns[place], values[place] = column, value


@compiled
def _add_nearby_concepts(
    kernel: SparseKernel,
    weight: float,
    labels: Labels,
    sizes: NDArray[np.int64],
    U: ShortRows,
    total: Accumulator,
) -> None:
    """Add this kernel's edges to each sample's tally of the clusters around it."""
    tally, nearby = total
    for sample in range(len(labels)):
        count = np.int64(0)
        while count < CONCEPTS_PER_SAMPLE and U.columns[sample, count] != UNUSED:
            nearby[count] = U.columns[sample, count]
            tally[nearby[count]] = U.values[sample, count]
            count += 1
        for edge in range(kernel.indptr[sample], kernel.indptr[sample + 1]):
            concept = labels[kernel.indices[edge]]
            if kernel.data[edge] > 0 and SIZE_RATIO * sizes[concept] >= sizes[labels[sample]]:
                nearby[count] = concept
                count += tally[concept] == 0
                tally[concept] += weight * kernel.data[edge]
        _move_largest(total, count, U, np.int64(sample))
