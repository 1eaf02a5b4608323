"""An array in any format as a stack of matrices, and a triangle in a vector as a square.

Packed, unsigned and missing values follow the NetCDF User's Guide ("Attribute Conventions") and
the CF Conventions, sections 2.5.1 and 8.1. The Guide also lets a fill value bound the valid range.
That rule is not applied, as netCDF4 and xarray don't apply it either.
"""

import base64
import math
import threading
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.sources.protocol import DenseSource
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.tree import Array, as_text, extent, reading
from mkcf.spans import round_up

# What the NetCDF library puts in values that were never written. Bytes have no such mark.
DEFAULT_FILL = {"i2": -(2**15) + 1, "i4": -(2**31) + 1, "i8": -(2**63) + 2}
DEFAULT_FILL |= {"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
DEFAULT_FILL |= dict.fromkeys(("f4", "f8"), 15 * 2**119)
READ_AHEAD = 2**17  # entries; many short rows are read at once, and still fit the CPU's cache


class Encoding:
    """How the numbers that an array stores stand for its values."""

    def __init__(self, array: Array) -> None:
        self._attrs = array.attrs
        self._stored = array.dtype
        self._scale = (self._numbers("scale_factor") or [1])[0]
        self._offset = (self._numbers("add_offset") or [0])[0]
        self.is_packed = (self._scale, self._offset) != (1, 0)
        low, high = self._valid_range()
        self.dtype = self._with_true_sign(low, high)
        self._low, self._high = (self._as_stored(bound) for bound in (low, high))
        marks = self._numbers("_FillValue") + self._numbers("missing_value")
        self._marks = [self._as_stored(mark) for mark in marks if not np.isnan(mark)]
        self.marks_missing = bool(self._marks) or (low, high) != (-np.inf, np.inf)

    def is_missing(self, stored: NDArray[Any]) -> NDArray[np.bool_]:
        """`stored` has been viewed as `dtype`, and is not yet unpacked."""
        with np.errstate(over="ignore"):  # a mark may be too large for the array's type
            missing: NDArray[np.bool_] = (stored < self._low) | (stored > self._high)
            for mark in self._marks:
                missing |= stored == mark
        return missing

    def unpack(self, stored: NDArray[Any]) -> NDArray[np.float64]:
        values: NDArray[np.float64] = np.multiply(stored, self._scale, dtype=np.float64)
        values += self._offset
        return values

    def _numbers(self, name: str) -> list[Any]:
        """An attribute's values as Python numbers, which NumPy compares in an array's own type."""
        value = self._attrs.get(name, ())
        if isinstance(value, str | bytes):
            with suppress(ValueError):
                return [float(value)]
            # xarray writes a float's eight bytes in base64 in Zarr 3.
            value = np.frombuffer(base64.b64decode(value), "<f8") if name == "_FillValue" else ()
        return [number for number in np.ravel(value).tolist() if isinstance(number, int | float)]

    def _valid_range(self) -> tuple[float, float]:
        bounds = self._numbers("valid_range")
        if len(bounds) != 2:
            low = self._numbers("valid_min")
            high = self._numbers("valid_max")
            bounds = [low[0] if low else -np.inf, high[0] if high else np.inf]
        is_unpacked = any(isinstance(bound, float) and np.isfinite(bound) for bound in bounds)
        if self.is_packed and self._stored.kind in "iu" and is_unpacked:
            # Some writers state the range of packed integers in the units of the values.
            bounds = sorted(np.rint((np.array(bounds) - self._offset) / self._scale).tolist())
        return bounds[0], bounds[1]

    def _with_true_sign(self, low: float, high: float) -> np.dtype[Any]:
        """Classic NetCDF has no unsigned types, so an attribute or the valid range says it."""
        stored = self._stored
        stated = as_text(self._attrs.get("_Unsigned", "")).lower()
        if stored.kind not in "iu":
            return stored
        beyond_signed = stored.itemsize == 1 and low >= 0 and 127 < high < 256
        if stated == "true" or (beyond_signed and not stated):
            return np.dtype(stored.str.replace("i", "u"))
        return np.dtype(stored.str.replace("u", "i")) if stated == "false" else stored

    def _as_stored(self, number: Any) -> Any:
        """A mark or a bound, which is written with the same wrong sign as the array."""
        if self.dtype != self._stored and isinstance(number, int):
            limits = np.iinfo(self._stored)
            if limits.min <= number <= limits.max:
                return np.array(number, self._stored).view(self.dtype).item()
        return number


class Dense(DenseSource):
    """An array of one, two or three axes. A vector is a matrix of one column.

    Packed values are unpacked. Values that the file marks as missing are refused, or read as NaN
    with `skip_missing`.
    """

    def __init__(self, array: Array, layers_last: bool = False, skip_missing: bool = False) -> None:
        self.array = array
        self.origin = array.origin
        # The array's axis for each of layers, rows and columns.
        self.axes: tuple[int | None, ...] = {
            1: (None, 0, None),
            2: (None, 0, 1),
            3: (2, 0, 1) if layers_last else (0, 1, 2),
        }[len(array.shape)]
        self.shape = self.arrange(array.shape)
        self.chunks = self.arrange(array.chunks)
        self._encoding = encoding = Encoding(array)
        self._gives_nan = skip_missing and encoding.marks_missing
        needs_floats = encoding.is_packed or (self._gives_nan and encoding.dtype.kind != "f")
        self.dtype = np.dtype(np.float64) if needs_floats else encoding.dtype
        self.is_encoded = encoding.is_packed or encoding.marks_missing

    def arrange(self, per_axis: tuple[int, ...]) -> tuple[int, int, int]:
        """Lengths along the array's axes as (layers, rows, columns)."""
        layers, rows, columns = (1 if axis is None else per_axis[axis] for axis in self.axes)
        return layers, rows, columns

    def as_stack(self, values: NDArray[Any]) -> NDArray[Any]:
        """Values with the array's axes as (layers, rows, columns), without a copy."""
        ordered = values.transpose([axis for axis in self.axes if axis is not None])
        return ordered.reshape(self.arrange(values.shape))

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        parts = zip((layers, rows, columns), self.shape, strict=True)
        wanted = tuple(slice(*part.indices(length)[:2]) for part, length in parts)
        if min(extent(wanted)) <= 0:
            return np.empty(np.maximum(extent(wanted), 0), self.dtype)
        index = tuple(wanted[self.axes.index(axis)] for axis in range(len(self.array.shape)))
        with reading(self.origin):
            stored = self.as_stack(self.array.read(index)).view(self._encoding.dtype)
        if self._encoding.is_packed:
            tile = self._encoding.unpack(stored)
        else:
            tile = stored.astype(self.dtype, copy=False)
        if not self._encoding.marks_missing:
            return tile
        missing = self._encoding.is_missing(stored)
        if missing.any():
            if not self._gives_nan:
                layer, row, column = np.unravel_index(missing.argmax(), missing.shape)
                raise InputError(
                    f"{self.origin} has a value that it marks as missing, "
                    f"{stored[layer, row, column]:g}, at row {wanted[1].start + row}, column "
                    f"{wanted[2].start + column} (counted from 0). Fill in such values, or add "
                    "--missing skip to do without them."
                )
            tile[missing] = np.nan
        return tile

    def read_cost(self, entries: int) -> int:
        is_copied = self._encoding.is_packed or self.dtype != self._encoding.dtype
        floats = 8 * entries * is_copied
        masks = 3 * entries * self._encoding.marks_missing
        return self.array.read_cost(entries) + floats + masks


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
        self._vector = vector
        self._triangle = triangle
        self._chunk = math.prod(vector.chunks)
        self.origin = vector.origin
        self.dtype = vector.dtype.newbyteorder("=")
        self.shape = (1, samples, samples)
        self.chunks = (1, 1, samples)
        self._pieces: dict[int, tuple[int, NDArray[Any]]] = {}  # by thread, with their first entry
        is_plain = vector.array.dtype == self.dtype and not vector.is_encoded
        self._raw = vector.array if isinstance(vector.array, RawArray) and is_plain else None

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        samples = self.shape[1]
        (top, bottom, _) = rows.indices(samples)
        (left, right, _) = columns.indices(samples)
        tile = np.empty((1, bottom - top, right - left), self.dtype)
        whole_rows: list[NDArray[Any]] = []  # which follow one another in the vector
        for row, line in enumerate(tile[0], top):
            first, last, offset = self._row(row)
            start = min(max(first, left), right)
            stop = max(min(last, right), left)
            line[: start - left] = line[stop - left :] = 0
            out = line[start - left : stop - left]
            is_whole = (start, stop) == (first, last)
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
        triangle = self._triangle
        samples = self.shape[1]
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
            out = out[count:]
            start = start + count

    def _limit(self, first: int) -> int:
        """Large chunks are read one at a time."""
        return first + round_up(max(READ_AHEAD, self.shape[1]), self._chunk)

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        rows, columns = (slice(start, stop) if n > 1 else slice(1) for n in self._vector.shape[1:])
        return self._vector.read(slice(1), rows, columns).reshape(-1)
