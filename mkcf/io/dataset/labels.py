"""Labels, from mkcf's own table, any other table, or a vector in any container."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mkcf.errors import InputError
from mkcf.io.dataset.contents import walk
from mkcf.io.dataset.conventions import find_ids
from mkcf.io.dataset.detect import File, open_file
from mkcf.io.dataset.watch import Watch
from mkcf.io.formats import anndata
from mkcf.io.formats.text.columns import LABEL_NAME
from mkcf.io.formats.text.delimited import MISSING, is_number
from mkcf.io.formats.text.lines import Text
from mkcf.io.formats.text.table import TOTAL_NAME, Table
from mkcf.io.ids import Texts, unescape
from mkcf.io.sources.sparse import native
from mkcf.io.sources.tree import Array, Group, as_text, listing, reading
from mkcf.io.specs import redact, split
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.types import Mask

_OWN_HEADER = ["id", "cluster", "confidence"]
_PLAIN_NUMBER = re.compile(r"(?ai)[-+]?(0|[1-9]\d*)([.,]\d+)?(e[-+]\d+)?")  # 007 is text


@dataclass(frozen=True)
class Labelling:
    """A label for each row, with the rows' ids if the file has any."""

    origin: str
    ids: Sequence[str] | None
    values: NDArray[Any]  # numbers or str; arbitrary where missing
    missing: Mask
    notes: tuple[str, ...]

    @property
    def memory(self) -> int:
        """The bytes that it holds."""
        names = set(self.values) if self.values.dtype == object else ()
        ids = self.ids.nbytes if isinstance(self.ids, Texts) else 0
        return ids + self.values.nbytes + self.missing.nbytes + sum(map(sys.getsizeof, names))


def read_labels(
    spec: str | os.PathLike[str], options: ReadOptions, column: str | None = None
) -> Labelling:
    """`column` picks a column of a table or a data frame, or a member of a group."""
    location, path = split(os.fspath(spec))
    with Watch(spec).unchanged(), ExitStack() as stack, reading(redact(location)):
        file = open_file(location, options.encoding, stack)
        if isinstance(file.root, Text) and not path:
            return _from_table(Table(file.root, options, Budget()), options, column)
        return _from_container(file, path, column)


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


def _from_table(table: Table, options: ReadOptions, stated: str | None) -> Labelling:
    if not table.header and len(table.cells(0)) == 1 and all(table.numeric) and stated is None:
        ((_, row),) = table.rows()
        note = f"{table.origin}: {len(row)} labels in one row"
        return Labelling(table.origin, None, _typed(row), np.zeros(len(row), bool), (note,))
    candidates, id_column = table.named(LABEL_NAME) or table.columns, table.id_column
    if len(table.columns) == 2 and id_column is None and options.id_column is None:
        first, second = table.columns
        if table.is_distinct(first) and not table.is_distinct(second):  # ids that are numbers
            candidates, id_column = [second], first
            table.id_column = first
    if stated is not None:
        candidates = [table.find(stated, "--column")]
    if len(candidates) != 1:
        raise InputError(
            f"{table.origin} has no one column that is plainly the labels. Pick one of "
            f"{table.names(range(table.width))} with --column."
        )
    (column,), is_own = candidates, table.header == _OWN_HEADER
    ids, cells = Texts(), []
    for _, row in table.rows():
        cells.append(sys.intern(row[column].strip()))
        if id_column is not None and id_column != column:
            ids.append(unescape(row[id_column]) if is_own else row[id_column].strip())
    notes = []
    if ids and not is_own and TOTAL_NAME.fullmatch(ids[-1]) and cells[-1] not in cells[:-1]:
        notes.append(f"{table.origin}: left out the last row, {ids[-1]}")
        ids, cells = Texts(itertools.islice(ids, len(ids) - 1)), cells[:-1]
    words = [cell for cell in cells if cell not in MISSING and not is_number(cell)]
    if len(words) == 1 and table.numeric[column]:
        raise InputError(
            f"{table.origin}: every label in column {table.name(column)} is a number except "
            f"{words[0]!r:.60}. Correct or remove that row or, if it is the header, give --header."
        )
    note = f"{len(cells)} labels in column {table.name(column)} ({table.interpretation()})"
    missing = np.fromiter((cell in MISSING for cell in cells), bool, len(cells))
    notes.insert(0, f"{table.origin}: {note}")
    return Labelling(table.origin, ids if any(ids) else None, _typed(cells), missing, tuple(notes))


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
    return np.array([sys.intern(as_text(cell)) for cell in cells], object)


def _from_container(file: File, path: str, column: str | None) -> Labelling:
    trail = file.trail(path)
    if isinstance(group := trail[-1], Group) and not (group.get("codes") or group.get("mask")):
        frame = "obs/" if _has_obs(group) else ""
        trail = file.trail(path := f"{path}/{frame}{column or _only_vector(group)}")
    node = trail[-1]
    values, missing = anndata.column(node, trail[-2] if len(trail) > 1 else None)
    if values.dtype.kind in "OSTU":
        values = _strings(values)
        missing |= values == ""
    elif values.dtype.kind in "biuf":
        missing |= np.isnan(values)
        values = values.astype(native(values.dtype))
    else:
        raise InputError(f"{node.origin} holds {values.dtype} values, which are not labels.")
    if not len(values):
        raise InputError(f"{node.origin} is empty.")
    ids, note = None, f"{node.origin}: {len(values)} labels"
    if (names := find_ids(trail)) and names.size == len(values):
        ids, note = Texts(map(as_text, names.whole())), f"{note}, with ids from {names.origin}"
    return Labelling(node.origin, ids, values, missing, (note,))


def _has_obs(group: Group) -> bool:
    return anndata.is_anndata(group) or anndata.is_mudata(group)


def _only_vector(group: Group) -> str:
    if _has_obs(group) or anndata.index(group):
        frame = group.get("obs") or group
        names = listing(frame) if isinstance(frame, Group) else ""
    else:
        vectors = [
            path
            for path, node in walk(group)
            if isinstance(node, Array) and node.is_vector and node.size > 1 and path != "ids"
        ]
        if len(vectors) == 1:
            return vectors[0]
        frame, names = group, listing(group)
    raise InputError(f"Pick the labels in {frame.origin} with FILE::path or --column.{names}")
