"""A result's fused graph, summed a block of rows at a time and kept on disk."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.catalog import Recipe
from mkcf.io.scratch import ScratchFile, ScratchRows
from mkcf.io.store.store import Store
from mkcf.jobs.export.rows import NOWHERE, Placement
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.kernel_cache import KernelCache
from mkcf.progress import Reporter
from mkcf.types import Singles

BLOCK_ENTRIES = 2**19  # of all the kernels together
BYTES_PER_ENTRY = 64  # while a block is weighted, summed and renumbered

Reader = Callable[[slice], NDArray[Any]]


class _Kernel(NamedTuple):
    """A kernel on disk, with what turns it into its weighted affinity."""

    indptr: Reader
    indices: Reader
    data: Reader
    scale: Singles  # weight x A_ij is K_ij scale_i scale_j, off the diagonal

    def affinity(self, rows: slice) -> csr_array:
        indptr = self.indptr(slice(rows.start, rows.stop + 1))
        entries = slice(int(indptr[0]), int(indptr[-1]))
        columns = self.indices(entries)
        own = np.repeat(np.arange(rows.start, rows.stop, dtype=np.int32), np.diff(indptr))
        values = self.data(entries) * (self.scale[own] * self.scale[columns]) * (own != columns)
        arrays = values, columns, (indptr - indptr[0]).astype(np.int32)
        return csr_array(arrays, (len(indptr) - 1, len(self.scale)))


def graph_memory(fitted: Fitted, scratch: ScratchFile) -> int:
    """Peak bytes of `fused_graph`."""
    store, recipes = fitted.store, list(_weights(fitted))
    scales, row_counts = 4 * store.samples * len(recipes), 40 * store.samples
    working = row_counts + BYTES_PER_ENTRY * BLOCK_ENTRIES
    if remade := [recipe for recipe in recipes if _number_in(store, recipe) is None]:
        cache = KernelCache(store, remade, scratch)
        working = max(working, cache.largest + cache.loading_memory)
    return scales + working


def fused_graph(
    fitted: Fitted, placement: Placement, scratch: ScratchFile, reporter: Reporter
) -> ScratchRows:
    """sum_r weight_r A_r, with the labelled rows of the file and all of its columns."""
    with reporter.stage("Fusing the kernels", fitted.samples) as advance:
        kernels, columns = list(_open_kernels(fitted, scratch)), placement.rows()
        ends = sum(kernel.indptr(slice(None)) for kernel in kernels)
        assert isinstance(ends, np.ndarray)
        cuts = np.searchsorted(ends, np.arange(0, ends[-1], BLOCK_ENTRIES)).tolist()
        shape = fitted.samples, placement.file_size
        graph = ScratchRows(scratch, shape, np.float32, int(ends[-1]))
        for first, last in pairwise(sorted({*cuts, fitted.samples})):
            block = csr_array((last - first, fitted.samples), dtype=np.float32)
            for kernel in kernels:
                block = block + kernel.affinity(slice(first, last))  # which drops the zeros
            block.indices = columns[block.indices]
            block.data[block.indices == NOWHERE] = 0
            block.eliminate_zeros()
            block = csr_array((block.data, block.indices, block.indptr), (last - first, shape[1]))
            graph.append(block.sorted_indices())
            advance(last - first)
        del kernels, ends
        return placement.reordered(graph)


def _weights(fitted: Fitted) -> dict[Recipe, float]:
    weights = zip(fitted.recipes, fitted.weights.tolist(), strict=True)
    return {recipe: weight for recipe, weight in weights if weight}


def _number_in(store: Store, recipe: Recipe) -> int | None:
    return next((r for r, kernel in enumerate(store.kernels) if kernel.recipe == recipe), None)


def _open_kernels(fitted: Fitted, scratch: ScratchFile) -> Iterator[_Kernel]:
    store = fitted.store
    for recipe, weight in _weights(fitted).items():
        if (number := _number_in(store, recipe)) is not None:
            indptr, indices, data, degree = store.kernel_readers(number)
        else:  # the clustering made it from the store's lists, for another preset or --neighbors
            (cache := KernelCache(store, [recipe], scratch)).load(0)
            indptr, indices, data, degree = (scratch.put(array).__getitem__ for array in cache[0])
        yield _Kernel(indptr, indices, data, np.sqrt(2 * weight * degree(slice(None))))
