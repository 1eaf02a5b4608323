"""Each stage beside its fastest peer and its physical floor, in the same run.

python -m benchmarks.speed [STAGE...]
"""

import json
import os
import sys
from dataclasses import dataclass

import numpy as np
import zarr
from scipy.sparse import save_npz

from benchmarks.contenders import REPEATS
from benchmarks.datasets import load
from benchmarks.inputs import KERNELS, mnist, scratch, write_counts, write_kernels
from benchmarks.process import MKCF, accuracy, measure, table_row
from mkcf.core.metrics import scores

ALL_FEATURES = "--scale", "unit"  # as the peers search: no principal components


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_mib: float
    cpu_seconds: list[float]

    @classmethod
    def of(cls, repeats):
        """Each repeat is the runs of some commands, whose times add up."""
        peak = max(run.peak_mib for runs in repeats for run in runs)
        busy = [sum(run.cpu_seconds for run in runs) for runs in repeats]
        return cls([sum(run.seconds for run in runs) for runs in repeats], peak, busy)

    @property
    def median(self):
        return np.median(self.seconds)

    def __str__(self):
        spread = f"{min(self.seconds):.3g}-{max(self.seconds):.3g}"
        busy = f"{np.median(self.cpu_seconds):.3g} s of CPU"
        return f"{self.median:.3g} s ({spread}), {busy}, {self.peak_mib:.0f} MiB"


def processes(*commands):
    """The commands' summed time, once their code is compiled and their input is in the cache."""
    os.sync()
    return Timing.of([[measure(*command) for command in commands] for _ in range(REPEATS + 1)][1:])


def contender(name, path):
    os.sync()
    command = sys.executable, "-m", "benchmarks.contenders", name, path
    first = measure(*command)
    if first.stdout:
        seconds, cpu_seconds = json.loads(first.stdout)
        return Timing(seconds, first.peak_mib, cpu_seconds)
    return Timing.of([[first], *([measure(*command)] for _ in range(REPEATS - 1))])


def build(source, *options):
    return *MKCF, "build-kernels", source, "-o", source.with_name("store"), "--force", *options


def cluster(source, *options, clusters=10):
    store, result = source.with_name("store"), source.with_name("result")
    return *MKCF, "cluster", store, "-k", clusters, "-o", result, *options


def compare(stage, ours, *others):
    for name, theirs in others:
        table_row(stage, ours, name, theirs, f"{theirs.median / ours.median:.2f}")


def saved_digits(folder, samples=None):
    np.save(folder / "X.npy", mnist()[0][:samples])
    return folder / "X.npy"


def dense_zarr(folder):
    write_kernels(source := folder / "K.zarr", 20_000, (100, 20_000), ("linear", "poly"))
    reading = "only reading it", contender("read_zarr", source)
    compare("3.2 GB of Zarr", processes(build(source)), reading)


def dense_hdf5(folder):
    source = folder / "K.h5"
    for samples, names in ((20_000, tuple(KERNELS)), (60_000, ("linear",))):
        write_kernels(source, samples, None, names)
        compare(
            f"{source.stat().st_size / 1e9:.1f} GB of HDF5, {len(names)} x {samples:,}²",
            processes(build(source)),
            ("`argpartition`", contender("argpartition_hdf5", source)),
            ("only reading it", contender("read_hdf5", source)),
        )


def exact(folder):
    peer = "half the Gram product*", contender("half_gram", source := saved_digits(folder))
    compare("exact, MNIST", processes(build(source, *ALL_FEATURES, "--search=exact")), peer)


def brute_force(folder):
    peer = "faiss flat*", contender("faiss_flat", source := saved_digits(folder, 30_000))
    compare("exact, 30,000 digits", processes(build(source, *ALL_FEATURES, "--search=exact")), peer)


def sparse(folder):
    save_npz(source := folder / "X.npz", load("tdt2")[0][0], compressed=False)
    peer = "scikit-learn*", contender("sklearn_brute", source)
    compare("exact, TDT2*", contender("mkcf_exact", source), peer)


def approximate(folder):
    peer = "pynndescent*", contender("pynndescent", source := saved_digits(folder))
    ours = contender("mkcf_approx", source)
    recall = zarr.open_group(folder / "in-process", mode="r").attrs["mkcf"]["rankings"][0]["recall"]
    compare(f"approximate, MNIST, recall {recall:.3f}*", ours, peer)


def iteration(folder):
    measure(*build(source := saved_digits(folder), "--preset", "paper", "--search", "approx"))
    run = measure(*cluster(source, "--max-iter", 20))
    trace = np.genfromtxt(folder / "result/trace.tsv", names=True)
    ours = Timing(np.diff(trace["seconds"]).tolist(), run.peak_mib, [np.nan])
    peer = "plain SciPy*", contender("scipy_iteration", folder / "store")
    compare("one SMKCF iteration*", ours, peer)


def clustering(folder):
    measure(*build(source := saved_digits(folder)))
    lists = zarr.open_array(folder / "store/rankings/0/indices", mode="r")[:, :10]
    np.save(graph := folder / "neighbors.npy", lists)
    compare(
        "`cluster`, MNIST",
        processes(cluster(source)),
        ("spectral (amg)", contender("spectral", graph)),
        ("Leiden", contender("leiden", graph)),
    )


def unknown_count(folder):
    measure(*build(source := saved_digits(folder), "--search", "approx"))
    known = "`-k 10`", processes(cluster(source))
    compare("`cluster -k auto`, MNIST", processes(cluster(source, clusters="auto")), known)


def pipeline(folder):
    source, truth = saved_digits(folder), mnist()[1]
    ours = processes(build(source), cluster(source, clusters="auto"))
    theirs = contender("evoc", source)
    peer = f"EVoC*, ARI {scores(np.load(folder / 'evoc.npy'), truth)['ari']:.2f}", theirs
    compare(f"MNIST to labels, ARI {accuracy(folder / 'result', truth, 'ari'):.2f}", ours, peer)


def cells(folder):
    truth, budget = (
        write_counts(source := folder / "X.h5ad", "bladder", 50_000),
        "--max-memory=512M",
    )
    ours = processes(
        build(source, budget),
        cluster(source, budget, clusters="auto"),
    )
    theirs = contender("scanpy", source)
    leiden = scores(np.load(folder / "leiden.npy"), truth)["ari"]
    stage = f"50,000 cells to labels, ARI {accuracy(folder / 'result', truth, 'ari'):.2f}"
    compare(stage, ours, (f"scanpy*, ARI {leiden:.2f}", theirs))


def start_up(folder):
    source = saved_digits(folder, 1000)
    table_row("`--help`", processes((*MKCF, "--help")), "", "", "")
    table_row("`build-kernels`, 1,000 digits", processes(build(source)), "", "", "")
    table_row("`cluster`, 1,000 digits", processes(cluster(source)), "", "", "")


STAGES = (
    *(dense_zarr, dense_hdf5, exact, brute_force, sparse, approximate),
    *(iteration, clustering, unknown_count, pipeline, cells, start_up),
)

if __name__ == "__main__":
    table_row("stage", "mkcf", "beside", "its time", "times as fast", header=True)
    for stage in STAGES:
        if stage.__name__ in sys.argv or len(sys.argv) == 1:
            with scratch(15) as temporary:
                stage(temporary)
