import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist, squareform

import mkcf
from mkcf.io.store.store import Store
from tests.helpers import blobs, run
from tests.io.dataset.common import Said, assembled, lines, table, values


@pytest.fixture
def overlapping():
    return table("a.csv", "abcde", "wx"), table("b.csv", "fdcb", "yz")


def test_the_same_ids_in_another_order_need_no_flag():
    found = assembled(table("a.csv", "abcde", "wx"), table("b.csv", "ceadb", "yz"))
    assert_array_equal(found.views[1], values("abcde", "yz"))


def test_other_sets_of_ids_need_a_choice(overlapping):
    with pytest.raises(mkcf.InputError, match=r"--join inner .* --join outer"):
        assembled(*overlapping)
    inner, outer = (assembled(*overlapping, join=how) for how in ("inner", "outer"))
    assert (inner.ids, outer.ids) == (list("bcd"), list("abcdef"))
    assert_array_equal(outer.views[1], values("bcdf", "yz"))
    assert "3 of 6 samples are left out" in inner.notes
    assert "a covers 5 of 6 samples (83%)\nb covers 4 of 6 samples (67%)" in outer.notes


def test_ids_of_different_kinds_are_paired_in_order_with_a_warning():
    found = assembled(table("a.csv", "abcde", "wx"), table("b.csv", "VWXYZ", "yz"))
    assert found.ids == list("abcde") and "rows are paired in order" in found.warnings


def test_a_view_with_repeated_ids_or_none_cannot_be_joined(overlapping):
    with pytest.raises(mkcf.InputError, match="the id 'c' more than once"):
        assembled("a.csv", table("twice.csv", "edcbc", "yz"), join="outer")
    with pytest.raises(mkcf.InputError, match="has no ids"):
        assembled(*overlapping, np.ones((5, 2)), join="outer")


def test_a_sample_that_is_nan_in_every_view_is_left_out():
    first, second = np.arange(10.0).reshape(5, 2), np.arange(15.0).reshape(5, 3)
    first[[0, 3]] = second[[3, 4]] = np.nan
    found = assembled(first, second, missing="skip")
    assert found.ids == ["0", "1", "2", "4"] and "1 of 5 samples are left out" in found.warnings
    assert [view.members.tolist() for view in found.dataset.inputs] == [[1, 2, 3], [0, 1, 2]]
    first[1, 0] = np.nan
    assert_array_equal(assembled(first, second, missing="skip").views[0], first[[1, 2, 4]])
    first[1, 0] = np.inf
    with pytest.raises(mkcf.InputError, match=r"\(as assembled\) has inf at row 0"):
        assembled(first, second, missing="skip")


@pytest.mark.parametrize("form", [np.array, csr_array])
@pytest.mark.parametrize("stack", [False, True])
def test_a_row_that_lacks_some_values_is_kept_only_on_request(form, stack):
    whole = np.arange(1.0, 16).reshape(5, 3)
    gappy = np.where(whole == 8, np.nan, whole)
    options = {"stack": stack, "keep_samples": lines("keep", 1, 2, 3)}
    with pytest.raises(mkcf.InputError, match=r"has NaN at row 1, column 1.*--missing skip"):
        assembled(form(gappy), whole, **options)
    found = assembled(form(gappy), whole, missing="skip", **options)
    assert_array_equal(found.views[0], gappy[1:4])


def test_condensed_distances_are_joined_as_their_squares_are():
    points, rng, stores = blobs(60)[0], np.random.default_rng(0), {}
    rows = {name: rng.permutation(60)[:45] for name in "ab"}
    keep = lines("keep.txt", *(f"s{row}" for row in range(5, 60)))
    for form in (np.asarray, squareform):
        for name, own in rows.items():
            with_gap = np.where((own == own[7])[:, None], np.nan, points[own])
            distances = form(pdist(with_gap))
            if form is squareform:
                distances[7, 7] = np.nan
            np.savez(name, **{name: distances}, ids=[f"s{row}" for row in own])
        options = {"role": "distance", "join": "outer", "missing": "skip", "keep_samples": keep}
        stores[form] = mkcf.build_kernels(["a.npz::a", "b.npz::b"], form.__name__, **options)
    assert len({json.dumps(Store(store).coverage()) for store in stores.values()}) == 1
    condensed, square = map(mkcf.read_kernels, stores.values())
    assert len(square) and all((condensed[name] != square[name]).nnz == 0 for name in square)


def test_absent_samples_are_not_called_isolated(overlapping):
    mkcf.build_kernels(overlapping, join="outer", reporter=(said := Said()))
    described = json.loads(run("inspect", "kernels.zarr", "--json").stdout)
    assert described["coverage"] == {"a": 5, "b": 4} and "without an edge" not in said.warnings
    assert {kernel["isolated"] for kernel in described["kernels"]} == {0}


def test_inspect_reads_several_inputs_as_a_build_would(overlapping):
    assert "--join inner" in json.loads(run("inspect", *overlapping, "--json").stdout)["refused"]
    described = json.loads(run("inspect", *overlapping, "--join", "inner", "--json").stdout)
    assert (described["ids"], described["refused"]) == (list("bcd"), None)
