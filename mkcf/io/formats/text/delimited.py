"""Text cut into rows of cells."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

from mkcf.errors import BudgetError, InputError, UsageError
from mkcf.io.binary import PIECE
from mkcf.io.formats.text.lines import Text
from mkcf.io.sources import limits
from mkcf.memory import MIB, Budget

Row: TypeAlias = list[str]

# In order of preference. A semicolon comes before the commas that may be its decimal marks.
DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|", "space": " "}
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?"])
_NUMBER = re.compile(r"(?ai)\s*([-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|true|false)\s*")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def filled_length(row: Row) -> int:
    """Without the empty cells at its end."""
    return next((i + 1 for i in reversed(range(len(row))) if row[i].strip()), 0)


def row_memory(characters: int, cells: int) -> int:
    """For reading rows of this size, of which a few are held at a time."""
    return 4 * MIB + 6 * (2 * characters + 64 * cells)


def records(text: Text, delimiter: str, budget: Budget) -> Iterator[tuple[int, Row]]:
    """Each row that is not blank, with its line number."""
    size = cells = largest = 0  # of a row, which quotes can spread over many lines

    def lines() -> Iterator[str]:
        nonlocal size, cells, largest
        for line in text.lines():
            size, cells = size + len(line), cells + line.count(delimiter)
            if (memory := row_memory(size, cells)) > largest:
                limits.check(text.origin, "or more characters in a row", size, limits.LINE)
                _grant(text, largest := memory, budget)
            yield line

    for record in _split(lines(), delimiter, text.origin):
        size = cells = 0
        yield record


def _grant(text: Text, memory: int, budget: Budget) -> None:
    """A refusal names enough for any line and any delimiter, so that no second one follows."""
    try:
        budget.grant(job := f"Reading {text.origin}", memory)
    except BudgetError:
        sizes = ((len(line), max(map(line.count, DELIMITERS.values()))) for line in text.lines())
        budget.grant(job, max(memory, max(itertools.starmap(row_memory, sizes))))


def _split(
    lines: Iterable[str], delimiter: str, origin: str, lines_before: int = 0
) -> Iterator[tuple[int, Row]]:
    lines = map(str.strip, lines) if delimiter == " " else lines
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for row in reader:
            if row == [""] or any(map(str.strip, row)):  # a lone "" is a missing value
                yield lines_before + reader.line_num, row
    except csv.Error as error:
        raise InputError(
            f"{origin}, line {lines_before + reader.line_num}, has a field of over "
            f"{csv.field_size_limit()} characters. Look for an unclosed quote, or give the "
            "--delimiter."
        ) from error


def column_blocks(
    text: Text, delimiter: str, width: int, skipped_lines: int
) -> Iterator[tuple[Sequence[int], list[Row]]]:
    """A long and narrow table, as the line numbers and the columns of many rows at a time.

    Lines that start with # are comments.
    """
    bottom = 0
    for block in text.blocks(PIECE):
        lines = block.removesuffix("\n").split("\n")
        top, bottom = max(bottom, skipped_lines), bottom + len(lines)
        del lines[: len(lines) - (bottom - top)]
        # Where every line is plain, one split does the work of the csv module, and far sooner.
        cells = f"{delimiter}\n{delimiter}".join(lines).split(delimiter)
        is_even = len(cells) + 1 == len(lines) * (width + 1)
        is_plain = is_even and '"' not in block and "#" not in block and "" not in cells
        if is_plain and cells[width :: width + 1].count("\n") == len(lines) - 1:
            yield range(top + 1, bottom + 1), [cells[i :: width + 1] for i in range(width)]
            continue
        numbered = _split(lines, delimiter, text.origin, top)
        rows = {line: row for line, row in numbered if any(row) and not row[0].startswith("#")}
        for line, row in rows.items():
            if len(row) != width and not filled_length(row) <= width <= len(row):
                raise ragged(text.origin, f"line {line}", row, width)
        if rows:
            yield list(rows), [[row[i] for row in rows.values()] for i in range(width)]


def ragged(origin: str, where: str, row: Row, width: int) -> InputError:
    return InputError(
        f"{origin}: {where} has {len(row)} fields where other lines have {width}. "
        "Mend or remove that line, or give the --delimiter."
    )


def first_rows(text: Text, delimiter: str, budget: Budget, count: int = 200) -> list[Row]:
    """So many rows, or as few as three if they are wide."""
    rows: list[Row] = []
    size = wide = 0
    for _, row in records(text, delimiter, budget):
        rows.append([cell.strip() for cell in row])
        size += 64 * len(row) + sum(map(len, row))
        wide += size > MIB
        if len(rows) == count or wide == 3:
            break
    return rows


def usual_width(rows: list[Row]) -> int:
    """Judged on the later rows, which are past any title."""
    widths = [len(row) for row in rows if row != [""]]
    later = Counter(widths[len(widths) // 2 :])
    return max(later, key=lambda width: (later[width], widths.count(width), width), default=0)


def stated_delimiter(stated: str | None) -> str | None:
    """The character that --delimiter names."""
    delimiter = stated and (DELIMITERS | {r"\t": "\t"}).get(stated, stated)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise UsageError(f"--delimiter {stated!r} is not one character, tab or space.")
    return delimiter


def describe(delimiter: str) -> str:
    words = {character: word for word, character in DELIMITERS.items()}
    return f"{words.get(delimiter, delimiter)}-separated"


def find_delimiter(text: Text, budget: Budget) -> str:
    """Of those that split most rows alike, the one that leaves the largest share of numbers."""
    shares = {}
    for delimiter in DELIMITERS.values():
        with suppress(InputError):
            shares[delimiter] = _share_of_numbers(first_rows(text, delimiter, budget), delimiter)
    return max(shares, key=shares.__getitem__, default="\t")


def _share_of_numbers(rows: list[Row], delimiter: str) -> float:
    """Negative if the delimiter does not suit the rows."""
    width, later = usual_width(rows), [row for row in rows[len(rows) // 2 :] if row != [""]]
    alike = [row for row in later if len(row) == width]
    if width < 2 or len(alike) < (0.5 if delimiter == "\t" else 0.8) * len(later) - 1:
        return -1
    share = sum(is_number(cell) for row in alike for cell in row) / (width * len(alike))
    firsts = [row[0] for row in alike]
    repeated_word = len(set(firsts)) < len(firsts) and not all(map(is_number, firsts))
    if delimiter == " " and (not share or repeated_word):  # one column of "T cell" or "type 2"
        return -1
    return 1 if delimiter == "\t" else share
