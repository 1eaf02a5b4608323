"""The three ways to scan a matrix of pairs: as a square, as a triangle, or entry by entry.

A dense matrix is cut into parts, and those into tiles. Both are made of whole chunks.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.catalog import Links
from mkcf.core.neighbors.forest import Forest, Sieve, forest_memory, sieve_memory
from mkcf.core.neighbors.lists import Found, Neighbors, lists_memory
from mkcf.core.neighbors.precomputed import (
    STRIP_ENTRIES,
    STRIPE,
    ColumnLists,
    Place,
    Scoring,
    Worst,
    link_tile,
    scan_tile,
    score_dtype,
)
from mkcf.errors import InputError
from mkcf.io.sources.protocol import DenseSource, Half, Input, SparseSource, transposed
from mkcf.jobs.search.base import Finds, Tick, Toolbox
from mkcf.memory import MIB
from mkcf.spans import length, round_up, spans
from mkcf.types import Mask

PART_ENTRIES = 2**28  # a gigabyte of float32: well under a minute, even from a slow disk
LEAST_PART_ENTRIES = 2**22
PARTS = 16  # aimed at, between those two sizes
LEAST_PART_WIDTH = 4096  # A row's first columns nearly all enter its list, which is slow.

Shape = tuple[int, ...]  # layers, rows, columns
TILE_BYTES = 8 * MIB
WHOLE_CHUNK_SIDE = 512  # Chunks so large are scanned as they are decoded, which saves a copy.
BATCH_ENTRIES = 2**16  # of a sparse matrix
BATCH_BYTES = 64  # for each of those, while they are filtered, scaled and renumbered
FOUND_COPIES = 3  # of some lists, while what they hold is handed over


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


def scoring_of(matrices: Input) -> Scoring:
    source, order = matrices.source, matrices.order
    sign = score_dtype(source.dtype).type(-1 if matrices.role == "distance" else 1)
    samples = np.arange(source.shape[-1], dtype=np.int32) if order is None else order
    return Scoring(sign, matrices.skips_missing, samples)


def invalid_entry(origin: str, value: Any, row: int, column: int) -> InputError:
    advice = "Correct it" if value > 0 else 'Add --missing skip if it means "not a neighbour"'
    return InputError(
        f"{origin} has {'NaN' if np.isnan(value) else value} at row {row}, column {column} "
        f"(counted from 0). {advice}."
    )


def require_valid(scoring: Scoring, origin: str, found: Found) -> Found:
    """Entries without their gaps, and with scores in place of their values."""
    scores = found.scores.astype(type(scoring.sign)) * scoring.sign
    finite = np.isfinite(scores)
    if finite.all():
        return found._replace(scores=scores)
    for at in np.flatnonzero(~finite & ~scoring.gaps(scores))[:1]:
        raise invalid_entry(origin, found.scores[at], found.rows[at], found.columns[at])
    return Found(found.rows[finite], found.columns[finite], scores[finite])


class Scan(ABC):
    """Making one is free, so that a plan can ask what it would need."""

    work: list[float]  # of each part

    def __init__(self, matrices: Input, width: int) -> None:
        self._matrices, self._width = matrices, width
        self._scoring, self.dtype = scoring_of(matrices), score_dtype(matrices.source.dtype)

    @abstractmethod
    def least_memory(self) -> int: ...

    def fit_into(self, room: int, threads: int) -> int:
        """Share out the room, and return how many parts can run at once."""
        return 1

    @abstractmethod
    def run(self, part: int, tick: Tick) -> Finds: ...

    def close(self) -> None:  # noqa: B027
        """Free what only `run` needs."""

    def _lists_memory(self, samples: int) -> int:
        return lists_memory(samples, self._width, self.dtype)


class SparseScan(Scan):
    """One part. An entry that is not stored is no neighbour."""

    def __init__(self, matrix: Input, source: SparseSource, width: int) -> None:
        super().__init__(matrix, width)
        self._source = source
        self.work = [float(max(1, source.stored))]

    def least_memory(self) -> int:
        samples = self._source.shape[0]
        batch = BATCH_BYTES * max(BATCH_ENTRIES, samples)
        handover = FOUND_COPIES * self._lists_memory(STRIPE)
        reading = self._source.read_cost(BATCH_ENTRIES) + batch
        held = self._lists_memory(samples) + forest_memory(samples, self.dtype)
        return held + max(reading, handover)

    def run(self, part: int, tick: Tick) -> Finds:
        samples, half = self._scoring.samples, self._matrices.half
        lists = Neighbors.empty(len(samples), self._width, self.dtype)
        forest, worst = Forest.empty(len(samples), self.dtype), _WorstEdges(self.dtype)
        for rows, columns, values in self._source.pairs(BATCH_ENTRIES):
            tick(len(values))
            found = Found(rows, columns, values)
            if half in ("upper", "lower"):
                inside = rows <= columns if half == "upper" else rows >= columns
                found = Found(rows[inside], columns[inside], values[inside])
            rows, columns, scores = require_valid(self._scoring, self._source.origin, found)
            rows, columns = samples[rows], samples[columns]
            lists.merge(Found(rows, columns, scores))
            if half:
                lists.merge(Found(columns, rows, scores))
            pairs = Links(rows, columns, scores).take(rows != columns)
            forest.add(pairs)
            worst.add(pairs)
        yield 0, worst.as_pairs(len(samples), half)
        for span in spans(len(samples), STRIPE):
            yield 0, lists.take(span).found(np.arange(span.start, span.stop, dtype=np.int32))
        for span in spans(len(samples), BATCH_ENTRIES):
            yield 0, forest.links(span)


class _WorstEdges:
    """Counts the entries of a sparse matrix that have its worst score."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._worst = Worst.empty(dtype)
        self._imbalance = 0  # stays 0 if each of those entries has its mirror image

    def add(self, pairs: Links) -> None:
        lowest = pairs.values.min(initial=np.inf, keepdims=True)
        if lowest < self._worst.score:
            self._imbalance = 0
        if lowest <= self._worst.score:
            first, second, _ = pairs.take(pairs.values == lowest)
            self._worst.add(Worst(lowest, np.full(1, float(len(first)))))
            first, second = first.astype(np.int64), second.astype(np.int64)
            self._imbalance += int(np.sum((first - second) * (first ^ second)))

    def as_pairs(self, samples: int, half: Half | None) -> Worst:
        """A square has two entries for a pair. A list of edges has one, unless it is mirrored."""
        score, entries = self._worst
        is_mirrored = not self._imbalance or entries[0] > math.comb(samples, 2)
        is_twice = half is None or (half == "either" and is_mirrored)
        return Worst(score, entries / 2 if is_twice else entries)


