"""The clustering: lists -> graph -> tree -> cut -> factorization -> labels and levels."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mkcf.core.graph import levels
from mkcf.core.graph.cuts import Cutter, inside, modularity
from mkcf.core.graph.levels import Level
from mkcf.errors import BudgetError, InputError
from mkcf.io.scratch import scratch_folder
from mkcf.io.store import atomic, results, sweeps
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.describe import describe, summarize, summarize_sweep
from mkcf.jobs.cluster.problem import Problem, Solver, Start
from mkcf.jobs.cluster.smkcf import PublishedSolver, SparseSolver
from mkcf.jobs.runtime import Runtime
from mkcf.memory import release_freed_memory
from mkcf.options import ClusterOptions, command_line, require_at_least
from mkcf.result import Result
from mkcf.types import Labels

MOST_SUGGESTIONS = 5
# The dense solvers' memory grows with the clusters. Under -k auto, a refusal allows for so many.
AUTO_CLUSTERS = 100


def cluster(
    store: Store,
    clusters: int | None,
    options: ClusterOptions,
    output: Path | None,
    runtime: Runtime,
) -> Result:
    """One clustering. Without `clusters`, their number is chosen from the data."""
    _require_clusters(store, 1 if clusters is None else clusters, options)
    command = command_line("cluster", [str(store.path)], options, clusters=clusters or "auto")
    with atomic.writing(output or Path("a temporary file")):
        if output:
            results.result_folder(output).prepare()
        problem = Problem(store, options, runtime, scratch_folder(output))
        clustering = _Clustering(problem, [clusters] if clusters else [], command)
        result = clustering.into(clusters, output) if clusters else clustering.natural(output)
        del clustering
    release_freed_memory()
    if output:
        results.write_result(output, result, store)
    summarize(problem, result, output)
    return result


def sweep(
    store: Store,
    counts: Sequence[int],
    options: ClusterOptions,
    output: Path | None,
    runtime: Runtime,
) -> dict[str, list[float]]:
    """The columns of sweep.tsv, for rising `counts`. `output` also gets a result for each."""
    for clusters in (counts[0], counts[-1]):
        _require_clusters(store, clusters, options)
    command = command_line(
        "cluster", [str(store.path)], options, clusters=",".join(map(str, counts))
    )

    def solve_each(staged: Path | None) -> dict[str, list[float]]:
        problem = Problem(store, options, runtime, scratch_folder(output))
        clustering, rows = _Clustering(problem, counts, command), []
        for clusters in counts:
            name = sweeps.member_name(options.method, clusters)
            result = clustering.into(clusters, output and output / name)
            rows.append(clustering.quality(result))
            if staged:
                results.fill_result_folder(staged / name, result, store)
            del result
            release_freed_memory()
        return _sweep_table(clustering.ranked(counts), rows)

    with atomic.writing(output or Path("a temporary file")):
        if output:
            with sweeps.sweep_folder(output, options.method, counts).filling() as staged:
                table = solve_each(staged)
                (staged / sweeps.TABLE).write_text(results.table(table), "utf-8")
        else:
            table = solve_each(None)
    summarize_sweep(table, output, runtime.reporter)
    return table


class _Clustering:
    """A store's tree, from which any number of clusterings are cut."""

    def __init__(self, problem: Problem, counts: Sequence[int], command: str) -> None:
        """`counts` are the numbers of clusters that will be asked for, if they are known."""
        most_clusters = max(counts, default=0)
        self._problem, self._command, self._started = problem, command, time.perf_counter()
        self._solver = _choose_solver(problem)
        store, options = problem.store, problem.options
        try:
            workspace = problem.workspace(self._solver.least_memory(most_clusters or 1))
        except BudgetError:
            problem.workspace(
                self._solver.least_memory(most_clusters or min(AUTO_CLUSTERS, store.samples))
            )
            raise
        fused, self._weights = problem.fuse(workspace, most_clusters or store.samples)
        is_empty = problem.empty_samples(fused.graph)
        with problem.reporter.stage("Growing the tree"):
            self._cutter = Cutter(fused, is_empty, options.min_size or 1)
        del fused
        # Where the halves choose only the other levels, a rough judgement will do.
        usual = levels.halvings_for(self._cutter.graph)
        self._halvings = options.restarts or (min(usual, 2) if len(counts) == 1 else usual)
        self._levels: list[Level] = []
        _note_groups(problem, self._cutter)

    def into(self, clusters: int, output: Path | None) -> Result:
        labels = self._cutter.labels(self._cutter.into(clusters))
        return self._refine(self._cutter.evened(labels), clusters, output)

    def natural(self, output: Path | None) -> Result:
        tree, least = self._cutter.tree, self._problem.options.min_size or 1
        if np.diff(tree.ends(tree.apart)).max() < least:
            raise InputError(f"No group has {least} samples. Lower --min-size, or give -k.")
        chosen = levels.choose(tree, self._judged())
        cut = self._cutter.natural(chosen.clusters, levels.clouds(self._cutter, chosen))
        level = min(chosen.clusters, cut.clusters)  # the lesser, if a cloud was left whole
        result = self._refine(self._cutter.labels(cut), level, output)
        result.run["choice"] = levels.describe_choice(self._cutter, self._judged(), chosen)
        return result

    def ranked(self, counts: Sequence[int]) -> list[Level]:
        """These numbers of clusters, best first. Those that divide a cloud come last."""
        cutter = self._cutter

        def key(level: Level) -> tuple[bool, float]:
            return bool(levels.clouds(cutter, level)), -level.merit

        return sorted(self._judge(counts), key=key)

    def quality(self, result: Result) -> dict[str, float]:
        graph, labels = self._cutter.graph, result.labels[self._cutter.tree.order]
        volume = np.bincount(labels + 1, graph.degree)[1:]
        leaving = (volume - inside(graph, labels)) / np.where(volume > 0, volume, 1)
        return {
            "cut": max(0.0, float(leaving.mean())),
            "modularity": modularity(graph, labels),
            "smallest": min(result.run["cluster_sizes"]),
            "largest": max(result.run["cluster_sizes"]),
        }

    def _refine(self, labels: Labels, level: int, output: Path | None) -> Result:
        """Factorize from a cut, which is at this level of the tree."""
        cutter, order = self._cutter, self._cutter.tree.order
        release_freed_memory()
        fit = self._solver.fit(
            Start(cutter.graph, order, labels, cutter.zones(labels)), self._weights
        )
        fit.settings.setdefault("restarts", self._halvings)
        nested = []
        if isinstance(self._solver, SparseSolver):
            counts = [other.clusters for other in levels.others(cutter.tree, self._judged(), level)]
            nested = levels.nest(cutter, fit.labels[order], counts, level)
        problem, started = self._problem, self._started
        result = describe(problem, fit, cutter.graph, order, nested, output)
        self._started = time.perf_counter()
        result.run.update(command=self._command, seconds=self._started - started)
        return result

    def _judged(self) -> list[Level]:
        self._levels = self._levels or self._judge(None)
        return self._levels

    def _judge(self, counts: Sequence[int] | None) -> list[Level]:
        with self._problem.reporter.stage("Judging the levels"):
            return levels.judge(self._cutter, self._halvings, self._problem.options.seed, counts)


