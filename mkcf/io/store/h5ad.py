"""Writing AnnData's documented encoding with h5py, an element at a time."""

import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.binary import BinaryFile
from mkcf.io.formats import anndata, hdf5
from mkcf.io.scratch import ScratchRows
from mkcf.io.sources.tree import Array, as_text, damaged, reading
from mkcf.io.store import atomic
from mkcf.memory import MIB
from mkcf.spans import spans
from mkcf.types import Indices, Singles

# An export ends in this and the checksum of all before it. HDF5 ignores what follows its own data.
SEAL = b"written by mkcf, CRC-32 "
BLOCK_ENTRIES = 2**18
TEXT_BYTES = MIB  # about how much text is read or written at once
WRITING_MEMORY = 24 * MIB  # a block or some text in several forms, and HDF5's caches

_TEXT = h5py.string_dtype()


def is_exported(path: Path) -> bool:
    """Whether a file is still, byte for byte, as mkcf wrote it."""
    if not path.is_file():
        return False
    file = BinaryFile(str(path))
    size = file.size - len(SEAL) - 8
    seal = file.read(size, file.size - size).tobytes() if size > 0 else b""
    return seal.startswith(SEAL) and seal == _seal(file, size)


def _seal(file: BinaryFile, size: int) -> bytes:
    checksum = 0
    for piece in file.pieces(0, size):
        checksum = zlib.crc32(piece, checksum)
    return SEAL + b"%08x" % checksum


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    with reading(str(path)), hdf5.open_file(path) as file:
        yield file


def text_at(file: h5py.File, path: str) -> str | None:
    """The string at a path, if that is what is there."""
    element = file.get(path)
    is_text = isinstance(element, h5py.Dataset) and h5py.check_string_dtype(element.dtype)
    return as_text(element[()]) if is_text and not element.shape else None


def index_name(frame: h5py.Group) -> str:
    return as_text(frame.attrs["_index"])


def texts(names: Array, at_once: int = 1024) -> Iterator[str]:
    for rows in spans(names.size, at_once):
        yield from map(as_text, names.read((rows,)))


