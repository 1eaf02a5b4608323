"""From one input that a user names to the arrays that it holds, each with its ids."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.conventions import find_contents
from mkcf.io.dataset.files import File, open_file
from mkcf.io.dataset.labels import read_ids
from mkcf.io.dataset.meaning import (
    Meaning,
    can_be_read,
    doubt_chunks,
    doubt_pairs,
    require_entries,
    require_kernel,
    safe_name,
)
from mkcf.io.formats import anndata
from mkcf.io.formats.contents import Contents, FoundMatrix, IdList
from mkcf.io.formats.edges import read_edges
from mkcf.io.formats.frames import FrameTable
from mkcf.io.formats.numpy import open_memory
from mkcf.io.formats.pairs import find_form, read_pairs, read_plink
from mkcf.io.formats.table import Table, read_features
from mkcf.io.formats.text import Head, Text
from mkcf.io.formats.text_table import TextTable
from mkcf.io.ids import MATCHING_BYTES, REPEATS_BYTES, Texts, digest, locate, repeats
from mkcf.io.sources.dense import Condensed, Dense
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.selection import select
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Array, Frame, Group, Names, as_text, first_few, reading
from mkcf.io.specs import Spec, redact, split, stem
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.progress import Reporter

_TEXT_OBJECT = 128  # bytes for a short string while it is a Python object
# The options that only some inputs heed, and which those are.
_HEEDED_BY = {
    "delimiter": "a text table",
    "header": "a text table",
    "encoding": "text",
    "id_column": "a table",
    "drop_columns": "a table",
    "value_column": "read with --layout edges",
    "transpose": "a table or a plain array of features",
}


@dataclass(frozen=True)
class Reading:
    """What one input gave."""

    stem: str  # of the file's name
    inputs: list[Input]
    stamp: dict[str, Any]  # its share of the fingerprint


class Reader(Reporter):
    """Opens inputs one at a time. It keeps what the user should be told, and counts its memory.

    With `columns`, the arrays are blocks between new samples and so many old ones.
    """

    def __init__(
        self, options: ReadOptions, budget: Budget, stack: ExitStack, columns: int | None = None
    ) -> None:
        self._options = options
        self._budget = budget
        self._stack = stack
        self._columns = columns
        self.files: list[File] = []
        self.side_files: list[str] = []  # that were read without being named
        self.surveyed: list[tuple[Array, Any]] = []  # arrays, with the stamps of their chunks
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.held = 0  # bytes that stay in memory while the inputs are open
        self.ids_await_stack = False  # whether --ids lists more samples than one input has
        self._heeded: set[str] = set()  # the options that have had an effect

    def note(self, message: str) -> None:
        self.notes.append(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    @property
    def remaining(self) -> Budget:
        return self._budget.less(self.held)

    def read(self, spec: Spec, number: int) -> Reading:
        """`number` is the input's place among those given, which names an array in memory."""
        name = os.fspath(spec) if isinstance(spec, str | os.PathLike) else None
        location, path = (f"X{number or ''}", "") if name is None else split(name)
        with reading(redact(location)):
            if name is None:
                node, content = open_memory(spec, location)
                file = File("array", node, {"sha256": content})
            else:
                file = open_file(location, self._options.encoding, self._stack)
            self.files.append(file)
            contents = self._contents(file, path)
            if self._options.transpose:
                contents = self._transposed(contents, file)
            inputs = []
            arrays = []
            ids_stamp = None
            ids_read: dict[Array | None, tuple[Texts | None, Any]] = {}
            for matrix in contents.matrices:
                one, stamp = self._input(matrix, stem(location), contents, file)
                vector = matrix.ids or contents.ids
                if vector not in ids_read:
                    ids_read[vector] = self._ids(vector, one)
                ids, ids_stamp = ids_read[vector]
                inputs.append(replace(one, ids=ids, is_ordered=contents.is_ordered))
                arrays.append(stamp | ({"ids": ids_stamp} if matrix.ids and ids_stamp else {}))
        if contents.unused:
            self.note(f"{file.root.origin}: not used as data: {first_few(contents.unused)}")
        stamp = file.stamp | {"inside": path, "arrays": arrays, "ids": ids_stamp}
        return Reading(safe_name(stem(location)), inputs, stamp)

    def check_options(self) -> None:
        """Once all inputs are read, tell of the options that none of them heeded."""
        options = self._options
        defaults = ReadOptions()
        if options.layout and "layout" not in self._heeded:
            forms = {"condensed": "a vector", "edges": "a table"}
            form = forms.get(options.layout, "a square or a vector")
            raise InputError(
                f"--layout {options.layout} is for {form} of pairs, and no input is read as one. "
                "Leave it out, or pick the array with FILE::path."
            )
        for name, kind in _HEEDED_BY.items():
            value = getattr(options, name)
            if value != getattr(defaults, name) and name not in self._heeded:
                flag = "--" + "no-" * (value is False) + name.replace("_", "-")
                self.warn(f"{flag} has no effect: no input is {kind}.")

    def _contents(self, file: File, path: str) -> Contents:
        options = self._options
        root = file.root
        if path or not (isinstance(root, Text) or file.format == "PLINK"):
            contents = self._container(file, path)
        else:
            text = root if isinstance(root, Text) else None
            found = read_plink(root.origin, text, options, self._stated_ids, self.remaining)
            self._heeded |= {"encoding"} if found else {"encoding", "delimiter", "header"}
            contents = found or self._table(root, "")
        self.side_files += [contents.ids.origin] if contents.ids and contents.has_id_file else []
        self.warnings += contents.warnings
        return contents

    def _container(self, file: File, path: str) -> Contents:
        trail = file.trail(path)
        root = trail[0]
        picked = trail[-1]
        if isinstance(root, Frame):
            contents = self._table(root, path)
            self.held += root.held
            return contents
        index = anndata.index(picked)
        if not isinstance(picked, Group) or not index:
            may_turn = self._columns is None and not self._options.transpose
            return find_contents(trail, path, may_turn, self._options)
        contents = self._table(anndata.DataFrame(picked), "")
        found = replace(contents.matrices[0], name=path.rpartition("/")[2])
        if found.is_pairs or "uns" in path.split("/") or self._options.id_column:
            return replace(contents, matrices=[found])
        # The rows of any other frame are the file's cells or genes, whatever its columns hold.
        found = replace(found, is_features=True)
        return replace(contents, matrices=[found], ids=index, convention="AnnData")

    def _table(self, source: Any, picked: str) -> Contents:
        """A block, between new samples and old ones, is never a square or a triangle."""
        options = self._options
        is_block = self._columns is not None
        is_edges = options.layout == "edges"
        stated_ids = self._stated_ids
        self._heeded |= {"id_column", "drop_columns"}
        if isinstance(source, Frame):
            table: Table = FrameTable(source, self.remaining)
        else:
            head = Head(source, options.delimiter, self.remaining, has_pairs=is_edges)
            form = None if is_block or is_edges else find_form(head, options)
            if form:
                return read_pairs(head, form, stated_ids, options)
            table = TextTable(head, options, may_have_totals=not is_block)
        if not is_edges:
            return read_features(table, options, is_block, picked)
        self._heeded.add("value_column")
        return read_edges(table, options, stated_ids, self.remaining)

    def _transposed(self, contents: Contents, file: File) -> Contents:
        if contents.convention:
            self._heeded.add("transpose")
            self.note(
                f"{file.root.origin}: --transpose is ignored, as {contents.convention} itself "
                "says which axis holds the samples"
            )
            return contents
        # A container's vector of ids names the samples, on whichever axis they lie.
        side, ids = (contents.ids, None) if contents.is_table else (None, contents.ids)
        matrices = []
        for matrix in contents.matrices:
            node = matrix.node
            names = matrix.ids if matrix.ids is not ids else None
            is_half = self._options.layout in ("upper", "lower") and len(set(node.shape)) == 1
            if matrix.is_pairs or len(node.shape) != 2 or is_half:
                matrices.append(replace(matrix, ids=matrix.ids or side))
                continue
            self._heeded.add("transpose")
            turned = matrix.transposed("transposed")
            matrices.append(replace(turned, ids=matrix.feature_names, feature_names=names or side))
        return replace(contents, matrices=matrices, ids=ids)

    def _input(
        self, matrix: FoundMatrix, file_stem: str, contents: Contents, file: File
    ) -> tuple[Input, dict[str, Any]]:
        """One array with its meaning, and its stamp."""
        is_matlab = file.format.startswith("MATLAB")
        kind = contents.convention or file.format
        meaning = Meaning(self._options, self.remaining, self._columns, is_matlab)
        stored = meaning.stored(matrix.node)
        name = safe_name(matrix.name or file_stem)
        stored.allows_nan = self._options.missing == "skip"
        one = meaning.of(matrix, stored, name, kind)
        chunks = self._survey(stored, one)
        if one.role == "features" or self._columns is not None:
            if matrix.feature_names:
                names, _ = self.texts(matrix.feature_names, one.source.shape[-1], "features")
                one = replace(one, feature_names=names)
            if matrix.columns is not None:
                names = Texts(map(names.__getitem__, matrix.columns.tolist()))
                source = select(one.source, None, matrix.columns)
                one = replace(one, source=source, feature_names=names)
        else:
            ids = matrix.ids or contents.ids
            if matrix.feature_names and ids:
                one = self._with_columns_as_rows(one, matrix.feature_names, ids)
            self._check_pairs(one, matrix)
        self.note(_note(one, kind, matrix.remark))
        layout = {"shape": list(one.source.shape), "dtype": one.source.dtype.str}
        return one, {"name": name, "role": one.role, **layout, "files": chunks}

    def _with_columns_as_rows(self, square: Input, above: Array, beside: Array) -> Input:
        """Match a square's columns to its rows by name. Names that one side lacks stay in place."""
        count = square.source.shape[-1]
        columns, rows = (self.texts(names, count, "samples")[0] for names in (above, beside))
        places = locate(rows, columns)
        moved = map(int, np.flatnonzero((places >= 0) & (places != np.arange(count))))
        row = next((row for row in moved if rows[row] != columns[row]), None)
        if row is None:
            return square
        if square.half or not np.array_equal(np.sort(places), np.arange(count)):
            raise InputError(
                f"{square.source.origin} has {rows[row]!r:.60} in row {row} but in column "
                f"{places[row]} (counted from 0), and its columns cannot be matched to its rows. "
                "Give both the same names, each once, or put them in the same order."
            )
        self.note(f"{square.source.origin}: columns are matched to rows by name")
        return replace(square, source=select(square.source, None, places))

    def _survey(self, stored: Dense | Sparse, one: Input) -> list[Any]:
        """Look for missing chunks, and return the stamps of those that are there."""
        is_square = one.source is stored and self._columns is None
        needs_diagonal = is_square and one.role == "kernel"
        half = one.half if is_square else None
        stamps = []
        for array in stored.parts if stored.is_sparse else [stored.array]:
            survey = array.survey()
            stamps.append(survey and survey.stamp)
            self.surveyed.append((array, stamps[-1]))
            if survey:
                self.warnings += doubt_chunks(stored, array, survey, needs_diagonal, half)
        return stamps

    def _check_pairs(self, one: Input, matrix: FoundMatrix) -> None:
        is_condensed = isinstance(one.source, Condensed)
        layouts = {one.half, "condensed" if is_condensed else None}
        if self._options.layout in layouts or one.half == "either":
            self._heeded.add("layout")
        is_stated = self._options.role or matrix.role
        if one.half == "either" or (is_stated and is_condensed):
            return
        if not can_be_read(one.source, self.remaining):
            self.note(f"{one.source.origin}: not checked, as one chunk exceeds the budget")
        elif is_stated:
            self.warnings += doubt_pairs(one, self.remaining)
        else:
            require_kernel(one, self.remaining)

    @cached_property
    def _stated_ids(self) -> IdList | None:
        """Those of --ids, which may come from a pipe, and so are read only once."""
        location = self._options.ids
        if location is None:
            return None
        with reading(redact(location)):
            ids = read_ids(location, self._options.encoding, self._stack, self.remaining)
        self._heeded.add("encoding")
        if any(all(mark in name for name in ids.texts) for mark in "\t,"):
            self.warn(
                f"{ids.origin} seems to have several columns, but each whole line is taken for an "
                f"id, such as {ids.texts[0]!r:.60}. To use one column, save it alone."
            )
        self.held += ids.texts.nbytes
        return ids

    def _ids(self, own: Array | None, one: Input) -> tuple[Texts | None, Any]:
        """The ids of an array's samples, and their stamp."""
        count = one.source.shape[-2]
        stated = self._stated_ids
        if stated and self._options.stack and stated.size > count + stated.may_have_header:
            self.ids_await_stack = True
            stated = None
        if stated:
            is_named = own is not None and own.size == count
            own_ids = self.texts(own, count, "samples")[0] if own and is_named else None
            return self.stated_ids(count, own_ids, one.source.origin)
        if own is None:
            return None, None
        ids, stamp = self.texts(own, count, "samples")
        self._tell_of(ids, own.origin)
        return ids, digest(ids) if own.origin in self.side_files else stamp

    def stated_ids(self, count: int, own: Sequence[str] | None, origin: str) -> tuple[Texts, str]:
        """The ids that --ids gives to so many samples in place of their `own`, and their stamp."""
        stated = self._stated_ids
        assert stated
        ids = stated.for_samples(count)
        if ids is None:
            raise InputError(
                f"{stated.origin} has {stated.size} ids, but {origin} has {count} samples. "
                "Give one id a line, with no header."
            )
        self.remaining.grant(f"Reading {stated.origin}", MATCHING_BYTES * count)
        # The same ids in another order would mislabel the rows.
        places = locate(ids, own or ())
        for row in np.flatnonzero((places >= 0) & (places != np.arange(count))).tolist():
            if own and own[row] != ids[row]:
                raise InputError(
                    f"{stated.origin} has {ids[row]!r:.60} for sample {row}, but {origin} has it "
                    f"for sample {places[row]}. --ids names the rows in their order: leave it out."
                )
        self._tell_of(ids, stated.origin)
        return ids, digest(ids)

    def _tell_of(self, ids: Texts, origin: str) -> None:
        self.note(f"{origin}: sample ids, starting with {ids[0]!r:.60}")
        self.remaining.grant(f"Reading {origin}", REPEATS_BYTES * len(ids))
        repeated = repeats(ids)
        if len(repeated):
            self.warn(
                f"{origin}: {len(repeated)} ids repeat an earlier one, such as "
                f"{ids[repeated[0]]!r:.60}. The labels cannot be joined on them."
            )

    def texts(self, vector: Array, count: int, what: str) -> tuple[Texts, Any]:
        """Names for `count` samples or features, and their stamp."""
        if vector.size != count:
            raise InputError(
                f"{vector.origin} has {vector.size} names for {count} {what}. Correct or remove it."
            )
        if isinstance(vector, Names):
            self.held += vector.texts.nbytes
            return vector.texts, None
        survey = vector.survey()
        require_entries(vector, survey)
        stamp = survey and survey.stamp
        self.surveyed.append((vector, stamp))
        step = vector.step(2**10)
        working = vector.read_cost(step) + step * _TEXT_OBJECT + REPEATS_BYTES * count
        self.remaining.grant(f"Reading {vector.origin}", working)
        texts = Texts(as_text(value) for piece in vector.pieces(step) for value in piece)
        self.held += texts.nbytes
        return texts, stamp


def _note(one: Input, kind: str, remark: str) -> str:
    source = one.source
    layers = len(one.names)
    rows, columns = source.shape[-2:]
    meaning = f"{rows} samples x {columns} features"
    if one.role != "features":
        noun = {
            "kernel": ("kernel", "kernels"),
            "distance": ("distance matrix", "distance matrices"),
        }
        meaning = f"{layers} {noun[one.role][layers > 1]} of {rows} x {columns}"
    layout = f"{one.half} triangle" if one.half in ("upper", "lower") else ""
    details = kind, "sparse " * source.is_sparse + source.dtype.name, layout, remark
    return f"{source.origin}: {meaning} ({', '.join(filter(None, details))})"
