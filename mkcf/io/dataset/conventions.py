"""Which of a file's arrays are its data, and what names their axes, by its format's conventions."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.files import open_file
from mkcf.io.formats import anndata, loom, netcdf, tenx
from mkcf.io.formats.contents import (
    LABEL_NAME,
    Contents,
    FoundMatrix,
    IdList,
    is_vector,
    matrices_at,
    walk,
)
from mkcf.io.formats.edges import read_edges
from mkcf.io.formats.frames import FrameTable
from mkcf.io.formats.pairs import PlinkName, find_form, read_pairs, read_plink_ids
from mkcf.io.formats.table import ID_NAME, Table, read_features
from mkcf.io.formats.text import Head, Text
from mkcf.io.formats.text_table import TextTable
from mkcf.io.ids import MATCHING_BYTES, Texts, escape, unescape
from mkcf.io.sources.sparse import Sparse, decode
from mkcf.io.sources.tree import Array, Frame, Group, Node, Transposed, listing, member
from mkcf.memory import MIB, Budget
from mkcf.options import ReadOptions

_TRUTH_NAME = re.compile(f"{LABEL_NAME.pattern}|y|gt|gnd")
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
            return from_mudata(node)
        if is_mudata or anndata.is_anndata(node):
            return from_anndata(node, picked, below)
        if loom.is_loom(node):
            return from_loom(node, picked, below)
    cells = tenx.find_contents(trail, keeps_all=options.keep_features is not None)
    if cells:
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


def from_anndata(root: Group, picked: Node, steps: list[str]) -> Contents:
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


def from_mudata(root: Group) -> Contents:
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


def from_loom(root: Group, picked: Node, steps: list[str]) -> Contents:
    """`matrix` and the layers are genes x cells. An attribute has a row for each cell or gene."""
    if not steps:
        picked = root.array("matrix")
        steps = ["matrix"]
    section = steps[0]
    cells = loom.names(root, "col_attrs")
    genes = loom.names(root, "row_attrs")
    is_of_genes = section.startswith("row_")
    if section.endswith("_graphs"):
        picked = loom.graph(picked, root.array("matrix").shape[0 if is_of_genes else 1])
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


def without_indicators(contents: Contents) -> Contents:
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


def read_table(
    source: Text | Frame,
    picked: str,
    options: ReadOptions,
    stated_ids: IdList | None,
    budget: Budget,
    is_block: bool,
) -> Contents:
    """A block, between new samples and old ones, is never a square or a triangle."""
    is_edges = options.layout == "edges"
    table: Table
    if isinstance(source, Frame):
        table = FrameTable(source, budget)
    else:
        head = Head(source, options.delimiter, budget, has_pairs=is_edges)
        form = None if is_block or is_edges else find_form(head, options)
        if form:
            return read_pairs(head, form, stated_ids, options)
        table = TextTable(head, options, may_have_totals=not is_block)
    if is_edges:
        return read_edges(table, options, stated_ids, budget)
    return read_features(table, options, is_block, picked)


def read_ids(location: str, encoding: str, stack: ExitStack, budget: Budget) -> IdList:
    """One id a line, one of PLINK's id files, or the ids.txt of an export."""
    text = open_file(location, encoding, stack).root
    if not isinstance(text, Text):
        raise InputError(f"--ids {text.origin} is not text. Give a file with one id a line.")
    budget.grant(f"Reading {text.origin}", (MATCHING_BYTES + 8) * text.most_lines())
    if PlinkName.of(location):
        return read_plink_ids(text)
    if Path(location).name == "ids.txt" and Path(location).with_name("export.json").is_file():
        return IdList(text.origin, Texts(unescape(line[:-1]) for line in text.lines()))
    ids = Texts(text.names())
    if not ids:
        raise InputError(f"--ids {text.origin} is empty. Give a file with one id a line.")
    if any("\\" in name for name in ids) and all(map(_is_as_we_write_it, ids)):
        ids = Texts(map(unescape, ids))
    # R calls a column without a name x or V1, and pandas calls it 0.
    is_named = ID_NAME.fullmatch(ids[0][:99]) or ids[0] in ("x", "V1")
    is_numbered = ids[0] == "0" and not any(map(str.isdecimal, islice(ids, 1, 9)))
    return IdList(text.origin, ids, bool(is_named or is_numbered))


def _is_as_we_write_it(name: str) -> bool:
    r"""A tab or a line break would sooner be the start of a Windows path, as in C:\new."""
    plain = unescape(name)
    return escape(plain) == name and plain.isprintable()
