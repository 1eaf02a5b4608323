"""A Zarr group that notices damage: every chunk and the manifest carry a checksum."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from numcodecs import Blosc
from numpy.typing import NDArray
from zarr.codecs import BloscCodec, Crc32cCodec

from mkcf.errors import InputError
from mkcf.io.formats.zarr.files import Folder
from mkcf.io.formats.zarr.hierarchy import ZarrArray, open_node
from mkcf.io.store.replacement import Unreplaced
from mkcf.spans import length, spans

CHUNK_BYTES = 2**20
TEXT_ROWS = 2**13
STRING_BYTES = 64  # what Python adds to each string
TEXT_COPIES = 4  # of a chunk while it is read: compressed, decoded, as an array and as strings
# The files of such a group, below the name of any of its members.
FILES = r"(?:[^/]+/)*(?:zarr\.json|c(?:/\d+)+)"

Manifest = dict[str, Any]


class ArchiveWriter:
    """Arrays chunked by rows. The group is not an archive until it is sealed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._group = zarr.open_group(path, mode="w-", zarr_format=3)
        self._arrays: dict[str, zarr.Array[Any]] = {}

    def create(
        self, name: str, shape: tuple[int, ...], dtype: Any, rows: int | None = None
    ) -> "zarr.Array[Any]":
        rows = rows or CHUNK_BYTES // (np.dtype(dtype).itemsize * math.prod(shape[1:]) or 1)
        self._arrays[name] = self._group.create_array(
            name,
            shape=shape,
            dtype=dtype,
            chunks=tuple(max(1, side) for side in (min(rows, shape[0]), *shape[1:])),
            compressors=[BloscCodec(cname="lz4", clevel=3), Crc32cCodec()],
            config={"write_empty_chunks": True},  # so that a missing chunk always means damage
        )
        return self._arrays[name]

    def put(self, name: str, values: NDArray[Any]) -> None:
        with self.appending(name, values.shape, values.dtype) as append:
            append(values)

    @contextmanager
    def appending(
        self, name: str, shape: tuple[int, ...], dtype: Any, rows: int | None = None
    ) -> Iterator[Callable[[NDArray[Any]], None]]:
        """A function that adds rows of numbers to a new array, which ends where they do."""
        array = self.create(name, shape, dtype, rows)
        chunks = _ChunkWriter(self.path / name, array.chunks, np.dtype(dtype))
        yield chunks.append
        chunks.flush()
        if chunks.rows < shape[0]:
            array.resize((chunks.rows, *shape[1:]))

    def put_texts(self, name: str, texts: Sequence[str] | NDArray[Any]) -> None:
        height = _text_rows(texts)
        array = self.create(name, getattr(texts, "shape", (len(texts),)), str, height)
        for rows in spans(len(texts), height):
            array[rows] = np.array(texts[rows], object)

    def seal(self, manifest: Manifest) -> None:
        layouts = {name: _layout(array) for name, array in self._arrays.items()}
        manifest = json.loads(json.dumps(manifest | {"arrays": layouts}, allow_nan=False))
        self._group.update_attributes({"mkcf": manifest, "mkcf_crc32": _checksum(manifest)})


class _ChunkWriter:
    """Encodes each chunk once, when it is full. Through zarr that takes four times as long."""

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._folder, self._chunk = folder, np.zeros(shape, dtype.newbyteorder("<"))
        self.rows = 0

    def append(self, values: NDArray[Any]) -> None:
        while values.size:
            free = self._chunk[self.rows % len(self._chunk) :]
            taken, values = values[: len(free)], values[len(free) :]
            free[: len(taken)] = taken
            self.rows += len(taken)
            if len(taken) == len(free):
                self._write()
        self.rows += len(values)  # rows without columns

    def flush(self) -> None:
        if filled := self.rows % len(self._chunk):
            self._chunk[filled:] = 0
            self._write()

    def _write(self) -> None:
        number = (self.rows - 1) // len(self._chunk)
        file = self._folder.joinpath("c", str(number), *"0" * (self._chunk.ndim - 1))
        file.parent.mkdir(parents=True, exist_ok=True)
        packed = Blosc("lz4", 3, Blosc.AUTOSHUFFLE).encode(self._chunk)
        file.write_bytes(packed + google_crc32c.value(packed).to_bytes(4, "little"))


