"""10x Genomics' matrices, which are genes x cells."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple, TypeGuard

import numpy as np

from mkcf.errors import InputError
from mkcf.io.formats.contents import Contents, FoundMatrix
from mkcf.io.formats.text import Text
from mkcf.io.ids import Texts
from mkcf.io.sources.sparse import Sparse, compressed
from mkcf.io.sources.tree import Array, Group, Members, Names, Node, as_text, first_few, member

# Where Cell Ranger leaves a filtered matrix: the folders of `count`, `multi` and ATAC runs.
_FOLDERS = "", "count/", "per_sample_outs/*/count/", "per_sample_outs/*/"
_MATRICES = (
    "*filtered_feature_bc_matrix.h5",
    "*filtered_feature_bc_matrix/matrix.mtx*",
    "filtered_peak_bc_matrix.h5",
    "filtered_peak_bc_matrix/matrix.mtx*",
    "filtered_gene_bc_matrices/*/matrix.mtx*",
)
_GENES = "Gene Expression"


class _Parts(NamedTuple):
    counts: Sparse  # cells x features
    barcodes: Array
    names: Array | None
    types: Array | None


class _Folder(Members):
    def __init__(self, parts: _Parts) -> None:
        origin = parts.counts.origin
        super().__init__(
            origin, {"matrix": lambda: parts.counts, "barcodes": lambda: parts.barcodes}
        )
        self.parts = parts


def matrix_file(folder: Path) -> Path | None:
    """The matrix in a Cell Ranger folder. Archives put a sample's name before matrix.mtx."""
    in_a_run = [top + sub + name for top in ("", "outs/") for sub in _FOLDERS for name in _MATRICES]
    for pattern in ("*matrix.mtx*", *in_a_run):
        # A matrix may be there both packed and unpacked.
        found = {str(path).removesuffix(".gz"): path for path in sorted(folder.glob(pattern))}
        if len(found) > 1:
            names = first_few([str(path) for path in found.values()])
            raise InputError(f"{folder} holds several matrices. Name one or more of {names}")
        if found:
            return next(iter(found.values()))
    return None


def with_barcodes(matrix: Node, text: Text) -> Node:
    """A matrix.mtx, joined with the barcodes and the features beside it if there are any."""
    prefix, is_matrix, _ = text.path.rpartition("matrix.mtx")

    def column(files: tuple[str, ...], form: str) -> Array | None:
        """`form` picks from a line's first three fields. The last stands in for any more."""
        paths = (f"{prefix}{name}{suffix}" for name in files for suffix in (".gz", ""))
        path = next((path for path in paths if Path(path).is_file()), None)
        if path is None:
            return None
        lines = filter(None, map(str.strip, Text(path, path, text.encoding).lines()))
        rows = (line.split("\t") for line in lines)
        return Names(path, Texts(form.format(*row, *row[-1:] * 2) for row in rows))

    barcodes = column(("barcodes.tsv",), "{0}") if is_matrix else None
    if barcodes is None or not isinstance(matrix, Sparse):
        return matrix
    counts = matrix.transposed() if matrix.shape[1] == barcodes.size else matrix
    names = column(("features.tsv", "genes.tsv"), "{1}") or column(("peaks.bed",), "{0}:{1}-{2}")
    return _Folder(_Parts(counts, barcodes, names, column(("features.tsv",), "{2}")))


def find_contents(trail: list[Node], keeps_all: bool) -> Contents | None:
    """The cells' gene expression or, with `keeps_all` or as ::matrix, every type of feature."""
    root = trail[0]
    picked = trail[-1]
    if isinstance(root, _Folder) and not isinstance(picked, Array):
        parts: _Parts | None = root.parts
    else:
        parts = _find_parts(picked) if isinstance(picked, Group) else None
    if parts is None:
        return None
    origin = parts.counts.origin
    types = list(map(as_text, parts.types.entries(2**12))) if parts.types else []
    others = Counter(kind for kind in types if kind != _GENES)
    columns = None
    warnings = []
    if others and _GENES in types and not keeps_all and picked is root:
        columns = np.flatnonzero([kind == _GENES for kind in types])
        listed = first_few([f"{kind} ({count})" for kind, count in others.items()])
        warnings.append(
            f"{origin}: only {_GENES} is read, and other feature types are left out: {listed}. "
            f"For all, give {root.origin}::matrix; to choose among them, use --keep-features."
        )
    return Contents(
        [FoundMatrix("matrix", parts.counts, True, parts.names, columns=columns)],
        parts.barcodes,
        convention="10x",
        warnings=warnings,
        has_id_file=isinstance(root, _Folder),
    )


def _find_parts(group: Group) -> _Parts | None:
    """Cell Ranger 2 has a group for each genome in place of `matrix`."""
    members = (group.get(name) for name in group.sorted_names())
    found = [group] if _is_matrix(group) else [m for m in members if _is_matrix(m)]
    if len(found) > 1:
        raise InputError(f"{group.origin} holds several genomes. Pick one: {found[0].origin}")
    if not found:
        return None
    matrix = found[0]
    features = matrix.get("features")
    names = features.array("name") if isinstance(features, Group) else matrix.array("gene_names")
    types = member(features, "feature_type")
    shape = matrix.array("shape").values()[::-1]  # its CSC is the transpose's CSR
    counts = compressed(matrix, shape, by_rows=True)
    return _Parts(
        counts, matrix.array("barcodes"), names, types if isinstance(types, Array) else None
    )


def _is_matrix(node: Node | None) -> TypeGuard[Group]:
    return isinstance(node, Group) and all(node.get(name) for name in ("barcodes", "indptr"))
