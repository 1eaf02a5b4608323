"""AnnData's and MuData's documented encodings, in HDF5 or Zarr.

Files from before version 0.7 are presented in today's layout. They keep `obs`, `var`, `obsm` and
`varm` as arrays of records, a column's categories in `uns`, and the parts of `raw` at the top, as
`raw.X`, `raw.var` and `raw.varm`.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.sources.tree import (
    Array,
    ChunkSurvey,
    Decoded,
    Frame,
    Group,
    Index,
    Members,
    Node,
    as_text,
    damaged,
    inside,
    member,
)


def is_anndata(group: Group) -> bool:
    """Old files have no attribute that says so, and are known by their `obs` and `X`."""
    if as_text(group.attrs.get("encoding-type")) == "anndata":
        return True
    frame = group.get("obs")
    is_frame = isinstance(frame, Group) or (isinstance(frame, Array) and frame.dtype.names)
    return bool(is_frame) and group.get("X") is not None


def is_mudata(group: Group) -> bool:
    if as_text(group.attrs.get("encoding-type")) == "MuData":
        return True
    return isinstance(group.get("mod"), Group) and index(group.get("obs")) is not None


def modalities(mudata: Group) -> dict[str, Group]:
    """Each modality's AnnData, in the order that the file states."""
    folder = mudata.get("mod")
    if not isinstance(folder, Group):
        raise damaged(mudata.origin, "it has no group mod")
    stated = [as_text(name) for name in folder.attrs.get("mod-order", ())]
    found = {name: folder.get(name) for name in stated or folder.sorted_names()}
    absent = [name for name, node in found.items() if node is None]
    if absent:
        raise damaged(mudata.origin, f"its modality {absent[0]} is missing")
    return {name: node for name, node in found.items() if isinstance(node, Group)}


def index(frame: Node | None) -> Array | None:
    """The row names of a data frame, such as `obs`. None for anything but a data frame."""
    if not isinstance(frame, Group) or "_index" not in frame.attrs:
        return None
    names = frame.get(as_text(frame.attrs["_index"]))
    if names is None:
        raise damaged(frame.origin, "its index is missing")
    return vector(names, frame)


def vector(node: Node, frame: Node | None) -> Array:
    """A plain, categorical or nullable column. A missing value reads as NaN, or as "" in text."""
    if isinstance(node, Group) and node.get("mask"):
        return _nullable(node)
    if isinstance(node, Group) and node.get("codes"):
        return _categorical(node.origin, node.array("codes"), node.get("categories"))
    if not isinstance(node, Array) or not node.is_vector:
        raise InputError(f"{node.origin} is not a vector. Pick one with FILE::path.")
    # anndata 0.7 keeps a column's categories in a group of the frame.
    categories = member(frame, "__categories", node.origin.rpartition("/")[2])
    return _categorical(node.origin, node, categories) if categories else node


class DataFrame(Frame):
    """A group that encodes a data frame. Its index is its first column, as in a CSV file."""

    def __init__(self, group: Group) -> None:
        self.origin = group.origin
        self._group = group
        self._index = as_text(group.attrs["_index"])

    def names(self) -> Iterable[str]:
        return dict.fromkeys(
            [self._index, *map(as_text, self._group.attrs.get("column-order", ()))]
        )

    def get(self, name: str) -> Node:
        node = self._group.get(name)
        if node is None:
            raise damaged(self.origin, f"its column {name} is missing")
        return vector(node, self._group)

    def index(self) -> dict[str, str]:
        return {self._index: "" if self._index == "_index" else self._index}


def _nullable(group: Group) -> Array:
    stored = group.array("values")
    mask = group.array("mask")
    dtype, missing = (float, np.nan) if stored.is_numeric else (object, "")

    def decode(index: Index) -> NDArray[Any]:
        values: NDArray[Any] = stored.read(index).astype(dtype)
        values[mask.read(index).astype(bool)] = missing
        return values

    return Decoded(group.origin, stored, dtype, decode)


def _categorical(origin: str, stored: Array, categories: Node | None) -> Array:
    if categories is None:
        raise damaged(origin, "it has no categories")
    names = vector(categories, None)
    is_numeric = names.dtype.kind in "bf"

    @cache
    def values() -> NDArray[Any]:
        """The value of each code. The code -1 takes the last."""
        if is_numeric:
            return np.array([*names.entries(2**12), np.nan], float)
        return np.array([*map(as_text, names.entries(2**12)), ""], object)

    def decode(index: Index) -> NDArray[Any]:
        codes = stored.read(index)
        if codes.size and not -1 <= codes.min() <= codes.max() < names.size:
            raise damaged(origin, "a code has no category")
        return np.asarray(values()[codes])

    column = Decoded(origin, stored, float if is_numeric else object, decode)
    column.is_category = True
    return column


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
        self._file = file
        self._prefix = prefix
        self.origin = origin

    def names(self) -> Iterable[str]:
        own = (name for name in self._file.names() if name.startswith(self._prefix))
        return {name.removeprefix(self._prefix).partition(".")[0] for name in own}

    def get(self, name: str) -> Node | None:
        origin = inside(self.origin, name)
        if name == "raw" and not self._prefix and self._file.get("raw.X") is not None:
            return _Legacy(self._file, "raw.", origin)
        node = self._file.get(self._prefix + name)
        fields = _fields(node)
        if not isinstance(node, Array) or not fields:
            return node
        group = Members(origin, {field: partial(self._column, node, field) for field in fields})
        if name in ("obs", "var"):
            group.attrs = {"_index": fields[0], "column-order": fields[1:]}
        return group

    def _column(self, records: Array, name: str) -> Node:
        field = _Field(records, name)
        categories = member(self._file, "uns", f"{name}_categories")
        if field.is_numeric and categories:
            return Members(field.origin, {"codes": lambda: field, "categories": lambda: categories})
        return field


class _Field(Array):
    """One field of a vector of records. A field that holds several numbers is a matrix."""

    def __init__(self, records: Array, name: str) -> None:
        field = records.dtype[name]
        shape = records.shape + field.shape
        chunks = records.chunks + field.shape
        super().__init__(inside(records.origin, name), shape, field.base, chunks)
        self._records = records
        self._name = name

    def read(self, index: Index) -> NDArray[Any]:
        values: NDArray[Any] = self._records.read(index[:1])[self._name]
        return values[:, *index[1:]].copy()

    def read_cost(self, entries: int) -> int:
        rows = -(-entries // max(1, math.prod(self.shape[1:])))
        return self._records.read_cost(rows) + super().read_cost(entries)

    def survey(self) -> ChunkSurvey | None:
        whole = self._records.survey()
        if not whole:
            return None
        present = whole.present.reshape(-1, *[1] * (len(self.shape) - 1))
        cell = whole.cell + self.shape[1:]
        return replace(whole, cell=cell, present=present, name=lambda at: whole.name(at[:1]))
