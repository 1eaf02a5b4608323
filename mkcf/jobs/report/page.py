"""The report's page: the geometry and colours of its charts, and the templates that draw them.

Every value that a template prints is escaped.
"""

import colorsys
import itertools
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

import jinja2
import numpy as np
from numpy.typing import NDArray

from mkcf.core.features.scaling import DEPTH
from mkcf.io.store.store import Store
from mkcf.io.store.sweeps import Sweep
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.report import clusters
from mkcf.jobs.report.clusters import MOST_SHOWN, Level
from mkcf.jobs.report.job import Findings
from mkcf.memory import MIB
from mkcf.spans import within
from mkcf.types import Floats, Labels, Positions

Coordinates: TypeAlias = NDArray[np.int64]  # (points, 2) on the map
Columns: TypeAlias = Mapping[str, Sequence[float]]

# Beyond either of these, only the map's samples can be searched for.
SEARCH_BYTES = 16 * MIB  # of ids and captions
SEARCH_SAMPLES = 200_000
NOT_FILES = {"-": "Standard input", "ARRAY": "Data from Python"}  # as a store's command has them
PALETTE = (
    *("#3b75b5", "#ee8a2f", "#4a9f58", "#d6484b", "#8f6bbf"),
    *("#3fb3c0", "#e27fb6", "#c4b02e", "#94634f", "#4d5a6b"),
)
GREY, PALE = "#aab1ba", "#d9dde2"
CONFIDENCE_BANDS = {
    "under 0.25": "#b5231f",
    "0.25 to 0.5": "#ec8437",
    "0.5 to 0.75": "#e6c75a",
    "0.75 to 0.9": "#7fb6cf",
    "0.9 and over": "#2f5f9e",
}
CONFIDENCE_EDGES = 0.25, 0.5, 0.75, 0.9
MAP_SIDE = 4000  # The map's coordinates are whole numbers up to this.
MOST_MARKS = 40  # points of a curve that get a mark and a tooltip


class Dots(NamedTuple):
    """The map's points of one lineage and one colour."""

    lineage: int
    color: str
    path: str


class KeyEntry(NamedTuple):
    """An entry of a key. Its name also stands on the map, above a place given in percent."""

    name: str
    color: str
    x: float
    y: float


class Colouring(NamedTuple):
    title: str
    level: Level | None  # if it shows one
    dots: list[Dots]
    groups: list[KeyEntry]


class Band(NamedTuple):
    """A stretch of one row in the chart of the levels."""

    group: int
    size: int
    parent: int  # its group in the row above
    tags: list[str | None]  # its own, then those of the clusters that it is a part of


class Point(NamedTuple):
    x: float
    y: float
    left: float  # percent of the chart's width
    top: float


class Curve(NamedTuple):
    points: list[Point]
    marks: list[Point]
    low: str  # the labels of the vertical axis
    high: str


def render(
    name: str, fitted: Fitted, found: Findings, trace: Columns, sweep: Sweep | None
) -> Iterator[str]:
    """The page in pieces, so that it is never held whole."""
    store, points = fitted.store, _map_coordinates(found.map.places)
    text_bytes = store.ids_memory() + sum(map(len, found.captions or ()))
    lists_all = text_bytes <= SEARCH_BYTES and store.samples <= SEARCH_SAMPLES
    listed = np.arange(store.samples) if lists_all else np.sort(found.map.landmarks)
    named = np.unique([row for own in found.typical.values() for rows in own for row in rows])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "percent": _percent, "brief": _brief}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"charts": sys.modules[__name__], "rules": clusters}
    environment.globals |= {"DEPTH": DEPTH, "zip": zip}
    return environment.get_template("page.html").generate(
        name=name,
        run=fitted.run,
        store=store,
        files=_input_names(store),
        command=_commands(store, fitted.run["command"]),
        found=found,
        own=found.own,
        truth=found.truth,
        shown=found.clusters,
        ids=dict(zip(named.tolist(), _ids_of(store, named), strict=True)),
        tags=[list(_tags(found.levels, groups)) for groups in found.lineages.groups.tolist()],
        bands=[list(_bands(found, depth)) for depth in range(len(found.levels))],
        colourings=list(_colourings(store, found, points)),
        samples=_sample_rows(store, found, points, listed),
        searchable=len(listed),
        trace=trace,
        sweep=sweep and _sweep_rows(sweep, found),
    )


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


