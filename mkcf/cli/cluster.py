import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mkcf import api
from mkcf.cli import shared
from mkcf.cli.console import Console, emit
from mkcf.errors import UsageError
from mkcf.options import FeatureNorm, Method, PresetName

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
