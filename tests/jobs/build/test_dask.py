"""A real scheduler with two worker processes, all on 127.0.0.1."""

import fcntl
import os
import signal
import socket
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import mkcf
from tests.helpers import blobs, refused, run, write_zarr
from tests.io.dataset.test_compositions import check, jobs
from tests.jobs.build.interruptions import Meddler, finished_parts, start, wait_until
from tests.jobs.build.test_kernels import assert_same_stores

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


def test_a_build_outlives_a_killed_worker(client, large):
    source, plain = large
    victim = next(iter(client.run(os.getpid).values()))
    with start("build-kernels", source, "--scheduler", client.scheduler.address) as build:
        wait_until(lambda: len(finished_parts()) >= 8, build)
        os.kill(victim, signal.SIGKILL)
        assert len(finished_parts()) < 55
        message = build.stderr.read()
    assert build.returncode == 0, message
    assert_same_stores("kernels.zarr", plain)


@pytest.mark.parametrize("kind", ["kernels", "approx"])
def test_every_search_gives_the_plain_store(client, kind):
    X = blobs(3000)[0]
    write_zarr("data.zarr", K=X @ X.T if kind == "kernels" else X)
    mkcf.build_kernels("data.zarr", search="approx", scheduler=client.scheduler.address)
    assert_same_stores("kernels.zarr", mkcf.build_kernels("data.zarr", "plain", search="approx"))


def test_a_local_cluster_keeps_to_the_budget(large):
    options = "--scheduler", "local", "--threads", 2, "--max-memory", "340M"
    done = run("build-kernels", large[0], *options)
    assert done.peak_mib < 340  # of the largest of the processes
    assert_same_stores("kernels.zarr", large[1])


def test_bad_data_on_a_worker_is_named(client):
    kernel = np.ones((300, 300))
    kernel[200, 7] = np.inf
    np.save("k.npy", kernel)
    with pytest.raises(mkcf.InputError, match="inf at row 200, column 7"):
        mkcf.build_kernels("k.npy", role="kernel", scheduler=client.scheduler.address)


def test_a_worker_that_cannot_see_the_input_says_so(client):
    np.save("k.npy", np.ones((300, 300)))
    with Path("k.npy").open("rb") as file:
        private = f"/dev/fd/{fcntl.fcntl(file, fcntl.F_DUPFD, 900)}"  # only this process has it
        with pytest.raises(mkcf.MkcfError, match=r"worker cannot read.*does not exist"):
            mkcf.build_kernels(private, scheduler=client.scheduler.address)
        os.close(int(Path(private).name))


def test_an_input_that_changes_under_the_workers_is_noticed(client):
    np.save("k.npy", np.ones((300, 300)))
    overwrite = Meddler("Finding neighbours", lambda: np.save("k.npy", np.eye(300)))
    with pytest.raises(mkcf.InputError, match=r"k\.npy changed while"):
        mkcf.build_kernels("k.npy", scheduler=client.scheduler.address, reporter=overwrite)
    assert [path.name for path in Path().iterdir()] == ["k.npy"]


@settings(max_examples=4)
@given(jobs)
def test_an_assembled_data_set_gives_the_plain_store(client, job):
    check(job, partial(mkcf.build_kernels, scheduler=client.scheduler.address))


def test_an_unreachable_scheduler_is_named():
    np.save("x.npy", blobs()[0])
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        assert f"answers at {address}" in refused("build-kernels", "x.npy", "--scheduler", address)
    assert [path.name for path in Path().iterdir()] == ["x.npy"]