def _commands(store: Store, recorded: str) -> Callable[..., str]:
    """A function that gives the run's command, with an output and perhaps other counts.

    It names the store as the build did, since the two may have run in different folders.
    """
    build = shlex.split(store.command)
    path = build[build.index("--output") + 1] if "--output" in build else "kernels.zarr"

    def command(output: str, counts: str | None = None) -> str:
        words = shlex.split(recorded)
        words[2] = f"./{path}" if path.startswith("-") else path
        if counts:
            words[words.index("--clusters") + 1] = counts
        return shlex.join([*words, "-o", output])

    return command


def _ids_of(store: Store, samples: Positions) -> Iterator[str]:
    """The ids of rising `samples`, read a block at a time."""
    for rows, ids in store.id_blocks():
        yield from (ids[place] for place in within(samples, rows))


def _tags(levels: Sequence[Level], groups: Sequence[int]) -> Iterator[str | None]:
    """A lineage's cluster in each level, or None where the page does not show it."""
    for level, group in zip(levels, groups, strict=True):
        yield level.tag(group) if group < level.shown else None


def _bands(found: Findings, depth: int) -> Iterator[Band]:
    """The row of one level. Each band lies below the band that it is a part of."""
    lineages = zip(found.lineages.groups.tolist(), found.lineages.sizes.tolist(), strict=True)
    for groups, alike in itertools.groupby(lineages, lambda lineage: lineage[0][: depth + 1]):
        tags = list(_tags(found.levels[: depth + 1], groups))
        yield Band(groups[depth], sum(size for _, size in alike), groups[depth - 1], tags[::-1])


def _sample_rows(
    store: Store, found: Findings, points: Coordinates, listed: Positions
) -> Iterator[list[Any]]:
    """What the tooltips and the search know of each sample. script.js names the fields."""
    landmarks, nearest = found.map.landmarks, found.map.nearest
    places = [*points.tolist(), [None, None]]
    for sample, name in zip(listed.tolist(), _ids_of(store, listed), strict=True):
        landmark = nearest[sample]
        is_drawn = landmark < len(landmarks) and landmarks[landmark] == sample
        code = found.truth.codes[sample] if found.truth else -1
        numbers = found.own.labels[sample], found.lineages.of_sample[sample], is_drawn, code
        confidence = round(float(found.confidence[sample]), 2)
        caption = [found.captions[sample]] if found.captions else []
        yield [name, *map(int, numbers), confidence, *places[landmark], *caption]


def _sweep_rows(sweep: Sweep, found: Findings) -> list[dict[str, Any]]:
    """A row for each number of clusters, with its rank and any scores against the truth."""
    ranks = {count: rank for rank, count in enumerate(sweep.ranking(), 1)}
    scores = {row["clusters"]: row for row in _rows(found.sweep_scores)}
    return [
        row | scores.get(count, {}) | {"clusters": count, "rank": ranks.get(count)}
        for count, row in zip(sweep.counts, _rows(sweep.table), strict=True)
    ]


