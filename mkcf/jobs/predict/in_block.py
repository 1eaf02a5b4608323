"""New samples' neighbours among the old, from a new x old block of a kernel or of distances.

A list of hits, as a search of new sequences among old ones writes it, is read as a sparse block.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.neighbors.lists import Found, Neighbors, lists_memory
from mkcf.core.neighbors.precomputed import (
    STRIP_ENTRIES,
    KernelScaling,
    Scoring,
    scan_tile,
    score_dtype,
)
from mkcf.core.voting import NEW_ROWS, Nearest
from mkcf.errors import InputError
from mkcf.io.dataset.labels import read_ids
from mkcf.io.dataset.loading import Dataset, assemble, opening
from mkcf.io.dataset.reader import Reader, Reading
from mkcf.io.formats.edges import EdgeList
from mkcf.io.ids import ABSENT, MATCHING_BYTES, Texts, locate, repeats
from mkcf.io.sources.protocol import Input, Triples
from mkcf.io.sources.row_blocks import SPARSE_ENTRIES, reading_memory, unchecked_blocks
from mkcf.io.specs import Spec
from mkcf.io.store.store import Store
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.scans import invalid_entry, require_valid
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.spans import length, spans, with_spans
from mkcf.types import Positions

_ENTRY_BYTES = 40  # for each entry of a block of rows, while it is scaled or renumbered
_COLUMN_BYTES = 20  # for each old sample: its number, its offset and its factor


class _Hits(EdgeList):
    """The edges between a new sample and an old one, with the new one as the row.

    `rows` and `columns` give the place in the block of each sample of `edges`, or ABSENT.
    """

    def __init__(
        self, edges: EdgeList, rows: Positions, columns: Positions, shape: tuple[int, int]
    ) -> None:
        self.origin, self.dtype, self.stored = edges.origin, edges.dtype, edges.stored
        self.shape = shape
        self._edges, self._rows, self._columns = edges, rows, columns

    def triples(self, entries: int) -> Iterator[Triples]:
        for firsts, seconds, values in self._edges.triples(entries):
            for new, old in ((firsts, seconds), (seconds, firsts)):
                rows, columns = self._rows[new], self._columns[old]
                is_hit = (rows != ABSENT) & (columns != ABSENT)
                yield rows[is_hit], columns[is_hit], values[is_hit]


class _HitsReader(Reader):
    """Turns each list of edges into a block. Here `--ids` lists only the new samples."""

    def __init__(self, options: ReadOptions, budget: Budget, stack: ExitStack, store: Store):
        super().__init__(replace(options, ids=None), budget, stack)
        self._store = store
        self._listed = (
            read_ids(options.ids, options.encoding, stack, budget) if options.ids else None
        )

    def read(self, spec: Spec, number: int) -> Reading:
        reading = super().read(spec, number)
        return replace(reading, inputs=[self._as_block(one) for one in reading.inputs])

    def _as_block(self, one: Input) -> Input:
        edges, ids, store = one.source, one.ids, self._store
        if not isinstance(edges, EdgeList) or ids is None:
            return one
        matching = store.id_block_memory() + MATCHING_BYTES * (store.samples + len(ids))
        self.remaining.grant(f"Matching the ids of {edges.origin}", matching)
        old_ids = store.all_ids()
        if len(repeats(old_ids)):
            raise InputError(
                f"Some ids of {store.path} repeat, so a hit cannot say which sample it means. "
                "Build it again with distinct --ids."
            )
        columns = locate(ids, old_ids)
        new_ids = self._listed.texts if self._listed else Texts(compress(ids, columns == ABSENT))
        rows = locate(ids, new_ids)
        for stranger in compress(ids, (rows == ABSENT) & (columns == ABSENT)):
            raise InputError(
                f"{edges.origin} has a hit of {stranger!r:.60}, which neither --ids nor "
                f"{store.path} has. Add it to the list or, to leave it out, use --keep-samples."
            )
        if not new_ids:
            raise InputError(
                f"{store.path} has every id of {edges.origin}, so no sample is new. Give the new "
                "ones ids of their own or, to label old ones again, list those with --ids."
            )
        if (columns == ABSENT).all():
            self.warnings.append(
                f"{edges.origin} has no id of {store.path}. Its first is {ids[0]!r:.60}, and the "
                f"store's is {old_ids[0]!r:.60}. Check that they are written alike."
            )
        self.notes.append(f"{edges.origin}: hits of {len(new_ids)} new samples")
        self.held += new_ids.nbytes + rows.nbytes + columns.nbytes
        hits = _Hits(edges, rows, columns, (len(new_ids), store.samples))
        return replace(one, source=hits, ids=new_ids, half=None)


@contextmanager
def open_hits(
    specs: Sequence[Spec], options: ReadOptions, budget: Budget, store: Store
) -> Iterator[Dataset]:
    """Lists of edges, as blocks between the ids that the store lacks and those that it has."""
    with ExitStack() as stack, opening(budget) as room:
        reader = _HitsReader(options, room, stack, store)
        yield assemble(reader, specs, options, are_blocks=True)


@dataclass(frozen=True)
class InBlock:
    """The best entries in each row of a new x old matrix, which has no diagonal to pass over."""

    new: Input
    store: Store
    ranking: int

    def least_memory(self, width: int) -> int:
        source, old = self.new.source, self.new.source.shape[-1]
        block = _ENTRY_BYTES * max(SPARSE_ENTRIES if source.is_sparse else STRIP_ENTRIES, old)
        lists = lists_memory(NEW_ROWS, width, np.float64)
        return reading_memory(source) + _COLUMN_BYTES * old + block + lists

    def run(self, context: SearchContext) -> Iterator[Nearest]:
        source, store, ranking = self.new.source, self.store, self.store.rankings[self.ranking]
        if source.is_sparse and ranking.kernel_scale == "centered":
            raise InputError(
                f"{store.path} was built with --kernel-scale centered, which needs a value for "
                f"every pair, but {source.origin} lists only some. Save it as a dense array."
            )
        old, dtype = source.shape[-1], score_dtype(source.dtype)
        samples = np.arange(old, dtype=np.int32)
        scoring = Scoring(dtype.type(ranking.sign), self.new.skips_missing, samples)
        fitted = store.ranking_fitted(self.ranking)
        scale = KernelScaling(**fitted) if ranking.kernel_scale != "none" else None
        memory = reading_memory(source) + context.room - self.least_memory(context.width)
        height = NEW_ROWS if source.is_sparse else min(NEW_ROWS, max(1, STRIP_ENTRIES // old))
        for rows, block in with_spans(unchecked_blocks(source, memory)):
            for span in spans(block.shape[0], height):
                piece, top = block[span], rows.start + span.start
                lists = Neighbors.empty(length(span), context.width, dtype)
                if isinstance(piece, csr_array):
                    places, columns = (axis.astype(np.int32) for axis in piece.tocoo().coords)
                    values = scale.apply_to_new(piece.data, columns) if scale else piece.data
                    found = require_valid(
                        scoring, source.origin, Found(top + places, columns, values)
                    )
                    lists.merge_new(found._replace(rows=found.rows - top))
                else:
                    values = scale.apply_to_new(piece) if scale else piece
                    place = scan_tile(values, scoring, lists, old, 0)  # as rows below the old ones
                    if place:
                        raise invalid_entry(source.origin, values[place], top + place[0], place[1])
                yield Nearest(_with_unit_length(lists) if scale else lists)


def _with_unit_length(lists: Neighbors) -> Neighbors:
    """Finish scaling a kernel to a unit diagonal, by dividing each row by its best score.

    The right divisor is the root of the new sample's own K_ii, which a block does not hold. By the
    Cauchy-Schwarz inequality, the best score is the least that it could be. A factor for a whole
    row changes neither its neighbours nor their weights.
    """
    best = lists.scores[:, :1]
    return lists._replace(scores=lists.scores / np.where(best > 0, best, 1))
