"""Write VERSION.tar.xz here, with whichever mkcf is imported: run it once for each release.

Results record the path of their store, so the work is done in a folder that names no machine.

    PYTHONPATH=RELEASE python tests/release/write_fixtures.py /example
"""

import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse

import mkcf

METHODS = ("smkcf", "asnmf-srp", "nmf", "rnmf", "gnmf")


def write_inputs():
    rng = np.random.default_rng(0)
    truth = np.arange(60) % 3
    counts = rng.poisson(2 + 30 * np.eye(3).repeat(2, axis=1)[truth])
    rows = [["id", *"abcdef"], *([f"s{i}", *map(str, row)] for i, row in enumerate(counts))]
    Path("features.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    distances = ((counts[:, None] - counts[None]) ** 2).sum(axis=2)
    np.save("kernels.npy", np.float32([np.exp(-distances / width) for width in (500, 2000)]))
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_array(counts * (counts > 8)))
    np.save("truth.npy", truth)
    for file in Path().iterdir():
        os.utime(file, (1e9, 1e9))  # a whole second, which tar keeps exactly
    return counts


def write_assembled(counts):
    """What came with store format 2: absent samples, batches and scaled kernels."""
    np.save("partial.npy", np.where(np.arange(60)[:, None] % 7, counts, np.nan))
    np.save("batch.npy", np.arange(60) % 2)
    views = ["features.tsv", "partial.npy"]
    mkcf.build_kernels(views, "assembled.zarr", neighbors=8, missing="skip", batch="batch.npy")
    mkcf.build_kernels("kernels.npy", "scaled.zarr", neighbors=8, kernel_scale="centered")
    for name in ("assembled", "scaled"):
        mkcf.cluster(f"{name}.zarr", 3, f"{name}-smkcf")


def write_outputs(counts):
    for name in ("features.tsv", "kernels.npy", "sparse.npz"):
        stem = Path(name).stem
        store = mkcf.build_kernels(name, f"{stem}.zarr", neighbors=8)
        for method in METHODS if stem == "features" else METHODS[:2]:
            mkcf.cluster(store, 3, f"{stem}-{method}", method=method)
    mkcf.build_kernels("features.tsv", "paper.zarr", preset="paper")
    for method in METHODS:
        mkcf.cluster("paper.zarr", 3, f"paper-{method}", method=method, max_iter=20)
    write_assembled(counts)
    mkcf.sweep("features.zarr", [2, 3, 4], "sweep")
    for kind in (mkcf.SMKCF, mkcf.ASNMFSRP):
        Path(f"{kind.__name__}.pickle").write_bytes(pickle.dumps(kind(3).fit(counts)))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{mkcf.__version__}.tar.xz")
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    tempfile.tempdir = sys.argv[1]
    write_outputs(write_inputs())
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".")
