"""A store with the options settled against it: what a method is given, and what it gives back."""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array

from mkcf.catalog import Links
from mkcf.core.graph.edges import Graph, Workspace, block_edges
from mkcf.core.graph.fusion import SOME_PAIRS, Array, Fused, Lists, fuse
from mkcf.core.graph.weights import Weighing, weigh
from mkcf.core.neighbors.lists import Neighbors
from mkcf.io.scratch import ScratchFile
from mkcf.io.store.results import writing_memory
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.copies import around_copies, copies_memory
from mkcf.jobs.kernel_cache import choose_kernels, choose_width, read_lists, weights_by_hand
from mkcf.jobs.runtime import Runtime
from mkcf.memory import MIB
from mkcf.options import ClusterOptions
from mkcf.presets import PRESETS
from mkcf.progress import Advance
from mkcf.result import Factors
from mkcf.types import Floats, Indices, Labels, Mask

# The memory plan from the lists to the result, in bytes.
SAMPLE_BYTES = 170  # for each sample
ARRAY_BYTES = 16  # more, for each sample in each array
EDGE_BYTES = 64  # for each edge of the block that a thread works on
DENSE_SOLVERS_EDGES = 4 * MIB  # They make better use of any more memory than the edges would.


class Problem:
    def __init__(
        self, store: Store, options: ClusterOptions, runtime: Runtime, folder: Path | None
    ) -> None:
        """Scratch files go in `folder`."""
        self.store, self.options, self.scratch_folder = store, options, folder
        self.budget, self.pool, self.reporter = runtime.budget, runtime.pool, runtime.reporter
        self.preset = PRESETS[options.preset] if options.preset else store.preset
        self.width = choose_width(store, options, self.preset, self.reporter)
        self.recipes = choose_kernels(store, options.kernels, self.preset, self.width)
        self.sources = [store.rankings[recipe.ranking].source for recipe in self.recipes]
        self.given_weights = (
            weights_by_hand(store, self.recipes, options.weights) if options.weights else None
        )
        self._rankings = np.array([recipe.ranking for recipe in self.recipes])
        kernels = f"{len(self.recipes)} kernel{'s' * (len(self.recipes) > 1)}"
        self.reporter.note(
            f"{store.path}: {store.samples:,} samples; {kernels}; preset {self.preset.name}"
        )

    def workspace(self, solver_memory: int = 0) -> Workspace:
        """Refuse a budget that cannot hold the graph's passes and a dense solver, or divide it.

        With such a solver, `budget` becomes what is left for it.
        """
        store, arrays = self.store, len(set(self._rankings))
        held = store.samples * (SAMPLE_BYTES + ARRAY_BYTES * arrays) + 16 * SOME_PAIRS * arrays
        held += DENSE_SOLVERS_EDGES if solver_memory else 0
        thread = EDGE_BYTES * block_edges(store.samples)
        passing = thread + max(8 * MIB, copies_memory(store), writing_memory(store))
        least = held + max(passing, solver_memory)
        spare = self.budget.grant("This clustering", least) - least
        threads = min(self.pool.threads, 1 + spare // thread)
        # Blocks come and go, and the allocator cannot reuse every gap that they leave.
        room = (spare - (threads - 1) * thread) * 2 // 3
        if solver_memory:
            room = DENSE_SOLVERS_EDGES
            self.budget = self.budget.less(held)
        return Workspace(self.pool, threads, room, partial(ScratchFile, self.scratch_folder))

    def fuse(self, workspace: Workspace, most_clusters: int) -> tuple[Fused, Floats]:
        """The graph of the kernels, and their weights in it."""
        weights = np.ones(len(self.recipes)) if self.given_weights is None else self.given_weights
        rankings = np.unique(self._rankings[weights > 0])
        totals = np.bincount(self._rankings, weights)
        shares = weights / np.where(totals > 0, totals, 1)[self._rankings]
        with self.reporter.stage("Making the graph"):
            arrays = [Array(self._lists(number, shares), workspace) for number in rankings.tolist()]
            weighing = Weighing(totals[rankings] / totals.sum())
            if self.given_weights is None and len(set(self.sources)) > 1:
                weighing = weigh(arrays, most_clusters, self.options.seed)
            is_used = (weighing.weights > 0).tolist()
            used = [array for array, wanted in zip(arrays, is_used, strict=True) if wanted]
            unused = [array for array in arrays if array not in used]
            fused = fuse(used, weighing.weights[is_used], unused)
        if weighing.intersections is not None:
            fused = fused._replace(partitions=[weighing.intersections])
        totals[rankings] = weighing.weights
        return fused, shares * totals[self._rankings]

    def empty_samples(self, graph: Graph) -> Mask:
        """Those of which no array says anything.

        In a matrix of pairs, an unlinked sample that is nearest to itself is a group of one.
        """
        store = self.store
        is_empty: Mask = graph.degree == 0
        for number in np.unique(self._rankings).tolist():
            ranking = store.rankings[number]
            if ranking.measure in ("similarity", "distance") and is_empty.any():
                is_empty &= ~_distinct_samples(store, number)
        if is_empty.any():
            label = ", and they get -1 unless -k needs them" * self.preset.starts_from_tree
            self.reporter.warn(
                f"{is_empty.sum():,} of {store.samples:,} samples are all zero, or equally near to "
                f"all others. Their confidence is 0{label}."
            )
        return is_empty

    def _lists(self, number: int, shares: Floats) -> Lists:
        store, ranking = self.store, self.store.rankings[number]

        def forest() -> Links | None:
            links = store.links(number)
            return links and links._replace(values=ranking.sign * links.values)

        width = store.list_width(number) if self.width == store.neighbors else self.width

        def read(rows: slice) -> Neighbors:
            indices, scores, diagonal = read_lists(store, number, rows)
            return Neighbors(indices[:, :width].copy(), scores[:, :width].copy(), diagonal)

        kernels = zip(self.recipes, shares.tolist(), strict=True)
        return Lists(
            ranking,
            {recipe: share for recipe, share in kernels if recipe.ranking == number and share},
            (store.samples, width),
            read,
            forest,
            partial(around_copies, store, number, self.width),
        )


def _distinct_samples(store: Store, number: int) -> Mask:
    """Those that a matrix of pairs has, and that are nearer to themselves than to the others."""
    ranking, members = store.rankings[number], store.members(store.rankings[number].source)
    is_distinct = np.zeros(store.samples, np.bool_)
    is_distinct[slice(None) if members is None else members] = True
    links = store.links(number, every_pair=True)
    if links:
        diagonal = store.read(f"rankings/{number}/diagonal")
        if diagonal.any() or ranking.measure == "distance":
            for end in links[:2]:
                is_distinct[end[ranking.sign * (links.values - diagonal[end]) >= 0]] = False
    return is_distinct


class Start(NamedTuple):
    """A cut of the tree, for a method to refine. It numbers the samples by their places."""

    graph: Graph
    order: Indices  # the sample at each place
    labels: Labels
    zones: Labels  # of the clusters; no sample may move from one to another

    def by_sample(self, values: Labels) -> Labels:
        ordered = np.empty_like(values)
        ordered[self.order] = values
        return ordered

    def affinity(self) -> csr_array:
        """The graph as a matrix over the samples, with a mean degree of 1."""

        def block(edges: Any) -> tuple[Any, ...]:
            return edges["affinity"].copy(), self.order[edges["row"]], self.order[edges["column"]]

        values, *ends = map(np.concatenate, zip(*self.graph.map(block), strict=True))
        values /= self.graph.degree.mean() or 1
        return csr_array((values, ends), (self.graph.nodes, self.graph.nodes))


@dataclass
class Fit:
    labels: Labels  # of the samples; every cluster has one, and they are numbered in any order
    kernel_weights: Floats  # for each recipe, summing to 1
    trace: dict[str, list[float]] = field(default_factory=dict)
    converged: bool = True
    # Concepts run along the last axis of each, and are renumbered with the clusters.
    factors: Factors = field(default_factory=Factors)
    settings: dict[str, Any] = field(default_factory=dict)  # as used, for run.json


class Solver(Protocol):
    """One method, ready to work on one problem."""

    def least_memory(self, clusters: int) -> int:
        """Peak bytes of `fit`, beyond those that `Problem.workspace` plans for each sample."""

    def fit(self, start: Start, weights: Floats) -> Fit:
        """Factorize from the start or, if the preset says so, only into as many clusters."""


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
