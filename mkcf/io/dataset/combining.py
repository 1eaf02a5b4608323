"""Several inputs as one: `--join` for views of the same samples, `--stack` for other samples."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, compress

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.views import Assembly, members_of, move
from mkcf.io.ids import ABSENT, Groups, Identity, Texts, hashes, locate, no_order, numbered, repeats
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.selection import select, stack
from mkcf.io.specs import stem
from mkcf.options import Join
from mkcf.progress import Reporter, abridged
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
    union = Texts()
    places = []
    for ids in lists:
        found = locate(ids, union)
        new = found == ABSENT
        found[new] = len(union) + np.arange(np.count_nonzero(new))
        union.extend(compress(ids, new))
        places.append(found)
    return union, places


def _share_no_id(named: Sequence[Input], differing: Sequence[Input], reporter: Reporter) -> bool:
    """Whether views have ids of different kinds, in which case their rows are paired in order."""
    first = named[0]
    view = differing[0]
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
        (rows, columns) = source.shape[-2:]
        (first_rows, first_columns) = first.shape[-2:]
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
        repeated = repeats(view.ids)
        if len(repeated):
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
    ids = views[0].ids
    features = views[0].feature_names
    others = (view.feature_names for view in views[1:] if view.ids != ids)
    if features and any(
        names and np.mean(locate(names, features) != ABSENT) > 0.5 for names in others
    ):
        return " The inputs have the same features: for different samples, use --stack."
    return ""


def stack_inputs(inputs: Sequence[Assembly], specs: Sequence[str], reporter: Reporter) -> Assembly:
    """The samples of each input in turn. `specs` are the inputs as the user named them."""
    names = short_names(specs)
    sizes = [one.samples for one in inputs]
    offsets = [0, *accumulate(sizes)]
    in_order = [_views_like(inputs[0], one, reporter) for one in inputs]
    views = tuple(_stack_view(alike, offsets, reporter) for alike in zip(*in_order, strict=True))
    origins = Groups(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), names)
    return Assembly(views, sum(sizes), _stacked_ids(inputs, names, reporter), origins=origins)


def short_names(specs: Sequence[str]) -> list[str]:
    """The files' names; if those clash, what differs between the paths; failing that, numbers."""
    words = [re.split(r"[/.]|::", spec) for spec in specs]
    common = set.intersection(*map(set, words))
    differences = [".".join(word for word in path if word not in common) for path in words]
    for names in ([stem(spec.partition("::")[0]) for spec in specs], differences):
        if all(names) and len(set(names)) == len(specs):
            return names
    return [str(number) for number in range(len(specs))]


def _views_like(first: Assembly, one: Assembly, reporter: Reporter) -> Sequence[Input]:
    """An input's views in the order of the first one's: by name, or else as they come."""
    for view in one.inputs:
        if view.role != "features" or view.source.layers > 1:
            raise InputError(
                f"{view.source.origin} holds pairs of samples, and only features can be stacked. "
                "Pick the features with FILE::path or, if it is features, use --as features."
            )
    wanted, given = ([view.names[0] for view in side.inputs] for side in (first, one))
    if sorted(wanted) == sorted(given):
        return [one.inputs[given.index(name)] for name in wanted]
    origin = one.inputs[0].source.origin
    if len(wanted) != len(given) or set(wanted) & set(given):
        raise InputError(
            f"The input with {origin} holds {abridged(given)}, but the first holds "
            f"{abridged(wanted)}. To be stacked, each must hold the same views."
        )
    if len(given) > 1:
        reporter.warn(f"{origin}: {abridged(given)} are taken as {abridged(wanted)}, in order.")
    return one.inputs


def _stack_view(alike: Sequence[Input], offsets: Sequence[int], reporter: Reporter) -> Input:
    others = len(alike) - 1
    origin = f"{alike[0].source.origin} and {others} other input{'s' * (others > 1)}"
    names, columns = _common_features(alike, origin, reporter)
    sources = [select(view.source, None, own) for view, own in zip(alike, columns, strict=True)]
    places = [members_of(view) + top for view, top in zip(alike, offsets, strict=False)]
    members = np.concatenate(places).astype(np.int32)
    source = stack(sources, origin)
    return replace(alike[0], source=source, feature_names=names, ids=None, members=members)


def _common_features(
    alike: Sequence[Input], origin: str, reporter: Reporter
) -> tuple[Sequence[str] | None, Sequence[Positions | None]]:
    """The features that every input has, in the first one's order, and each input's columns."""
    lists = [view.feature_names for view in alike if view.feature_names is not None]
    if all(names == lists[0] for names in lists):
        _require_one_width(alike)
        if 0 < len(lists) < len(alike):
            reporter.warn(f"{origin}: not all name their features, so they are taken in order.")
        return (lists[0] if lists else None), [None] * len(alike)
    unnamed = [view.source.origin for view in alike if view.feature_names is None]
    if unnamed:
        raise InputError(
            f"{unnamed[0]} does not name its features, and the other inputs' features differ from "
            "each other, so they cannot be matched. Save it with the features' names."
        )
    first = lists[0]
    columns = [locate(first, names) for names in lists]
    common = np.all([found != ABSENT for found in columns], axis=0)
    repeated = [names[column] for names in lists for column in repeats(names)]
    common &= locate(first, repeated) == ABSENT
    if not common.any():
        raise InputError(
            f"{origin} have no feature in common. If they are views of the same samples, leave "
            "out --stack; if their samples are in columns, add --transpose."
        )
    kept = int(common.sum())
    rest = len(np.unique(np.concatenate(list(map(hashes, lists))))) - kept
    message = f"{origin}: {kept} features are matched by name"
    if rest:
        message += f", and {rest} are left out, as some input lacks or repeats them"
    (reporter.warn if rest > kept else reporter.note)(message)
    return Texts(compress(first, common)), [found[common] for found in columns]


def _require_one_width(alike: Sequence[Input]) -> None:
    first = alike[0].source
    for source in (view.source for view in alike):
        if source.shape[-1] != first.shape[-1]:
            raise InputError(
                f"{first.origin} has {first.shape[-1]} features but {source.origin} has "
                f"{source.shape[-1]}. To be stacked, both need the same features, or their names."
            )


def _stacked_ids(
    inputs: Sequence[Assembly], names: Sequence[str], reporter: Reporter
) -> Texts | None:
    if all(one.ids is None for one in inputs):
        return None
    lists = [one.ids or numbered(one.samples) for one in inputs]
    # Row numbers always get their input's name, or they would pass for names of some file.
    prefixes = ["" if one.ids else f"{name}_" for one, name in zip(inputs, names, strict=True)]
    ids = Texts(prefix + name for prefix, own in zip(prefixes, lists, strict=True) for name in own)
    if len(repeats(ids)) > sum(len(repeats(own)) for own in lists):
        ids = Texts(
            f"{prefix}_{name}" for prefix, own in zip(names, lists, strict=True) for name in own
        )
        reporter.note(f"Ids collide, so each gets its input's name in front, as in {ids[0]!r:.60}")
    return ids
