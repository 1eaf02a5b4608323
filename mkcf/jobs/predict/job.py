"""Labels for new samples: each ranking finds their neighbours among the old ones, who then vote."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mkcf.catalog import Recipe
from mkcf.core import voting
from mkcf.core.neighbors.lists import NONE, lists_memory
from mkcf.core.voting import NEW_ROWS, Nearest
from mkcf.errors import InputError, UsageError
from mkcf.io.dataset.loading import Dataset, named_files, open_blocks, open_dataset
from mkcf.io.dataset.views import members_of
from mkcf.io.ids import MATCHING_BYTES
from mkcf.io.scratch import ScratchArray, ScratchFile, scratch_folder
from mkcf.io.sources.protocol import Input
from mkcf.io.specs import Spec
from mkcf.io.store import atomic, results
from mkcf.io.store.results import require_apart, starts_with
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.threshold import least_score
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.kernel_cache import read_lists
from mkcf.jobs.predict.among_features import among_features, features_memory
from mkcf.jobs.predict.in_block import in_block, open_hits, scan_memory
from mkcf.jobs.predict.matching import match_arrays, match_features, match_old_samples
from mkcf.jobs.runtime import Runtime
from mkcf.jobs.search.base import SearchContext
from mkcf.memory import Budget, format_size, peak_memory, release_freed_memory
from mkcf.options import ReadOptions
from mkcf.progress import Reporter
from mkcf.result import Prediction
from mkcf.spans import length, spans
from mkcf.types import Positions

BLOCK_CHARACTERS = 2**17  # of the table, written at once
VOTE_ENTRIES = 2**16  # counted at once
VOTE_BYTES = 128  # for each of those
FAR = 0.25  # a nearness below which a sample is counted in a warning


class Voter(NamedTuple):
    """One ranking: its kernels with their weights, and how to find its neighbours."""

    ranking: int
    kernels: list[tuple[Recipe, float]]
    width: int
    new: Input
    least_memory: int
    search: Callable[[SearchContext], Iterator[Nearest]]  # numbers old samples within the view


class Votes(NamedTuple):
    """What one ranking says of the new samples that its array has. It waits on disk."""

    members: Positions
    neighbors: ScratchArray
    shares: ScratchArray
    nearness: ScratchArray
    weight: float
    judges_nearness: bool


def predict(
    fitted: Fitted,
    inputs: Sequence[Spec],
    read: ReadOptions,
    min_confidence: float,
    output: Path | None,
    runtime: Runtime,
) -> Prediction:
    reporter, started = runtime.reporter, time.perf_counter()
    with atomic.writing(output or Path("a temporary file")):
        if output:
            require_apart(output, [*inputs, *named_files(read).values()])
            atomic.require_vacant(
                output,
                lambda path: starts_with(path, results.LABELS_HEADER),
                "mkcf table of labels",
            )
        with _open_inputs(fitted.store, inputs, read, runtime.budget) as dataset:
            dataset.report(reporter)
            with dataset.watch.unchanged():
                voters = _voters(fitted, dataset, read.batch == "input", reporter)
                prediction = _vote(fitted, dataset, voters, scratch_folder(output), runtime)
    if min_confidence:
        is_unsure = prediction.confidence < min_confidence
        prediction.labels[is_unsure] = voting.NO_CLUSTER
        reporter.note(f"{is_unsure.sum()} samples are under --min-confidence, and get -1")
    if output:
        with atomic.new_file(output) as staged, staged.open("w", encoding="utf-8") as file:
            file.writelines(labels_table(prediction))
    reporter.note(
        f"{f'Wrote {output}' if output else 'Done'} in {time.perf_counter() - started:.1f} s, "
        f"with a peak of {format_size(peak_memory())}"
    )
    return prediction


def labels_table(prediction: Prediction) -> Iterator[str]:
    """The text of a table like labels.tsv, a block of lines at a time."""
    yield results.LABELS_HEADER
    longest = max(map(len, prediction.ids or ()), default=0)
    for rows in spans(len(prediction.labels), 1 + BLOCK_CHARACTERS // (longest + 16)):
        ids = prediction.ids[rows] if prediction.ids else map(str, range(rows.start, rows.stop))
        yield results.label_lines(ids, prediction.labels[rows], prediction.confidence[rows])


def _open_inputs(
    store: Store, inputs: Sequence[Spec], read: ReadOptions, budget: Budget
) -> AbstractContextManager[Dataset]:
    """Read the inputs as what the store was built from: features, kernels or distances."""
    measures = {ranking.measure for ranking in store.rankings}
    if measures & {"sqeuclidean", "dot"} and not all(view.kept for view in store.views):
        raise InputError(
            f"{store.path} was built with --no-features, so it has nothing to compare new samples "
            "with. Build it again without that option, and cluster it again."
        )
    if read.layout not in (None, "edges"):
        raise UsageError(
            f"--layout {read.layout} is for the pairs within one set of samples. Give a row for "
            "each new sample or, with --layout edges, a list of hits."
        )
    if not measures & {"similarity", "distance"}:
        if read.layout:
            raise InputError(
                f"{store.path} was built from features, so --layout edges cannot be used with it. "
                "Give the same features for the new samples."
            )
        return open_dataset(inputs, replace(read, role="features"), budget, least_samples=0)
    read = replace(read, role="distance" if "distance" in measures else "kernel")
    if read.layout:
        return open_hits(inputs, read, budget, store)
    return open_blocks(inputs, read, budget, store.samples)


def _vote(
    fitted: Fitted, dataset: Dataset, voters: list[Voter], folder: Path | None, runtime: Runtime
) -> Prediction:
    room = _room(fitted, dataset, voters, runtime.budget)
    votes = []
    with ScratchFile(folder) as scratch:
        for voter in voters:
            with ScratchFile(folder) as points:
                context = SearchContext(
                    voter.width, room, runtime.pool, points, lambda make: make(), runtime.reporter
                )
                votes.append(_collect_votes(fitted, voter, context, scratch))
            release_freed_memory()
        return _elect(fitted, votes, dataset, runtime.reporter)


def _voters(fitted: Fitted, dataset: Dataset, by_file: bool, reporter: Reporter) -> list[Voter]:
    """A voter for each ranking that has a weight in the result, and an array among the inputs."""
    store = fitted.store
    kernels: dict[int, list[tuple[Recipe, float]]] = {}
    for recipe, weight in zip(fitted.recipes, fitted.weights.tolist(), strict=True):
        if weight > 0:
            kernels.setdefault(recipe.ranking, []).append((recipe, weight))
    sources = {number: store.rankings[number].source for number in kernels}
    arrays = match_arrays(dataset, store, list(dict.fromkeys(sources.values())), reporter)
    return [
        _voter(fitted, number, kernels[number], arrays[source], by_file, reporter)
        for number, source in sources.items()
        if source in arrays
    ]


def _voter(
    fitted: Fitted,
    number: int,
    kernels: list[tuple[Recipe, float]],
    new: Input,
    by_file: bool,
    reporter: Reporter,
) -> Voter:
    store = fitted.store
    ranking = store.rankings[number]
    width = max(recipe.width for recipe, _ in kernels)
    if store.list_width(number) > store.neighbors:  # The old samples' lists kept their ties.
        width = store.list_width(number)
    if ranking.measure in ("similarity", "distance"):
        new = match_old_samples(new, fitted, ranking, reporter)
        least = scan_memory(new.source, width)
        return Voter(number, kernels, width, new, least, partial(in_block, new, store, number))
    view = [view.name for view in store.views].index(ranking.source)
    columns = match_features(new, store, view, reporter)
    least = features_memory(new, store, view, width)
    search = partial(among_features, new, columns, store, view, ranking.measure == "dot", by_file)
    return Voter(number, kernels, width, new, least, search)


def _room(fitted: Fitted, dataset: Dataset, voters: Sequence[Voter], budget: Budget) -> int:
    """The bytes that a search may use. A prediction that cannot fit is refused."""
    store, old, new = fitted.store, fitted.samples, dataset.samples
    reach_and_members = 20 * old + 8 * new * len(voters)
    lists_in_flight = 8 * lists_memory(NEW_ROWS, max(voter.width for voter in voters))
    held = dataset.held + reach_and_members + lists_in_flight
    old_names = (store.names_memory(view) for view in range(len(store.views)))
    matching = max([store.id_block_memory() + MATCHING_BYTES * old, *old_names])
    counting = max(8 * new, 32 * old) + VOTE_BYTES * VOTE_ENTRIES  # the labels, or `Reach.widen`
    least = max(matching, counting, *(voter.least_memory for voter in voters))
    return budget.less(held).grant("This prediction", least)


def _collect_votes(
    fitted: Fitted, voter: Voter, context: SearchContext, scratch: ScratchFile
) -> Votes:
    """Run one ranking's search, and note each neighbour's share of the vote."""
    store = fitted.store
    ranking = store.rankings[voter.ranking]
    reach, least_score = _reach(store, voter.ranking), _least_score(fitted, voter.ranking)
    members, old_members = members_of(voter.new), store.members(ranking.source)
    votes = Votes(
        members,
        scratch.zeros((len(members), voter.width), np.int32),
        scratch.zeros((len(members), voter.width), np.float64),
        scratch.zeros((len(members),), np.float64),
        sum(weight for _, weight in voter.kernels),
        # A dot product grows with a sample's length, and so cannot tell that it lies far out.
        judges_nearness=ranking.measure != "dot" and least_score is None,
    )
    top, found = 0, voter.search(context)
    with context.reporter.stage(f"Finding neighbours in {ranking.source}", len(members)) as advance:
        for lists, unseen in found:
            if old_members is not None:
                lists.indices[:] = np.where(lists.indices == NONE, NONE, old_members[lists.indices])
            votes.neighbors[top:] = lists.indices
            if least_score is None:
                votes.shares[top:] = voting.shares(voter.kernels, ranking, lists)
                votes.nearness[top:] = voting.nearness(ranking, lists, reach, unseen)
            else:
                votes.shares[top:] = voting.shares_within(lists, least_score)
            top += len(lists.indices)
            advance(len(lists.indices))
    return votes


def _least_score(fitted: Fitted, number: int) -> float | None:
    """The result's `--threshold` as a score of its ranking, or None if it has none."""
    threshold, store = fitted.run.get("threshold"), fitted.store
    if threshold is None:
        return None
    ranking = store.rankings[number]
    if ranking.kernel_scale != "none":
        raise InputError(
            f"{store.path} was built with --kernel-scale {ranking.kernel_scale}, so the threshold "
            "needs each new sample's similarity to itself, which predict is not given. Scale the "
            "values yourself, and build the store with --kernel-scale none."
        )
    return least_score(store, number, threshold)


