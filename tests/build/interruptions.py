"""Real builds, caught at a chosen point."""

import subprocess
import time
from pathlib import Path

from benchmarks.process import MKCF


def start(*arguments, **options):
    command = [*MKCF, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def finished_parts():
    return sorted(Path("kernels.zarr.partial").glob("parts-*/*.npz"))


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)
