"""How hot loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, **options: Any) -> Function:
    """Compile on first use, without the GIL, so that a plain thread pool can run it."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # neither the install nor HOME is writable
        return cast(Function, numba.njit(function, **options))


def compiled_sum(function: Function) -> Function:
    """As `compiled`, but free to reorder additions, which lets a sum vectorise."""
    return compiled(function, fastmath={"reassoc", "contract"})
