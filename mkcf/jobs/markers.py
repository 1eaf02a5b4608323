"""The markers of a result: from the features in its store, through sums, to one table."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mkcf.core import markers as core
from mkcf.core.features.scaling import (
    DEPTH,
    LOG_COUNTS,
    WIDE,
    are_counts,
    are_whole_amounts,
    is_mostly_absent,
)
from mkcf.errors import InputError
from mkcf.io.ids import escape
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, SPARSE_ENTRIES, reading_memory, row_blocks
from mkcf.io.store import atomic
from mkcf.io.store.results import require_apart, starts_with
from mkcf.io.store.store import Store
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.runtime import Runtime
from mkcf.memory import release_freed_memory
from mkcf.progress import Reporter
from mkcf.spans import spans, with_spans
from mkcf.types import Labels, Positions

ROW_BYTES = 480  # of one marker, as Python objects and in the table's columns
LABEL_BYTES = 16  # for each sample: its label, and in a view that lacks some, its place and a copy
MOST_SUMS = 2**29  # bytes of sums in one pass, however large the budget
# Bytes for each entry of a block, while it is converted, normalised and summed.
DENSE_BYTES, SPARSE_BYTES = 32, 64


class Marker(NamedTuple):
    cluster: int
    view: str
    column: int  # the feature's place in its view
    feature: str
    score: float
    mean_in: float
    mean_out: float
    share_in: float
    share_out: float


COLUMNS = ("cluster", "view", "feature", *core.Contrast._fields)
HEADER = "\t".join(COLUMNS) + "\n"


class ViewScan:
    """Passes over one view's features. Counts are normalised for depth on the way."""

    def __init__(self, store: Store, view: int, labels: Labels, reporter: Reporter) -> None:
        about = store.views[view]
        self.name, self.features = about.name, about.features
        self._store, self._view, self._reporter = store, view, reporter
        self._source = store.features(view)
        members = store.members(about.name)
        self.labels = labels if members is None else labels[members]  # of the view's rows
        sizes = np.zeros(labels.max() + 2, np.int64)  # The last is for the label -1.
        np.add.at(sizes, self.labels, 1)  # Unlike bincount, this makes no copy.
        self.sizes = sizes[:-1]
        first = next(row_blocks(self._source, reading_memory(self._source)))
        # A few columns of whole numbers are more often ages and prices than counts.
        may_be_counts = about.features >= WIDE or about.settings["scale"] in ("sqrt", "tfidf")
        self._is_stated = about.settings["scale"] == "counts"
        self.is_counts = self._is_stated or (may_be_counts and are_counts(first))
        self._is_mostly_absent = is_mostly_absent(first)

    def markers(self, clusters: int, top: int, room: int) -> list[Marker]:
        """Of the first `clusters`, but not of a single sample, which has no spread to judge by.

        One pass serves as many clusters as have their sums in `room`.
        """
        wanted = np.flatnonzero(self.sizes[:clusters] > 1).tolist()
        fixed = core.Sums.memory(0, self.features)
        each = core.Sums.memory(1, self.features) - fixed
        gains_first = self.is_counts or self._is_mostly_absent
        found: list[Marker] = []
        for span in spans(len(wanted), max(1, min(room - fixed, MOST_SUMS) // each)):
            sums = self.sums(wanted[span])
            for cluster in wanted[span]:
                contrast = sums.contrast(cluster)
                for column in core.strongest(contrast.score, top, gains_first).tolist():
                    numbers = (float(values[column]) for values in contrast)
                    found.append(Marker(cluster, self.name, column, "", *numbers))
                del contrast
            del sums
            release_freed_memory()
        names = self._store.feature_names(self._view)
        for place, marker in enumerate(found):
            name = names[marker.column] if names else str(marker.column)
            found[place] = marker._replace(feature=name)
        return found

    def sums(self, clusters: Sequence[int], columns: Positions | None = None) -> core.Sums:
        """One pass, for all the features or for `columns`."""
        sums = core.Sums(clusters, self.features if columns is None else len(columns))
        title = f"Comparing clusters in {self.name}"
        with self._reporter.stage(title, len(self.labels)) as advance:
            for rows, block in with_spans(row_blocks(self._source, reading_memory(self._source))):
                if self.is_counts and not (self._is_stated or are_whole_amounts(block)):
                    break
                values = LOG_COUNTS.apply(block) if self.is_counts else block.astype(np.float64)
                sums.add(values if columns is None else values[:, columns], self.labels[rows])
                advance(block.shape[0])
            else:
                return sums
        self.is_counts = False  # only the first rows looked like counts
        del sums
        return self.sums(clusters, columns)


def markers(
    fitted: Fitted, top: int, output: Path | None, runtime: Runtime
) -> dict[str, list[Any]]:
    """The table's columns. Its rows run by cluster, then by view, then from the best marker."""
    store, reporter = fitted.store, runtime.reporter
    if not store.views:
        raise InputError(
            f"{fitted.name} has no markers. {store.path} was built from kernels or distances, so "
            "it holds no features. If you have some, give them to build-kernels beside those, with "
            "--with-features."
        )
    if not kept_views(store):
        raise InputError(
            f"{fitted.name} has no markers. {store.path} was built with --no-features. Build it "
            "again without that option, and cluster it again."
        )
    if output:
        require_apart(output, [store.path])
        atomic.require_vacant(output, lambda p: starts_with(p, HEADER), "mkcf table of markers")
    described = sum(size > 1 for size in fitted.run["cluster_sizes"])
    budget = runtime.budget.less(scan_memory(store, described, top))
    room = budget.grant("Finding markers", least_room(store))
    labels = fitted.read("labels")
    if labels.min() == labels.max() == 0:
        reporter.warn("There is only one cluster, so nothing sets it apart.")
    if described < fitted.clusters:
        singles = fitted.clusters - described
        reporter.note(f"{singles:,} clusters have only one sample, and get no markers")
    found: list[Marker] = []
    for view in kept_views(store):
        scan = ViewScan(store, view, labels, reporter)
        found += scan.markers(fitted.clusters, top, room)
        units = f"log(1 + counts per {DEPTH:,})" if scan.is_counts else "the values as given"
        reporter.note(f"{scan.name}: compared {scan.features} features, in {units}")
        if is_embedding(store, view):
            reporter.note(f"{scan.name} is an embedding, so its columns say little on their own")
    found.sort(key=lambda marker: marker.cluster)
    table = {name: [getattr(marker, name) for marker in found] for name in COLUMNS}
    if output:
        with atomic.new_file(output) as staged, staged.open("w", encoding="utf-8") as file:
            file.writelines(table_lines(table))
        reporter.note(f"Wrote {output}")
    return table


def table_lines(table: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    yield HEADER
    for cluster, view, feature, *numbers in zip(*table.values(), strict=True):
        cells = str(cluster), escape(view), escape(feature), *(f"{n:.6g}" for n in numbers)
        yield "\t".join(cells) + "\n"


def kept_views(store: Store) -> list[int]:
    return [number for number, view in enumerate(store.views) if view.kept]


def is_embedding(store: Store, view: int) -> bool:
    """Whether a view's columns mean nothing alone. Stores before version 3 do not say."""
    return bool(store.views[view].settings.get("embedding"))


def scan_memory(store: Store, clusters: int, top: int) -> int:
    """Peak bytes of finding every view's markers, beyond the room for the sums."""
    labels, markers, scanning = LABEL_BYTES * store.samples, 0, 0
    for view in kept_views(store):
        source, features = store.features(view), store.views[view].features
        entries, each = (
            (SPARSE_ENTRIES, SPARSE_BYTES) if source.is_sparse else (DENSE_ENTRIES, DENSE_BYTES)
        )
        block = reading_memory(source) + each * min(max(entries, features), source.stored)
        scanning = max(scanning, block, store.names_memory(view))
        markers += ROW_BYTES * clusters * min(top, features)
    return labels + markers + scanning


def least_room(store: Store) -> int:
    """Bytes for the sums of one cluster at a time."""
    return max((core.Sums.memory(1, store.views[v].features) for v in kept_views(store)), default=0)
