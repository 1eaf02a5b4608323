"""Where a Zarr store's bytes come from: a folder or a zip file. `remote` adds URLs."""

import json
import os
import threading
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from mkcf.io.sources import limits

METADATA = ("zarr.json", ".zarray", ".zgroup")


class Files(ABC):
    """The files of one store, each known by its key: its path from the store's root."""

    requests = 1  # how many reads are worth having in flight

    @abstractmethod
    def read(self, key: str, span: slice) -> bytes | None:
        """Part of a file, or None if there is no such file."""

    @abstractmethod
    def children(self, path: str) -> Iterable[str]:
        """The names of the folders in `path`."""

    @abstractmethod
    def sizes(self, path: str, expected: Iterable[str]) -> Iterable[tuple[str, int, object]]:
        """Each file below `path`: its key from there, its size, and its time or checksum.

        A store that cannot list its files looks for the `expected` keys.
        """


class Folder(Files):
    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def read(self, key: str, span: slice) -> bytes | None:
        try:
            with (self._root / key).open("rb") as file:
                return _part(file, span, os.fstat(file.fileno()).st_size)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self, path: str) -> Iterable[str]:
        return (child.name for child in (self._root / path).iterdir() if child.is_dir())

    def sizes(self, path: str, expected: Iterable[str]) -> Iterator[tuple[str, int, object]]:
        top = str(self._root / path)
        for folder, _, names in os.walk(top, followlinks=True):
            for name in names:
                status = Path(folder, name).stat()
                yield f"{folder}/{name}"[len(top) + 1 :], status.st_size, status.st_mtime_ns


class Zip(Files):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._entries = {info.filename: info for info in archive.infolist() if not info.is_dir()}
        self._lock = threading.Lock()

    def root(self) -> str | None:
        """Where the hierarchy starts: `zip -r` puts it in a folder."""
        found = (key.rpartition("/") for key in self._entries)
        return min((path for path, _, name in found if name in METADATA), key=len, default=None)

    def read(self, key: str, span: slice) -> bytes | None:
        if key not in self._entries:
            return None
        with self._lock, self._archive.open(key) as file:
            return _part(file, span, self._entries[key].file_size)

    def children(self, path: str) -> Iterable[str]:
        return {key.partition("/")[0] for key, _, _ in self.sizes(path, ()) if "/" in key}

    def sizes(self, path: str, expected: Iterable[str]) -> Iterator[tuple[str, int, object]]:
        prefix = join(path, "")
        for key, info in self._entries.items():
            if key.startswith(prefix):
                yield key.removeprefix(prefix), info.file_size, info.CRC


def _part(file: IO[bytes], span: slice, size: int) -> bytes:
    start, stop, _ = span.indices(size)
    file.seek(start)
    return file.read(stop - start)


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def read_json(files: Files, key: str, origin: str) -> dict[str, Any] | None:
    if (text := files.read(key, slice(None, limits.METADATA_BYTES + 1))) is None:
        return None
    limits.check(origin, "or more bytes of metadata", len(text), limits.METADATA_BYTES)
    return dict(json.loads(text))
