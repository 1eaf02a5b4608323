"""Coordinates and helper variables of the CF Conventions, in NetCDF-4 and in xarray's Zarr."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.io.sources.tree import Array, Index, Node, as_text, member

# The attributes in which a variable names others that only describe it.
_REFERENCES = ("coordinates", "bounds", "climatology", "ancillary_variables", "cell_measures")


def helper_variables(nodes: Iterable[Node]) -> set[str]:
    """The names of the variables that are no data, such as latitudes or the bounds of times."""
    arrays = (node for node in nodes if isinstance(node, Array))
    return {name for array in arrays for key in _REFERENCES for name in _named_in(array, key)}


def names_along(group: Node | None, variable: Array, axis: int) -> Array | None:
    """What names the places along an axis: text, or whole numbers that have no unit.

    That is the coordinate that `cf_role` marks as ids, or else the one named after the dimension.
    """
    dimension = variable.dimensions[axis]
    if not dimension:
        return None
    for name in (*_named_in(variable, "coordinates"), dimension):
        found = member(group, name)
        if not isinstance(found, Array):
            continue
        is_marked = "cf_role" in found.attrs and dimension in found.dimensions[:1]
        if not (is_marked or name == dimension) or found.shape[:1] != (variable.shape[axis],):
            continue
        if found.dtype == "S1" and len(found.shape) == 2:
            return _Characters(found)
        is_numbering = found.dtype.kind in "iu" and "units" not in found.attrs
        if len(found.shape) == 1 and (found.is_text or is_numbering):
            return found
    return None


def _named_in(variable: Array, attribute: str) -> list[str]:
    names = as_text(variable.attrs.get(attribute, "")).split()
    return [name.rpartition("/")[2] for name in names]


class _Characters(Array):
    """Strings as the classic data model keeps them: a row of characters for each."""

    def __init__(self, matrix: Array) -> None:
        (count, width) = matrix.shape
        self._matrix = matrix
        super().__init__(matrix.origin, (count,), np.dtype(f"S{width}"), matrix.chunks[:1])

    def read(self, index: Index) -> NDArray[Any]:
        rows = self._matrix.read((*index, slice(0, self.dtype.itemsize)))
        return np.ascontiguousarray(rows).view(self.dtype)[:, 0]

    def read_cost(self, entries: int) -> int:
        return self._matrix.read_cost(entries * self.dtype.itemsize)
