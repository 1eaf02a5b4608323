from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from mkcf.catalog import Ranking, Recipe
from mkcf.core.kernels import make_kernel, multiply_rows
from mkcf.core.neighbors.lists import NONE, Neighbors
from mkcf.core.parallel import Pool
from mkcf.core.solvers import smkcf
from mkcf.core.solvers.factors import assign
from tests import twins
from tests.core.solvers import twin
from tests.helpers import blobs, gaussian_kernel


def fast_kernel(kappa, chosen):
    chosen = np.ascontiguousarray(chosen, np.int32)
    values = np.take_along_axis(kappa, chosen, axis=1)
    return raw_kernel(chosen, values)


def raw_kernel(chosen, values):
    lists = Neighbors(chosen, values, np.zeros(len(chosen)))
    return make_kernel(Recipe("K", 0, chosen.shape[1], "raw"), Ranking("K", "similarity"), lists)


def matrix(kernel):
    return csr_array((kernel.data.astype(float), kernel.indices, kernel.indptr))


def three_kernels(samples=120):
    dense = [gaussian_kernel(blobs(samples, seed=seed)[0]) for seed in (0, 0, 1)]
    return [fast_kernel(K, twins.neighbors(K, k)) for K, k in zip(dense, (5, 9, 9), strict=True)]


@given(seed=st.integers(0, 999), samples=st.integers(2, 60), shift=st.sampled_from([0, -0.9, -2]))
def test_sparse_kernels_equal_equations_1_to_3(seed, samples, shift):
    kappa = np.random.default_rng(seed).random((samples, samples)) + shift
    chosen = twins.neighbors(kappa, min(6, samples - 1))
    kernel = matrix(fast_kernel(kappa, chosen))
    assert kernel.has_canonical_format
    assert (kernel != kernel.T).nnz == 0
    np.testing.assert_allclose(kernel.toarray(), twins.sparse_kernel(kappa, chosen), atol=1e-6)
    eigenvalues = np.linalg.eigvalsh(kernel.toarray())
    assert -1e-6 <= eigenvalues[0] <= eigenvalues[-1] <= 1 + 1e-6


def test_short_lists_and_huge_values():
    chosen = np.array([[1, 2], [0, NONE], [NONE, NONE], [NONE, NONE]])
    kernel = fast_kernel(np.full((4, 4), 1.7e308), chosen)
    np.testing.assert_allclose(kernel.degree, [1, 0.75, 0.25, 0])
    np.testing.assert_allclose(matrix(kernel).diagonal(), 0.5)


@pytest.mark.parametrize("columns", [1, 2, 10, 15, 16, 17, 50])
def test_the_product_equals_scipys(columns):
    kernel, dense = three_kernels()[1], np.random.default_rng(0).standard_normal((120, columns))
    out = np.full((120, columns), np.nan)
    multiply_rows(kernel, dense, slice(30, 100), out[30:100])
    np.testing.assert_allclose(out[30:100], (matrix(kernel) @ dense)[30:100], atol=1e-14)
    assert np.isnan(out[:30]).all()
    assert np.isnan(out[100:]).all()


@pytest.mark.parametrize("weights", [None, np.array([0.5, 0.3, 0.2]), np.array([0.0, 1.0, 0.0])])
def test_iterates_equal_the_papers_and_descend(weights):
    kernels = three_kernels()
    dense = [matrix(kernel).toarray() for kernel in kernels]
    U, objectives = np.random.default_rng(0).random((120, 4)), []
    for now in islice(smkcf.iterate(kernels, U.copy(), weights, Pool()), 30):
        np.testing.assert_allclose(now.U, U, atol=1e-9)
        objective, U = twin.published_step(dense, U, weights)
        assert now.objective == pytest.approx(objective, rel=1e-12)
        assert now.objective + now.gain == pytest.approx(60 * (9 if weights is None else 1))
        objectives.append(now.objective)
    assert (np.diff(objectives) < 0).all()


def test_H_is_the_orthonormal_procrustes_solution():
    kernel, U = matrix(three_kernels()[0]), np.random.default_rng(0).random((120, 4))
    E = kernel @ U
    H = E @ smkcf.polar(E.T @ E)[0]
    np.testing.assert_allclose(H.T @ H, np.eye(4), atol=1e-12)
    np.testing.assert_allclose(H, twin.orthogonal_factor(kernel, U), atol=1e-12)


def test_dead_rows_and_concepts_do_no_harm():
    U = np.random.default_rng(0).random((120, 4))
    U[:, 2] = U[:10] = 0
    iterates = islice(smkcf.iterate(three_kernels(), U, None, Pool()), 10)
    assert (np.diff([now.objective for now in iterates]) < 0).all()
    assert np.isfinite(U).all()
    assert (assign(U, np.full(120, 3, np.int32))[:10] == 3).all()


def test_threads_change_no_bit():
    rng, samples = np.random.default_rng(0), 9000
    chosen = ((np.arange(samples)[:, None] + rng.permutation(500)[:8] + 1) % samples).astype("i4")
    values = rng.random(chosen.shape)
    kernel = raw_kernel(chosen, values)
    start, ends = rng.random((samples, 40)), []
    for threads in (1, 3):
        with Pool(threads) as pool:
            ends.append(list(islice(smkcf.iterate([kernel], start.copy(), None, pool), 3))[-1].U)
    np.testing.assert_array_equal(*ends)
