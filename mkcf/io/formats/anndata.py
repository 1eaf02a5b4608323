"""AnnData's and MuData's documented encodings, in HDF5 or Zarr."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.sources.encoding import Encoding
from mkcf.io.sources.tree import (
    Array,
    ChunkSurvey,
    Group,
    Index,
    MemoryArray,
    Node,
    Opaque,
    as_text,
    damaged,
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
    if not isinstance(folder := mudata.get("mod"), Group):
        raise damaged(mudata.origin, "it has no group mod")
    stated = [as_text(name) for name in folder.attrs.get("mod-order", ())]
    found = {name: folder.get(name) for name in stated or folder.sorted_names()}
    if absent := [name for name, node in found.items() if node is None]:
        raise damaged(mudata.origin, f"its modality {absent[0]} is missing")
    return {name: node for name, node in found.items() if isinstance(node, Group)}


def index(frame: Node | None) -> Array | None:
    """The row names of a data frame, such as `obs`. None for anything but a data frame."""
    if not isinstance(frame, Group) or "_index" not in frame.attrs:
        return None
    names = frame.get(as_text(frame.attrs["_index"]))
    if isinstance(names, Group) and names.get("codes"):
        return MemoryArray(names.origin, column(names, frame)[0])
    if isinstance(names, Group):  # nullable strings
        return names.array("values")
    if not isinstance(names, Array):
        raise damaged(frame.origin, "its index is missing")
    return names


def column(node: Node, frame: Node | None) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A vector's values and which are missing, be it plain, categorical or nullable."""
    categories = None
    if isinstance(node, Group) and node.get("mask"):
        return node.array("values").whole(), node.array("mask").whole().astype(bool)
    if isinstance(node, Group) and node.get("codes"):
        categories, node = node.get("categories"), node.array("codes")
    else:
        categories = _categories_beside(node, frame)
    if not isinstance(node, Array) or not node.is_vector:
        raise InputError(f"{node.origin} is not a vector. Pick one with FILE::path.")
    values = node.whole()
    if categories is None and node.is_numeric:
        values = values.view((encoding := Encoding(node)).dtype)
        return values, encoding.is_missing(values)
    if categories is None:
        return values, np.zeros(len(values), bool)
    names = column(categories, None)[0]
    if len(values) and not -1 <= values.min() <= values.max() < len(names):
        raise damaged(node.origin, "a code has no category")
    return np.append(names, np.zeros(1, names.dtype))[values], values < 0


def columns(frame: Group) -> Iterator[tuple[str, Node]]:
    """A data frame's columns in order. Those of numbers are arrays, with NaN where missing."""
    for name in map(as_text, frame.attrs.get("column-order", ())):
        if (node := frame.get(name)) is None:
            raise damaged(frame.origin, f"its column {name} is missing")
        if member(node, "codes") or _categories_beside(node, frame):
            node = Opaque(node.origin, "categorical")
        elif isinstance(node, Group) and node.get("mask") and node.array("values").is_numeric:
            node = _Nullable(node)
        yield name, node


def _categories_beside(codes: Node, frame: Node | None) -> Node | None:
    """anndata 0.7 keeps a column's categories in a group of the frame."""
    return member(frame, "__categories", codes.origin.rpartition("/")[2])


class _Nullable(Array):
    """A column of pandas' nullable numbers, which is stored as values and a mask."""

    def __init__(self, group: Group) -> None:
        self._values, self._mask = group.array("values"), group.array("mask")
        super().__init__(group.origin, self._values.shape, np.dtype("f8"), self._values.chunks)

    def read(self, index: Index) -> NDArray[Any]:
        return np.where(self._mask.read(index), np.nan, self._values.read(index))

    def read_cost(self, entries: int) -> int:
        return self._values.read_cost(entries) + self._mask.read_cost(entries) + 8 * entries

    def survey(self) -> ChunkSurvey | None:
        return self._values.survey()
