"""What every format is presented as: a tree of groups, arrays and sparse matrices."""

import errno
import itertools
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError, MkcfError
from mkcf.io.ids import Texts
from mkcf.io.sources import limits
from mkcf.io.sources.protocol import SparseSource
from mkcf.io.specs import redact

Index: TypeAlias = tuple[slice, ...]  # one slice per axis, with start and stop inside the array
Shape: TypeAlias = tuple[int, ...]
# A chunk's share of a selection: the chunk's position, the part of it, and its place in the result.
Overlap: TypeAlias = tuple[Shape, Index, Index]


@contextmanager
def reading(origin: str) -> Iterator[None]:
    """Name a failure of the system. Blame the file for the rest, as damage raises any exception."""
    try:
        yield
    except (MkcfError, MemoryError, ImportError):  # A library needs address space to load.
        raise
    except Exception as error:
        code = error.errno if isinstance(error, OSError) else None
        if code == errno.ENOMEM:
            raise MemoryError from error
        if code == errno.EFBIG:
            raise MkcfError(
                f"A temporary copy of {origin} outgrew the system's limit on the size of a file. "
                "Raise it with ulimit -f, or point TMPDIR at another disk."
            ) from error
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise MkcfError(
                f"The temporary folder filled up while reading {origin}. "
                "Free some space, or point TMPDIR at a larger disk."
            ) from error
        if code in (errno.EACCES, errno.EMFILE, errno.ENFILE, errno.EIO, errno.EROFS):
            raise MkcfError(f"{origin} cannot be read: {os.strerror(code)}.") from error
        raise damaged(origin, redact(str(error))[:200] or type(error).__name__) from error


def damaged(origin: str, cause: str) -> InputError:
    cause = " ".join(cause.split()).rstrip(".")
    return InputError(
        f"{origin} is damaged, or in a form that mkcf cannot read ({cause}). Copy or save it again."
    )


@dataclass(frozen=True)
class ChunkSurvey:
    """Which of an array's chunks exist. Those that don't read as `fill`."""

    cell: Shape  # the shape of one stored chunk or shard
    present: NDArray[np.bool_]
    name: Callable[[Shape], str]  # of the chunk at a position in `present`
    fill: Any
    stamp: Any = None  # JSON that changes with the array, if the file's own size and time may not


