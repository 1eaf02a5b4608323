"""Opening a file in whatever format its first bytes show, and noticing if it then changes."""

import hashlib
import os
import shutil
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mkcf.errors import InputError, UsageError, missing_extra
from mkcf.io.binary import BinaryFile
from mkcf.io.formats import matlab, mtx, numpy, tenx
from mkcf.io.formats.anndata import modernized
from mkcf.io.formats.pairs import PLINK_NAME
from mkcf.io.formats.text import Text
from mkcf.io.formats.zarr_files import Files, Folder, Zip, open_url
from mkcf.io.sources.raw import RawArray, file_stamp
from mkcf.io.sources.sparse import decode
from mkcf.io.sources.tree import Array, Group, Node, Opaque, listing
from mkcf.io.specs import Spec, is_url, redact, split

_HDF5 = b"\x89HDF\r\n\x1a\n"
_REST = 20  # a glance waits this many times as long as the last look took


@dataclass(frozen=True)
class File:
    format: str
    root: Node | Text  # a table is read one way for features and another for labels
    stamp: dict[str, Any]  # JSON that changes when the file does

    def trail(self, path: str) -> list[Node]:
        """The nodes from the root to `path`."""
        if isinstance(self.root, Text):
            raise InputError(f"{self.root.origin} is a table, so it holds no ::{path}.")
        trail = [modernized(decode(self.root))]
        for name in filter(None, path.split("/")):
            parent = trail[-1]
            if not isinstance(parent, Group):
                raise InputError(f"{parent.origin} is not a group, so it holds no {name}.")
            child = parent.get(name)
            if child is None:
                raise InputError(f"{parent.origin} has no {name}.{listing(parent)}")
            trail.append(decode(child))
        last = trail[-1]
        if isinstance(last, Opaque):
            raise InputError(f"{last.origin} is {last.kind}. Save it as a plain array.")
        return trail


def open_file(location: str, encoding: str, stack: ExitStack) -> File:
    """Open a file, a folder, a URL or `-`. A format's library is imported only if it is needed."""
    if is_url(location):
        origin = redact(location)
        root = _open_zarr(open_url(location, stack), "", origin)
        if root is None:
            raise InputError(
                f"{origin} is not a Zarr store. Check the URL; download other formats."
            )
        return File("Zarr", root, {"path": origin})
    path = Path(location)
    origin = "stdin" if location == "-" else location
    if location != "-" and not (location and path.exists()):
        raise InputError(f"{location} does not exist. Check the path.")
    stamp: dict[str, Any] = {"path": str(path.resolve())}
    if location == "-" or not (path.is_file() or path.is_dir()):
        source = sys.stdin.buffer if location == "-" else stack.enter_context(path.open("rb"))
        location, stamp = _copy_of_pipe(source, origin, stack)
    elif path.is_file():
        stamp |= file_stamp(location)
    else:
        root = _open_zarr(Folder(location), "", location)
        if root:
            return File("Zarr", root, stamp)
        matrix = tenx.matrix_file(path)
        if matrix is None:
            raise InputError(
                f"{location} is a folder but not a Zarr store or Cell Ranger's output. Name a file "
                "in it, or several files with --stack if they hold different samples."
            )
        return open_file(str(matrix), encoding, stack)
    return File(*_open_by_content(location, origin, encoding, stack), stamp)


def _open_zarr(files: Files, path: str, origin: str) -> Node | None:
    from mkcf.io.formats.zarr import open_node

    return open_node(files, path, origin)


def _copy_of_pipe(pipe: BinaryIO, origin: str, stack: ExitStack) -> tuple[str, dict[str, Any]]:
    """A pipe can be read only once, and has no size or time to know it by."""
    if pipe.isatty():
        raise UsageError(f"{origin} is a terminal. Pipe a table into mkcf, or name a file.")
    copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="mkcf-"))  # noqa: SIM115
    shutil.copyfileobj(pipe, copy)
    copy.seek(0)
    return copy.name, {"sha256": hashlib.file_digest(copy, "sha256").hexdigest()}


