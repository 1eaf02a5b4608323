"""Each sample's best entries in a precomputed matrix, found by a threshold scan.

Once a list is full, nearly every entry falls below its last score. So entries are tested against
that threshold a run at a time, in a loop that vectorises, and only the few hits are looked at.
"""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.jit import compiled_in_place, compiled_inner, lowest_bit
from mkcf.core.neighbors.forest import Sieve, link, sift
from mkcf.core.neighbors.lists import NONE, RUN, Neighbors, last_hash, offer, pair_hash
from mkcf.spans import spans
from mkcf.types import Block, Floats, Indices, Reals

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


def scan_tile(
    tile: NDArray[Any], scoring: Scoring, lists: Neighbors, top: int, left: int
) -> Place | None:
    """Offer each row of a tile to its list. Returns the place of an invalid entry, if any.

    `top` and `left` place the tile in the matrix. Rows below the matrix are new samples.
    """
    for first, strip in _strips(tile, lists.scores.dtype):
        own = lists.take(slice(first, first + len(strip)))
        invalid = _scan(strip, scoring, own, top + first, left)
        if invalid >= 0:
            return first + invalid // tile.shape[1], invalid % tile.shape[1]
    return None


class _Stripe(NamedTuple):
    """Some columns of a tile in one triangle of a matrix, numbered as in the matrix."""

    top: int
    left: int
    start: int
    stop: int
    is_upper: bool


