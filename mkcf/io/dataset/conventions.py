"""Which of a file's arrays are its data, and what names their axes, by its format's conventions.

They are those of AnnData, MuData, Loom and MATLAB, and the CF Conventions of NetCDF-4 and xarray.
"""

import html
import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.formats import anndata, tenx
from mkcf.io.formats.contents import LABEL_NAME, Contents, FoundMatrix, is_vector, matrices_at, walk
from mkcf.io.sources.sparse import Coordinates, Sparse, decode
from mkcf.io.sources.tree import (
    Array,
    Decoded,
    Group,
    Index,
    Node,
    Transposed,
    as_text,
    listing,
    member,
)
from mkcf.memory import MIB
from mkcf.options import ReadOptions

_TRUTH_NAME = re.compile(f"{LABEL_NAME.pattern}|y|gt|gnd")
# Loom's specification has no attribute for names. These are what loompy, anndata and Seurat write.
_LOOM_NAMES = {
    "col_attrs": ("CellID", "obs_names", "cell_names", "cell_id", "barcode", "index"),
    "row_attrs": ("Gene", "var_names", "gene_names", "gene_symbols", "gene_ids", "Accession"),
}
# The attributes in which a NetCDF variable names others that only describe it.
_REFERENCES = ("coordinates", "bounds", "climatology", "ancillary_variables", "cell_measures")
_JUDGED_SIDE = 512  # of the corner by which a matrix is judged
_JUDGING_BYTES = 16 * MIB


def find_contents(trail: list[Node], path: str, may_turn: bool, options: ReadOptions) -> Contents:
    """The data at the end of `trail`, which leads from a file's root along `path`.

    With `may_turn`, a MATLAB matrix is transposed if the other variables show that it should be.
    """
    root = trail[0]
    picked = trail[-1]
    steps = [step for step in path.split("/") if step]
    for depth, node in reversed(list(enumerate(trail))):
        if not isinstance(node, Group):
            continue
        below = steps[depth:]
        is_mudata = anndata.is_mudata(node)
        if is_mudata and below in ([], ["mod"]):
            return _from_mudata(node)
        if is_mudata or anndata.is_anndata(node):
            return _from_anndata(node, picked, below)
        if _is_loom(node):
            return _from_loom(node, picked, below)
    cells = tenx.find_contents(trail, keeps_all=options.keep_features is not None)
    if cells:
        return cells
    matrices, unused = matrices_at(picked, steps[-1] if steps else "")
    if may_turn and isinstance(root, Group) and root.is_matlab:
        sizes = {_sample_count(node) for _, node in walk(root) if node.origin != picked.origin}
        matrices = [_oriented(matrix, sizes) for matrix in matrices]
    contents = _without_indicators(Contents(matrices, find_ids(trail), unused))
    return _with_coordinates(contents, trail)


def find_ids(trail: list[Node]) -> Array | None:
    """The ids that go with the array at the end of `trail`, from the nearest group that has any."""
    for depth, group in reversed(list(enumerate(trail))):
        if not isinstance(group, Group):
            continue
        if trail[depth + 1 :] and _is_loom(group):
            section = "row_attrs" if trail[depth + 1].origin.endswith("row_attrs") else "col_attrs"
            return _loom_names(group, section)
        ids = anndata.index(group) or group.get("ids")
        if isinstance(ids, Array) and ids.is_text and ids.is_vector:
            return ids
    match trail:
        case [*_, Group() as group, Array(shape=(_,)) as vector]:
            return _names_along(group, vector, 0)
    return None


def _with_coordinates(contents: Contents, trail: list[Node]) -> Contents:
    """Name a NetCDF matrix's rows and columns, and leave out the variables that describe others."""
    group = next((node for node in reversed(trail) if isinstance(node, Group)), None)
    arrays = (matrix.node for matrix in contents.matrices if isinstance(matrix.node, Array))
    if group is None or not any(any(array.dimensions) for array in arrays):
        return contents
    helpers = _helper_variables(group) if group is trail[-1] else set()
    matrices = []
    unused = list(contents.unused)
    for matrix in contents.matrices:
        node = matrix.node
        *parents, name = matrix.name.split("/")
        if name in helpers:
            unused.append(matrix.name)
        elif isinstance(node, Array) and len(node.shape) in (2, 3):
            # The middle axis of a stack holds the samples, whether its layers come first or last.
            own = member(group, *parents)
            rows, columns = (_names_along(own, node, axis) for axis in (-2, -1))
            columns = columns if len(node.shape) == 2 else None
            matrices.append(replace(matrix, ids=contents.ids or rows, feature_names=columns))
        else:
            matrices.append(matrix)
    return replace(contents, matrices=matrices, unused=unused) if matrices else contents


