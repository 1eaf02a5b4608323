"""What a heavy job runs on: a budget, threads, and someone to report to."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numba
import numpy as np
import scipy

from mkcf.core.jit import watching_the_compiler
from mkcf.core.parallel import Pool
from mkcf.memory import MIB, Budget, address_space_limit, format_size, release_freed_memory
from mkcf.options import require_at_least
from mkcf.progress import SILENT, Reporter
from mkcf.version import __version__

USUAL_ADDRESS_SPACE = 1024 * MIB


@dataclass(frozen=True)
class Runtime:
    budget: Budget
    pool: Pool
    reporter: Reporter


@contextmanager
def start(
    max_memory: int | str | None, threads: int | None, reporter: Reporter | None
) -> Iterator[Runtime]:
    require_at_least("--threads", threads, 1)
    budget = Budget.of(max_memory)
    release_freed_memory()
    listener = reporter or SILENT
    address_space = address_space_limit()
    if address_space and address_space < USUAL_ADDRESS_SPACE:
        # When BLAS or the compiler runs out of it, they end the process without naming the cause.
        listener.warn(
            f"ulimit -v allows only {format_size(address_space)} of address space, which may not "
            "do for the libraries. If this job fails, raise it. --max-memory caps what is used."
        )
    message = "Compiling the inner loops. This takes some seconds, on the first run only."
    compiler = watching_the_compiler(lambda: listener.note(message), _clear_up)
    with compiler, Pool(threads or _cores()) as pool:
        yield Runtime(budget, pool, listener)


def _clear_up() -> None:
    """The compiler leaves cycles of garbage, which would count against the budget."""
    gc.collect(1)
    release_freed_memory()


def versions() -> dict[str, str]:
    libraries = {module.__name__: module.__version__ for module in (numba, np, scipy)}
    return {"mkcf": __version__, "python": platform.python_version(), **libraries}


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # follows taskset and Slurm
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
