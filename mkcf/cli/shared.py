"""Options that several commands take."""

from typing import Annotated

from typer import Option

from mkcf.api import ReadKeywords
from mkcf.options import Role

MaxMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        envvar="MKCF_MAX_MEMORY",
        help="Cap the whole process's peak memory, as in 256M or 2G. Without it mkcf aims at 1G.",
    ),
]
Threads = Annotated[
    int | None, Option(metavar="N", envvar="MKCF_THREADS", help="Default: all allowed cores.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
MovedStore = Annotated[
    str | None, Option("--store", metavar="STORE", help="The result's store, if it has moved.")
]

As = Annotated[Role | None, Option("--as", help="What square arrays hold, if not plain kernels.")]
Delimiter = Annotated[
    str | None, Option(metavar="CHAR", help="Tables: what separates fields; or tab, or space.")
]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Tables: whether the first row holds names.")
]
IdColumn = Annotated[
    str | None, Option(metavar="COLUMN", help="Tables: the ids' name, number from 1, or none.")
]
DropColumns = Annotated[
    str | None, Option(metavar="COLUMN,...", help="Tables: names or numbers to leave out.")
]
Encoding = Annotated[str, Option(metavar="NAME", help="Tables: the text's encoding.")]
LabelColumn = Annotated[
    str | None, Option("--column", metavar="COLUMN", help="The column that holds the true labels.")
]


def names(listing: str | None) -> tuple[str, ...]:
    return tuple(listing.split(",")) if listing else ()


def reading(
    role: Role | None,
    delimiter: str | None,
    header: bool | None,
    id_column: str | None,
    drop_columns: str | None,
    encoding: str,
) -> ReadKeywords:
    return ReadKeywords(
        role=role,
        delimiter=delimiter,
        header=header,
        id_column=id_column,
        drop_columns=names(drop_columns),
        encoding=encoding,
    )
