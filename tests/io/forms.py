"""One matrix saved in every way that mkcf reads, and plain ways to read it back."""

import gzip
import shutil
import tracemalloc
import warnings
from contextlib import contextmanager
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr

from mkcf.errors import InputError
from mkcf.io.dataset.loading import open_dataset
from mkcf.io.sources.protocol import DenseSource
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.memory import Budget
from mkcf.options import ReadOptions


def values_of(source):
    """A matrix, or a stack of more than one."""
    if isinstance(source, DenseSource) and source.shape[0] > 1:
        return source.read(slice(None), slice(None), slice(None))
    blocks = row_blocks(source, reading_memory(source))
    return np.vstack([block.toarray() if sp.issparse(block) else block for block in blocks])


def read(*specs, limit=None, **options):
    """The dataset, and its values by name."""
    with open_dataset(specs, ReadOptions(**options), Budget(limit)) as dataset:
        values = {}
        for one in dataset.inputs:
            layers = values_of(one.source).reshape(-1, *one.source.shape[-2:])
            values |= zip(one.names, layers, strict=True)
        return dataset, values


def matrix_in(*specs, **options):
    (matrix,) = read(*specs, **options)[1].values()
    return matrix


def refusal(*specs, **options):
    with pytest.raises(InputError) as caught:
        read(*specs, **options)
    return str(caught.value)


def zarr_array(values, path="a.zarr", **settings):
    with warnings.catch_warnings(action="ignore"):
        zarr.create_array(path, data=values, **settings)
    return path


def zipped(values, folder=""):
    zarr.open_group("in/z", mode="w").create_array("A", data=values, chunks=(7, 5))
    shutil.make_archive("a.zarr", "zip", *(("in", "z") if folder else ("in/z",)))
    return "a.zarr.zip"


def hdf5(values, path="a.h5", **settings):
    with h5py.File(path, "w") as file:
        file.create_dataset("A", data=values, **settings)
    return path


def mat5(path="a.mat", compress=True, **variables):
    scipy.io.savemat(path, variables, do_compression=compress)
    return path


def mat73(path="a.mat", **variables):
    """As MATLAB lays it out. A list is a cell array."""

    def put(group, name, value):
        if sp.issparse(value):
            member, value = group.create_group(name), sp.csc_array(value)
            member.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            member["data"], member["ir"] = value.data, value.indices.astype("u8")
            member["jc"], kind = value.indptr.astype("u8"), "double"
        elif isinstance(value, list):
            cells = [put(refs, f"{name}{i}", cell).ref for i, cell in enumerate(value)]
            member, kind = group.create_dataset(name, data=[cells], dtype=h5py.ref_dtype), "cell"
        elif isinstance(value, str):
            codes = np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None]
            member, kind = group.create_dataset(name, data=codes), "char"
        else:
            member, kind = group.create_dataset(name, data=value.T, compression=3), "double"
        member.attrs["MATLAB_class"] = np.bytes_(kind)
        return member

    with h5py.File(path, "w", userblock_size=512) as file:
        refs = file.create_group("#refs#")
        for name, value in variables.items():
            put(file, name, value)
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def annotated(values, path="a.h5ad", **parts):
    with warnings.catch_warnings(action="ignore"):
        data = anndata.AnnData(values, **parts)
        with anndata.settings.override(allow_write_nullable_strings=True):
            (data.write_h5ad if path.endswith("h5ad") else data.write_zarr)(path)
    return path


def tenx(values):
    genes_by_cells = sp.csc_array(values.T)
    with h5py.File("a.h5", "w") as file:
        for name in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{name}"] = getattr(genes_by_cells, name)
        file["matrix/barcodes"] = [f"cell{i}".encode() for i in range(len(values))]
        file["matrix/features/name"] = [f"gene{i}".encode() for i in range(values.shape[1])]
    return "a.h5"


def untidy(values):
    """CSR with each entry split in two halves, the columns backwards, and a stored zero."""
    lines = [np.r_[np.tile(np.flatnonzero(row)[::-1], 2), 0] for row in values]
    data = [np.r_[row[line[:-1]] / 2, 0] for row, line in zip(values, lines, strict=True)]
    pointers = np.cumsum([0, *map(len, lines)])
    return sp.csr_array((np.concatenate(data), np.concatenate(lines), pointers), values.shape)


