"""The report: from a result or a sweep, through its findings, to one page."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from mkcf.errors import InputError, missing_extra
from mkcf.io import publish, results
from mkcf.io.labels import Labels, read_labels
from mkcf.io.ownership import require_apart, starts_with
from mkcf.io.results import ResultFolder
from mkcf.jobs.fitted import Fitted, is_sweep
from mkcf.jobs.report import findings
from mkcf.jobs.runtime import Runtime
from mkcf.memory import MIB, format_size, release_freed_memory
from mkcf.options import ReadOptions

OPENING = "<!DOCTYPE html>\n<!-- written by mkcf report -->"
PLOTTING = 40 * MIB  # the libraries, and what the figures and the page take beyond the map


@dataclass(frozen=True)
class Truth:
    location: str
    read: ReadOptions
    column: str | None

    def labels(self) -> Labels:
        path = Path(self.location)
        table = path / "labels.tsv" if results.is_result(path) else self.location
        true = read_labels(table, self.read, self.column)
        return replace(true, ids=None) if self.read.id_column == "none" else true


def report(
    source: Path, store: Path | None, truth: Truth | None, output: Path, runtime: Runtime
) -> None:
    with missing_extra("report", "A report"):
        from mkcf.jobs.report import page

    reporter = runtime.reporter
    if is_sweep(source):
        source = _suggested_result(source)
        reporter.note(f"Showing {source}, the sweep's first suggestion")
    fitted, parent = Fitted(source, store), source.resolve().parent
    trace = _read_columns(source / "trace.tsv")
    sweep = _read_columns(parent / "sweep.tsv") if is_sweep(parent) else None
    runtime = replace(runtime, budget=runtime.budget.less(PLOTTING))
    with publish.writing(output):
        require_apart(output, [truth and truth.location])
        publish.require_vacant(output, lambda path: starts_with(path, OPENING), "mkcf report")
        found = findings.find(fitted, truth.labels if truth else None, output, runtime)
    release_freed_memory()
    with (
        publish.new_file(output) as staged,
        staged.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write(OPENING)
        file.writelines(page.render(source.resolve().name, fitted, found, trace, sweep))
    reporter.note(f"Wrote {output} ({format_size(output.stat().st_size)})")


def _suggested_result(folder: Path) -> Path:
    table = _read_columns(folder / "sweep.tsv")
    ranks = dict(zip(table["clusters"], table["suggested"], strict=True))
    members = sorted(filter(results.is_result, folder.iterdir()))
    if not members:
        raise InputError(f"{folder} has a sweep.tsv but no result. {results.REMEDY}")
    return min(members, key=lambda one: ranks.get(ResultFolder(one).run["clusters"]) or math.inf)


def _read_columns(path: Path) -> dict[str, list[float]]:
    """The inverse of `results.table`."""
    try:
        header, *rows = (line.split("\t") for line in path.read_text("utf-8").splitlines())
        columns = zip(header, zip(*rows, strict=True), strict=True)
        return {name: list(map(float, cells)) for name, cells in columns}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged. {results.REMEDY}") from error
