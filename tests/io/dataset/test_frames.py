"""Parquet, as pandas and pyarrow write it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from mkcf.io.dataset.labels import read_labels
from mkcf.options import ReadOptions
from tests.helpers import refused, run
from tests.io.forms import features, kernel, matrix_in, read, refusal

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

IDS, NAMES = [f"é{i}" for i in range(30)], [f"f{i}" for i in range(11)]


def parquet(columns, **settings):
    pq.write_table(pa.table(columns), "a.parquet", row_group_size=7, **settings)
    return "a.parquet"


def numbers():
    return dict(zip(NAMES, features().T, strict=True))


@pytest.mark.parametrize(
    ("index", "ids"),
    [
        (None, None),
        (pd.Index(IDS), IDS),
        (pd.Index(np.arange(30) ** 2), None),  # what is left of row numbers after filtering
        (pd.Index(np.arange(30) ** 2, name="patient"), [str(i**2) for i in range(30)]),
        (pd.RangeIndex(1, 31, name="patient"), [str(i + 1) for i in range(30)]),
    ],
)
def test_the_index_of_pandas_is_never_a_feature(index, ids):
    pd.DataFrame(features(), index, NAMES).to_parquet("a.parquet")
    dataset, values = read("a.parquet")
    assert_array_equal(values["a"], features())
    assert (dataset.ids, dataset.inputs[0].feature_names) == (ids, NAMES)


def test_numbers_of_every_type_and_nothing_else():
    counts = np.arange(30)
    kinds = [pa.uint8(), pa.int64(), pa.float16(), pa.float32(), pa.decimal128(22, 2)]
    columns = {str(kind): pa.array(counts).cast(kind) for kind in kinds} | {"even": counts % 2 == 0}
    others = {"day": counts.astype("M8[D]"), "point": [{"x": 1, "y": 2}] * 30, "town": ["a"] * 30}
    dataset, values = read(parquet(others | columns))
    assert_array_equal(values["a"], np.c_[*[counts] * 5, counts % 2 == 0])
    assert "not used as data: day, point, town" in dataset.notes[-1]


def test_ids_and_labels_are_left_out():
    path = parquet({"label": np.arange(30) % 3, "user_id": np.arange(30) + 5, **numbers()})
    dataset, values = read(path)
    assert_array_equal(values["a"], features())
    assert dataset.ids[0] == "5"
    assert "left out label" in dataset.warnings[0]
    assert_array_equal(matrix_in(path, drop_columns=("label", "f0")), features()[:, 1:])
    labels = read_labels(path, ReadOptions(), "label")
    assert (list(labels.values), labels.ids) == ([0, 1, 2] * 10, dataset.ids)
    dataset, values = read(path, id_column="none")
    assert (dataset.ids, values["a"].shape) == (None, (30, 12))


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float64()), pa.large_list(pa.float64()), pa.list_(pa.float64(), 11)]
)
def test_a_column_of_lists_is_the_matrix(kind, statistics):
    columns = {"text": [f"{i} " * 200 for i in range(30)], "title": IDS, "year": range(30)}
    columns["embedding"] = pa.array(features().tolist(), kind)
    dataset, values = read(parquet(columns, write_statistics=statistics))
    assert_array_equal(values["a"], features())
    assert dataset.ids == IDS


def test_several_columns_of_lists_must_be_picked():
    path = parquet({"id": IDS, "image": list(features()), "text": list(features(columns=4))})
    assert "like a.parquet::image" in refusal(path)
    dataset, values = read(f"{path}::image", f"{path}::text")
    assert (list(values), dataset.ids) == (["image", "text"], IDS)
    assert_array_equal(values["text"], features(columns=4))


@pytest.mark.parametrize("lengths", [{17: 10}, {17: 10, 18: 12}])
def test_lists_must_have_one_length(lengths):
    rows = [[1.0] * lengths.get(row, 11) for row in range(30)]
    assert "row 17 (counted from 0) has 10 values" in refusal(parquet({"embedding": rows}))


@pytest.mark.parametrize("value", [1, 1.5, True, [1, 2], [1.5, 2.5]])
def test_a_null_is_never_a_number(value):
    column = [None if row == 17 else value for row in range(30)]
    assert "at row 17, column 0" in refusal(parquet({"x": column, "y": np.ones(30)}))


def test_a_labelled_kernel():
    pd.DataFrame(kernel(), IDS, IDS).to_parquet("a.parquet")
    dataset, values = read("a.parquet")
    assert_array_equal(values["a"], kernel())
    assert (dataset.ids, dataset.inputs[0].role) == (IDS, "kernel")


def test_half_a_file_is_refused():
    path = Path(parquet(numbers()))
    path.write_bytes(path.read_bytes()[:-2000])
    assert "a.parquet is damaged" in refusal(path)


def test_the_extra_is_named():
    path = parquet(numbers())
    Path("pyarrow.py").write_text("raise ImportError(name='pyarrow')")  # found first by python -m
    assert "mkcf[parquet]" in refused("build-kernels", path)


def test_whole_numbers_stay_exact_without_statistics():
    ids = 2**60 + np.arange(30)
    path = parquet({"id": ids, **numbers()}, write_statistics=False)
    assert read(path)[0].ids == list(map(str, ids))


def test_the_budget_that_a_refusal_names_is_enough():
    vectors = np.random.default_rng(0).random(5000 * 384, "f4")
    pq.write_table(pa.table({"v": pa.FixedSizeListArray.from_arrays(vectors, 384)}), "a.parquet")
    message = refused("build-kernels", "a.parquet", "--max-memory", "10M")
    named = int(re.search(r"Use --max-memory (\d+)M", message)[1])
    assert run("build-kernels", "a.parquet", "--max-memory", f"{named}M").peak_mib <= named < 400


def test_a_name_and_a_number_that_disagree():
    path = parquet({"first": IDS, "1": NAMES + IDS[11:], **numbers()})
    dataset, _ = read(path, id_column="1")
    assert (dataset.ids[0], "write '#1'" in dataset.warnings[0]) == ("f0", True)
    assert read(path, id_column="#1")[0].ids == IDS


def test_samples_in_columns():
    pd.DataFrame(features().T, pd.Index(NAMES, name="gene"), IDS).to_parquet("a.parquet")
    assert "--transpose" in read("a.parquet")[0].warnings[0]
    dataset, values = read("a.parquet", transpose=True)
    assert_array_equal(values["a"], features())
    assert (dataset.ids, dataset.inputs[0].feature_names, dataset.warnings) == (IDS, NAMES, ())
