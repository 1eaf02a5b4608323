"""Outputs take the place of earlier ones, whole, and spare everything else."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mkcf
from mkcf.io.store.atomic import OutputFolder
from tests.helpers import blobs, entries, labels_in

NAMES = ("run.json", "table", "arrays")


def output():
    def earlier(path):
        return NAMES if (path / "run.json").exists() else ()

    return OutputFolder(Path("out"), "output", NAMES, earlier, "arrays/chunk")


def write(text):
    with output().filling() as staged:
        (staged / "arrays").mkdir()
        for name in ("run.json", "table", "arrays/chunk"):
            (staged / name).write_text(text)


def contents(folder="out"):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def killed_at(step):
    """Run the replacement in a child that dies without unwinding, just before its nth move."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    moves = iter(range(step))

    def count(event, _):
        if event in ("os.rename", "os.rmdir") and next(moves, None) is None:
            os._exit(9)

    try:
        sys.addaudithook(count)
        write("new")
    finally:
        os._exit(0)


@pytest.fixture
def store():
    return mkcf.build_kernels(blobs(60)[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_replacement_killed_at_any_step_leaves_one_whole_output():
    mine, outcomes = {"log": "mine", "arrays/notes": "mine"}, []
    write("old")
    for name, text in mine.items():
        Path("out", name).write_text(text)
    while killed_at(len(outcomes)):
        if Path("out/run.json").exists():
            assert len({contents()[name] for name in ("run.json", "table", "arrays/chunk")}) == 1
        output().prepare()
        outcomes.append(contents()["run.json"])
        assert contents()["table"] == contents()["arrays/chunk"] == outcomes[-1]
        write("old")
        assert contents() == mine | dict.fromkeys(("run.json", "table", "arrays/chunk"), "old")
    assert set(outcomes) == {"old", "new"}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_rerun_removes_what_a_killed_run_left():
    assert killed_at(0)
    assert entries() == [".out.partial"]
    write("again")
    assert entries() == ["out"]


def test_writers_of_one_output_take_turns():
    with ThreadPoolExecutor(8) as writers:
        list(writers.map(write, map(str, range(40))))
    assert len(contents()) == 3
    assert len(set(contents().values())) == 1
    assert entries() == ["out"]


def test_a_folder_may_hold_an_open_log(store):
    Path("out").mkdir()
    with Path("out/log.txt").open("w") as log:
        mkcf.cluster(store, 4, "out")
        mkcf.cluster(store, 3, "out")
        log.write("kept")
    assert Path("out/log.txt").read_text() == "kept"
    assert labels_in("out").max() == 2


def test_the_working_directory_may_be_the_output(store):
    here = Path.cwd().stat().st_ino
    mkcf.cluster(store, 4, ".")
    assert Path.cwd().stat().st_ino == here
    assert entries() == [
        "clusters.tsv",
        "factors.zarr",
        store.name,
        "labels.tsv",
        "levels.tsv",
        "run.json",
        "trace.tsv",
    ]


@pytest.mark.parametrize("name", ["labels.tsv", "run.json", ".zgroup", "sweep.tsv"])
def test_a_users_file_under_one_of_our_names_is_refused(store, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(mkcf.InputError, match=f"{name} exists"):
        mkcf.cluster(store, 4, "out")
    assert contents() == {name: "mine"}


def test_a_sweep_spares_results_that_it_did_not_write(store):
    mkcf.sweep(store, [2, 3], "sweep")
    separate = ["sweep/smkcf-k5", "sweep/nmf-k2", "sweep/smkcf-k2/inner"]
    for place in separate:
        mkcf.cluster(store, 5, place)
    mkcf.sweep(store, [2, 4], "sweep")
    assert not Path("sweep/smkcf-k3").exists()
    with pytest.raises(mkcf.InputError, match="smkcf-k5 exists"):
        mkcf.sweep(store, [4, 5], "sweep")
    assert [labels_in(place).max() for place in separate] == [4, 4, 4]
