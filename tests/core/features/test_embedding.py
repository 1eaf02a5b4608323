"""The randomized principal axes, against a plain singular value decomposition."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from mkcf.core.features.embedding import damping, principal_axes
from mkcf.core.parallel import Pool
from mkcf.spans import spans


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.2, 1, (7, 400)) * 1.3 ** np.arange(7)[:, None]
    return rng.poisson(rates[rng.integers(7, size=900)]).astype(np.float32)


def axes_of(rows, form, threads):
    blocks = [form(rows[span]) for span in spans(len(rows), 128)]
    with Pool(threads) as pool:
        return principal_axes(lambda: blocks, rows.mean(axis=0, dtype=float), 6, pool)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_the_axes_are_the_leading_singular_vectors(counts, form):
    with Pool():  # BLAS's own threads are slow on a busy machine
        expected = np.linalg.svd(counts - counts.mean(axis=0, dtype=float), False).Vh
    cosines = expected[:6] @ axes_of(counts, form, threads=1)
    np.testing.assert_allclose(np.abs(cosines), np.eye(6), atol=0.01)


def test_threads_change_no_bit(counts):
    np.testing.assert_array_equal(axes_of(counts, csr_array, 1), axes_of(counts, csr_array, 3))


def test_only_the_components_that_dwarf_the_last_are_damped():
    rows = np.vstack([np.eye(3), -np.eye(3)]) * np.sqrt([160, 9, 1]) + 7
    factors = damping([rows[:2], rows[2:]], np.full(3, 7.0), np.eye(3))
    np.testing.assert_allclose(factors, [0.5, 1, 1])
