"""The last step of a build: one ranking's lists, and the kernels made from them, into the store."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from numpy.typing import DTypeLike

from mkcf.catalog import Ranking, Recipe
from mkcf.core.kernels.sparse import (
    Pattern,
    SparseKernel,
    kernel_memory,
    most_entries,
    symmetric_pattern,
)
from mkcf.core.kernels.weighting import choose_recipes, make_kernel
from mkcf.core.neighbors.lists import NONE, Neighbors, lists_memory
from mkcf.core.parallel import Pool
from mkcf.io.store.store import StoreWriter
from mkcf.memory import MIB
from mkcf.presets import Preset
from mkcf.types import Arrays, Indices

WRITING = 10 * MIB  # chunks being compressed, and a block of weights


def least_memory(samples: int, width: int, dtype: DTypeLike) -> int:
    return lists_memory(samples, width, dtype) + _thread_memory(samples, width)


def among_all(lists: Neighbors, members: Indices, samples: int) -> Neighbors:
    """The lists of a view's members, renumbered among all samples. The others' lists are empty."""
    whole = Neighbors.empty(samples, lists.indices.shape[1], lists.scores.dtype)
    whole.scores[members], whole.diagonal[members] = lists.scores, lists.diagonal
    for rank, neighbors in enumerate(lists.indices.T):
        whole.indices[members, rank] = np.where(neighbors == NONE, NONE, members[neighbors])
    return whole


def write_ranking(
    writer: StoreWriter,
    ranking: Ranking,
    lists: Neighbors,
    fitted: Arrays,
    preset: Preset,
    pool: Pool,
    room: int,
) -> None:
    indices, values, diagonal = lists.switch_sign(ranking.sign)
    writer.add_ranking(ranking, fitted, indices=indices, values=values, diagonal=diagonal)
    lists.switch_sign(ranking.sign)
    samples, width = indices.shape

    def orders() -> Iterator[tuple[Recipe, Pattern, bool]]:
        """Each recipe with its pattern, and whether it is the first to use that."""
        for size, alike in groupby(choose_recipes([ranking], preset, width), lambda r: r.width):
            pattern = symmetric_pattern(indices, size)
            yield from ((recipe, pattern, not place) for place, recipe in enumerate(alike))
            del pattern

    def make(order: tuple[Recipe, Pattern, bool]) -> tuple[Recipe, SparseKernel, bool]:
        recipe, pattern, first = order
        return recipe, make_kernel(recipe, ranking, lists, pattern), first

    spare = max(0, room - least_memory(samples, width, values.dtype))
    threads = min(pool.threads, 1 + spare // _thread_memory(samples, width))
    for recipe, kernel, first in pool.map(make, orders(), threads):
        if first:
            writer.add_pattern(kernel.indptr, kernel.indices)
        writer.add_kernel(recipe, kernel.data, kernel.degree)
        del kernel


def _thread_memory(samples: int, width: int) -> int:
    return kernel_memory(samples, most_entries(samples, width)) + 32 * samples + WRITING
