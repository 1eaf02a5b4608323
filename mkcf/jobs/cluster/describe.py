"""A finished clustering as a result, and what its user is told about it."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mkcf.core.graph.edges import NO_GROUP, Graph
from mkcf.core.graph.members import confidence, representatives
from mkcf.core.metrics import contingency
from mkcf.errors import InputError
from mkcf.io.store import sweeps
from mkcf.jobs.cluster.problem import Fit, Problem
from mkcf.jobs.runtime import versions
from mkcf.memory import format_size, peak_memory
from mkcf.progress import Reporter, abridged
from mkcf.result import Result
from mkcf.types import Indices, Labels, Positions, Singles

# How far from chance to certainty a sample's cluster must tell its input, for a warning.
FOLLOWS_INPUTS = 0.7


def describe(
    problem: Problem,
    fit: Fit,
    graph: Graph,
    order: Indices,
    levels: Sequence[Labels],
    output: Path | None,
) -> Result:
    """The fit as a result. The graph and the levels have sample `order[i]` in place i."""
    places = np.argsort(order)
    certainty = confidence(graph, fit.labels[order])[places]
    is_out = certainty < (problem.options.min_confidence or 0)
    if is_out.all():
        raise InputError(
            f"No sample reaches --min-confidence. The highest is {certainty.max():.3f}."
        )
    labels, numbers = _numbered_by_size(np.where(is_out, NO_GROUP, fit.labels))
    fit.factors.reorder(numbers)
    central = order[representatives(graph, labels[order])]
    fit.factors["representatives"] = central
    clusters: dict[str, Any] = {
        "cluster": np.arange(len(numbers), dtype=np.int32),
        "size": np.bincount(labels + 1)[1:],
        "representative": problem.store.ids_of(central),
        "confidence": _medians(certainty, labels),
    }
    nested = (_numbered_by_size(np.where(is_out, NO_GROUP, level[places]))[0] for level in levels)
    # Nested levels with as many clusters are the same.
    named = {f"k{level.max() + 1}": level for level in nested}
    run = _record(problem, fit, output) | {
        "clusters": len(numbers),
        "cluster_sizes": clusters["size"].tolist(),
        "levels": list(named),
    }
    return Result(labels, certainty, fit.trace, fit.factors, run, named, clusters)


def _numbered_by_size(labels: Labels) -> tuple[Labels, Positions]:
    """The labels with the largest cluster as 0, and the old number of each cluster that is left.

    A tie goes to the cluster with the earlier sample.
    """
    sizes = np.bincount(labels + 1)[1:]
    firsts = np.full(len(sizes) + 1, len(labels))  # the last is that of NO_GROUP
    np.minimum.at(firsts, labels, np.arange(len(labels)))
    order = np.lexsort((firsts[:-1], -sizes))
    numbers = np.append(np.argsort(order), NO_GROUP).astype(np.int32)
    return numbers[labels], order[: np.count_nonzero(sizes)]


def _medians(values: Singles, labels: Labels) -> Singles:
    sizes = np.bincount(labels + 1)
    starts, ordered = np.cumsum(sizes)[:-1], values[np.lexsort((values, labels))]
    return np.asarray(
        (ordered[starts + (sizes[1:] - 1) // 2] + ordered[starts + sizes[1:] // 2]) / 2
    )


def _record(problem: Problem, fit: Fit, output: Path | None) -> dict[str, Any]:
    """What run.json says of how the fit was made."""
    store, objective = problem.store, fit.trace.get("objective", [None])
    options = asdict(problem.options) | {"preset": problem.preset.name, "neighbors": problem.width}
    del options["nmf"]
    options["weights"] = dict(problem.options.weights)
    names = [recipe.name for recipe in problem.recipes]
    return {
        "command": "",
        "method": options.pop("method"),
        "samples": store.samples,
        "seed": options.pop("seed"),
        "options": options | fit.settings,
        "converged": fit.converged,
        "iterations": len(objective) - 1,
        "objective": objective[-1],
        "kernel_weights": dict(zip(names, fit.kernel_weights.tolist(), strict=True)),
        "array_weights": {
            source: float(fit.kernel_weights[np.equal(problem.sources, source)].sum())
            for source in problem.sources
        },
        "kernels": list(map(asdict, problem.recipes)),
        "store": {
            "path": str(store.path.resolve()),
            "relative_path": output and os.path.relpath(store.path.resolve(), output.resolve()),
            "digest": store.digest,
            "identity": store.provenance["fingerprint"].get("identity", {}),
        },
        "peak_memory": peak_memory(),
        "versions": versions(),
    }


def summarize(problem: Problem, result: Result, output: Path | None) -> None:
    run, note = result.run, problem.reporter.note
    clusters = f"{run['clusters']:,} cluster{'s' * (run['clusters'] > 1)}"
    if "choice" in run:
        note(f"Chose {clusters}. The choice was {run['choice']['verdict']}.")
    if "threshold" in run:
        note(f"{clusters} at a threshold of {run['threshold']:g}")
    else:
        ending = "converged after" if run["converged"] else "stopped at"
        steps, objective = run["iterations"], run["objective"]
        note(f"{run['method']} {ending} {steps} iterations; objective {objective:.10g}")
    _note_weights(problem, result)
    note("Cluster sizes: " + abridged(list(map(str, run["cluster_sizes"])), 20))
    left_out = run["samples"] - sum(run["cluster_sizes"])
    if left_out:
        note(f"In no cluster, with the label -1: {left_out:,} of {run['samples']:,} samples")
    if len(result.levels) > 1:
        note(f"Levels, from coarse to fine: {', '.join(result.levels)}")
    _warn_of_doubts(problem, result)
    note(
        f"{f'Wrote {output}' if output else 'Done'} in {run['seconds']:.1f} s, "
        f"with a peak of {format_size(peak_memory())}"
    )


def summarize_sweep(table: dict[str, list[float]], output: Path | None, reporter: Reporter) -> None:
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


def _warn_of_doubts(problem: Problem, result: Result) -> None:
    store, warn, sizes = problem.store, problem.reporter.warn, result.run["cluster_sizes"]
    is_too_small = len(sizes) > 1 and sizes[-1] < (problem.options.min_size or 1)
    if is_too_small and not problem.options.min_confidence:
        warn(
            f"The smallest of the {len(sizes)} clusters has {sizes[-1]} samples, which is under "
            "--min-size. Ask for fewer with -k."
        )
    origins = store.origins()
    if origins and not store.batches() and len(sizes) < store.samples / 10:
        counts = contingency(result.labels, origins.codes)
        told, chance = counts.max(axis=1).sum(), counts.sum(axis=0).max()
        if told - chance > FOLLOWS_INPUTS * (store.samples - chance):
            warn(
                f"The clusters follow the stacked inputs: {told / store.samples:.0%} of the "
                "samples come from their cluster's main input. If the inputs are batches, run "
                "build-kernels again with --batch input."
            )


def _note_weights(problem: Problem, result: Result) -> None:
    """By array. The paper's kernels from one array differ in kind, so those are named instead."""
    weights, note = result.run["array_weights"], problem.reporter.note
    if len(weights) == 1 and problem.preset.published_kernels:
        weights = result.run["kernel_weights"]
    if len(weights) == 1:
        return
    names = sorted(weights, key=lambda name: -weights[name])
    note("Weights: " + abridged([f"{name} {weights[name]:.3f}" for name in names], 12))
    ignored = [name for name in names if weights[name] < 0.1 / len(names)]
    if ignored and problem.given_weights is None:
        note(f"Nearly ignored, as they disagree with the clusters: {abridged(ignored, 12)}")
