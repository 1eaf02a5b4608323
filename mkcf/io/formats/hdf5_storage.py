"""How an HDF5 data set is stored, as plain values.

h5py keeps a data set's creation properties open for as long as the `Dataset` lives. If those of a
virtual data set are still open when the process ends, as they are in the traceback of an error,
HDF5 crashes. They are therefore read once, here, through a `Dataset` that is let go at once.
"""

import importlib
import math
from contextlib import suppress
from typing import Any, NamedTuple

import h5py

from mkcf.errors import InputError
from mkcf.io.sources.encoding import DEFAULT_FILL
from mkcf.io.sources.tree import Shape, as_text


class VirtualSource(NamedTuple):
    file: str
    path: str
    entries: int  # how many values of the virtual data set it supplies


class Storage(NamedTuple):
    chunks: Shape  # empty if the data set has none
    filters: dict[int, str]  # each one's code and name, in the order of writing
    fill: Any
    external: list[tuple[str, int, int]]  # raw files: name, offset and size
    sources: list[VirtualSource] | None  # None unless the data set is virtual
    can_list_chunks: bool

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> "Storage":
        own = h5py.Dataset(dataset.id)
        settings = own.id.get_create_plist()
        filters = map(settings.get_filter, range(settings.get_nfilters()))
        sources = None
        if own.is_virtual:
            sources = [
                VirtualSource(
                    source.file_name, source.dset_name, source.vspace.get_select_npoints()
                )
                for source in own.virtual_sources()
            ]
        # In the newer file format, HDF5 lists chunks at the wrong coordinates if exactly one axis
        # is unlimited and it is not the first.
        unlimited = [axis for axis, length in enumerate(own.maxshape) if length is None]
        return cls(
            chunks=own.chunks or (),
            filters={code: as_text(name) for code, _, _, name in filters},
            fill=own.fillvalue if own.dtype.kind in "biuf" else "",
            external=own.external or [],
            sources=sources,
            can_list_chunks=len(unlimited) != 1 or unlimited == [0],
        )

    @property
    def has_netcdf_fill(self) -> bool:
        """Whether unwritten values read as the mark that NetCDF uses where none is stated."""
        if isinstance(self.fill, str) or not (mark := DEFAULT_FILL.get(self.fill.dtype.str[1:])):
            return False
        if self.fill.dtype.kind == "f":
            return math.isclose(self.fill, mark, rel_tol=1e-6)
        return bool(self.fill == mark)

    def require_filters(self, origin: str) -> None:
        for code, name in self.filters.items():
            if not h5py.h5z.filter_avail(code):
                with suppress(ImportError):
                    importlib.import_module("hdf5plugin")  # which registers its filters
            if not h5py.h5z.filter_avail(code):
                label = name.partition(" ")[0].rstrip(";") or code
                raise InputError(
                    f"{origin} needs the HDF5 filter {label}. Install the extra with "
                    "pip install 'mkcf[hdf5]', or save the array with gzip."
                )
