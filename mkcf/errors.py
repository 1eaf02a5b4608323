"""Errors meant for users: each names the file and array, the cause, and what to do."""

import math
from collections.abc import Iterator
from contextlib import contextmanager


class MkcfError(Exception):
    """A job failed for a reason that its message explains."""


class UsageError(MkcfError, ValueError):
    """The options are wrong, whatever the data."""


class InputError(MkcfError, ValueError):
    """An input, store or result cannot be used as it is; trying again will not help."""


class BudgetError(MkcfError):
    """The job cannot fit in the memory budget."""

    def __init__(self, job: str, needed: int, system_limit: int | None = None) -> None:
        """`needed` is the smallest budget that would do, in bytes, for the whole process."""
        super().__init__(job, needed, system_limit)
        self.job = job
        self.needed = needed
        self._system_limit = system_limit

    def __str__(self) -> str:
        megabytes = math.ceil(self.needed / 2**20)
        if self._system_limit:
            return (
                f"{self.job} needs {megabytes}M of memory, but the job or container that it runs "
                f"in may use only {self._system_limit // 2**20}M. Ask for more there."
            )
        return (
            f"{self.job} does not fit in the memory budget. Use --max-memory {megabytes}M or more."
        )


@contextmanager
def missing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of an optional library."""
    try:
        yield
    except ImportError as error:
        raise MkcfError(
            f"{purpose} needs {error.name}. Install an extra: pip install 'mkcf[{extra}]'"
        ) from error
