"""Sample ids: held compactly, joined, and written to tables with one reversible escape."""

import hashlib
import operator
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple, overload
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.binary import PIECE
from mkcf.io.scratch import ScratchFile
from mkcf.memory import MIB
from mkcf.types import Labels, Positions

ABSENT = -1  # the position of an id that is not found
HELD_BYTES = 2 * MIB
MATCHING_BYTES = 56  # for each id, while `locate` runs
REPEATS_BYTES = 32  # for each id, to hold it while `repeats` runs

_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
# What a spreadsheet would run, or a CSV parser unquote. A signed number is neither.
_ACTIVE = re.compile(rf'(?!{_NUMBER}\Z) *[=+\-@"]', re.ASCII)
_SPECIAL = re.compile(r"[\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff]")
_ESCAPED = re.compile(r'\\(u[0-9a-f]{4}|[\\tnr =+\-@"])')
_LETTERS = {"\\": "\\", "\t": "t", "\n": "n", "\r": "r"}
_CHARACTERS = {letter: character for character, letter in _LETTERS.items()}


def escape(text: str) -> str:
    r"""Text as one safe cell of a TSV file: \\, \t, \n, \r, \uXXXX, and \= for a formula."""
    safe = _SPECIAL.sub(lambda m: "\\" + _LETTERS.get(m[0], f"u{ord(m[0]):04x}"), text)
    return "\\" + safe if _ACTIVE.match(text) else safe


def unescape(text: str) -> str:
    """The inverse of `escape`."""
    return _ESCAPED.sub(
        lambda m: chr(int(m[1][1:], 16)) if m[1][0] == "u" else _CHARACTERS.get(m[1], m[1]), text
    )


class Identity(NamedTuple):
    """How far the ids and the order of some samples can be trusted to pair them with others."""

    is_ordered: bool = True  # False if the order is only that in which a list of edges names them
    numbered_rows: int = 0  # if mkcf made the ids from the rows' positions, how many rows it had

    def may_match(self, names: Sequence[str]) -> bool:
        """Whether the ids may be looked up among `names`.

        Row numbers that mkcf made can only be found among the same row numbers, from 0.
        """
        if not self.numbered_rows:
            return True
        if not names or not all(name.isdecimal() and len(name) < 19 for name in names):
            return False
        numbers = np.fromiter(map(int, names), np.int64, len(names))
        counts_from_one = numbers.min() == 1 and numbers.max() == len(numbers)
        return bool(numbers.max() < self.numbered_rows and not counts_from_one)


def no_order(edges: str, other: str) -> InputError:
    return InputError(
        f"{other} has no ids, and the samples of {edges} come from a list of edges, which gives "
        "them no order to pair them by. Save it with ids, or build with --ids in its order."
    )


class Groups(NamedTuple):
    """A division of the samples, such as into batches."""

    codes: Labels  # for each sample
    names: Sequence[str]  # for each code


class Texts(Sequence[str]):
    """A list of strings that takes 8 bytes for each, and at most HELD_BYTES for all their text.

    Earlier text waits in a scratch file, so long ids cannot break the memory budget.
    """

    _file: ScratchFile | None = None
    _filed = 0  # how many bytes come before `_bytes`

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._bytes = bytearray()
        self._ends = array("q", [0])
        self.extend(texts)

    def extend(self, texts: Iterable[str]) -> None:
        for text in texts:
            if len(self._bytes) > HELD_BYTES:
                self._file = self._file or ScratchFile()
                self._filed = self._file.write(np.frombuffer(self._bytes, np.uint8), self._filed)
                self._bytes = bytearray()
            self._bytes += text.encode("utf-8", "surrogatepass")
            self._ends.append(self._filed + len(self._bytes))

    @property
    def nbytes(self) -> int:
        """The most memory that it has taken."""
        return max(len(self._bytes), min(self._filed, HELD_BYTES)) + 8 * len(self._ends)

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            first, last, step = index.indices(len(self))
            if step == 1:
                return list(self._between(self._ends[first : last + 1]))
            return [self[i] for i in range(first, last, step)]
        i = range(len(self))[index]
        return self._read(self._ends[i], self._ends[i + 1]).decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return self._between(self._ends)

    def _between(self, ends: Sequence[int]) -> Iterator[str]:
        piece = b""
        first = last = 0
        for start, end in pairwise(ends):
            if end > last:
                piece = self._read(start, min(max(end, start + PIECE), ends[-1]))
                first = start
                last = start + len(piece)
            yield piece[start - first : end - first].decode("utf-8", "surrogatepass")

    def _read(self, start: int, end: int) -> bytes:
        """Those bytes, or as many as lie in one place. No text lies partly in the file."""
        if self._file and start < self._filed:
            return self._file.read(start, min(end, self._filed) - start).tobytes()
        return bytes(self._bytes[start - self._filed : end - self._filed])

    def __reduce__(self) -> tuple[type["Texts"], tuple[list[str]]]:
        return Texts, (list(self),)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))


def as_written(names: Sequence[str], known: Sequence[str]) -> Texts:
    """The names, without the escapes of mkcf's own tables where `known` lacks them as they are."""
    is_known = locate(names, known) != ABSENT
    pairs = zip(names, is_known, strict=True)
    return Texts(name if found else unescape(name) for name, found in pairs)


def numbered(count: int) -> Texts:
    """The names of samples or features that have none: their positions, from 0."""
    return Texts(map(str, range(count)))


def hashes(ids: Sequence[str]) -> NDArray[np.int64]:
    """64-bit hashes, by which many ids are compared without a Python object for each.

    Ids match in any Unicode normal form: an accent may follow its letter, as in the file names of
    macOS, and a space may be a no-break one.
    """
    return np.fromiter(map(hash, map(partial(normalize, "NFKC"), ids)), np.int64, len(ids))


def digest(items: Iterable[object]) -> str:
    """The SHA-256 of a text with one item a line."""
    state = hashlib.sha256()
    lines = map("{}\n".format, items)
    for text in iter(lambda: "".join(islice(lines, 64)), ""):
        state.update(text.encode(errors="surrogatepass"))
    return state.hexdigest()


def repeats(ids: Sequence[str]) -> Positions:
    """The positions of the ids that also occur earlier."""
    keys = hashes(ids)
    order = np.argsort(keys, kind="stable")
    keys.sort()
    repeated: Positions = np.sort(order[1:][keys[1:] == keys[:-1]])
    return repeated


def locate(wanted: Sequence[str], among: Sequence[str]) -> Positions:
    """The position in `among` of each wanted id: its first, or ABSENT.

    This is the one join by id, for inputs, `evaluate`, `predict` and `export`.
    """
    if not len(among):
        return np.full(len(wanted), ABSENT)
    keys, firsts = np.unique(hashes(among), return_index=True)
    sought = hashes(wanted)
    places = np.searchsorted(keys, sought).clip(max=len(keys) - 1)
    return np.where(keys[places] == sought, firsts[places], ABSENT)
