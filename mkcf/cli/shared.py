"""Options that several commands take."""

from typing import Annotated

from typer import Option

MaxMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        envvar="MKCF_MAX_MEMORY",
        help="Cap the whole process's peak memory, as in 256M or 2G. Default: 1G if that will do.",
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

LabelColumn = Annotated[
    str | None, Option("--column", metavar="COLUMN", help="The column that holds the true labels.")
]


def names(listing: str | None) -> tuple[str, ...]:
    return tuple(listing.split(",")) if listing else ()
