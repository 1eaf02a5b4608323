"""Operations on blocks of rows. On sparse ones, SciPy takes longer."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.jit import compiled, compiled_sum
from mkcf.types import Block, Indices, Reals


def multiply(block: Block, thin: Reals) -> Reals:
    """block @ thin, for a dense matrix of few columns."""
    if not isinstance(block, csr_array):
        return np.asarray(block @ thin)
    out = np.empty((block.shape[0], thin.shape[1]), thin.dtype)
    multiply_into(*csr_arrays(block, thin), np.ascontiguousarray(thin), out)
    return out


def multiply_transposed(block: csr_array, thin: Reals) -> Reals:
    """block.T @ thin, for a dense matrix of few columns."""
    out = np.zeros((block.shape[1], thin.shape[1]), thin.dtype)
    _add_transposed(*csr_arrays(block, thin), np.ascontiguousarray(thin), out)
    return out


def select_columns(block: Block, columns: Indices) -> Block:
    """block[:, columns], for rising `columns`."""
    if not isinstance(block, csr_array):
        return block[:, columns]
    # Counted from 1, since zeros cost nothing until touched, and there may be millions.
    places = np.zeros(block.shape[1], np.int32)
    places[columns] = np.arange(1, len(columns) + 1)
    starts, indices, values = csr_arrays(block, block.data)
    indices, values = indices.copy(), values.copy()
    kept = _keep_entries(starts, indices, values, places)
    arrays = values[:kept], indices[:kept], starts.astype(np.int32)
    return csr_array(arrays, (block.shape[0], len(columns)))


def csr_arrays(block: csr_array, like: Reals) -> tuple[NDArray[np.int64], Indices, Reals]:
    """In few types, so that each loop is compiled for few."""
    indices = block.indices.astype(np.int32, copy=False)
    return block.indptr.astype(np.int64), indices, block.data.astype(like.dtype, copy=False)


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
def _add_transposed(
    starts: NDArray[np.int64], indices: Indices, values: Reals, thin: Reals, out: Reals
) -> None:
    for row in range(len(thin)):
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            target, value = np.uint32(indices[entry]), values[entry]
            for column in range(thin.shape[1]):
                out[target, column] += value * thin[row, column]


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
