"""What a second Dask worker gains, and what keeping the parts costs, on an exact search."""

import time

import numpy as np
from distributed import LocalCluster

import mkcf
from benchmarks.inputs import mnist, scratch, write_shifted_digits
from benchmarks.process import table_row
from mkcf.io.store.checkpoints import write_arrays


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


def dask_seconds(source, workers):
    np.save(small := source.with_name("small.npy"), mnist()[0][:3000])
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=workers, **options) as cluster:
        timed_build(small, scheduler=cluster.scheduler_address)  # imports and compiles
        return timed_build(source, scheduler=cluster.scheduler_address)


def main():
    titles = "Dask, 1 worker", "Dask, 2 workers", "plain, 2 threads", "of which checkpoints"
    table_row("exact search", *titles, "gain from the second worker", header=True)
    for samples in (70_000, 140_000):
        with scratch(2) as folder:
            write_shifted_digits(source := folder / "X.zarr", samples)
            one, two = dask_seconds(source, 1), dask_seconds(source, 2)
            times = one, two, timed_build(source, threads=2), checkpoint_seconds(source)
        table_row(f"{samples:,} x 784", *(f"{t:.3g} s" for t in times), f"{one / two:.2f}")


if __name__ == "__main__":
    main()
