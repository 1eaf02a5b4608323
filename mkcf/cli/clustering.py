"""The commands that build a store and cluster it."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mkcf import api
from mkcf.cli import shared
from mkcf.cli.console import Console, emit
from mkcf.cli.shared import FOR_DATA, with_reading
from mkcf.errors import UsageError
from mkcf.options import FeatureNorm, KernelScale, Method, Metric, PresetName, Scale, SearchMode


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


MOST_VALUES = 10_000


def _count(purpose: str) -> Any:
    return Option(metavar="N", help=purpose)


def _weight(term: str, *flag: str) -> Any:
    return Option(*flag, metavar="X", help=f"NMF: the weight of {term}.")


def cluster(
    clusters: Annotated[
        str,
        Option("--clusters", "-k", metavar="C", help="How many, auto, or 2..20 or 5,8 to compare."),
    ] = "auto",
    store: Annotated[str, Argument(metavar="[STORE]")] = api.DEFAULT_STORE,
    threshold: Annotated[
        float | None,
        Option(metavar="T", help="In place of -k: join samples that are at least this near."),
    ] = None,
    method: Annotated[Method, Option(help="The factorization.")] = "smkcf",
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="DIR", help="Default: METHOD-kC. - prints the labels."),
    ] = None,
    preset: Annotated[PresetName | None, Option(help="Default: the store's.")] = None,
    neighbors: Annotated[int | None, _count("Use only the first N of the store's.")] = None,
    kernels: Annotated[
        str | None, Option(metavar="NAME,...", help="Use only these kernels or arrays.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME=W,...", help="Weigh kernels or arrays by hand.")
    ] = None,
    min_size: Annotated[int | None, _count("The smallest group that may be a cluster.")] = None,
    min_confidence: Annotated[
        float | None, Option(metavar="P", help="Samples under it get the label -1.")
    ] = None,
    seed: Annotated[int, _count("Of the random numbers.")] = 0,
    restarts: Annotated[
        int | None, _count("Judge the levels on N halvings; under --preset paper, N starts.")
    ] = None,
    max_iter: Annotated[int | None, _count("Stop after N iterations.")] = None,
    tol: Annotated[float | None, Option(metavar="X", help="Stop at a smaller change.")] = None,
    alpha: Annotated[float | None, _weight("the graph")] = None,
    beta: Annotated[float | None, _weight("UU' against the features' relationships")] = None,
    lambda_: Annotated[float | None, _weight("sparsity", "--lambda")] = None,
    w1: Annotated[float | None, _weight("the first-order graph")] = None,
    w2: Annotated[float | None, _weight("the higher-order graph")] = None,
    walk_length: Annotated[int | None, _count("NMF: steps in the higher-order graph.")] = None,
    encoder: Annotated[bool, Option(help="NMF: keep the encoder term.")] = True,
    feature_norm: Annotated[FeatureNorm | None, Option(help="NMF: of the feature term.")] = None,
    max_memory: shared.MaxMemory = None,
    threads: shared.Threads = None,
    quiet: shared.Quiet = False,
) -> None:
    """Factorize a store, and write each sample's cluster."""
    counts = [] if clusters == "auto" else _parse_counts(clusters)
    kind = "auto" if not counts else f"k{counts[0]}" if clusters.isdigit() else "sweep"
    options = api.ClusterKeywords(
        method=method,
        preset=preset,
        neighbors=neighbors,
        kernels=shared.names(kernels),
        weights=weights,
        min_size=min_size,
        min_confidence=min_confidence,
        seed=seed,
        restarts=restarts,
        max_iter=max_iter,
        tol=tol,
        alpha=alpha,
        beta=beta,
        lambda_=lambda_,
        w1=w1,
        w2=w2,
        walk_length=walk_length,
        encoder=encoder,
        feature_norm=feature_norm,
    )
    running: dict[str, Any] = {
        "max_memory": max_memory,
        "threads": threads,
        "reporter": Console(quiet),
    }
    name = f"{method}-{kind}" if threshold is None else f"threshold-{threshold:.15g}"
    folder = None if output == "-" else output or name

    from mkcf.io.store import results
    from mkcf.io.store.store import Store

    if kind == "sweep" and threshold is None:
        lines = iter([results.table(api.sweep(store, counts, folder, **running, **options))])
    else:
        count = counts[0] if counts else None
        result = api.cluster(
            store, count or "auto", folder, threshold=threshold, **running, **options
        )
        lines = results.labels_table(result, Store(Path(store)))
    if folder is None:
        emit(lines)


def _parse_counts(text: str) -> list[int]:
    counts: list[int] = []
    for word in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,10})(?:\.\.([0-9]{1,10}))? *", word)
        values = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 1 <= len(values) <= MOST_VALUES or values[0] < 1:
            raise UsageError(
                f"-k {text} is not a number of clusters. Write 10, auto, 2..20 or 5,8."
            )
        counts += values
    return counts
