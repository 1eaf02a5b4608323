"""The lists and vectors that `--keep-samples`, `--keep-features` and `--batch` name."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.dataset.detect import open_file
from mkcf.io.dataset.labels import Labelling, read_labels
from mkcf.io.formats.text.lines import Text
from mkcf.io.formats.text.table import Table
from mkcf.io.ids import Texts
from mkcf.io.sources.tree import reading
from mkcf.io.specs import redact, split
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.types import Mask

_BOOLEAN_LINE = re.compile(r'(?i)(.*[,;\t])?"?(true|false|[01](\.0+(e\+00)?)?)"?')


@dataclass(frozen=True)
class Vector:
    """Values for samples or features, by name or else by position. A plain list has no values."""

    origin: str
    names: Sequence[str] | None
    values: NDArray[Any] | None
    missing: Mask | None = None

    def digest(self) -> str:
        """A hash of the content, which is the same from a file and from a pipe."""
        digest = hashlib.sha256()
        vectors = (self.names, self.values, self.missing)
        for item in chain.from_iterable(vector for vector in vectors if vector is not None):
            digest.update(f"{item}\n".encode(errors="surrogatepass"))
        return digest.hexdigest()


def read_choice(spec: str, flag: str, encoding: str) -> Vector:
    """A list of names, or a vector of booleans in which a missing value counts as false."""
    vector = _read(spec, flag, encoding, may_be_list=True)
    if (values := vector.values) is None:
        return vector
    assert vector.missing is not None
    given = values[~vector.missing]
    words = {str(value).lower().removesuffix(".0") for value in set(given.tolist())}
    if words <= {"true", "false"} or (words <= {"0", "1"} and len(values) > 2):
        true = [value for value in set(given.tolist()) if str(value).lower()[0] in "t1"]
        return Vector(vector.origin, vector.names, np.isin(values, true) & ~vector.missing)
    if vector.names is not None or values.dtype.kind == "f":
        raise InputError(
            f"{flag} takes a list of names or a vector of booleans, but {vector.origin} has values "
            f"such as {max(words)!r:.60}. Save the names that you want, one a line."
        )
    return Vector(vector.origin, Texts(map(str, given)), None)


def read_vector(spec: str, flag: str, encoding: str) -> Vector:
    """A value for each sample, as `--batch` and `--captions` take."""
    return _read(spec, flag, encoding, may_be_list=False)


def _read(spec: str, flag: str, encoding: str, may_be_list: bool) -> Vector:
    location, path = split(spec)
    with ExitStack() as stack, reading(redact(location)):
        root = open_file(location, encoding, stack).root
        if not isinstance(root, Text):
            found = read_labels(spec, ReadOptions(encoding=encoding))
            return Vector(found.origin, found.ids, found.values, found.missing)
        if may_be_list and not path and not _are_booleans(root):
            return Vector(root.origin, Texts(root.names()), None)
        found = _column(root, path, flag)
        return Vector(root.origin, found.ids, found.values, found.missing)


def _are_booleans(text: Text) -> bool:
    """Two lines could be the samples 0 and 1. Above more, the first line may be a header."""
    lines = Texts(filter(None, map(str.strip, text.lines())))
    below_header = islice(lines, int(len(lines) > 3), None)
    return len(lines) > 2 and all(map(_BOOLEAN_LINE.fullmatch, below_header))


def _column(text: Text, name: str, flag: str) -> Labelling:
    """A table's only column beside its ids, or the one that FILE::name picks."""
    options = ReadOptions(encoding=text.encoding, header=True)
    with suppress(InputError):  # a first row that is like no other is the header
        Table(text, ReadOptions(encoding=text.encoding), Budget())
        options = ReadOptions(encoding=text.encoding)
    table = Table(text, options, Budget())
    if name:
        table.find(name, flag)
    elif len(table.columns) > 1 and (table.header or table.width > 2):
        raise InputError(
            f"{text.origin} has the columns {table.names(table.columns)}. "
            f"Pick one with {flag} {text.origin}::COLUMN."
        )
    return read_labels(text.path, options, name or None)
