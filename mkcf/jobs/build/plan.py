"""Which searches a build runs and what they cost, worked out before it reads anything in bulk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from operator import not_
from pathlib import Path

from mkcf.catalog import Ranking
from mkcf.core.features.embedding import Embedding
from mkcf.errors import InputError
from mkcf.io.dataset.loading import Dataset
from mkcf.io.sources.protocol import Input, Source
from mkcf.io.specs import Spec
from mkcf.jobs.build import write_kernels
from mkcf.jobs.runtime import Runtime
from mkcf.jobs.search import approximate, exact, precomputed
from mkcf.jobs.search.base import Opener, Search, SearchContext
from mkcf.jobs.search.points import ScratchPoints, pass_memory
from mkcf.jobs.views import fitting_memory, held_memory
from mkcf.memory import format_size
from mkcf.options import BuildOptions, ReadOptions, Share
from mkcf.presets import PRESETS
from mkcf.progress import Reporter, abridged, format_duration

# One modest core, for the opening estimate.
BYTES_PER_SECOND = 0.5e9
SLOW_SECONDS = 60
OPERATIONS_PER_SECOND = 50e9  # of one modest core
QUICK_OPERATIONS = 1e12  # up to which `--search auto` is exact


@dataclass(frozen=True)
class BuildRequest:
    inputs: Sequence[Spec]
    output: Path
    read: ReadOptions
    options: BuildOptions
    command: str  # that asks for the whole build
    force: bool = False
    dry_run: bool = False
    share: Share | None = None
    scheduler: str | None = None


@dataclass(frozen=True)
class BuildPlan:
    width: int
    room: int
    searched: tuple[bool, ...]  # for each input; features beside kernels are only kept
    seconds: tuple[float, ...]  # for each input, on one core


def plan_build(dataset: Dataset, options: BuildOptions, runtime: Runtime) -> BuildPlan:
    """Refuse a build that cannot fit; otherwise say what it will read and cost."""
    samples, reporter = dataset.samples, runtime.reporter
    if not 2 <= samples < 2**31:
        origin = dataset.inputs[0].source.origin
        raise InputError(f"{origin} has {samples} samples; mkcf takes from 2 to 2^31 - 1.")
    batches = len(dataset.batches.names) if dataset.batches else 0
    if batches > max(2, samples // 2):
        raise InputError(
            f"--batch gives {batches} batches for {samples} samples, and centring them would "
            "leave nothing to cluster. Give labels that many samples share."
        )
    width = options.neighbors or PRESETS[options.preset].neighbors
    if width >= samples:
        reporter.note(f"Keeping {samples - 1} neighbours, not {width}: there are {samples} samples")
        width = samples - 1
    precomputed_given = any(one.role != "features" for one in dataset.inputs)
    search_all = options.with_features or not precomputed_given
    searched = tuple(search_all or one.role != "features" for one in dataset.inputs)
    inputs = list(zip(dataset.inputs, searched, strict=True))
    least = max(_least_memory(one, search, samples, width, options) for one, search in inputs)
    budget = runtime.budget.less(dataset.held)
    room = budget.grant("This build", least)
    seconds = tuple(_seconds(one, search, options) for one, search in inputs)

    wall = sum(seconds) / runtime.pool.threads
    reporter.note(
        f"Reading {format_size(sum(map(_size, dataset.inputs)))} to keep {width} neighbours of "
        f"{samples:,} samples: {format_duration(wall)} on {runtime.pool.threads} "
        f"thread{'s' * (runtime.pool.threads > 1)}, in {format_size(budget.reserved + least)} "
        f"to {format_size(budget.reserved + room)} of memory"
    )
    _warn_of_idle_options(dataset, searched, options, reporter)
    slow = list(compress(dataset.inputs, searched)) if wall > SLOW_SECONDS else []
    if any(one.role != "features" and not (one.half or one.source.is_sparse) for one in slow):
        reporter.note("If the matrices are symmetric, --layout upper reads only half of each")
    if options.search == "exact" and any(one.role == "features" for one in slow):
        reporter.note("--search approx would be much faster, and reports how much it misses")
    return BuildPlan(width, room, searched, seconds)


def _warn_of_idle_options(
    dataset: Dataset, searched: Sequence[bool], options: BuildOptions, reporter: Reporter
) -> None:
    """Name each option that does nothing to the inputs that are searched."""
    roles = {one.role for one in compress(dataset.inputs, searched)}
    has_pairs, searches_features = roles != {"features"}, "features" in roles
    unused = [one.source.origin for one in compress(dataset.inputs, map(not_, searched))]
    if unused:
        reporter.warn(
            f"The features in {abridged(unused)} are kept for the NMF methods, but get no kernels, "
            "as kernels are given. Add --with-features to use both."
        )
    if options.with_features and not (has_pairs and searches_features):
        reporter.warn("--with-features has no effect, unless kernels and features come together.")
    if dataset.batches and len(dataset.batches.names) == 1:
        reporter.warn("--batch has no effect, as all the samples are in one batch.")
    elif dataset.batches and has_pairs:
        reporter.warn("--batch corrects features only. Kernels and distances are used as they are.")
    if not searches_features:
        idle = "has no effect: it is for features, and only kernels or distances are searched."
        if options.scale:
            advice = " To rescale a kernel, use --kernel-scale." if "kernel" in roles else ""
            reporter.warn(f"--scale {idle}{advice}")
        if options.metric:
            reporter.warn(f"--metric {idle}")
        if options.search == "approx":
            reporter.warn(f"--search approx {idle}")
    if "kernel" not in roles and options.kernel_scale not in (None, "none"):
        reporter.warn("--kernel-scale has no effect: no input is a kernel.")


def _least_memory(
    one: Input, searched: bool, samples: int, width: int, options: BuildOptions
) -> int:
    """The least room for the largest of an input's stages."""
    source, writing = one.source, write_kernels.least_memory(samples)
    if one.role != "features":
        return precomputed.least_memory(one, width, options, writing)
    fitting = fitting_memory(one) + write_kernels.WRITING
    if not searched:
        return fitting
    rows, is_approximate = source.shape[-2], _is_approximate(source, options)
    stages = [pass_memory(source), exact.finishing_memory(rows)]
    if is_approximate:
        stages.append(approximate.least_memory(source))
    has_dot_products = PRESETS[options.preset].published_kernels
    if not is_approximate or has_dot_products or rows < approximate.LEAST_SAMPLES:
        stages.append(exact.least_memory(source))
    return max(fitting, held_memory(one) + max(stages), writing + exact.SEARCHING_BYTES * samples)


