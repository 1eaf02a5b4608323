"""The experiments of the ASNMF-SRP paper, and those on mkcf's own default, as Markdown tables.

    python -m benchmarks.asnmf_paper [EXPERIMENT ...] [--sets NAME ...] [--seeds N]

With no arguments it gives every table in docs/asnmf-srp.md.
"""

import argparse
import json
import os
import tempfile
from contextlib import chdir
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from scipy.sparse import issparse, save_npz

import mkcf
from benchmarks.datasets import load
from benchmarks.process import MKCF, measure, table_row
from mkcf.core.metrics import scores

# Table 3's alpha, beta and lambda, then the ACC of Table 4 with its standard deviation.
PUBLISHED = {
    "msra25": ((1000, 1000, 1e-3), (0.579, 0.045)),
    "semeion": ((1, 100, 1e-4), (0.681, 0.050)),
    "coil20": ((1000, 1000, 1e-3), (0.842, 0.012)),
    "pendigits": ((100, 100, 1e-3), (0.804, 0.032)),
    "vehicle": ((1, 1, 1e-3), (0.452, 0.002)),
    "krvs": ((100, 10, 1e-4), (0.568, 0.003)),
    "hitech": ((1000, 10, 1e-4), (0.254, 0.002)),
}
DENSE = tuple(PUBLISHED)[:6]
METRICS = ("acc", "ari", "nmi_max", "purity")
FIGURE = Path(__file__).parents[1] / "docs" / "images" / "asnmf-convergence.png"


@cache
def prepared(name, preset, noise):
    (x,), truth = load(name)
    if noise:
        draws = np.random.default_rng(0).random(x.shape)
        x = np.where(draws < noise / 2, x.min(), np.where(draws < noise, x.max(), x))
    scale = "none" if preset == "paper" else None
    path = f"{name}-{preset}-{noise}.zarr"
    return mkcf.build_kernels(x, path, preset=preset, scale=scale, threads=1), truth


@cache
def trial(name, seed, preset="paper", noise=0, method="asnmf-srp", **options):
    """One run's scores and objective. Under the paper's preset, with the weights of Table 3."""
    store, truth = prepared(name, preset, noise)
    if (preset, method) == ("paper", "asnmf-srp"):
        options = dict(zip(("alpha", "beta", "lambda_"), PUBLISHED[name][0], strict=True)) | options
    result = mkcf.cluster(store, len(set(truth)), method=method, seed=seed, threads=1, **options)
    return scores(result.labels, truth) | {"objective": np.array(result.trace["objective"])}


def over_seeds(name, seeds, metric="acc", **options):
    return np.array([trial(name, seed, **options)[metric] for seed in range(seeds)])


def row(*cells):
    table_row(*(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells))


def header(*cells):
    table_row(*cells, header=True)


def compare(variants, sets, seeds):
    """Each variant's ACC on each set, then every metric's mean over the sets."""
    header("", *sets, "mean ACC", "ARI", "NMI", "purity")
    for label, options in variants.items():
        means = np.array(
            [[over_seeds(n, seeds, metric, **options).mean() for metric in METRICS] for n in sets]
        )
        row(label, *means[:, 0], *means.mean(axis=0))


def published(sets=DENSE, seeds=20):
    header("set", "paper's ACC", "ACC", "difference", "ARI", "NMI", "purity")
    gaps = []
    for name in sets:
        acc, *others = (over_seeds(name, seeds, metric) for metric in METRICS)
        theirs = PUBLISHED[name][1]
        gaps.append((theirs[0], acc.mean(), acc.mean() - theirs[0]))
        spreads = (f"{mean:.3f} ± {std:.3f}" for mean, std in (theirs, (acc.mean(), acc.std())))
        row(name, *spreads, gaps[-1][2], *np.mean(others, axis=1))
    row("mean", *np.mean(gaps, axis=0), "", "", "")


def hitech(sets=("hitech",), seeds=3):
    published(sets, seeds)


def baselines(sets=DENSE, seeds=3):
    methods = {method: {"method": method} for method in ("nmf", "rnmf", "gnmf")}
    compare(methods | {"asnmf-srp": {}}, sets, seeds)


def ablations(sets=DENSE, seeds=3):
    variants = {
        "whole": {},
        "`--no-encoder`": {"encoder": False},
        "`--w2 0`": {"w2": 0},
        "`--feature-norm frobenius`": {"feature_norm": "frobenius"},
    }
    compare(variants, sets, seeds)


