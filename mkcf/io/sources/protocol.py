"""The one protocol between the formats and the jobs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.io.ids import Groups
from mkcf.options import Role
from mkcf.spans import with_spans
from mkcf.types import Indices

# Which entries of a symmetric matrix count, each for both its samples. "either" is for a list of
# edges, where a pair may stand on either side of the diagonal.
Half: TypeAlias = Literal["upper", "lower", "either"]
Triples: TypeAlias = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # rows, columns, values


class DenseSource(ABC):
    """A stack of matrices, read a tile at a time. A plain matrix is a stack of one layer.

    `shape` and `chunks` are (layers, rows, columns), whatever the order in the file. A tile made
    of whole chunks reads no byte twice.
    """

    is_sparse: Literal[False] = False
    origin: str  # FILE::path, for messages; never holds a credential
    shape: tuple[int, int, int]
    chunks: tuple[int, int, int]
    dtype: np.dtype[Any]
    allows_nan = True  # False makes `row_blocks` refuse it, as in an input without --missing skip

    @property
    def layers(self) -> int:
        return self.shape[0]

    @property
    def stored(self) -> int:
        """How many entries the file holds."""
        return math.prod(self.shape)

    @abstractmethod
    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        """A 3-D tile in the file's dtype, with any strides. Safe to call from several threads."""

    @abstractmethod
    def read_cost(self, entries: int) -> int:
        """Peak bytes of one `read` of so many entries: the tile and the chunks being decoded."""

    def release(self) -> None:  # noqa: B027
        """Free whatever is kept from one `read` for the next."""


class SparseSource(ABC):
    """A sparse matrix, read from first row to last."""

    is_sparse: Literal[True] = True
    layers: Final = 1
    origin: str
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    stored: int  # how many entries the file holds
    allows_nan = True

    @abstractmethod
    def row_blocks(self, entries: int) -> Iterator[csr_array]:
        """Consecutive rows, at most `entries` stored values at a time unless one row has more.

        Indices are checked, sorted and unique, with no stored zeros; values are in native order.
        Only a list of edges keeps its zeros and its repeated pairs.
        """

    def pairs(self, entries: int) -> Iterator[Triples]:
        """The entries of `row_blocks`, in whatever order is quickest."""
        for span, block in with_spans(self.row_blocks(entries)):
            rows = np.arange(span.start, span.stop, dtype=np.int32)
            yield rows.repeat(np.diff(block.indptr)), block.indices, block.data

    @abstractmethod
    def read_cost(self, entries: int) -> int:
        """Peak bytes while `row_blocks(entries)` is consumed."""


Source: TypeAlias = DenseSource | SparseSource


@dataclass(frozen=True)
class Input:
    """One array and what it means."""

    names: tuple[str, ...]  # one per layer, unique among all inputs: ("rbf",) or ("KH.0", "KH.1")
    role: Role
    source: Source
    feature_names: Sequence[str] | None = None
    ids: Sequence[str] | None = None  # of the source's rows
    members: Indices | None = None  # each row's place in the dataset, rising; None if all are here
    batches: Groups | None = None  # of the source's rows
    is_ordered: bool = True  # False if its rows are only in the order in which edges name them
    skips_missing: bool = False  # whether NaN means "not a neighbour", or "not measured"
    # The rest is for kernels and distances alone.
    half: Half | None = None  # Entries outside it may hold anything.
    order: Indices | None = None  # the sample in each row and column, where not 0, 1, 2, ...


def layer_of(source: Source, number: int) -> Source:
    """One matrix of a stack, as a source of its own."""
    if not source.is_sparse and source.layers > 1:
        return _Layer(source, number)
    return source


def transposed(source: DenseSource) -> DenseSource:
    """Each matrix of a stack, with its rows as columns."""
    return _Transposed(source)


class _Transposed(DenseSource):
    def __init__(self, source: DenseSource) -> None:
        self._source = source
        self.origin = source.origin
        self.dtype = source.dtype
        self.shape, self.chunks = ((a, c, b) for a, b, c in (source.shape, source.chunks))

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        return self._source.read(layers, columns, rows).swapaxes(1, 2)

    def read_cost(self, entries: int) -> int:
        return self._source.read_cost(entries)


class _Layer(DenseSource):
    def __init__(self, stack: DenseSource, number: int) -> None:
        self._stack = stack
        self._layers = slice(number, number + 1)
        self.origin = f"{stack.origin} (layer {number})"
        self.dtype = stack.dtype
        self.shape = (1, *stack.shape[1:])
        self.chunks = (1, *stack.chunks[1:])

    def read(self, layers: slice, rows: slice, columns: slice) -> NDArray[Any]:
        return self._stack.read(self._layers, rows, columns)

    def read_cost(self, entries: int) -> int:
        return self._stack.read_cost(entries)
