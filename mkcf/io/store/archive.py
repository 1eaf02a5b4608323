"""A Zarr group that notices damage: every chunk and the manifest carry a checksum.

All its arrays have one layout, which is read and written here directly. Through the zarr library
that takes four times as long, and importing it takes longer than a small job.
"""

import json
import math
import zlib
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import Blosc, VLenUTF8
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.sources.tree import Array, Index, by_chunk, extent
from mkcf.io.store.atomic import Unreplaced
from mkcf.spans import length, spans

CHUNK_BYTES = 2**20
TEXT_ROWS = 2**13
STRING_BYTES = 64  # what Python adds to each string
TEXT_COPIES = 4  # of a chunk while it is read: compressed, decoded, as an array and as strings
CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end in their own CRC-32C
# The files of such a group, below the name of any of its members.
FILES = r"(?:[^/]+/)*(?:zarr\.json|c(?:/\d+)+)"

Manifest = dict[str, Any]


class ArchiveWriter:
    """Arrays chunked by rows. The group is not an archive until it is sealed."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True)
        self.path = path
        self._arrays: dict[str, _ArrayWriter] = {}
        self._ended: set[str] = set()

    def append(
        self, name: str, values: NDArray[Any], most_rows: int, chunk_rows: int | None = None
    ) -> None:
        """Add rows to an array. The first ones make it, and give it their type and width."""
        assert name not in self._ended, f"{name} is written twice"
        if name not in self._arrays:
            row_shape = values.shape[1:]
            chunk_rows = chunk_rows or CHUNK_BYTES // (values.itemsize * math.prod(row_shape) or 1)
            chunks = tuple(max(1, side) for side in (min(chunk_rows, most_rows), *row_shape))
            self._arrays[name] = _ArrayWriter(self.path / name, row_shape, chunks, values.dtype)
        self._arrays[name].append(values)

    def end(self, *names: str) -> None:
        """Write the last chunk of these arrays, which frees it. They can take no more rows."""
        for name in names:
            self._arrays[name].flush()
        self._ended.update(names)

    def put(self, name: str, values: NDArray[Any]) -> None:
        self.append(name, values, len(values))
        self.end(name)

    def put_texts(self, name: str, texts: Sequence[str] | NDArray[Any]) -> None:
        height = _text_rows(texts)
        for rows in spans(max(1, len(texts)), height):
            self.append(name, np.array(texts[rows], object), len(texts), height)
        self.end(name)

    def seal(self, manifest: Manifest) -> None:
        layouts = {}
        for name, array in sorted(self._arrays.items()):
            array.flush()
            layouts[name] = _layout(array.metadata())
            _write_metadata(self.path / name, array.metadata())
        for group in {group for name in layouts for group in Path(name).parents[:-1]}:
            _write_metadata(self.path / group, {"node_type": "group"})
        manifest = json.loads(json.dumps(manifest | {"arrays": layouts}, allow_nan=False))
        attributes = {"mkcf": manifest, "mkcf_crc32": _checksum(manifest)}
        _write_metadata(self.path, {"node_type": "group", "attributes": attributes})


class _ArrayWriter:
    """Encodes each chunk once, when it is full. Text has the dtype `object`."""

    def __init__(
        self, folder: Path, row_shape: tuple[int, ...], chunks: tuple[int, ...], dtype: Any
    ) -> None:
        self._folder, self._row_shape, self._dtype = folder, row_shape, dtype.newbyteorder("<")
        self._blank = "" if dtype.hasobject else dtype.type(0).item()
        self._chunk: NDArray[Any] | None = None  # being filled
        self._rows, self.chunks = 0, chunks

    def append(self, values: NDArray[Any]) -> None:
        while values.size:
            if self._chunk is None:
                self._chunk = np.empty(self.chunks, self._dtype)
            free = self._chunk[self._rows % self.chunks[0] :]
            taken, values = values[: len(free)], values[len(free) :]
            free[: len(taken)] = taken
            self._rows += len(taken)
            if len(taken) == len(free):
                self.flush()
        self._rows += len(values)  # rows without columns

    def flush(self) -> None:
        if self._chunk is None:
            return
        number, last = divmod(self._rows - 1, self.chunks[0])
        self._chunk[last + 1 :] = self._blank
        plain = VLenUTF8().encode(self._chunk.ravel()) if self._dtype.hasobject else self._chunk
        packed = Blosc("lz4", 3, Blosc.SHUFFLE).encode(plain)
        file = self._folder / _chunk_key(number, len(self.chunks))
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as out:
            out.write(packed)
            out.write(google_crc32c.value(packed).to_bytes(4, "little"))
        self._chunk = None

    def metadata(self) -> Manifest:
        is_text = self._dtype.hasobject
        blosc = {"cname": "lz4", "clevel": 3, "shuffle": "shuffle", "blocksize": 0}
        blosc["typesize"] = 1 if is_text else self._dtype.itemsize
        as_bytes = {"name": "bytes", "configuration": {"endian": "little"}}
        return {
            "node_type": "array",
            "shape": [self._rows, *self._row_shape],
            "data_type": "string" if is_text else self._dtype.name,
            "fill_value": self._blank,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "codecs": [
                {"name": "vlen-utf8", "configuration": {}} if is_text else as_bytes,
                {"name": "blosc", "configuration": blosc},
                {"name": "crc32c"},
            ],
        }


def _write_metadata(folder: Path, metadata: Manifest) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"zarr_format": 3, "attributes": {}} | metadata, indent=2)
    (folder / "zarr.json").write_text(text, "utf-8")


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
            raise self.damaged("zarr.json does not match its checksum")
        self._opened: dict[str, Array] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.manifest["arrays"]

    def require_whole(self, prefix: str = "") -> None:
        """Zarr would read a missing chunk as zeros."""
        for name, layout in self.manifest["arrays"].items():
            if name.startswith(prefix):
                shape = layout["shape"]
                chunks = range(-(-shape[0] // layout["rows"]) if math.prod(shape) else 0)
                for key in ("zarr.json", *(_chunk_key(chunk, len(shape)) for chunk in chunks)):
                    file = self.path / name / key
                    if not (file.is_file() and file.stat().st_size):
                        raise self.damaged(f"{name}/{key} is missing or empty")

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

    def array(self, name: str) -> Array:
        if name not in self._opened:
            self.require_whole(name)
            try:
                metadata = json.loads((self.path / name / "zarr.json").read_bytes())
                layout = _layout(metadata)
            except (ValueError, LookupError, TypeError) as error:
                raise self.damaged(f"{name}/zarr.json cannot be read") from error
            if layout != self.manifest["arrays"][name]:
                raise self.damaged(f"{name} is not the array that was written")
            self._opened[name] = _StoredArray(self, name, layout)
        return self._opened[name]

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        array = self.array(name)
        first, last, _ = rows.indices(array.shape[0])
        return array.read((slice(first, last), *(slice(0, side) for side in array.shape[1:])))

    def damaged(self, cause: str) -> InputError:
        self.unreplaced.require()
        return InputError(f"{self.path} is damaged: {cause}. {self._remedy}")


class _StoredArray(Array):
    """Checks after each read that the archive is still the one that was opened."""

    def __init__(self, archive: Archive, name: str, layout: Manifest) -> None:
        self._archive, self._name, shape = archive, name, tuple(layout["shape"])
        is_text = layout["dtype"] == "string"
        dtype = np.dtypes.StringDType() if is_text else np.dtype(layout["dtype"])
        super().__init__(f"{archive.path}::{name}", shape, dtype, (layout["rows"], *shape[1:]))

    def read(self, index: Index) -> NDArray[Any]:
        out = np.empty(extent(index), self.dtype)
        for position, there, here in by_chunk(index, self.chunks):
            out[here] = self._chunk(position[0])[there]
        self._archive.unreplaced.require()
        return out

    def read_cost(self, entries: int) -> int:
        return entries * self.dtype.itemsize + 3 * self.chunk_bytes

    def _chunk(self, number: int) -> NDArray[Any]:
        key = f"{self._name}/{_chunk_key(number, len(self.shape))}"
        try:
            packed = (self._archive.path / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError) as error:
            raise self._archive.damaged(f"{key} is missing") from error
        if google_crc32c.value(packed) != CRC_RESIDUE:
            raise self._archive.damaged(f"a chunk of {self._name} does not match its checksum")
        self._archive.unreplaced.require()
        plain = Blosc().decode(memoryview(packed)[:-4])
        values = VLenUTF8().decode(plain) if self.is_text else np.frombuffer(plain, self.dtype)
        return np.asarray(values).reshape(-1, *self.shape[1:])


def _chunk_key(number: int, axes: int) -> str:
    return f"c/{number}" + "/0" * (axes - 1)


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
    joined = (row if isinstance(row, str) else "".join(row) for row in texts)
    ends = np.cumsum(np.fromiter(chain([0], map(len, joined)), np.int64, len(texts) + 1))
    rows = TEXT_ROWS
    while rows > 1 and np.diff(ends[::rows], append=ends[-1]).max() > CHUNK_BYTES:
        rows //= 2
    return rows


def _attributes(path: Path) -> Manifest:
    try:
        return dict(json.loads((path / "zarr.json").read_bytes())["attributes"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}


def _layout(metadata: Manifest) -> Manifest:
    shape, chunks = metadata["shape"], metadata["chunk_grid"]["configuration"]["chunk_shape"]
    return {
        "shape": shape,
        "dtype": metadata["data_type"],
        "rows": max(1, min(chunks[0], shape[0])),
    }


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
