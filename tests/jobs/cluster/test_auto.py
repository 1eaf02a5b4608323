"""`-k auto`, small clusters, and views that differ."""

import numpy as np
import pytest

import mkcf
from tests.jobs.cluster.common import Notes, accuracy, built, clustered


def groups(sizes, dimensions=10):
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centers = rng.normal(0, 6 if dimensions > 2 else 30, (len(sizes), dimensions))
    return centers[truth] + rng.standard_normal((len(truth), dimensions)), truth


SIZES = [[300] * 3, [1980, 20], [1000, 1000, 8], [600] * 3 + [25] * 5]


@pytest.mark.parametrize("dimensions", [2, 10])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_separate_groups_are_the_clusters_however_uneven(sizes, dimensions):
    features, truth = groups(sizes, dimensions)
    store = built(features, scale="none")
    for clusters in (len(sizes), "auto"):
        assert accuracy(mkcf.cluster(store, clusters), truth) == 1


def test_many_clusters_are_counted():
    features, truth = groups([30] * 80, 20)
    assert accuracy(clustered(features, "auto", notes := Notes()), truth) == 1
    assert "80 groups stand apart" in notes.text
    assert "The choice was clear" in notes.text


def test_a_group_under_the_least_size_is_no_cluster():
    store = built(groups([500, 500, 30])[0])
    assert np.bincount(mkcf.cluster(store, min_size=50).labels + 1).tolist() == [30, 500, 500]
    assert min(mkcf.cluster(store, 3, min_size=50).run["cluster_sizes"]) >= 50
    assert min(mkcf.cluster(store, 3, min_size=30).run["cluster_sizes"]) == 30


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_sweep_ranks_first_the_number_that_auto_chooses(preset):
    store = built(groups([400, 300, 200])[0], preset=preset)
    table = mkcf.sweep(store, range(1, 7))
    assert table["clusters"][table["rank"].index(1)] == mkcf.cluster(store).run["clusters"] == 3


def test_a_sweep_of_one_cloud_ranks_one_cluster_first():
    assert mkcf.sweep(built(groups([1000])[0]), [1, 2, 5])["rank"][0] == 1


@pytest.mark.parametrize("clusters", [6, "auto"])
def test_unrelated_views_that_each_tell_part_are_combined(clusters):
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 6, 1200)
    views = [rng.standard_normal((1200, 5)) + 4 * part[:, None] for part in divmod(truth, 2)]
    result = clustered([*views, rng.standard_normal((1200, 5))], clusters)
    assert accuracy(result, truth) == 1
    assert list(result.run["array_weights"].values()) == pytest.approx([0.5, 0.5, 0])


def test_a_view_of_random_categories_does_not_cut_across_related_views():
    rng, (features, truth) = np.random.default_rng(1), groups([200] * 4)
    views = [features[:, :5], features[:, 5:], np.eye(3)[rng.integers(0, 3, 800)]]
    assert accuracy(clustered(views, 4), truth) == 1


def test_hundreds_of_clusters_that_touch_are_counted():
    rng, truth = np.random.default_rng(0), np.arange(12_000) % 400
    features = rng.normal(0, 1.6, (400, 32))[truth] + rng.standard_normal((12_000, 32))
    assert accuracy(clustered(features, "auto"), truth) > 0.97
