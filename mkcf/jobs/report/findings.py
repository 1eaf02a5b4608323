"""What a report shows, worked out from a result within the memory budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mkcf.core import layout
from mkcf.core.graph.fusion import agreement, fuse, fusion_memory
from mkcf.core.markers import Contrast
from mkcf.io.dataset.labels import Labelling
from mkcf.io.store.store import Store, View
from mkcf.io.store.sweeps import Sweep
from mkcf.jobs import evaluate, markers
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.markers import Marker, ViewScan
from mkcf.jobs.report.clusters import (
    MOST_SHOWN,
    Cluster,
    describe_clusters,
    link_shares,
    linked_order,
)
from mkcf.jobs.report.comparison import Comparison
from mkcf.jobs.runtime import Runtime
from mkcf.memory import release_freed_memory
from mkcf.progress import Reporter
from mkcf.types import Floats, Indices, Labels, Positions, Singles

MAP_POINTS = 10_000
TYPICAL = 3  # samples named for each cluster
TOP_MARKERS = 10
PLOT_CLUSTERS = 12  # the most columns of one dot plot
PLOT_FEATURES = 24  # about so many rows
SAMPLE_BYTES = 24  # a sample's label, confidence, class, landmark and batch
JOIN_BYTES = 160  # for each sample, while its id is matched and its true label scored


class Map(NamedTuple):
    landmarks: Positions  # the samples that are drawn
    places: Floats  # (landmarks, 2)
    nearest: Indices  # each sample's landmark, or their number if none is within reach


class InputArray(NamedTuple):
    """One array of the input, with all the kernels that were made from it."""

    name: str
    measure: str
    view: View | None
    samples: int  # that it holds
    weight: float
    agreement: float


class DotPlot(NamedTuple):
    clusters: list[int]
    features: list[Marker]
    cells: list[Contrast]  # of each cluster, with an entry for each of those features


class ViewMarkers(NamedTuple):
    name: str
    is_counts: bool
    sizes: Positions  # how many samples of each cluster the view has
    of_cluster: list[list[Marker]]
    plots: list[DotPlot]


@dataclass(frozen=True)
class Findings:
    labels: Labels
    confidence: Singles
    clusters: list[Cluster]
    typical: list[list[str]]  # ids, for each cluster shown
    links: Floats  # among the clusters shown
    order: list[int]  # of the clusters shown, with linked ones side by side
    map: Map
    arrays: list[InputArray]  # from the heaviest
    markers: list[ViewMarkers]  # in the same order
    truth: Comparison | None
    sweep_scores: dict[str, list[float]] | None


def find(
    fitted: Fitted, true: Labelling | None, sweep: Sweep | None, output: Path, runtime: Runtime
) -> Findings:
    store, reporter, shown = fitted.store, runtime.reporter, min(fitted.clusters, MOST_SHOWN)
    working, for_scans = _working_memory(fitted, true, shown)
    with fitted.kernels("This report", working, runtime.budget, output) as kernels:
        labels, confidence = fitted.read("labels"), fitted.read("confidence")
        truth, sweep_scores = _compare(fitted, labels, true, sweep, reporter)
        release_freed_memory()
        with reporter.stage("Fusing the kernels"):
            agreements = [agreement(kernels[r], labels) for r in range(len(kernels))]
            graph = fuse(kernels, fitted.weights)
    with reporter.stage("Drawing the map"):
        rng = np.random.default_rng(fitted.run["seed"])
        landmarks = layout.choose_landmarks(labels, MAP_POINTS, rng)
        drawn = Map(landmarks, *layout.draw_map(graph, labels, landmarks, rng))
    links = link_shares(graph, labels)
    del graph
    release_freed_memory()
    among_shown, arrays = links[:shown, :shown].toarray(), _arrays(fitted, agreements)
    order = linked_order(among_shown)
    room = runtime.budget.less(for_scans).grant("This report", 0)
    views = [array.view for array in arrays if array.view and array.view.kept and shown > 1]
    scans = (ViewScan(store, store.views.index(view), labels, reporter) for view in views)
    return Findings(
        labels,
        confidence,
        describe_clusters(labels, confidence, links),
        _typical_ids(fitted, labels, shown),
        among_shown,
        order,
        drawn,
        arrays,
        [_view_markers(scan, order, room) for scan in scans],
        truth,
        sweep_scores,
    )


def ids_of(store: Store, samples: Positions) -> Iterator[str]:
    """The ids of rising `samples`, read a block at a time."""
    for rows, ids in store.id_blocks():
        first, last = np.searchsorted(samples, [rows.start, rows.stop])
        yield from (ids[sample - rows.start] for sample in samples[first:last])


def _working_memory(fitted: Fitted, true: Labelling | None, shown: int) -> tuple[int, int]:
    """Peak bytes of any step, and those that the markers' step needs besides room for its sums."""
    store, samples = fitted.store, fitted.samples
    held = SAMPLE_BYTES * samples + (true.memory if true else 0)
    # Reading the truth briefly took up to three more copies of it.
    joining = 3 * true.memory + store.ids_memory() + JOIN_BYTES * samples if true else 0
    graph = fusion_memory(samples)
    mapping = graph + layout.map_memory(samples, MAP_POINTS, graph // 8)
    scanning = markers.scan_memory(store, shown, TOP_MARKERS)
    steps = store.id_block_memory() + joining, mapping, scanning + markers.least_room(store)
    return held + max(steps), held + scanning


def _compare(
    fitted: Fitted, labels: Labels, true: Labelling | None, sweep: Sweep | None, reporter: Reporter
) -> tuple[Comparison | None, dict[str, list[float]] | None]:
    """This result against the truth, and the scores of the sweep's other results."""
    if true is None:
        return None, None
    ids = None if true.ids is None else fitted.store.all_ids()
    found = Labelling(fitted.name, ids, labels, np.zeros(len(labels), bool), ())
    pairing = evaluate.pair(found, true, reporter)
    comparison = Comparison.of(labels, fitted.clusters, pairing, true.origin)
    return comparison, evaluate.score_each(sweep.results, pairing) if sweep else None


def _arrays(fitted: Fitted, agreements: Sequence[float]) -> list[InputArray]:
    store, arrays = fitted.store, []
    rankings = [store.rankings[recipe.ranking] for recipe in fitted.recipes]
    for name, measure in {ranking.source: ranking.measure for ranking in rankings}.items():
        own = [ranking.source == name for ranking in rankings]
        view = next((view for view in store.views if view.name == name), None)
        samples = store.coverage().get(name, store.samples)
        weight, agreeing = fitted.weights[own].sum(), np.mean(agreements, where=own)
        arrays.append(InputArray(name, measure, view, samples, float(weight), float(agreeing)))
    return sorted(arrays, key=lambda array: -array.weight)


def _typical_ids(fitted: Fitted, labels: Labels, shown: int) -> list[list[str]]:
    """The members that weigh most in each cluster's column of the factor."""
    heaviest = fitted.read("top_samples")[:, :shown].T
    typical = [top[labels[top] == cluster][:TYPICAL] for cluster, top in enumerate(heaviest)]
    wanted = np.sort(np.concatenate(typical))
    ids = dict(zip(wanted, ids_of(fitted.store, wanted), strict=True))
    return [[ids[sample] for sample in samples] for samples in typical]


def _view_markers(scan: ViewScan, order: list[int], room: int) -> ViewMarkers:
    """The markers, and after a second pass their values in the other clusters of each dot plot."""
    of_cluster: list[list[Marker]] = [[] for _ in order]
    for marker in scan.markers(len(order), TOP_MARKERS, room):
        of_cluster[marker.cluster].append(marker)
    columns = np.unique([marker.column for own in of_cluster for marker in own]).astype(np.intp)
    sums, plots = scan.sums(range(len(order)), columns), []
    for linked in np.array_split(order, -(-len(order) // PLOT_CLUSTERS)):
        clusters, each = sorted(linked.tolist()), PLOT_FEATURES // len(linked)
        features = list({m.column: m for c in clusters for m in of_cluster[c][:each]}.values())
        places = np.searchsorted(columns, [marker.column for marker in features])
        cells = [Contrast(*(values[places] for values in sums.contrast(c))) for c in clusters]
        plots.append(DotPlot(clusters, features, cells))
    plots.sort(key=lambda plot: plot.clusters)
    sizes = np.bincount(scan.labels, minlength=len(order))
    return ViewMarkers(scan.name, scan.is_counts, sizes, of_cluster, plots)