def _size(one: Input) -> int:
    """The bytes that one pass reads."""
    source = one.source
    if source.is_sparse:
        return source.stored * (4 + source.dtype.itemsize)
    return source.stored // (2 if one.half else 1) * source.dtype.itemsize


def _seconds(one: Input, searched: bool, options: BuildOptions) -> float:
    """Roughly how long one core takes to read an input, and to compare its samples."""
    source, reading = one.source, _size(one) / BYTES_PER_SECOND
    if one.role != "features" or not searched:
        return reading
    partners = source.shape[-2] / 2
    if _is_approximate(source, options):
        partners = min(partners, 16 * math.sqrt(source.shape[-2]))
    return 2 * reading + _operations(source, partners) / OPERATIONS_PER_SECOND


def _is_approximate(source: Source, options: BuildOptions) -> bool:
    if options.search != "auto":
        return options.search == "approx"
    if PRESETS[options.preset].published_kernels:
        return False
    return _operations(source, source.shape[-2] / 2) > QUICK_OPERATIONS


def _operations(source: Source, partners: float) -> float:
    samples, features = source.shape[-2:]
    if source.is_sparse:
        features = min(features, 2 * source.stored // samples)
    return samples * partners * (2 * features + 50)


def feature_openers(embedding: Embedding, options: BuildOptions) -> list[Opener]:
    needs_dot = PRESETS[options.preset].published_kernels and not embedding.unit_rows
    kinds = (True, False) if needs_dot else (False,)
    return [partial(_open, embedding=embedding, options=options, dot=dot) for dot in kinds]


def _open(
    view: Input, context: SearchContext, embedding: Embedding, options: BuildOptions, dot: bool
) -> Search:
    context = replace(context, room=context.room - held_memory(view))
    if dot:  # A dot product, unlike a distance, changes with the origin.
        embedding = replace(embedding, center=None)
        context = replace(context, keep_points=None)  # The store keeps the centred points.
        points = ScratchPoints(view, embedding, context, keeps_zeros=True, keeps_copies=True)
        return exact.ExactSearch(points, context, Ranking(view.names[0], "dot"))
    keeps_zeros = options.metric == "euclidean" or PRESETS[options.preset].published_kernels
    points = ScratchPoints(view, embedding, context, keeps_zeros)
    _warn_of_degenerate_rows(points, context)
    ranking = Ranking(view.names[0], "sqeuclidean", embedding.unit_rows, points.mean_sqeuclidean)
    if not _is_approximate(view.source, options):
        return exact.ExactSearch(points, context, ranking)
    if len(points) >= max(approximate.LEAST_SAMPLES, 10 * context.width):
        return approximate.ApproximateSearch(points, context, ranking)
    context.reporter.note(f"{view.source.origin} has few distinct rows, so it is searched exactly")
    return exact.ExactSearch(points, context, replace(ranking, recall=1.0))


def _warn_of_degenerate_rows(points: ScratchPoints, context: SearchContext) -> None:
    origin, rows = points.source.origin, f"of {points.source.shape[-2]:,} rows"
    if len(points.empty_rows):
        context.reporter.warn(
            f"{origin}: {len(points.empty_rows):,} {rows} are all zero, so they get no neighbours, "
            "and will be in no cluster. With --metric euclidean they are points like any other."
        )
    if len(points.crowds.members):
        context.reporter.warn(
            f"{origin}: {len(points.crowds.members):,} {rows} are identical to {context.width} "
            "others or more, so their only neighbours are their own copies."
        )
