"""Time and memory from features to labels, as the samples grow.

python -m benchmarks.scale [cells] [documents] [digits] [planted] [ten_million]
"""

import os
import sys

import zarr

from benchmarks.corners import plant
from benchmarks.inputs import scratch, write_counts, write_shifted_digits
from benchmarks.process import MKCF, accuracy, measure, table_row

SIZES = {
    "cells": (50_000, 500_000),
    "documents": (20_000, 200_000),
    "digits": (100_000, 1_000_000),
    "planted": (1_000_000,),
    "ten_million": (10_000_000,),
}
BUDGETS = {"planted": ("512M", "512M"), "ten_million": ("1G", "3G")}  # to build, and to cluster


def write(kind, samples, folder):
    """The input, and its classes."""
    if kind in ("planted", "ten_million"):
        return folder / "X.npy", plant(folder / "X.npy", samples, 32, groups=100, spread=3)
    if kind == "digits":
        return folder / "X.zarr", write_shifted_digits(folder / "X.zarr", samples, components=True)
    name = {"cells": "bladder", "documents": "tdt2"}[kind]
    return folder / "X.h5ad", write_counts(folder / "X.h5ad", name, samples)


def features_to_labels(kind, samples):
    """The runs of both commands, the recall, the ARI and the ACC."""
    to_build, to_cluster = (("--max-memory", size) for size in BUDGETS.get(kind, ("1G", "1G")))
    with scratch(max(8, samples // 250_000)) as folder:
        source, truth = write(kind, samples, folder)
        store, result = folder / "store", folder / "result"
        os.sync()
        runs = (
            measure(*MKCF, "build-kernels", source, "-o", store, *to_build),
            measure(*MKCF, "cluster", store, "-k", len(set(truth)), "-o", result, *to_cluster),
        )
        recall = zarr.open_group(store, mode="r").attrs["mkcf"]["rankings"][0]["recall"]
        return runs, recall or 1, accuracy(result, truth, "ari"), accuracy(result, truth)


def main(kinds):
    table_row("input", "build-kernels", "cluster", "recall", "ARI", "ACC", header=True)
    for kind in kinds or list(SIZES)[:-1]:  # Ten million only when asked for.
        features_to_labels(kind, 4000)  # compiles the inner loops
        for samples in SIZES[kind]:
            runs, recall, *scores = features_to_labels(kind, samples)
            costs = (
                f"{run.seconds:.1f} s ({run.cpu_seconds:.1f}), {run.peak_mib:.0f} MiB"
                for run in runs
            )
            table_row(f"{samples:,} {kind}", *costs, *(f"{s:.3f}" for s in (recall, *scores)))


if __name__ == "__main__":
    main(sys.argv[1:])
