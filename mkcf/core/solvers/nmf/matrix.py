"""X in blocks of rows: how views become its columns, and products with it."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, hstack, safely_cast_index_arrays, vstack

from mkcf.core.blocks import normalize_rows, values_of, with_values
from mkcf.core.parallel import Pool
from mkcf.result import dense
from mkcf.spans import length, spans
from mkcf.types import Block, Floats

Visited = TypeVar("Visited")


@dataclass(frozen=True)
class BlockMatrix:
    """Blocks of rows, all dense or all CSR with sorted indices, held or read on demand.

    Sums run over the blocks in order, so they depend on `spans` and on nothing else.
    """

    block: Callable[[int], Block]
    spans: Sequence[slice]
    features: int
    pool: Pool
    threads: int  # how many blocks may be in use at once

    @property
    def samples(self) -> int:
        return int(self.spans[-1].stop)

    def sweep(self, visit: Callable[[slice, Block], Visited]) -> Iterator[Visited]:
        """One pass: `visit(rows, X[rows])` for each block, in float64."""

        def visit_block(index: int) -> Visited:
            block = self.block(index)
            block = with_values(block, np.asarray(values_of(block), np.float64))
            return visit(self.spans[index], block)

        return self.pool.map(visit_block, range(len(self.spans)), self.threads)

    def totals(self, visit: Callable[[slice, Block], list[Floats]]) -> list[Floats]:
        """The sums of the arrays that a sweep returns."""
        results = self.sweep(visit)
        totals = next(results)
        for terms in results:
            totals = list(map(operator.iadd, totals, terms))
            del terms
        return totals

    def row_squares(self) -> Floats:
        """|x_i|^2 for each sample."""
        return np.concatenate(list(self.sweep(lambda _, block: (block * block).sum(axis=1))))


def compact(matrix: csr_array) -> csr_array:
    """With sorted int32 indices, and no spare room behind its arrays."""
    matrix.sort_indices()
    indices, indptr = safely_cast_index_arrays(matrix, np.int32)
    return csr_array((matrix.data.copy(), indices.copy(), indptr), matrix.shape)


def transposed_product(block: Block, factor: Floats) -> Floats:
    """X'A, in the order that BLAS does nearly twice as fast for a narrow A."""
    return np.asarray((factor.T @ block).T)


BLOCK_ENTRIES = 2**18
BLOCK_ROWS = 2048
# Below this share of nonzero entries CSR is the smaller form, and no slower.
SPARSE_DENSITY = 1 / 4


@dataclass(frozen=True)
class FeatureSurvey:
    """The signs, sparsity and size of a view's features, from one pass over them."""

    signed: NDArray[np.bool_]  # for each feature, whether it is ever negative
    row_entries: NDArray[np.int64]
    mean_square: float  # of a row's length

    @classmethod
    def of(cls, blocks: Iterable[Block], features: int) -> "FeatureSurvey":
        signed, entries, squares = np.zeros(features, np.bool_), [], []
        for block in blocks:
            signed |= (block < 0).sum(axis=0) > 0
            entries.append((block != 0).sum(axis=1))
            squares.append((block * block).sum(axis=1))
        return cls(signed, np.concatenate(entries), float(np.concatenate(squares).mean()))

    @property
    def columns(self) -> int:
        """How many columns of X the view fills: a signed feature takes two."""
        return len(self.signed) + int(self.signed.sum())


class BlockLayout:
    """How X is cut and held. It follows from the values alone, not from their format."""

    def __init__(self, views: Sequence[FeatureSurvey]) -> None:
        self.features = features = sum(view.columns for view in views)
        entries = np.sum([view.row_entries for view in views], axis=0)
        self.sparse = bool(entries.mean() < SPARSE_DENSITY * features)
        ends = np.cumsum([0, *(entries if self.sparse else np.full(len(entries), features))])
        # Each block's products end in a features x concepts sum, so a block must be large enough to
        # make the cost of that sum small.
        room = max(BLOCK_ENTRIES, (4 if self.sparse else 64) * features)
        cuts = [0]
        while cuts[-1] < len(entries):
            fitting = int(np.searchsorted(ends, ends[cuts[-1]] + room, "right")) - 1
            cuts.append(min(fitting, cuts[-1] + BLOCK_ROWS))
        self.spans = [slice(*edges) for edges in pairwise(cuts)]
        self.block_entries = int(np.diff(ends[cuts]).max())  # the most in any block


def join_views(
    views: Sequence[Iterable[Block]],
    surveys: Sequence[FeatureSurvey],
    factors: Sequence[float],
    layout: BlockLayout,
) -> Iterator[Block]:
    """The blocks of X in float32: the views side by side, each multiplied by its factor."""

    def prepare(blocks: Iterable[Block], survey: FeatureSurvey, factor: float) -> Iterator[Block]:
        for block in blocks:
            block = _split_signs((block * factor).astype(np.float32), survey.signed)
            yield csr_array(block) if layout.sparse else block

    cut = (_recut(blocks, layout) for blocks in map(prepare, views, surveys, factors))
    for blocks in zip(*cut, strict=True):
        yield compact(hstack(blocks, format="csr")) if layout.sparse else np.hstack(blocks)


def kernel_rows(affinity: csr_array) -> Iterator[csr_array]:
    """X for a store without features: unit rows of the graph, with its degrees as the diagonal."""
    samples = affinity.shape[0]
    for rows in spans(samples, max(1, BLOCK_ENTRIES * samples // (4 * affinity.nnz + samples))):
        block = affinity[rows].astype(np.float64)
        degree = block.sum(axis=1)
        block += diags_array(np.where(degree > 0, degree, 1), offsets=rows.start, shape=block.shape)
        normalize_rows(block)
        yield block


def _split_signs(block: Block, signed: NDArray[np.bool_]) -> Block:
    """The positive part of every feature, then the negative part of the signed ones."""
    if not signed.any():
        return block
    if isinstance(block, np.ndarray):
        return np.maximum(np.hstack([block, -block[:, signed]]), 0)
    return hstack([block, -block[:, signed]], format="csr").maximum(0)


def _recut(blocks: Iterator[Block], layout: BlockLayout) -> Iterator[Block]:
    """The same rows, in the blocks and the form that the layout asks for."""
    block, used = next(blocks), 0
    for rows in layout.spans:
        pieces, wanted = [], length(rows)
        while wanted:
            if used == block.shape[0]:
                block, used = next(blocks), 0
            piece = block[used : used + wanted]
            used, wanted = used + piece.shape[0], wanted - piece.shape[0]
            pieces.append(piece if layout.sparse else dense(piece))
        yield vstack(pieces, format="csr") if layout.sparse else np.vstack(pieces)
