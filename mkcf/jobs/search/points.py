"""A view's points on disk, read back a panel at a time."""

import threading
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.features.batches import beside_batches
from mkcf.core.features.copies import count_crowded, find_surplus, hash_rows
from mkcf.core.features.embedding import Embedding
from mkcf.core.neighbors.inverted import index_memory
from mkcf.core.neighbors.lists import Found, Neighbors, lists_memory
from mkcf.core.neighbors.pairwise import Panel, compare, tile_side
from mkcf.core.neighbors.sketch import Sketcher
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchRows
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, reading_memory, row_blocks
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.views import SPARSE_DENSITY, block_memory, small_once_embedded
from mkcf.memory import MIB
from mkcf.types import Block, Indices, Labels, Mask, Points, Singles

PANEL_LISTS = 4  # a panel's lists, and what is found in them
SPARSE_ENTRY_BYTES = 32  # in a panel, with its inverted index and the making of that
FARTHEST = 2.0**50  # coordinates are clipped here, where float32 can still sum their squares
BOOKKEEPING = 48  # bytes a sample during a pass: its place on disk, its hash, and their sorting
SMALL_BLOCK = 2**18  # entries
QUERY_ENTRIES = 2**20  # of the queries that share a pass


def pass_memory(source: Source) -> int:
    """The least for one pass over a view's features: a block at work, and one being written."""
    return reading_memory(source) + 2 * block_memory(source) + BOOKKEEPING * source.shape[-2]


def comparing_memory(source: Source) -> int:
    """Bytes that comparing two panels takes beyond their stated size, for points of either form."""
    samples, features = source.shape[-2:]
    gram_tile, blas_buffers = 4 * min(samples, tile_side(features)) ** 2, 2 * MIB
    # Each panel may end with one whole row too many.
    long_rows = SPARSE_ENTRY_BYTES * min(2 * features, source.stored)
    return max(gram_tile + blas_buffers, index_memory(features)) + long_rows


