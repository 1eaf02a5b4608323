"""Which kind of table a file is: features, a square, a triangle or a list of edges."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from mkcf.errors import InputError
from mkcf.io.dataset.contents import Contents, FoundMatrix
from mkcf.io.dataset.detect import File, open_file
from mkcf.io.dataset.meaning import FoundPairs
from mkcf.io.formats import plink
from mkcf.io.formats.text.edges import looks_like_edges, read_edges
from mkcf.io.formats.text.head import Head
from mkcf.io.formats.text.lines import Text
from mkcf.io.formats.text.numbers import Numbers, read_numbers
from mkcf.io.formats.text.pairs import find_form, read_pairs
from mkcf.io.formats.text.table import Table
from mkcf.io.ids import Texts, repeats
from mkcf.io.sources.edge_list import EdgeList
from mkcf.io.sources.protocol import Half
from mkcf.io.sources.tree import Names
from mkcf.memory import Budget
from mkcf.options import ReadOptions

_FOR_ANY_TEXT = frozenset(["delimiter", "header", "drop_columns"])


@dataclass(frozen=True)
class TableContents(Contents):
    heeded: frozenset[str] = _FOR_ANY_TEXT | {"id_column"}  # the options that bear on it


def holds_table(file: File) -> bool:
    return isinstance(file.root, Text) or file.format == plink.FORMAT


def read_table(
    file: File, options: ReadOptions, budget: Budget, stated_ids: Names | None, is_block: bool
) -> TableContents:
    """A block, between new samples and old ones, is always a plain table."""
    text, name = file.root, plink.Name.of(file.root.origin)
    if name and (name.has_ids() or not isinstance(text, Text)):
        return _read_plink(file, name, options, budget, stated_ids)
    assert isinstance(text, Text)
    if is_block:
        return _as_table(read_numbers(Table(text, options, budget), options, True, budget))
    head = Head(text, options.delimiter, budget)
    if options.layout == "edges":
        contents = _as_pairs(read_edges(head, options, stated_ids))
        return replace(contents, heeded=_FOR_ANY_TEXT | {"value_column"})
    if form := find_form(head, options):
        return _as_pairs(read_pairs(head, form, stated_ids.size if stated_ids else None))
    return _as_table(_read_unless_edges(head, options))


def read_ids(location: str, encoding: str, stack: ExitStack) -> Names:
    """One id a line, or one of PLINK's id files."""
    if not isinstance(text := open_file(location, encoding, stack).root, Text):
        raise InputError(f"--ids {text.origin} is not text. Give a file with one id a line.")
    if plink.Name.of(location):
        return plink.read_ids(text)
    return Names(text.origin, Texts(text.names()))


def _read_unless_edges(head: Head, options: ReadOptions) -> Numbers:
    """Features that could be edges get a warning, and any refusal of them names --layout."""
    may_be_edges = options.role != "features" and looks_like_edges(head)
    advice = "If its first two columns name the ends of edges, use --layout edges."
    try:
        numbers = read_numbers(Table(head.text, options, head.budget), options, False, head.budget)
    except InputError as error:
        if not may_be_edges:
            raise
        raise InputError(f"{head.origin} is not a plain table. {advice} If not: {error}") from None
    if may_be_edges and (not numbers.ids or head.has_row_numbers(1) or len(repeats(numbers.ids))):
        numbers.warnings.insert(
            0, f"{head.origin} is read as features. {advice} If not, add --as features."
        )
    return numbers


def _read_plink(
    file: File, name: plink.Name, options: ReadOptions, budget: Budget, stated_ids: Names | None
) -> TableContents:
    text, origin = file.root, file.root.origin
    beside = Text(name.id_file, name.id_file, options.encoding)
    ids = plink.read_ids(beside) if name.has_ids() else None
    if (known := ids or stated_ids) is None:
        raise InputError(f"{origin} needs its ids. Put {name.id_file} beside it, or give --ids.")
    if not isinstance(text, Text):
        matrix, triangle = plink.shape_binary(origin, known)
        numbers = Numbers(matrix, None, None, [], triangle=triangle)
    elif name.kind == "grm":  # GCTA's lists of pairs. The sparse one counts from 0, and omits N.
        is_sparse, head = name.suffix == ".sp", Head(text, None, budget)
        numbered = Texts(str(row + (not is_sparse)) for row in range(known.size))
        listing = ReadOptions(
            "kernel", value_column="3" if is_sparse else "4", missing=options.missing
        )
        numbers = read_edges(head, listing, Names(known.origin, numbered))
    elif form := find_form(head := Head(text, None, budget), ReadOptions(name.role)):
        numbers = read_pairs(head, form, known.size)
    else:
        raise InputError(f"{origin} is neither a square nor a triangle. Check that it is whole.")
    # The lower half is there in every form, and `square0` has no other.
    contents = _as_pairs(numbers, "upper" if options.layout == "upper" else "lower")
    matrices = [replace(found, role=name.role) for found in contents.matrices]  # type: ignore[call-arg]
    return replace(contents, matrices=matrices, ids=ids, heeded=frozenset(), has_id_file=True)


def _as_table(numbers: Numbers) -> TableContents:
    ids, names = _names(numbers)
    matrix = FoundMatrix("", numbers.matrix, False, names, ", ".join(numbers.interpretation))
    return TableContents([matrix], ids, warnings=numbers.warnings)


def _as_pairs(numbers: Numbers, half: Half | None = None) -> TableContents:
    (ids, names), remark = _names(numbers), ", ".join(numbers.interpretation)
    half = "either" if isinstance(numbers.matrix, EdgeList) else half
    matrix = FoundPairs("", numbers.matrix, False, names, remark, None, half, numbers.triangle)
    return TableContents([matrix], ids, warnings=numbers.warnings)


def _names(numbers: Numbers) -> tuple[Names | None, ...]:
    origin = numbers.matrix.origin
    return tuple(Names(origin, texts) if texts else None for texts in (numbers.ids, numbers.names))
