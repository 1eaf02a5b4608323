"""A value for each sample, from any table or container: labels, batches, a choice, or ids."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mkcf.errors import InputError
from mkcf.io.dataset.conventions import find_ids
from mkcf.io.dataset.files import File, Watch, open_file
from mkcf.io.formats import anndata
from mkcf.io.formats.contents import IdList, walk
from mkcf.io.formats.frames import FrameTable
from mkcf.io.formats.pairs import PLINK_NAME, read_plink_ids
from mkcf.io.formats.table import ID_NAME, TOTAL_NAME, Roles, Table
from mkcf.io.formats.text import MISSING, Head, Text, is_number
from mkcf.io.formats.text_table import HeaderInDoubt, TextTable
from mkcf.io.ids import MATCHING_BYTES, Identity, Texts, digest, escape, unescape
from mkcf.io.sources.dense import Encoding
from mkcf.io.sources.sparse import native
from mkcf.io.sources.tree import Array, Frame, Group, as_text, listing, reading
from mkcf.io.specs import redact, split
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.types import Mask

_OWN_HEADER = re.compile(r"id\t(cluster\tconfidence|k\d+(\tk\d+)*)")  # labels.tsv and levels.tsv
_PLAIN_NUMBER = re.compile(r"(?ai)[-+]?(0|[1-9]\d*)([.,]\d+)?(e[-+]\d+)?")  # 007 is text
_BOOLEAN_LINE = re.compile(r'(?i)(.*[,;\t])?"?(true|false|[01](\.0+(e\+00)?)?)"?')
_ROW_BYTES = 40  # a value in two forms, whether it is missing, and its id
_PIECE = 2**13


class _Flag(NamedTuple):
    """The flag that asks for a column."""

    name: str
    obeys_header: bool = False  # whether --header applies to its table
    wants_labels: bool = False  # so that a column named like labels is meant


@dataclass(frozen=True)
class Labelling:
    """A label for each row, with the rows' ids if the file has any."""

    origin: str
    ids: Sequence[str] | None
    values: NDArray[Any]  # numbers or str; arbitrary where missing
    missing: Mask
    notes: tuple[str, ...] = ()
    identity: Identity = field(default_factory=Identity)

    @property
    def memory(self) -> int:
        """The bytes that it holds."""
        names = set(self.values) if self.values.dtype == object else ()
        ids = self.ids.nbytes if isinstance(self.ids, Texts) else 0
        return ids + self.values.nbytes + self.missing.nbytes + sum(map(sys.getsizeof, names))


@dataclass(frozen=True)
class Vector:
    """Values for samples or features, by name or else by position. A plain list has no values."""

    origin: str
    names: Sequence[str] | None
    values: NDArray[Any] | None
    missing: Mask | None = None

    @property
    def memory(self) -> int:
        """The bytes that it holds, but for the text of its values."""
        return sum(getattr(part, "nbytes", 0) for part in (self.names, self.values, self.missing))

    def digest(self) -> str:
        """A hash of the content, which is the same from a file and from a pipe."""
        parts = (part for part in (self.names, self.values, self.missing) if part is not None)
        return digest(chain.from_iterable(parts))


@contextmanager
def _opened(spec: str | os.PathLike[str], encoding: str) -> Iterator[tuple[File, str]]:
    """The file of FILE::path, which must not change while it is read, and the path."""
    location, path = split(os.fspath(spec))
    with Watch(spec).unchanged(), ExitStack() as stack, reading(redact(location)):
        yield open_file(location, encoding, stack), path


def read_labels(
    spec: str | os.PathLike[str], options: ReadOptions, column: str | None = None
) -> Labelling:
    """`column`, or FILE::column, picks a column of a table or a member of a group."""
    with _opened(spec, options.encoding) as (file, path):
        flag = _Flag("--column", obeys_header=True, wants_labels=True)
        return _labels_in(file, path, column, options, flag, Budget())


