"""Each sample's best entries in a precomputed matrix, found by a threshold scan.

Once a list is full, nearly every entry falls below its last score. So entries are tested against
that threshold a run at a time, in a loop that vectorises, and only the few hits are looked at.
"""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mkcf.core.jit import compiled_in_place, compiled_inner, lowest_bit
from mkcf.core.neighbors.forest import Sieve, link, sift
from mkcf.core.neighbors.lists import NONE, RUN, Found, Neighbors, last_hash, offer, pair_hash
from mkcf.spans import spans
from mkcf.types import Floats, Indices, Mask, Reals

STRIP_ENTRIES = 2**17  # converted at once, where a tile is not made of native floats in C order
STRIPE = 4096  # columns whose lists share a lock

Place: TypeAlias = tuple[int, int]  # a row and a column of a tile
# Sums in another order differ in their last bits. Rounded, they are alike for every layout.
MEAN_BITS = 36


def score_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 where it holds every value of `dtype`, otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


class Scoring(NamedTuple):
    """How the entries of a matrix become candidates."""

    sign: Any  # 1 for similarities and -1 for distances, in the dtype of the scores
    skips_missing: bool
    samples: Indices  # the sample that each column stands for

    def gaps(self, scores: Reals) -> NDArray[np.bool_]:
        """Which scores mean "not a neighbour". Any other that is not finite is an error."""
        is_far = np.isneginf(scores) & (self.skips_missing or self.sign < 0)
        return np.asarray(is_far | (np.isnan(scores) & self.skips_missing))


class ColumnLists:
    """The best entries so far in each column of a triangle, shared by all threads.

    Sharing keeps the thresholds high. With lists of its own, each band of rows would begin at
    nothing, and spend most of its time on entries that are soon pushed out again.
    """

    def __init__(self, scoring: Scoring, width: int, side: int) -> None:
        """`side` is 1 for the triangle above the diagonal, and -1 for that below it."""
        lists = Neighbors.empty(len(scoring.samples), width, type(scoring.sign))
        hashes = np.zeros(len(scoring.samples), np.uint32)
        self.held = _Columns(lists.indices, lists.scores, lists.scores[:, -1].copy(), hashes, side)
        self.stripes = [(span, threading.Lock()) for span in spans(len(hashes), STRIPE)]
        self._samples = scoring.samples

    def found(self, is_wanted: Mask) -> Iterator[Found]:
        """The entries of the lists that name some samples, a stripe at a time."""
        for span, lock in self.stripes:
            with lock:
                indices, scores = self.held.indices[span], self.held.scores[span]
                chosen = is_wanted[indices]
                owners = np.repeat(self._samples[span], chosen.sum(axis=1))
                found = Found(owners, indices[chosen], scores[chosen])
            yield found


class _Columns(NamedTuple):
    indices: Indices
    scores: Reals
    thresholds: Reals  # the lists' last scores, side by side for the vector test
    hashes: NDArray[np.uint32]  # of the lists' last pairs
    side: int


