"""Which of a file's arrays are its data, by its format's conventions."""

from collections.abc import Sequence
from dataclasses import replace

from mkcf.io.dataset import single_cell
from mkcf.io.dataset.indicators import without_indicators
from mkcf.io.formats import anndata, loom, netcdf, tenx
from mkcf.io.formats.contents import Contents, FoundMatrix, is_vector, matrices_at, walk
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Array, Group, Node, Transposed, member
from mkcf.options import ReadOptions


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
            return single_cell.from_mudata(node)
        if is_mudata or anndata.is_anndata(node):
            return single_cell.from_anndata(node, picked, below)
        if loom.is_loom(node):
            return single_cell.from_loom(node, picked, below)
    if cells := tenx.find_contents(trail, keeps_all=options.keep_features is not None):
        return cells
    matrices, unused = matrices_at(picked, steps[-1] if steps else "")
    if may_turn and isinstance(root, Group) and root.is_matlab:
        sizes = {_sample_count(node) for _, node in walk(root) if node.origin != picked.origin}
        matrices = [_oriented(matrix, sizes) for matrix in matrices]
    contents = without_indicators(Contents(matrices, find_ids(trail), unused))
    return _with_coordinates(contents, trail)


def find_ids(trail: list[Node]) -> Array | None:
    """The ids that go with the array at the end of `trail`, from the nearest group that has any."""
    for depth, group in reversed(list(enumerate(trail))):
        if not isinstance(group, Group):
            continue
        if trail[depth + 1 :] and loom.is_loom(group):
            section = "row_attrs" if trail[depth + 1].origin.endswith("row_attrs") else "col_attrs"
            return loom.names(group, section)
        ids = anndata.index(group) or group.get("ids")
        if isinstance(ids, Array) and ids.is_text and ids.is_vector:
            return ids
    match trail:
        case [*_, Group() as group, Array(shape=(_,)) as vector]:
            return netcdf.names_along(group, vector, 0)
    return None


def _with_coordinates(contents: Contents, trail: list[Node]) -> Contents:
    """Name a NetCDF matrix's rows and columns, and leave out the variables that describe others."""
    group = next((node for node in reversed(trail) if isinstance(node, Group)), None)
    if group is None or not any(any(_dimensions(m)) for m in contents.matrices):
        return contents
    helpers = netcdf.helper_variables(n for _, n in walk(group)) if group is trail[-1] else set()
    matrices, unused = [], list(contents.unused)
    for matrix in contents.matrices:
        *parents, name = matrix.name.split("/")
        if name in helpers:
            unused.append(matrix.name)
        elif isinstance(node := matrix.node, Array) and len(node.shape) in (2, 3):
            # The middle axis of a stack holds the samples, whether its layers come first or last.
            own = member(group, *parents)
            rows, columns = (netcdf.names_along(own, node, axis) for axis in (-2, -1))
            columns = columns if len(node.shape) == 2 else None
            matrices.append(replace(matrix, ids=contents.ids or rows, feature_names=columns))
        else:
            matrices.append(matrix)
    return replace(contents, matrices=matrices, unused=unused) if matrices else contents


def _dimensions(matrix: FoundMatrix) -> Sequence[str | None]:
    return matrix.node.dimensions if isinstance(matrix.node, Array) else ()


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
    turned = node.transposed() if isinstance(node, Sparse) else Transposed(node)
    return FoundMatrix(matrix.name, turned, remark="transposed to match the variables beside it")
