"""The report's text: the templates, filled in. Every value that they print is escaped."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np

from mkcf.core.markers import DEPTH
from mkcf.io.store.store import Store
from mkcf.io.store.sweeps import Sweep
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.markers import why_no_features
from mkcf.jobs.report import charts, clusters, comparison
from mkcf.jobs.report.findings import Findings, ids_of
from mkcf.memory import MIB
from mkcf.types import Positions

SEARCH_BYTES = 16 * MIB  # if the ids take more memory, the page lists only the map's samples
SEARCH_SAMPLES = 200_000  # and so it does if there are more than this
NOT_FILES = {"-": "Standard input", "ARRAY": "Data from Python"}  # as a store's command has them


def render(
    name: str,
    fitted: Fitted,
    found: Findings,
    trace: Mapping[str, Sequence[float]],
    sweep: Sweep | None,
) -> Iterator[str]:
    """The page in pieces, so that it is never held whole."""
    store, points = fitted.store, charts.map_coordinates(found.map.places)
    lists_all = store.ids_memory() <= SEARCH_BYTES and store.samples <= SEARCH_SAMPLES
    listed = np.arange(store.samples) if lists_all else np.sort(found.map.landmarks)
    return _templates().generate(
        name=name,
        run=fitted.run,
        store=store,
        files=_input_names(store),
        found=found,
        truth=found.truth,
        shown=found.clusters[: clusters.MOST_SHOWN],
        doubtful=sorted((c for c in found.clusters if c.doubts), key=lambda c: c.median),
        colourings=list(_colourings(store, found, points)),
        samples=_sample_rows(store, found, points, listed),
        searchable=len(listed),
        no_features=why_no_features(store),
        trace=trace,
        sweep=sweep and _sweep_rows(sweep, found),
    )


def _templates() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "percent": _percent, "brief": _brief}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"charts": charts, "DEPTH": DEPTH, "zip": zip}
    environment.globals |= {"cluster_rules": clusters, "class_rules": comparison}
    return environment.get_template("page.html")


def _percent(share: float) -> str:
    """Rounding never turns some into none, or most into all."""
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _brief(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _input_names(store: Store) -> list[str]:
    inputs = itertools.takewhile(lambda word: word[:2] != "--", shlex.split(store.command)[2:])
    paths = (word.partition("::") for word in inputs)
    names = (PurePath(file).name + "".join(inside) for file, *inside in paths)
    return list(dict.fromkeys(NOT_FILES.get(name, name) for name in names))


def _colourings(
    store: Store, found: Findings, points: charts.Coordinates
) -> Iterator[charts.Colouring]:
    drawn = found.map.landmarks
    labels, numbers = found.labels[drawn], [str(cluster.number) for cluster in found.clusters]
    yield charts.colouring("Cluster", points, labels, labels, numbers)
    yield charts.confidence_colouring(points, labels, found.confidence[drawn])
    truth = found.truth and (found.truth.codes, found.truth.classes)
    groupings = {"True class": truth, "Batch": store.batches(), "File": store.origins()}
    for title, grouping in groupings.items():
        if grouping:
            codes, names = grouping
            yield charts.colouring(title, points, labels, codes[drawn], names)


def _sample_rows(
    store: Store, found: Findings, points: charts.Coordinates, listed: Positions
) -> Iterator[list[Any]]:
    """What the tooltips and the search know of each sample. script.js names the fields."""
    landmarks, nearest = found.map.landmarks, found.map.nearest
    places = [*points.tolist(), [None, None]]
    for sample, name in zip(listed, ids_of(store, listed), strict=True):
        landmark = nearest[sample]
        is_drawn = landmark < len(landmarks) and landmarks[landmark] == sample
        code = found.truth.codes[sample] if found.truth else -1
        cluster, confidence = int(found.labels[sample]), round(float(found.confidence[sample]), 2)
        yield [name, cluster, confidence, *places[landmark], int(is_drawn), int(code)]


def _sweep_rows(sweep: Sweep, found: Findings) -> list[dict[str, Any]]:
    """By rising number of clusters, with the rank and any scores against the truth."""
    ranks = {count: rank for rank, count in enumerate(sweep.ranking(), 1)}
    scores = {row["clusters"]: row for row in _rows(found.sweep_scores or {})}
    return [
        row | scores.get(count, {}) | {"clusters": count, "rank": ranks.get(count)}
        for count, row in zip(sweep.counts, _rows(sweep.table), strict=True)
    ]


def _rows(columns: Mapping[str, Sequence[float]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
