"""The commands that describe an input or a result, or put a result to use."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from mkcf import api
from mkcf.api.keywords import read_options
from mkcf.cli import shared
from mkcf.cli.console import Console, emit, emit_json, printable
from mkcf.cli.shared import FOR_DATA, FOR_LABELS, FOR_NEW_SAMPLES, with_reading
from mkcf.memory import Budget


@with_reading(FOR_DATA)
def inspect(
    paths: Annotated[
        list[str],
        Argument(metavar="PATH...", help="A store, a result, or the inputs of one build."),
    ],
    *,
    reading: api.ReadKeywords,
    as_json: shared.Json = False,
    max_memory: shared.MaxMemory = None,
) -> None:
    """Show what a file holds, and how mkcf would read it."""
    from mkcf.jobs import inspect as job

    options = read_options(reading)
    description = job.inspect(paths, options, Budget.of(max_memory))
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


@with_reading(FOR_LABELS)
def evaluate(
    labels: Annotated[
        str, Argument(metavar="LABELS", help="A result, its labels.tsv, a sweep, or -.")
    ],
    truth: Annotated[str, Argument(metavar="TRUTH", help="A table, or FILE::path.")],
    column: shared.LabelColumn = None,
    *,
    reading: api.ReadKeywords,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Score labels against the truth: ACC, NMI, ARI and purity."""
    scores = api.evaluate(labels, truth, column=column, reporter=Console(quiet), **reading)
    if as_json:
        emit_json(scores)
    elif "clusters" in scores:
        rows = zip(*scores.values(), strict=True)
        cells = ([str(clusters), *(f"{score:.4f}" for score in row)] for clusters, *row in rows)
        emit("\t".join(line) + "\n" for line in (list(scores), *cells))
    else:
        emit(f"{name}\t{score:.4f}\n" for name, score in scores.items())


def markers(
    result: Annotated[str, Argument(metavar="RESULT", help="A folder that mkcf cluster wrote.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Default: print the table.")
    ] = "-",
    top: Annotated[int, Option(metavar="N", help="Rows for each cluster and view.")] = 10,
    store: shared.MovedStore = None,
    max_memory: shared.MaxMemory = None,
    quiet: shared.Quiet = False,
) -> None:
    """List the features that set each cluster apart."""
    table = api.markers(
        result,
        None if output == "-" else output,
        top=top,
        store=store,
        max_memory=max_memory,
        reporter=Console(quiet),
    )
    if output == "-":
        from mkcf.jobs.markers import table_lines

        emit(table_lines(table))


@with_reading(FOR_NEW_SAMPLES)
def predict(
    result: Annotated[str, Argument(metavar="RESULT", help="A folder that mkcf cluster wrote.")],
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="New features, new x old blocks, or lists of hits."),
    ],
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Default: print the labels.")
    ] = "-",
    store: shared.MovedStore = None,
    *,
    min_confidence: Annotated[
        float | None, Option(metavar="P", help="Give -1 to samples with a lower confidence.")
    ] = None,
    reading: api.ReadKeywords,
    max_memory: shared.MaxMemory = None,
    threads: shared.Threads = None,
    quiet: shared.Quiet = False,
) -> None:
    """Label new samples, without clustering again."""
    prediction = api.predict(
        result,
        inputs,
        None if output == "-" else output,
        min_confidence=min_confidence,
        store=store,
        max_memory=max_memory,
        threads=threads,
        reporter=Console(quiet),
        **reading,
    )
    if output == "-":
        from mkcf.jobs.predict.job import labels_table

        emit(labels_table(prediction))


@with_reading(FOR_LABELS)
def report(
    result: Annotated[str, Argument(metavar="RESULT", help="A folder that mkcf cluster wrote.")],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Default: the result's name + .html."),
    ] = None,
    truth: Annotated[
        str | None, Option(metavar="FILE", help="True labels: a table, or FILE::path.")
    ] = None,
    column: shared.LabelColumn = None,
    captions: Annotated[
        str | None, Option(metavar="SPEC", help="A text for each sample, as docs.parquet::title.")
    ] = None,
    store: shared.MovedStore = None,
    *,
    reading: api.ReadKeywords,
    max_memory: shared.MaxMemory = None,
    quiet: shared.Quiet = False,
) -> None:
    """Write one HTML page about a result, which works offline."""
    api.report(
        result,
        output,
        truth=truth,
        column=column,
        captions=captions,
        store=store,
        max_memory=max_memory,
        reporter=Console(quiet),
        **reading,
    )


def export(
    source: Annotated[str, Argument(metavar="RESULT|STORE")],
    output: Annotated[
        str,
        Option("--output", "-o", metavar="PATH", help="OUT.h5ad, or a folder for a store."),
    ],
    into: Annotated[
        str | None,
        Option(metavar="IN.h5ad", help="Add the result to a copy of this file, matching by id."),
    ] = None,
    key: Annotated[
        str | None, Option(metavar="NAME", help="The result's name in AnnData. Default: mkcf.")
    ] = None,
    format: Annotated[
        api.KernelFormat | None, Option(help="Of a store's kernels. Default: npz.")
    ] = None,
    store: shared.MovedStore = None,
    max_memory: shared.MaxMemory = None,
    quiet: shared.Quiet = False,
) -> None:
    """Write a result as AnnData, or a store's kernels as sparse matrices."""
    api.export(
        source,
        output,
        into=into,
        key=key,
        format=format,
        store=store,
        max_memory=max_memory,
        reporter=Console(quiet),
    )
