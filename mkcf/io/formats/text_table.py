"""A table in text, as people save it: with a title, comments, and perhaps a header."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from string import digits
from typing import Any

import numpy as np

from mkcf.errors import BudgetError, InputError
from mkcf.io.binary import PIECE
from mkcf.io.formats.contents import LABEL_NAME
from mkcf.io.formats.table import FEATURE_NAME, ID_NAME, Kind, Rows, Table, named_ends
from mkcf.io.formats.text import (
    GEO_COMMENTS,
    MISSING,
    Head,
    Parser,
    Row,
    filled_length,
    is_blank,
    is_meant_as_number,
    is_number,
)
from mkcf.io.ids import REPEATS_BYTES, Texts
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.raw import RawArray
from mkcf.options import ReadOptions
from mkcf.types import Floats

_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


class HeaderInDoubt(InputError):
    """A table's first row could be a header or a sample."""


class TextTable(Table):
    """The layout is settled on the first rows, and every later row is held to it."""

    def __init__(self, head: Head, options: ReadOptions, may_have_totals: bool = False) -> None:
        self.origin = head.origin
        self.width = head.width
        self.warnings = []
        self._head = head
        self._options = options
        self._may_have_totals = may_have_totals
        self._is_edges = options.layout == "edges"
        self._comments = GEO_COMMENTS + ("#",) * self._is_edges
        self._marks: list[str] = []
        if not self.width:
            raise InputError(f"{self.origin} is empty.")
        self._settle_head()

    def _settle_head(self) -> None:
        """Pass over the titles, and decide whether the next row is a header."""
        numbered = zip(self._head.lines, self._head.rows, strict=True)
        lines = {line: self._trimmed(row) for line, row in numbered if self._counts(row)}
        rows = list(lines.values())
        self._judge(rows[len(rows) // 2 :])
        is_title = itertools.starmap(self._is_title, itertools.pairwise(rows))
        self._titles = sum(itertools.takewhile(bool, is_title))
        first, *rest = rows[self._titles :]
        self._judge(rest or [first])
        has_header = self._options.header
        if has_header is None:
            has_header = self._is_header(first, bool(rest))
        self._lines_above = [0, *lines][self._titles + has_header]
        if not has_header:
            self._judge([first, *rest])
            return
        self.header = [""] * (len(first) == self.width - 1) + first  # R names no column of ids
        if len(self.header) != self.width:
            raise self._ragged("its header", first)
        if not rest:
            raise InputError(f"{self.origin} has a header but no rows.")
        self.index = [] if self.header[0] or not any(self.cells(0)) else [0]

    def _counts(self, row: Row) -> bool:
        return self.width == 1 or row != [""]

    def _trimmed(self, row: Row) -> Row:
        """The row without the empty cells of trailing delimiters."""
        return row if len(row) <= self.width else row[: max(self.width, filled_length(row))]

    def _judge(self, rows: list[Row]) -> None:
        """Take `rows` as typical. A column is numeric if most of its values are."""
        full = (row for row in rows if len(row) == self.width)
        self._sample = [row for row in full if not row[0].startswith(self._comments)]
        self._numeric = []
        for column in range(self.width):
            found = [is_meant_as_number(cell) for cell in self.cells(column) if cell not in MISSING]
            self._numeric.append(2 * sum(found) > len(found))

    def _above_numbers(self, row: Row) -> Row:
        """The cells of a full row that lie in numeric columns."""
        return list(itertools.compress(row, self._numeric)) if len(row) == self.width else []

    def _is_title(self, row: Row, below: Row) -> bool:
        filled = [cell for cell in row if cell]
        if self._is_edges and row[0].startswith("#"):  # The last comment may be the header.
            return row[0] == "#" or below[0].startswith("#") or len(row) != self.width
        if self._is_edges and len(row) != self.width:
            return not self._is_header_from_r(row)
        if 2 * sum(map(is_number, filled)) > len(filled) or not filled:
            return False
        if len(row) != self.width and (len(row) != self.width - 1 or row[0].startswith("#")):
            return True
        if self.width > 1 and filled == row[:1] and (self.width > 2 or not any(below[1:])):
            return True
        if len(filled) < self.width or self.width == 1:
            return self._names_columns(below)
        # The upper row of a two-row header.
        words = self._above_numbers(below)
        return bool(words) and not any(map(is_number, words)) and _is_known(below[0])

    def _is_header_from_r(self, row: Row) -> bool:
        """It is one short, above row numbers. So may be a title above edges with weights."""
        has_weights = any(_FRACTION.fullmatch(cell) for row in self._sample for cell in row[2:3])
        is_numbered = self.is_whole(0) and self.is_distinct(0)
        is_short = len(row) == self.width - 1 and row[0][:1].isalpha()
        return self.width > 2 and is_short and is_numbered and not has_weights

    def _names_columns(self, row: Row) -> bool:
        """Whether a row is plainly a header: words above numbers, or well-known names."""
        if len(row) != self.width:
            return False
        if self._is_edges and row[0].startswith("#"):
            return True
        if any(not self._is_like_below(row, end) for end in named_ends(row)):
            return True
        if self._is_edges and self._could_be_edge(row):
            return False
        cells = [cell for cell in self._above_numbers(row) if cell not in MISSING]
        if 2 * sum(map(is_meant_as_number, cells)) < len(cells):
            return True
        known = (i for i, cell in enumerate(row[:99]) if _is_known(cell))
        return any(row[i] not in self.cells(i)[1:] for i in known)

    def _is_like_below(self, row: Row, column: int) -> bool:
        """Above node7 and node12, node1 is no column's name."""
        stem = row[column].rstrip(digits)
        return any(cell.rstrip(digits) == stem for cell in self.cells(column))

    def _could_be_edge(self, row: Row) -> bool:
        ends = {cell for below in self._sample for cell in below[:2]}
        return all(cell in ends or is_number(cell) for cell in row[:2])

    def _is_header(self, row: Row, has_rest: bool) -> bool:
        if len(row) != self.width:  # R's header is one short, and its names may be numbers
            numbers = sum(map(is_number, row))
            return not numbers or (numbers == len(row) and not self._numeric[0])
        if self._names_columns(row) or (not row[0] and all(row[1:]) and self.is_key(0)):
            return True
        if self._is_edges:  # Only the whole list can show that a first pair is no edge.
            return False
        cells = self._above_numbers(row)
        if not cells:  # a label recurs below; a column's name does not
            if any(cell in self.cells(i) or cell in MISSING for i, cell in enumerate(row)):
                return False
        elif all(is_meant_as_number(cell) or cell in MISSING for cell in cells):
            if not has_rest or not self._counts_up(cells):
                return False
            below = (cell for other in self._sample for cell in self._above_numbers(other))
            if cells == list(map(str, range(len(cells)))) and not all(map(str.isdigit, below)):
                return True  # pandas' default names
        raise HeaderInDoubt(
            f"{self.origin}: its first row ({', '.join(row[:4])[:80]}) could be a header or a "
            "sample. Give --header or --no-header."
        )

    def _counts_up(self, cells: Row) -> bool:
        """Whether cells rise like numbered columns, years or wavelengths, and unlike the rows."""

        def steps(row: Row) -> Any:
            return np.diff([float(c) if re.fullmatch(r"\d+\.?\d*", c) else np.nan for c in row])

        rising = (steps(cells) > 0).all() and len(cells) >= 8
        numbered = (steps(cells) == 1).all() and all(map(str.isdigit, cells))
        numbered &= len(cells) >= 4 or cells in (["0", "1"], ["0", "1", "2"])
        alike = [(steps(self._above_numbers(row)) > 0).all() for row in self._sample[:20]]
        return bool(numbered or rising) and not all(alike)

    def kind(self, column: int) -> Kind:
        """A column whose first values are all missing may yet hold numbers."""
        if self._numeric[column]:
            return "number"
        cells = self.cells(column)
        if not any(cells) and not (self.header and self.header[column]):
            return "blank"
        return "number" if MISSING.issuperset(cells) else "text"

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self._sample]

    def place(self, row: int) -> str:
        return f"line {row}"

    def layout(self) -> list[str]:
        header = "ids in the header" if self._options.transpose else "with a header"
        return (
            [self._head.description] * (self.width > 1)
            + self._marks
            + [f"{self._titles} title line{'s' * (self._titles > 1)} skipped"] * (self._titles > 0)
            + [header if self.header else "no header"]
        )

    def require_room(self, rows: int, row_bytes: int) -> None:
        job = f"Reading {self.origin}"
        try:
            self._head.budget.grant(job, rows * row_bytes)
        except BudgetError:
            self._head.budget.grant(job, self._head.text.most_lines() * row_bytes)

    def matrix(
        self, columns: Sequence[int], id_column: int | None, allows_gaps: bool
    ) -> tuple[RawArray, Texts]:
        file = ScratchFile()
        ids = Texts()
        count = 0
        total = np.zeros(len(columns))
        last = total
        id_columns = [] if id_column is None else [id_column]
        for rows in self.blocks(id_columns, columns, allows_gaps=allows_gaps):
            file.append(rows.numbers)
            count += len(rows.numbers)
            for cells in rows.texts:
                self.require_room(count, REPEATS_BYTES)
                ids.extend(map(str.strip, cells))
            last = rows.numbers[-1]
            with np.errstate(all="ignore"):
                total = total + rows.numbers.sum(axis=0)
        if self._may_have_totals and count > 3 and _holds_totals(last, total):
            count -= 1
            ids = Texts(itertools.islice(ids, count))
            self.warn("left out the last row, which holds the totals of the others.")
        return RawArray(self.origin, file, 0, (count, len(columns)), np.dtype(np.float64)), ids

    def blocks(
        self,
        texts: Sequence[int],
        numbers: Sequence[int] = (),
        may_pack: bool = False,
        allows_gaps: bool = True,
    ) -> Iterator[Rows]:
        """NumPy parses each block that is plain. Python's csv takes the rest, and finds faults."""
        flags = "--value-column" if self._is_edges else "--drop-columns, --id-column"
        advice = f" (read as {', '.join(self.layout())}). Correct it, or use {flags} or --header."
        parser = Parser(self.origin, self._head.delimiter, allows_gaps, advice)
        blank = [i for i in range(self.width) if self.kind(i) == "blank" and i not in texts]
        for name in self._options.drop_columns if blank else ():
            blank = [i for i in blank if i != self.find(name, "--drop-columns")]
        self._text_types = ["S16", "S48", "O"] if may_pack and not blank else ["O"]
        with self._head.text.opened() as read:
            following = iter(partial(read, 0), "")
            above = sum(1 for _ in itertools.islice(following, self._lines_above))
            for block in iter(partial(read, PIECE), ""):
                lines = block.removesuffix("\n").split("\n")
                self._head.require_room(len(lines[-1]), lines[-1].count(self._head.delimiter))
                rows = self._parse_plain(block, lines, above, [*texts, *blank], numbers, parser)
                if rows is None:
                    # A quoted cell may go on beyond the block.
                    whole = itertools.chain((f"{line}\n" for line in lines), following)
                    found, above = self._split(whole, above, above + len(lines))
                    rows = self._parse_cells(found, [*texts, *blank], numbers, parser)
                else:
                    above += len(lines)
                self._require_empty(rows.places, rows.texts[len(texts) :])
                if rows.places:
                    yield rows._replace(texts=rows.texts[: len(texts)])
        self._marks = parser.finish()

    def _parse_plain(
        self,
        block: str,
        lines: list[str],
        above: int,
        texts: Sequence[int],
        numbers: Sequence[int],
        parser: Parser,
    ) -> Rows | None:
        """None unless each line is one full row, whose numbers are finite and have no comma."""
        delimiter = self._head.delimiter
        cells = len(block.split()) if delimiter == " " else block.count(delimiter) + len(lines)
        has_odd_quotes = lines[-1].count('"') % 2 or (
            delimiter != " " and '"' in block and ' "' in block
        )
        has_comments = any(c[0] in block and f"\n{c}" in f"\n{block}" for c in self._comments)
        if cells != self.width * len(lines) or has_odd_quotes or has_comments or block.isspace():
            return None
        try:
            columns, values = self._load(lines, texts, numbers, block.isascii())
        except ValueError:
            return None
        may_be_blank = not numbers and not all(cell.strip() for cell in columns[0])
        if len(values) < len(lines) or may_be_blank or not np.isfinite(values).all():
            return None
        if "." not in parser.marks and "." in block:
            for row, column in np.argwhere(values % 1)[:1].tolist():
                parser.marks["."] = f"line {above + 1 + row} has {values[row, column]}"
        return Rows(range(above + 1, above + len(lines) + 1), columns, values)

    def _load(
        self, lines: list[str], texts: Sequence[int], numbers: Sequence[int], is_ascii: bool
    ) -> tuple[list[Any], Floats]:
        """Text takes the narrowest type that has never proved too short."""
        text_type = self._text_types[0] if is_ascii else "O"
        # Given the count of all cells, no line has too many if none lacks the last.
        last = [self.width - 1] * (self.width - 1 not in (*texts, *numbers))
        fields = [("texts", text_type, texts), ("numbers", "f8", numbers), ("last", "U1", last)]
        parsed = np.loadtxt(
            lines,
            np.dtype([(name, kind, (len(columns),)) for name, kind, columns in fields]),
            comments=None,
            delimiter=self._head.delimiter.strip(" ") or None,
            usecols=[*texts, *numbers, *last],
            ndmin=1,
            quotechar='"',
        )
        cells = parsed["texts"]
        if text_type == "O":
            return cells.T.tolist(), parsed["numbers"]
        if cells.view(np.uint8)[:, cells.itemsize - 1 :: cells.itemsize].any():
            del self._text_types[0]
            return self._load(lines, texts, numbers, is_ascii)
        return list(cells.T), parsed["numbers"]

    def _split(self, lines: Iterable[str], above: int, end: int) -> tuple[dict[int, Row], int]:
        """The rows that start by line `end`, under their line numbers, and the last line read."""
        rows = {}
        for line, row in self._head.records(lines, above):
            if self._counts(row) and not is_blank(row) and not row[0].startswith(self._comments):
                rows[line] = self._trimmed(row)
                if len(rows[line]) != self.width:
                    raise self._ragged(f"line {line}", rows[line])
            if line >= end:
                return rows, line
        return rows, end

    def _parse_cells(
        self, rows: dict[int, Row], texts: Sequence[int], numbers: Sequence[int], parser: Parser
    ) -> Rows:
        lines = list(rows)

        def place(at: int) -> str:
            row, column = divmod(at, len(numbers))
            return f"line {lines[row]}, column {self.name(numbers[column])}"

        values = parser.parse([row[i] for row in rows.values() for i in numbers], place)
        columns = [[row[i] for row in rows.values()] for i in texts]
        return Rows(lines, columns, values.reshape(len(rows), len(numbers)))

    def _require_empty(self, lines: Sequence[int], blank_columns: list[list[str]]) -> None:
        for cells in blank_columns:
            for line in itertools.compress(lines, map(str.strip, cells)):
                raise InputError(
                    f"{self.origin}: line {line} has a value in a column that starts empty. "
                    "Remove it, or leave the column out with --drop-columns."
                )

    def _ragged(self, where: str, row: Row) -> InputError:
        return InputError(
            f"{self.origin}: {where} has {len(row)} fields where other lines have {self.width}. "
            "Mend or remove that line, or give the --delimiter."
        )


def _is_known(name: str) -> bool:
    return any(pattern.fullmatch(name[:99]) for pattern in (ID_NAME, LABEL_NAME, FEATURE_NAME))


def _holds_totals(last: Floats, total: Floats) -> bool:
    is_telling = np.count_nonzero(last) > 1 and np.isfinite(total).all()
    return bool(is_telling and np.allclose(total - last, last, 1e-3, 0))
