"""Sparse kernels from lists of neighbours: Eq. 1-3 of the SMKCF paper, and the weights in them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.catalog import Ranking, Recipe
from mkcf.core.blocks import multiply_into
from mkcf.core.jit import compiled, compiled_inner
from mkcf.core.neighbors.lists import NONE, Found, Neighbors
from mkcf.presets import Preset
from mkcf.spans import spans
from mkcf.types import Floats, Indices, Singles

# name: (a, b) in (a + x.y)^b
POLYNOMIALS = {
    "linear": (0, 1),
    "poly2": (1, 2),
    "poly4": (1, 4),
    "square": (0, 2),
    "fourth": (0, 4),
}
GAUSSIAN_WIDTHS = (0.125, 0.25, 0.5, 1, 2, 4, 8)
WEIGHED_ENTRIES = 2**15  # at once, in float64


class SparseKernel(NamedTuple):
    """K = (I + D^-1/2 A D^-1/2) / 2 as symmetric CSR, with sorted indices and its diagonal.

    It may hold stored zeros. Off the diagonal, A_ij = 2 K_ij sqrt(degree_i degree_j).
    """

    indptr: NDArray[np.int64]
    indices: Indices
    data: Singles
    degree: Singles


def most_entries(samples: int, width: int) -> int:
    return samples * min(samples, 2 * width + 1)


def kernel_memory(samples: int, entries: int) -> int:
    return 8 * entries + 12 * samples


def multiply_rows(kernel: SparseKernel, dense: Floats, rows: slice, out: Floats) -> Floats:
    """out = kernel[rows] @ dense, for matrices in C order."""
    starts = kernel.indptr[rows.start : rows.stop + 1]
    multiply_into(starts, kernel.indices, kernel.data, dense, out)
    return out


def choose_recipes(rankings: Sequence[Ranking], preset: Preset, width: int) -> tuple[Recipe, ...]:
    """The kernels of a preset, the widest of them with `width` neighbours."""
    recipes = _published if preset.published_kernels else _locally_scaled
    return tuple(
        recipe
        for number, ranking in enumerate(rankings)
        for recipe in recipes(ranking, number, width)
    )


def _locally_scaled(ranking: Ranking, number: int, width: int) -> Iterator[Recipe]:
    if ranking.measure != "dot":
        for size in sorted({min(width, max(2, width // step)) for step in (4, 2, 1)}):
            yield Recipe(f"{ranking.source}@{size}", number, size, "local", keeps_ties=True)


def _published(ranking: Ranking, number: int, width: int) -> Iterator[Recipe]:
    if ranking.measure == "similarity":
        yield Recipe(ranking.source, number, width, "raw")
    if ranking.measure == "distance":
        yield Recipe(ranking.source, number, width, "local")
    if ranking.measure == "dot" or ranking.unit_rows:
        for name, parameters in POLYNOMIALS.items():
            yield Recipe(f"{ranking.source}@{name}", number, width, "polynomial", parameters)
    if ranking.measure == "sqeuclidean":
        for t in GAUSSIAN_WIDTHS:
            yield Recipe(f"{ranking.source}@gauss{t:g}", number, width, "gaussian", (t,))


def list_shares(recipe: Recipe, ranking: Ranking, lists: Neighbors) -> tuple[Indices, Floats]:
    """The neighbours that a recipe takes from some lists, and each one's share of its row (Eq. 1).

    Both have a column for each of the first ranks, and NONE and 0 where a row takes fewer.
    """
    width = lists.indices.shape[1]
    if recipe.keeps_ties and width > recipe.width:
        last = lists.scores[:, recipe.width - 1]
        if (lists.scores[:, recipe.width] == last).any():
            is_taken = lists.scores >= last[:, None]
            lists = lists._replace(indices=np.where(is_taken, lists.indices, np.int32(NONE)))
            recipe = replace(recipe, width=width)
    neighbors = np.ascontiguousarray(lists.indices[:, : recipe.width])
    return neighbors, row_shares(weigh(recipe, ranking, lists), neighbors)


def weigh(recipe: Recipe, ranking: Ranking, lists: Neighbors) -> Floats:
    """kappa of Eq. 1, up to a factor per row, which Eq. 1 cancels."""
    scores = lists.scores[:, : recipe.width].astype(np.float64)
    filled = lists.indices[:, : recipe.width] != NONE
    if not filled.all():  # A short list repeats its last score, which keeps the arithmetic finite.
        last = np.take_along_axis(scores, filled.sum(axis=1, keepdims=True) - 1, axis=1)
        scores = np.where(filled, scores, np.where(filled[:, :1], last, 0))
    match recipe.weighting, recipe.parameters:
        case "polynomial", (constant, degree):
            products = 1 + scores / 2 if ranking.measure == "sqeuclidean" else scores
            return np.asarray((constant + products) ** degree)
        case "gaussian", (width,):
            # Measured from the nearest neighbour, a narrow Gaussian cannot underflow to nothing.
            return np.exp((scores - scores[:, :1]) / (2 * width * (ranking.mean_sqeuclidean or 1)))
        case "local", _:
            return _local_weights(scores, ranking)
    return scores


def _local_weights(scores: Floats, ranking: Ranking) -> Floats:
    """exp(-2 (d_j - d_1) / (d_k - d_1))."""
    if ranking.measure == "sqeuclidean":
        scores = -np.sqrt(np.abs(scores))
    gaps = scores[:, :1] / 2 - scores / 2
    weights = np.exp(-2 * gaps / np.where(gaps[:, -1:] > 0, gaps[:, -1:], 1))
    needs_positive = ranking.measure == "similarity" and ranking.zero_is_unrelated
    return np.where(scores > 0, weights, 0) if needs_positive else weights


@compiled
def row_shares(kappa: Floats, neighbors: Indices) -> Floats:
    """Eq. 1. A neighbour whose kappa is not positive gets no share."""
    found = np.zeros(kappa.shape)
    for row in range(len(kappa)):
        largest, total = 0.0, 0.0
        for rank in range(kappa.shape[1]):
            if neighbors[row, rank] != NONE and kappa[row, rank] > 0:
                found[row, rank] = kappa[row, rank]
                largest = max(largest, kappa[row, rank])
        if largest > 0:
            for rank in range(kappa.shape[1]):
                found[row, rank] /= largest  # so that the sum cannot overflow
                total += found[row, rank]
            for rank in range(kappa.shape[1]):
                found[row, rank] /= total
    return found


def half_edges(recipe: Recipe, ranking: Ranking, lists: Neighbors, top: int) -> Found:
    """The entries of S / 2 in Eq. 2, in order, for the lists of the samples from `top` on."""
    pieces = []
    for rows in spans(len(lists.indices), max(1, WEIGHED_ENTRIES // lists.indices.shape[1])):
        pieces.append(_halves(*list_shares(recipe, ranking, lists.take(rows)), top + rows.start))
    return Found.join(pieces)


def make_kernel(recipe: Recipe, ranking: Ranking, lists: Neighbors) -> SparseKernel:
    """A whole kernel in memory."""
    samples = len(lists.indices)
    edges, degree = half_edges(recipe, ranking, lists, 0), np.zeros(samples)
    add_degrees(edges, degree)
    return kernel_rows(edges, edges, 0, samples, degree)


@compiled
def _halves(neighbors: Indices, shares: Floats, top: int) -> Found:
    rows, columns = np.empty(neighbors.size, np.int32), np.empty(neighbors.size, np.int32)
    halves, count = np.empty(neighbors.size, np.float32), 0
    for row in range(len(neighbors)):
        for rank in range(neighbors.shape[1]):
            if neighbors[row, rank] != NONE:
                rows[count] = top + row
                columns[count] = neighbors[row, rank]
                halves[count] = shares[row, rank] / 2
                count += 1
    return Found(rows[:count], columns[:count], halves[:count])


@compiled
def add_degrees(edges: Found, degree: Floats) -> None:
    for edge in range(len(edges.rows)):
        degree[edges.rows[edge]] += edges.scores[edge]
        degree[edges.columns[edge]] += edges.scores[edge]


def kernel_rows(
    leaving: Found, arriving: Found, top: int, end: int, degree: Floats
) -> SparseKernel:
    """Eq. 2 and 3 for the rows from `top` to `end`, with an `indptr` that starts at 0.

    `leaving` are the half edges from those samples, and `arriving` the ones to them. Both are in
    the order of their rows. `degree` is that of all samples.
    """
    entries = len(leaving.rows) + len(arriving.rows) + end - top
    indptr = np.zeros(end - top + 1, np.int64)
    indices, data = np.empty(entries, np.int32), np.empty(entries, np.float32)
    _fill(leaving, arriving, top, indptr, indices, data)
    _normalize(indptr, indices, data, top, degree)
    filled = slice(indptr[-1])
    return SparseKernel(indptr, indices[filled], data[filled], degree[top:end].astype(np.float32))


@compiled
def _fill(
    leaving: Found,
    arriving: Found,
    top: int,
    indptr: NDArray[np.int64],
    indices: Indices,
    data: Singles,
) -> None:
    """Rows of A, with a place for the diagonal."""
    height = len(indptr) - 1
    ends = np.zeros(height + 1, np.int64)  # of what has arrived; each row has room for the rest
    for sample in arriving.columns:
        ends[sample - top + 1] += 1
    for sample in leaving.rows:
        ends[sample - top + 1] += 1
    for row in range(height):
        ends[row + 1] += ends[row] + 1
    starts = ends.copy()
    for edge in range(len(arriving.rows)):
        row = arriving.columns[edge] - top
        indices[ends[row]] = arriving.rows[edge]
        data[ends[row]] = arriving.scores[edge]
        ends[row] += 1
    edge = 0
    for row in range(height):
        first, last = indptr[row], indptr[row]
        for at in range(starts[row], ends[row]):  # Rows move up, to close the gaps.
            indices[last] = indices[at]
            data[last] = data[at]
            last += 1
        last = _add_entry(indices, data, first, last, np.int32(top + row), np.float32(0))
        while edge < len(leaving.rows) and leaving.rows[edge] == top + row:
            column, half = leaving.columns[edge], leaving.scores[edge]
            last = _add_entry(indices, data, first, last, column, half)
            edge += 1
        indptr[row + 1] = last


@compiled_inner
def _add_entry(
    indices: Indices, data: Singles, first: int, last: int, column: np.int32, value: np.float32
) -> int:
    """Add to an entry of a sorted row, or insert it. Returns the row's new end."""
    place = first
    for at in range(np.uint64(first), np.uint64(last)):  # counted, as a branch is unpredictable
        place += indices[at] < column
    if place < last and indices[place] == column:
        data[place] += value
        return last
    for at in range(last, place, -1):
        indices[np.uint64(at)] = indices[np.uint64(at - 1)]
        data[np.uint64(at)] = data[np.uint64(at - 1)]
    indices[place] = column
    data[place] = value
    return last + 1


@compiled
def _normalize(
    indptr: NDArray[np.int64], indices: Indices, data: Singles, top: int, degree: Floats
) -> None:
    """Eq. 3, in place."""
    for row in range(len(indptr) - 1):
        own = degree[top + row]
        for place in range(indptr[row], indptr[row + 1]):
            if data[place] > 0:
                data[place] /= 2 * np.sqrt(own * degree[indices[place]])
            elif indices[place] == top + row:
                data[place] = 0.5
