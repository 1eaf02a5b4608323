"""The NMF methods on a store: the memory plan, the graph, the start, and when to stop."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.kernels import most_entries
from mkcf.core.solvers.factors import top_rows
from mkcf.core.solvers.nmf import starts
from mkcf.core.solvers.nmf.laplacian import neighbor_graph
from mkcf.core.solvers.nmf.matrix import BlockLayout, FeatureSurvey, compact
from mkcf.core.solvers.nmf.solver import Iterate, Solver, choose_model, solver_memory
from mkcf.errors import InputError
from mkcf.jobs.cluster import nmf_data
from mkcf.jobs.cluster.problem import Fit, Problem, Start, Trace
from mkcf.result import Factors
from mkcf.types import Floats, Labels, Positions

TOL = 1e-5
# The start's small coefficients need this many iterations to grow; until then no label can move.
SETTLING = 10
CSR_ENTRY = 8  # bytes: an index and a value


class _Run(NamedTuple):
    u: Floats
    v: Floats
    labels: Labels
    trace: Trace
    converged: bool


class NmfSolver:
    """Runs ASNMF-SRP, GNMF, RNMF or NMF on the store's features."""

    def __init__(self, problem: Problem) -> None:
        options, preset = problem.options, problem.preset
        self._problem, self._views = problem, nmf_data.feature_views(problem)
        self._max_iter = preset.nmf_iterations if options.max_iter is None else options.max_iter
        self._tol = TOL if options.tol is None else options.tol
        self._restarts = options.restarts or 1

    def least_memory(self, clusters: int, threads: int = 1) -> int:
        """Peak bytes, beyond X."""
        problem, views = self._problem, self._views
        store, samples = problem.store, problem.store.samples
        rankings = {recipe.ranking for recipe in problem.recipes}
        edges = sum(most_entries(samples, store.list_width(number)) for number in rankings)
        published = not problem.preset.starts_from_tree
        # As published and without features, the fused graph is X, and is held beside the listed.
        graphs = (CSR_ENTRY * edges + 16 * samples) * (2 if published and not views else 1)
        making_graph = 3 * CSR_ENTRY * edges

        kernel = FeatureSurvey(np.zeros(samples, bool), np.full(samples, edges // samples + 1), 1)
        layout = BlockLayout([view.survey for view in views] or [kernel])
        reading = sum(view.reading_memory for view in views)
        loading = reading + nmf_data.PREPARING * layout.block_entries
        factors = 8 * (samples + layout.features) * clusters
        best_run = factors if published and self._restarts > 1 else 0
        solving = solver_memory(samples, layout, clusters, threads) + best_run
        names = max((view.names_memory for view in views), default=2 * store.id_block_memory())
        describing = names + 5 * factors // 2  # with copies in float32
        return graphs + max(making_graph, loading, solving, describing)

    def fit(self, start: Start, weights: Floats) -> Fit:
        problem, views, clusters = self._problem, self._views, len(start.zones)
        options, preset = problem.options, problem.preset
        from_tree = preset.starts_from_tree
        model = choose_model(options.method, preset, options.nmf)
        neighbors = min(options.neighbors or preset.nmf_neighbors or problem.width, problem.width)
        labels = start.by_sample(start.labels)
        solved = _worth_a_concept(start, problem.width) if from_tree else np.arange(clusters)
        room, threads = self._plan(len(solved))
        if from_tree:
            graph = compact(start.affinity())
        else:
            given, kernels = problem.given_weights, len(problem.recipes)
            weights = np.full(kernels, 1 / kernels) if given is None else given
            graph = _listed_graph(problem, neighbors, given)
        if not views:
            problem.reporter.note(
                "The store has no features, so X is the fused kernel's unit rows."
            )
            fused = graph if from_tree else compact(start.affinity())
            views = [nmf_data.kernel_view(problem.store, fused)]

        factors = nmf_data.view_factors(problem, views, weights)
        concepts = np.full(clusters + 1, -1, np.int32)  # of each cluster; the last is that of -1
        concepts[solved] = np.arange(len(solved))
        used: dict[str, Any] = {"max_iter": self._max_iter, "tol": self._tol}
        with nmf_data.load_matrix(problem, views, factors, room, threads) as x:
            solver = Solver(x, graph, model, len(solved) if from_tree else None, problem.reporter)
            if from_tree:
                run = self._from_start(solver, concepts[labels], start.zones[solved])
            else:
                run = self._as_published(solver, clusters)
                used["restarts"] = self._restarts
        used |= {"neighbors": neighbors, **model.as_options(), "model": asdict(solver.model)}
        used["X"] = {view.name: factor for view, factor in zip(views, factors, strict=True)}
        del x, solver, graph

        labels = np.where(run.labels >= 0, solved[run.labels], labels).astype(np.int32)
        arrays = Factors(nmf_data.describe_basis(run.u, views), V=run.v.astype(np.float32))
        if len(solved) < clusters:
            _widen(arrays, concepts[:-1], labels)
        arrays["top_samples"] = top_rows(arrays.data["V"])
        return Fit(labels, weights, run.trace.columns, run.converged, arrays, used)

    def _plan(self, concepts: int) -> tuple[int, int]:
        """The bytes for X, and the threads. What the solver leaves goes to threads first."""
        problem = self._problem
        needs = [self.least_memory(concepts, t) for t in range(1, problem.pool.threads + 1)]
        allowed = problem.budget.grant("This clustering", needs[0])
        threads = sum(need <= allowed for need in needs)
        return allowed - needs[threads - 1], threads

    def _from_start(self, solver: Solver, labels: Labels, zones: Labels) -> _Run:
        iterates = solver.descend(*starts.start_from_labels(solver.x, labels, len(zones)))
        return self._follow(iterates, labels, zones)

    def _as_published(self, solver: Solver, clusters: int) -> _Run:
        rng, zones = np.random.default_rng(self._problem.options.seed), np.zeros(clusters, np.int32)
        runs = (
            self._follow(solver.descend(*starts.random_start(solver.x, clusters, own)), None, zones)
            for own in rng.spawn(self._restarts)
        )
        run = min(runs, key=lambda run: run.trace.columns["objective"][-1])
        return run._replace(labels=starts.labels_by_kmeans(run.v, rng))

    def _follow(self, iterates: Iterator[Iterate], start: Labels | None, zones: Labels) -> _Run:
        """Iterate until the factors stop moving (Algorithm 1) or a start's labels settle."""
        problem, least = self._problem, self._problem.options.min_size or 1
        with np.errstate(over="ignore", invalid="ignore"):
            now = next(iterates)
        if not math.isfinite(now.objective):
            raise InputError(
                f"The objective overflows on {problem.store.path}. Use smaller weights, or build "
                "the store with another --scale."
            )
        labels = now.v.argmax(axis=1).astype(np.int32) if start is None else start
        with problem.reporter.stage("Factorizing", self._max_iter) as advance:
            trace = Trace(advance)
            trace.add(now.objective, now.terms._asdict(), 0)
            for iteration, following in enumerate(islice(iterates, self._max_iter), 1):
                moved = max(np.abs(following.u - now.u).max(), np.abs(following.v - now.v).max())
                now, previous = following, labels
                labels = starts.labels_by_largest(now.v, previous, zones, least)
                changed = int(np.count_nonzero(labels != previous))
                trace.add(now.objective, now.terms._asdict(), changed)
                settled = start is not None and iteration >= SETTLING and not changed
                if self._tol and (moved <= self._tol or settled):
                    return _Run(now.u, now.v, labels, trace, converged=True)
        # The iterates end early only when no update lowers the objective.
        return _Run(now.u, now.v, labels, trace, len(trace.columns["iteration"]) <= self._max_iter)


def _worth_a_concept(start: Start, neighbors: int) -> Positions:
    """All clusters but those that stand apart and are no larger than a list."""
    sizes = np.bincount(start.labels + 1)[1:]
    is_worth = (sizes > neighbors) | (np.bincount(start.zones)[start.zones] > 1)
    is_worth[sizes.argmax()] = True
    return np.flatnonzero(is_worth)


def _widen(arrays: Factors, concepts: Labels, labels: Labels) -> None:
    """Add columns for the clusters that have no concept. They hold only their members, in V."""
    solved = np.flatnonzero(concepts >= 0)
    placing = csr_array(
        (np.ones(len(solved), np.float32), (concepts[solved], solved)), (len(solved), len(concepts))
    )
    for name, array in arrays.data.items():
        if array.dtype.kind == "f":
            arrays[name] = csr_array(array) @ placing
        else:
            arrays[name] = np.where(
                concepts >= 0, array[:, concepts], -1 if array.dtype.kind == "i" else ""
            )
    members = np.flatnonzero((labels >= 0) & (concepts[labels] < 0))
    ones = np.ones(len(members), np.float32)
    arrays.data["V"] += csr_array((ones, (members, labels[members])), (len(labels), len(concepts)))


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
