"""The matrices of PLINK and GCTA, which are known by their names and shaped by their id files."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mkcf.errors import InputError
from mkcf.io.binary import BinaryFile
from mkcf.io.formats.text.lines import Text
from mkcf.io.ids import Texts, repeats
from mkcf.io.sources.condensed import Triangle
from mkcf.io.sources.raw import RawArray
from mkcf.io.sources.tree import Names
from mkcf.options import Role

FORMAT = "PLINK"
_NAME = re.compile(r"(.*\.(rel|grm|king|mibs|m?dist))(\.gz|\.bin|\.sp|\.id)?")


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
    is_binary = (name := Name.of(origin)) is not None and name.suffix == ".bin"
    return RawArray(origin, file, 0, (file.size,), np.dtype(np.uint8)) if is_binary else None


def shape_binary(path: str, ids: Names) -> tuple[RawArray, Triangle | None]:
    """No two of the six forms have the same size."""
    file, count = BinaryFile(path), ids.size
    for triangle in (None, Triangle("lower", True), Triangle("lower", False)):
        shape = (triangle.entries(count),) if triangle else (count, count)
        for dtype in map(np.dtype, ("<f4", "<f8")):
            if np.prod(shape) * dtype.itemsize == file.size:
                return RawArray(path, file, 0, shape, dtype), triangle
    raise InputError(
        f"{path} has {file.size:,} bytes, which is no square or triangle of the {count} samples in "
        f"{ids.origin}. Check that both are whole, and from the same run."
    )


def read_ids(text: Text) -> Names:
    """The individual ids or, if some repeat, FAMILY_INDIVIDUAL."""
    header = next(text.lines(), "").split()
    column = 0 if header[:1] == ["#IID"] or len(header) == 1 else 1

    def joined(columns: slice) -> Texts:
        rows = (line.split() for line in text.lines() if not line.startswith(("#FID", "#IID")))
        return Texts("_".join(row[columns]) for row in rows if row)

    ids = joined(slice(column, column + 1))
    return Names(text.origin, joined(slice(None)) if len(repeats(ids)) else ids)
