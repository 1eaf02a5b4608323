"""Loom: HDF5 with genes in rows and cells in columns, and attributes and graphs for each."""

import html
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.io.sources.sparse import Coordinates
from mkcf.io.sources.tree import Array, ChunkSurvey, Group, Index, Node, as_text, member

# The specification has no attribute for names. These are what loompy, anndata and Seurat write.
_NAMES = {
    "col_attrs": ("CellID", "obs_names", "cell_names", "cell_id", "barcode", "index"),
    "row_attrs": ("Gene", "var_names", "gene_names", "gene_symbols", "gene_ids", "Accession"),
}


def is_loom(group: Group) -> bool:
    return isinstance(group.get("col_attrs"), Group) and isinstance(group.get("matrix"), Array)


def names(loom: Group, section: str) -> Array | None:
    """The names of the cells, from `col_attrs`, or of the genes, from `row_attrs`."""
    for name in _NAMES[section]:
        found = member(loom, section, name)
        if isinstance(found, Array) and found.is_vector:
            return _Unescaped(found) if found.dtype.kind == "S" else found
    return None


def graph(node: Node, size: int) -> Node:
    """A group of `col_graphs` or `row_graphs` as a matrix: edges from `a` to `b`, of weight `w`."""
    if not isinstance(node, Group) or not all(map(node.get, "wab")):
        return node
    return Coordinates(node.origin, (size, size), *map(node.array, "wab"))


class _Unescaped(Array):
    """Text of a fixed width, which Loom keeps in ASCII with XML entities such as &#233;."""

    def __init__(self, stored: Array) -> None:
        super().__init__(stored.origin, stored.shape, np.dtype(object), stored.chunks)
        self._stored = stored

    def read(self, index: Index) -> NDArray[Any]:
        stored = self._stored.read(index)
        texts = [html.unescape(as_text(text)) for text in stored.flat]
        return np.array(texts, object).reshape(stored.shape)

    def read_cost(self, entries: int) -> int:
        return self._stored.read_cost(entries) + entries * self._stored.dtype.itemsize

    def survey(self) -> ChunkSurvey | None:
        return self._stored.survey()
