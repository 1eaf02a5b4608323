"""Cutting a range into pieces."""


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    """Consecutive slices of at most `step` that cover start..stop."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def length(span: slice) -> int:
    return int(span.stop - span.start)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