def scan_tile(
    tile: NDArray[Any],
    scoring: Scoring,
    lists: Neighbors,
    top: int,
    left: int,
    columns: ColumnLists | None = None,
) -> Place | None:
    """Offer each row of a tile to its list. Returns the place of an invalid entry, if any.

    `top` and `left` place the tile in the matrix. Rows below the matrix are new samples. With
    `columns`, only the entries of their triangle count, and each serves its column as well.
    """
    right = left + tile.shape[1]
    stripes: list[tuple[slice, Any]] = [(slice(left, right), nullcontext())]
    if columns:
        stripes = columns.stripes[left // STRIPE : (right - 1) // STRIPE + 1]
    for first, strip in _strips(tile, lists.scores.dtype):
        own = lists.take(slice(first, first + len(strip)))
        for span, lock in stripes:
            where = top + first, left, max(left, span.start), min(right, span.stop)
            with lock:
                invalid = _scan(strip, where, scoring, own, columns.held if columns else None)
            if invalid >= 0:
                return first + invalid // tile.shape[1], invalid % tile.shape[1]
    return None


def _strips(tile: NDArray[Any], dtype: np.dtype[Any]) -> Iterator[tuple[int, Reals]]:
    """A tile in the form that the compiled loops take, with the first row of each piece."""
    is_ready = tile.dtype == dtype and tile.flags.c_contiguous
    for rows in spans(len(tile), len(tile) if is_ready else max(1, STRIP_ENTRIES // tile.shape[1])):
        strip = np.ascontiguousarray(tile[rows], dtype).view()
        strip.flags.writeable = False  # Some readers' tiles are, and one signature serves both.
        yield rows.start, strip


@compiled_inner
def _is_gap(score: Any, scoring: Scoring) -> bool:
    """`Scoring.gaps`, for one score that is not finite."""
    return not score > 0 and (scoring.skips_missing or (score < 0 and scoring.sign < 0))


@compiled_in_place
def _scan(
    tile: Reals, where: tuple[int, ...], scoring: Scoring, rows: Neighbors, columns: _Columns | None
) -> int:
    """`where` is the tile's top and left, and the first and the end of the columns to scan.

    The compiler drops the branches on `columns`, as it compiles once with them and once without.
    """
    top, left, start, stop = where
    sign, samples = scoring.sign, scoring.samples
    for row in range(len(tile)):
        own, threshold = top + row, rows.scores[row, -1]
        owner = samples[own] if own < len(samples) else np.int32(NONE)
        begin, end = start, stop
        if columns is not None:
            begin, end = (
                (max(start, own), stop) if columns.side > 0 else (start, min(stop, own + 1))
            )
        if begin <= own < end and np.isfinite(tile[row, own - left]):
            rows.diagonal[row] = sign * tile[row, own - left]
        for first in range(begin, end, RUN):
            if first + RUN <= end:  # A fixed length and no shifts make this test the quicker one.
                all_lose = True
                for step in range(RUN):  # Unsigned indices need no test for wrapping around.
                    score = sign * tile[row, np.uint64(first - left + step)]
                    all_lose &= (score > -np.inf) & (score < threshold)
                    if columns is not None:
                        all_lose &= score < columns.thresholds[np.uint64(first + step)]
                if all_lose:
                    continue
            hits, least_hash = 0, last_hash(rows.indices, row, owner)
            for step in range(min(RUN, end - first)):
                at = np.uint64(first + step)
                score = sign * tile[row, np.uint64(first - left + step)]
                tie = pair_hash(owner, samples[at])
                loses = (score < threshold) | ((score == threshold) & (tie < least_hash))
                if columns is not None:
                    last = columns.thresholds[at]
                    loses &= (score < last) | ((score == last) & (tie < columns.hashes[at]))
                hits |= (not ((score > -np.inf) & loses)) << step
            while hits:
                column = first + lowest_bit(hits)
                hits &= hits - 1
                score, sample = sign * tile[row, column - left], samples[column]
                if not np.isfinite(score):
                    if not _is_gap(score, scoring):
                        return row * len(tile[0]) + column - left
                elif column != own:
                    if score >= threshold:
                        threshold = offer(rows.indices, rows.scores, row, owner, sample, score)
                    if columns is not None and score >= columns.thresholds[column]:
                        last = offer(columns.indices, columns.scores, column, sample, owner, score)
                        columns.thresholds[column] = last
                        columns.hashes[column] = last_hash(columns.indices, column, sample)
    return -1


class Worst(NamedTuple):
    """The lowest score among some pairs, and how many of them have it. Each is an array of one."""

    score: Reals
    pairs: Floats

    @classmethod
    def empty(cls, dtype: np.dtype[Any]) -> "Worst":
        return cls(np.full(1, np.inf, dtype), np.zeros(1))

    def add(self, other: "Worst") -> None:
        if other.score < self.score:
            self.score[:] = other.score
            self.pairs[:] = 0
        if other.score == self.score:
            self.pairs[:] += other.pairs


def link_tile(
    tile: NDArray[Any], scoring: Scoring, sieve: Sieve, worst: Worst, corner: Place, side: int
) -> None:
    """Offer the entries of a tile to a forest, and count those that have the worst score.

    `side` is 1 for the entries above the diagonal, -1 for those below it, and 0 for both.
    """
    for first, strip in _strips(tile, sieve.scores.dtype):
        top = corner[0] + first
        order = sieve.by_pivot(slice(top, top + len(strip)))
        _link(strip, order, scoring.sign, sieve, worst, top, corner[1], side)


@compiled_in_place
def _link(
    tile: Reals,
    order: Indices,
    sign: Any,
    sieve: Sieve,
    worst: Worst,
    top: int,
    left: int,
    side: int,
) -> None:
    scores, samples, width = sieve.scores, sieve.samples, tile.shape[1]
    for row in order:
        own = top + row - left
        for column in range(np.uint64(width)):
            scores[column] = sign * tile[row, column]
        first = 0 if side > 0 else max(0, own)
        last = width if side < 0 else min(width, own + 1)
        for column in range(first, last):  # the diagonal, and the other side of it
            scores[column] = -np.inf
        _count_worst(scores, width, worst, 1.0 if side else 0.5)
        for hit in range(sift(sieve, top + row, left, width)):
            column = sieve.passed[hit]
            link(sieve.forest, samples[top + row], samples[left + column], scores[column])


@compiled_inner
def _count_worst(scores: Reals, width: int, worst: Worst, pairs_in_entry: float) -> None:
    known = worst.score[0]
    any_reaches = False
    for column in range(np.uint64(width)):
        any_reaches |= (scores[column] <= known) & (scores[column] > -np.inf)
    if not any_reaches:
        return
    while True:
        equal, below = 0, 0
        for column in range(np.uint64(width)):
            equal += scores[column] == known
            below += (scores[column] < known) & (scores[column] > -np.inf)
        if not below:
            break
        for column in range(np.uint64(width)):
            if -np.inf < scores[column] < known:
                known = scores[column]
        worst.score[0], worst.pairs[0] = known, 0
    worst.pairs[0] += equal * pairs_in_entry


@compiled_in_place
def mark_constant_rows(lists: Neighbors, marks: NDArray[np.bool_]) -> None:
    """Of the marked rows, whose lists are full and all tied, keep those that tie with every sample.

    Such a row lists the samples with the highest hashes of all.
    """
    for row in range(len(marks)):
        if marks[row]:
            least_hash, listed = last_hash(lists.indices, row, row), lists.indices.shape[1]
            for other in range(len(marks)):
                listed -= other != row and pair_hash(row, other) >= least_hash
                if listed < 0:
                    marks[row] = False
                    break


class KernelScaling(NamedTuple):
    """A kernel rescaled to a unit diagonal, perhaps after centring it in feature space.

    Entry (i, j) becomes (K_ij - offsets[i] - offsets[j]) * factors[i] * factors[j]. With m_i the
    mean of row i and m the mean of all entries, centring gives K_ij - m_i - m_j + m. Both steps are
    from Shawe-Taylor and Cristianini, "Kernel Methods for Pattern Analysis".
    """

    offsets: Floats
    factors: Floats  # 0 for a sample with no length in feature space

    @classmethod
    def fit(cls, diagonal: Floats, row_means: Floats | None) -> "KernelScaling":
        offsets, rounding = np.zeros_like(diagonal), 0.0
        if row_means is not None:
            largest = max(np.abs(diagonal).max(), np.abs(row_means).max())
            rounding = np.ldexp(1.0, np.frexp(largest)[1] - MEAN_BITS)
            means = np.round(row_means / rounding) * rounding
            offsets = means - means.mean() / 2
        squared_lengths = diagonal - 2 * offsets
        has_length = squared_lengths > 4 * rounding
        return cls(offsets, has_length / np.sqrt(np.where(has_length, squared_lengths, 1)))

    def apply(self, values: NDArray[Any], rows: Any, columns: Any) -> Floats:
        """Scale the values in some rows and columns of the kernel. Mirrored ones stay equal."""
        offsets = self.offsets[rows] + self.offsets[columns]
        return _rescale(values, offsets, self.factors[rows] * self.factors[columns])

    def apply_to_new(self, values: NDArray[Any], columns: Any = slice(None)) -> Floats:
        """Scale the values of new samples, but for their own factor, which they do not show.

        Centring needs their whole rows.
        """
        own = np.zeros(1)
        if self.offsets.any():
            is_finite = np.isfinite(values)
            sums = values.sum(axis=1, dtype=np.float64, where=is_finite, keepdims=True)
            own = sums / np.maximum(is_finite.sum(axis=1, keepdims=True), 1) - self.offsets.mean()
        return _rescale(values, own + self.offsets[columns], self.factors[columns])


def _rescale(values: NDArray[Any], offsets: Floats, factors: Floats) -> Floats:
    """A value that is not finite stays as it is."""
    with np.errstate(all="ignore"):
        scaled = values - offsets
        scaled *= factors
    return np.where(np.isfinite(values), scaled, values)
