"""What a method is given, and what it gives back."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, repeat
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mkcf.core.kernels import SparseKernel
from mkcf.core.start.ensemble import Start
from mkcf.io.scratch import ScratchFile
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.degenerate import uninformative_samples
from mkcf.jobs.kernel_cache import KernelCache, choose_kernels, choose_width, weights_by_hand
from mkcf.jobs.runtime import Runtime
from mkcf.memory import release_freed_memory
from mkcf.options import ClusterOptions
from mkcf.presets import PRESETS
from mkcf.progress import Advance
from mkcf.result import Factors


class Problem:
    """A store, with the options settled against it."""

    def __init__(
        self, store: Store, options: ClusterOptions, runtime: Runtime, folder: Path | None
    ) -> None:
        self.store, self.options = store, options
        self.scratch_folder, self.scratch = folder, ScratchFile(folder)
        self.budget, self.pool, self.reporter = runtime.budget, runtime.pool, runtime.reporter
        self.preset = PRESETS[options.preset] if options.preset else store.preset
        self.width = choose_width(store, options, self.preset, self.reporter)
        self.recipes = choose_kernels(store, options.kernels, self.preset, self.width)
        self.arrays = [store.rankings[recipe.ranking].source for recipe in self.recipes]
        self.given_weights = (
            weights_by_hand(store, self.recipes, options.weights) if options.weights else None
        )
        self._kernels, self._loaded = KernelCache(store, self.recipes, self.scratch), False
        self.kernel_entries = self._kernels.entries  # an upper bound for each
        kernels = f"{len(self.recipes)} kernel{'s' * (len(self.recipes) > 1)}"
        self.reporter.note(
            f"{store.path}: {store.samples:,} samples; {kernels} with "
            f"{sum(self.kernel_entries):,} entries; preset {self.preset.name}"
        )

    @cached_property
    def uninformative(self) -> NDArray[np.int64]:
        """The samples of which no array in use says anything. The user is warned of them once."""
        used = compress(
            self.recipes, repeat(1) if self.given_weights is None else self.given_weights
        )
        found = uninformative_samples(self.store, {recipe.ranking for recipe in used})
        if len(found):
            self.reporter.warn(
                f"{len(found):,} of {self.store.samples:,} samples are all zero, or equally near "
                "to all others. Their clusters are arbitrary, and their confidence is 0."
            )
        return found

    def least_memory(self, working: int) -> int:
        """Bytes for one kernel at a time, and `working` more."""
        return self._kernels.largest + max(working, self._kernels.loading_memory)

    def kernels(self, working: int) -> Sequence[SparseKernel]:
        """The kernels, leaving `working` bytes free while one of them is in use.

        Raises BudgetError if that cannot be. Those that don't fit are read on each access.
        """
        kernels, least = self._kernels, self.least_memory(working)
        spare = self.budget.grant("This clustering", least) - least
        if not self._loaded or kernels.held > spare:
            with self.reporter.stage("Loading the kernels"):
                kernels.load(spare)
            self._loaded = True
        release_freed_memory()
        return kernels

    def drop_kernels(self) -> None:
        self._kernels.drop()
        self._loaded = False
        release_freed_memory()


@dataclass
class Fit:
    labels: NDArray[np.int32]  # every cluster has a sample; numbered in any order
    confidence: NDArray[np.float32]
    kernel_weights: NDArray[np.float64]  # for each recipe, summing to 1
    trace: dict[str, list[float]]
    converged: bool
    # Concepts run along the last axis of each, and are renumbered with the clusters.
    factors: Factors
    settings: dict[str, Any] = field(default_factory=dict)  # as used, for run.json


class Solver(Protocol):
    """One method, ready to work on one problem."""

    def least_memory(self, clusters: int) -> int:
        """Peak bytes of `fit`, the kernels that it needs at once included."""

    def fit(self, clusters: int, start: Start | None) -> Fit:
        """Factorize from `start` or, without one, from the start of the method's paper."""


class Trace:
    """Collects the columns of trace.tsv, and shows each row as it comes."""

    def __init__(self, advance: Advance) -> None:
        self.columns: dict[str, list[float]] = {}
        self._advance, self._started = advance, time.perf_counter()

    def add(self, objective: float, terms: dict[str, float], changed: int) -> None:
        iteration = len(self.columns.get("iteration", ()))
        row = {"iteration": iteration, "objective": float(objective)}
        row |= {name: float(term) for name, term in terms.items()}
        row |= {"labels_changed": int(changed), "seconds": time.perf_counter() - self._started}
        for name, value in row.items():
            self.columns.setdefault(name, []).append(value)
        status = f"iteration {iteration}, objective {objective:.12g}, {changed} labels changed"
        self._advance(iteration > 0, status)


@contextmanager
def open_problem(
    store: Store, options: ClusterOptions, runtime: Runtime, folder: Path | None
) -> Iterator[Problem]:
    problem = Problem(store, options, runtime, folder)
    with problem.scratch:
        yield problem
