from typing import Annotated

from typer import Argument, Option

from mkcf import api
from mkcf.cli import shared
from mkcf.cli.console import Console
from mkcf.cli.reading import FOR_LABELS, with_reading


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
