"""Clustering a store."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Unpack

from mkcf.api.keywords import (
    ClusterKeywords,
    Location,
    cluster_options,
)
from mkcf.errors import UsageError
from mkcf.options import ClusterOptions
from mkcf.progress import Reporter
from mkcf.result import Result


def cluster(
    store: Location,
    clusters: int | Literal["auto"] = "auto",
    output: Location | None = None,
    *,
    threshold: float | None = None,
    max_memory: int | str | None = None,
    threads: int | None = None,
    reporter: Reporter | None = None,
    **options: Unpack[ClusterKeywords],
) -> Result:
    """Cluster the samples of a store, as `mkcf cluster` does.

    Args:
        store: A folder that `build_kernels` wrote.
        clusters: How many clusters to make. With "auto" mkcf chooses, and may find only one.
        output: A folder for the result. Without it, nothing is written.
        threshold: In place of `clusters`: two samples share a cluster if a chain of pairs joins
            them, each at least this near. It is a least similarity or a greatest distance.
        max_memory: The most that the whole process may take, in bytes or as text such as "512M".
        threads: How many to use. The default is one for each core.
        reporter: Receives notes, warnings and progress. By default nothing is said.
        **options: The flags of `mkcf cluster`, as `ClusterKeywords` lists them: `method`, `seed`,
            `min_size`, `weights={"rna": 2}` and so on.

    Returns:
        The labels, their confidence, the levels, the representatives and the factors. After "auto",
        `run["choice"]` holds the `verdict` on how clear the choice was, and the `runners_up`.

    Raises:
        InputError: The store is missing or damaged, or has too few samples for `clusters`.
        UsageError: An option is wrong.
        BudgetError: The work cannot fit in `max_memory`. The message says how much would do.

    Example:
        >>> result = mkcf.cluster(mkcf.build_kernels(X))
        >>> result.run["clusters"], result.labels[:3]
        (10, array([4, 0, 7], dtype=int32))
    """
    if isinstance(clusters, str) and clusters != "auto":
        raise UsageError(f'clusters is a number or "auto", not {clusters!r}.')
    settled = cluster_options(options)
    count = None if isinstance(clusters, str) else operator.index(clusters)
    if threshold is not None:
        _require_no_factorization(count, settled)

    from mkcf.io.store.store import Store
    from mkcf.jobs import runtime
    from mkcf.jobs.cluster import job
    from mkcf.jobs.cluster.threshold import cluster_at

    folder = None if output is None else Path(output)
    with runtime.start(max_memory, threads, reporter) as running:
        if threshold is not None:
            return cluster_at(Store(Path(store)), float(threshold), settled, folder, running)
        return job.cluster(Store(Path(store)), count, settled, folder, running)


def sweep(
    store: Location,
    clusters: Iterable[int],
    output: Location | None = None,
    *,
    max_memory: int | str | None = None,
    threads: int | None = None,
    reporter: Reporter | None = None,
    **options: Unpack[ClusterKeywords],
) -> Mapping[str, Sequence[float]]:
    """Cluster a store into several numbers of clusters and rank them, as `-k 2..20` does.

    Args:
        store: A folder that `build_kernels` wrote.
        clusters: The numbers to try, in any order.
        output: A folder for sweep.tsv and a result for each number. Without it, nothing is written.
        max_memory: The most that the whole process may take, in bytes or as text such as "512M".
        threads: How many to use. The default is one for each core.
        reporter: Receives notes, warnings and progress. By default nothing is said.
        **options: As for `cluster`.

    Returns:
        The columns of sweep.tsv, by rising number: `clusters`, `stability`, `cut`, `modularity`,
        the `smallest` and `largest` size, whether it is `suggested`, and its `rank` from 1.

    Raises:
        InputError: The store is missing or damaged, or has too few samples for a number.
        UsageError: An option is wrong, or `clusters` is empty.
        BudgetError: The work cannot fit in `max_memory`. The message says how much would do.

    Example:
        >>> table = mkcf.sweep("kernels.zarr", range(2, 21), "sweep")
        >>> table["clusters"][table["rank"].index(1)]
        10
    """
    settled, counts = cluster_options(options), sorted(set(map(operator.index, clusters)))
    if not counts:
        raise UsageError("Give at least one number of clusters.")

    from mkcf.io.store.store import Store
    from mkcf.jobs import runtime
    from mkcf.jobs.cluster import job

    folder = None if output is None else Path(output)
    with runtime.start(max_memory, threads, reporter) as running:
        return job.sweep(Store(Path(store)), counts, settled, folder, running)


def _require_no_factorization(clusters: int | None, options: ClusterOptions) -> None:
    if clusters is not None:
        raise UsageError("--threshold decides the number of clusters. Leave out -k.")
    for name in ("method", "restarts", "max_iter", "tol"):
        if getattr(options, name) != getattr(ClusterOptions(), name):
            flag = name.replace("_", "-")
            raise UsageError(f"--threshold runs no factorization. Leave out --{flag}.")
