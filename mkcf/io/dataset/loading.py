"""From the inputs that a user names to one dataset."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from mkcf.errors import MkcfError
from mkcf.io.dataset.assembler import Assembler, Dataset
from mkcf.io.dataset.detect import File
from mkcf.io.dataset.opening import opening
from mkcf.io.dataset.reader import Reader
from mkcf.io.formats.contents import walk
from mkcf.io.ids import Groups
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Array, Group, Node, Opaque, reading
from mkcf.io.specs import Spec
from mkcf.memory import Budget
from mkcf.options import ReadOptions


@contextmanager
def open_dataset(
    specs: Sequence[Spec], options: ReadOptions, budget: Budget, least_samples: int = 2
) -> Iterator[Dataset]:
    """Kernels, distances and features of one set of samples.

    A view that has fewer than `least_samples` of them is left out.
    """
    with ExitStack() as stack, opening(budget) as room:
        reader = Reader(options, room, stack)
        yield Assembler(reader, options, least_samples=least_samples).assemble(specs)


@contextmanager
def open_blocks(
    specs: Sequence[Spec], options: ReadOptions, budget: Budget, columns: int
) -> Iterator[Dataset]:
    """Kernels or distances between new samples, in rows, and `columns` old ones.

    They have the role of features, since joining or selecting rows leaves their columns alone.
    """
    with ExitStack() as stack, opening(budget) as room:
        reader = Reader(options, room, stack, columns)
        yield Assembler(reader, options, blocks=True).assemble(specs)


def describe(specs: Spec | list[str], options: ReadOptions, budget: Budget) -> dict[str, Any]:
    """What some files hold, and either how they would be read or why they are `refused`."""
    listed: Sequence[Spec] = specs if isinstance(specs, list) else [specs]
    with ExitStack() as stack:
        reader = Reader(options, budget, stack)
        try:
            outcome = _summary(Assembler(reader, options).assemble(listed))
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
