"""Cutting a dense matrix of pairs into parts and tiles, both made of whole chunks."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from mkcf.io.sources.protocol import DenseSource, Half
from mkcf.spans import length, round_up, spans

PART_ENTRIES = 2**28  # a gigabyte of float32: well under a minute, even from a slow disk
LEAST_PART_ENTRIES = 2**22
PARTS = 16  # aimed at, between those two sizes
LEAST_PART_WIDTH = 4096  # A row's first columns nearly all enter its list, which is slow.

Shape = tuple[int, ...]  # layers, rows, columns


class Box(NamedTuple):
    layers: slice
    rows: slice
    columns: slice

    @property
    def entries(self) -> int:
        return math.prod(map(length, self))


def whole(source: DenseSource) -> Box:
    return Box(*(slice(0, side) for side in source.shape))


def chunk_shape(source: DenseSource) -> Shape:
    return tuple(map(min, source.chunks, source.shape))


def cut(box: Box, shape: Shape, half: Half | None = None) -> Iterator[Box]:
    """The tiles of a box, row by row. With `half`, only the columns that reach into it."""
    axes = (spans(side.stop, step, side.start) for side, step in zip(box, shape, strict=True))
    for layers, rows, columns in product(*axes):
        start = max(columns.start, rows.start) if half == "upper" else columns.start
        stop = min(columns.stop, rows.stop) if half == "lower" else columns.stop
        if start < stop:
            yield Box(layers, rows, slice(start, stop))


def part_shape(source: DenseSource) -> Shape:
    """Bands of full rows where the chunks allow it; otherwise as wide as a part may be."""
    layers, height, width = chunk_shape(source)
    _, samples, columns = source.shape
    entries = min(PART_ENTRIES, max(LEAST_PART_ENTRIES, math.prod(source.shape) // PARTS))
    height = min(samples, max(1, entries // (layers * columns * height)) * height)
    wide = round_up(max(entries // (layers * height), LEAST_PART_WIDTH), width)
    return layers, height, columns if 2 * wide > columns else wide


def tile_shape(source: DenseSource, part: Shape, fits: Callable[[Shape], bool]) -> Shape:
    """One chunk, widened and then heightened while that fits."""
    tile = chunk_shape(source)
    for axis in (2, 1):
        while tile[axis] < part[axis]:
            larger = (*tile[:axis], min(2 * tile[axis], part[axis]), *tile[axis + 1 :])
            if not fits(larger):
                return tile
            tile = larger
    return tile
