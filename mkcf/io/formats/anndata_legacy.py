"""AnnData from before version 0.7, presented in today's layout.

Those files keep `obs`, `var`, `obsm` and `varm` as arrays of records, a column's categories in
`uns`, and the parts of `raw` at the top, as `raw.X`, `raw.var` and `raw.varm`.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from mkcf.io.sources.tree import Array, ChunkSurvey, Group, Index, Members, Node, inside, member


def modernized(node: Node) -> Node:
    """An old AnnData file in today's layout. Anything else is returned as it is."""
    if isinstance(node, Group) and _fields(node.get("obs")) and node.get("X") is not None:
        return _Legacy(node, "", node.origin)
    return node


def _fields(node: Node | None) -> tuple[str, ...]:
    return (node.dtype.names or ()) if isinstance(node, Array) and len(node.shape) == 1 else ()


class _Legacy(Group):
    """The file's members whose names start with `prefix`, which is "" or "raw."."""

    def __init__(self, file: Group, prefix: str, origin: str) -> None:
        self._file, self._prefix, self.origin = file, prefix, origin

    def names(self) -> Iterable[str]:
        own = (name for name in self._file.names() if name.startswith(self._prefix))
        return {name.removeprefix(self._prefix).partition(".")[0] for name in own}

    def get(self, name: str) -> Node | None:
        origin = inside(self.origin, name)
        if name == "raw" and not self._prefix and self._file.get("raw.X") is not None:
            return _Legacy(self._file, "raw.", origin)
        node = self._file.get(self._prefix + name)
        if not isinstance(node, Array) or not (fields := _fields(node)):
            return node
        group = Members(origin, {field: partial(self._column, node, field) for field in fields})
        if name in ("obs", "var"):
            group.attrs = {"_index": fields[0], "column-order": fields[1:]}
        return group

    def _column(self, records: Array, name: str) -> Node:
        field = _Field(records, name)
        if field.is_numeric and (categories := member(self._file, "uns", f"{name}_categories")):
            return Members(field.origin, {"codes": lambda: field, "categories": lambda: categories})
        return field


class _Field(Array):
    """One field of a vector of records. A field that holds several numbers is a matrix."""

    def __init__(self, records: Array, name: str) -> None:
        field = records.dtype[name]
        shape, chunks = records.shape + field.shape, records.chunks + field.shape
        super().__init__(inside(records.origin, name), shape, field.base, chunks)
        self._records, self._name = records, name

    def read(self, index: Index) -> NDArray[Any]:
        values: NDArray[Any] = self._records.read(index[:1])[self._name]
        return values[:, *index[1:]].copy()

    def read_cost(self, entries: int) -> int:
        rows = -(-entries // max(1, math.prod(self.shape[1:])))
        return self._records.read_cost(rows) + super().read_cost(entries)

    def survey(self) -> ChunkSurvey | None:
        if not (whole := self._records.survey()):
            return None
        present = whole.present.reshape(-1, *[1] * (len(self.shape) - 1))
        cell = whole.cell + self.shape[1:]
        return replace(whole, cell=cell, present=present, name=lambda at: whole.name(at[:1]))