def noise(sets=("msra25",), seeds=3):
    levels = (0.1, 0.2, 0.3, 0.4)
    header("ACC", *(f"{level:.0%}" for level in levels))
    for name, norm in product(sets, ("l21", "frobenius")):
        cells = (over_seeds(name, seeds, noise=x, feature_norm=norm).mean() for x in levels)
        row(f"{name}, {norm}", *cells)


def grid(sets=("semeion", "pendigits"), seeds=1):
    steps = (1, 10, 100, 1000)
    header("ACC at lambda = 0.0001 / 0.001", *(f"beta = {beta}" for beta in steps))
    for name, alpha in product(sets, steps):
        cells = (
            " / ".join(
                f"{over_seeds(name, seeds, alpha=alpha, beta=beta, lambda_=lambda_).mean():.3f}"
                for lambda_ in (1e-4, 1e-3)
            )
            for beta in steps
        )
        row(f"{name}, alpha = {alpha}", *cells)


def convergence(sets=DENSE, seeds=3):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    header("set", "objective at 20 / at 500", "ACC at 20", "at 500")
    for name in sets:
        curve = trial(name, 0)["objective"]
        axes.loglog(np.arange(1, len(curve)), curve[1:] / curve[-1], label=name)
        early, late = over_seeds(name, seeds, max_iter=20), over_seeds(name, seeds)
        row(name, curve[20] / curve[-1], early.mean(), late.mean())
    axes.set(xlabel="iteration", ylabel="objective / its last value")
    axes.legend()
    figure.savefig(FIGURE, dpi=100)


def default(sets=DENSE, seeds=1):
    variants = {
        "the start alone (`--max-iter 0`)": {"max_iter": 0},
        "asnmf-srp": {},
        "asnmf-srp, `--max-iter 100 --tol 0`": {"max_iter": 100, "tol": 0},
        **{method: {"method": method} for method in ("gnmf", "rnmf", "nmf")},
    }
    compare({k: options | {"preset": "default"} for k, options in variants.items()}, sets, seeds)


def scale(sets=("mnist:7000", "mnist", "tdt2"), seeds=1):
    """Whole processes under 384M, on one thread. NAME:N takes the first N shuffled samples."""
    header("set", "samples", "features", "fastest iteration, s", "s in all", "peak MiB", "ACC")
    for entry in sets:
        name, _, count = entry.partition(":")
        (x,), truth = load(name)
        x, truth = x[: int(count or len(truth))], truth[: int(count or len(truth))]
        path = "x.npz" if issparse(x) else "x.npy"
        (save_npz if issparse(x) else np.save)(path, x)
        mkcf.build_kernels(path, force=True, search="exact" if issparse(x) else "approx")
        limits = ("--max-memory", "384M", "--threads", 1, "-o", "result")
        for seed in range(seeds):
            options = ("--method", "asnmf-srp", "-k", len(set(truth)), "--seed", seed, *limits)
            done = measure(*MKCF, "cluster", *options)
            seconds = np.genfromtxt("result/trace.tsv", names=True)["seconds"]
            np.save("truth.npy", truth)
            found = json.loads(measure(*MKCF, "evaluate", "result", "truth.npy", "--json").stdout)
            totals = round(done.seconds), round(done.peak_mib)
            row(name, *x.shape, np.diff(seconds).min(), *totals, found["acc"])


def main():
    every = (published, hitech, baselines, ablations, noise, grid, convergence, default, scale)
    experiments = {experiment.__name__: experiment for experiment in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", help=", ".join(experiments))
    parser.add_argument("--sets", nargs="+", default=argparse.SUPPRESS)
    parser.add_argument("--seeds", type=int, default=argparse.SUPPRESS)
    arguments = vars(parser.parse_args())
    chosen = arguments.pop("experiments") or experiments
    if unknown := set(chosen) - set(experiments):
        parser.error(f"no such experiment: {', '.join(sorted(unknown))}")
    if "MKCF_DATA" in os.environ:
        os.environ["MKCF_DATA"] = str(Path(os.environ["MKCF_DATA"]).resolve())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in chosen:
            print(f"\n## {name}\n")
            experiments[name](**arguments)


if __name__ == "__main__":
    main()
