"""HDF5, which also carries NetCDF-4, MATLAB v7.3, AnnData and 10x files."""

import importlib
import math
import operator
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
import numcodecs
import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.binary import BinaryFile
from mkcf.io.formats.matlab import cell_array, characters
from mkcf.io.sources import limits
from mkcf.io.sources.dense import DEFAULT_FILL
from mkcf.io.sources.raw import RawArray, Unpacked, file_stamp, inflate, inflate_into, read_part
from mkcf.io.sources.sparse import Compressed
from mkcf.io.sources.tree import (
    Array,
    ChunkSurvey,
    Group,
    Index,
    Node,
    Opaque,
    Shape,
    Transposed,
    as_text,
    by_chunk,
    chunk_grid,
    damaged,
    extent,
    inside,
    line_chunks,
    shifted,
)
from mkcf.memory import MIB

_GIANT_CHUNK = 8 * MIB  # from this size on, an array that is one chunk is streamed
_CHUNK_RECORD = 8192  # bytes that the library keeps for each chunk that a read touches
_BUFFERS = MIB // 2
_SHUFFLE = h5py.h5z.FILTER_SHUFFLE
_DEFLATE = h5py.h5z.FILTER_DEFLATE


class Storage:
    """How a data set is stored, as plain values.

    h5py keeps a data set's creation properties open for as long as the `Dataset` lives. If those
    of a virtual one are still open when the process ends, as they are in the traceback of an error,
    HDF5 crashes. They are therefore read once, here, through a `Dataset` that is let go at once.
    """

    def __init__(self, dataset: h5py.Dataset) -> None:
        own = h5py.Dataset(dataset.id)
        settings = own.id.get_create_plist()
        filters = map(settings.get_filter, range(settings.get_nfilters()))
        self.filters = {code: as_text(name) for code, _, _, name in filters}  # in writing order
        self.chunks: Shape = own.chunks or ()
        self.fill: Any = own.fillvalue if own.dtype.kind in "biuf" else ""
        self.external = own.external or []  # raw files: name, offset and size
        self.is_virtual = own.is_virtual
        sources = own.virtual_sources() if own.is_virtual else ()
        # Each is a file, a path in that, and how many values it supplies.
        self.sources = [(s.file_name, s.dset_name, s.vspace.get_select_npoints()) for s in sources]
        # In the newer file format, HDF5 lists chunks at the wrong coordinates if exactly one axis
        # is unlimited and it is not the first.
        unlimited = [axis for axis, length in enumerate(own.maxshape) if length is None]
        self.can_list_chunks = len(unlimited) != 1 or unlimited == [0]

    @property
    def has_netcdf_fill(self) -> bool:
        """Whether unwritten values read as the mark that NetCDF uses where none is stated."""
        mark = None if isinstance(self.fill, str) else DEFAULT_FILL.get(self.fill.dtype.str[1:])
        if not mark:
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


@contextmanager
def open_file(path: str | Path) -> Iterator[h5py.File]:
    # Each chunk is read once, so a cache would be wasted. Some NFS mounts cannot lock files.
    try:
        file = h5py.File(path, "r", rdcc_nbytes=0, locking="best-effort")
    except BlockingIOError as error:
        raise InputError(f"{path} is being written by another program. Close it there.") from error
    with file:
        yield file


class Hdf5Group(Group):
    def __init__(self, group: h5py.Group, origin: str) -> None:
        self._group = group
        self.origin = origin
        self.attrs = group.attrs

    def names(self) -> Iterable[str]:
        return map(as_text, self._group)

    def get(self, name: str) -> Node | None:
        link = None if name in ("", ".") else self._group.get(name, getlink=True)
        if link is None:
            return None
        origin = inside(self.origin, name)
        if not isinstance(link, h5py.HardLink) and self._group.get(name) is None:
            target = inside(getattr(link, "filename", self.origin.partition("::")[0]), link.path)
            raise InputError(f"{origin} is a link to {target}, which is missing. Restore it.")
        return self.wrap(self._group[name], origin)

    def wrap(self, member: Any, origin: str) -> Node:
        if isinstance(member, h5py.Group):
            return Hdf5Group(member, origin)
        if isinstance(member, h5py.Dataset) and member.shape is not None:
            return Hdf5Array(member, origin)
        return Opaque(origin, "not an array")


