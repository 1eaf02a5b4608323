"""Fitting sketches to a view's points, and judging on a sample whether their bound pays."""

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.features.embedding import pca_memory, principal_axes
from mkcf.core.neighbors.sketch import WIDTHS, Sketcher, passing_share
from mkcf.io.scratch import ScratchRows
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.points import SMALL_BLOCK, Queries, ScratchPoints
from mkcf.memory import MIB
from mkcf.types import Indices

COLUMNS = 4096  # the most that the axes cover
SAMPLE_ROWS, JUDGED_ROWS = 4096, 1024
ITERATIONS = 3
QUERIES = 64
LEAST_OPERATIONS = 1e11  # a shorter search would not earn back the trial
# A pair passes if it reaches either of two lists, which start out empty. So about this many times
# as many pass as would reach one finished list.
EARLY_PASSES = 6
LONE_PAIR_COST = 8  # scoring one pair alone, against its share of a Gram product
LEAST_SPEEDUP = 1.3


def sketching_memory(dimensions: int) -> int:
    """Bytes on one thread: the axes being found, a block in float64, and a sum for each column."""
    return (
        pca_memory(min(dimensions, COLUMNS), WIDTHS[-1]) + 24 * SMALL_BLOCK + 16 * dimensions + MIB
    )


def fit_sketcher(points: ScratchPoints, context: SearchContext) -> Sketcher:
    """The widest sketches, from the principal axes of a sample."""
    drawn = points.draw(SAMPLE_ROWS, seed=1)
    columns = _heaviest_columns(points.rows, drawn)
    entries = points.rows.entries if points.sparse else None
    sample = ScratchRows(context.scratch, (len(drawn), len(columns)), np.float32, entries)
    for block in points.rows.gather(drawn, SMALL_BLOCK):
        sample.append(block if len(columns) == points.dimensions else block[:, columns])
    origin, count = np.zeros(len(columns)), WIDTHS[-1] - 1
    axes = principal_axes(
        lambda: sample.blocks(SMALL_BLOCK), origin, count, context.pool, iterations=ITERATIONS
    )
    return Sketcher(axes, columns)


def sketch_if_it_pays(
    points: ScratchPoints, context: SearchContext, threads: int, dot: bool
) -> None:
    """Give the points the sketches that promise the fastest exact search, if any do."""
    samples, dimensions = len(points), points.dimensions
    if points.sparse or dimensions < 3 * WIDTHS[0] or samples**2 * dimensions < LEAST_OPERATIONS:
        return
    widest, queries = fit_sketcher(points, context), points.query(QUERIES, context, threads, dot)
    speedups = {
        width: speedup(points, widest.narrowed(width), queries, samples / EARLY_PASSES, dot)
        for width in WIDTHS
    }
    width = max(speedups, key=speedups.__getitem__)
    if speedups[width] >= LEAST_SPEEDUP:
        points.add_sketches(widest.narrowed(width), context.pool, threads)
        context.reporter.note(f"Sketches of {width} numbers rule most pairs out")


def speedup(
    points: ScratchPoints, sketcher: Sketcher, queries: Queries, pairs: float, dot: bool = False
) -> float:
    """What the bound should gain, if all that pass it are among so many `pairs` for each sample."""
    own, theirs = (
        np.vstack([sketcher.sketch(block) for block in points.rows.gather(rows, SMALL_BLOCK)])
        for rows in (queries.rows, points.draw(JUDGED_ROWS, seed=2))
    )
    passing = passing_share(own, queries.floors, theirs, dot) * len(points) / pairs
    return 1 / (sketcher.width / points.dimensions + LONE_PAIR_COST * passing)


def _heaviest_columns(points: ScratchRows, drawn: Indices) -> Indices:
    if points.shape[1] <= COLUMNS:
        return np.arange(points.shape[1], dtype=np.int32)
    weights = np.zeros(points.shape[1])
    for block in points.gather(drawn, SMALL_BLOCK):
        if isinstance(block, csr_array):
            np.add.at(weights, block.indices, block.data**2)
        else:
            weights += np.einsum("ij,ij->j", block, block, dtype=np.float64)
    weights[0] += not weights.any()
    used = np.flatnonzero(weights).astype(np.int32)
    return np.sort(used[np.argsort(-weights[used], kind="stable")[:COLUMNS]])
