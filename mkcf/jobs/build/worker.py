"""What runs inside a Dask worker."""

import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mkcf.core.parallel import Pool
from mkcf.errors import BudgetError, MkcfError, UsageError
from mkcf.io.dataset.loading import Dataset, named_files, open_dataset
from mkcf.io.scratch import ScratchFile
from mkcf.io.specs import Spec, absolute, split
from mkcf.jobs.build.parts import write_part
from mkcf.jobs.build.plan import plan_build
from mkcf.jobs.runtime import Runtime
from mkcf.jobs.search.base import Opener, SearchContext
from mkcf.memory import Budget
from mkcf.options import BuildOptions, ReadOptions
from mkcf.progress import SILENT
from mkcf.types import Arrays
from mkcf.version import __version__


@dataclass(frozen=True)
class BuildSpec:
    """What a worker needs to open the same inputs and plan the same build."""

    inputs: tuple[str, ...]
    read: ReadOptions
    options: BuildOptions
    fingerprint: dict[str, Any]
    budget: Budget
    version: str

    @classmethod
    def of(
        cls,
        inputs: Sequence[Spec],
        read: ReadOptions,
        options: BuildOptions,
        dataset: Dataset,
        budget: Budget,
    ) -> "BuildSpec":
        names = [os.fspath(spec) for spec in inputs if isinstance(spec, str | os.PathLike)]
        files = named_files(read)
        if len(names) < len(inputs) or any(split(n)[0] == "-" for n in (*names, *files.values())):
            raise UsageError("Dask workers read the input themselves. Save it to a file first.")
        places = tuple(map(absolute, names))
        paths: dict[str, Any] = {option: absolute(name) for option, name in files.items()}
        read = replace(read, **paths)
        return cls(places, read, options, dataset.fingerprint, budget, __version__)


@dataclass(frozen=True)
class Assignment:
    """One search of a build."""

    spec: BuildSpec
    input: int
    opener: Opener
    index: Arrays
    token: str


class _OpenSearch:
    """A search that is open in this process, and runs as many parts at once as fit."""

    def __init__(self, assignment: Assignment, threads: int, folder: Path) -> None:
        self.token = assignment.token
        with ExitStack() as stack:
            dataset = _open_dataset(assignment.spec, stack)
            spec, pool = assignment.spec, stack.enter_context(Pool(threads))
            plan = plan_build(dataset, spec.options, Runtime(spec.budget, pool, SILENT))
            scratch = stack.enter_context(ScratchFile(folder))
            context = SearchContext(
                plan.width, plan.room, pool, scratch, lambda _: assignment.index
            )
            self.search = assignment.opener(dataset.inputs[assignment.input], context)
            self.watch = dataset.watch  # this machine may have a copy of its own
            self.turns = threading.Semaphore(self.search.threads)
            self.files = stack.pop_all()


_searches: dict[str, _OpenSearch] = {}
_opening = threading.Lock()


def run_part(assignment: Assignment, part: int) -> bytes:
    """The file of one part."""
    from distributed import get_worker

    folder = Path(get_worker().local_directory)
    with _opening:
        if assignment.token not in _searches:
            # A killed build leaves its search behind. A part that is still running keeps its own.
            _searches.clear()
            threads = get_worker().state.nthreads
            _searches[assignment.token] = _OpenSearch(assignment, threads, folder)
        opened = _searches[assignment.token]
    with opened.turns, tempfile.NamedTemporaryFile(dir=folder) as file:
        write_part(Path(file.name), opened.search, part, lambda work: None)
        opened.watch.glance()
        return file.read()


def release(token: str) -> None:
    if opened := _searches.pop(token, None):
        opened.files.close()


def _open_dataset(spec: BuildSpec, stack: ExitStack) -> Dataset:
    """The same data set that the build opened, or an error that says what differs."""
    if spec.version != __version__:
        raise MkcfError(
            f"A Dask worker has mkcf {__version__}, not {spec.version}. "
            "Install the same version everywhere."
        )
    advice = "Every worker must see the same input at the same path."
    try:
        dataset = stack.enter_context(open_dataset(spec.inputs, spec.read, spec.budget))
    except BudgetError:
        raise
    except MkcfError as error:
        raise MkcfError(f"A Dask worker cannot read the input. {advice} It says: {error}") from None
    if dataset.fingerprint != spec.fingerprint:
        raise MkcfError(f"A Dask worker sees an input with other sizes or times. {advice}")
    return dataset
