"""The build: from inputs, through parts, to a store."""

import hashlib
import json
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from mkcf.errors import InputError, UsageError
from mkcf.io.dataset.loading import Dataset, named_files, open_dataset
from mkcf.io.scratch import ScratchFile
from mkcf.io.sources.protocol import Input
from mkcf.io.store import atomic, store
from mkcf.io.store.archive import is_archive
from mkcf.io.store.checkpoints import Workspace, open_workspace
from mkcf.io.store.results import require_apart
from mkcf.io.store.store import Store, StoreWriter, store_folder
from mkcf.jobs.build.parts import Parts, Shares, write_part
from mkcf.jobs.build.plan import BuildPlan, BuildRequest, feature_openers, plan_build
from mkcf.jobs.build.scheduler import DASK_MEMORY, Scheduler
from mkcf.jobs.build.write_kernels import WRITING, among_all, write_links, write_ranking
from mkcf.jobs.runtime import Runtime, versions
from mkcf.jobs.search.base import Opener, SearchContext
from mkcf.jobs.search.precomputed import PrecomputedSearch
from mkcf.jobs.views import fit_view
from mkcf.memory import format_size, peak_memory, release_freed_memory
from mkcf.options import BuildOptions, Share, identity
from mkcf.presets import PRESETS
from mkcf.progress import Advance, Reporter, abridged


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
        key = _key(dataset, request.options)
        stack.enter_context(atomic.writing(output, "The same command keeps any finished parts."))
        if _is_up_to_date(request, dataset, runtime):
            return
        plan = plan_build(dataset, request.options, runtime)
        if request.dry_run:
            return
        scheduler = Scheduler(request, dataset, runtime, stack) if request.scheduler else None
        waiting = partial(reporter.note, f"Waiting for another build of {output} to end")
        workspace = stack.enter_context(
            open_workspace(output, key, request.command, not request.share, waiting)
        )
        if _is_up_to_date(request, dataset, runtime):  # it may have become so during the wait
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


@dataclass(frozen=True)
class _Build:
    """Takes the inputs one at a time. Without a writer it only computes its share of the parts."""

    request: BuildRequest
    dataset: Dataset
    plan: BuildPlan
    runtime: Runtime
    workspace: Workspace
    writer: StoreWriter | None
    scheduler: Scheduler | None

    def run(self) -> None:
        plan, share = self.plan, self.request.share or Share(1, 1)
        shares = Shares(share.count)
        with self.runtime.reporter.stage("Finding neighbours", sum(plan.seconds)) as advance:
            for number, one in enumerate(self.dataset.inputs):
                openers = self._openers(one, plan.searched[number])
                for place, opener in enumerate(openers):
                    release_freed_memory()
                    with ScratchFile(self.workspace.root) as scratch:
                        parts = self._open(f"{number}-{place}", one, opener, scratch)
                        rate = plan.seconds[number] / len(openers) / sum(parts.search.work)
                        dealt = shares.deal([amount * rate for amount in parts.search.work])
                        mine = [part for part, own in enumerate(dealt) if own == share.number]
                        with closing(parts.search):
                            self._search(parts, mine, number, opener, rate, advance)
                        if self.writer:
                            self._store(self.writer, parts, one)
                    del parts

    def _openers(self, one: Input, searched: bool) -> list[Opener]:
        options = self.request.options
        if one.role != "features":
            return [partial(PrecomputedSearch, options=options)]
        if not (searched or self.writer):
            return []
        embedding = fit_view(one, options, self.runtime, self.plan.room - WRITING, self.writer)
        return feature_openers(embedding, options) if searched else []

    def _open(self, name: str, one: Input, opener: Opener, scratch: ScratchFile) -> Parts:
        plan, pool, reporter = self.plan, self.runtime.pool, self.runtime.reporter
        agree = partial(self.workspace.agree_on, f"{name}-index")
        keep = self.writer.add_points if self.writer and self.request.options.features else None
        context = SearchContext(plan.width, plan.room, pool, scratch, agree, reporter, keep)
        return Parts(name, opener(one, context), self.workspace, self.dataset.watch)

    def _search(
        self,
        parts: Parts,
        mine: list[int],
        number: int,
        opener: Opener,
        rate: float,
        advance: Advance,
    ) -> None:
        """Run those of `mine` that are not done. A unit of their work counts as `rate` seconds."""
        work, origin = parts.search.work, self.dataset.inputs[number].source.origin
        missing = [part for part in mine if not self.workspace.has(parts.file(part))]
        if len(missing) < len(mine):
            done = len(mine) - len(missing)
            self.runtime.reporter.note(f"{origin}: {done} of {len(mine)} parts were done")

        def tick(amount: float) -> None:
            self.runtime.pool.check()
            advance(rate * amount)

        def run_part(part: int) -> None:
            with parts.saving(part) as path:
                write_part(path, parts.search, part, tick)

        tick(sum(work) - sum(work[part] for part in missing))
        if self.scheduler:
            self.scheduler.run(parts, missing, number, opener, tick)
        else:
            self.runtime.pool.run(run_part, missing, parts.search.threads)

    def _store(self, writer: StoreWriter, parts: Parts, one: Input) -> None:
        plan, preset = self.plan, PRESETS[self.request.options.preset]
        for layer in range(parts.search.layers):
            release_freed_memory()
            outcome = parts.search.finish(layer, partial(parts.finished, layer))
            if one.members is not None:
                outcome = among_all(outcome, one.members)
            outcome = write_links(writer, outcome)
            release_freed_memory()
            write_ranking(writer, outcome, preset, plan.width, self.runtime.pool, plan.room)
            del outcome


def _key(dataset: Dataset, options: BuildOptions) -> str:
    recipe = json.dumps([dataset.fingerprint, identity(options)], sort_keys=True)
    return hashlib.sha256(recipe.encode()).hexdigest()


def _is_up_to_date(request: BuildRequest, dataset: Dataset, runtime: Runtime) -> bool:
    """Raises if the output holds something else that may not be replaced."""
    output = request.output
    if request.share or request.dry_run:
        store_folder(output).require_vacant()
    else:
        store_folder(output).prepare()
    if request.force or not is_archive(output, store.KIND):
        return False
    existing, options = Store(output), request.options
    is_old = existing.format_version < store.FORMAT_VERSION
    if is_old and options.search == "auto":  # The default was "exact".
        options = replace(options, search="exact")
    if existing.key != _key(dataset, options):
        raise InputError(
            f"{output} was built from another input, or with other options. "
            "Add --force to replace it, or choose another place with -o."
        )
    if is_old:
        return False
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
        isolated = max(counts, default=0)
        if isolated and ranking.measure != "sqeuclidean":
            reporter.warn(
                f"{ranking.source}: {isolated} of {members} samples are left without an "
                "edge, as no value relates them to another."
            )
        if ranking.unrelated is not None:
            reporter.note(
                f"{ranking.source}: most pairs have the worst value, {ranking.unrelated:g}, "
                "so that is taken to mean unrelated"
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
