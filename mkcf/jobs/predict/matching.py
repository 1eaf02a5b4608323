"""Which new array stands for which of the store's, and which column for which feature."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from mkcf.catalog import Ranking
from mkcf.core.features.scaling import WIDE, are_counts, is_mostly_absent
from mkcf.errors import InputError
from mkcf.io.dataset.loading import Dataset
from mkcf.io.ids import ABSENT, locate, repeats
from mkcf.io.sources.protocol import Input, layer_of
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.io.sources.selection import select
from mkcf.io.store.store import Store
from mkcf.jobs.evaluate import identity_of
from mkcf.jobs.fitted import Fitted
from mkcf.options import Role
from mkcf.progress import Reporter, abridged
from mkcf.types import Block, Positions

MOST_MISSING = 0.1  # the share of a view's count features that may be taken as zeros


def match_arrays(
    dataset: Dataset, store: Store, needed: Sequence[str], reporter: Reporter
) -> dict[str, Input]:
    """The new array for each of the store's `needed` ones, where the input has values for it.

    They are matched by name; or, if there are as many, in order; or else by their features.
    """
    known = list(dict.fromkeys(ranking.source for ranking in store.rankings))
    given = {
        name: replace(one, names=(name,), source=layer_of(one.source, layer))
        for one in dataset.inputs
        for layer, name in enumerate(one.names)
    }
    if not (set(given) <= set(known) or set(known) <= set(given)):
        names = known if len(given) == len(known) else _views_by_features(given, store, known)
        if len(known) > 1:
            pairs = [f"{new} as {old}" for new, old in zip(given, names, strict=True)]
            reporter.note(f"Taking the arrays by their order or features: {abridged(pairs)}")
        given = dict(zip(names, given.values(), strict=True))
    found = {name: given[name] for name in needed if name in given and given[name].source.shape[-2]}
    if not found:
        raise InputError(
            f"The clusters rest on {_arrays(needed)}, for which the input has no values. Give one."
        )
    absent = [name for name in needed if name not in found]
    if absent:
        reporter.warn(
            f"The input has nothing for {abridged(absent)}, so the new samples are judged by "
            f"{abridged([*found])} alone."
        )
    return found


def _views_by_features(given: dict[str, Input], store: Store, known: Sequence[str]) -> list[str]:
    """The view that each new array stands for, if only one has the same features."""
    views = [number for number, view in enumerate(store.views) if view.name in known]
    alike = [[view for view in views if _is_alike(new, store, view)] for new in given.values()]
    names = [store.views[found[0]].name for found in alike if len(found) == 1]
    if len(set(names)) < len(given):
        raise InputError(
            f"{store.path} was built from {_arrays(known)}, but the input has {_arrays([*given])}. "
            "Give one for each in the same order, or use the same names; FILE::path picks one."
        )
    return names


def _is_alike(new: Input, store: Store, view: int) -> bool:
    names = store.feature_names(view)
    if names is None or new.feature_names is None:
        return new.source.shape[-1] == store.views[view].features
    return bool(np.mean(locate(names, new.feature_names) != ABSENT) > 0.5)


def match_features(new: Input, store: Store, view: int, reporter: Reporter) -> Positions | None:
    """The column of `new` for each of a view's features, or None if they are in place."""
    about, origin, width = store.views[view], new.source.origin, new.source.shape[-1]
    wanted, given = store.feature_names(view), new.feature_names
    if wanted is None or given is None:
        if width != about.features:
            raise InputError(
                f"{origin} has {width} features, but {about.name} in {store.path} has "
                f"{about.features}. Give the same features, with a row for each sample."
            )
        if wanted is not None:
            reporter.note(f"{origin} does not name its features, so they are taken in order")
        return None
    if given == wanted:
        return None
    columns = locate(wanted, given)
    missing = list(compress(wanted, columns == ABSENT))
    if missing:
        lack = (
            f"{origin} lacks {len(missing)} of the {len(wanted)} features of {about.name} in "
            f"{store.path}: {_quoted(missing)}."
        )
        if len(missing) > MOST_MISSING * len(wanted) or not _holds_counts(store, view):
            raise InputError(f"{lack} Add them, or build the store without them.")
        reporter.warn(f"{lack} They are taken as zeros.")
    repeated = [names[column] for names in (wanted, given) for column in repeats(names)]
    ambiguous = list(compress(repeated, locate(repeated, wanted) != ABSENT))
    if ambiguous:
        raise InputError(
            f"{origin} cannot be matched to {store.path} by name, as {_quoted(ambiguous)} names "
            "more than one feature. Give exactly the store's features, in its order."
        )
    matched = len(wanted) - len(missing)
    unused = f", and {width - matched} others are not used" * (width > matched)
    reporter.note(f"{origin}: {matched} features are matched by name{unused}")
    return columns


