"""Building a store, clustering it, and reading its kernels back."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

from mkcf.api import keywords
from mkcf.api.keywords import DEFAULT_STORE, ClusterKeywords, Location, ReadKeywords
from mkcf.errors import UsageError
from mkcf.options import (
    BuildOptions,
    ClusterOptions,
    KernelScale,
    Metric,
    PresetName,
    Scale,
    SearchMode,
    Share,
    command_line,
    flag_of,
)
from mkcf.progress import Reporter
from mkcf.result import Result

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from mkcf.io.specs import Spec


def build_kernels(
    inputs: Spec | Sequence[Spec],
    output: Location = DEFAULT_STORE,
    *,
    neighbors: int | None = None,
    scale: Scale | None = None,
    metric: Metric | None = None,
    preset: PresetName = "default",
    search: SearchMode = "auto",
    features: bool = True,
    kernel_scale: KernelScale | None = None,
    with_features: bool = False,
    force: bool = False,
    dry_run: bool = False,
    part: str | None = None,
    scheduler: str | None = None,
    max_memory: int | str | None = None,
    threads: int | None = None,
    reporter: Reporter | None = None,
    **reading: Unpack[ReadKeywords],
) -> Path:
    """Find each sample's neighbours and write a store of sparse kernels: `mkcf build-kernels`.

    Args:
        inputs: Kernels, distances or features: a path, `FILE::path`, a URL, a NumPy array or a
            SciPy sparse matrix. A list means several inputs, never the rows of one.
        output: The store's folder.
        neighbors: How many to keep for each sample. The default is 20, or the paper's 10.
        scale: How to scale features. The default is chosen from the data.
        metric: How to compare features. The default is chosen from the data.
        preset: "paper" makes the kernels that the SMKCF paper uses.
        search: "approx" is far faster on many samples, and measures its own recall. "auto" is
            "exact" while that is quick.
        features: Whether to keep a copy of the features, which `predict`, `markers` and the NMF
            methods need.
        kernel_scale: Rank a kernel's entries as they are ("none"), by their cosines ("unit"), or
            by their cosines after centring in feature space ("centered").
        with_features: Where kernels and features come together, make kernels from both.
        force: Replace a store that was built from other inputs or with other options.
        dry_run: Only tell the reporter what the build would cost.
        part: "I/N" does the Ith of N shares of the work. A call without it merges them.
        scheduler: The address of a Dask scheduler, or "local" to start one.
        max_memory: A cap on the peak memory of the whole process, in bytes or as in "256M".
        threads: How many to use. The default is one for each allowed core.
        reporter: Receives notes, warnings and progress. Without one, nothing is printed.
        **reading: How to read the inputs; `ReadKeywords` describes each.

    Returns:
        The store's path. A store that is already up to date is left as it is.

    Raises:
        UsageError: An option is wrong, whatever the data.
        InputError: An input cannot be used, or something else is in the store's place.
        BudgetError: The build cannot fit in `max_memory`.
        MkcfError: The build failed, as on a full disk. The same call resumes it.

    Example:
        >>> store = mkcf.build_kernels("data.zarr", "kernels.zarr", max_memory="256M")
    """
    chosen = keywords.plain(
        preset=preset,
        neighbors=neighbors,
        scale=scale,
        metric=metric,
        search=search,
        features=features,
        kernel_scale=kernel_scale,
        with_features=with_features,
    )
    options, read = BuildOptions(**chosen), keywords.read_options(reading)
    share = None if part is None else Share.parse(part)
    if os.fspath(output) == "-":
        raise UsageError("A store is a folder, and cannot go down a pipe. Give -o a path.")

    from mkcf.io.specs import redact
    from mkcf.jobs import runtime
    from mkcf.jobs.build.job import build
    from mkcf.jobs.build.plan import BuildRequest

    specs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    names = [redact(os.fspath(s)) if isinstance(s, str | os.PathLike) else "ARRAY" for s in specs]
    extra = {"output": os.fspath(output), "force": force or None, "max_memory": max_memory}
    command = command_line("build-kernels", names, read, options, **extra)
    request = BuildRequest(
        specs, Path(output), read, options, command, force, dry_run, share, scheduler
    )
    with runtime.start(max_memory, threads, reporter) as running:
        build(request, running)
    return Path(output)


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
    settled = keywords.cluster_options(options)
    count = None if isinstance(clusters, str) else operator.index(clusters)
    if threshold is not None:
        _require_no_factorization(count, settled)

    from mkcf.io.store.store import Store
    from mkcf.jobs import runtime
    from mkcf.jobs.cluster import job
    from mkcf.jobs.cluster.threshold import cluster_at

    folder = keywords.optional_path(output)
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
    settled, counts = keywords.cluster_options(options), sorted(set(map(operator.index, clusters)))
    if not counts:
        raise UsageError("Give at least one number of clusters.")

    from mkcf.io.store.store import Store
    from mkcf.jobs import runtime
    from mkcf.jobs.cluster import job

    folder = keywords.optional_path(output)
    with runtime.start(max_memory, threads, reporter) as running:
        return job.sweep(Store(Path(store)), counts, settled, folder, running)


def _require_no_factorization(clusters: int | None, options: ClusterOptions) -> None:
    if clusters is not None:
        raise UsageError("--threshold decides the number of clusters. Leave out -k.")
    for name in ("method", "restarts", "max_iter", "tol"):
        if getattr(options, name) != getattr(ClusterOptions(), name):
            raise UsageError(f"--threshold runs no factorization. Leave out {flag_of(name)}.")


def read_kernels(store: Location) -> Mapping[str, csr_array]:
    """A store's sparse kernels by name. Each is read from disk when it is looked up.

    Args:
        store: A folder that `build_kernels` wrote.

    Returns:
        A mapping from each kernel's name to its symmetric samples x samples matrix.

    Raises:
        InputError: The folder is not a store, or is damaged.

    Example:
        >>> kernels = mkcf.read_kernels("kernels.zarr")
        >>> entries = {name: kernel.nnz for name, kernel in kernels.items()}
    """
    from mkcf.io.store.store import Store, StoredMatrices

    return StoredMatrices(Store(Path(store)))
