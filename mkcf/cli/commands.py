"""The commands. Each passes its flags to the function of its name, and prints what is asked for."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from click import argument, option

from mkcf import api
from mkcf.api.keywords import DEFAULT_STORE, read_options
from mkcf.cli import flags
from mkcf.cli.console import emit, emit_json, printable
from mkcf.cli.flags import DATA, JSON, MEMORY, QUIET, ROLE, STORE, TABLES, THREADS, Body, command
from mkcf.errors import UsageError
from mkcf.memory import Budget

MOST_COUNTS = 10_000  # in one range of -k


def _output(metavar: str, purpose: str, **settings: Any) -> Callable[[Body], Body]:
    return option("--output", "-o", metavar=metavar, help=purpose, **settings)


@command(flags.BUILDING, ROLE, DATA, TABLES, MEMORY, THREADS, QUIET)
@argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@_output("STORE", "Where to write the store.", default=DEFAULT_STORE, show_default=True)
@option("--clusters", "-k", hidden=True)
def build_kernels(
    inputs: Sequence[str], output: str, clusters: str | None, **keywords: Any
) -> None:
    """Find each sample's neighbours, and store sparse kernels.

    An INPUT holds kernels or features. It is FILE, FILE::path, a URL, or -.
    """
    if clusters is not None:
        raise UsageError(
            "-k is the number of clusters, which belongs to mkcf cluster. "
            "For the number of neighbours to keep, use --neighbors."
        )
    api.build_kernels(inputs, output, **keywords)


@command(flags.CLUSTERING, MEMORY, THREADS, QUIET)
@argument("store", default=DEFAULT_STORE)
@option(
    "--clusters",
    "-k",
    metavar="C",
    default="auto",
    show_default=True,
    help="How many, auto, or 2..20 or 5,8 to compare.",
)
@option(
    "--threshold",
    type=float,
    metavar="T",
    help="In place of -k: join samples that are at least this near.",
)
@_output("DIR", "Default: METHOD-kC. - prints the labels.")
def cluster(
    store: str, clusters: str, threshold: float | None, output: str | None, **keywords: Any
) -> None:
    """Factorize a store, and write each sample's cluster.

    The STORE is kernels.zarr, unless it is given.
    """
    counts = [] if clusters == "auto" else _parse_counts(clusters)
    kind = "auto" if not counts else f"k{counts[0]}" if clusters.isdigit() else "sweep"
    name = f"{keywords['method']}-{kind}" if threshold is None else f"threshold-{threshold:.15g}"
    folder = None if output == "-" else output or name

    from mkcf.io.store import results
    from mkcf.io.store.store import Store

    if kind == "sweep" and threshold is None:
        lines = iter([results.table(api.sweep(store, counts, folder, **keywords))])
    else:
        count = counts[0] if counts else None
        result = api.cluster(store, count or "auto", folder, threshold=threshold, **keywords)
        lines = results.labels_table(result, Store(Path(store)))
    if folder is None:
        emit(lines)


def _parse_counts(text: str) -> list[int]:
    counts: list[int] = []
    for word in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,10})(?:\.\.([0-9]{1,10}))? *", word)
        values = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 1 <= len(values) <= MOST_COUNTS or values[0] < 1:
            raise UsageError(
                f"-k {text} is not a number of clusters. Write 10, auto, 2..20 or 5,8."
            )
        counts += values
    return counts


@command(JSON, flags.COLUMN, TABLES, QUIET)
@argument("labels")
@argument("truth")
def evaluate(labels: str, truth: str, as_json: bool, **keywords: Any) -> None:
    """Score labels against the truth: ACC, NMI, ARI and purity.

    LABELS is a result, its labels.tsv, a sweep, or -. TRUTH is a table, or FILE::path.
    """
    scores = api.evaluate(labels, truth, **keywords)
    if as_json:
        emit_json(scores)
    elif "clusters" in scores:
        rows = zip(*scores.values(), strict=True)
        cells = ([str(clusters), *(f"{score:.4f}" for score in row)] for clusters, *row in rows)
        emit("\t".join(line) + "\n" for line in (list(scores), *cells))
    else:
        emit(f"{name}\t{score:.4f}\n" for name, score in scores.items())


@command(JSON, ROLE, DATA, TABLES, MEMORY)
@argument("paths", metavar="PATH...", nargs=-1, required=True)
def inspect(paths: Sequence[str], as_json: bool, **keywords: Any) -> None:
    """Show what a file holds, and how mkcf would read it.

    Give a store, a result, or the inputs of one build.
    """
    from mkcf.jobs import inspect as job

    budget = Budget.of(keywords.pop("max_memory"))
    description = job.inspect(list(paths), read_options(keywords), budget)
    if as_json:
        emit_json(description)
    else:
        emit(printable(line) + "\n" for line in _outline(description))


def _outline(description: dict[str, Any]) -> Iterator[str]:
    for name, value in description.items():
        if isinstance(value, list) and value and isinstance(value[0], dict | str):
            yield f"{name}:"
            yield from (f"  {_inline(item)}" for item in value)
        elif value not in (None, [], {}):
            yield f"{name}: {_inline(value)}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{k} {_inline(v)}" for k, v in value.items() if v not in (None, []))
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


@command(STORE, flags.CONFIDENCE, DATA, TABLES, MEMORY, THREADS, QUIET)
@argument("result")
@argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@_output("FILE", "Default: print the labels.", default="-")
def predict(result: str, inputs: Sequence[str], output: str, **keywords: Any) -> None:
    """Label new samples, without clustering again.

    RESULT is a folder that mkcf cluster wrote. An INPUT holds new features, a new x old block, or
    a list of hits.
    """
    prediction = api.predict(result, inputs, None if output == "-" else output, **keywords)
    if output == "-":
        from mkcf.jobs.predict.job import labels_table

        emit(labels_table(prediction))


@command(flags.MARKERS, STORE, MEMORY, QUIET)
@argument("result")
@_output("FILE", "Default: print the table.", default="-")
def markers(result: str, output: str, **keywords: Any) -> None:
    """List the features that set each cluster apart.

    RESULT is a folder that mkcf cluster wrote.
    """
    table = api.markers(result, None if output == "-" else output, **keywords)
    if output == "-":
        from mkcf.jobs.markers import table_lines

        emit(table_lines(table))


@command(flags.REPORTING, STORE, TABLES, MEMORY, QUIET)
@argument("result")
@_output("FILE", "Default: the result's name + .html.")
def report(result: str, output: str | None, **keywords: Any) -> None:
    """Write one HTML page about a result, which works offline.

    RESULT is a folder that mkcf cluster wrote.
    """
    api.report(result, output, **keywords)


@command(flags.EXPORTING, STORE, MEMORY, QUIET)
@argument("source", metavar="RESULT|STORE")
@_output("PATH", "OUT.h5ad, or a folder for a store.", required=True)
def export(source: str, output: str, **keywords: Any) -> None:
    """Write a result as AnnData, or a store's kernels as sparse matrices."""
    api.export(source, output, **keywords)


ALL = build_kernels, cluster, evaluate, inspect, predict, markers, report, export
