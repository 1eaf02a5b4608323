"""Damage is noticed, and a small file cannot claim its way past the limits."""

import gzip
import json
import os
import pickle
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal

from mkcf.errors import BudgetError, MkcfError
from mkcf.io.dataset.loading import open_dataset
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.memory import MIB, Budget
from mkcf.options import ReadOptions
from tests.helpers import write_zarr
from tests.io import forms
from tests.io.forms import features, kernel, matrix_in, read, refusal, saved


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"chunks": (10, 10)}, "c/1/1"),
        ({"chunks": (10, 10), "zarr_format": 2}, "1.1"),
        ({"chunks": (30, 4)}, "c/0/3"),
        ({"chunks": (5, 5), "shards": (10, 10)}, "c/2/2"),
    ],
)
def test_a_kernel_needs_the_chunks_of_its_diagonal(settings, key):
    chunk = Path(forms.zarr_array(kernel(), **settings), key)
    chunk.write_bytes(chunk.read_bytes()[:-9])
    assert key in refusal("a.zarr")
    chunk.write_bytes(b"")
    assert f"chunk {key} is empty" in refusal("a.zarr")
    chunk.unlink()
    assert f"a.zarr lacks chunk {key}" in refusal("a.zarr")
    assert f"a.zarr lacks chunk {key}" in refusal("a.zarr", role="kernel")


def test_chunks_of_zeros_are_counted_in_a_warning():
    dataset, values = read(forms.zarr_array(np.eye(30), chunks=(10, 10)))
    assert_array_equal(values["a"], np.eye(30))
    assert "6 of 9 chunks are not stored" in dataset.warnings[0]


def test_a_sparse_matrix_needs_all_its_chunks():
    path = forms.annotated(sp.csr_matrix(features()), "a.zarr")
    next(p for p in Path(path, "X/data").rglob("0") if p.is_file()).unlink()
    assert "a.zarr::X/data lacks chunk" in refusal(path)


def test_unwritten_hdf5():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("never", (30, 30), "f8")
        file.create_dataset("half", (30, 30), "f8", chunks=(10, 30))[:20] = kernel()[:20]
        file.create_dataset("netcdf", (30, 11), "f4", fillvalue=9.96921e36)[:29] = 1
        file["marked"] = np.where(np.arange(330).reshape(30, 11) == 13, -999, 1)
        file["marked"].attrs["missing_value"] = -999
        file.create_dataset("raw", data=features(), external="raw.bin")
        file["link"] = h5py.ExternalLink("gone.h5", "K")
    assert_array_equal(matrix_in("a.h5::raw"), features())
    os.truncate("raw.bin", 800)
    assert "too short" in refusal("a.h5::raw")
    assert "never written" in refusal("a.h5::never")
    assert "lacks chunk at (20, 0)" in refusal("a.h5::half")
    dataset, values = read("a.h5::half", role="features")
    assert "1 of 3 chunks" in dataset.warnings[0]
    assert not values["half"][20:].any()
    assert "row 29, column 0" in refusal("a.h5::netcdf")
    assert "-999, at row 1, column 2" in refusal("a.h5::marked")
    assert "gone.h5::K, which is missing" in refusal("a.h5::link")


def test_virtual_data_sets(monkeypatch):
    layout = h5py.VirtualLayout((30, 30), "f8")
    for top in (0, 15):
        part = forms.hdf5(kernel()[top : top + 15], f"part{top}.h5")
        layout[top : top + 15] = h5py.VirtualSource(part, "A", (15, 30))
        with h5py.File("all.h5", "a") as file:
            file.create_virtual_dataset(f"to{top + 15}", layout)
    here = Path.cwd()
    monkeypatch.chdir("/")
    whole = f"{here}/all.h5::to30"
    dataset, values = read(whole)
    assert_array_equal(values["to30"], kernel())
    assert "450 of its values have no source" in refusal(f"{here}/all.h5::to15")
    os.utime(here / "part15.h5", (1, 1))
    assert read(whole)[0].fingerprint != dataset.fingerprint
    (here / "part15.h5").rename(here / "renamed.h5")
    assert "its source part15.h5::A is missing" in refusal(whole)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("convert", [np.array, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("make", [features, kernel])
def test_values_that_are_not_finite(value, convert, make):
    values = make()
    values[17, 3] = value
    assert f"{value} at row 17, column 3" in refusal(convert(values)).lower()


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(
    "change",
    [
        {"indices": [0, 7, 1]},
        {"indices": [0, -1, 1]},
        {"indices": [0, 2**32, 1]},
        {"indices": [0.0, 1.0, 1.0]},
        {"indptr": [0, 2, 1, 3]},
        {"indptr": [1, 1, 2, 3]},
        {"indptr": [0, 1, 2, 2]},
        {"indptr": [0, 1, 3]},
        {"data": [1.0, 2.0]},
        {"data": [1.0, 2.0, 3.0, 4.0]},
        {"data": np.uint8([200, 200, 1]), "indices": [0, 0, 1], "indptr": [0, 2, 2, 3]},
    ],
)
def test_invalid_sparse_structure(layout, change):
    parts = {"data": [1.0, 2, 3], "indices": [0, 1, 2], "indptr": [0, 1, 2, 3], "shape": [3, 3]}
    assert matrix_in(saved("a.npz", np.savez, format=layout, **parts)).trace() == 6
    assert "is damaged" in refusal(saved("a.npz", np.savez, format=layout, **parts | change))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_nothing_is_unpickled():
    trap = np.array([[Trap()] * 2] * 3)
    forms.zarr_array(features(), chunks=(30, 11), zarr_format=2)
    edit_json("a.zarr/.zarray", compressor={"id": "pickle"})
    Path("a.zarr/0.0").write_bytes(pickle.dumps(trap))
    for path in ("a.zarr", saved("a.npy", np.save, trap), saved("a.npz", np.savez, X=trap)):
        assert "pickled" in refusal(path)
    assert "is neither" in refusal("a.zarr/0.0")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"zarr_format": 4}, "Upgrade mkcf"),
        ({"shape": [2**40, 11]}, "entries along one axis"),
        ({"shape": [2**20, 2**20]}, "chunks; mkcf's limit"),
        ({"chunks": [2**20, 2**20]}, "bytes in one chunk"),
        ({"shape": [10**5, 10**5], "chunks": [1000, 1000]}, "claims to hold"),
    ],
)
def test_claims_of_zarr_metadata(changes, words):
    edit_json(Path(forms.zarr_array(features(), zarr_format=2), ".zarray"), **changes)
    assert words in refusal("a.zarr")


