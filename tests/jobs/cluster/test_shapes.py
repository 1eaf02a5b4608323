"""Ordinary and awkward data, with no options but the number of clusters."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import mkcf
from mkcf.core.metrics import scores
from mkcf.io.sources.row_blocks import row_blocks
from mkcf.io.store.store import Store
from mkcf.jobs.views import load_embedding
from tests.helpers import DATA, blobs, gaussian_kernel, needs_data
from tests.jobs.cluster.common import Notes, accuracy, built, clustered


def moons(rng, truth):
    angles = rng.uniform(0, np.pi, len(truth))
    arcs = np.c_[np.cos(angles), np.sin(angles)]
    return np.where(truth[:, None], [1, 0.5] - arcs, arcs) + rng.normal(0, 0.07, arcs.shape)


def rings(rng, truth):
    angles = rng.uniform(0, 2 * np.pi, len(truth))
    radii = 1 + truth + rng.normal(0, 0.12, len(truth))
    return radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]


def row_of_blobs(rng, truth):
    return np.c_[7.0 * truth, 7.0 * truth] + rng.standard_normal((len(truth), 2))


def mixed_units(rng, truth):
    centers = 4 * np.eye(8)[truth]
    return (centers + rng.standard_normal(centers.shape) + 5) * 10.0 ** np.arange(-3, 5)


def word_counts(rng, truth):
    topics = rng.dirichlet(np.full(2000, 0.1), truth.max() + 1)
    return rng.poisson(topics[truth] * rng.uniform(30, 200, (len(truth), 1)))


def marker_counts(rng, truth):
    levels = 20 + 300 * np.eye(10)[truth] + 300 * np.eye(10)[truth + 5]
    return rng.poisson(levels * rng.lognormal(0, 0.4, levels.shape))


def images(rng, truth):
    patterns = rng.uniform(50, 120, (truth.max() + 1, 256))[truth]
    return np.round((patterns + rng.normal(0, 25, patterns.shape)).clip(0) * rng.uniform(0.5, 1.5))


KINDS = [
    (moons, 2, "--scale none --metric euclidean\n"),
    (rings, 2, "--scale none --metric euclidean\n"),
    (row_of_blobs, 5, "--scale none --metric euclidean\n"),
    (mixed_units, 4, "columns in different units"),
    (word_counts, 5, "--scale sqrt --metric cosine\n"),
    (marker_counts, 5, "--scale sqrt --metric euclidean\n"),
    (images, 6, "--scale none --metric cosine, on 50 principal components\n"),
]


def sample(make, clusters):
    truth = np.random.default_rng(0).permutation(900) % clusters
    return make(np.random.default_rng(1), truth), truth


@pytest.mark.parametrize(("make", "clusters", "choice"), KINDS)
def test_each_kind_of_data_is_recognised_and_clustered(make, clusters, choice):
    features, truth = sample(make, clusters)
    assert accuracy(clustered(features, clusters, notes := Notes()), truth) > 0.97
    assert choice in notes.text


@pytest.mark.parametrize(("make", "clusters"), [kind[:2] for kind in KINDS])
def test_neither_a_common_factor_nor_sparse_storage_changes_a_label(make, clusters):
    features, _ = sample(make, clusters)
    # One cluster too many must cut through a group, where the least difference would show.
    labels = clustered(features, clusters + 1).labels
    for form in (features * 1000, csr_array(features)):
        np.testing.assert_array_equal(clustered(form, clusters + 1).labels, labels)


@pytest.mark.parametrize("factor", [1e-100, 1e100])
def test_roots_beyond_the_range_of_float32_are_searched(factor):
    features, truth = sample(marker_counts, 5)
    assert accuracy(clustered(features * factor, 5), truth) > 0.97


def test_a_few_wild_values_do_not_make_columns_skewed():
    features = sample(row_of_blobs, 5)[0] + 10
    features[:2] = 1e4
    built(features, notes := Notes())
    assert "--scale none" in notes.text


def test_an_explicit_metric_is_searched_on_every_column():
    store = Store(built(sample(images, 6)[0], metric="cosine"))
    assert "axes" not in store.view_arrays(0)


def touching_blobs(rng, samples, clusters):
    truth = np.arange(samples) % clusters
    return 5 * np.eye(10)[truth] + rng.standard_normal((samples, 10)), truth


@pytest.mark.parametrize(("islands", "size"), [(2, 40), (3, 25), (12, 30)])
def test_islands_join_the_nearest_cluster_and_use_none_up(islands, size):
    rng = np.random.default_rng(0)
    body, truth = touching_blobs(rng, 1200, 4)
    homes = np.repeat(np.arange(islands) % 4, size)
    places = 15 * np.eye(10)[homes] + np.repeat(rng.normal(0, 1, (islands, 10)), size, axis=0)
    features = np.vstack([body, places + rng.normal(0, 0.01, places.shape)])
    result = clustered(features, 4, notes := Notes())
    assert accuracy(result, np.r_[truth, homes]) > 0.98
    assert f"{islands + 1} groups stand apart" in notes.text


def test_each_arbitrary_border_is_given_up_for_one_island_the_largest_first():
    rng = np.random.default_rng(0)
    body, truth = touching_blobs(rng, 3000, 4)
    homes = np.repeat([4, 5, 0], [60, 45, 25])
    islands = 25 * np.eye(10)[homes] + rng.standard_normal((len(homes), 10))
    assert accuracy(clustered(np.vstack([body, islands]), 6), np.r_[truth, homes]) > 0.99


def test_the_stored_points_are_the_principal_components_of_the_rows():
    features, _ = sample(images, 6)
    store = Store(built(features))
    points = np.vstack(list(row_blocks(store.points(0), 2**24)))
    np.testing.assert_allclose(points, load_embedding(store, 0).embed(features), atol=1e-6)


def test_islands_use_up_no_cluster_of_a_precomputed_kernel():
    rng = np.random.default_rng(0)
    body, truth = touching_blobs(rng, 1200, 4)
    islands = np.repeat(rng.normal(0, 8, (6, 10)), 30, axis=0) + rng.normal(0, 0.01, (180, 10))
    result = clustered(gaussian_kernel(np.vstack([body, islands])), 4)
    assert scores(result.labels[:1200], truth)["acc"] > 0.98


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_a_table_of_nothing_but_repeated_rows_is_clustered_by_where_they_lie(jitter):
    rng = np.random.default_rng(0)
    rows, truth = touching_blobs(rng, 120, 4)
    order = rng.permutation(3600) % 120
    result = clustered(rows[order] + rng.normal(0, jitter, (3600, 10)), 4)
    assert accuracy(result, truth[order]) > 0.97


def rounded_measurements(rng, truth):
    return np.round(3 * np.eye(4)[truth, :3] + rng.standard_normal((len(truth), 3)) * 0.7)


def yes_or_no_answers(rng, truth):
    opinions = np.repeat([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]], 3, axis=1)[truth]
    return (opinions ^ (rng.random(opinions.shape) < 0.08)).astype(float)


def unevenly_repeated(rng, truth):
    rows = touching_blobs(rng, 200, 4)[0]
    popularity = rng.lognormal(0, 1, 50)
    return rows[4 * rng.choice(50, len(truth), p=popularity / popularity.sum()) + truth]


def nearly_repeated(rng, truth):
    return unevenly_repeated(rng, truth) + rng.normal(0, 0.01, (len(truth), 10))


@pytest.mark.parametrize(
    "make", [rounded_measurements, yes_or_no_answers, unevenly_repeated, nearly_repeated]
)
def test_a_table_of_few_distinct_rows_is_clustered_as_well_as_by_its_true_centres(make):
    truth = np.arange(6000) % 4
    features = make(np.random.default_rng(0), truth)
    centers = np.array([features[truth == group].mean(axis=0) for group in range(4)])
    best = np.mean(np.linalg.norm(features[:, None] - centers, axis=2).argmin(axis=1) == truth)
    assert accuracy(clustered(features, 4), truth) > best - 0.02


def test_rows_that_are_copies_in_one_view_only_are_no_duplicate_groups():
    features, truth = touching_blobs(np.random.default_rng(0), 1200, 4)
    result = clustered([features, np.eye(4)[truth]], 4)
    assert accuracy(result, truth) > 0.99


def test_more_components_than_clusters_are_joined_by_distance():
    truth = np.arange(900) % 9
    centers = np.c_[200.0 * (truth // 3), 30.0 * (truth % 3)]
    result = clustered(centers + np.random.default_rng(0).standard_normal((900, 2)), 3)
    assert accuracy(result, truth // 3) == 1


def test_thousands_of_copies_of_one_row_stay_together():
    features, truth = blobs(900, clusters=3)
    result = clustered(np.vstack([features, np.full((3000, 8), 20.0)]), 4)
    assert accuracy(result, np.r_[truth, np.full(3000, 3)]) == 1


@pytest.mark.parametrize("clusters", [1, 2, 7, 29, 30])
@pytest.mark.parametrize("kind", ["identical", "isolated", "distinct"])
def test_there_are_always_exactly_as_many_clusters_as_were_asked_for(kind, clusters):
    data = {"identical": np.ones((30, 3)), "isolated": np.eye(30), "distinct": blobs(30)[0]}[kind]
    result = clustered(data, clusters)
    # Isolated samples that get no cluster of their own have no path to any other.
    left_out = [-1] * (30 - clusters) if kind == "isolated" else []
    assert result.labels[result.labels < 0].tolist() == left_out
    assert np.unique(result.labels[result.labels >= 0]).tolist() == list(range(clusters))
    assert ((result.confidence >= 0) & (result.confidence <= 1)).all()


@pytest.mark.parametrize("columns", [5, 200])
def test_views_of_noise_get_no_weight_and_change_no_label(columns):
    rng = np.random.default_rng(0)
    real = [touching_blobs(rng, 600, 4)[0] for _ in range(2)]
    noise = list(rng.standard_normal((4, 600, columns)))
    result = clustered(real + noise, 4, notes := Notes())
    weights = list(result.run["kernel_weights"].values())
    assert weights == pytest.approx([1 / 6] * 6 + [0] * 12)
    assert "Nearly ignored" in notes.text
    np.testing.assert_array_equal(result.labels, clustered(real, 4).labels)


def test_a_graph_of_several_blocks_gives_the_same_labels_with_any_threads():
    features, truth = touching_blobs(np.random.default_rng(0), 12_000, 6)
    store = built(features)
    result = mkcf.cluster(store, 6)
    assert accuracy(result, truth) > 0.99
    np.testing.assert_array_equal(mkcf.cluster(store, 6, threads=1).labels, result.labels)


def test_one_absent_sample_does_not_let_a_view_of_noise_in():
    features, truth = blobs(300)
    features[0] = np.nan
    result = clustered([features, np.random.default_rng(0).random((300, 4))], 4, missing="skip")
    assert list(result.run["array_weights"].values()) == [1, 0]
    assert scores(result.labels[1:], truth[1:])["acc"] == 1
    assert result.labels[0] >= 0


@needs_data
def test_barely_linked_fine_groups_are_not_peeled_off_one_by_one():
    """150 intents in ten domains."""
    with np.load(DATA / "clinc150.npz") as file:
        result, domains = clustered(file["X"], 10), file["y_coarse"]
    assert result.run["cluster_sizes"][0] < 1200
    assert scores(result.labels[domains >= 0], domains[domains >= 0])["ari"] > 0.3
