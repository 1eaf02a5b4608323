"""From the inputs that a user names to one data set: read, join, stack, select, mark batches."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mkcf.errors import BudgetError, InputError, MkcfError, UsageError
from mkcf.io.dataset.combining import join, stack_inputs
from mkcf.io.dataset.files import File, Watch
from mkcf.io.dataset.labels import Vector, read_choice, read_vector
from mkcf.io.dataset.meaning import format_shape
from mkcf.io.dataset.reader import Reader
from mkcf.io.dataset.views import Assembly, choose, without_nan_rows
from mkcf.io.formats.contents import walk
from mkcf.io.ids import MATCHING_BYTES, Groups, Identity, Texts
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Array, Group, Node, Opaque, reading
from mkcf.io.specs import Spec, absolute, redact
from mkcf.memory import MIB, Budget
from mkcf.options import ReadOptions, identity
from mkcf.progress import Reporter
from mkcf.spans import round_up

# What the extras add to the process, with some margin. gcsfs is measured on import only.
_LIBRARIES = {"hdf5plugin": 10 * MIB, "aiohttp": 16 * MIB, "s3fs": 24 * MIB, "gcsfs": 56 * MIB}
_PYARROW = 64 * MIB  # its code, and what its allocator keeps
_POSITION_BYTES = 32  # for each row of an assembled view: its selections, its place and its batch
# Inputs are opened before the compiler starts, so this much of the baseline is free for them.
FREE = 48 * MIB


@dataclass(frozen=True, kw_only=True)
class Dataset(Assembly):
    """Everything that the inputs say about one set of samples."""

    fingerprint: dict[str, Any]  # JSON: shapes, dtypes, and the files' sizes and times
    notes: tuple[str, ...]  # how each input was read
    warnings: tuple[str, ...]
    held: int  # bytes that stay in memory while the data set is open, ids included
    watch: Watch

    def report(self, reporter: Reporter) -> None:
        for note in self.notes:
            reporter.note(note)
        for warning in self.warnings:
            reporter.warn(warning)


def named_files(options: ReadOptions) -> dict[str, str]:
    """The options that name a file to read, with their values."""
    values = {name: getattr(options, name) for name in ("ids", "keep_samples", "keep_features")}
    values["batch"] = None if options.batch == "input" else options.batch
    return {name: spec for name, spec in values.items() if spec is not None}


def assemble(
    reader: Reader,
    specs: Sequence[Spec],
    options: ReadOptions,
    are_blocks: bool = False,
    least_samples: int = 0,
) -> Dataset:
    """Read the inputs, then join, stack and select. All messages gather in the reader."""
    _require_sense(specs, options)
    watch = Watch(*specs, *named_files(options).values())
    with watch.unchanged():
        vectors = _read_vectors(options, reader.remaining)
        readings = [reader.read(spec, number) for number, spec in enumerate(specs)]
        opened = [file.stamp.get("path") for file in reader.files]  # as in a folder
        watch.add_found([*opened, *reader.side_files], reader.surveyed)
        reader.check_options()
        inputs = [one for reading in readings for one in reading.inputs]
        _require_role(inputs, options)
        _require_room(inputs, vectors, options, reader.remaining)
        stamps: dict[str, Any] = {}
        if options.stack:
            names = [_spec_name(spec, r.stem) for spec, r in zip(specs, readings, strict=True)]
            joined = [_join(reading.inputs, options, reader, are_blocks) for reading in readings]
            assembly = stack_inputs(joined, names, reader)
            if reader.ids_await_stack:
                ids, stamps["ids"] = reader.stated_ids(assembly.samples, assembly.ids, "the stack")
                assembly = replace(assembly, ids=ids)
        else:
            stems = [reading.stem for reading in readings for _ in reading.inputs]
            assembly = _join(_named_apart(inputs, stems), options, reader, are_blocks)
        views = len(assembly.inputs)
        assembly = choose(assembly, vectors, options, least_samples, reader)
    _note_outcome(assembly, len(specs), views, options, reader)
    # A list counts by its content, so that one from a pipe is known again.
    read = identity(options) | {name: vector.digest() for name, vector in vectors.items()}
    read |= {"ids": absolute(options.ids)} if options.ids else {}
    if assembly.identity != Identity():
        stamps["identity"] = assembly.identity._asdict()
    return Dataset(
        **vars(assembly),
        fingerprint={"inputs": [reading.stamp for reading in readings], "read": read, **stamps},
        notes=tuple(reader.notes),
        warnings=tuple(reader.warnings),
        held=reader.held + _memory(assembly, inputs, reader.files),
        watch=watch,
    )


def _read_vectors(options: ReadOptions, budget: Budget) -> dict[str, Vector]:
    vectors = {}
    for name, spec in named_files(options).items():
        if name != "ids":
            read = read_vector if name == "batch" else read_choice
            vectors[name] = read(spec, f"--{name.replace('_', '-')}", options.encoding, budget)
            budget = budget.less(vectors[name].memory)
    return vectors


def _require_room(
    inputs: Sequence[Input], vectors: dict[str, Vector], options: ReadOptions, budget: Budget
) -> None:
    """To match and move samples. The job's own plan comes too late to refuse that."""
    lists = [one.ids for one in inputs if one.ids is not None]
    is_joined = any(ids is not lists[0] for ids in lists)
    if vectors or is_joined or options.stack or options.missing:
        sizes = [one.source.shape[-2] for one in inputs]
        has_names = lists or any(one.names for one in vectors.values())
        row_bytes = MATCHING_BYTES if has_names else _POSITION_BYTES
        matching = row_bytes * (sum(sizes) if options.stack else max(sizes))
        moving = _POSITION_BYTES * sum(sizes) + sum(one.memory for one in vectors.values())
        budget.grant("Assembling the samples", matching + moving)