class Array(ABC):
    """An array in a file, with any number of axes."""

    attrs: Mapping[str, Any] = MappingProxyType({})
    is_category = False  # whether its values only name groups, even if they are numbers

    def __init__(self, origin: str, shape: Shape, dtype: np.dtype[Any], chunks: Shape) -> None:
        longest = limits.AXIS if len(shape) > 1 else limits.VECTOR
        for length in shape:
            limits.check(origin, "entries along one axis", length, longest)
        self.origin = origin
        self.shape = shape
        self.dtype = dtype
        self.chunks = tuple(max(1, min(pair)) for pair in zip(chunks, shape, strict=True))
        self.chunk_bytes = math.prod(chunks) * dtype.itemsize  # a chunk may overhang the array
        limits.check(origin, "bytes in one chunk", self.chunk_bytes, limits.CHUNK_BYTES)

    @abstractmethod
    def read(self, index: Index) -> NDArray[Any]: ...

    def read_cost(self, entries: int) -> int:
        """Peak bytes of one `read`."""
        return entries * self.dtype.itemsize

    def survey(self) -> ChunkSurvey | None:
        """Look for damage without reading values. None where no chunk can be missing."""
        return None

    @property
    def dimensions(self) -> Sequence[str | None]:
        """The name of each axis, where the format gives it one."""
        return (None,) * len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return sum(length > 1 for length in self.shape) <= 1

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OSTU"

    def step(self, entries: int) -> int:
        """The length of a vector's `pieces`: whole chunks, near `entries`."""
        chunk = math.prod(self.chunks)
        return min(max(1, entries // chunk) * chunk, max(1, self.size))

    def pieces(self, entries: int) -> Iterator[NDArray[Any]]:
        """A vector from first entry to last, reading each chunk once."""
        step = self.step(entries)
        for start in range(0, self.size, step):
            part = slice(start, min(start + step, self.size))
            with reading(self.origin):
                yield self.read(tuple(part if n > 1 else slice(0, 1) for n in self.shape)).ravel()

    def values(self) -> NDArray[Any]:
        """A whole vector."""
        return next(self.pieces(self.size + math.prod(self.chunks)), np.empty(0, self.dtype))

    def entries(self, at_once: int) -> Iterator[Any]:
        """The entries of a vector that nothing else has checked, as Python's own values."""
        survey = self.survey()
        if survey and self.is_text and not survey.present.all():
            raise damaged(self.origin, "a chunk is missing")
        for piece in self.pieces(at_once):
            yield from piece.tolist()


class Group(ABC):
    """Named members, opened on demand."""

    origin: str
    attrs: Mapping[str, Any] = MappingProxyType({})
    is_matlab = False

    @abstractmethod
    def names(self) -> Iterable[str]: ...

    @abstractmethod
    def get(self, name: str) -> "Node | None": ...

    def sorted_names(self) -> list[str]:
        """In natural order: k2 before k10."""
        names = list(itertools.islice(self.names(), limits.MEMBERS + 1))
        limits.check(self.origin, "or more members", len(names), limits.MEMBERS)
        return sorted(names, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(20), name))

    def array(self, name: str) -> Array:
        """A member that the format requires."""
        found = self.get(name)
        if not isinstance(found, Array):
            raise damaged(self.origin, f"it has no array {name}")
        return found


class Frame(Group):
    """Typed columns, whose `names` come in the file's order."""

    held = 0  # the bytes that it keeps in memory

    @abstractmethod
    def index(self) -> dict[str, str]:
        """The members that its writer marked as the rows' names, each with its title or ""."""


@dataclass(frozen=True)
class Opaque:
    """A member that mkcf cannot use, such as a MATLAB object."""

    origin: str
    kind: str


Node: TypeAlias = Array | Group | SparseSource | Opaque


def inside(origin: str, name: str) -> str:
    return f"{origin}{'/' if '::' in origin else '::'}{name}"


def member(node: Node | None, *path: str) -> Node | None:
    """What lies at `path` below a node, if anything does."""
    for name in path:
        node = node.get(name) if isinstance(node, Group) else None
    return node


def listing(group: Group) -> str:
    """A sentence that names a group's members, if they can be listed."""
    try:
        return f" It holds {first_few(group.sorted_names()) or 'nothing'}."
    except InputError:
        return ""


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + ", ..." * (len(names) > 12)


def as_text(value: object) -> str:
    """A string, whichever way the format stores it."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


class Members(Group):
    """A group given as a function that opens each member."""

    def __init__(self, origin: str, openers: Mapping[str, Callable[[], Node]]) -> None:
        self.origin = origin
        self._openers = openers
        self._groups: dict[str, Group] = {}  # kept, as opening one may mean unpacking it

    def names(self) -> Iterable[str]:
        return self._openers

    def get(self, name: str) -> Node | None:
        if name not in self._openers:
            return None
        found = self._groups.get(name) or self._openers[name]()
        if isinstance(found, Group):
            self._groups[name] = found
        return found


class MemoryArray(Array):
    def __init__(self, origin: str, values: NDArray[Any]) -> None:
        super().__init__(origin, values.shape, values.dtype, line_chunks(values.shape))
        self._values = values

    def read(self, index: Index) -> NDArray[Any]:
        return np.array(self._values[index])  # a copy, so that the caller's array is never changed


class Strings(Array):
    """A vector of text, decoded on demand."""

    def __init__(self, origin: str, count: int, text: Callable[[int], str]) -> None:
        super().__init__(origin, (count,), np.dtype(object), (1,))
        self.text = text

    def read(self, index: Index) -> NDArray[Any]:
        return np.array([self.text(i) for i in range(self.size)[index[0]]], object)


class Names(Strings):
    """A vector of text that is already in memory."""

    def __init__(self, origin: str, texts: Texts) -> None:
        super().__init__(origin, len(texts), texts.__getitem__)
        self.texts = texts


class Decoded(Array):
    """A vector of floats or text, whose values `decode` works out from those of a stored one."""

    def __init__(
        self, origin: str, stored: Array, dtype: type, decode: Callable[[Index], NDArray[Any]]
    ) -> None:
        super().__init__(origin, stored.shape, np.dtype(dtype), stored.chunks)
        self._stored = stored
        self._decode = decode

    def read(self, index: Index) -> NDArray[Any]:
        return self._decode(index)

    def read_cost(self, entries: int) -> int:
        return 2 * self._stored.read_cost(entries) + 8 * entries

    def survey(self) -> ChunkSurvey | None:
        return self._stored.survey()


class Transposed(Array):
    """An array with its axes reversed."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.origin, array.shape[::-1], array.dtype, array.chunks[::-1])
        self._array = array
        self.attrs = array.attrs

    def read(self, index: Index) -> NDArray[Any]:
        return self._array.read(index[::-1]).T

    def read_cost(self, entries: int) -> int:
        return self._array.read_cost(entries)

    @property
    def dimensions(self) -> Sequence[str | None]:
        return self._array.dimensions[::-1]

    def survey(self) -> ChunkSurvey | None:
        own = self._array.survey()
        if not own:
            return None
        return replace(
            own, cell=own.cell[::-1], present=own.present.T, name=lambda at: own.name(at[::-1])
        )


def line_chunks(shape: Shape) -> Shape:
    """The runs in which an unchunked C-order array is best read: its rows."""
    if len(shape) < 2:
        return (1,) * len(shape)
    whole = 2 if len(shape) == 3 and shape[0] == shape[1] > shape[2] else 1  # an (n, n, m) stack
    return (1,) * (len(shape) - whole) + shape[-whole:]


def extent(index: Index) -> Shape:
    return tuple(part.stop - part.start for part in index)


def chunk_grid(origin: str, shape: Shape, cell: Shape) -> Shape:
    grid = tuple(-(-length // side) for length, side in zip(shape, cell, strict=True))
    limits.check(origin, "chunks", math.prod(grid), limits.CHUNKS)
    return grid


def shifted(part: Index, position: Shape, chunks: Shape) -> Index:
    """A part of the chunk at `position`, as a selection of the whole array."""
    axes = zip(part, position, chunks, strict=True)
    return tuple(slice(at * side + s.start, at * side + s.stop) for s, at, side in axes)


def by_chunk(index: Index, chunks: Shape) -> Iterator[Overlap]:
    """The chunks that a selection touches, each with its share of the selection."""
    axes = []
    for part, side in zip(index, chunks, strict=True):
        shares = []
        for at in range(part.start // side, -(-part.stop // side)):
            start = max(part.start, at * side)
            stop = min(part.stop, (at + 1) * side)
            there = slice(start - at * side, stop - at * side)
            shares.append((at, there, slice(start - part.start, stop - part.start)))
        axes.append(shares)
    for combination in itertools.product(*axes):
        position, in_chunk, in_result = zip(*combination, strict=True)
        yield position, in_chunk, in_result
