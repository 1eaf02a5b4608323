"""Output appears whole or not at all, and never in the place of something that is not mkcf's.

An output that is a folder may share it with the user's own files. Writers take turns by lock files,
which the system releases when their holder dies.
"""

import errno
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mkcf.errors import InputError, MkcfError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# Each of these files says what its folder is, so it is the first to leave and the last to arrive.
MARKERS = ("zarr.json", ".zgroup", ".zarray", "run.json", "sweep.tsv", "export.json")
SWAP = ".mkcf-swap"  # holds the `old` entries and the `new` ones while they change places


@contextmanager
def locked(
    file: Path, shared: bool = False, waiting: Callable[[], None] = lambda: None
) -> Iterator[bool]:
    """Make `file` and its folder if need be, and hold its lock. A holder may remove both.

    Some network file systems have no locks. The work then goes ahead, and this yields False.
    """
    file = file.resolve()
    while True:
        with suppress(FileExistsError):  # exist_ok fails if the folder is removed meanwhile
            file.parent.mkdir(parents=True)
        try:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            continue
        try:
            held = _acquire(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, waiting)
            if os.fstat(descriptor).st_nlink:  # unless the last holder has removed it
                yield held
                return
        finally:
            os.close(descriptor)


@contextmanager
def locked_folder(folder: Path) -> Iterator[bool]:
    """As `locked`, for a folder that one process has at a time. It is removed if left empty."""
    lock = folder / "lock"
    with locked(lock) as held:
        try:
            yield held
        finally:
            with suppress(OSError):
                lock.unlink()
                folder.rmdir()


def _acquire(descriptor: int, mode: int, waiting: Callable[[], None]) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        waiting()
        fcntl.flock(descriptor, mode)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def require_vacant(target: Path, is_ours: Callable[[Path], bool], kind: str) -> None:
    """Refuse a place that holds anything but an earlier output of the same kind."""
    if not target.exists() or is_ours(target) or (target.is_dir() and not any(target.iterdir())):
        return
    raise InputError(
        f"{target} exists and is not an {kind}, or has been changed since, so mkcf will not "
        "replace it. Remove it, or choose another place with -o."
    )


@contextmanager
def writing(target: Path, advice: str = "") -> Iterator[None]:
    """Turn the system's complaints into a message."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from error
        cause = error.strerror or str(error)
        remedy = "Free some space, or choose" if error.errno in _FULL else "Choose"
        if error.errno == errno.ENOSPC:
            cause = "the disk is full"
        elif error.errno == errno.EFBIG:
            cause = "it outgrew the system's limit on the size of a file"
            remedy = "Raise that with ulimit -f, or choose"
        raise MkcfError(
            f"Could not write {target}: {cause}. {remedy} another place with -o. {advice}".strip()
        ) from error


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A free path near `target`. Whatever is still there afterwards is removed.

    Writers of one target take turns, so each can also remove what a killed one has left.
    """
    target = target.resolve()
    folder = target.with_name(f".{target.name}.partial")
    with locked_folder(folder) as alone:
        if alone:
            for leftover in folder.glob("draft-*"):
                _remove(leftover)
        try:
            draft = folder / f"draft-{uuid.uuid4().hex}"
            yield draft
        finally:
            _remove(draft)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` if all goes well."""
    with writing(target), staging(target) as staged:
        yield staged
        staged.replace(target.resolve())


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
        taken = next(filter(Path.exists, places), None)
        if taken:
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
        old = self.path / SWAP / "old"
        new = self.path / SWAP / "new"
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


class Unreplaced:
    """Watches a folder's marker file, which a replacement removes first and puts back last.

    While the marker stands, all that was read belongs to it. A `with` block checks that at its
    end, so that a replacement is also named as the cause of any error inside.
    """

    def __init__(self, marker: Path) -> None:
        self._marker = marker
        self._first_stamp = self._stamp()

    def require(self) -> None:
        if self._stamp() != self._first_stamp:
            raise InputError(
                f"{self._marker.parent} was replaced or removed while this command was reading "
                "it. Run the command again once nothing is writing there."
            )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.require()

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self._marker.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_mtime_ns
