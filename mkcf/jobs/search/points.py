"""A view's points on disk, read back a panel at a time, and the sketches that stand in for them."""

import threading
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.features.embedding import Embedding, pca_memory, principal_axes
from mkcf.core.neighbors import pairwise
from mkcf.core.neighbors.copies import Crowds, hash_rows
from mkcf.core.neighbors.lists import NONE, Found, Neighbors, lists_memory
from mkcf.core.neighbors.pairwise import WIDTHS, Panel, Sketcher, compare
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchRows
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, reading_memory, row_blocks
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.on_disk import ScratchLists
from mkcf.jobs.views import SPARSE_DENSITY, block_memory, draw, heaviest, pieces
from mkcf.memory import MIB
from mkcf.spans import length, spans, with_spans
from mkcf.types import Block, Indices, Labels, Points, Positions, Singles

PANEL_LISTS = 4  # a panel's lists, and what is found in them
SPARSE_ENTRY_BYTES = 32  # in a panel, with its inverted index and the making of that
FARTHEST = 2.0**50  # coordinates are clipped here, where float32 can still sum their squares
BOOKKEEPING = 48  # bytes a sample during a pass: its place on disk, its hash, and their sorting
SMALL_BLOCK = 2**18  # entries
FEW_COORDINATES = 4  # On a grid with so few, the origin is as likely a place as any.
QUERY_ENTRIES = 2**20  # of the queries that share a pass
COLUMNS = 4096  # the most that the axes of the sketches cover
SAMPLE_ROWS, JUDGED_ROWS = 4096, 1024
ITERATIONS = 3
TRIAL_QUERIES = 64
LEAST_OPERATIONS = 1e11  # a shorter search would not earn back the trial
# A pair passes if it reaches either of two lists, which start out empty. So about this many times
# as many pass as would reach one finished list.
EARLY_PASSES = 6
LONE_PAIR_COST = 8  # scoring one pair alone, against its share of a Gram product
LEAST_SPEEDUP = 1.3


def pass_memory(source: Source) -> int:
    """The least for one pass over a view's features: a block at work, and one being written."""
    return reading_memory(source) + 2 * block_memory(source) + BOOKKEEPING * source.shape[-2]


def comparing_memory(source: Source) -> int:
    """Bytes that comparing two panels takes beyond their stated size, for points of either form."""
    samples, features = source.shape[-2:]
    gram_tile, blas_buffers = 4 * min(samples, pairwise.tile_side(features)) ** 2, 2 * MIB
    # Each panel may end with one whole row too many.
    long_rows = SPARSE_ENTRY_BYTES * min(2 * features, source.stored)
    inverted_index = 4 * features  # apart from what grows with its entries
    return max(gram_tile + blas_buffers, inverted_index) + long_rows


def _mean_nothing(zero_rows: int, rows: int, nonzero: int, embedding: Embedding) -> bool:
    """Whether rows that are all zero are empty, or else points that happen to lie at the origin."""
    if rows - zero_rows < 2:
        return False
    if embedding.unit_rows or embedding.sparse:
        return True
    # Where zeros are ordinary values, as in yes/no answers, so is a row of them.
    zeros_are_rare = nonzero > 0.9 * (rows - zero_rows) * embedding.features
    return zero_rows > 1 and embedding.features > FEW_COORDINATES and zeros_are_rare


class _Embedded(NamedTuple):
    points: Points
    hashes: NDArray[np.uint64]
    filled: Positions  # how many values of each row were not zero
    squares: float  # the sum over all coordinates


class Queries(NamedTuple):
    """Some rows, and their exact neighbours among all the rows."""

    rows: Indices
    neighbors: Indices  # as rows
    floors: Singles  # the score of each one's last neighbour


