"""Choosing, fitting and applying a view's `--scale`."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.features.statistics import Statistics
from mkcf.options import BuildOptions, Metric, Scale
from mkcf.presets import PRESETS
from mkcf.types import Block, Floats

WIDE, WIDE_IF_CENTERED = 100, 20  # columns, from which angles serve better than distances


@dataclass(frozen=True)
class Scaling:
    """One `--scale`, fitted: `shift` and `factor` per column, or the mean `library` size."""

    scale: Scale
    arrays: dict[str, Floats] = field(default_factory=dict)

    def apply(self, block: Block) -> Block:
        """The scaled rows, as a new float64 block. Sparse rows are never shifted."""
        if isinstance(block, csr_array):
            block = _with_values(block, block.data.astype(np.float64))
            values = block.data
        else:
            block = values = block.astype(np.float64)
        if "shift" in self.arrays and not isinstance(block, csr_array):
            values -= self.arrays["shift"]
        if (factor := self.arrays.get("factor")) is not None:
            values *= factor[block.indices] if isinstance(block, csr_array) else factor
        if self.scale == "counts":
            _divide_rows(block, block.sum(axis=1) / self.arrays["library"])
            np.log1p(values, out=values)
        if self.scale == "sqrt":
            roots = np.abs(values)
            np.copysign(np.sqrt(roots, out=roots), values, out=values)
        if self.scale in ("unit", "tfidf"):
            normalize_rows(block)
        return block


def choose_scaling(statistics: Statistics, options: BuildOptions) -> tuple[Scale, Metric]:
    """The scale and metric: the user's where given, otherwise by the rule in docs/defaults.md."""
    if fixed := PRESETS[options.preset].scaling:
        return options.scale or fixed[0], options.metric or fixed[1]
    scale, metric = _suited(statistics)
    if options.scale:
        wide = WIDE_IF_CENTERED if options.scale == "standard" else WIDE
        metric = "cosine" if len(statistics.mean) >= wide else "euclidean"
    if options.metric == "cosine" and scale == "minmax":
        scale = "none"
    return options.scale or scale, options.metric or metric


def _suited(statistics: Statistics) -> tuple[Scale, Metric]:
    wide, uneven = len(statistics.mean) >= WIDE, statistics.uneven
    if wide and statistics.low.min() >= 0 and statistics.density < (0.5 if uneven else 0.1):
        return "sqrt", "cosine"  # counts of words or molecules
    if uneven:
        return "minmax", "euclidean"
    if not wide and statistics.skewed:
        return "sqrt", "euclidean"  # histograms, or the counts of a few markers
    return "none", "cosine" if wide else "euclidean"


def fit_scaling(scale: Scale, statistics: Statistics, sparse: bool) -> Scaling:
    low, high = statistics.low, statistics.high
    match scale:
        case "standard":
            arrays = {"shift": statistics.mean, "factor": _reciprocal(statistics.deviation)}
        case "minmax":
            arrays = {"shift": low, "factor": _reciprocal(high - low)}
        case "tfidf":
            arrays = {"factor": 1 + np.log((1 + statistics.samples) / (1 + statistics.nonzero))}
        case "counts":
            arrays = {"library": np.array([statistics.mean.sum() or 1])}
        case _:
            arrays = {}
    if sparse:
        arrays.pop("shift", None)
    return Scaling(scale, arrays)


def normalize_rows(block: Block) -> NDArray[np.bool_]:
    """Scale float64 rows to unit length, in place. Returns which rows are zero."""
    lengths = np.sqrt(squared_lengths(block))
    _divide_rows(block, lengths)
    return np.asarray(lengths == 0)


def squared_lengths(block: Block) -> Floats:
    if isinstance(block, csr_array):
        return np.asarray(_with_values(block, np.square(block.data)).sum(axis=1))
    return np.asarray(np.einsum("ij,ij->i", block, block))


def _with_values(block: csr_array, values: Floats) -> csr_array:
    """Other values in the same places. Unlike SciPy's methods, this never copies the indices."""
    return csr_array((values, block.indices, block.indptr), block.shape)


def _divide_rows(block: Block, divisors: Floats) -> None:
    if isinstance(block, csr_array):
        block.data *= np.repeat(_reciprocal(divisors), np.diff(block.indptr))
    else:
        block *= _reciprocal(divisors)[:, None]


def _reciprocal(values: Floats) -> Floats:
    return 1 / np.where(values > 0, values, np.inf)
