"""Rows of NaN, which with `--missing skip` stand for samples that a view lacks."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mkcf.io.dataset.views import members_of, move
from mkcf.io.ids import ABSENT
from mkcf.io.sources.protocol import DenseSource, Half, Input, Source, layer_of
from mkcf.io.sources.row_blocks import reading_memory, unchecked_blocks
from mkcf.io.sources.selection import select
from mkcf.memory import Budget
from mkcf.spans import round_up, spans
from mkcf.types import Block, Mask

_DIAGONAL_STEP = 64  # the least side of the squares in which a diagonal is read


def without_nan_rows(view: Input, budget: Budget) -> Iterator[Input]:
    """The view without those rows. A stack is split if its layers lack different samples."""
    source = view.source
    if source.dtype.kind != "f" or (view.half and source.is_sparse):
        yield view
        return
    layers = [layer_of(source, layer) for layer in range(source.layers)]
    if view.half:
        absent = [_nan_samples(layer, view.half, budget) for layer in layers]
    else:
        absent = [_nan_rows(layer, view.role != "features", budget) for layer in layers]
    if all(np.array_equal(rows, absent[0]) for rows in absent):
        yield _without(view, absent[0])
        return
    for name, layer, rows in zip(view.names, layers, absent, strict=True):
        yield _without(replace(view, names=(name,), source=layer), rows)


def _without(view: Input, rows: Mask) -> Input:
    samples = rows if view.order is None else rows[np.argsort(view.order)]
    return move(view, np.where(samples, ABSENT, members_of(view))) if rows.any() else view


def _nan_samples(triangle: Source, half: Half, budget: Budget) -> Mask:
    """A sample's pairs lie in its row and its column. The diagonal may not be stored."""
    budget.grant(f"Reading {triangle.origin}", 2 * (memory := reading_memory(triangle)))
    has_pair, top = np.zeros(triangle.shape[-1], bool), 0
    for block in unchecked_blocks(triangle, memory):
        known = ~np.isnan(block)
        known = np.triu(known, top + 1) if half == "upper" else np.tril(known, top - 1)
        has_pair[top : (top := top + len(known))] |= known.any(axis=1)
        has_pair |= known.any(axis=0)
    return ~has_pair


def _nan_rows(source: Source, is_square: bool, budget: Budget) -> Mask:
    """A matrix of pairs is large, so only the rows with NaN on its diagonal are read."""
    job, suspects = f"Reading {source.origin}", np.ones(source.shape[-2], bool)
    if is_square and not source.is_sparse:
        budget.grant(job, source.read_cost(math.prod(source.chunks)))
        suspects = _nan_diagonal(source)
    if suspects.any():
        rows = select(source, np.flatnonzero(suspects), None)
        budget.grant(job, memory := reading_memory(rows))
        suspects[suspects] = np.concatenate(list(map(_all_nan, unchecked_blocks(rows, memory))))
    return suspects


def _nan_diagonal(source: DenseSource) -> Mask:
    squares = spans(source.shape[1], round_up(_DIAGONAL_STEP, min(source.chunks[1:])))
    return np.concatenate([np.isnan(source.read(slice(0, 1), s, s)[0].diagonal()) for s in squares])


def _all_nan(block: Block) -> Mask:
    if isinstance(block, np.ndarray):
        return np.asarray(np.isnan(block).all(axis=1))
    before = np.concatenate([[0], np.cumsum(np.isnan(block.data))])[block.indptr]
    return np.asarray(np.diff(before) == block.shape[1])
