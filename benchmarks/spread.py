"""What a second Dask worker gains, and what keeping the parts costs, on an exact search."""

import time

import numpy as np
from distributed import LocalCluster

import mkcf
from benchmarks.inputs import mnist, scratch
from benchmarks.process import table_row
from mkcf.io.workspace import write_arrays


def timed_build(source, **options):
    started = time.perf_counter()
    mkcf.build_kernels(source, source.with_name("store"), scale="unit", force=True, **options)
    return time.perf_counter() - started


def checkpoint_seconds(source):
    """Read every part of a build and write it again, which is all that keeping them adds."""
    timed_build(source, part="1/1")
    started = time.perf_counter()
    for file in list(source.parent.glob("store.partial/parts-*/*.npz")):
        with np.load(file) as part:
            write_arrays(file.with_suffix(".again"), part.items())
    return time.perf_counter() - started


def main():
    table_row("exact search, 70,000 x 784", "seconds", header=True)
    with scratch(2) as folder:
        np.save(small := folder / "small.npy", mnist()[0][:3000])
        np.save(source := folder / "X.npy", mnist()[0])
        for workers in (1, 2):
            options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
            with LocalCluster(n_workers=workers, **options) as cluster:
                timed_build(small, scheduler=cluster.scheduler_address)  # imports and compiles
                seconds = timed_build(source, scheduler=cluster.scheduler_address)
            table_row(f"Dask, {workers} x 1 thread", f"{seconds:.1f}")
        table_row("plain, 2 threads", f"{timed_build(source, threads=2):.1f}")
        table_row("of which writing and reading its parts", f"{checkpoint_seconds(source):.2f}")


if __name__ == "__main__":
    main()
