"""The multilevel start on a store, whose features say where the graph's islands belong."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.graph import Floats, Labels
from mkcf.core.islands import DIMENSIONS
from mkcf.core.kernels import SparseKernel
from mkcf.core.start import Start, Starter, start_memory
from mkcf.io import rows
from mkcf.io.store import Store
from mkcf.jobs.problem import Problem
from mkcf.jobs.views import Embedding, block_memory
from mkcf.memory import release_freed_memory
from mkcf.spans import spans


class StartedProblem(Problem):
    """A problem whose start is found beforehand, as in a sweep."""

    start: Start


def memory_for_start(problem: Problem, clusters: int) -> int:
    store, restarts = problem.store, problem.options.restarts
    sources = [store.features(view) for view in _views_in_use(problem)]
    reading = max((rows.least_memory(one) + block_memory(one) for one in sources), default=0)
    return start_memory(store.samples, problem.kernel_entries, clusters, restarts, reading)


def find_start(problem: Problem, kernels: Sequence[SparseKernel], clusters: int) -> Start:
    if isinstance(problem, StartedProblem):
        return problem.start
    starter = make_starter(problem, kernels, [clusters])
    with problem.reporter.stage("Finding a start"):
        return starter.start(clusters, problem.options.restarts)


def make_starter(
    problem: Problem, kernels: Sequence[SparseKernel], counts: Sequence[int]
) -> Starter:
    views = _views_in_use(problem)
    locate = partial(_locate, problem.store, views) if views else None
    with problem.reporter.stage("Weighing the kernels"):
        starter = Starter(kernels, counts, problem.options.seed, locate)
    release_freed_memory()
    for note in starter.notes:
        problem.reporter.note(note)
    return starter


def _views_in_use(problem: Problem) -> dict[int, list[int]]:
    """The views whose features the store keeps, each with the kernels made from it."""
    store = problem.store
    sources = [store.rankings[recipe.ranking].source for recipe in problem.recipes]
    return {
        number: [r for r, source in enumerate(sources) if source == view.name]
        for number, view in enumerate(store.views)
        if view.kept and view.name in sources
    }


def _locate(
    store: Store, views: dict[int, list[int]], weights: Floats, pieces: Labels
) -> NDArray[np.float32]:
    """The pieces' centres. Each view adds a spread in proportion to its kernels' weight."""
    sizes = np.bincount(pieces)[:, None]
    combined = np.zeros((len(sizes), DIMENSIONS), np.float32)
    for view, kernels in views.items():
        if not (weight := weights[kernels].sum()):
            continue
        centers, top = np.zeros(combined.shape), 0
        for points in _sketches(store, view):
            np.add.at(centers, pieces[top : top + len(points)], points)
            top += len(points)
        centers /= sizes
        centers -= centers.mean(axis=0)
        centers *= np.sqrt(weight * len(sizes) / (np.vdot(centers, centers) or 1))
        combined += centers
    return combined


def _sketches(store: Store, view: int) -> Iterator[Floats]:
    """A view's points, with their coordinates dealt into DIMENSIONS sums under random signs."""
    source, embedding = store.features(view), Embedding.load(store, view)
    rng, count = np.random.default_rng(view), embedding.dimensions
    signs, sums = rng.choice([-1.0, 1.0], count), rng.permutation(max(count, DIMENSIONS))[:count]
    sketch = csr_array((signs, sums % DIMENSIONS, np.arange(count + 1)), (count, DIMENSIONS))
    width = DIMENSIONS if embedding.sparse else max(DIMENSIONS, embedding.features)
    for block in rows.row_blocks(source, rows.least_memory(source)):
        for span in spans(block.shape[0], max(1, rows.DENSE_ENTRIES // 4 // width)):
            points = embedding.embed(block[span]) @ sketch
            yield points.toarray() if isinstance(points, csr_array) else points
