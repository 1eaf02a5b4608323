"""SMKCF on a store: the sparse solver from the tree's cut, or the published one from its start."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mkcf.core.kernels import SparseKernel
from mkcf.core.kmeans import fill_empty_clusters
from mkcf.core.solvers import smkcf
from mkcf.core.solvers.factors import assign, top_rows
from mkcf.core.solvers.sparse_smkcf import SparseSmkcf
from mkcf.io.scratch import ScratchFile
from mkcf.jobs.cluster.problem import Fit, Problem, Start, Trace
from mkcf.jobs.kernel_cache import KernelCache
from mkcf.memory import release_freed_memory
from mkcf.types import Floats, Labels

TOL = 1e-6
# Added to the one-hot labels in the paper's start, since Eq. 17 cannot change an entry of zero.
FLOOR = 0.2


class _Step(NamedTuple):
    labels: Labels
    objective: float
    gain: float  # how far that lies below its value at U = 0: all that varies


class _Stopping:
    """What both solvers share: when to stop, and the record of the steps."""

    def __init__(self, problem: Problem) -> None:
        options, self._problem = problem.options, problem
        usual = problem.preset.smkcf_iterations
        self._max_iter = usual if options.max_iter is None else options.max_iter
        self._tol = TOL if options.tol is None else options.tol

    def _follow(self, steps: Iterator[_Step], labels: Labels, weights: Floats) -> Fit:
        """Take steps until the objective stops falling. The fit still lacks its factors."""
        converged, gain = True, -np.inf
        with self._problem.reporter.stage("Factorizing", self._max_iter) as advance:
            trace = Trace(advance)
            for iteration, step in enumerate(steps):
                terms = {"constant": step.objective + step.gain, "fit": -step.gain}
                trace.add(step.objective, terms, int(np.sum(step.labels != labels)))
                labels = step.labels
                if abs(step.gain - gain) < self._tol * abs(step.gain):
                    break
                if iteration == self._max_iter:
                    converged = False
                    break
                gain = step.gain
        settings = {"max_iter": self._max_iter, "tol": self._tol}
        return Fit(labels, weights, trace.columns, converged, settings=settings)


class SparseSolver(_Stopping):
    def least_memory(self, clusters: int) -> int:
        return 0

    def fit(self, start: Start, weights: Floats) -> Fit:
        solver = SparseSmkcf(start.graph, start.labels, start.zones)
        least = self._problem.options.min_size or 1

        def steps() -> Iterator[_Step]:
            labels = start.labels
            for gain in solver.iterate():
                labels = solver.labels(labels, least)
                yield _Step(labels, len(labels) / 2 - gain, gain)
                if self._tol and not solver.can_move:
                    return

        fit = self._follow(steps(), start.labels, weights)
        fit.labels = start.by_sample(fit.labels)
        U = solver.factor(start.by_sample(np.arange(len(fit.labels), dtype=np.int32)))
        fit.factors.update(U=U, top_samples=top_rows(U))
        return fit


class PublishedSolver(_Stopping):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._kernels = KernelCache(
            problem.store, problem.recipes, ScratchFile(problem.scratch_folder)
        )
        self._restarts = problem.options.restarts or 1

    def least_memory(self, clusters: int) -> int:
        samples, kernels = self._problem.store.samples, self._kernels
        best_run = 8 * samples * clusters if self._restarts > 1 else 0
        working = smkcf.solver_memory(samples, clusters, self._problem.pool.threads) + best_run
        return kernels.largest + max(working, kernels.loading_memory)

    def fit(self, start: Start, weights: Floats) -> Fit:
        problem, clusters = self._problem, len(start.zones)
        least = self.least_memory(clusters)
        with problem.reporter.stage("Loading the kernels"):
            self._kernels.load(problem.budget.grant("This clustering", least) - least)
        release_freed_memory()
        seeds = np.random.default_rng(problem.options.seed).spawn(self._restarts)
        runs = (self._run(self._kernels, clusters, rng) for rng in seeds)
        fit, U = min(runs, key=lambda run: run[0].trace["fit"][-1])
        self._kernels.drop()
        fit.labels = fill_empty_clusters(fit.labels, clusters, -U.max(axis=1))
        fit.factors.update(U=U.astype(np.float32), top_samples=top_rows(U))
        fit.settings["restarts"] = self._restarts
        return fit

    def _run(
        self, kernels: Sequence[SparseKernel], clusters: int, rng: np.random.Generator
    ) -> tuple[Fit, Floats]:
        problem = self._problem
        with problem.reporter.stage("Finding a start"):
            start = smkcf.spectral_start(kernels, clusters, rng, problem.pool)
        U = np.full((len(start), clusters), FLOOR)
        U[np.arange(len(start)), start] += 1
        influence = np.empty(len(kernels))

        def steps() -> Iterator[_Step]:
            labels = start
            for now in smkcf.iterate(kernels, U, problem.given_weights, problem.pool):
                labels = assign(U, labels)
                influence[:] = now.influence
                yield _Step(labels, now.objective, now.gain)

        return self._follow(steps(), start, influence), U