def _open_by_content(
    path: str, origin: str, encoding: str, stack: ExitStack
) -> tuple[str, Node | Text]:
    file = BinaryFile(path)
    head = file.read(0, min(file.size, 4096)).tobytes()
    if head.startswith(b"\x93NUMPY"):
        return "NumPy", numpy.open_npy(file, origin)
    if head.startswith(b"PK\x03\x04"):
        return _open_zip(path, origin, stack)
    if head.startswith(b"PAR1\x15"):  # the byte after the magic opens a Thrift structure
        with missing_extra("parquet", f"Reading {origin}"):
            from mkcf.io.formats import parquet
        return "Parquet", parquet.Parquet(path, origin)
    if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        raise InputError(f"{origin} is classic NetCDF. Convert it with: nccopy -k nc4 IN OUT")
    if _is_hdf5(file):
        from mkcf.io.formats import hdf5

        root = stack.enter_context(hdf5.open_file(path))
        if head.startswith(b"MATLAB"):
            return "MATLAB v7.3", hdf5.MatlabStruct(root, origin)
        return "HDF5", hdf5.Hdf5Group(root, origin)
    if head[124:128] in (b"\x00\x01IM", b"\x01\x00MI"):
        return "MATLAB v5", matlab.open_mat(file, origin)
    if origin.endswith(".bin") and PLINK_NAME.fullmatch(origin):  # which has no header
        return "PLINK", RawArray(origin, file, 0, (file.size,), np.dtype(np.uint8))
    text = Text(path, origin, encoding)
    if next(text.lines(), "").lower().startswith(mtx.BANNER):
        return "Matrix Market", tenx.with_barcodes(mtx.open_mtx(text), text)
    return "table", text


def _is_hdf5(file: BinaryFile) -> bool:
    """The signature comes first, or after a user block of 512 bytes times a power of two."""
    starts = [0, *(2**power for power in range(9, max(0, file.size - 8).bit_length()))]
    return file.size >= 8 and any(file.read(start, 8).tobytes() == _HDF5 for start in starts)


def _open_zip(path: str, origin: str, stack: ExitStack) -> tuple[str, Node]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    if any(name.endswith(".npy") for name in archive.namelist()):
        return "NumPy", numpy.open_npz(archive, origin)
    files = Zip(archive)
    top = files.root()
    root = None if top is None else _open_zarr(files, top, origin)
    if root is None:
        raise InputError(
            f"{origin} is a zip file with no Zarr or NumPy arrays in it. "
            "Unzip it or, if it is a spreadsheet, save it as CSV."
        )
    return "zipped Zarr", root


class Watch:
    """Keeps the sizes and times of files and chunks, to compare with later ones.

    Make it before the files are opened.
    """

    def __init__(self, *specs: Spec | None) -> None:
        self._stamps: list[tuple[str, Callable[[], Any], Any]] = []
        self._next_look = 0.0
        self._lock = threading.Lock()
        for spec in specs:
            self._add_file(spec)

    def _add_file(self, spec: Spec | None) -> None:
        """Anything but a plain file is passed over."""
        if isinstance(spec, str | os.PathLike):
            location = split(os.fspath(spec))[0]
            if not is_url(location) and location != "-" and Path(location).is_file():
                probe = partial(_file_stamp, Path(location).absolute())
                self._stamps.append((location, probe, probe()))

    def add_found(self, files: Iterable[str | None], arrays: Iterable[tuple[Array, Any]]) -> None:
        """What an input led to: files beside it, and arrays with the stamps of their chunks."""
        for file in files:
            self._add_file(file)
        for array, stamp in arrays:
            if stamp is not None:
                self._stamps.append((array.origin, partial(_survey_stamp, array), stamp))

    def require_unchanged(self) -> None:
        with self._lock:
            started = time.monotonic()
            for origin, probe, stamp in self._stamps:
                try:
                    is_same = probe() == stamp
                except (FileNotFoundError, InputError):
                    is_same = False
                if not is_same:
                    raise InputError(
                        f"{origin} changed while mkcf was reading it, so nothing was kept. "
                        "Run the command again when it is no longer being written."
                    )
            now = time.monotonic()
            self._next_look = now + _REST * (now - started)

    def glance(self) -> None:
        """`require_unchanged`, but rarely where that is slow, as for a store of many chunks."""
        if time.monotonic() >= self._next_look:
            self.require_unchanged()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check at the end, and on any error, as a file that is being rewritten looks damaged."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()


def _file_stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _survey_stamp(array: Array) -> Any:
    survey = array.survey()
    return survey and survey.stamp
