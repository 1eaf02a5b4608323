import numpy as np
from scipy.special import softmax

from mkcf.core.features.batches import Correction
from mkcf.core.features.embedding import Embedding


def test_a_point_moves_by_the_weighted_mean_of_its_batchs_shifts():
    rng = np.random.default_rng(0)
    points, anchors, shifts = (rng.standard_normal(s, "f4") for s in [(50, 3), (4, 3), (2, 4, 3)])
    batches = rng.integers(-1, 2, 50, np.int32)
    own = shifts[batches]
    weights = softmax(-np.square(points[:, None] + own - anchors).sum(axis=2) / 0.7, axis=1)
    expected = points + (weights[..., None] * own).sum(axis=1) * (batches >= 0)[:, None]
    Correction(anchors, shifts, 0.7).apply(points, batches)
    np.testing.assert_allclose(points, expected, atol=1e-4)


def test_the_centring_that_a_store_of_version_2_recorded_is_applied():
    rng = np.random.default_rng(0)
    rows, means, target = (rng.standard_normal(s, "f4") for s in [(50, 3), (2, 3), 3])
    settings = {"scale": "none", "metric": "euclidean", "sparse_search": False, "unit": 1.0}
    embedding = Embedding.restored(3, settings, {"batch_means": means, "batch_target": target})
    batches = rng.integers(0, 2, 50, np.int32)
    expected = rows - means[batches] + target
    np.testing.assert_allclose(embedding.embed(rows, batches), expected, atol=1e-6)
