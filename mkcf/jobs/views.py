"""Fitting a view's embedding to its features, and reading one back from a store."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.features.batches import Centering, beside_batches, centering_memory
from mkcf.core.features.embedding import Embedding, as_dense
from mkcf.core.features.pca import damping, pca_memory, principal_axes
from mkcf.core.features.scaling import WIDE, AnyScale, Choice, Statistics, fit_scaling
from mkcf.core.parallel import Pool
from mkcf.errors import InputError
from mkcf.io.ids import Groups
from mkcf.io.scratch import ScratchFile, ScratchRows
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, SPARSE_ENTRIES
from mkcf.io.store.store import Store
from mkcf.jobs.survey import Survey
from mkcf.options import BuildOptions
from mkcf.presets import PRESETS
from mkcf.spans import spans
from mkcf.types import Block, Floats, Indices, Labels, Singles

SPARSE_DENSITY = 0.05  # up to which an inverted index is faster than BLAS
SPARSE_PCA_DENSITY = 0.15  # up to which sparse products find the principal axes faster
COMPONENTS, COUNT_COMPONENTS = 50, 30
PCA_COLUMNS = 8192  # the most that the axes cover: those that vary most
# The mean cosine of two rows of counts, from which they are taken for cells and not for texts.
SHARED_PROFILE = 0.2
USUAL_POINT = 2.0**-40  # the smallest that an ordinary row may become, so that its square is exact


def load_embedding(store: Store, view: int) -> Embedding:
    about = store.views[view]
    return Embedding.restored(about.features, about.settings, store.view_arrays(view))


def load_view(store: Store, view: int) -> Input:
    """A view's stored features, with the batches of their rows."""
    name, batches = store.views[view].name, store.batches()
    if batches and (members := store.members(name)) is not None:
        batches = Groups(batches.codes[members], batches.names)
    return Input((name,), "features", store.features(view), batches=batches)


def has_batches(view: Input) -> bool:
    return view.batches is not None and len(view.batches.names) > 1


def batches_memory(view: Input) -> int:
    """Bytes for the means of the batches. A view that would be searched sparse is narrowed."""
    source = view.source
    dimensions = min(source.shape[-1], PCA_COLUMNS) if stays_sparse(source) else source.shape[-1]
    return centering_memory(len(view.batches.names), dimensions + 1) if view.batches else 0


def stays_sparse(source: Source) -> bool:
    """Whether it is known, before any reading, that wide dense points will not be needed."""
    return source.is_sparse and source.stored <= SPARSE_DENSITY * math.prod(source.shape)


def block_memory(source: Source) -> int:
    """Bytes that one thread needs to embed a block."""
    samples, features = source.shape[-2:]
    entries = max(features, min(samples * features, DENSE_ENTRIES))
    if source.is_sparse:
        # Its entries are copied with their indices, or one row at least is made dense.
        entries = max(min(features, DENSE_ENTRIES), 3 * min(source.stored, SPARSE_ENTRIES))
    fitted_columns = 16 * features
    return entries * (10 + source.dtype.itemsize) + fitted_columns


def embedding_memory(source: Source) -> int:
    """Bytes that `fit_embedding` needs on one thread, beside the survey."""
    features = source.shape[-1]
    sorted_ranges = 34 * features
    axes = pca_memory(min(features, PCA_COLUMNS), COMPONENTS) if features > COMPONENTS else 0
    return max(sorted_ranges, axes) + block_memory(source)


@dataclass(frozen=True)
class Fitting:
    """The threads and the scratch file that fitting an embedding may use."""

    pool: Pool
    threads: int
    scratch: ScratchFile


