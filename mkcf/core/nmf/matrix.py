"""The data matrix X, visited a block of rows at a time."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.parallel import Pool

Floats: TypeAlias = NDArray[np.float64]
Block: TypeAlias = NDArray[Any] | csr_array
Result = TypeVar("Result")


@dataclass(frozen=True)
class Matrix:
    """Blocks of `height` rows, all dense or all CSR with sorted indices, held or read on demand.

    Sums run over the blocks in order, so they depend on `height` and on nothing else.
    """

    blocks: Sequence[Block]
    shape: tuple[int, int]
    height: int
    pool: Pool

    def sweep(self, visit: Callable[[slice, Block], Result]) -> Iterator[Result]:
        """One pass: `visit(rows, X[rows])` for each block, in float64."""

        def visit_block(index: int) -> Result:
            first = index * self.height
            rows = slice(first, min(first + self.height, self.shape[0]))
            return visit(rows, in_float64(self.blocks[index]))

        return self.pool.map(visit_block, range(len(self.blocks)))

    def totals(self, visit: Callable[[slice, Block], list[Floats]]) -> list[Floats]:
        """The sums of the arrays that a sweep returns."""
        results = self.sweep(visit)
        totals = next(results)
        for parts in results:
            totals = list(map(operator.iadd, totals, parts))
            del parts
        return totals

    def row_squares(self) -> Floats:
        """|x_i|^2 for each sample."""
        return np.concatenate(list(self.sweep(lambda _, block: (block * block).sum(axis=1))))


def in_float64(block: Block) -> Block:
    if isinstance(block, np.ndarray):
        return np.asarray(block, np.float64)
    return csr_array((np.asarray(block.data, np.float64), block.indices, block.indptr), block.shape)


def row_dots(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", first, second))


def divide_or_zero(top: Floats | float, bottom: Floats) -> Floats:
    return np.divide(top, bottom, out=np.zeros(np.broadcast(top, bottom).shape), where=bottom > 0)
