"""The build: from inputs, through parts, to a store."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from mkcf.errors import InputError, UsageError
from mkcf.io.dataset.assembler import Dataset, named_files
from mkcf.io.dataset.loading import open_dataset
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.protocol import Input
from mkcf.io.specs import Spec
from mkcf.io.store import atomic, store
from mkcf.io.store.archive import is_archive
from mkcf.io.store.checkpoints import Workspace, open_workspace
from mkcf.io.store.ownership import require_apart
from mkcf.io.store.store import Store, StoreWriter, store_folder
from mkcf.jobs.build.parts import Parts, Shares
from mkcf.jobs.build.plan import BuildPlan, plan_build
from mkcf.jobs.build.scheduler import DASK_MEMORY, Scheduler
from mkcf.jobs.build.worker import BuildSpec
from mkcf.jobs.build.write_kernels import WRITING, among_all, write_ranking
from mkcf.jobs.runtime import Runtime, versions
from mkcf.jobs.search import features, precomputed
from mkcf.jobs.search.base import Opener, SearchContext
from mkcf.memory import format_size, peak_memory, release_freed_memory
from mkcf.options import BuildOptions, ReadOptions, Share, identity
from mkcf.presets import PRESETS
from mkcf.progress import Reporter, abridged


@dataclass(frozen=True)
class BuildRequest:
    inputs: Sequence[Spec]
    output: Path
    read: ReadOptions
    options: BuildOptions
    command: str  # that asks for the whole build
    force: bool = False
    dry_run: bool = False
    share: Share | None = None
    scheduler: str | None = None


def build(request: BuildRequest, runtime: Runtime) -> None:
    output, reporter, started = request.output, runtime.reporter, time.perf_counter()
    if request.share and request.scheduler:
        raise UsageError("--part and --scheduler are two ways to spread a build. Choose one.")
    if request.scheduler:
        runtime = replace(runtime, budget=runtime.budget.less(DASK_MEMORY))
    with ExitStack() as stack:
        require_apart(output, [*request.inputs, *named_files(request.read).values()])
        dataset = stack.enter_context(open_dataset(request.inputs, request.read, runtime.budget))
        dataset.report(reporter)
        recipe = json.dumps([dataset.fingerprint, identity(request.options)], sort_keys=True)
        key = hashlib.sha256(recipe.encode()).hexdigest()
        stack.enter_context(atomic.writing(output, "The same command keeps any finished parts."))
        if _is_up_to_date(request, key, runtime):
            return
        plan = plan_build(dataset, request.options, runtime)
        if request.dry_run:
            return
        scheduler = None
        if request.scheduler:
            spec = BuildSpec.of(
                request.inputs, request.read, request.options, dataset, runtime.budget
            )
            scheduler = stack.enter_context(Scheduler(request.scheduler, spec, runtime))
        waiting = partial(reporter.note, f"Waiting for another build of {output} to end")
        workspace = stack.enter_context(
            open_workspace(output, key, request.command, not request.share, waiting)
        )
        if _is_up_to_date(request, key, runtime):  # it may have become so during the wait
            return
        if workspace.holds_other_builds():
            reporter.note("Ignoring the parts of an earlier build: the input or an option differs")
        writer = None if request.share else StoreWriter(workspace.staged, dataset)
        with dataset.watch.unchanged():
            _Build(request, dataset, plan, runtime, workspace, writer, scheduler).run()
        if writer is None:
            reporter.note(f"This share is done. When all are, merge them with: {request.command}")
            return
        writer.finish(key, plan.width, _provenance(request, dataset))
        store_folder(output).install(workspace.staged)
    _summarize(writer, output, time.perf_counter() - started, reporter)


class _Build:
    """Takes the inputs one at a time. Without a writer it only computes its share of the parts."""

    def __init__(
        self,
        request: BuildRequest,
        dataset: Dataset,
        plan: BuildPlan,
        runtime: Runtime,
        workspace: Workspace,
        writer: StoreWriter | None,
        scheduler: Scheduler | None,
    ) -> None:
        self._options, self._share = request.options, request.share or Share(1, 1)
        self._plan, self._runtime, self._workspace = plan, runtime, workspace
        self._dataset, self._writer, self._scheduler = dataset, writer, scheduler
        self._shares, self._preset = Shares(self._share.count), PRESETS[request.options.preset]

    def run(self) -> None:
        plan = self._plan
        with self._runtime.reporter.stage("Finding neighbours", sum(plan.seconds)) as advance:
            for number, one in enumerate(self._dataset.inputs):
                openers = self._openers(one, plan.searched[number])
                for place, opener in enumerate(openers):
                    seconds = plan.seconds[number] / len(openers)
                    parts = self._search(f"{number}-{place}", number, one, opener, seconds, advance)
                    self._store(parts, one)

    def _openers(self, one: Input, searched: bool) -> list[Opener]:
        if one.role != "features":
            return precomputed.openers(one, self._options, self._runtime.reporter)
        if not (searched or self._writer):
            return []
        room = self._plan.room - WRITING
        embedding = features.fit_view(one, self._options, self._runtime, room, self._writer)
        return features.openers(embedding, self._options) if searched else []

    def _search(
        self,
        name: str,
        number: int,
        one: Input,
        opener: Opener,
        seconds: float,
        advance: Callable[[float], None],
    ) -> Parts:
        plan, pool, reporter = self._plan, self._runtime.pool, self._runtime.reporter
        release_freed_memory()
        with ScratchFile(self._workspace.root) as scratch:
            agree = partial(self._workspace.agree_on, f"{name}-index")
            keep = self._writer.add_points if self._writer and self._options.features else None
            context = SearchContext(plan.width, plan.room, pool, scratch, agree, reporter, keep)
            with closing(opener(one, context)) as search:
                parts = Parts(name, search, self._workspace, self._dataset.watch)
                rate = seconds / sum(search.work)
                shares = self._shares.deal([work * rate for work in search.work])
                mine = [part for part, share in enumerate(shares) if share == self._share.number]
                missing = parts.missing(mine)
                if done := len(mine) - len(missing):
                    reporter.note(f"{one.source.origin}: {done} of {len(mine)} parts were done")
                advance(seconds - rate * sum(search.work[part] for part in missing))
                if self._scheduler:
                    self._scheduler.run(parts, missing, number, opener, lambda w: advance(rate * w))
                else:
                    parts.run(missing, pool, lambda work: advance(rate * work))
        return parts

    def _store(self, parts: Parts, one: Input) -> None:
        if not self._writer:
            return
        search, plan, pool = parts.search, self._plan, self._runtime.pool
        for layer in range(len(search.rankings)):
            release_freed_memory()
            lists = parts.merge(layer, one.source.shape[-2], plan.width)
            ranking, lists = search.finish(layer, lists)
            if one.members is not None:
                lists = among_all(lists, one.members, self._dataset.samples)
            fitted = search.fitted(layer)
            write_ranking(self._writer, ranking, lists, fitted, self._preset, pool, plan.room)
            del lists


def _is_up_to_date(request: BuildRequest, key: str, runtime: Runtime) -> bool:
    """Raises if the output holds something else that may not be replaced."""
    output = request.output
    if request.share or request.dry_run:
        store_folder(output).require_vacant()
    else:
        store_folder(output).prepare()
    if request.force or not is_archive(output, store.KIND):
        return False
    existing = Store(output)
    if existing.key != key:
        raise InputError(
            f"{output} was built from another input, or with other options. "
            "Add --force to replace it, or choose another place with -o."
        )
    existing.verify()
    runtime.reporter.note(f"{output} is up to date")
    return True


def _provenance(request: BuildRequest, dataset: Dataset) -> dict[str, object]:
    return {
        "command": request.command,
        "options": asdict(request.options),
        "fingerprint": dataset.fingerprint,
        "versions": versions(),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "peak_memory": peak_memory(),
    }


def _summarize(writer: StoreWriter, output: Path, seconds: float, reporter: Reporter) -> None:
    for number, ranking in enumerate(writer.rankings):
        counts = (kernel.isolated for kernel in writer.kernels if kernel.recipe.ranking == number)
        members = writer.sizes[ranking.source]
        if isolated := max(counts, default=0):
            reporter.warn(
                f"{ranking.source}: {isolated} of {members} samples are left without an "
                "edge, as none of their neighbours has a positive value."
            )
        if ranking.recall is not None:
            reporter.note(
                f"{ranking.source}: recall {ranking.recall:.3f} on a sample of exact queries"
            )
    names = [kernel.recipe.name for kernel in writer.kernels]
    reporter.note(
        f"Wrote {output}: {len(names)} sparse kernel{'s' * (len(names) > 1)} ({abridged(names)}) "
        f"in {seconds:.1f} s, with a peak of {format_size(peak_memory())}"
    )
