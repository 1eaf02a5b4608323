"""Sparse matrices in any format, as checked blocks of rows."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.errors import InputError
from mkcf.io.binary import BinaryFile
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources import limits
from mkcf.io.sources.protocol import SparseSource, Triples
from mkcf.io.sources.tree import Array, Group, Node, as_text, damaged, reading


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The nearest dtype that numba and scipy.sparse accept."""
    substitutes = {"?": "u1", "e": "f4", "g": "f8"}
    return np.dtype(substitutes.get(dtype.char, dtype.newbyteorder("=")))


def row_cuts(pointers: NDArray[Any], entries: int) -> list[int]:
    """Where to cut rows into blocks of at most `entries` values, or of one row that has more."""
    cuts = [0]
    while cuts[-1] < len(pointers) - 1:
        fitting = int(np.searchsorted(pointers, int(pointers[cuts[-1]]) + entries, "right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts


class Sparse(SparseSource):
    """By default the entries come in any order, and are sorted through a temporary file."""

    parts: tuple[Array, ...] = ()  # the arrays that hold it

    def __init__(self, origin: str, shape: Any, dtype: np.dtype[Any], stored: int) -> None:
        rows, columns = (int(length) for length in shape)
        if dtype.kind not in "biuf":
            raise InputError(f"{origin} holds {dtype} values. Save it with real numbers.")
        for length, free in zip(sorted((rows, columns)), limits.SPARSE_SHAPE, strict=True):
            limit = min(free + limits.SPARSE_SPREAD * stored, limits.AXIS)
            limits.check(origin, f"rows or columns for {stored:,} values", length, limit)
        self.origin = origin
        self.shape = (rows, columns)
        self.stored = stored
        self.dtype = native(dtype)

    @abstractmethod
    def triples(self, entries: int) -> Iterator[Triples]:
        """The entries in the file's order, about so many at a time."""

    @abstractmethod
    def transposed(self) -> "Sparse": ...

    def row_blocks(self, entries: int) -> Iterator[csr_array]:
        with reading(self.origin):
            pointers = np.zeros(self.shape[0] + 1, np.int64)
            for rows, columns, _ in self.triples(entries):
                self._check_range(rows, 0)
                self._check_range(columns, 1)
                np.add.at(pointers[1:], rows, 1)
            cuts = row_cuts(np.cumsum(pointers, out=pointers), entries)
            record = np.dtype([("row", "i4"), ("column", "i4"), ("value", self.dtype)])
            starts = pointers[cuts]
            file = self._distribute(entries, cuts, starts[:-1] * record.itemsize, record)
            for (top, bottom), (start, stop) in zip(pairwise(cuts), pairwise(starts), strict=True):
                found = file.read(start * record.itemsize, stop - start, record)
                found = found[np.argsort(found["row"], kind="stable")]
                yield self._block(found["value"], found["column"], pointers[top : bottom + 1])

    def _distribute(
        self, entries: int, cuts: list[int], offsets: NDArray[Any], record: np.dtype[Any]
    ) -> BinaryFile:
        """Write each entry to the part of a temporary file that belongs to its block of rows."""
        file = ScratchFile()
        for rows, columns, values in self.triples(entries):
            records = np.empty(len(rows), record)
            records["row"], records["column"], records["value"] = rows, columns, values
            records = records[np.argsort(records["row"], kind="stable")]
            bounds = np.searchsorted(records["row"], cuts)
            for block in np.flatnonzero(np.diff(bounds)):
                share = records[bounds[block] : bounds[block + 1]]
                offsets[block] = file.write(share, int(offsets[block]))
        return file

    def _check_range(self, indices: NDArray[Any], axis: int) -> None:
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.shape[axis]:
            rows, columns = self.shape
            raise damaged(self.origin, f"an index lies outside its {rows} x {columns} matrix")

    def _block(
        self, values: NDArray[Any], columns: NDArray[Any], pointers: NDArray[Any]
    ) -> csr_array:
        starts = (pointers - pointers[0]).astype(np.int32)
        parts = values.astype(self.dtype), columns.astype(np.int32), starts
        return self._tidied(csr_array(parts, shape=(len(pointers) - 1, self.shape[1])))

    def _tidied(self, block: csr_array) -> csr_array:
        """Repeated entries add up, as in SciPy."""
        if not block.has_canonical_format:
            block.data = block.data.astype(np.float64 if self.dtype.kind == "f" else np.int64)
            block.sum_duplicates()
            sums = block.data
            block.data = block.data.astype(self.dtype)
            if self.dtype.kind != "f" and (sums != block.data.astype(np.int64)).any():
                raise damaged(self.origin, f"repeated entries add up to more than {self.dtype}")
        block.eliminate_zeros()
        return block

    def read_cost(self, entries: int) -> int:
        working = min(self.stored, max(entries, self.shape[1])) * (40 + 4 * self.dtype.itemsize)
        pieces = sum(part.read_cost(part.step(entries // 4)) for part in self.parts)
        return working + 8 * self.shape[0] + pieces

    def _runs(self, entries: int) -> list["Runs"]:
        """Each of the parts from its start. No chunk is read twice."""
        return [Runs(part.pieces(entries // 4), part.dtype) for part in self.parts]


class Compressed(Sparse):
    """CSR, which streams as it is, or CSC."""

    def __init__(
        self, origin: str, shape: Any, data: Array, indices: Array, indptr: Array, by_rows: bool
    ) -> None:
        super().__init__(origin, shape, data.dtype, data.size)
        self.parts = (data, indices, indptr)
        self._by_rows = by_rows
        _check_parts(origin, data, indices, indptr)
        if data.size != indices.size:
            raise damaged(origin, f"it has {data.size} values but {indices.size} indices")
        if indptr.size != self.shape[not by_rows] + 1:
            raise damaged(origin, f"{indptr.size} pointers don't suit its shape {self.shape}")

    def transposed(self) -> "Compressed":
        data, indices, indptr = self.parts
        return Compressed(self.origin, self.shape[::-1], data, indices, indptr, not self._by_rows)

    def _pointers(self) -> NDArray[np.int64]:
        pointers = self.parts[2].values().astype(np.int64, copy=False)
        if pointers[0] or pointers[-1] != self.stored or (pointers[1:] < pointers[:-1]).any():
            raise damaged(self.origin, f"its pointers don't rise from 0 to {self.stored}")
        return pointers

    def _lines(self, entries: int) -> Iterator[tuple[int, Triples]]:
        """Runs of rows (of columns, in CSC): the first one's number; pointers, indices, values."""
        pointers = self._pointers()
        data, indices, _ = self._runs(entries)
        for first, last in pairwise(row_cuts(pointers, entries)):
            count = int(pointers[last] - pointers[first])
            limit = max(entries, 2 * self.shape[self._by_rows])
            limits.check(self.origin, "entries in one row or column", count, limit)
            yield first, (pointers[first : last + 1], indices.take(count), data.take(count))

    def triples(self, entries: int) -> Iterator[Triples]:
        for first, (pointers, indices, values) in self._lines(entries):
            lines = np.arange(first, first + len(pointers) - 1, dtype=np.int32)
            lines = lines.repeat(np.diff(pointers))
            yield (lines, indices, values) if self._by_rows else (indices, lines, values)

    def row_blocks(self, entries: int) -> Iterator[csr_array]:
        if not self._by_rows:
            yield from super().row_blocks(entries)
            return
        for _, (pointers, indices, values) in self._lines(entries):
            self._check_range(indices, 1)
            yield self._block(values, indices, pointers)

    def read_cost(self, entries: int) -> int:
        longest = self.shape[self._by_rows]
        pointers = self.parts[2]
        return super().read_cost(max(entries, longest)) + 8 * pointers.size


class Coordinates(Sparse):
    """COO."""

    def __init__(self, origin: str, shape: Any, data: Array, rows: Array, columns: Array) -> None:
        super().__init__(origin, shape, data.dtype, data.size)
        self.parts = data, rows, columns
        _check_parts(origin, data, rows, columns)
        if not data.size == rows.size == columns.size:
            raise damaged(origin, "its values, rows and columns differ in number")

    def transposed(self) -> "Coordinates":
        data, rows, columns = self.parts
        return Coordinates(self.origin, self.shape[::-1], data, columns, rows)

    def triples(self, entries: int) -> Iterator[Triples]:
        data, rows, columns = self._runs(entries)
        for start in range(0, self.stored, entries):
            count = min(entries, self.stored - start)
            yield rows.take(count), columns.take(count), data.take(count)


def _check_parts(origin: str, data: Array, *indices: Array) -> None:
    if not data.is_vector or any(not i.is_vector or i.dtype.kind not in "iu" for i in indices):
        raise damaged(origin, "its indices are not vectors of integers")


class Runs:
    """Hands out the rows of some pieces in runs of any length. It holds one piece at a time."""

    def __init__(self, pieces: Iterator[NDArray[Any]], dtype: np.dtype[Any], *row: int) -> None:
        """`row` is the shape of a row, unless the pieces are vectors."""
        self._pieces = pieces
        self._nothing = self._rest = np.empty((0, *row), native(dtype))

    def take(self, count: int) -> NDArray[Any]:
        out = np.empty((count, *self._nothing.shape[1:]), self._nothing.dtype)
        done = 0
        while done < count:
            if not len(self._rest):
                self._rest = self._nothing  # lets go of the last piece before the next is read
                self._rest = next(self._pieces)
            step = min(count - done, len(self._rest))
            out[done : done + step] = self._rest[:step]
            self._rest = self._rest[step:]
            done += step
        return out


def decode(node: Node) -> Node:
    """A group as the sparse matrix that it encodes for AnnData; otherwise itself."""
    if not isinstance(node, Group):
        return node
    layout = as_text(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format", "")))
    if layout.removesuffix("_matrix") not in ("csr", "csc"):
        return node
    shape = node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
    return compressed(node, shape, by_rows=layout.startswith("csr"))


def compressed(group: Group, shape: Any, by_rows: bool) -> Compressed:
    """The matrix in a group of `data`, `indices` and `indptr`."""
    data, indices, indptr = map(group.array, ("data", "indices", "indptr"))
    return Compressed(group.origin, shape, data, indices, indptr, by_rows)
