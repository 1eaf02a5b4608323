"""The search among kernels or distances that are already on disk, and their --kernel-scale."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.catalog import Links, Measure, Ranking
from mkcf.core.neighbors.forest import best_links
from mkcf.core.neighbors.lists import NONE, Found, Neighbors, lists_memory
from mkcf.core.neighbors.precomputed import KernelScaling, Worst, mark_constant_rows
from mkcf.errors import InputError
from mkcf.io.sources.protocol import DenseSource, Half, Input
from mkcf.io.sources.row_blocks import SPARSE_ENTRIES
from mkcf.jobs.search import scans
from mkcf.jobs.search.base import Finds, Finished, Outcome, Search, SearchContext, Tick
from mkcf.jobs.search.scans import Box, DenseScan, Scan, SparseScan
from mkcf.options import BuildOptions, KernelScale
from mkcf.presets import PRESETS
from mkcf.spans import spans
from mkcf.types import Arrays, Floats, Mask

WIDEST_LIST = 256  # of a sparse input whose edges tie,
WIDE_LIST_ENTRIES = 2**21  # as far as all its lists together stay within so many entries
LEAST_TIES = 8  # A shorter list of ties cannot show that its row is constant.
FINISHING_BYTES = 64  # for each sample, beside the lists: the forest, and its links being sorted
HUB_RANKS = 10  # Hubs are counted among each sample's nearest so many.
HUB_SHARE = 0.05  # There are hubs if this share of the samples fills half of those places.
TILE_ENTRIES = 2**18  # fixed, so that no sum depends on the budget
DIAGONAL_SIDE = 64  # the least side of a tile that is read for its diagonal


def least_memory(matrices: Input, width: int, options: BuildOptions, writing: int) -> int:
    """The least room for the search, and for `writing` bytes beside its lists afterwards."""
    source, width = matrices.source, _list_width(matrices, width, options)
    is_scaled = _scale_for(matrices, options) != "none"
    scan, samples = _scan(matrices, width, is_scaled), source.shape[-1]
    lists = lists_memory(samples, width, scan.dtype)
    searching = max(scan.least_memory(), lists + FINISHING_BYTES * samples)
    if is_scaled:
        scales = _scales_memory(matrices)
        measuring = source.read_cost(SPARSE_ENTRIES) if source.is_sparse else _thread_memory(source)
        searching = max(searching + scales, measuring + 4 * scales)
    return max(searching, lists + writing)


def _list_width(matrices: Input, width: int, options: BuildOptions) -> int:
    """A sparse input gets room for twice its mean degree, in case many of its edges tie."""
    source = matrices.source
    if not source.is_sparse or options.neighbors or PRESETS[options.preset].published_kernels:
        return width
    samples = source.shape[-1]
    degree = source.stored * (2 if matrices.half else 1) // samples
    return max(width, min(2 * degree, WIDEST_LIST, WIDE_LIST_ENTRIES // samples, samples - 1))


def _scale_for(matrices: Input, options: BuildOptions) -> KernelScale:
    scale = (options.kernel_scale or "none") if matrices.role == "kernel" else "none"
    if scale == "centered" and matrices.source.is_sparse:
        raise InputError(
            f"--kernel-scale centered needs a value for every pair, but {matrices.source.origin} "
            "lists only some. Use --kernel-scale unit or none."
        )
    return scale


def _scan(matrices: Input, width: int, is_scaled: bool) -> Scan:
    if matrices.source.is_sparse:
        return SparseScan(matrices, matrices.source, width, is_scaled)
    return DenseScan(matrices, matrices.source, width, is_scaled)


class PrecomputedSearch(Search):
    def __init__(self, matrices: Input, context: SearchContext, options: BuildOptions) -> None:
        self._matrices, self._context = matrices, context
        self._kind = _scale_for(matrices, options)
        self._width = _list_width(matrices, context.width, options)
        self._scan = _scan(matrices, self._width, self._kind != "none")
        room = context.room
        if self._kind != "none":
            self.index = index = context.agree(partial(_measure, matrices, self._kind, context))
            self._scan.scales = list(map(KernelScaling, index["offsets"], index["factors"]))
            room -= _scales_memory(matrices)
        self._drops_unrelated = not PRESETS[options.preset].published_kernels
        self.layers, self.work = len(matrices.names), self._scan.work
        self.threads = self._scan.fit_into(room, context.pool.threads)

    def run(self, part: int, tick: Tick) -> Finds:
        return self._scan.run(part, tick)

    def close(self) -> None:
        self._scan.close()

    def finish(self, layer: int, finished: Finished) -> Outcome:
        samples, dtype = self._matrices.source.shape[-1], self._scan.dtype
        links = best_links(samples, dtype, finished(Links))
        lists, worst = Neighbors.empty(samples, self._width, dtype), Worst.empty(dtype)
        for found in finished(Found):
            lists.merge(found)
        for tally in finished(Worst):
            worst.add(tally)
        measure: Measure = "distance" if self._matrices.role == "distance" else "similarity"
        ranking = Ranking(self._matrices.names[layer], measure, kernel_scale=self._kind)
        if measure == "similarity" and _is_negative(lists):
            ranking = replace(ranking, zero_is_unrelated=False)
        related = None
        if self._drops_unrelated and len(links.values):
            ranking, related = self._drop_unrelated(ranking, lists, links, worst)
        held = sum(array.nbytes for array in lists)
        lists = _trimmed(lists, self._context.width)
        if measure == "similarity" and self._kind == "none":
            self._warn_of_hubs(ranking, lists)
        order = self._matrices.order
        rows = slice(None) if order is None else np.argsort(order)
        fitted = {name: values[layer][rows] for name, values in self.index.items()}
        return Outcome(ranking, lists.take, links, related, fitted, held)

    def _drop_unrelated(
        self, ranking: Ranking, lists: Neighbors, links: Links, worst: Worst
    ) -> tuple[Ranking, Mask]:
        """Take out of the lists what says nothing, and find the links that do say something.

        The worst value says nothing if most pairs have it, unless there is no other. Nor does a
        sample that is equally near to all the others, unless it is as near as any two samples are.
        """
        samples, best = len(lists.indices), links.values[0]
        is_constant_matrix = bool(best == worst.score[0])
        nearest = lists.scores[:, 0]
        is_blank = (nearest == lists.scores[:, -1]) & (lists.indices[:, -1] != NONE)
        if is_constant_matrix:  # In a graph without weights, all edges tie.
            is_whole = worst.pairs[0] == math.comb(samples, 2) and samples > 2
            is_blank &= is_whole and not self._matrices.source.is_sparse
        else:
            is_blank &= (nearest < best) & (self._width >= min(LEAST_TIES, samples - 1))
            mark_constant_rows(lists, is_blank)
        related = ~(is_blank[links.first] | is_blank[links.second])
        unrelated = -np.inf
        if not is_constant_matrix and 2 * worst.pairs[0] > math.comb(samples, 2):
            unrelated = worst.score[0]
            ranking = replace(ranking, unrelated=float(ranking.sign * unrelated) + 0.0)
            related &= links.values != unrelated
        blank = np.count_nonzero(is_blank & (nearest != unrelated))
        if blank:
            self._context.reporter.warn(
                f"{ranking.source}: {blank} of {samples} samples have the same value with all the "
                "others, so they get no neighbours, and will be in no cluster."
            )
        for rows in spans(samples, max(1, 2**16 // self._width)):
            block = lists.take(rows)
            says_nothing = is_blank[block.indices] | is_blank[rows, None]
            block.drop((block.indices != NONE) & (says_nothing | (block.scores == unrelated)))
        return ranking, related

    def _warn_of_hubs(self, ranking: Ranking, lists: Neighbors) -> None:
        """After Radovanovic, Nanopoulos and Ivanovic, "Hubs in Space"."""
        samples, lengths = len(lists.indices), lists.diagonal
        popular = int(HUB_SHARE * samples)
        if 2 * popular < HUB_RANKS or np.median(lengths) <= 0:  # too few to tell; nothing to scale
            return
        counts = np.zeros(samples, np.int64)
        for rank in range(min(HUB_RANKS, lists.indices.shape[1])):
            is_strict = lists.scores[:, rank] > np.maximum(lists.scores[:, -1], 0)  # not by a tie
            counts += np.bincount(lists.indices[is_strict, rank], minlength=samples)
        counts.sort()
        if 2 * counts[-popular:].sum() > HUB_RANKS * samples:
            is_unit = lengths.max() < 1.1 * np.median(lengths)
            if not (is_unit and self._matrices.source.is_sparse):
                self._context.reporter.warn(
                    f"{ranking.source} has hubs: one sample is among the {HUB_RANKS} nearest of "
                    f"{counts[-1]} of the {samples}, which blurs clusters. "
                    f"Try --kernel-scale {'centered' if is_unit else 'unit'}."
                )


def _trimmed(lists: Neighbors, width: int) -> Neighbors:
    """The first `width` of each list, and those that tie with the last of them."""
    needed = width
    for rank in range(width, lists.indices.shape[1]):
        is_lower = lists.scores[:, rank] < lists.scores[:, width - 1]
        lists.indices[is_lower, rank] = NONE
        lists.scores[is_lower, rank] = -np.inf
        needed += bool((lists.indices[:, rank] != NONE).any())
    return Neighbors(lists.indices[:, :needed], lists.scores[:, :needed], lists.diagonal)


def _is_negative(lists: Neighbors) -> bool:
    """Whether even near samples lie below zero, as in negated distances, so zero means nothing."""
    nearest, last = lists.scores[:, 0], lists.scores[:, -1]
    is_full = lists.indices[:, -1] != NONE
    return bool(
        ((nearest < 0) & np.isfinite(nearest) | (nearest == 0) & (last < 0) & is_full).any()
    )


def _scales_memory(kernels: Input) -> int:
    """What stays in memory: an offset and a factor for each sample of each layer."""
    return 16 * kernels.source.layers * kernels.source.shape[-1]


def _measure(kernels: Input, kind: KernelScale, context: SearchContext) -> Arrays:
    """The `offsets` and `factors` of each layer. Only centring reads more than the diagonal."""
    source = kernels.source
    diagonals = np.zeros((source.layers, source.shape[-1]))
    means: Any = [None] * source.layers
    with context.reporter.stage(f"Measuring {source.origin}"):
        if source.is_sparse:
            for rows, columns, values in source.pairs(SPARSE_ENTRIES):
                np.fmax.at(diagonals[0], rows[rows == columns], values[rows == columns])
        elif kind == "centered":
            means = _row_means(source, kernels.half, diagonals, context)
        else:
            for box in _diagonal_tiles(source):
                _copy_diagonal(source.read(*box), box, diagonals)
    diagonals[~np.isfinite(diagonals)] = 0
    scales = list(map(KernelScaling.fit, diagonals, means))
    for name, scale in zip(kernels.names, scales, strict=True):
        lacking = np.count_nonzero(scale.factors == 0)
        if 2 * lacking > len(scale.factors):
            raise InputError(
                f"--kernel-scale {kind} needs each sample's similarity to itself, but the diagonal "
                f"of {source.origin} ({name}) is absent or too small for {lacking} of "
                f"{len(scale.factors)} samples. Use --kernel-scale none."
            )
    return dict(zip(KernelScaling._fields, map(np.stack, zip(*scales, strict=True)), strict=True))


def _diagonal_tiles(source: DenseSource) -> Iterator[Box]:
    depth, height, width = scans.chunk_shape(source)
    side = min(height, width) * max(1, DIAGONAL_SIDE // min(height, width))
    for layers in spans(source.layers, depth):
        yield from (Box(layers, span, span) for span in spans(source.shape[1], side))


def _copy_diagonal(tile: NDArray[Any], box: Box, diagonals: Floats) -> None:
    own = tile.diagonal(box.rows.start - box.columns.start, 1, 2)
    first = max(box.rows.start, box.columns.start)
    diagonals[box.layers, first : first + own.shape[1]] = own


def _row_means(
    source: DenseSource, half: Half | None, diagonals: Floats, context: SearchContext
) -> Floats:
    """The mean of each row's finite entries. The same pass fills in `diagonals`."""
    totals = np.zeros((2, *source.shape[:2]))

    def add_up(box: Box) -> tuple[Box, Floats, Floats]:
        tile = source.read(*box)
        _copy_diagonal(tile, box, diagonals)
        return box, *_sums_and_counts(tile, box, half)

    spare = context.room - 4 * totals.nbytes
    threads = max(1, min(context.pool.threads, spare // _thread_memory(source)))
    tiles = scans.cut(scans.whole(source), _tile(source), half)
    for box, of_rows, of_columns in context.pool.map(add_up, tiles, threads):
        totals[:, box.layers, box.rows] += of_rows
        totals[:, box.layers, box.columns] += of_columns
    sums, counts = totals
    return sums / np.maximum(counts, 1)


def _sums_and_counts(tile: NDArray[Any], box: Box, half: Half | None) -> tuple[Floats, Floats]:
    """What a tile adds to its rows and, if it is part of a triangle, to its columns."""
    layers, height, width = tile.shape
    of_rows, of_columns = np.zeros((2, layers, height)), np.zeros((2, layers, width))
    rows, columns = np.ogrid[box.rows, box.columns]
    for layer, matrix in enumerate(tile):
        for strip in scans.strips(matrix):
            values, counted = matrix[strip].astype(np.float64), np.isfinite(matrix[strip])
            if half:
                counted &= rows[strip] <= columns if half == "upper" else rows[strip] >= columns
            of_rows[:, layer, strip] = values.sum(axis=1, where=counted), counted.sum(axis=1)
            if half:
                counted &= rows[strip] != columns
                of_columns[:, layer] += values.sum(axis=0, where=counted), counted.sum(axis=0)
    return of_rows, of_columns


def _tile(source: DenseSource) -> scans.Shape:
    return scans.tile_shape(source, source.shape, lambda shape: math.prod(shape) <= TILE_ENTRIES)


def _thread_memory(source: DenseSource) -> int:
    depth, height, width = tile = _tile(source)
    sums = 16 * depth * (height + width)
    entries = max(math.prod(tile), depth * DIAGONAL_SIDE**2)
    return source.read_cost(entries) + scans.strip_memory(source) + sums
