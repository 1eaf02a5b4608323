"""Run a command, measure the time and peak memory of its whole process, and report."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass

import numpy as np

from mkcf.core.metrics import scores

MKCF = (sys.executable, "-m", "mkcf")

# A child inherits its parent's peak memory, so the command gets a small parent of its own.
_SMALL_PARENT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
with open(sys.argv[1], "w") as report:
    seconds = time.perf_counter() - start
    print(os.waitstatus_to_exitcode(status), seconds, peak, sum(usage[:2]), file=report)
"""


@dataclass(frozen=True)
class Run:
    code: int
    stdout: str
    stderr: str
    seconds: float
    peak_mib: float
    cpu_seconds: float


def measure(*command, check=True, **options):
    """Options go to `subprocess.run`."""
    with tempfile.NamedTemporaryFile("r") as report:
        parent = (sys.executable, "-S", "-c", _SMALL_PARENT, report.name)
        done = subprocess.run(
            [*parent, *map(str, command)], capture_output=True, encoding="utf-8", **options
        )
        code, *costs = report.read().split()
    if check and int(code):
        raise RuntimeError(f"{command} ended with status {code}:\n{done.stderr}")
    return Run(int(code), done.stdout, done.stderr, *map(float, costs))


def accuracy(result, truth, score="acc"):
    labels = np.loadtxt(result / "labels.tsv", int, skiprows=1, usecols=1)
    return scores(labels, truth)[score]


def table_row(*cells, header=False):
    """One line of a Markdown table, printed at once so that a long run shows its progress."""
    rule = "\n|" + "---|" * len(cells) if header else ""
    print(f"| {' | '.join(map(str, cells))} |{rule}", flush=True)
