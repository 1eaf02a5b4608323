"""The five promises of docs/defaults.md, on seeded random data."""

import numpy as np
import pytest
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score

import mkcf
from tests.jobs.cluster.common import built, clustered

SIZES = [[3, 3], [4, 4, 4], [400, 1], [500, 60, 7, 2, 1, 1], [25] * 30, [2] * 15 + [1] * 6]
FORMS = {
    "features": lambda points, _: (points, {"scale": "none", "metric": "euclidean"}),
    "distances": lambda _, distances: (distances, {"role": "distance"}),
    "kernel": lambda _, distances: (1 / (1 + distances), {"role": "kernel"}),
    "sparse": lambda _, distances: (
        csr_array(np.exp(-distances) * (distances < 2)),
        {"role": "kernel"},
    ),
}


def far_apart(sizes, seed):
    """Groups no wider than 1, and at least 6 apart."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    points = rng.standard_normal((len(truth), rng.choice([3, 8, 30])))
    points /= 2 * np.linalg.norm(points, axis=1).max()
    centers = rng.standard_normal((len(sizes), points.shape[1]))
    return points + centers[truth] * 7 / pdist(centers).min(), truth


def is_same(labels, truth):
    return labels.min() >= 0 and adjusted_rand_score(truth, labels) == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: f"{len(sizes)} in {sum(sizes)}")
def test_groups_that_are_plainly_apart_are_found(sizes, form):
    points, truth = far_apart(sizes, seed=len(sizes))
    data, options = FORMS[form](points, squareform(pdist(points)))
    store = built(data, **options)
    for clusters in (len(sizes), "auto"):
        assert is_same(mkcf.cluster(store, clusters).labels, truth)


@pytest.mark.parametrize("method", ["asnmf-srp", "nmf"])
def test_the_nmf_methods_find_them_too_and_spend_no_concept_on_small_ones(method):
    points, truth = far_apart(SIZES[3], seed=0)
    result = mkcf.cluster(built(points, scale="none", metric="euclidean"), method=method)
    assert is_same(result.labels, truth)
    assert result.factors["U"].any(axis=0).tolist() == [True, True, False, False, False, False]
    np.testing.assert_array_equal(result.factors["V"][:, 2:], result.labels[:, None] == range(2, 6))


@pytest.mark.parametrize("seed", range(3))
def test_samples_that_nothing_links_are_never_in_one_cluster(seed):
    rng = np.random.default_rng(seed)
    hits = coo_array((rng.uniform(1, 9, 220), rng.integers(400, size=(2, 220))), (400, 400))
    count, groups = connected_components(hits, directed=False)
    store = built((hits + hits.T).tocsr(), role="kernel")
    for clusters in (1, 7, count, count + 20, "auto"):
        labels = mkcf.cluster(store, clusters).labels
        inside = labels >= 0
        assert len(set(zip(labels[inside], groups[inside], strict=True))) == labels.max() + 1
        assert clusters == "auto" or labels.max() + 1 == clusters
        assert not set(groups[inside]) & set(groups[~inside])
    assert inside.all()


def test_groups_that_fill_their_lists_are_linked_by_their_nearest_pairs():
    rng = np.random.default_rng(0)
    strains = np.repeat(np.arange(9), [30, 30, 90, 25, 25, 40, 200, 30, 30])
    centers = np.c_[1000 * (np.arange(9) // 3) ** 2, 20 * (np.arange(9) % 3)]
    distances = squareform(pdist(centers[strains] + rng.normal(0, 0.1, (len(strains), 2))))
    store = built(distances, role="distance")
    assert is_same(mkcf.cluster(store, 3).labels, strains // 3)
    assert is_same(mkcf.cluster(store, 2).labels, strains // 6)
    assert is_same(mkcf.cluster(store).levels["k3"], strains // 3)


def arc(rng):
    angles = rng.uniform(0, 4, 1200)
    return np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.06, (1200, 2))


CLOUDS = {
    "2 dimensions": lambda rng: rng.standard_normal((1500, 2)),
    "10 dimensions": lambda rng: rng.standard_normal((1500, 10)),
    "200 dimensions": lambda rng: rng.standard_normal((600, 200)),
    "a cube": lambda rng: rng.random((600, 4)),
    "counts": lambda rng: rng.poisson(
        rng.lognormal(-2.5, 1.5, 2000) * rng.lognormal(0, 0.3, (1000, 1))
    ),
    "large": lambda rng: rng.standard_normal((11_000, 6)),
    "long": lambda rng: rng.standard_normal((1000, 3)) * [6, 1, 1],
    "long, in 20 dimensions": lambda rng: rng.standard_normal((800, 20)) * [6, *[1] * 19],
    "bent": arc,
}


@pytest.mark.parametrize("cloud", CLOUDS)
def test_one_cloud_is_one_cluster(cloud):
    result = clustered(CLOUDS[cloud](np.random.default_rng(0)), "auto")
    assert result.run["clusters"] == 1
    if not cloud.startswith(("long", "bent")):
        assert result.run["choice"] == {"verdict": "clear", "runners_up": []}


@pytest.mark.parametrize("clusters", [4, 7, "auto"])
def test_the_order_of_the_rows_decides_nothing(clusters):
    rng = np.random.default_rng(0)
    features = 3.5 * np.eye(6)[np.arange(600) // 150] + rng.standard_normal((600, 6))
    order = rng.permutation(600)
    sorted_, shuffled = (
        clustered(rows, clusters, scale="none") for rows in (features, features[order])
    )
    assert is_same(sorted_.labels[order], shuffled.labels)


def test_ties_favour_no_row():
    rng, truth = np.random.default_rng(0), np.arange(400) // 100
    edges = np.triu(rng.random((400, 400)) < np.where(truth[:, None] == truth, 0.5, 0.1), 1)
    result = clustered(csr_array(edges + edges.T, dtype=float), 4, role="kernel")
    assert is_same(result.labels, truth)
    assert result.confidence.min() > 0.2


@pytest.mark.parametrize(("distance", "is_clear"), [(12, True), (3, False)])
def test_a_choice_is_called_clear_only_if_it_is(distance, is_clear):
    rng = np.random.default_rng(0)
    features = distance * np.eye(8)[np.arange(800) % 4] + rng.standard_normal((800, 8))
    assert (clustered(features, "auto").run["choice"]["verdict"] == "clear") == is_clear