def read_vector(
    spec: str, flag: str, encoding: str, budget: Budget, may_be_list: bool = False
) -> Vector:
    """The vector that a flag names: in a table, the only column beside the ids, or FILE::column."""
    with _opened(spec, encoding) as (file, path):
        root = file.root
        if isinstance(root, Text) and may_be_list and not path:
            budget.grant(f"Reading {root.origin}", 8 * root.most_lines())
            if not _are_booleans(root):
                return Vector(root.origin, Texts(root.names()), None)
        found = _labels_in(file, path, None, ReadOptions(encoding=encoding), _Flag(flag), budget)
    return Vector(found.origin, found.ids, found.values, found.missing)


def read_captions(spec: str, options: ReadOptions, budget: Budget) -> tuple[Labelling, Texts]:
    """A text for each row, in little memory. The labelling has the ids, and numbers the rows."""
    texts, flag = Texts(), _Flag("--captions", obeys_header=True)
    with _opened(spec, options.encoding) as (file, path):
        if isinstance(file.root, Text | Frame):
            table = _open_table(file.root, options, path, flag, budget)
            ids = _read_column(table, options, path, flag, texts.extend)[2]
        else:
            vector, ids = _find_vector(file, path, None, budget)
            texts.extend(map(as_text, vector.entries(_PIECE)))
    return Labelling(redact(spec), ids, np.arange(len(texts)), np.zeros(len(texts), bool)), texts


def read_choice(spec: str, flag: str, encoding: str, budget: Budget) -> Vector:
    """A list of names, or a vector of booleans in which a missing value counts as false."""
    vector = read_vector(spec, flag, encoding, budget, may_be_list=True)
    values = vector.values
    if values is None or vector.missing is None:
        return vector
    given = values[~vector.missing]
    distinct = list(dict.fromkeys(given) if given.dtype == object else np.unique(given))[:9]
    words = {str(value).lower().removesuffix(".0") for value in distinct}
    if words <= {"true", "false"} or (words <= {"0", "1"} and len(values) > 2):
        true = [value for value in distinct if str(value).lower()[0] in "t1"]
        return Vector(vector.origin, vector.names, np.isin(values, true) & ~vector.missing)
    if vector.names is not None or values.dtype.kind == "f":
        raise InputError(
            f"{flag} takes a list of names or a vector of booleans, but {vector.origin} has values "
            f"such as {max(words)!r:.60}. Save the names that you want, one a line."
        )
    return Vector(vector.origin, Texts(map(str, given)), None)


def _are_booleans(text: Text) -> bool:
    """Two lines could be the samples 0 and 1. Above more, the first line may be a header."""
    lines = filter(None, map(str.strip, text.lines()))
    first = list(islice(lines, 4))
    below_header = chain(first[len(first) > 3 :], lines)
    return len(first) > 2 and all(map(_BOOLEAN_LINE.fullmatch, below_header))


def labels_from_values(values: ArrayLike, origin: str) -> Labelling:
    """Labels that are already in memory. None, NaN, pandas' NA and "" mean no label."""
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim == 0 or array.size != max(array.shape) or not array.size:
        raise InputError(f"Give {origin} as one label for each sample, not of shape {array.shape}.")
    array = array.ravel()
    if array.dtype.kind in "biuf":
        return Labelling(origin, None, array, np.isnan(array), ())
    missing = [cell is None or str(cell) in ("", "nan", "<NA>") for cell in array]
    return Labelling(origin, None, _strings(array), np.array(missing), ())


def _labels_in(
    file: File, path: str, column: str | None, options: ReadOptions, flag: _Flag, budget: Budget
) -> Labelling:
    if not isinstance(file.root, Text | Frame):
        return _from_container(file, path, column, budget)
    table = _open_table(file.root, options, column or path, flag, budget)
    return _from_table(table, options, column or path, flag)


def _open_table(
    source: Text | Frame, options: ReadOptions, column: str, flag: _Flag, budget: Budget
) -> Table:
    """A first row that names the `column` to be read is a header."""
    if isinstance(source, Frame):
        return FrameTable(source, budget)
    head = Head(source, options.delimiter, budget)
    try:
        return TextTable(head, options)
    except HeaderInDoubt:
        # Where --header cannot settle it, a wrong guess shows in the count of rows.
        if flag.obeys_header and (not column or is_number(column.removeprefix("#"))):
            raise
        return TextTable(head, replace(options, header=True))


