"""Text files, compressed or not: their lines, the cells in those, and the numbers in the cells."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from mkcf.errors import BudgetError, InputError, UsageError
from mkcf.io.binary import PIECE
from mkcf.io.sources import limits
from mkcf.memory import MIB, Budget
from mkcf.types import Floats

Row: TypeAlias = list[str]

# In order of preference. A semicolon comes before the commas that may be its decimal marks.
DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "space": " ", "bar": "|"}
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?"])
HEAD_ROWS = 200  # by which a table is judged
GEO_COMMENTS = "!Series_", "!Sample_", "!series_matrix_"  # around the table of a series matrix

# What a matrix of pairs may hold in place of a number. C prints some NaNs with a sign.
_GAPS = dict.fromkeys([*MISSING, "-nan"], "nan") | {
    sign + word: sign + "inf" for sign in ("", "+", "-") for word in ("inf", "Inf", "Infinity")
}
_WORDS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"(?ai)\s*([-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|true|false)\s*")
_FORMATTED_NUMBER = re.compile(
    r"[-+\u2212(<>$€£¥\s]*(\d+|\d{1,3}([.,'\u2019\s]\d{2,3})*[.,'\u2019\s]\d{3})([.,]\d+)?"
    r"[-%)$€£\s]*"
)
_MAY_BE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
_FOREIGN = re.compile(r"[^0-9eE+\-., ]")  # float() takes more than numbers: nan, 1_0
# Control codes that no table holds. UTF-16 and UTF-32 use those bytes, after a byte-order mark.
_BINARY = re.compile(rb"(?s)(?!\xff\xfe|\xfe\xff).*(?:[\x01-\x08\x0e-\x19]|\0{4})")


def _open_zstd(*arguments: Any, **options: Any) -> Any:
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    return import_module(f"{package}.zstd").open(*arguments, **options)


_OPENERS: dict[bytes, Callable[..., IO[Any]]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}


@dataclass(frozen=True)
class Text:
    path: str
    origin: str
    encoding: str

    def lines(self) -> Iterator[str]:
        with self.opened() as read:
            for block in iter(partial(read, PIECE // 16), ""):
                yield from io.StringIO(block, newline="\n")

    def most_lines(self) -> int:
        with self.opened() as read:
            return 1 + sum(block.count("\n") for block in iter(partial(read, PIECE), ""))

    def names(self) -> Iterator[str]:
        """A list with one name a line, without the quotes and the empty cells of a saved table."""
        for line in self.lines():
            name = line.strip().rstrip(",;")
            if len(name) > 1 and name[0] == name[-1] == '"':
                name = name[1:-1].replace('""', '"')
            if name:
                yield name

    @contextmanager
    def opened(self) -> Iterator[Callable[[int], str]]:
        """A function that reads so many characters, and the rest of the line that they end in."""
        with Path(self.path).open("rb") as raw:
            start = raw.read(8)
            stored = raw.seek(0, 2)
        opener = next((o for magic, o in _OPENERS.items() if start.startswith(magic)), open)
        unpacked = 0

        def read(characters: int) -> str:
            nonlocal unpacked
            text = file.read(characters) + file.readline(limits.LINE + 1)
            unpacked += len(text)
            if "\0" in text:
                raise UnicodeError
            limits.check(self.origin, "or more characters in a line", len(text), limits.LINE)
            limits.check_expansion(self.origin, stored, unpacked)
            return str(text)

        try:
            file = opener(self.path, "rt", encoding=self.encoding)
        except LookupError as error:
            message = f"--encoding {self.encoding} is unknown. Try cp1252 or utf-16."
            raise UsageError(message) from error
        try:
            with file:
                yield read
        except UnicodeError as error:
            with opener(self.path, "rb") as binary:
                raise self._not_text(binary.read(1024)) from error

    def _not_text(self, start: bytes) -> InputError:
        if _BINARY.match(start):
            return InputError(
                f"{self.origin} is neither text nor in a format that mkcf reads. Save it as NumPy, "
                "HDF5, Zarr, AnnData, MATLAB, Parquet or CSV. Only text may be compressed, with "
                "gzip, bzip2, xz or Zstandard."
            )
        return InputError(
            f"{self.origin} is neither {self.encoding.removesuffix('-sig')} text nor in a format "
            "that mkcf reads. If it is a table, give its --encoding, such as cp1252 or utf-16."
        )


class Head:
    """A text file's delimiter and first rows, by which every kind of table is judged."""

    def __init__(
        self, text: Text, delimiter: str | None, budget: Budget, has_pairs: bool = False
    ) -> None:
        """With `has_pairs`, two words with a space between them are two cells."""
        self.text = text
        self.origin = text.origin
        self.budget = budget
        self._granted = 0
        if delimiter is None:
            self.delimiter = self._find_delimiter(has_pairs)
        else:
            self.delimiter = (DELIMITERS | {r"\t": "\t"}).get(delimiter, delimiter)
        if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
            raise UsageError(f"--delimiter {delimiter!r} is not one character, tab or space.")
        self.lines, self.rows = self._first_rows()
        # A column that is empty in every row is only the trace of a trailing delimiter.
        self.width = min(_usual_width(self.rows), max(map(filled_length, self.rows), default=0))

    @property
    def description(self) -> str:
        words = {character: word for word, character in DELIMITERS.items()}
        return f"{words.get(self.delimiter, self.delimiter)}-separated"

    def records(
        self, lines: Iterable[str] | None = None, above: int = 0
    ) -> Iterator[tuple[int, Row]]:
        """Each row with its line number: of the file, or of `lines`, which have so many above."""
        size = 0  # of a row, which quotes can spread over many lines
        cells = 0

        def counted() -> Iterator[str]:
            nonlocal size, cells
            for line in self.text.lines() if lines is None else lines:
                size += len(line)
                cells += line.count(self.delimiter)
                self.require_room(size, cells)
                yield f"{line.strip()}\n" if self.delimiter == " " else line

        skips_spaces = self.delimiter != "\t"
        reader = csv.reader(counted(), delimiter=self.delimiter, skipinitialspace=skips_spaces)
        try:
            for row in reader:
                size = cells = 0
                yield above + reader.line_num, row
        except csv.Error as error:
            raise InputError(
                f"{self.origin}, line {above + reader.line_num}, has a field of over "
                f"{csv.field_size_limit()} characters. Look for an unclosed quote, or give the "
                "--delimiter."
            ) from error

    def require_room(self, characters: int, cells: int) -> None:
        """For a row. A refusal names enough for every line, so that no second one follows."""
        memory = _row_memory(characters, cells)
        if memory <= self._granted:
            return
        limits.check(self.origin, "or more characters in a row", characters, limits.LINE)
        self._granted = memory
        job = f"Reading {self.origin}"
        try:
            self.budget.grant(job, memory)
        except BudgetError:
            for line in self.text.lines():
                most_cells = max(map(line.count, DELIMITERS.values()))
                memory = max(memory, _row_memory(len(line), most_cells))
            self.budget.grant(job, memory)

    def _first_rows(self) -> tuple[list[int], list[Row]]:
        """HEAD_ROWS rows and their line numbers, or as few as three if they are wide."""
        lines: list[int] = []
        rows: list[Row] = []
        size = 0
        wide_rows = 0
        for line, row in self.records():
            if is_blank(row) or row[0].startswith(GEO_COMMENTS):
                continue
            lines.append(line)
            rows.append([cell.strip() for cell in row])
            size += 64 * len(row) + sum(map(len, row))
            wide_rows += size > MIB
            if len(rows) == HEAD_ROWS or wide_rows == 3:
                break
        return lines, rows

    def _find_delimiter(self, has_pairs: bool) -> str:
        """A tab if it splits the rows, or else whichever leaves the most numbers in a row."""
        numbers = {}
        for delimiter in DELIMITERS.values():
            self.delimiter = delimiter
            with suppress(InputError):
                rows = _typical(self._first_rows()[1])
                numbers[delimiter] = _numbers_in_a_row(rows, delimiter, has_pairs)
            if numbers.get("\t", -1) >= 0:
                return "\t"
        return max(numbers, key=numbers.__getitem__, default="\t")


