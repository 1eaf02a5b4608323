"""The commands as a shell user meets them."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr

import mkcf
from benchmarks.process import MKCF, measure
from mkcf.core.metrics import scores
from tests.helpers import blobs, gaussian_kernel, labels_in, read_tsv, refused, run, write_zarr


@pytest.fixture
def truth():
    X, truth = blobs()
    write_zarr("data.zarr", rbf=gaussian_kernel(X), linear=X @ X.T, truth=truth)
    return truth


@pytest.fixture
def store(truth):
    return mkcf.build_kernels("data.zarr")


def test_the_two_commands_as_typed(truth):
    build, cluster = run("build-kernels", "data.zarr"), run("cluster", "--method", "smkcf", "-k", 4)
    assert build.stdout == cluster.stdout == ""
    assert "\x1b" not in build.stderr + cluster.stderr
    labels, trace = read_tsv("smkcf-k4/labels.tsv"), read_tsv("smkcf-k4/trace.tsv")
    assert list(labels) == ["id", "cluster", "confidence"]
    assert labels["id"] == list(map(str, range(200)))
    assert scores(labels["cluster"], truth)["acc"] == 1
    assert list(trace)[:2] == ["iteration", "objective"]
    assert trace["iteration"][0] == "0"
    summary = json.loads(Path("smkcf-k4/run.json").read_text())
    assert summary["objective"] == float(trace["objective"][-1])
    assert sum(summary["kernel_weights"].values()) == pytest.approx(1)
    U = zarr.open_group("smkcf-k4/factors.zarr", mode="r")["U"][:]
    np.testing.assert_array_equal(U.argmax(axis=1), labels_in("smkcf-k4"))
    score = run("evaluate", "smkcf-k4/labels.tsv", "data.zarr::truth", "--json").stdout
    assert json.loads(score) == pytest.approx(dict.fromkeys(scores([0], [0]), 1))


def test_labels_go_down_a_pipe(store):
    piped = run("cluster", "-k", 7, "-o", "-", "--quiet")
    assert piped.stderr == ""
    assert sorted(path.name for path in Path().iterdir()) == ["data.zarr", "kernels.zarr"]
    sizes = np.bincount(mkcf.cluster(store, 7, "result").labels)
    assert (np.diff(sizes) <= 0).all()
    assert piped.stdout == Path("result/labels.tsv").read_text()


def test_a_closed_pipe_ends_quietly(store):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*MKCF, "cluster", "-k", "4", "-o", "-", "-q"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_terminal_gets_progress_bars(truth):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*MKCF, "build-kernels", "data.zarr"], stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while piece := os.read(screen, 4096):
                shown += piece
    assert b"Finding neighbours" in shown


def test_a_result_is_replaced_and_the_users_files_are_spared(store):
    mkcf.cluster(store, 4, "result")
    Path("result/notes.txt").write_text("mine")
    mkcf.cluster(store, 3, "result")
    assert labels_in("result").max() == 2
    assert Path("result/notes.txt").read_text() == "mine"


def test_the_recorded_command_repeats_the_run(store):
    first = mkcf.cluster(store, 6, preset="paper", seed=3, kernels=["rbf"], max_iter=np.int64(4))
    run(*first.run["command"].split()[1:])
    np.testing.assert_array_equal(labels_in("smkcf-k6"), first.labels)


def test_a_dry_run_says_the_cost_and_writes_nothing(truth):
    message = run("build-kernels", "data.zarr", "--dry-run", "--top-k", 500).stderr
    assert "Keeping 199 neighbours, not 500" in message
    assert "Reading 625 KiB" in message
    assert [path.name for path in Path().iterdir()] == ["data.zarr"]


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("build-kernels typo.zarr -o new", 1, "typo.zarr does not exist"),
        ("build-kernels data.zarr -k 10", 2, "--neighbors"),
        ("build-kernels data.zarr --neighbors 0", 2, "--neighbors must be 1 or more"),
        ("build-kernels data.zarr --part 0/3", 2, "I from 1 to N"),
        ("build-kernels data.zarr --max-memory lots", 2, "256M"),
        ("build-kernels data.zarr -o new --max-memory 50M", 1, "Use --max-memory 2"),
        ("build-kernels data.zarr small.npy -o new", 1, "has 200 samples (200 x 200) but"),
        ("build-kernels data.zarr -o small.npy/store", 1, "Could not write"),
        ("cluster --min-size 0", 2, "--min-size must be 1 or more"),
        ("cluster -k 0", 2, "not a number of clusters"),
        ("cluster -k 201", 1, "200 samples, too few for 201 clusters"),
        ("cluster -k 4 --max-memory 50M", 1, "Use --max-memory 2"),
        ("cluster -k 4 --kernels poly", 2, "no kernel named 'poly'"),
        ("cluster -k 4 --alpha 1", 2, "--method asnmf-srp"),
        ("cluster data.zarr -k 4", 1, "data.zarr is not an mkcf store"),
        ("cluster nowhere -k 4", 1, "mkcf build-kernels"),
    ],
)
def test_a_bad_call_is_explained_and_leaves_nothing(store, command, code, words):
    np.save("small.npy", np.eye(30))
    before = sorted(Path().iterdir())
    assert words in refused(*command.split(), code=code)
    assert sorted(Path().iterdir()) == before


def test_debug_shows_the_traceback():
    assert "Traceback" in run("cluster", "-k", 2, "--debug", check=False).stderr


def test_the_environment_sets_the_budget(store):
    environment = os.environ | {"MKCF_MAX_MEMORY": "64M"}
    assert "memory budget" in refused("cluster", "-k", 4, env=environment)


def test_inspect_knows_inputs_stores_and_results(store):
    mkcf.cluster(store, 4, "result")
    for path, kind in (("data.zarr", "input"), (store, "store"), ("result", "result")):
        described = json.loads(run("inspect", path, "--json").stdout)
        assert (described["kind"], described["samples"]) == (kind, 200)
    assert "rbf@10" in run("inspect", store).stdout


@pytest.mark.parametrize(
    "command", ["--help", "--version", "inspect kernels.zarr", "evaluate result data.zarr::truth"]
)
def test_light_commands_do_not_import_numba(store, command):
    mkcf.cluster(store, 4, "result")
    imports = measure(sys.executable, "-X", "importtime", "-m", "mkcf", *command.split()).stderr
    assert "mkcf.cli" in imports
    assert "numba" not in imports
