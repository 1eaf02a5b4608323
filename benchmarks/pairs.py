"""The tables of docs/pairs.md, and the speed of reading text.

python -m benchmarks.pairs [condensed] [edges] [half] [parsing] [chain]
"""

import os
import sys

import numpy as np

from benchmarks.inputs import mnist, mnist_axes, scratch, write_kernels
from benchmarks.process import MKCF, accuracy, measure, table_row
from mkcf.spans import spans

SAMPLES, EDGES, KERNEL_SAMPLES = 60_000, 50_000_000, 30_000
MEGABYTES, ROUNDS = 256, 3

ARROW_EDGES = """
import pyarrow as pa, pyarrow.csv as csv
names = csv.ReadOptions(autogenerate_column_names=True)
table = csv.read_csv("edges.tsv", names, csv.ParseOptions(delimiter="\\t"))
pa.chunked_array(table[0].chunks + table[1].chunks).dictionary_encode()
"""
ARROW_TABLE = "import pyarrow.csv; pyarrow.csv.read_csv('table.csv')"


def distance_rows(samples):
    """Cosine distances among the digits' 50 leading components, a block of rows at a time."""
    X = mnist()[0][:samples].astype(np.float32) @ mnist_axes()
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    for rows in spans(samples, 1000):
        yield rows, 1 - X[rows] @ X.T


