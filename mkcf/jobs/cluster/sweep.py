"""Several numbers of clusters from one store, with a table that helps to choose among them."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from mkcf.core.quality.choose_k import Quality, ranked
from mkcf.core.start.ensemble import starter_memory
from mkcf.io.store import atomic, results, sweeps
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.job import choose_solver, describe, require_clusters, scratch_folder
from mkcf.jobs.cluster.problem import Problem, open_problem
from mkcf.jobs.cluster.start import (
    choose_fusion,
    judge,
    make_starter,
    require_sweep_memory,
    start_from,
)
from mkcf.jobs.runtime import Runtime
from mkcf.memory import release_freed_memory
from mkcf.options import ClusterOptions, command_line
from mkcf.progress import Reporter
from mkcf.result import Result

MOST_SUGGESTIONS = 5


def sweep(
    store: Store,
    counts: Sequence[int],
    options: ClusterOptions,
    output: Path | None,
    runtime: Runtime,
) -> dict[str, list[float]]:
    """The columns of sweep.tsv, for rising `counts`. `output` also gets a result for each."""
    for clusters in (counts[0], counts[-1]):
        require_clusters(store, clusters, options)
    listed = ",".join(map(str, counts))
    command = command_line("cluster", [str(store.path)], options, clusters=listed)
    with ExitStack() as stack:
        stack.enter_context(atomic.writing(output or Path("a temporary file")))
        if output:
            folder = sweeps.sweep_folder(output, options.method, counts)
            staged = stack.enter_context(folder.filling())
        problem = stack.enter_context(open_problem(store, options, runtime, scratch_folder(output)))
        qualities, sizes = {}, {}
        for result, quality in _solve_each(problem, counts, output):
            qualities[quality.clusters] = quality
            sizes[quality.clusters] = result.run["cluster_sizes"]
            if output:
                result.run["command"] = command
                name = sweeps.member_name(options.method, quality.clusters)
                results.fill_result_folder(staged / name, result, store)
            del result
        table = _table([qualities[clusters] for clusters in counts], sizes)
        if output:
            (staged / sweeps.TABLE).write_text(results.table(table), "utf-8")
    _summarize(table, output, runtime.reporter)
    return table


def _solve_each(
    problem: Problem, counts: Sequence[int], output: Path | None
) -> Iterator[tuple[Result, Quality]]:
    """Each result and its quality. The largest goes first, as it needs most memory."""
    solver, multilevel = choose_solver(problem), problem.preset.multilevel_start
    between_fits = starter_memory(problem.store.samples)
    require_sweep_memory(problem, solver, counts[-1], between_fits)
    starter = make_starter(problem, choose_fusion(problem, counts[-1]), counts)
    problem.budget = problem.budget.less(between_fits)
    for clusters in reversed(counts):
        started = time.perf_counter()
        fit = solver.fit(clusters, start_from(problem, starter, clusters) if multilevel else None)
        folder = output and output / sweeps.member_name(problem.options.method, clusters)
        result = describe(problem, fit, clusters, folder, started)
        yield result, judge(problem, starter, fit)
        del fit, result
        release_freed_memory()


def _table(qualities: list[Quality], sizes: dict[int, list[int]]) -> dict[str, list[float]]:
    ranks = {quality.clusters: rank for rank, quality in enumerate(ranked(qualities), 1)}
    suggestions = min(MOST_SUGGESTIONS, math.ceil(len(qualities) / 4))
    rows = [
        {
            "clusters": quality.clusters,
            "stability": quality.stability,
            "cut": quality.cut,
            "modularity": quality.modularity,
            "smallest": min(sizes[quality.clusters]),
            "largest": max(sizes[quality.clusters]),
            "suggested": int(ranks[quality.clusters] <= suggestions),
            "rank": ranks[quality.clusters],
        }
        for quality in qualities
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _summarize(table: dict[str, list[float]], output: Path | None, reporter: Reporter) -> None:
    shown = {name: column for name, column in table.items() if name != "suggested"}
    reporter.note("  ".join(f"{name:>10}" for name in shown))
    for row in zip(*shown.values(), strict=True):
        cells = (f"{value:10.3f}" if isinstance(value, float) else f"{value:10}" for value in row)
        reporter.note("  ".join(cells))
    by_rank = sorted(zip(table["rank"], table["clusters"], strict=True))
    suggested = ", ".join(str(clusters) for _, clusters in by_rank[: int(sum(table["suggested"]))])
    reporter.note(f"Suggested numbers of clusters, best first: {suggested}")
    if output:
        reporter.note(f"Wrote {output}: {sweeps.TABLE} and a result for each number")