class Archive:
    def __init__(self, path: Path, kind: str, version: int, remedy: str) -> None:
        self.path, self._remedy = path, remedy
        self.unreplaced = Unreplaced(path / "zarr.json")
        attributes = _attributes(path)
        if not is_archive(path, kind):
            raise InputError(f"{path} is not an {kind}, or its zarr.json is damaged. {remedy}")
        self.manifest: Manifest = attributes["mkcf"]
        require_version(path, self.manifest.get("format_version"), version, remedy)
        if attributes.get("mkcf_crc32") != _checksum(self.manifest):
            raise self._damaged("zarr.json does not match its checksum")
        self._opened: dict[str, ZarrArray] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.manifest["arrays"]

    def require_whole(self, prefix: str = "") -> None:
        """Zarr would read a missing chunk as zeros."""
        for name, layout in self.manifest["arrays"].items():
            if name.startswith(prefix):
                tail = "/0" * (len(layout["shape"]) - 1)
                chunks = range(-(-layout["shape"][0] // layout["rows"]))
                for key in ("zarr.json", *(f"c/{chunk}{tail}" for chunk in chunks)):
                    file = self.path / name / key
                    if not (file.is_file() and file.stat().st_size):
                        raise self._damaged(f"{name}/{key} is missing or empty")

    def verify(self) -> None:
        """Read everything, and so check every checksum."""
        for name in self.manifest["arrays"]:
            for rows in self.chunk_rows(name):
                self.read(name, rows)

    def chunk_rows(self, name: str) -> list[slice]:
        layout = self.manifest["arrays"][name]
        return list(spans(layout["shape"][0], layout["rows"]))

    def text_sizes(self, name: str) -> list[int]:
        """The bytes that each chunk of a text vector takes as Python's strings; none if absent."""
        if name not in self:
            return []
        self.require_whole(name)
        sizes = []
        for number, rows in enumerate(self.chunk_rows(name)):
            with (self.path / name / "c" / str(number)).open("rb") as chunk:
                decoded = int.from_bytes(chunk.read(8)[4:], "little")  # from Blosc's header
            sizes.append(decoded + STRING_BYTES * length(rows))
        return sizes

    def array(self, name: str) -> ZarrArray:
        if name not in self._opened:
            self.require_whole(name)
            try:
                node = open_node(_WatchedFolder(self), name, f"{self.path}::{name}")
            except Exception as error:  # zarr has no one class for bad metadata
                raise self._damaged(f"{name}/zarr.json cannot be read") from error
            if not isinstance(node, ZarrArray) or _layout(node) != self.manifest["arrays"][name]:
                raise self._damaged(f"{name} is not the array that was written")
            self._opened[name] = node
        return self._opened[name]

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        array = self.array(name)
        index = (slice(*rows.indices(array.shape[0])[:2]), *(slice(0, n) for n in array.shape[1:]))
        try:
            values = array.read(index)
        except (ValueError, RuntimeError) as error:
            raise self._damaged(f"a chunk of {name} does not match its checksum") from error
        self.unreplaced.require()
        return values

    def _damaged(self, cause: str) -> InputError:
        self.unreplaced.require()
        return InputError(f"{self.path} is damaged: {cause}. {self._remedy}")


class _WatchedFolder(Folder):
    """Checks after each chunk that the archive is still the one that was opened."""

    def __init__(self, archive: Archive) -> None:
        super().__init__(str(archive.path))
        self._archive = archive

    def read(self, key: str, span: slice) -> bytes | None:
        content = super().read(key, span)
        self._archive.unreplaced.require()
        return content


def is_archive(path: Path, kind: str) -> bool:
    manifest = _attributes(path).get("mkcf")
    return isinstance(manifest, dict) and manifest.get("format") == kind


def require_version(path: Path, found: object, known: int, remedy: str) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} has format version {found}, which no mkcf wrote. {remedy}")
    if found > known:
        raise InputError(
            f"{path} has format version {found}, which is too new: this mkcf reads up to "
            f"{known}. Upgrade mkcf."
        )


def _text_rows(texts: Sequence[str] | NDArray[Any]) -> int:
    """The most rows for a chunk that keep every chunk small, however long the texts are."""
    lengths = np.fromiter(
        (len("".join(row)) if not isinstance(row, str) else len(row) for row in texts),
        np.int64,
        len(texts),
    )
    rows = TEXT_ROWS
    while (
        rows > 1
        and len(texts)
        and np.add.reduceat(lengths, np.arange(0, len(texts), rows)).max() > CHUNK_BYTES
    ):
        rows //= 2
    return rows


def _attributes(path: Path) -> Manifest:
    try:
        return dict(json.loads((path / "zarr.json").read_bytes())["attributes"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}


def _layout(array: Any) -> Manifest:
    dtype = np.dtype(array.dtype)
    name = dtype.name if dtype.kind in "biuf" else "string"
    rows = max(1, min(array.chunks[0], array.shape[0]))
    return {"shape": list(array.shape), "dtype": name, "rows": rows}


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
