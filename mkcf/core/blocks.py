"""Operations on blocks of rows, dense or sparse. Where SciPy has one too, it takes longer."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.sparse import csr_array

from mkcf.core.jit import compiled, compiled_sum
from mkcf.types import Block, Floats, Indices, Mask, Reals


class SparseRows(NamedTuple):
    """A CSR matrix as compiled loops take it: in few types, so that each is compiled for few."""

    starts: NDArray[np.int64]
    columns: Indices
    values: Reals

    @classmethod
    def of(cls, matrix: csr_array, dtype: DTypeLike = np.float64) -> "SparseRows":
        columns, values = np.asarray(matrix.indices, np.int32), np.asarray(matrix.data, dtype)
        return cls(matrix.indptr.astype(np.int64), columns, values)


def values_of(block: Block) -> NDArray[Any]:
    return block.data if isinstance(block, csr_array) else block


def with_values(block: Block, values: NDArray[Any]) -> Block:
    """Other values in the same places. Unlike SciPy's methods, this never copies the indices."""
    if isinstance(block, csr_array):
        return csr_array((values, block.indices, block.indptr), block.shape)
    return values


def ratio(above: NDArray[Any] | float, below: NDArray[Any], otherwise: float = 0) -> Floats:
    """above / below, where `below` is positive."""
    out = np.full(np.broadcast(above, below).shape, float(otherwise))
    return np.asarray(np.divide(above, below, out=out, where=below > 0))


def row_dots(first: Reals, second: Reals) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", first, second))


def squared_lengths(block: Block) -> Floats:
    if isinstance(block, csr_array):
        return np.asarray(with_values(block, np.square(block.data)).sum(axis=1))
    return row_dots(block, block)


def divide_rows(block: Block, divisors: Floats) -> None:
    """In place. A row becomes zero if its divisor is."""
    if isinstance(block, csr_array):
        block.data *= np.repeat(ratio(1, divisors), np.diff(block.indptr))
    else:
        block *= ratio(1, divisors)[:, None]


def normalize_rows(block: Block) -> Mask:
    """Scale float64 rows to unit length, in place. Returns which rows are zero."""
    lengths = np.sqrt(squared_lengths(block))
    divide_rows(block, lengths)
    return np.asarray(lengths == 0)


def multiply(block: Block, thin: Reals) -> Reals:
    """block @ thin, for a dense matrix of few columns."""
    if not isinstance(block, csr_array):
        return np.asarray(block @ thin)
    out = np.empty((block.shape[0], thin.shape[1]), thin.dtype)
    multiply_into(*SparseRows.of(block, thin.dtype), np.ascontiguousarray(thin), out)
    return out


def select_columns(block: Block, columns: Indices) -> Block:
    """block[:, columns], for rising `columns`."""
    if not isinstance(block, csr_array):
        return block[:, columns]
    # Counted from 1, since zeros cost nothing until touched, and there may be millions.
    places = np.zeros(block.shape[1], np.int32)
    places[columns] = np.arange(1, len(columns) + 1)
    starts, indices, values = SparseRows.of(block, block.dtype)
    indices, values = indices.copy(), values.copy()
    kept = _keep_entries(starts, indices, values, places)
    arrays = values[:kept], indices[:kept], starts.astype(np.int32)
    return csr_array(arrays, (block.shape[0], len(columns)))


@compiled_sum
def multiply_into(
    starts: NDArray[np.int64], indices: Indices, values: Reals, thin: Reals, out: Reals
) -> None:
    """out = the CSR matrix @ thin, for dense matrices in C order."""
    for row in range(len(out)):
        for column in range(thin.shape[1]):
            out[row, column] = 0
        rest = starts[row + 1] - (starts[row + 1] - starts[row]) % 4
        for entry in range(starts[row], rest, 4):  # Four at once spare most stores to `out`.
            a, b = np.uint32(indices[entry]), np.uint32(indices[entry + 1])
            c, d = np.uint32(indices[entry + 2]), np.uint32(indices[entry + 3])
            of_a, of_b = values[entry], values[entry + 1]
            of_c, of_d = values[entry + 2], values[entry + 3]
            for column in range(thin.shape[1]):
                half = of_a * thin[a, column] + of_b * thin[b, column]
                out[row, column] += half + of_c * thin[c, column] + of_d * thin[d, column]
        for entry in range(rest, starts[row + 1]):
            a, of_a = np.uint32(indices[entry]), values[entry]
            for column in range(thin.shape[1]):
                out[row, column] += of_a * thin[a, column]


@compiled
def _keep_entries(
    starts: NDArray[np.int64], indices: Indices, values: Reals, places: Indices
) -> int:
    """Move the entries that have a place to the front, without a branch. Returns how many."""
    kept, first = 0, np.uint64(0)
    for row in range(1, len(starts)):
        for entry in range(first, np.uint64(starts[row])):
            place = places[np.uint32(indices[entry])]
            indices[np.uint64(kept)], values[np.uint64(kept)] = place - 1, values[entry]
            kept += place > 0
        first, starts[row] = np.uint64(starts[row]), kept
    return kept
