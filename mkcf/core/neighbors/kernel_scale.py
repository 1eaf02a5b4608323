"""A kernel rescaled to a unit diagonal, perhaps after centring it in feature space.

Both are from Shawe-Taylor and Cristianini, "Kernel Methods for Pattern Analysis". With m_i the
mean of row i and m the mean of all entries, centring gives K_ij - m_i - m_j + m.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.types import Floats

# Sums in another order differ in their last bits. Rounded, they are alike for every layout.
MEAN_BITS = 36


class KernelScaling(NamedTuple):
    """Entry (i, j) becomes (K_ij - offsets[i] - offsets[j]) * factors[i] * factors[j]."""

    offsets: Floats
    factors: Floats  # 0 for a sample with no length in feature space

    @classmethod
    def fit(cls, diagonal: Floats, row_means: Floats | None) -> "KernelScaling":
        offsets, rounding = np.zeros_like(diagonal), 0.0
        if row_means is not None:
            largest = max(np.abs(diagonal).max(), np.abs(row_means).max())
            rounding = np.ldexp(1.0, np.frexp(largest)[1] - MEAN_BITS)
            means = np.round(row_means / rounding) * rounding
            offsets = means - means.mean() / 2
        squared_lengths = diagonal - 2 * offsets
        has_length = squared_lengths > 4 * rounding
        return cls(offsets, has_length / np.sqrt(np.where(has_length, squared_lengths, 1)))

    def apply(self, values: NDArray[Any], rows: Any, columns: Any) -> Floats:
        """`rows` and `columns` pick each value's samples. Mirrored entries stay exactly equal."""
        with np.errstate(all="ignore"):
            centered = values - (self.offsets[rows] + self.offsets[columns])
            centered *= self.factors[rows] * self.factors[columns]
        return np.asarray(centered)

    def apply_to_new(self, rows: NDArray[Any]) -> Floats:
        """Rows of new samples, scaled but for their own factor, which they do not show."""
        values, is_finite = rows.astype(np.float64), np.isfinite(rows)
        if self.offsets.any():
            counts = np.maximum(is_finite.sum(axis=1, keepdims=True), 1)
            means = values.sum(axis=1, where=is_finite, keepdims=True) / counts
            values -= means - self.offsets.mean()
        values -= self.offsets
        return np.asarray(np.multiply(values, self.factors, out=values, where=is_finite))
