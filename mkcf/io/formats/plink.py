"""The matrices of PLINK and GCTA, which are known by their names and shaped by their id files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mkcf.errors import InputError
from mkcf.io.binary import BinaryFile
from mkcf.io.formats.contents import Contents, FoundMatrix, IdList
from mkcf.io.formats.edges import read_edges
from mkcf.io.formats.pairs import find_form, read_pairs
from mkcf.io.formats.text import Head, Text
from mkcf.io.formats.text_table import TextTable
from mkcf.io.ids import Texts, repeats
from mkcf.io.sources.condensed import Triangle
from mkcf.io.sources.raw import RawArray
from mkcf.memory import Budget
from mkcf.options import ReadOptions, Role

FORMAT = "PLINK"
_NAME = re.compile(r"(.*\.(rel|grm|king|mibs|m?dist))(\.gz|\.zst|\.bin|\.sp|\.id)?")


@dataclass(frozen=True)
class Name:
    """What the name of such a file tells."""

    id_file: str
    kind: str
    suffix: str

    @classmethod
    def of(cls, path: str) -> "Name | None":
        found = _NAME.fullmatch(path)
        return cls(f"{found[1]}.id", found[2], found[3] or "") if found else None

    @property
    def role(self) -> Role:
        return "distance" if self.kind.endswith("dist") else "kernel"

    def has_ids(self) -> bool:
        return Path(self.id_file).is_file()


def open_binary(file: BinaryFile, origin: str) -> RawArray | None:
    """The bytes of a binary matrix, which has no header."""
    name = Name.of(origin)
    is_binary = name is not None and name.suffix == ".bin"
    return RawArray(origin, file, 0, (file.size,), np.dtype(np.uint8)) if is_binary else None


def read_matrix(
    origin: str, text: Text | None, options: ReadOptions, stated_ids: IdList | None, budget: Budget
) -> Contents | None:
    """None unless the file is one of PLINK's or GCTA's. `text` is None for a binary one."""
    name = Name.of(origin)
    if name is None or (text and not name.has_ids()):
        return None
    ids = read_ids(Text(name.id_file, name.id_file, options.encoding)) if name.has_ids() else None
    known = ids or stated_ids
    if known is None:
        raise InputError(f"{origin} needs its ids. Put {name.id_file} beside it, or give --ids.")
    own = ReadOptions(name.role, missing=options.missing)
    if text is None:
        contents = Contents([_shape_binary(origin, known)])
    elif name.kind == "grm":  # GCTA's lists of pairs. The sparse one counts from 0, and omits N.
        is_sparse = name.suffix == ".sp"
        numbers = IdList(known.origin, Texts(str(i + (not is_sparse)) for i in range(known.size)))
        own = replace(own, layout="edges", id_column="1,2", value_column="3" if is_sparse else "4")
        contents = read_edges(TextTable(Head(text, None, budget), own), own, numbers, budget)
    else:
        head = Head(text, None, budget)
        form = find_form(head, own)
        if form is None:
            raise InputError(f"{origin} is neither a square nor a triangle. Is it whole?")
        contents = read_pairs(head, form, known, own)
    found = replace(contents.matrices[0], role=name.role)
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


def read_ids(text: Text) -> IdList:
    """The individual ids or, if some repeat, FAMILY_INDIVIDUAL."""
    header = next(text.lines(), "").split()
    column = 0 if header[:1] == ["#IID"] or len(header) == 1 else 1

    def joined(columns: slice) -> Texts:
        rows = (line.split() for line in text.lines() if not line.startswith(("#FID", "#IID")))
        return Texts("_".join(row[columns]) for row in rows if row)

    ids = joined(slice(column, column + 1))
    return IdList(text.origin, joined(slice(None)) if len(repeats(ids)) else ids)
