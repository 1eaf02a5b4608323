from typing import Annotated

from typer import Argument, Option

from mkcf import api
from mkcf.cli import shared
from mkcf.cli.console import Console
from mkcf.cli.reading import FOR_DATA, with_reading
from mkcf.errors import UsageError
from mkcf.options import KernelScale, Metric, PresetName, Scale, SearchMode


@with_reading(FOR_DATA)
def build_kernels(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Kernels or features: FILE, FILE::path, a URL, or -."),
    ],
    output: Annotated[
        str, Option("--output", "-o", metavar="STORE", help="Where to write the store.")
    ] = api.DEFAULT_STORE,
    neighbors: Annotated[
        int | None,
        Option("--neighbors", "--top-k", metavar="N", help="How many to keep: 20; the paper's 10."),
    ] = None,
    scale: Annotated[Scale | None, Option(help="Default: chosen from the data.")] = None,
    metric: Annotated[Metric | None, Option(help="Default: chosen from the data.")] = None,
    preset: Annotated[PresetName, Option(help="paper: the kernels as published.")] = "default",
    search: Annotated[SearchMode, Option(help="auto: exact while that is quick.")] = "auto",
    features: Annotated[bool, Option(help="Keep a copy, for predict and the NMF methods.")] = True,
    kernel_scale: Annotated[
        KernelScale | None,
        Option(help="Kernels: rank by K, its cosine, or that centred."),
    ] = None,
    with_features: Annotated[
        bool, Option("--with-features", help="Make kernels from features that come with kernels.")
    ] = False,
    *,
    reading: api.ReadKeywords,
    force: Annotated[bool, Option("--force", help="Rebuild an existing store.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it would cost.")] = False,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Do one of N shares. Run without it to merge them.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on a Dask cluster; local starts one.")
    ] = None,
    max_memory: shared.MaxMemory = None,
    threads: shared.Threads = None,
    quiet: shared.Quiet = False,
    clusters: Annotated[str | None, Option("-k", "--clusters", hidden=True)] = None,
) -> None:
    """Find each sample's neighbours, and store sparse kernels."""
    if clusters is not None:
        raise UsageError(
            "-k is the number of clusters, which belongs to mkcf cluster. "
            "For the number of neighbours to keep, use --neighbors."
        )
    api.build_kernels(
        inputs,
        output,
        neighbors=neighbors,
        scale=scale,
        metric=metric,
        preset=preset,
        search=search,
        features=features,
        kernel_scale=kernel_scale,
        with_features=with_features,
        force=force,
        dry_run=dry_run,
        part=part,
        scheduler=scheduler,
        max_memory=max_memory,
        threads=threads,
        reporter=Console(quiet),
        **reading,
    )
