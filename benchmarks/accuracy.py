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
from benchmarks.datasets import FAMILIES, FIELD, HELD_OUT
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
        """Each score of `method(bench, name, seed)`, as the mean over seeds.

        A method may give several clusterings. The first is scored, and `best` is the best's ARI.
        """
        found, is_scored = [], datasets.load(name)[1] >= 0
        for seed in range(seeds):
            path = self.folder / f"{method.__name__}-{name}-{seed}.json"
            if not path.exists():
                clusterings = np.atleast_2d(method(self, name, seed))
                each = [
                    scores(apart(one)[is_scored], truth(name)[is_scored]) for one in clusterings
                ]
                more = {"k": int(clusterings[0].max() + 1), "best": max(one["ari"] for one in each)}
                path.write_text(json.dumps(each[0] | more))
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
    """A sample of no class is clustered, but not scored."""
    return len(set(datasets.load(name)[1].tolist()) - {-1})


def apart(labels):
    """A sample in no cluster counts as a cluster of its own."""
    return np.where(labels < 0, labels.max() + 1 + np.arange(len(labels)), labels)


def mistakes_caught(labels, confidence, truth):
    """The share of the mistakes that lie in the least confident tenth."""
    from scipy.optimize import linear_sum_assignment

    _, matched = linear_sum_assignment(-contingency(labels, truth).toarray())
    wrong = matched[labels] != truth
    doubted = np.argsort(confidence, kind="stable")[: len(labels) // 10]
    return float(wrong[doubted].sum() / wrong.sum()) if wrong.any() else float("nan")


def given(bench, name, seed):
    return mkcf.cluster(bench.store(name), classes(name), seed=seed).labels


def unrefined(bench, name, seed):
    return mkcf.cluster(bench.store(name), classes(name), seed=seed, max_iter=0).labels


def auto(bench, name, seed):
    result = mkcf.cluster(bench.store(name), seed=seed)
    return [result.labels, *result.levels.values()]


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

    model = EVoC(random_state=seed).fit(datasets.load(name)[0][0].astype(np.float32))
    return [model.labels_, *model.cluster_layers_]


# Each title's method, score and number of seeds. With the number given, the seed changes no label.
COLUMNS = {
    "ACC": (given, "acc", 1),
    "ACC of the cut alone": (unrefined, "acc", 1),
    "ARI, `-k auto`": (auto, "ari", SEEDS),
    "ARI, best level": (auto, "best", SEEDS),
}
FIELD_COLUMNS = {"ARI": (given, "ari", 1)} | dict(list(COLUMNS.items())[2:])
PEER_COLUMNS = {
    "ACC, Leiden": (leiden, "acc", 1),
    "ACC, kernel k-means": (kernel_k_means, "acc", 1),
    "ARI, Leiden at resolution 1": (leiden_auto, "ari", 1),
}


def measured(bench, name, columns):
    return [bench.scores(method, name, seeds)[score] for method, score, seeds in columns.values()]


def show(title, values):
    table_row(title, *(f"{value:.3f}" for value in values))


def by_family(bench, title, panel, columns):
    table_row(title, *columns, header=True)
    means = []
    for family, names in panel.items():
        means.append(np.mean([measured(bench, name, columns) for name in names], axis=0))
        show(family, means[-1])
    show("mean", np.mean(means, axis=0))
    print()


def broad(bench):
    by_family(bench, "all 52", FAMILIES, COLUMNS)


def broad_peers(bench):
    by_family(bench, "all 52", FAMILIES, PEER_COLUMNS)


def field(bench):
    by_family(bench, "all 26", FIELD, FIELD_COLUMNS)
    held_out = {family: set(names) & set(HELD_OUT) for family, names in FIELD.items()}
    by_family(
        bench, "held out", {f: names for f, names in held_out.items() if names}, FIELD_COLUMNS
    )


def by_set(bench, names, columns):
    table_row("set", *columns, header=True)
    for name in names:
        show(name, measured(bench, name, columns))


def sets(bench):
    for panel, columns in ((FAMILIES, COLUMNS), (FIELD, FIELD_COLUMNS)):
        by_set(bench, [name for names in panel.values() for name in names], columns)


def embeddings(bench):
    columns = FIELD_COLUMNS | {"EVoC": (evoc, "ari", 1), "its best layer": (evoc, "best", 1)}
    by_set(bench, FIELD["embeddings"], columns)


def digits(bench):
    columns = {
        "ACC": (given, "acc", 1),
        "ARI, `-k auto`": (auto, "ari", SEEDS),
        "its clusters": (auto, "k", SEEDS),
    }
    by_set(bench, ["mnist", "usps"], columns)


def noise(bench):
    columns = {"ACC": (given, "acc", 1), "with noise views": (with_noise, "acc", 1)}
    by_set(bench, datasets.MULTI_VIEW, columns)


TABLES = {
    table.__name__: table for table in (broad, broad_peers, field, sets, embeddings, digits, noise)
}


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