def saved(path, writer, *arguments, **settings):
    writer(path, *arguments, **settings)
    return path


def gzipped(path):
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes(), mtime=0))
    return f"{path}.gz"


DENSE = {
    "zarr 3": lambda a: zarr_array(a, chunks=(7, 5)),
    "zarr 2": lambda a: zarr_array(a, chunks=(len(a), 2), zarr_format=2),
    "zarr shards": lambda a: zarr_array(a, chunks=(4, 3), shards=(16, 9)),
    "zarr gzip": lambda a: zarr_array(a, compressors=zarr.codecs.GzipCodec()),
    "zarr transposed": lambda a: zarr_array(a, filters=zarr.codecs.TransposeCodec(order=(1, 0))),
    "zarr zip": zipped,
    "zarr zip of a folder": lambda a: zipped(a, folder=True),
    "hdf5": hdf5,
    "hdf5 big-endian columns": lambda a: hdf5(a.astype(">f8"), chunks=(len(a), 1)),
    "hdf5 gzip": lambda a: hdf5(a, chunks=(7, 5), compression="gzip", shuffle=True),
    "hdf5 lzf": lambda a: hdf5(a, chunks=(7, 5), compression="lzf", fletcher32=True),
    "mat 5": lambda a: mat5(A=a, compress=False),
    "mat 7": lambda a: mat5(A=a),
    "mat 7.3": lambda a: mat73(A=a),
    "npy": lambda a: saved("a.npy", np.save, a),
    "npy by columns": lambda a: saved("a.npy", np.save, np.asfortranarray(a)),
    "npz": lambda a: saved("a.npz", np.savez_compressed, A=a, y=np.arange(len(a))),
    "mtx array": lambda a: saved("a.mtx", scipy.io.mmwrite, a),
    "csv": lambda a: saved("a.csv", np.savetxt, a, delimiter=","),
    "tsv.gz": lambda a: gzipped(saved("a.tsv", np.savetxt, a, delimiter="\t")),
    "txt": lambda a: saved("a.txt", np.savetxt, a),
}
SPARSE = {
    "npz csr": lambda a: saved("a.npz", sp.save_npz, sp.csr_array(a)),
    "npz csc": lambda a: saved("a.npz", sp.save_npz, sp.csc_matrix(a), compressed=False),
    "npz coo": lambda a: saved("a.npz", sp.save_npz, untidy(a).tocoo()),
    "npz untidy": lambda a: saved("a.npz", sp.save_npz, untidy(a)),
    "mtx.gz": lambda a: gzipped(saved("a.mtx", scipy.io.mmwrite, sp.coo_array(a))),
    "mat 7 sparse": lambda a: mat5(A=sp.csc_array(a)),
    "mat 7.3 sparse": lambda a: mat73(A=sp.csc_array(a)),
}
# Formats whose matrix is always features.
CELLS = {
    "h5ad": annotated,
    "h5ad csr": lambda a: annotated(sp.csr_matrix(a)),
    "anndata zarr csc": lambda a: annotated(sp.csc_matrix(a), "a.zarr"),
    "10x": tenx,
}
FORMS = DENSE | SPARSE | CELLS


def features(rows=30, columns=11, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < 0.6)


def kernel(size=30, seed=0):
    points = features(size, seed=seed)
    products = points @ points.T
    return (products + products.T) / 2


REAL_FILES = {  # and their samples
    "10x_v3.h5": 1107,
    "AR10P_Kmatrix.mat": 130,
    "BBCSport.mat": 544,
    "MSRA25_uni.mat": 1799,
    "anndata_0.7.8.h5ad": 30,
    "hitech_sparse.mat": 2301,
    "jaffe_12k.mat": 213,
    "pbmc.h5ad": 700,
    "pbmc.zarr.zip": 700,
    "smfish.h5ad": 4530,
    "wisconsin_Kmatrix.mat": 265,
    "worm_neuron_cell.h5": 4186,
}


@contextmanager
def allocation():
    """Gives a function for the peak bytes that Python and NumPy allocated inside the block."""
    peaks = []
    tracemalloc.start()
    try:
        yield lambda: peaks[0]
    finally:
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
