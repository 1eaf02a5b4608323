"""The last step of a build: one ranking's lists, and the kernels made from them, into the store."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mkcf.catalog import Links, Ranking, Recipe
from mkcf.core import kernels
from mkcf.core.neighbors.lists import NONE, Found, Neighbors
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchFile
from mkcf.io.store.store import StoredKernel, StoreWriter
from mkcf.jobs.search import on_disk
from mkcf.jobs.search.base import Outcome
from mkcf.jobs.search.on_disk import BLOCK_BYTES, ENTRY_BYTES, LEAST_ENTRIES, ListReader, Shelves
from mkcf.memory import MIB
from mkcf.presets import Preset
from mkcf.spans import among, spans
from mkcf.types import Indices

WRITING = 10 * MIB  # chunks being filled and compressed
SAMPLE_BYTES = 8 + BLOCK_BYTES  # on each thread: the degrees of a kernel, and a block of it
HUB_BYTES = 24  # for each sample that lists one hub, as a block cannot be less than a row


def least_memory(samples: int) -> int:
    return HUB_BYTES * samples + _thread_memory(samples)


def _thread_memory(samples: int) -> int:
    return SAMPLE_BYTES * samples + ENTRY_BYTES * LEAST_ENTRIES + WRITING


def among_all(outcome: Outcome, members: Indices) -> Outcome:
    """What was found among a view's members, renumbered. The other samples' lists are empty."""

    def read(rows: slice) -> Neighbors:
        present = among(members, rows)
        own, places = outcome.read(present), members[present] - rows.start
        lists = Neighbors.empty(rows.stop - rows.start, own.indices.shape[1], own.scores.dtype)
        lists.indices[places] = np.where(own.indices == NONE, NONE, members[own.indices])
        lists.scores[places] = own.scores
        lists.diagonal[places] = own.diagonal
        return lists

    links = outcome.links
    if links is not None:
        links = Links(members[links.first], members[links.second], links.values)
    return replace(outcome, read=read, links=links)


def write_links(writer: StoreWriter, outcome: Outcome) -> Outcome:
    """Returns the outcome without its links, which frees their memory."""
    links, related = outcome.links, outcome.related
    if links is not None:
        values = links.values if outcome.ranking.sign > 0 else 0 - links.values  # never -0
        related = np.ones(len(values), bool) if related is None else related
        writer.add_links(links._replace(values=values), related)
    return replace(outcome, links=None, related=None)


def write_ranking(
    writer: StoreWriter, outcome: Outcome, preset: Preset, width: int, pool: Pool, room: int
) -> None:
    samples, ranking = writer.samples, outcome.ranking
    room -= outcome.held + HUB_BYTES * samples
    threads = max(1, min(pool.threads, room // _thread_memory(samples)))
    entries = on_disk.block_entries(room // threads - SAMPLE_BYTES * samples - WRITING, samples)
    blocks = _even_blocks(outcome.read, samples, entries)
    number = len(writer.rankings)
    recipes = [replace(r, ranking=number) for r in kernels.choose_recipes([ranking], preset, width)]
    first_kernel = len(writer.kernels)
    first_pattern = 1 + max((kernel.pattern for kernel in writer.kernels), default=-1)
    widths = [recipe.width for recipe in recipes]  # Kernels of one width share a pattern.
    list_width = outcome.read(blocks[0]).indices.shape[1]
    stored: dict[Recipe, StoredKernel] = {}

    def write_lists() -> None:
        lists = (outcome.read(rows).with_sign(ranking.sign) for rows in blocks)
        writer.add_ranking(ranking, outcome.fitted, lists)

    def write_kernel(place: int) -> None:
        recipe = recipes[place]
        pattern = first_pattern + sorted(set(widths)).index(recipe.width)
        most = kernels.most_entries(samples, list_width)
        with ScratchFile(writer.path) as scratch:
            pieces = _kernel_blocks(recipe, ranking, outcome.read, blocks, scratch)
            if widths.index(recipe.width) == place:
                pieces = writer.copy_pattern(pattern, pieces, most)
            count, linked = writer.put_kernel(first_kernel + place, pieces, most)
        stored[recipe] = StoredKernel(recipe, pattern, count, writer.sizes[ranking.source] - linked)

    # The widest kernels take longest, so they go first.
    tasks = [*reversed(range(len(recipes))), None]
    pool.run(lambda place: write_lists() if place is None else write_kernel(place), tasks, threads)
    writer.kernels += [stored[recipe] for recipe in recipes]


def _even_blocks(read: ListReader, samples: int, entries: int) -> list[slice]:
    """Blocks of rows in which any kernel of these lists has about so many entries at most.

    A hub is in many lists, so its row of a kernel is long.
    """
    width = read(slice(0, 1)).indices.shape[1]
    lengths = np.full(samples + 1, width + 1, np.int64)  # The last is for NONE.
    for rows in spans(samples, max(1, entries // width)):
        np.add.at(lengths, read(rows).indices.ravel(), 1)
    ends = np.cumsum(lengths, out=lengths)[:-1]
    cuts = np.searchsorted(ends, np.arange(entries, ends[-1], entries))
    return [slice(*ends) for ends in pairwise(sorted({0, *cuts.tolist(), samples}))]


def _kernel_blocks(
    recipe: Recipe, ranking: Ranking, read: ListReader, blocks: list[slice], file: ScratchFile
) -> Iterator[kernels.SparseKernel]:
    """A recipe's kernel, one of `_even_blocks` at a time. It holds 8 bytes for each sample."""
    degree, shelves, leaving = np.zeros(blocks[-1].stop), Shelves(file, blocks, np.float32), []
    for rows in blocks:
        edges = kernels.half_edges(recipe, ranking, read(rows), rows.start)
        kernels.add_degrees(edges, degree)
        shelves.put(edges, edges.columns)
        leaving.append([file.put(array) for array in edges])
    for number, rows in enumerate(blocks):
        edges = Found(*(array[:] for array in leaving[number]))
        yield kernels.kernel_rows(
            edges, Found.join([*shelves.pieces(number)]), rows.start, rows.stop, degree
        )
