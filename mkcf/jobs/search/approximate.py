"""Approximate neighbours among features: only samples in nearby cells are compared."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from mkcf.catalog import Links, Ranking
from mkcf.core.kmeans import nearest_center
from mkcf.core.neighbors.forest import Forest, Sieve, best_first
from mkcf.core.neighbors.ivf import (
    Cells,
    block_rows,
    cell_count,
    link_cells,
    margins,
    place_centers,
)
from mkcf.core.neighbors.lists import Neighbors
from mkcf.core.neighbors.pairwise import GATHERED_ENTRIES, WIDTHS, Linking, Panel, Sketcher, compare
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchRows
from mkcf.io.sources.protocol import Source
from mkcf.jobs.search.base import Finds, Finished, Outcome, SearchContext, Tick
from mkcf.jobs.search.exact import FINISHING_BYTES, FeatureSearch
from mkcf.jobs.search.points import (
    COLUMNS,
    SMALL_BLOCK,
    Known,
    Queries,
    ScratchPoints,
    comparing_memory,
    fit_sketcher,
    sketching_memory,
    speedup,
)
from mkcf.memory import MIB
from mkcf.spans import length, round_up, spans
from mkcf.types import Arrays, Indices, Mask, Singles

RECALL = 0.98
SAMPLE_RECALL = 0.987  # aimed at, since the sample's recall is a little off the true one
QUERIES = 400
MOST_VISITS = 128  # cells per sample, on average; this keeps the search sub-quadratic
LEAST_SAMPLES = 2000
LEAST_BANDS = 4
WIDEST = 2 * WIDTHS[-1]  # points that are wider, or sparse, are put into cells by their sketches
TRAINING_ROWS = 24  # for each cell
# Each panel reads most cells, so a large one is faster.
LEAST_PANEL_BYTES, MOST_PANEL_BYTES = 4 * MIB, 96 * MIB
PIECE_BYTES = 2 * MIB
# Groups that the lists leave apart are linked through one sample of each, and so many random ones.
BRIDGES, BRIDGING_ENTRIES = 2048, 2**18


def least_memory(source: Source) -> int:
    centers_being_moved, kmeans_blocks = 5, 8 * MIB
    training = (TRAINING_ROWS + centers_being_moved) * _center_memory(source) + kmeans_blocks
    searching = _thread_memory(source) + LEAST_PANEL_BYTES
    indexing = max(sketching_memory(source.shape[-1] + 1), training, searching)
    bridging = FINISHING_BYTES * source.shape[-2] + searching
    return max(_shared_memory(source) + indexing, bridging)


class ApproximateSearch(FeatureSearch):
    """Samples are stored cell by cell. Each band of them makes two parts.

    In the first, its samples meet the others of their own cell. In the second they go visiting.
    """

    def __init__(self, points: ScratchPoints, context: SearchContext, ranking: Ranking) -> None:
        super().__init__(points, context, ranking)
        source, width = points.source, context.width
        room = context.room - _shared_memory(source)
        fixed = _thread_memory(source)
        self.threads = max(1, min(context.pool.threads, room // (fixed + LEAST_PANEL_BYTES)))
        self._panel_bytes = min(MOST_PANEL_BYTES, room // self.threads - fixed)
        with context.reporter.stage(f"Indexing {source.origin}"):
            self.index = index = context.agree(self._make_index)
            if "axes" in index and not points.sketches:  # another process made the index
                sketcher = Sketcher(index["axes"], index["columns"])
                points.add_sketches(sketcher, context.pool, self.threads)
            sizes = np.bincount(index["homes"], minlength=len(index["centers"]))
            self._cells = Cells(index["centers"], sizes, float(index["reach"]), index["links"])
            by_cell = np.argsort(index["homes"], kind="stable").astype(np.int32)
            points.rearrange(by_cell, self._panel_bytes)
        self._known, self._ends = Known(points, context, dot=False), np.cumsum(sizes)
        self._pieces = [
            (cell, piece)
            for cell, ends in enumerate(pairwise([0, *self._ends.tolist()]))
            for piece in points.panels(slice(*ends), width, PIECE_BYTES)
        ]
        panels = self._panels(slice(None), MOST_PANEL_BYTES)
        bands = max(LEAST_BANDS, round_up(len(panels), 2))
        self._bands = spans(len(points), -(-len(points) // bands))
        rows = [float(length(band)) for band in self._bands]
        self.work = rows + [count * float(index["visits"]) for count in rows]

    def run(self, part: int, tick: Tick) -> Finds:
        visiting, number = divmod(part, len(self._bands))
        band = self._bands[number]
        if visiting:
            for rows in self._panels(band, self._panel_bytes):
                yield from self._visit(rows, tick)
            return
        for piece in (piece for _, piece in self._pieces if band.start <= piece.start < band.stop):
            panel = self._panel(piece)
            compare(panel, panel)
            yield 0, self._known.learn(piece, panel)
            tick(length(piece))

    def finish(self, layer: int, finished: Finished) -> Outcome:
        self._forest, self._right = Forest.empty(self._samples, np.float32), 0
        outcome = super().finish(layer, finished)
        recall = self._right / (len(self.index["queries"]) * self._context.width)
        if recall < RECALL:
            self._context.reporter.warn(
                f"{self._ranking.source}: the recall is only {recall:.3f}, as the data has too "
                "little structure for a faster search. --search exact finds every neighbour."
            )
        return replace(outcome, ranking=replace(self._ranking, recall=recall))

    def _take_note(self, rows: slice, lists: Neighbors) -> None:
        """A query's neighbour counts as right if it is as near as the last of the exact list."""
        queries, floors = self.index["queries"], self.index["floors"]
        is_here = (rows.start <= queries) & (queries < rows.stop)
        scores = lists.scores[queries[is_here] - rows.start]
        self._right += int(np.count_nonzero(scores >= floors[is_here, None]))
        self._forest.add(Links(*lists.found(np.arange(rows.start, rows.stop, dtype=np.int32))))

    def _links(self, finished: Finished) -> Links:
        """The forest of the lists, and of some pairs between the groups that they leave apart."""
        points, forest = self._points, self._forest
        del self._forest
        strays = np.flatnonzero(forest.is_root()[points.samples]).astype(np.int32)
        if len(strays) > 1:
            count = int(np.clip(BRIDGING_ENTRIES * len(points) // points.rows.entries, 1, BRIDGES))
            shared = points.draw(count, seed=4)
            for span in spans(len(strays), count):
                forest.add(self._bridges(np.union1d(strays[span], shared)))
        forest.add(points.crowds.surplus(self._context.width))
        links = forest.links()
        del forest
        return best_first(links)

    def _bridges(self, rows: Indices) -> Links:
        """The exact forest of a few rows."""
        numbers = np.arange(len(rows), dtype=np.int32)
        sieve = Sieve.empty(numbers, len(rows), np.float32)
        panel = Panel.closed(numbers, self._points.rows.take(rows))
        compare(panel, panel, linking=Linking(sieve, 0, 0))
        first, second, scores = sieve.forest.links()
        samples = self._points.samples[rows]
        return Links(samples[first], samples[second], scores)

    @property
    def _places(self) -> ScratchRows:
        """Where the samples lie among the cells."""
        return self._points.sketches or self._points.rows

    def _panel(self, rows: slice) -> Panel:
        """Samples in nearby cells are often too close for the bound of their sketches to pay."""
        return self._known.panel(rows, is_sketched=bool(self.index["bounded"]))

    def _panels(self, rows: slice, size: int) -> list[slice]:
        visit_bits = 3 * len(self._ends)  # one for each cell, and two copies of them
        return self._points.panels(rows, self._context.width, size, visit_bits // 8)

    def _visit(self, rows: slice, tick: Tick) -> Finds:
        index, width, step = self.index, self._context.width, block_rows(len(self._ends))
        # Whole blocks, wherever the panel ends, so that rounding picks the same visits.
        first, last = rows.start // step * step, min(round_up(rows.stop, step), len(self._points))
        visits = self._cells.visitors(map(self._with_homes, spans(last, step, first)), width)
        panel = self._panel(rows)
        is_visited = visits.any(axis=1)
        pieces = [(cell, piece) for cell, piece in self._pieces if is_visited[cell]]
        for cell, piece in pieces:
            bits = np.unpackbits(visits[cell])[rows.start - first : rows.stop - first]
            bits[max(0, piece.start - rows.start) : max(0, piece.stop - rows.start)] = 0
            guests = np.flatnonzero(bits.view(np.bool_))
            if len(guests):
                hosts = self._panel(piece)
                compare(panel, hosts, guests)
                yield 0, self._known.learn(piece, hosts)
            tick(length(rows) * float(index["visits"]) / len(pieces))
        yield 0, self._known.learn(rows, panel)

    def _with_homes(self, rows: slice) -> tuple[Singles, Indices]:
        homes = np.searchsorted(self._ends, np.arange(rows.start, rows.stop), "right")
        return np.asarray(self._places[rows]), homes.astype(np.int32)

    def _make_index(self) -> Arrays:
        """Place the centres, and find the least reach at which exact queries get their recall."""
        points, context, cells = self._points, self._context, cell_count(len(self._points))
        queries, sketcher = points.query(QUERIES, context, self.threads, dot=False), None
        if points.sparse or points.dimensions > WIDEST:
            sketcher = fit_sketcher(points, context)
            points.add_sketches(sketcher, context.pool, self.threads)
        training = np.asarray(self._places.take(points.draw(TRAINING_ROWS * cells, seed=3)))
        with Pool(self.threads) as pool:
            centers = place_centers(training, cells, np.random.default_rng(0), pool)
        blocks = self._places.spans(SMALL_BLOCK)
        homes = np.concatenate(
            [*context.pool.map(lambda rows: self._homes(rows, centers), blocks, self.threads)]
        )
        plan = self._plan_visits(queries, training, centers, homes)
        pairs = float(plan["visits"]) * len(points) / cells
        bounded = sketcher and not points.sparse and speedup(points, sketcher, queries, pairs) > 1
        return (sketcher._asdict() if sketcher else {}) | {
            **plan,
            "bounded": np.array(bool(bounded)),
            "centers": centers,
            "homes": homes,
            "queries": points.samples[queries.rows],
            "floors": queries.floors,
        }

    def _homes(self, rows: slice, centers: Singles) -> Indices:
        return nearest_center(np.asarray(self._places[rows]), centers)[0]

    def _plan_visits(
        self, queries: Queries, training: Singles, centers: Singles, homes: Indices
    ) -> Arrays:
        """The reach, the links, and about how many cells a sample then visits."""
        from_queries = margins(np.asarray(self._places.take(queries.rows)), centers)
        needed = []  # for each true pair to meet, in the one's cell or in the other's
        for row, others, own in zip(queries.rows, queries.neighbors, from_queries, strict=True):
            back = margins(np.asarray(self._places.take(others)), centers)
            needed.append(np.minimum(own[homes[others]], back[:, homes[row]]))
        affordable = np.quantile(from_queries, min(1, MOST_VISITS / len(centers)))

        def least_reach(met: Mask | bool) -> float:
            enough = np.quantile(np.where(met, 0, needed), SAMPLE_RECALL, method="higher")
            return float(min(enough, affordable))

        links = link_cells(training, centers, least_reach(False))
        own, theirs = homes[queries.rows, None], homes[queries.neighbors]
        reach = least_reach(links[own, theirs] | links[theirs, own])
        visits = (from_queries <= reach).sum() / len(queries.rows)
        return {"reach": np.array(reach), "links": links, "visits": np.array(visits)}


def _center_memory(source: Source) -> int:
    return 4 * min(source.shape[-1] + 1, WIDEST) * cell_count(source.shape[-2])


def _shared_memory(source: Source) -> int:
    """Each sample's cell, place and sorting; the centres, their links; and the sketches' axes."""
    samples, features = source.shape[-2:]
    axes = 8 * min(features + 1, COLUMNS) * WIDTHS[-1]
    links_being_made = 6 * cell_count(samples) ** 2
    return 32 * samples + _center_memory(source) + links_being_made + axes


def _thread_memory(source: Source) -> int:
    """All but the panel: a piece, gathered guests, their comparison, and finds being written."""
    guests = 4 * min(GATHERED_ENTRIES, 1024 * (source.shape[-1] + 1))
    return 3 * PIECE_BYTES + guests + comparing_memory(source)
