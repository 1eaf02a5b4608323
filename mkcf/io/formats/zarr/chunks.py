"""Zarr's usual codecs, decoded in the calling thread straight into the tile.

zarr's own pipeline passes each chunk through an event loop, a thread pool and two more copies, and
lets it unpack to any size. It still reads the arrays whose codecs are not listed here.
"""

import math
import operator
import zlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import google_crc32c
import numcodecs
import numpy as np
import zarr
from numpy.typing import NDArray

from mkcf.errors import MkcfError
from mkcf.io.binary import PIECE
from mkcf.io.sources import limits
from mkcf.io.sources.raw import inflate_into, require_size
from mkcf.io.sources.tree import Shape
from mkcf.spans import spans

Fetch: TypeAlias = Callable[[str, slice], bytes | None]  # part of a file, or None if it is absent

_ABSENT = 2**64 - 1  # in a shard's index
_ZSTD_MAGIC, _ZSTD_SIZE_FLAGS = b"\x28\xb5\x2f\xfd", 0xE0
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end in their own CRC-32C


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

    def __init__(self, array: "zarr.Array[Any]", fetch: Fetch) -> None:
        self._array, self._fetch = array, fetch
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

    def _read_index(self, span: slice, key: str) -> NDArray[np.uint64] | None:
        if (packed := self._fetch(key, span)) is None:
            return None
        return np.frombuffer(_checked(packed), "<u8").reshape(*self._per_shard, 2)

    def read_into(self, out: NDArray[Any], position: Shape) -> None:
        """Fill a C-contiguous array with a whole chunk."""
        # No codec makes a chunk much larger, so no more than this is read of a damaged file.
        limit = limits.FREE_BYTES if self._is_text else 2 * out.nbytes + 4096
        file, inner = position, None
        if self._per_shard:
            file, inner = (tuple(part.tolist()) for part in np.divmod(position, self._per_shard))
        key = self._array.metadata.encode_chunk_key(file)
        try:
            if inner is None:
                packed = self._fetch(key, slice(None, limit))
            elif (index := self._index(key)) is None or index[inner][0] == _ABSENT:
                packed = None
            else:
                start, size = index[inner].tolist()
                packed = self._fetch(key, slice(start, start + min(size, limit)))
            if packed is None:
                out[...] = self._array.fill_value or out.dtype.type()
            else:
                self._decode(_checked(packed) if self._has_checksum else memoryview(packed), out)
        except MkcfError:  # from a remote store
            raise
        except (ValueError, RuntimeError, EOFError, IndexError, zlib.error) as error:
            raise ValueError(f"in {key}, {error}") from error

    def _decode(self, packed: memoryview, out: NDArray[Any]) -> None:
        if not self._is_text:
            _DECODERS[self._compressor](packed, out.reshape(-1).view(np.uint8))
            return
        if self._compressor:
            packed = memoryview(numcodecs.get_codec({"id": self._compressor}).decode(packed))
        if int.from_bytes(packed[:4], "little") != out.size:  # which the codec would allocate
            raise ValueError("the number of strings is wrong")
        out[...] = numcodecs.VLenUTF8().decode(packed).reshape(out.shape)