def _read_column(
    table: Table,
    options: ReadOptions,
    stated: str,
    flag: _Flag,
    keep: Callable[[Iterable[str]], None],
) -> tuple[int, Roles, Texts | None]:
    """Give `keep` the cells of the column that `flag` means. Returns that column, and the ids."""
    picked = table.find(stated, flag.name) if stated else None
    roles = Roles(table, options, picked)
    column = roles.labels(picked, flag.name, by_name=flag.wants_labels)
    is_own = _is_own(table)
    ids = Texts()
    count = 0
    for rows in table.blocks([column] if roles.ids in (None, column) else [column, roles.ids or 0]):
        count += len(rows.places)
        table.require_room(count, _ROW_BYTES)
        keep(map(str.strip, rows.texts[0]))
        ids.extend(map(unescape if is_own else str.strip, chain(*rows.texts[1:])))
    return column, roles, ids if any(ids) else None


def _from_table(table: Table, options: ReadOptions, stated: str, flag: _Flag) -> Labelling:
    everything = range(table.width)
    is_one_row = not table.header and len(table.cells(0)) == 1
    if is_one_row and not stated and all(table.kind(i) == "number" for i in everything):
        row = [table.cells(i)[0] for i in everything]
        note = f"{table.origin}: {len(row)} labels in one row"
        return Labelling(table.origin, None, _typed(row), np.zeros(len(row), bool), (note,))
    cells: list[str] = []
    column, roles, ids = _read_column(
        table, options, stated, flag, lambda some: cells.extend(map(sys.intern, some))
    )
    notes = []
    if ids and not _is_own(table) and TOTAL_NAME.fullmatch(ids[-1]) and cells.count(cells[-1]) == 1:
        notes.append(f"{table.origin}: left out the last row, {ids[-1]}")
        cells.pop()
        ids = Texts(islice(ids, len(cells)))
    words = [cell for cell in set(cells) - MISSING if not is_number(cell)]
    if len(words) == 1 and table.kind(column) == "number" and cells.count(words[0]) == 1:
        raise InputError(
            f"{table.origin}: every label in column {table.name(column)} is a number except "
            f"{words[0]!r:.60}. Correct or remove that row or, if it is the header, give --header."
        )
    note = f"{len(cells)} labels in column {table.name(column)} ({roles.description()})"
    missing = np.fromiter(map(MISSING.__contains__, cells), bool, len(cells))
    notes.insert(0, f"{table.origin}: {note}")
    return Labelling(table.origin, ids, _typed(cells), missing, tuple(notes))


def _is_own(table: Table) -> bool:
    return _OWN_HEADER.fullmatch("\t".join(table.header or ())[:999]) is not None


def _typed(cells: Sequence[str]) -> NDArray[Any]:
    """Integers if every label is one, written as 3 or 3.0 or 3e+00; otherwise text."""
    distinct = set(cells) - MISSING
    if all(map(_PLAIN_NUMBER.fullmatch, distinct)):
        numbers = {cell: float(cell.replace(",", ".")) for cell in distinct}
        if all(number.is_integer() and abs(number) < 2**53 for number in numbers.values()):
            return np.fromiter((numbers.get(cell, -1) for cell in cells), np.int64, len(cells))
    return _strings(cells)


def _strings(cells: Iterable[object]) -> NDArray[Any]:
    """Equal labels share one str. NumPy's own text would pad each to the longest."""
    return np.fromiter((sys.intern(as_text(cell)) for cell in cells), object)


