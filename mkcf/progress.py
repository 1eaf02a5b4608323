"""How a job tells its caller what is happening. Only the command line prints."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Advance(Protocol):
    def __call__(self, amount: float = 1, status: str = "") -> None:
        """Count `amount` of a stage as done. Safe to call from any thread."""


class Reporter:
    """Says nothing. Subclass it to show notes, warnings and progress."""

    def note(self, message: str) -> None:
        """Something that the user would want to know: how an input was read, what was chosen."""

    def warn(self, message: str) -> None:
        """Something that may make the result worse than the user expects."""

    @contextmanager
    def stage(self, name: str, total: float | None = None) -> Iterator[Advance]:
        """A step of the job, with the amount of work in it where that is known."""
        yield lambda amount=1, status="": None


SILENT = Reporter()
