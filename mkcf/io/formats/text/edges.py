"""A list of edges, parsed once into a temporary file. Memory grows only with the samples."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mkcf.errors import InputError
from mkcf.io.formats.text import delimited
from mkcf.io.formats.text.columns import FAMILY_NAME, ID_NAME, Columns
from mkcf.io.formats.text.delimited import Row, is_number
from mkcf.io.formats.text.head import Head
from mkcf.io.formats.text.numbers import Numbers, require_room_for
from mkcf.io.formats.text.parser import Parser, is_value
from mkcf.io.ids import Texts, repeats
from mkcf.io.sources.edge_list import EdgeList, EdgeWriter, whole_number
from mkcf.io.sources.tree import Names
from mkcf.options import ReadOptions

_END_NAMES = re.compile(
    r"(?i)#? ?(source|src|from|query)\w*\t(target|dst|to|subject|ref)\w*"
    r"|#? ?([a-z_]*(id|node|gene|protein|sample|var)[_. ]?)[1a]\t#?\3[2b]|level_0\tlevel_1"
)
_WIDEST = 16  # BLAST's table has 12 columns
_LEAST_ROWS = 10


def looks_like_edges(head: Head) -> bool:
    """Whether the first two columns could name distinct pairs of samples."""
    width = head.width()
    rows = [row for row, whole in zip(head.rows, head.widths, strict=True) if whole >= width]
    if not 2 <= width <= _WIDEST or len(rows) < _LEAST_ROWS:
        return False
    if _names_ends(rows[0]):
        return True
    first = int(head.has_row_numbers(1))
    pairs = [(row[first], row[first + 1]) for row in rows[1:]]
    if len({pair for pair in pairs if pair[0] != pair[1]}) < 0.7 * len(pairs):
        return False
    if not any(is_number(end) for pair in pairs for end in pair):
        return True
    repeated = max(sum(a[i] == b[i] for a, b in itertools.pairwise(pairs)) for i in (0, 1))
    is_whole = all(whole_number(end) is not None for pair in pairs for end in pair)
    return is_whole and (width - first <= 3 or 2 * repeated > len(pairs))


def read_edges(head: Head, options: ReadOptions, stated_ids: Names | None) -> Numbers:
    """The samples are `stated_ids`, or else those of the edges."""
    origin = head.origin
    columns, top = _find_columns(head, options)
    is_numbered = options.header is not False and head.has_row_numbers(top)
    *ends, value = _pick_columns(columns, options, is_numbered)
    advice = ". Name the values with --value-column or, if that line is a header, add --header."
    parser, writer = Parser(origin, head.delimiter, True, advice), EdgeWriter(origin, stated_ids)
    skipped = next(head.records(top - 1))[0] if top else 0
    families = [None if stated_ids else _family_of(end, columns) for end in ends]
    for lines, cells in delimited.column_blocks(head.text, head.delimiter, columns.width, skipped):
        firsts, seconds = (list(map(str.strip, cells[end])) for end in ends)
        for line in _lines_without_id(lines, firsts, seconds):
            raise InputError(f"{origin}: line {line} lacks an id. Mend or remove that line.")
        values = np.ones(len(lines))
        if value is not None:
            values = parser.parse(cells[value], partial(_place, lines, columns.name(value)))
        for at in np.flatnonzero(np.isnan(values) & (options.missing != "skip")).tolist():
            raise InputError(
                f"{origin}: line {lines[at]} has a missing value. "
                'Add --missing skip if it means "not a neighbour".'
            )
        for names, family in zip((firsts, seconds), families, strict=True):
            if family is not None:
                names[:] = map("\t".join, zip(cells[family], names, strict=True))
        writer.add(firsts, seconds, values)
    edges, ids = writer.finish()
    require_room_for(ids, origin, head.budget)
    if None not in families:
        ids = _without_families(ids)
    if name := next((name for name in ids if name.startswith("#")), None):
        raise InputError(
            f"{origin} has the id {name!r:.60}, but lines that start with # are comments. "
            "Take the # off the ids."
        )
    if not columns.header and options.header is None:
        columns.warnings += _doubt_first_row(head.rows[top][: columns.width], edges, value is None)
    if stated_ids and ID_NAME.fullmatch(ids[0][:99]):
        columns.warnings.append(
            f"{stated_ids.origin}: {ids[0]!r} is read as a sample. If it is a header, remove it."
        )
    told = [
        f"{edges.stored:,} edges",
        delimited.describe(head.delimiter),
        "with a header" if columns.header else "no header",
        f"ids in columns {columns.name(ends[0])} and {columns.name(ends[1])}",
        "no values" if value is None else f"values in column {columns.name(value)}",
    ]
    return Numbers(edges, ids, None, told + parser.finish(), columns.warnings)


def _doubt_first_row(row: Row, edges: EdgeList, has_no_values: bool) -> Iterator[str]:
    """A warning if it could be pandas' default names, or names above two columns of words."""
    if row == ["0", "1", "2"] or (has_no_values and edges.starts_alone()):
        yield (
            f"{edges.origin}: its first row ({', '.join(row)[:80]}) is read as an edge. If it is a "
            "header, add --header; if not, --no-header."
        )