def _row_memory(characters: int, cells: int) -> int:
    """For reading rows of this size, of which a few are held at a time."""
    return 4 * MIB + 6 * (2 * characters + 64 * cells)


def _typical(rows: list[Row]) -> list[Row]:
    """The later half of the rows that are no comments, which is past any title."""
    rows = [row for row in rows if row != [""]]
    rows = [row for row in rows if not row[0].startswith("#")] or rows
    return rows[len(rows) // 2 :]


def _usual_width(rows: list[Row]) -> int:
    everywhere = Counter(map(len, rows))
    later = Counter(map(len, _typical(rows)))
    return max(later, key=lambda width: (later[width], everywhere[width], width), default=0)


def _numbers_in_a_row(rows: list[Row], delimiter: str, has_pairs: bool) -> float:
    """On average, among its first cells. Negative if the delimiter does not suit the rows."""
    split = [row for row in rows if len(row) > 1]
    if not split or len(split) < (0.5 if delimiter == "\t" else 0.8) * len(rows) - 1:
        return -1
    cells = [cell for row in split for cell in row[:64] if cell not in MISSING]
    numbers = sum(is_meant_as_number(cell) and not cell.endswith(",") for cell in cells)
    is_ragged = max(Counter(map(len, split)).values()) < 0.8 * len(rows) - 1
    firsts = [row[0] for row in split]
    repeats_a_word = len(set(firsts)) < len(firsts) and not all(map(is_number, firsts))
    is_one_label = not numbers or (repeats_a_word and len(split[0]) == 2)  # "T cell", or "type 2"
    if delimiter == " " and is_one_label and not has_pairs:
        return -1
    if delimiter != "\t" and is_ragged and 2 * numbers < len(cells):  # only a triangle may be
        return -1
    return numbers / len(split)


def is_blank(row: Row) -> bool:
    """A lone "" is no blank row, but a missing value."""
    return row != [""] and not any(map(str.strip, row))


def filled_length(row: Row) -> int:
    """A row's length without the empty cells at its end."""
    return next((i + 1 for i in reversed(range(len(row))) if row[i].strip()), 0)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_meant_as_number(cell: str) -> bool:
    """Also $5, 12% or 1,234.5. The parser refuses those, so they must not pass for words."""
    return is_number(cell) or _FORMATTED_NUMBER.fullmatch(cell[:99]) is not None


def is_value(cell: str) -> bool:
    return is_number(cell) or cell in _GAPS


class Parser:
    """Turns cells into numbers, and holds a file to one decimal mark and no thousands separators.

    With `allows_gaps`, missing and infinite values are read, and left for the job to judge.
    `advice` says what to do about any other cell that is no number.
    """

    def __init__(self, origin: str, delimiter: str, allows_gaps: bool, advice: str) -> None:
        self._origin = origin
        self._advice = advice
        self._gaps = _GAPS if allows_gaps else {}
        self._has_decimal_commas = delimiter == ";"
        self.marks: dict[str, str] = {}  # where a point and a comma were first seen

    def parse(self, cells: Sequence[str], place: Callable[[int], str]) -> Floats:
        """`place` says where in the file the cell at a position is."""
        joined = "".join(cells)
        plain = cells
        for mark in ".,":
            if mark not in self.marks and mark in joined:
                at = next(at for at, cell in enumerate(cells) if mark in cell)
                self.marks[mark] = f"{place(at)}, has {cells[at]!r:.40}"
        if "," in joined:
            clear = itertools.filterfalse(_MAY_BE_THOUSANDS.fullmatch, cells)
            self._has_decimal_commas |= any("," in cell for cell in clear)
            plain = [cell.replace(",", ".") for cell in cells]
        with suppress(ValueError):
            if not _FOREIGN.search(joined):
                return np.array(plain, np.float64)
        with suppress(ValueError):
            if not _FOREIGN.search("".join(cell for cell in plain if cell not in self._gaps)):
                return np.array([self._gaps.get(cell, cell) for cell in plain], np.float64)
        return np.array([self._number(cell.strip(), at, place) for at, cell in enumerate(cells)])

    def _number(self, cell: str, at: int, place: Callable[[int], str]) -> float:
        if cell in self._gaps:
            return float(self._gaps[cell])
        if is_number(cell):
            return float(_WORDS.get(cell.lower(), cell).replace(",", ".").replace("\u2212", "-"))
        where = f"{self._origin}: {place(at)},"
        if cell in MISSING:
            raise missing_value(where, cell or "empty")
        raise InputError(f"{where} has {cell!r:.60}, which is not a plain number{self._advice}")

    def finish(self) -> list[str]:
        """Refuse commas that could mean two things. Returns what is worth telling of the marks."""
        if len(self.marks) == 2 or ("," in self.marks and not self._has_decimal_commas):
            raise InputError(
                f"{self._origin}: {' and '.join(self.marks.values())}, so a comma could mark "
                "decimals or thousands. Save it with decimal points and no thousands separators."
            )
        return ["decimal commas"] * ("," in self.marks)


def missing_value(where: str, form: str) -> InputError:
    return InputError(
        f"{where} has a missing value ({form}). Add --missing skip to judge such rows by the "
        "values that they have, or leave the column out with --drop-columns."
    )
