"""Matrices of pairs: squares, ragged triangles and PHYLIP's in text, and PLINK's and GCTA's.

The last two are known by their names, and shaped by their id files.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mkcf.errors import InputError
from mkcf.io.binary import BinaryFile
from mkcf.io.formats.contents import Contents, FoundMatrix, IdList
from mkcf.io.formats.edges import read_edges
from mkcf.io.formats.table import ID_NAME
from mkcf.io.formats.text import Head, Parser, Row, Text, filled_length, is_number, is_value
from mkcf.io.formats.text_table import TextTable
from mkcf.io.ids import Texts, repeats
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.dense import Triangle
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.tree import Names
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.types import Floats

_SIDE = 64  # of the corner by which a file is judged
_PHYLIP_NAME = 10  # characters
_WRAPPED_VALUE_BYTES = 512  # for each value of a row that is put together from its lines
_TITLES = 8  # the most rows above a triangle
_PLAIN = re.compile(r"(?ai)-?\d+([.,]\d*)?(e[-+]?\d+)?")
_PROOF = 6  # rows that must each be one longer or shorter than the last
_JUDGED_ROWS = 1000  # whose ends show whether a triangle has a diagonal
PLINK_NAME = re.compile(r"(.*\.(rel|grm|king|mibs|m?dist))(\.gz|\.zst|\.bin|\.sp|\.id)?")


@dataclass(frozen=True)
class Form:
    """How a matrix lies in the rows of a file."""

    rows: Iterable[tuple[int, Row]]  # those with values, each with its line number
    first_length: int  # how many values the first row has
    growth: int  # 1 in a lower triangle, -1 in an upper one, and 0 in a square
    is_named: bool  # whether each row starts with its sample's name
    header: Row | None = None
    count: int | None = None  # of the samples, as PHYLIP's first line gives it


class _Corner:
    """The top left of a file, as deep for wide rows as for narrow ones."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.rows: list[Row] = []
        self.widths: list[int] = []
        self.filled: list[int] = []  # the widths without empty cells at the end
        for _, row in itertools.islice(self.records(), _SIDE):
            self.rows.append([cell.strip() for cell in row[:_SIDE]])
            self.widths.append(len(row))
            self.filled.append(filled_length(row))

    def records(self, skipped: int = 0) -> Iterator[tuple[int, Row]]:
        """Whole rows, each with its line number."""
        filled = (record for record in self.head.records() if any(map(str.strip, record[1])))
        return itertools.islice(filled, skipped, None)

    def whole_row(self, number: int) -> Row:
        return [cell.strip() for cell in next(self.records(number))[1]]


def find_form(head: Head, options: ReadOptions) -> Form | None:
    """None if the file does not show itself to be a matrix of pairs."""
    corner = _Corner(head)
    if len(corner.rows) < 3:
        return None
    return _phylip(head) or _triangle(corner) or _square(corner, options)