def test_other_limits():
    with h5py.File("loop.h5", "w") as file:
        file["a/b"] = file["/"]
    assert "nested groups" in refusal("loop.h5")
    np.savez("many.npz", *[0] * 4097)
    assert "members" in refusal("many.npz")
    Path("long.csv.gz").write_bytes(gzip.compress(b"1," * 2**23, 1))
    assert "characters in a line" in refusal("long.csv.gz")
    Path("wide.csv").write_bytes(b"11," * 2**20)
    with pytest.raises(BudgetError):
        read("wide.csv", limit=256 * MIB)
    Path("a.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2000000000 9 1\n1 1 1")
    assert "rows or columns" in refusal("a.mtx")


@pytest.mark.parametrize("codec", [numcodecs.Zlib(), numcodecs.Zstd(), numcodecs.Blosc()])
@pytest.mark.parametrize("size", [800, 32 * MIB])
def test_a_chunk_must_unpack_to_its_size(codec, size):
    forms.zarr_array(features(300), chunks=(300, 11), zarr_format=2, compressors=codec)
    Path("a.zarr/0.0").write_bytes(codec.encode(np.zeros(size, np.uint8)))
    with forms.allocation() as peak:
        assert "a.zarr is damaged" in refusal("a.zarr")
    assert peak() < 4 * MIB


def test_a_chunk_of_ids_must_hold_as_many_as_it_should():
    group = zarr.open_group(write_zarr("a.zarr", X=features(2)))
    group.create_array("ids", data=np.array(["a", "b"], "T"), compressors=None)
    assert read("a.zarr")[0].ids == ["a", "b"]
    chunk = Path("a.zarr/ids/c/0")
    chunk.write_bytes((2**27).to_bytes(4, "little") + chunk.read_bytes()[4:])
    assert "number of strings" in refusal("a.zarr")
    chunk.unlink()
    assert "a.zarr::ids lacks chunk c/0" in refusal("a.zarr")


def mutations(content, rng):
    """Cuts, and changed bytes: mostly near the start, where the headers are."""
    for size in (0, 5, len(content) // 2, len(content) - 9):
        yield content[:size]
    for _ in range(12):
        changed = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            changed[int(len(content) * rng.random() ** 3)] = rng.choice([0, 57, 127, 255])
        yield bytes(changed)


@pytest.mark.parametrize("form", forms.FORMS)
def test_mutated_files_give_a_result_or_a_clear_error(form):
    path, rng = Path(forms.FORMS[form](features())), np.random.default_rng(0)
    files = sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]
    refused = 0
    for file in files[:1] + files[1:][-2:]:
        original = file.read_bytes()
        for content in mutations(original, rng):
            file.write_bytes(content)
            with forms.allocation() as peak:
                try:
                    read(path, limit=256 * MIB)
                except MkcfError as error:
                    assert str(path) in str(error)
                    refused += 1
            assert peak() < 56 * MIB
        file.write_bytes(original)
    assert refused


@pytest.mark.parametrize("form", [f for f in forms.FORMS if "zarr" not in f or " zip" in f])
def test_half_a_file_is_refused(form):
    path = Path(forms.FORMS[form](features()))
    path.write_bytes(path.read_bytes()[: int(0.55 * path.stat().st_size)])
    assert str(path) in refusal(path)


LARGE = {
    "zarr columns": lambda a: forms.zarr_array(a, chunks=(len(a), 50)),
    "one shard": lambda a: forms.zarr_array(a, chunks=(200, 200), shards=a.shape),
    "one gzip chunk": lambda a: forms.hdf5(a, chunks=a.shape, compression=1),
    "mat 7": forms.DENSE["mat 7"],
    "npz csc": forms.SPARSE["npz csc"],
    "h5ad csr": forms.CELLS["h5ad csr"],
}


@pytest.mark.parametrize("form", LARGE)
def test_rows_stream_within_their_stated_memory(form):
    values = np.tile(features(400, 200) * (features(400, 200, seed=1) > 0), (10, 8))  # 49 MiB
    with open_dataset([LARGE[form](values)], ReadOptions(), Budget(256 * MIB)) as dataset:
        source, top = dataset.inputs[0].source, 0
        with forms.allocation() as peak:
            for block in row_blocks(source, reading_memory(source)):
                assert_array_equal(
                    sp.csr_array(block[-1:]).toarray()[0], values[top + block.shape[0] - 1]
                )
                top += block.shape[0]
        assert top == len(values)
        assert peak() <= reading_memory(source) < 30 * MIB
