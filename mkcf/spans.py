"""Cutting a range into pieces."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Rows = TypeVar("Rows", bound=Any)


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    """Consecutive slices of at most `step` that cover start..stop."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def length(span: slice) -> int:
    return int(span.stop - span.start)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def among(rising: Any, span: slice) -> slice:
    """Where those of some rising numbers stand that lie in a span."""
    return slice(bisect_left(rising, span.start), bisect_left(rising, span.stop))


def within(rising: Any, span: slice) -> Any:
    """Those of an array of rising numbers that lie in a span, counted from its start."""
    return rising[among(rising, span)] - span.start


def with_spans(blocks: Iterable[Rows]) -> Iterator[tuple[slice, Rows]]:
    """Consecutive blocks of a matrix, each with the rows that it holds."""
    rows = slice(0, 0)
    for block in blocks:
        rows = slice(rows.stop, rows.stop + block.shape[0])
        yield rows, block
