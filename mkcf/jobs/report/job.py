"""The report: what it shows is worked out from a result, within the budget, and then written.

The store's lists of neighbours are read a block of rows at a time, so no graph is ever held.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from mkcf.core import layout, voting
from mkcf.core.markers import Contrast
from mkcf.errors import InputError, missing_extra
from mkcf.io.dataset.labels import Labelling, read_captions
from mkcf.io.dataset.loading import opening
from mkcf.io.ids import ABSENT, Texts
from mkcf.io.store import atomic
from mkcf.io.store.results import require_apart, starts_with
from mkcf.io.store.store import Store, View
from mkcf.io.store.sweeps import Sweep, is_sweep
from mkcf.jobs import evaluate, markers
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.kernel_cache import read_lists
from mkcf.jobs.markers import Marker, ViewScan
from mkcf.jobs.report import clusters
from mkcf.jobs.report.clusters import Comparison, Level, Lineages
from mkcf.jobs.runtime import Runtime
from mkcf.memory import MIB, Budget, format_size, release_freed_memory
from mkcf.options import ReadOptions
from mkcf.progress import Reporter
from mkcf.spans import spans
from mkcf.types import Floats, Indices, Labels, Positions, Singles

OPENING = "<!DOCTYPE html>\n<!-- written by mkcf report -->"
MAP_POINTS = 10_000
LIST_ENTRIES = 2**16  # of the lists, read at once
MOST_PASSES = 30  # over the lists, to find each sample's landmark
TOP_MARKERS = 10
PLOT_CLUSTERS = 12  # the most columns of one dot plot
PLOT_FEATURES = 24  # about so many rows
CAPTION_LENGTH = 300  # characters
PAGE_MEMORY = 8 * MIB  # the templates, the charts, and the largest piece of the page
# Bytes for each sample.
HELD_BYTES = 60  # its levels, lineage, confidence, class, landmark and batch
SORTING_BYTES = 48  # while the samples are put in some order
JOIN_BYTES = 100  # while its id is matched and its true label scored


class Request(NamedTuple):
    source: Path  # a result or a sweep
    store: Path | None
    truth: str | None
    column: str | None
    captions: str | None
    read: ReadOptions


class Map(NamedTuple):
    landmarks: Positions  # the samples that are drawn
    places: Floats  # (landmarks, 2)
    nearest: Labels  # each sample's landmark, or their number if none is within reach


class Links(NamedTuple):
    """What the lists of neighbours say of the clusters."""

    shares: Floats  # of the links of each cluster shown, that lead to each other one
    centrality: Singles  # the weight of the links that each sample gets from its own cluster
    agreements: dict[int, float]  # of each ranking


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
    samples: int  # that the view has
    sizes: Positions  # how many of those each cluster has
    of_cluster: list[list[Marker]]
    plots: list[DotPlot]

    @property
    def strength(self) -> float:
        """The size of the score of each cluster's first marker, on average."""
        return sum(abs(own[0].score) for own in self.of_cluster if own) / len(self.of_cluster)


class Findings:
    """All that the page says beyond what the result holds. Each step frees what it needed."""

    def __init__(
        self, fitted: Fitted, request: Request, sweep: Sweep | None, runtime: Runtime
    ) -> None:
        store, reporter, read = fitted.store, runtime.reporter, request.read
        true, captioned, texts = None, None, Texts()
        with opening(runtime.budget) as budget:
            if request.truth:
                true = evaluate.read_truth(request.truth, read, request.column, reporter)
            if request.captions:
                captioned, texts = read_captions(request.captions, read, budget)
            room = _room_for_sums(fitted, true, captioned, runtime.budget.less(2 * texts.nbytes))
        self.levels = clusters.nested_levels(fitted.read("labels"), fitted.levels())
        self.own = own = next(level for level in self.levels if level.is_own)
        self.truth, self.sweep_scores = None, {}
        if true:
            pairing = evaluate.pair(_labelling(fitted, own, true), true, reporter)
            self.truth = Comparison(own, pairing, true.origin)
            self.sweep_scores = evaluate.score_each(sweep.results, pairing) if sweep else {}
            del pairing
        self.captions = _captions(fitted, own, captioned, texts, reporter) if captioned else None
        del true, captioned, texts
        release_freed_memory()

        with reporter.stage("Drawing the map"):
            self.map, links = follow_links(fitted, own)
        release_freed_memory()
        self.confidence, representatives = fitted.read("confidence"), fitted.representatives()
        self.links, self.order = links.shares, clusters.linked_order(links.shares)
        self.arrays = _arrays(fitted, links.agreements)
        views = [store.views.index(one.view) for one in self.arrays if one.view and one.view.kept]
        self.markers = [
            _view_markers(ViewScan(store, view, own.labels, reporter), self.order, room)
            for view in views
            if self.order and fitted.clusters > 1 and not markers.is_embedding(store, view)
        ]
        self.markers.sort(key=lambda view: -view.strength)
        self.lineages = Lineages(self.levels)
        by_threshold = fitted.run["method"] == "threshold"
        self.clusters = clusters.describe_clusters(own, self.confidence, self.links, by_threshold)
        self.typical = _typical_samples(self.levels, links.centrality, representatives)
        self.has_representatives = representatives is not None

    @property
    def typical_confidence(self) -> float:
        return float(np.median([cluster.median for cluster in self.clusters]))


