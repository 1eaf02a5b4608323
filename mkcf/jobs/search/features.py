"""The searches of one view of features: which to run, and what they cost."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mkcf.core.features.embedding import Embedding
from mkcf.core.features.scaling import COLUMN_BYTES, choose_scale, is_embedding
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.io.store.store import StoreWriter
from mkcf.jobs.runtime import Runtime
from mkcf.jobs.search.points import BOOKKEEPING
from mkcf.jobs.survey import Survey, survey_view
from mkcf.jobs.views import (
    Fitting,
    batches_memory,
    block_memory,
    embedding_memory,
    fit_centering,
    fit_embedding,
    has_batches,
)
from mkcf.memory import release_freed_memory
from mkcf.options import BuildOptions
from mkcf.progress import Reporter

SMALL_BATCH = 20


def fit_view(
    view: Input, options: BuildOptions, runtime: Runtime, room: int, writer: StoreWriter | None
) -> Embedding:
    """Fit the view's embedding. The writer gets that, and a copy of the features as they pass."""
    source, reporter = view.source, runtime.reporter
    spare = max(0, room - fitting_memory(view))
    threads = min(runtime.pool.threads, 1 + spare // (2 * block_memory(source)))
    next_block = block_memory(source) if threads > 1 else 0
    reading = reading_memory(source) + spare - next_block
    blocks = row_blocks(source, reading)
    if next_block:
        blocks = runtime.pool.prefetch(blocks)
    if writer and options.features:
        blocks = writer.copy_features(source, blocks)
    with (
        ScratchFile(writer.path if writer else None) as scratch,
        reporter.stage(f"Reading {source.origin}"),
    ):
        survey = survey_view(view, blocks, scratch, reading)
        release_freed_memory()
        choice = choose_scale(survey.statistics, survey.few_rows(), options)
        about = {"embedding": is_embedding(survey.statistics, survey.few_rows())}
        fitting = Fitting(runtime.pool, threads, scratch)
        embedding = fit_embedding(view, survey, choice, options, fitting)
        if view.batches and has_batches(view):
            blocks = row_blocks(source, reading_memory(source))
            centering = fit_centering(embedding, blocks, view.batches, runtime.pool, threads)
            embedding = replace(embedding, centering=centering)
            warn_of_small_batches(source, np.bincount(view.batches.codes), reporter)
    reason = f"{choice.reason}, so " if choice.reason else ""
    reporter.note(f"{source.origin}: {reason}{embedding}")
    _warn_of_extreme_rows(source, survey, reporter)
    if writer:
        settings, arrays = embedding.saved()
        writer.add_view(view, settings | about, arrays)
    return embedding


def fitting_memory(view: Input) -> int:
    """The least room for `fit_view`."""
    source = view.source
    survey = BOOKKEEPING * source.shape[-2] + COLUMN_BYTES * source.shape[-1]
    one_pass = reading_memory(source) + block_memory(source) + batches_memory(view)
    return survey + max(one_pass, embedding_memory(source))


def warn_of_small_batches(source: Source, sizes: NDArray[np.intp], reporter: Reporter) -> None:
    if small := np.count_nonzero((sizes > 0) & (sizes < SMALL_BATCH)):
        reporter.warn(
            f"{source.origin}: {small:,} of the batches have fewer than {SMALL_BATCH} samples. "
            "Centring so few also takes out what sets them apart."
        )


def _warn_of_extreme_rows(source: Source, survey: Survey, reporter: Reporter) -> None:
    samples = source.shape[-2]
    if len(extreme := survey.extreme_rows):
        reporter.warn(
            f"{source.origin}: {len(extreme):,} of {samples:,} rows, first row {extreme[0]} "
            f"(counted from 0), have values up to {survey.largest_magnitude:.3g} where "
            f"{survey.usual_magnitude:.3g} is usual. They have no say in the scaling. If such "
            "values mark missing data, fill them in or remove them."
        )
