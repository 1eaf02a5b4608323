"""A view's scale: the statistics of its columns, the rule that chooses by them, and the arithmetic.

docs/features.md gives the rule as a table, and the data on which it was chosen.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.blocks import (
    SparseRows,
    divide_rows,
    normalize_rows,
    ratio,
    squared_lengths,
    values_of,
    with_values,
)
from mkcf.core.jit import compiled
from mkcf.options import BuildOptions, Metric, Scale
from mkcf.presets import PRESETS
from mkcf.result import dense
from mkcf.types import Block, Floats, Indices, Mask, Reals

AnyScale: TypeAlias = Scale | Literal["balanced", "log_counts"]  # only the rule chooses those two

COLUMN_BYTES = 40  # of a tally, which then become the statistics
WIDE, WIDE_IF_CENTERED = 100, 20  # columns, from which angles serve better than distances
UNEVEN = 10  # the ratio of two columns' sizes beyond which they are taken to have different units
COMMON_CEILING = 0.005  # the share of nonzero values at the maximum, beyond which it is a ceiling
WILD = 5  # a value is wild if it lies this many spans of a column's middle 95% beyond that middle
VALLEY = 6  # values lie so many times thinner in a valley than at a peak on either side
LONG_TAIL = 2.5  # the ratio of a column's spread to its small values, from which it is compressed
DEEP = 4000  # nonzero counts in a row, from which their logarithm serves better than their root
DEPTH = 10_000  # the total to which `log_counts` brings each row
SEARCHED_COLUMNS = 1000  # the most that are searched for valleys and long tails


class Statistics:
    """Of each column, zeros included."""

    def __init__(self, tally: "Tally", samples: int) -> None:
        """Takes over the tally's arrays, and counts the zeros in."""
        self.samples = samples
        self.nonzero, self.mean, self.squared_deviations, self.low, self.high = tally
        with np.errstate(over="ignore", invalid="ignore"):
            share = self.nonzero / samples
            between = samples * share
            between *= np.subtract(1, share, out=share)
            between *= self.mean
            between *= self.mean
            self.squared_deviations += between
            self.mean *= np.divide(self.nonzero, samples, out=share)
        np.minimum(self.low, 0, out=self.low, where=self.nonzero < samples)
        np.maximum(self.high, 0, out=self.high, where=self.nonzero < samples)

    @property
    def varying(self) -> Mask:
        return self.high > self.low

    @property
    def deviation(self) -> Floats:
        return np.where(self.varying, np.sqrt(self.squared_deviations / self.samples), 0)

    @property
    def density(self) -> float:
        return float(self.nonzero.mean() / self.samples)

    @property
    def flags(self) -> Mask:
        """The columns that hold nothing but 0 and one other value, their highest."""
        total = self.mean * self.samples
        are_all_highest = total >= (1 - 1e-9) * self.nonzero * self.high
        return np.asarray(self.varying & (self.low == 0) & are_all_highest)


class Tally(NamedTuple):
    """Running statistics of each column's nonzero values, by Welford's method."""

    nonzero: NDArray[np.int64]
    mean: Floats
    squared_deviations: Floats
    low: Floats
    high: Floats

    @classmethod
    def empty(cls, features: int) -> "Tally":
        return cls(np.zeros(features, np.int64), *np.zeros((4, features)))

    def add(self, block: Block) -> Floats:
        """Count these rows in. Returns the largest magnitude in each of them."""
        rows, features = block.shape
        magnitudes = np.zeros(rows)
        if isinstance(block, csr_array):
            _add(self, *SparseRows.of(block), magnitudes)
        else:
            values = block.astype(np.float64, order="C").ravel()
            _add(self, features * np.arange(rows + 1), None, values, magnitudes)
        return magnitudes


@compiled
def _add(
    tally: Tally,
    starts: NDArray[np.int64],
    columns: Indices | None,
    values: Reals,
    magnitudes: Floats,
) -> None:
    """Without `columns`, the rows are dense."""
    for row in range(len(magnitudes)):
        largest, first = 0.0, np.uint64(starts[row])
        for entry in range(first, np.uint64(starts[row + 1])):
            column = np.uint32(entry - first) if columns is None else np.uint32(columns[entry])
            value = values[entry]
            if value == 0:
                continue
            count = tally.nonzero[column] + 1
            gap = value - tally.mean[column]
            tally.nonzero[column] = count
            tally.mean[column] += gap / count
            tally.squared_deviations[column] += gap * (value - tally.mean[column])
            tally.low[column] = value if count == 1 else min(value, tally.low[column])
            tally.high[column] = value if count == 1 else max(value, tally.high[column])
            largest = max(largest, abs(value))
        magnitudes[row] = largest