def _join(views: list[Input], options: ReadOptions, reader: Reader, are_blocks: bool) -> Assembly:
    if are_blocks:  # their columns are other samples, and so stay in place as features do
        views = [replace(view, role="features") for view in views]
    assembly = join(views, options.join, reader)
    # In a lone kernel, a row of NaN is a sample without neighbours, which still gets a label.
    is_lone_kernel = len(views) == 1 and views[0].role != "features" and views[0].source.layers == 1
    if options.missing != "skip" or is_lone_kernel:
        return assembly
    present = (one for view in assembly.inputs for one in without_nan_rows(view, reader.remaining))
    return replace(assembly, inputs=tuple(present))


def _note_outcome(
    assembly: Assembly, specs: int, views: int, options: ReadOptions, reporter: Reporter
) -> None:
    if options.stack and specs == 1:
        reporter.warn("--stack has no effect on one input.")
    elif options.stack:
        reporter.note(f"{specs} inputs are stacked, to {assembly.samples} samples")
    if options.join and views == 1:
        reporter.warn("--join has no effect on one view.")
    if any(view.members is not None for view in assembly.inputs):
        for view in assembly.inputs:
            rows = view.source.shape[-2]
            reporter.note(
                f"{', '.join(view.names)} covers {rows} of {assembly.samples} samples "
                f"({rows / assembly.samples:.0%})"
            )


def _require_sense(specs: Sequence[Spec], options: ReadOptions) -> None:
    if not specs:
        raise UsageError("Give at least one input.")
    if options.batch == "input" and not options.stack:
        raise UsageError("--batch input needs --stack. For a file named input, write ./input.")
    named = [spec for spec in (*specs, *named_files(options).values()) if isinstance(spec, str)]
    if sum(spec.partition("::")[0] == "-" for spec in named) > 1:
        raise UsageError("Standard input can be read only once. Save the rest to files.")


def _require_role(inputs: Sequence[Input], options: ReadOptions) -> None:
    first = inputs[0].source
    role = options.role
    if role in ("kernel", "distance") and all(one.role != role for one in inputs):
        raise InputError(
            f"{first.origin} is {format_shape(first.shape[-2:])}, so it cannot be a {role}, "
            f"which is square. Leave out --as {role} to read it as features or, if it is a table "
            "with a pair in each row, add --layout edges."
        )


def _spec_name(spec: Spec, stem: str) -> str:
    """The same from any folder, since a Dask worker must give the samples the same ids."""
    return redact(absolute(os.fspath(spec))) if isinstance(spec, str | os.PathLike) else stem


def _named_apart(inputs: list[Input], stems: list[str]) -> list[Input]:
    """Names that clash get their file's name in front and then, if need be, their position."""
    for prefixes in (stems, range(len(inputs))):
        counts = Counter(name for one in inputs for name in one.names)
        inputs = [
            replace(one, names=tuple(f"{prefix}.{name}" for name in one.names))
            if any(counts[name] > 1 for name in one.names)
            else one
            for one, prefix in zip(inputs, prefixes, strict=True)
        ]
    return inputs


def _memory(assembly: Assembly, read: Sequence[Input], files: Sequence[File]) -> int:
    """What the data set holds beyond what the reader has counted."""
    counted = {id(part) for one in read for part in (one.source, one.ids, one.feature_names)}
    lists = assembly.ids, *(view.feature_names for view in assembly.inputs)
    names = sum(t.nbytes for t in lists if isinstance(t, Texts) and id(t) not in counted)
    is_plain = not assembly.batches and all(id(v.source) in counted for v in assembly.inputs)
    positions = 0 if is_plain else _POSITION_BYTES * sum(sum(o.source.shape[-2:]) for o in read)
    libraries = sum(size for name, size in _LIBRARIES.items() if name in sys.modules)
    libraries += _PYARROW * any(file.format == "Parquet" for file in files)
    return names + positions + libraries