class Hdf5Array(Array):
    """The library admits one thread at a time, so plain or gzipped numbers are read without it."""

    def __init__(self, dataset: h5py.Dataset, origin: str) -> None:
        self._storage = storage = Storage(dataset)
        chunks = storage.chunks or line_chunks(dataset.shape)
        super().__init__(origin, dataset.shape, dataset.dtype, chunks)
        self._dataset = dataset
        self.attrs = dataset.attrs
        if storage.has_netcdf_fill:
            self.attrs = ChainMap(dataset.attrs, {"_FillValue": storage.fill})
        self._filters = list(storage.filters)
        self._is_direct = (
            self.is_numeric
            and self._filters in ([], [_DEFLATE], [_SHUFFLE, _DEFLATE])
            and dataset.id.get_type() == h5py.h5t.py_create(self.dtype)
            and dataset.id.get_storage_size() > 0
            and storage.can_list_chunks
            # Releases of HDF5 differ on whether a chunk's offset includes the user block.
            and not (storage.chunks and dataset.file.userblock_size)
        )
        is_inflated_in_place = self._is_direct and self._filters == [_DEFLATE]
        copies = 1 if is_inflated_in_place else 2 * bool(self._filters)
        self._decoding_bytes = copies * self.chunk_bytes
        for source in self._sources():  # a virtual data set is best read by its sources' chunks
            self._decoding_bytes = max(
                self._decoding_bytes, 2 * source.chunk_bytes * bool(source._filters)
            )
            if source._filters and len(source.shape) <= len(self.shape):
                padded = (1,) * len(self.shape) + source._storage.chunks
                self.chunks = tuple(map(min, padded[-len(self.shape) :], self.shape))
        self._raw: RawArray | None = None
        place = self._in_one_piece() if self._is_direct else None
        if place:
            self._raw = RawArray(origin, *place, self.shape, self.dtype)
            self.chunks = self._raw.chunks
            self._decoding_bytes = 0

    @cached_property
    def dimensions(self) -> Sequence[str | None]:
        if "DIMENSION_LIST" not in self.attrs:  # references to the dimension scales of each axis
            return super().dimensions
        file = self._dataset.file
        scales = self.attrs["DIMENSION_LIST"]
        return [file[s[0]].name.rpartition("/")[2] if len(s) else None for s in scales]

    @cached_property
    def _file(self) -> BinaryFile:
        return BinaryFile(self._dataset.file.filename)

    def _in_one_piece(self) -> tuple[BinaryFile, int] | None:
        """The bytes of a contiguous array, or of one giant chunk, which can then be streamed."""
        if not self._storage.chunks:
            offset = self._dataset.id.get_offset()
            return None if offset is None else (self._file, offset)
        if self._storage.chunks != self.shape or self.chunk_bytes < _GIANT_CHUNK:
            return None
        offset, size, skipped = self._places.ravel().tolist()
        if self._filters == [_DEFLATE] and not skipped:
            return Unpacked(inflate(self._file.pieces(offset, size)), self.chunk_bytes), 0
        return None if self._filters else (self._file, offset)

    @cached_property
    def _places(self) -> NDArray[np.int64]:
        """Each chunk's offset in the file (0 if never written), size, and filters skipped."""
        cell = self._storage.chunks
        places = np.zeros((*chunk_grid(self.origin, self.shape, cell), 3), np.int64)

        def note(chunk: Any) -> None:
            position = tuple(map(operator.floordiv, chunk.chunk_offset, cell))
            places[position] = chunk.byte_offset, chunk.size, chunk.filter_mask

        self._dataset.id.chunk_iter(note)
        return places

    def read(self, index: Index) -> NDArray[Any]:
        if self._raw:
            return self._raw.read(index)
        cell = self._storage.chunks
        if not self._is_direct or not cell:
            self._storage.require_filters(self.origin)
            return np.asarray(self._dataset[index])
        out = np.empty(extent(index), self.dtype)
        for position, there, here in by_chunk(index, cell):
            offset, size, skipped = self._places[position].tolist()
            if not offset or skipped:
                out[here] = self._dataset[shifted(there, position, cell)]
            elif self._filters:
                out[here] = self._inflated(offset, size).reshape(cell)[there]
            else:
                read_part(self._file, offset, cell, there, out[here])
        return out

    def _inflated(self, offset: int, size: int) -> NDArray[Any]:
        chunk = np.empty(self.chunk_bytes, np.uint8)
        inflate_into(self._file.pieces(offset, size), chunk)
        if _SHUFFLE in self._filters:
            chunk = numcodecs.Shuffle(self.dtype.itemsize).decode(chunk, np.empty_like(chunk))
        return chunk.view(self.dtype)

    def read_cost(self, entries: int) -> int:
        records = 0 if self._is_direct else _CHUNK_RECORD * (entries // math.prod(self.chunks))
        return entries * self.dtype.itemsize + self._decoding_bytes + records + _BUFFERS

    def survey(self) -> ChunkSurvey | None:
        dataset = self._dataset
        storage = self._storage
        storage.require_filters(self.origin)
        stamp: list[Any] = [file_stamp(dataset.file.filename)]  # a link may lead to another file
        unseen = dataset.nbytes if storage.external else 0
        for name, offset, size in storage.external:  # HDF5 pads a short file with zeros
            stamp.append(file_stamp(name))
            unseen -= min(size, stamp[-1]["bytes"] - offset)
        if unseen > 0:
            raise damaged(self.origin, "its external files are too short")
        cell = storage.chunks or tuple(max(1, length) for length in self.shape)
        present = np.ones(chunk_grid(self.origin, self.shape, cell), bool)
        if storage.is_virtual:
            stamp += [self._survey_source(source) for source in self._sources()]
            mapped = sum(entries for _, _, entries in storage.sources)
            if mapped < self.size:
                raise damaged(self.origin, f"{self.size - mapped:,} of its values have no source")
        elif self.size and not dataset.id.get_storage_size():
            raise InputError(f"{self.origin} was created but never written. Save it again.")
        elif self.size:
            stored = min(dataset.id.get_storage_size(), sum(file["bytes"] for file in stamp))
            limits.check_expansion(self.origin, stored, self.size * self.dtype.itemsize)
            if storage.chunks and dataset.id.get_num_chunks() < present.size:
                present = self._written(present.shape)

        def name_of(at: Shape) -> str:
            return f"at {tuple(np.multiply(at, cell).tolist())}"

        return ChunkSurvey(cell, present, name_of, storage.fill, stamp)

    def _written(self, grid: Shape) -> NDArray[np.bool_]:
        """Which chunks exist. Where HDF5 cannot list them, each one is tried."""
        if self._storage.can_list_chunks:
            return self._places[..., 0] > 0
        written = np.zeros(grid, bool)
        for position in np.ndindex(grid):
            with suppress(RuntimeError):  # which h5py raises for a chunk that has no storage
                corner = tuple(map(operator.mul, position, self._storage.chunks))
                self._dataset.id.read_direct_chunk(corner)
                written[position] = True
        return written

    def _survey_source(self, source: "Hdf5Array") -> Any:
        survey = source.survey()
        if survey and not survey.present.all():
            raise damaged(self.origin, f"its source {source.origin} is partly unwritten")
        return survey and survey.stamp

    def _sources(self) -> Iterator["Hdf5Array"]:
        """The arrays behind a virtual one. HDF5 itself reads a missing source as zeros."""
        for file_name, array_name, entries in self._storage.sources:
            own = Path(self._dataset.file.filename)
            name = Path(own.name if file_name == "." else file_name)
            origin = inside(str(name), array_name)
            places = (own.parent / name, name, own.parent / name.name)
            path = next(filter(Path.is_file, places), None)
            with ExitStack() as stack:
                file = stack.enter_context(open_file(path)) if path else {}
                source = file.get(array_name)
                if not isinstance(source, h5py.Dataset):
                    raise InputError(
                        f"{self.origin} is a virtual data set, and its source {origin} is missing. "
                        "Put the source back under that name."
                    )
                if source.size < entries:
                    raise damaged(self.origin, f"its source {origin} has shrunk")
                yield Hdf5Array(source, origin)


class MatlabStruct(Hdf5Group):
    """A MATLAB v7.3 file, or a struct in it. Axes are reversed, and cells are references."""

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
            return MatlabStruct(member, origin)
        array = Hdf5Array(member, origin)
        if kind == "char":
            return characters(Transposed(array))
        if h5py.check_ref_dtype(member.dtype):
            array.survey()
            return cell_array(origin, array.size, partial(self._cell, member))
        return Transposed(array)

    def _cell(self, cells: h5py.Dataset, number: int, origin: str) -> Node:
        return self.wrap(cells.file[cells[np.unravel_index(number, cells.shape)]], origin)
