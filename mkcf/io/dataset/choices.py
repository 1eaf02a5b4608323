"""Which samples and features are kept, and which batch each sample is in."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.labels import Vector
from mkcf.io.dataset.views import Assembly, members_of
from mkcf.io.ids import ABSENT, Groups, Identity, Texts, as_written, locate, no_order, numbered
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.selection import select
from mkcf.progress import Reporter, abridged
from mkcf.types import Mask, Positions


def chosen_samples(choice: Vector, assembly: Assembly, covered: Mask, reporter: Reporter) -> Mask:
    """Which of the `covered` samples `--keep-samples` keeps."""
    if choice.values is None:
        ids = assembly.ids or numbered(assembly.samples)
        names = as_written(choice.names or (), ids)
        _count_unknown(choice, locate(names, ids) == ABSENT, ids, "samples", reporter)
        kept = covered & (locate(ids, names) != ABSENT)
    else:
        entries = _entries_of_samples(choice, assembly, [covered])
        if unnamed := np.count_nonzero(covered & (entries == ABSENT)):
            reporter.warn(f"{choice.origin} says nothing of {unnamed} samples, which are left out.")
        kept = covered & (entries != ABSENT) & choice.values[entries]
    if not kept.any():
        raise InputError(f"{choice.origin} keeps none of the {covered.sum()} samples.")
    reporter.note(f"{choice.origin}: keeping {kept.sum()} of {covered.sum()} samples")
    return np.asarray(kept)


def keep_features(choice: Vector, views: Sequence[Input], reporter: Reporter) -> tuple[Input, ...]:
    """The views with their chosen features. A view that the choice does not concern stays whole."""
    featured = [view for view in views if view.role == "features"]
    if not featured:
        reporter.warn("--keep-features has no effect, as the inputs hold no features.")
    elif choice.values is None:
        known = Texts(name for view in featured for name in _feature_names(view))
        choice = replace(choice, names=as_written(choice.names or (), known))
        unknown = locate(choice.names or (), known) == ABSENT
        _count_unknown(choice, unknown, known, "features", reporter)
    elif all(_chosen_features(choice, view) is None for view in featured):
        raise InputError(
            f"{choice.origin} has {len(choice.values)} values, which match the features of no "
            f"input, by name or by count: {featured[0].source.origin} has "
            f"{featured[0].source.shape[-1]}. Give a value for each feature, or a list of names."
        )
    return tuple(_narrowed(v, choice, reporter) if v.role == "features" else v for v in views)


def batches_of(labels: Vector, assembly: Assembly, covered: Mask, kept: Mask) -> Groups:
    """The batch of each `kept` sample."""
    assert labels.values is not None and labels.missing is not None
    entries = _entries_of_samples(labels, assembly, [covered, kept])[kept]
    if (lacking := (entries == ABSENT) | labels.missing[entries]).any():
        sample = int(np.flatnonzero(kept)[lacking.argmax()])
        name = assembly.ids[sample] if assembly.ids else sample
        raise InputError(
            f"{labels.origin} gives no batch for {lacking.sum()} samples, such as {name!r:.60}. "
            "Give them one, or leave them out with --keep-samples."
        )
    names, codes = np.unique(labels.values[entries], return_inverse=True)
    return Groups(codes.astype(np.int32), Texts(map(str, names)))


def with_batches(assembly: Assembly, batches: Groups, reporter: Reporter) -> Assembly:
    used, codes = np.unique(batches.codes, return_inverse=True)
    batches = Groups(codes.astype(np.int32), [batches.names[code] for code in used.tolist()])
    names = abridged([f"{name:.40}" for name in batches.names])
    reporter.note(f"{len(used)} batch{'es' * (len(used) > 1)}: {names}")
    views = (
        replace(view, batches=Groups(batches.codes[members_of(view)], batches.names))
        for view in assembly.inputs
    )
    return replace(assembly, inputs=tuple(views), batches=batches)


def _count_unknown(
    choice: Vector, unknown: Mask, known: Sequence[str], what: str, reporter: Reporter
) -> None:
    if not choice.names:
        raise InputError(f"{choice.origin} is empty. List the {what} to keep, one a line.")
    example = f"{choice.names[int(unknown.argmax())]!r:.60}"
    if unknown.all():
        raise InputError(
            f"{choice.origin} names none of the {what}: it has names such as {example}, and they "
            f"have names such as {known[0]!r:.60}. Give one name a line."
        )
    if unknown.any():
        reporter.warn(
            f"{choice.origin}: {unknown.sum()} of its {len(unknown)} names are not among the "
            f"{what}, such as {example}."
        )


def _entries_of_samples(vector: Vector, assembly: Assembly, subsets: Sequence[Mask]) -> Positions:
    """Each sample's entry in a vector, or ABSENT.

    Unless both have ids, the vector must be as long as all the samples, or as one of `subsets`.
    """
    assert vector.values is not None
    ids, names, count = assembly.ids, vector.names, len(vector.values)
    if names is None and not assembly.identity.is_ordered:
        raise no_order(assembly.inputs[0].source.origin, vector.origin)
    if ids is None or names is None or names == ids:
        for subset in (np.ones(assembly.samples, bool), *subsets):
            if np.count_nonzero(subset) == count:
                return np.where(subset, np.cumsum(subset) - 1, ABSENT)
    if names is None:
        raise InputError(
            f"{vector.origin} has {count} values for {subsets[0].sum()} samples, and no ids to "
            "match them by. Give one for each sample, or a table of ids and values."
        )
    if ids is None and not Identity(numbered_rows=assembly.samples).may_match(names):
        raise InputError(
            f"{vector.origin} has {count} values for {subsets[0].sum()} samples, which have no ids "
            "to find in it. Give a value for each sample, or name the samples with --ids."
        )
    ids = ids or numbered(assembly.samples)
    entries = locate(ids, names)
    if (entries == ABSENT).all():
        raise InputError(
            f"{vector.origin} names none of the samples: it has ids such as {names[0]!r:.60}, and "
            f"they have ids such as {ids[0]!r:.60}. Give it their ids, or none."
        )
    if (vector.values != vector.values[locate(names, names)]).any():
        raise InputError(f"{vector.origin} gives one id two values. Make its ids distinct.")
    return entries


def _feature_names(view: Input) -> Sequence[str]:
    return view.feature_names or numbered(view.source.shape[-1])


def _chosen_features(choice: Vector, view: Input) -> Mask | None:
    """None if the choice names no feature of this view, or has no names and another length."""
    names, values = choice.names, choice.values
    by_position = names is None or view.feature_names is None or names == view.feature_names
    if values is not None and by_position:
        return values if len(values) == view.source.shape[-1] else None
    found = locate(_feature_names(view), names or ()) != ABSENT
    if not found.any():
        return None
    if values is None:
        return np.asarray(found)
    return np.asarray(locate(_feature_names(view), Texts(compress(names or (), values))) != ABSENT)


def _narrowed(view: Input, choice: Vector, reporter: Reporter) -> Input:
    origin, kept = view.source.origin, _chosen_features(choice, view)
    if kept is None:
        reporter.warn(f"{choice.origin} says nothing of {origin}, which keeps all its features.")
        return view
    if not kept.any():
        raise InputError(f"{choice.origin} keeps none of the {len(kept)} features of {origin}.")
    reporter.note(f"{choice.origin}: keeping {kept.sum()} of the {len(kept)} features of {origin}")
    source = select(view.source, None, np.flatnonzero(kept))
    return replace(view, source=source, feature_names=Texts(compress(_feature_names(view), kept)))