def _helper_variables(group: Group) -> set[str]:
    """The names of the variables that are no data, such as latitudes or the bounds of times."""
    arrays = (node for _, node in walk(group) if isinstance(node, Array))
    return {name for array in arrays for key in _REFERENCES for name in _named_in(array, key)}


def _names_along(group: Node | None, variable: Array, axis: int) -> Array | None:
    """What names the places along an axis: text, or whole numbers that have no unit.

    That is the coordinate that `cf_role` marks as ids, or else the one named after the dimension.
    """
    dimension = variable.dimensions[axis]
    if not dimension:
        return None
    for name in (*_named_in(variable, "coordinates"), dimension):
        found = member(group, name)
        if not isinstance(found, Array):
            continue
        is_marked = "cf_role" in found.attrs and dimension in found.dimensions[:1]
        if not (is_marked or name == dimension) or found.shape[:1] != (variable.shape[axis],):
            continue
        if found.dtype == "S1" and len(found.shape) == 2:
            return _Characters(found)
        is_numbering = found.dtype.kind in "iu" and "units" not in found.attrs
        if len(found.shape) == 1 and (found.is_text or is_numbering):
            return found
    return None


def _named_in(variable: Array, attribute: str) -> list[str]:
    names = as_text(variable.attrs.get(attribute, "")).split()
    return [name.rpartition("/")[2] for name in names]


class _Characters(Array):
    """Strings as the classic data model keeps them: a row of characters for each."""

    def __init__(self, matrix: Array) -> None:
        (count, width) = matrix.shape
        self._matrix = matrix
        super().__init__(matrix.origin, (count,), np.dtype(f"S{width}"), matrix.chunks[:1])

    def read(self, index: Index) -> NDArray[Any]:
        rows = self._matrix.read((*index, slice(0, self.dtype.itemsize)))
        return np.ascontiguousarray(rows).view(self.dtype)[:, 0]

    def read_cost(self, entries: int) -> int:
        return self._matrix.read_cost(entries * self.dtype.itemsize)


def _sample_count(node: Node) -> int | None:
    """How many samples a vector or a kernel would describe."""
    if not isinstance(node, Array | Sparse):
        return None
    if is_vector(node):
        return max(node.shape) if max(node.shape, default=0) > 1 else None
    return node.shape[0] if node.shape[0] == node.shape[1] else None


def _oriented(matrix: FoundMatrix, counts: set[int | None]) -> FoundMatrix:
    """MATLAB users keep samples in rows or in columns, and only the other variables show which."""
    node = matrix.node
    if len(node.shape) != 2 or node.shape[0] in counts or node.shape[1] not in counts:
        return matrix
    return matrix.transposed("transposed to match the variables beside it")


def _from_anndata(root: Group, picked: Node, steps: list[str]) -> Contents:
    """`picked` lies at `steps` below `root`, which may also be MuData's own annotations."""
    if steps in ([], ["raw"]):
        assert isinstance(picked, Group)
        main = picked.get("X")
        if main is None:
            raise InputError(f"{picked.origin} has no X; pick a matrix with ::.{listing(picked)}")
        picked = decode(main)
        steps = [*steps, "X"]
    section = steps[0]
    matrices, unused = matrices_at(picked, steps[-1])
    is_raw = section in ("raw", "raw.X")  # the second is its name in files from before version 0.7
    genes = anndata.index(member(root, "raw", "var") if is_raw else root.get("var"))
    if section in ("X", "layers", "raw.X") or steps == ["raw", "X"]:
        matrices = [replace(m, is_features=True, feature_names=genes) for m in matrices]
    elif section == "obsm":
        matrices = [replace(m, is_features=True) for m in matrices]
    ids = genes if {"varm", "varp"} & set(steps[:2]) else anndata.index(root.get("obs"))
    return Contents(matrices, None if section == "uns" else ids, unused, "AnnData")


