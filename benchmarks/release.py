"""The same commands with this mkcf and with another checkout of it, taking turns.

python -m benchmarks.release CHECKOUT [WORK...]
"""

import os
import shutil
import sys

import numpy as np
from scipy.sparse import save_npz

from benchmarks.contenders import REPEATS
from benchmarks.datasets import load
from benchmarks.inputs import scratch, write_counts, write_kernels
from benchmarks.process import measure, table_row
from benchmarks.speed import ALL_FEATURES, Timing, build, cluster, saved_digits


def cells(folder, samples=10_000):
    types = len(set(write_counts(source := folder / "X.h5ad", "bladder", samples)))
    return f"{samples:,} cells to labels", build(source), cluster(source, clusters=types)


def noise(folder, samples=20_000):
    values = np.random.default_rng(0).standard_normal((samples, 784), np.float32)
    np.save(source := folder / "X.npy", values)
    return f"exact, {samples:,} x 784 of isotropic noise", build(
        source, *ALL_FEATURES, "--search=exact"
    )


def documents(folder, samples=None):
    save_npz(source := folder / "X.npz", load("tdt2")[0][0][:samples], compressed=False)
    return "exact, TDT2", build(source, *ALL_FEATURES, "--search=exact")


def kernels(folder, samples=20_000):
    write_kernels(source := folder / "K.h5", samples, None, ("linear",))
    return f"a kernel of {samples:,}² in HDF5 to labels", build(source), cluster(source)


def compressed(folder, samples=30_000):
    write_kernels(source := folder / "K.zarr", samples, (1000, 1000), ("rbf_narrow",))
    return f"the scan of a kernel of {samples:,}² in Zarr", build(source)


def exact(folder, samples=None):
    return "exact, MNIST", build(saved_digits(folder, samples), "--search=exact")


def digits(folder, samples=None):
    source = saved_digits(folder, samples)
    return "MNIST to labels, approximate", build(source, "--search", "approx"), cluster(source)


def start_up(folder, samples=1000):
    source = saved_digits(folder, samples)
    return f"{samples:,} digits to labels", build(source), cluster(source)


def in_turns(checkouts, folder, commands, repeats):
    """A timing for each checkout. `python -m` takes the package in the current folder."""

    def turn(checkout):
        for output in ("store", "result"):  # An older version may not replace a newer one's.
            shutil.rmtree(folder / output, ignore_errors=True)
        return [measure(*command, cwd=checkout) for command in commands]

    os.sync()
    turns = [[turn(checkout) for checkout in checkouts] for _ in range(repeats)]
    return map(Timing.of, zip(*turns, strict=True))


def main(other, *names):
    table_row("work", "now", "before", "times as fast", header=True)
    for work in (cells, noise, documents, kernels, compressed, exact, digits, start_up):
        if work.__name__ in names or not names:
            with scratch(1) as folder:  # compiles the inner loops
                in_turns((".", other), folder, work(folder, 2000)[1:], 1)
            with scratch(4) as folder:
                title, *commands = work(folder)
                now, before = in_turns((".", other), folder, commands, REPEATS)
            table_row(title, now, before, f"{before.median / now.median:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
