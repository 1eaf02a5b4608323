"""The other side of each comparison in `benchmarks.speed`, each in a process of its own.

python -m benchmarks.contenders NAME PATH. A contender that returns two functions is timed on the
first alone, after the second has warmed it up, and prints its seconds.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

NEIGHBORS = 20
REPEATS = int(os.environ.get("MKCF_REPEATS", 3))


def read_zarr(path):
    import zarr

    for _, kernel in zarr.open_group(path, mode="r").arrays():
        for top in range(0, kernel.shape[0], kernel.chunks[0]):
            kernel[top : top + kernel.chunks[0]]


def _hdf5_blocks(path):
    import h5py

    with h5py.File(path) as file:
        for kernel in file.values():
            block = np.empty((100, kernel.shape[1]), kernel.dtype)
            for top in range(0, len(kernel), len(block)):
                kernel.read_direct(block, np.s_[top : top + len(block)])
                yield block


def read_hdf5(path):
    for _ in _hdf5_blocks(path):
        pass


def argpartition_hdf5(path):
    for block in _hdf5_blocks(path):
        np.argpartition(block, -NEIGHBORS - 1, axis=1)[:, -NEIGHBORS - 1 :]


def _unit_rows(path):
    X = np.load(path).astype(np.float32)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    return X


def faiss_flat(path):
    import faiss

    X = _unit_rows(path)
    index = faiss.IndexFlatIP(X.shape[1])
    index.add(X)
    return lambda: index.search(X, NEIGHBORS + 1), lambda: index.search(X[:100], NEIGHBORS + 1)


def half_gram(path):
    X = _unit_rows(path)
    half, out = len(X) // 2, np.empty((5000, len(X)), np.float32)

    def multiply():
        for top in range(0, half, len(out)):
            np.matmul(X[top : top + len(out)], X.T, out=out)

    return multiply, lambda: out.fill(0)


def sklearn_brute(path):
    from scipy.sparse import load_npz
    from sklearn.neighbors import NearestNeighbors

    X = load_npz(path).astype(np.float64)
    search = NearestNeighbors(n_neighbors=NEIGHBORS, metric="cosine", algorithm="brute", n_jobs=-1)
    return lambda: search.fit(X).kneighbors(), lambda: search.fit(X[:100]).kneighbors()


def _mkcf_build(X, path, **options):
    import mkcf

    def build():
        store = Path(path).with_name("in-process")
        mkcf.build_kernels(X, store, scale="unit", features=False, force=True, **options)

    return build, build


def mkcf_exact(path):
    return _mkcf_build(path, path, search="exact")


def mkcf_approx(path):
    return _mkcf_build(path, path, search="approx")


def _nn_descent(X):
    from pynndescent import NNDescent

    return NNDescent(X, n_neighbors=NEIGHBORS + 1, n_jobs=-1).neighbor_graph[0][:, 1:]


def pynndescent(path):
    X = _unit_rows(path)
    return lambda: _nn_descent(X), lambda: _nn_descent(X[:5000])


def evoc(path):
    """From pixels in memory to labels, which are saved beside the file."""
    from evoc import EVoC

    X = np.load(path).astype(np.float32)

    def to_labels():
        labels = EVoC().fit_predict(X)
        np.save(Path(path).with_name("evoc.npy"), labels + 1)  # Its noise, -1, counts as a cluster.

    return to_labels, lambda: EVoC().fit_predict(X[:5000])


def scanpy(path):
    """From counts in a file to labels, which are saved beside it."""
    import scanpy as sc

    def to_labels(cells):
        sc.pp.normalize_total(cells)
        sc.pp.log1p(cells)
        sc.pp.highly_variable_genes(cells, n_top_genes=2000, subset=True)
        sc.pp.pca(cells)
        sc.pp.neighbors(cells)
        sc.tl.leiden(cells, flavor="igraph", n_iterations=2)
        np.save(Path(path).with_name("leiden.npy"), cells.obs["leiden"].cat.codes)

    sc.settings.n_jobs = os.cpu_count()
    return (
        lambda: to_labels(sc.read_h5ad(path)),
        lambda: to_labels(sc.read_h5ad(path)[:10_000].copy()),
    )


def leiden(path):
    from benchmarks import peers

    peers.leiden(peers.neighbor_graph(np.load(path)), 10)


def spectral(path):
    from benchmarks import peers

    peers.spectral(peers.neighbor_graph(np.load(path)), 10)


def scipy_iteration(path):
    import mkcf
    from tests.twins import smkcf_step

    kernels = [kernel.astype(np.float64) for kernel in mkcf.read_kernels(path).values()]
    U = np.random.default_rng(0).random((kernels[0].shape[0], 10))
    return (lambda: smkcf_step(kernels, U),) * 2


def main(name, path):
    calls = globals()[name](path)
    if calls:
        timed, warm_up = calls
        warm_up()
        seconds, cpu_seconds = [], []
        for _ in range(REPEATS):
            started, cpu_started = time.perf_counter(), time.process_time()
            timed()
            seconds.append(time.perf_counter() - started)
            cpu_seconds.append(time.process_time() - cpu_started)
        print(json.dumps([seconds, cpu_seconds]))


if __name__ == "__main__":
    main(*sys.argv[1:])
