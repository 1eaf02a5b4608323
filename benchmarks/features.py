"""The scale that mkcf chooses beside the others, and `--batch` beside Harmony.

python -m benchmarks.features scales [SET...]
python -m benchmarks.features batches
python -m benchmarks.features cost [CELLS]
"""

import resource
import sys

import h5py
import numpy as np
import zarr

import mkcf
from benchmarks import datasets
from benchmarks.inputs import scratch, write_counts
from benchmarks.process import MKCF, measure, table_row

FIELD = """agnews banking77 clinc150 flowsom geyser googlenews hipc_tcells iris mix3_harmony
pbmc700_pca penguins stackoverflow wholesale wine"""
SCALES = ("none", "standard", "sqrt", "counts")
AS_GIVEN = {"scale": "none", "metric": "euclidean"}
BATCHES = 10


def ari(store, truth):
    """With the true number of clusters. Samples of no class are clustered, but not scored."""
    is_scored = truth != -1
    labels = mkcf.cluster(store, len(np.unique(truth[is_scored]))).labels
    return mkcf.evaluate(labels[is_scored], truth[is_scored])["ari"]


def build(views, folder, **options):
    return mkcf.build_kernels(views, folder / "store", role="features", force=True, **options)


def feature_sets():
    """Those of both panels."""
    broad = [name for names in datasets.FAMILIES.values() for name in names]
    return [name for name in broad if datasets.role(name) == "features"] + FIELD.split()


def scales(*names):
    table_row("set", "default", *(f"`{scale}`" for scale in SCALES), "behind", header=True)
    with scratch(1) as folder:
        for name in names or feature_sets():
            views, truth = datasets.load(name)
            is_signed = min(view.min() for view in views) < 0
            found = [
                np.nan
                if is_signed and scale == "counts"
                else ari(build(views, folder, scale=scale), truth)
                for scale in (None, *SCALES)
            ]
            cells = *found, np.nanmax(found) - found[0]
            table_row(name, *(f"{cell:.2f}".replace("nan", "") for cell in cells))


def harmony(points, batch):
    import harmonypy
    import pandas as pd

    about = pd.DataFrame({"batch": batch.astype(str)})
    return np.asarray(
        harmonypy.run_harmony(points.astype(float), about, "batch", verbose=False).Z_corr
    )


def purity_and_mixing(store, truth, batch):
    """The share of neighbours in a sample's class; and in another batch too, against the ideal."""
    neighbors = zarr.open_group(store, mode="r")["rankings/0/indices"][:]
    is_alike = truth[neighbors] == truth[:, None]
    found = is_alike & (batch[neighbors] != batch[:, None])
    classes, batches = (np.unique(labels, return_inverse=True)[1] for labels in (truth, batch))
    table = np.zeros((classes.max() + 1, batches.max() + 1))
    np.add.at(table, (classes, batches), 1)
    ideal = np.mean(1 - table[classes, batches] / table.sum(axis=1)[classes])
    return f"{is_alike.mean():.3f}, {found.mean() / ideal:.2f}"


def compare(name, X, truth, batch, folder):
    """Harmony gets the points that mkcf searches, and mkcf then clusters what it returns."""

    def judged(store):
        return f"{ari(store, truth):.2f}, {purity_and_mixing(store, truth, batch)}"

    np.save(folder / "batch.npy", batch)
    plain = judged(build(X, folder))
    view = zarr.open_group(folder / "store", mode="r")["views/0"]
    points = view["points"][:] if "points" in view else X
    ours = judged(build(X, folder, batch=folder / "batch.npy"))
    table_row(name, plain, ours, judged(build(harmony(points, batch), folder, **AS_GIVEN)))


def batches():
    table_row("set", "no option", "`--batch`", "harmonypy", header=True)
    with scratch(1) as folder:
        for name in ("jurkat_293t", "two_protocols", "rna_mixtures"):
            (X,), truth = datasets.load(name, shuffle=False)
            compare(name, X, truth, datasets.batches(name), folder)
        truth, batch = write_batches(folder / "cells.h5ad", 20_000)
        compare("20,000 simulated cells", folder / "cells.h5ad", truth, batch, folder)


def write_batches(path, cells):
    """Simulated cells, each batch of which catches each gene with its own efficiency."""
    truth, rng = write_counts(path, "bladder", cells), np.random.default_rng(0)
    batch = np.arange(cells) * BATCHES // cells
    with h5py.File(path, "r+") as file:
        X = file["X"]
        starts = X["indptr"][:][np.searchsorted(batch, range(BATCHES + 1))]
        for stored in map(slice, starts[:-1], starts[1:]):
            efficiency = rng.lognormal(0, 0.5, X.attrs["shape"][1])[X["indices"][stored]]
            scaled = X["data"][stored] * efficiency
            X["data"][stored] = np.floor(scaled + rng.random(len(scaled)))
    return truth, batch


def cost(cells=200_000):
    table_row("option", "seconds", "processor seconds", "peak", "purity, mixing", header=True)
    with scratch(int(cells) / 40_000) as folder:
        for size in (2000, int(cells)):  # the first compiles the inner loops
            truth, batch = write_batches(folder / "cells.h5ad", size)
            np.save(folder / "batch.npy", batch)
            command = *MKCF, "build-kernels", "cells.h5ad", "-o", "store", "--force"
            for option in ((), ("--batch", "batch.npy")):
                before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                done = measure(*command, "--max-memory", "512M", *option, cwd=folder)
                used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
                if size > 2000:
                    store = folder / "store"
                    costs = f"{done.seconds:.1f}", f"{used:.1f}", f"{done.peak_mib:.0f} MiB"
                    quality = purity_and_mixing(store, truth, batch)
                    table_row(" ".join(option) or "none", *costs, quality)


if __name__ == "__main__":
    {"scales": scales, "batches": batches, "cost": cost}[sys.argv[1]](*sys.argv[2:])
