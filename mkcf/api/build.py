"""Writing a store, and reading its kernels back."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mkcf.api.keywords import (
    DEFAULT_STORE,
    Location,
    ReadKeywords,
    plain,
    read_options,
)
from mkcf.errors import UsageError
from mkcf.options import (
    BuildOptions,
    KernelScale,
    Metric,
    PresetName,
    Scale,
    SearchMode,
    Share,
    command_line,
)
from mkcf.progress import Reporter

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
    options = BuildOptions(
        **plain(
            preset=preset,
            neighbors=neighbors,
            scale=scale,
            metric=metric,
            search=search,
            features=features,
            kernel_scale=kernel_scale,
            with_features=with_features,
        )
    )
    read, share = read_options(reading), None if part is None else Share.parse(part)
    if os.fspath(output) == "-":
        raise UsageError("A store is a folder, and cannot go down a pipe. Give -o a path.")

    from mkcf.io.specs import redact
    from mkcf.jobs import runtime
    from mkcf.jobs.build import job as build

    specs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    names = [redact(os.fspath(s)) if isinstance(s, str | os.PathLike) else "ARRAY" for s in specs]
    extra = {"output": os.fspath(output), "force": force or None, "max_memory": max_memory}
    command = command_line("build-kernels", names, read, options, **extra)
    request = build.BuildRequest(
        specs, Path(output), read, options, command, force, dry_run, share, scheduler
    )
    with runtime.start(max_memory, threads, reporter) as running:
        build.build(request, running)
    return Path(output)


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
