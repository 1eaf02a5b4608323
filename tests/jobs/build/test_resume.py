"""Builds that are killed, split into shares, or started twice."""

import re
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

import mkcf
from mkcf.jobs.build.parts import Shares
from tests.helpers import blobs, refused, run, write_zarr
from tests.jobs.build.interruptions import finished_parts, start, wait_until
from tests.jobs.build.test_kernels import assert_same_stores

POINTS = {
    "first part": lambda: len(finished_parts()) >= 1,
    "half way": lambda: len(finished_parts()) >= 25,
    "merge": Path("kernels.zarr.partial/store/rankings").exists,
}


@pytest.mark.parametrize(
    ("point", "how", "code"),
    [
        ("first part", signal.SIGKILL, -9),
        ("half way", signal.SIGKILL, -9),
        ("merge", signal.SIGKILL, -9),
        ("half way", signal.SIGINT, 130),
        ("half way", signal.SIGTERM, 143),
    ],
)
def test_a_killed_build_goes_on_from_its_parts(large, point, how, code):
    source, plain = large
    with start("build-kernels", source, "--threads", 2) as build:
        wait_until(POINTS[point], build)
        build.send_signal(how)
        assert "Traceback" not in build.stderr.read()
    assert build.returncode == code
    assert not Path("kernels.zarr").exists()
    with pytest.raises(mkcf.InputError, match=f"not finished.*mkcf build-kernels {source}"):
        mkcf.cluster("kernels.zarr", 3)
    done = len(finished_parts())
    assert f"{done} of 55 parts were done" in run("build-kernels", source).stderr
    assert_same_stores("kernels.zarr", plain)
    assert [path.name for path in Path().iterdir()] == ["kernels.zarr"]


def test_a_full_disk_keeps_the_finished_parts(large):
    source, plain = large
    mkcf.build_kernels(source, part="1/2")
    done = finished_parts()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))  # noqa: E731
    message = refused("build-kernels", source, preexec_fn=limit)
    assert "Could not write kernels.zarr" in message
    assert "ulimit -f" in message
    assert finished_parts() == done
    assert_same_stores(mkcf.build_kernels(source), plain)


def test_a_full_disk_before_any_part_leaves_nothing(large):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))  # noqa: E731
    assert "ulimit -f" in refused("build-kernels", large[0], preexec_fn=limit)
    assert not any(Path().iterdir())


def test_shares_run_at_once_twice_or_not_at_all(large):
    source, plain = large
    shares = [start("build-kernels", source, "--part", f"{i}/4") for i in (3, 1, 3)]
    for share in shares:
        assert "This share is done" in share.communicate()[1]
    assert 24 <= len(finished_parts()) <= 31
    spoilt = finished_parts()[0]
    spoilt.write_bytes(spoilt.read_bytes()[:-200])
    assert_same_stores(mkcf.build_kernels(source), plain)


@pytest.mark.parametrize("kind", ["kernels", "approx"])
def test_all_shares_together_leave_only_the_merge(kind):
    X = blobs(3000)[0]
    write_zarr("data.zarr", K=np.stack([X @ X.T, (X @ X.T) ** 2]) if kind == "kernels" else X)
    for share in ("2/3", "3/3", "1/3"):
        mkcf.build_kernels("data.zarr", search="approx", part=share)
    assert re.search(
        r" (\d+) of \1 parts", run("build-kernels", "data.zarr", "--search=approx").stderr
    )
    assert_same_stores("kernels.zarr", mkcf.build_kernels("data.zarr", "plain", search="approx"))


def test_shares_are_balanced_across_searches():
    shares, loads = Shares(7), np.zeros(8)
    for work in ([1.0] * 45 + [0.5] * 10, [2.0], [2.0], [0.3] * 9):
        np.add.at(loads, shares.deal(work), work)
    assert loads[0] == 0
    assert np.ptp(loads[1:]) <= 2


def test_parts_of_another_input_or_option_are_never_mixed_in():
    np.save("data.npy", blobs(3000, seed=1)[0])
    mkcf.build_kernels("data.npy", part="1/1")
    np.save("data.npy", blobs(3000, seed=2)[0])
    mkcf.build_kernels("data.npy", part="1/1", scale="unit")
    message = run("build-kernels", "data.npy").stderr
    assert "Ignoring the parts of an earlier build" in message
    assert "were done" not in message
    assert_same_stores("kernels.zarr", mkcf.build_kernels("data.npy", "plain"))


def test_two_plain_builds_take_turns(large):
    source, plain = large
    builds = [start("build-kernels", source) for _ in range(2)]
    messages = "".join(build.communicate()[1] for build in builds)
    assert [build.returncode for build in builds] == [0, 0]
    assert messages.count("Wrote kernels.zarr") == messages.count("is up to date") == 1
    assert_same_stores("kernels.zarr", plain)
    assert [path.name for path in Path().iterdir()] == ["kernels.zarr"]


def test_an_interrupted_clustering_leaves_the_earlier_result(large):
    mkcf.cluster(large[1], 3, "result")
    before = Path("result/run.json").read_text()
    endless = "--preset", "paper", "--tol", 0, "--max-iter", 10**9
    with start("cluster", large[1], "-k", 3, "-o", "result", *endless) as job:
        assert any("objective" in line for line in job.stderr)  # the trace, while it runs
        job.terminate()
    assert Path("result/run.json").read_text() == before
    assert [path.name for path in Path().iterdir()] == ["result"]
