"""Exact neighbours among features: every pair of blocks of samples is one part."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from mkcf.catalog import Ranking
from mkcf.core.features.embedding import Embedding
from mkcf.core.neighbors.lists import Found, Neighbors, lists_memory
from mkcf.core.neighbors.pairwise import Panel, compare
from mkcf.io.sources.protocol import Input, Source
from mkcf.jobs.search.base import Search, SearchContext, Tick
from mkcf.jobs.search.points import Known, ScratchPoints, comparing_memory, pass_memory
from mkcf.jobs.search.sketching import sketch_if_it_pays, sketching_memory
from mkcf.jobs.views import batches_memory
from mkcf.memory import MIB
from mkcf.spans import length, round_up, spans
from mkcf.types import Arrays

PART_OPERATIONS = 3e11  # ten seconds of a modest core
BLOCKS = 10  # aimed at, which makes 55 parts
LEAST_BLOCK, MOST_BLOCK = 1024, 2**15
LEAST_PANEL_BYTES, PANEL_BYTES = 2 * MIB, 16 * MIB


def least_memory(source: Source, width: int) -> int:
    searching = _shared_memory(source.shape[-2], width) + _thread_memory(source)
    return max(pass_memory(source), searching + 2 * LEAST_PANEL_BYTES)


class FeatureSearch(Search):
    """What the exact and the approximate search share."""

    _known: Known

    def __init__(
        self, features: Input, context: SearchContext, embedding: Embedding, dot: bool
    ) -> None:
        self._context = replace(context, room=context.room - batches_memory(features))
        self._unit = embedding.unit
        self._points = ScratchPoints(features, embedding, self._context)
        self._samples, self._surplus = features.source.shape[-2], self._points.surplus
        zero = self._points.zero_rows
        # Among plain coordinates, a lone row at the origin is a point like any other.
        if len(zero) == 1 and not (embedding.unit_rows or embedding.sparse):
            zero = zero[:0]
        self._zero_rows = zero if features.members is None else features.members[zero]
        if not dot:  # a search by dot product is followed by one by distance
            self._warn_of_degenerate_rows(features.source.origin)
        self.dtype = np.dtype(np.float32)
        mean = self._points.mean_sqeuclidean
        ranking = Ranking(features.names[0], "sqeuclidean", embedding.unit_rows, mean)
        self.rankings = (Ranking(features.names[0], "dot") if dot else ranking,)

    def close(self) -> None:
        del self._known, self._points

    def finish(self, layer: int, lists: Neighbors) -> tuple[Ranking, Neighbors]:
        """Back in the features' own units, and in float64 if float32 cannot hold those."""
        for span in spans(len(self._surplus.samples), 2**12):
            for array in (lists.indices, lists.scores):
                array[self._surplus.samples[span]] = array[self._surplus.stand_ins[span]]
        largest = max(float(lists.scores.max()), -float(lists.scores.min())) * self._unit**2
        dtype = "float32" if 2.0**-32 < self._unit < 2.0**32 and largest < 1e38 else "float64"
        scores = lists.scores.astype(dtype, copy=False)
        scores *= self._unit**2
        return self.rankings[0], Neighbors(lists.indices, scores, lists.diagonal.astype(dtype))

    def fitted(self, layer: int) -> Arrays:
        return {"zero_rows": self._zero_rows} if len(self._zero_rows) else {}

    def _warn_of_degenerate_rows(self, origin: str) -> None:
        warn, rows = self._context.reporter.warn, f"of {self._samples:,} rows"
        if zero := len(self._zero_rows):
            warn(
                f"{origin}: {zero:,} {rows} are all zero. If nothing was measured for them, "
                "leave them out with --keep-samples."
            )
        if crowded := self._points.crowded:
            warn(
                f"{origin}: {crowded:,} {rows} are identical to {self._context.width} others or "
                "more, so their only neighbours are their own copies."
            )


class ExactSearch(FeatureSearch):
    def __init__(
        self, features: Input, context: SearchContext, embedding: Embedding, dot: bool
    ) -> None:
        # A dot product, unlike a distance, changes with the origin.
        super().__init__(
            features, context, replace(embedding, center=None) if dot else embedding, dot
        )
        samples = len(self._points)
        blocks = spans(samples, _block_rows(samples, self._points.rows.entries / samples))
        # Blocks meet themselves first, which gives every sample a floor.
        self._pairs = [*((block, block) for block in blocks), *combinations(blocks, 2)]
        self.work = [_pairs_in(a, b) for a, b in self._pairs]
        room = self._context.room - _shared_memory(self._samples, context.width)
        fixed = _thread_memory(features.source)
        self.threads = max(1, min(context.pool.threads, room // (fixed + 2 * LEAST_PANEL_BYTES)))
        self._panel_bytes = min(PANEL_BYTES, (room // self.threads - fixed) // 2)
        # The lists are the same with sketches and without, so the budget may decide.
        if threads := min(self.threads, room // sketching_memory(embedding.dimensions)):
            sketch_if_it_pays(self._points, context, threads, dot)
        self._known = Known(self._samples, context.width, dot)

    def run(self, part: int, tick: Tick) -> Iterator[tuple[int, Found]]:
        left, right = (
            self._points.panels(block, self._context.width, self._panel_bytes)
            for block in self._pairs[part]
        )
        for rows in left:
            a = self._panel(rows)
            for columns in (columns for columns in right if columns.start >= rows.start):
                b = a if columns == rows else self._panel(columns)
                compare(a, b)
                if b is not a:
                    yield 0, self._known.learn(b)
                del b
                tick(_pairs_in(rows, columns))
            yield 0, self._known.learn(a)
            del a

    def _panel(self, rows: slice) -> Panel:
        points = self._points
        sketches = np.asarray(points.sketches[rows]) if points.sketches else None
        return self._known.panel(points.samples[rows], points.rows[rows], sketches)


def _pairs_in(a: slice, b: slice) -> float:
    return length(a) * length(b) / (2 if a == b else 1)


def _block_rows(samples: int, row_entries: float) -> int:
    most = min(MOST_BLOCK, int(math.sqrt(PART_OPERATIONS / (2 * row_entries + 100))))
    return min(most, round_up(-(-samples // BLOCKS), LEAST_BLOCK))


def _shared_memory(samples: int, width: int) -> int:
    return lists_memory(samples, width) + 8 * samples


def _thread_memory(source: Source) -> int:
    """All but the two panels: their comparison, and finds being written."""
    return comparing_memory(source) + MIB
