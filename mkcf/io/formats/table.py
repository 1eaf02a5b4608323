"""A table in any container: the roles of its columns, and its features as a matrix."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mkcf.errors import InputError, UsageError
from mkcf.io.formats.contents import LABEL_NAME, Contents, FoundMatrix
from mkcf.io.formats.text import MISSING, is_number
from mkcf.io.ids import Texts
from mkcf.io.sources.tree import Array, Names, first_few, inside
from mkcf.options import ReadOptions
from mkcf.types import Floats

# "text" is also dates and categories, "lists" is a vector in each cell, and "blank" has no name
# and no values.
Kind: TypeAlias = Literal["number", "text", "lists", "blank", "other"]

ID_NAME = re.compile(
    r"#?(?i:(.*[ _.]|sample|cell|row)?(ids?|names?|barcodes?)|index|sample|cell|unnamed: 0"
    r"|([ie]|uu)id)|.*[a-z]I[dD]"
)
FEATURE_NAME = re.compile(
    r"(?i)#?((gene|transcript|protein|peptide|metabolite|mirna|probe(set)?|feature|otu|asv|taxon)s?"
    r"|ensembl|entrez|hugo|hgnc|symbol|id_ref)([ _.]?(gene|id|name|symbol)s?)*"
)
FAMILY_NAME = re.compile("(?i)#?FID[12]?")  # PLINK's family id, which stands before a sample's own
TOTAL_NAME = re.compile(r"(?i)(grand )?totals?:?|sum|mean|average")
# Numbers that describe a gene, and stand beside the samples where those are the columns.
_ANNOTATION_NAME = re.compile(
    r"(?i)#?((gene|transcript|effective|chrom)[ _.]?)?(start|end|stop|length|width)"
    r"|chr(om(osome)?)?|strand|entrez.*"
)
_DATE_NAME = re.compile(r"(?i)(.*[ _.])?(date|datetime|timestamp)")  # perhaps as a count of days
_END = r"([_. ]?(node|id|name|file|gene|genome|protein|label|index))*"
_END_NAMES = re.compile(
    rf"(?i)#? ?(source|src|from|query){_END}\t#?(target|dst|to|subject|ref|reference){_END}"
    r"|#? ?(?P<stem>[a-z_]*(id|node|gene|protein|sample|var)[_. ]?)[1a]\t#?(?P=stem)[2b]"
    r"|q(?P<field>seqid|acc(ver)?)\ts(?P=field)|level_0\tlevel_1"
)
_AS_FLOAT = re.compile(r"[0-9]{1,15}\.0*|[0-9](\.[0-9]+)?[eE]\+(0[0-9]|1[0-4])")
_LONGEST_ID = 200  # longer text is a document, not its name
_WIDEST_EDGES = 32  # BLAST's table has 12 columns


class Rows(NamedTuple):
    """Some columns of consecutive rows."""

    places: Sequence[int]  # of the rows, for `Table.place`
    texts: list[Any]  # a list for each column, with any spaces around its cells
    numbers: Floats  # rows x columns


class Table(ABC):
    """Typed columns, which have names unless `header` is None."""

    origin: str
    width: int
    header: list[str] | None = None
    index: Sequence[int] = ()  # the columns that the writer set apart as the rows' names
    warnings: list[str]

    @abstractmethod
    def kind(self, column: int) -> Kind: ...

    @abstractmethod
    def cells(self, column: int) -> list[str]:
        """A column's first values, as text."""

    @abstractmethod
    def blocks(
        self, texts: Sequence[int], numbers: Sequence[int] = (), may_pack: bool = False
    ) -> Iterator[Rows]:
        """A few columns, from the first row to the last. A missing number is NaN.

        With `may_pack`, short ASCII text may come as an array of bytes, which is far quicker.
        """

    @abstractmethod
    def matrix(
        self, columns: Sequence[int], id_column: int | None, allows_gaps: bool
    ) -> tuple[Array, Texts]:
        """Columns of numbers, or one of lists, copied to a scratch file; and the rows' ids."""

    @abstractmethod
    def require_room(self, rows: int, row_bytes: int) -> None:
        """For the rows that have been read. A refusal names enough for them all."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a user finds a row."""

    def layout(self) -> list[str]:
        """What had to be guessed of the table's form."""
        return []

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.origin}: {message}")

    def find(self, name: str, flag: str) -> int:
        """A column by its name, in any letter case, or else by its number from 1 or as #1."""
        digits = name.removeprefix("#")
        number = int(digits) if digits.isdecimal() and 1 <= int(digits) <= self.width else None
        header = self.header or []
        if name not in header:
            header = [cell.casefold() for cell in header]
            name = name.casefold() if name.casefold() in header else name
        if header.count(name) == 1:
            named = header.index(name)
            if number not in (None, named + 1):
                self.warn(
                    f"{flag} {name} takes the column with that name, which is number {named + 1}. "
                    f"For column number {number}, write '#{number}'."
                )
            return named
        if number is None:
            raise InputError(
                f"{flag} {name} does not name exactly one column of {self.origin}, which has "
                f"{self.names(range(self.width))}. Give a name, or a number from 1."
            )
        return number - 1

    def name(self, column: int) -> str:
        return (self.header[column][:60] if self.header else "") or str(column + 1)

    def names(self, columns: Iterable[int]) -> str:
        return first_few([self.name(column) for column in itertools.islice(columns, 13)])

    def is_whole(self, column: int) -> bool:
        return all(cell.lstrip("-").isdecimal() for cell in self.cells(column))

    def is_distinct(self, column: int) -> bool:
        cells = self.cells(column)
        return all(cells) and len(set(cells)) == len(cells)

    def is_key(self, column: int) -> bool:
        """Whether the first values are short text or whole numbers, and all differ."""
        if self.kind(column) == "number":
            return self.is_whole(column) and self.is_distinct(column)
        is_text = self.kind(column) == "text" and self.is_distinct(column)
        return is_text and max(map(len, self.cells(column)), default=0) <= _LONGEST_ID


