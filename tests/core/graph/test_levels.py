"""The choice among levels, against a twin that compares their labels."""

import numpy as np
import pytest

from mkcf.core.graph.cuts import Cutter
from mkcf.core.graph.edges import join
from mkcf.core.graph.fusion import Fused
from mkcf.core.graph.levels import choose, judge
from mkcf.core.graph.tree import runs, speck_size
from mkcf.core.graph.tuning import OWN_VOTE
from mkcf.core.metrics import scores
from tests.core.graph.common import graph_of


@pytest.fixture(scope="module")
def cutter():
    """Three groups of three faint ones each."""
    rng = np.random.default_rng(0)
    fine = np.repeat(np.arange(9), 50)
    chance = 0.004 + 0.03 * (fine // 3 == fine[:, None] // 3) + 0.25 * (fine == fine[:, None])
    affinity = (rng.random(chance.shape) < chance) * rng.uniform(0.5, 1, chance.shape)
    return Cutter(Fused(graph_of(affinity), lambda _: join([]), [], 0.4), np.zeros(450, bool))


def agreements(tree, counts):
    splits = (tree.weakest_splits(count, speck_size(450 / count)) for count in counts)
    labels = [runs(tree.ends_after(one)) for one in splits]
    return np.array([[scores(one, other)["ari"] for other in labels] for one in labels])


def test_the_chosen_level_is_the_one_that_agrees_best_with_the_good_ones(cutter):
    counts = [2, 3, 5, 7, 9, 12, 20]
    levels, agreement = judge(cutter, 1, 0, counts), agreements(cutter.tree, counts)
    rng, outvoted = np.random.default_rng(0), 0
    for _ in range(20):
        noisy = [one._replace(merit=rng.uniform(0.5, 1), stability=0.5) for one in levels]
        votes = np.array([one.merit**2 * one.stability for one in noisy])
        chosen = choose(cutter.tree, noisy)
        assert chosen == noisy[np.argmax(agreement @ votes * votes**OWN_VOTE)]
        outvoted += chosen != max(noisy, key=lambda one: one.merit)
    assert outvoted


def test_a_lucky_level_does_not_beat_a_broad_top(cutter):
    merits = {2: 0.51, 3: 0.2, 8: 0.49, 9: 0.5, 10: 0.49, 20: 0.2}
    levels = judge(cutter, 1, 0, list(merits))
    levels = [one._replace(merit=merits[one.clusters], stability=0.5) for one in levels]
    assert choose(cutter.tree, levels).clusters == 9
