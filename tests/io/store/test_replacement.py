"""A command that describes a result finishes on the one that it began with, or says why not."""

from pathlib import Path

import numpy as np
import pytest

import mkcf
from mkcf.io.store.results import ResultFolder
from tests.helpers import blobs
from tests.io.store.test_archive import Meddler, build

REPLACED = "replaced or removed while"


@pytest.mark.parametrize("part", ["factors", "trace"])
def test_a_results_parts_belong_to_its_run(part):
    build(0)
    mkcf.cluster("kernels.zarr", 4, "result")
    opened = ResultFolder(Path("result"))
    mkcf.cluster("kernels.zarr", 3, "result")
    with pytest.raises(mkcf.InputError, match=REPLACED):
        getattr(opened, part)()


@pytest.mark.parametrize("command", ["report", "markers", "export"])
def test_a_store_rebuilt_meanwhile_is_noticed(command):
    if command == "report":
        pytest.importorskip("jinja2")
    build(0)
    mkcf.cluster("kernels.zarr", 4, "result")
    with pytest.raises(mkcf.InputError, match=REPLACED):
        getattr(mkcf, command)("result", "out.h5ad", reporter=Meddler(lambda: build(1)))
    assert not Path("out.h5ad").exists()


@pytest.mark.parametrize("command", ["evaluate", "report"])
def test_a_sweep_run_again_meanwhile_is_not_scored(command):
    class Rerun(mkcf.Reporter):
        def note(self, message):
            if message.startswith("truth.npy"):
                build(1)
                mkcf.sweep("kernels.zarr", [3, 4], "sweep")

    if command == "report":
        pytest.importorskip("jinja2")
    build(0)
    mkcf.sweep("kernels.zarr", [3, 4], "sweep")
    np.save("truth.npy", blobs(60)[1])
    with pytest.raises(mkcf.InputError, match=REPLACED):
        getattr(mkcf, command)("sweep", truth="truth.npy", reporter=Rerun())
