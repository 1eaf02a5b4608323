"""Selections and stacks of sources, against NumPy's indexing."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array, vstack

import mkcf
from mkcf.io.sources.dense import Dense
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.io.sources.selection import select, stack
from mkcf.io.sources.sparse import Compressed
from mkcf.io.sources.tree import MemoryArray
from tests.helpers import blobs, gaussian_kernel, write_zarr

VALUES = np.random.default_rng(0).integers(3, size=(12, 9)) * np.arange(108).reshape(12, 9)


def source_of(values, chunks):
    """Sparse where there are no `chunks`."""
    if chunks is None:
        matrix = csr_array(values)
        arrays = (MemoryArray("", a) for a in (matrix.data, matrix.indices, matrix.indptr))
        return Compressed("sparse", values.shape, *arrays, by_rows=True)
    array = MemoryArray("dense", values)
    array.chunks = tuple(map(min, chunks, values.shape))
    return Dense(array)


def positions(count):
    some = st.lists(st.integers(0, count - 1), min_size=1, unique=True)
    return st.one_of(some, some.map(sorted)).map(np.array)


forms = st.none() | st.tuples(st.integers(1, 12), st.integers(1, 9))


@given(st.lists(forms, min_size=1, max_size=3), positions(12), positions(9))
def test_a_selection_from_a_stack_is_numpys(layouts, rows, columns):
    pieces = np.array_split(VALUES, len(layouts))
    pieces[-1] = pieces[-1].astype(np.float32)
    source = select(stack(list(map(source_of, pieces, layouts)), "stack"), rows, columns)
    expected = VALUES[rows][:, columns]
    for blocks in (
        row_blocks(source, reading_memory(source)),
        source.row_blocks(7) if source.is_sparse else source.read(*[slice(None)] * 3),
    ):
        blocks = list(map(csr_array, blocks))
        assert all(block.has_sorted_indices for block in blocks)
        np.testing.assert_array_equal(vstack(blocks).toarray(), expected)
    if not source.is_sparse:
        tile = source.read(slice(0, 1), slice(1, len(rows)), slice(1, len(columns)))
        np.testing.assert_array_equal(tile[0], expected[1:, 1:])


@pytest.mark.parametrize("role", ["features", "kernel"])
def test_chunks_that_hold_nothing_chosen_are_not_read(role):
    """They lie beyond the corner of 256 samples by which a kernel is checked when it is opened."""
    kernel, kept = gaussian_kernel(blobs(512)[0]), np.arange(512) // 128 != 2
    write_zarr("data.zarr", (128, 128), K=kernel)
    for chunk in ("2/0", "2/1", "2/2", "2/3", "0/2", "1/2", "3/2"):
        Path("data.zarr/K/c", chunk).write_bytes(b"not a chunk")
    np.save("keep.npy", kept)
    options = {"keep_samples": "keep.npy", "keep_features": "keep.npy"}
    found = mkcf.read_kernels(mkcf.build_kernels("data.zarr", role=role, **options))
    expected = mkcf.read_kernels(mkcf.build_kernels(kernel[kept][:, kept], "plain", role=role))
    assert (found["K@20"] != expected["X@20"]).nnz == 0
