"""X for the NMF methods: the store's scaled features or, without them, its fused kernel."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.blocks import normalize_rows
from mkcf.core.solvers.factors import top_rows
from mkcf.core.solvers.nmf.matrix import (
    BlockLayout,
    BlockMatrix,
    FeatureSurvey,
    join_views,
    kernel_rows,
)
from mkcf.errors import InputError
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, reading_memory, row_blocks
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.problem import Problem
from mkcf.jobs.views import load_embedding
from mkcf.memory import release_freed_memory
from mkcf.types import Block, Floats

# A block of features is scaled in float64, split by sign and converted: so many bytes an entry.
PREPARING = 48


@dataclass(frozen=True)
class ViewColumns:
    """The columns of X that one view gives."""

    name: str
    blocks: Callable[[], Iterable[Block]]
    survey: FeatureSurvey
    feature_names: Callable[[], Iterable[str] | None]
    reading_memory: int = 0
    names_memory: int = 0


def feature_views(problem: Problem) -> list[ViewColumns]:
    """The views that the store keeps, less those that --kernels or --weights leaves out."""
    store, views = problem.store, []
    weights = problem.given_weights
    used = source_weights(problem, np.ones(len(problem.recipes)) if weights is None else weights)
    left_out = {ranking.source for ranking in store.rankings if not used.get(ranking.source)}
    for number, about in enumerate(store.views):
        if not about.kept or about.name in left_out:
            continue
        name, features, blocks = about.name, about.features, partial(_scaled_blocks, store, number)
        if name in store.coverage():
            raise InputError(
                f"{store.path}: {name} has only {store.coverage()[name]:,} of the "
                f"{store.samples:,} samples, and the NMF methods factorize complete features. Use "
                "--method smkcf, leave the view out with --kernels, or build the store with "
                "--no-features to factorize its fused kernel."
            )
        with problem.reporter.stage(f"Surveying {name}"):
            survey = FeatureSurvey.of(blocks(), features)
        if survey.signed.any():
            _explain_signs(problem, name, survey)
        block_entries = max(features, min(store.samples * features, DENSE_ENTRIES))
        memory = reading_memory(store.features(number)) + PREPARING * block_entries
        names = partial(store.feature_names, number)
        views.append(ViewColumns(name, blocks, survey, names, memory, store.names_memory(number)))
    if views and store.batches():
        problem.reporter.warn(
            f"{problem.options.method} factorizes the features with their batch differences left "
            "in, since taking those out would make them negative. Only its graph and start are "
            "corrected. --method smkcf uses the corrected kernels alone."
        )
    return views


def kernel_view(store: Store, affinity: csr_array) -> ViewColumns:
    """The fused kernel in the place of features. Its columns are samples, named by their ids."""

    def ids() -> Iterable[str] | None:
        return chain.from_iterable(ids for _, ids in store.id_blocks()) if store.has_ids else None

    blocks = partial(kernel_rows, affinity)
    return ViewColumns("kernel", blocks, FeatureSurvey.of(blocks(), store.samples), ids)


def source_weights(problem: Problem, weights: Floats) -> dict[str, float]:
    """The kernels' weights, summed for each array that they were made from."""
    totals = dict.fromkeys(problem.sources, 0.0)
    for source, weight in zip(problem.sources, weights.tolist(), strict=True):
        totals[source] += weight
    return totals


def view_factors(problem: Problem, views: Sequence[ViewColumns], weights: Floats) -> list[float]:
    """What each view is multiplied by, so that its share of |X|^2 follows its kernels' weight.

    By default a row's mean squared length becomes 1. The paper's X keeps the views' own units.
    """
    totals = source_weights(problem, weights)
    shares = np.array([totals.get(view.name, 0) for view in views])
    shares = shares / shares.sum() if shares.any() else np.full(len(views), 1 / len(views))
    if problem.preset.prepares_features:
        return list(map(math.sqrt, shares / [view.survey.mean_square or 1 for view in views]))
    if problem.given_weights is None:
        return [1.0] * len(views)
    return list(map(math.sqrt, shares / shares.max()))


@contextmanager
def load_matrix(
    problem: Problem, views: Sequence[ViewColumns], factors: list[float], room: int, threads: int
) -> Iterator[BlockMatrix]:
    """Hold as many blocks as fit in `room` bytes, and keep the rest on disk, ready to use."""
    surveys = [view.survey for view in views]
    layout = BlockLayout(surveys)
    stored: list[list[Any]] = []

    def read(index: int) -> Block:
        arrays = tuple(array[:] for array in stored[index])
        if not layout.sparse:
            return arrays[0]
        return csr_array(arrays, (len(arrays[2]) - 1, layout.features))

    with ScratchFile(problem.scratch_folder) as scratch:
        release_freed_memory()
        with problem.reporter.stage("Loading the features", len(layout.spans)) as advance:
            for block in join_views([view.blocks() for view in views], surveys, factors, layout):
                arrays: list[Any] = [block]
                if not isinstance(block, np.ndarray):
                    arrays = [block.data, block.indices, block.indptr]
                room -= sum(array.nbytes for array in arrays)
                stored.append(arrays if room >= 0 else list(map(scratch.put, arrays)))
                advance()
        if room < 0:
            problem.reporter.note("X does not fit in the memory budget, so it is streamed.")
        release_freed_memory()
        yield BlockMatrix(read, layout.spans, layout.features, problem.pool, threads)


def describe_basis(u: Floats, views: Sequence[ViewColumns]) -> dict[str, NDArray[Any]]:
    """U with one row for each feature of the input, and the features that lead each concept."""
    signed = np.concatenate([view.survey.signed for view in views])
    positive = np.concatenate(
        [np.arange(view.survey.columns) < len(view.survey.signed) for view in views]
    )
    arrays: dict[str, NDArray[Any]] = {"U": u.astype(np.float32)[positive]}
    if signed.any():
        arrays["U_negative"] = np.zeros_like(arrays["U"])
        arrays["U_negative"][signed] = u[~positive]
    top = arrays["top_features"] = top_rows(arrays["U"] - arrays.get("U_negative", 0))
    if names := _feature_names(views, set(top.ravel().tolist())):
        texts = [[names[feature] for feature in row] for row in top.tolist()]
        arrays["top_feature_names"] = np.array(texts, np.dtypes.StringDType())
    return arrays


def _feature_names(views: Sequence[ViewColumns], wanted: set[int]) -> dict[int, str] | None:
    """The names of these rows of U, or None if no view names its features."""
    found: dict[int, str] = {}
    first, any_named = 0, False
    for view in views:
        features, names = len(view.survey.signed), view.feature_names()
        any_named |= names is not None
        names = names or (f"{view.name}:{column}" for column in range(features))
        found |= {row: name for row, name in enumerate(names, first) if row in wanted}
        first += features
    return found if any_named else None


def _scaled_blocks(store: Store, view: int) -> Iterator[Block]:
    source, embedding = store.features(view), load_embedding(store, view)
    for block in row_blocks(source, reading_memory(source)):
        scaled = embedding.scaling.apply(block)
        if embedding.unit_rows:
            normalize_rows(scaled)
        yield scaled


def _explain_signs(problem: Problem, name: str, survey: FeatureSurvey) -> None:
    found = f"{name} has negative values in {survey.signed.sum()} of {len(survey.signed)} features"
    if not problem.preset.prepares_features:
        raise InputError(
            f"{problem.store.path}: {found}, which the published method cannot factorize. "
            "Build the store with --scale minmax, or cluster with --preset default."
        )
    problem.reporter.note(f"{found}; each is split into its positive and its negative part.")