def _find_vector(
    file: File, path: str, column: str | None, budget: Budget
) -> tuple[Array, Texts | None]:
    """A vector in a container, with room to read it, and its ids."""
    trail = file.trail(path)
    group = trail[-1]
    if isinstance(group, Group) and not (group.get("codes") or group.get("mask")):
        frame = "obs/" if _has_obs(group) else ""
        trail = file.trail(f"{path}/{frame}{_member_named(group, column)}")
    vector = anndata.vector(trail[-1], trail[-2] if len(trail) > 1 else None)
    origin = vector.origin
    if not vector.size:
        raise InputError(f"{origin} is empty.")
    names = find_ids(trail)
    names = names if names and names.size == vector.size else None
    decoding = max(one.read_cost(one.step(_PIECE)) for one in (vector, names or vector))
    row_bytes = _ROW_BYTES if names or vector.is_text else 2 * vector.dtype.itemsize + 3
    budget.grant(f"Reading {origin}", decoding + row_bytes * vector.size)
    return vector, Texts(map(as_text, names.entries(_PIECE))) if names else None


def _from_container(file: File, path: str, column: str | None, budget: Budget) -> Labelling:
    vector, ids = _find_vector(file, path, column, budget)
    origin = vector.origin
    if vector.is_text:
        values = _strings(vector.entries(_PIECE))
        missing = values == ""
    elif vector.is_numeric:
        encoding = Encoding(vector)
        values = vector.values().view(encoding.dtype)
        missing = encoding.is_missing(values) | np.isnan(values)
        values = values.astype(native(values.dtype), copy=False)
    else:
        raise InputError(f"{origin} holds {vector.dtype} values, which are not labels.")
    note = f"{origin}: {len(values)} labels" + ", with ids" * bool(ids)
    return Labelling(origin, ids, values, missing, (note,))


def _has_obs(group: Group) -> bool:
    return anndata.is_anndata(group) or anndata.is_mudata(group)


def _member_named(group: Group, column: str | None) -> str:
    """The `column` of a group or its `obs`, in any letter case, or else its only vector."""
    frame = group.get("obs") if _has_obs(group) else group
    frame = frame if isinstance(frame, Group) else group
    if column is not None:
        alike = () if frame.get(column) else frame.sorted_names()
        return next((name for name in alike if name.casefold() == column.casefold()), column)
    if not anndata.index(frame):
        arrays = ((path, node) for path, node in walk(group) if isinstance(node, Array))
        vectors = [p for p, node in arrays if node.is_vector and node.size > 1 and p != "ids"]
        if len(vectors) == 1:
            return vectors[0]
    raise InputError(
        f"Pick the labels in {frame.origin} with FILE::path or --column.{listing(frame)}"
    )


def read_ids(location: str, encoding: str, stack: ExitStack, budget: Budget) -> IdList:
    """One id a line, one of PLINK's id files, or the ids.txt of an export."""
    text = open_file(location, encoding, stack).root
    if not isinstance(text, Text):
        raise InputError(f"--ids {text.origin} is not text. Give a file with one id a line.")
    budget.grant(f"Reading {text.origin}", (MATCHING_BYTES + 8) * text.most_lines())
    if PLINK_NAME.fullmatch(location):
        return read_plink_ids(text)
    if Path(location).name == "ids.txt" and Path(location).with_name("export.json").is_file():
        return IdList(text.origin, Texts(unescape(line[:-1]) for line in text.lines()))
    ids = Texts(text.names())
    if not ids:
        raise InputError(f"--ids {text.origin} is empty. Give a file with one id a line.")
    if any("\\" in name for name in ids) and all(map(_is_as_we_write_it, ids)):
        ids = Texts(map(unescape, ids))
    # R calls a column without a name x or V1, and pandas calls it 0.
    is_named = ID_NAME.fullmatch(ids[0][:99]) or ids[0] in ("x", "V1")
    is_numbered = ids[0] == "0" and not any(map(str.isdecimal, islice(ids, 1, 9)))
    return IdList(text.origin, ids, bool(is_named or is_numbered))


def _is_as_we_write_it(name: str) -> bool:
    r"""A tab or a line break would sooner be the start of a Windows path, as in C:\new."""
    plain = unescape(name)
    return escape(plain) == name and plain.isprintable()
