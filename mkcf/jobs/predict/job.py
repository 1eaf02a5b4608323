"""The prediction: from inputs, through each ranking's neighbours, to one vote."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from mkcf.catalog import Recipe
from mkcf.core.neighbors.lists import lists_memory
from mkcf.errors import InputError
from mkcf.io.dataset.assembler import Dataset, named_files
from mkcf.io.dataset.loading import open_blocks, open_dataset
from mkcf.io.ids import MATCHING_BYTES
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.protocol import Input
from mkcf.io.specs import Spec
from mkcf.io.store import atomic, results
from mkcf.io.store.ownership import require_apart, starts_with
from mkcf.io.store.store import Store
from mkcf.jobs.cluster.job import scratch_folder
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.predict.among_features import among_features, features_memory
from mkcf.jobs.predict.batches import BATCH_ROWS
from mkcf.jobs.predict.in_block import in_block, scan_memory
from mkcf.jobs.predict.matching import match_arrays, match_features, match_old_samples
from mkcf.jobs.predict.votes import VOTE_BYTES, VOTE_ENTRIES, Voter, count_votes, elect
from mkcf.jobs.runtime import Runtime
from mkcf.jobs.search.base import SearchContext
from mkcf.memory import Budget, format_size, peak_memory, release_freed_memory
from mkcf.options import ReadOptions, Role
from mkcf.prediction import Prediction
from mkcf.progress import Reporter
from mkcf.spans import spans

BLOCK_CHARACTERS = 2**17  # of the table, written at once


def predict(
    fitted: Fitted, inputs: Sequence[Spec], read: ReadOptions, output: Path | None, runtime: Runtime
) -> Prediction:
    store, reporter, started = fitted.store, runtime.reporter, time.perf_counter()
    with atomic.writing(output or Path("a temporary file")):
        if output:
            require_apart(output, [*inputs, *named_files(read).values()])
            atomic.require_vacant(output, _is_labels_table, "mkcf table of labels")
        folder = scratch_folder(output)
        with _open_inputs(store, inputs, read, runtime.budget) as dataset:
            dataset.report(reporter)
            with dataset.watch.unchanged():
                prediction = _vote(fitted, dataset, folder, runtime)
    if output:
        with atomic.new_file(output) as staged, staged.open("w", encoding="utf-8") as file:
            file.writelines(labels_table(prediction))
    reporter.note(
        f"{f'Wrote {output}' if output else 'Done'} in {time.perf_counter() - started:.1f} s, "
        f"with a peak of {format_size(peak_memory())}"
    )
    return prediction


def labels_table(prediction: Prediction) -> Iterator[str]:
    """In the form of labels.tsv, a block of lines at a time."""
    yield results.LABELS_HEADER
    longest = max(map(len, prediction.ids or ()), default=0)
    for rows in spans(len(prediction.labels), 1 + BLOCK_CHARACTERS // (longest + 16)):
        ids = prediction.ids[rows] if prediction.ids else map(str, range(rows.start, rows.stop))
        yield results.label_lines(ids, prediction.labels[rows], prediction.confidence[rows])


def _is_labels_table(path: Path) -> bool:
    return starts_with(path, results.LABELS_HEADER)


def _open_inputs(
    store: Store, inputs: Sequence[Spec], read: ReadOptions, budget: Budget
) -> AbstractContextManager[Dataset]:
    """The store decides what the inputs mean."""
    measures = {ranking.measure for ranking in store.rankings}
    if measures & {"sqeuclidean", "dot"} and not all(view.kept for view in store.views):
        raise InputError(
            f"{store.path} was built with --no-features, so it has nothing to compare new samples "
            "with. Build it again without that option, and cluster it again."
        )
    if measures & {"similarity", "distance"}:
        role: Role = "distance" if "distance" in measures else "kernel"
        return open_blocks(inputs, replace(read, role=role), budget, store.samples)
    return open_dataset(inputs, replace(read, role="features"), budget, least_samples=0)


def _vote(fitted: Fitted, dataset: Dataset, folder: Path | None, runtime: Runtime) -> Prediction:
    voters = _voters(fitted, dataset, runtime.reporter)
    room, votes = _room(fitted, dataset, voters, runtime.budget), []
    with ScratchFile(folder) as scratch:
        for voter in voters:
            with ScratchFile(folder) as points:
                context = SearchContext(
                    voter.width, room, runtime.pool, points, lambda make: make(), runtime.reporter
                )
                votes.append(count_votes(fitted.store, voter, context, scratch))
            release_freed_memory()
        return Prediction(*elect(fitted, votes, dataset.samples, runtime.reporter), dataset.ids)


def _voters(fitted: Fitted, dataset: Dataset, reporter: Reporter) -> list[Voter]:
    """One for each ranking that has a weight, and an array among the inputs."""
    store = fitted.store
    kernels: dict[int, list[tuple[Recipe, float]]] = {}
    for recipe, weight in zip(fitted.recipes, fitted.weights.tolist(), strict=True):
        if weight > 0:
            kernels.setdefault(recipe.ranking, []).append((recipe, weight))
    sources = {number: store.rankings[number].source for number in kernels}
    arrays = match_arrays(dataset, store, list(dict.fromkeys(sources.values())), reporter)
    return [
        _voter(store, number, kernels[number], arrays[source], reporter)
        for number, source in sources.items()
        if source in arrays
    ]


def _voter(
    store: Store, number: int, kernels: list[tuple[Recipe, float]], new: Input, reporter: Reporter
) -> Voter:
    ranking, width = store.rankings[number], max(recipe.width for recipe, _ in kernels)
    if ranking.measure in ("similarity", "distance"):
        new = match_old_samples(new, store, ranking, reporter)
        least = scan_memory(new.source, width)
        return Voter(number, kernels, width, new, least, partial(in_block, new, store, number))
    view = [view.name for view in store.views].index(ranking.source)
    columns, dot = match_features(new, store, view, reporter), ranking.measure == "dot"
    least = features_memory(new, store, view, width)
    search = partial(among_features, new, columns, store, view, dot)
    return Voter(number, kernels, width, new, least, search)


def _room(fitted: Fitted, dataset: Dataset, voters: Sequence[Voter], budget: Budget) -> int:
    """What a search may use. Refuses a prediction that cannot fit."""
    store, old, new = fitted.store, fitted.samples, dataset.samples
    reach_and_members = 20 * old + 8 * new * len(voters)
    batches_in_flight = 8 * lists_memory(BATCH_ROWS, max(voter.width for voter in voters))
    held = dataset.held + reach_and_members + batches_in_flight
    old_names = (store.names_memory(view) for view in range(len(store.views)))
    matching = max([store.id_block_memory() + MATCHING_BYTES * old, *old_names])
    new_labels, widening_reach = 8 * new, 32 * old
    counting = max(new_labels, widening_reach) + VOTE_BYTES * VOTE_ENTRIES
    least = max(matching, counting, *(voter.least_memory for voter in voters))
    return budget.less(held).grant("This prediction", least)
