"""`--join`: views of the same samples, matched by id."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.views import Assembly, move
from mkcf.io.ids import ABSENT, Identity, Texts, locate, no_order, repeats
from mkcf.io.sources.protocol import Input
from mkcf.options import Join
from mkcf.progress import Reporter
from mkcf.types import Positions


def join(views: Sequence[Input], how: Join | None, reporter: Reporter) -> Assembly:
    """The samples of any view: the first view's in its order, then each later view's new ones."""
    named = [view for view in views if view.ids is not None]
    ids = named[0].ids if named else None
    differing = [view for view in named if view.ids is not ids and view.ids != ids]
    unordered = [view for view in views if not view.is_ordered]
    if unordered and len(named) < len(views):
        nameless = next(view for view in views if view.ids is None)
        raise no_order(unordered[0].source.origin, nameless.source.origin)
    if not differing or (
        how is None and not unordered and _share_no_id(named, differing, reporter)
    ):
        _require_one_length(views)
        identity = Identity(is_ordered=len(unordered) < len(views))
        return Assembly(tuple(views), views[0].source.shape[-2], ids, identity=identity)
    _require_ids(views)
    ids, places = _union([view.ids or () for view in views])
    views_of_sample = np.bincount(np.concatenate(places))
    for view, found in zip(views, places, strict=True):
        other = views[view is views[0]]
        if how is None and len(found) < len(ids):
            raise InputError(
                f"{view.source.origin} has {len(found)} of the {len(ids)} samples that the inputs "
                "name. Use --join inner to keep the samples in all views, or --join outer to keep "
                f"those in any.{_advise_stacking(views)}"
            )
        if views_of_sample[found].max() == 1:
            raise InputError(
                f"{view.source.origin} shares no id with another view, so it cannot be joined. "
                f"{_first_ids(view, other)}{_advise_stacking(views)}"
            )
    reporter.note(f"{len(views)} views are joined by id")
    return Assembly(
        tuple(map(move, views, places)), len(ids), ids, identity=Identity(views[0].is_ordered)
    )


def _union(lists: Sequence[Sequence[str]]) -> tuple[Texts, list[Positions]]:
    """Every id in the order of its first appearance, and the place in that of each list's ids."""
    union, places = Texts(), []
    for ids in lists:
        found = locate(ids, union)
        new = found == ABSENT
        found[new] = len(union) + np.arange(np.count_nonzero(new))
        union.extend(compress(ids, new))
        places.append(found)
    return union, places


def _share_no_id(named: Sequence[Input], differing: Sequence[Input], reporter: Reporter) -> bool:
    """Whether views have ids of different kinds, in which case their rows are paired in order."""
    first, view = named[0], differing[0]
    if any((locate(other.ids or (), first.ids or ()) != ABSENT).any() for other in differing):
        return False
    if _advise_stacking(named):
        raise InputError(
            f"{first.source.origin} and {view.source.origin} share no id.{_advise_stacking(named)} "
            "If they are views of the same samples in one order, name the samples with --ids."
        )
    reporter.warn(f"{_first_ids(first, view)} They share no id, so rows are paired in order.")
    return True


def _require_one_length(views: Sequence[Input]) -> None:
    first = views[0].source
    for source in (view.source for view in views):
        (rows, columns), (first_rows, first_columns) = source.shape[-2:], first.shape[-2:]
        if rows != first_rows:
            advice = " If they hold different samples of the same features, use --stack."
            raise InputError(
                f"{first.origin} has {first_rows} samples ({first_rows} x {first_columns}) but "
                f"{source.origin} has {rows} ({rows} x {columns}). Without ids in common, all "
                "inputs must describe the same samples; pick arrays with FILE::path."
                + advice
                * (columns == first_columns)
            )


def _require_ids(views: Sequence[Input]) -> None:
    for view in views:
        origin = view.source.origin
        if view.ids is None:
            raise InputError(
                f"{origin} has no ids, and the other inputs' ids differ from each other, so its "
                "rows cannot be matched to theirs. Save it with ids."
            )
        if len(repeated := repeats(view.ids)):
            raise InputError(
                f"{origin} has the id {view.ids[repeated[0]]!r:.60} more than once, so it cannot "
                f"be joined by id. Make its ids distinct.{_advise_stacking(views)}"
            )


def _first_ids(first: Input, second: Input) -> str:
    assert first.ids and second.ids
    return (
        f"Sample 0 is {first.ids[0]!r:.60} in {first.source.origin} "
        f"but {second.ids[0]!r:.60} in {second.source.origin}."
    )


def _advise_stacking(views: Sequence[Input]) -> str:
    """A sentence that names --stack, if two views with other ids have mostly the same features."""
    ids, features = views[0].ids, views[0].feature_names
    others = (view.feature_names for view in views[1:] if view.ids != ids)
    if features and any(
        names and np.mean(locate(names, features) != ABSENT) > 0.5 for names in others
    ):
        return " The inputs have the same features: for different samples, use --stack."
    return ""
