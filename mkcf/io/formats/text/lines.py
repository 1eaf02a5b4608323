"""Lines of a text file, compressed or not."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mkcf.errors import InputError, UsageError
from mkcf.io.sources import limits

_OPENERS: dict[bytes, Callable[..., IO[Any]]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
# Control codes that no table holds. UTF-16 and UTF-32 use those bytes, after a byte-order mark.
_BINARY = re.compile(rb"(?s)(?!\xff\xfe|\xfe\xff).*(?:[\x01-\x08\x0e-\x19]|\0{4})")


@dataclass(frozen=True)
class Text:
    path: str
    origin: str
    encoding: str

    def lines(self) -> Iterator[str]:
        return self.blocks(0)

    def names(self) -> Iterator[str]:
        """A list with one name a line, without the quotes and the empty cells of a saved table."""
        for line in self.lines():
            name = line.strip().rstrip(",;")
            if len(name) > 1 and name[0] == name[-1] == '"':
                name = name[1:-1].replace('""', '"')
            if name:
                yield name

    def blocks(self, characters: int) -> Iterator[str]:
        """So many characters at a time, and the rest of the line that they end in."""
        with Path(self.path).open("rb") as raw:
            head, stored = raw.read(8), raw.seek(0, 2)
        opener = next((o for magic, o in _OPENERS.items() if head.startswith(magic)), open)
        unpacked = 0
        try:
            with opener(self.path, "rt", encoding=self.encoding) as file:
                while line := file.read(characters) + file.readline(limits.LINE + 1):
                    if "\0" in line:
                        raise UnicodeError
                    if len(line) > limits.LINE:
                        limits.check(
                            self.origin, "or more characters in a line", len(line), limits.LINE
                        )
                    if (unpacked := unpacked + len(line)) > limits.FREE_BYTES:
                        limits.check_expansion(self.origin, stored, unpacked)
                    yield line
        except LookupError as error:
            raise UsageError(
                f"--encoding {self.encoding} is unknown. Try cp1252 or utf-16."
            ) from error
        except UnicodeError as error:
            with opener(self.path, "rb") as file:
                if _BINARY.match(file.read(1024)):
                    raise InputError(
                        f"{self.origin} is neither text nor in a format that mkcf reads. Save it "
                        "as NumPy, HDF5, Zarr, AnnData, MATLAB, Parquet or CSV. Only text may be "
                        "compressed, with gzip, bzip2 or xz."
                    ) from error
            raise InputError(
                f"{self.origin} is neither {self.encoding.removesuffix('-sig')} text nor in a "
                "format that mkcf reads. If it is a table, give its --encoding, such as cp1252 "
                "or utf-16."
            ) from error
