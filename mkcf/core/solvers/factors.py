"""What is read from a finished factor, whichever method made it."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.jit import compiled
from mkcf.types import Floats, Indices, Labels, Reals

TOP_ROWS = 20


def assign(factor: Floats, previous: Labels) -> Labels:
    """Each row's largest concept: Eq. 18 of SMKCF. A row of zeros keeps its previous label."""
    return np.where(factor.max(axis=1) > 0, factor.argmax(axis=1), previous).astype(np.int32)


def top_rows(factor: Reals | csr_array) -> NDArray[np.int64]:
    """(TOP_ROWS, concepts): the rows in which each column is largest. Ties go to the first row."""
    if isinstance(factor, np.ndarray):
        largest = [np.argsort(-column, kind="stable")[:TOP_ROWS].copy() for column in factor.T]
        return np.stack(largest, axis=1)
    by_column = factor.tocsc()
    top = np.empty((min(TOP_ROWS, factor.shape[0]), factor.shape[1]), np.int64)
    _fill_top(by_column.indptr, by_column.indices, by_column.data, top)
    return top


@compiled
def _fill_top(indptr: Indices, indices: Indices, data: Reals, top: NDArray[np.int64]) -> None:
    for column in range(top.shape[1]):
        rows = indices[indptr[column] : indptr[column + 1]]
        values = data[indptr[column] : indptr[column + 1]].copy()
        for rank in range(min(len(top), len(rows))):
            place = 0
            for other in range(len(rows)):
                place = other if values[other] > values[place] else place
            top[rank, column] = rows[place]
            values[place] = -1
        # The first rows that are zero fill the rest. Those that are not zero come in order.
        zero_row = passed = 0
        for rank in range(len(rows), len(top)):
            while passed < len(rows) and rows[passed] == zero_row:
                zero_row += 1
                passed += 1
            top[rank, column] = zero_row
            zero_row += 1
