"""Views of one set of samples: which samples each lacks, which are kept, and their batches.

With `--missing skip`, a row of NaN stands for a sample that a view lacks.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from mkcf.errors import InputError
from mkcf.io.dataset.labels import Vector
from mkcf.io.ids import ABSENT, Groups, Identity, Texts, as_written, locate, no_order, numbered
from mkcf.io.sources.protocol import DenseSource, Half, Input, Source, layer_of
from mkcf.io.sources.row_blocks import reading_memory, unchecked_blocks
from mkcf.io.sources.selection import rises, select
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.progress import Reporter, abridged
from mkcf.spans import round_up, spans, with_spans
from mkcf.types import Block, Mask, Positions

_DIAGONAL_STEP = 64  # the least side of the squares in which a diagonal is read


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


def choose(
    assembly: Assembly,
    vectors: Mapping[str, Vector],
    options: ReadOptions,
    least_samples: int,
    reporter: Reporter,
) -> Assembly:
    """Keep what `--join` and the `vectors` of the options say, and mark the batches."""
    if all(view.members is None for view in assembly.inputs) and not (vectors or options.batch):
        return assembly
    kept = covered = _covered(assembly, options.join == "inner", reporter)
    if "keep_samples" in vectors:
        kept = _chosen_samples(vectors["keep_samples"], assembly, covered, reporter)
    batches = _batches(vectors["batch"], assembly, covered, kept) if "batch" in vectors else None
    if "keep_features" in vectors:
        views = _keep_features(vectors["keep_features"], assembly.inputs, reporter)
        assembly = replace(assembly, inputs=views)
    assembly = _restrict(assembly, kept, least_samples, reporter)
    batches = assembly.origins if options.batch == "input" else batches
    return _with_batches(assembly, batches, reporter) if batches else assembly


def _covered(assembly: Assembly, is_inner: bool, reporter: Reporter) -> Mask:
    """Which samples are in all views, for an inner join, or else in any."""
    views = np.zeros(assembly.samples, np.int32)
    for view in assembly.inputs:
        views[members_of(view)] += 1
    covered = views >= (len(assembly.inputs) if is_inner else 1)
    if not covered.any():
        where = "every view" if is_inner else "any view"
        raise InputError(f"None of the {assembly.samples} samples has values in {where}.")
    if not covered.all():
        lost = f"{np.count_nonzero(~covered)} of {assembly.samples} samples are left out"
        if is_inner:
            reporter.note(f"{lost}, as some view lacks them")
        else:
            reporter.warn(f"{lost}, as they are NaN in every view.")
    return covered


def _restrict(assembly: Assembly, kept: Mask, least: int, reporter: Reporter) -> Assembly:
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


def without_nan_rows(view: Input, budget: Budget) -> Iterator[Input]:
    """The view without those rows. A stack is split if its layers lack different samples."""
    source = view.source
    if source.dtype.kind != "f" or (view.half and source.is_sparse):
        yield view
        return
    layers = [layer_of(source, layer) for layer in range(source.layers)]
    if view.half:
        absent = [_nan_samples(layer, view.half, budget) for layer in layers]
    else:
        absent = [_nan_rows(layer, view.role != "features", budget) for layer in layers]
    if all(np.array_equal(rows, absent[0]) for rows in absent):
        yield _without(view, absent[0])
        return
    for name, layer, rows in zip(view.names, layers, absent, strict=True):
        yield _without(replace(view, names=(name,), source=layer), rows)


def _without(view: Input, rows: Mask) -> Input:
    samples = rows if view.order is None else rows[np.argsort(view.order)]
    return move(view, np.where(samples, ABSENT, members_of(view))) if rows.any() else view


def _nan_samples(triangle: Source, half: Half, budget: Budget) -> Mask:
    """A sample's pairs lie in its row and its column. The diagonal may not be stored."""
    memory = reading_memory(triangle)
    budget.grant(f"Reading {triangle.origin}", 2 * memory)
    has_pair = np.zeros(triangle.shape[-1], bool)
    for rows, block in with_spans(unchecked_blocks(triangle, memory)):
        known = ~np.isnan(block)
        top = rows.start
        known = np.triu(known, top + 1) if half == "upper" else np.tril(known, top - 1)
        has_pair[rows] |= known.any(axis=1)
        has_pair |= known.any(axis=0)
    return ~has_pair


