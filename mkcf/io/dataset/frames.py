"""Data frames as matrices: a Parquet file, or a frame in AnnData's `obsm`.

Their columns are stored apart, so the numbers are first copied into one scratch file.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.contents import Contents, FoundMatrix
from mkcf.io.formats.text.columns import FAMILY_NAME, ID_NAME, LABEL_NAME, Columns
from mkcf.io.ids import Texts
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.tree import Array, ChunkSurvey, Frame, Names, Node, Transposed, first_few
from mkcf.memory import Budget
from mkcf.options import ReadOptions

_PIECE_ENTRIES = 2**16
_RUN_ROWS = 2**10  # the fewest values worth reading from one column of the copy
_JUDGED_ROWS = 200
_LONGEST_ID = 200  # longer text is a document, not its name
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def from_frame(table: Frame, picked: str, options: ReadOptions, budget: Budget) -> Contents:
    """The column `picked`, or else the one column of lists, or else the numeric columns."""
    budget = budget.less(table.held)
    budget.grant(f"Reading {table.origin}", 0)
    names = list(table.names())
    header = Columns(table.origin, len(names), names)
    dropped = {names[header.find(name, "--drop-columns")] for name in options.drop_columns}
    ids: Array | None = None
    if options.id_column is None:
        id_name, ids = id_column(table, budget)
        header.warnings += header.doubt_rows(id_name) if id_name and not options.transpose else ()
    elif options.id_column == "none":
        id_name = None
    else:
        ids = table.array(id_name := names[header.find(options.id_column, "--id-column")])
    families = filter(FAMILY_NAME.fullmatch, names if ids else ())
    no_data = {id_name, *families, *dropped, *table.index()} - {picked}
    columns = {name: node for name in names if name not in no_data and (node := table.get(name))}
    lists = [name for name, node in columns.items() if _is_numeric(node, axes=2)]
    if not picked and len(lists) > 1:
        raise InputError(
            f"{table.origin} has several columns of lists: {first_few(lists)}. Pick one, or each "
            f"as a view, like {columns[lists[0]].origin}"
        )
    if name := picked or "".join(lists):
        if not isinstance(column := columns.pop(name), Array) or not column.is_numeric:
            raise InputError(f"{column.origin} holds text. Pick a column of numbers or of lists.")
        matrix = FoundMatrix(picked, _copied(column.origin, [column], budget))
        unused, warnings = [] if picked else list(columns), list[str]()
    else:
        matrix, unused, warnings = numeric_columns(table.origin, columns, not dropped, budget)
    warnings += header.warnings
    return Contents(
        [matrix], ids, unused, warnings=warnings, held=table.held, libraries=table.libraries
    )


def numeric_columns(
    origin: str, columns: Mapping[str, Node], drop_labels: bool, budget: Budget
) -> tuple[FoundMatrix, list[str], list[str]]:
    """A frame's numbers as one matrix, the names of its other columns, and warnings."""
    numeric = {name: node for name, node in columns.items() if _is_numeric(node, axes=1)}
    unused, warnings = [name for name in columns if name not in numeric], []
    if labels := [name for name in numeric if drop_labels and LABEL_NAME.fullmatch(name[:99])]:
        warnings.append(
            f"{origin}: left out {first_few(labels)}, named like labels. "
            "With --drop-columns, only the columns that it names are left out."
        )
    kept = {n: node for n, node in numeric.items() if n not in labels and isinstance(node, Array)}
    if not kept:
        raise InputError(f"{origin} has no column of numbers, only {first_few(list(columns))}.")
    if suspects := [name for name in kept if ID_NAME.fullmatch(name[:99])]:
        warnings.append(
            f"{origin}: column {suspects[0]} is read as a feature, but is named like ids. "
            "If it is no feature, use --drop-columns."
        )
    copy = _copied(origin, list(kept.values()), budget)
    return FoundMatrix("", copy, feature_names=Names(origin, Texts(kept))), unused, warnings


def id_column(table: Frame, budget: Budget) -> tuple[str | None, Array | None]:
    """The name and the values of the first column that could name the samples.

    The candidates are an index that pandas named, columns named like ids, and then short text.
    """
    index = table.index()
    if index and isinstance(index[0], Array):
        return None, index[0]
    names = list(table.names())
    named = [name for name in names if name in index and not _UNNAMED_INDEX.fullmatch(name)]
    named += [name for name in names if ID_NAME.fullmatch(name[:99])]
    others = sorted(names, key=lambda name: name not in index)
    for name in (*named, *(name for name in others if not LABEL_NAME.fullmatch(name[:99]))):
        if not table.is_text(name) and name not in named:
            continue
        if isinstance(column := table.get(name), Array) and len(column.shape) == 1:
            budget.grant(f"Reading {column.origin}", column.read_cost(_JUDGED_ROWS))
            first = column.read((slice(0, _JUDGED_ROWS),)).tolist()
            is_short = all(len(str(value)) <= _LONGEST_ID for value in first)
            if is_short and len(set(first)) == len(first) and column.dtype.kind != "f":
                return name, column
    return None, None


def _is_numeric(node: Node, axes: int) -> bool:
    return isinstance(node, Array) and node.is_numeric and len(node.shape) == axes


def _copied(origin: str, columns: Sequence[Array], budget: Budget) -> Array:
    """Vectors side by side, or one column of lists, as a matrix in a scratch file."""
    dtype = np.result_type(np.float32, *{column.dtype for column in columns})
    costs = (column.read_cost(column.step(_PIECE_ENTRIES)) for column in columns)
    converted = dtype.itemsize * max(column.step(_PIECE_ENTRIES) for column in columns)
    budget.grant(f"Reading {origin}", max(costs) + converted)
    file, first = ScratchFile(), columns[0]
    for column in columns:
        if column.shape != first.shape:
            raise ValueError("its columns differ in length")
        for piece in column.pieces(_PIECE_ENTRIES):
            file.append(piece.astype(dtype, copy=False))
    if len(first.shape) == 2:
        return RawArray(origin, file, 0, first.shape, dtype)
    return Transposed(_CopiedColumns(origin, file, columns, dtype))


class _CopiedColumns(RawArray):
    """A row for each column. Its survey is theirs, so that gaps and changes are still noticed."""

    def __init__(
        self, origin: str, file: ScratchFile, columns: Sequence[Array], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(origin, file, 0, (len(columns), columns[0].size), dtype)
        self._columns, self.chunks = columns, (1, max(1, min(_RUN_ROWS, self.shape[1])))

    def survey(self) -> ChunkSurvey | None:
        surveys = [column.survey() for column in self._columns]
        if not any(surveys):
            return None
        is_whole = np.array([[not own or own.present.all()] for own in surveys])
        stamps = [own and own.stamp for own in surveys]
        return ChunkSurvey(
            (1, self.shape[1]), is_whole, lambda at: self._columns[at[0]].origin, 0, stamps
        )
