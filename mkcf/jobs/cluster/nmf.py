"""The NMF methods on a store: the memory plan, the graph, the start, and when to stop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import islice

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.graph.fusion import fused_affinity, fusion_memory, row_limit
from mkcf.core.kernels import kernel_memory
from mkcf.core.kmeans import fill_empty_clusters
from mkcf.core.neighbors.lists import lists_memory
from mkcf.core.quality.confidence import confidence
from mkcf.core.solvers.factors import top_rows
from mkcf.core.solvers.nmf import starts
from mkcf.core.solvers.nmf.features import BlockLayout, FeatureSurvey
from mkcf.core.solvers.nmf.laplacian import neighbor_graph
from mkcf.core.solvers.nmf.matrix import compact
from mkcf.core.solvers.nmf.model import choose_model
from mkcf.core.solvers.nmf.solver import Iterate, Solver, solver_memory
from mkcf.core.start.ensemble import RESTARTS, Start
from mkcf.errors import InputError
from mkcf.jobs.cluster import nmf_data
from mkcf.jobs.cluster.problem import Fit, Problem, Trace
from mkcf.memory import MIB
from mkcf.result import Factors
from mkcf.types import Floats, Labels

TOL = 1e-5
# The start's small coefficients need this many iterations to grow; until then no label can move.
SETTLING = 10
CSR_ENTRY = 8  # bytes: an index and a value


@dataclass(frozen=True)
class _Settings:
    max_iter: int
    tol: float
    restarts: int
    neighbors: int


@dataclass(frozen=True)
class _Needs:
    """Bytes of memory."""

    least: int
    beside_kernels: int  # while a kernel is loaded: before and after the factorization
    solving: Callable[[int], int]  # during it, given the threads, beyond X


@dataclass(frozen=True)
class _Plan:
    beside_kernels: int  # bytes, as in `_Needs`
    room: int  # bytes for X
    threads: int


@dataclass(frozen=True)
class _Run:
    u: Floats
    v: Floats
    labels: Labels
    trace: Trace
    converged: bool


class NmfSolver:
    """Runs ASNMF-SRP, GNMF, RNMF or NMF on the store's features."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._views = problem, nmf_data.feature_views(problem)

    def least_memory(self, clusters: int) -> int:
        return _needs(self._problem, self._views, clusters).least

    def fit(self, clusters: int, start: Start | None) -> Fit:
        return _fit(self._problem, self._views, clusters, start)


def _fit(
    problem: Problem, views: Sequence[nmf_data.ViewColumns], clusters: int, start: Start | None
) -> Fit:
    settings, plan = _settings(problem), _plan(problem, _needs(problem, views, clusters))
    model = choose_model(problem.options.method, problem.preset, problem.options.nmf)
    if start:
        weights, graph = start.weights, _fused_graph(problem, start.weights, plan)
    else:
        given, kernels = problem.given_weights, len(problem.recipes)
        weights = np.full(kernels, 1 / kernels) if given is None else given
        graph = _listed_graph(problem, settings.neighbors, given)
    if not views:
        problem.reporter.note("The store has no features, so X is the fused kernel's unit rows.")
        fused = _fused_graph(problem, weights, plan) if start is None else graph
        views = [nmf_data.kernel_view(problem.store, fused)]
    problem.drop_kernels()

    factors = nmf_data.view_factors(problem, views, weights)
    with nmf_data.load_matrix(problem, views, factors, plan.room, plan.threads) as x:
        solver = Solver(x, graph, model, None if start is None else clusters, problem.reporter)
        run = _factorize(problem, solver, clusters, start.labels if start else None, settings)
    used = asdict(settings) | model.as_options()
    used["model"] = asdict(solver.model)
    used["X"] = {view.name: factor for view, factor in zip(views, factors, strict=True)}
    del x, solver, graph

    arrays = Factors(nmf_data.describe_basis(run.u, views))
    arrays.update(V=run.v.astype(np.float32), top_samples=top_rows(run.v))
    certainty = confidence(problem.kernels(plan.beside_kernels), weights, run.labels)
    return Fit(run.labels, certainty, weights, run.trace.columns, run.converged, arrays, used)


def _settings(problem: Problem) -> _Settings:
    options = problem.options
    usual = problem.preset.nmf_neighbors or problem.width
    return _Settings(
        problem.preset.nmf_iterations if options.max_iter is None else options.max_iter,
        TOL if options.tol is None else options.tol,
        options.restarts or (RESTARTS if problem.preset.multilevel_start else 1),
        min(options.neighbors or usual, problem.width),
    )


