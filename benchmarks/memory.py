"""Peak memory of whole processes against their budgets, each on a first run with nothing compiled.

python -m benchmarks.memory [layouts] [huge] [many_clusters] [many_kernels]
"""

import os
import sys
import tempfile

import numpy as np
import zarr

from benchmarks.inputs import mnist, mnist_axes, scratch, write_kernels
from benchmarks.process import MKCF, accuracy, measure, table_row

CHUNKS = {"row": (50, 20_000), "square": (1000, 1000), "column": (20_000, 50)}


def both_commands(title, source, truth, megabytes, clusters=10):
    store, result, runs = source.with_name("store"), source.with_name("result"), []
    for command in (
        ("build-kernels", source, "-o", store),
        ("cluster", store, "-k", clusters, "-o", result),
    ):
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"NUMBA_CACHE_DIR": empty}
            runs.append(measure(*MKCF, *command, "--max-memory", f"{megabytes}M", env=environment))
    score = f"{accuracy(result, truth):.3f}" if clusters == 10 else ""
    table_row(title, f"{megabytes}M", *(f"{run.peak_mib:.0f} MiB" for run in runs), score)
    if max(run.peak_mib for run in runs) > megabytes:
        raise SystemExit("That is over the budget.")


def layouts():
    for form, name in (("Zarr", "K.zarr"), ("HDF5", "K.h5")):
        for layout, chunks in CHUNKS.items():
            with scratch(7) as folder:
                truth = write_kernels(folder / name, 20_000, chunks)
                both_commands(f"4 x 20,000², {form}, {layout} chunks", folder / name, truth, 256)


def huge():
    with scratch(15) as folder:
        truth = write_kernels(folder / "K.h5", 30_000, None)
        both_commands("4 x 30,000² (54 times the budget), HDF5", folder / "K.h5", truth, 256)


def many_clusters():
    with scratch(1) as folder:
        zarr.create_array(folder / "X.zarr", data=mnist()[0][:20_000])
        both_commands("20,000 digits, 1,000 clusters", folder / "X.zarr", None, 2048, 1000)


def many_kernels():
    X, rng = mnist()[0][:20_000] @ mnist_axes(), np.random.default_rng(0)
    with scratch(1) as folder:
        views = zarr.open_group(folder / "X.zarr", mode="w-")
        for view in range(34):
            views.create_array(f"view{view}", data=X @ rng.standard_normal((50, 30), np.float32))
        truth = mnist()[1][:20_000]
        both_commands("20,000 digits, 102 kernels of 34 views", folder / "X.zarr", truth, 384)


if __name__ == "__main__":
    table_row("input", "budget", "build-kernels", "cluster", "ACC", header=True)
    for case in (layouts, huge, many_clusters, many_kernels):
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            case()
