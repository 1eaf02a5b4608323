"""Noticing that an input has changed since it was opened."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mkcf.errors import InputError
from mkcf.io.sources.tree import Array
from mkcf.io.specs import Spec, is_url, split

_REST = 20  # a glance waits this many times as long as the last look took


class Watch:
    """Keeps the sizes and times of files and chunks, to compare with later ones.

    Make it before the files are opened.
    """

    def __init__(self, *specs: Spec | None) -> None:
        self._stamps: list[tuple[str, Callable[[], Any], Any]] = []
        self._next_look = 0.0
        self._lock = threading.Lock()
        for spec in specs:
            self._add_file(spec)

    def _add_file(self, spec: Spec | None) -> None:
        """Anything but a plain file is passed over."""
        if isinstance(spec, str | os.PathLike):
            location = split(os.fspath(spec))[0]
            if not is_url(location) and location != "-" and Path(location).is_file():
                probe = partial(_file_stamp, Path(location).absolute())
                self._stamps.append((location, probe, probe()))

    def add_found(self, files: Iterable[str | None], arrays: Iterable[tuple[Array, Any]]) -> None:
        """What an input led to: files beside it, and arrays with the stamps of their chunks."""
        for file in files:
            self._add_file(file)
        for array, stamp in arrays:
            if stamp is not None:
                self._stamps.append((array.origin, partial(_survey_stamp, array), stamp))

    def require_unchanged(self) -> None:
        with self._lock:
            started = time.monotonic()
            for origin, probe, stamp in self._stamps:
                try:
                    is_same = probe() == stamp
                except (FileNotFoundError, InputError):
                    is_same = False
                if not is_same:
                    raise InputError(
                        f"{origin} changed while mkcf was reading it, so nothing was kept. "
                        "Run the command again when it is no longer being written."
                    )
            self._next_look = (now := time.monotonic()) + _REST * (now - started)

    def glance(self) -> None:
        """`require_unchanged`, but rarely where that is slow, as for a store of many chunks."""
        if time.monotonic() >= self._next_look:
            self.require_unchanged()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check at the end, and on any error, as a file that is being rewritten looks damaged."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()


def _file_stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _survey_stamp(array: Array) -> Any:
    survey = array.survey()
    return survey and survey.stamp