def _from_mudata(root: Group) -> Contents:
    """Each modality's X is a view. Modalities may hold different cells, in different orders."""
    modalities = anndata.modalities(root)
    if root.attrs.get("axis", 0) == 1:
        raise InputError(
            f"{root.origin} holds different samples in each modality (its axis is 1). Give "
            f"{' '.join(modality.origin for modality in modalities.values())} --stack"
        )
    matrices = []
    unused = []
    for name, modality in modalities.items():
        main = modality.get("X")
        if main is None:
            unused.append(f"mod/{name} (it has no X)")
            continue
        cells, genes = (anndata.index(modality.get(frame)) for frame in ("obs", "var"))
        for matrix in matrices_at(decode(main), name)[0]:
            matrices.append(replace(matrix, is_features=True, feature_names=genes, ids=cells))
    if not matrices:
        raise InputError(f"{root.origin} has no modality with an X. Pick a matrix with FILE::path.")
    return Contents(matrices, unused=unused, convention="MuData")


def _from_loom(root: Group, picked: Node, steps: list[str]) -> Contents:
    """`matrix` and the layers are genes x cells. An attribute has a row for each cell or gene."""
    if not steps:
        picked = root.array("matrix")
        steps = ["matrix"]
    section = steps[0]
    cells = _loom_names(root, "col_attrs")
    genes = _loom_names(root, "row_attrs")
    is_of_genes = section.startswith("row_")
    if section.endswith("_graphs"):
        picked = _loom_graph(picked, root.array("matrix").shape[0 if is_of_genes else 1])
    matrices, unused = matrices_at(picked, steps[-1])
    if section in ("matrix", "layers"):
        matrices = [
            FoundMatrix(m.name, Transposed(m.node), True, genes)
            for m in matrices
            if isinstance(m.node, Array)
        ]
    elif section.endswith("_attrs"):
        matrices = [replace(m, is_features=True) for m in matrices]
    elif not section.endswith("_graphs"):
        return Contents(matrices, unused=unused)
    return Contents(matrices, genes if is_of_genes else cells, unused, "Loom")


def _is_loom(group: Group) -> bool:
    return isinstance(group.get("col_attrs"), Group) and isinstance(group.get("matrix"), Array)


def _loom_names(loom: Group, section: str) -> Array | None:
    """The names of the cells, from `col_attrs`, or of the genes, from `row_attrs`."""
    for name in _LOOM_NAMES[section]:
        found = member(loom, section, name)
        if isinstance(found, Array) and found.is_vector:
            return _unescaped(found) if found.dtype.kind == "S" else found
    return None


def _loom_graph(node: Node, size: int) -> Node:
    """A group of `col_graphs` or `row_graphs` as a matrix: edges from `a` to `b`, of weight `w`."""
    if not isinstance(node, Group) or not all(map(node.get, "wab")):
        return node
    return Coordinates(node.origin, (size, size), *map(node.array, "wab"))


def _unescaped(stored: Array) -> Array:
    """Text of a fixed width, which Loom keeps in ASCII with XML entities such as &#233;."""
    unescape = np.frompyfunc(lambda text: html.unescape(as_text(text)), 1, 1)
    return Decoded(stored.origin, stored, object, lambda index: unescape(stored.read(index)))


def _without_indicators(contents: Contents) -> Contents:
    """Leave them out, each with a warning."""
    views = []
    warnings = []
    for matrix in contents.matrices:
        purpose = _apparent_purpose(matrix, others=len(contents.matrices) - 1)
        if purpose and isinstance(matrix.node, Array) and _starts_binary(matrix.node):
            warnings.append(
                f"{matrix.node.origin} is left out, as its zeros and ones look like {purpose}. "
                "If it is data, name it as a further input."
            )
        else:
            views.append(matrix)
    return replace(contents, matrices=views, warnings=warnings) if views else contents


def _apparent_purpose(matrix: FoundMatrix, others: int) -> str | None:
    """What a matrix's name or shape suggests, unless it lies in a group or a cell of views."""
    if "/" in matrix.name or len(matrix.node.shape) != 2:
        return None
    if others and _TRUTH_NAME.fullmatch(matrix.name[:99]):
        return "labels"
    if others > 1 and min(matrix.node.shape) == others:
        return f"a mask of which samples the {others} other matrices hold"
    return None


def _starts_binary(matrix: Array) -> bool:
    if matrix.read_cost(_JUDGED_SIDE**2) > _JUDGING_BYTES:
        return False
    corner = matrix.read(tuple(slice(0, min(length, _JUDGED_SIDE)) for length in matrix.shape))
    return bool(np.isin(corner, (0, 1)).all())
