"""Matrices of pairs in text: squares, ragged triangles and PHYLIP's distance matrices."""

import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mkcf.errors import InputError
from mkcf.io.formats.text.columns import ID_NAME
from mkcf.io.formats.text.delimited import Row, describe, filled_length, is_number, row_memory
from mkcf.io.formats.text.head import Head
from mkcf.io.formats.text.numbers import Numbers
from mkcf.io.formats.text.parser import Parser, is_value
from mkcf.io.ids import Texts
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.condensed import Triangle
from mkcf.io.sources.raw import RawArray
from mkcf.options import ReadOptions
from mkcf.types import Floats

_TITLES = 8  # the most rows above a triangle
_PLAIN = re.compile(r"(?ai)-?\d+([.,]\d*)?(e[-+]?\d+)?")
_PROOF = 6  # rows that must each be one longer or shorter than the last


@dataclass(frozen=True)
class Form:
    """How a matrix lies in the rows of a file."""

    rows: Iterable[tuple[int, Row]]  # those with values, each with its line number
    first_length: int  # how many values the first row has
    growth: int  # 1 in a lower triangle, -1 in an upper one, and 0 in a square
    is_named: bool  # whether each row starts with its sample's name
    header: Row | None = None
    count: int | None = None  # of the samples, as PHYLIP's first line gives it


def find_form(head: Head, options: ReadOptions) -> Form | None:
    """None if the file does not show itself to be a matrix of pairs."""
    if len(head.rows) < 3:
        return None
    return _phylip(head) or _triangle(head) or _square(head, options)


def read_pairs(head: Head, form: Form, id_count: int | None) -> Numbers:
    """`id_count` is how many ids came with the file, which settles whether it has a diagonal."""
    origin, file, names, row_ends = head.origin, ScratchFile(), Texts(), _RowEnds()
    parser = Parser(origin, head.delimiter, True, ". Correct it, or give the --delimiter.")
    length, rows = form.first_length - form.growth, 0
    for line, row in form.rows:
        length, rows, cells = length + form.growth, rows + 1, row[form.is_named :]
        if not filled_length(cells) <= length <= len(cells):
            raise InputError(
                f"{origin}: line {line} has {filled_length(cells)} values, where the rows above "
                f"call for {max(length, 0)}. Mend that line, or check that the file is whole."
            )
        values = parser.parse(cells[:length], partial(_place, line))
        file.append(values)
        row_ends.add(values[::-1] if form.growth > 0 else values)
        if form.is_named:
            names.append(row[0].strip())
    longest, told = max(form.first_length, length), [describe(head.delimiter), *parser.finish()]
    if (form.count or rows) != rows or (form.growth < 0 and length > 1):
        wanted = form.count or longest
        raise InputError(f"{origin} has {rows} rows of {wanted}. Check that it is whole.")
    samples, triangle, warnings = rows, None, []
    if form.growth:
        counts = form.count, id_count, len(names), len(form.header or ())
        samples = next((n for n in counts if n in (longest, longest + 1)), None) or (
            longest + (not row_ends.suggest_diagonal())
        )
        triangle = Triangle("lower" if form.growth > 0 else "upper", samples == longest)
        told.append("with its diagonal" if triangle.has_diagonal else "with no diagonal")
        if samples not in counts[:2] and not row_ends.confirm(
            triangle.has_diagonal, samples in counts
        ):
            warnings.append(
                f"{origin} is read as {samples} samples, {told[-1]}, but its values leave that in "
                f"doubt. Give --ids with {longest} ids if it has one, or {longest + 1} if not."
            )
    shape = (triangle.entries(samples),) if triangle else (samples, samples)
    matrix = RawArray(origin, file, 0, shape, np.dtype(np.float64))
    header = Texts(form.header[-samples:]) if form.header and len(form.header) >= samples else None
    names = names if any(names) else Texts()
    sides = ["above"] * bool(header) + ["at the side"] * bool(names)
    told += ["PHYLIP"] if form.count else [f"names {' and '.join(sides)}" if sides else "no names"]
    return Numbers(matrix, names or header, header, told, warnings, triangle)


