"""Parquet, through pyarrow, one column at a time so that only one page is in memory.

Values are taken straight from Arrow's buffers, as `to_numpy` imports pandas, which costs 38 MiB.
"""

import json
import math
import re
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.binary import PIECE, BinaryFile
from mkcf.io.sources.sparse import Runs
from mkcf.io.sources.tree import Array, Frame, Index, Node, Opaque, Strings, inside
from mkcf.memory import MIB

_FOOTER_GROWTH = 16  # pyarrow's objects take up to so many times the footer's bytes
_USUAL_PAGE = 2 * MIB  # most writers aim at 1 MiB
_PAGE_COPIES = 4  # compressed, decompressed, decoded, and the page before it
_BATCH_ENTRIES = 2**16
_ARROW_ENTRY = 48  # bytes for one value while it is decoded, with its levels and its copies
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_TEXT_TYPES = re.compile(r"(large_)?string(_view)?|date32.*|timestamp.*|fixed_size_binary\[16\]")


class Parquet(Frame):
    """A file's columns. Its footer is parsed when one is first asked for."""

    def __init__(self, path: str, origin: str) -> None:
        self.origin = origin
        self._path = path
        self.raw = BinaryFile(path)
        if self.raw.read(self.raw.size - 4, 4).tobytes() != b"PAR1":
            raise EOFError("it ends early")
        footer = int(self.raw.read(self.raw.size - 8, 1, "<u4")[0])
        self.held = _FOOTER_GROWTH * min(footer, self.raw.size)

    @cached_property
    def file(self) -> Any:
        return pq.ParquetFile(self._path, buffer_size=PIECE, pre_buffer=False)

    @cached_property
    def _columns(self) -> dict[str, tuple[Any, int]]:
        """Each column's type, and the number of its first leaf among the file's flat columns."""
        columns = {}
        leaf = 0
        for field in self.file.schema_arrow:
            if field.name in columns:
                raise InputError(f"{self.origin} has two columns {field.name}. Rename one.")
            columns[field.name] = field.type, leaf
            leaf += _leaves(field.type)
        return columns

    @cached_property
    def _pandas(self) -> Any:
        """What pandas adds to the footer."""
        return json.loads((self.file.schema_arrow.metadata or {}).get(b"pandas", "{}"))

    @cached_property
    def _ranges(self) -> dict[str, range]:
        """An index that counts is saved as its bounds. The default one, from 0, names nothing."""
        ranges = {}
        for level in self._pandas.get("index_columns", ()):
            if isinstance(level, dict) and (level["name"] or level["start"] or level["step"] != 1):
                numbers = range(level["start"], level["stop"], level["step"])
                ranges[str(level["name"] or "__index_level_0__")] = numbers
        return ranges

    @cached_property
    def _categories(self) -> set[str]:
        columns = self._pandas.get("columns", ())
        return {one.get("field_name") for one in columns if one["pandas_type"] == "categorical"}

    def names(self) -> Iterable[str]:
        return self._columns | self._ranges

    def get(self, name: str) -> Node | None:
        origin = inside(self.origin, name)
        if name in self._ranges:
            numbers = self._ranges[name]
            return Strings(origin, len(numbers), lambda row: str(numbers[row]))
        if name not in self._columns:
            return None
        stated, leaf = self._columns[name]
        kind = _plain(stated)
        is_list = _is_list(kind)
        dtype = _dtype(kind.value_type if is_list else kind)
        if dtype is None or (is_list and dtype.kind == "O"):
            return Opaque(origin, f"of type {kind}")
        column = Column(self, name, leaf, dtype, is_list)
        column.is_category = name in self._categories or pa.types.is_dictionary(stated)
        return column

    def index(self) -> dict[str, str]:
        saved = [name for name in self._pandas.get("index_columns", ()) if isinstance(name, str)]
        levels = [name for name in saved if name in self._columns] + list(self._ranges)
        return {name: "" if _UNNAMED_INDEX.fullmatch(name) else name for name in levels}


