"""`-k` with a range or a list."""

from pathlib import Path

import numpy as np
import pytest

import mkcf
from mkcf.core.metrics import scores
from mkcf.errors import InputError
from tests.helpers import blobs, labels_in, read_tsv, run
from tests.jobs.cluster.common import built


@pytest.fixture
def store():
    return built(blobs(400, clusters=5)[0])


def test_a_sweep_writes_each_result_and_suggests_the_true_count(store):
    done = run("cluster", store, "-k", "2..9")
    table = read_tsv("smkcf-sweep/sweep.tsv")
    assert table["clusters"] == list("23456789")
    assert "best first: 5," in done.stderr
    assert table["suggested"][3] == "1"
    for count, smallest in zip(range(2, 10), table["smallest"], strict=True):
        sizes = np.bincount(labels_in(f"smkcf-sweep/smkcf-k{count}"))
        assert (len(sizes), sizes.min()) == (count, int(smallest))
    assert scores(labels_in("smkcf-sweep/smkcf-k5"), blobs(400, clusters=5)[1])["acc"] == 1
    piped = run("cluster", store, "-k", "2..9", "-o", "-")
    assert piped.stdout == Path("smkcf-sweep/sweep.tsv").read_text()


@pytest.mark.parametrize("options", [{"preset": "paper"}, {"method": "asnmf-srp"}])
def test_other_methods_and_presets_sweep_too(store, options):
    assert mkcf.sweep(store, [5, 1, 3], **options)["clusters"] == [1, 3, 5]


def test_a_second_sweep_replaces_the_first_and_spares_the_users_files(store):
    mkcf.sweep(store, [2, 3], "out")
    Path("out/smkcf-k2/notes.txt").write_text("mine")
    mkcf.sweep(store, [3, 4], "out")
    assert [path.name for path in Path("out/smkcf-k2").iterdir()] == ["notes.txt"]
    assert read_tsv("out/sweep.tsv")["clusters"] == ["3", "4"]


def test_a_sweep_replaces_nothing_of_the_users(store):
    Path("out").mkdir()
    Path("out/sweep.tsv").write_text("mine")
    with pytest.raises(InputError, match="does not belong to an mkcf sweep"):
        mkcf.sweep(store, [2, 3], "out")
    assert Path("out/sweep.tsv").read_text() == "mine"
