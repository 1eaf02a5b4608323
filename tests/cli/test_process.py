"""Commands on systems that deny them something: streams, locks, threads, /proc or disk."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mkcf
from benchmarks.process import MKCF
from tests.helpers import blobs, entries, labels_in

COMMAND = shlex.join(MKCF)


@pytest.fixture(autouse=True)
def _store():
    np.save("x.npy", blobs(60)[0])
    mkcf.build_kernels("x.npy")


def shell(line):
    return subprocess.run(line, shell=True, capture_output=True, text=True)


def denied(hook, *arguments):
    """Run a command whose system calls pass through `hook`, the body of an audit hook."""
    program = f"""
import errno, runpy, sys
def hook(event, arguments):
    {hook}
sys.addaudithook(hook)
runpy.run_module("mkcf", run_name="__main__")
"""
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", "2>/dev/full", "2>&1 | true"])
def test_a_result_does_not_need_its_messages_to_arrive(streams):
    assert shell(f"{COMMAND} cluster -k 4 {streams}").returncode == 0
    assert labels_in("smkcf-k4").max() == 3


@pytest.mark.parametrize("streams", [">&-", ">/dev/full"])
def test_data_that_cannot_be_printed_is_an_error(streams):
    done = shell(f"{COMMAND} inspect kernels.zarr {streams}")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Could not write to the standard output")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "hook",
    [
        "if event == 'fcntl.flock': raise OSError(errno.ENOSYS, 'no locks')",
        "if event == 'fcntl.flock': raise OSError(errno.ENOLCK, 'no locks')",
        "if event == 'open' and '/proc/self/s' in str(arguments[0]): raise FileNotFoundError",
    ],
)
def test_a_build_needs_neither_locks_nor_proc(hook):
    done = denied(hook, "build-kernels", "x.npy", "-o", "new.zarr")
    assert done.returncode == 0, done.stderr
    assert entries() == ["kernels.zarr", "new.zarr", "x.npy"]


def test_a_thread_that_cannot_start_is_explained():
    # No system has room for a stack of a petabyte.
    program = "import threading, mkcf.cli; threading.stack_size(2**50); mkcf.cli.main()"
    done = shell(f"{sys.executable} -c '{program}' build-kernels x.npy -o new.zarr")
    assert done.returncode == 1
    assert "would not start a thread" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore ulimit -v")
@pytest.mark.parametrize("kilobytes", [300_000, 900_000])
def test_too_little_address_space_is_named(kilobytes):
    done = shell(f"ulimit -v {kilobytes}; {COMMAND} build-kernels x.npy -o new.zarr --threads 1")
    assert "ulimit -v" in done.stderr and "Traceback" not in done.stderr


def test_a_full_disk_under_the_compilers_cache_costs_only_time():
    Path("loop.py").write_text("""
import resource
from mkcf.core.jit import compiled
@compiled
def double(x):
    return 2 * x
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(double(21))
""")
    done = shell(f"{sys.executable} loop.py")
    assert done.stdout == "42\n", done.stderr
