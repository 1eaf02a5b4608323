"""A table of numbers with a row for each sample, parsed once into a temporary file."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mkcf.errors import InputError
from mkcf.io.binary import PIECE
from mkcf.io.formats.text.columns import ID_NAME, LABEL_NAME
from mkcf.io.formats.text.parser import Parser
from mkcf.io.formats.text.table import TOTAL_NAME, Table
from mkcf.io.ids import Texts
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.condensed import Triangle
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.sparse import Sparse
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.types import Floats


@dataclass(frozen=True)
class Numbers:
    """What a file of any kind of table holds."""

    matrix: RawArray | Sparse
    ids: Texts | None
    names: Texts | None  # of the columns
    interpretation: list[str]
    warnings: list[str] = field(default_factory=list)
    triangle: Triangle | None = None  # if the matrix is a vector that holds one


def read_numbers(table: Table, options: ReadOptions, is_block: bool, budget: Budget) -> Numbers:
    """A block's columns are old samples, so no rule for features applies to them."""
    origin, warnings = table.origin, table.warnings
    labels = [] if options.drop_columns or is_block else table.named(LABEL_NAME)
    if labels:
        warnings.append(
            f"{origin}: left out {table.names(labels)}, named like labels. "
            "With --drop-columns, only the columns that it names are left out."
        )
    columns = sorted(set(table.columns) - set(labels))
    if not columns:
        raise InputError(f"{origin} has no column of numbers ({table.interpretation()}).")
    if not (is_block or options.transpose):
        warnings += _doubts(table, columns, options)
    elif options.transpose and TOTAL_NAME.fullmatch(name := table.name(columns[-1])):
        warnings.append(f"{origin}: column {name} is read as a sample. If not, use --drop-columns.")
    allows_gaps = options.missing == "skip" or options.role in ("kernel", "distance")
    advice = (
        f" (read as {table.interpretation()}). "
        "Correct it, or use --drop-columns, --id-column, --header or --delimiter."
    )
    parser, file, ids = Parser(origin, table.delimiter, allows_gaps, advice), ScratchFile(), Texts()
    rows, total, last = 0, np.zeros(len(columns)), np.zeros(len(columns))
    for batch in _batches(table, columns, parser, ids):
        file.append(batch)
        with np.errstate(all="ignore"):
            rows, total, last = rows + len(batch), total + batch.sum(axis=0), batch[-1]
    require_room_for(ids, origin, budget)
    interpretation = [table.interpretation(), *parser.finish()]
    if rows > 3 and not is_block and _holds_totals(last, total):
        rows, ids = rows - 1, Texts(itertools.islice(ids, rows - 1))
        warnings.append(f"{origin}: left out the last row, which holds the totals of the others.")
    elif ids and TOTAL_NAME.fullmatch(ids[-1]):
        warnings.append(f"{origin}: the last row, {ids[-1]}, is read as data. Is it?")
    matrix = RawArray(origin, file, 0, (rows, len(columns)), np.dtype(np.float64))
    names = Texts(table.header[i] for i in columns) if table.header else None
    return Numbers(matrix, ids if any(ids) else None, names, interpretation, warnings)


def require_room_for(ids: Texts, origin: str, budget: Budget) -> None:
    """Ids take little while they are read, and more while they are searched for repeats."""
    budget.grant(f"Reading {origin}", ids.nbytes + 24 * len(ids))


def _batches(table: Table, columns: list[int], parser: Parser, ids: Texts) -> Iterator[Floats]:
    """The rows' values. Their ids are added to `ids`."""

    def place(line: int, at: int) -> str:
        return f"line {line}, column {table.name(columns[at])}"

    batch, count = np.empty((max(1, PIECE // 8 // len(columns)), len(columns))), 0
    for line, row in table.rows():
        if count == len(batch):
            yield batch
            count = 0
        batch[count] = parser.parse([row[i] for i in columns], partial(place, line))
        count += 1
        if table.id_column is not None:
            ids.append(row[table.id_column].strip())
    yield batch[:count]


def _holds_totals(last: Floats, total: Floats) -> bool:
    is_telling = np.count_nonzero(last) > 1 and np.isfinite(total).all()
    return bool(is_telling and np.allclose(total - last, last, 1e-3, 0))


def _doubts(table: Table, columns: list[int], options: ReadOptions) -> Iterator[str]:
    """Warnings that the features may include ids, or may be the rows."""
    whole = [i for i in columns if all(map(str.isdecimal, table.cells(i)))]
    if len(whole) > 2:  # Among counts, distinct whole numbers are no sign, except in front.
        whole = whole[:1] if whole[0] == columns[0] and table.id_column is None else []
    suspects = [i for i in table.named(ID_NAME) if i in columns]
    suspects += [i for i in whole if table.is_distinct(i) and len(table.cells(i)) >= 20]
    if suspects:
        yield (
            f"{table.origin}: column {table.name(suspects[0])} is read as a feature, but looks "
            "like ids. If it is, use --id-column or --drop-columns."
        )
    if table.id_column is not None and not options.id_column:
        yield from table.doubt_rows(table.name(table.id_column))
