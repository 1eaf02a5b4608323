"""Running lists of each sample's best neighbours.

Lists are sorted by falling score, then by a hash of the pair, so that ties favour no sample. That
is a total order, so they end up the same in whatever order, and however often, candidates are
offered.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mkcf.core.jit import compiled_in_place, compiled_inner
from mkcf.types import Indices, Mask, Reals

NONE = -1
RUN = 64  # scores that are tested at once, in a loop that vectorises


class Found(NamedTuple):
    """Candidates: `columns[i]` is a neighbour of `rows[i]`, or its diagonal entry."""

    rows: Indices
    columns: Indices
    scores: Reals

    @classmethod
    def join(cls, pieces: "list[Found]") -> "Found":
        if len(pieces) == 1:
            return pieces[0]
        return cls(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))


class Neighbors(NamedTuple):
    """(samples, k) lists, with NONE in the places not filled, and each sample's own score."""

    indices: Indices
    scores: Reals
    diagonal: Reals

    @classmethod
    def empty(cls, samples: int, width: int, dtype: DTypeLike) -> "Neighbors":
        return cls.above(np.full(samples, -np.inf, dtype), width)

    @classmethod
    def above(cls, floors: Reals, width: int) -> "Neighbors":
        """Empty lists that refuse any score below their floor."""
        indices = np.full((len(floors), width), NONE, np.int32)
        return cls(indices, np.repeat(floors[:, None], width, axis=1), np.zeros_like(floors))

    def merge(self, found: Found, top: int = 0) -> None:
        """Offer candidates to the lists of the samples from `top` on.

        Where a pair comes with several scores, the best counts.
        """
        _merge(self, found, top, False)

    def merge_new(self, found: Found) -> None:
        """As `merge`, for the lists of new samples, which have no number among the old ones."""
        _merge(self, found, 0, True)

    def drop(self, places: Mask) -> None:
        """Empty some places, and close the gaps."""
        rows = np.flatnonzero(places.any(axis=1))
        order = np.argsort(places[rows], axis=1, kind="stable")
        for array, blank in ((self.indices, NONE), (self.scores, -np.inf)):
            array[places] = blank
            array[rows] = np.take_along_axis(array[rows], order, axis=1)

    def take(self, rows: slice | Indices) -> "Neighbors":
        return Neighbors(self.indices[rows], self.scores[rows], self.diagonal[rows])

    def switch_sign(self, sign: int) -> "Neighbors":
        """From scores to the values that they stand for, or back, in place."""
        if sign < 0:
            for array in (self.scores, self.diagonal):
                np.subtract(0, array, out=array)  # unlike negation, this never gives -0
        return self

    def with_sign(self, sign: int) -> "Neighbors":
        """As `switch_sign`, in a copy."""
        return Neighbors(self.indices, self.scores.copy(), self.diagonal.copy()).switch_sign(sign)

    def found(self, samples: Indices) -> Found:
        """What these lists hold, where list i belongs to `samples[i]`."""
        filled = self.indices != NONE
        rows = np.repeat(samples, filled.sum(axis=1))
        neighbors = Found(rows, self.indices[filled], self.scores[filled])
        own = self.diagonal != 0
        if not own.any():
            return neighbors
        return Found.join([neighbors, Found(samples[own], samples[own], self.diagonal[own])])


def lists_memory(samples: int, width: int, dtype: DTypeLike = np.float32) -> int:
    return samples * (width + 1) * (4 + np.dtype(dtype).itemsize)


@compiled_inner
def pair_hash(first: Any, second: Any) -> np.uint32:
    """Of two pairs with one score, the one with the higher hash wins.

    It is the same for (i, j) as for (j, i). Each step can be undone, so no two pairs that share a
    sample have the same hash. The scrambling is the finalizer of MurmurHash3.
    """
    bits = np.uint32(np.uint32(2 * first + 1) * np.uint32(2 * second + 1))
    bits = np.uint32(np.uint32(bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> 16))


@compiled_inner
def last_hash(indices: Indices, row: int, owner: Any) -> np.uint32:
    """The hash that a candidate must beat if it ties with the end of a list."""
    return np.uint32(0) if indices[row, -1] == NONE else pair_hash(owner, indices[row, -1])


@compiled_inner
def offer(indices: Indices, scores: Reals, row: int, owner: Any, index: Any, score: Any) -> Any:
    """Put a candidate in the list of the sample `owner`, unless it is there or ranks too low.

    Returns the list's last score.
    """
    width = indices.shape[1]
    place = 0
    for rank in range(width):  # counted, not searched for: a branch here would be unpredictable
        place += scores[row, rank] > score
    while place < width and scores[row, place] == score and indices[row, place] != NONE:
        if indices[row, place] == index:
            return scores[row, -1]
        if pair_hash(owner, indices[row, place]) < pair_hash(owner, index):
            break
        place += 1
    for at in range(np.uint64(place), np.uint64(width)):
        index, indices[row, at] = indices[row, at], index
        score, scores[row, at] = scores[row, at], score
    return scores[row, -1]


@compiled_in_place
def _merge(lists: Neighbors, found: Found, top: int, is_new: bool) -> None:
    indices, scores, diagonal = lists
    for entry in range(len(found.rows)):
        row, column, score = found.rows[entry] - top, found.columns[entry], found.scores[entry]
        owner = np.int32(NONE if is_new else found.rows[entry])
        if owner == column:
            if diagonal[row] == 0 or score > diagonal[row]:
                diagonal[row] = score
        elif score >= scores[row, -1] and _make_way(indices, scores, row, column, score):
            offer(indices, scores, row, owner, column, score)


@compiled_inner
def _make_way(indices: Indices, scores: Reals, row: int, index: Any, score: Any) -> bool:
    """Take a sample out of a list, unless it is there with as good a score. Then return False."""
    width, is_listed = indices.shape[1], False
    for rank in range(width):
        is_listed |= indices[row, rank] == index
    if not is_listed:
        return True
    place = 0
    while indices[row, place] != index:
        place += 1
    if scores[row, place] >= score:
        return False
    for at in range(place, width - 1):
        indices[row, at] = indices[row, at + 1]
        scores[row, at] = scores[row, at + 1]
    indices[row, -1] = NONE
    scores[row, -1] = -np.inf
    return True
