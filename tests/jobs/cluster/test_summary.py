"""The warnings of a clustering."""

import numpy as np
import pytest

import mkcf
from mkcf.progress import Reporter
from tests.helpers import blobs
from tests.jobs.cluster.common import built


class Warnings(Reporter):
    text = ""

    def warn(self, message):
        self.text += message + "\n"


def with_zero_rows():
    features = blobs(100)[0]
    features[:30] = 0
    return features


@pytest.mark.parametrize(
    ("data", "role", "count"),
    [
        (with_zero_rows(), "features", 30),
        (np.ones((100, 100)), "kernel", 100),
    ],
)
@pytest.mark.parametrize("clusters", [3, "auto"])
def test_degenerate_samples_are_counted_and_get_no_confidence(data, role, count, clusters):
    result = mkcf.cluster(built(data, role=role), clusters, reporter=(warnings := Warnings()))
    assert f"{count} of 100 samples are all zero, or equally near" in warnings.text
    assert np.flatnonzero(result.confidence == 0).tolist() == list(range(count))


@pytest.mark.parametrize(
    ("shift", "options", "warns"), [(50, {}, True), (0, {}, False), (50, {"batch": "input"}, False)]
)
def test_clusters_that_follow_the_stacked_files_are_pointed_out(shift, options, warns):
    features = blobs(200, clusters=2)[0]
    np.save("first.npy", features[:100])
    np.save("second.npy", features[100:] + shift)
    store = built(["first.npy", "second.npy"], stack=True, **options)
    mkcf.cluster(store, 2, reporter=(warnings := Warnings()))
    assert ("--batch input" in warnings.text) == warns


def test_identical_rows_are_one_cluster():
    result = mkcf.cluster(built(np.ones((100, 3))))
    assert result.run["cluster_sizes"] == [100]