class SquareScan(Scan):
    """Boxes of whole chunks, each read a tile at a time. No byte is read twice.

    A part goes on with the forests of an earlier one, which rule out most pairs. Whatever belongs
    in the forest of the whole matrix is never ruled out, so the part that meets it hands it over.
    """

    def __init__(self, matrices: Input, source: DenseSource, width: int) -> None:
        super().__init__(matrices, width)
        self._source, self._tile = source, chunk_shape(source)
        self._part, self._boxes = self._cut_parts()
        self.work = [float(box.entries) for box in self._boxes]
        self._sieves: Toolbox[list[Sieve]] = Toolbox()

    def _cut_parts(self) -> tuple[Shape, list[Box]]:
        shape = part_shape(self._source)
        return shape, list(cut(whole(self._source), shape))

    def least_memory(self) -> int:
        return self._shared_memory() + self._thread_memory(chunk_shape(self._source))

    def fit_into(self, room: int, threads: int) -> int:
        room -= self._shared_memory()
        threads = max(1, min(threads, room // self._thread_memory(self._tile)))

        def fits(tile: Shape) -> bool:
            is_small = math.prod(tile) * self._source.dtype.itemsize <= TILE_BYTES
            return is_small and self._thread_memory(tile) <= room // threads

        if min(self._tile[1:]) < WHOLE_CHUNK_SIDE:
            self._tile = tile_shape(self._source, self._part, fits)
        return threads

    def _shared_memory(self) -> int:
        return self._scoring.samples.nbytes

    def _thread_memory(self, tile: Shape) -> int:
        layers, height, _ = self._part
        lists = self._lists_memory(height)
        reading = self._source.read_cost(math.prod(tile)) + 8 * max(STRIP_ENTRIES, tile[2])
        sieve = sieve_memory(self._source.shape[2], self.dtype)
        return layers * (lists + sieve) + max(reading, FOUND_COPIES * lists)

    def run(self, part: int, tick: Tick) -> Finds:
        box, samples = self._boxes[part], self._scoring.samples
        layers = range(box.layers.start, box.layers.stop)

        def make_sieves() -> list[Sieve]:
            return [Sieve.empty(samples, len(samples), self.dtype) for _ in layers]

        worst = [Worst.empty(self.dtype) for _ in layers]
        with self._sieves.lend(make_sieves, layers.start) as sieves:
            yield from self._scan(box, list(zip(sieves, worst, strict=True)), tick)
            is_in_band = self._band(box.rows)
            for layer, sieve, tally in zip(layers, sieves, worst, strict=True):
                yield layer, tally
                for span in spans(len(samples), BATCH_ENTRIES):
                    links = sieve.forest.links(span)
                    yield layer, links.take(is_in_band[links.first] | is_in_band[links.second])

    def _band(self, rows: slice) -> Mask:
        """Which samples have these rows. One more place, for NONE, is false."""
        is_in_band = np.zeros(len(self._scoring.samples) + 1, bool)
        is_in_band[self._scoring.samples[rows]] = True
        return is_in_band

    def _scan(self, box: Box, linking: list[tuple[Sieve, Worst]], tick: Tick) -> Finds:
        layers = range(box.layers.start, box.layers.stop)
        lists = [Neighbors.empty(length(box.rows), self._width, self.dtype) for _ in layers]
        for tile in cut(box, self._tile):
            own = slice(tile.rows.start - box.rows.start, tile.rows.stop - box.rows.start)
            corner = tile.rows.start, tile.columns.start
            for depth, matrix in enumerate(self._source.read(*tile)):
                place = scan_tile(matrix, self._scoring, lists[depth].take(own), *corner)
                if place:
                    raise self._invalid(layers[depth], matrix, place, corner)
                link_tile(matrix, self._scoring, *linking[depth], corner, 0)
            del matrix
            tick(tile.entries)
        for layer in layers:
            yield layer, lists.pop(0).found(self._scoring.samples[box.rows])

    def _invalid(self, layer: int, tile: NDArray[Any], place: Place, corner: Place) -> InputError:
        names = self._matrices.names
        origin = self._source.origin + f" ({names[layer]})" * (len(names) > 1)
        value = tile[place].astype(self.dtype)
        return invalid_entry(origin, value, corner[0] + place[0], corner[1] + place[1])

    def close(self) -> None:
        self._source.release()
        self._sieves.clear()


class TriangleScan(SquareScan):
    """Bands of one triangle. Each entry is read once, and serves both its samples.

    A part leaves out what another part's entries have already beaten. So its file depends on the
    order of the work, but the merged lists do not: whatever beat an entry is in some part's file.
    """

    def __init__(self, matrices: Input, source: DenseSource, width: int) -> None:
        # Bands of columns are read as bands of rows of the transpose.
        self._is_turned = source.chunks[1] > source.chunks[2]
        self._half: Half = "upper" if (matrices.half == "upper") != self._is_turned else "lower"
        super().__init__(matrices, transposed(source) if self._is_turned else source, width)
        self._columns: dict[int, list[ColumnLists]] = {}  # of the layers being read, by the first
        self._lock = threading.Lock()

    def _cut_parts(self) -> tuple[Shape, list[Box]]:
        """The longest rows come first, so that a band's rows were the earlier bands' columns."""
        shape = *part_shape(self._source)[:2], self._source.shape[2]
        bands = cut(whole(self._source), shape, self._half)
        return shape, sorted(bands, key=lambda box: (box.layers.start, -length(box.columns)))

    def _columns_memory(self) -> int:
        samples = self._source.shape[2]
        return self._part[0] * (self._lists_memory(samples) + samples * self.dtype.itemsize)

    def _shared_memory(self) -> int:
        membership = self._source.shape[2]
        is_one_group = self._part[0] == self._source.layers
        return super()._shared_memory() + membership + self._columns_memory() * is_one_group

    def _thread_memory(self, tile: Shape) -> int:
        """Where layers are read apart, each thread may be at work on another."""
        is_one_group = self._part[0] == self._source.layers
        handover = FOUND_COPIES * self._lists_memory(min(STRIPE, self._source.shape[2]))
        own = self._columns_memory() * (not is_one_group)
        return own + max(super()._thread_memory(tile), handover)

    def _columns_of(self, layers: range) -> list[ColumnLists]:
        with self._lock:
            if layers.start not in self._columns:
                self._columns.clear()
                self._columns[layers.start] = [
                    ColumnLists(self._scoring, self._width, self._half == "upper") for _ in layers
                ]
            return self._columns[layers.start]

    def _scan(self, box: Box, linking: list[tuple[Sieve, Worst]], tick: Tick) -> Finds:
        samples, side = self._scoring.samples, 1 if self._half == "upper" else -1
        layers, top = range(box.layers.start, box.layers.stop), box.rows.start
        columns = self._columns_of(layers)
        rows = [Neighbors.above(one.thresholds[box.rows].copy(), self._width) for one in columns]
        unread = box.entries
        for tile in cut(box._replace(columns=slice(0, len(samples))), self._tile, self._half):
            own = slice(tile.rows.start - top, tile.rows.stop - top)
            corner = tile.rows.start, tile.columns.start
            for depth, matrix in enumerate(self._source.read(*tile)):
                place = columns[depth].scan(matrix, rows[depth].take(own), *corner)
                if place:
                    raise self._invalid(layers[depth], matrix, place, corner)
                link_tile(matrix, self._scoring, *linking[depth], corner, side)
            del matrix
            tick(tile.entries)
            unread -= tile.entries
        tick(unread)
        for layer, shared in zip(layers, columns, strict=True):
            yield layer, rows.pop(0).found(samples[box.rows])
            yield from ((layer, found) for found in self._found_in(shared, box.rows))

    def _found_in(self, columns: ColumnLists, band: slice) -> Iterator[Found]:
        """The entries of the columns' lists that came from a band."""
        samples, is_in_band = self._scoring.samples, self._band(band)
        for span, lock in columns.stripes:
            with lock:
                indices, scores, _ = columns.lists.take(span)
                chosen = is_in_band[indices]
                owners = np.repeat(samples[span], chosen.sum(axis=1))
                found = Found(owners, indices[chosen], scores[chosen])
            yield found

    def _invalid(self, layer: int, tile: NDArray[Any], place: Place, corner: Place) -> InputError:
        if self._is_turned:
            return super()._invalid(layer, tile.T, place[::-1], corner[::-1])
        return super()._invalid(layer, tile, place, corner)

    def close(self) -> None:
        super().close()
        self._columns.clear()