@dataclass(frozen=True)
class Scaling:
    """One scale, fitted. It has some of these arrays, which are applied in this order.

    - `knee`: a column's values x become asinh(x / knee), which is linear below the knee and
      logarithmic above it. A knee of 0 leaves its column as it is.
    - `shift` and `factor`: what to subtract from each column, and what to multiply it by.
    - `library`: the total to which each row of counts is brought.
    """

    scale: AnyScale
    arrays: dict[str, Floats] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.scale == "balanced":
            compressed = "long tails compressed, " if "knee" in self.arrays else ""
            return f"{compressed}each column divided by its spread within groups,"
        if self.scale == "log_counts":
            return f"log(1 + counts per {DEPTH:,}),"
        return f"--scale {self.scale}"

    def apply(self, block: Block) -> Block:
        """The scaled rows, as a new float64 block. Sparse rows are never shifted."""
        values = values_of(block).astype(np.float64)
        columns = block.indices if isinstance(block, csr_array) else slice(None)
        block = with_values(block, values)
        if "knee" in self.arrays:
            _compress(values, self.arrays["knee"][columns])
        if "shift" in self.arrays and not isinstance(block, csr_array):
            values -= self.arrays["shift"]
        if "factor" in self.arrays:
            values *= self.arrays["factor"][columns]
        if "library" in self.arrays:
            divide_rows(block, block.sum(axis=1) / self.arrays["library"])
            np.log1p(values, out=values)
        if self.scale == "sqrt" and values.min(initial=0) >= 0:
            np.sqrt(values, out=values)
        elif self.scale == "sqrt":
            roots = np.abs(values)
            np.copysign(np.sqrt(roots, out=roots), values, out=values)
        if self.scale in ("unit", "tfidf"):
            normalize_rows(block)
        return block


LOG_COUNTS = Scaling("log_counts", {"library": np.array([float(DEPTH)])})


class Choice(NamedTuple):
    scale: AnyScale
    metric: Metric
    reason: str = ""  # what the rule took the view for; empty if the user chose the scale


def choose_scale(statistics: Statistics, rows: Floats, options: BuildOptions) -> Choice:
    """The user's scale and metric where given, and otherwise the rule's. `rows` are random ones."""
    fixed = PRESETS[options.preset].scaling
    if fixed:
        return Choice(options.scale or fixed[0], options.metric or fixed[1])
    if options.scale:
        wide = WIDE_IF_CENTERED if options.scale == "standard" else WIDE
        metric: Metric = "cosine" if rows.shape[1] >= wide else "euclidean"
        return Choice(options.scale, options.metric or metric)
    choice = _rule(statistics, rows)
    if options.metric == "cosine" and choice.scale == "balanced":
        return Choice("none", "cosine")  # a factor for each column would change the angles
    return choice._replace(metric=options.metric or choice.metric)


def _rule(statistics: Statistics, rows: Floats) -> Choice:
    is_wide = rows.shape[1] >= WIDE
    is_signed = statistics.low.min() < 0
    if _has_flags_beside_measurements(statistics):
        return Choice("balanced", "euclidean", "yes/no columns beside measurements")
    is_counts = is_wide and not is_signed and are_counts(rows)
    if is_counts and statistics.nonzero.sum() >= DEEP * statistics.samples:
        return Choice("log_counts", "euclidean", "deep counts")
    if is_counts or (is_wide and not is_signed and statistics.density < 0.1):
        return Choice("sqrt", "cosine", "counts or sparse amounts")
    if are_components(statistics):
        # Angles serve only if the variance is spread as widely as over many equal components.
        shares = statistics.squared_deviations / statistics.squared_deviations.sum()
        is_diffuse = is_wide and shares @ shares < 1 / WIDE_IF_CENTERED
        return Choice("none", "cosine" if is_diffuse else "euclidean", "principal components")

    rows, ranges = _without_wild_values(statistics, rows)
    has_uneven_ranges = _are_uneven(ranges, statistics.samples)
    if is_wide and not is_signed and has_uneven_ranges and statistics.density < 0.99:
        return Choice("sqrt", "cosine", "amounts, of which each sample lacks some")
    has_uneven_roots = _are_uneven(np.sqrt(ranges), statistics.samples)
    if not (is_wide or is_signed or has_uneven_roots) and _are_skewed(rows):
        return Choice("sqrt", "euclidean", "skewed amounts")
    if has_uneven_ranges and _are_uneven(_spreads(statistics, rows), statistics.samples):
        return Choice("balanced", "euclidean", "columns in different units")
    if not is_wide and is_signed and np.mean(_knees(rows) > 0) > 1 / 3:
        return Choice("balanced", "euclidean", "intensities with long tails")
    if is_wide and _differ_in_level(rows):
        return Choice("none", "euclidean", "rows that differ in level more than in shape")
    return Choice("none", "cosine" if is_wide else "euclidean", "columns in one unit")


