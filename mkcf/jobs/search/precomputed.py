"""The search among kernels or distances that are already on disk."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from mkcf.catalog import Links, Measure, Ranking
from mkcf.core.neighbors.forest import best_links
from mkcf.core.neighbors.kernel_scale import KernelScaling
from mkcf.core.neighbors.lists import NONE, Found, Neighbors, lists_memory
from mkcf.core.neighbors.precomputed import Worst, mark_constant_rows, score_dtype
from mkcf.errors import InputError
from mkcf.io.sources.protocol import Input
from mkcf.jobs.search import kernel_scale
from mkcf.jobs.search.base import Finds, Finished, Outcome, Search, SearchContext, Tick
from mkcf.jobs.search.scans import Scan, SparseScan, SquareScan, TriangleScan
from mkcf.options import BuildOptions, KernelScale
from mkcf.presets import PRESETS
from mkcf.spans import spans
from mkcf.types import Arrays, Mask

WIDEST_LIST = 256  # of a sparse input whose edges tie,
WIDE_LIST_ENTRIES = 2**21  # as far as all its lists together stay within so many entries
LEAST_TIES = 8  # A shorter list of ties cannot show that its row is constant.
FINISHING_BYTES = 64  # for each sample, beside the lists: the forest, and its links being sorted
HUB_RANKS = 10  # Hubs are counted among each sample's nearest so many.
HUB_SHARE = 0.05  # There are hubs if this share of the samples fills half of those places.


def least_memory(matrices: Input, width: int, options: BuildOptions) -> int:
    """The least room for the search. Its lists then stay in memory while they are written."""
    width, scale = _list_width(matrices, width, options), _scale_for(matrices, options)
    samples, dtype = matrices.source.shape[-1], score_dtype(matrices.source.dtype)
    finishing = lists_memory(samples, width, dtype) + FINISHING_BYTES * samples
    if scale == "none":
        return max(_scan(matrices, width, []).least_memory(), finishing)
    scanning = _scan(matrices, width, [KernelScaling(np.empty(0), np.empty(0))]).least_memory()
    scaled = max(scanning, finishing) + kernel_scale.memory(matrices)
    return max(kernel_scale.measuring_memory(matrices), scaled)


def held_memory(matrices: Input, width: int, options: BuildOptions) -> int:
    """What stays in memory while a ranking is written."""
    samples, dtype = matrices.source.shape[-1], score_dtype(matrices.source.dtype)
    return lists_memory(samples, _list_width(matrices, width, options), dtype)


def _list_width(matrices: Input, width: int, options: BuildOptions) -> int:
    """A sparse input gets room for twice its mean degree, in case many of its edges tie."""
    source = matrices.source
    if not source.is_sparse or options.neighbors or PRESETS[options.preset].published_kernels:
        return width
    samples = source.shape[-1]
    degree = source.stored * (2 if matrices.half else 1) // samples
    return max(width, min(2 * degree, WIDEST_LIST, WIDE_LIST_ENTRIES // samples, samples - 1))


def entries_read(matrices: Input) -> int:
    source = matrices.source
    return source.stored // 2 if matrices.half and not source.is_sparse else source.stored


def slow_build_advice(inputs: list[Input]) -> list[str]:
    """Notes for a build that will take long."""
    if any(one.role != "features" and not (one.half or one.source.is_sparse) for one in inputs):
        return ["If the matrices are symmetric, --layout upper reads only half of each"]
    return []


def idle_options(searched: list[Input], options: BuildOptions) -> list[str]:
    """A warning for each option that does nothing to the inputs that are searched."""
    roles, warnings = {one.role for one in searched}, []
    if "features" not in roles:
        given = {"--scale": options.scale, "--metric": options.metric}
        given["--search approx"] = options.search == "approx" or None  # type: ignore[assignment]
        warnings += [
            f"{flag} has no effect: it is for features, and only kernels or distances are searched."
            + " To rescale a kernel, use --kernel-scale."
            * (flag == "--scale" and "kernel" in roles)
            for flag, value in given.items()
            if value
        ]
    if "kernel" not in roles and options.kernel_scale not in (None, "none"):
        warnings.append("--kernel-scale has no effect: no input is a kernel.")
    return warnings


def _scale_for(matrices: Input, options: BuildOptions) -> KernelScale:
    scale = (options.kernel_scale or "none") if matrices.role == "kernel" else "none"
    if scale == "centered" and matrices.source.is_sparse:
        raise InputError(
            f"--kernel-scale centered needs a value for every pair, but {matrices.source.origin} "
            "lists only some. Use --kernel-scale unit or none."
        )
    return scale


def _scan(matrices: Input, width: int, scales: list[KernelScaling]) -> Scan:
    source = matrices.source
    if source.is_sparse:
        return SparseScan(matrices, source, width, scales[0] if scales else None)
    if scales:
        source = kernel_scale.ScaledKernels(source, scales)
    return (TriangleScan if matrices.half else SquareScan)(matrices, source, width)


class PrecomputedSearch(Search):
    def __init__(self, matrices: Input, context: SearchContext, options: BuildOptions) -> None:
        self._matrices, self._context = matrices, context
        self._kind = _scale_for(matrices, options)
        self._scales: list[KernelScaling] = []
        room = context.room
        if self._kind != "none":
            self.index = context.agree(partial(kernel_scale.measure, matrices, self._kind, context))
            self._scales = list(map(KernelScaling, self.index["offsets"], self.index["factors"]))
            room -= kernel_scale.memory(matrices)
        self._width = _list_width(matrices, context.width, options)
        self._scan = _scan(matrices, self._width, self._scales)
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
        return Outcome(ranking, lists.take, links, related, self._fitted(layer), held)

    def _fitted(self, layer: int) -> Arrays:
        if not self._scales:
            return {}
        order = self._matrices.order
        rows = slice(None) if order is None else np.argsort(order)
        return {name: values[rows] for name, values in self._scales[layer]._asdict().items()}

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
