"""Output appears whole or not at all, and never in the place of something that is not mkcf's."""

import errno
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mkcf.errors import InputError, MkcfError
from mkcf.io.store.locks import locked_folder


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
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or choose" if full else "Choose"
        cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or error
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
            yield (draft := folder / f"draft-{uuid.uuid4().hex}")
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
