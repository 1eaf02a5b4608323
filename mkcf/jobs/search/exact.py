"""Exact neighbours among features: every pair of blocks of samples is one part."""

import math
from collections.abc import Iterator
from itertools import chain, combinations

import numpy as np

from mkcf.catalog import Links, Ranking
from mkcf.core.neighbors.forest import Sieve, best_links, sieve_memory
from mkcf.core.neighbors.lists import Found, Neighbors
from mkcf.core.neighbors.pairwise import Linking, compare
from mkcf.io.sources.protocol import Source
from mkcf.jobs.search import on_disk
from mkcf.jobs.search.base import Finds, Finished, Outcome, Search, SearchContext, Tick, Toolbox
from mkcf.jobs.search.points import (
    Known,
    ScratchPoints,
    comparing_memory,
    sketch_if_it_pays,
    sketching_memory,
)
from mkcf.memory import MIB
from mkcf.spans import length, round_up, spans

PART_OPERATIONS = 3e11  # ten seconds of a modest core
BLOCKS = 10  # aimed at, which makes 55 parts
LEAST_BLOCK, MOST_BLOCK = 1024, 2**15
LEAST_PANEL_BYTES, PANEL_BYTES = 2 * MIB, 16 * MIB
SEARCHING_BYTES = 16  # for each sample: its row, its floor, and its place in a crowd
FINISHING_BYTES = 64  # the same, with the forest, and blocks of lists or the sorting of links


def least_memory(source: Source) -> int:
    return SEARCHING_BYTES * source.shape[-2] + _thread_memory(source) + 2 * LEAST_PANEL_BYTES


def finishing_memory(samples: int) -> int:
    """The least room for what any search of features does after its parts."""
    return FINISHING_BYTES * samples + on_disk.ENTRY_BYTES * on_disk.LEAST_ENTRIES


class FeatureSearch(Search):
    """What the exact and the approximate search share."""

    _known: Known

    def __init__(self, points: ScratchPoints, context: SearchContext, ranking: Ranking) -> None:
        self._points, self._context, self._ranking = points, context, ranking
        self._samples = points.source.shape[-2]

    def close(self) -> None:
        del self._known

    def finish(self, layer: int, finished: Finished) -> Outcome:
        """Merge the lists, a block at a time, and keep them on disk."""
        context, points, shape = self._context, self._points, (self._samples, self._context.width)
        entries = on_disk.block_entries(
            context.room - FINISHING_BYTES * self._samples, self._samples
        )
        stored, largest = on_disk.ScratchLists(context.scratch, *shape, np.float32), 0.0
        blocks = on_disk.merge_by_blocks(
            finished(Found), shape, context.scratch, entries, context.pool
        )
        for rows, lists in blocks:
            self._take_note(rows, lists)
            points.crowds.share_out(lists, rows.start)
            stored.put(rows, lists)
            sizes = np.abs(lists.scores)
            largest = max(largest, float(sizes.max(initial=0, where=sizes < np.inf)))
        links = self._links(finished)
        if links is not None:
            largest = max(largest, -float(links.values.min(initial=0)))

        # Back in the features' own units, and in float64 if float32 cannot hold those.
        factor = points.unit**2
        fits = 2.0**-64 < factor < 2.0**64 and largest * factor < 1e38
        dtype = "float32" if fits else "float64"

        def read(rows: slice) -> Neighbors:
            indices, scores, diagonal = stored.take(rows)
            scores = scores.astype(dtype, copy=False)
            scores *= factor
            return Neighbors(indices, scores, diagonal.astype(dtype))

        if links is not None:
            links = links._replace(values=links.values.astype(dtype) * factor)
        return Outcome(self._ranking, read, links, held=SEARCHING_BYTES * self._samples)

    def _take_note(self, rows: slice, lists: Neighbors) -> None:
        """Sees each block of the merged lists."""

    def _links(self, finished: Finished) -> Links | None:
        if self._ranking.measure == "dot":
            return None
        copies = self._points.crowds.surplus(self._context.width)
        return best_links(self._samples, np.float32, chain(finished(Links), [copies]))


class ExactSearch(FeatureSearch):
    def __init__(self, points: ScratchPoints, context: SearchContext, ranking: Ranking) -> None:
        super().__init__(points, context, ranking)
        self._dot = ranking.measure == "dot"
        blocks = spans(len(points), _block_rows(len(points), points.rows.entries / len(points)))
        # Blocks meet themselves first, which gives every sample a floor.
        self._pairs = [*((block, block) for block in blocks), *combinations(blocks, 2)]
        self.work = [_pairs_in(a, b) for a, b in self._pairs]
        room, fixed = context.room - SEARCHING_BYTES * self._samples, _thread_memory(points.source)
        self.threads = max(1, min(context.pool.threads, room // (fixed + 2 * LEAST_PANEL_BYTES)))
        self._panel_bytes = min(PANEL_BYTES, (room // self.threads - fixed) // 2)
        # The lists are the same with sketches and without, so the budget may decide.
        sketching_threads = min(self.threads, room // sketching_memory(points.dimensions))
        if sketching_threads:
            sketch_if_it_pays(points, context, sketching_threads, self._dot)
        self._known = Known(points, context, self._dot)
        self._sieves: Toolbox[Sieve] = Toolbox()

    def run(self, part: int, tick: Tick) -> Finds:
        samples = self._points.samples
        if self._dot:
            yield from self._compare(part, None, tick)
            return
        with self._sieves.lend(lambda: Sieve.empty(samples, self._samples, np.float32)) as sieve:
            yield from self._compare(part, sieve, tick)
            a, b = (samples[block] for block in self._pairs[part])
            for span in spans(self._samples, 2**16):
                first, second, _ = links = sieve.forest.links(span)
                is_own = (a[0] <= first) & (first <= a[-1]) & (b[0] <= second) & (second <= b[-1])
                yield 0, links.take(is_own)

    def close(self) -> None:
        super().close()
        self._sieves.clear()

    def _compare(self, part: int, sieve: Sieve | None, tick: Tick) -> Iterator[tuple[int, Found]]:
        left, right = (
            self._points.panels(block, self._context.width, self._panel_bytes)
            for block in self._pairs[part]
        )
        for rows in left:
            a = self._known.panel(rows, is_sketched=True)
            for columns in (columns for columns in right if columns.start >= rows.start):
                b = a if columns == rows else self._known.panel(columns, is_sketched=True)
                compare(a, b, linking=sieve and Linking(sieve, rows.start, columns.start))
                if b is not a:
                    yield 0, self._known.learn(columns, b)
                del b
                tick(_pairs_in(rows, columns))
            yield 0, self._known.learn(rows, a)
            del a


def _pairs_in(a: slice, b: slice) -> float:
    return length(a) * length(b) / (2 if a == b else 1)


def _block_rows(samples: int, row_entries: float) -> int:
    most = min(MOST_BLOCK, int(math.sqrt(PART_OPERATIONS / (2 * row_entries + 100))))
    return min(most, round_up(-(-samples // BLOCKS), LEAST_BLOCK))


def _thread_memory(source: Source) -> int:
    """All but the two panels: their comparison, a forest, and finds being written."""
    return comparing_memory(source) + sieve_memory(source.shape[-2], np.float32) + MIB
