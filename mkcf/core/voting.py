"""A new sample's cluster: the vote of its neighbours among the old samples."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.catalog import Ranking, Recipe
from mkcf.core.blocks import ratio
from mkcf.core.kernels import list_shares
from mkcf.core.neighbors.lists import NONE, Neighbors
from mkcf.types import Floats, Labels, Mask, Reals

NO_CLUSTER = -1
NEW_ROWS = 1024  # searched at once, so that their lists stay small


class Nearest(NamedTuple):
    """The old samples that are nearest to some new ones."""

    lists: Neighbors
    unseen: Floats | float = 0.0  # squared distance from the neighbours that the scores leave out


class Reach(NamedTuple):
    """For each old sample, the scores of its last neighbour and of itself."""

    last: Reals
    own: Reals

    @classmethod
    def of(cls, lists: Neighbors) -> "Reach":
        filled = np.count_nonzero(lists.indices != NONE, axis=1)
        last = lists.scores[np.arange(len(filled)), filled - 1]
        return cls(np.where(filled > 0, last, lists.diagonal), lists.diagonal)

    def widen(self, ranking: Ranking) -> None:
        """Make each gap between `own` and `last` at least the median gap.

        A sample whose neighbours are all its duplicates has no gap, and anything would seem far.
        """
        rounding = 1e-6 * (ranking.mean_sqeuclidean or 0)
        gaps = self.own - self.last
        wide = gaps[gaps > rounding]
        usual = np.median(wide) if len(wide) else rounding
        np.minimum(self.last, self.own - usual, out=self.last, where=gaps >= -rounding)


def ballot_dtype(width: int) -> np.dtype[np.void]:
    """What one ranking says of one new sample.

    `weight` is the ranking's, or 0 if its array lacks the sample. `nearness_weight` is the same,
    but 0 also if the ranking cannot judge nearness.
    """
    lists = [("neighbors", "i4", (width,)), ("shares", "f8", (width,))]
    numbers = [(name, "f8", (1,)) for name in ("weight", "nearness", "nearness_weight")]
    return np.dtype(lists + numbers)


def elect(
    ballots: Sequence[NDArray[np.void]], labels: Labels, confidence: Reals, by_nearest: bool
) -> tuple[Labels, Floats, Floats, Mask]:
    """Each new sample's cluster, support and nearness, and whether it has any neighbour.

    `labels` and `confidence` are the old samples'. The support is the share of the neighbours that
    agree, each times its own confidence. It is taken among the rankings that have the sample, so
    having fewer views doesn't lower it.
    """
    neighbors, shares, weight, nearness, nearness_weight = (
        np.hstack([ballot[name] for ballot in ballots]) for name in ballots[0].dtype.names or ()
    )
    choices, has_neighbors = labels[neighbors], np.asarray(shares.any(axis=1))
    chosen = choices[:, 0] if by_nearest else winners(choices, shares)
    votes = shares * confidence[neighbors] * (choices == chosen[:, None])
    support = ratio(votes.sum(axis=1), weight.sum(axis=1))
    near = ratio((nearness_weight * nearness).sum(axis=1), nearness_weight.sum(axis=1), 1)
    return np.where(has_neighbors, chosen, NO_CLUSTER), support, near, has_neighbors


def shares(kernels: Iterable[tuple[Recipe, float]], ranking: Ranking, lists: Neighbors) -> Floats:
    """Each neighbour's share of the vote: Eq. 1 of one ranking's kernels, weighted and summed."""
    total = np.zeros(lists.indices.shape)
    for recipe, weight in kernels:
        _, own = list_shares(recipe, ranking, lists)
        total[:, : own.shape[1]] += weight * own
    return total


def shares_within(lists: Neighbors, least_score: float) -> Floats:
    """Equal shares for the neighbours that reach a score, and none for the others."""
    # In the scores' own precision, so that a value of 0.7 reaches a threshold of 0.7.
    is_within = (lists.indices != NONE) & (lists.scores >= lists.scores.dtype.type(least_score))
    return ratio(is_within, is_within.sum(axis=1, keepdims=True))


def nearness(ranking: Ranking, lists: Neighbors, reach: Reach, unseen: Floats | float) -> Floats:
    """How well each new sample lies among the old ones, from 0 to 1.

    It is 1 if the sample's nearest neighbour is no further away than its neighbours' last
    neighbours are from them, and beyond that it is the ratio of those two distances. In many
    dimensions that ratio stays near 1, so it is also scaled down linearly, to 0 at the score of two
    unrelated samples. `unseen` is taken off the nearest neighbour's score first.
    """
    last, own = mean_over(lists, reach.last), mean_over(lists, reach.own)
    found = lists.indices[:, 0] != NONE
    best = np.where(found, np.minimum(lists.scores[:, 0] - unseen, last), last)
    near = np.where(own >= last, ratio(own - last, own - best, 1), 1)
    if ranking.measure != "distance" and ranking.zero_is_unrelated:
        unrelated = -(ranking.mean_sqeuclidean or 0)
        near *= np.maximum(ratio(best - unrelated, last - unrelated, 1), 0)
    return np.asarray(near * found)


def mean_over(lists: Neighbors, values: NDArray[Any]) -> Floats:
    """The mean of the neighbours' values, for each list."""
    filled = lists.indices != NONE
    return ratio(np.where(filled, values[lists.indices], 0).sum(axis=1), filled.sum(axis=1))


def winners(choices: Labels, shares: Floats) -> Labels:
    """In each row, the choice whose shares add up to most. A tie goes to the earlier column.

    NO_CLUSTER is a choice like any other. The work does not grow with the number of clusters.
    """
    rows = np.arange(len(choices))
    keys = (rows[:, None] << 32) + choices
    _, places = np.unique(keys.ravel(), return_inverse=True)
    totals = np.bincount(places, shares.ravel())[places].reshape(choices.shape)
    return np.asarray(choices[rows, totals.argmax(axis=1)])
