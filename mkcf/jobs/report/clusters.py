"""What a report says of the clusters: their sizes, their doubts, their levels and their classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.sparse import csr_array

from mkcf.jobs.evaluate import Pairing, score
from mkcf.types import Floats, Labels, Positions, Singles

MOST_SHOWN = 200  # clusters or classes in a table or a matrix: the largest
MOST_TINY = 10  # More single samples are only counted, and more tiny clusters are not doubtful.
TYPICAL = 3  # samples named for each cluster
PERCENTILES = 5, 25, 50, 75, 95
# A cluster is doubtful if it passes any of these four.
LOW_CONFIDENCE = 0.6  # its median, as a share of the typical cluster's
STRONG_LINK = 0.15  # the share of its links that lead to one other cluster
FEW_SAMPLES = 5
MOST_SAMPLES = 0.8  # its share of all the samples
WHOLE = 0.75  # A class is split if no cluster holds this share of it.
WELL_MATCHED = 0.9  # A class with a lower overlap may be listed among the worst matched.


class Level:
    """One clustering of the samples, numbered from its largest cluster.

    The page describes only the first `shown` clusters one by one.
    """

    def __init__(self, name: str, labels: Labels, is_own: bool) -> None:
        self.name, self.labels = name, labels
        self.is_own = is_own  # whether these are the result's own labels
        self.sizes = np.bincount(labels[labels >= 0])
        self.left_out = len(labels) - int(self.sizes.sum())
        self.singles = int(np.count_nonzero(self.sizes == 1))
        uncounted = self.singles if self.singles > MOST_TINY else 0
        self.shown = min(len(self.sizes) - uncounted, MOST_SHOWN)

    def groups(self) -> Labels:
        """The labels, with `shown` for every cluster that is not shown and one more for -1."""
        return np.where(self.labels < 0, self.shown + 1, np.minimum(self.labels, self.shown))

    def tag(self, cluster: int) -> str:
        """A cluster's name in the page's `data-cluster` attributes."""
        return str(cluster) if self.is_own else f"{self.name}:{cluster}"

    def members(self, order: Positions) -> list[Positions]:
        """The samples of each cluster shown, in the given order of all samples."""
        grouped = order[np.argsort(self.groups()[order], kind="stable")]
        return np.split(grouped, np.cumsum(self.sizes[: self.shown]))[: self.shown]


def nested_levels(labels: Labels, levels: Mapping[str, Labels]) -> list[Level]:
    """A result's levels from coarse to fine, with its own labels among them."""
    found = [Level(name, own, np.array_equal(own, labels)) for name, own in levels.items()]
    if not any(level.is_own for level in found):
        found.append(Level(f"k{labels.max() + 1}", labels, True))
    return sorted(found, key=lambda level: len(level.sizes))


class Lineages:
    """The samples, divided by all levels at once. A lineage is a group of each level."""

    def __init__(self, levels: Sequence[Level]) -> None:
        shape = [level.shown + 2 for level in levels]
        keys = np.ravel_multi_index([level.groups() for level in levels], shape)
        present, self.sizes = np.unique(keys, return_counts=True)
        # (lineages, levels), sorted so that relatives are side by side
        self.groups = np.column_stack(np.unravel_index(present, shape))
        self.of_sample = np.searchsorted(present, keys).astype(np.int32)


class Cluster(NamedTuple):
    number: int
    size: int
    confidence: list[float]  # at each of PERCENTILES
    closest: int | None  # the other cluster to which most of its links lead
    link: float  # the share of its links that lead there
    doubts: list[str]

    @property
    def median(self) -> float:
        return self.confidence[PERCENTILES.index(50)]


def describe_clusters(
    level: Level, confidence: Singles, links: Floats, by_threshold: bool
) -> list[Cluster]:
    """The clusters shown. A threshold defines its clusters, so there only a giant is doubtful."""
    members = level.members(np.arange(len(confidence)))
    spreads = [np.percentile(confidence[own], PERCENTILES).tolist() for own in members]
    medians = [spread[PERCENTILES.index(50)] for spread in spreads]
    are_tiny_ones_rare = np.count_nonzero(level.sizes < FEW_SAMPLES) <= MOST_TINY
    clusters = []
    for number, (own, spread, median) in enumerate(zip(members, spreads, medians, strict=True)):
        closest = int(links[number].argmax())
        link, size = float(links[number, closest]), len(own)
        doubts = []
        if size >= MOST_SAMPLES * len(confidence) and len(level.sizes) > 1:
            doubts.append(
                f"it holds {size / len(confidence):.0%} of the samples, so may be several"
            )
        if not by_threshold:
            if median < LOW_CONFIDENCE * np.median(medians):
                doubts.append(f"its median confidence is only {median:.2f}")
            if link > STRONG_LINK:
                doubts.append(f"it sends {link:.0%} of its links to cluster {closest}")
            if size < FEW_SAMPLES and are_tiny_ones_rare:
                doubts.append(f"it has only {size} sample{'s' * (size != 1)}")
        clusters.append(Cluster(number, size, spread, closest if link else None, link, doubts))
    return clusters


