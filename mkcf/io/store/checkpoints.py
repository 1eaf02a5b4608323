"""The folder beside a store in which its build keeps finished parts."""

import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.store.atomic import locked, require_vacant, staging
from mkcf.types import Arrays
from mkcf.version import __version__

LOCK = "mkcf-build.lock"  # holds the command that finishes the build
PART_FORMAT = 2  # Parts of another format are never merged.


class Workspace:
    """Parts live under a key made of the input and the options, so two builds' parts never mix."""

    def __init__(self, root: Path, key: str) -> None:
        self.root = root
        self.folder = root / f"parts-{__version__}.{PART_FORMAT}-{key[:16]}"
        self.staged = root / "store"

    def holds_other_builds(self) -> bool:
        return any(folder != self.folder for folder in self.root.glob("parts-*"))

    def has(self, name: str) -> bool:
        """Whether a part is finished. One that a power cut has spoilt is not."""
        try:
            with zipfile.ZipFile(self.folder / f"{name}.npz") as part:
                return part.testzip() is None
        except (FileNotFoundError, zipfile.BadZipFile):
            return False

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """A path to write, which becomes the part if all goes well."""
        with staging(self.folder / name) as draft:
            yield draft
            draft.replace(self.folder / f"{name}.npz")

    def load(self, name: str, prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
        with np.load(self.folder / f"{name}.npz") as part:
            yield from ((member, part[member]) for member in part if member.startswith(prefix))

    def agree_on(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Arrays that all processes must share: the first to save them decides."""
        with staging(self.folder / name) as draft:
            if not self.has(name):
                write_arrays(draft, compute().items())
                with suppress(OSError):
                    os.link(draft, self.folder / f"{name}.npz")  # never replaces, locks or none
                if not self.has(name):
                    draft.replace(self.folder / f"{name}.npz")
        return dict(self.load(name))


def write_arrays(path: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """As `np.savez`, but one array at a time."""
    with zipfile.ZipFile(path, "w") as file:
        for name, array in arrays:
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


@contextmanager
def open_workspace(
    store: Path, key: str, command: str, alone: bool, waiting: Callable[[], None]
) -> Iterator[Workspace]:
    """Shares of a job array work side by side. A build that merges works `alone`.

    The folder is removed when that build succeeds, or has nothing worth going on from.
    """
    root = _root(store)
    require_vacant(root, lambda path: (path / LOCK).exists(), "mkcf build's folder")
    workspace = Workspace(root, key)
    with locked(root / LOCK, not alone, waiting):
        succeeded = False
        try:
            (root / LOCK).write_text(command, "utf-8", "surrogateescape")
            if alone:
                shutil.rmtree(workspace.staged, ignore_errors=True)
            yield workspace
            succeeded = True
        except InputError:  # the same input would fail again
            shutil.rmtree(workspace.folder, ignore_errors=True)
            raise
        finally:
            if alone:
                shutil.rmtree(workspace.staged, ignore_errors=True)
                if succeeded or not any(root.glob("parts-*/*.npz")):
                    _remove(root)


def unfinished_command(store: Path) -> str | None:
    lock = _root(store) / LOCK
    return lock.read_text("utf-8", "surrogateescape") if lock.is_file() else None


def _root(store: Path) -> Path:
    store = store.resolve()
    return store.with_name(f"{store.name}.partial")


def _remove(root: Path) -> None:
    for folder in root.glob("parts-*"):
        shutil.rmtree(folder)
    (root / LOCK).unlink()
    with suppress(OSError):  # another build has arrived, or the user has put a file there
        root.rmdir()
