"""What an input means, and what is refused as ambiguous."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mkcf.io.dataset.loading import describe, open_blocks
from mkcf.io.ids import Texts, escape, unescape
from mkcf.io.specs import redact
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from tests.helpers import squared_distances, write_zarr
from tests.io import forms
from tests.io.forms import features, kernel, matrix_in, read, refusal, saved


def roles(*specs, **options):
    return {name: one.role for one in read(*specs, **options)[0].inputs for name in one.names}


def test_a_group_holds_kernels_features_ids_and_labels():
    ids = [f"{i:03}" for i in range(30)]
    arrays = {"k10": kernel(), "k2": kernel(), "X": features(), "y": np.ones((30, 1))}
    path = write_zarr("a.zarr", ids=np.array(ids, np.dtypes.StringDType()), **arrays)
    assert list(roles(path).items()) == [("X", "features"), ("k2", "kernel"), ("k10", "kernel")]
    dataset, _ = read(f"{path}::k2")
    assert dataset.ids == ids
    assert dataset.held >= 3 * 30
    assert "a.zarr: not used as data: y" in read(path)[0].notes


@pytest.mark.parametrize("layers", [1, 3, 30])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("form", ["hdf5", "npy", "npy by columns"])
def test_stacks(layers, last, form):
    stack = np.array([kernel(seed=seed) for seed in range(layers)])
    _, values = read(forms.DENSE[form](stack.transpose(1, 2, 0).copy() if last else stack))
    assert [name.lower() for name in values] == [f"a.{i}" for i in range(layers)]
    assert_array_equal(list(values.values()), stack)


def test_images_are_not_a_stack_of_kernels():
    images = np.random.default_rng(0).random((2000, 8, 8))
    assert "Reshape it to samples x features" in refusal(images)
    assert "Layer 0 of X is square but not symmetric" in refusal(images[:50])


@pytest.mark.parametrize("convert", [np.array, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("size", [30, 700])
def test_square_arrays(convert, size):
    distances = squared_distances(features(size))
    assert "--as distance" in refusal(convert(distances))
    assert "--as distance" in refusal(convert(distances + 1e-3 * np.eye(size)))
    assert roles(convert(distances), role="distance") == {"X": "distance"}
    directed = features(size, size)
    assert "not symmetric" in refusal(convert(directed))
    assert "not symmetric" in refusal(convert(1e-30 * directed))
    assert roles(convert(directed), role="features") == {"X": "features"}
    assert roles(convert(1e-30 * (kernel(size) + 1e-5 * directed))) == {"X": "kernel"}


def test_a_stated_role_must_suit_some_array():
    assert "30 x 11, so it cannot be a kernel" in refusal(features(), role="kernel")
    assert roles(kernel(), features(), role="distance") == {"X": "distance", "X1": "features"}


def test_a_vector_is_data_only_when_asked_for():
    assert "no numeric matrix, only y" in refusal(saved("a.npz", np.savez, y=np.arange(9.0)))
    assert matrix_in("a.npz::y").shape == (9, 1)
    assert "is a vector" in refusal(saved("y.npy", np.save, np.arange(9.0)))
    assert matrix_in(features(1), role="features").shape == (1, 11)


@pytest.mark.parametrize(
    ("name", "indicators"),
    [("present", features(columns=2) != 0), ("Y", np.eye(5)[np.arange(30) % 5])],
)
def test_masks_and_one_hot_labels_are_no_views(name, indicators):
    views = {"A": features(), "B": features(columns=7) > 0}
    dataset, values = read(forms.mat5(**views, **{name: indicators}))
    assert list(values) == ["A", "B"]
    assert f"a.mat::{name} is left out" in dataset.warnings[0]
    assert list(read("a.mat", f"a.mat::{name}")[1]) == ["A", "B", name]
    assert name in read(forms.mat5(**views, **{name: 2 * indicators}))[1]


def test_names_are_kept_apart():
    Path("other").mkdir()
    paths = [forms.hdf5(kernel(), path) for path in ("a.h5", "b.h5", "other/b.h5")]
    assert list(roles(*paths)) == ["a.A", "1.b.A", "2.b.A"]
    assert list(roles(saved("my, odd@name.npy", np.save, kernel()))) == ["my__odd_name"]


def test_inputs_must_share_their_samples():
    message = refusal(write_zarr("a.zarr", a=kernel(30), b=kernel(31)))
    assert "a.zarr::a has 30 samples" in message
    assert "a.zarr::b has 31" in message
    ids = np.array([f"s{i}" for i in range(30)])
    for name, own in {
        "a": ids,
        "reversed": ids[::-1],
        "foreign": "x" + ids,
        "few": ids[1:],
    }.items():
        np.savez(name, X=features(), ids=own)
    assert "joined by id" in read("a.npz", "reversed.npz")[0].notes[-1]
    assert "paired in order" in read("a.npz", "foreign.npz")[0].warnings[0]
    assert "29 names for 30 samples" in refusal("few.npz")


def test_repeated_ids_get_a_warning():
    ids = [f"s{i % 28}" for i in range(30)]
    dataset, _ = read(saved("a.npz", np.savez, X=features(), ids=ids))
    assert "2 ids repeat an earlier one, such as 's0'" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("typo.zarr", "typo.zarr does not exist"),
        (".", "not a Zarr store"),
        ("a.h5::B", "a.h5 has no B. It holds A, complex, empty, text."),
        ("a.h5::A/B", "a.h5::A is not a group"),
        ("a.h5::complex", "not real numbers"),
        ("a.h5::text", "text"),
        ("a.h5::empty", "is empty"),
        ("ftp://127.0.0.1/a.zarr", "s3://"),
    ],
)
def test_wrong_paths(spec, words):
    with h5py.File(forms.hdf5(features()), "a") as file:
        file["complex"], file["text"], file["empty"] = 1j * kernel(), ["a"], np.empty((0, 3))
    assert words in refusal(spec)
    assert os.listdir() == ["a.h5"]  # noqa: PTH208


@pytest.mark.parametrize("form", ["zarr 3", "hdf5", "csv"])
def test_the_fingerprint_follows_the_files_and_not_the_folder(form, monkeypatch):
    path = Path(forms.DENSE[form](features())).resolve()
    before = read(path.name)[0].fingerprint
    monkeypatch.chdir("/")
    assert read(path)[0].fingerprint == before
    os.utime(path / "c/1/1" if path.is_dir() else path, (1, 1))
    assert read(path)[0].fingerprint != before


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_blocks_of_new_samples(axes):
    stack = np.array([kernel()[:5], kernel(seed=1)[:5]])
    with open_blocks([stack.transpose(axes)], ReadOptions(), Budget(), 30) as dataset:
        assert (dataset.samples, dataset.inputs[0].names) == (5, ("X.0", "X.1"))
        assert_array_equal(forms.values_of(dataset.inputs[0].source), stack)
    with open_blocks([kernel()[:1]], ReadOptions(role="distance"), Budget(), 30) as dataset:
        assert dataset.inputs[0].source.shape == (1, 1, 30)


def test_describe_lists_a_file_even_if_it_would_be_refused():
    path = write_zarr("a.zarr", (30, 30), D=squared_distances(features()))
    found = json.loads(json.dumps(describe(path, ReadOptions(), Budget())))
    assert found["arrays"] == [
        {"path": "D", "shape": [30, 30], "dtype": "float64", "chunks": [30, 30]}
    ]
    assert "--as distance" in found["refused"]
    found = describe(path, ReadOptions(role="distance"), Budget())
    assert (found["refused"], found["inputs"][0]["role"]) == (None, "distance")


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("https://me:pw@host/a.zarr?sig=x%2F&e=1::K", "https://host/a.zarr::K"),
        ("--input=s3://key:se/cr+et@bucket/a", "--input=s3://bucket/a"),
        ("https://me@mail:p@ss@host:80/a@b", "https://host:80/a@b"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("what?.csv", "what?.csv"),
    ],
)
def test_redact(text, safe):
    assert redact(text) == safe


@pytest.mark.parametrize(
    "text", ["007", "-12", "+1.5e-3", "Zoë", "a b", "AAAC-1", "a=b", "it's", ""]
)
def test_ordinary_ids_are_written_verbatim(text):
    assert escape(text) == text


def test_escapes():
    texts = ["=1+1", "-1+1", "@SUM(A1)", ' "a', "a\tb\r\n", "C:\\new", "\x1b"]
    written = [r"\=1+1", r"\-1+1", r"\@SUM(A1)", r'\ "a', r"a\tb\r\n", r"C:\\new", r"\u001b"]
    assert list(map(escape, texts)) == written


@given(st.lists(st.text(st.characters() | st.sampled_from('\\tnu0=+-@" \t\n\ud800'))))
def test_ids_survive(texts):
    assert list(Texts(texts)) == Texts(texts)[:] == texts
    for text in texts:
        written = escape(text).encode().decode()
        assert unescape(written) == text
        assert "\t" not in written
        assert written.splitlines() in ([written], [])
