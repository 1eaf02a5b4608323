"""Labels against the truth: pairing their rows, and scoring them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mkcf.core.metrics import scores
from mkcf.errors import InputError, UsageError
from mkcf.io.dataset.labels import Labelling, labels_from_values, read_labels
from mkcf.io.ids import Identity, Texts, locate, no_order, repeats
from mkcf.io.store.results import REMEDY, ResultFolder, is_result
from mkcf.io.store.sweeps import Sweep, is_sweep
from mkcf.options import ReadOptions
from mkcf.progress import Reporter
from mkcf.result import Prediction, Result
from mkcf.types import Mask, Positions

Given = str | os.PathLike[str] | Result | Prediction | ArrayLike


class Pairing(NamedTuple):
    """The samples that have both a cluster and a true label."""

    rows: Positions
    truth: NDArray[Any]


def evaluate(
    labels: Given, truth: Given, options: ReadOptions, column: str | None, reporter: Reporter
) -> dict[str, Any]:
    """The scores or, for a sweep, a column of each. `options` and `column` describe the truth."""
    if all(isinstance(given, str) and given == "-" for given in (labels, truth)):
        raise UsageError("Only one of LABELS and TRUTH can come from standard input.")
    members = {}
    if isinstance(labels, str | os.PathLike) and is_sweep(Path(labels)):
        members = Sweep(Path(labels)).results
        if not members:
            raise InputError(f"{labels} is a sweep, but none of its results is left. {REMEDY}")
        labels = next(iter(members.values())).path  # they all have the same samples
    found = _labelling(labels, "the clustering", ReadOptions(), None)
    for note in found.notes:
        reporter.note(note)
    true = read_truth(truth, options, column, reporter)
    if isinstance(labels, Result) and (true.ids is not None or found.identity.numbered_rows):
        found = replace(found, ids=_ids_of(labels))
    pairing = pair(found, true, reporter)
    if members:
        return score_each(members, pairing)
    clusters = found.values[pairing.rows]
    alone = np.count_nonzero(_is_alone(clusters))
    if alone:
        reporter.warn(
            f"{alone} of the {len(clusters)} samples are in no cluster (label -1). "
            "Each counts as a cluster of its own."
        )
    return score(clusters, pairing.truth)


def score(labels: NDArray[Any], truth: NDArray[Any]) -> dict[str, float]:
    """Each sample with the label -1 counts as a cluster of its own."""
    codes = np.unique(labels, return_inverse=True)[1]
    own_codes = len(codes) + np.arange(len(codes))
    return scores(np.where(_is_alone(labels), own_codes, codes), truth)


def _is_alone(labels: NDArray[Any]) -> Mask:
    return np.asarray(labels == ("-1" if labels.dtype == object else -1))


def read_truth(
    truth: Given, options: ReadOptions, column: str | None, reporter: Reporter
) -> Labelling:
    true = _labelling(truth, "the truth", options, column)
    for note in true.notes:
        reporter.note(note)
    return replace(true, ids=None) if options.id_column == "none" else true


def pair(found: Labelling, true: Labelling, reporter: Reporter) -> Pairing:
    """Match the samples by id where both sides have ids, and otherwise by row."""
    rows = match_rows(found, true, reporter)
    known = (rows >= 0) & ~found.missing & ~true.missing[rows]
    if not known.any():
        raise InputError(f"No sample has a label in both {found.origin} and {true.origin}.")
    if not known.all():
        reporter.warn(
            f"{np.count_nonzero(~known)} of the {len(known)} samples in {found.origin} lack a "
            f"label there or in {true.origin}, and are left out."
        )
    return Pairing(np.flatnonzero(known), true.values[rows[known]])


def score_each(results: Mapping[int, ResultFolder], pairing: Pairing) -> dict[str, list[float]]:
    """Columns with a row for each result of a sweep."""
    table: dict[str, list[float]] = {"clusters": list(results)}
    for result in results.values():
        labels = result.factors().read("labels")
        for name, value in score(labels[pairing.rows], pairing.truth).items():
            table.setdefault(name, []).append(value)
    return table


def _labelling(given: Given, name: str, options: ReadOptions, column: str | None) -> Labelling:
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        folder = path.parent if path.name in ("labels.tsv", "levels.tsv") else path
        if not is_result(folder):
            return read_labels(given, options, column)
        labelling = read_labels(path / "labels.tsv" if path == folder else path, options, column)
        return replace(labelling, identity=identity_of(ResultFolder(folder).run))
    if column is not None:
        raise UsageError(f"column picks from a file, and {name} is not one.")
    if isinstance(given, Prediction):
        return replace(labels_from_values(given.labels, name), ids=given.ids)
    if isinstance(given, Result):
        return replace(labels_from_values(given.labels, name), identity=identity_of(given.run))
    return labels_from_values(given, name)


def identity_of(run: Mapping[str, Any]) -> Identity:
    return Identity(**run["store"].get("identity", {}))


def _ids_of(result: Result) -> Texts:
    """A result in memory has its ids in its store."""
    from mkcf.jobs.fitted import Fitted  # it loads numba, which the command never needs

    try:
        return Fitted(result, None).store.all_ids()
    except InputError as error:
        raise InputError(
            f"The result's ids were in {result.run['store']['path']}, which is gone or has been "
            "rebuilt. If the truth's rows are in the same order, pass the result's labels instead."
        ) from error


def match_rows(found: Labelling, true: Labelling, reporter: Reporter) -> Positions:
    """Each sample's row in the truth, or -1."""
    for one, other in ((found, true), (true, found)):
        if other.ids is None and not one.identity.is_ordered:
            raise no_order(one.origin, other.origin)
    if found.ids and true.ids is None and len(true.values) == found.identity.numbered_rows:
        return np.fromiter(map(int, found.ids), np.intp, len(found.ids))
    if found.ids is None or true.ids is None or found.ids == true.ids:
        if len(found.values) != len(true.values):
            raise InputError(
                f"{found.origin} has {len(found.values)} labels but {true.origin} has "
                f"{len(true.values)}. Give both the same samples, or ids to join them on."
            )
        return np.arange(len(found.values))
    for ids, origin in ((true.ids, true.origin), (found.ids, found.origin)):
        repeated = repeats(ids)
        if len(repeated):
            raise InputError(
                f"{origin} has the id {ids[repeated[0]]!r:.60} more than once, so labels cannot "
                "be joined on ids. If the rows are in the same order, add --id-column none."
            )
    rows = locate(found.ids, true.ids)
    identity = found.identity
    # Ids that count from 0 are row numbers too, if the truth has just as many rows.
    are_counted = (name == str(place) for place, name in enumerate(found.ids))
    if len(found.ids) == len(true.ids) and all(are_counted):
        identity = Identity(numbered_rows=len(found.ids))
    if not true.identity.numbered_rows and not identity.may_match(true.ids):
        raise InputError(
            f"{found.origin} numbers its samples from 0, but the ids of {true.origin} start with "
            f"{true.ids[0]!r:.60}. If the rows are in the same order, add --id-column none."
        )
    if (rows < 0).all():
        raise InputError(
            f"{found.origin} and {true.origin} share no id: they start with {found.ids[0]!r:.60} "
            f"and {true.ids[0]!r:.60}. If the rows are in the same order, add --id-column none."
        )
    reporter.note(f"Joined on id: {np.count_nonzero(rows >= 0)} samples are in both")
    return rows