def _reach(store: Store, ranking: int) -> voting.Reach:
    reach = voting.Reach(*np.empty((2, store.samples)))
    for rows in spans(store.samples, max(1, 4 * VOTE_ENTRIES // store.list_width(ranking))):
        reach.last[rows], reach.own[rows] = voting.Reach.of(read_lists(store, ranking, rows))
    reach.widen(store.rankings[ranking])
    return reach


def _elect(
    fitted: Fitted, votes: Sequence[Votes], dataset: Dataset, reporter: Reporter
) -> Prediction:
    """Count all the rankings' votes together, for a block of new samples at a time."""
    old_labels, old_confidence = fitted.read("labels"), fitted.read("confidence")
    samples, threshold = dataset.samples, fitted.run.get("threshold")
    if threshold is not None:  # It defines the old labels, so none of them is in doubt.
        old_confidence = np.ones_like(old_confidence)
    labels, confidence = np.empty(samples, np.int32), np.empty(samples, np.float32)
    width = sum(one.shares.shape[1] for one in votes)
    far, alone = 0, 0
    for rows in spans(samples, max(1, VOTE_ENTRIES // width)):
        ballots = voting.Ballots.join([_ballots(one, rows) for one in votes])
        choices = old_labels[ballots.neighbors]
        winners = voting.winners(choices, ballots.shares) if threshold is None else choices[:, 0]
        has_neighbors = ballots.shares.any(axis=1)
        labels[rows] = np.where(has_neighbors, winners, voting.NO_CLUSTER)
        support = ballots.support(choices == winners[:, None], old_confidence)
        nearness = ballots.mean_nearness()
        confidence[rows] = np.minimum(support * nearness, 1)
        far += int(np.count_nonzero(has_neighbors & (nearness < FAR)))
        alone += int(np.count_nonzero(~has_neighbors))
    if far:
        reporter.warn(
            f"{far} of {samples} samples lie far from all the old ones, and have a low confidence."
        )
    if alone and threshold is None:
        reporter.warn(f"{alone} of {samples} samples have no neighbour among the old, and get -1.")
    elif alone:
        reporter.note(f"{alone} of {samples} samples are beyond the threshold, and get -1")
    return Prediction(labels, confidence, dataset.ids)


def _ballots(votes: Votes, rows: slice) -> voting.Ballots:
    """One ranking's ballots for some new samples, blank for those that its array lacks."""
    stored = slice(*np.searchsorted(votes.members, [rows.start, rows.stop]).tolist())
    present = votes.members[stored] - rows.start
    ballots = voting.Ballots.blank(length(rows), votes.shares.shape[1])
    ballots.neighbors[present] = votes.neighbors[stored]
    ballots.shares[present] = votes.shares[stored]
    ballots.weight[present] = votes.weight
    ballots.nearness[present, 0] = votes.nearness[stored]
    ballots.nearness_weight[present] = votes.weight * votes.judges_nearness
    return ballots
