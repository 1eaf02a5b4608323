"""10x Genomics' matrices, which are genes x cells."""

from pathlib import Path
from typing import TypeGuard

from mkcf.errors import InputError
from mkcf.io.formats.text.lines import Text
from mkcf.io.ids import Texts
from mkcf.io.sources.sparse import Sparse, compressed
from mkcf.io.sources.tree import Array, Group, Members, Names, Node, first_few

# Where Cell Ranger leaves its filtered matrix, from the run's folder or from `outs`.
_IN_A_RUN = (
    "filtered_feature_bc_matrix.h5",
    "filtered_feature_bc_matrix/matrix.mtx*",
    "filtered_gene_bc_matrices/*/matrix.mtx*",
)


def matrix_file(folder: Path) -> Path | None:
    """The matrix in a Cell Ranger folder. Archives put a sample's name before matrix.mtx."""
    for pattern in ("*matrix.mtx*", *_IN_A_RUN, *(f"outs/{place}" for place in _IN_A_RUN)):
        # A matrix may be there both packed and unpacked.
        found = {str(path).removesuffix(".gz"): path for path in sorted(folder.glob(pattern))}
        if len(found) > 1:
            names = first_few([str(path) for path in found.values()])
            raise InputError(f"{folder} holds several matrices. Name one or more of {names}")
        if found:
            return next(iter(found.values()))
    return None


def find(group: Group) -> tuple[Sparse, Array, Array | None] | None:
    """Counts, barcodes and gene names. Cell Ranger 2 has a group per genome for `matrix`."""
    if isinstance(group, _Folder):
        return group.parts
    members = (group.get(name) for name in group.sorted_names())
    found = [group] if _is_matrix(group) else [m for m in members if _is_matrix(m)]
    if len(found) > 1:
        raise InputError(f"{group.origin} holds several genomes. Pick one: {found[0].origin}")
    if not found:
        return None
    matrix, features = found[0], found[0].get("features")
    genes = features.array("name") if isinstance(features, Group) else matrix.array("gene_names")
    shape = matrix.array("shape").whole()[::-1]  # its CSC is the transpose's CSR
    return compressed(matrix, shape, by_rows=True), matrix.array("barcodes"), genes


def _is_matrix(node: Node | None) -> TypeGuard[Group]:
    return isinstance(node, Group) and all(node.get(name) for name in ("barcodes", "indptr"))


class _Folder(Members):
    def __init__(self, counts: Sparse, barcodes: Array, genes: Array | None) -> None:
        super().__init__(counts.origin, {"matrix": lambda: counts, "barcodes": lambda: barcodes})
        self.parts = counts, barcodes, genes


def with_barcodes(matrix: Node, text: Text) -> Node:
    """A matrix.mtx, joined with the barcodes.tsv and features.tsv beside it if there are any."""
    prefix, is_matrix, _ = text.path.rpartition("matrix.mtx")

    def names(stems: tuple[str, ...], field: slice) -> Array | None:
        paths = (f"{prefix}{stem}.tsv{suffix}" for stem in stems for suffix in (".gz", ""))
        if not (path := next((path for path in paths if Path(path).is_file()), None)):
            return None
        lines = filter(None, map(str.strip, Text(path, path, text.encoding).lines()))
        return Names(path, Texts(line.split("\t")[field][-1] for line in lines))

    if is_matrix and isinstance(matrix, Sparse) and (barcodes := names(("barcodes",), slice(1))):
        counts = matrix.transposed() if matrix.shape[1] == barcodes.size else matrix
        return _Folder(counts, barcodes, names(("features", "genes"), slice(2)))
    return matrix
