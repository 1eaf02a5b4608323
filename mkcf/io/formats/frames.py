"""A data frame as a table: a Parquet file, or a frame in AnnData.

Its columns are stored apart, so the numbers are first copied into one scratch file.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from mkcf.errors import InputError
from mkcf.io.formats.table import Kind, Rows, Table
from mkcf.io.formats.text import HEAD_ROWS, missing_value
from mkcf.io.ids import REPEATS_BYTES, Texts
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.tree import Array, ChunkSurvey, Frame, Transposed, as_text
from mkcf.memory import Budget
from mkcf.spans import with_spans

_PIECE_ENTRIES = 2**16
_BLOCK_ROWS = 2**13
_RUN_ROWS = 2**10  # the fewest values worth reading from one column of the copy


class FrameTable(Table):
    def __init__(self, frame: Frame, budget: Budget) -> None:
        self.origin = frame.origin
        self.warnings = []
        self._budget = budget.less(frame.held)
        self._budget.grant(f"Reading {frame.origin}", 0)
        names = list(frame.names())
        index = frame.index()
        self.width = len(names)
        self.index = [names.index(name) for name in index]
        self.header = [index.get(name, name) for name in names]
        self._node = cache(lambda column: frame.get(names[column]))

    def _column(self, column: int, entries: int) -> Array:
        """A column, with room to read so many entries at once."""
        array = self._node(column)
        if not isinstance(array, Array):
            raise InputError(f"{self.origin}: mkcf cannot read column {self.name(column)}.")
        step = array.step(entries)
        self._budget.grant(f"Reading {self.origin}", array.read_cost(step) + 8 * step)
        return array

    def kind(self, column: int) -> Kind:
        node = self._node(column)
        if not isinstance(node, Array):
            return "other"
        if node.is_text or node.is_category:
            return "text"
        if not node.is_numeric:
            return "other"
        return "number" if len(node.shape) == 1 else "lists"

    def cells(self, column: int) -> list[str]:
        if self.kind(column) not in ("number", "text"):
            return []
        array = self._column(column, HEAD_ROWS)
        return list(map(_cell, array.read((slice(0, min(array.size, HEAD_ROWS)),)).tolist()))

    def is_whole(self, column: int) -> bool:
        node = self._node(column)
        is_float = isinstance(node, Array) and node.dtype.kind == "f"
        return not is_float and super().is_whole(column)

    def place(self, row: int) -> str:
        return f"row {row} (counted from 0)"

    def require_room(self, rows: int, row_bytes: int) -> None:
        arrays = (node for node in map(self._node, range(self.width)) if isinstance(node, Array))
        self._budget.grant(f"Reading {self.origin}", next(arrays).shape[0] * row_bytes)

    def _values(self, column: int) -> Iterator[Any]:
        return self._column(column, _BLOCK_ROWS).entries(_BLOCK_ROWS)

    def blocks(
        self, texts: Sequence[int], numbers: Sequence[int] = (), may_pack: bool = False
    ) -> Iterator[Rows]:
        columns = [map(_cell, self._values(column)) for column in texts]
        columns += map(self._values, numbers)  # type: ignore[arg-type]
        for top in itertools.count(0, _BLOCK_ROWS):
            parts = [list(itertools.islice(column, _BLOCK_ROWS)) for column in columns]
            count = len(parts[0])
            if not count:
                return
            values = np.array(parts[len(texts) :], np.float64).reshape(len(numbers), count)
            yield Rows(range(top, top + count), parts[: len(texts)], values.T)

    def matrix(
        self, columns: Sequence[int], id_column: int | None, allows_gaps: bool
    ) -> tuple[Array, Texts]:
        arrays = [self._column(column, _PIECE_ENTRIES) for column in columns]
        first = arrays[0]
        dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
        file = ScratchFile()
        for column, array in zip(columns, arrays, strict=True):
            if array.shape != first.shape:
                raise ValueError("its columns differ in length")
            for rows, piece in with_spans(array.pieces(_PIECE_ENTRIES)):
                if not allows_gaps and np.isnan(piece).any():
                    place = self.place(rows.start + np.argwhere(np.isnan(piece))[0, 0])
                    where = f"{self.origin}: {place}, column {self.name(column)},"
                    raise missing_value(where, "null or NaN")
                file.append(piece.astype(dtype, copy=False))
        ids = Texts()
        if id_column is not None:
            self.require_room(first.shape[0], REPEATS_BYTES)
            ids.extend(map(_cell, self._values(id_column)))
        if len(first.shape) == 2:
            return RawArray(first.origin, file, 0, first.shape, dtype), ids
        return Transposed(_CopiedColumns(self.origin, file, arrays, dtype)), ids


def _cell(value: object) -> str:
    """A value as it would stand in a CSV file, where NaN is an empty cell."""
    return as_text(value) if value == value else ""


class _CopiedColumns(RawArray):
    """A row for each column. Its survey is theirs, so that gaps and changes are still noticed."""

    def __init__(
        self, origin: str, file: ScratchFile, columns: Sequence[Array], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(origin, file, 0, (len(columns), columns[0].size), dtype)
        self._columns = columns
        self.chunks = 1, max(1, min(_RUN_ROWS, self.shape[1]))

    def survey(self) -> ChunkSurvey | None:
        surveys = [column.survey() for column in self._columns]
        if not any(surveys):
            return None
        is_whole = np.array([[not own or own.present.all()] for own in surveys])
        stamps = [own and own.stamp for own in surveys]
        return ChunkSurvey(
            (1, self.shape[1]), is_whole, lambda at: self._columns[at[0]].origin, 0, stamps
        )