def read_pairs(head: Head, form: Form, ids: IdList | None, options: ReadOptions) -> Contents:
    """The `ids` that came with a triangle help to settle whether it has a diagonal."""
    origin = head.origin
    file = ScratchFile()
    names = Texts()
    row_ends: list[list[float]] = []
    parser = Parser(origin, head.delimiter, True, ". Correct it, or give the --delimiter.")
    length = form.first_length - form.growth
    rows = 0
    for line, row in form.rows:
        length += form.growth
        rows += 1
        cells = row[form.is_named :]
        if not filled_length(cells) <= length <= len(cells):
            raise InputError(
                f"{origin}: line {line} has {filled_length(cells)} values, where the rows above "
                f"call for {max(length, 0)}. Mend that line, or check that the file is whole."
            )
        values = parser.parse(cells[:length], partial(_place, line))
        if form.count and options.role == "distance":
            values[values == -1] = np.inf  # PHYLIP's mark for a pair too far apart to measure
        file.append(values)
        if len(values) > 1 and len(row_ends) < _JUDGED_ROWS:
            row_ends.append(values[[-1, -2] if form.growth > 0 else [0, 1]].tolist())
        names.extend(map(str.strip, row[: form.is_named]))
    longest = max(form.first_length, length)
    if (form.count or rows) != rows or (form.growth < 0 and length > 1):
        wanted = form.count or longest
        raise InputError(f"{origin} has {rows} rows of {wanted}. Check that it is whole.")
    told = [head.description, *parser.finish()]
    samples = rows
    triangle = None
    warnings: list[str] = []
    if form.growth:
        name_counts = len(names), len(form.header or ())
        samples, warnings = _count_samples(origin, longest, form.count, ids, name_counts, row_ends)
        triangle = Triangle("lower" if form.growth > 0 else "upper", samples == longest)
        told.append("with its diagonal" if triangle.has_diagonal else "with no diagonal")
    shape = (triangle.entries(samples),) if triangle else (samples, samples)
    matrix = RawArray(origin, file, 0, shape, np.dtype(np.float64))
    beside = Names(origin, names) if any(names) else None
    above = None
    if form.header and len(form.header) >= samples:
        above = Names(origin, Texts(form.header[-samples:]))
    sides = " and ".join(["above"] * bool(above) + ["at the side"] * bool(beside))
    told.append("PHYLIP" if form.count else f"names {sides}" if sides else "no names")
    found = FoundMatrix("", matrix, False, above, ", ".join(told), is_pairs=True, triangle=triangle)
    return Contents([found], beside or above, warnings=warnings)


def _count_samples(
    origin: str,
    longest: int,
    stated: int | None,
    ids: IdList | None,
    name_counts: Sequence[int],
    row_ends: list[list[float]],
) -> tuple[int, list[str]]:
    """A triangle has as many samples as its longest row has values, or one more with no diagonal.

    Returns their number, and any warning that it is in doubt.
    """
    ends, besides = np.reshape(row_ends, (-1, 2)).T
    seems_diagonal = _seem_diagonal(ends, besides)
    # Samples in a row along a curve look like a diagonal too, but not like a constant one.
    is_diagonal = seems_diagonal and max(ends.tolist()) - min(ends.tolist()) < 1e-4
    likelier_first = [longest, longest + 1] if seems_diagonal else [longest + 1, longest]
    if stated in likelier_first:
        return stated, []
    for samples in likelier_first:
        if ids and ids.for_samples(samples):
            if samples > longest and is_diagonal:
                raise InputError(
                    f"The rows of {origin} end on a diagonal, so it has {longest} samples, but "
                    f"{ids.origin} has {ids.size} ids. If the first is a header, remove it."
                )
            return samples, []
    samples = next((n for n in name_counts if n in likelier_first), likelier_first[0])
    is_sure = samples in name_counts or samples > longest or is_diagonal
    if is_sure and samples == likelier_first[0]:
        return samples, []
    return samples, [
        f"{origin} is read as {samples} samples, but its values leave in doubt whether it has a "
        f"diagonal. Give --ids with {longest} ids if it has one, or {longest + 1} if not."
    ]


def _place(line: int, at: int) -> str:
    return f"line {line}, value {at + 1}"


def _seem_diagonal(ends: Floats, besides: Floats) -> bool:
    """Whether the rows of a triangle end on its diagonal, judged by the values beside those ends.

    In any kernel, K_ij is at most the mean of K_ii and K_jj. In any distance, it is at least that.
    """
    with np.errstate(invalid="ignore"):
        means = (ends[1:] + ends[:-1]) / 2
    # The entry that two rows share lies in the later row, or in the earlier one.
    tallies = [((means > v).sum(), (means < v).sum()) for v in (besides[1:], besides[:-1])]
    return any(20 * min(tally) < max(tally) for tally in tallies)


def _phylip(head: Head) -> Form | None:
    """A line with the number of samples, and then a name and its values for each."""
    first = "".join(head.rows[0])
    if sum(map(bool, head.rows[0])) > 1 or not first.isdecimal() or len(first) > 7:
        return None
    count = int(first)
    has_padded_names = _has_padded_names(head)
    rows = [row for _, row in itertools.islice(_unwrapped(head, count, has_padded_names), 2)]
    lengths = [len(row) - 1 for row in rows]
    known = [[0, 1], [count, count], [count, count - 1], [count - 1, count - 2]]
    # With numbers for names, [1, 2] could as well be the start of a triangle of whole numbers.
    if count < 3 or not (lengths in known or (lengths == [1, 2] and not is_number(rows[0][0]))):
        return None
    head.budget.grant(f"Reading {head.origin}", _WRAPPED_VALUE_BYTES * count)
    growth = lengths[1] - lengths[0]
    return Form(_unwrapped(head, count, has_padded_names), lengths[0], growth, True, count=count)


