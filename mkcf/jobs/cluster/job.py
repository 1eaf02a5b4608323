"""The clustering: from a store, through a method, to a result."""

import os
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from mkcf.core.quality.choose_k import describe_choice
from mkcf.errors import InputError
from mkcf.io.store import atomic, results
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.problem import Fit, Problem, Solver, open_problem
from mkcf.jobs.cluster.smkcf import SmkcfSolver
from mkcf.jobs.cluster.start import find_start
from mkcf.jobs.cluster.summary import summarize
from mkcf.jobs.runtime import Runtime, versions
from mkcf.memory import peak_memory
from mkcf.options import ClusterOptions, command_line, require_at_least
from mkcf.result import Result


def cluster(
    store: Store,
    clusters: int | None,
    options: ClusterOptions,
    output: Path | None,
    runtime: Runtime,
) -> Result:
    """One clustering. Without `clusters`, their number is chosen from the data."""
    require_clusters(store, 1 if clusters is None else clusters, options)
    with atomic.writing(output or Path("a temporary file")):
        if output:
            results.result_folder(output).prepare()
        with open_problem(store, options, runtime, scratch_folder(output)) as problem:
            started, solver = time.perf_counter(), choose_solver(problem)
            start, choice = find_start(problem, solver, clusters)
            count = clusters or choice[0].clusters
            result = describe(problem, solver.fit(count, start), count, output, started)
            problem.drop_kernels()
    if choice:
        result.run["command"] = command_line("cluster", [str(store.path)], options, clusters="auto")
        result.run["choice"] = describe_choice(choice)
    if output:
        results.write_result(output, result, store)
    summarize(problem, result, output)
    return result


def require_clusters(store: Store, clusters: int, options: ClusterOptions) -> None:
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


def scratch_folder(output: Path | None) -> Path | None:
    """Beside the output if possible, since the system's temporary folder may be in memory."""
    folders = output.resolve().parents if output else [Path.cwd()]
    nearest = next(folder for folder in folders if folder.exists())
    return nearest if output or os.access(nearest, os.W_OK) else None


def choose_solver(problem: Problem) -> Solver:
    if problem.options.method == "smkcf":
        return SmkcfSolver(problem)
    from mkcf.jobs.cluster.nmf import NmfSolver  # its imports cost time and memory

    return NmfSolver(problem)


def describe(
    problem: Problem, fit: Fit, clusters: int, output: Path | None, started: float
) -> Result:
    """The fit as a result, with the record of its run."""
    _number_by_size(fit, clusters)
    fit.confidence[problem.uninformative] = 0
    store = problem.store
    options = asdict(problem.options) | {"preset": problem.preset.name, "neighbors": problem.width}
    del options["nmf"]
    options["weights"] = dict(problem.options.weights)
    names = [recipe.name for recipe in problem.recipes]
    run = {
        "command": command_line("cluster", [str(store.path)], problem.options, clusters=clusters),
        "method": options.pop("method"),
        "clusters": clusters,
        "samples": store.samples,
        "seed": options.pop("seed"),
        "options": options | fit.settings,
        "converged": fit.converged,
        "iterations": len(fit.trace["objective"]) - 1,
        "objective": fit.trace["objective"][-1],
        "cluster_sizes": np.bincount(fit.labels, minlength=clusters).tolist(),
        "kernel_weights": dict(zip(names, fit.kernel_weights.tolist(), strict=True)),
        "array_weights": {
            array: float(fit.kernel_weights[np.equal(problem.arrays, array)].sum())
            for array in problem.arrays
        },
        "kernels": list(map(asdict, problem.recipes)),
        "store": {
            "path": str(store.path.resolve()),
            "relative_path": output and os.path.relpath(store.path.resolve(), output.resolve()),
            "digest": store.digest,
            "identity": store.provenance["fingerprint"].get("identity", {}),
        },
        "seconds": time.perf_counter() - started,
        "peak_memory": peak_memory(),
        "versions": versions(),
    }
    return Result(fit.labels, fit.confidence, fit.trace, fit.factors, run)


def _number_by_size(fit: Fit, clusters: int) -> None:
    """The largest cluster becomes 0. A tie goes to the one with the earlier sample."""
    firsts = np.full(clusters, len(fit.labels))
    np.minimum.at(firsts, fit.labels, np.arange(len(fit.labels)))
    order = np.lexsort((firsts, -np.bincount(fit.labels, minlength=clusters)))
    fit.labels = np.argsort(order).astype(np.int32)[fit.labels]
    fit.factors.reorder(order)