def _place(line: int, at: int) -> str:
    return f"line {line}, value {at + 1}"


class _RowEnds:
    """Whether the rows of a triangle end on its diagonal, judged by the values beside those ends.

    In any kernel, K_ij is at most the mean of K_ii and K_jj. In any distance, it is at least that.
    """

    def __init__(self) -> None:
        self._ends, self._besides = array("d"), array("d")

    def add(self, from_the_end: Floats) -> None:
        if len(from_the_end) > 1 and len(self._ends) < 1000:
            self._ends.append(from_the_end[0])
            self._besides.append(from_the_end[1])

    def suggest_diagonal(self) -> bool:
        ends, besides = np.array(self._ends), np.array(self._besides)
        with np.errstate(invalid="ignore"):
            means = (ends[1:] + ends[:-1]) / 2
        # The entry that two rows share lies in the later row, or in the earlier one.
        tallies = [((means > v).sum(), (means < v).sum()) for v in (besides[1:], besides[:-1])]
        return any(20 * min(tally) < max(tally) for tally in tallies)

    def confirm(self, has_diagonal: bool, is_counted: bool) -> bool:
        """Samples in a row along a curve look like a diagonal too, but not like a constant one."""
        is_sure = is_counted or not has_diagonal or np.ptp(self._ends) < 1e-4
        return bool(is_sure and self.suggest_diagonal() == has_diagonal)


def _phylip(head: Head) -> Form | None:
    """A line with the number of samples, and then a name and its values for each."""
    first = "".join(head.rows[0])
    if sum(map(bool, head.rows[0])) > 1 or not first.isdecimal() or len(first) > 7:
        return None
    count, unwrapped = int(first), partial(_unwrapped, head, int(first))
    rows = [row for _, row in itertools.islice(unwrapped(), 2)]
    lengths = [len(row) - 1 for row in rows]
    known = [[0, 1], [count, count], [count, count - 1], [count - 1, count - 2]]
    # With numbers for names, [1, 2] could as well be the start of a triangle of whole numbers.
    if count < 3 or not (lengths in known or (lengths == [1, 2] and not is_number(rows[0][0]))):
        return None
    head.budget.grant(f"Reading {head.origin}", row_memory(10 * count, count))
    return Form(unwrapped(), lengths[0], lengths[1] - lengths[0], True, count=count)


def _unwrapped(head: Head, count: int) -> Iterator[tuple[int, Row]]:
    """PHYLIP's rows. They may go on in indented lines, and names may hold spaces."""
    lines = ((number, line) for number, line in enumerate(head.text.lines(), 1) if line.strip())
    start = 0
    row: Row = []
    for number, line in itertools.islice(lines, 1, None):
        words = line.split()
        if line[0].isspace() and 0 < len(row) <= count and is_value(words[0]):
            row += words
            continue
        if row:
            yield start, row
        if head.delimiter == "\t":
            name_words = len(line.strip().partition("\t")[0].split())
        else:
            name_words = next((i for i, w in enumerate(words) if i and is_value(w)), len(words))
        start, row = number, [" ".join(words[:name_words]), *words[name_words:]]
    yield start, row


def _triangle(head: Head) -> Form | None:
    for top in range(min(_TITLES, len(head.rows) - 2)):
        widths, rows = head.filled[top : top + _PROOF], head.rows[top:]
        steps = set(np.diff(widths).tolist())
        is_lower = steps == {1} and widths[0] <= 2
        if (is_lower or steps == {-1}) and all(is_value(c) for r in rows[:_PROOF] for c in r[1:]):
            is_named = _are_names([row[0] for row in rows], rows)
            if is_lower and widths[0] > 1 + is_named:
                return None
            header = head.whole_row(top - 1)[: head.filled[top - 1]] if top else None
            return Form(head.records(top), widths[0] - is_named, steps.pop(), is_named, header)
        if sum(map(is_number, rows[0])) > 1 and top:  # Only a header of numbers may be passed over.
            break
    return None


