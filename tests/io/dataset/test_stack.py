import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mkcf
from mkcf.io.dataset.combining import short_names
from tests.io.dataset.common import assembled, table, values


def test_the_features_in_every_input_are_kept_and_the_rest_counted():
    found = assembled(table("a.csv", "abcde", "wxyz"), table("b.csv", "fghij", "zvyw"), stack=True)
    assert_array_equal(found.views[0], values("abcdefghij", "wyz"))
    assert "3 features are matched by name, and 2 are left out" in found.notes
    assert found.dataset.origins.names == ["a", "b"]
    assert found.dataset.origins.codes.tolist() == [0] * 5 + [1] * 5


def test_ids_that_collide_all_get_their_inputs_name():
    inputs = table("one/x.csv", "abc", "yz"), table("two/x.csv", "cde", "yz")
    ids = assembled(*inputs, stack=True).ids
    assert ids == ["one_a", "one_b", "one_c", "two_c", "two_d", "two_e"]


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        (["/d/a.h5ad", "/d/b.csv.gz"], ["a", "b"]),
        (["/d/ctrl/outs/x.h5", "/d/stim/outs/x.h5"], ["ctrl", "stim"]),
        (["/d/x.npz::train", "/d/x.npz::test"], ["train", "test"]),
        (["/d/x.npy", "/d/x.npy"], ["0", "1"]),
    ],
)
def test_inputs_are_named_by_what_tells_them_apart(specs, names):
    assert short_names(specs) == names


def test_other_samples_of_the_same_features_are_not_taken_for_views():
    inputs = table("a.csv", "abcde", "xyz"), table("b.csv", "fghij", "zyx")
    for join in (None, "outer"):
        with pytest.raises(mkcf.InputError, match="use --stack"):
            assembled(*inputs, join=join)


def test_what_cannot_be_stacked_is_refused():
    with pytest.raises(mkcf.InputError, match="no feature in common"):
        assembled(table("a.csv", "abc", "wx"), table("b.csv", "def", "yz"), stack=True)
    with pytest.raises(mkcf.InputError, match=r"has 2 features but .* has 3"):
        assembled(np.ones((5, 2)), np.ones((5, 3)), stack=True)
    with pytest.raises(mkcf.InputError, match="only features can be stacked"):
        assembled(np.eye(5), np.eye(5), stack=True)
    np.savez("two.npz", a=np.ones((5, 2)), b=np.ones((5, 2)))
    with pytest.raises(mkcf.InputError, match="each must hold the same views"):
        assembled("two.npz", "a.csv", stack=True)


def test_a_bad_value_is_placed_in_its_own_input():
    np.save("bad.npy", [[1, 2], [3, np.inf], [5, 6]])
    with pytest.raises(mkcf.InputError, match=r"^bad\.npy has inf at row 1, column 1"):
        assembled(np.ones((5, 2)), "bad.npy", stack=True)
