"""Opening a file in whatever format its first bytes show, and finding a path inside it."""

import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkcf.errors import InputError
from mkcf.io.formats import numpy
from mkcf.io.formats.raw import Bytes, file_stamp
from mkcf.io.formats.sparse import decode
from mkcf.io.formats.tree import Group, Node, Opaque
from mkcf.io.specs import is_url, redact

_HDF5 = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class File:
    format: str
    root: Node
    stamp: dict[str, Any]  # JSON that changes when the file does

    def trail(self, path: str) -> list[Node]:
        """The nodes from the root to `path`."""
        trail = [decode(self.root)]
        for name in filter(None, path.split("/")):
            parent = trail[-1]
            if not isinstance(parent, Group):
                raise InputError(f"{parent.origin} is not a group, so it holds no {name}.")
            if (child := parent.get(name)) is None:
                raise InputError(f"{parent.origin} has no {name}.{listing(parent)}")
            trail.append(decode(child))
        if isinstance(last := trail[-1], Opaque):
            raise InputError(f"{last.origin} is {last.kind}. Save it as a plain array.")
        return trail


def listing(group: Group) -> str:
    """A sentence that names a group's members, if they can be listed."""
    try:
        names = group.sorted_names()
    except InputError:
        return ""
    return f" It holds {', '.join(names[:12]) or 'nothing'}{', ...' * (len(names) > 12)}."


def open_container(location: str, stack: ExitStack) -> File | None:
    """A file in a binary format, or None for text. Libraries are imported as they are needed."""
    if location == "-":
        return None
    if is_url(location):
        from mkcf.io.formats.remote import open_url

        return File("Zarr", open_url(location, stack), {"path": redact(location)})
    path = Path(location)
    if not location or not path.exists():
        raise InputError(f"{location} does not exist. Check the path.")
    stamp: dict[str, Any] = {"path": str(path.resolve())}
    if path.is_dir():
        from mkcf.io.formats import zarr

        if (root := zarr.open_node(zarr.Folder(location), "", location)) is None:
            raise InputError(f"{location} is a folder but not a Zarr store. Name a file in it.")
        return File("Zarr", root, stamp)
    if not path.is_file():  # a pipe, whose first bytes can be read only once
        return None
    opened = _open_binary(location, stack)
    return opened and File(*opened, stamp | file_stamp(location))


def _open_binary(location: str, stack: ExitStack) -> tuple[str, Node] | None:
    file = Bytes(location)
    head = file.read(0, min(file.size, 4104)).tobytes()
    if head.startswith(b"\x93NUMPY"):
        return "NumPy", numpy.open_npy(file, location)
    if head.startswith(b"PK\x03\x04"):
        return _open_zip(location, stack)
    if any(head.startswith(_HDF5, start) for start in (0, 512, 1024, 2048, 4096)):
        from mkcf.io.formats import hdf5, mat73

        root = stack.enter_context(hdf5.open_file(location))
        if head.startswith(b"MATLAB"):
            return "MATLAB v7.3", mat73.Struct(root, location)
        return "HDF5", hdf5.Hdf5Group(root, location)
    if head[124:128] in (b"\x00\x01IM", b"\x01\x00MI"):
        from mkcf.io.formats import mat5

        return "MATLAB v5", mat5.open_mat(file, location)
    return None


def _open_zip(location: str, stack: ExitStack) -> tuple[str, Node]:
    archive = stack.enter_context(zipfile.ZipFile(location))
    if any(name.endswith(".npy") for name in archive.namelist()):
        return "NumPy", numpy.open_npz(archive, location)
    from mkcf.io.formats import zarr

    files = zarr.Zip(archive)
    stack.callback(files.store.close)
    if (path := files.root()) is None or not (root := zarr.open_node(files, path, location)):
        raise InputError(
            f"{location} is a zip file with no Zarr or NumPy arrays in it. "
            "Unzip it or, if it is a spreadsheet, save it as CSV."
        )
    return "zipped Zarr", root
