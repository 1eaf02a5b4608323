"""Neighbours among rows of features. Each pair is scored once, and offered to both its rows.

A score is minus the squared distance, or the dot product, summed in float64 and rounded to
float32. It depends on the two rows alone, never on the tile that they met in.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.blocks import SparseRows, multiply, select_columns, squared_lengths
from mkcf.core.jit import compiled, compiled_in_place, compiled_inner, compiled_sum, lowest_bit
from mkcf.core.neighbors.forest import Sieve, is_joined, link, sift
from mkcf.core.neighbors.lists import NONE, RUN, Neighbors, offer
from mkcf.spans import spans
from mkcf.types import Floats, Indices, Points, Positions, Reals, Singles

GATHERED_ENTRIES = 2**20  # of the chosen rows that are copied into one tile
WIDTHS = (32, 64, 128)  # of the sketches that are tried
ROUNDING = 1e-9  # of a squared length: added to what is left out, it covers the float64 errors


class InvertedIndex(NamedTuple):
    """For each feature that occurs, a list of the rows that have it, with their values.

    It gives the products of one sparse row with many. Each is summed in the order of the features,
    so it is the same in any index.
    """

    lists: Indices  # each feature's list; the absent features share list 0, which is empty
    starts: Indices
    rows: Indices
    values: Floats

    @classmethod
    def of(cls, matrix: csr_array) -> "InvertedIndex":
        # Zeros cost nothing until touched, so millions of absent features take no time.
        lists = np.zeros(matrix.shape[1], np.int32)
        starts = np.zeros(min(matrix.shape[1], matrix.nnz) + 2, np.int32)
        index = cls(lists, starts, np.empty(matrix.nnz, np.int32), np.empty(matrix.nnz))
        _fill(index, SparseRows.of(matrix))
        return index


@compiled_inner
def add_products(index: InvertedIndex, matrix: SparseRows, row: int, products: Floats) -> None:
    """Add the products of one row of `matrix` with each indexed row."""
    lists, starts, rows, values = index
    for entry in range(np.uint64(matrix.starts[row]), np.uint64(matrix.starts[row + 1])):
        number, value = np.uint32(lists[np.uint32(matrix.columns[entry])]), matrix.values[entry]
        for at in range(np.uint64(starts[number]), np.uint64(starts[number + np.uint32(1)])):
            products[np.uint32(rows[at])] += value * values[at]


@compiled
def squares(matrix: SparseRows) -> Floats:
    """Each row's product with itself, summed as `add_products` would."""
    starts, _, values = matrix
    totals = np.zeros(len(starts) - 1)
    for row in range(len(totals)):
        total = 0.0
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total += values[entry] * values[entry]
        totals[row] = total
    return totals


@compiled
def _fill(index: InvertedIndex, matrix: SparseRows) -> None:
    """A counting sort. Each list is filled from its end, which leaves `starts` at its start."""
    (lists, starts, rows, values), (row_starts, features, row_values) = index, matrix
    count = 0
    for entry in range(len(rows)):
        feature = np.uint32(features[entry])
        is_new = lists[feature] == 0
        count += is_new
        lists[feature] += is_new * count
        starts[np.uint32(lists[feature])] += 1
    for later in range(1, count + 2):
        starts[later] += starts[later - 1]
    for row in range(len(row_starts) - 2, -1, -1):
        for entry in range(np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])):
            number = np.uint32(lists[np.uint32(features[entry])])
            starts[number] -= 1
            at = np.uint32(starts[number])
            rows[at], values[at] = row, row_values[entry]


@dataclass(frozen=True)
class Panel:
    """Some samples in memory: their numbers, their points, and their lists so far."""

    samples: Indices
    points: Points
    lists: Neighbors
    dot: bool = False
    sketches: Singles | None = None  # of dense points; they rule most pairs out

    @classmethod
    def closed(cls, samples: Indices, points: Points, dot: bool = False) -> "Panel":
        """Samples that can be others' neighbours, but take none themselves."""
        floors = np.full(len(samples), np.inf, np.float32)
        return cls(samples, points, Neighbors.above(floors, 1), dot)

    @cached_property
    def offsets(self) -> Reals:
        """h such that a score is g (x.y - h_x - h_y), with g = 1 for a dot product, otherwise 2.

        For dense points that is an upper bound, whatever the rounding of x.y in float32.
        """
        if isinstance(self.points, csr_array):
            return squares(SparseRows.of(self.points)) * (0.0 if self.dot else 0.5)
        as_long = self.points if self.sketches is None else self.sketches
        return _offsets(as_long, self.points.shape[1], self.dot, upper=True)