class Roles:
    """Which columns of a table are ids, features, labels or the ends of edges.

    The options decide first, then the columns' names, and then their types and first values.
    """

    def __init__(self, table: Table, options: ReadOptions, picked: int | None = None) -> None:
        """A `picked` column is the one to be read, and so is never taken for the ids."""
        self._table = table
        self._options = options
        dropped = {table.find(name, "--drop-columns") for name in options.drop_columns}
        in_order = dict.fromkeys([*table.index, *range(table.width)])
        self.columns = [i for i in in_order if i not in dropped and table.kind(i) != "blank"]
        self._row_numbers = [
            i for i in table.index if table.header and not table.header[i] and table.is_whole(i)
        ]
        self._families = self.named(FAMILY_NAME)
        self.ids = None if options.layout == "edges" else self._find_ids(picked)
        no_data = {self.ids, *self._row_numbers}
        if self.ids is not None:
            no_data |= {*self._families, *table.index}
        self.columns = [i for i in self.columns if i not in no_data]

    def named(self, pattern: re.Pattern[str]) -> list[int]:
        header = self._table.header
        return [i for i in self.columns if header and pattern.fullmatch(header[i][:99])]

    def description(self) -> str:
        side = "feature names" if self._options.transpose else "ids"
        ids = f"no {side}" if self.ids is None else f"{side} in column {self._table.name(self.ids)}"
        return ", ".join([*self._table.layout(), ids])

    def _find_ids(self, picked: int | None) -> int | None:
        table = self._table
        stated = self._options.id_column
        if stated is not None:
            return None if stated == "none" else table.find(stated, "--id-column")
        if len(self.columns) < 2:
            return None
        passed_over = {picked, *self._families, *self.named(LABEL_NAME)}
        candidates = [i for i in self.columns if i not in passed_over]
        index = [i for i in table.index if i in candidates]
        if index and (index[0] not in self._row_numbers or len(self.columns) == 2):
            return index[0]
        if self._starts_with_families():
            self._families = [0]
            table.warn(
                "left out column 1, which looks like families before the ids. "
                "If it is a feature, add --id-column 2."
            )
            return 1
        candidates = [i for i in candidates if i not in index]
        first = [i for i in self.columns[len(index) :][:1] if i in candidates]
        named = [i for i in self.named(ID_NAME) if i in candidates]
        words = [i for i in candidates if table.kind(i) == "text"]
        best_first = itertools.chain(
            filter(table.is_key, named),
            (i for i in named if i in first or (i in words and self._is_varied(i))),
            filter(table.is_key, words),
            itertools.filterfalse(self._is_numbering, index),
            (i for i in first if i in words and self._is_varied(i)),
            filter(self._is_numbering, first),
            (i for i in words if table.name(i).casefold() == "id"),
            index,
        )
        return next(best_first, None)

    def _starts_with_families(self) -> bool:
        """PLINK 1 writes no header above a sample's family and its own id."""
        table = self._table
        if table.header or self.columns[:2] != [0, 1] or table.width < 4 or not table.is_key(1):
            return False
        families = table.cells(0)
        if table.kind(1) == "text":
            return table.is_whole(0) or families == table.cells(1)
        is_trivial = families == table.cells(1) or set(families) == {"0"}
        return is_trivial and not any(map(table.is_whole, self.columns[2:]))

    def _is_varied(self, column: int) -> bool:
        cells = self._table.cells(column)
        return len(set(cells)) > len(cells) / 2 and max(map(len, cells)) <= _LONGEST_ID

    def _is_numbering(self, column: int) -> bool:
        """Whether whole numbers have leading zeros, or count up by one."""
        cells = self._table.cells(column)
        if not cells or not all(map(str.isdecimal, cells)):
            return False
        is_padded = any(len(cell) > 1 and cell[0] == "0" for cell in cells)
        steps = np.diff([int(cell[:18]) for cell in cells])
        return is_padded or (len(cells) >= 5 and bool((steps == 1).all()))

    def features(self, is_block: bool) -> list[int]:
        """The columns of numbers. Those of a block are old samples, whatever their names."""
        table = self._table
        options = self._options
        others = [table.name(i) for i in self.columns if table.kind(i) != "number"]
        if others:
            table.warn(f"left out the columns of text, dates or categories: {', '.join(others)}.")
        columns = [i for i in self.columns if table.kind(i) == "number"]
        rules = {"labels": LABEL_NAME, "dates": _DATE_NAME}
        if options.transpose:
            rules["annotations of genes"] = _ANNOTATION_NAME
        for what, pattern in {} if options.drop_columns or is_block else rules.items():
            named = [i for i in self.named(pattern) if i in columns]
            if named:
                columns = [i for i in columns if i not in named]
                table.warn(
                    f"left out {table.names(named)}, named like {what}. "
                    "--drop-columns takes the place of this rule."
                )
        if not columns:
            raise InputError(f"{table.origin} has no column of numbers ({self.description()}).")
        if options.transpose:
            suspects = [*self.named(TOTAL_NAME), *self.named(_ANNOTATION_NAME)]
            for name in (table.name(i) for i in suspects if i in columns):
                table.warn(f"column {name} is read as a sample. If it is none, use --drop-columns.")
        elif not is_block:
            self._doubt_features(columns)
        return columns

    def _doubt_features(self, columns: list[int]) -> None:
        """Warn that the features may include ids, or may be the rows."""
        table = self._table
        whole = list(itertools.islice(filter(table.is_whole, columns), 3))
        if len(whole) > 2:  # Among counts, distinct whole numbers are no sign, except in front.
            whole = whole[:1] if whole[0] == columns[0] and self.ids is None else []
        suspects = [i for i in self.named(ID_NAME) if i in columns]
        suspects += [i for i in whole if table.is_distinct(i) and len(table.cells(i)) >= 20]
        if suspects:
            table.warn(
                f"column {table.name(suspects[0])} is read as a feature, but looks like ids. "
                "If it is, use --id-column or --drop-columns."
            )
        id_name = "" if self.ids is None or self._options.id_column else table.name(self.ids)
        if FEATURE_NAME.fullmatch(id_name):
            table.warn(
                f"each {id_name} is read as a sample. If the samples are the columns, add "
                "--transpose. To cluster the rows without this warning, add "
                f"--id-column {id_name!r}."
            )

    def labels(self, picked: int | None, flag: str, by_name: bool) -> int:
        """The `picked` column, the only one or, `by_name`, the one that is named like labels."""
        table = self._table
        candidates = (by_name and self.named(LABEL_NAME)) or self.columns
        if len(self.columns) == 2 and self.ids is None and self._options.id_column is None:
            first, second = self.columns
            if first != picked and table.is_key(first) and not table.is_distinct(second):
                self.ids = first  # numbers, in no order
                return second
        if picked is not None:
            return picked
        if len(candidates) != 1:
            advice = flag if by_name else f"{flag} {table.origin}::COLUMN"
            raise InputError(
                f"{table.origin} has no one column that is plainly meant. Pick one of "
                f"{table.names(range(table.width))} with {advice}."
            )
        return candidates[0]

    def ends(self) -> tuple[list[int], bool]:
        """The two ends of each edge, and whether they were named rather than taken as they came."""
        table = self._table
        if self._options.id_column is not None:
            names = self._options.id_column.split(",")
            ends = [table.find(name.strip(), "--id-column") for name in names]
            if len(ends) != 2 or ends[0] == ends[1]:
                raise UsageError("With --layout edges, --id-column names two columns, as in A,B.")
            return ends, True
        named = named_ends(table.header or [])
        if named:
            return named, True
        ends = [i for i in self.columns if i not in self._families][:2]
        if len(ends) < 2:
            raise InputError(
                f"{table.origin} has no two columns of ids, so it is no list of edges. "
                "Give the --delimiter, or leave out --layout edges."
            )
        for end in itertools.filterfalse(self.could_be_ids, ends):
            raise self.no_end(end, "decimals")
        return ends, False

    def could_be_ids(self, column: int) -> bool:
        if self._table.kind(column) != "number":
            return self._table.kind(column) == "text"
        numbers = filter(is_number, self._table.cells(column))
        return all(whole_number(cell.lstrip("-")) is not None for cell in numbers)

    def no_end(self, column: int, content: str) -> InputError:
        return InputError(
            f"{self._table.origin}: the first two columns are taken for the ends of the edges, but "
            f"column {self._table.name(column)} holds {content}. Name the ends with "
            "--id-column A,B."
        )

    def families(self, ends: list[int]) -> list[int]:
        """The columns that give each end's family in PLINK's and KING's tables, or none."""
        before = [[i for i in self._families if i < end] for end in ends]
        return list(map(max, before)) if all(before) else []

    def edge_values(self, ends: list[int]) -> int | None:
        """The first numbers after the ends, or else before them."""
        table = self._table
        if self._options.value_column is not None:
            value = table.find(self._options.value_column, "--value-column")
            if value in ends or (table.kind(value) != "number" and table.header):
                raise InputError(f"Column {table.name(value)} of {table.origin} holds no values.")
            return value
        others = [i for i in self.columns if i not in (*ends, *self._families)]
        others.sort(key=lambda column: column < max(ends))
        numbers = [i for i in others if table.kind(i) == "number"]
        if table.header and len(numbers) > 1:
            table.warn(
                f"the values are taken from {table.name(numbers[0])}, the first of "
                f"{table.names(numbers)}. Choose with --value-column."
            )
        if others and not numbers:
            names = table.names(others)
            table.warn(f"every edge has the value 1, as there are no numbers in column {names}.")
        return numbers[0] if numbers else None

    def look_like_edges(self) -> bool:
        """Whether the first two columns, or two that are named so, could be pairs of samples."""
        table = self._table
        passed_over = *self._row_numbers, *self._families
        columns = [i for i in range(table.width) if i not in passed_over]
        if not 2 <= len(columns) <= _WIDEST_EDGES or len(table.cells(0)) < 9:
            return False
        if named_ends(table.header or []):
            return True
        if not all(map(self.could_be_ids, columns[:2])):
            return False
        firsts, seconds = map(table.cells, columns[:2])
        pairs = {pair for pair in zip(firsts, seconds, strict=True) if pair[0] != pair[1]}
        if len(pairs) < 0.7 * len(firsts) or table.kind(columns[0]) != table.kind(columns[1]):
            return False
        is_sorted = any(
            2 * sum(a == b for a, b in itertools.pairwise(side)) > len(side)
            for side in (firsts, seconds)
        )
        if table.kind(columns[0]) == "number":
            return len(columns) <= 3 or is_sorted
        if (set(firsts) & set(seconds)) - MISSING:
            return not table.is_distinct(columns[0]) or len(columns) <= 3
        return not table.header and (is_sorted or len(columns) <= 3) and not table.is_key(0)


