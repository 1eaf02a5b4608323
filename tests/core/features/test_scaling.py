import numpy as np
import pytest
from scipy.sparse import csr_array

from mkcf.core.features.scaling import Statistics, Tally
from mkcf.spans import spans


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_a_tally_of_blocks_gives_numpys_statistics(form):
    rng = np.random.default_rng(0)
    X = rng.normal([0, 1e6, -5, 3], 1, (500, 4)) * (rng.random((500, 4)) < [0.1, 1, 0.5, 0])
    tally = Tally.empty(4)
    magnitudes = np.concatenate([tally.add(form(X[rows])) for rows in spans(500, 64)])
    found = Statistics(tally, 500)
    np.testing.assert_array_equal(magnitudes, np.abs(X).max(axis=1))
    np.testing.assert_array_equal(found.nonzero, np.count_nonzero(X, axis=0))
    np.testing.assert_array_equal([found.low, found.high], [X.min(axis=0), X.max(axis=0)])
    np.testing.assert_allclose([found.mean, found.deviation], [X.mean(axis=0), X.std(axis=0)])
