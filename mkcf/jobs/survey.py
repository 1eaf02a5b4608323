"""The first pass over a view's features: their statistics, and a random sample of the rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mkcf.core.features.embedding import as_dense
from mkcf.core.features.scaling import Statistics, Tally
from mkcf.errors import InputError
from mkcf.io.scratch import ScratchFile, ScratchRows
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, SPARSE_ENTRIES, row_blocks
from mkcf.spans import spans
from mkcf.types import Block, Floats, Indices

SAMPLE_ROWS = 10_000
HEAD_ROWS = 15
EXTREME = 1e9  # times the usual magnitude of a row: no measurement, but a code such as 9.97e36


@dataclass(frozen=True)
class Survey:
    statistics: Statistics  # without the extreme rows
    sample: ScratchRows  # as the source has them
    sampled: Indices  # which rows those are
    head: Block  # the first few rows
    usual_magnitude: float  # the median, over the nonzero rows, of a row's largest magnitude
    largest_magnitude: float
    nonzero_share: float  # of the sample's rows
    extreme_rows: Indices

    def sample_blocks(self, dense: bool) -> Iterator[Block]:
        """The sample in small blocks, which stay small if they are to be made `dense`."""
        if not dense:
            return self.sample.blocks(SPARSE_ENTRIES)
        step = max(1, SPARSE_ENTRIES // self.sample.shape[1])
        return map(self.sample.__getitem__, spans(len(self.sample), step))

    def few_rows(self) -> Floats:
        """Random rows, few enough to hold dense. The scale is chosen by them."""
        count = max(1, min(len(self.sample), SPARSE_ENTRIES // self.sample.shape[1], 2000))
        usual = np.flatnonzero(~np.isin(self.sampled, self.extreme_rows))
        chosen = np.random.default_rng(0).permutation(usual)[:count]
        rows = self.sample.take(np.sort(chosen).astype(np.int32))
        return as_dense(rows).astype(np.float64, copy=False)


def survey_view(view: Input, blocks: Iterable[Block], scratch: ScratchFile, reading: int) -> Survey:
    """One pass over `blocks`. Extreme rows take a second, with `reading` bytes for it."""
    source = view.source
    samples, features = source.shape[-2:]
    sampled = _draw_sample(view)
    entries = source.stored if source.is_sparse else None
    tally, magnitudes, top = Tally.empty(features), np.empty(samples), 0
    for block in blocks:
        if not top:
            head = block[: max(1, min(HEAD_ROWS, DENSE_ENTRIES // features))].copy()
            sample = ScratchRows(scratch, (len(sampled), features), block.dtype, entries)
        bottom = top + block.shape[0]
        magnitudes[top:bottom] = tally.add(block)
        chosen = sampled[slice(*np.searchsorted(sampled, [top, bottom]))] - top
        sample.append(block if len(chosen) == block.shape[0] else block[chosen])
        top = bottom
    if (largest := magnitudes.max()) > 1e150:
        raise InputError(
            f"{source.origin} has values too large to square, as in row {magnitudes.argmax()} "
            "(counted from 0). Rescale them."
        )
    usual = float(np.median(magnitudes[magnitudes > 0])) if largest else 1.0
    extreme = magnitudes > EXTREME * usual
    if extreme.any():
        del tally
        tally, top = Tally.empty(features), 0
        for block in row_blocks(source, reading):
            tally.add(block[np.flatnonzero(~extreme[top : top + block.shape[0]])])
            top += block.shape[0]
    return Survey(
        tally.finish(samples - int(extreme.sum())),
        sample,
        sampled,
        head,
        usual,
        float(largest),
        nonzero_share=np.count_nonzero(magnitudes[sampled]) / len(sampled),
        extreme_rows=np.flatnonzero(extreme).astype(np.int32),
    )


def _draw_sample(view: Input) -> Indices:
    """Rising row numbers. Every batch gives as many as it can, so that none goes unseen."""
    order = np.random.default_rng(0).permutation(view.source.shape[-2]).astype(np.int32)
    if view.batches:
        order = order[np.argsort(view.batches.codes[order], kind="stable")]
        batches = view.batches.codes[order]
        turns = np.arange(len(order)) - np.searchsorted(batches, batches)
        order = order[np.argsort(turns, kind="stable")]
    return np.sort(order[:SAMPLE_ROWS])