def report(request: Request, output: Path, runtime: Runtime) -> None:
    with missing_extra("report", "A report"):
        from mkcf.jobs.report import page

    source, reporter = request.source, runtime.reporter
    if is_sweep(source):
        source = _best_result(Sweep(source))
        reporter.note(f"Showing {source}, the best of the sweep")
    fitted = Fitted(source, request.store)
    sweep = _sweep_around(source, fitted.clusters)
    trace = fitted.trace()  # read last, as it fails if the result was replaced meanwhile
    with atomic.writing(output):
        require_apart(output, [request.truth, request.captions])
        atomic.require_vacant(output, lambda path: starts_with(path, OPENING), "mkcf report")
        found = Findings(fitted, request, sweep, runtime)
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
    if best not in sweep.results:
        raise InputError(
            f"{sweep.path} lacks its result for {best} clusters. Name one that it has."
        )
    return sweep.results[best].path


def _sweep_around(result: Path, count: int) -> Sweep | None:
    """The sweep that made a result, if the result is still in its folder."""
    result = result.resolve()
    if not is_sweep(result.parent):
        return None
    sweep = Sweep(result.parent)
    return sweep if count in sweep.results and sweep.results[count].path == result else None


def _room_for_sums(
    fitted: Fitted, true: Labelling | None, captioned: Labelling | None, budget: Budget
) -> int:
    """The bytes that the markers' sums may take. A report that cannot fit is refused."""
    store, samples = fitted.store, fitted.samples
    budget = budget.less(HELD_BYTES * samples)
    tables = [table for table in (true, captioned) if table]
    matching = store.id_block_memory() + sum(table.memory for table in tables)
    if tables:  # They are matched one after the other.
        matching += JOIN_BYTES * max(samples, *(len(table.values) for table in tables))
    if true:  # Reading it briefly took up to three more copies.
        matching = max(matching, 4 * true.memory)
    mapping = SORTING_BYTES * samples + layout.map_memory(samples * store.neighbors)
    scanning = markers.scan_memory(store, min(fitted.clusters, clusters.MOST_SHOWN), TOP_MARKERS)
    steps = matching, mapping, scanning + markers.least_room(store), PAGE_MEMORY
    budget.grant("This report", max(steps))
    return budget.less(scanning).grant("This report", 0)


def _labelling(fitted: Fitted, own: Level, other: Labelling) -> Labelling:
    """The result's labels, with its ids if they are needed to match the samples with `other`."""
    identity = evaluate.identity_of(fitted.run)
    ids = fitted.store.all_ids() if other.ids or identity.numbered_rows else None
    return Labelling(fitted.name, ids, own.labels, np.zeros(fitted.samples, bool), (), identity)


def _captions(
    fitted: Fitted, own: Level, captioned: Labelling, texts: Texts, reporter: Reporter
) -> Texts:
    """The texts in the order of the samples. They are matched as true labels are."""
    rows = evaluate.match_rows(_labelling(fitted, own, captioned), captioned, reporter)
    lacking = np.count_nonzero(rows == ABSENT)
    if lacking:
        reporter.warn(f"{lacking} of the {fitted.samples} samples have no caption.")
    whole = ("" if row == ABSENT else texts[row] for row in map(int, rows))
    return Texts(text[:CAPTION_LENGTH] + "…" * (len(text) > CAPTION_LENGTH) for text in whole)


def follow_links(fitted: Fitted, own: Level) -> tuple[Map, Links]:
    """The map and the sums over the links, which are made in the same pass."""
    samples, labels, groups = fitted.samples, own.labels, own.groups()
    rng = np.random.default_rng(fitted.run["seed"])
    rankings = np.array([recipe.ranking for recipe in fitted.recipes])
    weights = {r: fitted.weights[rankings == r].sum() for r in dict.fromkeys(rankings.tolist())}
    landmarks = layout.choose_landmarks(groups, MAP_POINTS, rng)
    nearest = _nearest_landmarks(
        fitted.store, [r for r in weights if weights[r]], labels, landmarks
    )
    graph = layout.LandmarkGraph(nearest, landmarks, rng)
    between = np.zeros((own.shown + 2, own.shown + 2))
    centrality, agreements = np.zeros(samples, np.float32), {}
    for ranking, weight in weights.items():
        inside, volumes = 0.0, np.zeros(len(own.sizes) + 1)  # The last is for the label -1.
        for links in _links(fitted, ranking):
            starts, ends, shares = links.row, links.col, links.data
            is_inside = (labels[starts] == labels[ends]) & (labels[ends] >= 0)
            inside += shares[is_inside].sum()
            np.add.at(volumes, labels[starts], shares / 2)
            np.add.at(volumes, labels[ends], shares / 2)
            np.add.at(between, (groups[starts], groups[ends]), weight * shares)
            np.add.at(centrality, ends, (weight * shares * is_inside).astype(np.float32))
            graph.add(weight * links)
        graph.prune()
        total = volumes.sum() or 1
        agreements[ranking] = float(inside / total - np.sum((volumes[:-1] / total) ** 2))
    between = between + between.T
    between /= between.sum(axis=1, keepdims=True).clip(min=1e-30)
    np.fill_diagonal(between, 0)
    drawn = Map(landmarks, layout.draw_map(graph.edges, labels[landmarks], rng), nearest)
    return drawn, Links(between[: own.shown, : own.shown], centrality, agreements)


