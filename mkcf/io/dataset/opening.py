"""The memory for opening inputs, which must be done before a job can know its whole need."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from mkcf.errors import BudgetError
from mkcf.memory import MIB, Budget
from mkcf.spans import round_up

# Inputs are opened before the compiler starts, so this much of the baseline is free for them.
FREE = 48 * MIB


@dataclass(frozen=True)
class _Tally(Budget):
    """A budget that remembers what it has granted, as sizes of the whole process."""

    granted: set[int] = field(default_factory=set)

    def grant(self, job: str, least: int) -> int:
        try:
            room = super().grant(job, least)
        except BudgetError as error:
            raise BudgetError(f"{job}, which is only the first step,", error.needed) from None
        self.granted.add(round_up(self.reserved + least, MIB))
        return room

    def less(self, held: int) -> Budget:
        return replace(self, reserved=self.reserved + held)


@contextmanager
def opening(budget: Budget) -> Iterator[Budget]:
    """The readers' budget. If the job is then refused, the need that it names covers them too."""
    if budget.limit is None:
        yield budget
        return
    always_free = budget.reserved + FREE
    tally = _Tally(max(budget.limit, always_free), budget.reserved)
    try:
        yield tally
    except BudgetError as error:
        needs = [error.needed, *(size for size in tally.granted if size > always_free)]
        raise BudgetError(error.job, max(needs)) from None
