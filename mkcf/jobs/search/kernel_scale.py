"""--kernel-scale: one pass to measure a kernel, and the scaled kernel as a source."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.core.neighbors.kernel_scale import KernelScaling
from mkcf.core.neighbors.precomputed import score_dtype
from mkcf.errors import InputError
from mkcf.io.sources.protocol import DenseSource, Half, Input, SparseSource
from mkcf.io.sources.row_blocks import SPARSE_ENTRIES
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.tiling import Box, Shape, chunk_shape, cut, tile_shape, whole
from mkcf.options import KernelScale
from mkcf.spans import spans
from mkcf.types import Arrays, Floats

STRIP_ENTRIES = 2**15  # worked on at once, in float64
STRIP_BYTES = 32  # for each of those entries, with NumPy's temporary arrays
TILE_ENTRIES = 2**18  # fixed, so that no sum depends on the budget
DIAGONAL_SIDE = 64  # the least side of a tile that is read for its diagonal


def memory(kernels: Input) -> int:
    """What stays in memory: an offset and a factor for each sample of each layer."""
    return 16 * kernels.source.layers * kernels.source.shape[-1]


def measuring_memory(kernels: Input) -> int:
    source = kernels.source
    sums = 4 * memory(kernels)
    if source.is_sparse:
        return sums + source.read_cost(SPARSE_ENTRIES)
    return sums + _thread_memory(source)


def measure(kernels: Input, kind: KernelScale, context: SearchContext) -> Arrays:
    """The `offsets` and `factors` of each layer. Only centring reads more than the diagonal."""
    source, means = kernels.source, None
    with context.reporter.stage(f"Measuring {source.origin}"):
        if source.is_sparse:
            diagonals = _sparse_diagonal(source)[None]
        elif kind == "centered":
            diagonals, means = _diagonals_and_means(source, kernels.half, context)
        else:
            diagonals = np.zeros(source.shape[:2])
            for box in _diagonal_tiles(source):
                _copy_diagonal(source.read(*box), box, diagonals)
    diagonals[~np.isfinite(diagonals)] = 0
    scales = [
        KernelScaling.fit(d, None if means is None else means[i]) for i, d in enumerate(diagonals)
    ]
    for name, scale in zip(kernels.names, scales, strict=True):
        if 2 * (lacking := np.count_nonzero(scale.factors == 0)) > len(scale.factors):
            raise InputError(
                f"--kernel-scale {kind} needs each sample's similarity to itself, but the diagonal "
                f"of {source.origin} ({name}) is absent or too small for {lacking} of "
                f"{len(scale.factors)} samples. Use --kernel-scale none."
            )
    return dict(zip(KernelScaling._fields, map(np.stack, zip(*scales, strict=True)), strict=True))


class ScaledKernels(DenseSource):
    def __init__(self, source: DenseSource, scales: list[KernelScaling]) -> None:
        self._source, self._scales = source, scales
        self.origin, self.shape, self.chunks = source.origin, source.shape, source.chunks
        self.dtype = score_dtype(source.dtype)

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        tile = np.require(self._source.read(layers, rows, columns), self.dtype, "W")
        samples = np.arange(rows.start, rows.stop)[:, None]
        for scale, matrix in zip(self._scales[layers], tile, strict=True):
            for strip in _strips(matrix):
                values = matrix[strip]
                scaled = scale.apply(values, samples[strip], columns)
                np.copyto(values, scaled, where=np.isfinite(values))
        return tile

    def read_cost(self, entries: int) -> int:
        copy = entries * self.dtype.itemsize
        return self._source.read_cost(entries) + copy + _strip_memory(self._source)

    def release(self) -> None:
        self._source.release()


def _sparse_diagonal(source: SparseSource) -> Floats:
    diagonal = np.zeros(source.shape[0])
    for rows, columns, values in source.pairs(SPARSE_ENTRIES):
        np.fmax.at(diagonal, rows[rows == columns], values[rows == columns])
    return diagonal


def _diagonal_tiles(source: DenseSource) -> Iterator[Box]:
    depth, height, width = chunk_shape(source)
    side = min(height, width) * max(1, DIAGONAL_SIDE // min(height, width))
    for layers in spans(source.layers, depth):
        yield from (Box(layers, span, span) for span in spans(source.shape[1], side))


def _copy_diagonal(tile: NDArray[Any], box: Box, diagonals: Floats) -> None:
    own = tile.diagonal(box.rows.start - box.columns.start, 1, 2)
    first = max(box.rows.start, box.columns.start)
    diagonals[box.layers, first : first + own.shape[1]] = own


def _diagonals_and_means(
    source: DenseSource, half: Half | None, context: SearchContext
) -> tuple[Floats, Floats]:
    """A row's mean is taken over its finite entries."""
    diagonals, totals = np.zeros(source.shape[:2]), np.zeros((2, *source.shape[:2]))

    def add_up(box: Box) -> tuple[Box, Floats, Floats]:
        _copy_diagonal(tile := source.read(*box), box, diagonals)
        return box, *_sums_and_counts(tile, box, half)

    spare = context.room - 4 * totals.nbytes
    threads = max(1, min(context.pool.threads, spare // _thread_memory(source)))
    tiles = cut(whole(source), _tile(source), half)
    for box, of_rows, of_columns in context.pool.map(add_up, tiles, threads):
        totals[:, box.layers, box.rows] += of_rows
        totals[:, box.layers, box.columns] += of_columns
    sums, counts = totals
    return diagonals, sums / np.maximum(counts, 1)


def _sums_and_counts(tile: NDArray[Any], box: Box, half: Half | None) -> tuple[Floats, Floats]:
    """What a tile adds to its rows and, if it is part of a triangle, to its columns."""
    layers, height, width = tile.shape
    of_rows, of_columns = np.zeros((2, layers, height)), np.zeros((2, layers, width))
    rows, columns = np.ogrid[box.rows, box.columns]
    for layer, matrix in enumerate(tile):
        for strip in _strips(matrix):
            values, counted = matrix[strip].astype(np.float64), np.isfinite(matrix[strip])
            if half:
                counted &= rows[strip] <= columns if half == "upper" else rows[strip] >= columns
            of_rows[:, layer, strip] = values.sum(axis=1, where=counted), counted.sum(axis=1)
            if half:
                counted &= rows[strip] != columns
                of_columns[:, layer] += values.sum(axis=0, where=counted), counted.sum(axis=0)
    return of_rows, of_columns


def _strips(matrix: NDArray[Any]) -> list[slice]:
    return spans(len(matrix), max(1, STRIP_ENTRIES // matrix.shape[1]))


def _tile(source: DenseSource) -> Shape:
    return tile_shape(source, source.shape, lambda shape: math.prod(shape) <= TILE_ENTRIES)


def _strip_memory(source: DenseSource) -> int:
    return STRIP_BYTES * max(STRIP_ENTRIES, source.shape[2])


def _thread_memory(source: DenseSource) -> int:
    depth, height, width = tile = _tile(source)
    sums = 16 * depth * (height + width)
    entries = max(math.prod(tile), depth * DIAGONAL_SIDE**2)
    return source.read_cost(entries) + _strip_memory(source) + sums
