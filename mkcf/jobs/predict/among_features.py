"""New samples' neighbours among the old, from their features."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mkcf.core.features.batches import Centering, beside_batches
from mkcf.core.features.embedding import Embedding
from mkcf.core.neighbors.lists import NONE, Neighbors, lists_memory
from mkcf.core.neighbors.pairwise import Panel, compare, tile_side
from mkcf.core.voting import mean_over
from mkcf.io.ids import locate
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, reading_memory
from mkcf.io.store.store import Store
from mkcf.jobs.predict.batches import BATCH_ROWS, Batch, batches
from mkcf.jobs.predict.matching import take_features
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.features import warn_of_small_batches
from mkcf.jobs.search.points import ScratchPoints, pass_memory
from mkcf.jobs.views import batches_memory, block_memory, fit_centering, load_embedding, load_view
from mkcf.memory import MIB, release_freed_memory
from mkcf.types import Block, Labels

PANEL_BYTES = 4 * MIB


def features_memory(new_view: Input, store: Store, view: int, width: int) -> int:
    """The least room for `among_features`."""
    old_view = load_view(store, view)
    new, old = new_view.source, old_view.source
    searching = _reading_memory(new, old) + _thread_memory(new, old, width)
    return _centering_memory(new_view, old_view) + max(pass_memory(old), searching)


def among_features(
    new_view: Input,
    columns: NDArray[np.intp] | None,
    store: Store,
    view: int,
    dot: bool,
    context: SearchContext,
) -> Iterator[Batch]:
    """Exact neighbours, scored as the store's own were. The old points wait on disk."""
    new, old_view = new_view.source, load_view(store, view)
    source, stored = old_view.source, load_embedding(store, view)
    context = replace(context, room=context.room - _centering_memory(new_view, old_view))

    def new_blocks(memory: int) -> Iterator[Block]:
        blocks = _batches(new, memory, stored)
        return (block if columns is None else take_features(block, columns) for block in blocks)

    centering = _centering(new_view, old_view, stored, new_blocks(reading_memory(new)), context)
    if centering is None:
        old_view = replace(old_view, batches=None)
    stored = replace(stored, center=None) if dot else stored
    old, embedding = ScratchPoints(old_view, stored, context), replace(stored, centering=centering)
    panels = old.panels(slice(None), 1, PANEL_BYTES)
    residuals = None
    if embedding.axes is not None:
        blocks = _batches(source, reading_memory(source), embedding)
        residuals = np.concatenate([embedding.residuals(block) for block in blocks])
    release_freed_memory()

    @np.errstate(over="ignore", invalid="ignore")  # too far for float32 is no neighbour
    def search(rows: tuple[Block, Labels | None]) -> Batch:
        block = rows[0]
        lists = Neighbors.empty(block.shape[0], context.width, np.float32)
        a = Panel(np.full(block.shape[0], NONE, np.int32), embedding.embed(*rows), lists, dot)
        for span in panels:
            compare(a, Panel.closed(old.samples[span], old.rows[span], dot))
        lists.indices[~np.isfinite(lists.scores)] = NONE
        lists = lists._replace(scores=lists.scores.astype(np.float64) * embedding.unit**2)
        if residuals is None:
            return Batch(lists)
        above = embedding.residuals(block) - mean_over(lists, residuals)
        return Batch(lists, np.maximum(above, 0) ** 2)

    spare = context.room - _reading_memory(new, source)
    threads = max(1, min(context.pool.threads, spare // _thread_memory(new, source, context.width)))
    spare -= threads * _thread_memory(new, source, context.width)
    blocks = new_blocks(reading_memory(new) + max(0, spare))
    codes = new_view.batches.codes if new_view.batches else None
    return context.pool.map(search, beside_batches(blocks, codes), threads)


def _centering(
    new: Input, old: Input, embedding: Embedding, blocks: Iterator[Block], context: SearchContext
) -> Centering | None:
    """The means of the new samples' batches: the store's where it knows the name, else their own.

    None means that neither side is centred. A new sample then meets the old ones of its own batch.
    """
    origin, reporter, stored = new.source.origin, context.reporter, embedding.centering
    if not (stored and old.batches and new.batches):
        if stored:
            reporter.note(f"{origin}: no batch is centred. For a new batch, add --batch.")
        elif new.batches:
            reporter.warn(f"--batch has no effect on {origin}, as the store has no batches.")
        return None
    places = locate(new.batches.names, old.batches.names)
    means, unknown = stored.means[places], places < 0
    reporter.note(f"{origin}: the store knows {sum(~unknown)} of the {len(places)} batches by name")
    if unknown.any():
        own = fit_centering(embedding, blocks, new.batches, context.pool, 1)
        means[unknown] = own.means[unknown]
        sizes = np.bincount(new.batches.codes, minlength=len(places))
        warn_of_small_batches(new.source, sizes[unknown], reporter)
    return Centering(means, stored.target)


def _batches(source: Source, memory: int, embedding: Embedding) -> Iterator[Block]:
    """Fewer rows at a time where their points are dense and wide."""
    height = BATCH_ROWS if embedding.sparse else DENSE_ENTRIES // embedding.dimensions
    return batches(source, memory, max(1, min(height, BATCH_ROWS)))


def _centering_memory(new: Input, old: Input) -> int:
    """The store's means, and those of the new batches twice: as found by name, and as measured."""
    return batches_memory(old) + 2 * batches_memory(replace(old, batches=new.batches))


def _reading_memory(new: Source, old: Source) -> int:
    return reading_memory(new) + 24 * old.shape[-2] + 200 * new.shape[-1]


def _thread_memory(new: Source, old: Source, width: int) -> int:
    """A batch being embedded in either side's form; or its points, a panel and a Gram tile."""
    features = old.shape[-1]
    points = 12 * max(features, min(new.shape[-2] * features, DENSE_ENTRIES))
    comparing = 2 * PANEL_BYTES + 4 * BATCH_ROWS * tile_side(features) + 64 * features
    return points + max(block_memory(new), comparing) + 3 * lists_memory(BATCH_ROWS, width)