def _rows(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def color(number: int) -> str:
    """A cluster's colour. Beyond the palette, hues are a golden angle apart."""
    if number < len(PALETTE):
        return PALETTE[number]
    channels = colorsys.hls_to_rgb(number * 0.381966 % 1, (0.62, 0.38, 0.5)[number % 3], 0.55)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def group_colors(level: Level) -> list[str]:
    """The colour of each of `Level.groups`."""
    return [*map(color, range(level.shown)), GREY, PALE]


def curve(xs: Sequence[float], ys: Sequence[float]) -> Curve | None:
    """A line chart, or None if the values are unknown or differ by no more than rounding."""
    low, high = min(ys), max(ys)
    if not np.isfinite(ys).all() or high - low <= 1e-9 * max(abs(low), abs(high)):
        return None
    lefts = np.interp(xs, (xs[0], xs[-1]), (0, 100))
    tops = np.interp(ys, (low, high), (100, 0))
    points = list(map(Point, xs, ys, lefts.round(2).tolist(), tops.round(2).tolist()))
    # Two digits of the range must show, however large the values themselves are.
    digits = max(3, 2 + int(np.ceil(np.log10(max(abs(low), abs(high)) / (high - low)))))
    marks = points[:: -(-len(points) // MOST_MARKS)]
    return Curve(points, marks, f"{low:.{digits}g}", f"{high:.{digits}g}")


def _map_coordinates(places: Floats) -> Coordinates:
    """The places, stretched to fill the map. Outliers are drawn in, to leave the rest room."""
    squeezed = np.arcsinh((places - places.mean(axis=0)) / places.std(axis=0).clip(min=1e-9))
    centered = squeezed - (squeezed.min(axis=0) + squeezed.max(axis=0)) / 2
    fractions = 0.5 + 0.88 * centered / np.ptp(squeezed, axis=0).clip(min=1e-9)
    return np.asarray(np.rint(MAP_SIDE * fractions), np.int64)


def _colourings(store: Store, found: Findings, points: Coordinates) -> Iterator[Colouring]:
    drawn = found.map.landmarks
    lineages = found.lineages.of_sample[drawn]
    for level in found.levels:
        groups, colors = level.groups()[drawn], group_colors(level)
        key = [_entry(str(c), colors[c], points[groups == c]) for c in range(level.shown)]
        yield Colouring("Cluster", level, _dots(points, lineages, np.take(colors, groups)), key)
    bands = np.digitize(found.confidence[drawn], CONFIDENCE_EDGES)
    shades = np.take(list(CONFIDENCE_BANDS.values()), bands)
    key = [KeyEntry(name, shade, 0, 0) for name, shade in CONFIDENCE_BANDS.items()]
    yield Colouring("Confidence", None, _dots(points, lineages, shades), key)
    truth = found.truth and (found.truth.codes, found.truth.classes)
    groupings = {"True class": truth, "Batch": store.batches(), "File": store.origins()}
    for title, grouping in groupings.items():
        if grouping:
            codes, names = grouping
            yield _named_colouring(title, points, lineages, codes[drawn], names)


def _named_colouring(
    title: str, points: Coordinates, lineages: Labels, codes: Labels, names: Sequence[str]
) -> Colouring:
    """Each point in the colour of `names[code]`. The key has the largest; the rest are grey."""
    present, sizes = np.unique(codes, return_counts=True)
    shades, key = np.full(len(codes), GREY), []
    for code in np.sort(present[np.argsort(-sizes, kind="stable")[:MOST_SHOWN]]).tolist():
        name, shade = (names[code], color(code)) if code >= 0 else ("no label", PALE)
        shades[codes == code] = shade
        key.append(_entry(name, shade, points[codes == code]))
    return Colouring(title, None, _dots(points, lineages, shades), key)


def _entry(name: str, shade: str, own: Coordinates) -> KeyEntry:
    """A name stands just above the points in the middle of its group, so as not to hide them."""
    if not len(own):
        return KeyEntry(name, shade, -100, -100)
    x, y = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
    top = own[np.abs(own - (x, y)).max(axis=1) < MAP_SIDE / 40, 1].min()
    return KeyEntry(name, shade, round(100 * x / MAP_SIDE, 1), round(100 * top / MAP_SIDE, 1))


def _dots(points: Coordinates, lineages: Labels, shades: NDArray[np.str_]) -> list[Dots]:
    """A dot is a very short stroke with round ends, so that one SVG path draws many."""
    strokes: dict[tuple[int, str], list[str]] = {}
    for (x, y), *group in zip(points.tolist(), lineages.tolist(), shades.tolist(), strict=True):
        strokes.setdefault(tuple(group), []).append(f"M{x} {y}h.1")
    dots = (Dots(*group, "".join(path)) for group, path in sorted(strokes.items()))
    return sorted(dots, key=lambda one: one.color not in (GREY, PALE))  # Grey goes underneath.
