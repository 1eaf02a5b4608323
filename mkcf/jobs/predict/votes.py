"""Each ranking's votes for the new samples, kept on disk, and the election that joins them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mkcf.catalog import Recipe
from mkcf.core import voting
from mkcf.core.neighbors.lists import NONE
from mkcf.io.dataset.views import members_of
from mkcf.io.scratch import ScratchArray, ScratchFile
from mkcf.io.sources.protocol import Input
from mkcf.io.store.store import Store
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.kernel_cache import read_lists
from mkcf.jobs.predict.batches import Batch
from mkcf.jobs.search.base import SearchContext
from mkcf.progress import Reporter
from mkcf.spans import length, spans
from mkcf.types import Labels, Positions, Singles

VOTE_ENTRIES = 2**16  # counted at once
VOTE_BYTES = 96  # for each of those
FAR = 0.25  # a nearness below which a sample is counted in a warning


@dataclass(frozen=True)
class Voter:
    """One ranking: its kernels with their weights, and how to find its neighbours."""

    ranking: int
    kernels: list[tuple[Recipe, float]]
    width: int
    new: Input
    least_memory: int
    search: Callable[[SearchContext], Iterator[Batch]]  # numbers old samples within the view


@dataclass(frozen=True)
class Votes:
    """What one ranking says of the new samples that its array has."""

    members: Positions
    neighbors: ScratchArray
    shares: ScratchArray
    nearness: ScratchArray
    weight: float
    judges_nearness: bool


def count_votes(store: Store, voter: Voter, context: SearchContext, scratch: ScratchFile) -> Votes:
    ranking, reach = store.rankings[voter.ranking], _reach(store, voter.ranking)
    members, old_members = members_of(voter.new), store.members(ranking.source)
    votes = Votes(
        members,
        scratch.zeros((len(members), voter.width), np.int32),
        scratch.zeros((len(members), voter.width), np.float64),
        scratch.zeros((len(members),), np.float64),
        sum(weight for _, weight in voter.kernels),
        # A dot product grows with a sample's length, and so cannot tell that it lies far out.
        judges_nearness=ranking.measure != "dot",
    )
    top, batches = 0, voter.search(context)
    with context.reporter.stage(f"Finding neighbours in {ranking.source}", len(members)) as advance:
        for lists, unseen in batches:
            if old_members is not None:
                lists.indices[:] = np.where(lists.indices == NONE, NONE, old_members[lists.indices])
            votes.neighbors[top:] = lists.indices
            votes.shares[top:] = voting.shares(voter.kernels, ranking, lists)
            votes.nearness[top:] = voting.nearness(ranking, lists, reach, unseen)
            top += len(lists.indices)
            advance(len(lists.indices))
    return votes


def elect(
    fitted: Fitted, votes: Sequence[Votes], samples: int, reporter: Reporter
) -> tuple[Labels, Singles]:
    """Each new sample's cluster, and the confidence in it."""
    old = fitted.read("labels"), fitted.read("confidence")
    labels, confidence = np.empty(samples, np.int32), np.empty(samples, np.float32)
    width = max(fitted.clusters, sum(one.shares.shape[1] for one in votes))
    far = alone = 0
    for rows in spans(samples, max(1, VOTE_ENTRIES // width)):
        ballots = voting.Ballots.join([_ballots(one, rows) for one in votes])
        labels[rows], support = voting.elect(ballots, *old, fitted.clusters)
        nearness = ballots.mean_nearness()
        confidence[rows] = np.minimum(support * nearness, 1)
        has_neighbors = ballots.shares.any(axis=1)
        far += int(np.count_nonzero(has_neighbors & (nearness < FAR)))
        alone += int(np.count_nonzero(~has_neighbors))
    if far:
        reporter.warn(
            f"{far} of {samples} samples lie far from all the old ones, and have a low confidence."
        )
    if alone:
        reporter.warn(
            f"{alone} of {samples} samples have no neighbour among the old ones. They are put in "
            "cluster 0, with a confidence of 0."
        )
    return labels, confidence


def _ballots(votes: Votes, rows: slice) -> voting.Ballots:
    """Those of the samples that the ranking's array lacks are blank."""
    stored = slice(*np.searchsorted(votes.members, [rows.start, rows.stop]).tolist())
    present = votes.members[stored] - rows.start
    ballots = voting.Ballots.blank(length(rows), votes.shares.shape[1])
    ballots.neighbors[present] = votes.neighbors[stored]
    ballots.shares[present] = votes.shares[stored]
    ballots.weight[present] = votes.weight
    ballots.nearness[present, 0] = votes.nearness[stored]
    ballots.nearness_weight[present] = votes.weight * votes.judges_nearness
    return ballots


def _reach(store: Store, ranking: int) -> voting.Reach:
    reach = voting.Reach(*np.empty((2, store.samples)))
    for rows in spans(store.samples, max(1, 4 * VOTE_ENTRIES // store.neighbors)):
        reach.last[rows], reach.own[rows] = voting.Reach.of(read_lists(store, ranking, rows))
    reach.widen(store.rankings[ranking])
    return reach
