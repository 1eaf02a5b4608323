"""A two-dimensional map. Only some samples are drawn: each is a landmark for those near it.

The forces are those of UMAP (McInnes, Healy and Melville, 2018) with a Cauchy kernel.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array

from mkcf.core.jit import compiled
from mkcf.core.neighbors.lists import NONE
from mkcf.spans import spans
from mkcf.types import Floats, Indices, Labels, Positions

LEAST_PER_CLUSTER = 20
DRAWN_LINKS = 120_000  # at random from one ranking, for the landmarks' graph
EDGES = 12  # the strongest of each node, which pull it
EPOCHS = 200
REPULSIONS = 5  # for each pull


def map_memory(links: int) -> int:
    """Peak bytes of a `LandmarkGraph` and of `draw_map`, where a ranking has so many links."""
    return 100 * min(links, 2 * DRAWN_LINKS)


def choose_landmarks(labels: Labels, most: int, rng: np.random.Generator) -> Positions:
    """Up to `most` samples in random order. Small clusters get more than their share."""
    sizes = np.bincount(labels)
    shuffled = rng.permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    least = min(LEAST_PER_CLUSTER, max(1, most // (2 * len(sizes))))
    starts = np.cumsum(sizes) - sizes
    places = (starts[:, None] + np.arange(least))[np.arange(least) < sizes[:, None]]
    sure = grouped[places]
    others = shuffled[:most][~np.isin(shuffled[:most], sure)]
    return rng.permutation(np.concatenate([sure, others])[:most])


def spread(nearest: Labels, none: int, labels: Labels, rows: slice, neighbors: Indices) -> int:
    """Let some samples take the landmark of their first neighbour in the cluster that has one.

    `nearest` holds each sample's landmark, or `none`. Returns how many samples got one.
    """
    offers = nearest[neighbors]
    is_offer = (neighbors != NONE) & (offers != none) & (labels[neighbors] == labels[rows, None])
    takers = np.flatnonzero((nearest[rows] == none) & is_offer.any(axis=1))
    nearest[rows.start + takers] = offers[takers, is_offer[takers].argmax(axis=1)]
    return len(takers)


class LandmarkGraph:
    """The links between samples, summed between their landmarks. Its size is bounded."""

    def __init__(self, nearest: Labels, landmarks: Positions, rng: np.random.Generator) -> None:
        self._nearest, self._landmarks, self._rng = nearest, landmarks, rng
        self.edges = csr_array((len(landmarks), len(landmarks)), dtype=np.float32)

    def add(self, links: coo_array) -> None:
        """Add the links of a block of rows, which come by row and then from the nearest.

        If there are too many, a random part stands for them all. Each landmark keeps its own first
        links, since in many dimensions it may stand for no other sample.
        """
        starts, ends = self._nearest[links.row], self._nearest[links.col]
        usable = np.flatnonzero(
            (starts != ends) & (np.maximum(starts, ends) < len(self._landmarks))
        )
        if not len(usable):
            return
        rows, starts, ends = links.row[usable], starts[usable], ends[usable]
        is_first = (self._landmarks[starts] == rows) & (_ranks(rows) < EDGES)
        allowed = DRAWN_LINKS * (np.ptp(links.row) + 1) / len(self._nearest)
        chances = np.where(is_first, 1, min(1, allowed / max(1, np.count_nonzero(~is_first))))
        kept = self._rng.random(len(usable)) < chances
        weights = (links.data[usable] / chances).astype(np.float32)
        self.edges += csr_array((weights[kept], (starts[kept], ends[kept])), self.edges.shape)

    def prune(self) -> None:
        """Forget the weakest edges, to make room for another ranking's."""
        self.edges = _strongest(self.edges, 2 * EDGES).tocsr()


def draw_map(edges: csr_array, labels: Labels, rng: np.random.Generator) -> Floats:
    """The landmarks' places. The clusters are placed first, and each landmark starts from its own.

    Landmarks without an edge have no place of their own, and stand in rows below the others.
    """
    edges = edges + edges.T
    count = len(labels)
    _, clusters = np.unique(
        np.where(labels < 0, -1 - np.arange(count), labels), return_inverse=True
    )
    members = csr_array((np.ones(count, np.float32), (np.arange(count), clusters)))
    between = csr_array(members.T @ edges @ members)
    centers = _relax(between, rng.standard_normal((members.shape[1], 2)), rng)
    centers *= 6 / (centers.std() or 1)
    is_linked = np.diff(edges.indptr) > 0
    places = centers[clusters] + rng.standard_normal((count, 2))
    if is_linked.any():
        linked = _relax(edges[is_linked][:, is_linked], places[is_linked], rng)
        linked -= linked.mean(axis=0)
        widest_first = np.linalg.eigh(linked.T @ linked)[1][:, ::-1]
        places[is_linked] = linked @ widest_first
        low, high = places[is_linked].min(axis=0), places[is_linked].max(axis=0)
        strip = rng.random((count, 2)) * (1, 0.15) + (0, 1.1)
        places[~is_linked] = (low + strip * (high - low))[~is_linked]
    return np.asarray(places)


def _ranks(rows: Indices) -> Positions:
    """For sorted row numbers, how many equal ones come before each."""
    return np.arange(len(rows)) - np.searchsorted(rows, rows)


def _strongest(graph: csr_array, most: int) -> coo_array:
    """The `most` strongest edges from each node to others, by node and then from the strongest."""
    edges = graph.tocoo()
    order = np.flatnonzero((edges.row != edges.col) & (edges.data > 0))
    order = order[np.lexsort((-edges.data[order], edges.row[order]))]
    kept = order[_ranks(edges.row[order]) < most]
    return coo_array((edges.data[kept], (edges.row[kept], edges.col[kept])), graph.shape)


def _relax(graph: csr_array, places: Floats, rng: np.random.Generator) -> Floats:
    """Let each node's strongest edges pull on `places`, the weaker of them less often."""
    edges = _strongest(graph, EDGES)
    heads, tails = edges.row.astype(np.int32), edges.col.astype(np.int32)
    chances = edges.data / edges.data[np.searchsorted(heads, heads)]
    for epoch in range(EPOCHS):
        drawn = rng.permutation(np.flatnonzero(rng.random(len(chances)) < chances))
        for part in spans(len(drawn), 2**15):
            pulling = drawn[part]
            strangers = rng.integers(len(places), size=(len(pulling), REPULSIONS))
            _step(places, heads[pulling], tails[pulling], strangers, 1 - epoch / EPOCHS)
    return places


@compiled
def _step(
    places: Floats, heads: Labels, tails: Labels, strangers: NDArray[np.int64], rate: float
) -> None:
    """Each edge pulls its two ends together, and its head is pushed away from some strangers."""
    for edge in range(len(heads)):
        head, tail = heads[edge], tails[edge]
        x, y = places[head, 0] - places[tail, 0], places[head, 1] - places[tail, 1]
        pull = rate / (1 + x * x + y * y)
        places[tail, 0] += pull * x
        places[tail, 1] += pull * y
        here_x, here_y = places[head, 0] - pull * x, places[head, 1] - pull * y
        for draw in range(strangers.shape[1]):
            stranger = strangers[edge, draw]
            if stranger != head:
                x, y = here_x - places[stranger, 0], here_y - places[stranger, 1]
                squared = x * x + y * y
                push = rate / ((0.05 + squared) * (1 + squared))
                here_x, here_y = here_x + push * x, here_y + push * y
        places[head, 0], places[head, 1] = here_x, here_y
