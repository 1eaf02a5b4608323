"""Matrix Market, parsed once into a temporary file."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.binary import BinaryFile
from mkcf.io.formats.text import Text
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.sparse import Coordinates
from mkcf.io.sources.tree import Array, Index, Node, Transposed, damaged, extent

BANNER = "%%matrixmarket"
_LINES = 2**14  # parsed at once


def open_mtx(text: Text) -> Node:
    origin = text.origin
    lines = text.lines()
    _, _, layout, field, symmetry = next(lines).lower().split()
    if field == "complex" or symmetry not in ("general", "symmetric"):
        raise InputError(f"{origin} is {field} and {symmetry}. Save it as real and general.")
    body = (line for line in lines if line.strip() and not line.startswith("%"))
    rows, columns, *stated = map(int, next(body).split())
    mirrored = symmetry == "symmetric"
    if mirrored and rows != columns:
        raise damaged(origin, "it is symmetric but not square")
    if layout == "coordinate":
        return _coordinates(body, origin, (rows, columns), stated[0], field == "pattern", mirrored)
    file = ScratchFile()
    count = rows * (rows + 1) // 2 if mirrored else rows * columns
    for batch in _numbers(body, np.dtype([("value", "f8")]), count):
        file.append(batch)
    if mirrored:
        return _Triangle(origin, file, rows)
    return Transposed(RawArray(origin, file, 0, (columns, rows), np.dtype("f8")))


def _numbers(lines: Iterator[str], record: np.dtype[Any], count: int) -> Iterator[NDArray[Any]]:
    found = 0
    for first in lines:
        batch = np.loadtxt(chain([first], islice(lines, _LINES)), record, ndmin=1, comments=None)
        found += len(batch)
        yield batch
    if found != count:
        raise ValueError(f"it has {found:,} entries where its header says {count:,}")


def _coordinates(
    lines: Iterator[str], origin: str, shape: Any, count: int, pattern: bool, mirrored: bool
) -> Coordinates:
    fields = [("row", "i4"), ("column", "i4"), ("value", "f8")]
    files = [ScratchFile() for _ in fields]
    stored = 0
    for batch in _numbers(lines, np.dtype(fields[:2] if pattern else fields), count):
        rows = batch["row"] - 1
        columns = batch["column"] - 1
        values = np.ones(len(batch)) if pattern else batch["value"]
        off = (rows != columns) & mirrored
        parts = np.r_[rows, columns[off]], np.r_[columns, rows[off]], np.r_[values, values[off]]
        for file, part in zip(files, parts, strict=True):
            file.append(part)
        stored += len(parts[0])
    row, column, value = (
        RawArray(origin, file, 0, (stored,), np.dtype(dtype))
        for file, (_, dtype) in zip(files, fields, strict=True)
    )
    return Coordinates(origin, shape, value, row, column)


class _Triangle(Array):
    """A symmetric matrix of which each row is stored from the diagonal on."""

    def __init__(self, origin: str, file: BinaryFile, side: int) -> None:
        super().__init__(origin, (side, side), np.dtype("f8"), (1, 1))
        self._file = file

    def read(self, index: Index) -> NDArray[Any]:
        rows, columns = index
        out = np.empty(extent(index))
        self._fill(out, rows, columns)
        self._fill(out.T, columns, rows)
        return out

    def _fill(self, out: NDArray[Any], rows: slice, columns: slice) -> None:
        for row in range(rows.start, min(rows.stop, columns.stop)):
            first = max(row, columns.start)
            offset = 8 * (row * self.shape[0] - row * (row + 1) // 2 + first)
            line = self._file.read(offset, columns.stop - first, "f8")
            out[row - rows.start, first - columns.start :] = line
