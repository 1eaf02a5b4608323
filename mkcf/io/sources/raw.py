"""Arrays that lie in a file as plain bytes, and streams that unpack to such a file."""

import math
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.io.binary import PIECE, BinaryFile
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.tree import Array, Index, Shape, damaged, extent, line_chunks
from mkcf.spans import length, spans

_EITHER_HEADER = zlib.MAX_WBITS | 32  # zlib's or gzip's
_GZIP_START = b"\x1f"


class Unpacked(ScratchFile):
    """A compressed stream of known size, unpacked to a temporary file as far as it is read."""

    def __init__(self, pieces: Iterator[bytes], size: int) -> None:
        super().__init__()
        self.size = size
        self._pieces = pieces
        self._done = 0
        self._lock = threading.Lock()

    def read_into(self, out: NDArray[Any], offset: int) -> None:
        self._unpack_to(offset + out.nbytes)
        super().read_into(out, offset)

    def scatter(self, outs: list[NDArray[Any]], offset: int) -> None:
        self._unpack_to(offset + sum(out.nbytes for out in outs))
        super().scatter(outs, offset)

    def _unpack_to(self, end: int) -> None:
        # A read that comes within the padding of the end goes on to it, to verify the checksum.
        goal = end if end + 8 < self.size else self.size + 1
        with self._lock:
            while self._done < goal:
                piece = next(self._pieces, None)
                if piece is None:
                    break
                self._done = self.write(np.frombuffer(piece, np.uint8), self._done)
            if self._done > self.size:
                raise ValueError("it unpacks to more than its stated size")


def inflate(packed: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The pieces of a zlib stream, or of a gzip stream of one or more members."""
    stream = zlib.decompressobj(_EITHER_HEADER)
    for rest in packed:
        while True:
            if stream.eof:
                if rest[:1] != _GZIP_START:
                    break  # padding
                stream = zlib.decompressobj(_EITHER_HEADER)
            piece = stream.decompress(rest, PIECE)
            if piece:
                yield piece
            elif not stream.eof:
                break
            rest = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof:
        raise EOFError("a compressed part ends early")


def inflate_into(packed: Iterable[bytes | memoryview], out: NDArray[np.uint8]) -> None:
    done = 0
    for piece in inflate(packed):
        done = done + len(piece)
        if done > out.size:
            break
        out[done - len(piece) : done] = np.frombuffer(piece, np.uint8)
    require_size(done, out)


def require_size(size: int, out: NDArray[np.uint8]) -> None:
    if size != out.size:
        raise ValueError(f"a chunk does not unpack to its {out.size} bytes")


class RawArray(Array):
    """A C-order array at an offset."""

    def __init__(
        self, origin: str, file: BinaryFile, offset: int, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(origin, shape, dtype, line_chunks(shape))
        if offset + self.size * dtype.itemsize > file.size:
            raise damaged(origin, f"it ends before its {self.size:,} values do")
        self._file = file
        self._offset = offset

    def read(self, index: Index) -> NDArray[Any]:
        out = np.empty(extent(index), self.dtype)
        if out.size:
            read_part(self._file, self._offset, self.shape, index, out)
        return out

    def scatter(self, outs: list[NDArray[Any]], start: int) -> None:
        """Fill several vectors with consecutive entries, counted through the whole array."""
        self._file.scatter(outs, self._offset + start * self.dtype.itemsize)

    def read_cost(self, entries: int) -> int:
        return entries * self.dtype.itemsize + PIECE


def read_part(file: BinaryFile, offset: int, shape: Shape, index: Index, out: NDArray[Any]) -> None:
    """Fill `out` with part of the C-order array at `offset`."""
    stride = math.prod(shape[1:]) * out.itemsize
    offset += index[0].start * stride if index else 0
    is_whole = out.shape[1:] == shape[1:]
    if is_whole and out.flags.c_contiguous:
        file.read_into(out, offset)
    elif stride <= (PIECE if is_whole else 4096):  # short gaps are cheaper to read than to skip
        lines = np.empty((min(PIECE // stride, len(out)), *shape[1:]), out.dtype)
        for span in spans(len(out), len(lines)):
            file.read_into(lines[: length(span)], offset + span.start * stride)
            out[span] = lines[: length(span), *index[1:]]
    else:
        for i, line in enumerate(out):
            read_part(file, offset + i * stride, shape[1:], index[1:], line)


def file_stamp(path: str) -> dict[str, int]:
    status = Path(path).stat()
    return {"bytes": status.st_size, "modified_ns": status.st_mtime_ns}
