"""An array in any format as a stack of matrices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.sources.encoding import Encoding
from mkcf.io.sources.protocol import DenseSource
from mkcf.io.sources.tree import Array, extent, reading


class Dense(DenseSource):
    """An array of one, two or three axes. A vector is a matrix of one column.

    Packed values are unpacked. Values that the file marks as missing are refused, or read as NaN
    with `skip_missing`.
    """

    def __init__(self, array: Array, layers_last: bool = False, skip_missing: bool = False) -> None:
        self.array, self.origin = array, array.origin
        # The array's axis for each of layers, rows and columns.
        self.axes: tuple[int | None, ...] = {
            1: (None, 0, None),
            2: (None, 0, 1),
            3: (2, 0, 1) if layers_last else (0, 1, 2),
        }[len(array.shape)]
        self.shape, self.chunks = self.arrange(array.shape), self.arrange(array.chunks)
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
        if self._encoding.marks_missing and (missing := self._encoding.is_missing(stored)).any():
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
        floats, masks = 8 * entries * is_copied, 3 * entries * self._encoding.marks_missing
        return self.array.read_cost(entries) + floats + masks
