"""Reading a file at any offset. Never mapped: mapped pages would count against the budget."""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mkcf.memory import MIB
from mkcf.spans import spans

PIECE = MIB // 4
LARGEST_TRANSFER = 2**30  # some systems refuse more in one call
MOST_BUFFERS = 1024  # in one call: IOV_MAX


class BinaryFile:
    """Any thread may read it. It closes when nothing refers to it."""

    def __init__(self, file: str | IO[bytes]) -> None:
        with Path(file).open("rb") if isinstance(file, str) else file as opened:
            self._descriptor = os.dup(opened.fileno())
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read_into(self, out: NDArray[Any], offset: int) -> None:
        """Fill a C-contiguous array."""
        view = out.reshape(-1).view(np.uint8)
        while view.size:
            count = os.preadv(self._descriptor, [view[:LARGEST_TRANSFER].data], offset)
            if not count:
                raise EOFError("it ends early")
            view = view[count:]
            offset = offset + count

    def scatter(self, outs: list[NDArray[Any]], offset: int) -> None:
        """Fill several vectors from consecutive bytes, with one call to the system for many."""
        for span in spans(len(outs), MOST_BUFFERS):
            size = sum(out.nbytes for out in outs[span])
            if size > LARGEST_TRANSFER or os.preadv(self._descriptor, outs[span], offset) < size:
                for out in outs[span]:
                    self.read_into(out, offset)
                    offset += out.nbytes
            else:
                offset += size

    def read(self, offset: int, count: int, dtype: Any = np.uint8) -> NDArray[Any]:
        out = np.empty(count, dtype)
        self.read_into(out, offset)
        return out

    def read_rows(self, out: NDArray[Any], offset: int, rows: list[int]) -> None:
        """Fill `out` with scattered rows of the array at `offset`. A row takes one read."""
        for row, place in zip(rows, out, strict=True):
            os.preadv(self._descriptor, [place], offset + row * place.nbytes)

    def pieces(self, offset: int, size: int) -> Iterator[memoryview]:
        for start in range(offset, offset + size, PIECE // 4):
            yield self.read(start, min(PIECE // 4, offset + size - start)).data
