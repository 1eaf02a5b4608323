"""What a heavy job runs on: a budget, threads, and someone to report to."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numba
import numpy as np
import scipy

from mkcf.core.jit import on_first_compilation
from mkcf.core.parallel import Pool
from mkcf.memory import Budget, release_freed_memory
from mkcf.options import require_at_least
from mkcf.progress import SILENT, Reporter
from mkcf.version import __version__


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
    message = "Compiling the inner loops. This takes some seconds, on the first run only."
    with on_first_compilation(lambda: listener.note(message)), Pool(threads or _cores()) as pool:
        yield Runtime(budget, pool, listener)


def versions() -> dict[str, str]:
    libraries = {module.__name__: module.__version__ for module in (numba, np, scipy)}
    return {"mkcf": __version__, "python": platform.python_version(), **libraries}


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # follows taskset and Slurm
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
