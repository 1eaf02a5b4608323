"""The report: from a result or a sweep, through its findings, to one page."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mkcf.errors import InputError, missing_extra
from mkcf.io.store import atomic
from mkcf.io.store.ownership import require_apart, starts_with
from mkcf.io.store.sweeps import Sweep, is_sweep
from mkcf.jobs.evaluate import read_truth
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.report import findings
from mkcf.jobs.runtime import Runtime
from mkcf.memory import MIB, format_size, release_freed_memory
from mkcf.options import ReadOptions

OPENING = "<!DOCTYPE html>\n<!-- written by mkcf report -->"
PAGE_MEMORY = 24 * MIB  # the templates, the charts, and the largest piece of the page


class Truth(NamedTuple):
    location: str
    read: ReadOptions
    column: str | None


def report(
    source: Path, store: Path | None, truth: Truth | None, output: Path, runtime: Runtime
) -> None:
    with missing_extra("report", "A report"):
        from mkcf.jobs.report import page

    reporter = runtime.reporter
    if is_sweep(source):
        source = _best_result(Sweep(source))
        reporter.note(f"Showing {source}, the best of the sweep")
    fitted = Fitted(source, store)
    sweep = _sweep_around(source, fitted.clusters)
    trace = fitted.trace()  # read last, since it fails if the result has been replaced meanwhile
    runtime = replace(runtime, budget=runtime.budget.less(PAGE_MEMORY))
    with atomic.writing(output):
        require_apart(output, [truth and truth.location])
        atomic.require_vacant(output, lambda path: starts_with(path, OPENING), "mkcf report")
        true = read_truth(*truth, reporter) if truth else None
        found = findings.find(fitted, true, sweep, output, runtime)
    del true
    release_freed_memory()
    with (
        atomic.new_file(output) as staged,
        staged.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write(OPENING)
        file.writelines(page.render(source.resolve().name, fitted, found, trace, sweep))
    reporter.note(f"Wrote {output} ({format_size(output.stat().st_size)})")


def _best_result(sweep: Sweep) -> Path:
    best = sweep.ranking()[0]
    if result := sweep.results.get(best):
        return result.path
    raise InputError(f"{sweep.path} lacks its result for {best} clusters. Name one that it has.")


def _sweep_around(result: Path, clusters: int) -> Sweep | None:
    """The sweep that made a result, if the result is still in its folder."""
    if not is_sweep(parent := result.resolve().parent):
        return None
    own = (sweep := Sweep(parent)).results.get(clusters)
    return sweep if own and own.path == result.resolve() else None
