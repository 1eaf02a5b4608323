"""Matrices with the same columns, one below the other, as one source."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.io.sources.protocol import DenseSource, Source, SparseSource
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, reading_memory, require_finite, row_blocks
from mkcf.io.sources.sparse import native, row_cuts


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
        self.sources, self.origin, self.dtype = sources, origin, _common_dtype(sources)
        self._edges = [0, *accumulate(source.shape[1] for source in sources)]
        self.shape = 1, self._edges[-1], sources[0].shape[2]
        self.chunks = max((source.chunks for source in sources), key=math.prod)

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        (first, last, _), (left, right, _) = map(slice.indices, (rows, columns), self.shape[1:])
        tile = np.empty((1, last - first, right - left), self.dtype)
        for source, (top, bottom) in zip(self.sources, pairwise(self._edges), strict=True):
            start, stop = max(first, top), min(last, bottom)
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
        self.sources, self.origin, self.dtype = sources, origin, _common_dtype(sources)
        self.shape = sum(source.shape[-2] for source in sources), sources[0].shape[-1]
        self.stored = sum(source.stored for source in sources)

    def row_blocks(self, entries: int) -> Iterator[csr_array]:
        for source in self.sources:
            top = 0
            for block in _sparse_blocks(source, entries):
                require_finite(block, source, top, 0)
                top += block.shape[0]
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