def are_counts(rows: Block) -> bool:
    """Whether some rows of a wide view hold counts, as of genes or words.

    Counts are whole amounts. Pixels, genotypes and ratings are too, but they either often reach
    their ceiling, or stay near one level in every row and column.
    """
    values = values_of(rows)
    nonzero = np.count_nonzero(values)
    at_ceiling = np.count_nonzero(values == values.max(initial=0))
    if not are_whole_amounts(rows) or at_ceiling > max(3, COMMON_CEILING * nonzero):
        return False
    if is_mostly_absent(rows):
        return True
    amounts = dense(rows)
    rare, common = np.quantile(amounts.mean(axis=0), [0.1, 0.9])
    return bool(common > 5 * rare) or _are_skewed(amounts)


def are_whole_amounts(rows: Block) -> bool:
    values = values_of(rows)
    return bool((values >= 0).all() and (values == np.floor(values)).all())


def is_mostly_absent(rows: Block) -> bool:
    """Whether the values are amounts of things that a sample mostly lacks, like words or genes."""
    values = values_of(rows)
    return bool((values >= 0).all() and 2 * np.count_nonzero(values) < np.prod(rows.shape))


def are_components(statistics: Statistics) -> bool:
    """Whether the columns lie around zero, and their deviations fall from the first to the last.

    A subset of the samples, or a correction for batches, blurs both. That is allowed for where
    there are too many columns for the fall to be chance.
    """
    count = len(statistics.mean)
    if count < 2 or statistics.density < 0.5:
        return False
    deviation = statistics.deviation
    offset = np.abs(statistics.mean) * ratio(1, deviation)
    if deviation[0] <= 1.1 * deviation[-1]:
        return False
    if count < 8:
        return bool(offset.max() < 0.01 and (np.diff(deviation) < 0).all())
    order = np.argsort(-deviation, kind="stable")
    return bool(np.mean(offset < 1) > 0.8 and np.corrcoef(order, np.arange(count))[0, 1] > 0.8)


def is_embedding(statistics: Statistics, rows: Floats) -> bool:
    """Whether the columns mean nothing alone: they are components, or a model's unit vectors."""
    is_signed = rows.shape[1] >= WIDE_IF_CENTERED and np.mean(statistics.low < 0) > 0.5
    has_unit_rows = np.median(np.abs(squared_lengths(rows) - 1)) < 0.01
    return bool(is_signed and has_unit_rows) or are_components(statistics)


def _has_flags_beside_measurements(statistics: Statistics) -> bool:
    """A rare word or gene looks like a flag too, but the columns beside it are mostly zero."""
    flags = statistics.flags
    others = statistics.nonzero[statistics.varying & ~flags]
    enough = len(others) if len(flags) >= WIDE else len(others) // 10
    return bool(flags.sum() > enough and len(others) and np.median(others) > statistics.samples / 2)


