"""NetCDF's conventions in HDF5 and in xarray's Zarr, with netCDF4 and xarray as the oracles."""

import warnings

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mkcf.io.dataset.labels import read_labels
from mkcf.io.dataset.loading import open_dataset
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from tests.io.forms import features, kernel, matrix_in, read, refusal

netCDF4, xarray = pytest.importorskip("netCDF4"), pytest.importorskip("xarray")

IDS, NAMES = [f"sité {i}" for i in range(30)], [f"f{i}" for i in range(11)]
CONTAINERS = ["NETCDF4", "NETCDF4_CLASSIC", 2, 3]  # or one of Zarr's formats


def saved(data, container):
    with warnings.catch_warnings(action="ignore"):
        if isinstance(container, str):
            data.to_netcdf("a.nc", format=container)
            return "a.nc"
        data.to_zarr("a.zarr", zarr_format=container)
        return "a.zarr"


def with_gaps(path):
    """The matrix with NaN where the file marks a value as missing."""
    options = ReadOptions(role="kernel", missing="skip")
    with open_dataset([path], options, Budget()) as dataset:
        return dataset.inputs[0].source.read(slice(None), slice(None), slice(None))[0]


@pytest.mark.parametrize(
    ("dtype", "odd", "attributes"),
    [
        ("u2", 0, {"_FillValue": 0, "scale_factor": 0.01, "add_offset": -10.0}),
        ("f4", 0, {"_FillValue": 0}),
        ("f4", 1e20, {"missing_value": np.float32(1e20)}),
        ("i2", -2, {"missing_value": np.int16([-1, -2])}),
        ("i2", 101, {"valid_range": np.int16([1, 100])}),
        ("i2", 101, {"valid_range": np.int16([1, 100]), "scale_factor": 10.0}),
        ("f8", -0.5, {"valid_min": 0.0}),
        ("f4", 200, {"valid_max": np.float32(100)}),
        ("i1", -1, {"_Unsigned": "true", "_FillValue": -1}),
        ("i2", -2, {"_Unsigned": "true", "valid_range": np.int16([0, -3])}),
        *((dtype, netCDF4.default_fillvals[dtype], {}) for dtype in ("i2", "u4", "i8", "f4", "f8")),
    ],
)
def test_every_mark_of_a_missing_value(dtype, odd, attributes):
    stored = np.random.default_rng(0).integers(1, 100, (12, 12)).astype(dtype)
    stored[5, 2] = odd
    attributes = dict(attributes)
    with netCDF4.Dataset("a.nc", "w") as file:
        axes = [file.createDimension(name, 12) for name in "xy"]
        variable = file.createVariable(
            "A", dtype, axes, fill_value=attributes.pop("_FillValue", None)
        )
        variable[:] = stored
        variable.setncatts(attributes)
    with netCDF4.Dataset("a.nc") as file:
        expected = file["A"][:].astype(float).filled(np.nan)
    assert np.argwhere(np.isnan(expected)).tolist() == [[5, 2]]
    assert "at row 5, column 2" in refusal("a.nc", role="features")
    assert_allclose(with_gaps("a.nc"), expected)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "_FillValue": 0, "scale_factor": 0.01, "add_offset": -50.0},
        {
            "dtype": "i1",
            "_FillValue": -1,
            "_Unsigned": "true",
            "scale_factor": 0.2,
            "add_offset": -25.0,
        },
        {"dtype": "f4", "_FillValue": -9999.0},
        {"dtype": "f8", "_FillValue": None, "missing_value": 1e20},
    ],
)
def test_what_xarray_encodes_is_decoded(container, encoding):
    values = kernel()
    values[5, 2] = np.nan
    data = xarray.Dataset({"A": (("x", "y"), values)})
    data["A"].encoding = encoding
    path = saved(data, container)
    with xarray.open_dataset(path) as file:
        expected = file["A"].values
    assert_allclose(expected, values, atol=0.11)
    assert "at row 5, column 2" in refusal(path, role="features")
    assert_allclose(with_gaps(path), expected, atol=1e-5)


@pytest.mark.parametrize("container", CONTAINERS)
def test_zero_is_a_value_unless_it_is_marked(container):
    counts = np.random.default_rng(0).poisson(1, (30, 11)).astype("i4")
    data = xarray.Dataset({"A": (("x", "y"), counts)})
    assert_array_equal(matrix_in(saved(data, container)), counts)


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        (np.uint8([0, 127, 128, 250]), {"_Unsigned": np.bytes_("true")}),
        (np.array([0, 127, 2**15, 65000], ">u2"), {"_Unsigned": "True"}),
        (np.uint8([0, 127, 128, 250]), {"valid_range": np.int16([0, 255])}),
        (np.int8([0, 127, -128, -5]), {"_Unsigned": "false"}),
    ],
)
def test_integers_stored_with_the_other_sign(values, attributes):
    values = np.tile(values, (3, 1))
    other = values.dtype.str.translate(str.maketrans("iu", "ui"))
    with h5py.File("a.nc", "w") as file:
        file.create_dataset("A", data=values.view(other)).attrs.update(attributes)
    assert_array_equal(matrix_in("a.nc"), values)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("ids", [IDS, np.arange(700, 730, dtype="i4")], ids=["text", "numbers"])
def test_coordinates_name_the_axes_and_are_no_data(container, ids):
    grid = ("site", "feature")
    data = xarray.Dataset(
        {
            "A": (grid, features(), {"ancillary_variables": "error"}),
            "error": (grid, features(seed=1)),
            "K": (("width", "site", "other"), [kernel(), kernel(seed=1)]),
            "kind": ("site", np.arange(30, dtype="i4") % 3),
        },
        {"site": ids, "feature": NAMES, "depth": (grid, features(seed=2))},
    )
    path, ids = saved(data, container), list(map(str, ids))
    dataset, values = read(path)
    assert list(values) == ["A", "K.0", "K.1"]
    assert (dataset.ids, dataset.inputs[0].feature_names) == (ids, NAMES)
    assert read(f"{path}::K")[0].ids == ids
    assert read_labels(f"{path}::kind", ReadOptions()).ids == ids
    assert_array_equal(matrix_in(f"{path}::depth"), features(seed=2))


def test_times_are_no_ids():
    days = np.arange(30).astype("M8[D]")
    data = xarray.Dataset({"A": (("time", "y"), features())}, {"time": days})
    assert read(saved(data, "NETCDF4"))[0].ids is None


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_ids_of_stations(container):
    stations = {"name": ("station", IDS, {"cf_role": "timeseries_id"}), "station": range(30)}
    data = xarray.Dataset({"A": (("station", "time"), features())}, stations)
    dataset, _ = read(saved(data, container))
    assert (dataset.ids, dataset.inputs[0].feature_names) == (IDS, None)
