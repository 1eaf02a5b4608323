"""The store on disk: when it is replaced, and how damage is noticed."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest

import mkcf
from mkcf import InputError
from mkcf.io.store.store import Store
from tests.helpers import blobs, gaussian_kernel, refused, run, write_zarr


@pytest.fixture
def store():
    return mkcf.build_kernels(write_zarr("data.zarr", rbf=gaussian_kernel(blobs()[0])))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_manifest(store, **changes):
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["attributes"]["mkcf"] |= changes
    (store / "zarr.json").write_text(json.dumps(metadata))


def test_the_same_build_is_up_to_date(store):
    before = snapshot(".")
    assert "up to date" in run("build-kernels", Path("data.zarr").resolve()).stderr
    assert snapshot(".") == before


def test_other_options_or_a_changed_input_need_force(store):
    with pytest.raises(InputError, match="--force"):
        mkcf.build_kernels("data.zarr", neighbors=8)
    os.utime("data.zarr/rbf/c/0/0", (0, 0))
    with pytest.raises(InputError, match="--force"):
        mkcf.build_kernels("data.zarr")


def test_force_rebuilds_and_spares_the_users_files(store):
    for name in ("notes.txt", "kernels/2/mine.txt"):
        (store / name).write_text(name)
    mkcf.build_kernels("data.zarr", preset="paper", force=True)
    assert list(mkcf.read_kernels(store)) == ["rbf"]
    assert (store / "notes.txt").read_text() == "notes.txt"
    assert [path.name for path in (store / "kernels/2").iterdir()] == ["mine.txt"]
    assert sorted(path.name for path in Path().iterdir()) == ["data.zarr", "kernels.zarr"]


def test_a_store_survives_a_failed_rebuild(store):
    kernel = gaussian_kernel(blobs()[0])
    kernel[150, 3] = np.nan
    write_zarr("bad.zarr", rbf=kernel)
    before = snapshot(".")
    with pytest.raises(InputError, match="NaN at row 150, column 3"):
        mkcf.build_kernels("bad.zarr", role="kernel", force=True)
    assert snapshot(".") == before


@pytest.mark.parametrize("place", ["data.zarr", "folder/file", "data.zarr/rbf"])
def test_what_is_not_ours_is_never_replaced(store, place):
    Path("folder").mkdir()
    Path("folder/file").write_text("mine")
    before = snapshot(".")
    with pytest.raises(InputError, match=r"will not replace|never changes"):
        mkcf.build_kernels("data.zarr", place, force=True)
    with pytest.raises(InputError, match="will not replace"):
        mkcf.cluster(store, 4, place)
    assert snapshot(".") == before


def test_an_input_is_never_written_to():
    store = mkcf.build_kernels(write_zarr("data.zarr", X=blobs()[0]))
    with pytest.raises(InputError, match="lies inside an input"):
        mkcf.build_kernels("data.zarr", "data.zarr/new/store")
    with pytest.raises(InputError, match="is an input"):
        mkcf.build_kernels(f"{store}::views/0/X", store, force=True)


def test_a_partial_folder_that_is_not_ours_is_left_alone():
    Path("kernels.zarr.partial/store").mkdir(parents=True)
    with pytest.raises(InputError, match="will not replace"):
        mkcf.build_kernels(blobs()[0])
    assert Path("kernels.zarr.partial/store").exists()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("file", ["kernels/1/data/c/0", "patterns/0/indices/c/0"])
def test_a_damaged_chunk_is_noticed(store, damage, file):
    damage(store / file)
    with pytest.raises(InputError, match=f"damaged.*{file[:-4]}.*--force"):
        mkcf.cluster(store, 4)
    with pytest.raises(InputError, match="damaged"):
        dict(mkcf.read_kernels(store))


def test_a_damaged_store_is_not_up_to_date_and_can_be_rebuilt(store):
    flip_a_bit(store / "rankings/0/values/c/0/0")
    assert "damaged" in refused("inspect", store)
    with pytest.raises(InputError, match=r"damaged.*--force"):
        mkcf.build_kernels("data.zarr")
    mkcf.build_kernels("data.zarr", force=True)
    run("inspect", store)


def test_damaged_metadata_is_noticed(store):
    layout = store / "kernels/0/degree/zarr.json"
    layout.write_text(layout.read_text().replace("float32", "int32").replace("0.0", "0"))
    with pytest.raises(InputError, match="not the array that was written"):
        mkcf.cluster(store, 4)
    edit_manifest(store, samples=199)
    with pytest.raises(InputError, match="checksum"):
        mkcf.cluster(store, 4)


def test_a_newer_format_is_refused(store):
    edit_manifest(store, format_version=4)
    with pytest.raises(InputError, match=r"too new.*Upgrade"):
        mkcf.read_kernels(store)


def test_a_store_of_an_older_format_is_built_again_by_the_same_command():
    np.save("x.npy", blobs()[0])
    store = mkcf.build_kernels("x.npy", search="exact")  # which was the default
    metadata = json.loads((store / "zarr.json").read_text())
    manifest = metadata["attributes"]["mkcf"]
    manifest["format_version"] = 2
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    metadata["attributes"]["mkcf_crc32"] = zlib.crc32(text.encode())
    (store / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="other options"):
        mkcf.build_kernels("x.npy", neighbors=5)
    assert Store(mkcf.build_kernels("x.npy")).format_version == 3
