"""Every format gives back what was saved."""

import json
import warnings
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mkcf.io.dataset.loading import open_dataset
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from tests.helpers import DATA, needs_data, refused, run
from tests.io import forms
from tests.io.forms import features, kernel, matrix_in, read


@pytest.mark.parametrize("form", forms.FORMS)
def test_features(form):
    dataset, values = read(forms.FORMS[form](features()))
    assert [one.role for one in dataset.inputs] == ["features"]
    assert_array_equal(*values.values(), features())
    assert json.loads(json.dumps(dataset.fingerprint)) == dataset.fingerprint
    assert not dataset.warnings


@pytest.mark.parametrize("form", forms.DENSE | forms.SPARSE)
def test_kernels(form):
    dataset, values = read(forms.FORMS[form](kernel()))
    assert [one.role for one in dataset.inputs] == ["kernel"]
    assert_array_equal(*values.values(), kernel())


@pytest.mark.parametrize("form", forms.DENSE)
def test_any_tile(form):
    with open_dataset([forms.DENSE[form](kernel())], ReadOptions(), Budget()) as dataset:
        for top, bottom, left, right in (
            np.sort(np.random.default_rng(0).integers(0, 33, (20, 2, 2))).reshape(-1, 4).tolist()
        ):
            index = slice(top, bottom), slice(left, right)
            assert_array_equal(
                dataset.inputs[0].source.read(slice(0, 1), *index)[0], kernel()[index]
            )


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sp.csc_matrix, forms.untidy])
def test_arrays_in_memory_are_read_and_left_alone(convert):
    matrix = convert(features())
    dataset, values = read(matrix)
    assert_array_equal(values["X"], features())
    assert matrix.size == convert(features()).size  # a sparse one was not tidied in place
    assert dataset.fingerprint == read(convert(features()))[0].fingerprint
    assert dataset.fingerprint != read(convert(2 * features()))[0].fingerprint


