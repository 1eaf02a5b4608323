"""Three views of the same samples. Two show the groups, in unlike units, and one is noise."""

import numpy as np

import mkcf

rng = np.random.default_rng(0)
groups = np.arange(2000) % 4
np.savez(
    "views.npz",
    shape=rng.normal(4 * np.eye(4)[groups]),
    color=1000 * rng.normal(4 * np.eye(4, 6)[groups]),
    noise=rng.normal(size=(2000, 10)),
)

result = mkcf.cluster(mkcf.build_kernels("views.npz", force=True), 4)

for name, weight in result.run["kernel_weights"].items():
    print(f"{name}\t{weight:.3f}")
for group in range(4):
    print(f"group {group} by cluster:", np.bincount(result.labels[groups == group], minlength=4))