class ScratchPoints:
    """Row i belongs to the sample `samples[i]`. Empty rows and surplus copies have no row."""

    def __init__(
        self,
        view: Input,
        embedding: Embedding,
        context: SearchContext,
        keeps_zeros: bool = False,
        keeps_copies: bool = False,
    ) -> None:
        source = view.source
        count, self.dimensions = source.shape[-2], embedding.dimensions
        self.source, self.unit = source, embedding.unit
        self.sparse, self._scratch = embedding.sparse, context.scratch
        self.sketches: ScratchRows | None = None
        # A hole in the file costs nothing, so there can be room for the worst case.
        nonzero = min(source.stored, int(2 * SPARSE_DENSITY * count * self.dimensions))
        entries, dtype = (nonzero + 2 * count, np.float64) if self.sparse else (None, np.float32)
        self.rows = ScratchRows(context.scratch, (count, self.dimensions), dtype, entries)
        self.samples = np.arange(count, dtype=np.int32)
        self._nonzero = 0  # values, in all the rows
        hashes = self._write(view, embedding, context)
        if context.keep_points and embedding.axes is not None:
            context.keep_points(self.rows)  # they are small, and slow to compute again
        is_empty = not keeps_zeros and _mean_nothing(
            len(self.zero_rows), count, self._nonzero, embedding
        )
        self.empty_rows = self.zero_rows if is_empty else self.zero_rows[:0]
        if keeps_copies:
            hashes = np.arange(count, dtype=np.uint64)  # so that no two rows count as copies
        self.crowds = Crowds.find(hashes, self.empty_rows, context.width)
        del hashes
        left_out = np.append(self.empty_rows, self.crowds.surplus(context.width).second)
        if len(left_out):
            self.rearrange(np.delete(self.samples, left_out), 4 * DENSE_ENTRIES)

    def __len__(self) -> int:
        return len(self.samples)

    def rearrange(self, order: Indices, memory: int) -> None:
        """Keep these rows, in this order."""
        entry_bytes = 24 if self.sparse else 8  # as read, and again in order
        self.rows = self.rows.rearranged(order, memory // entry_bytes)
        if self.sketches:
            self.sketches = self.sketches.rearranged(order, memory // 8)
        self.samples = self.samples[order]

    def draw(self, count: int, seed: int) -> Indices:
        """Random rows, in rising order."""
        return draw(len(self), count, seed)

    def add_sketches(self, sketcher: Sketcher, pool: Pool, threads: int) -> None:
        self.sketches = ScratchRows(self._scratch, (len(self), sketcher.width), np.float32, None)
        blocks = self.rows.spans(SMALL_BLOCK, per_row=2 * sketcher.width)
        for sketches in pool.map(lambda rows: sketcher.sketch(self.rows[rows]), blocks, threads):
            self.sketches.append(sketches)

    def query(self, count: int, context: SearchContext, threads: int, dot: bool) -> Queries:
        """Search exactly for the neighbours of a few random rows."""
        drawn = self.draw(count, seed=0)
        width = context.width + 1  # They ask as new samples, and so find themselves first.
        lists, lock = Neighbors.empty(len(drawn), width, np.float32), threading.Lock()

        def visit(asking: slice, points: Points, rows: slice) -> None:
            numbers = np.arange(rows.start, rows.stop, dtype=np.int32)
            with lock:
                own = Neighbors.above(lists.scores[asking, -1].copy(), width)
            asker = Panel(np.full(length(asking), NONE, np.int32), points, own, dot)
            compare(Panel.closed(numbers, self.rows[rows], dot), asker)
            with lock:
                lists.merge_new(own.found(np.arange(asking.start, asking.stop, dtype=np.int32)))

        entries = QUERY_ENTRIES // (8 if self.sparse else 1)
        for asking, points in with_spans(self.rows.gather(drawn, entries)):
            blocks = self.rows.spans(2 * SMALL_BLOCK, per_row=8)
            context.pool.run(partial(visit, asking, points), blocks, threads)
        return Queries(drawn, lists.indices[:, 1:], lists.scores[:, -1])

    def panels(self, rows: slice, width: int, size: int, row_bytes: int = 0) -> list[slice]:
        """Pieces of `rows` that take about `size` bytes as panels, with `row_bytes` more a row."""
        entry_bytes = SPARSE_ENTRY_BYTES if self.sparse else 4
        row_bytes += PANEL_LISTS * lists_memory(1, width)
        row_bytes += 4 * self.sketches.shape[1] if self.sketches else 0
        return self.rows.spans(size // entry_bytes, rows, row_bytes / entry_bytes)

    def _write(
        self, view: Input, embedding: Embedding, context: SearchContext
    ) -> NDArray[np.uint64]:
        """Embed and store every row, noting the spread and the zero rows. Returns their hashes."""

        def embed(rows: tuple[Block, Labels | None]) -> _Embedded:
            block, points = rows[0], embedding.embed(*rows)
            filled = (
                np.diff(block.indptr) if isinstance(block, csr_array) else (block != 0).sum(axis=1)
            )
            values = points.data if isinstance(points, csr_array) else points.ravel()
            np.clip(values, -FARTHEST, FARTHEST, out=values)
            values += 0  # turns -0.0 into 0.0, so that equal rows have equal hashes
            squares = np.einsum("i,i->", values, values, dtype=np.float64)
            return _Embedded(points, hash_rows(points), filled, float(squares))

        source = view.source
        spare = max(0, context.room - pass_memory(source))
        threads = min(context.pool.threads, 1 + spare // block_memory(source))
        reading = reading_memory(source) + spare - (threads - 1) * block_memory(source)
        blocks = pieces(row_blocks(source, reading), embedding, view.batches)
        hashes, zero, total, squares = [], [], np.zeros(self.dimensions), 0.0
        with context.reporter.stage(f"Scaling {source.origin}", len(self)) as advance:
            for embedded in context.pool.map(embed, blocks, threads):
                self.rows.append(embedded.points)
                hashes.append(embedded.hashes)
                zero.append(embedded.filled == 0)
                self._nonzero += int(embedded.filled.sum())
                total += embedded.points.sum(axis=0, dtype=np.float64)
                squares += embedded.squares
                advance(len(embedded.hashes))
        self.zero_rows = np.flatnonzero(np.concatenate(zero)).astype(np.int32)
        spread = max(0.0, squares / len(self) - float(total @ total) / len(self) ** 2)
        # Rounded, so that it does not depend on how the sums were split.
        self.mean_sqeuclidean = float(np.float32(2 * spread)) * embedding.unit**2
        return np.concatenate(hashes)


class Known:
    """The best that this process has found so far. It lets later parts pass over most pairs.

    The lists are on disk, and only their last scores in memory.
    """

    def __init__(self, points: ScratchPoints, context: SearchContext, dot: bool) -> None:
        self._points, self._width, self._dot = points, context.width, dot
        self._lists = ScratchLists(context.scratch, len(points), self._width, np.float32)
        for rows in spans(len(points), max(1, SMALL_BLOCK // self._width)):
            self._lists.put(rows, Neighbors.empty(length(rows), self._width, np.float32))
        self._floors = np.full(len(points), -np.inf, np.float32)
        self._lock = threading.Lock()

    def panel(self, rows: slice, is_sketched: bool) -> Panel:
        """Some rows, with empty lists that take only what may improve on the known ones."""
        points = self._points
        sketches = np.asarray(points.sketches[rows]) if points.sketches and is_sketched else None
        with self._lock:
            lists = Neighbors.above(self._floors[rows], self._width)
        return Panel(points.samples[rows], points.rows[rows], lists, self._dot, sketches)

    def learn(self, rows: slice, panel: Panel) -> Found:
        """Returns what the panel's lists hold."""
        found = panel.lists.found(np.arange(length(rows), dtype=np.int32))
        if len(found.rows):
            with self._lock:
                lists = self._lists.take(rows)
                lists.merge_new(found)
                self._lists.put(rows, lists)
                self._floors[rows] = lists.scores[:, -1]
        return found._replace(rows=panel.samples[found.rows])


def sketching_memory(dimensions: int) -> int:
    """Bytes on one thread: the axes being found, a block in float64, and a sum for each column."""
    return (
        pca_memory(min(dimensions, COLUMNS), WIDTHS[-1]) + 24 * SMALL_BLOCK + 16 * dimensions + MIB
    )


def fit_sketcher(points: ScratchPoints, context: SearchContext) -> Sketcher:
    """The widest sketches, from the principal axes of a sample."""
    drawn = points.draw(SAMPLE_ROWS, seed=1)
    columns = _heaviest_columns(points.rows, drawn)
    entries = points.rows.entries if points.sparse else None
    sample = ScratchRows(context.scratch, (len(drawn), len(columns)), np.float32, entries)
    for block in points.rows.gather(drawn, SMALL_BLOCK):
        sample.append(block if len(columns) == points.dimensions else block[:, columns])
    origin, count = np.zeros(len(columns)), WIDTHS[-1] - 1
    axes = principal_axes(lambda: sample.blocks(SMALL_BLOCK), origin, count, Pool(), ITERATIONS)
    return Sketcher(axes, columns)


def sketch_if_it_pays(
    points: ScratchPoints, context: SearchContext, threads: int, dot: bool
) -> None:
    """Give the points the sketches that promise the fastest exact search, if any do."""
    samples, dimensions = len(points), points.dimensions
    if points.sparse or dimensions < 3 * WIDTHS[0] or samples**2 * dimensions < LEAST_OPERATIONS:
        return
    widest = fit_sketcher(points, context)
    queries = points.query(TRIAL_QUERIES, context, threads, dot)
    speedups = {
        width: speedup(points, widest.narrowed(width), queries, samples / EARLY_PASSES, dot)
        for width in WIDTHS
    }
    width = max(speedups, key=speedups.__getitem__)
    if speedups[width] >= LEAST_SPEEDUP:
        points.add_sketches(widest.narrowed(width), context.pool, threads)
        context.reporter.note(f"Sketches of {width} numbers rule most pairs out")


def speedup(
    points: ScratchPoints, sketcher: Sketcher, queries: Queries, pairs: float, dot: bool = False
) -> float:
    """What the bound should gain, if all that pass it are among so many `pairs` for each sample."""
    own, theirs = (
        np.vstack([sketcher.sketch(block) for block in points.rows.gather(rows, SMALL_BLOCK)])
        for rows in (queries.rows, points.draw(JUDGED_ROWS, seed=2))
    )
    passing = pairwise.passing_share(own, queries.floors, theirs, dot) * len(points) / pairs
    return 1 / (sketcher.width / points.dimensions + LONE_PAIR_COST * passing)


def _heaviest_columns(points: ScratchRows, drawn: Indices) -> Indices:
    if points.shape[1] <= COLUMNS:
        return np.arange(points.shape[1], dtype=np.int32)
    weights = np.zeros(points.shape[1])
    for block in points.gather(drawn, SMALL_BLOCK):
        if isinstance(block, csr_array):
            np.add.at(weights, block.indices, block.data**2)
        else:
            weights += np.einsum("ij,ij->j", block, block, dtype=np.float64)
    return heaviest(weights, COLUMNS)