class Column(Array):
    """A vector or, for a column of lists, a matrix. It can only be read from its first row on.

    A null is NaN among numbers, "" in text, and a row of NaN among lists.
    """

    def __init__(
        self, table: Parquet, name: str, leaf: int, dtype: np.dtype[Any], is_list: bool
    ) -> None:
        self._table = table
        self._name = name
        metadata = table.file.metadata
        self._chunks = [metadata.row_group(i).column(leaf) for i in range(metadata.num_row_groups)]
        statistics = [chunk.statistics for chunk in self._chunks]
        is_full = all(s and s.has_null_count and not s.null_count for s in statistics)
        if dtype.kind in "biu" and not is_full and (is_list or self._has_null()):
            dtype = np.dtype(np.float64)
        width = (self._width(metadata.num_rows, is_full),) if is_list else ()
        super().__init__(
            inside(table.origin, name), (metadata.num_rows, *width), dtype, (1, *width)
        )

    def _has_null(self) -> bool:
        return any(batch.null_count for batch in self._batches(_BATCH_ENTRIES))

    def _width(self, rows: int, is_full: bool) -> int:
        """The length of the lists. Without nulls, the footer's count of values gives it."""
        width, rest = divmod(sum(chunk.num_values for chunk in self._chunks), rows or 1)
        if is_full and not rest:
            return int(width)
        return next((len(row) for batch in self._batches(16) for row in batch if row.is_valid), 0)

    def _batches(self, rows: int) -> Iterator[Any]:
        for batch in self._table.file.iter_batches(rows, columns=[self._name], use_threads=False):
            column = batch.column(self._name)
            yield getattr(column, "storage", column)

    def pieces(self, entries: int) -> Iterator[NDArray[Any]]:
        """Runs of whole rows, of at most about `entries` values."""
        top = 0
        width = max(1, math.prod(self.shape[1:]))
        for batch in self._batches(max(1, min(entries, _BATCH_ENTRIES) // width)):
            yield self._rows(batch, top) if len(self.shape) == 2 else _values(batch, self.dtype)
            top += len(batch)

    def _rows(self, lists: Any, top: int) -> NDArray[Any]:
        width = self.shape[1]
        valid = _is_valid(lists)
        if pa.types.is_fixed_size_list(lists.type):
            starts = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
        else:
            starts = _values(lists.offsets, np.dtype(np.int64))
        odd = np.flatnonzero(valid & (np.diff(starts) != width))
        if len(odd):
            raise InputError(
                f"{self.origin} has lists of different lengths: row {top + odd[0]} (counted from "
                f"0) has {np.diff(starts)[odd[0]]} values. Give every row the same number."
            )
        rows = np.empty((len(lists), width), self.dtype)
        rows[valid] = _values(lists.values, self.dtype)[starts[:-1][valid, None] + np.arange(width)]
        if not valid.all():
            rows[~valid] = np.nan
        return rows

    def read(self, index: Index) -> NDArray[Any]:
        """It holds all the rows above too, so it is only for the first few."""
        stop = index[0].stop
        runs = Runs(self.pieces(stop * math.prod(self.shape[1:])), self.dtype, *self.shape[1:])
        return runs.take(stop)[index].astype(self.dtype)

    def read_cost(self, entries: int) -> int:
        pages = max(map(self._page_bytes, self._chunks), default=0)
        return _PAGE_COPIES * pages + PIECE + _ARROW_ENTRY * min(entries, self.size)

    def _page_bytes(self, chunk: Any) -> int:
        """The size of a dictionary and a page. Some writers put 100 MB in one page."""
        if chunk.total_uncompressed_size <= _USUAL_PAGE:
            return int(chunk.total_uncompressed_size)
        offsets = filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset))
        return max(_USUAL_PAGE, sum(_page_size(self._table.raw, offset) for offset in offsets))


def _page_size(file: BinaryFile, offset: int) -> int:
    """The second field of a page's header, which Thrift writes as a zigzag varint from byte 3."""
    zigzag = 0
    for place, byte in enumerate(file.read(offset + 3, 5).tolist()):
        zigzag |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return zigzag >> 1


def _plain(kind: Any) -> Any:
    """A type without the wrapping of a dictionary or an extension."""
    return kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _leaves(kind: Any) -> int:
    kind = _plain(kind)
    return sum(_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def _dtype(kind: Any) -> np.dtype[Any] | None:
    """NumPy's type for Arrow's numbers, or for what can be read as text: also dates and UUIDs."""
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        letter = "f" if pa.types.is_floating(kind) else str(kind)[0]
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    return np.dtype(object) if _TEXT_TYPES.fullmatch(str(kind)) else None


def _values(array: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if pa.types.is_timestamp(array.type):
        times = _values(array.view(pa.int64()), np.dtype(np.int64)).view(f"M8[{array.type.unit}]")
        return np.where(_is_valid(array), np.datetime_as_string(times, "auto"), "").astype(object)
    if dtype.kind == "O":
        return np.array(list(map(_text, array.to_pylist())), object)
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return np.array(array.to_pylist(), dtype)  # None becomes NaN
    stored = np.frombuffer(array.buffers()[1] or b"", _dtype(array.type), array.offset + len(array))
    values = stored[array.offset :].astype(dtype)
    if array.null_count and dtype.kind == "f":
        values[~_is_valid(array)] = np.nan
    return values


def _text(value: Any) -> str:
    return str(uuid.UUID(bytes=value) if isinstance(value, bytes) else value or "")


def _is_valid(array: Any) -> NDArray[np.bool_]:
    if not array.null_count:
        return np.ones(len(array), bool)
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(bool)