def take_features(block: Block, columns: Positions) -> Block:
    """The `columns` that `match_features` found, with zeros for those that are ABSENT."""
    taken, is_absent = block[:, columns], columns == ABSENT
    if isinstance(taken, np.ndarray):
        taken[:, is_absent] = 0
    else:
        taken.data[is_absent[taken.indices]] = 0
        taken.eliminate_zeros()
    return taken


def _holds_counts(store: Store, view: int) -> bool:
    """Whether a feature that is not listed was plausibly never seen, as with genes and words."""
    if store.views[view].settings["scale"] in ("counts", "log_counts", "sqrt", "tfidf"):
        return True
    source = store.features(view)
    rows = next(row_blocks(source, reading_memory(source)))
    return source.shape[-1] >= WIDE and (are_counts(rows) or is_mostly_absent(rows))


def match_old_samples(block: Input, fitted: Fitted, ranking: Ranking, reporter: Reporter) -> Input:
    """A new x old block, with one column for each old sample that the ranking's array has."""
    source, store = block.source, fitted.store
    members = store.members(ranking.source)
    wanted = np.arange(store.samples) if members is None else members.astype(np.intp)
    may_match = identity_of(fitted.run).may_match(block.feature_names or [])
    columns = _columns_by_id(block, store, wanted) if may_match else None
    if columns is not None:
        reporter.note(f"{source.origin}: its columns are matched to the old samples by id")
    elif source.shape[-1] == store.samples:
        columns = wanted
    elif source.shape[-1] != len(wanted):
        raise InputError(
            f"{source.origin} is {source.shape[-2]} x {source.shape[-1]}, but needs a row for each "
            f"new sample and a column for each of the {len(wanted)} old ones."
        )
    role: Role = "distance" if ranking.measure == "distance" else "kernel"
    return replace(block, role=role, source=select(source, None, columns))


def _columns_by_id(block: Input, store: Store, wanted: Positions) -> Positions | None:
    """None if the columns are not named after the old samples, or are exactly those in order."""
    if block.feature_names is None or not store.has_ids:
        return None
    ids, origin = store.all_ids(), block.source.origin
    columns = locate(ids, block.feature_names)[wanted]
    if ids == block.feature_names or (columns == ABSENT).all():
        return None
    if (columns == ABSENT).any():
        raise InputError(
            f"{origin} has no column for {np.count_nonzero(columns == ABSENT)} of the old samples, "
            f"such as {ids[wanted[columns.argmin()]]!r:.60}. Give it one for each."
        )
    if len(repeats(ids)) or len(repeats(block.feature_names)):
        raise InputError(
            f"{origin} cannot be matched to {store.path} by id, as some ids repeat. "
            "Put its columns in the order of the old samples."
        )
    return columns


def _arrays(names: Sequence[str]) -> str:
    return f"{len(names)} array{'s' * (len(names) > 1)} ({abridged(names)})"


def _quoted(names: Sequence[str]) -> str:
    return abridged([f"{name!r:.60}" for name in names], 4)
