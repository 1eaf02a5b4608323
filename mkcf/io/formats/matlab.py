"""MATLAB v5 to v7, and the cell arrays and text that v7.3 shares with them.

scipy.io.loadmat would hold a whole variable; this finds where its bytes are. A file is a run of
elements, each a type, a length and a body. A variable is a matrix element, perhaps deflated, whose
body is elements again: flags, dimensions, name, then the content.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.io.binary import BinaryFile
from mkcf.io.sources import limits
from mkcf.io.sources.raw import RawArray, Unpacked, inflate
from mkcf.io.sources.sparse import Compressed
from mkcf.io.sources.tree import (
    Array,
    Members,
    MemoryArray,
    Node,
    Opaque,
    Shape,
    Strings,
    Transposed,
    inside,
)

_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8"}
_TYPES |= {13: "u8", 16: "u1", 17: "u2", 18: "u4"}
_DEFLATED = 15
_UTF8 = 16
_CELL = 1
_STRUCT = 2
_CHAR = 4
_SPARSE = 5
_OBJECT = 17
_NUMERIC = dict(enumerate(["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], 6))
_COMPLEX = 0x800
_LOGICAL = 0x200


class Variables(Members):
    is_matlab = True


def characters(codes: Array) -> Node:
    """A char matrix: one string for each row, padded with spaces."""
    if len(codes.shape) != 2:
        return Opaque(codes.origin, "text with more than two axes")
    rows, width = codes.shape
    limits.check(codes.origin, "characters in a string", width, limits.LINE)
    encoding = {1: "utf-8", 2: "utf-16-le", 4: "utf-32-le"}[codes.dtype.itemsize]

    def text(row: int) -> str:
        line = codes.read((slice(row, row + 1), slice(0, width)))
        decoded = line.astype(codes.dtype.newbyteorder("<")).tobytes().decode(encoding)
        return decoded.rstrip(" ") if rows > 1 else decoded

    return Strings(codes.origin, rows, text)


def cell_array(origin: str, count: int, cell: Callable[[int, str], Node]) -> Node:
    """A vector of text if the cells hold only text, and otherwise a group with members 0, 1, ..."""

    def text(number: int) -> str:
        content = cell(number, origin)
        return content.text(0) if isinstance(content, Strings) and content.size else ""

    # A cell array too long to be a group can only be text, so its first cells settle it.
    judged = (cell(i, origin) for i in range(count if count <= limits.LAYERS else 16))
    filled = (content for content in judged if not _is_empty(content))
    if isinstance(next(filled, None), Strings) and all(isinstance(c, Strings) for c in filled):
        return Strings(origin, count, text)
    if count > limits.LAYERS:
        return Opaque(origin, f"a cell array of more than {limits.LAYERS} cells")
    return Variables(
        origin, {str(i): partial(cell, i, inside(origin, str(i))) for i in range(count)}
    )


def _is_empty(content: Node) -> bool:
    if isinstance(content, Array):
        return not content.size
    return isinstance(content, Opaque) and content.kind == "empty"


@dataclass(frozen=True)
class _Element:
    file: BinaryFile
    order: str
    type: int
    start: int
    size: int

    def children(self) -> Iterator["_Element"]:
        offset = self.start
        end = self.start + self.size
        while offset < end:
            kind, size = self.file.read(offset, 2, f"{self.order}u4").tolist()
            if kind >> 16:  # a small element, packed into its tag
                yield replace(self, type=kind & 0xFFFF, start=offset + 4, size=min(kind >> 16, 4))
                size = 0
            elif offset + 8 + size > end:
                raise EOFError("a variable ends early")
            else:
                yield replace(self, type=kind, start=offset + 8, size=size)
            offset += 8 + size + (0 if kind == _DEFLATED else -size % 8)

    def inflated(self) -> "_Element":
        if self.type != _DEFLATED:
            return self
        pieces = inflate(self.file.pieces(self.start, self.size))
        first = next(pieces)
        kind, size = np.frombuffer(first, f"{self.order}u4", 2).tolist()
        return _Element(Unpacked(chain([first], pieces), 8 + size), self.order, kind, 8, size)

    def array(self, origin: str, shape: Shape | None = None) -> RawArray:
        dtype = np.dtype(self.order + _TYPES[self.type])
        shape = (self.size // dtype.itemsize,) if shape is None else shape
        if math.prod(shape) * dtype.itemsize > self.size:
            raise EOFError("a variable has fewer values than its shape says")
        return RawArray(origin, self.file, self.start, shape, dtype)

    def small(self, origin: str) -> NDArray[Any]:
        limits.check(origin, "bytes of names or dimensions", self.size, limits.LINE)
        return self.array(origin).values()


def open_mat(file: BinaryFile, origin: str) -> Node:
    order = "<" if file.read(126, 2).tobytes() == b"IM" else ">"
    variables = {}
    for number, element in enumerate(_Element(file, order, 0, 128, file.size - 128).children(), 1):
        limits.check(origin, "or more variables", number, limits.MEMBERS)
        flags, second, third = islice(element.inflated().children(), 3)
        is_object = flags.small(origin)[0] & 0xFF == _OBJECT  # which has no dimensions
        name = (second if is_object else third).small(origin).tobytes().decode()
        if name:
            variables[name] = partial(_variable, element, inside(origin, name))
    return Variables(origin, variables)


def _variable(element: _Element, origin: str) -> Node:
    if not element.size:
        return Opaque(origin, "empty")
    matrix = element.inflated()
    parts = matrix.children()
    flags = int(next(parts).small(origin)[0])
    kind = flags & 0xFF
    if kind not in (_CELL, _STRUCT, _CHAR, _SPARSE, *_NUMERIC):
        return Opaque(origin, "a MATLAB object")
    if flags & _COMPLEX:
        return Opaque(origin, "complex")
    shape = tuple(next(parts).small(origin).tolist())
    next(parts)  # the name
    if kind == _CELL:
        count = math.prod(shape)
        limits.check(origin, "cells", count, limits.CELLS)
        spans = np.fromiter(((cell.start, cell.size) for cell in parts), (np.int64, 2), count)

        def cell(number: int, where: str) -> Node:
            start, size = spans[number].tolist()
            return _variable(replace(matrix, start=start, size=size), where)

        return cell_array(origin, count, cell)
    if kind == _STRUCT:
        return _struct(parts, origin) if math.prod(shape) == 1 else Opaque(origin, "a struct array")
    if kind == _SPARSE:
        rows, pointers, data = islice(parts, 3)
        stored = (int(pointers.array(origin).values()[-1]),)  # more may be allocated
        data = replace(data, type=2) if flags & _LOGICAL else data  # tagged as doubles, wrongly
        values = data.array(origin, stored)
        indices = rows.array(origin, stored)
        return Compressed(origin, shape, values, indices, pointers.array(origin), by_rows=False)
    content = next(parts)
    if kind == _CHAR and content.type == _UTF8 and content.size != math.prod(shape):
        text = content.small(origin).tobytes().decode().encode("utf-32-le")
        return characters(MemoryArray(origin, np.frombuffer(text, "<u4").reshape(shape, order="F")))
    array = Transposed(content.array(origin, shape[::-1]))
    return characters(array) if kind == _CHAR else array


def _struct(parts: Iterator[_Element], origin: str) -> Node:
    width = int(next(parts).small(origin)[0])
    names = next(parts).small(origin).view(f"S{width}")
    fields = zip(map(bytes.decode, names[: limits.MEMBERS + 1]), parts, strict=False)
    return Variables(origin, {n: partial(_variable, part, inside(origin, n)) for n, part in fields})
