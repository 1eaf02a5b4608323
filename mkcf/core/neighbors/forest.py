"""The best spanning forest of all the pairs that a search meets.

It has fewer edges than there are samples, and gives single linkage at every threshold. Pairs are
ranked by score, then by their hash, then by their first sample. That is a total order, so the
forest is the same in whatever order, and however often, pairs are offered.

The forest is kept as a merge tree, which takes pairs one at a time. Each node holds one edge of the
forest, and points at a node of a lower number to which that edge and better ones join it. Nodes
are numbered at random, which keeps the paths short.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mkcf.catalog import Links
from mkcf.core.jit import compiled_in_place, compiled_inner, lowest_bit
from mkcf.core.neighbors.lists import RUN, pair_hash
from mkcf.types import Indices, Mask, Reals

PIVOTS = 64
SAMPLE_BITS = 31  # An edge's `tie` is its hash, followed by its first sample in so many bits.


class Forest(NamedTuple):
    nodes: NDArray[np.void]
    node_of: Indices  # each sample's

    @classmethod
    def empty(cls, samples: int, dtype: DTypeLike) -> "Forest":
        nodes = np.zeros(samples, _node_dtype(dtype))
        nodes["score"] = -np.inf  # marks a root, which holds no edge
        node_of = np.arange(samples, dtype=np.int32)
        np.random.default_rng(0).shuffle(node_of)
        return cls(nodes, node_of)

    def add(self, pairs: Links) -> None:
        """Offer some pairs, whose values are scores."""
        _add(self, *pairs)

    def links(self, nodes: slice = slice(None)) -> Links:
        """The edges that some nodes hold, in no useful order, with scores for values."""
        some = self.nodes[nodes]
        has_edge = some["score"] > -np.inf
        first = some["tie"].astype(np.int32)[has_edge] & np.int32(2**SAMPLE_BITS - 1)
        return Links(first, some["second"][has_edge], some["score"][has_edge])

    def is_root(self) -> Mask:
        """True for one sample of each tree."""
        return np.asarray((self.nodes["score"] == -np.inf)[self.node_of])


def best_links(samples: int, dtype: DTypeLike, candidates: Iterable[Links]) -> Links:
    """The best spanning forest among some pairs, from its best edge to its worst."""
    forest = Forest.empty(samples, dtype)
    for pairs in candidates:
        forest.add(pairs)
    links = forest.links()
    del forest
    return best_first(links)


def best_first(links: Links) -> Links:
    return links.take(np.lexsort((links.second, links.first, -links.values)))


def forest_memory(samples: int, dtype: DTypeLike) -> int:
    return samples * (_node_dtype(dtype).itemsize + 4)


def _node_dtype(dtype: DTypeLike) -> np.dtype[np.void]:
    return np.dtype([("tie", "i8"), ("score", dtype), ("second", "i4"), ("parent", "i4")])


@compiled_inner
def link(forest: Forest, first: Any, second: Any, score: Any) -> None:
    """Offer one pair. If it enters, the edge that it displaces is offered again, higher up."""
    nodes = forest.nodes
    first, second = min(first, second), max(first, second)
    tie = np.int64(pair_hash(first, second)) << SAMPLE_BITS | first
    low, high = forest.node_of[first], forest.node_of[second]
    while score > -np.inf:
        low = _climb(nodes, low, score, tie)
        high = _climb(nodes, high, score, tie)
        if low == high:
            return
        node = nodes[max(low, high)]
        low = min(low, high)
        high, node.parent = node.parent, low
        score, node.score = node.score, score
        tie, node.tie = node.tie, tie
        second, node.second = node.second, second


@compiled_inner
def is_joined(forest: Forest, first: Any, second: Any, score: Any) -> Any:
    """Whether edges that are all better than `score` join two samples."""
    nodes, best_tie = forest.nodes, 2**63 - 1
    top = _climb(nodes, forest.node_of[first], score, best_tie)
    return top == _climb(nodes, forest.node_of[second], score, best_tie)


@compiled_inner
def _climb(nodes: Any, at: Any, score: Any, tie: Any) -> Any:
    """The lowest node that can be reached over edges at least as good as the given one."""
    while _reaches(nodes[at], score, tie):
        node = nodes[at]
        while _reaches(nodes[node.parent], node.score, node.tie):
            node.parent = nodes[node.parent].parent
        at = node.parent
    return at


@compiled_inner
def _reaches(node: Any, score: Any, tie: Any) -> Any:
    return (node.score > score) | ((node.score == score) & (node.tie >= tie))


@compiled_in_place
def _add(forest: Forest, first: Indices, second: Indices, scores: Reals) -> None:
    for pair in range(len(first)):
        link(forest, first[pair], second[pair], scores[pair])


class _Bars(NamedTuple):
    """For each of some paths through a forest, the rank of its worst edge."""

    scores: Reals
    hashes: NDArray[np.uint32]

    @classmethod
    def empty(cls, paths: int, dtype: DTypeLike) -> "_Bars":
        """Paths that are not there yet. Any finite score clears their bars."""
        return cls(np.full(paths, np.finfo(dtype).min, dtype), np.zeros(paths, np.uint32))


class Sieve(NamedTuple):
    """Rules out nearly all pairs of a matrix for a forest, many at a time.

    A pair cannot enter the forest if it is worse than every edge of some path between its samples.
    The sieve knows one path for each pair: from the row to its pivot, on to the column's pivot,
    and down to the column. The pivots are the first nodes. Paths only improve, so what the sieve
    knows may be out of date, and it is refreshed once it has let many pairs through.
    """

    forest: Forest
    samples: Indices  # that each row and column of the matrix stands for
    pivots: NDArray[np.uint8]  # of each row and column
    to_pivot: _Bars
    between_pivots: _Bars  # PIVOTS x PIVOTS, flattened
    to_columns: _Bars  # from the pivot of the last row that was sifted
    no_bar: Any  # the lowest finite score
    state: NDArray[np.int64]  # see below
    scores: Reals  # The caller of `sift` puts a row here,
    passed: Indices  # and finds here the places in it that pass.

    @classmethod
    def empty(cls, samples: Indices, count: int, dtype: DTypeLike) -> "Sieve":
        """For a forest of `count` samples, of which the matrix has `samples`."""
        side = len(samples)
        return cls(
            Forest.empty(count, dtype),
            samples,
            np.zeros(side, np.uint8),
            _Bars.empty(side, dtype),
            _Bars.empty(PIVOTS**2, dtype),
            _Bars.empty(side, dtype),
            np.finfo(dtype).min,
            np.array([0, -1, 0, 0, 0]),
            np.empty(side, dtype),
            np.empty(side, np.int32),
        )

    def by_pivot(self, rows: slice) -> Indices:
        """The order in which to sift some rows, counted from the first of them."""
        return np.argsort(self.pivots[rows], kind="stable").astype(np.int32)


# In `Sieve.state`: the pairs let through since the last refresh, the pivot and the columns that
# `to_columns` is about, and how many of those have their hashes.
_PASSED, _PIVOT, _LEFT, _WIDTH, _HASHED = range(5)


def sieve_memory(samples: int, dtype: DTypeLike) -> int:
    """With its forest."""
    return forest_memory(samples, dtype) + samples * (13 + 3 * np.dtype(dtype).itemsize)


@compiled_inner
def sift(sieve: Sieve, row: int, left: int, width: int) -> int:
    """Test the first `width` of `sieve.scores`, which pair `row` with the columns from `left` on.

    Returns how many pass. A score that is NaN or minus infinity does not.
    """
    state, scores, bars = sieve.state, sieve.scores, sieve.to_columns.scores
    if state[_PASSED] > len(sieve.samples) // 2 + PIVOTS**2:
        _refresh(sieve)
    if state[_PIVOT] != sieve.pivots[row] or state[_LEFT] != left or state[_WIDTH] != width:
        _aim(sieve, sieve.pivots[row], left, width)
    own_bar, count = sieve.to_pivot.scores[row], 0
    for first in range(0, width, RUN):
        if first + RUN <= width:  # A fixed length and no shifts make this test the quicker one.
            any_reaches = False
            for step in range(RUN):
                at = np.uint64(first + step)
                any_reaches |= scores[at] >= min(own_bar, bars[at])
            if not any_reaches:
                continue
        hits, any_ties = 0, False
        for step in range(min(RUN, width - first)):
            at = np.uint64(first + step)
            hits |= (scores[at] >= min(own_bar, bars[at])) << step
            any_ties |= scores[at] == min(own_bar, bars[at])
        if any_ties:
            hits = _hits_by_hash(sieve, row, first)
        while hits:
            sieve.passed[count] = first + lowest_bit(hits)
            hits &= hits - 1
            count += 1
    state[_PASSED] += count
    return count


@compiled_inner
def _aim(sieve: Sieve, pivot: Any, left: int, width: int) -> None:
    """Work out the bars of the paths from one pivot to some columns, but for their hashes."""
    bars, to_pivot = sieve.to_columns.scores, sieve.to_pivot.scores
    for place in range(np.uint64(width)):
        column = np.uint64(left) + place
        between = sieve.between_pivots.scores[np.uint64(pivot * PIVOTS + sieve.pivots[column])]
        bars[place] = min(between, to_pivot[column])
    state = sieve.state
    state[_PIVOT], state[_LEFT], state[_WIDTH], state[_HASHED] = pivot, left, width, 0


@compiled_inner
def _hits_by_hash(sieve: Sieve, row: int, first: int) -> int:
    """A bit for each pair of a run that passes, where some tie with their bars."""
    state, scores, (bars, bar_hashes) = sieve.state, sieve.scores, sieve.to_columns
    left, run = np.uint64(state[_LEFT]), min(RUN, state[_WIDTH] - first)
    if state[_HASHED] < first + run:
        for place in range(np.uint64(state[_HASHED]), np.uint64(first + run)):
            between = np.uint64(state[_PIVOT] * PIVOTS + sieve.pivots[left + place])
            own = sieve.to_pivot.scores[left + place], sieve.to_pivot.hashes[left + place]
            _set_worse(sieve.to_columns, place, own, sieve.between_pivots, between)
        state[_HASHED] = first + run
    own_bar, own_hash = sieve.to_pivot.scores[row], sieve.to_pivot.hashes[row]
    hits = 0
    for step in range(run):
        at = np.uint64(first + step)
        score, tie = scores[at], pair_hash(sieve.samples[row], sieve.samples[left + at])
        clears = (score > own_bar) | ((score == own_bar) & (tie >= own_hash))
        clears |= (score > bars[at]) | ((score == bars[at]) & (tie >= bar_hashes[at]))
        hits |= clears << step
    return hits


@compiled_inner
def _refresh(sieve: Sieve) -> None:
    nodes, between, to_pivot = sieve.forest.nodes, sieve.between_pivots, sieve.to_pivot
    for pivot in range(min(PIVOTS, len(nodes))):
        between.scores[pivot * PIVOTS + pivot] = np.inf
        node = nodes[pivot]
        for other in range(pivot if node.score > -np.inf else 0):
            onward = node.parent * PIVOTS + other
            _set_worse(between, pivot * PIVOTS + other, _bar_of(node), between, onward)
            _set_worse(between, other * PIVOTS + pivot, _bar_of(node), between, onward)
    for row in range(len(sieve.samples)):
        at, to_pivot.scores[row] = sieve.forest.node_of[sieve.samples[row]], np.inf
        while at >= PIVOTS and nodes[at].score > -np.inf:
            _set_worse(to_pivot, row, _bar_of(nodes[at]), to_pivot, row)
            at = nodes[at].parent
        if at < PIVOTS:
            sieve.pivots[row] = at
        else:
            to_pivot.scores[row], to_pivot.hashes[row] = sieve.no_bar, 0
    sieve.state[_PASSED], sieve.state[_PIVOT] = 0, -1


@compiled_inner
def _bar_of(node: Any) -> tuple[Any, Any]:
    return node.score, np.uint32(node.tie >> SAMPLE_BITS)


@compiled_inner
def _set_worse(bars: _Bars, at: Any, bar: tuple[Any, Any], others: _Bars, other: Any) -> None:
    """Set `bars[at]` to the worse of `bar` and `others[other]`."""
    score, tie = bar
    other_score, other_tie = others.scores[other], others.hashes[other]
    is_worse = (other_score < score) | ((other_score == score) & (other_tie < tie))
    bars.scores[at] = other_score if is_worse else score
    bars.hashes[at] = other_tie if is_worse else tie
