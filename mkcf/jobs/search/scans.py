"""The ways to scan a matrix of pairs: entry by entry, or a square or a triangle tile by tile.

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
    KernelScaling,
    Scoring,
    Worst,
    link_tile,
    scan_tile,
    score_dtype,
)
from mkcf.core.parallel import Pool
from mkcf.errors import InputError
from mkcf.io.sources.protocol import DenseSource, Half, Input, SparseSource, transposed
from mkcf.jobs.search.base import Finds, Tick, Toolbox
from mkcf.memory import MIB
from mkcf.spans import length, round_up, spans

PART_ENTRIES = 2**28  # a gigabyte of float32: well under a minute, even from a slow disk
LEAST_PART_ENTRIES = 2**22
PARTS = 16  # aimed at, between those two sizes
LEAST_PART_WIDTH = 4096  # A row's first columns nearly all enter its list, which is slow.

Shape = tuple[int, ...]  # layers, rows, columns
TILE_BYTES = 8 * MIB
WHOLE_CHUNK_SIDE = 512  # Chunks so large are scanned as they are decoded, which saves a copy.
PAIRS = 2**16  # of a sparse matrix, read at once
PAIR_BYTES = 80  # for each of those, while they are filtered, scaled, renumbered and passed on
FOUND_COPIES = 3  # of some lists, while what they hold is handed over
SCALED_ENTRIES = 2**15  # worked on at once for --kernel-scale, in float64
SCALED_BYTES = 32  # for each of those entries, with NumPy's temporary arrays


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


def strips(matrix: NDArray[Any]) -> list[slice]:
    return spans(len(matrix), max(1, SCALED_ENTRIES // matrix.shape[1]))


def strip_memory(source: DenseSource) -> int:
    return SCALED_BYTES * max(SCALED_ENTRIES, source.shape[2])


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

    def __init__(self, matrices: Input, width: int, is_scaled: bool) -> None:
        self._matrices, self._width, self._is_scaled = matrices, width, is_scaled
        self.scales: list[KernelScaling] = []  # of the layers; the caller measures them
        self.dtype = score_dtype(matrices.source.dtype)
        sign = self.dtype.type(-1 if matrices.role == "distance" else 1)
        order = matrices.order
        samples = np.arange(matrices.source.shape[-1], dtype=np.int32) if order is None else order
        self._scoring = Scoring(sign, matrices.skips_missing, samples)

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

    def __init__(self, matrix: Input, source: SparseSource, width: int, is_scaled: bool) -> None:
        super().__init__(matrix, width, is_scaled)
        self._source, self._threads = source, 1
        self.work = [float(max(1, source.stored))]

    def least_memory(self) -> int:
        samples = self._source.shape[0]
        working = PAIR_BYTES * max(PAIRS, samples) + self._is_scaled * SCALED_BYTES * PAIRS
        handover = FOUND_COPIES * self._lists_memory(STRIPE)
        reading = self._source.read_cost(PAIRS) + working
        held = self._lists_memory(samples) + forest_memory(samples, self.dtype)
        return held + max(reading, handover)

    def fit_into(self, room: int, threads: int) -> int:
        self._threads = min(2, threads)
        return 1

    def run(self, part: int, tick: Tick) -> Finds:
        samples = len(self._scoring.samples)
        lists = Neighbors.empty(samples, self._width, self.dtype)
        forest, worst = Forest.empty(samples, self.dtype), _WorstEdges(self.dtype)
        # One thread fills the lists while another grows the forest.
        with Pool(self._threads) as pool:
            for pairs in pool.prefetch(self._offered(lists, tick)):
                forest.add(pairs)
                worst.add(pairs)
        yield 0, worst.as_pairs(samples, self._matrices.half)
        for span in spans(samples, STRIPE):
            yield 0, lists.take(span).found(np.arange(span.start, span.stop, dtype=np.int32))
        for span in spans(samples, PAIRS):
            yield 0, forest.links(span)

    def _offered(self, lists: Neighbors, tick: Tick) -> Iterator[Links]:
        """The pairs of different samples, a block at a time, once the lists have seen them."""
        samples, half = self._scoring.samples, self._matrices.half
        for rows, columns, values in self._source.pairs(PAIRS):
            tick(len(values))
            if self.scales:
                values = self.scales[0].apply(values, rows, columns)
            found = Found(rows, columns, values)
            if half in ("upper", "lower"):
                inside = rows <= columns if half == "upper" else rows >= columns
                found = Found(rows[inside], columns[inside], values[inside])
            rows, columns, scores = require_valid(self._scoring, self._source.origin, found)
            rows, columns = samples[rows], samples[columns]
            lists.merge(Found(rows, columns, scores))
            if half:
                lists.merge(Found(columns, rows, scores))
            yield Links(rows, columns, scores).take(rows != columns)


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


class DenseScan(Scan):
    """Boxes of whole chunks, each read a tile at a time. No byte is read twice.

    A part goes on with the forests of an earlier one, which rule out most pairs. Whatever belongs
    in the forest of the whole matrix is never ruled out, so the part that meets it hands it over.

    Of a triangle, the parts are bands, and each entry serves both its samples. A part leaves out
    what another part's entries have already beaten. So its file depends on the order of the work,
    but the merged lists do not: whatever beat an entry is in some part's file.
    """

    def __init__(self, matrices: Input, source: DenseSource, width: int, is_scaled: bool) -> None:
        super().__init__(matrices, width, is_scaled)
        # A triangle's bands of columns are read as bands of rows of the transpose.
        self._is_turned = bool(matrices.half) and source.chunks[1] > source.chunks[2]
        self._source = source = transposed(source) if self._is_turned else source
        self._tile, self._part = chunk_shape(source), part_shape(source)
        self._half: Half | None = None
        if matrices.half:
            self._half = "upper" if (matrices.half == "upper") != self._is_turned else "lower"
            self._part = *self._part[:2], source.shape[2]
        self._side = {"upper": 1, "lower": -1, None: 0}[self._half]
        self._boxes = list(cut(whole(source), self._part, self._half))
        if self._half:  # The longest rows first, so that a band's rows were earlier bands' columns.
            self._boxes.sort(key=lambda box: (box.layers.start, -length(box.columns)))
        self.work = [float(box.entries) for box in self._boxes]
        self._sieves: Toolbox[list[Sieve]] = Toolbox()
        self._columns: dict[int, list[ColumnLists]] = {}  # of the layers being read, by the first
        self._lock = threading.Lock()

    def least_memory(self) -> int:
        return sum(self._memory(chunk_shape(self._source)))

    def fit_into(self, room: int, threads: int) -> int:
        shared, own = self._memory(self._tile)
        threads = max(1, min(threads, (room - shared) // own))
        itemsize = (self.dtype if self._is_scaled else self._source.dtype).itemsize

        def fits(tile: Shape) -> bool:
            is_small = math.prod(tile) * itemsize <= TILE_BYTES
            return is_small and self._memory(tile)[1] <= (room - shared) // threads

        if min(self._tile[1:]) < WHOLE_CHUNK_SIDE:
            self._tile = tile_shape(self._source, self._part, fits)
        return threads

    def _memory(self, tile: Shape) -> tuple[int, int]:
        """The bytes that the threads share, and those that each needs."""
        source, (layers, height, _) = self._source, self._part
        samples, lists = source.shape[2], self._lists_memory(height)
        reading = source.read_cost(math.prod(tile)) + 8 * max(STRIP_ENTRIES, tile[2])
        if self._is_scaled:
            reading += math.prod(tile) * self.dtype.itemsize + strip_memory(source)
        own = layers * (lists + sieve_memory(samples, self.dtype))
        own += max(reading, FOUND_COPIES * lists)
        if not self._half:
            return 4 * samples, own
        own = max(own, FOUND_COPIES * self._lists_memory(min(STRIPE, samples)))
        columns = layers * (self._lists_memory(samples) + samples * self.dtype.itemsize)
        if layers == source.layers:
            return 5 * samples + columns, own
        return 5 * samples, own + columns  # Each thread may be at work on other layers.

    def run(self, part: int, tick: Tick) -> Finds:
        box, samples = self._boxes[part], self._scoring.samples
        layers = range(box.layers.start, box.layers.stop)
        columns = self._columns_of(layers)

        def make_sieves() -> list[Sieve]:
            return [Sieve.empty(samples, len(samples), self.dtype) for _ in layers]

        rows = [Neighbors.empty(length(box.rows), self._width, self.dtype) for _ in layers]
        for depth in range(len(columns)):
            rows[depth].scores[:] = columns[depth].held.thresholds[box.rows, None]
        worst = [Worst.empty(self.dtype) for _ in layers]
        with self._sieves.lend(make_sieves, layers.start) as sieves:
            for tile in self._tiles(box, tick):
                own = slice(tile.rows.start - box.rows.start, tile.rows.stop - box.rows.start)
                corner = tile.rows.start, tile.columns.start
                for depth, matrix in enumerate(self._read(tile)):
                    shared = columns[depth] if columns else None
                    place = scan_tile(matrix, self._scoring, rows[depth].take(own), *corner, shared)
                    if place:
                        raise self._invalid(layers[depth], matrix[place], np.add(corner, place))
                    link_tile(
                        matrix, self._scoring, sieves[depth], worst[depth], corner, self._side
                    )
                del matrix
            is_in_band = np.zeros(len(samples) + 1, bool)  # The last place is for NONE.
            is_in_band[samples[box.rows]] = True
            for depth, layer in enumerate(layers):
                yield layer, rows.pop(0).found(samples[box.rows])
                if columns:
                    yield from ((layer, found) for found in columns[depth].found(is_in_band))
                yield layer, worst[depth]
                for span in spans(len(samples), PAIRS):
                    links = sieves[depth].forest.links(span)
                    yield layer, links.take(is_in_band[links.first] | is_in_band[links.second])

    def close(self) -> None:
        self._source.release()
        self._sieves.clear()
        self._columns.clear()

    def _columns_of(self, layers: range) -> list[ColumnLists]:
        """Only a triangle has any."""
        with self._lock:
            if self._half and layers.start not in self._columns:
                self._columns.clear()
                self._columns[layers.start] = [
                    ColumnLists(self._scoring, self._width, self._side) for _ in layers
                ]
            return self._columns.get(layers.start, [])

    def _tiles(self, box: Box, tick: Tick) -> Iterator[Box]:
        """Those of a band of a triangle are counted from column 0, as the chunks are."""
        unread = box.entries
        if self._half:
            box = box._replace(columns=slice(0, self._source.shape[2]))
        for tile in cut(box, self._tile, self._half):
            yield tile
            tick(tile.entries)
            unread -= tile.entries
        tick(unread)

    def _read(self, tile: Box) -> NDArray[Any]:
        matrices = self._source.read(*tile)
        if not self.scales:
            return matrices
        matrices = np.require(matrices, self.dtype, "W")
        # The scaling is symmetric, so it can follow the order of the values in the file.
        rows, columns = (tile.columns, tile.rows) if self._is_turned else (tile.rows, tile.columns)
        numbers = np.arange(rows.start, rows.stop)[:, None]
        for scale, matrix in zip(self.scales[tile.layers], matrices, strict=True):
            values = matrix.T if self._is_turned else matrix
            for strip in strips(values):
                values[strip] = scale.apply(values[strip], numbers[strip], columns)
        return matrices

    def _invalid(self, layer: int, value: Any, place: NDArray[np.intp]) -> InputError:
        names = self._matrices.names
        origin = self._source.origin + f" ({names[layer]})" * (len(names) > 1)
        row, column = place[::-1] if self._is_turned else place
        return invalid_entry(origin, value.astype(self.dtype), row, column)
