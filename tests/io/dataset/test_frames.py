"""Data frames, as pandas, pyarrow and anndata write them."""

import re
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import mkcf
from mkcf.io.dataset.labels import read_labels
from mkcf.io.store.store import Store
from mkcf.options import ReadOptions
from tests.helpers import refused, run
from tests.io.forms import annotated, features, kernel, matrix_in, read, refusal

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
        (pd.Index(np.arange(30) ** 2), [str(i**2) for i in range(30)]),
        (pd.RangeIndex(1, 31), [str(i + 1) for i in range(30)]),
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
    others = {
        "day": (counts // 9).astype("M8[D]"),
        "point": [{"x": 1, "y": 2}] * 30,
        "town": ["a"] * 30,
    }
    dataset, values = read(parquet(others | columns))
    assert_array_equal(values["a"], np.c_[*[counts] * 5, counts % 2 == 0])
    assert "categories: day, point, town." in dataset.warnings[0]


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
    assert "row 17 (counted from 0), column x, has" in refusal(
        parquet({"x": column, "y": np.ones(30)})
    )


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


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_uuids_are_ids(kind):
    ids = [uuid.UUID(int=7**row) for row in range(30)]
    path = parquet({"key": pa.array([one.bytes for one in ids], kind), **numbers()})
    assert read(path)[0].ids == list(map(str, ids))


def test_a_category_of_numbers_is_no_feature():
    frame = pd.DataFrame(numbers()).assign(site=pd.Categorical([101, 999] * 15))
    frame.to_parquet("a.parquet")
    assert_array_equal(matrix_in("a.parquet"), features())


def saved_three_ways(frame):
    frame.to_csv("t.csv")
    frame.to_parquet("t.parquet", row_group_size=11)
    return "t.csv", "t.parquet", annotated(np.ones((2, 2)), "t.h5ad", uns={"t": frame}) + "::uns/t"


COLUMNS = {
    "count": lambda rng: rng.poisson(3, 30),
    "passed": lambda rng: rng.random(30) < 0.5,
    "gappy": lambda rng: np.where(rng.random(30) < 0.2, np.nan, rng.random(30)),
    "nullable": lambda rng: pd.array([None, *rng.poisson(3, 29)], "Int64"),
    "town": lambda rng: rng.choice(["Ulm", "New York", "a,b"], 30),
    "kind": lambda rng: pd.Categorical(rng.choice(["u", "v"], 30)),
    "label": lambda rng: rng.integers(3, size=30),
    "patient": lambda rng: np.arange(1001, 1031),
    "user_id": lambda rng: rng.permutation(900)[:30],
    "who": lambda rng: rng.permutation(IDS),
}


@settings(max_examples=12)
@given(
    names=st.lists(st.sampled_from(list(COLUMNS)), unique=True, max_size=5),
    index=st.sampled_from(
        [None, pd.Index(IDS), pd.Index(IDS, name="strain"), pd.Index(np.arange(30) ** 2)]
    ),
    seed=st.integers(0, 99),
)
def test_one_frame_gives_one_store_in_any_container(names, index, seed):
    rng = np.random.default_rng(seed)
    columns = {name: COLUMNS[name](rng) for name in names}
    frame = pd.DataFrame(columns | {"x": rng.random(30), "y": rng.random(30)})
    frame = frame if index is None else frame.set_axis(index)
    stores = []
    for spec in saved_three_ways(frame):
        store = Store(mkcf.build_kernels(spec, missing="skip", neighbors=5, force=True))
        lists = [array.tolist() for array in store.ranking_arrays(0)[:2]]
        stores.append((store.ids(), store.feature_names(0), lists))
    assert stores[0] == stores[1] == stores[2]
    assert not {"town", "kind", "label", "who"} & set(stores[0][1])


def test_edges_are_the_same_in_any_container():
    ends = np.argwhere(np.tri(30, k=-1))
    frame = pd.DataFrame({"weight": kernel()[*ends.T], "src": ends[:, 0], "dst": ends[:, 1]})
    for spec in saved_three_ways(frame):
        assert "add --layout edges" in read(spec)[0].warnings[0]
        dataset, values = read(spec, layout="edges", role="kernel")
        assert dataset.ids == list(map(str, range(30)))
        assert_array_equal(values["t"], np.tril(kernel(), -1))
