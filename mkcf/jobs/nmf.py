"""The NMF methods on a store: the memory plan, the graph, the start, and when to stop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import reduce
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.confidence import confidence
from mkcf.core.fusion import fused_affinity, fusion_memory, row_limit
from mkcf.core.kernels import SparseKernel, kernel_memory
from mkcf.core.kmeans import fill_empty_clusters
from mkcf.core.neighbors import lists_memory
from mkcf.core.nmf import starts
from mkcf.core.nmf.features import Layout, Survey
from mkcf.core.nmf.laplacian import neighbor_graph
from mkcf.core.nmf.matrix import Floats, compact
from mkcf.core.nmf.model import choose_model
from mkcf.core.nmf.solver import Iterate, Solver, solver_memory
from mkcf.core.start import multilevel_start, start_memory
from mkcf.errors import InputError
from mkcf.jobs import nmf_data
from mkcf.jobs.problem import Fit, Problem, Trace, most_telling
from mkcf.memory import MIB, release_freed_memory

MAX_ITER = {"paper": 500, "default": 20}
TOL = 1e-5
PAPER_NEIGHBORS = 7
# The start's small coefficients need this many iterations to grow; until then no label can move.
SETTLING = 10


@dataclass(frozen=True)
class _Plan:
    working: int  # bytes, beside the kernels
    room: int  # of those, for X
    threads: int


@dataclass(frozen=True)
class _Run:
    u: Floats
    v: Floats
    labels: NDArray[np.int32]
    trace: Trace
    converged: bool


def fit(problem: Problem, clusters: int) -> Fit:
    options, paper = problem.options, problem.preset == "paper"
    max_iter = MAX_ITER[problem.preset] if options.max_iter is None else options.max_iter
    tol = TOL if options.tol is None else options.tol
    restarts = options.restarts or 1
    width = min(options.neighbors or PAPER_NEIGHBORS, problem.width) if paper else problem.width
    model = choose_model(options.method, problem.preset, options.nmf)

    parts = nmf_data.feature_parts(problem)
    plan = _plan(problem, parts, clusters)
    kernels = problem.kernels(plan.working)
    if paper:
        weights = np.full(len(kernels), 1 / len(kernels))
    else:
        with problem.reporter.stage("Finding a start"):
            start = multilevel_start(kernels, clusters, options.seed, options.restarts)
        for note in start.notes:
            problem.reporter.note(note)
        weights = start.weights
    graph = _listed_graph(problem, width) if paper else _fused_graph(kernels, weights)
    if not parts:
        problem.reporter.note("The store has no features, so X is the fused kernel's unit rows.")
        affinity = _fused_graph(kernels, weights) if paper else graph
        parts = [nmf_data.kernel_part(problem.store, affinity)]
    factors = nmf_data.view_factors(problem, parts, weights)
    release_freed_memory()
    x = nmf_data.load_matrix(problem, parts, factors, plan.room, plan.threads)
    release_freed_memory()
    solver = Solver(x, graph, model, None if paper else clusters, problem.reporter)

    if paper:
        rng = np.random.default_rng(options.seed)
        tries = (solver.descend(*starts.random_start(x, clusters, r)) for r in rng.spawn(restarts))
        runs = (_follow(problem, iterates, None, max_iter, tol) for iterates in tries)
        run = min(runs, key=lambda run: run.trace.columns["objective"][-1])
        labels = starts.labels_by_kmeans(run.v, rng)
    else:
        iterates = solver.descend(*starts.start_from_labels(x, start.labels, clusters))
        run = _follow(problem, iterates, start.labels, max_iter, tol)
        labels = fill_empty_clusters(run.labels, clusters, -run.v.max(axis=1))

    arrays = nmf_data.describe_basis(run.u, parts)
    arrays.update(V=run.v.astype(np.float32), top_samples=most_telling(run.v))
    settings = {"max_iter": max_iter, "tol": tol, "restarts": restarts, "neighbors": width}
    return Fit(
        labels,
        confidence(kernels, weights, labels),
        weights,
        run.trace.columns,
        run.converged,
        arrays,
        settings
        | model.as_options()
        | {
            "model": asdict(solver.model),
            "X": {part.name: factor for part, factor in zip(parts, factors, strict=True)},
        },
    )


def _follow(
    problem: Problem,
    iterates: Iterator[Iterate],
    start: NDArray[np.int32] | None,
    max_iter: int,
    tol: float,
) -> _Run:
    """Until the factors stop moving (Algorithm 1) or, from a start's labels, the labels settle."""
    with np.errstate(over="ignore", invalid="ignore"):
        now = next(iterates)
    if not math.isfinite(now.objective):
        raise InputError(
            f"The objective overflows on {problem.store.path}. Use smaller weights, or build the "
            "store with another --scale."
        )
    labels = now.v.argmax(axis=1).astype(np.int32) if start is None else start
    with problem.reporter.stage("Factorizing", max_iter) as advance:
        trace = Trace(advance)
        trace.add(now.objective, now.terms._asdict(), 0)
        for iteration, following in enumerate(islice(iterates, max_iter), 1):
            moved = max(np.abs(following.u - now.u).max(), np.abs(following.v - now.v).max())
            now = following
            previous, labels = labels, starts.labels_by_largest(now.v, labels)
            changed = int(np.count_nonzero(labels != previous))
            trace.add(now.objective, now.terms._asdict(), changed)
            settled = start is not None and iteration >= SETTLING and not changed
            if tol and (moved <= tol or settled):
                return _Run(now.u, now.v, labels, trace, converged=True)
    # The iterates end early only when no update lowers the objective.
    return _Run(now.u, now.v, labels, trace, len(trace.columns["iteration"]) <= max_iter)


