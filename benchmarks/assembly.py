"""Data that is assembled as it is read: for docs/assembly.md and docs/accuracy.md.

python -m benchmarks.assembly [ten_files] [absent_samples]
"""

import os
import sys

import anndata
import numpy as np
from scipy.sparse import vstack

import mkcf
from benchmarks.datasets import load
from benchmarks.inputs import scratch, simulated_counts
from benchmarks.process import MKCF, accuracy, measure, table_row
from mkcf.result import dense

FILES, CELLS, MEGABYTES = 10, 20_000, 512
REMOVED, SEEDS = 0.3, 3


def write_cells(path, seed):
    """Simulated cells, with the genes in an order of their own. Returns the cells' classes."""
    blocks, classes = zip(*simulated_counts("bladder", CELLS, seed), strict=True)
    genes = np.random.default_rng(seed).permutation(blocks[0].shape[1])
    data = anndata.AnnData(vstack(blocks, format="csr")[:, genes])
    data.obs_names = [f"cell{row}" for row in range(CELLS)]  # barcodes recur in every run
    data.var_names = [f"gene{column}" for column in genes]
    data.write_h5ad(path)
    return np.concatenate(classes)


def ten_files():
    """Stack, filter, cluster and export under one budget. Each command starts uncompiled."""
    table_row("command", "peak", header=True)
    with scratch(4) as folder:
        files = [f"run{number}.h5ad" for number in range(FILES)]
        truth = np.concatenate([write_cells(folder / f, seed) for seed, f in enumerate(files)])
        np.save(folder / "mask.npy", mask := np.random.default_rng(0).random(len(truth)) < 0.9)
        for number, command in enumerate(
            [
                f"build-kernels {' '.join(files)} --stack --keep-samples mask.npy",
                f"cluster -k {len(set(truth))} -o result",
                "export result -o all.h5ad",
                "export result --into run3.h5ad -o labelled.h5ad",
            ]
        ):
            environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / f"cache{number}")}
            arguments = *command.split(), "--max-memory", f"{MEGABYTES}M"
            run = measure(*MKCF, *arguments, cwd=folder, env=environment)
            table_row(f"`{command}`", f"{run.peak_mib:.0f} MiB")
            if run.peak_mib > MEGABYTES:
                raise SystemExit("That is over the budget.")
        print(f"\n{mask.sum():,} cells, ACC {accuracy(folder / 'result', truth[mask]):.3f}\n")


def draw_absent(views, samples, rng):
    """For each view, a mask of the same share of the samples. Every sample keeps a view."""
    absent = np.zeros((views, samples), bool)
    for view in range(views):
        may_go = np.flatnonzero(absent.sum(axis=0) < views - 1)
        absent[view, rng.choice(may_go, round(REMOVED * samples), replace=False)] = True
    return absent


def filled(view, absent, values):
    return np.where(absent[:, None], values, dense(view))


def absent_samples():
    """Mean ACC of the complete views, of views with absent samples, and of mean-filled views."""
    table_row("set", "complete", "absent", "mean-filled", header=True)
    means = []
    for name in ("mfeat", "100leaves", "bbcsport"):
        (views, truth), found = load(name), []
        for seed in range(SEEDS):
            masks = draw_absent(len(views), len(truth), np.random.default_rng(seed))
            pairs = list(zip(views, masks, strict=True))
            gaps = [filled(view, absent, np.nan) for view, absent in pairs]
            imputed = [filled(view, absent, view[~absent].mean(axis=0)) for view, absent in pairs]
            found.append([score(inputs, truth, seed) for inputs in (views, gaps, imputed)])
        means.append(np.mean(found, axis=0))
        table_row(name, *(f"{acc:.3f}" for acc in means[-1]))
    table_row("mean", *(f"{acc:.3f}" for acc in np.mean(means, axis=0)))


def score(views, truth, seed):
    with scratch(1) as folder:
        store = mkcf.build_kernels(views, folder / "store", missing="skip")
        return mkcf.evaluate(mkcf.cluster(store, len(set(truth)), seed=seed), truth)["acc"]


if __name__ == "__main__":
    for case in (ten_files, absent_samples):
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            case()
