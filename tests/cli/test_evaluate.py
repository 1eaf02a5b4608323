import json
from pathlib import Path

import pytest

from tests.helpers import refused, run

HEADER = "id\tcluster\tconfidence\n"


def write_labels(ids):
    rows = (f"{name}\t{label}\t1\n" for name, label in zip(ids, "0011", strict=True))
    Path("labels.tsv").write_text(HEADER + "".join(rows))


def accuracy(truth, *options):
    done = run("evaluate", "labels.tsv", "-", "--json", *options, input=truth)
    return json.loads(done.stdout)["acc"], done.stderr


def test_rows_are_joined_on_id():
    write_labels("abcd")
    assert accuracy("id,label\nd,x\na,y\nextra,z\nc,x\nb,y\n")[0] == 1


def test_rows_without_ids_are_paired_in_order():
    write_labels("abcd")
    assert accuracy("5\n5\n5\n7\n")[0] == 0.75


def test_samples_without_a_true_label_are_counted():
    write_labels("abcd")
    score, message = accuracy("id,label\na,x\nb,x\nc,NA\n")
    assert score == 1
    assert "2 of the 4 samples" in message


@pytest.mark.parametrize(
    ("ids", "truth", "words"),
    [
        ("abcd", "1\n1\n2\n", "has 4 labels but"),
        ("abcd", "id,label\ne,x\nf,x\ng,y\nh,y\n", "share no id"),
        ("abcd", "id,label\na,x\na,x\nc,y\nd,y\n", "more than once"),
        ("0123", "id,label\n1,x\n2,x\n3,y\n4,y\n", "numbers its samples from 0"),
    ],
)
def test_a_doubtful_pairing_is_refused(ids, truth, words):
    write_labels(ids)
    assert words in refused("evaluate", "labels.tsv", "-", input=truth)
    if truth.startswith("id"):
        assert accuracy(truth, "--id-column", "none")[0] == 1
