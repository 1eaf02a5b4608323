"""NumPy's .npy and .npz, SciPy's sparse .npz, and arrays that are already in memory."""

import hashlib
import io
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy
from scipy.sparse import issparse

from mkcf.errors import InputError
from mkcf.io.binary import PIECE, BinaryFile
from mkcf.io.sources import limits
from mkcf.io.sources.raw import RawArray, Unpacked
from mkcf.io.sources.sparse import Compressed, Coordinates, compressed
from mkcf.io.sources.tree import Members, MemoryArray, Node, Opaque, Transposed, as_text, inside


def open_npy(file: BinaryFile, origin: str) -> Node:
    head = io.BytesIO(file.read(0, min(file.size, 2**14)).tobytes())
    first_version = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(head)
    if dtype.hasobject:
        return Opaque(origin, "pickled, and unpickling can run any code")
    if fortran_order:
        return Transposed(RawArray(origin, file, head.tell(), shape[::-1], dtype))
    return RawArray(origin, file, head.tell(), shape, dtype)


def open_npz(archive: zipfile.ZipFile, origin: str) -> Node:
    def pieces(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        with archive.open(entry) as file:
            yield from iter(partial(file.read, PIECE), b"")

    def member(name: str) -> Node:
        entry = archive.getinfo(f"{name}.npy")
        limits.check_expansion(origin, entry.compress_size, entry.file_size)
        return open_npy(Unpacked(pieces(entry), entry.file_size), inside(origin, name))

    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    group = Members(origin, {name: partial(member, name) for name in names})
    if not {"format", "shape", "data"} <= set(names):
        return group
    layout = as_text(group.array("format").values()[0])
    shape = group.array("shape").values()
    if layout == "coo":
        return Coordinates(origin, shape, *map(group.array, ("data", "row", "col")))
    if layout in ("csr", "csc"):
        return compressed(group, shape, by_rows=layout == "csr")
    raise InputError(f"{origin} is a sparse matrix in {layout} form. Save matrix.tocsr() instead.")


def open_memory(matrix: Any, origin: str) -> tuple[Node, str]:
    """An array of the caller's, and a hash of its content."""
    node: Node
    if issparse(matrix):
        matrix = matrix if matrix.format == "csc" else matrix.tocsr()
        parts = [matrix.data, matrix.indices, matrix.indptr]
        data, indices, indptr = (MemoryArray(origin, part) for part in parts)
        node = Compressed(origin, matrix.shape, data, indices, indptr, matrix.format == "csr")
    elif np.ma.is_masked(matrix):
        raise InputError(f"{origin} has masked values. Fill them in or remove them.")
    else:
        parts = [np.asarray(matrix)]
        node = MemoryArray(origin, parts[0])
    digest = hashlib.sha256(getattr(matrix, "format", "").encode())
    for part in parts:
        for start in range(0, part.size if part.dtype.kind in "biuf" else 0, PIECE):
            flat = part.reshape(-1) if part.flags.c_contiguous else part.flat
            digest.update(flat[start : start + PIECE].tobytes())
    return node, digest.hexdigest()
