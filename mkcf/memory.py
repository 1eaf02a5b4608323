"""The memory budget: a promise about the peak resident size of the whole process."""

import ctypes
import mmap
import os
import re
import resource
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from mkcf.errors import BudgetError, UsageError

MIB = 2**20
DEFAULT_AIM = 1024 * MIB
# The interpreter, the libraries and numba's compiler on a first run, measured with some margin.
BASELINE = 204 * MIB

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class Budget:
    """A limit in bytes, or None to aim at 1G and take more only where a job's minimum needs it.

    Without a limit of its own, a job stays inside the one that the system has set for it.
    """

    limit: int | None = None
    reserved: int = BASELINE
    system_limit: int | None = None

    @classmethod
    def of(cls, max_memory: int | str | None) -> "Budget":
        if max_memory is None:
            return cls(system_limit=cgroup_limit())
        return cls(parse_size(max_memory))

    def grant(self, job: str, least: int) -> int:
        """The bytes that `job` may allocate, at least `least`; refuse it if they aren't there."""
        if self.limit is None:
            if self.system_limit and self.reserved + least > self.system_limit:
                raise BudgetError(job, self.reserved + least, self.system_limit)
            return max(least, min(DEFAULT_AIM, self.system_limit or DEFAULT_AIM) - self.reserved)
        if self.reserved + least > self.limit:
            raise BudgetError(job, self.reserved + least)
        return self.limit - self.reserved

    def less(self, held: int) -> "Budget":
        """What remains while `held` bytes stay allocated."""
        return replace(self, reserved=self.reserved + held)


def cgroup_limit(
    process: Path = Path("/proc/self"), root: Path = Path("/sys/fs/cgroup")
) -> int | None:
    """The lowest limit on the memory of a process's control group, or of any group above it.

    That is how Slurm and containers confine a job. Both versions of cgroups are read.
    """
    limits = []
    for line in _read(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, name = root, "memory.max"
        elif "memory" in controllers.split(","):
            top, name = root / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        values = (_read(top / folder / name).strip() for folder in (own, *own.parents))
        limits += [int(value) for value in values if value.isdecimal()]  # the other is "max"
    return min(limits, default=None)


def address_space_limit() -> int | None:
    """What `ulimit -v` allows, in bytes. Libraries and threads reserve far more than they use."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def parse_size(size: str | int) -> int:
    """Bytes in a size such as 256M or 1.5G, with K, M, G and T as powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", str(size).strip().upper())
    if not match:
        raise UsageError(f"--max-memory {size} is not a size. Write it like 256M or 2G.")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: float) -> str:
    unit = max((u for u in _UNITS if _UNITS[u] <= size), key=_UNITS.__getitem__, default="")
    return f"{size / _UNITS[unit]:.4g} {unit}iB" if unit else f"{size:.0f} bytes"


def peak_memory() -> int:
    """This process's highest resident size so far, in bytes."""
    found = re.search(r"VmHWM:\s*(\d+) kB", _read(Path("/proc/self/status")))
    if found:
        return int(found[1]) * 1024
    # Second best, since on Linux this may be inherited from a larger parent.
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return usage if sys.platform == "darwin" else usage * 1024


def _read(path: Path) -> str:
    """One of Linux's files about this process. Other systems and some sandboxes have none."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def release_freed_memory() -> None:
    """Hand pages back, so that one stage's leftovers don't count against the next."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    for start, size in _compiler_pages():
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@cache
def _compiler_pages() -> list[tuple[int, int]]:
    """numba's compiler is 70 MiB of code that mostly runs once.

    These are its mappings that nothing has written to: a page that is dropped from them is read
    back from the file when it is needed again.
    """
    unwritten = r"^(\w+)-(\w+) r-.p .*/libllvmlite.*\n(?:(?!Anonymous).*\n)*Anonymous: +0 kB"
    found = re.findall(unwritten, _read(Path("/proc/self/smaps")), re.MULTILINE)
    return [(int(first, 16), int(last, 16) - int(first, 16)) for first, last in found]


def tune_allocator() -> None:
    """Have glibc reuse freed blocks across threads, where it would hoard them for each.

    This affects the whole process, so it is for processes that mkcf has to itself.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        trim_threshold, mmap_threshold, most_arenas = -1, -3, -8
        mallopt(most_arenas, 1)
        mallopt(mmap_threshold, 9 * MIB)  # a tile is reused, not faulted in anew each time
        mallopt(trim_threshold, 32 * MIB)
