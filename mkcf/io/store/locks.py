"""Lock files, which the system releases when their holder dies."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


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
    with locked(lock := folder / "lock") as held:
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
