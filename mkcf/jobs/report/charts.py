"""The geometry and the colours of the charts. The templates turn these into HTML and SVG."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mkcf.types import Floats, Labels, Singles

Coordinates: TypeAlias = NDArray[np.int64]  # (points, 2) on the map

PALETTE = (
    *("#3b75b5", "#ee8a2f", "#4a9f58", "#d6484b", "#8f6bbf"),
    *("#3fb3c0", "#e27fb6", "#c4b02e", "#94634f", "#4d5a6b"),
)
GREY = "#c3c8cf"
CONFIDENCE_BANDS = {
    "under 0.25": "#b5231f",
    "0.25 to 0.5": "#ec8437",
    "0.5 to 0.75": "#e6c75a",
    "0.75 to 0.9": "#7fb6cf",
    "0.9 and over": "#2f5f9e",
}
CONFIDENCE_EDGES = 0.25, 0.5, 0.75, 0.9
MAP_SIDE = 4000  # the map's coordinates are whole numbers up to this
MOST_NAMED = 200  # groups in a key, or named on the map
MOST_MARKS = 40  # points of a curve that get a mark and a tooltip


class Dots(NamedTuple):
    """The map's points of one cluster and one colour."""

    cluster: int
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
    dots: list[Dots]
    groups: list[KeyEntry]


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


def color(number: int) -> str:
    """Beyond the palette, hues a golden angle apart at three lightnesses."""
    if number < len(PALETTE):
        return PALETTE[number]
    channels = colorsys.hls_to_rgb(number * 0.381966 % 1, (0.62, 0.38, 0.5)[number % 3], 0.55)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def map_coordinates(places: Floats) -> Coordinates:
    """Stretched to fill the map, less a margin. Outliers are drawn in, to leave the rest room."""
    squeezed = np.arcsinh((places - places.mean(axis=0)) / places.std(axis=0).clip(min=1e-9))
    centered = squeezed - (squeezed.min(axis=0) + squeezed.max(axis=0)) / 2
    fractions = 0.5 + 0.88 * centered / np.ptp(squeezed, axis=0).clip(min=1e-9)
    return np.asarray(np.rint(MAP_SIDE * fractions), np.int64)


def colouring(
    title: str, points: Coordinates, clusters: Labels, codes: Labels, names: Sequence[str]
) -> Colouring:
    """Each point in the colour of `names[code]`. A code of -1, for no label, is grey."""
    present, sizes = np.unique(codes, return_counts=True)
    groups = []
    for code in np.sort(present[np.argsort(-sizes, kind="stable")[:MOST_NAMED]]).tolist():
        own = points[codes == code]
        x, y = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
        # A name stands just above the nearby points, or it would hide a small group.
        top = own[np.abs(own - (x, y)).max(axis=1) < MAP_SIDE / 40, 1].min()
        name, shade = (names[code], color(code)) if code >= 0 else ("no label", GREY)
        groups.append(KeyEntry(name, shade, *(round(100 * v / MAP_SIDE, 1) for v in (x, top))))
    shades = [color(code) if code >= 0 else GREY for code in codes.tolist()]
    return Colouring(title, _dots(points, clusters, shades), groups)


def confidence_colouring(points: Coordinates, clusters: Labels, confidence: Singles) -> Colouring:
    shades = np.take(list(CONFIDENCE_BANDS.values()), np.digitize(confidence, CONFIDENCE_EDGES))
    groups = [KeyEntry(name, shade, 0, 0) for name, shade in CONFIDENCE_BANDS.items()]
    return Colouring("Confidence", _dots(points, clusters, shades.tolist()), groups)


def curve(xs: Sequence[float], ys: Sequence[float]) -> Curve | None:
    """None if the values are unknown, or differ by no more than rounding."""
    low, high = min(ys), max(ys)
    if not np.isfinite(ys).all() or high - low <= 1e-9 * max(abs(low), abs(high)):
        return None
    lefts, tops = np.interp(xs, (xs[0], xs[-1]), (0, 100)), np.interp(ys, (low, high), (100, 0))
    points = list(map(Point, xs, ys, lefts.round(2).tolist(), tops.round(2).tolist()))
    # Two digits of the range must show, however large the values themselves are.
    digits = max(3, 2 + int(np.ceil(np.log10(max(abs(low), abs(high)) / (high - low)))))
    marks = points[:: -(-len(points) // MOST_MARKS)]
    return Curve(points, marks, f"{low:.{digits}g}", f"{high:.{digits}g}")


def _dots(points: Coordinates, clusters: Labels, shades: list[str]) -> list[Dots]:
    """A dot is a very short stroke with round ends, so that one SVG path draws many."""
    strokes: dict[tuple[int, str], list[str]] = {}
    for (x, y), cluster, shade in zip(points.tolist(), clusters.tolist(), shades, strict=True):
        strokes.setdefault((cluster, shade), []).append(f"M{x} {y}h.1")
    return [Dots(*group, "".join(path)) for group, path in sorted(strokes.items())]