class ColumnLists:
    """The best entries so far in each column of a triangle, shared by all threads.

    Sharing keeps the thresholds high. With lists of its own, each band of rows would begin at
    nothing, and spend most of its time on entries that are soon pushed out again.
    """

    def __init__(self, scoring: Scoring, width: int, is_upper: bool) -> None:
        self._scoring, self._is_upper = scoring, is_upper
        self.lists = Neighbors.empty(len(scoring.samples), width, type(scoring.sign))
        self.thresholds = self.lists.scores[:, -1].copy()  # side by side, for the vector test
        self._hashes = np.zeros(len(self.thresholds), np.uint32)  # of the lists' last pairs
        self.stripes = [(span, threading.Lock()) for span in spans(len(self.thresholds), STRIPE)]

    def scan(self, tile: NDArray[Any], rows: Neighbors, top: int, left: int) -> Place | None:
        """As `scan_tile`, but an entry in the triangle serves its column as well as its row."""
        right = left + tile.shape[1]
        for first, strip in _strips(tile, rows.scores.dtype):
            own = rows.take(slice(first, first + len(strip)))
            for span, lock in self.stripes[left // STRIPE : (right - 1) // STRIPE + 1]:
                start, stop = max(left, span.start), min(right, span.stop)
                stripe = _Stripe(top + first, left, start, stop, self._is_upper)
                with lock:
                    invalid = _scan_both_ways(
                        strip, stripe, self._scoring, own, self.lists, self.thresholds, self._hashes
                    )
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
def _scan(tile: Reals, scoring: Scoring, lists: Neighbors, top: int, left: int) -> int:
    height, width = len(tile), len(tile[0])
    sign = scoring.sign
    for row in range(height):
        threshold = lists.scores[row, -1]
        own = top + row - left
        owner = scoring.samples[top + row] if top + row < len(scoring.samples) else np.int32(NONE)
        if 0 <= own < width and np.isfinite(tile[row, own]):
            lists.diagonal[row] = sign * tile[row, own]
        for first in range(0, width, RUN):
            if first + RUN <= width:  # A fixed length and no shifts make this test the quicker one.
                all_lose = True
                for step in range(RUN):
                    score = sign * tile[row, np.uint64(first + step)]
                    all_lose &= (score > -np.inf) & (score < threshold)
                if all_lose:
                    continue
            hits, least_hash = 0, last_hash(lists.indices, row, owner)
            for step in range(min(RUN, width - first)):
                score = sign * tile[row, np.uint64(first + step)]  # Unsigned indices cannot wrap.
                tie = pair_hash(owner, scoring.samples[np.uint64(left + first + step)])
                loses = (score < threshold) | ((score == threshold) & (tie < least_hash))
                hits |= (not ((score > -np.inf) & loses)) << step
            while hits:
                column = first + lowest_bit(hits)
                hits &= hits - 1
                score = sign * tile[row, column]
                if not np.isfinite(score):
                    if not _is_gap(score, scoring):
                        return row * width + column
                elif score >= threshold and column != own:
                    sample = scoring.samples[left + column]
                    threshold = offer(lists.indices, lists.scores, row, owner, sample, score)
    return -1


@compiled_in_place
def _scan_both_ways(
    tile: Reals,
    stripe: _Stripe,
    scoring: Scoring,
    rows: Neighbors,
    columns: Neighbors,
    thresholds: Reals,
    hashes: NDArray[np.uint32],
) -> int:
    sign = scoring.sign
    for row in range(len(tile)):
        own, threshold = stripe.top + row, rows.scores[row, -1]
        owner = scoring.samples[own]
        start = max(stripe.start, own) if stripe.is_upper else stripe.start
        stop = stripe.stop if stripe.is_upper else min(stripe.stop, own + 1)
        if start <= own < stop and np.isfinite(tile[row, own - stripe.left]):
            rows.diagonal[row] = sign * tile[row, own - stripe.left]
        for first in range(start, stop, RUN):
            if first + RUN <= stop:
                all_lose = True
                for step in range(RUN):
                    score = sign * tile[row, np.uint64(first - stripe.left + step)]
                    all_lose &= (score > -np.inf) & (score < threshold)
                    all_lose &= score < thresholds[np.uint64(first + step)]
                if all_lose:
                    continue
            hits, least_hash = 0, last_hash(rows.indices, row, owner)
            for step in range(min(RUN, stop - first)):
                at = np.uint64(first + step)
                score = sign * tile[row, np.uint64(first - stripe.left + step)]
                tie = pair_hash(owner, scoring.samples[at])
                loses = (score < threshold) | ((score == threshold) & (tie < least_hash))
                loses &= (score < thresholds[at]) | ((score == thresholds[at]) & (tie < hashes[at]))
                hits |= (not ((score > -np.inf) & loses)) << step
            while hits:
                column = first + lowest_bit(hits)
                hits &= hits - 1
                score = sign * tile[row, column - stripe.left]
                if not np.isfinite(score):
                    if not _is_gap(score, scoring):
                        return row * len(tile[0]) + column - stripe.left
                elif column != own:
                    sample = scoring.samples[column]
                    if score >= threshold:
                        threshold = offer(rows.indices, rows.scores, row, owner, sample, score)
                    if score >= thresholds[column]:
                        last = offer(columns.indices, columns.scores, column, sample, owner, score)
                        thresholds[column] = last
                        hashes[column] = last_hash(columns.indices, column, sample)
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

    def take(self, samples: Any) -> "KernelScaling":
        return KernelScaling(self.offsets[samples], self.factors[samples])

    def apply_to_new(self, rows: Block) -> Block:
        """Rows of new samples, scaled but for their own factor, which they do not show."""
        own = KernelScaling(np.zeros(1), np.ones(1))
        if isinstance(rows, csr_array):
            values = rescale(rows.data, own, self.take(rows.indices))
            return csr_array((values, rows.indices, rows.indptr), rows.shape)
        if self.offsets.any():
            is_finite = np.isfinite(rows)
            sums = rows.sum(axis=1, dtype=np.float64, where=is_finite, keepdims=True)
            means = sums / np.maximum(is_finite.sum(axis=1, keepdims=True), 1)
            own = own._replace(offsets=means - self.offsets.mean())
        return rescale(rows, own, self)


def rescale(values: NDArray[Any], rows: KernelScaling, columns: KernelScaling) -> Floats:
    """All that `--kernel-scale` does to a value, given the scaling of its row and of its column.

    Mirrored entries stay exactly equal, and a value that is not finite stays as it is.
    """
    with np.errstate(all="ignore"):
        scaled = values - (rows.offsets + columns.offsets)
        scaled *= rows.factors * columns.factors
    return np.where(np.isfinite(values), scaled, values)