def _has_padded_names(head: Head) -> bool:
    """PHYLIP itself pads each name to ten characters, so that a name may end in a number."""
    lines = list(itertools.islice(head.text.lines(), 1, _SIDE))
    starts = [line.ljust(_PHYLIP_NAME + 1)[: _PHYLIP_NAME + 1] for line in lines if line[0] > " "]
    later_words = (word for start in starts for word in start.split()[1:])
    if "\t" in lines[0] or any(is_value(w) and not w.isdecimal() for w in later_words):
        return False
    has_decimals = any("." in cell for row in head.rows[1:] for cell in row[1:])
    is_aligned = all(" " in start[-2:] or "\n" in start for start in starts)
    return has_decimals and is_aligned and any(start.endswith("  ") for start in starts)


def _unwrapped(head: Head, count: int, has_padded_names: bool) -> Iterator[tuple[int, Row]]:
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
        if "\t" in line:
            name_words = len(line.strip().partition("\t")[0].split())
        elif has_padded_names:
            name_words = len(line[:_PHYLIP_NAME].split())
        else:
            name_words = next((i for i, w in enumerate(words) if i and is_value(w)), len(words))
        start = number
        row = [" ".join(words[:name_words]), *words[name_words:]]
    yield start, row


def _triangle(corner: _Corner) -> Form | None:
    for top in range(min(_TITLES, len(corner.rows) - 2)):
        widths = corner.filled[top : top + _PROOF]
        rows = corner.rows[top:]
        steps = set(np.diff(widths).tolist())
        is_lower = steps == {1} and widths[0] <= 2
        if (is_lower or steps == {-1}) and all(is_value(c) for r in rows[:_PROOF] for c in r[1:]):
            is_named = _are_names([row[0] for row in rows], rows)
            if is_lower and widths[0] > 1 + is_named:
                return None
            header = corner.whole_row(top - 1)[: corner.filled[top - 1]] if top else None
            return Form(corner.records(top), widths[0] - is_named, steps.pop(), is_named, header)
        if sum(map(is_number, rows[0])) > 1 and top:  # Only a header of numbers may be passed over.
            break
    return None


def _square(corner: _Corner, options: ReadOptions) -> Form | None:
    """Its names may stand above, at the side, in both places or in neither."""
    width = corner.head.width
    if width < 3 or options.role == "features" or options.drop_columns:
        return None
    is_full = (
        filled <= width <= whole + 1 and sum(map(bool, row)) > 1
        for row, whole, filled in zip(corner.rows, corner.widths, corner.filled, strict=True)
    )
    top = next(itertools.compress(itertools.count(), is_full), len(corner.rows))
    rows = corner.rows[top:]
    if len(rows) < 3 or min(map(len, rows[1:])) < 3:
        return None
    header = corner.whole_row(top)[:width]
    side = [row[0] for row in rows[1:]]
    is_short = corner.filled[top] < width and corner.widths[top] < corner.widths[top + 1]
    top_left = header[0]
    header = header[: width - is_short]
    has_side = _are_names(side, rows[1:])
    has_top = _are_names(header[1:], rows[1:])
    is_labelled = is_short or has_side or not (is_number(top_left) or top_left == rows[1][1])
    is_labelled &= options.header is not False
    is_stated = options.role or options.layout

    def is_likely(above: bool, beside: bool) -> bool:
        id_column = header[0] if beside else "none"
        if options.header == (not above) or options.id_column not in (None, id_column):
            return False
        if above and beside and len(set(side) & set(header)) > max(1, len(side) / 2):
            return has_side or not is_number(top_left)
        if _are_words(side) and not beside:
            return False
        if is_stated and (above or not has_side) and has_top >= above and has_side >= beside:
            return True
        return _is_symmetric([row[beside:] for row in rows[above:]])

    # By how many more rows than columns they give the file.
    labellings = {0: (is_labelled, is_labelled), 1: (True, False), -1: (False, True)}
    likely = {excess: one for excess, one in labellings.items() if is_likely(*one)}
    height = sum(1 for _ in itertools.islice(corner.records(top), width + 2)) if likely else 0
    if height - width not in likely:
        return None
    above, beside = likely[height - width]
    is_plain = has_side or is_short or options.header or ID_NAME.fullmatch(top_left[:99])
    if above and beside and not is_plain and _are_like_values(side, rows[1:]):
        raise InputError(
            f"{corner.head.origin} starts with {top_left!r:.40}, and its first row and column "
            "could be names or values. Give --header if they are names, or --no-header if they "
            "are values."
        )
    return Form(corner.records(top + above), width - beside, 0, beside, header if above else None)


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


