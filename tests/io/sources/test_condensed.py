import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.dense import Condensed, Dense, Triangle
from mkcf.io.sources.raw import RawArray


@pytest.mark.parametrize("half", ["upper", "lower"])
@pytest.mark.parametrize("has_diagonal", [False, True])
def test_any_tile_of_a_plain_vector(half, has_diagonal):
    samples = 1100  # more rows than one call to the system can fill
    is_lower = np.tri(samples, k=has_diagonal - 1, dtype=bool)
    is_stored = is_lower if half == "lower" else is_lower.T
    square = np.arange(1, 1 + samples**2).reshape(samples, -1) * is_stored
    file = ScratchFile()
    file.append(vector := square[is_stored])
    stored = Dense(RawArray("vector", file, 0, vector.shape, vector.dtype))
    source = Condensed(stored, Triangle(half, has_diagonal), samples)
    spans = slice(0, samples), slice(0, 7), slice(5, 600), slice(590, samples)
    for rows, columns in itertools.product(spans, spans):
        assert_array_equal(source.read(slice(1), rows, columns)[0], square[rows, columns])
