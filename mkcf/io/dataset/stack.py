"""`--stack`: inputs that hold different samples of the same features."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, compress

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.views import Assembly, members_of
from mkcf.io.ids import ABSENT, Groups, Texts, hashes, locate, numbered, repeats
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.selection import select
from mkcf.io.sources.stacking import stack
from mkcf.io.specs import stem
from mkcf.progress import Reporter, abridged
from mkcf.types import Positions


def stack_inputs(inputs: Sequence[Assembly], specs: Sequence[str], reporter: Reporter) -> Assembly:
    """The samples of each input in turn. `specs` are the inputs as the user named them."""
    names, sizes = short_names(specs), [one.samples for one in inputs]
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
    if unnamed := [view.source.origin for view in alike if view.feature_names is None]:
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
    ids = Texts(name for own in lists for name in own)
    if len(repeats(ids)) > sum(len(repeats(own)) for own in lists):
        ids = Texts(
            f"{prefix}_{name}" for prefix, own in zip(names, lists, strict=True) for name in own
        )
        reporter.note(f"Ids collide, so each gets its input's name in front, as in {ids[0]!r:.60}")
    return ids
