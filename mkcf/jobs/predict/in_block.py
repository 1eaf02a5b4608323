"""New samples' neighbours among the old, from a new x old kernel or distance matrix."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.neighbors.kernel_scale import KernelScaling
from mkcf.core.neighbors.lists import NONE, Found, Neighbors, lists_memory
from mkcf.core.neighbors.precomputed import STRIP_ENTRIES, Scoring, scan_tile, score_dtype
from mkcf.errors import InputError
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import SPARSE_ENTRIES, reading_memory, unchecked_blocks
from mkcf.io.store.store import Store
from mkcf.jobs.predict.batches import BATCH_ROWS, Batch
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.scans import invalid_entry, require_valid
from mkcf.spans import spans

_ENTRY_BYTES = 40  # for each entry of a batch, while it is scaled or renumbered
_COLUMN_BYTES = 20  # for each old sample: its number, its offset and its factor


def scan_memory(new: Source, width: int) -> int:
    """The least room for `in_block`."""
    old = new.shape[-1]
    batch = _ENTRY_BYTES * max(SPARSE_ENTRIES if new.is_sparse else STRIP_ENTRIES, old)
    lists = lists_memory(BATCH_ROWS, width, np.float64)
    return reading_memory(new) + _COLUMN_BYTES * old + batch + lists


def in_block(new: Input, store: Store, number: int, context: SearchContext) -> Iterator[Batch]:
    """The best entries in each row of a new x old matrix, which has no diagonal to pass over."""
    source, ranking = new.source, store.rankings[number]
    old, dtype = source.shape[-1], score_dtype(source.dtype)
    samples = np.arange(old, dtype=np.int32)
    scoring = Scoring(dtype.type(ranking.sign), new.skips_missing, samples, False)
    scale = (
        KernelScaling(**store.ranking_fitted(number)) if ranking.kernel_scale != "none" else None
    )
    if source.is_sparse and ranking.kernel_scale == "centered":
        raise InputError(
            f"{store.path} was built with --kernel-scale centered, which needs a value for every "
            f"pair, but {source.origin} lists only some. Save it as a dense array."
        )
    memory = reading_memory(source) + context.room - scan_memory(source, context.width)
    height = BATCH_ROWS if source.is_sparse else min(BATCH_ROWS, max(1, STRIP_ENTRIES // old))
    top = 0
    for block in unchecked_blocks(source, memory):
        for span in spans(block.shape[0], height):
            rows = block[span]
            lists = Neighbors.empty(rows.shape[0], context.width, dtype)
            if isinstance(rows, csr_array):
                _scan_sparse(rows, top, source.origin, scoring, scale, lists)
            else:
                _scan_dense(rows, top, source.origin, scoring, scale, lists)
            top += rows.shape[0]
            yield Batch(_with_unit_length(lists) if scale else lists)


def _scan_dense(
    rows: NDArray[Any],
    top: int,
    origin: str,
    scoring: Scoring,
    scale: KernelScaling | None,
    lists: Neighbors,
) -> None:
    scaled = scale.apply_to_new(rows) if scale else rows
    if place := scan_tile(scaled, scoring, lists, rows.shape[1], 0):  # as rows below the old ones
        raise invalid_entry(origin, rows[place], top + place[0], place[1])


def _scan_sparse(
    rows: csr_array,
    top: int,
    origin: str,
    scoring: Scoring,
    scale: KernelScaling | None,
    lists: Neighbors,
) -> None:
    entries, height = rows.tocoo(), rows.shape[0]
    found = Found(top + entries.row.astype(np.int32), entries.col.astype(np.int32), entries.data)
    places, columns, scores = require_valid(scoring, origin, found)
    if scale:
        scores = (scores * scale.factors[columns]).astype(scores.dtype)
    # Numbered past the rows, no column is taken for a row's own.
    lists.merge(Found(places - top, columns + height, scores))
    lists.indices[lists.indices != NONE] -= height


def _with_unit_length(lists: Neighbors) -> Neighbors:
    """A block does not hold a new sample's own K_ii, so take the least that it could be.

    By the Cauchy-Schwarz inequality, its root is at least the best score. A factor for a whole row
    changes neither its neighbours nor their weights.
    """
    best = lists.scores[:, :1]
    return lists._replace(scores=lists.scores / np.where(best > 0, best, 1))
