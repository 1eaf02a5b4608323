from typing import Annotated

from typer import Argument, Option

from mkcf import api
from mkcf.cli import shared
from mkcf.cli.console import Console, emit
from mkcf.cli.reading import FOR_NEW_SAMPLES, with_reading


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
