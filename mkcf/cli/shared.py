"""Options that several commands take."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any, TypeAlias

from typer import Option

from mkcf.options import Join, Layout, Missing, ReadOptions, Role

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


Command: TypeAlias = Callable[..., None]


def _text(metavar: str, purpose: str) -> Any:
    return Annotated[str | None, Option(metavar=metavar, help=purpose)]


def _switch(flag: str, purpose: str) -> Any:
    return Annotated[bool, Option(flag, help=purpose)]


_FLAGS = {
    "role": Annotated[
        Role | None, Option("--as", help="What square arrays hold, if not plain kernels.")
    ],
    "layout": Annotated[Layout | None, Option(help="Pairs: how they are laid out, if not square.")],
    "value_column": _text("COLUMN", "Edges: the values' name, or number from 1."),
    "missing": Annotated[
        Missing | None, Option(help="Take NaN for no neighbour, or for a value not measured.")
    ],
    "ids": _text("FILE", "The samples' ids, one a line."),
    "transpose": _switch("--transpose", "The samples are the columns."),
    "stack": _switch("--stack", "The inputs hold different samples of the same features."),
    "join": Annotated[Join | None, Option(help="Keep the samples in all views, or in any.")],
    "keep_samples": _text("SPEC", "Only these: a list of ids, -, or a vector of booleans."),
    "keep_features": _text("SPEC", "Only these: a list of names, -, or a vector of booleans."),
    "batch": _text("SPEC", "Take out differences between batches: a vector of labels, or input."),
    "delimiter": _text("CHAR", "Tables: what separates fields; or tab, or space."),
    "header": Annotated[
        bool | None,
        Option("--header/--no-header", help="Tables: whether row 1 holds names."),
    ],
    "id_column": _text("COLUMN", "Tables: the ids' name, number from 1, or none. Edges: A,B."),
    "drop_columns": _text("COLUMN,...", "Tables: names or numbers to leave out."),
    "encoding": Annotated[str, Option(metavar="NAME", help="Tables: the text's encoding.")],
}
FOR_DATA = tuple(_FLAGS)
FOR_NEW_SAMPLES = tuple(name for name in _FLAGS if name != "role")
FOR_LABELS = ("delimiter", "header", "id_column", "encoding")


def with_reading(flags: tuple[str, ...]) -> Callable[[Command], Command]:
    """Put these flags in the place of a command's parameter `reading`, which gets their values."""
    defaults = {field.name: field.default for field in fields(ReadOptions)} | {"drop_columns": None}
    keyword = inspect.Parameter.KEYWORD_ONLY

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            reading = {name: given.pop(name) for name in flags}
            if "drop_columns" in reading:
                reading["drop_columns"] = names(reading["drop_columns"])
            command(**given, reading=reading)

        own = inspect.signature(command).parameters
        parameters = [parameter.replace(kind=keyword) for parameter in own.values()]
        place = list(own).index("reading")
        parameters[place : place + 1] = [
            inspect.Parameter(name, keyword, default=defaults[name], annotation=_FLAGS[name])
            for name in flags
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
