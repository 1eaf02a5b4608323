"""Time and memory from features to labels, as the samples grow. Draws docs/images/scale.png."""

import matplotlib.pyplot as plt
import zarr

from benchmarks.inputs import scratch, write_shifted_digits
from benchmarks.process import MKCF, accuracy, measure, table_row

# features: the budget in MiB, and the numbers of samples
SERIES = {50: (1024, (30_000, 100_000, 300_000, 1_000_000)), 784: (512, (35_000, 70_000, 280_000))}


def features_to_labels(samples, features, megabytes):
    with scratch(4) as folder:
        source, store, result = folder / "X.zarr", folder / "store", folder / "result"
        truth = write_shifted_digits(source, samples, components=features == 50)
        budget = "--max-memory", f"{megabytes}M"
        runs = (
            measure(*MKCF, "build-kernels", source, "-o", store, "--search", "approx", *budget),
            measure(*MKCF, "cluster", store, "-k", 10, "-o", result, *budget),
        )
        recall = zarr.open_group(store, mode="r").attrs["mkcf"]["rankings"][0]["recall"]
        costs = (f"{run.seconds:.1f} s, {run.peak_mib:.0f} MiB" for run in runs)
        quality = f"{recall:.3f}", f"{accuracy(result, truth):.3f}"
    table_row(f"{samples:,} x {features}", f"{megabytes}M", *costs, *quality)
    return sum(run.seconds for run in runs), max(run.peak_mib for run in runs)


def main():
    table_row("input", "budget", "build-kernels", "cluster", "recall", "ACC", header=True)
    figure, (time, memory) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for features, (megabytes, sizes) in SERIES.items():
        runs = [features_to_labels(samples, features, megabytes) for samples in sizes]
        seconds, peaks = zip(*runs, strict=True)
        (line,) = time.loglog(sizes, seconds, "o-", label=f"{features} features")
        memory.semilogx(sizes, peaks, "o-")
        memory.axhline(megabytes, color=line.get_color(), linestyle=":")
    time.set(xlabel="samples", ylabel="seconds, both commands")
    memory.set(xlabel="samples", ylabel="peak MiB (dotted: the budget)", ylim=0)
    time.legend(frameon=False)
    figure.savefig("docs/images/scale.png", dpi=100)


if __name__ == "__main__":
    main()
