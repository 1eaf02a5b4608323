"""Rows that occur so often that a search can leave most of their copies out.

A list of `width` neighbours has no use for more than `width` + 1 copies of a point. So a search
takes the first of them, and afterwards their places in the lists are shared out among all.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.catalog import Links
from mkcf.core.jit import compiled
from mkcf.core.neighbors.lists import NONE, Neighbors, pair_hash
from mkcf.types import Indices, Points, Singles


class Crowds(NamedTuple):
    """The groups of more than `width` copies."""

    members: Indices  # one crowd after another, each in rising order
    starts: NDArray[np.int64]  # of each crowd in `members`, and their end
    places: Indices  # of each sample in `members`, or NONE; empty if there is no crowd

    @classmethod
    def find(cls, hashes: NDArray[np.uint64], left_out: Indices, width: int) -> "Crowds":
        """Given the hashes of all rows, of which some are not to count."""
        ordered = np.sort(np.delete(hashes, left_out))
        common = np.unique(ordered[width:][ordered[width:] == ordered[:-width]])
        del ordered
        if not len(common):
            return cls(np.empty(0, np.int32), np.zeros(1, np.int64), np.empty(0, np.int32))
        crowd = np.searchsorted(common[:-1], hashes).astype(np.int32)
        is_member = common[crowd] == hashes
        is_member[left_out] = False
        members = np.flatnonzero(is_member).astype(np.int32)
        members = members[np.argsort(crowd[members], kind="stable")]
        places = np.full(len(hashes), NONE, np.int32)
        places[members] = np.arange(len(members), dtype=np.int32)
        return cls(members, np.append(0, np.cumsum(np.bincount(crowd[members]))), places)

    def surplus(self, width: int) -> Links:
        """The copies that a search leaves out, as `second`, each with the first of its crowd."""
        firsts = np.repeat(self.starts[:-1].astype(np.int32), np.diff(self.starts))
        is_late = np.arange(len(firsts), dtype=np.int32) - firsts > width
        late = self.members[is_late]
        return Links(self.members[firsts[is_late]], late, np.zeros(len(late), np.float32))

    def share_out(self, lists: Neighbors, top: int) -> None:
        """Complete the lists by distance of the samples from `top` on, favouring no copy."""
        if len(self.members):
            _share_out(self, lists.indices, lists.scores, top)


@compiled
def _share_out(crowds: Crowds, indices: Indices, scores: Singles, top: int) -> None:
    width = indices.shape[1]
    for row in range(len(indices)):
        sample = top + row
        for rank in range(width):
            is_member = crowds.places[sample] != NONE
            copy = sample if is_member else indices[row, rank]
            if copy == NONE or crowds.places[copy] == NONE:
                continue
            crowd = np.searchsorted(crowds.starts, crowds.places[copy], side="right") - 1
            start = crowds.starts[crowd]
            size = crowds.starts[crowd + 1] - start
            if size == width + 1:  # The search had them all.
                continue
            step = np.int64(pair_hash(sample, -1 - rank if is_member else NONE))
            if is_member:  # One from each of `width` equal stretches of the other copies.
                first, last = (size - 1) * rank // width, (size - 1) * (rank + 1) // width
                step = 1 + first + step % (last - first)
                scores[row, rank] = 0
            place = start + (crowds.places[copy] - start + step) % size
            indices[row, rank] = crowds.members[place]


def hash_rows(points: Points) -> NDArray[np.uint64]:
    hashes = np.zeros(points.shape[0], np.uint64)
    if isinstance(points, csr_array):
        for array in (points.indices, points.data):
            words = array.itemsize // 4
            _absorb(hashes, array.view(np.uint32), words * points.indptr.astype(np.int64))
    else:
        starts = points.shape[1] * np.arange(len(points) + 1)
        _absorb(hashes, points.ravel().view(np.uint32), starts)
    return hashes


@compiled
def _absorb(
    hashes: NDArray[np.uint64], words: NDArray[np.uint32], starts: NDArray[np.int64]
) -> None:
    """Add each word, scrambled with its place in the row by the finalizer of SplitMix64."""
    for row in range(len(hashes)):
        first, seed, total = np.uint64(starts[row]), hashes[row], np.uint64(0)
        for place in range(np.uint64(starts[row + 1]) - first):
            bits = seed + (np.uint64(place + 1) << np.uint64(32)) + np.uint64(words[first + place])
            bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            total += bits ^ (bits >> np.uint64(31))
        hashes[row] = total