def _nan_rows(source: Source, is_square: bool, budget: Budget) -> Mask:
    """A matrix of pairs is large, so only the rows with NaN on its diagonal are read."""
    job = f"Reading {source.origin}"
    suspects = np.ones(source.shape[-2], bool)
    if is_square and not source.is_sparse:
        budget.grant(job, source.read_cost(math.prod(source.chunks)))
        suspects = _nan_diagonal(source)
    if suspects.any():
        rows = select(source, np.flatnonzero(suspects), None)
        memory = reading_memory(rows)
        budget.grant(job, memory)
        suspects[suspects] = np.concatenate(list(map(_all_nan, unchecked_blocks(rows, memory))))
    return suspects


def _nan_diagonal(source: DenseSource) -> Mask:
    squares = spans(source.shape[1], round_up(_DIAGONAL_STEP, min(source.chunks[1:])))
    return np.concatenate([np.isnan(source.read(slice(0, 1), s, s)[0].diagonal()) for s in squares])


def _all_nan(block: Block) -> Mask:
    if isinstance(block, np.ndarray):
        return np.asarray(np.isnan(block).all(axis=1))
    before = np.concatenate([[0], np.cumsum(np.isnan(block.data))])[block.indptr]
    return np.asarray(np.diff(before) == block.shape[1])


def _chosen_samples(choice: Vector, assembly: Assembly, covered: Mask, reporter: Reporter) -> Mask:
    """Which of the `covered` samples `--keep-samples` keeps."""
    if choice.values is None:
        ids = assembly.ids or numbered(assembly.samples)
        names = as_written(choice.names or (), ids)
        _count_unknown(choice, locate(names, ids) == ABSENT, ids, "samples", reporter)
        kept = covered & (locate(ids, names) != ABSENT)
    else:
        entries = _entries_of_samples(choice, assembly, [covered])
        unnamed = np.count_nonzero(covered & (entries == ABSENT))
        if unnamed:
            reporter.warn(f"{choice.origin} says nothing of {unnamed} samples, which are left out.")
        kept = covered & (entries != ABSENT) & choice.values[entries]
    if not kept.any():
        raise InputError(f"{choice.origin} keeps none of the {covered.sum()} samples.")
    reporter.note(f"{choice.origin}: keeping {kept.sum()} of {covered.sum()} samples")
    return np.asarray(kept)


def _keep_features(choice: Vector, views: Sequence[Input], reporter: Reporter) -> tuple[Input, ...]:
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


def _batches(labels: Vector, assembly: Assembly, covered: Mask, kept: Mask) -> Groups:
    """The batch of each `kept` sample."""
    assert labels.values is not None and labels.missing is not None
    entries = _entries_of_samples(labels, assembly, [covered, kept])[kept]
    lacking = (entries == ABSENT) | labels.missing[entries]
    if lacking.any():
        sample = int(np.flatnonzero(kept)[lacking.argmax()])
        name = assembly.ids[sample] if assembly.ids else sample
        raise InputError(
            f"{labels.origin} gives no batch for {lacking.sum()} samples, such as {name!r:.60}. "
            "Give them one, or leave them out with --keep-samples."
        )
    names, codes = np.unique(labels.values[entries], return_inverse=True)
    return Groups(codes.astype(np.int32), Texts(map(str, names)))


def _with_batches(assembly: Assembly, batches: Groups, reporter: Reporter) -> Assembly:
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
    ids = assembly.ids
    names = vector.names
    count = len(vector.values)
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
    names = choice.names
    values = choice.values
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
    origin = view.source.origin
    kept = _chosen_features(choice, view)
    if kept is None:
        reporter.warn(f"{choice.origin} says nothing of {origin}, which keeps all its features.")
        return view
    if not kept.any():
        raise InputError(f"{choice.origin} keeps none of the {len(kept)} features of {origin}.")
    reporter.note(f"{choice.origin}: keeping {kept.sum()} of the {len(kept)} features of {origin}")
    source = select(view.source, None, np.flatnonzero(kept))
    return replace(view, source=source, feature_names=Texts(compress(_feature_names(view), kept)))
