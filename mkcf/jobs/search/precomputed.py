"""The search among kernels or distances that are already on disk."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mkcf.catalog import Ranking
from mkcf.core.neighbors.kernel_scale import KernelScaling
from mkcf.core.neighbors.lists import NONE, Found, Neighbors
from mkcf.errors import InputError
from mkcf.io.sources.protocol import Input, Source
from mkcf.jobs.search import kernel_scale
from mkcf.jobs.search.base import Opener, Search, SearchContext, Tick
from mkcf.jobs.search.scans import Scan, SparseScan, SquareScan, TriangleScan
from mkcf.options import BuildOptions, KernelScale
from mkcf.types import Arrays

HUB_RANKS = 10  # Hubs are counted among each sample's nearest so many.
HUB_SHARE = 0.05  # There are hubs if this share of the samples fills half of those places.


def openers(matrices: Input, options: BuildOptions, _: object = None) -> list[Opener]:
    return [partial(PrecomputedSearch, scale=_scale_for(matrices, options))]


def least_memory(matrices: Input | Source, width: int, options: BuildOptions) -> int:
    matrices = matrices if isinstance(matrices, Input) else Input((), "kernel", matrices)
    if _scale_for(matrices, options) == "none":
        return _scan(matrices, width, []).least_memory()
    scanning = _scan(matrices, width, [KernelScaling(np.empty(0), np.empty(0))]).least_memory()
    return max(kernel_scale.measuring_memory(matrices), scanning + kernel_scale.memory(matrices))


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
    def __init__(self, matrices: Input, context: SearchContext, scale: KernelScale) -> None:
        self._matrices, self._reporter, self._kind = matrices, context.reporter, scale
        self._scales: list[KernelScaling] = []
        room = context.room
        if scale != "none":
            self.index = context.agree(partial(kernel_scale.measure, matrices, scale, context))
            self._scales = list(map(KernelScaling, self.index["offsets"], self.index["factors"]))
            room -= kernel_scale.memory(matrices)
        self._scan = _scan(matrices, context.width, self._scales)
        self.dtype, self.work = self._scan.dtype, self._scan.work
        self.threads = self._scan.fit_into(room, context.pool.threads)
        is_distance = matrices.role == "distance"
        self.rankings = tuple(
            Ranking(name, "distance" if is_distance else "similarity", kernel_scale=scale)
            for name in matrices.names
        )

    def run(self, part: int, tick: Tick) -> Iterator[tuple[int, Found]]:
        return self._scan.run(part, tick)

    def close(self) -> None:
        self._scan.close()

    def fitted(self, layer: int) -> Arrays:
        if not self._scales:
            return {}
        order = self._matrices.order
        rows = slice(None) if order is None else np.argsort(order)
        return {name: values[rows] for name, values in self._scales[layer]._asdict().items()}

    def finish(self, layer: int, lists: Neighbors) -> tuple[Ranking, Neighbors]:
        ranking = self.rankings[layer]
        if ranking.measure == "similarity" and _is_negative(lists):
            ranking = replace(ranking, zero_is_unrelated=False)
        is_related = (lists.scores[:, 0] > 0) | (ranking.sign < 0) | (not ranking.zero_is_unrelated)
        if not self._matrices.source.is_sparse:  # In a graph without weights, all edges tie.
            self._warn_of_ties(ranking, lists, is_related)
        if ranking.measure == "similarity" and self._kind == "none":
            self._warn_of_hubs(ranking, lists)
        return ranking, lists

    def _warn_of_ties(self, ranking: Ranking, lists: Neighbors, is_related: np.ndarray) -> None:
        samples, width = lists.indices.shape
        is_tied = (lists.scores[:, 0] == lists.scores[:, -1]) & (lists.indices[:, -1] != NONE)
        if width > 1 and (tied := np.count_nonzero(is_tied & is_related)):
            self._reporter.warn(
                f"{ranking.source}: {tied} of {samples} samples have the same value for all of "
                f"their {width} nearest, so the order of the rows chose their neighbours. "
                "They are duplicates, or the matrix is constant there."
            )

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
                self._reporter.warn(
                    f"{ranking.source} has hubs: one sample is among the {HUB_RANKS} nearest of "
                    f"{counts[-1]} of the {samples}, which blurs clusters. "
                    f"Try --kernel-scale {'centered' if is_unit else 'unit'}."
                )


def _is_negative(lists: Neighbors) -> bool:
    """Whether even near samples lie below zero, as in negated distances, so zero means nothing."""
    nearest, last = lists.scores[:, 0], lists.scores[:, -1]
    is_full = lists.indices[:, -1] != NONE
    return bool(
        ((nearest < 0) & np.isfinite(nearest) | (nearest == 0) & (last < 0) & is_full).any()
    )
