"""A triangle that is stored row by row in one vector, as the square that it is half of."""

import math
import threading
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.io.sources.dense import Dense
from mkcf.io.sources.protocol import DenseSource
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.tree import reading
from mkcf.spans import round_up

READ_AHEAD = 2**17  # entries; many short rows are read at once, and still fit the CPU's cache


class Triangle(NamedTuple):
    """SciPy's `pdist` and R's `dist` write the upper one without its diagonal."""

    half: Literal["upper", "lower"] = "upper"
    has_diagonal: bool = False

    def entries(self, samples: int) -> int:
        return samples * (samples - 1) // 2 + samples * self.has_diagonal

    def samples(self, entries: int) -> int | None:
        """None if no triangle has so many entries."""
        samples = (math.isqrt(8 * entries + 1) + 1) // 2 - self.has_diagonal
        return samples if self.entries(samples) == entries else None


class Condensed(DenseSource):
    """What the vector does not hold reads as 0.

    Chunks end in the middle of rows. So each thread keeps its last piece of the vector, and no
    chunk is decoded twice while it reads from top to bottom. Plain bytes go straight to the tile.
    """

    def __init__(self, vector: Dense, triangle: Triangle, samples: int) -> None:
        self._vector, self._triangle, self._chunk = vector, triangle, math.prod(vector.chunks)
        self.origin, self.dtype = vector.origin, vector.dtype.newbyteorder("=")
        self.shape, self.chunks = (1, samples, samples), (1, 1, samples)
        self._pieces: dict[int, tuple[int, NDArray[Any]]] = {}  # by thread, with their first entry
        is_plain = vector.array.dtype == self.dtype and not vector.is_encoded
        self._raw = vector.array if isinstance(vector.array, RawArray) and is_plain else None

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        samples = self.shape[1]
        (top, bottom, _), (left, right, _) = rows.indices(samples), columns.indices(samples)
        tile = np.empty((1, bottom - top, right - left), self.dtype)
        whole_rows: list[NDArray[Any]] = []  # which follow one another in the vector
        for row, line in enumerate(tile[0], top):
            first, last, offset = self._row(row)
            start, stop = min(max(first, left), right), max(min(last, right), left)
            line[: start - left] = line[stop - left :] = 0
            out, is_whole = line[start - left : stop - left], (start, stop) == (first, last)
            if self._raw and is_whole and len(whole_rows) == row - top:
                whole_rows.append(out)
            elif start < stop:
                self._copy(out, offset + start - first, self._row(bottom)[2] if is_whole else 0)
        if self._raw:
            with reading(self.origin):
                self._raw.scatter(whole_rows, self._row(top)[2])
        return tile

    def read_cost(self, entries: int) -> int:
        piece = min(math.prod(self._vector.shape), max(READ_AHEAD, self.shape[1], self._chunk))
        overhang = self._chunk if self._chunk < piece else 0
        return entries * self.dtype.itemsize + self._vector.read_cost(piece + 2 * overhang)

    def release(self) -> None:
        self._pieces.clear()

    def _row(self, row: int) -> tuple[int, int, int]:
        """The columns that a row has, from first to last, and where it starts in the vector."""
        triangle, samples = self._triangle, self.shape[1]
        if triangle.half == "lower":
            return 0, row + triangle.has_diagonal, triangle.entries(row)
        before = triangle.entries(samples) - triangle.entries(samples - row)
        return row + 1 - triangle.has_diagonal, samples, before

    def _copy(self, out: NDArray[Any], start: int, goal: int) -> None:
        """Fill `out` from the vector, reading ahead as far as `goal`."""
        thread = threading.get_ident()
        while len(out):
            first, piece = self._pieces.pop(thread, (0, out[:0]))
            if not first <= start < first + len(piece):
                del piece
                first = start - start % self._chunk
                stop = max(start + len(out), min(goal, start + READ_AHEAD))
                piece = self._read(first, min(round_up(stop, self._chunk), self._limit(first)))
            self._pieces[thread] = first, piece
            count = min(len(out), first + len(piece) - start)
            out[:count] = piece[start - first : start - first + count]
            out, start = out[count:], start + count

    def _limit(self, first: int) -> int:
        """Large chunks are read one at a time."""
        return first + round_up(max(READ_AHEAD, self.shape[1]), self._chunk)

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        rows, columns = (slice(start, stop) if n > 1 else slice(1) for n in self._vector.shape[1:])
        return self._vector.read(slice(1), rows, columns).reshape(-1)