def _list_blocks(store: Store) -> list[slice]:
    widest = max(map(store.list_width, range(len(store.rankings))))
    return spans(store.samples, max(1, LIST_ENTRIES // widest))


def _nearest_landmarks(
    store: Store, rankings: Sequence[int], labels: Labels, landmarks: Positions
) -> Labels:
    """For each sample, a landmark of its cluster that is few links away."""
    nearest = np.full(store.samples, len(landmarks), np.int32)
    nearest[landmarks] = np.arange(len(landmarks))
    for _ in range(MOST_PASSES):
        reached = 0
        for rows in _list_blocks(store):
            for ranking in rankings:
                if (nearest[rows] == len(landmarks)).any():
                    neighbors = read_lists(store, ranking, rows).indices
                    reached += layout.spread(nearest, len(landmarks), labels, rows, neighbors)
        if not reached:
            break
    return nearest


def _links(fitted: Fitted, number: int) -> Iterator[coo_array]:
    """One ranking's links, a block of rows at a time. Those that leave a sample add up to 1."""
    store = fitted.store
    own = [place for place, recipe in enumerate(fitted.recipes) if recipe.ranking == number]
    weights = fitted.weights[own] if fitted.weights[own].any() else np.ones(len(own))
    kernels = list(zip((fitted.recipes[r] for r in own), weights / weights.sum(), strict=True))
    for rows in _list_blocks(store):
        lists = read_lists(store, number, rows)
        shares = voting.shares(kernels, store.rankings[number], lists)
        starts, ranks = np.nonzero(shares)
        places = starts + rows.start, lists.indices[starts, ranks]
        yield coo_array((shares[starts, ranks], places), (store.samples, store.samples))


def _arrays(fitted: Fitted, agreements: dict[int, float]) -> list[InputArray]:
    """From the heaviest."""
    store, arrays = fitted.store, []
    rankings = [store.rankings[recipe.ranking] for recipe in fitted.recipes]
    for name, measure in {ranking.source: ranking.measure for ranking in rankings}.items():
        weight = fitted.weights[[ranking.source == name for ranking in rankings]].sum()
        agreement = np.mean([a for r, a in agreements.items() if store.rankings[r].source == name])
        view = next((view for view in store.views if view.name == name), None)
        samples = store.coverage().get(name, store.samples)
        arrays.append(InputArray(name, measure, view, samples, float(weight), float(agreement)))
    return sorted(arrays, key=lambda array: (-round(array.weight, 2), -array.agreement))


def _typical_samples(
    levels: Sequence[Level], centrality: Singles, representatives: Indices | None
) -> dict[str, list[list[int]]]:
    """The members that get the most links, led by the representative where the result has one."""
    order = np.argsort(-centrality, kind="stable")
    typical = {}
    for level in levels:
        chosen = [own[: clusters.TYPICAL].tolist() for own in level.members(order)]
        if level.is_own and representatives is not None:
            led = ([int(one), *own] for one, own in zip(representatives, chosen, strict=False))
            chosen = [list(dict.fromkeys(own))[: clusters.TYPICAL] for own in led]
        typical[level.name] = chosen
    return typical


def _view_markers(scan: ViewScan, order: list[int], room: int) -> ViewMarkers:
    """The markers, and after a second pass their values in the other clusters of each dot plot."""
    of_cluster: list[list[Marker]] = [[] for _ in order]
    for marker in scan.markers(len(order), TOP_MARKERS, room):
        of_cluster[marker.cluster].append(marker)
    columns = np.unique([marker.column for own in of_cluster for marker in own]).astype(np.intp)
    sums = scan.sums(range(len(order)), columns)
    plots = []
    for linked in np.array_split(order, -(-len(order) // PLOT_CLUSTERS)):
        numbers, each = sorted(linked.tolist()), PLOT_FEATURES // len(linked)
        features = list({m.column: m for c in numbers for m in of_cluster[c][:each]}.values())
        places = np.searchsorted(columns, [marker.column for marker in features])
        cells = [Contrast(*(values[places] for values in sums.contrast(c))) for c in numbers]
        plots.append(DotPlot(numbers, features, cells))
    plots.sort(key=lambda plot: plot.clusters)
    return ViewMarkers(scan.name, scan.is_counts, len(scan.labels), scan.sizes, of_cluster, plots)
