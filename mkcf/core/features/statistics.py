"""What one pass over a view's features learns about its columns and rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.jit import compiled
from mkcf.types import Block, Floats, Indices

COLUMN_BYTES = 40  # of a tally, which then become the statistics
UNEVEN = 10  # the ratio of ranges beyond which columns are taken to have different units
TAIL = 40  # one value in so many, at each end of a column, lies outside its inner range
WILD = 5  # a value is wild if it lies this many inner ranges beyond the inner range


@dataclass(frozen=True)
class Statistics:
    """Of each column, zeros included."""

    samples: int
    nonzero: NDArray[np.int64]
    mean: Floats
    squared_deviations: Floats
    low: Floats
    high: Floats

    @property
    def deviation(self) -> Floats:
        return np.where(self.high > self.low, np.sqrt(self.squared_deviations / self.samples), 0)

    @property
    def density(self) -> float:
        return float(self.nonzero.mean() / self.samples)

    @property
    def uneven(self) -> bool:
        """Whether the widest column dwarfs a tenth of the others, constant ones aside."""
        varying = self.high > self.low
        ranges = self.high[varying]
        ranges -= self.low[varying]
        ranges.sort()
        # The margin keeps rounding from deciding a ratio of exactly UNEVEN.
        return len(ranges) > 0 and bool(ranges[-1] > 1.0001 * UNEVEN * ranges[len(ranges) // 10])

    @property
    def skewed(self) -> bool:
        """Whether no value is negative, and most columns deviate by more than their mean."""
        wider = (self.deviation > self.mean)[self.high > self.low]
        return bool(self.low.min() >= 0 and 2 * wider.sum() > len(wider))

    def without_wild_values(self, rows: Floats) -> "Statistics":
        """The same, but a column with a wild value is described by its tame ones in `rows`.

        `rows` is a random sample. The test is Tukey's fences, set much farther out.
        """
        rows, tail = np.sort(rows, axis=0), len(rows) // TAIL
        first, last = rows[tail], rows[-1 - tail]
        margin = np.where(last > first, WILD * (last - first), np.inf)
        floor, ceiling = first - margin, last + margin
        is_tame = (rows >= floor) & (rows <= ceiling)
        has_wild = (self.low < floor) | (self.high > ceiling)
        tame_deviations = self.samples * rows.var(axis=0, where=is_tame)
        return replace(
            self,
            mean=np.where(has_wild, rows.mean(axis=0, where=is_tame), self.mean),
            squared_deviations=np.where(has_wild, tame_deviations, self.squared_deviations),
            low=np.where(self.low < floor, rows.min(0, where=is_tame, initial=np.inf), self.low),
            high=np.where(
                self.high > ceiling, rows.max(0, where=is_tame, initial=-np.inf), self.high
            ),
        )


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
        if isinstance(block, csr_array):
            starts, columns = block.indptr.astype(np.int64), block.indices.astype(np.int32)
            values = block.data.astype(np.float64)
        else:
            starts = features * np.arange(rows + 1)
            columns = np.tile(np.arange(features, dtype=np.int32), rows)
            values = block.astype(np.float64, order="C").ravel()
        magnitudes = np.zeros(rows)
        _add(self, starts, columns, values, magnitudes)
        return magnitudes

    def finish(self, samples: int) -> Statistics:
        """Count the zeros in. The statistics take over this tally's arrays."""
        nonzero, mean, squared_deviations, low, high = self
        with np.errstate(over="ignore", invalid="ignore"):
            share = nonzero / samples
            between = samples * share
            between *= np.subtract(1, share, out=share)
            between *= mean
            between *= mean
            squared_deviations += between
            mean *= np.divide(nonzero, samples, out=share)
        np.minimum(low, 0, out=low, where=nonzero < samples)
        np.maximum(high, 0, out=high, where=nonzero < samples)
        return Statistics(samples, *self)


@compiled
def _add(
    tally: Tally, starts: NDArray[np.int64], columns: Indices, values: Floats, magnitudes: Floats
) -> None:
    for row in range(len(magnitudes)):
        largest = 0.0
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column, value = np.uint32(columns[entry]), values[entry]
            if value == 0:
                continue
            count = tally.nonzero[column] = tally.nonzero[column] + 1
            gap = value - tally.mean[column]
            tally.mean[column] += gap / count
            tally.squared_deviations[column] += gap * (value - tally.mean[column])
            tally.low[column] = value if count == 1 else min(value, tally.low[column])
            tally.high[column] = value if count == 1 else max(value, tally.high[column])
            largest = max(largest, abs(value))
        magnitudes[row] = largest
