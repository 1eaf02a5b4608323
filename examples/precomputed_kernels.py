"""Cluster 550 MiB of dense kernels in a process of at most 256 MiB, then label new samples."""

import subprocess

import numpy as np
from numpy.lib.format import open_memmap
from scipy.spatial.distance import cdist

OLD, NEW, WIDTHS = 7000, 500, (10, 40, 160)

rng = np.random.default_rng(0)
groups = rng.integers(5, size=OLD + NEW)
points = 3 * rng.standard_normal((5, 10))[groups] + rng.standard_normal((OLD + NEW, 10))
np.save("groups.npy", groups[:OLD])

# Stacks of three Gaussian kernels, (3, old, old) and (3, new, old), written a band at a time.
for name, rows in (("old.npy", points[:OLD]), ("new.npy", points[OLD:])):
    stack = open_memmap(name, "w+", np.float32, (len(WIDTHS), len(rows), OLD))
    for top in range(0, len(rows), 500):
        distances = cdist(rows[top : top + 500], points[:OLD], "sqeuclidean").astype(np.float32)
        stack[:, top : top + 500] = [np.exp(-distances / width) for width in WIDTHS]
    stack.flush()

for command in (
    "mkcf build-kernels old.npy --max-memory 256M",
    "mkcf cluster -k 5 --max-memory 256M",
    "mkcf predict smkcf-k5 new.npy -o new.tsv --max-memory 256M",
    "mkcf evaluate smkcf-k5 groups.npy",
):
    subprocess.run(command.split(), check=True)
