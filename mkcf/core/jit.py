"""How hot loops are compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.cpython.unsafe.numbers import trailing_zeros

Function = TypeVar("Function", bound=Callable[..., Any])

lowest_bit: Callable[[int], int] = trailing_zeros  # its position; for compiled code only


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


@contextmanager
def on_first_compilation(callback: Callable[[], None]) -> Iterator[None]:
    """Call back once, if anything in the block is compiled and not found in the cache."""
    waiting = [callback]

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: event.Event) -> None:
            if waiting:
                waiting.pop()()

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield
