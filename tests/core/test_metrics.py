import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn import metrics
from sklearn.cluster import KMeans

from mkcf.core.kmeans import kmeans
from mkcf.core.metrics import scores
from tests.helpers import blobs


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from("abcd")), min_size=1, max_size=60))
def test_scores_equal_scikit_learns(pairs):
    labels, truth = zip(*pairs, strict=True)
    counts = metrics.cluster.contingency_matrix(truth, labels)
    expected = {
        "acc": counts[linear_sum_assignment(counts, maximize=True)].sum() / len(pairs),
        "nmi": metrics.normalized_mutual_info_score(truth, labels),
        "nmi_max": metrics.normalized_mutual_info_score(truth, labels, average_method="max"),
        "ari": metrics.adjusted_rand_score(truth, labels),
        "purity": counts.max(axis=0).sum() / len(pairs),
    }
    assert scores(labels, truth) == pytest.approx(expected, abs=1e-12)


def test_pair_counts_do_not_overflow():
    labels, truth = np.arange(10**6) % 2, np.arange(10**6) % 4
    assert scores(labels, truth)["ari"] == pytest.approx(metrics.adjusted_rand_score(truth, labels))


def test_kmeans_finds_what_scikit_learn_finds():
    points, _ = blobs(600, clusters=7)
    expected = KMeans(7, n_init=10, random_state=0).fit_predict(points)
    assert scores(kmeans(points, 7, np.random.default_rng(0)), expected)["acc"] == 1


def test_kmeans_leaves_no_cluster_empty():
    assert set(kmeans(np.zeros((20, 3)), 5, np.random.default_rng(0))) == set(range(5))
