"""A format is known by a file's first bytes."""

import bz2
import gzip
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.io import forms
from tests.io.forms import features, matrix_in, refusal


@pytest.mark.parametrize("level", range(1, 10))
def test_bzip2_at_every_level(level):
    np.savetxt(text := io.BytesIO(), features())
    Path("a").write_bytes(bz2.compress(text.getvalue(), level))
    assert_array_equal(matrix_in("a"), features())


@pytest.mark.parametrize(
    "content",
    [
        lambda: pickle.dumps(features()),
        lambda: features().tobytes(),
        lambda: bytes(800),
        lambda: gzip.compress(Path(forms.hdf5(features())).read_bytes()),
    ],
    ids=["pickle", "raw floats", "zeros", "gzipped HDF5"],
)
def test_a_binary_file_is_not_told_to_try_an_encoding(content):
    Path("a").write_bytes(content())
    assert "a is neither text nor in a format" in (message := refusal("a"))
    assert "--encoding" not in message


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-32"])
def test_text_is_told_to_try_an_encoding(encoding):
    Path("a").write_text("id,x,y\n\u0416,1,2\n\u0414,3,4\n\u042f,5,7\n", encoding)
    assert "--encoding" in refusal("a")
    assert_array_equal(matrix_in("a", encoding=encoding), [[1, 2], [3, 4], [5, 7]])
