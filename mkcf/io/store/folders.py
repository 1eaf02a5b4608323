"""An output that is a folder, and may share that folder with the user's own files."""

import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mkcf.errors import InputError
from mkcf.io.store.atomic import staging, writing
from mkcf.io.store.locks import locked_folder

# Each of these files says what its folder is, so it is the first to leave and the last to arrive.
MARKERS = ("zarr.json", ".zgroup", ".zarray", "run.json", "sweep.tsv", "export.json")
SWAP = ".mkcf-swap"  # holds the `old` entries and the `new` ones while they change places


@dataclass(frozen=True)
class OutputFolder:
    """The folder itself never moves: it may be someone's working directory, or hold an open log."""

    path: Path
    kind: str
    names: Sequence[str]  # the entries that the new output may have
    earlier: Callable[[Path], Collection[str]]  # those of an output of this kind that is there
    files: str = ""  # a pattern for mkcf's own files below those entries; any others are kept

    def prepare(self) -> None:
        """Mend a replacement that was cut off, and refuse the place if it is not free."""
        if (self.path / SWAP).exists():
            with locked_folder(self.path / SWAP):
                self._settle()
        self.require_vacant()

    def require_vacant(self) -> None:
        places = [self.path]
        if self.path.is_dir():
            foreign = {*self.names, *MARKERS} - {*self.earlier(self.path)}
            places = [self.path / name for name in sorted(foreign)]
        if taken := next(filter(Path.exists, places), None):
            raise InputError(
                f"{taken} exists and does not belong to an {self.kind}, so mkcf will not replace "
                "it. Remove it, or choose another place with -o."
            )

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """An empty folder, whose entries become the output if all goes well."""
        near = self.path / "mkcf" if self.path.is_dir() else self.path
        with writing(self.path), staging(near) as staged:
            self.prepare()
            staged.mkdir()
            yield staged
            self.install(staged)

    def install(self, staged: Path) -> None:
        if not self.path.exists():
            with suppress(OSError):  # another writer may have come first
                staged.rename(self.path.resolve())
                return
        swap = self.path / SWAP
        with locked_folder(swap):
            self._settle()
            self.require_vacant()
            try:
                (swap / "old").mkdir()
                for name in sorted(self.earlier(self.path), key=lambda name: name not in MARKERS):
                    with suppress(FileNotFoundError):
                        (self.path / name).rename(swap / "old" / name)
                staged.rename(swap / "new")
            finally:
                self._settle()

    def _settle(self) -> None:
        """Complete a replacement that got as far as `new`, and undo any other."""
        old, new = self.path / SWAP / "old", self.path / SWAP / "new"
        if new.exists():
            self._move_in(new)
            if old.exists():
                self._keep_users_files(old)
                shutil.rmtree(old)
            new.rmdir()
        elif old.exists():
            self._move_in(old)
            old.rmdir()

    def _move_in(self, source: Path) -> None:
        for entry in sorted(source.iterdir(), key=lambda entry: entry.name in MARKERS):
            entry.rename(self.path / entry.name)

    def _keep_users_files(self, old: Path) -> None:
        for file in list(old.rglob("*")):
            name = file.relative_to(old)
            is_file = file.parent != old and (file.is_symlink() or file.is_file())
            if is_file and not re.fullmatch(self.files, name.as_posix()):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                file.rename(self.path / name)
