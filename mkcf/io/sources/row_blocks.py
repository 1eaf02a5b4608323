"""Features from first row to last, in blocks that don't depend on how the file is laid out."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from mkcf.errors import InputError
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.protocol import DenseSource, Source, SparseSource
from mkcf.io.sources.sparse import native, row_cuts
from mkcf.io.sources.tree import reading
from mkcf.types import Block

DENSE_ENTRIES = 2**19
SPARSE_ENTRIES = 2**18
_TILE_ENTRIES = 2**22  # larger reads are no faster


def reading_memory(source: Source) -> int:
    """The smallest `memory` for `row_blocks`. It covers one block that the caller still holds."""
    if source.is_sparse:
        return _sparse_cost(source, SPARSE_ENTRIES // 4)
    return _cost(source, source.chunks[1] * source.chunks[2])


def row_blocks(source: Source, memory: int) -> Iterator[Block]:
    """The `unchecked_blocks`, refusing infinite values, and NaN unless the source allows it."""
    top = 0
    for block in unchecked_blocks(source, memory):
        require_finite(block, source, top, 0)
        top += block.shape[0]
        yield block


def unchecked_blocks(source: Source, memory: int) -> Iterator[Block]:
    """Blocks in native C order, of DENSE_ENTRIES values or of SPARSE_ENTRIES stored ones."""
    return _sparse(source, memory) if source.is_sparse else _dense(source, memory)


def require_finite(block: Block, source: Source, top: int, left: int) -> None:
    """`block` starts at row `top` and column `left` of the source."""
    values = block if isinstance(block, np.ndarray) else block.data
    if values.dtype.kind != "f":
        return
    is_good = ~np.isinf(values) if source.allows_nan else np.isfinite(values)
    if is_good.all():
        return
    at = int(is_good.argmin())
    if isinstance(block, np.ndarray):
        row, column = divmod(at, block.shape[1])
    else:
        row = int(np.searchsorted(block.indptr, at, "right")) - 1
        column = block.indices[at]
    value = values.flat[at]
    advice = "Fill in or remove such values."
    if np.isnan(value):
        value = "NaN"
        advice = "Fill in such values, or add --missing skip to do without them."
    place = f"row {top + row}, column {left + column} (counted from 0)"
    raise InputError(f"{source.origin} has {value} at {place}. {advice}")


def _sparse_cost(source: SparseSource, entries: int) -> int:
    held = 3 * max(SPARSE_ENTRIES, source.shape[1]) + 2 * entries
    return source.read_cost(entries) + min(held, 3 * source.stored) * (4 + source.dtype.itemsize)


def _sparse(source: SparseSource, memory: int) -> Iterator[csr_array]:
    """The source's own cuts depend on repeated entries and stored zeros, so these are made anew."""
    rest = None
    entries = SPARSE_ENTRIES // 4
    while entries < _TILE_ENTRIES and _sparse_cost(source, 2 * entries) <= memory:
        entries *= 2  # sorting through a file then takes a quarter of the writes
    for block in source.row_blocks(entries):
        rest = block if rest is None else vstack([rest, block], format="csr")
        cuts = row_cuts(rest.indptr, SPARSE_ENTRIES)[:-1]
        for top, bottom in pairwise(cuts):
            yield _rows(rest, top, bottom)
        rest = _rows(rest, cuts[-1], rest.shape[0]) if cuts[-1] else rest
    if rest is not None:
        yield rest


def _rows(block: csr_array, top: int, bottom: int) -> csr_array:
    """A copy of block[top:bottom]. SciPy's own would test the column of each entry."""
    starts = block.indptr[top : bottom + 1]
    stored = slice(starts[0], starts[-1])
    arrays = block.data[stored].copy(), block.indices[stored].copy(), starts - starts[0]
    return csr_array(arrays, (bottom - top, block.shape[1]))


def _block_rows(source: DenseSource) -> int:
    return min(source.shape[1], max(1, DENSE_ENTRIES // source.shape[2]))


def _cost(source: DenseSource, tile: int) -> int:
    block = _block_rows(source) * source.shape[2]
    return source.read_cost(tile) + block * (3 * native(source.dtype).itemsize + 1)


def _dense(source: DenseSource, memory: int) -> Iterator[NDArray[Any]]:
    _, rows, columns = source.shape
    bands = _Bands(source, memory)
    step = _block_rows(source)
    for top in range(0, rows, step):
        block = np.empty((min(step, rows - top), columns), native(source.dtype))
        with reading(source.origin):
            bands.fill(block, top)
        yield block


class _Bands:
    """Holds one full-width band of chunks at a time: in memory if it fits, else on disk."""

    def __init__(self, source: DenseSource, memory: int) -> None:
        _, rows, columns = source.shape
        _, self._height, self._width = source.chunks
        self._source = source
        self._top = 0
        self._bottom = 0

        def fits(height: int, width: int) -> bool:
            return _cost(source, min(height, rows) * min(width, columns)) <= memory

        if fits(self._height, columns):
            self._width = columns
            while 2 * self._height * columns <= DENSE_ENTRIES and fits(2 * self._height, columns):
                self._height *= 2
        while self._height * self._width < _TILE_ENTRIES and self._width < columns:
            if not fits(self._height, 2 * self._width):
                break
            self._width *= 2
        self._file = ScratchFile() if self._width < columns else None
        self._band = np.empty(0)

    def fill(self, out: NDArray[Any], top: int) -> None:
        while len(out):
            if top == self._bottom:
                self._advance()
            count = min(len(out), self._bottom - top)
            self._copy(out[:count], top - self._top)
            out = out[count:]
            top = top + count

    def _strips(self) -> Iterator[tuple[slice, int]]:
        """The columns of each tile of the band, and its offset in the file."""
        columns = self._source.shape[2]
        itemsize = self._source.dtype.itemsize
        for left in range(0, columns, self._width):
            yield slice(left, min(left + self._width, columns)), left * self._height * itemsize

    def _advance(self) -> None:
        self._top = self._bottom
        self._bottom = min(self._top + self._height, self._source.shape[1])
        for columns, offset in self._strips():
            self._band = np.empty(0)  # freed before the next is read
            self._band = self._source.read(slice(0, 1), slice(self._top, self._bottom), columns)[0]
            if self._file:
                step = max(1, DENSE_ENTRIES // 4 // self._width)  # writing may copy
                for row in range(0, len(self._band), step):
                    lines = self._band[row : row + step].astype(self._source.dtype, order="C")
                    offset = self._file.write(lines, offset)

    def _copy(self, out: NDArray[Any], row: int) -> None:
        if not self._file:
            out[:] = self._band[row : row + len(out)]
            return
        for columns, offset in self._strips():
            strip = np.empty(out[:, columns].shape, self._source.dtype)
            self._file.read_into(strip, offset + row * strip[0].nbytes)
            out[:, columns] = strip
