from typing import Annotated

from typer import Argument

from mkcf.cli import shared
from mkcf.cli.console import Console, emit, emit_json
from mkcf.options import ReadOptions


def evaluate(
    labels: Annotated[str, Argument(metavar="LABELS", help="A result, its labels.tsv, or -.")],
    truth: Annotated[str, Argument(metavar="TRUTH", help="A table, or FILE::path.")],
    column: shared.LabelColumn = None,
    delimiter: shared.Delimiter = None,
    header: shared.Header = None,
    id_column: shared.IdColumn = None,
    encoding: shared.Encoding = ReadOptions.encoding,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Score labels against the truth: ACC, NMI, ARI and purity."""
    from mkcf.jobs import evaluate as job

    options = ReadOptions(None, delimiter, header, id_column, (), encoding)
    scores = job.evaluate(labels, truth, options, column, Console(quiet))
    if as_json:
        emit_json(scores)
    else:
        emit(f"{name}\t{score:.4f}\n" for name, score in scores.items())
