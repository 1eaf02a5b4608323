"""Zarr's groups and arrays, in formats 2 and 3.

The usual codecs are decoded here, in the calling thread and straight into the tile. zarr's own
pipeline passes each chunk through an event loop, a thread pool and two more copies, and lets it
unpack to any size. It still reads the arrays that have other codecs.
"""

import asyncio
import hashlib
import itertools
import json
import math
import operator
import re
import warnings
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from operator import lt
from typing import Any, NoReturn

import google_crc32c
import numcodecs
import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)
from zarr.storage import StorePath

from mkcf.errors import InputError, MkcfError
from mkcf.io.binary import PIECE
from mkcf.io.formats.zarr_files import METADATA, Files, join, read_json
from mkcf.io.sources import limits
from mkcf.io.sources.raw import inflate_into, require_size
from mkcf.io.sources.tree import (
    Array,
    ChunkSurvey,
    Group,
    Index,
    Node,
    Opaque,
    Overlap,
    Shape,
    by_chunk,
    chunk_grid,
    damaged,
    extent,
    inside,
    shifted,
)
from mkcf.memory import MIB
from mkcf.spans import spans

_IN_FLIGHT_BYTES = 8 * MIB  # of chunks that one read may fetch at once from a server
_BUFFERS = MIB // 2
# The copies of one chunk while it is decoded here (packed and unpacked) or by zarr, and the further
# copies that the network's buffers hold.
_OWN_COPIES = 2
_ZARR_COPIES = 6
_NETWORK_COPIES = 2

_ABSENT = 2**64 - 1  # in a shard's index
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SIZE_FLAGS = 0xE0
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end in their own CRC-32C


def open_node(files: Files, path: str, origin: str) -> Node | None:
    """The array or group at `path`, or None if there is neither.

    The metadata is read here first, so that zarr never sees a codec that would run a file's code.
    """
    for name in METADATA:
        metadata = read_json(files, join(path, name), origin)
        if metadata is not None:
            break
    else:
        return None
    if metadata["zarr_format"] not in (2, 3):
        raise InputError(
            f"{origin} is in Zarr format {metadata['zarr_format']}, and mkcf reads 2 and 3. "
            "Upgrade mkcf, or save it in one of those."
        )
    if name != "zarr.json":
        metadata["attributes"] = read_json(files, join(path, ".zattrs"), origin) or {}
    if name == ".zgroup" or metadata.get("node_type") == "group":
        return ZarrGroup(files, path, origin, metadata.get("attributes") or {})
    codecs = [metadata.get(key) for key in ("codecs", "filters", "compressor")]
    if "pickle" in json.dumps(codecs).lower():
        return Opaque(origin, "pickled, and unpickling can run any code")
    with warnings.catch_warnings(action="ignore"):  # advice to writers about portable codecs
        array = zarr.Array.from_dict(StorePath(FilesAsStore(files), path), metadata)
    return ZarrArray(array, origin, files)


class ZarrGroup(Group):
    def __init__(self, files: Files, path: str, origin: str, attrs: dict[str, Any]) -> None:
        self._files = files
        self._path = path
        self.origin = origin
        self.attrs = attrs

    def names(self) -> Iterable[str]:
        return self._files.children(self._path)

    def get(self, name: str) -> Node | None:
        if name in ("", ".", ".."):
            return None
        return open_node(self._files, join(self._path, name), inside(self.origin, name))