def _listed_graph(problem: Problem, width: int) -> csr_array:
    """Eq. 11, with an edge wherever any view has one. A view's Euclidean ranking is preferred."""
    store = problem.store
    numbers = sorted({recipe.ranking for recipe in problem.recipes})
    numbers.sort(key=lambda number: store.rankings[number].measure != "dot")
    of_source = {store.rankings[number].source: number for number in numbers}
    graphs = (neighbor_graph(store.ranking_arrays(n)[0][:, :width]) for n in of_source.values())
    return compact(reduce(csr_array.maximum, graphs))


def _fused_graph(kernels: Sequence[SparseKernel], weights: Floats) -> csr_array:
    release_freed_memory()
    return compact(fused_affinity(kernels, weights))


def _plan(problem: Problem, parts: Sequence[nmf_data.Part], clusters: int) -> _Plan:
    """The least that the stages need; what is left goes to threads, then to X, then to kernels."""
    store, samples = problem.store, problem.store.samples
    widest: dict[int, int] = {}
    for recipe, entries in zip(problem.recipes, problem.kernel_entries, strict=True):
        widest[recipe.ranking] = max(entries, widest.get(recipe.ranking, 0))
    edges, paper = sum(widest.values()), problem.preset == "paper"
    if not paper:
        edges = min(edges, 2 * samples * row_limit(samples))
    graph = (8 * edges + 16 * samples) * (1 + (paper and not parts))
    fusing = min(4 * fusion_memory(samples), fusion_memory(samples) + 56 * edges)
    listing = lists_memory(samples, store.neighbors, "float64") + 32 * samples + 8 * MIB
    if paper:
        building = max(listing + 32 * edges, 0 if parts else graph + fusing)
    else:
        building = max(listing, fusing, start_memory(samples, problem.kernel_entries, clusters))

    stand_in = Survey(np.zeros(samples, np.bool_), np.full(samples, edges // samples + 1), 1)
    layout = Layout.of([part.survey for part in parts] or [stand_in])
    loading = sum(part.reading_memory for part in parts) + 48 * layout.block_entries
    best_run = 8 * (samples + layout.features) * clusters * ((problem.options.restarts or 1) > 1)

    def solving(threads: int) -> int:
        return graph + max(loading, solver_memory(samples, layout, clusters, threads) + best_run)

    kernel = kernel_memory(samples, max(problem.kernel_entries))
    allowed = problem.budget.grant("This clustering", kernel + max(building, solving(1))) - kernel
    threads = max(t for t in range(1, problem.pool.threads + 1) if solving(t) <= allowed)
    room = min(layout.size, allowed - solving(threads))
    return _Plan(max(building, solving(threads) + room), room, threads)
