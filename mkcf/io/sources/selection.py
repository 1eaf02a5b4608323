"""Some of a source's rows and columns, or several sources one below the other, as one source."""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.dense import Dense
from mkcf.io.sources.protocol import DenseSource, Source, SparseSource, layer_of
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.row_blocks import (
    DENSE_ENTRIES,
    reading_memory,
    require_finite,
    row_blocks,
    unchecked_blocks,
)
from mkcf.io.sources.sparse import native, row_cuts
from mkcf.io.sources.tree import reading
from mkcf.spans import spans, with_spans, within
from mkcf.types import Indices, Positions

_ASSEMBLED = " (as assembled)"
_LEAST_READ = 2**16  # entries; in a file without chunks, shorter gaps are not worth skipping


def select(source: Source, rows: Positions | None, columns: Positions | None) -> Source:
    """`source[rows][:, columns]`, where None takes all and no position occurs twice.

    An order that the file cannot give goes through a temporary copy, made on the first read.
    """
    height, width = source.shape[-2:]
    if _takes_all(rows, height) and _takes_all(columns, width):
        return source
    rows = np.arange(height) if rows is None else rows
    columns = np.arange(width) if columns is None else columns
    if isinstance(source, DenseStack | SparseStack) and len(rows) and rises(rows):
        return stack(list(_select_each(source.sources, rows, columns)), source.origin)
    if source.is_sparse:
        return (_SparseSelection if rises(rows) else _SparseCopy)(source, rows, columns)
    if rises(rows) and (rises(columns) or source.chunks[2] >= width):
        return _DenseSelection(source, rows, columns)
    dense = _DenseSelection(source, np.sort(rows), np.sort(columns))
    return _DenseCopy(dense, np.argsort(rows), np.argsort(np.argsort(columns)))


def _select_each(
    stacked: Sequence[Source], rows: Positions, columns: Positions
) -> Iterator[Source]:
    """A source with none of the rows is left out, and so is never read."""
    for source in stacked:
        own, rows = np.split(rows, [np.searchsorted(rows, source.shape[-2])])
        rows = rows - source.shape[-2]
        if len(own):
            yield select(source, own, columns)


def _origin(source: Source) -> str:
    """A message that counts rows or columns must say that they are not the file's."""
    return source.origin.removesuffix(_ASSEMBLED) + _ASSEMBLED


def rises(positions: Positions | Indices) -> bool:
    return bool((positions[1:] > positions[:-1]).all())


def _takes_all(positions: Positions | None, count: int) -> bool:
    return positions is None or (len(positions) == count and rises(positions))


