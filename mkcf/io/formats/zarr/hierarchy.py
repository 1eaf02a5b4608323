"""Zarr's groups and arrays, in formats 2 and 3."""

import hashlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import lt
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import StorePath

from mkcf.errors import InputError
from mkcf.io.formats.zarr.chunks import ChunkReader, UnusualCodecs
from mkcf.io.formats.zarr.files import METADATA, Files, join, read_json
from mkcf.io.formats.zarr.store import FilesAsStore
from mkcf.io.sources import limits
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

_IN_FLIGHT_BYTES = 8 * MIB  # of chunks that one read may fetch at once from a server
_BUFFERS = MIB // 2
# The copies of one chunk while it is decoded here (packed and unpacked) or by zarr, and the further
# copies that the network's buffers hold.
_OWN_COPIES, _ZARR_COPIES, _NETWORK_COPIES = 2, 6, 2


def open_node(files: Files, path: str, origin: str) -> Node | None:
    """The array or group at `path`, or None if there is neither.

    The metadata is read here first, so that zarr never sees a codec that would run a file's code.
    """
    for name in METADATA:
        if (metadata := read_json(files, join(path, name), origin)) is not None:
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
        self._files, self._path, self.origin, self.attrs = files, path, origin, attrs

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
        self._array, self._files, self.attrs = array, files, dict(array.attrs)
        if "_ARRAY_DIMENSIONS" in self.attrs and self.is_numeric:
            # In format 2, xarray keeps the mark for missing values as the array's fill value.
            self.attrs = {"_FillValue": array.fill_value, **self.attrs}
        self._requests = max(1, min(files.requests, _IN_FLIGHT_BYTES // self.chunk_bytes))
        self._chunks = None
        if self.shape and self.dtype.kind in "biufT":
            with suppress(UnusualCodecs):
                self._chunks = ChunkReader(array, lambda k, s: files.read(join(array.path, k), s))

    @property
    def dimensions(self) -> Sequence[str | None]:
        stated = getattr(self._array.metadata, "dimension_names", None)
        return stated or self.attrs.get("_ARRAY_DIMENSIONS") or super().dimensions

    def read(self, index: Index) -> NDArray[Any]:
        if not self.shape:
            return np.asarray(self._array[()])
        out, shape = np.empty(extent(index), self.dtype), self._array.chunks

        def load(share: Overlap) -> None:
            position, there, here = share
            if not self._chunks:
                out[here] = self._array[shifted(there, position, shape)]
            elif out[here].shape == shape and out[here].flags.c_contiguous:
                self._chunks.read_into(out[here], position)
            else:
                self._chunks.read_into(chunk := np.empty(shape, self.dtype), position)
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
        cell, key_of = self._array.shards or self._array.chunks, self._key
        present = np.zeros(chunk_grid(self.origin, self.shape, cell), bool)
        expected = map(key_of, itertools.product(*map(range, present.shape)))
        stored = digest = 0
        for key, size, version in self._files.sizes(self._array.path, expected):
            digest ^= int.from_bytes(hashlib.sha256(f"{key} {size} {version}".encode()).digest())
            at = tuple(map(int, re.findall(r"\d+", key)))
            if len(at) == present.ndim and all(map(lt, at, present.shape)) and key == key_of(at):
                if not size:
                    raise damaged(self.origin, f"the file of chunk {key} is empty")
                present[at], stored = True, stored + size
        limits.check_expansion(self.origin, stored, self.size * self.dtype.itemsize)
        stamp = {"bytes": stored, "sizes_and_times": f"{digest:064x}"[:32]}
        return ChunkSurvey(cell, present, key_of, self._array.fill_value or 0, stamp)

    def _key(self, position: Shape) -> str:
        return self._array.metadata.encode_chunk_key(position)
