"""Edges between named samples, kept in a temporary file in the order in which they came."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.errors import InputError
from mkcf.io.ids import Texts, hashes, locate, repeats
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.protocol import Triples
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Names
from mkcf.types import Floats, Indices

_EDGE = np.dtype([("first", "i4"), ("second", "i4"), ("value", "f8")])
_AS_FLOAT = re.compile(r"[0-9]{1,15}\.0*|[0-9](\.[0-9]+)?[eE]\+(0[0-9]|1[0-4])")


def whole_number(name: str) -> int | None:
    """Also where it is written as a float: 7.0, R's 1e+05, or NumPy's 7.000e+00."""
    if name.isdecimal() and len(name) <= 18:
        return int(name)
    return int(float(name)) if _AS_FLOAT.fullmatch(name) and float(name).is_integer() else None


class EdgeList(Sparse):
    """Unlike a sparse matrix, it keeps its zeros, and each value of a pair that is repeated.

    `places` gives the sample for each number in the file.
    """

    def __init__(self, origin: str, file: ScratchFile, places: Indices, samples: int) -> None:
        super().__init__(origin, (samples, samples), _EDGE["value"], file.size // _EDGE.itemsize)
        self._file, self._places = file, places

    def triples(self, entries: int) -> Iterator[Triples]:
        for start in range(0, self.stored, entries):
            count = min(entries, self.stored - start)
            edges = self._file.read(start * _EDGE.itemsize, count, _EDGE)
            yield self._places[edges["first"]], self._places[edges["second"]], edges["value"]

    def pairs(self, entries: int) -> Iterator[Triples]:
        return self.triples(entries)

    def transposed(self) -> "EdgeList":
        return self

    def starts_alone(self) -> bool:
        """Whether the ends of the first edge have no other, as if it were a header."""
        ends = np.concatenate(next(self.triples(1))[:2])
        return sum(np.isin(edges[:2], ends).sum() for edges in self.triples(2**16)) == 2

    def _block(
        self, values: NDArray[Any], columns: NDArray[Any], pointers: NDArray[Any]
    ) -> csr_array:
        parts = values.copy(), columns.copy(), (pointers - pointers[0]).astype(np.int32)
        return csr_array(parts, shape=(len(pointers) - 1, self.shape[1]))


class EdgeWriter:
    """Numbers the samples as they are met, unless `stated_ids` lists them all.

    Ids are looked up by their hashes in a sorted array, which is a tenth of the size of a dict.
    """

    def __init__(self, origin: str, stated_ids: Names | None) -> None:
        self._origin, self._stated, self._file = origin, stated_ids, ScratchFile()
        self._ids = stated_ids.texts if stated_ids else Texts()
        self._keys, numbers = np.unique(hashes(self._ids), return_index=True)
        self._numbers = numbers.astype(np.int32)

    def add(self, firsts: Sequence[str], seconds: Sequence[str], values: Floats) -> None:
        ends = [""] * (2 * len(values))
        ends[0::2], ends[1::2] = firsts, seconds
        edges = np.empty(len(values), _EDGE)
        edges["first"], edges["second"] = self._number(ends).reshape(-1, 2).T
        edges["value"] = values
        self._file.append(edges)

    def finish(self) -> tuple[EdgeList, Texts]:
        """Ids that are all whole numbers are put in rising order."""
        ids, places = self._ids, np.arange(len(self._ids), dtype=np.int32)
        if not self._stated and None not in map(whole_number, ids):
            numbers = np.fromiter(map(whole_number, ids), np.int64, len(ids))
            order = np.argsort(numbers, kind="stable")
            plain = Texts(
                ids[i] if ids[i].isdecimal() else str(numbers[i]) for i in map(int, order)
            )
            is_kept = np.ones(len(ids), bool)  # 100000 and 1e+05 are one sample.
            is_kept[repeats(plain)] = False
            ids = Texts(compress(plain, is_kept))
            places[order] = locate(plain, ids)
        return EdgeList(self._origin, self._file, places, len(ids)), ids

    def _number(self, names: list[str]) -> Indices:
        keys, inverse = np.unique(hashes(names), return_inverse=True)
        places = np.searchsorted(self._keys, keys)
        is_new = places == len(self._keys)
        is_new[~is_new] = self._keys[places[~is_new]] != keys[~is_new]
        if is_new.any():
            self._learn([names[at] for at in np.flatnonzero(is_new[inverse])])
            places = np.searchsorted(self._keys, keys)
        return self._numbers[places][inverse]

    def _learn(self, names: list[str]) -> None:
        if self._stated:
            raise InputError(
                f"{self._origin} has an edge of {names[0]!r:.60}, which {self._stated.origin} does "
                "not list. Add it there or, to leave samples out, use --keep-samples."
            )
        names = list(dict.fromkeys(names))
        order = np.argsort(keys := hashes(names))
        places = np.searchsorted(self._keys, keys[order])
        self._keys = np.insert(self._keys, places, keys[order])
        self._numbers = np.insert(self._numbers, places, len(self._ids) + order)
        for name in names:
            self._ids.append(name)