@dataclass(frozen=True)
class _Tally(Budget):
    """A budget that remembers what it has granted, as sizes of the whole process."""

    granted: set[int] = field(default_factory=set)

    def grant(self, job: str, least: int) -> int:
        try:
            room = super().grant(job, least)
        except BudgetError as error:
            raise BudgetError(f"{job}, which is only the first step,", error.needed) from None
        self.granted.add(round_up(self.reserved + least, MIB))
        return room


@contextmanager
def opening(budget: Budget) -> Iterator[Budget]:
    """The readers' budget. If the job is then refused, the need that it names covers them too."""
    if budget.limit is None:
        yield budget
        return
    always_free = budget.reserved + FREE
    tally = _Tally(max(budget.limit, always_free), budget.reserved)
    try:
        yield tally
    except BudgetError as error:
        needs = [error.needed, *(size for size in tally.granted if size > always_free)]
        raise BudgetError(error.job, max(needs)) from None


@contextmanager
def open_dataset(
    specs: Sequence[Spec], options: ReadOptions, budget: Budget, least_samples: int = 2
) -> Iterator[Dataset]:
    """Kernels, distances and features of one set of samples.

    A view that has fewer than `least_samples` of them is left out.
    """
    with ExitStack() as stack, opening(budget) as room:
        yield assemble(Reader(options, room, stack), specs, options, least_samples=least_samples)


@contextmanager
def open_blocks(
    specs: Sequence[Spec], options: ReadOptions, budget: Budget, columns: int
) -> Iterator[Dataset]:
    """Kernels or distances between new samples, in rows, and `columns` old ones.

    They have the role of features, since joining or selecting rows leaves their columns alone.
    """
    with ExitStack() as stack, opening(budget) as room:
        yield assemble(Reader(options, room, stack, columns), specs, options, are_blocks=True)


def describe(specs: Spec | list[str], options: ReadOptions, budget: Budget) -> dict[str, Any]:
    """What some files hold, and either how they would be read or why they are `refused`."""
    listed: Sequence[Spec] = specs if isinstance(specs, list) else [specs]
    with ExitStack() as stack:
        reader = Reader(options, budget, stack)
        try:
            outcome = _summary(assemble(reader, listed, options))
        except MkcfError as error:
            if not reader.files:
                raise
            outcome = {"inputs": [], "notes": [], "warnings": [], "refused": str(error)}
        files = reader.files
        return {
            "input": ", ".join(file.root.origin for file in files),
            "format": ", ".join(dict.fromkeys(file.format for file in files)),
            "arrays": [array for file in files for array in _arrays(file, len(files) > 1)],
            **outcome,
        }


def group_sizes(groups: Groups | None) -> dict[str, int] | None:
    if groups is None:
        return None
    sizes = np.bincount(groups.codes, minlength=len(groups.names))
    return dict(zip(groups.names, sizes.tolist(), strict=True))


def _arrays(file: File, with_origin: bool) -> Iterator[dict[str, Any]]:
    """As many of a file's arrays as can be listed."""
    origin = {"input": file.root.origin} if with_origin else {}
    with suppress(MkcfError), reading(file.root.origin):
        root = file.trail("")[0]
        for path, node in walk(root) if isinstance(root, Group) else [("", root)]:
            yield {**origin, "path": path, **_layout(node)}


def _layout(node: Node) -> dict[str, Any]:
    if isinstance(node, Sparse):
        return {"shape": list(node.shape), "dtype": node.dtype.name, "stored": node.stored}
    if isinstance(node, Array):
        dtype = "text" if node.is_text else node.dtype.name
        return {"shape": list(node.shape), "dtype": dtype, "chunks": list(node.chunks)}
    return {"shape": [], "dtype": node.kind if isinstance(node, Opaque) else "group"}


def _summary(dataset: Dataset) -> dict[str, Any]:
    return {
        "samples": dataset.samples,
        "ids": dataset.ids and list(dataset.ids[:5]),
        "inputs": [
            {"origin": i.source.origin, "role": i.role, "names": list(i.names)}
            | {"shape": list(i.source.shape[-2:]), "sparse": i.source.is_sparse}
            for i in dataset.inputs
        ],
        "stacked": group_sizes(dataset.origins),
        "batches": group_sizes(dataset.batches),
        "notes": list(dataset.notes),
        "warnings": list(dataset.warnings),
        "refused": None,
    }
