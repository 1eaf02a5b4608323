"""The operations on sparse blocks, against SciPy's."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from mkcf.core.blocks import multiply, select_columns


def some_entries():
    values = np.random.default_rng(1).random((50, 70))
    return csr_array(values * (values < 0.05))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 16, 30, 32, 44, 127])
def test_products(dtype, width):
    rng = np.random.default_rng(0)
    block = some_entries()
    right = rng.random((70, width)).astype(dtype)
    close = {"rtol": 20 * np.finfo(dtype).eps}
    np.testing.assert_allclose(multiply(block, right), block @ right, **close)


@pytest.mark.parametrize("columns", [[0], [69], [3, 4, 50], range(70)])
def test_selected_columns(columns):
    block = some_entries()
    before = block.toarray()
    selected = select_columns(block, np.array(columns, np.int32))
    np.testing.assert_array_equal(selected.toarray(), before[:, columns])
    np.testing.assert_array_equal(block.toarray(), before)
