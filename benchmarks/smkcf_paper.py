"""`--preset paper` beside the figures in the SMKCF paper, as the mean of 10 seeds."""

import time

import numpy as np

import mkcf
from benchmarks.datasets import load
from benchmarks.inputs import scratch
from benchmarks.process import table_row
from mkcf.core.metrics import scores

# ACC, NMI over the larger entropy, ARI
PUBLISHED = {
    "mnist4k": (0.618, 0.628, 0.491),
    "usps": (0.708, 0.754, 0.650),
    "tdt2": (0.681, 0.719, 0.578),
    "mnist": (0.677, 0.699, 0.577),
}


def main():
    table_row("set", "ACC", "NMI", "ARI", "paper", "build", "cluster", header=True)
    for name, published in PUBLISHED.items():
        (X,), truth = load(name)
        with scratch(1) as folder:
            started = time.perf_counter()
            store = mkcf.build_kernels(X, folder / "store", preset="paper")
            building = time.perf_counter() - started
            results = [mkcf.cluster(store, len(set(truth)), seed=seed) for seed in range(10)]
        runs = [scores(result.labels, truth) for result in results]
        columns = ([run[measure] for run in runs] for measure in ("acc", "nmi_max", "ari"))
        table_row(
            name,
            *(f"{np.mean(column):.3f} ± {np.std(column):.3f}" for column in columns),
            " / ".join(f"{figure:.3f}" for figure in published),
            f"{building:.1f} s",
            f"{np.median([result.run['seconds'] for result in results]):.1f} s",
        )


if __name__ == "__main__":
    main()
