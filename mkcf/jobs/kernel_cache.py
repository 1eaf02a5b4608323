"""The kernels that a run uses: from the store or made anew from its lists; in memory or on disk."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from mkcf.catalog import Recipe
from mkcf.core.kernels import (
    SparseKernel,
    choose_recipes,
    kernel_memory,
    make_kernel,
    most_entries,
)
from mkcf.core.neighbors.lists import Neighbors, lists_memory
from mkcf.errors import UsageError
from mkcf.io.scratch import ScratchFile
from mkcf.io.store.store import Store
from mkcf.memory import MIB
from mkcf.options import ClusterOptions, Weight
from mkcf.presets import Preset
from mkcf.progress import Reporter, abridged
from mkcf.types import Floats


def choose_width(store: Store, options: ClusterOptions, preset: Preset, reporter: Reporter) -> int:
    usual = store.neighbors if preset == store.preset else preset.neighbors
    if options.neighbors and options.neighbors > store.neighbors:
        reporter.note(
            f"Using {store.neighbors} neighbours, not {options.neighbors}: {store.path} keeps no "
            "more. build-kernels --neighbors sets that."
        )
    return min(options.neighbors or usual, store.neighbors)


def choose_kernels(
    store: Store, names: Sequence[str], preset: Preset, width: int
) -> tuple[Recipe, ...]:
    """All of the preset's, or those that `names` pick: a kernel, an array, or a whole stack."""
    if (preset, width) == (store.preset, store.neighbors):
        recipes = tuple(kernel.recipe for kernel in store.kernels)
    else:
        recipes = choose_recipes(store.rankings, preset, width)

    _require_names(store, recipes, names)
    return tuple(r for r in recipes if not names or set(_aliases(store, r)) & set(names))


def weights_by_hand(store: Store, recipes: Sequence[Recipe], given: Sequence[Weight]) -> Floats:
    """Each kernel's share. An array's weight, 1 unless it is given, is split among its kernels."""
    values = dict(given)
    _require_names(store, recipes, list(values))
    arrays = [store.rankings[recipe.ranking].source for recipe in recipes]
    named = ([values[a] for a in _aliases(store, recipe) if a in values] for recipe in recipes)
    weights = np.array([found[0] if found else 1 for found in named], float)
    if not weights.any():
        raise UsageError("--weights leaves no kernel any weight. Give one of them more than 0.")
    weights = weights / weights.max() / [arrays.count(array) for array in arrays]
    return np.asarray(weights / weights.sum())


def _aliases(store: Store, recipe: Recipe) -> tuple[str, ...]:
    """The names of a kernel, of its array and of the stack that holds the array."""
    source = store.rankings[recipe.ranking].source
    stack, _, layer = source.rpartition(".")
    return recipe.name, source, stack if layer.isdigit() else source


def _require_names(store: Store, recipes: Sequence[Recipe], names: Sequence[str]) -> None:
    for name in names:
        if not any(name in _aliases(store, recipe) for recipe in recipes):
            known = abridged([recipe.name for recipe in recipes], 24)
            raise UsageError(f"{store.path} has no kernel named {name!r}. It has {known}.")


def read_lists(store: Store, ranking: int, rows: slice = slice(None)) -> Neighbors:
    """A ranking's lists, with scores for values: the higher, the nearer."""
    lists = Neighbors(*store.ranking_arrays(ranking, rows))
    return lists.switch_sign(store.rankings[ranking].sign)


class KernelCache(Sequence[SparseKernel]):
    """Holds as many kernels as fit, and reads the others from a scratch file each time."""

    def __init__(self, store: Store, recipes: Sequence[Recipe], scratch: ScratchFile) -> None:
        self._store, self._recipes, self._scratch = store, recipes, scratch
        self._numbers = {kernel.recipe: number for number, kernel in enumerate(store.kernels)}
        self._arrays: list[tuple[Any, ...]] = []
        self.largest = kernel_memory(store.samples, max(map(self._most_entries, recipes)))

    @property
    def loading_memory(self) -> int:
        """Peak bytes of `load`, beyond the largest kernel and those that it holds."""
        samples, neighbors = self._store.samples, self._store.neighbors
        if all(recipe in self._numbers for recipe in self._recipes):
            return 4 * MIB
        return lists_memory(samples, neighbors, "float64") + 32 * samples + 8 * MIB

    def load(self, room: int) -> None:
        """Keep up to `room` bytes in memory. Kernels with one pattern share it."""
        self.drop()

        def keep(arrays: Sequence[Any]) -> tuple[Any, ...]:
            nonlocal room
            size = sum(array.nbytes for array in arrays)
            if size > room:
                return tuple(map(self._scratch.put, arrays))
            room -= size
            return tuple(arrays)

        for _, alike in groupby(self._recipes, lambda recipe: (recipe.ranking, recipe.width)):
            pieces = self._pieces(list(alike))
            pattern = keep(next(pieces))
            self._arrays += (pattern + values for values in map(keep, pieces))

    def drop(self) -> None:
        self._arrays = []

    def __len__(self) -> int:
        return len(self._recipes)

    def __getitem__(self, index: int) -> SparseKernel:  # type: ignore[override]
        return SparseKernel(*(array[:] for array in self._arrays[index]))

    def _pieces(self, recipes: list[Recipe]) -> Iterator[Sequence[Any]]:
        """The pattern of some kernels that share one, then the data and degrees of each."""
        store, first = self._store, recipes[0]
        if all(recipe in self._numbers for recipe in recipes):
            yield store.pattern_arrays(store.kernels[self._numbers[first]].pattern)
            yield from (store.kernel_arrays(self._numbers[recipe]) for recipe in recipes)
            return
        lists = read_lists(store, first.ranking)
        for recipe in recipes:
            kernel = make_kernel(recipe, store.rankings[recipe.ranking], lists)
            if recipe is first:
                yield kernel[:2]
            yield kernel[2:]

    def _most_entries(self, recipe: Recipe) -> int:
        wider = (
            kernel.entries
            for kernel in self._store.kernels
            if kernel.recipe.ranking == recipe.ranking and kernel.recipe.width >= recipe.width
        )
        return min([most_entries(self._store.samples, recipe.width), *wider])
