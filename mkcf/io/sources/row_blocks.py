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
from mkcf.io.sources.sparse import Runs, native, row_cuts
from mkcf.io.sources.tree import reading
from mkcf.spans import length, spans, with_spans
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
    for rows, block in with_spans(unchecked_blocks(source, memory)):
        require_finite(block, source, rows.start, 0)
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
    bands = Runs(_bands(source, memory), source.dtype, columns)
    for span in spans(rows, _block_rows(source)):
        with reading(source.origin):
            block = bands.take(length(span))
        yield block


def _tile_shape(source: DenseSource, memory: int) -> tuple[int, int]:
    """Whole chunks: of the full width if that fits, and otherwise as wide as does."""
    _, rows, columns = source.shape
    _, height, width = source.chunks

    def fits(height: int, width: int) -> bool:
        return _cost(source, min(height, rows) * min(width, columns)) <= memory

    if fits(height, columns):
        while 2 * height * columns <= DENSE_ENTRIES and fits(2 * height, columns):
            height *= 2
        return height, columns
    while height * width < _TILE_ENTRIES and width < columns and fits(height, 2 * width):
        width *= 2
    return height, width


def _bands(source: DenseSource, memory: int) -> Iterator[NDArray[Any]]:
    """Whole rows. Tiles that are narrower wait on disk until their band is complete."""
    _, rows, columns = source.shape
    height, width = _tile_shape(source, memory)
    for band in spans(rows, height):
        if width >= columns:
            yield source.read(slice(0, 1), band, slice(0, columns))[0]
            continue
        with ScratchFile() as file:
            tiles = [file.put(source.read(slice(0, 1), band, s)[0]) for s in spans(columns, width)]
            for span in spans(length(band), max(1, _block_rows(source) // 2)):
                yield np.hstack([tile[span] for tile in tiles])
