import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mkcf.core.neighbors.lists import Found, Neighbors
from mkcf.core.neighbors.precomputed import KernelScaling, Scoring, scan_tile, score_dtype
from mkcf.spans import spans
from tests import twins

seeds = st.integers(0, 2**32 - 1)


@given(
    seed=seeds,
    samples=st.integers(2, 200),
    step=st.integers(1, 200),
    levels=st.sampled_from([1, 3, 100]),
    dtype=st.sampled_from(["f2", "f4", ">f4", "f8", "u1", ">i2", "i8", "?"]),
    sign=st.sampled_from([1, -1]),
    is_reordered=st.booleans(),
)
def test_the_scan_equals_a_stable_sort(seed, samples, step, levels, dtype, sign, is_reordered):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(levels, size=(samples, samples)).astype(dtype)
    order = (rng.permutation if is_reordered else np.arange)(samples).astype(np.int32)
    stored, width = matrix[order][:, order], min(7, samples - 1)
    lists = Neighbors.empty(samples, width, score_dtype(matrix.dtype))
    scoring = Scoring(lists.scores.dtype.type(sign), False, order)
    for columns in spans(samples, step):
        assert scan_tile(stored[:, columns], scoring, lists, 0, columns.start) is None
    lists, scores = lists.take(np.argsort(order)), sign * matrix.astype(float)
    assert_array_equal(lists.indices, twins.neighbors(scores, width))
    assert_array_equal(lists.scores, np.take_along_axis(scores, lists.indices, 1))
    assert_array_equal(lists.diagonal, scores.diagonal())


@pytest.mark.parametrize("place", [(0, 0), (5, 5), (3, 130), (149, 149), (80, 63)])
@pytest.mark.parametrize(
    ("value", "sign", "skips_missing", "is_gap"),
    [
        (np.nan, 1, False, False),
        (np.nan, -1, True, True),
        (np.inf, 1, True, False),
        (np.inf, -1, False, True),
        (-np.inf, 1, False, False),
        (-np.inf, 1, True, True),
        (-np.inf, -1, True, False),
    ],
)
def test_what_is_not_finite_is_a_gap_or_is_found(place, value, sign, skips_missing, is_gap):
    matrix, lists = np.ones((150, 150), np.float32), Neighbors.empty(150, 149, np.float32)
    matrix[place] = value
    scoring = Scoring(np.float32(sign), skips_missing, np.arange(150, dtype=np.int32))
    assert scan_tile(matrix, scoring, lists, 0, 0) == (None if is_gap else place)
    assert scoring.gaps(sign * matrix).sum() == is_gap
    assert place[1] not in lists.indices[place[0]]
    assert np.isfinite(lists.diagonal).all()


@given(seed=seeds)
def test_of_several_scores_for_a_pair_the_best_counts(seed):
    rng = np.random.default_rng(seed)
    scores = 1.0 + rng.integers(6, size=(3, 20, 20))
    shuffled = rng.permutation(scores.size)
    _, rows, columns = (axis.astype(np.int32) for axis in np.unravel_index(shuffled, scores.shape))
    lists = Neighbors.empty(20, 5, np.float64)
    lists.merge(Found(rows, columns, scores.ravel()[shuffled]))
    best = scores.max(axis=0)
    assert_array_equal(lists.indices, twins.neighbors(best, 5))
    assert_array_equal(lists.scores, np.take_along_axis(best, lists.indices, 1))
    assert_array_equal(lists.diagonal, best.diagonal())


@pytest.mark.parametrize("is_centered", [False, True])
def test_a_scaled_linear_kernel_holds_the_cosines(is_centered):
    points = np.random.default_rng(0).random((30, 5))
    old, kernel = np.arange(20), points @ points[:20].T
    scale = KernelScaling.fit(kernel.diagonal(), kernel[:20].mean(axis=1) if is_centered else None)
    points -= points[:20].mean(axis=0) * is_centered
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    cosines = (points / lengths) @ (points / lengths)[:20].T
    assert_allclose(scale.apply(kernel[:20], old[:, None], old), cosines[:20], atol=1e-8)
    assert_allclose(scale.apply_to_new(kernel[20:]), (cosines * lengths)[20:], atol=1e-8)