def linked_order(links: Floats) -> list[int]:
    """The clusters with linked ones side by side, by average linkage."""
    if len(links) < 2:
        return list(range(len(links)))
    apart = 1 - (links + links.T)[np.triu_indices(len(links), 1)] / 2
    return list(leaves_list(linkage(np.maximum(apart, 0), "average")).tolist())


class Piece(NamedTuple):
    """The samples of one class that lie in one cluster."""

    name: str
    cluster: int
    share: float  # of the class
    overlap: float  # as a share of the samples that are in the class or the cluster


class Comparison:
    """The clusters against the true classes."""

    def __init__(self, level: Level, pairing: Pairing, origin: str) -> None:
        values, known = np.unique(pairing.truth, return_inverse=True)
        found = level.labels[pairing.rows]
        self.origin, self.scores = origin, score(found, known)
        self.classes = [f"{v:.15g}" if isinstance(v, float) else str(v) for v in values.tolist()]
        self.sizes = np.bincount(known)  # with the samples that are in no cluster
        self.codes = np.full(len(level.labels), -1, np.int32)  # each sample's place in `classes`
        self.codes[pairing.rows] = known
        places = known[found >= 0], found[found >= 0]
        shape = len(self.classes), len(level.sizes)
        self.counts = csr_array((np.ones(len(places[0]), np.int64), places), shape)

    def commonest(self, cluster: int) -> tuple[str, float] | None:
        """The class that most of a cluster's labelled samples have, and their share."""
        column = self.counts[:, [cluster]].toarray().ravel()
        if not column.any():
            return None
        return self.classes[column.argmax()], column.max() / column.sum()

    def matrix(self, clusters: int) -> tuple[list[str], NDArray[np.int64], Positions]:
        """The largest classes in the order of their clusters: their names, counts and sizes."""
        largest = self._largest()
        shown = largest[np.argsort(self.counts[largest].argmax(axis=1), kind="stable")]
        names = [self.classes[code] for code in shown]
        return names, self.counts[shown][:, :clusters].toarray(), self.sizes[shown]

    def splits(self) -> list[list[Piece]]:
        """The pieces of each split class, from the largest."""
        return [pieces for pieces in self._pieces() if pieces[0].share < WHOLE]

    def merges(self) -> list[list[Piece]]:
        """For each cluster that is the main one of several classes, its pieces of them."""
        held: dict[int, list[Piece]] = {}
        for largest, *_ in self._pieces():
            held.setdefault(largest.cluster, []).append(largest)
        return [pieces for _, pieces in sorted(held.items()) if len(pieces) > 1]

    def worst(self) -> list[Piece]:
        """The best piece of each class that no cluster matches well, from the worst class."""
        best = (max(pieces, key=lambda piece: piece.overlap) for pieces in self._pieces())
        poor = (piece for piece in best if piece.overlap < WELL_MATCHED)
        return sorted(poor, key=lambda piece: piece.overlap)

    def unclustered(self) -> list[str]:
        """The classes of which no sample is in a cluster."""
        return [self.classes[code] for code in self._largest() if not self.counts[[code]].nnz]

    def _largest(self) -> Positions:
        return np.argsort(-self.sizes, kind="stable")[:MOST_SHOWN]

    def _pieces(self) -> list[list[Piece]]:
        """For each of the largest classes that has any, its pieces from the largest."""
        cluster_sizes = self.counts.sum(axis=0)
        found = []
        for code in self._largest():
            row, size = self.counts[[code]], self.sizes[code]
            order = np.argsort(-row.data, kind="stable")
            clusters, counts = row.indices[order], row.data[order]
            overlaps = counts / (size + cluster_sizes[clusters] - counts)
            rows = zip(clusters.tolist(), (counts / size).tolist(), overlaps.tolist(), strict=True)
            found.append([Piece(self.classes[code], *piece) for piece in rows])
        return [pieces for pieces in found if pieces]
