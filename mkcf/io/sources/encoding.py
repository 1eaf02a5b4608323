"""Packed, unsigned and missing values, as attributes describe them in NetCDF and in xarray's Zarr.

The rules are those of the NetCDF User's Guide ("Attribute Conventions") and of the CF Conventions,
sections 2.5.1 and 8.1. The Guide also lets a fill value bound the valid range. That rule is not
applied, as netCDF4 and xarray don't apply it either.
"""

import base64
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.io.sources.tree import Array, as_text

# What the NetCDF library puts in values that were never written. Bytes have no such mark.
DEFAULT_FILL = {"i2": -(2**15) + 1, "i4": -(2**31) + 1, "i8": -(2**63) + 2}
DEFAULT_FILL |= {"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
DEFAULT_FILL |= dict.fromkeys(("f4", "f8"), 15 * 2**119)


class Encoding:
    """How the numbers that an array stores stand for its values."""

    def __init__(self, array: Array) -> None:
        self._attrs, self._stored = array.attrs, array.dtype
        self._scale = (self._numbers("scale_factor") or [1])[0]
        self._offset = (self._numbers("add_offset") or [0])[0]
        self.is_packed = (self._scale, self._offset) != (1, 0)
        low, high = self._valid_range()
        self.dtype = self._with_true_sign(low, high)
        self._low, self._high = (self._as_stored(bound) for bound in (low, high))
        marks = self._numbers("_FillValue") + self._numbers("missing_value")
        self._marks = [self._as_stored(mark) for mark in marks if not np.isnan(mark)]
        self.marks_missing = bool(self._marks) or (low, high) != (-np.inf, np.inf)

    def is_missing(self, stored: NDArray[Any]) -> NDArray[np.bool_]:
        """`stored` has been viewed as `dtype`, and is not yet unpacked."""
        with np.errstate(over="ignore"):  # a mark may be too large for the array's type
            missing: NDArray[np.bool_] = (stored < self._low) | (stored > self._high)
            for mark in self._marks:
                missing |= stored == mark
        return missing

    def unpack(self, stored: NDArray[Any]) -> NDArray[np.float64]:
        values: NDArray[np.float64] = np.multiply(stored, self._scale, dtype=np.float64)
        values += self._offset
        return values

    def _numbers(self, name: str) -> list[Any]:
        """An attribute's values as Python numbers, which NumPy compares in an array's own type."""
        value = self._attrs.get(name, ())
        if isinstance(value, str | bytes):
            with suppress(ValueError):
                return [float(value)]
            # xarray writes a float's eight bytes in base64 in Zarr 3.
            value = np.frombuffer(base64.b64decode(value), "<f8") if name == "_FillValue" else ()
        return [number for number in np.ravel(value).tolist() if isinstance(number, int | float)]

    def _valid_range(self) -> tuple[float, float]:
        bounds = self._numbers("valid_range")
        if len(bounds) != 2:
            low, high = self._numbers("valid_min"), self._numbers("valid_max")
            bounds = [low[0] if low else -np.inf, high[0] if high else np.inf]
        is_unpacked = any(isinstance(bound, float) and np.isfinite(bound) for bound in bounds)
        if self.is_packed and self._stored.kind in "iu" and is_unpacked:
            # Some writers state the range of packed integers in the units of the values.
            bounds = sorted(np.rint((np.array(bounds) - self._offset) / self._scale).tolist())
        return bounds[0], bounds[1]

    def _with_true_sign(self, low: float, high: float) -> np.dtype[Any]:
        """Classic NetCDF has no unsigned types, so an attribute or the valid range says it."""
        stored, stated = self._stored, as_text(self._attrs.get("_Unsigned", "")).lower()
        if stored.kind not in "iu":
            return stored
        beyond_signed = stored.itemsize == 1 and low >= 0 and 127 < high < 256
        if stated == "true" or (beyond_signed and not stated):
            return np.dtype(stored.str.replace("i", "u"))
        return np.dtype(stored.str.replace("u", "i")) if stated == "false" else stored

    def _as_stored(self, number: Any) -> Any:
        """A mark or a bound, which is written with the same wrong sign as the array."""
        if self.dtype != self._stored and isinstance(number, int):
            limits = np.iinfo(self._stored)
            if limits.min <= number <= limits.max:
                return np.array(number, self._stored).view(self.dtype).item()
        return number