def fit_embedding(
    view: Input, survey: Survey, choice: Choice, options: BuildOptions, fitting: Fitting
) -> Embedding:
    """Choose and fit the scaling and the principal components, by the rules in docs/defaults.md."""
    source, preset, statistics = view.source, PRESETS[options.preset], survey.statistics
    scale, metric, _ = choice
    if scale == "counts" and statistics.low.min() < 0:
        raise InputError(
            f"{source.origin} has negative values, so they are not counts. Use another --scale."
        )
    scaling = fit_scaling(scale, statistics, survey.few_rows(), source.is_sparse)
    # A shift leaves Euclidean distances as they are, but not angles.
    shifted = "shift" in scaling.arrays and (metric == "cosine" or preset.published_kernels)
    sparse = statistics.density <= SPARSE_DENSITY and not shifted
    unit = _unit(survey, scale) if metric == "euclidean" and scale in ("none", "sqrt") else 1.0
    embedding = Embedding(scaling, metric, source.shape[-1], sparse, unit)
    unasked = not (preset.scaling or options.scale or options.metric)
    if unasked and (reduced := _reduced_if_suited(embedding, survey, fitting)):
        return reduced
    if sparse and not has_batches(view):
        return embedding
    # Centring would fill the zeros in, so sparse rows with batches are narrowed or made dense.
    if sparse and embedding.unit_rows and embedding.features >= WIDE:
        narrowed = _narrowed(embedding, survey, spherical=True)
        return _with_axes(narrowed, *_scaled_sample(narrowed, survey, fitting), COMPONENTS, fitting)
    if sparse and embedding.features > PCA_COLUMNS:
        raise InputError(
            f"{source.origin} is too wide and sparse for --batch under the Euclidean metric. "
            "Add --metric cosine, or leave --batch out."
        )
    embedding = replace(embedding, sparse=False)
    # Any point among the data takes an offset away, and one of their own values rounds nothing.
    head = embedding.scale(as_dense(survey.head))[0]
    return replace(embedding, center=np.sort(head, axis=0)[len(head) // 2])


def fit_centering(
    embedding: Embedding, blocks: Iterable[Block], batches: Groups, pool: Pool, threads: int
) -> Centering:
    """The means of the batches, from one pass over all the rows."""

    def embed(rows: tuple[Block, Labels | None]) -> tuple[Singles, Labels]:
        points, codes = np.asarray(embedding.embed(rows[0])), np.asarray(rows[1])
        directed = points[:, -1] == 0 if embedding.unit_rows else slice(None)  # not zero rows
        return points[directed], codes[directed]

    pieces = beside_batches(small_once_embedded(blocks, embedding), batches.codes)
    return Centering.fit(pool.map(embed, pieces, threads), len(batches.names), embedding.dimensions)


def small_once_embedded(blocks: Iterable[Block], embedding: Embedding) -> Iterator[Block]:
    """Cut down the sparse blocks whose dense points would be much larger."""
    step = max(1, DENSE_ENTRIES // 2 // embedding.dimensions)
    for block in blocks:
        if embedding.sparse or not isinstance(block, csr_array) or block.shape[0] <= step:
            yield block
        else:
            yield from (block[span] for span in spans(block.shape[0], step))


def _unit(survey: Survey, scale: AnyScale) -> float:
    """A power of two above the largest value, unless that would make the usual rows underflow."""
    largest = min(survey.largest_magnitude, survey.usual_magnitude / USUAL_POINT)
    return 2.0 ** math.frexp(math.sqrt(largest) if scale == "sqrt" else largest)[1]


def _reduced_if_suited(embedding: Embedding, survey: Survey, fitting: Fitting) -> Embedding | None:
    """Principal components suit wide dense rows and the counts of cells, but not those of words."""
    counts = embedding.scaling.scale == "sqrt"
    if embedding.metric != "cosine" or embedding.features < WIDE or embedding.sparse > counts:
        return None
    embedding = _narrowed(embedding, survey, spherical=counts)
    variances, columns = survey.statistics.squared_deviations, embedding.columns
    if columns is not None and variances[columns].sum() < variances.sum() / 2:
        return None
    rows, center = _scaled_sample(embedding, survey, fitting)
    if counts and center @ center < SHARED_PROFILE * survey.nonzero_share**2:
        return None
    if counts:
        return _with_axes(embedding, rows, center, COUNT_COMPONENTS, fitting)
    embedding = _with_axes(embedding, rows, center, COMPONENTS, fitting)
    assert embedding.axes is not None
    return replace(embedding, damping=damping(rows.blocks(DENSE_ENTRIES), center, embedding.axes))


def _narrowed(embedding: Embedding, survey: Survey, spherical: bool) -> Embedding:
    columns = _varying_columns(survey.statistics)
    return replace(embedding, sparse=False, columns=columns, spherical=spherical)


def _with_axes(
    embedding: Embedding, rows: ScratchRows, center: Floats, count: int, fitting: Fitting
) -> Embedding:
    axes = principal_axes(
        lambda: rows.blocks(DENSE_ENTRIES), center, count, fitting.pool, fitting.threads
    )
    return replace(embedding, center=center, axes=axes)


def _varying_columns(statistics: Statistics) -> Indices | None:
    variances = statistics.squared_deviations
    if len(variances) <= PCA_COLUMNS:
        return None
    varying = np.flatnonzero(variances).astype(np.int32)
    if not len(varying):
        return np.zeros(1, np.int32)
    return np.sort(varying[np.argsort(-variances[varying], kind="stable")[:PCA_COLUMNS]])


def _scaled_sample(
    embedding: Embedding, survey: Survey, fitting: Fitting
) -> tuple[ScratchRows, Floats]:
    """The survey's sample as the axes will see it, and its mean."""
    features = embedding.features if embedding.columns is None else len(embedding.columns)
    sparse = survey.statistics.density <= SPARSE_PCA_DENSITY
    entries = survey.sample.entries if sparse else None
    rows = ScratchRows(fitting.scratch, (len(survey.sample), features), np.float32, entries)

    def scale(block: Block) -> Block:
        scaled = embedding.select(embedding.scale(csr_array(block) if sparse else block)[0])
        return scaled if sparse else as_dense(scaled)

    for scaled in fitting.pool.map(scale, survey.sample_blocks(dense=not sparse), fitting.threads):
        rows.append(scaled)
    total = np.zeros(features)
    for block in rows.blocks(SPARSE_ENTRIES):
        total += block.astype(np.float64).sum(axis=0)
    return rows, total / len(rows)
