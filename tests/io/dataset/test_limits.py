"""The cap holds while a large input is refused, and the system's failures are named as such."""

import resource
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import refused, run

ROWS = 10_000_000


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--missing skip",
        "x.npy --stack",
        "--keep-samples vector.npy",
        "--batch vector.npy",
        "--batch lines.txt",
        "--ids lines.txt",
    ],
)
def test_ten_million_rows_are_refused_within_the_budget(flags):
    np.lib.format.open_memmap("x.npy", "w+", "f4", (ROWS, 2))
    np.lib.format.open_memmap("vector.npy", "w+", "i8", (ROWS,))
    Path("lines.txt").write_text("0\n1\n" * (ROWS // 2))
    done = run("build-kernels", "x.npy", *flags.split(), "--max-memory", "256M", check=False)
    assert "Use --max-memory" in done.stderr
    assert done.peak_mib <= 256


def test_a_limit_on_the_size_of_files_is_not_blamed_on_the_input():
    np.savetxt("e.txt", np.arange(40_000).reshape(-1, 2), "%d")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "ulimit -f" in refused("build-kernels", "e.txt", "--layout", "edges", preexec_fn=limit)
