"""The tables of docs/accuracy.md.

    python -m benchmarks.accuracy [TABLE...] [--work FOLDER]

With --work, stores and finished runs are kept in that folder, and a later call resumes from them.
"""

import argparse
import json
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array, diags_array

import mkcf
from benchmarks import datasets, peers
from benchmarks.datasets import FAMILIES, HELD_OUT
from benchmarks.inputs import scratch
from benchmarks.process import table_row
from mkcf.core.metrics import contingency, scores
from mkcf.io.store.store import Store
from mkcf.jobs.views import load_embedding

SEEDS = 3


class Bench:
    def __init__(self, folder):
        self.folder = folder

    def store(self, name, noise=False):
        path = self.folder / f"{name}{'-noise' * noise}.zarr"
        if not path.exists():
            arrays, _ = datasets.load(name)
            if noise:
                rng = np.random.default_rng(0)
                arrays += [rng.random((a.shape[0], min(500, a.shape[1]))) for a in arrays * 2]
            mkcf.build_kernels(arrays, path, role=datasets.role(name))
        return path

    def scores(self, method, name, seeds):
        """Each score of `method(bench, name, seed)`, as the mean over seeds."""
        found = []
        for seed in range(seeds):
            path = self.folder / f"{method.__name__}-{name}-{seed}.json"
            if not path.exists():
                labels = method(self, name, seed)
                path.write_text(json.dumps(scores(labels, truth(name)) | {"k": len(set(labels))}))
            found.append(json.loads(path.read_text()))
        return {score: np.mean([one[score] for one in found]) for score in found[0]}

    def graph(self, name):
        """The sum of the store's kernels."""
        kernels = mkcf.read_kernels(self.store(name))
        degrees = (Store(self.store(name)).kernel_arrays(r)[1] for r in range(len(kernels)))
        roots = (diags_array(np.sqrt(2 * degree)) for degree in degrees)
        total = sum(root @ K @ root for root, K in zip(roots, kernels.values(), strict=True))
        return csr_array(total - diags_array(total.diagonal()))


@cache
def truth(name):
    return np.unique(datasets.load(name)[1], return_inverse=True)[1]


def classes(name):
    return int(truth(name).max() + 1)


def mistakes_caught(labels, confidence, truth):
    """The share of the mistakes that lie in the least confident tenth."""
    from scipy.optimize import linear_sum_assignment

    _, matched = linear_sum_assignment(-contingency(labels, truth).toarray())
    wrong = matched[labels] != truth
    doubted = np.argsort(confidence, kind="stable")[: len(labels) // 10]
    return float(wrong[doubted].sum() / wrong.sum()) if wrong.any() else float("nan")


def given(bench, name, seed):
    return mkcf.cluster(bench.store(name), classes(name), seed=seed).labels


def auto(bench, name, seed):
    return mkcf.cluster(bench.store(name), seed=seed).labels


def with_noise(bench, name, seed):
    return mkcf.cluster(bench.store(name, noise=True), classes(name), seed=seed).labels


def leiden(bench, name, seed):
    return peers.leiden(bench.graph(name), classes(name), seed)


def leiden_auto(bench, name, seed):
    return peers.leiden(bench.graph(name), None, seed)


def kernel_k_means(bench, name, seed):
    """Features give a Gaussian kernel on mkcf's own points."""
    arrays, store = datasets.load(name)[0], Store(bench.store(name))
    kernels = (array.astype(np.float32) for array in arrays)
    if datasets.role(name) == "features":
        points = (load_embedding(store, view).embed(rows) for view, rows in enumerate(arrays))
        kernels = map(peers.gaussian_kernel, points)
    return peers.kernel_k_means(kernels, classes(name), seed)


def evoc(bench, name, seed):
    from evoc import EVoC

    return EVoC(random_state=seed).fit_predict(datasets.load(name)[0][0].astype(np.float32))


# Each title's method, score and number of seeds.
COLUMNS = {
    "ACC, mkcf": (given, "acc", SEEDS),
    "ACC, Leiden": (leiden, "acc", 1),
    "ACC, kernel k-means": (kernel_k_means, "acc", 1),
    "ARI, `-k auto`": (auto, "ari", SEEDS),
    "ARI, Leiden at resolution 1": (leiden_auto, "ari", 1),
}


def measured(bench, name, columns):
    return [bench.scores(method, name, seeds)[score] for method, score, seeds in columns.values()]


def show(title, values):
    table_row(title, *(f"{value:.3f}" for value in values))


def families(bench):
    """The whole panel, and then the held-out third alone."""
    for title, is_shown in (("all 52", lambda name: True), ("held out", HELD_OUT.__contains__)):
        table_row(title, *COLUMNS, header=True)
        means = []
        for family, names in FAMILIES.items():
            rows = [measured(bench, name, COLUMNS) for name in filter(is_shown, names)]
            means.append(np.mean(rows, axis=0))
            show(family, means[-1])
        show("mean", np.mean(means, axis=0))
        print()


def by_set(bench, names, columns):
    table_row("set", *columns, header=True)
    for name in names:
        show(name, measured(bench, name, columns))


def sets(bench):
    by_set(bench, [name for names in FAMILIES.values() for name in names], COLUMNS)


def mnist(bench):
    columns = {
        "ACC, mkcf": (given, "acc", SEEDS),
        "ARI, `-k auto`": (auto, "ari", SEEDS),
        "its clusters": (auto, "k", SEEDS),
        "ARI, EVoC": (evoc, "ari", 1),
    }
    by_set(bench, ["mnist", "usps"], columns)


def noise(bench):
    columns = {"ACC": (given, "acc", SEEDS), "with noise views": (with_noise, "acc", SEEDS)}
    by_set(bench, datasets.MULTI_VIEW, columns)


def batches(bench):
    """ARI against the cell types, without and with --batch."""
    table_row("set", "no option", "`--batch`", header=True)
    for name in ("two_protocols", "rna_mixtures"):
        (counts,), types = datasets.load(name, shuffle=False)
        np.save(labels := bench.folder / "batches.npy", datasets.batches(name))
        found = []
        for batch in (None, labels):
            store = mkcf.build_kernels(counts, bench.folder / "cells.zarr", batch=batch, force=True)
            results = (mkcf.cluster(store, classes(name), seed=seed) for seed in range(SEEDS))
            found.append(np.mean([scores(result.labels, types)["ari"] for result in results]))
        show(name, found)


TABLES = {table.__name__: table for table in (families, sets, mnist, noise, batches)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = arguments.work or stack.enter_context(scratch(1))
        folder.mkdir(exist_ok=True)
        for name in arguments.tables:
            print(f"\n{name}\n")
            TABLES[name](Bench(folder))


if __name__ == "__main__":
    main()
