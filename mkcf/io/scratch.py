"""Scratch space on disk, for what does not fit in the memory budget."""

import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.sparse import csr_array

from mkcf.io.binary import LARGEST_TRANSFER, PIECE, BinaryFile
from mkcf.spans import spans
from mkcf.types import Block, Indices


def scratch_folder(output: Path | None) -> Path | None:
    """Beside the output if possible, since the system's temporary folder may be in memory."""
    folders = output.resolve().parents if output else [Path.cwd()]
    nearest = next(folder for folder in folders if folder.exists())
    return nearest if output or os.access(nearest, os.W_OK) else None


class ScratchFile(BinaryFile):
    """A nameless file, which the system removes however the process ends."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def write(self, values: NDArray[Any], offset: int) -> int:
        """Returns the offset after the values."""
        view = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        while view.size:
            count = os.pwrite(self._descriptor, view[:LARGEST_TRANSFER].data, offset)
            view, offset = view[count:], offset + count
        return offset

    def append(self, values: NDArray[Any]) -> None:
        self.size = self.write(values, self.size)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> "ScratchArray":
        array = ScratchArray(self, self.size, shape, np.dtype(dtype))
        self.size += math.prod(shape) * array.dtype.itemsize
        os.ftruncate(self._descriptor, self.size)
        return array

    def put(self, values: NDArray[Any]) -> "ScratchArray":
        array = self.zeros(values.shape, values.dtype)
        if values.flags.c_contiguous:
            array[:] = values
        else:  # writing copies, and the array may be large
            for rows in spans(len(values), max(1, PIECE // values[0].nbytes)):
                array[rows] = values[rows]
        return array


@dataclass(frozen=True)
class ScratchArray:
    """Read and written by slices of its first axis, from any thread."""

    file: ScratchFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        first, last, _ = rows.indices(len(self))
        values = np.empty((last - first, *self.shape[1:]), self.dtype)
        self.file.read_into(values, self._offset_of(first))
        return values

    def __setitem__(self, rows: slice, values: NDArray[Any]) -> None:
        self.file.write(np.asarray(values, self.dtype), self._offset_of(rows.start or 0))

    def take(self, rows: Indices) -> NDArray[Any]:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        self.file.read_rows(values, self.offset, rows.tolist())
        return values

    def _offset_of(self, row: int) -> int:
        return self.offset + row * math.prod(self.shape[1:]) * self.dtype.itemsize


class ScratchRows:
    """A dense or a CSR matrix, written from the top down and then read from any thread."""

    def __init__(
        self, file: ScratchFile, shape: tuple[int, int], dtype: DTypeLike, entries: int | None
    ) -> None:
        """`entries` is the most that a CSR matrix will store, or None for a dense one."""
        self.shape, self.sparse = shape, entries is not None
        self._file, self._top = file, 0
        self._values = file.zeros(shape if entries is None else (entries,), dtype)
        self._columns = file.zeros((entries or 0,), np.int32)
        self._starts = np.zeros(shape[0] + 1 if self.sparse else 0, np.int64)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def entries(self) -> int:
        return int(self._starts[-1]) if self.sparse else math.prod(self.shape)

    def append(self, block: Block) -> None:
        top, self._top = self._top, self._top + block.shape[0]
        if isinstance(block, csr_array):
            self._starts[top : self._top + 1] = self._starts[top] + block.indptr.astype(np.int64)
        self._write(top, block, 0, block.shape[0])

    def __getitem__(self, rows: slice) -> Block:
        if not self.sparse:
            return self._values[rows]
        starts = self._starts[rows.start : rows.stop + 1]
        stored = slice(int(starts[0]), int(starts[-1]))
        arrays = self._values[stored], self._columns[stored], (starts - starts[0]).astype(np.int32)
        return csr_array(arrays, (len(starts) - 1, self.shape[1]))

    def take(self, rows: Indices) -> Block:
        """Scattered rows."""
        if not self.sparse:
            return self._values.take(rows)
        firsts, lasts = self._starts[rows], self._starts[rows + 1]
        stored = list(map(slice, firsts.tolist(), lasts.tolist()))
        values, columns = (
            np.concatenate([array[span] for span in stored])
            for array in (self._values, self._columns)
        )
        starts = np.cumsum(np.append(0, lasts - firsts), dtype=np.int32)
        return csr_array((values, columns, starts), (len(rows), self.shape[1]))

    def gather(self, rows: Indices, entries: int) -> Iterator[Block]:
        """Scattered rows, in blocks of about so many entries."""
        sizes = (
            np.diff(self._starts)[rows] + 1 if self.sparse else np.full(len(rows), self.shape[1])
        )
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // entries)) + 1
        return map(self.take, np.split(rows, cuts))

    def spans(self, entries: int, rows: slice | None = None, per_row: float = 1) -> list[slice]:
        """Cut rows into spans of about so many entries, counting `per_row` more for each row."""
        first, last, _ = (rows or slice(None)).indices(len(self))
        if self.sparse:
            costs = per_row * np.arange(first, last + 1) + self._starts[first : last + 1]
            even = np.linspace(costs[0], costs[-1], 1 + math.ceil((costs[-1] - costs[0]) / entries))
            cuts = first + np.searchsorted(costs, even[1:-1])
        else:
            count = math.ceil((last - first) * (per_row + self.shape[1]) / entries)
            cuts = np.linspace(first, last, 1 + count).astype(int)
        return [slice(*edge) for edge in pairwise(sorted({first, *cuts.tolist(), last}))]

    def blocks(self, entries: int) -> Iterator[Block]:
        return map(self.__getitem__, self.spans(entries))

    def rearranged(self, order: Indices, entries: int) -> "ScratchRows":
        """A copy of these rows in this order, made from about so many entries at a time."""
        stored = self.entries if self.sparse else None
        copy = ScratchRows(self._file, (len(order), self.shape[1]), self._values.dtype, stored)
        if self.sparse:
            np.cumsum(np.diff(self._starts)[order], out=copy._starts[1:])
        places = np.full(len(self), -1, np.int32)
        places[order] = np.arange(len(order), dtype=np.int32)
        # Reading in order and writing in runs spares a disk the seeks of a gather.
        for rows in self.spans(entries):
            chosen = np.argsort(places[rows])[np.count_nonzero(places[rows] < 0) :]
            block, targets = self[rows][chosen], places[rows][chosen]
            runs = np.flatnonzero(np.diff(targets, prepend=-2) > 1).tolist()
            for first, last in pairwise([*runs, len(chosen)]):
                copy._write(int(targets[first]), block, first, last)
        return copy

    def _write(self, top: int, block: Block, first: int, last: int) -> None:
        """Put the block's rows first..last at row `top`."""
        if isinstance(block, csr_array):
            start, stored = int(self._starts[top]), slice(block.indptr[first], block.indptr[last])
            self._values[start:], self._columns[start:] = block.data[stored], block.indices[stored]
        else:
            self._values[top:] = block[first:last]
