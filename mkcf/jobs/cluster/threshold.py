"""Single linkage at a threshold, from the spanning forest that the store keeps."""

import math
import time
from pathlib import Path

import numpy as np

from mkcf.catalog import Links, Ranking
from mkcf.core.graph.edges import NO_GROUP
from mkcf.core.graph.fusion import components
from mkcf.core.neighbors.lists import NONE
from mkcf.errors import InputError, UsageError
from mkcf.io.scratch import scratch_folder
from mkcf.io.store import atomic, results
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.describe import describe, summarize
from mkcf.jobs.cluster.problem import Fit, Problem
from mkcf.jobs.kernel_cache import read_lists
from mkcf.jobs.runtime import Runtime
from mkcf.options import ClusterOptions, command_line
from mkcf.result import Result
from mkcf.spans import spans
from mkcf.types import Labels

LIST_ENTRIES = 2**18  # read at once


def cluster_at(
    store: Store, threshold: float, options: ClusterOptions, output: Path | None, runtime: Runtime
) -> Result:
    """Two samples share a cluster if a chain of pairs joins them, each at least as near as this."""
    started = time.perf_counter()
    store.require_whole()
    with atomic.writing(output or Path("a temporary file")):
        if output:
            results.result_folder(output).prepare()
        problem = Problem(store, options, runtime, scratch_folder(output))
        number = _only_ranking(problem, threshold)
        workspace = problem.workspace()
        labels = _groups(store, number, least_score(store, number, threshold))
        fused, weights = problem.fuse(workspace, 1)
        sizes = np.bincount(labels)[labels]
        is_out = (sizes < (options.min_size or 1)) | (
            problem.empty_samples(fused.graph) & (sizes == 1)
        )
        if is_out.all():
            raise InputError(
                f"No group at --threshold {threshold} has {options.min_size or 2} samples."
            )
        labels[~is_out] = np.unique(labels[~is_out], return_inverse=True)[1]
        labels[is_out] = NO_GROUP
        order = np.arange(store.samples, dtype=np.int32)
        result = describe(problem, Fit(labels, weights), fused.graph, order, [], output)
        del fused
    result.run.update(
        command=command_line("cluster", [str(store.path)], options, threshold=threshold),
        method="threshold",
        threshold=threshold,
        seconds=time.perf_counter() - started,
    )
    recall = store.rankings[number].recall
    if recall is not None:
        runtime.reporter.warn(
            f"The search was approximate, and found about {recall:.1%} of the nearest pairs. Every "
            "cluster is truly joined at the threshold, but a missed pair can leave two apart that "
            "belong together. For exact single linkage, build with --search exact."
        )
    if output:
        results.write_result(output, result, store)
    summarize(problem, result, output)
    return result


def least_score(store: Store, number: int, threshold: float) -> float:
    """A threshold in the input's own units, as a score of this ranking."""
    ranking = store.rankings[number]
    if ranking.measure != "sqeuclidean":
        return float(ranking.sign * threshold)
    view = next(view for view in store.views if view.name == ranking.source)
    return float(-2 * threshold if view.settings["metric"] == "cosine" else -(threshold**2))


def _only_ranking(problem: Problem, threshold: float) -> int:
    store, sources = problem.store, list(dict.fromkeys(problem.sources))
    if len(sources) > 1:
        raise UsageError(
            f"--threshold is in the units of one array, and {store.path} has {len(sources)}. "
            f"Pick one, as with --kernels {sources[0]}."
        )
    number, ranking = next(
        (number, ranking)
        for number, ranking in enumerate(store.rankings)
        if ranking.source == sources[0] and ranking.measure != "dot"
    )
    if not math.isfinite(threshold) or (ranking.sign < 0 and threshold < 0):
        raise UsageError(f"--threshold is a {_units(ranking)} here, and cannot be {threshold}.")
    if ranking.measure == "sqeuclidean" and not store.provenance["options"]["metric"]:
        raise UsageError(
            f"--threshold needs a distance that you chose, and mkcf chose that of {store.path}. "
            "Build it again with --metric euclidean or --metric cosine, and with --scale none to "
            "keep the features' own units."
        )
    return number


def _units(ranking: Ranking) -> str:
    return "least similarity" if ranking.sign > 0 else "greatest distance"


def _groups(store: Store, number: int, least: float) -> Labels:
    """NumPy compares in the scores' own precision, so a value of 0.7 reaches a threshold of 0.7."""
    links, sign = store.links(number, every_pair=True), store.rankings[number].sign
    if links:
        return components(store.samples, [links.take(sign * links.values >= least)])

    def listed_pairs(rows: slice) -> Links:
        """An older store's lists prove the answer if each goes on beyond the threshold."""
        lists = read_lists(store, number, rows)
        is_near = (lists.indices != NONE) & (lists.scores >= least)
        if is_near[:, -1].any() and store.neighbors < store.samples - 1:
            raise InputError(
                f"{store.path} is from an earlier mkcf, and its lists are too short for this "
                "threshold. Run build-kernels again, which adds what --threshold needs."
            )
        return Links(
            rows.start + np.nonzero(is_near)[0], lists.indices[is_near], lists.scores[is_near]
        )

    blocks = spans(store.samples, max(1, LIST_ENTRIES // store.neighbors))
    return components(store.samples, map(listed_pairs, blocks))
