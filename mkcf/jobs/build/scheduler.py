"""Parts on a Dask cluster. Workers read the input themselves and send back what they find."""

import logging
import os
import tempfile
import threading
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from mkcf.core.parallel import Pool
from mkcf.errors import BudgetError, MkcfError, UsageError, missing_extra
from mkcf.io.dataset.loading import Dataset, named_files, open_dataset
from mkcf.io.scratch import ScratchFile
from mkcf.io.specs import absolute, redact, split
from mkcf.jobs.build.parts import Parts, write_part
from mkcf.jobs.build.plan import BuildRequest, plan_build
from mkcf.jobs.runtime import Runtime
from mkcf.jobs.search.base import Opener, SearchContext, Tick
from mkcf.memory import MIB, Budget
from mkcf.progress import SILENT
from mkcf.types import Arrays
from mkcf.version import __version__

DASK_MEMORY = 64 * MIB  # what it adds to a process
CONNECT_SECONDS = 10
RETRIES = 2


@dataclass(frozen=True)
class Assignment:
    """One search of a build, and what a worker needs to open the same inputs and plan alike."""

    request: BuildRequest
    fingerprint: dict[str, Any]
    budget: Budget
    version: str
    input: int
    opener: Opener
    index: Arrays
    token: str


class _OpenSearch:
    """A search that is open in this process, and runs as many parts at once as fit."""

    def __init__(self, task: Assignment, threads: int, folder: Path) -> None:
        with ExitStack() as stack:
            dataset, pool = _open_dataset(task, stack), stack.enter_context(Pool(threads))
            plan = plan_build(dataset, task.request.options, Runtime(task.budget, pool, SILENT))
            scratch = stack.enter_context(ScratchFile(folder))
            context = SearchContext(plan.width, plan.room, pool, scratch, lambda _: task.index)
            self.search = task.opener(dataset.inputs[task.input], context)
            self.watch = dataset.watch  # this machine may have a copy of its own
            self.turns = threading.Semaphore(self.search.threads)
            self.files = stack.pop_all()


_searches: dict[str, _OpenSearch] = {}
_opening = threading.Lock()


def run_part(task: Assignment, part: int) -> bytes:
    """The file of one part."""
    from distributed import get_worker

    folder = Path(get_worker().local_directory)
    with _opening:
        if task.token not in _searches:
            # A killed build leaves its search behind. A part that is still running keeps its own.
            _searches.clear()
            threads = get_worker().state.nthreads
            _searches[task.token] = _OpenSearch(task, threads, folder)
        opened = _searches[task.token]
    with opened.turns, tempfile.NamedTemporaryFile(dir=folder) as file:
        write_part(Path(file.name), opened.search, part, lambda work: None)
        opened.watch.glance()
        return file.read()


def release(token: str) -> None:
    opened = _searches.pop(token, None)
    if opened:
        opened.files.close()


def _open_dataset(task: Assignment, stack: ExitStack) -> Dataset:
    """The same data set that the build opened, or an error that says what differs."""
    if task.version != __version__:
        raise MkcfError(
            f"A Dask worker has mkcf {__version__}, not {task.version}. "
            "Install the same version everywhere."
        )
    request = task.request
    advice = "Every worker must see the same input at the same path."
    try:
        dataset = stack.enter_context(open_dataset(request.inputs, request.read, task.budget))
    except BudgetError:
        raise
    except MkcfError as error:
        raise MkcfError(f"A Dask worker cannot read the input. {advice} It says: {error}") from None
    if dataset.fingerprint != task.fingerprint:
        raise MkcfError(f"A Dask worker sees an input with other sizes or times. {advice}")
    return dataset


class Scheduler:
    """A connection to a cluster, which lasts until `stack` is closed."""

    def __init__(
        self, request: BuildRequest, dataset: Dataset, runtime: Runtime, stack: ExitStack
    ) -> None:
        self._build = _for_workers(request), dataset.fingerprint, runtime.budget, __version__
        self._reporter, address = runtime.reporter, str(request.scheduler)
        try:
            self._client = _connect(address, runtime.pool.threads, stack)
        except (OSError, ValueError) as error:
            raise MkcfError(
                f"No Dask scheduler answers at {redact(address)}. "
                "Check the address, or use --scheduler local."
            ) from error

    def run(
        self, parts: Parts, missing: list[int], number: int, opener: Opener, tick: Tick
    ) -> None:
        import distributed

        client, token = self._client, uuid.uuid4().hex
        if missing and not client.nthreads():
            self._reporter.note("Waiting for a Dask worker to join")
        arguments = *self._build, number, opener, parts.search.index, token
        shared = client.submit(Assignment, *arguments, key=f"mkcf-search-{token}")
        waiting, running = iter(missing), distributed.as_completed(loop=client.loop)

        def submit() -> None:
            # Few at a time: what is found waits in the workers' memory until it is fetched.
            for part in islice(waiting, max(0, 2 * len(client.nthreads()) + 1 - running.count())):
                key = f"mkcf-part-{token}", part
                running.add(client.submit(run_part, shared, part, key=key, retries=RETRIES))

        try:
            submit()
            for future in running:
                submit()
                part = future.key[1]
                with parts.saving(part) as path:
                    path.write_bytes(_outcome(future))
                future.release()
                tick(parts.search.work[part])
        finally:
            running.clear()
            with suppress(Exception):  # the cluster may be gone
                client.run(release, token)


def _for_workers(request: BuildRequest) -> BuildRequest:
    """The same request with paths that hold in any folder."""
    names = [os.fspath(spec) for spec in request.inputs if isinstance(spec, str | os.PathLike)]
    files = named_files(request.read)
    is_piped = any(split(name)[0] == "-" for name in (*names, *files.values()))
    if is_piped or len(names) < len(request.inputs):
        raise UsageError("Dask workers read the input themselves. Save it to a file first.")
    paths: dict[str, Any] = {option: absolute(name) for option, name in files.items()}
    read = replace(request.read, **paths)
    return replace(request, inputs=list(map(absolute, names)), read=read, scheduler=None)


def _connect(address: str, workers: int, stack: ExitStack) -> Any:
    with missing_extra("dask", "--scheduler"):
        import distributed
    if address == "local":
        cluster = distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
        address = stack.enter_context(cluster)
    client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    stack.callback(client.close)
    return client


def _outcome(future: Any) -> bytes:
    try:
        return bytes(future.result())
    except MkcfError:
        raise
    except Exception as error:  # whatever a worker raised, or Dask giving up on a part
        raise MkcfError(
            f"A part failed on the Dask cluster: {redact(repr(error))}. Check that the workers "
            "have mkcf installed, then run the same command to go on from the finished parts."
        ) from error
