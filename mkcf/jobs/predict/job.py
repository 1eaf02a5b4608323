"""Labels for new samples: each ranking finds their neighbours among the old ones, who then vote."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.catalog import Recipe
from mkcf.core import voting
from mkcf.core.neighbors.lists import NONE, lists_memory
from mkcf.core.voting import NEW_ROWS
from mkcf.errors import InputError, UsageError
from mkcf.io.dataset.loading import Dataset, named_files, open_blocks, open_dataset
from mkcf.io.dataset.views import members_of
from mkcf.io.ids import MATCHING_BYTES
from mkcf.io.scratch import ScratchArray, ScratchFile, scratch_folder
from mkcf.io.specs import Spec
from mkcf.io.store import atomic, results
from mkcf.io.store.results import require_apart, starts_with
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.threshold import least_score
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.kernel_cache import read_lists
from mkcf.jobs.predict.among_features import AmongFeatures
from mkcf.jobs.predict.in_block import InBlock, open_hits
from mkcf.jobs.predict.matching import match_arrays, match_old_samples
from mkcf.jobs.runtime import Runtime
from mkcf.jobs.search.base import SearchContext
from mkcf.memory import Budget, format_size, peak_memory, release_freed_memory
from mkcf.options import ReadOptions
from mkcf.progress import Reporter
from mkcf.result import Prediction
from mkcf.spans import among, length, spans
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
    search: InBlock | AmongFeatures  # numbers the old samples within the ranking's array
    members: Positions  # the new samples that its array has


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
            with dataset.watch.unchanged(), ScratchFile(scratch_folder(output)) as scratch:
                voters = list(_voters(fitted, dataset, read.batch == "input", reporter))
                room = _room(fitted, dataset, voters, runtime.budget)
                cast = [_cast(fitted, voter, room, output, scratch, runtime) for voter in voters]
                prediction = _elect(fitted, voters, cast, dataset, reporter)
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


def _voters(fitted: Fitted, dataset: Dataset, by_file: bool, reporter: Reporter) -> Iterator[Voter]:
    """A voter for each ranking that has a weight in the result, and an array among the inputs."""
    store = fitted.store
    kernels: dict[int, list[tuple[Recipe, float]]] = {}
    for recipe, weight in zip(fitted.recipes, fitted.weights.tolist(), strict=True):
        if weight > 0:
            kernels.setdefault(recipe.ranking, []).append((recipe, weight))
    sources = {number: store.rankings[number].source for number in kernels}
    arrays = match_arrays(dataset, store, list(dict.fromkeys(sources.values())), reporter)
    for number in (number for number, source in sources.items() if source in arrays):
        ranking, new = store.rankings[number], arrays[sources[number]]
        width = max(recipe.width for recipe, _ in kernels[number])
        if store.list_width(number) > store.neighbors:  # The old samples' lists kept their ties.
            width = store.list_width(number)
        search: InBlock | AmongFeatures
        if ranking.measure in ("similarity", "distance"):
            search = InBlock(match_old_samples(new, fitted, ranking, reporter), store, number)
        else:
            search = AmongFeatures(new, store, ranking, by_file, reporter)
        yield Voter(number, kernels[number], width, search, members_of(new))


def _room(fitted: Fitted, dataset: Dataset, voters: Sequence[Voter], budget: Budget) -> int:
    """The bytes that a search may use. A prediction that cannot fit is refused."""
    store, old, new = fitted.store, fitted.samples, dataset.samples
    reach_and_members = 20 * old + 8 * new * len(voters)
    lists_in_flight = 8 * lists_memory(NEW_ROWS, max(voter.width for voter in voters))
    held = dataset.held + reach_and_members + lists_in_flight
    old_names = (store.names_memory(view) for view in range(len(store.views)))
    matching = max([store.id_block_memory() + MATCHING_BYTES * old, *old_names])
    counting = max(8 * new, 32 * old) + VOTE_BYTES * VOTE_ENTRIES  # the labels, or `Reach.widen`
    least = max(matching, counting, *(voter.search.least_memory(voter.width) for voter in voters))
    return budget.less(held).grant("This prediction", least)


def _cast(
    fitted: Fitted,
    voter: Voter,
    room: int,
    output: Path | None,
    scratch: ScratchFile,
    runtime: Runtime,
) -> ScratchArray:
    """Run one ranking's search, and keep the ballots of its members on disk."""
    store, reporter = fitted.store, runtime.reporter
    ranking = store.rankings[voter.ranking]
    reach, least_score = _reach(store, voter.ranking), _least_score(fitted, voter.ranking)
    old_members, top = store.members(ranking.source), 0
    cast = scratch.zeros((len(voter.members),), voting.ballot_dtype(voter.width))
    with ScratchFile(scratch_folder(output)) as points:
        context = SearchContext(voter.width, room, runtime.pool, points, reporter=reporter)
        found = voter.search.run(context)
        with reporter.stage(f"Finding neighbours in {ranking.source}", len(cast)) as advance:
            for lists, unseen in found:
                if old_members is not None:
                    is_empty = lists.indices == NONE
                    lists.indices[:] = np.where(is_empty, NONE, old_members[lists.indices])
                ballots = np.zeros(len(lists.indices), cast.dtype)
                ballots["neighbors"] = lists.indices
                ballots["weight"] = sum(weight for _, weight in voter.kernels)
                if least_score is None:
                    ballots["shares"] = voting.shares(voter.kernels, ranking, lists)
                    ballots["nearness"][:, 0] = voting.nearness(ranking, lists, reach, unseen)
                    # A dot product grows with a sample's length, so cannot tell if it lies far out.
                    ballots["nearness_weight"] = ballots["weight"] * (ranking.measure != "dot")
                else:
                    ballots["shares"] = voting.shares_within(lists, least_score)
                cast[top:] = ballots
                top += len(ballots)
                advance(len(ballots))
    del found, reach
    release_freed_memory()
    return cast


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
    fitted: Fitted,
    voters: list[Voter],
    cast: list[ScratchArray],
    dataset: Dataset,
    reporter: Reporter,
) -> Prediction:
    """Count all the rankings' votes together, for a block of new samples at a time."""
    old_labels, old_confidence = fitted.read("labels"), fitted.read("confidence")
    samples, threshold = dataset.samples, fitted.run.get("threshold")
    if threshold is not None:  # It defines the old labels, so none of them is in doubt.
        old_confidence = np.ones_like(old_confidence)
    labels, confidence = np.empty(samples, np.int32), np.empty(samples, np.float32)
    far, alone = 0, 0
    for rows in spans(samples, max(1, VOTE_ENTRIES // sum(voter.width for voter in voters))):
        ballots = [_ballots(*own, rows) for own in zip(voters, cast, strict=True)]
        elected = voting.elect(ballots, old_labels, old_confidence, threshold is not None)
        labels[rows], support, nearness, has_neighbors = elected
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


def _ballots(voter: Voter, cast: ScratchArray, rows: slice) -> NDArray[np.void]:
    """One ranking's ballots for some new samples, blank for those that its array lacks."""
    ballots, stored = np.zeros(length(rows), cast.dtype), among(voter.members, rows)
    ballots["neighbors"] = NONE
    ballots[voter.members[stored] - rows.start] = cast[stored]
    return ballots