@contextmanager
def read_names(path: Path) -> Iterator[tuple[Array, Array | None]]:
    """The names of a file's samples and of its features. Refuses one that cannot be added to."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    resave = "Save it with anndata's write_h5ad."
    if not (path.is_file() and h5py.is_hdf5(path)):
        raise InputError(f"{path} is not an .h5ad file. {resave}")
    with opened(path) as file:
        root = hdf5.Hdf5Group(file, str(path))
        if not anndata.is_anndata(root):
            raise InputError(f"{path} is HDF5, but not AnnData. {resave}")
        for name in ("obs", "obsm", "obsp", "varm", "uns"):
            if name in file and file[name].file != file:
                raise InputError(f"{path} keeps its {name} in another file. {resave}")
            if name in file and not isinstance(file[name], h5py.Group):
                raise InputError(f"{path} has the layout of anndata 0.6 or older. {resave}")
        samples = anndata.index(root.get("obs"))
        if samples is None:
            raise damaged(str(path), "obs has no index")
        yield samples, anndata.index(root.get("var"))


@contextmanager
def new_file(path: Path, original: Path | None) -> Iterator[h5py.File]:
    """An empty file, or a copy of `original`, which appears at `path` if all goes well."""
    with atomic.new_file(path) as staged:
        if original:
            shutil.copyfile(original, staged)
        with h5py.File(staged, "r+" if original else "w-", locking=False) as file:
            if not original:
                _encoded(file, "anndata", "0.1.0")
            yield file
        with staged.open("ab") as end:
            written = BinaryFile(str(staged))
            end.write(_seal(written, written.size))


def mapping(parent: h5py.Group, name: str) -> h5py.Group:
    """A group such as obsm, made if it is not there."""
    return parent[name] if name in parent else _encoded(parent.create_group(name), "dict", "0.1.0")


def put(parent: h5py.Group, name: str, value: Any) -> None:
    """An array, a string, a number, or a mapping of those."""
    parent.pop(name, None)
    if isinstance(value, Mapping):
        group = mapping(parent, name)
        for key, item in value.items():
            put(group, key, item)
    elif isinstance(value, str):
        _encoded(parent.create_dataset(name, data=value, dtype=_TEXT), "string")
    elif np.ndim(value) and value.dtype.kind in "OTU":
        strings = value.astype(object)
        _encoded(parent.create_dataset(name, data=strings, dtype=_TEXT), "string-array")
    else:
        kind = "array" if np.ndim(value) else "numeric-scalar"
        _encoded(parent.create_dataset(name, data=value), kind)


def blocks_of(shape: tuple[int, int]) -> list[slice]:
    """The rows of a dense matrix, in the blocks that it is written in."""
    return spans(shape[0], max(1, BLOCK_ENTRIES // shape[1]))


def put_rows(
    parent: h5py.Group, name: str, shape: tuple[int, int], read: Callable[[slice], NDArray[Any]]
) -> None:
    """A dense matrix of float32, from a function that gives some of its rows."""
    parent.pop(name, None)
    matrix = _encoded(parent.create_dataset(name, shape, np.float32), "array")
    for rows in blocks_of(shape):
        matrix[rows] = read(rows)


def put_sparse(
    parent: h5py.Group,
    name: str,
    matrix: ScratchRows,
    rows: Indices,
    height: int,
    convert: Callable[[Singles], Singles] = np.asarray,
) -> None:
    """A CSR matrix of `height` rows that has the given one's at `rows`, with converted values."""
    parent.pop(name, None)
    group = _encoded(parent.create_group(name), "csr_matrix", "0.1.0")
    group.attrs["shape"] = height, matrix.shape[1]
    index_type = np.int32 if matrix.entries < 2**31 else np.int64
    data = group.create_dataset("data", (matrix.entries,), np.float32)
    indices = group.create_dataset("indices", (matrix.entries,), index_type)
    lengths = np.zeros(height + 1, index_type)
    entries = slice(0, 0)
    for span in matrix.spans(BLOCK_ENTRIES):
        block: Any = matrix[span]
        entries = slice(entries.stop, entries.stop + block.nnz)
        data[entries] = convert(block.data)
        indices[entries] = block.indices
        lengths[rows[span] + 1] = np.diff(block.indptr)
    group["indptr"] = np.cumsum(lengths, dtype=index_type)


def put_frame(
    parent: h5py.Group,
    name: str,
    count: int,
    names: Iterable[tuple[slice, Sequence[str]]],
    at_once: int = 1024,
) -> None:
    """A data frame with no columns, whose index comes as blocks of rows with their names."""
    frame = _encoded(parent.create_group(name), "dataframe")
    frame.attrs.update({"_index": "_index", "column-order": np.array([], _TEXT)})
    index = _encoded(frame.create_dataset("_index", (count,), _TEXT), "string-array")
    for rows, block in names:
        for some in spans(len(block), at_once):
            index[rows.start + some.start : rows.start + some.stop] = np.array(block[some], object)
        del block


def put_column(
    frame: h5py.Group, name: str, values: NDArray[Any], categories: Sequence[str] | None = None
) -> None:
    """With `categories`, the values are their codes."""
    if categories is None:
        put(frame, name, values)
    else:
        put(frame, name, {"codes": values, "categories": np.array(categories, object)})
        _encoded(frame[name], "categorical").attrs["ordered"] = False
    columns = [*map(as_text, frame.attrs.get("column-order", ())), name]
    frame.attrs["column-order"] = np.array(list(dict.fromkeys(columns)), _TEXT)


def _encoded(element: Any, kind: str, version: str = "0.2.0") -> Any:
    element.attrs.update({"encoding-type": kind, "encoding-version": version})
    return element
