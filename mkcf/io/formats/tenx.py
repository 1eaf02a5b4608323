"""10x Genomics' HDF5 matrices. They are genes x cells in CSC, which is cells x genes in CSR."""

from typing import TypeGuard

from mkcf.errors import InputError
from mkcf.io.formats.sparse import Sparse, compressed
from mkcf.io.formats.tree import Array, Group, Node


def find(group: Group) -> tuple[Sparse, Array, Array] | None:
    """Counts, barcodes and gene names. Cell Ranger 2 has a group per genome for `matrix`."""
    members = (group.get(name) for name in group.sorted_names())
    found = [group] if _is_matrix(group) else [m for m in members if _is_matrix(m)]
    if len(found) > 1:
        raise InputError(f"{group.origin} holds several genomes. Pick one: {found[0].origin}")
    if not found:
        return None
    matrix, features = found[0], found[0].get("features")
    genes = features.array("name") if isinstance(features, Group) else matrix.array("gene_names")
    shape = matrix.array("shape").values()[::-1]
    return compressed(matrix, shape, by_rows=True), matrix.array("barcodes"), genes


def _is_matrix(node: Node | None) -> TypeGuard[Group]:
    return isinstance(node, Group) and all(node.get(name) for name in ("barcodes", "indptr"))
