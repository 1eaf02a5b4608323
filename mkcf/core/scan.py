"""The threshold scan: each row's best entries in a tile of a precomputed matrix."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.core.jit import compiled
from mkcf.core.neighbors import Indices, Neighbors, Scores, offer
from mkcf.spans import spans

RUN = 64  # entries tested at once, in a loop that vectorises
STRIP_ENTRIES = 2**17  # converted at once, where a tile is not made of native floats in C order


def score_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 where it holds every value of `dtype`, otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def scan_tile(
    tile: NDArray[Any], sign: int, lists: Neighbors, first_column: int, own_column: int
) -> tuple[int, int] | None:
    """Offer sign * tile to `lists`, row by row. Returns the place of a NaN or infinity, if any.

    Row i's own entry is in column `own_column + i` of the matrix. A row's tiles must come from
    left to right: then a tie never wins, and need not be looked at.
    """
    dtype = lists.scores.dtype
    ready = tile.dtype == dtype and tile.flags.c_contiguous
    for rows in spans(len(tile), len(tile) if ready else max(1, STRIP_ENTRIES // tile.shape[1])):
        strip = np.ascontiguousarray(tile[rows], dtype).view()
        strip.flags.writeable = False  # as some readers' tiles are: one signature serves both
        part = (array[rows] for array in lists)
        bad = _scan(strip, dtype.type(sign), *part, first_column, own_column + rows.start)
        if bad >= 0:
            return rows.start + bad // tile.shape[1], bad % tile.shape[1]
    return None


@compiled
def _scan(
    tile: Scores,
    sign: float,
    indices: Indices,
    scores: Scores,
    diagonal: Scores,
    first_column: int,
    own_column: int,
) -> int:
    height, width = tile.shape
    lowest = np.finfo(tile.dtype).min
    for row in range(height):
        own = own_column + row - first_column
        if 0 <= own < width:
            diagonal[row] = sign * tile[row, own]
        threshold = scores[row, -1]
        for first in range(0, width, RUN):
            # Unsigned, an index needs no test for wrapping around.
            count, hit = min(RUN, width - first), False
            for step in range(count):
                score = sign * tile[row, np.uint64(first + step)]
                hit |= not ((lowest <= score) & (score <= threshold))
            for column in range(first, first + count * hit):
                score = sign * tile[row, np.uint64(column)]
                if lowest <= score <= threshold:
                    continue
                if not np.isfinite(score):
                    return row * width + column
                if column != own:
                    offer(indices, scores, row, first_column + column, score)
                    threshold = scores[row, -1]
    return -1
