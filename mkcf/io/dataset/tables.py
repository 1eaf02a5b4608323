"""Which kind of table a file is: features, a square, a triangle or a list of edges."""

from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from mkcf.errors import InputError
from mkcf.io.dataset.detect import open_file
from mkcf.io.formats import plink
from mkcf.io.formats.contents import Contents, IdList
from mkcf.io.formats.edges import read_edges
from mkcf.io.formats.frames import FrameTable
from mkcf.io.formats.pairs import find_form, read_pairs
from mkcf.io.formats.table import ID_NAME, Table, read_features
from mkcf.io.formats.text import Head, Text
from mkcf.io.formats.text_table import TextTable
from mkcf.io.ids import Texts, escape, unescape
from mkcf.io.sources.tree import Frame
from mkcf.memory import Budget
from mkcf.options import ReadOptions


def read_table(
    source: Text | Frame,
    picked: str,
    options: ReadOptions,
    stated_ids: IdList | None,
    budget: Budget,
    is_block: bool,
) -> Contents:
    """A block, between new samples and old ones, is never a square or a triangle."""
    is_edges = options.layout == "edges"
    table: Table
    if isinstance(source, Frame):
        table = FrameTable(source, budget)
    else:
        head = Head(source, options.delimiter, budget, has_pairs=is_edges)
        form = None if is_block or is_edges else find_form(head, options)
        if form:
            return read_pairs(head, form, stated_ids, options)
        table = TextTable(head, options, may_have_totals=not is_block)
    if is_edges:
        return read_edges(table, options, stated_ids, budget)
    return read_features(table, options, is_block, picked)


def read_ids(location: str, encoding: str, stack: ExitStack) -> IdList:
    """One id a line, one of PLINK's id files, or the ids.txt of an export."""
    text = open_file(location, encoding, stack).root
    if not isinstance(text, Text):
        raise InputError(f"--ids {text.origin} is not text. Give a file with one id a line.")
    if plink.Name.of(location):
        return plink.read_ids(text)
    if Path(location).name == "ids.txt" and Path(location).with_name("export.json").is_file():
        return IdList(text.origin, Texts(unescape(line[:-1]) for line in text.lines()))
    ids = Texts(text.names())
    if not ids:
        raise InputError(f"--ids {text.origin} is empty. Give a file with one id a line.")
    if any("\\" in name for name in ids) and all(map(_is_as_we_write_it, ids)):
        ids = Texts(map(unescape, ids))
    # R calls a column without a name x or V1, and pandas calls it 0.
    is_named = ID_NAME.fullmatch(ids[0][:99]) or ids[0] in ("x", "V1")
    is_numbered = ids[0] == "0" and not any(map(str.isdecimal, islice(ids, 1, 9)))
    return IdList(text.origin, ids, bool(is_named or is_numbered))


def _is_as_we_write_it(name: str) -> bool:
    r"""A tab or a line break would sooner be the start of a Windows path, as in C:\new."""
    plain = unescape(name)
    return escape(plain) == name and plain.isprintable()
