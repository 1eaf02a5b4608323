"""How hot loops are compiled. Every use of numba's internals is in this module.

Loading compiled code imports the parts of numba that it was made with. For NumPy's functions, such
as `np.finfo` and `np.searchsorted`, that includes SciPy's linear algebra: 0.08 s and 10 MiB.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event
from numba.core.runtime import rtsys
from numba.cpython.unsafe.numbers import trailing_zeros

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

lowest_bit: Callable[[int], int] = trailing_zeros  # its position; for compiled code only


class _OptionalCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache of compiled code that costs only time if it cannot be written, as on a full disk."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba would first import all that its compiler knows, which takes a third of a second."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compilation: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compilation)


def compiled(function: Function, **options: Any) -> Function:
    """Compile on first use, without the GIL, so that a plain thread pool can run it."""
    dispatcher = numba.njit(function, **_OPTIONS, **options)
    with suppress(RuntimeError):  # neither the install nor HOME is writable
        dispatcher._cache = _OptionalCache(function)
    return cast(Function, dispatcher)


def compiled_sum(function: Function) -> Function:
    """As `compiled`, but free to reorder additions, which lets a sum vectorise."""
    return compiled(function, fastmath={"reassoc", "contract"})


def compiled_in_place(function: Function) -> Function:
    """As `compiled`, for code that makes no array, and so need not count references to any."""
    return compiled(function, _nrt=False)


def compiled_inner(function: Function) -> Function:
    """As `compiled_in_place`, for code that only compiled code calls.

    The wrapper that Python would need takes more time and memory to compile than most functions.
    """
    return cast(Function, numba.njit(function, **_OPTIONS, _nrt=False, no_cpython_wrapper=True))


@contextmanager
def watching_the_compiler(first: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Call `first` if anything is not found in the cache, and `after` for each function of mkcf."""
    waiting = [first]

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: event.Event) -> None:
            if waiting:
                waiting.pop()()

        def on_end(self, compilation: event.Event) -> None:
            if compilation.data["dispatcher"].py_func.__module__.startswith("mkcf"):
                after()

    with event.install_listener("numba:compile", Listener()):
        yield