class _DenseSelection(DenseSource):
    """Reads one chunk at a time, and only the chunks that hold a chosen entry."""

    def __init__(self, source: DenseSource, rows: Positions, columns: Positions) -> None:
        self._source = source
        self._rows = rows
        self._columns = columns
        self.origin = _origin(source)
        self.dtype = source.dtype
        self.allows_nan = source.allows_nan
        self.shape = source.layers, len(rows), len(columns)
        depth, height, width = source.chunks
        self.chunks = depth, min(height, len(rows)), min(width, len(columns))
        if height == 1:
            height = min(source.shape[1], max(1, _LEAST_READ // (depth * width)))
        if width == 1:
            width = min(source.shape[2], max(1, _LEAST_READ // (depth * height)))
        self._step = depth, height, width

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        wanted = np.arange(self.layers)[layers], self._rows[rows], self._columns[columns]
        tile = np.empty(tuple(map(len, wanted)), self.dtype)
        for runs in product(*map(_runs, wanted, self._step)):
            here, there, (_, inner_rows, inner_columns) = zip(*runs, strict=True)
            _take(self._source.read(*there), inner_rows, inner_columns, tile[here])
        return tile

    def read_cost(self, entries: int) -> int:
        step = math.prod(self._step)
        strip = min(step, max(_LEAST_READ, self._step[0] * self._step[2]))
        tile_and_copies = (entries + 2 * strip) * self.dtype.itemsize
        return tile_and_copies + self._source.read_cost(step)

    def release(self) -> None:
        self._source.release()


def _take(
    chunk: NDArray[Any], rows: Positions | slice, columns: Positions | slice, out: NDArray[Any]
) -> None:
    """A strip at a time, as indexing copies and a chunk may be large."""
    for strip in spans(out.shape[1], max(1, _LEAST_READ // chunk[:, 0].size)):
        out[:, strip] = chunk[:, strip if isinstance(rows, slice) else rows[strip]][:, :, columns]


def _runs(positions: Positions, side: int) -> Iterator[tuple[slice, slice, Positions | slice]]:
    """For each chunk: the positions in it, the span of the source to read, and what to keep."""
    edges = np.flatnonzero(np.diff(positions // side, prepend=-1, append=-1))
    for first, last in pairwise(edges.tolist()):
        run = positions[first:last]
        low = int(run.min())
        high = int(run.max()) + 1
        kept = slice(None) if _takes_all(run, high - low) else run - low
        yield slice(first, last), slice(low, high), kept


class _DenseCopy(DenseSource):
    """Row i of the source becomes row `places[i]`, and its columns are taken in `order`."""

    def __init__(self, source: DenseSource, places: Positions, order: Positions) -> None:
        self._source = source
        self._places = places
        self._order = order
        self.origin = source.origin
        self.shape = source.shape
        self.dtype = source.dtype
        self.allows_nan = source.allows_nan
        self.chunks = 1, 1, source.shape[2]
        self._copy: Dense | None = None
        self._lock = threading.Lock()

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        with self._lock, reading(self.origin):
            self._copy = self._copy or self._write_copy()
        return self._copy.read(layers, rows, columns)

    def read_cost(self, entries: int) -> int:
        return entries * self.dtype.itemsize + reading_memory(self._source)

    def _write_copy(self) -> Dense:
        file = ScratchFile()
        (layers, height, width) = self.shape
        copy = file.zeros((layers * height, width), self.dtype)
        for layer in range(layers):
            blocks = unchecked_blocks(layer_of(self._source, layer), reading_memory(self._source))
            rows = (row for block in blocks for row in block)
            for place, row in zip(self._places + layer * height, rows, strict=True):
                copy[place:] = row[self._order]
        return Dense(RawArray(self.origin, file, 0, self.shape, self.dtype))


class _SparseSelection(SparseSource):
    """The rows must rise. `stored` is only an upper bound, as counting would take a pass."""

    def __init__(self, source: SparseSource, rows: Positions, columns: Positions) -> None:
        self._source = source
        self._rows = rows
        self._columns = None if _takes_all(columns, source.shape[1]) else columns
        self.origin = _origin(source)
        self.dtype = source.dtype
        self.allows_nan = source.allows_nan
        self.shape = len(rows), len(columns)
        self.stored = min(source.stored, len(rows) * len(columns))

    def row_blocks(self, entries: int) -> Iterator[csr_array]:
        for span, block in with_spans(self._source.row_blocks(entries)):
            rows = within(self._rows, span)
            if len(rows):
                if len(rows) < block.shape[0]:
                    block = block[rows]
                if self._columns is not None:
                    block = block[:, self._columns]
                    block.sort_indices()
                yield block
            if not len(self._rows) or span.stop > self._rows[-1]:
                return

    def read_cost(self, entries: int) -> int:
        width = self._source.shape[1]
        copies = 2 * min(self.stored, max(entries, width)) * (8 + self.dtype.itemsize)
        return self._source.read_cost(entries) + copies + 16 * width


class _SparseCopy(_SparseSelection):
    """The rows are copied in the source's order, and read back in the one that is wanted."""

    def __init__(self, source: SparseSource, rows: Positions, columns: Positions) -> None:
        super().__init__(source, np.sort(rows), columns)
        self._order = np.searchsorted(self._rows, rows)
        self._entry = np.dtype([("column", np.int32), ("value", source.dtype)])

    def row_blocks(self, entries: int) -> Iterator[csr_array]:
        with reading(self.origin), ScratchFile() as file:
            lengths = np.concatenate(list(self._write_copy(file, entries)))
            offsets = ((np.cumsum(lengths) - lengths) * self._entry.itemsize)[self._order]
            pointers = np.concatenate([[0], np.cumsum(lengths[self._order])])
            for top, bottom in pairwise(row_cuts(pointers, entries)):
                starts = (pointers[top : bottom + 1] - pointers[top]).astype(np.int32)
                found = np.empty(starts[-1], self._entry)
                for offset, (start, stop) in zip(offsets[top:], pairwise(starts), strict=False):
                    file.read_into(found[start:stop], int(offset))
                arrays = found["value"].copy(), found["column"].copy(), starts
                yield csr_array(arrays, (bottom - top, self.shape[1]))

    def read_cost(self, entries: int) -> int:
        records = min(self.stored, max(entries, self.shape[1])) * self._entry.itemsize
        row_offsets = 40 * self.shape[0]
        return super().read_cost(entries) + records + row_offsets

    def _write_copy(self, file: ScratchFile, entries: int) -> Iterator[NDArray[np.int64]]:
        """Append each block to the file, and yield the lengths of its rows."""
        for block in super().row_blocks(entries):
            file.append(np.rec.fromarrays([block.indices, block.data], self._entry))
            yield np.diff(block.indptr).astype(np.int64)


def stack(sources: Sequence[Source], origin: str) -> Source:
    """The stack is sparse if any source is. A value that is not finite is refused by its source."""
    sources = [source for source in sources if source.shape[-2]] or sources[:1]
    if len(sources) == 1:
        return sources[0]
    dense = [source for source in sources if not source.is_sparse]
    if len(dense) == len(sources):
        return DenseStack(dense, origin)
    return SparseStack(sources, origin)


def _common_dtype(sources: Sequence[Source]) -> np.dtype[Any]:
    return np.result_type(*(native(source.dtype) for source in sources))


class DenseStack(DenseSource):
    def __init__(self, sources: Sequence[DenseSource], origin: str) -> None:
        self.sources = sources
        self.origin = origin
        self.dtype = _common_dtype(sources)
        self._edges = [0, *accumulate(source.shape[1] for source in sources)]
        self.shape = 1, self._edges[-1], sources[0].shape[2]
        self.chunks = max((source.chunks for source in sources), key=math.prod)

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        (first, last, _), (left, right, _) = map(slice.indices, (rows, columns), self.shape[1:])
        tile = np.empty((1, last - first, right - left), self.dtype)
        for source, (top, bottom) in zip(self.sources, pairwise(self._edges), strict=True):
            start = max(first, top)
            stop = min(last, bottom)
            if start < stop:
                band = tile[0, start - first : stop - first]
                band[:] = source.read(layers, slice(start - top, stop - top), columns)[0]
                require_finite(band, source, start - top, left)
        return tile

    def read_cost(self, entries: int) -> int:
        tile_and_mask = entries * (self.dtype.itemsize + 1)
        return tile_and_mask + max(source.read_cost(entries) for source in self.sources)


class SparseStack(SparseSource):
    def __init__(self, sources: Sequence[Source], origin: str) -> None:
        self.sources = sources
        self.origin = origin
        self.dtype = _common_dtype(sources)
        self.shape = sum(source.shape[-2] for source in sources), sources[0].shape[-1]
        self.stored = sum(source.stored for source in sources)

    def row_blocks(self, entries: int) -> Iterator[csr_array]:
        for source in self.sources:
            for rows, block in with_spans(_sparse_blocks(source, entries)):
                require_finite(block, source, rows.start, 0)
                yield block.astype(self.dtype, copy=False)

    def read_cost(self, entries: int) -> int:
        converted = min(self.stored, max(entries, self.shape[1])) * (4 + self.dtype.itemsize)
        return converted + max(_sparse_cost(source, entries) for source in self.sources)


def _sparse_blocks(source: Source, entries: int) -> Iterator[csr_array]:
    if source.is_sparse:
        yield from source.row_blocks(entries)
        return
    for block in map(csr_array, row_blocks(source, reading_memory(source))):
        for top, bottom in pairwise(row_cuts(block.indptr, entries)):
            yield block[top:bottom]


def _sparse_cost(source: Source, entries: int) -> int:
    if source.is_sparse:
        return source.read_cost(entries)
    block = min(source.stored, max(DENSE_ENTRIES, source.shape[2]))
    coordinates_and_values = 28 + 2 * source.dtype.itemsize  # what SciPy makes of each entry
    return reading_memory(source) + block * coordinates_and_values