def read_plink(
    origin: str, text: Text | None, options: ReadOptions, stated_ids: IdList | None, budget: Budget
) -> Contents | None:
    """None unless the file is one of PLINK's or GCTA's. `text` is None for a binary one."""
    name = PLINK_NAME.fullmatch(origin)
    if name is None:
        return None
    stem, kind, suffix = name.groups()
    id_file = f"{stem}.id"
    has_ids = Path(id_file).is_file()
    if text and not has_ids:
        return None
    ids = read_plink_ids(Text(id_file, id_file, options.encoding)) if has_ids else None
    known = ids or stated_ids
    if known is None:
        raise InputError(f"{origin} needs its ids. Put {id_file} beside it, or give --ids.")
    own = ReadOptions("distance" if kind.endswith("dist") else "kernel", missing=options.missing)
    if text is None:
        contents = Contents([_shape_binary(origin, known)])
    elif kind == "grm":  # GCTA's lists of pairs. The sparse one counts from 0, and omits N.
        is_sparse = suffix == ".sp"
        numbers = IdList(known.origin, Texts(str(i + (not is_sparse)) for i in range(known.size)))
        own = replace(own, layout="edges", id_column="1,2", value_column="3" if is_sparse else "4")
        contents = read_edges(TextTable(Head(text, None, budget), own), own, numbers, budget)
    else:
        head = Head(text, None, budget)
        form = find_form(head, own)
        if form is None:
            raise InputError(f"{origin} is neither a square nor a triangle. Is it whole?")
        contents = read_pairs(head, form, known, own)
    found = replace(contents.matrices[0], role=own.role)
    if not found.half:  # The lower half is there in every form, and `square0` has no other.
        found = replace(found, half="upper" if options.layout == "upper" else "lower")
    return Contents([found], ids, warnings=contents.warnings, has_id_file=True)


def _shape_binary(path: str, ids: IdList) -> FoundMatrix:
    """No two of the six forms have the same size."""
    file = BinaryFile(path)
    count = ids.size - ids.may_have_header
    for triangle in (None, Triangle("lower", True), Triangle("lower", False)):
        shape = (triangle.entries(count),) if triangle else (count, count)
        for dtype in map(np.dtype, ("<f4", "<f8")):
            if np.prod(shape) * dtype.itemsize == file.size:
                matrix = RawArray(path, file, 0, shape, dtype)
                return FoundMatrix("", matrix, is_pairs=True, triangle=triangle)
    raise InputError(
        f"{path} has {file.size:,} bytes, which is no square or triangle of the {count} samples in "
        f"{ids.origin}. Check that both are whole, and from the same run."
    )


def read_plink_ids(text: Text) -> IdList:
    """The individual ids or, if some repeat, FAMILY_INDIVIDUAL."""
    header = next(text.lines(), "").split()
    column = 0 if header[:1] == ["#IID"] or len(header) == 1 else 1

    def joined(columns: slice) -> Texts:
        rows = (line.split() for line in text.lines() if not line.startswith(("#FID", "#IID")))
        return Texts("_".join(row[columns]) for row in rows if row)

    ids = joined(slice(column, column + 1))
    return IdList(text.origin, joined(slice(None)) if len(repeats(ids)) else ids)
