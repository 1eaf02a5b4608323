"""Fitting a view's embedding to its features, and reading one back from a store.

One pass surveys the columns and keeps a random sample of the rows on disk. The scale, the
principal axes and the correction of batches are all fitted to that sample, so that nothing here
grows with the number of rows.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.features import batches
from mkcf.core.features.embedding import (
    Donors,
    Embedding,
    damping,
    pca_memory,
    principal_axes,
    rows_with_gaps,
)
from mkcf.core.features.scaling import (
    COLUMN_BYTES,
    WIDE,
    Choice,
    Statistics,
    Tally,
    are_components,
    choose_scale,
    fit_scaling,
    is_embedding,
)
from mkcf.core.parallel import Pool
from mkcf.errors import InputError
from mkcf.io.ids import Groups
from mkcf.io.scratch import ScratchFile, ScratchRows
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, SPARSE_ENTRIES, reading_memory, row_blocks
from mkcf.io.store.store import Store, StoreWriter
from mkcf.jobs.runtime import Runtime
from mkcf.memory import release_freed_memory
from mkcf.options import BuildOptions
from mkcf.presets import PRESETS
from mkcf.progress import Reporter, abridged
from mkcf.result import dense
from mkcf.spans import spans, with_spans, within
from mkcf.types import Block, Floats, Indices, Labels, Mask, Singles

SAMPLE_ROWS = 10_000
FEW_ROWS = 2000  # of the sample, by which the scale is chosen
DONOR_ROWS, DONOR_ENTRIES = 1000, 2**20
EXTREME = 1e9  # times the usual magnitude of a row: no measurement, but a code such as 9.97e36
USUAL_POINT = 2.0**-40  # the smallest that an ordinary row may become, so that its square is exact
SPARSE_DENSITY = 0.05  # up to which an inverted index is faster than BLAS
SPARSE_PCA_DENSITY = 0.15  # up to which sparse products find the principal axes faster
COMPONENTS, COUNT_COMPONENTS = 50, 30
PCA_COLUMNS = 8192  # the most that the axes cover: those that vary most
# The mean cosine of two rows of counts, from which they are taken for cells and not for texts.
SHARED_PROFILE = 0.2
SMALL_BATCH = 20

Pieces: TypeAlias = Iterator[tuple[Block, Labels | None]]  # of rows, each with their batches


@dataclass(frozen=True)
class Survey:
    """What the first pass learns. Extreme rows have no part in the statistics or in `few_rows`."""

    statistics: Statistics
    sample: ScratchRows  # as the source has them
    sampled: Indices  # which rows those are
    magnitudes: Floats  # the largest in each of those rows
    largest_magnitude: float  # in any row
    scratch: ScratchFile  # that holds the sample

    @property
    def usual_magnitude(self) -> float:
        nonzero = self.magnitudes[self.magnitudes > 0]
        return float(np.median(nonzero)) if len(nonzero) else self.largest_magnitude or 1.0

    @property
    def is_usual(self) -> Mask:
        """Which rows of the sample are not extreme."""
        return self.magnitudes <= EXTREME * self.usual_magnitude

    def few_rows(self) -> Floats:
        """Random rows of the sample, few enough to hold dense."""
        count = max(1, min(SPARSE_ENTRIES // self.sample.shape[1], FEW_ROWS))
        chosen = np.sort(
            np.random.default_rng(0).permutation(np.flatnonzero(self.is_usual))[:count]
        )
        return dense(self.sample.take(chosen.astype(np.int32))).astype(np.float64, copy=False)


def fit_view(
    view: Input, options: BuildOptions, runtime: Runtime, room: int, writer: StoreWriter | None
) -> Embedding:
    """Fit the view's embedding. The writer gets that, and a copy of the features as they pass."""
    source, reporter = view.source, runtime.reporter
    spare = max(0, room - fitting_memory(view))
    threads = min(runtime.pool.threads, 1 + spare // (2 * block_memory(source)))
    # With threads, one reads a block while another copies the last, and a third surveys one more.
    reading = reading_memory(source) + spare - (2 * block_memory(source) if threads > 1 else 0)
    donors = _donors_if_needed(view, reading, reporter) if may_have_gaps(view) else None

    def read() -> Iterator[Block]:
        blocks = row_blocks(source, reading)
        return pool.prefetch(map(donors.fill, blocks) if donors else blocks)

    with (
        Pool(threads) as pool,
        ScratchFile(writer.path if writer else None) as scratch,
        reporter.stage(f"Reading {source.origin}"),
    ):
        blocks = writer.copy_features(source, read()) if writer and options.features else read()
        with closing(pool.prefetch(blocks)) as blocks:
            survey = _survey(view, blocks, scratch)
        if survey.largest_magnitude > EXTREME * survey.usual_magnitude:
            survey = _without_extreme_rows(survey, source, read(), reporter)
        release_freed_memory()
        rows = survey.few_rows()
        choice = choose_scale(survey.statistics, rows, options)
        about = {"embedding": is_embedding(survey.statistics, rows)}
        embedding = _scaled(source, survey, rows, choice, options)
        del rows
        embedding = _placed(embedding, view, survey, options, pool)
        if view.batches and has_batches(view):
            embedding = _corrected(embedding, source, view.batches, survey, reporter)
    reason = f"{choice.reason}, so " if choice.reason else ""
    reporter.note(f"{source.origin}: {reason}{embedding}")
    if writer:
        settings, arrays = embedding.saved()
        writer.add_view(view, settings | about, arrays)
    return replace(embedding, donors=donors)


def load_embedding(store: Store, view: int) -> Embedding:
    about = store.views[view]
    return Embedding.restored(about.features, about.settings, store.view_arrays(view))


def load_view(store: Store, view: int) -> Input:
    """A view's stored features, with the batches of their rows."""
    name, groups = store.views[view].name, store.batches()
    members = store.members(name)
    if groups and members is not None:
        groups = Groups(groups.codes[members], groups.names)
    return Input((name,), "features", store.features(view), batches=groups)


def has_batches(view: Input) -> bool:
    return view.batches is not None and len(view.batches.names) > 1


def pieces(
    blocks: Iterable[Block], embedding: Embedding, groups: Groups | None, most_rows: int = 2**31
) -> Pieces:
    """A view's rows with their batches, cut so that their points take no more room than a block."""
    step, top = max(1, DENSE_ENTRIES // 2 // embedding.dimensions), 0
    for block in blocks:
        will_swell = isinstance(block, csr_array) and not embedding.sparse
        for span in spans(block.shape[0], min(step, most_rows) if will_swell else most_rows):
            piece = block if span == slice(0, block.shape[0]) else block[span]
            yield piece, groups.codes[top : top + piece.shape[0]] if groups else None
            top += piece.shape[0]


# The survey


def _survey(view: Input, blocks: Iterable[Block], scratch: ScratchFile) -> Survey:
    source = view.source
    samples, features = source.shape[-2:]
    if view.batches:
        count = max(SAMPLE_ROWS, batches.ROWS_PER_BATCH * len(view.batches.names))
        sampled = draw_evenly(view.batches.codes, count)
    else:
        sampled = draw(samples, SAMPLE_ROWS)
    entries = source.stored if source.is_sparse else None
    tally, kept, largest = Tally.empty(features), [], 0.0
    for rows, block in with_spans(blocks):
        if not rows.start:
            sample = ScratchRows(scratch, (len(sampled), features), block.dtype, entries)
        magnitudes = tally.add(block)
        largest = max(largest, float(magnitudes.max()))
        if largest > 1e150:
            raise InputError(
                f"{source.origin} has values too large to square, as in row "
                f"{rows.start + magnitudes.argmax()} (counted from 0). Rescale them."
            )
        chosen = within(sampled, rows)
        sample.append(block if len(chosen) == block.shape[0] else block[chosen])
        kept.append(magnitudes[chosen])
    statistics = Statistics(tally, samples)
    return Survey(statistics, sample, sampled, np.concatenate(kept), largest, scratch)


def _without_extreme_rows(
    survey: Survey, source: Source, blocks: Iterable[Block], reporter: Reporter
) -> Survey:
    """The survey with its statistics taken again, from a second pass."""
    samples, features = source.shape[-2:]
    tally, extreme, first = Tally.empty(features), 0, samples
    for rows, block in with_spans(blocks):
        is_beyond = abs(block.astype(np.float64)) > EXTREME * survey.usual_magnitude
        is_extreme = is_beyond.sum(axis=1) > 0
        tally.add(block[np.flatnonzero(~is_extreme)])
        if is_extreme.any():
            extreme += int(is_extreme.sum())
            first = min(first, rows.start + int(is_extreme.argmax()))
    reporter.warn(
        f"{source.origin}: {extreme:,} of {samples:,} rows, first row {first} (counted from 0), "
        f"have values up to {survey.largest_magnitude:.3g} where {survey.usual_magnitude:.3g} is "
        "usual. They have no say in the scaling. If such values mark missing data, fill them in "
        "or remove them."
    )
    return replace(survey, statistics=Statistics(tally, samples - extreme))


def draw(samples: int, count: int, seed: int = 0) -> Indices:
    """Random row numbers, rising."""
    drawn = np.random.default_rng(seed).choice(samples, min(samples, count), replace=False)
    return np.sort(drawn).astype(np.int32)


def draw_evenly(codes: Labels, count: int) -> Indices:
    """About `count` random rows, rising. Each batch gives as many as the others, or all it has."""
    sizes = np.bincount(codes)
    rising = np.sort(sizes)
    # The small batches give all their rows, and the others share what is then still wanted.
    quota = np.max((count - np.cumsum(rising) + rising) / np.arange(len(sizes), 0, -1))
    rng, chances = np.random.default_rng(0), quota / np.maximum(sizes, 1)
    drawn = [
        span.start + np.flatnonzero(rng.random(len(codes[span])) < chances[codes[span]])
        for span in spans(len(codes), 2**16)
    ]
    return np.concatenate(drawn).astype(np.int32)


def draw_donors(source: Source, memory: int) -> tuple[Donors, int]:
    """From one pass, which also counts the rows that lack a value."""
    samples, features = source.shape[-2:]
    drawn = draw(samples, max(1, min(DONOR_ROWS, DONOR_ENTRIES // features)))
    rows, incomplete = [], 0
    for span, block in with_spans(row_blocks(source, memory)):
        rows.append(dense(block[within(drawn, span)]))
        incomplete += int(rows_with_gaps(block).sum())
    return Donors(np.concatenate(rows, dtype=np.float64)), incomplete


def may_have_gaps(view: Input) -> bool:
    return view.skips_missing and view.source.dtype.kind == "f"


def _donors_if_needed(view: Input, memory: int, reporter: Reporter) -> Donors | None:
    donors, incomplete = draw_donors(view.source, memory)
    if not incomplete:
        return None
    reporter.note(
        f"{view.source.origin}: {incomplete:,} rows lack some values. Each takes them from the row "
        "that is nearest in the values that it has, and is stored so."
    )
    return donors


# The scale and the principal axes


def _scaled(
    source: Source, survey: Survey, rows: Floats, choice: Choice, options: BuildOptions
) -> Embedding:
    """An embedding that only scales."""
    statistics = survey.statistics
    if choice.scale == "counts" and statistics.low.min() < 0:
        raise InputError(
            f"{source.origin} has negative values, so they are not counts. Use another --scale."
        )
    scaling = fit_scaling(choice.scale, statistics, rows, source.is_sparse)
    # A shift leaves Euclidean distances as they are, but not angles or dot products.
    needs_origin = choice.metric == "cosine" or PRESETS[options.preset].published_kernels
    is_shifted = "shift" in scaling.arrays and needs_origin
    sparse = statistics.density <= SPARSE_DENSITY and not is_shifted
    unit = 1.0
    if choice.metric == "euclidean" and choice.scale in ("none", "sqrt"):
        # A power of two above the largest value, unless that would make the usual rows underflow.
        largest = min(survey.largest_magnitude, survey.usual_magnitude / USUAL_POINT)
        unit = 2.0 ** math.frexp(math.sqrt(largest) if choice.scale == "sqrt" else largest)[1]
    return Embedding(scaling, choice.metric, source.shape[-1], sparse, unit)


def _placed(
    embedding: Embedding, view: Input, survey: Survey, options: BuildOptions, pool: Pool
) -> Embedding:
    """The embedding with principal axes where they suit, and otherwise with a centre if dense."""
    preset = PRESETS[options.preset]
    if not (preset.scaling or options.scale or options.metric or are_components(survey.statistics)):
        reduced = _reduced_if_suited(embedding, survey, pool)
        if reduced:
            return reduced
    if embedding.sparse and not has_batches(view):
        return embedding
    # The published kernels include dot products, so their correction is about the true origin.
    keeps_origin = preset.published_kernels and not embedding.unit_rows and has_batches(view)
    if has_batches(view) and embedding.features >= WIDE:
        # A correction would fill zeros in, and in many dimensions its own noise would part batches.
        columns = _varying_columns(survey.statistics)
        spherical = embedding.sparse and embedding.unit_rows
        embedding = replace(embedding, columns=columns, spherical=spherical)
        rows, center = _scaled_sample(embedding, survey, pool)
        embedding = _with_axes(embedding, rows, center, COMPONENTS, pool)
        return replace(embedding, center=center * (0 if keeps_origin else embedding.unit))
    embedding = replace(embedding, sparse=False)
    if keeps_origin:
        return embedding
    # Any point among the data takes an offset away, and one of their own values rounds nothing.
    head = embedding.scale(survey.few_rows()[:15])[0]
    return replace(embedding, center=np.sort(head, axis=0)[len(head) // 2])


def _reduced_if_suited(embedding: Embedding, survey: Survey, pool: Pool) -> Embedding | None:
    """Principal components suit wide dense rows and the counts of cells, but not those of words."""
    scale = embedding.scaling.scale
    is_counts = scale in ("sqrt", "log_counts")
    is_suited = scale == "log_counts" or (
        embedding.metric == "cosine" and embedding.features >= WIDE
    )
    if not is_suited or (embedding.sparse and not is_counts):
        return None
    variances, columns = survey.statistics.squared_deviations, _varying_columns(survey.statistics)
    if columns is not None and variances[columns].sum() < variances.sum() / 2:
        return None
    # Among shallow counts, a row's distance from the centre mostly tells its depth.
    embedding = replace(embedding, columns=columns, spherical=scale == "sqrt")
    rows, center = _scaled_sample(embedding, survey, pool)
    nonzero_share = np.mean(survey.magnitudes > 0)
    if scale == "sqrt" and center @ center < SHARED_PROFILE * nonzero_share**2:
        return None
    if is_counts:
        return _with_axes(embedding, rows, center, COUNT_COMPONENTS, pool)
    embedding = _with_axes(embedding, rows, center, COMPONENTS, pool)
    assert embedding.axes is not None
    return replace(embedding, damping=damping(rows.blocks(DENSE_ENTRIES), center, embedding.axes))


def _with_axes(
    embedding: Embedding, rows: ScratchRows, center: Floats, count: int, pool: Pool
) -> Embedding:
    axes = principal_axes(lambda: rows.blocks(DENSE_ENTRIES), center, count, pool)
    return replace(embedding, sparse=False, center=center, axes=axes)


def _varying_columns(statistics: Statistics) -> Indices | None:
    variances = statistics.squared_deviations
    return heaviest(variances, PCA_COLUMNS) if len(variances) > PCA_COLUMNS else None


def heaviest(weights: Floats, most: int) -> Indices:
    """The columns with the most weight, rising. Only if none has any is one without it taken."""
    used = np.flatnonzero(weights).astype(np.int32) if weights.any() else np.zeros(1, np.int32)
    return np.sort(used[np.argsort(-weights[used], kind="stable")[:most]])


def _scaled_sample(embedding: Embedding, survey: Survey, pool: Pool) -> tuple[ScratchRows, Floats]:
    """The survey's sample as the axes will see it, in the embedding's `unit`, and its mean."""
    sample = survey.sample
    is_usual = survey.is_usual | embedding.unit_rows
    features = embedding.features if embedding.columns is None else len(embedding.columns)
    sparse = survey.statistics.density <= SPARSE_PCA_DENSITY
    entries = sample.entries if sparse else None
    rows = ScratchRows(survey.scratch, (int(is_usual.sum()), features), np.float32, entries)

    def scale(span: slice) -> Block:
        block = csr_array(sample[span]) if sparse else sample[span]
        block = block if is_usual[span].all() else block[np.flatnonzero(is_usual[span])]
        scaled = embedding.select(embedding.scale(block)[0])
        scaled *= 1 / embedding.unit
        return scaled if sparse else dense(scaled)

    dense_spans = spans(len(sample), max(1, SPARSE_ENTRIES // embedding.features))
    cuts = sample.spans(SPARSE_ENTRIES) if sparse else dense_spans
    for scaled in pool.map(scale, cuts):
        rows.append(scaled)
    total = np.zeros(features)
    for block in rows.blocks(SPARSE_ENTRIES):
        total += block.astype(np.float64).sum(axis=0)
    return rows, total / len(rows)


# Batches


def _corrected(
    embedding: Embedding, source: Source, groups: Groups, survey: Survey, reporter: Reporter
) -> Embedding:
    """The embedding with a correction for `--batch`, fitted to the sample."""
    codes, count = groups.codes[survey.sampled], len(groups.names)
    chosen = draw_evenly(codes, batches.fitting_rows(count, embedding.dimensions))
    blocks = pieces(survey.sample.gather(chosen, SPARSE_ENTRIES), embedding, None)
    points: Singles = np.concatenate([embedding.embed(block) for block, _ in blocks])
    codes = embedding.without_zero_rows(points, codes[chosen])
    correction, is_alone = batches.fit_correction(points, codes, count)
    warn_of_batches(source, groups, np.ones(count, bool), is_alone, reporter)
    return replace(embedding, correction=correction)


def warn_of_batches(
    source: Source, groups: Groups, is_fitted: Mask, is_alone: Mask, reporter: Reporter
) -> None:
    """Name the fitted batches that are too small to be corrected well, or were not corrected."""
    sizes = np.bincount(groups.codes, minlength=len(groups.names)) * is_fitted
    small = np.count_nonzero((sizes > 0) & (sizes < SMALL_BATCH))
    if small:
        reporter.warn(
            f"{source.origin}: {small:,} of the batches have fewer than {SMALL_BATCH} samples, "
            "too few to tell a batch's own difference from that of its samples."
        )
    alone = [f"{name:.40}" for name in compress(groups.names, is_alone & (sizes > 0))]
    if alone:
        reporter.warn(
            f"{source.origin}: these batches show no group in common with another, so they stay "
            f"as they are: {abridged(alone)}."
        )


# Memory


def block_memory(source: Source) -> int:
    """Bytes that one thread needs to embed a block."""
    samples, features = source.shape[-2:]
    entries = max(features, min(samples * features, DENSE_ENTRIES))
    if source.is_sparse:
        # Its entries are copied with their indices, or one row at least is made dense.
        entries = max(min(features, DENSE_ENTRIES), 3 * min(source.stored, SPARSE_ENTRIES))
    fitted_columns = 16 * features
    return entries * (10 + source.dtype.itemsize) + fitted_columns


def held_memory(view: Input) -> int:
    """Bytes of the correction and of the donors, which a view's embedding holds while in use."""
    held = donors_memory(view.source) if may_have_gaps(view) else 0
    if view.batches:
        held += batches.correction_memory(len(view.batches.names), WIDE)
    return held


def donors_memory(source: Source) -> int:
    """Their rows in four forms, and a block being filled."""
    samples, features = source.shape[-2:]
    entries = max(features, min(min(samples, DONOR_ROWS) * features, DONOR_ENTRIES))
    return 32 * entries + 40 * features + block_memory(source)


def fitting_memory(view: Input) -> int:
    """The least room for `fit_view`: what it holds throughout, and the largest of its steps."""
    source = view.source
    samples, features = source.shape[-2:]
    steps = [
        reading_memory(source),
        34 * max(features, min(samples * features, SPARSE_ENTRIES)),  # choosing by `few_rows`
        pca_memory(min(features, PCA_COLUMNS), COMPONENTS) if features >= WIDE else 0,
    ]
    if view.batches:
        count = len(view.batches.names)
        steps.append(8 * samples + batches.fitting_memory(samples, count, min(features + 1, WIDE)))
    return COLUMN_BYTES * features + held_memory(view) + block_memory(source) + max(steps)
