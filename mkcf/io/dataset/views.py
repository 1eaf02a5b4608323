"""Views of one set of samples, where each view may lack some of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from mkcf.errors import InputError
from mkcf.io.ids import ABSENT, Groups, Identity, Texts
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.selection import rises, select
from mkcf.options import Join
from mkcf.progress import Reporter
from mkcf.types import Mask, Positions


@dataclass(frozen=True)
class Assembly:
    inputs: tuple[Input, ...]
    samples: int
    ids: Sequence[str] | None
    origins: Groups | None = None  # the stacked input that each sample came from
    batches: Groups | None = None
    identity: Identity = field(default_factory=Identity)


def move(view: Input, places: Positions) -> Input:
    """The view with each of its samples at a new place in the data set, or dropped if ABSENT."""
    kept = np.argsort(places)[np.count_nonzero(places == ABSENT) :]
    members = places[kept].astype(np.int32)
    if view.role == "features":
        return replace(view, source=select(view.source, kept, None), ids=None, members=members)
    # Pairs stay in the file's order, which keeps a triangle whole and needs no copy.
    places = places if view.order is None else places[view.order]
    rows = np.flatnonzero(places != ABSENT)
    order = np.searchsorted(members, places[rows]).astype(np.int32)
    source = select(view.source, rows, rows)
    return replace(
        view, source=source, ids=None, members=members, order=None if rises(order) else order
    )


def members_of(view: Input) -> Positions:
    rows = view.source.shape[-2]
    return np.arange(rows) if view.members is None else view.members.astype(np.intp)


def covered(assembly: Assembly, how: Join | None) -> Mask:
    """Which samples are in all views, for an inner join, or else in any."""
    views = np.zeros(assembly.samples, np.int32)
    for view in assembly.inputs:
        views[members_of(view)] += 1
    return views >= (len(assembly.inputs) if how == "inner" else 1)


def restrict(assembly: Assembly, kept: Mask, least: int, reporter: Reporter) -> Assembly:
    """Only the `kept` samples, and the views that still have `least` of them.

    Samples without ids are named by their old positions, so that their labels can be joined back.
    """
    places = np.where(kept, np.cumsum(kept) - 1, ABSENT)
    samples = int(kept.sum())
    views = []
    for view in assembly.inputs:
        found = places[members_of(view)]
        count = np.count_nonzero(found != ABSENT)
        if count < min(least, samples):
            reporter.warn(f"{view.source.origin} is left out, as it has {count} of the samples.")
        elif count == samples:
            views.append(replace(move(view, found), members=None))
        else:
            views.append(move(view, found))
    if not views:
        raise InputError(f"No view has {least} of the {samples} samples. Keep more samples.")
    ids = assembly.ids
    identity = assembly.identity
    if samples < assembly.samples and ids is None:
        identity = identity._replace(numbered_rows=assembly.samples)
    if samples < assembly.samples:
        ids = Texts(compress(ids or map(str, range(assembly.samples)), kept))
    origins = assembly.origins and assembly.origins._replace(codes=assembly.origins.codes[kept])
    return Assembly(tuple(views), samples, ids, origins, assembly.batches, identity)
