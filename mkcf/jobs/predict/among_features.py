"""New samples' neighbours among the old, from their features."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mkcf.catalog import Ranking
from mkcf.core.features import batches
from mkcf.core.features.batches import Correction
from mkcf.core.features.embedding import Embedding
from mkcf.core.features.scaling import Scaling
from mkcf.core.neighbors.lists import NONE, Neighbors, lists_memory
from mkcf.core.neighbors.pairwise import Panel, compare, tile_side
from mkcf.core.voting import NEW_ROWS, Nearest, mean_over
from mkcf.io.ids import ABSENT, Groups, locate
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, reading_memory, row_blocks
from mkcf.io.store.store import Store
from mkcf.jobs import views
from mkcf.jobs.predict.matching import match_features, take_features
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.points import ScratchPoints, pass_memory
from mkcf.jobs.views import Pieces
from mkcf.memory import MIB, release_freed_memory
from mkcf.progress import Reporter
from mkcf.spans import with_spans, within
from mkcf.types import Block, Floats, Labels, Mask, Singles

PANEL_BYTES = 4 * MIB


class _Plan(NamedTuple):
    """In bytes."""

    least: int
    held: int  # the store's correction, that of the new batches, and donors from among the old rows
    reading: int
    thread: int


class AmongFeatures:
    """Exact neighbours, scored as the store's own were. The old points wait on disk."""

    def __init__(
        self, new: Input, store: Store, ranking: Ranking, by_file: bool, reporter: Reporter
    ) -> None:
        """`by_file` says that the new batches are files, and so have no labels."""
        self._new, self._store, self._by_file = new, store, by_file
        self._view = [view.name for view in store.views].index(ranking.source)
        self._dot = ranking.measure == "dot"
        self._columns = match_features(new, store, self._view, reporter)

    def least_memory(self, width: int) -> int:
        return self._plan(width).least

    def _plan(self, width: int) -> _Plan:
        view, old_view = self._new, views.load_view(self._store, self._view)
        new, old = view.source, old_view.source
        about, kept = self._store.views[self._view], self._store.points(self._view)
        # The most dimensions that a correction of the points can have.
        dimensions = kept.shape[-1] if kept else about.features + 1
        dimensions = 1 if about.settings["sparse_search"] else dimensions
        held = views.donors_memory(old) if views.may_have_gaps(view) else 0
        for groups in (old_view.batches, view.batches):
            held += batches.correction_memory(len(groups.names), dimensions) if groups else 0
        reading = reading_memory(new) + 24 * old.shape[-2] + 200 * new.shape[-1]
        # A thread has rows being embedded in either side's form; or a panel and a Gram tile.
        thread = 2 * PANEL_BYTES + 4 * NEW_ROWS * tile_side(about.features) + 64 * about.features
        thread = max(views.block_memory(new), thread) + 3 * lists_memory(NEW_ROWS, width)
        thread += 12 * max(about.features, min(new.shape[-2] * about.features, DENSE_ENTRIES))
        fitting = 0
        if view.batches:
            rows, count = new.shape[-2] + old.shape[-2], 1 + len(view.batches.names)
            fitting = 8 * new.shape[-2] + views.block_memory(new)
            fitting += batches.fitting_memory(rows, count, dimensions)
        least = held + max(pass_memory(old), reading + max(thread, fitting))
        return _Plan(least, held, reading, thread)

    def run(self, context: SearchContext) -> Iterator[Nearest]:
        new_view, store, dot, columns = self._new, self._store, self._dot, self._columns
        embedding, plan = views.load_embedding(store, self._view), self._plan(context.width)
        new, source = new_view.source, store.features(self._view)
        context = replace(context, room=context.room - plan.held)
        groups = _batches_to_correct(new_view, embedding, context.reporter)
        if dot:
            embedding = replace(embedding, center=None)
        old = _old_points(store, self._view, embedding, groups is not None, context)
        residuals = None
        if embedding.axes is not None and not dot:
            blocks = views.pieces(row_blocks(source, reading_memory(source)), embedding, None)
            residuals = np.concatenate([embedding.residuals(block) for block, _ in blocks])
        if views.may_have_gaps(new_view):
            donors, _ = views.draw_donors(source, reading_memory(source))
            embedding = replace(embedding, donors=donors)

        def read(memory: int = reading_memory(new)) -> Pieces:
            for block, codes in views.pieces(row_blocks(new, memory), embedding, groups, NEW_ROWS):
                yield block if columns is None else take_features(block, columns), codes

        new_batches = None
        if groups:
            has_labels = embedding.correction and not self._by_file
            stored = _labelled_batches(store) if has_labels else None
            new_batches = _NewBatches(groups, stored, embedding)
            new_batches.fit(new, read(), old, residuals, context.reporter)
        panels = old.panels(slice(None), 1, PANEL_BYTES)
        release_freed_memory()

        @np.errstate(over="ignore", invalid="ignore")  # too far for float32 is no neighbour
        def search(piece: tuple[Block, Labels | None]) -> Nearest:
            block, codes = piece
            points, allowance = embedding.embed(block), np.zeros(block.shape[0])
            if new_batches and codes is not None:
                new_batches.correct(np.asarray(points), codes)
                allowance = new_batches.excess[codes]
            lists = Neighbors.empty(block.shape[0], context.width, np.float32)
            asking = Panel(np.full(block.shape[0], NONE, np.int32), points, lists, dot)
            for span in panels:
                compare(asking, Panel.closed(old.samples[span], old.rows[span], dot))
            lists.indices[~np.isfinite(lists.scores)] = NONE
            lists = lists._replace(scores=lists.scores.astype(np.float64) * embedding.unit**2)
            if residuals is None:
                return Nearest(lists)
            above = embedding.residuals(block) - mean_over(lists, residuals) - allowance
            return Nearest(lists, np.maximum(above, 0) ** 2)

        spare = context.room - plan.reading
        threads = max(1, min(context.pool.threads, spare // plan.thread))
        reading = reading_memory(new) + max(0, spare - threads * plan.thread)
        return context.pool.map(search, read(reading), threads)


def _batches_to_correct(new: Input, embedding: Embedding, reporter: Reporter) -> Groups | None:
    """None means that neither side is corrected, so a new sample meets those of its own batch."""
    origin = new.source.origin
    if not new.batches and embedding.correction:
        reporter.note(f"{origin}: no batch is corrected. For a new batch, add --batch.")
    if new.batches and embedding.sparse:
        reporter.warn(
            f"--batch has no effect on {origin}, as the store was searched as sparse rows, which a "
            "correction would fill in. Build one store of both, with --stack and --batch."
        )
        return None
    return new.batches


def _labelled_batches(store: Store) -> Groups | None:
    """The store's batches, unless they are its files: a new file may have an old one's name."""
    groups, origins = store.batches(), store.origins()
    return None if groups and origins and set(groups.names) <= set(origins.names) else groups


def _old_points(
    store: Store, view: int, embedding: Embedding, is_corrected: bool, context: SearchContext
) -> ScratchPoints:
    """The store's own points where it keeps those that are wanted, and otherwise made again."""
    old, kept = views.load_view(store, view), store.points(view)
    if kept and (is_corrected or not embedding.correction):
        unchanged = Embedding(Scaling("none"), "euclidean", embedding.dimensions, sparse=False)
        return ScratchPoints(Input(old.names, "features", kept), unchanged, context)
    return ScratchPoints(old if is_corrected else replace(old, batches=None), embedding, context)


class _NewBatches:
    """The new samples' batches. Each is corrected as the store's of that name, or else afresh."""

    def __init__(self, groups: Groups, stored: Groups | None, embedding: Embedding) -> None:
        self._groups, self._embedding = groups, embedding
        # Each batch's number in the store's correction, and in the one fitted here, or else -1.
        self._stored = locate(groups.names, stored.names if stored else []).astype(np.int32)
        self._is_new: Mask = self._stored == ABSENT
        self._own = np.where(self._is_new, np.cumsum(self._is_new), -1).astype(np.int32)
        self._correction: Correction | None = None
        # How much farther than the old samples each batch lies off the principal axes.
        self.excess = np.zeros(len(groups.names))

    def fit(
        self,
        source: Source,
        new: Pieces,
        old: ScratchPoints,
        residuals: Floats | None,
        reporter: Reporter,
    ) -> None:
        """Correct the batches that the store lacks against a sample of the old points."""
        embedding, count = self._embedding, int(self._is_new.sum())
        known = len(self._is_new) - count
        reporter.note(
            f"{source.origin}: {known} of the {known + count} batches are the store's own"
        )
        if not count:
            return
        rows = batches.fitting_rows(1, embedding.dimensions) // 2
        drawn = views.draw_evenly(self._groups.codes, max(rows, batches.ROWS_PER_BATCH * count))
        drawn = drawn[self._is_new[self._groups.codes[drawn]]]
        codes = self._groups.codes[drawn]
        sample, off_axes = [np.asarray(old.rows.take(old.draw(rows, seed=0)))], []
        for span, block in with_spans(block for block, _ in new):
            chosen = block[within(drawn, span)]
            sample.append(np.asarray(embedding.embed(chosen)))
            if residuals is not None:
                off_axes.append(embedding.residuals(chosen))
        numbers = np.concatenate([np.zeros(len(sample[0]), np.int32), self._own[codes]])
        points = np.concatenate(sample)
        del sample
        numbers = embedding.without_zero_rows(points, numbers)
        self._correction, is_alone = batches.fit_correction(points, numbers, 1 + count, True)
        views.warn_of_batches(source, self._groups, self._is_new, is_alone[self._own], reporter)
        if residuals is not None:
            excess = np.concatenate(off_axes) - np.median(residuals)
            for code in np.unique(codes[~is_alone[self._own[codes]]]):
                self.excess[code] = max(0, np.median(excess[codes == code]))

    def correct(self, points: Singles, codes: Labels) -> None:
        embedding = self._embedding
        stages = (embedding.correction, self._stored), (self._correction, self._own)
        for correction, numbers in stages:
            if correction:
                correction.apply(points, embedding.without_zero_rows(points, numbers[codes]))
