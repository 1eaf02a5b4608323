"""From each kind of input to labels."""

import functools
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

import mkcf
from mkcf.io.ids import unescape
from mkcf.io.store.store import Store
from tests.helpers import (
    DATA,
    blobs,
    gaussian_kernel,
    needs_data,
    read_tsv,
    refused,
    run,
    squared_distances,
)
from tests.io import forms


def kernels(spec, **options):
    store = mkcf.build_kernels(spec, force=True, **options)
    return np.array([matrix.toarray() for matrix in mkcf.read_kernels(store).values()])


def labels(spec, **options):
    return mkcf.cluster(mkcf.build_kernels(spec, force=True, **options), 4).labels


def counts():
    """Small whole numbers, so with zeros, ties and groups that overlap."""
    return np.round(np.maximum(blobs(90, 12)[0] / 3, 0))


@functools.cache
def expected(kind):
    kernel = counts() @ counts().T
    return labels({"features": counts(), "dense": kernel, "sparse": csr_array(kernel)}[kind])


@pytest.mark.parametrize("form", forms.FORMS)
def test_every_form_of_features_gives_the_same_labels(form):
    assert_array_equal(labels(forms.FORMS[form](counts())), expected("features"))


@pytest.mark.parametrize("form", forms.DENSE | forms.SPARSE)
def test_every_form_of_a_kernel_gives_the_same_labels(form):
    """A sparse kernel keeps the neighbours that tie with the last, and a dense one does not."""
    kind = "sparse" if form in forms.SPARSE else "dense"
    assert_array_equal(labels(forms.FORMS[form](counts() @ counts().T)), expected(kind))


def test_without_ties_a_sparse_kernel_gives_the_labels_of_a_dense_one():
    kernel = gaussian_kernel(blobs(90, 12)[0])
    assert_array_equal(labels(csr_array(kernel)), labels(kernel))


@pytest.mark.parametrize("dtype", ["u1", ">i2", "i8", "f2", "f4"])
def test_every_dtype_gives_the_same_labels(dtype):
    assert_array_equal(labels(counts().astype(dtype)), expected("features"))


@needs_data
@pytest.mark.parametrize("name", forms.REAL_FILES)
def test_real_files_need_no_option(name):
    result = mkcf.cluster(mkcf.build_kernels(DATA.parent / "files" / name), 5)
    assert len(result.labels) == forms.REAL_FILES[name]
    assert set(result.labels) == set(range(5))
    assert not {kernel[0].lower() for kernel in mkcf.read_kernels("kernels.zarr")} & {"y", "g"}


@pytest.mark.parametrize("precomputed", [False, True])
def test_identical_rows(precomputed):
    points = blobs()[0]
    same = np.random.default_rng(0).permutation(200)[:40]
    points[same] = points[same[0]]
    found = kernels(gaussian_kernel(points) if precomputed else points, neighbors=10)
    assert np.isfinite(found).all()
    assert not (neighbor_lists() == np.arange(200)[:, None]).any()
    assert len(set(mkcf.cluster("kernels.zarr", 4).labels[same])) == 1


def neighbor_lists():
    return np.asarray(Store(Path("kernels.zarr")).ranking_arrays(0)[0])


def test_sparse_layouts_give_the_same_kernels():
    first, *others = (kernels(forms.SPARSE[form](counts())) for form in forms.SPARSE)
    for other in others:
        assert_array_equal(other, first)


@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_shifted_float32_features_keep_their_neighbors(convert):
    shifted = (blobs()[0] + 1000).astype(np.float32)
    kernels(convert(shifted), metric="euclidean", scale="none", neighbors=10)
    distances = squared_distances(shifted.astype(float) - 1000) + np.diag(np.full(200, np.inf))
    assert_array_equal(neighbor_lists(), distances.argsort(axis=1)[:, :10])


def test_a_centered_kernel():
    plain = gaussian_kernel(blobs()[0])
    centered = plain - plain.mean(0) - plain.mean(1)[:, None] + plain.mean()
    centered[:3], centered[:, :3] = -0.1, -0.1
    assert (centered < 0).mean() > 0.5
    path = forms.hdf5(centered)
    for preset, fate in (("default", "have the same value"), ("paper", "are left without an edge")):
        done = run("build-kernels", path, "--preset", preset, "-o", preset)
        assert f"3 of 200 samples {fate}" in done.stderr
        assert all(matrix.min() >= 0 for matrix in mkcf.read_kernels(preset).values())


def test_distances():
    distances = squared_distances(blobs()[0])
    assert "--as distance" in refused("build-kernels", forms.hdf5(distances))
    assert [path.name for path in Path().iterdir()] == ["a.h5"]
    kernels("a.h5", role="distance", neighbors=10)
    assert_array_equal(neighbor_lists(), distances.argsort(axis=1)[:, 1:11])


def test_ids_from_a_pipe_reach_the_labels_and_join_the_truth():
    points, truth = blobs()
    ids = ["007", "-12", "Zoë", "=1+1", "a\tb", 'say "hi"', *(f"s{i}" for i in range(194))]
    done = run("build-kernels", "-", input=pd.DataFrame(points, ids).to_csv(sep=";", decimal=","))
    assert "stdin: 200 samples x 8 features" in done.stderr
    mkcf.cluster("kernels.zarr", 4, "result")
    written = read_tsv("result/labels.tsv")["id"]
    assert written[:5] == ["007", "-12", "Zoë", r"\=1+1", r"a\tb"]
    assert list(map(unescape, written)) == ids
    pd.DataFrame({"kind": truth}, ids).iloc[::-1].to_csv("truth.csv")
    assert json.loads(run("evaluate", "result", "truth.csv", "--json").stdout)["acc"] == 1


def test_a_shard_larger_than_the_budget():
    array = zarr.create_array(
        "a.zarr",
        shape=(6000, 6000),
        dtype="f8",
        chunks=(500, 500),
        shards=(6000, 6000),
        compressors=None,
    )
    points = blobs(6000)[0]
    array[:] = points @ points.T
    assert Path("a.zarr/c/0/0").stat().st_size > 256 * 2**20
    assert run("build-kernels", "a.zarr", "--max-memory", "256M").peak_mib < 256
    shutil.rmtree("a.zarr")


def test_a_chunk_larger_than_the_budget_is_refused_with_one_that_does():
    points = blobs(3000)[0]
    forms.zarr_array(points @ points.T, chunks=(3000, 3000))
    message = refused("build-kernels", "a.zarr", "--max-memory", "256M")
    needed = re.search(r"--max-memory (\d+)M", message)[1]
    assert run("build-kernels", "a.zarr", "--max-memory", f"{needed}M").peak_mib < int(needed)


def test_an_install_and_a_home_that_cannot_be_written():
    """Files stand where the caches' folders would go, which stops even root."""
    shutil.copytree(
        Path(mkcf.__file__).parent, "mkcf", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [Path("mkcf"), *filter(Path.is_dir, Path("mkcf").rglob("*"))]:
        (folder / "__pycache__").touch()
    Path("home").touch()
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    environment = plain | {"HOME": str(Path("home").resolve())}
    done = run("build-kernels", forms.hdf5(gaussian_kernel(blobs()[0])), env=environment)
    assert "Compiling" in done.stderr
    assert mkcf.read_kernels("kernels.zarr")