def _factorize(
    problem: Problem,
    solver: Solver,
    clusters: int,
    start: Labels | None,
    settings: _Settings,
) -> _Run:
    x = solver.x
    if start is not None:
        iterates = solver.descend(*starts.start_from_labels(x, start, clusters))
        run = _follow(problem, iterates, start, settings)
        return replace(run, labels=fill_empty_clusters(run.labels, clusters, -run.v.max(axis=1)))
    rng = np.random.default_rng(problem.options.seed)
    runs = (
        _follow(problem, solver.descend(*starts.random_start(x, clusters, own)), None, settings)
        for own in rng.spawn(settings.restarts)
    )
    run = min(runs, key=lambda run: run.trace.columns["objective"][-1])
    return replace(run, labels=starts.labels_by_kmeans(run.v, rng))


def _follow(
    problem: Problem,
    iterates: Iterator[Iterate],
    start: Labels | None,
    settings: _Settings,
) -> _Run:
    """Iterate until the factors stop moving (Algorithm 1) or a start's labels settle."""
    max_iter, tol = settings.max_iter, settings.tol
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


def _listed_graph(problem: Problem, width: int, weights: Floats | None) -> csr_array:
    """Eq. 11, with an edge wherever any view has one. A view's Euclidean ranking is preferred.

    With `weights`, an edge weighs as much as its heaviest view, and the heaviest of all weighs 1.
    """
    store = problem.store
    numbers = sorted({recipe.ranking for recipe in problem.recipes})
    numbers.sort(key=lambda number: store.rankings[number].measure != "dot")
    rankings = {store.rankings[number].source: number for number in numbers}
    totals = dict.fromkeys(rankings, 1.0)
    if weights is not None:
        totals = nmf_data.source_weights(problem, weights)

    def weighted_graph(source: str) -> csr_array:
        graph = neighbor_graph(store.ranking_arrays(rankings[source])[0][:, :width])
        graph.data *= totals[source] / max(totals.values())
        return graph

    return compact(reduce(csr_array.maximum, map(weighted_graph, filter(totals.get, rankings))))


def _fused_graph(problem: Problem, weights: Floats, plan: _Plan) -> csr_array:
    return compact(fused_affinity(problem.kernels(plan.beside_kernels), weights))


def _plan(problem: Problem, needs: _Needs) -> _Plan:
    """What the stages leave of the budget goes to threads, then to X."""
    allowed = problem.budget.grant("This clustering", needs.least)
    threads = max(t for t in range(1, problem.pool.threads + 1) if needs.solving(t) <= allowed)
    return _Plan(needs.beside_kernels, allowed - needs.solving(threads), threads)


def _needs(problem: Problem, views: Sequence[nmf_data.ViewColumns], clusters: int) -> _Needs:
    store, samples = problem.store, problem.store.samples
    published, edges = not problem.preset.multilevel_start, _most_edges(problem)
    graph = CSR_ENTRY * edges + 16 * samples
    # `fused_affinity` makes the fused rows symmetric, which takes several copies of their edges.
    fusing = fusion_memory(samples) + min(3 * fusion_memory(samples), 7 * CSR_ENTRY * edges)
    reading_lists = lists_memory(samples, store.neighbors, "float64") + 32 * samples + 8 * MIB
    building = fusing
    if published:
        building = reading_lists + 4 * CSR_ENTRY * edges  # a graph, its transpose and two unions
        if not views:  # the fused graph is X, and is held beside the listed one
            graph *= 2
            building = max(building, graph + fusing)

    kernel_rows = FeatureSurvey(np.zeros(samples, bool), np.full(samples, edges // samples + 1), 1)
    layout = BlockLayout.of([view.survey for view in views] or [kernel_rows])
    loading = sum(view.reading_memory for view in views) + nmf_data.PREPARING * layout.block_entries
    factors = 8 * (samples + layout.features) * clusters
    best_run = factors if published and (problem.options.restarts or 1) > 1 else 0

    def solving(threads: int) -> int:
        return graph + max(loading, solver_memory(samples, layout, clusters, threads) + best_run)

    names = max((view.names_memory for view in views), default=2 * store.id_block_memory())
    describing = graph + max(reading_lists, names) + 5 * factors // 2  # with copies in float32
    beside_kernels = max(building, describing)
    kernel = kernel_memory(samples, max(problem.kernel_entries))
    return _Needs(max(kernel + beside_kernels, solving(1)), beside_kernels, solving)


def _most_edges(problem: Problem) -> int:
    """An upper bound for the graph. Kernels from one ranking have their edges in the widest."""
    samples, widest = problem.store.samples, dict[int, int]()
    for recipe, entries in zip(problem.recipes, problem.kernel_entries, strict=True):
        widest[recipe.ranking] = max(entries, widest.get(recipe.ranking, 0))
    if problem.preset.multilevel_start:
        return min(sum(widest.values()), 2 * samples * row_limit(samples))
    return sum(widest.values())