def tile_side(features: int) -> int:
    """Large enough for BLAS to reach its speed; with few features, small enough for the cache."""
    return 1024 if features > 128 else 512


class Linking(NamedTuple):
    """A sieve that takes every pair of two panels, and where their rows begin among its own."""

    sieve: Sieve
    top: int
    left: int

    def moved(self, down: int, right: int) -> "Linking":
        return Linking(self.sieve, self.top + down, self.left + right)

    def order(self, rows: int) -> Indices:
        return self.sieve.by_pivot(slice(self.top, self.top + rows))


def compare(
    a: Panel, b: Panel, chosen: Positions | None = None, linking: Linking | None = None
) -> None:
    """Score the rows of `a`, or the `chosen` ones, against those of `b`, which may be `a`."""
    places = np.arange(len(a.samples)) if chosen is None else chosen
    if isinstance(a.points, csr_array):
        index, rule = InvertedIndex.of(csr_array(b.points)), _Rule(a.dot, triangle=a is b)
        if linking:
            places = places[linking.order(len(places))]
        sides = _Side.as_rows(a), _Side.as_columns(b)
        _scan(SparseRows.of(a.points), places, index, *sides, rule, linking)
        return
    x, y = a.points, b.points
    sketched = a.sketches is not None and b.sketches is not None
    if sketched:
        x, y = a.sketches, b.sketches
    side = tile_side(x.shape[1])
    height = side if chosen is None else max(1, min(side, GATHERED_ENTRIES // x.shape[1]))
    tiles, own = spans(len(places), height), _Side.as_rows(a)
    # One buffer for all tiles: under some allocators, as Dask's, each new one is faulted in anew.
    buffer = np.empty(min(side, len(places)) * min(side, len(b.samples)), np.float32)
    for rows in tiles if a is b else ():  # This gives every list a floor.
        points, rule = a.points[rows], _Rule(a.dot, triangle=True)
        gram = _gram(points, points, buffer)
        _raise_floors(a.lists.take(rows), gram, points, a.dot)
        _filter(gram, places[rows], a.points, points, own, _Side.as_columns(a, rows), rule)
    for rows in tiles:
        left = x[rows if chosen is None else chosen[rows]]
        # A forest takes a tile on the diagonal only now, when it has edges that rule pairs out.
        first = 0 if a is not b else rows.start if linking else rows.stop
        for columns in spans(len(b.samples), side, first):
            gram, other = _gram(left, y[columns], buffer), _Side.as_columns(b, columns)
            rule = _Rule(a.dot, a is b and columns == rows, sketched)
            if not rule.triangle:
                _filter(gram, places[rows], a.points, b.points[columns], own, other, rule)
            if linking:
                tile = linking.moved(rows.start, columns.start)
                offsets = own.offsets[rows], other.offsets
                order = tile.order(len(gram))
                _link(gram, order, a.points[rows], b.points[columns], *offsets, rule, tile)


def _gram(x: Reals, y: Reals, buffer: Reals) -> Reals:
    return np.matmul(x, y.T, out=buffer[: len(x) * len(y)].reshape(len(x), len(y)))


def _offsets(points: Reals, terms: int, dot: bool, upper: bool) -> Reals:
    rounding = (2 * terms + 16) * 2.0**-24 * (-1 if upper else 1)
    return squared_lengths(points) * np.float32(((not dot) + rounding) / 2)


def _raise_floors(lists: Neighbors, gram: Reals, points: Reals, dot: bool) -> None:
    """Give empty lists a floor that enough of these points reach. It spares most exact scores."""
    rank = len(points) - lists.scores.shape[1] - 1  # one of the best may be the point itself
    offsets = _offsets(points, points.shape[1], dot, upper=False)
    offsets += np.finfo(np.float32).tiny  # against underflow
    for rows in spans(len(points), RUN) if rank > 0 else ():
        reached = np.partition(gram[rows] - offsets, rank, axis=1)[:, rank] - offsets[rows]
        scores, empty = lists.scores[rows], lists.indices[rows, :1] == NONE
        np.maximum(scores, (1 if dot else 2) * reached[:, None], out=scores, where=empty)


class _Side(NamedTuple):
    """A panel's rows as the compiled loops take them."""

    samples: Indices
    offsets: Reals
    indices: Indices
    scores: Reals
    floors: Reals  # each list's last score, side by side so that testing them vectorises

    @classmethod
    def as_columns(cls, panel: Panel, rows: slice = slice(None)) -> "_Side":
        indices, scores, _ = panel.lists.take(rows)
        return cls(panel.samples[rows], panel.offsets[rows], indices, scores, scores[:, -1].copy())

    @classmethod
    def as_rows(cls, panel: Panel) -> "_Side":
        """A tile's rows are tested one at a time, so they need no `floors`."""
        indices, scores, _ = panel.lists
        return cls(panel.samples, panel.offsets, indices, scores, np.empty(0, scores.dtype))


class _Rule(NamedTuple):
    dot: bool
    triangle: bool = False  # whether both sides are the same rows, so that half the pairs will do
    sketched: bool = False  # whether the Gram tile is that of the sketches


@compiled_sum
def _rough_product(x: Reals, row: int, y: Reals, column: int) -> np.float32:
    total = np.float32(0)
    for feature in range(x.shape[1]):
        total += x[row, feature] * y[column, feature]
    return total


@compiled_sum
def _exact_score(x: Reals, row: int, y: Reals, column: int, dot: bool) -> np.float32:
    total = 0.0
    if dot:
        for feature in range(x.shape[1]):
            total += np.float64(x[row, feature]) * np.float64(y[column, feature])
    else:
        for feature in range(x.shape[1]):
            difference = np.float64(x[row, feature]) - np.float64(y[column, feature])
            total -= difference * difference
    return np.float32(total)


@compiled_in_place
def _filter(
    gram: Reals, rows: Positions, x: Reals, y: Reals, a: _Side, b: _Side, rule: _Rule
) -> None:
    """Score exactly those pairs whose bound, from the Gram tile, reaches either row's list."""
    width = gram.shape[1]
    gain = np.float32(1 if rule.dot else 2)
    for place in range(len(rows)):
        row = rows[place]
        offset, floor = a.offsets[row], a.scores[row, -1]
        for first in range(place + 1 if rule.triangle else 0, width, RUN):
            if first + RUN <= width:  # A fixed length and no shifts make this test the quicker one.
                any_reaches = False
                for step in range(RUN):
                    at = np.uint64(first + step)
                    bound = gain * (gram[place, at] - offset - b.offsets[at])
                    any_reaches |= (bound >= floor) | (bound >= b.floors[at])
                if not any_reaches:
                    continue
            hits = 0
            for step in range(min(RUN, width - first)):
                at = np.uint64(first + step)  # unsigned, it needs no test for wrapping around
                bound = gain * (gram[place, at] - offset - b.offsets[at])
                hits |= ((bound >= floor) | (bound >= b.floors[at])) << step
            while hits:
                column = first + lowest_bit(hits)
                hits &= hits - 1
                product = (
                    _rough_product(x, row, y, column) if rule.sketched else gram[place, column]
                )
                bound = gain * (product - offset - b.offsets[column])
                if bound < min(floor, b.floors[column]) or a.samples[row] == b.samples[column]:
                    continue
                score = _exact_score(x, row, y, column, rule.dot)
                own, other = a.samples[row], b.samples[column]
                if score >= floor:
                    floor = offer(a.indices, a.scores, row, own, other, score)
                if score >= b.floors[column]:
                    b.floors[column] = offer(b.indices, b.scores, column, other, own, score)


@compiled_in_place
def _link(
    gram: Reals,
    order: Indices,
    x: Reals,
    y: Reals,
    x_offsets: Reals,
    y_offsets: Reals,
    rule: _Rule,
    linking: Linking,
) -> None:
    """As `_filter`, for a forest of distances."""
    (sieve, top, left), width = linking, gram.shape[1]
    forest, bounds, two = sieve.forest, sieve.scores, np.float32(2)
    for row in order:
        offset, own = x_offsets[row], sieve.samples[top + row]
        for at in range(np.uint64(width)):
            bounds[at] = two * (gram[row, at] - offset - y_offsets[at])
        for before in range(row + 1 if rule.triangle else 0):
            bounds[before] = -np.inf
        for hit in range(sift(sieve, top + row, left, width)):
            column = sieve.passed[hit]
            other = sieve.samples[left + column]
            if not is_joined(forest, own, other, bounds[column]):
                link(forest, own, other, _exact_score(x, row, y, column, False))


@compiled
def _scan(
    x: SparseRows,
    rows: Positions,
    index: InvertedIndex,
    a: _Side,
    b: _Side,
    rule: _Rule,
    linking: Linking | None,
) -> None:
    """Score each of these sparse rows against all the indexed ones."""
    gain, products = 1 if rule.dot else 2, np.zeros(len(b.samples))
    for row in rows:
        add_products(index, x, row, products)
        offset, floor = a.offsets[row], a.scores[row, -1]
        for first in range(row + 1 if rule.triangle else 0, len(products), RUN):
            hits = 0
            for step in range(min(RUN, len(products) - first)):
                at = np.uint64(first + step)
                score = np.float32(gain * (products[at] - (offset + b.offsets[at])))
                hits |= ((score >= floor) | (score >= b.floors[at])) << step
            while hits:
                column = first + lowest_bit(hits)
                hits &= hits - 1
                if a.samples[row] == b.samples[column]:
                    continue
                score = np.float32(gain * (products[column] - (offset + b.offsets[column])))
                own, other = a.samples[row], b.samples[column]
                if score >= floor:
                    floor = offer(a.indices, a.scores, row, own, other, score)
                if score >= b.floors[column]:
                    b.floors[column] = offer(b.indices, b.scores, column, other, own, score)
        if linking is not None:
            sieve, top, left = linking
            for pair in range(np.uint64(len(products))):
                sieve.scores[pair] = gain * (products[pair] - (offset + b.offsets[pair]))
            for before in range(row + 1 if rule.triangle else 0):
                sieve.scores[before] = -np.inf
            for hit in range(sift(sieve, top + row, left, len(products))):
                passed = sieve.passed[hit]
                link(sieve.forest, a.samples[row], b.samples[passed], sieve.scores[passed])
        products[:] = 0


class Sketcher(NamedTuple):
    """Makes short stand-ins for wide points, whose distances are lower bounds on the true ones.

    A sketch is a point's coordinates on a few orthonormal axes, and the length of what they leave
    out. By the Cauchy-Schwarz inequality, the product of two sketches is at least that of their
    points. The axes are principal ones, so that little is left out.
    """

    axes: Floats  # (columns, width - 1), by falling spread
    columns: Indices  # the coordinates that the axes cover

    @property
    def width(self) -> int:
        return int(self.axes.shape[1]) + 1

    def narrowed(self, width: int) -> "Sketcher":
        return Sketcher(self.axes[:, : width - 1].copy(), self.columns)

    def sketch(self, points: Points) -> Singles:
        exact = points.astype(np.float64, copy=False)
        whole = len(self.columns) == points.shape[1]
        coordinates = multiply(exact if whole else select_columns(exact, self.columns), self.axes)
        left_out = (1 + ROUNDING) * squared_lengths(exact) - squared_lengths(coordinates)
        return np.column_stack([coordinates, np.sqrt(np.maximum(left_out, 0))]).astype(np.float32)


def passing_share(queries: Singles, floors: Singles, others: Singles, dot: bool) -> float:
    """The share of the pairs of sketches whose bound reaches the query's floor."""
    bounds = queries @ others.T
    if not dot:
        bounds = 2 * bounds - squared_lengths(queries)[:, None] - squared_lengths(others)
    return float(np.mean(bounds >= floors[:, None]))
