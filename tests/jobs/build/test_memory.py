"""The budget, measured on whole processes."""

import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from scipy.sparse import diags_array, random_array, save_npz

import mkcf
from mkcf.core.metrics import scores
from mkcf.memory import BASELINE, MIB, Budget, cgroup_limit
from mkcf.spans import spans
from tests.helpers import blobs, labels_in, refused, run, write_zarr


def first_run(tmp_path):
    return {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "nothing-compiled")}}


def smallest_budget(*command):
    return int(re.search(r"--max-memory (\d+)M", refused(*command, "--max-memory", "100M"))[1])


@pytest.mark.parametrize("form", ["zarr", "hdf5"])
def test_kernels_of_three_times_the_budget(form, tmp_path):
    X, truth = blobs(14_500, clusters=10)
    X, shape = X.astype(np.float32) / np.linalg.norm(X, axis=1, keepdims=True), (14_500, 14_500)
    if form == "zarr":
        kernel = zarr.create_array(
            "data", shape=shape, dtype="f4", chunks=(500, 2000), compressors=None
        )
        for rows in spans(len(X), 500):
            kernel[rows] = X[rows] @ X.T
    else:
        with h5py.File("data", "w") as file:
            kernel = file.create_dataset("K", shape, "f4", chunks=(len(X), 50))
            for columns in spans(len(X), 500):
                kernel[:, columns] = X @ X[columns].T
    options = "--max-memory", "256M", "--threads", 8
    assert run("build-kernels", "data", *options, **first_run(tmp_path)).peak_mib < 256
    assert run("cluster", "-k", 10, *options, **first_run(tmp_path)).peak_mib < 256
    assert scores(labels_in("smkcf-k10"), truth)["acc"] > 0.95
    (shutil.rmtree if form == "zarr" else os.remove)("data")


def test_a_refusal_names_what_the_whole_build_needs():
    np.savetxt("data.csv", blobs()[0], delimiter=",")
    run(
        "build-kernels",
        "data.csv",
        "--max-memory",
        f"{smallest_budget('build-kernels', 'data.csv')}M",
    )


def test_inputs_that_take_much_memory_to_open_are_refused_a_step_at_a_time():
    X = np.ones((2000, 4000), np.float32)
    X[:, 0], X[5] = np.arange(2000), np.nan
    write_zarr("data.zarr", X.shape, X=X)
    options = {"missing": "skip", "dry_run": True}
    with pytest.raises(mkcf.BudgetError, match="only the first step") as first:
        mkcf.build_kernels("data.zarr", max_memory="256M", **options)
    with pytest.raises(mkcf.BudgetError, match="This build does") as second:
        mkcf.build_kernels("data.zarr", max_memory=first.value.needed, **options)
    mkcf.build_kernels("data.zarr", max_memory=second.value.needed, **options)


@pytest.mark.parametrize(("kind", "sizes"), [("features", (3, 9)), ("edges", (1, 4))])
def test_memory_grows_with_the_samples_as_planned(kind, sizes):
    rng, budgets, peaks = np.random.default_rng(0), [], []
    for samples in (5000, *(100_000 * size for size in sizes)):  # The first may compile.
        if kind == "features":
            np.savez("data.npz", X=rng.random((samples, 2), np.float32))
            options = "--search", "approx"
        else:
            save_npz(
                "data.npz", diags_array([1.0, 1.0], offsets=[-1, 1], shape=(samples,) * 2).tocsr()
            )
            options = "--as", "kernel"
        command = "build-kernels", "data.npz", "--force", *options
        budgets.append(smallest_budget(*command))
        peaks.append(run(*command, "--max-memory", f"{budgets[-1]}M").peak_mib)
        assert peaks[-1] < budgets[-1]
    assert 0.5 < (peaks[2] - peaks[1]) / (budgets[2] - budgets[1]) < 1.1


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [
        ("0::/slurm/job/step", "", "memory.max"),
        ("4:memory:/slurm/job/step", "memory", "memory.limit_in_bytes"),
    ],
)
def test_without_a_budget_the_limit_of_the_control_group_holds(line, folder, name):
    Path("cgroup").write_text(f"7:cpu:/other\n{line}\n")
    assert cgroup_limit(Path(), Path()) is None
    for group, limit in (("slurm", 900 * MIB), ("slurm/job", 300 * MIB), ("slurm/job/step", "max")):
        Path(folder, group).mkdir(parents=True)
        Path(folder, group, name).write_text(f"{limit}\n")
    budget = Budget(system_limit=cgroup_limit(Path(), Path())).less(6 * MIB)
    assert budget.grant("A job", MIB) == 294 * MIB - BASELINE
    with pytest.raises(mkcf.BudgetError, match="may use only 300M"):
        budget.grant("A job", 200 * MIB)


@pytest.mark.parametrize("kind", ["exact", "approx", "sparse", "wide"])
def test_the_smallest_budget_for_features_is_enough(kind, tmp_path):
    rng = np.random.default_rng(0)
    if kind == "sparse":
        save_npz("data.npz", random_array((8000, 40_000), density=0.004, rng=0, format="csr"))
    elif kind == "wide":
        np.savez("data.npz", X=rng.standard_normal((300, 100_000), np.float32))
    else:
        samples = 12_000 if kind == "exact" else 50_000
        X = rng.standard_normal((samples, 5), np.float32) @ rng.standard_normal(
            (5, 600), np.float32
        )
        np.savez("data.npz", X=X)
    command = "build-kernels", "data.npz", "--search", "approx" if kind == "approx" else "exact"
    budget = smallest_budget(*command)
    assert budget <= 300
    assert run(*command, "--max-memory", f"{budget}M", **first_run(tmp_path)).peak_mib < budget
    (tmp_path / "data.npz").unlink()


@pytest.mark.parametrize(
    "options", [(), ("--preset", "paper", "--max-iter", 3, "--kernels", "v0@linear,v1@gauss1")]
)
def test_the_smallest_budget_for_clustering_gives_the_same_labels(options, tmp_path):
    views = {f"v{i}": blobs(30_000, 3, 40)[0] * (1 + i) + i for i in range(2)}
    mkcf.build_kernels(write_zarr("data.zarr", **views), scale="unit")
    command = "cluster", "-k", 40, *options
    budget = smallest_budget(*command)
    tight = run(*command, "-o", "-", "--max-memory", f"{budget}M", **first_run(tmp_path))
    assert tight.peak_mib < budget
    assert tight.stdout == run(*command, "-o", "-", "--threads", 1).stdout


def test_the_smallest_budget_holds_for_a_table_of_copies(tmp_path):
    rows, truth = blobs(12_000, clusters=5)
    order = np.random.default_rng(0).permutation(72_000) % len(rows)  # the most clumps there can be
    mkcf.build_kernels(rows[order], "kernels.zarr", search="approx")
    budget = smallest_budget("cluster", "-k", 5)
    tight = run("cluster", "-k", 5, "--max-memory", f"{budget}M", **first_run(tmp_path))
    assert tight.peak_mib < budget
    assert "as 12,000 groups" in tight.stderr
    assert scores(labels_in("smkcf-k5"), truth[order])["acc"] > 0.99
