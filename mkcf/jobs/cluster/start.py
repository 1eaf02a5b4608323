"""The multilevel start on a store, and the memory plan of a whole clustering."""

from collections.abc import Sequence

import numpy as np

from mkcf.core.quality.choose_k import Quality, graph_quality
from mkcf.core.start.ensemble import Start, Starter, start_memory
from mkcf.core.start.kernel_weights import Fusion, weigh_kernels
from mkcf.core.start.tuning import TUNING
from mkcf.io.store.results import writing_memory
from mkcf.jobs.cluster.geometry import StoredGeometry
from mkcf.jobs.cluster.problem import Fit, Problem, Solver
from mkcf.memory import release_freed_memory


def find_start(
    problem: Problem, solver: Solver, clusters: int | None
) -> tuple[Start | None, list[Quality]]:
    """The start, if the preset has one. Without `clusters`, also the numbers tried, best first."""
    multilevel, ranking = problem.preset.multilevel_start, list[Quality]()
    require_memory(problem, solver, clusters or 1, multilevel or not clusters)
    if clusters and not multilevel:
        return None, ranking
    fusion = choose_fusion(problem, clusters or problem.store.samples)
    if not clusters:
        with problem.reporter.stage("Choosing the number of clusters"):
            ranking = _starter(problem, fusion, []).rank_counts()
        clusters = ranking[0].clusters
        require_memory(problem, solver, clusters, multilevel)
    if not multilevel:
        return None, ranking
    starter = make_starter(problem, fusion, [clusters])
    return start_from(problem, starter, clusters, counted=bool(ranking)), ranking


def choose_fusion(problem: Problem, most_clusters: int) -> Fusion:
    if problem.given_weights is not None:
        return Fusion(problem.given_weights)
    kernels, options = problem.kernels(_start_memory(problem)), problem.options
    arrays = np.unique(problem.arrays, return_inverse=True)[1]
    min_size = options.min_size or TUNING.min_size
    with problem.reporter.stage("Weighing the kernels"):
        return weigh_kernels(kernels, arrays, most_clusters, min_size, options.seed)


def make_starter(problem: Problem, fusion: Fusion, counts: Sequence[int]) -> Starter:
    with problem.reporter.stage("Preparing the graph"):
        starter = _starter(problem, fusion, counts)
    release_freed_memory()
    for note in starter.notes:
        problem.reporter.note(note)
    return starter


def start_from(problem: Problem, starter: Starter, clusters: int, counted: bool = False) -> Start:
    problem.kernels(_start_memory(problem))
    with problem.reporter.stage(f"Finding a start for {clusters} clusters"):
        return starter.start(clusters, problem.options.restarts, counted)


def judge(problem: Problem, starter: Starter, fit: Fit) -> Quality:
    """Every method's labels are judged on the same graph, as `-k auto` judges its candidates."""
    clusters = int(fit.labels.max()) + 1
    kernels = problem.kernels(_start_memory(problem) + _factors_memory(problem, clusters))
    stability, beats_chance = starter.judge(fit.labels)
    cut, modularity = graph_quality(kernels, fit.kernel_weights, fit.labels)
    return Quality(clusters, stability, cut, modularity, beats_chance)


def require_memory(problem: Problem, solver: Solver, clusters: int, with_start: bool) -> None:
    """Refuse the budget now if any stage would."""
    problem.budget.grant("This clustering", _least(problem, solver, clusters, with_start))


def require_sweep_memory(problem: Problem, solver: Solver, clusters: int, held: int) -> None:
    """A sweep holds `held` more bytes throughout, and judges each result beside its factors."""
    judging = problem.least_memory(_start_memory(problem) + _factors_memory(problem, clusters))
    problem.budget.grant("This sweep", max(judging, _least(problem, solver, clusters, True)) + held)


def _least(problem: Problem, solver: Solver, clusters: int, with_start: bool) -> int:
    store = problem.store
    finishing = _factors_memory(problem, clusters) + 56 * store.samples + writing_memory(store)
    beside_kernels = max(_start_memory(problem) if with_start else 0, finishing)
    return max(problem.least_memory(beside_kernels), solver.least_memory(clusters))


def _factors_memory(problem: Problem, clusters: int) -> int:
    """Bytes to hold a result's factors, labels and confidence."""
    store = problem.store
    is_sparse = problem.options.method == "smkcf" and problem.preset.multilevel_start
    features = 0 if problem.options.method == "smkcf" else sum(v.features for v in store.views)
    factors = 40 * store.samples if is_sparse else 8 * (store.samples + features) * clusters
    return factors + 8 * store.samples


def _starter(problem: Problem, fusion: Fusion, counts: Sequence[int]) -> Starter:
    kernels, options = problem.kernels(_start_memory(problem)), problem.options
    geometry = StoredGeometry(problem.store, problem.recipes)
    located = geometry if geometry.views else None
    return Starter(kernels, fusion, counts, options.min_size, options.seed, located)


def _start_memory(problem: Problem) -> int:
    samples, restarts = problem.store.samples, problem.options.restarts
    reading = StoredGeometry(problem.store, problem.recipes).memory
    return start_memory(samples, problem.kernel_entries, restarts, reading)