def plan_pass(source: Source, room: int, threads: int) -> tuple[int, int]:
    """How many blocks to work on at once, and the bytes left for reading them."""
    spare = max(0, room - pass_memory(source))
    threads = max(1, min(threads, 1 + spare // block_memory(source)))
    return threads, reading_memory(source) + spare - (threads - 1) * block_memory(source)


class _Embedded(NamedTuple):
    points: Points
    hashes: NDArray[np.uint64]
    zero: Mask  # which rows were all zero
    squares: float  # the sum over all coordinates


class Queries(NamedTuple):
    """Some rows, and their exact neighbours among all the rows."""

    rows: Indices
    neighbors: Indices  # as rows
    floors: Singles  # the score of each one's last neighbour


class ScratchPoints:
    """Row i belongs to the sample `samples[i]`. Surplus copies of a point have no row."""

    def __init__(self, view: Input, embedding: Embedding, context: SearchContext) -> None:
        source = view.source
        count, self.dimensions = source.shape[-2], embedding.dimensions
        self.sparse, self._scratch = embedding.sparse, context.scratch
        self.sketches: ScratchRows | None = None
        # A hole in the file costs nothing, so there can be room for the worst case.
        nonzero = min(source.stored, int(2 * SPARSE_DENSITY * count * self.dimensions))
        entries, dtype = (nonzero + 2 * count, np.float64) if self.sparse else (None, np.float32)
        self.rows = ScratchRows(context.scratch, (count, self.dimensions), dtype, entries)
        self.samples = np.arange(count, dtype=np.int32)
        hashes = self._write(view, embedding, context)
        if context.keep_points and embedding.axes is not None:
            context.keep_points(self.rows)  # they are small, and slow to compute again
        self.crowded = count_crowded(np.delete(hashes, self.zero_rows), context.width)
        self.surplus = find_surplus(hashes, context.width)
        if len(self.surplus.samples):
            self.rearrange(np.delete(self.samples, self.surplus.samples), 4 * DENSE_ENTRIES)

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
        drawn = np.random.default_rng(seed).choice(len(self), min(count, len(self)), replace=False)
        return np.sort(drawn).astype(np.int32)

    def add_sketches(self, sketcher: Sketcher, pool: Pool, threads: int) -> None:
        self.sketches = ScratchRows(self._scratch, (len(self), sketcher.width), np.float32, None)
        blocks = self.rows.spans(SMALL_BLOCK, per_row=2 * sketcher.width)
        for sketches in pool.map(lambda rows: sketcher.sketch(self.rows[rows]), blocks, threads):
            self.sketches.append(sketches)

    def query(self, count: int, context: SearchContext, threads: int, dot: bool) -> Queries:
        """Search exactly for the neighbours of a few random rows."""
        drawn = self.draw(count, seed=0)
        known = Known(len(self), context.width, dot)

        def visit(asking: Indices, points: Points, rows: slice) -> None:
            numbers = np.arange(rows.start, rows.stop, dtype=np.int32)
            panel = known.panel(asking, points)
            compare(Panel.closed(numbers, self.rows[rows], dot), panel)
            known.learn(panel)

        waiting, entries = drawn, QUERY_ENTRIES // (8 if self.sparse else 1)
        for points in self.rows.gather(drawn, entries):
            asking, waiting = np.split(waiting, [points.shape[0]])
            blocks = self.rows.spans(2 * SMALL_BLOCK, per_row=8)
            context.pool.run(partial(visit, asking, points), blocks, threads)
        lists = known.lists(drawn)
        return Queries(drawn, lists.indices, lists.scores[:, -1])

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
            filled = np.diff(block.indptr) if isinstance(block, csr_array) else block.any(axis=1)
            values = points.data if isinstance(points, csr_array) else points.ravel()
            np.clip(values, -FARTHEST, FARTHEST, out=values)
            values += 0  # turns -0.0 into 0.0, so that equal rows have equal hashes
            squares = np.einsum("i,i->", values, values, dtype=np.float64)
            return _Embedded(points, hash_rows(points), filled == 0, float(squares))

        source, codes = view.source, view.batches.codes if view.batches else None
        threads, reading = plan_pass(source, context.room, context.pool.threads)
        blocks = beside_batches(small_once_embedded(row_blocks(source, reading), embedding), codes)
        hashes, zero, total, squares = [], [], np.zeros(self.dimensions), 0.0
        with context.reporter.stage(f"Scaling {source.origin}", len(self)) as advance:
            for embedded in context.pool.map(embed, blocks, threads):
                self.rows.append(embedded.points)
                hashes.append(embedded.hashes)
                zero.append(embedded.zero)
                total += embedded.points.sum(axis=0, dtype=np.float64)
                squares += embedded.squares
                advance(len(embedded.hashes))
        self.zero_rows = np.flatnonzero(np.concatenate(zero)).astype(np.int32)
        spread = max(0.0, squares / len(self) - float(total @ total) / len(self) ** 2)
        # Rounded, so that it does not depend on how the sums were split.
        self.mean_sqeuclidean = float(np.float32(2 * spread)) * embedding.unit**2
        return np.concatenate(hashes)


class Known:
    """The best that this process has found so far. It lets later parts pass over most pairs."""

    def __init__(self, samples: int, width: int, dot: bool = False) -> None:
        self._lists, self._dot = Neighbors.empty(samples, width, np.float32), dot
        self._lock = threading.Lock()

    def panel(self, samples: Indices, points: Points, sketches: Singles | None = None) -> Panel:
        with self._lock:
            floors = self._lists.scores[samples, -1]
        lists = Neighbors.above(floors, self._lists.scores.shape[1])
        return Panel(samples, points, lists, self._dot, sketches)

    def lists(self, samples: Indices) -> Neighbors:
        return self._lists.take(samples)

    def learn(self, panel: Panel) -> Found:
        found = panel.found()
        with self._lock:
            self._lists.merge(found)
        return found