def write_distances(path, samples, is_condensed):
    shape = (samples * (samples - 1) // 2,) if is_condensed else (samples, samples)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for rows, block in distance_rows(samples):
            for sample, row in enumerate(block, rows.start):
                file.write(row[(sample + 1) * is_condensed :])
    return np.prod(shape)


def write_edges(path):
    """Each digit's nearest, named, with the lines of all samples shuffled together."""
    width, ends, values = -(-EDGES // SAMPLES), [], []
    for _, block in distance_rows(SAMPLES):
        ends.append(np.argpartition(block, width, axis=1)[:, :width].astype(np.int32))
        values.append(np.take_along_axis(block, ends[-1], axis=1))
    ends, values = np.concatenate(ends).ravel(), np.concatenate(values).ravel()
    order = np.random.default_rng(0).permutation(len(ends))[:EDGES]
    with path.open("w") as file:
        for lines in spans(EDGES, 10**6):
            chosen = order[lines]
            columns = (chosen // width).tolist(), ends[chosen].tolist(), values[chosen].tolist()
            file.writelines(map("digit{}\tdigit{}\t{:.6f}\n".format, *columns))


def evict(path):
    """Take a file out of the page cache, so that it is next read from the disk."""
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def within_budget(folder, command):
    run = measure(*MKCF, *command.split(), "--max-memory", f"{MEGABYTES}M", cwd=folder)
    if run.peak_mib > MEGABYTES:
        raise SystemExit(f"{command} took {run.peak_mib:.0f} MiB, which is over the budget.")
    return run


def cluster(folder):
    return within_budget(folder, "cluster -k 10 -o result")


def condensed():
    """A vector, a square with as many values, and a square with as many samples."""
    columns = "from disk", "ns a value", "again", "ns a value", "peak", "peak of `cluster`", "ACC"
    table_row("input", *columns, header=True)
    same_size = round(SAMPLES / 2**0.5)
    for layout, samples in (("vector", SAMPLES), ("square", same_size), ("square", SAMPLES)):
        with scratch(15) as folder:
            values = write_distances(path := folder / "d.npy", samples, layout == "vector")
            evict(path)
            command = "build-kernels d.npy --as distance --force"
            cold, *warm = runs = [within_budget(folder, command) for _ in range(ROUNDS)]
            best = cold.seconds, min(run.seconds for run in warm)
            peaks = max(run.peak_mib for run in runs), cluster(folder).peak_mib
            table_row(
                f"{layout} of {samples:,}, {path.stat().st_size / 1e9:.1f} GB",
                *(cell for s in best for cell in (f"{s:.1f} s", f"{1e9 * s / values:.2f}")),
                *(f"{peak:.0f} MiB" for peak in peaks),
                f"{accuracy(folder / 'result', mnist()[1][:samples]):.3f}",
            )


def edges():
    table_row("input", "build", "peak", "peak of `cluster`", "ACC", header=True)
    with scratch(3) as folder:
        write_edges(path := folder / "edges.tsv")
        build = within_budget(folder, "build-kernels edges.tsv --layout edges --as distance")
        peaks = build.peak_mib, cluster(folder).peak_mib
        ids = np.loadtxt(folder / "result/labels.tsv", str, skiprows=1, usecols=0)
        truth = mnist()[1][[int(name.removeprefix("digit")) for name in ids]]
        table_row(
            f"{EDGES:,} edges, {path.stat().st_size / 1e9:.1f} GB",
            f"{build.seconds:.0f} s",
            *(f"{peak:.0f} MiB" for peak in peaks),
            f"{accuracy(folder / 'result', truth):.3f}",
        )


def half():
    """The full scan of a compressed kernel against --layout upper, in alternating runs."""
    table_row("full scan", "`--layout upper`", "ratio", header=True)
    with scratch(4) as folder:
        write_kernels(folder / "k.zarr", KERNEL_SAMPLES, (1000, 1000), ["rbf_narrow"])
        commands = [["build-kernels", "k.zarr", "--force", *f] for f in ([], ["--layout=upper"])]
        rounds = [[measure(*MKCF, *c, cwd=folder).seconds for c in commands] for _ in range(ROUNDS)]
        full, upper = np.min(rounds, axis=0)
        table_row(f"{full:.1f} s", f"{upper:.1f} s", f"{upper / full:.2f}")


def compare(name, folder, ours, other):
    """A row with the best of two commands' alternating runs."""
    rounds = [[measure(*command, cwd=folder) for command in (ours, other)] for _ in range(ROUNDS)]
    figures = [[(run.seconds, run.cpu_seconds, run.peak_mib) for run in runs] for runs in rounds]
    first, second = np.min(figures, axis=0)
    times = (f"{seconds:.1f} s ({busy:.1f} s)" for seconds, busy, _ in (first, second))
    ratios = first / second
    table_row(name, *times, f"{ratios[0]:.1f} ({ratios[1]:.1f})", f"{first[2]:.0f} MiB")


def write_named_edges(path, firsts, seconds):
    values = np.random.default_rng(0).random(len(firsts))
    with path.open("w") as file:
        for lines in spans(len(firsts), 10**6):
            columns = (column[lines].tolist() for column in (firsts, seconds, values))
            file.writelines(map("gene{:06}\tgene{:06}\t{:.6f}\n".format, *columns))


def build_edges(file, *flags):
    return *MKCF, "build-kernels", file, "--layout=edges", "--as=kernel", "--force", *flags


def parsing():
    """Text against pyarrow, which holds it all. The processor's time is in brackets."""
    table_row("input", "mkcf", "pyarrow", "ratio", "mkcf's peak", header=True)
    rng = np.random.default_rng(0)
    with scratch(1) as folder:
        write_named_edges(folder / "edges.tsv", *rng.integers(200_000, size=(2, 10_000_000)))
        build = build_edges("edges.tsv", "--max-memory=384M")
        compare("10,000,000 edges, to a store", folder, build, (sys.executable, "-c", ARROW_EDGES))
        header = ",".join(f"f{column}" for column in range(100))
        values = rng.normal(size=(100_000, 100))
        np.savetxt(folder / "table.csv", values, "%.4f", ",", header=header, comments="")
        inspect = *MKCF, "inspect", "table.csv"
        compare("100,000 x 100, read", folder, inspect, (sys.executable, "-c", ARROW_TABLE))


def chain():
    """Every edge brings a new id, which is the most work for numbering them."""
    table_row("input", "1,000,000 ids", "100,000 ids", "ratio", "peak", header=True)
    with scratch(1) as folder:
        for name, ids in (("long.tsv", 1_000_000), ("short.tsv", 100_000)):
            write_named_edges(folder / name, np.arange(ids - 1), np.arange(1, ids))
        compare("a chain, to a store", folder, build_edges("long.tsv"), build_edges("short.tsv"))


if __name__ == "__main__":
    for case in (condensed, edges, half, parsing, chain):
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            case()
