"""Neighbours among rows of features. Each pair is scored once, and offered to both its rows.

A score is minus the squared distance, or the dot product, summed in float64 and rounded to
float32. It depends on the two rows alone, never on the tile that they met in.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.jit import compiled, compiled_sum
from mkcf.core.neighbors import Found, Indices, Neighbors, Scores, offer
from mkcf.spans import spans

Points: TypeAlias = NDArray[np.float32] | csr_array  # sparse points hold float64

RUN = 64  # pairs tested at once, in a loop that vectorises


@dataclass(frozen=True)
class Panel:
    """Some samples in memory: their numbers, their points, and their lists so far."""

    samples: Indices
    points: Points
    lists: Neighbors
    dot: bool = False

    @classmethod
    def closed(cls, samples: Indices, points: Points, dot: bool = False) -> "Panel":
        """Samples that can be others' neighbours, but take none themselves."""
        floors = np.full(len(samples), np.inf, np.float32)
        return cls(samples, points, Neighbors.above(floors, 1), dot)

    def found(self) -> Found:
        return self.lists.found(self.samples)

    @cached_property
    def offsets(self) -> Scores:
        """h such that a score is g (x.y - h_x - h_y), with g = 1 for a dot product, otherwise 2.

        For dense points that is an upper bound, whatever the rounding of x.y in float32.
        """
        if isinstance(self.points, csr_array):
            squares = self.points.power(2) @ np.ones(self.points.shape[1])
            return np.asarray(squares * (0.0 if self.dot else 0.5))
        rounding = (2 * self.points.shape[1] + 16) * 2.0**-24
        squares = np.einsum("ij,ij->i", self.points, self.points)
        return np.asarray(squares * np.float32(((not self.dot) - rounding) / 2))


def tile_side(features: int) -> int:
    """Large enough for BLAS to reach its speed; with few features, small enough for the cache."""
    return 1024 if features > 128 else 512


def compare(a: Panel, b: Panel, chosen: NDArray[np.intp] | None = None) -> None:
    """Score the rows of `a`, or the `chosen` ones, against those of `b`, which may be `a`."""
    if isinstance(a.points, csr_array):
        _compare_sparse(a, b)
        return
    side = tile_side(a.points.shape[1])
    places = np.arange(len(a.samples)) if chosen is None else chosen
    for rows in spans(len(places), side):
        points = a.points[rows if chosen is None else chosen[rows]]
        for columns in spans(len(b.samples), side, rows.start if a is b else 0):
            _filter(
                points @ b.points[columns].T,
                places[rows],
                *(a.samples, a.points, a.offsets, *a.lists[:2]),
                *(array[columns] for array in (b.samples, b.points, b.offsets, *b.lists[:2])),
                b.lists.scores[columns, -1].copy(),
                a is b and rows == columns,
                a.dot,
            )


def _compare_sparse(a: Panel, b: Panel) -> None:
    left, right = csr_array(a.points), csr_array(b.points).tocsc()
    _accumulate(
        *(left.indptr.astype(np.int64), left.indices.astype(np.int32, copy=False), left.data),
        *(right.indptr.astype(np.int64), right.indices.astype(np.int32, copy=False), right.data),
        *(a.samples, a.offsets, *a.lists[:2]),
        *(b.samples, b.offsets, *b.lists[:2]),
        right.indptr[:-1].astype(np.int64),
        np.zeros(len(b.samples)),
        b.lists.scores[:, -1].copy(),
        a is b,
        1.0 if a.dot else 2.0,
    )


@compiled_sum
def _exact_score(x: Scores, row: int, y: Scores, column: int, dot: bool) -> np.float32:
    total = 0.0
    if dot:
        for feature in range(x.shape[1]):
            total += np.float64(x[row, feature]) * np.float64(y[column, feature])
    else:
        for feature in range(x.shape[1]):
            difference = np.float64(x[row, feature]) - np.float64(y[column, feature])
            total -= difference * difference
    return np.float32(total)


@compiled
def _filter(
    gram: Scores,
    rows: NDArray[np.intp],
    a_samples: Indices,
    a_points: Scores,
    a_offsets: Scores,
    a_indices: Indices,
    a_scores: Scores,
    b_samples: Indices,
    b_points: Scores,
    b_offsets: Scores,
    b_indices: Indices,
    b_scores: Scores,
    b_floors: Scores,
    triangle: bool,
    dot: bool,
) -> None:
    """Score exactly those pairs whose bound, from the Gram tile, reaches either row's list."""
    width = gram.shape[1]
    gain = np.float32(1 if dot else 2)
    for place in range(len(rows)):
        row = rows[place]
        offset, floor = a_offsets[row], a_scores[row, -1]
        for first in range(place + 1 if triangle else 0, width, RUN):
            # Unsigned, an index needs no test for wrapping around.
            count, hit = min(RUN, width - first), False
            for step in range(count):
                at = np.uint64(first + step)
                bound = gain * (gram[place, at] - offset - b_offsets[at])
                hit |= (bound >= floor) | (bound >= b_floors[at])
            for column in range(first, first + count * hit):
                at = np.uint64(column)
                bound = gain * (gram[place, at] - offset - b_offsets[at])
                if (bound < floor) & (bound < b_floors[at]) or a_samples[row] == b_samples[at]:
                    continue
                score = _exact_score(a_points, row, b_points, column, dot)
                if score >= floor:
                    offer(a_indices, a_scores, row, np.int64(b_samples[at]), score)
                    floor = a_scores[row, -1]
                if score >= b_floors[at]:
                    offer(b_indices, b_scores, column, np.int64(a_samples[row]), score)
                    b_floors[at] = b_scores[at, -1]


@compiled
def _accumulate(
    row_starts: NDArray[np.int64],
    row_features: Indices,
    row_values: Scores,
    feature_starts: NDArray[np.int64],
    feature_rows: Indices,
    feature_values: Scores,
    a_samples: Indices,
    a_offsets: Scores,
    a_indices: Indices,
    a_scores: Scores,
    b_samples: Indices,
    b_offsets: Scores,
    b_indices: Indices,
    b_scores: Scores,
    cursors: NDArray[np.int64],
    products: Scores,
    b_floors: Scores,
    triangle: bool,
    gain: float,
) -> None:
    """Sum each row's products with all of b through an inverted index, and offer the scores."""
    for row in range(len(a_samples)):
        for entry in range(row_starts[row], row_starts[row + 1]):
            feature, value = row_features[entry], row_values[entry]
            cursors[feature] += triangle  # step past this row, and so past all earlier ones
            for at in range(np.uint64(cursors[feature]), np.uint64(feature_starts[feature + 1])):
                products[np.uint32(feature_rows[at])] += value * feature_values[at]
        offset, floor = a_offsets[row], a_scores[row, -1]
        for at in range(np.uint64(row + 1 if triangle else 0), np.uint64(len(b_samples))):
            score = np.float32(gain * (products[at] - (offset + b_offsets[at])))
            products[at] = 0
            if score >= floor:
                offer(a_indices, a_scores, row, np.int64(b_samples[at]), score)
                floor = a_scores[row, -1]
            if score >= b_floors[at]:
                offer(b_indices, b_scores, np.int64(at), np.int64(a_samples[row]), score)
                b_floors[at] = b_scores[at, -1]