def _square(head: Head, options: ReadOptions) -> Form | None:
    """Its names may stand above, at the side, in both places or in neither."""
    width = head.width()
    if width < 3 or options.role == "features" or options.drop_columns:
        return None
    is_full = (
        filled <= width <= whole + 1 and sum(map(bool, row)) > 1
        for row, whole, filled in zip(head.rows, head.widths, head.filled, strict=True)
    )
    top = next(itertools.compress(itertools.count(), is_full), len(head.rows))
    if len(rows := head.rows[top:]) < 3 or min(map(len, rows[1:])) < 3:
        return None
    header, side = head.whole_row(top)[:width], [row[0] for row in rows[1:]]
    is_short = head.filled[top] < width and head.widths[top] < head.widths[top + 1]
    header, corner = header[: width - is_short], header[0]
    has_side, has_top = _are_names(side, rows[1:]), _are_names(header[1:], rows[1:])
    is_labelled = is_short or has_side or not (is_number(corner) or corner == rows[1][1])
    is_labelled &= options.header is not False
    is_stated = options.role or options.layout

    def is_likely(above: bool, beside: bool) -> bool:
        if options.header == (not above) or options.id_column not in (None, _ids(header, beside)):
            return False
        if above and beside and len(set(side) & set(header)) > max(1, len(side) / 2):
            return has_side or not is_number(corner)
        if _are_words(side) and not beside:
            return False
        if is_stated and (above or not has_side) and has_top >= above and has_side >= beside:
            return True
        return _is_symmetric([row[beside:] for row in rows[above:]])

    # By how many more rows than columns they give the file.
    labellings = {0: (is_labelled, is_labelled), 1: (True, False), -1: (False, True)}
    likely = {excess: one for excess, one in labellings.items() if is_likely(*one)}
    height = sum(1 for _ in itertools.islice(head.records(top), width + 2)) if likely else 0
    if height - width not in likely:
        return None
    above, beside = likely[height - width]
    is_plain = has_side or is_short or options.header or ID_NAME.fullmatch(corner[:99])
    if above and beside and not is_plain and _are_like_values(side, rows[1:]):
        raise InputError(
            f"{head.origin} starts with {corner!r:.40}, and its first row and column could be "
            "names or values. Give --header if they are names, or --no-header if they are values."
        )
    return Form(head.records(top + above), width - beside, 0, beside, header if above else None)


def _ids(header: Row, beside: bool) -> str:
    return header[0] if beside else "none"


def _are_words(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_value, cells)) < len(cells)


def _are_names(cells: Sequence[str], rows: Sequence[Row]) -> bool:
    """Whether they are words, or else distinct whole numbers among values that are not whole."""
    if _are_words(cells):
        return True
    has_fractions = any(re.search(r"[.,]\d*[1-9]", cell) for row in rows for cell in row[1:])
    return has_fractions and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _are_like_values(side: Sequence[str], rows: Sequence[Row]) -> bool:
    """Whether numbers at the side repeat, or are fractions in the range of the rest of the rows."""
    if len(set(side)) < len(side):
        return True
    own, rest = (
        np.array([float(cell.replace(",", ".")) for cell in cells if _PLAIN.fullmatch(cell)])
        for cells in (side, [cell for row in rows for cell in row[1:]])
    )
    is_inside = (rest.min(initial=np.inf) <= own) & (own <= rest.max(initial=-np.inf))
    return bool((own % 1).any() and 2 * is_inside.sum() > len(side))


def _is_symmetric(rows: Sequence[Row]) -> bool:
    """Whether the corner of these rows is symmetric, and not merely by being constant."""
    side = min(len(rows), *map(len, rows))
    parser = Parser("", ";", True, "")
    try:
        values = np.array([parser.parse(row[:side], str) for row in rows[:side]])
    except InputError:
        return False
    is_varied = side > 2 and len(np.unique(values)) > 1
    return is_varied and np.allclose(values, values.T, 1e-3, 0, equal_nan=True)
