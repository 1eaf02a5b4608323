"""Thresholds, levels, representatives, and samples in no cluster."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score

import mkcf
from mkcf.errors import InputError, UsageError
from mkcf.jobs.fitted import Fitted
from tests.helpers import blobs, gaussian_kernel, labels_in, read_tsv, run
from tests.jobs.cluster.common import built, clustered

MISSING = 99  # beyond every threshold


def write_pairs(layout, values):
    """The arguments of a build that reads a square matrix, with NaN where it has no value."""
    samples, options = len(values), {"missing": "skip"}
    if layout == "square":
        return values, options
    if layout == "condensed":
        return values[np.triu_indices(samples, 1)], options
    if layout == "sparse":
        return csr_array(np.nan_to_num(values)), {}
    if layout == "edges":
        pairs = np.argwhere(np.triu(~np.isnan(values)))
        Path("pairs.tsv").write_text("".join(f"s{i}\ts{j}\t{values[i, j]}\n" for i, j in pairs))
        Path("ids.txt").write_text("".join(f"s{i}\n" for i in range(samples)))
        return "pairs.tsv", {"layout": "edges", "ids": "ids.txt"}
    half = np.triu if layout == "upper" else np.tril
    return half(values), options | {"layout": layout}


@pytest.mark.parametrize("layout", ["square", "upper", "lower", "condensed", "sparse", "edges"])
@settings(max_examples=5)
@given(
    seed=st.integers(0, 999),
    role=st.sampled_from(["distance", "kernel"]),
    neighbors=st.integers(1, 3),
    parts=st.sampled_from([0, 2]),
)
def test_a_threshold_is_single_linkage(layout, seed, role, neighbors, parts):
    rng = np.random.default_rng(seed)
    pairs = np.ceil(pdist(rng.uniform(0, 20, (45, 2))))  # which has many ties
    pairs[rng.random(len(pairs)) < 0.2] = np.nan
    distances = squareform(pairs)
    data, options = write_pairs(layout, distances if role == "distance" else 40 - distances)
    np.save("pairs.npy", data) if isinstance(data, np.ndarray) else None
    options |= {"role": role, "neighbors": neighbors}
    source, store = (
        "pairs.npy" if isinstance(data, np.ndarray) else data,
        f"{rng.random()}{role}{neighbors}{parts}",
    )
    for part in range(parts if layout != "sparse" else 0):
        mkcf.build_kernels(source, store, part=f"{part + 1}/{parts}", **options)
    mkcf.build_kernels(source, store, **options)
    tree = linkage(np.nan_to_num(pairs, nan=MISSING), "single")
    for reach in (1, 2, 3, 4.5):
        result = mkcf.cluster(store, threshold=reach if role == "distance" else 40 - reach)
        assert adjusted_rand_score(fcluster(tree, reach, "distance"), result.labels) == 1


@pytest.mark.parametrize(("metric", "threshold"), [("euclidean", 2.5), ("cosine", 0.03)])
def test_a_threshold_on_features_is_in_their_metric(metric, threshold):
    features = blobs(150)[0]
    result = mkcf.cluster(
        built(features, scale="none", metric=metric, neighbors=2), threshold=threshold
    )
    expected = fcluster(linkage(features, "single", metric), threshold, "distance")
    assert 4 < result.run["clusters"] < 140
    assert adjusted_rand_score(expected, result.labels) == 1


def test_a_threshold_is_refused_where_it_has_no_meaning():
    features = blobs(60)[0]
    with pytest.raises(UsageError, match="--metric euclidean or --metric cosine"):
        mkcf.cluster(built(features), threshold=1)
    store = built([features, features + 1], metric="euclidean")
    with pytest.raises(UsageError, match=r"Pick one, as with --kernels X\."):
        mkcf.cluster(store, threshold=1)
    for wrong, message in (({"clusters": 3}, "Leave out -k"), ({"method": "nmf"}, "--method")):
        with pytest.raises(UsageError, match=message):
            mkcf.cluster(store, threshold=1, kernels="X", **wrong)
    with pytest.raises(UsageError, match="cannot be -1"):
        mkcf.cluster(store, threshold=-1, kernels="X")


def test_the_command_names_the_folder_and_leaves_small_groups_out():
    np.save("d.npy", pdist(np.c_[[0, 1, 2, 10, 11, 30.0]]))
    run("build-kernels", "d.npy", "--as", "distance")
    run("cluster", "--threshold", "1.5", "--min-size", 2)
    assert labels_in("threshold-1.5").tolist() == [0, 0, 0, 1, 1, -1]
    table = read_tsv("threshold-1.5/clusters.tsv")
    assert (table["size"], table["representative"][0]) == (["3", "2"], "1")
    assert "threshold" in run("inspect", "threshold-1.5").stdout


@pytest.mark.parametrize("clusters", ["auto", 5, 30])
def test_levels_nest_and_one_is_the_result(clusters):
    rng, fine = np.random.default_rng(0), np.arange(900) % 12
    centers = 14 * np.eye(15)[np.arange(12) // 4] + 6 * np.eye(15)[3:]
    result = mkcf.cluster(built(centers[fine] + rng.standard_normal((900, 15))), clusters, "out")
    levels = list(result.levels.values())
    assert 2 < len(levels) <= 6
    assert list(result.levels) == [f"k{len(set(level))}" for level in levels]
    for coarser, finer in pairwise(levels):
        assert len(set(coarser)) < len(set(finer)) == len(set(zip(coarser, finer, strict=True)))
    np.testing.assert_array_equal(result.levels[f"k{result.run['clusters']}"], result.labels)
    for truth in (fine, fine // 4):
        assert max(adjusted_rand_score(truth, level) for level in levels) > 0.95
    written = read_tsv("out/levels.tsv")
    assert list(written) == ["id", *result.levels]
    assert all(written[name] == list(map(str, level)) for name, level in result.levels.items())


def test_a_representative_is_nearly_as_central_as_the_medoid():
    features, _ = blobs(600)
    result = clustered(features, 4)
    distances = squareform(pdist(features))
    for cluster, size, name, confidence in zip(*result.clusters.values(), strict=True):
        members = result.labels == cluster
        means = distances[:, members].mean(axis=1)
        assert members[int(name)] and size == members.sum()
        assert means[int(name)] < 1.1 * means[members].min()
        assert confidence == pytest.approx(np.median(result.confidence[members]))


def test_far_outliers_have_little_confidence_and_can_be_left_out():
    features = np.vstack([blobs(600)[0], np.random.default_rng(0).normal(0, 100, (5, 8))])
    store = built(features, scale="none")
    plain, strict = mkcf.cluster(store, 4), mkcf.cluster(store, 4, min_confidence=0.3)
    assert plain.labels.min() == 0 and plain.run["cluster_sizes"][-1] >= 150
    assert np.flatnonzero(strict.labels == -1).tolist() == list(range(600, 605))
    np.testing.assert_array_equal(strict.confidence, plain.confidence)
    assert all((level[600:] == -1).all() for level in strict.levels.values())


def test_thousands_of_clusters_keep_their_factor_sparse_on_disk():
    rows = np.arange(5000)
    result = mkcf.cluster(
        built(csr_array((np.ones(5000), (rows, rows ^ 1))), role="kernel"), output="out"
    )
    assert result.run["cluster_sizes"] == [2] * 2500
    some = slice(100, 140)
    np.testing.assert_array_equal(
        Fitted(Path("out"), None).read("U", some), result.factors["U"][some]
    )
    assert Path("out/factors.zarr/U/indptr").exists()


def test_a_users_own_clusters_table_is_not_replaced():
    store = built(blobs()[0])
    Path("out").mkdir()
    Path("out/clusters.tsv").write_text("mine")
    with pytest.raises(InputError, match="does not belong to an mkcf result"):
        mkcf.cluster(store, 4, "out")


def test_a_few_self_loops_do_not_change_a_weighted_graph():
    weights = gaussian_kernel(blobs(200)[0]) ** 9 * (1 - np.eye(200))
    looped = weights.copy()
    looped[0, 0] = weights.max()
    plain, other = (clustered(csr_array(one), 7, role="kernel") for one in (weights, looped))
    np.testing.assert_array_equal(plain.confidence, other.confidence)


def test_an_empty_row_takes_no_cluster_among_few_samples():
    counts = np.vstack([np.eye(3)[np.arange(11) % 3] + 0.1 * blobs(11, 3)[0] ** 2, np.zeros(3)])
    result = mkcf.cluster(built(counts, scale="none", metric="cosine"), 3)
    assert result.run["clusters"] == 3
    assert np.flatnonzero(result.labels == -1).tolist() == [11]


def test_auto_keeps_to_the_least_size():
    rng = np.random.default_rng(0)
    store = built(4.5 * np.eye(10)[np.arange(1000) % 10] + rng.standard_normal((1000, 10)))
    assert min(mkcf.cluster(store, min_size=150).run["cluster_sizes"]) >= 150
    with pytest.raises(InputError, match="No group has 2000 samples"):
        mkcf.cluster(store, min_size=2000)