def named_ends(header: Sequence[str]) -> list[int]:
    """The two columns that are named like the ends of edges. Of several pairs, the plainest."""
    names = {i: name[:99] for i, name in enumerate(header[:_WIDEST_EDGES])}
    columns = [i for i in names if not FAMILY_NAME.fullmatch(names[i])]
    texts = {(i, j): f"{names[i]}\t{names[j]}" for i, j in itertools.permutations(columns, 2)}
    pairs = [pair for pair, text in texts.items() if _END_NAMES.fullmatch(text)]
    return list(min(pairs, key=lambda pair: len(texts[pair]), default=()))


def whole_number(name: str) -> int | None:
    """Also where it is written as a float: 7.0, R's 1e+05, or NumPy's 7.000e+00."""
    if name.isdecimal() and len(name) <= 18:
        return int(name)
    return int(float(name)) if _AS_FLOAT.fullmatch(name) and float(name).is_integer() else None


def read_features(table: Table, options: ReadOptions, is_block: bool, picked: str) -> Contents:
    """The column `picked`, or else the one column of lists, or else the columns of numbers."""
    column = table.find(picked, "::") if picked else None
    roles = Roles(table, options, column)
    lists = [i for i in roles.columns if table.kind(i) == "lists"]
    if column is None and len(lists) > 1:
        raise InputError(
            f"{table.origin} has several columns of lists: {table.names(lists)}. Pick one, or each "
            f"as a view, like {inside(table.origin, table.name(lists[0]))}"
        )
    if column is not None and table.kind(column) not in ("number", "lists"):
        raise InputError(f"{inside(table.origin, picked)} holds neither numbers nor lists of them.")
    chosen = lists if column is None else [column]
    if not (chosen or is_block or options.role == "features") and roles.look_like_edges():
        _doubt_edges(table, roles)
    columns = chosen or roles.features(is_block)
    holds_pairs = options.role in ("kernel", "distance") or options.layout is not None
    # The rows of a vector of pairs are no samples, so their numbers are no ids.
    is_vector = holds_pairs and len(columns) == 1 and not chosen
    is_numbered = roles.ids is not None and table.is_whole(roles.ids)
    id_column = None if is_vector and is_numbered else roles.ids
    matrix, ids = table.matrix(columns, id_column, holds_pairs or options.missing == "skip")
    if ids and TOTAL_NAME.fullmatch(ids[-1]):
        table.warn(f"the last row, {ids[-1]}, is read as data. Is it?")
    names = None
    if table.header and not chosen:
        names = Names(table.origin, Texts(table.header[i] for i in columns))
    return Contents(
        [FoundMatrix(picked, matrix, feature_names=names, remark=roles.description())],
        Names(table.origin, ids) if any(ids) else None,
        unused=[table.name(i) for i in roles.columns if lists and not picked and i not in lists],
        warnings=table.warnings,
        is_table=True,
    )


def _doubt_edges(table: Table, roles: Roles) -> None:
    """Numbers could as well be features. Names that would be thrown away could not."""
    advice = (
        "If its rows are pairs of samples, add --layout edges. If they are samples, add "
        "--as features."
    )
    if any(table.kind(column) == "text" for column in roles.columns[:2]):
        raise InputError(f"{table.origin} looks like a list of edges. {advice}")
    if roles.ids is None or roles.ids in table.index or not table.is_distinct(roles.ids):
        table.warnings.insert(0, f"{table.origin} is read as features. {advice}")