def _find_columns(head: Head, options: ReadOptions) -> tuple[Columns, int]:
    """The columns, and how many rows come before the first edge."""
    width, rows = head.width(), head.rows
    is_title = (
        not filled <= width <= whole or sum(map(bool, row)) < 2 or _is_comment(row, below)
        for row, below, whole, filled in zip(
            rows, [*rows[1:], [""]], head.widths, head.filled, strict=False
        )
    )
    top = sum(itertools.takewhile(bool, is_title))
    if width < 2 or top == len(rows):
        raise InputError(
            f"{head.origin} has no two columns of ids, so it is no list of edges. "
            "Give the --delimiter, or leave out --layout edges."
        )
    first, has_header = rows[top][:width], options.header
    if has_header is None:
        below = [*zip(*(row for row in rows[top + 1 :] if len(row) > 1), strict=False)]
        numeric = [all(map(is_value, cells)) and any(map(is_number, cells)) for cells in below]
        has_words = not all(map(is_value, itertools.compress(first, numeric)))
        # Below a header, its first two words are no ids. Otherwise it is an edge with a bad value.
        ends = set(itertools.chain(*below[:2]))
        is_edge = all(end in ends or is_number(end) for end in first[:2])
        has_header = (has_words and not is_edge) or _names_ends(first) or first[0][:1] in ("", "#")
    if top + has_header == len(rows):
        raise InputError(f"{head.origin} has a header or comments (#), but no edges.")
    header = head.whole_row(top)[:width] if has_header else None
    if not header and options.header is not False and head.has_row_numbers(top):
        header = ["", *head.whole_row(top - 1)][:width]  # R's header is one short.
    return Columns(head.origin, width, header), top + has_header


def _pick_columns(
    columns: Columns, options: ReadOptions, has_row_numbers: bool
) -> tuple[int, int, int | None]:
    """Those of the two ends, and of the values if there are any."""
    kept, value = columns.without(options.drop_columns), None
    kept = [i for i in kept if i >= has_row_numbers and not FAMILY_NAME.fullmatch(columns.name(i))]
    if options.value_column is not None:
        value = columns.find(options.value_column, "--value-column")
    elif len(kept) > 2:
        value = kept[2]
        if columns.header and len(kept) > 3:
            columns.warnings.append(
                f"{columns.origin}: the values are taken from {columns.name(value)}, the first of "
                f"{columns.names(kept[2:])}. Choose with --value-column."
            )
    if len(kept) < 2 or value in kept[:2]:
        raise InputError(
            f"The first two columns of {columns.origin} must be the ids, and another the values. "
            "Check --drop-columns and --value-column."
        )
    if value is None and options.role == "distance":
        raise InputError(f"{columns.origin} has no column of distances. Leave out --as distance.")
    if value is not None and options.role is None:
        raise InputError(
            f"{columns.origin} has values in column {columns.name(value)}. Say what they are: "
            "--as distance if small means near, or --as kernel if large does."
        )
    return kept[0], kept[1], value


def _family_of(end: int, columns: Columns) -> int | None:
    """The column of PLINK's and KING's tables that gives an end's family."""
    return next((i for i in reversed(range(end)) if FAMILY_NAME.fullmatch(columns.name(i))), None)


def _without_families(ids: Texts) -> Texts:
    """As in PLINK's id files: the individual ids or, if some repeat, FAMILY_INDIVIDUAL."""
    own = Texts(name.partition("\t")[2] for name in ids)
    return Texts(name.replace("\t", "_") for name in ids) if len(repeats(own)) else own


def _is_comment(row: Row, below: Row) -> bool:
    """Of several rows that start with #, only the last can be the header."""
    return row[0] == "#" or (row[0].startswith("#") and below[0].startswith("#"))


def _names_ends(row: Row) -> bool:
    names = [cell for cell in row if cell and not FAMILY_NAME.fullmatch(cell)]
    return bool(_END_NAMES.fullmatch("\t".join(cell[:99] for cell in names[:2])))


def _lines_without_id(lines: Sequence[int], *ends: Row) -> Iterator[int]:
    return (lines[names.index("")] for names in ends if "" in names)


def _place(lines: Sequence[int], column: str, at: int) -> str:
    return f"line {lines[at]}, column {column}"