def _choose_solver(problem: Problem) -> Solver:
    if problem.options.method == "smkcf":
        return (
            SparseSolver(problem) if problem.preset.starts_from_tree else PublishedSolver(problem)
        )
    from mkcf.jobs.cluster.nmf import NmfSolver  # its imports cost time and memory

    return NmfSolver(problem)


def _require_clusters(store: Store, clusters: int, options: ClusterOptions) -> None:
    require_at_least("-k", clusters, 1)
    if clusters > store.samples:
        raise InputError(
            f"{store.path} has {store.samples} samples, too few for {clusters} clusters. "
            "Ask for fewer with -k."
        )
    if clusters > 1 and clusters * (options.min_size or 1) > store.samples:
        raise InputError(
            f"{store.path} has {store.samples} samples, too few for {clusters} clusters of "
            f"{options.min_size} or more. Lower -k or --min-size."
        )
    store.require_whole()


def _note_groups(problem: Problem, cutter: Cutter) -> None:
    tree, store = cutter.tree, problem.store
    if tree.apart:
        problem.reporter.note(
            f"{tree.apart + 1:,} groups stand apart"
            + f"; links join them into {tree.unlinked + 1:,}" * (0 < tree.unlinked < tree.apart)
            + ", and nothing links them" * (tree.unlinked == tree.apart)
        )
    if tree.unlinked and store.format_version < 3:
        problem.reporter.warn(
            f"{store.path} is from an earlier mkcf, and lacks the links between groups that its "
            "lists leave apart. Run build-kernels again to get them."
        )


def _sweep_table(ranked: Sequence[Level], rows: list[dict[str, float]]) -> dict[str, list[float]]:
    suggestions = min(MOST_SUGGESTIONS, math.ceil(len(rows) / 4))
    by_count = sorted(enumerate(ranked, 1), key=lambda pair: pair[1].clusters)
    rows = [
        {"clusters": level.clusters, "stability": level.stability}
        | row
        | {"suggested": int(rank <= suggestions), "rank": rank}
        for (rank, level), row in zip(by_count, rows, strict=True)
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}
