"""MATLAB v7.3: HDF5 with reversed axes, and cells as references."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import h5py
import numpy as np

from mkcf.io.formats.hdf5 import Hdf5Array, Hdf5Group
from mkcf.io.formats.matlab import cell_array, characters
from mkcf.io.sources.sparse import Compressed
from mkcf.io.sources.tree import Node, Opaque, Transposed, as_text


class Struct(Hdf5Group):
    """The file, or a struct in it."""

    is_matlab = True

    def names(self) -> Iterable[str]:
        return (name for name in super().names() if not name.startswith("#"))

    def wrap(self, member: Any, origin: str) -> Node:
        kind = as_text(member.attrs.get("MATLAB_class", ""))
        if "MATLAB_object_decode" in member.attrs or kind == "function_handle":
            return Opaque(origin, f"a MATLAB {kind} object")
        if "MATLAB_empty" in member.attrs or ("MATLAB_sparse" in member.attrs and len(member) < 3):
            return Opaque(origin, "empty")
        if "MATLAB_sparse" in member.attrs:
            data, rows, pointers = map(Hdf5Group(member, origin).array, ("data", "ir", "jc"))
            shape = member.attrs["MATLAB_sparse"], pointers.size - 1
            return Compressed(origin, shape, data, rows, pointers, by_rows=False)
        if isinstance(member, h5py.Group):
            return Struct(member, origin)
        array = Hdf5Array(member, origin)
        if kind == "char":
            return characters(Transposed(array))
        if h5py.check_ref_dtype(member.dtype):
            array.survey()
            return cell_array(origin, array.size, partial(self._cell, member))
        return Transposed(array)

    def _cell(self, cells: h5py.Dataset, number: int, origin: str) -> Node:
        return self.wrap(cells.file[cells[np.unravel_index(number, cells.shape)]], origin)