@given(
    shape=st.tuples(st.integers(2, 40), st.integers(2, 30)),
    chunks=st.tuples(st.integers(2, 45), st.integers(2, 35)),
    dtype=st.sampled_from(["?", "u1", ">i2", "i8", "f2", ">f2", "f4", ">f8"]),
    writer=st.sampled_from(["zarr2", "zarr3", "shards", "hdf5", "gzip", "shuffle"]),
    spare=st.sampled_from([0, 1000, 10**6]),
)
def test_row_blocks_do_not_depend_on_the_layout(shape, chunks, dtype, writer, spare):
    values = np.random.default_rng(0).integers(0, 4, shape).astype(dtype)
    clipped = tuple(np.minimum(chunks, shape))
    path = {
        "zarr2": lambda: forms.zarr_array(values, chunks=chunks, zarr_format=2, overwrite=True),
        "zarr3": lambda: forms.zarr_array(values, chunks=chunks, overwrite=True),
        "shards": lambda: forms.zarr_array(
            values, chunks=chunks, shards=(2 * chunks[0], 3 * chunks[1]), overwrite=True
        ),
        "hdf5": lambda: forms.hdf5(values, chunks=chunks, maxshape=(None, None)),
        "gzip": lambda: forms.hdf5(values, chunks=clipped, compression=1),
        "shuffle": lambda: forms.hdf5(values, chunks=clipped, compression=1, shuffle=True),
    }[writer]()
    with (
        pytest.MonkeyPatch.context() as patch,
        open_dataset([path], ReadOptions(role="features"), Budget()) as dataset,
    ):
        patch.setattr("mkcf.io.sources.row_blocks.DENSE_ENTRIES", 100)
        source, reads = dataset.inputs[0].source, np.zeros(shape, int)
        plain_read = source.read

        def counted(layers, down, across):
            assert down.start % source.chunks[1] == across.start % source.chunks[2] == 0
            reads[down, across] += 1
            return plain_read(layers, down, across)

        source.read = counted
        blocks = list(row_blocks(source, reading_memory(source) + spare))
    assert (reads == 1).all()
    assert {len(block) for block in blocks[:-1]} <= {100 // shape[1]}
    assert all(b.flags.c_contiguous and b.dtype.isnative for b in blocks)
    assert blocks[0].dtype.char not in "?e"
    assert_array_equal(np.vstack(blocks), values)


@given(seed=st.integers(0, 99), entries=st.integers(4, 40), empty=st.integers(0, 8))
def test_sparse_blocks_do_not_depend_on_the_layout(seed, entries, empty):
    values = features(12, 7, seed)
    values[empty : 2 * empty] = 0
    cuts = set()
    for matrix in (sp.csr_array(values), sp.csc_array(values), forms.untidy(values).tocoo()):
        sp.save_npz("a.npz", matrix)
        with (
            pytest.MonkeyPatch.context() as patch,
            open_dataset(["a.npz"], ReadOptions(), Budget()) as dataset,
        ):
            patch.setattr("mkcf.io.sources.row_blocks.SPARSE_ENTRIES", entries)
            blocks = list(row_blocks(dataset.inputs[0].source, 0))
        assert all(b.has_canonical_format and b.data.all() for b in blocks)
        assert all(b.nnz <= entries or b.shape[0] == 1 for b in blocks)
        assert_array_equal(sp.vstack(blocks).toarray(), values)
        cuts.add(tuple(b.shape[0] for b in blocks))
    assert len(cuts) == 1


@pytest.mark.parametrize("write", [forms.mat5, forms.mat73])
def test_matlab_stacks_cells_and_names(write):
    def cells(*items):
        return list(items) if write is forms.mat73 else np.array([None, *items], object)[1:]

    stack = np.dstack([kernel(), kernel(seed=1)])
    views = cells(features().T, sp.csc_array(features(columns=4).T))
    ids = [f"é{i}" for i in range(30)]
    dataset, values = read(write(KH=stack, X=views, ids=cells(*ids), Y=np.ones((30, 1))))
    assert list(values) == ["KH.0", "KH.1", "X.0", "X.1"]
    for found, saved in zip(
        values.values(), [kernel(), kernel(seed=1), features(), features(columns=4)], strict=True
    ):
        assert_array_equal(found, saved)
    assert list(dataset.ids) == ids
    assert_array_equal(matrix_in("a.mat::X/1"), features(columns=4))


@pytest.mark.parametrize("write", [forms.mat5, forms.mat73])
def test_a_matlab_cell_of_a_name_and_a_matrix(write):
    cell = ["name", features()]
    path = write(C=cell if write is forms.mat73 else np.array(cell, object))
    assert_array_equal(read(path)[1]["C.1"], features())
    assert_array_equal(matrix_in(f"{path}::C/1"), features())


def test_matlab_structs_and_character_matrices():
    ids = [f"s{i}" for i in range(30)]
    dataset, values = read(forms.mat5(data={"fea": features(), "z": 1j}, ids=np.array(ids)))
    assert_array_equal(values["data.fea"], features())
    assert list(dataset.ids) == ids


def test_files_written_by_matlab_itself():
    """SciPy ships small ones from many releases, in both byte orders."""
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    paths = [p for kind in ("matrix", "sparse", "multi") for p in folder.glob(f"test{kind}_[5-7]*")]
    if not paths:
        pytest.skip("this SciPy was installed without its test data")
    for path in paths:
        for name, _, _ in scipy.io.whosmat(path):
            saved = scipy.io.loadmat(path, spmatrix=False)[name]
            saved = saved.toarray() if sp.issparse(saved) else saved
            assert_array_equal(matrix_in(f"{path}::{name}"), saved)


@pytest.mark.parametrize("path", ["a.h5ad", "a.zarr"])
@pytest.mark.parametrize("dtype", [object, "string"])
def test_anndata(path, dtype):
    cells, genes = [f"cell {i}" for i in range(30)], [f"gène{i}" for i in range(11)]
    forms.annotated(
        features(),
        path,
        obs=pd.DataFrame(index=pd.Index(cells, dtype=dtype, name="barcode")),
        var=pd.DataFrame(index=pd.Index(genes, dtype=dtype)),
        layers={"counts": sp.csr_matrix(features(seed=1))},
        obsm={"square": kernel()},
        obsp={"graph": sp.csr_matrix(kernel())},
    )
    for inside, saved, role, names in [
        ("", features(), "features", genes),
        ("::layers/counts", features(seed=1), "features", genes),
        ("::obsm/square", kernel(), "features", None),
        ("::obsp/graph", kernel(), "kernel", None),
    ]:
        dataset, values = read(path + inside)
        assert_array_equal(*values.values(), saved)
        assert (dataset.ids, dataset.inputs[0].role) == (cells, role)
        assert dataset.inputs[0].feature_names == names


def test_packed_netcdf_values_are_unpacked():
    with h5py.File("a.nc", "w") as file:
        file["A"] = np.arange(6, dtype="i2").reshape(3, 2)
        file["A"].attrs.update(scale_factor=[0.5], add_offset=[10.0], _FillValue=np.int16(-99))
    assert_array_equal(matrix_in("a.nc"), 10 + np.arange(6).reshape(3, 2) / 2)


def test_hdf5_filters_come_from_the_extra(monkeypatch):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # importing netCDF4 sets it
    plugin = pytest.importorskip("hdf5plugin")
    path = forms.hdf5(features(), **plugin.Zstd())
    assert "30 samples x 11 features" in run("build-kernels", path, "--dry-run").stderr
    Path("hdf5plugin.py").write_text("raise ImportError")  # found first by python -m
    message = refused("build-kernels", path)
    assert f"{path}::A needs the HDF5 filter" in message
    assert "mkcf[hdf5]" in message


def oracle(path):
    """The matrices and the ids, by each format's usual library."""
    if path.name == "wisconsin_Kmatrix.mat":
        with h5py.File(path) as file:
            return list(file["KH"][:].transpose(0, 2, 1)), None
    if path.suffix == ".mat":
        variables = scipy.io.loadmat(path, spmatrix=False)
        found = next(variables[name] for name in ("KH", "Ks", "X") if name in variables)
        if found.ndim == 3:
            return list(found.transpose(2, 0, 1)), None
        if found.dtype == object:
            return list(found.ravel()), None
        return [found.T if path.name == "MSRA25_uni.mat" else found], None
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            if "X" in file:
                return [file["X"][:]], None
            parts = tuple(file["matrix"][name][:] for name in ("data", "indices", "indptr"))
            counts = sp.csc_array(parts, file["matrix/shape"][:]).T
            return [counts], list(file["matrix/barcodes"].asstr())
    with warnings.catch_warnings(action="ignore"):
        data = anndata.read_h5ad(path.with_name(path.name.replace("zarr.zip", "h5ad")))
    return [data.X], list(data.obs_names)


@needs_data
@pytest.mark.parametrize("name", forms.REAL_FILES)
def test_real_files(name):
    path = DATA.parent / "files" / name
    matrices, ids = oracle(path)
    with open_dataset([path], ReadOptions(), Budget()) as dataset:
        assert (dataset.ids, dataset.samples) == (ids, forms.REAL_FILES[name])
        if dataset.inputs[0].role == "kernel":
            assert_array_equal(forms.values_of(dataset.inputs[0].source), matrices)
            return
        for one, saved in zip(dataset.inputs, matrices, strict=True):
            saved, top = saved.tocsr() if sp.issparse(saved) else saved, 0
            for block in row_blocks(one.source, 2**26):
                assert (block != saved[top : top + block.shape[0]]).sum() == 0
                top += block.shape[0]
            assert top == saved.shape[0]
