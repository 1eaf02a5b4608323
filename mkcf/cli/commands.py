"""The commands. Each passes its flags to the function of its name, and prints what is asked for."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mkcf import api
from mkcf.api.keywords import DEFAULT_STORE, read_options
from mkcf.cli import flags
from mkcf.cli.console import emit, emit_json, printable
from mkcf.cli.flags import DATA, MEMORY, QUIET, ROLE, STORE, TABLES, THREADS, with_flags
from mkcf.errors import UsageError
from mkcf.memory import Budget

MOST_COUNTS = 10_000  # in one range of -k

ResultFolder = Annotated[str, Argument(metavar="RESULT", help="A folder that mkcf cluster wrote.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _output(metavar: str, purpose: str) -> Any:
    return Option("--output", "-o", metavar=metavar, help=purpose)


@with_flags(flags.BUILDING, ROLE, DATA, TABLES, MEMORY, THREADS, QUIET)
def build_kernels(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Kernels or features: FILE, FILE::path, a URL, or -."),
    ],
    output: Annotated[str, _output("STORE", "Where to write the store.")] = DEFAULT_STORE,
    clusters: Annotated[str | None, Option("-k", "--clusters", hidden=True)] = None,
    **keywords: Any,
) -> None:
    """Find each sample's neighbours, and store sparse kernels."""
    if clusters is not None:
        raise UsageError(
            "-k is the number of clusters, which belongs to mkcf cluster. "
            "For the number of neighbours to keep, use --neighbors."
        )
    api.build_kernels(inputs, output, **keywords)


@with_flags(flags.CLUSTERING, MEMORY, THREADS, QUIET)
def cluster(
    store: Annotated[str, Argument(metavar="[STORE]")] = DEFAULT_STORE,
    clusters: Annotated[
        str,
        Option("--clusters", "-k", metavar="C", help="How many, auto, or 2..20 or 5,8 to compare."),
    ] = "auto",
    threshold: Annotated[
        float | None,
        Option(metavar="T", help="In place of -k: join samples that are at least this near."),
    ] = None,
    output: Annotated[
        str | None, _output("DIR", "Default: METHOD-kC. - prints the labels.")
    ] = None,
    **keywords: Any,
) -> None:
    """Factorize a store, and write each sample's cluster."""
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


@with_flags(flags.COLUMN, TABLES, QUIET)
def evaluate(
    labels: Annotated[
        str, Argument(metavar="LABELS", help="A result, its labels.tsv, a sweep, or -.")
    ],
    truth: Annotated[str, Argument(metavar="TRUTH", help="A table, or FILE::path.")],
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Score labels against the truth: ACC, NMI, ARI and purity."""
    scores = api.evaluate(labels, truth, **keywords)
    if as_json:
        emit_json(scores)
    elif "clusters" in scores:
        rows = zip(*scores.values(), strict=True)
        cells = ([str(clusters), *(f"{score:.4f}" for score in row)] for clusters, *row in rows)
        emit("\t".join(line) + "\n" for line in (list(scores), *cells))
    else:
        emit(f"{name}\t{score:.4f}\n" for name, score in scores.items())


@with_flags(ROLE, DATA, TABLES, MEMORY)
def inspect(
    paths: Annotated[
        list[str],
        Argument(metavar="PATH...", help="A store, a result, or the inputs of one build."),
    ],
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Show what a file holds, and how mkcf would read it."""
    from mkcf.jobs import inspect as job

    budget = Budget.of(keywords.pop("max_memory"))
    description = job.inspect(paths, read_options(keywords), budget)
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


@with_flags(STORE, flags.CONFIDENCE, DATA, TABLES, MEMORY, THREADS, QUIET)
def predict(
    result: ResultFolder,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="New features, new x old blocks, or lists of hits."),
    ],
    output: Annotated[str, _output("FILE", "Default: print the labels.")] = "-",
    **keywords: Any,
) -> None:
    """Label new samples, without clustering again."""
    prediction = api.predict(result, inputs, None if output == "-" else output, **keywords)
    if output == "-":
        from mkcf.jobs.predict.job import labels_table

        emit(labels_table(prediction))


@with_flags(flags.MARKERS, STORE, MEMORY, QUIET)
def markers(
    result: ResultFolder,
    output: Annotated[str, _output("FILE", "Default: print the table.")] = "-",
    **keywords: Any,
) -> None:
    """List the features that set each cluster apart."""
    table = api.markers(result, None if output == "-" else output, **keywords)
    if output == "-":
        from mkcf.jobs.markers import table_lines

        emit(table_lines(table))


@with_flags(flags.REPORTING, STORE, TABLES, MEMORY, QUIET)
def report(
    result: ResultFolder,
    output: Annotated[str | None, _output("FILE", "Default: the result's name + .html.")] = None,
    **keywords: Any,
) -> None:
    """Write one HTML page about a result, which works offline."""
    api.report(result, output, **keywords)


@with_flags(flags.EXPORTING, STORE, MEMORY, QUIET)
def export(
    source: Annotated[str, Argument(metavar="RESULT|STORE")],
    output: Annotated[str, _output("PATH", "OUT.h5ad, or a folder for a store.")],
    **keywords: Any,
) -> None:
    """Write a result as AnnData, or a store's kernels as sparse matrices."""
    api.export(source, output, **keywords)