class ZarrArray(Array):
    """Read one chunk at a time, so that memory does not depend on zarr's global configuration."""

    def __init__(self, array: "zarr.Array[Any]", origin: str, files: Files) -> None:
        super().__init__(origin, array.shape, np.dtype(array.dtype), array.chunks)
        self._array = array
        self._files = files
        self.attrs = dict(array.attrs)
        if "_ARRAY_DIMENSIONS" in self.attrs and self.is_numeric:
            # In format 2, xarray keeps the mark for missing values as the array's fill value.
            self.attrs = {"_FillValue": array.fill_value, **self.attrs}
        self._requests = max(1, min(files.requests, _IN_FLIGHT_BYTES // self.chunk_bytes))
        self._chunks = None
        if self.shape and self.dtype.kind in "biufT":
            with suppress(UnusualCodecs):
                self._chunks = ChunkReader(array, files)

    @property
    def dimensions(self) -> Sequence[str | None]:
        stated = getattr(self._array.metadata, "dimension_names", None)
        return stated or self.attrs.get("_ARRAY_DIMENSIONS") or super().dimensions

    def read(self, index: Index) -> NDArray[Any]:
        if not self.shape:
            return np.asarray(self._array[()])
        out = np.empty(extent(index), self.dtype)
        shape = self._array.chunks

        def load(share: Overlap) -> None:
            position, there, here = share
            if not self._chunks:
                out[here] = self._array[shifted(there, position, shape)]
            elif out[here].shape == shape and out[here].flags.c_contiguous:
                self._chunks.read_into(out[here], position)
            else:
                chunk = np.empty(shape, self.dtype)
                self._chunks.read_into(chunk, position)
                out[here] = chunk[there]

        with ThreadPoolExecutor(self._requests) as pool:
            list((pool.map if self._requests > 1 else map)(load, by_chunk(index, shape)))
        return out

    def read_cost(self, entries: int) -> int:
        copies = _OWN_COPIES if self._chunks else _ZARR_COPIES
        copies += _NETWORK_COPIES * (self._files.requests > 1)
        in_flight = min(self._requests, -(-entries // math.prod(self.chunks)))
        return entries * self.dtype.itemsize + copies * in_flight * self.chunk_bytes + _BUFFERS

    def survey(self) -> ChunkSurvey | None:
        if not self.shape:
            return None
        cell = self._array.shards or self._array.chunks
        key_of = self._array.metadata.encode_chunk_key
        present = np.zeros(chunk_grid(self.origin, self.shape, cell), bool)
        expected = map(key_of, itertools.product(*map(range, present.shape)))
        stored = digest = 0
        for key, size, version in self._files.sizes(self._array.path, expected):
            digest ^= int.from_bytes(hashlib.sha256(f"{key} {size} {version}".encode()).digest())
            at = tuple(map(int, re.findall(r"\d+", key)))
            if len(at) == present.ndim and all(map(lt, at, present.shape)) and key == key_of(at):
                if not size:
                    raise damaged(self.origin, f"the file of chunk {key} is empty")
                present[at] = True
                stored = stored + size
        limits.check_expansion(self.origin, stored, self.size * self.dtype.itemsize)
        stamp = {"bytes": stored, "sizes_and_times": f"{digest:064x}"[:32]}
        return ChunkSurvey(cell, present, key_of, self._array.fill_value or 0, stamp)


def _copy(packed: memoryview, out: NDArray[np.uint8]) -> None:
    require_size(len(packed), out)
    out[:] = np.frombuffer(packed, np.uint8)


def _zstd(packed: memoryview, out: NDArray[np.uint8]) -> None:
    # Where the frames state their sizes (RFC 8878, section 3.1.1.1), numcodecs refuses a buffer
    # that is too small before it decodes anything, but fills part of one that is too large.
    if packed[:4] != _ZSTD_MAGIC or packed[4] & _ZSTD_SIZE_FLAGS:
        try:
            numcodecs.Zstd().decode(packed, out[:-1])
        except (ValueError, RuntimeError):
            pass
        else:
            require_size(out.size - 1, out)
    numcodecs.Zstd().decode(packed, out)


def _blosc(packed: memoryview, out: NDArray[np.uint8]) -> None:
    size, _, packed_size = np.frombuffer(packed, "<u4", 3, offset=4)
    if packed_size != len(packed):  # Blosc itself would read past the end
        raise EOFError("it ends early")
    require_size(size, out)
    numcodecs.Blosc().decode(packed, out)


def _deflate(packed: memoryview, out: NDArray[np.uint8]) -> None:
    inflate_into((packed[span] for span in spans(len(packed), PIECE // 4)), out)


def _checked(packed: bytes) -> memoryview:
    if google_crc32c.value(packed) != _CRC_RESIDUE:
        raise ValueError("its checksum is wrong")
    return memoryview(packed)[:-4]


_DECODERS = {"": _copy, "zstd": _zstd, "blosc": _blosc, "gzip": _deflate, "zlib": _deflate}


class UnusualCodecs(Exception):
    """An array needs zarr's own pipeline."""


class ChunkReader:
    """Fetches and decodes an array's chunks, from shards too."""

    def __init__(self, array: "zarr.Array[Any]", files: Files) -> None:
        self._array = array
        self._files = files
        self._per_shard: Shape = ()
        metadata: dict[str, Any] = array.metadata.to_dict()
        if array.metadata.zarr_format == 2:
            names = [metadata["compressor"]["id"]] if metadata["compressor"] else []
            layout = "+".join(codec["id"] for codec in metadata["filters"] or ()) or "bytes"
            is_plain = metadata["order"] == "C"
        else:
            codecs = metadata["codecs"]
            if array.shards and len(codecs) == 1:
                codecs = self._sharded(codecs[0]["configuration"])
            layout, *names = (codec["name"] for codec in codecs)
            is_plain = codecs[0].get("configuration", {}).get("endian") != "big"
            is_plain &= array.dtype.byteorder != ">"
        self._has_checksum = names[-1:] == ["crc32c"]
        self._compressor = "+".join(names[: len(names) - self._has_checksum])
        self._is_text = array.dtype.kind == "T"
        usual = "vlen-utf8" if self._is_text else "bytes"
        if not is_plain or layout != usual or self._compressor not in _DECODERS:
            raise UnusualCodecs

    def _sharded(self, settings: dict[str, Any]) -> Any:
        """Prepare to read shards' indices, and return the codecs of the chunks inside."""
        first, *others = settings["index_codecs"]
        if first["configuration"] != {"endian": "little"} or others != [{"name": "crc32c"}]:
            raise UnusualCodecs
        self._per_shard = tuple(
            map(operator.floordiv, self._array.shards or (), self._array.chunks)
        )
        size = 16 * math.prod(self._per_shard) + 4
        span = slice(-size, None) if settings["index_location"] == "end" else slice(0, size)
        self._index = lru_cache(maxsize=max(1, 2**20 // size))(partial(self._read_index, span))
        return settings["codecs"]

    def _fetch(self, key: str, span: slice) -> bytes | None:
        return self._files.read(join(self._array.path, key), span)

    def _read_index(self, span: slice, key: str) -> NDArray[np.uint64] | None:
        packed = self._fetch(key, span)
        if packed is None:
            return None
        return np.frombuffer(_checked(packed), "<u8").reshape(*self._per_shard, 2)

    def read_into(self, out: NDArray[Any], position: Shape) -> None:
        """Fill a C-contiguous array with a whole chunk."""
        # No codec makes a chunk much larger, so no more than this is read of a damaged file.
        limit = limits.FREE_BYTES if self._is_text else 2 * out.nbytes + 4096
        file = tuple(map(operator.floordiv, position, self._per_shard)) or position
        key = self._array.metadata.encode_chunk_key(file)
        try:
            packed = self._packed(key, position, limit)
            if packed is None:
                out[...] = self._array.fill_value or out.dtype.type()
            else:
                self._decode(_checked(packed) if self._has_checksum else memoryview(packed), out)
        except MkcfError:  # from a remote store
            raise
        except (ValueError, RuntimeError, EOFError, IndexError, zlib.error) as error:
            raise ValueError(f"in {key}, {error}") from error

    def _packed(self, key: str, position: Shape, limit: int) -> bytes | None:
        """A chunk's bytes, which are its whole file or a part of a shard."""
        if not self._per_shard:
            return self._fetch(key, slice(None, limit))
        index = self._index(key)
        inner = tuple(map(operator.mod, position, self._per_shard))
        start, size = (_ABSENT, 0) if index is None else index[inner].tolist()
        if start == _ABSENT:
            return None
        return self._fetch(key, slice(start, start + min(size, limit)))

    def _decode(self, packed: memoryview, out: NDArray[Any]) -> None:
        if not self._is_text:
            _DECODERS[self._compressor](packed, out.reshape(-1).view(np.uint8))
            return
        if self._compressor:
            packed = memoryview(numcodecs.get_codec({"id": self._compressor}).decode(packed))
        if int.from_bytes(packed[:4], "little") != out.size:  # which the codec would allocate
            raise ValueError("the number of strings is wrong")
        out[...] = numcodecs.VLenUTF8().decode(packed).reshape(out.shape)


class FilesAsStore(Store):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, files: Files) -> None:
        super().__init__(read_only=True)
        self._files = files

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        match byte_range:
            case RangeByteRequest():
                span = slice(byte_range.start, byte_range.end)
            case OffsetByteRequest():
                span = slice(byte_range.offset, None)
            case SuffixByteRequest():
                span = slice(-byte_range.suffix, None)
            case _:
                span = slice(None)
        content = await asyncio.to_thread(self._files.read, key, span)
        return None if content is None else prototype.buffer.from_bytes(content)

    def _not_needed(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("Reading an array's chunks takes only `get`.")

    get_partial_values = exists = set = delete = list = list_dir = list_prefix = _not_needed
