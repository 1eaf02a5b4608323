"""Where a result's samples go in a file, and their graph, summed a block at a time on disk."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.catalog import Recipe
from mkcf.errors import InputError
from mkcf.io.ids import MATCHING_BYTES, Identity, Texts, locate, numbered, repeats
from mkcf.io.scratch import ScratchFile, ScratchRows
from mkcf.io.specs import stem
from mkcf.io.store import h5ad
from mkcf.io.store.store import Store
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.kernel_cache import KernelCache
from mkcf.progress import Reporter
from mkcf.types import Indices, Singles

NOWHERE = -1
REMEDY = "Give the file that was clustered, or leave out --into."
BYTES_PER_ROW = MATCHING_BYTES + 24  # with three lists of ids; the columns of obs take less


class Placement:
    def __init__(self, result_size: int, samples: Indices | None = None) -> None:
        """`samples` has the result's sample, or NOWHERE, for each row. By default none moves."""
        self.samples = np.arange(result_size, dtype=np.int32) if samples is None else samples
        self.result_size, self.file_size = result_size, len(self.samples)

    @cached_property
    def labelled(self) -> Indices:
        """The rows of the file that have a sample of the result."""
        return np.flatnonzero(self.samples != NOWHERE).astype(np.int32)

    def rows(self) -> Indices:
        """For each of the result's samples, its row in the file, or NOWHERE."""
        rows = np.full(self.result_size, NOWHERE, np.int32)
        rows[self.samples[self.labelled]] = self.labelled
        return rows

    def column(self, values: NDArray[Any], blank: float) -> NDArray[Any]:
        """A value for each sample of the result, as a column of the file."""
        return np.append(values, np.array(blank, values.dtype))[self.samples]

    def reordered(self, matrix: ScratchRows) -> ScratchRows:
        """A row for each sample of the result becomes one for each labelled row of the file."""
        order = self.samples[self.labelled]
        if np.array_equal(order, np.arange(self.result_size)):
            return matrix
        return matrix.rearranged(order, h5ad.BLOCK_ENTRIES)


def place_by_id(name: str, store: Store, into: Path, ids: Texts, reporter: Reporter) -> Placement:
    """Join the result called `name` to the file `into`, whose samples have these ids."""
    if not store.has_ids:
        if len(ids) != store.samples:
            raise InputError(
                f"{into} has {len(ids):,} samples but {name} has {store.samples:,}, and no ids to "
                f"find them by. {REMEDY}"
            )
        reporter.note(f"{name} has no ids, so rows are paired in order")
        return Placement(store.samples)
    ours = store.all_ids()
    if ids == ours:
        return Placement(store.samples)  # which needs no id to be unique
    identity = Identity(**store.provenance["fingerprint"].get("identity", {}))
    if len(ids) == identity.numbered_rows:
        reporter.note(f"{name} has only row numbers for ids, so its samples go back to those rows")
        ids = numbered(len(ids))
    elif not identity.may_match(ids):
        raise InputError(
            f"The ids of {name} are only the numbers of {identity.numbered_rows:,} rows, and "
            f"{into} has {len(ids):,} samples with names of their own. {REMEDY}"
        )
    samples = locate(ids, ours)
    origin = _stacked_name(store, into)
    if (samples == NOWHERE).all() and origin:
        samples = locate(Texts(f"{origin}_{one}" for one in ids), ours)
    placement = Placement(store.samples, samples.astype(np.int32))
    del samples
    if not len(placement.labelled):
        raise InputError(
            f"{into} has none of the samples of {name}: its first id is "
            f"{next(iter(ids), '')!r:.60}, and the result's is {ours[0]!r:.60}. {REMEDY}"
        )
    _require_unique(placement, name, into, ours)
    unlabelled = placement.file_size - len(placement.labelled)
    if unlabelled:
        reporter.note(f"{unlabelled:,} samples of {into} are not in {name}, and get no label")
    left_out = store.samples - len(placement.labelled)
    if left_out:
        say = reporter.note if store.origins() else reporter.warn
        say(f"{left_out:,} samples of {name} are not in {into}, and are left out")
    return placement


def ids_at_once(store: Store) -> int:
    """How many of a file's ids to read or write at once, taking them to be as long as ours."""
    return int(np.clip(h5ad.TEXT_BYTES * store.samples // (store.ids_memory() or 1), 1, 8192))


def _stacked_name(store: Store, into: Path) -> str | None:
    """The name that --stack put in front of this file's ids, if it was one of the inputs."""
    origins = store.origins()
    names = origins.names if origins else ()
    own = stem(str(into))
    if own in names:
        return own
    folders = [name for name in names if name in into.parts]  # where the files share one name
    return folders[0] if len(folders) == 1 else None


def _require_unique(placement: Placement, name: str, into: Path, ours: Texts) -> None:
    """Refuse an id that both sides have, and that either has twice."""
    firsts = locate(Texts(map(ours.__getitem__, repeats(ours))), ours)
    uses = np.bincount(placement.samples[placement.labelled], minlength=len(ours))
    for where, samples in ((into, np.flatnonzero(uses > 1)), (name, firsts[uses[firsts] > 0])):
        if len(samples):
            raise InputError(
                f"The id {ours[samples[0]]!r:.60} occurs more than once in {where}, so the "
                f"samples cannot be matched by id. {REMEDY}"
            )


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
    stored = [kernel.recipe for kernel in store.kernels]
    remade = [recipe for recipe in recipes if recipe not in stored]
    if remade:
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


def _open_kernels(fitted: Fitted, scratch: ScratchFile) -> Iterator[_Kernel]:
    store = fitted.store
    stored = [kernel.recipe for kernel in store.kernels]
    for recipe, weight in _weights(fitted).items():
        if recipe in stored:
            indptr, indices, data, degree = store.kernel_readers(stored.index(recipe))
        else:  # the clustering made it from the store's lists, for another preset or --neighbors
            cache = KernelCache(store, [recipe], scratch)
            cache.load(0)
            indptr, indices, data, degree = (scratch.put(array).__getitem__ for array in cache[0])
        yield _Kernel(indptr, indices, data, np.sqrt(2 * weight * degree(slice(None))))
