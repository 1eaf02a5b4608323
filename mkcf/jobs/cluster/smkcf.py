"""SMKCF on a store: the start, the solver, and when to stop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mkcf.core.kernels import SparseKernel
from mkcf.core.kmeans import fill_empty_clusters
from mkcf.core.quality.confidence import confidence
from mkcf.core.solvers import smkcf, sparse_smkcf
from mkcf.core.solvers.factors import assign, top_rows
from mkcf.core.solvers.sparse_factor import start_from_labels
from mkcf.core.start.ensemble import RESTARTS, Start
from mkcf.core.start.spectral import spectral_start
from mkcf.jobs.cluster.problem import Fit, Problem, Trace
from mkcf.memory import release_freed_memory
from mkcf.result import Factors
from mkcf.types import Block, Labels

TOL = 1e-6
# Added to the one-hot labels in the paper's start, since Eq. 17 cannot change an entry of zero.
FLOOR = 0.2


@dataclass(frozen=True)
class _Run:
    last: smkcf.Iterate
    labels: Labels
    trace: Trace
    converged: bool


class SmkcfSolver:
    """Runs the sparse solver from the multilevel start, or the published one from its own."""

    def __init__(self, problem: Problem) -> None:
        options, preset = problem.options, problem.preset
        self._problem = problem
        self._max_iter = preset.smkcf_iterations if options.max_iter is None else options.max_iter
        self._tol = TOL if options.tol is None else options.tol

    def least_memory(self, clusters: int) -> int:
        return self._problem.least_memory(self._working_memory(clusters))

    def fit(self, clusters: int, start: Start | None) -> Fit:
        problem = self._problem
        kernels = problem.kernels(self._working_memory(clusters))
        restarts = problem.options.restarts or (RESTARTS if start else 1)
        if start:
            run, U = self._from_start(kernels, clusters, start)
        else:
            seeds = np.random.default_rng(problem.options.seed).spawn(restarts)
            runs = (self._as_published(kernels, clusters, rng) for rng in seeds)
            run = max(runs, key=lambda run: run.last.gain)
            U = run.last.U
        labels = fill_empty_clusters(run.labels, clusters, -run.last.U.max(axis=1))
        weights = run.last.influence
        factors = Factors(U=U.astype(np.float32), top_samples=top_rows(U))
        return Fit(
            labels,
            confidence(kernels, weights, labels),
            weights,
            run.trace.columns,
            run.converged,
            factors,
            {"max_iter": self._max_iter, "tol": self._tol, "restarts": restarts},
        )

    def _working_memory(self, clusters: int) -> int:
        problem = self._problem
        samples, threads = problem.store.samples, problem.pool.threads
        if problem.preset.multilevel_start:
            return sparse_smkcf.solver_memory(samples, clusters, len(problem.recipes), threads)
        best_run = 8 * samples * clusters if (problem.options.restarts or 1) > 1 else 0
        return smkcf.solver_memory(samples, clusters, threads) + best_run

    def _from_start(
        self, kernels: Sequence[SparseKernel], clusters: int, start: Start
    ) -> tuple[_Run, Block]:
        U = start_from_labels(kernels, start.weights, start.labels, clusters)
        iterates = sparse_smkcf.iterate(kernels, U, clusters, start.weights, self._problem.pool)
        return self._follow(iterates, start.labels, U.columns), U.to_csr(clusters)

    def _as_published(
        self, kernels: Sequence[SparseKernel], clusters: int, rng: np.random.Generator
    ) -> _Run:
        problem = self._problem
        with problem.reporter.stage("Finding a start"):
            labels = spectral_start(kernels, clusters, rng, problem.pool)
        U = np.full((len(labels), clusters), FLOOR)
        U[np.arange(len(labels)), labels] += 1
        iterates = smkcf.iterate(kernels, U, problem.given_weights, problem.pool)
        return self._follow(iterates, labels, None)

    def _follow(
        self, iterates: Iterator[smkcf.Iterate], labels: Labels, concepts: Labels | None
    ) -> _Run:
        """Iterate until the objective stops falling or, by default, until the labels settle.

        `concepts` gives the concept of each entry of a sparse U.
        """
        stops_when_settled = self._problem.preset.multilevel_start and self._tol > 0
        release_freed_memory()
        with self._problem.reporter.stage("Factorizing", self._max_iter) as advance:
            trace, gain = Trace(advance), -np.inf
            for iteration, now in enumerate(iterates):
                previous, labels = labels, assign(now.U, labels, concepts)
                changed = int(np.count_nonzero(labels != previous))
                terms = {"constant": now.objective + now.gain, "fit": -now.gain}
                trace.add(now.objective, terms, changed)
                settled = stops_when_settled and iteration > 1 and not changed
                converged = bool(settled or abs(now.gain - gain) < self._tol * abs(now.gain))
                if converged or iteration == self._max_iter:
                    return _Run(now, labels, trace, converged)
                gain = now.gain
        raise AssertionError("the iterates never end")