def _without_wild_values(statistics: Statistics, rows: Floats) -> tuple[Floats, Floats]:
    """The rows with the column's median for each wild value, and each column's range without them.

    The test is Tukey's fences, set much farther out.
    """
    if len(rows) < 40:
        return rows, statistics.high - statistics.low
    tail = len(rows) // 40
    first, median, last = np.sort(rows, axis=0)[[tail, len(rows) // 2, -1 - tail]]
    margin = np.where(last > first, WILD * (last - first), np.inf)
    floor, ceiling = first - margin, last + margin
    rows = np.where((rows < floor) | (rows > ceiling), median, rows)
    low = np.where(statistics.low < floor, rows.min(axis=0), statistics.low)
    high = np.where(statistics.high > ceiling, rows.max(axis=0), statistics.high)
    return rows, high - low


def _are_uneven(sizes: Floats, samples: int) -> bool:
    """Whether the largest column dwarfs a tenth of the others, constant ones aside."""
    sizes = sizes[sizes > 0]
    sizes.sort()
    chance = 1 + 6 / samples  # a handful of samples give uneven columns by luck alone
    return len(sizes) > 0 and bool(sizes[-1] > UNEVEN * chance * sizes[len(sizes) // 10])


def _are_skewed(amounts: Floats) -> bool:
    """Whether most of the columns that vary deviate by more than their mean."""
    deviation = amounts.std(axis=0)
    return bool(2 * np.sum(deviation > amounts.mean(axis=0)) > np.count_nonzero(deviation))


def _differ_in_level(rows: Floats) -> bool:
    """Whether the rows' lengths fall into plain groups, and vary more than their directions do."""
    lengths = np.sqrt(squared_lengths(rows))
    filled = np.count_nonzero(lengths)
    if filled < 2:
        return False
    levels = np.log(lengths[lengths > 0])
    mean_direction = ratio(1, lengths) @ rows / filled
    variance_of_directions = 1 - float(mean_direction @ mean_direction)
    if levels.var() <= max(variance_of_directions, 1e-6):
        return False
    return bool(_spread(levels) < levels.std() / 2)


def _spreads(statistics: Statistics, rows: Floats) -> Floats:
    """Each column's spread within groups. For a flag, it is the step between its two values."""
    if rows.shape[1] > SEARCHED_COLUMNS:
        return np.where(statistics.flags, statistics.high, statistics.deviation)
    spreads = np.array([_spread(column) for column in rows.T])
    return np.where(spreads > 0, spreads, statistics.high - statistics.low)


def _spread(values: Floats) -> float:
    """The standard deviation within the groups that valleys set apart; at least the least step.

    The plain deviation would count the gaps between groups as noise, and shrink the very columns
    that show them. Valleys are sought among distinct values, so that rounding makes none.
    """
    distinct = np.unique(values)
    if len(distinct) == 1:
        return 0.0
    steps = np.diff(distinct)
    windows = sliding_window_view(steps, min(16, int(np.sqrt(len(distinct)))))
    widths = windows.sum(axis=1)
    densest_before = np.minimum.accumulate(widths)
    densest_after = np.minimum.accumulate(widths[::-1])[::-1]
    valleys = np.flatnonzero(widths > VALLEY * np.maximum(densest_before, densest_after))
    borders = distinct[np.unique(valleys + windows[valleys].argmax(axis=1))]
    groups = np.searchsorted(borders, values)
    means = np.bincount(groups, values) / np.bincount(groups)
    return float(max(np.std(values - means[groups]), steps.min()))


def _knees(rows: Floats) -> Floats:
    """For each column with a long tail, the size of its small values; for the others, 0.

    Negative values of an intensity are its noise, as in cytometry, and the knee lies above that.
    """
    knees = np.zeros(rows.shape[1])
    if len(knees) > SEARCHED_COLUMNS:
        return knees
    for place, column in enumerate(rows.T):
        if np.mean(column < 0) > 0.01:
            knee = -5 * np.median(column[column < 0])
        elif column.max() > 0:
            knee = np.quantile(column[column > 0], 0.25)
        else:
            continue
        if column.std() > LONG_TAIL * knee and _spread(column) > LONG_TAIL * knee:
            knees[place] = knee
    return knees


def fit_scaling(scale: AnyScale, statistics: Statistics, rows: Floats, sparse: bool) -> Scaling:
    low, high = statistics.low, statistics.high
    match scale:
        case "balanced":
            arrays = _balancing(statistics, _without_wild_values(statistics, rows)[0])
        case "standard":
            arrays = {"shift": statistics.mean, "factor": ratio(1, statistics.deviation)}
        case "minmax":
            arrays = {"shift": low, "factor": ratio(1, high - low)}
        case "tfidf":
            arrays = {"factor": 1 + np.log((1 + statistics.samples) / (1 + statistics.nonzero))}
        case "log_counts":
            return LOG_COUNTS
        case "counts":
            arrays = {"library": np.array([statistics.mean.sum() or 1])}
        case _:
            arrays = {}
    if sparse:
        arrays.pop("shift", None)
    return Scaling(scale, arrays)


def _balancing(statistics: Statistics, rows: Floats) -> dict[str, Floats]:
    """Compress the long tails, and give each column a spread of 1 and a least value of 0."""
    knees = _knees(rows)
    if not knees.any():
        return {"shift": statistics.low, "factor": ratio(1, _spreads(statistics, rows))}
    low, rows = statistics.low.copy(), rows.copy()
    _compress(low, knees)
    _compress(rows, knees)
    return {"knee": knees, "shift": low, "factor": ratio(1, _spreads(statistics, rows))}


def _compress(values: Floats, knees: Floats) -> None:
    np.divide(values, knees, out=values, where=knees > 0)
    np.arcsinh(values, out=values, where=knees > 0)
