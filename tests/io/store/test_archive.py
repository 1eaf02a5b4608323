"""A command finishes on the store that it began with, or says why it cannot."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mkcf
from mkcf.io.store.archive import CHUNK_BYTES
from mkcf.io.store.store import Store
from tests.helpers import blobs, write_zarr

COMMANDS = {
    "cluster": lambda **more: mkcf.cluster("kernels.zarr", 4, "out", **more),
    "nmf": lambda **more: mkcf.cluster("kernels.zarr", 4, "out", method="nmf", **more),
    "sweep": lambda **more: mkcf.sweep("kernels.zarr", [3, 4], "out", **more),
    "predict": lambda **more: mkcf.predict("result", blobs(60)[0], "out", **more),
    "export": lambda **more: mkcf.export("kernels.zarr", "out", **more),
}


def build(seed):
    order = np.random.default_rng(seed).permutation(60)
    ids = np.array([f"s{i}" for i in order], np.dtypes.StringDType())
    mkcf.build_kernels(write_zarr(f"{seed}.zarr", X=blobs(60)[0][order], ids=ids), force=True)


class Meddler(mkcf.Reporter):
    """Acts once the command has begun its first stage."""

    def __init__(self, action):
        self.actions = [action]

    def stage(self, name, total=None):
        while self.actions:
            self.actions.pop()()
        return super().stage(name, total)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("action", [lambda: build(1), lambda: shutil.rmtree("kernels.zarr")])
def test_a_store_that_changes_is_not_mixed_with_its_successor(command, action):
    build(0)
    mkcf.cluster("kernels.zarr", 4, "result")
    with pytest.raises(mkcf.InputError, match="replaced or removed while"):
        COMMANDS[command](reporter=Meddler(action))
    assert not Path("out").exists()


def test_long_ids_are_stored_in_small_chunks_of_known_size():
    ids = [f"{i:é>20000}" for i in range(200)]
    data = write_zarr("data.zarr", X=blobs()[0], ids=np.array(ids, np.dtypes.StringDType()))
    store = Store(mkcf.build_kernels(data))
    blocks = [block for _, block in store.id_blocks()]
    assert [name for block in blocks for name in block] == ids
    assert max(len("".join(block)) for block in blocks) <= CHUNK_BYTES
    assert store.ids_memory() == pytest.approx(len("".join(ids).encode()), rel=0.01)
