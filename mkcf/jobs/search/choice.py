"""Which searches an input gets, and what they cost."""

import math
from dataclasses import replace
from functools import partial

from mkcf.catalog import Ranking
from mkcf.core.features.embedding import Embedding
from mkcf.io.sources.protocol import Input, Source
from mkcf.jobs.search import approximate, exact
from mkcf.jobs.search.base import Opener, Search, SearchContext
from mkcf.jobs.search.points import ScratchPoints
from mkcf.jobs.views import held_memory
from mkcf.options import BuildOptions
from mkcf.presets import PRESETS

OPERATIONS_PER_SECOND = 50e9  # of one modest core
QUICK_OPERATIONS = 1e12  # up to which `--search auto` is exact


def is_approximate(source: Source, options: BuildOptions) -> bool:
    if options.search != "auto":
        return options.search == "approx"
    if PRESETS[options.preset].published_kernels:
        return False
    return _operations(source, source.shape[-2] / 2) > QUICK_OPERATIONS


def seconds(source: Source, options: BuildOptions) -> float:
    """Roughly how long one core takes to compare the samples."""
    partners = source.shape[-2] / 2
    if is_approximate(source, options):
        partners = min(partners, 16 * math.sqrt(source.shape[-2]))
    return _operations(source, partners) / OPERATIONS_PER_SECOND


def _operations(source: Source, partners: float) -> float:
    samples, features = source.shape[-2:]
    if source.is_sparse:
        features = min(features, 2 * source.stored // samples)
    return samples * partners * (2 * features + 50)


def least_memory(view: Input, options: BuildOptions) -> int:
    """The least room for any of the searches."""
    source = view.source
    if not is_approximate(source, options):
        return exact.least_memory(source) + held_memory(view)
    least = approximate.least_memory(source)
    if PRESETS[options.preset].published_kernels or source.shape[-2] < approximate.LEAST_SAMPLES:
        least = max(least, exact.least_memory(source))
    return least + held_memory(view)


def openers(embedding: Embedding, options: BuildOptions) -> list[Opener]:
    needs_dot = PRESETS[options.preset].published_kernels and not embedding.unit_rows
    kinds = (True, False) if needs_dot else (False,)
    return [partial(_open, embedding=embedding, options=options, dot=dot) for dot in kinds]


def _open(
    view: Input, context: SearchContext, embedding: Embedding, options: BuildOptions, dot: bool
) -> Search:
    context = replace(context, room=context.room - held_memory(view))
    if dot:  # A dot product, unlike a distance, changes with the origin.
        points = ScratchPoints(view, replace(embedding, center=None), context, True, True)
        return exact.ExactSearch(points, context, Ranking(view.names[0], "dot"))
    keeps_zeros = options.metric == "euclidean" or PRESETS[options.preset].published_kernels
    points = ScratchPoints(view, embedding, context, keeps_zeros)
    _warn_of_degenerate_rows(points, context)
    ranking = Ranking(view.names[0], "sqeuclidean", embedding.unit_rows, points.mean_sqeuclidean)
    if not is_approximate(view.source, options):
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
