"""SMKCF with a sparse U, on the kernel of the fused graph: the default solver.

The objective (Eq. 5) and H (Eq. 8-10) are the paper's. U takes projected gradient steps, and keeps
only the largest few entries of each row. Clusters come in zones that share no sample, so E'E has a
small block for each zone, and a cluster that is alone in its zone needs no eigenproblem.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.graph.cuts import keep_clusters
from mkcf.core.graph.edges import NO_GROUP, Edges, Graph, row_end
from mkcf.core.graph.tuning import SHARES
from mkcf.core.jit import compiled, compiled_in_place, compiled_inner
from mkcf.core.solvers.smkcf import polar
from mkcf.types import Floats, Indices, Labels, Singles

FEW_ENTRIES = 2**18  # of U in all; with few samples, the rows get wider
ZONE = 256  # clusters at most, so that a byte numbers them


class ShortRows(NamedTuple):
    """(samples, shares): each row's largest entries, by falling value, and then zeros."""

    columns: NDArray[np.uint8]  # within the row's zone
    values: Singles

    @classmethod
    def zeros(cls, samples: int) -> "ShortRows":
        shape = samples, int(np.clip(FEW_ENTRIES // samples, *SHARES))
        return cls(np.zeros(shape, np.uint8), np.zeros(shape, np.float32))


class Zones(NamedTuple):
    of_sample: Labels  # or NO_GROUP
    clusters: Labels  # sorted by zone
    starts: Indices  # of each zone among those, and then their end
    offsets: NDArray[np.int64]  # of each zone's square block, in one flat array

    @classmethod
    def of(cls, labels: Labels, zones: Labels) -> "Zones":
        """`zones` has one for each cluster. A zone with too many is divided, in their order."""
        clusters = np.argsort(zones, kind="stable").astype(np.int32)
        ranks = np.arange(len(zones)) - np.searchsorted(zones[clusters], zones[clusters])
        starts = np.append(np.flatnonzero(ranks % ZONE == 0), len(zones)).astype(np.int32)
        of_cluster = np.full(len(zones) + 1, NO_GROUP, np.int32)  # the last is that of NO_GROUP
        of_cluster[clusters] = np.cumsum(ranks % ZONE == 0) - 1
        offsets = np.append(0, np.cumsum(np.diff(starts).astype(np.int64) ** 2))
        return cls(of_cluster[labels], clusters, starts, offsets)


class SparseSmkcf:
    def __init__(self, graph: Graph, labels: Labels, zones: Labels) -> None:
        self._graph, self._zones = graph, Zones.of(labels, zones)
        self._root = np.sqrt(np.maximum(graph.degree, np.float32(1e-30)))
        self._U = self._first(labels)

    @property
    def can_move(self) -> bool:
        """Whether any zone has two clusters."""
        return bool((np.diff(self._zones.starts) > 1).any())

    def iterate(self) -> Iterator[float]:
        """Take steps for as long as the objective falls.

        Yields how far it lies below samples / 2, its value at U = 0, at the start and after each.
        """
        graph, scale = self._graph, 1 / self._root
        E = ShortRows.zeros(graph.nodes)
        candidate, following = self._U, ShortRows.zeros(graph.nodes)

        def total(function: Callable[..., float], *matrices: ShortRows | Floats) -> float:
            shared = scale, self._zones, *matrices
            return sum(graph.map(lambda edges: function(edges, *shared, _Row.empty())))

        # For a sample with no edge K is 1/2, and U stays as it is.
        alone = np.flatnonzero(graph.edge_counts == 0)
        E.columns[alone] = self._U.columns[alone]
        E.values[alone] = self._U.values[alone] / 2
        constant = float(np.sum(self._U.values[alone] ** 2)) / 2
        gain = -np.inf
        while True:
            following.columns[alone] = candidate.columns[alone]
            following.values[alone] = candidate.values[alone]
            quadratic = total(_project, candidate, E)
            linear = total(_step, candidate, E, self._whitening(E), following)
            if constant + 2 * linear - quadratic <= gain:
                return
            gain = constant + 2 * linear - quadratic
            spare = ShortRows.zeros(graph.nodes) if self._U is candidate else self._U
            self._U, candidate, following = candidate, following, spare
            yield gain

    def labels(self, previous: Labels, least: int) -> Labels:
        """Each row's largest entry, once each column's scale is undone: Eq. 18.

        No sample leaves a cluster that would fall under `least` samples.
        """
        labels = previous.copy()
        _assign(self._U, self._root, self._zones, labels)
        return keep_clusters(labels, previous, least)

    def factor(self, order: Indices) -> csr_array:
        """U as (samples, clusters), with its rows taken in this order."""
        zones, values = self._zones, self._U.values[order]
        is_used = values > 0
        counts = is_used.sum(axis=1, dtype=np.int32)
        starts = np.repeat(zones.starts[zones.of_sample[order]], counts)
        columns = zones.clusters[starts + self._U.columns[order][is_used]]
        indptr = np.concatenate([[0], np.cumsum(counts, dtype=np.int32)], dtype=np.int32)
        return csr_array((values[is_used], columns, indptr), (len(order), len(zones.clusters)))

    def _first(self, labels: Labels) -> ShortRows:
        """One-hot labels times the root of the degree, in columns of unit length."""
        zones = self._zones
        places = np.argsort(zones.clusters).astype(np.int32)
        lengths = np.sqrt(np.bincount(labels + 1, self._root.astype(np.float64) ** 2))
        U = ShortRows.zeros(len(labels))
        U.columns[:, 0] = places[labels] - zones.starts[zones.of_sample]
        U.values[:, 0] = self._root / lengths[labels + 1] * (labels != NO_GROUP)
        return U

    def _whitening(self, E: ShortRows) -> Floats:
        """(E'E)^-1/2, as a block for each zone."""
        zones = self._zones
        blocks, sizes = _gram(E, zones), np.diff(zones.starts)
        single = zones.offsets[:-1][sizes == 1]
        blocks[single] = np.where(blocks[single] > 0, blocks[single], np.inf) ** -0.5
        for zone in np.flatnonzero(sizes > 1).tolist():
            block = blocks[zones.offsets[zone] : zones.offsets[zone + 1]]
            block[:] = polar(block.reshape(sizes[zone], -1))[0].ravel()
        return blocks


class _Row(NamedTuple):
    """Room for one row of a product."""

    sums: Floats  # for each column; zero between uses
    touched: Indices  # the columns whose sum is not zero

    @classmethod
    def empty(cls) -> "_Row":
        return cls(np.zeros(ZONE), np.empty(ZONE + 1, np.int32))


@compiled_inner
def _multiply(edges: Edges, scale: Singles, zones: Zones, X: ShortRows, product: _Row) -> int:
    """The row of K X that has these edges, within its zone. Returns how many columns it touched.

    K is (I + D^-1/2 A D^-1/2) / 2, and `scale` is D^-1/2.
    """
    (sums, touched), (columns, values) = product, X
    row = np.uint32(edges[0].row)  # an unsigned index needs no test for being negative
    zone, half = zones.of_sample[row], 0.5 * scale[row]
    count = 0
    for place in range(len(edges) + 1):
        other, weight = row, 0.5
        if place < len(edges):
            other = np.uint32(edges[place].column)
            weight = half * edges[place].affinity * scale[other]
        if zones.of_sample[other] != zone:
            continue
        for share in range(X.values.shape[1]):
            value = weight * values[other, share]
            if value <= 0:
                break
            column = columns[other, share]
            if not sums[column]:
                touched[count] = column
                count += 1
            sums[column] += value
    return count


@compiled_inner
def _keep(X: ShortRows, row: int, column: int, value: float) -> None:
    """Put an entry in a row, if it is among the largest."""
    share = X.values.shape[1]
    while share and value > X.values[row, share - 1]:
        share -= 1
        if share < X.values.shape[1] - 1:
            X.columns[row, share + 1] = X.columns[row, share]
            X.values[row, share + 1] = X.values[row, share]
        X.columns[row, share] = column
        X.values[row, share] = value


@compiled_in_place
def _project(
    edges: Edges, scale: Singles, zones: Zones, U: ShortRows, E: ShortRows, product: _Row
) -> float:
    """Eq. 8: E = K U for these rows. Returns their part of tr(U'KU)."""
    sums, touched = product
    quadratic, first = 0.0, 0
    while first < len(edges):
        row, last = edges[first].row, row_end(edges, first)
        count = _multiply(edges[first:last], scale, zones, U, product)
        for share in range(U.values.shape[1]):
            quadratic += U.values[row, share] * sums[U.columns[row, share]]
            E.values[row, share] = 0
        for column in touched[:count]:
            _keep(E, row, column, sums[column])
            sums[column] = 0
        first = last
    return quadratic


@compiled
def _gram(E: ShortRows, zones: Zones) -> Floats:
    blocks = np.zeros(zones.offsets[-1])
    for row, zone in enumerate(zones.of_sample):
        size = zones.starts[zone + 1] - zones.starts[zone]
        for one in range(E.values.shape[1]):
            if not E.values[row, one]:
                break
            for other in range(E.values.shape[1]):
                product = np.float64(E.values[row, one]) * E.values[row, other]
                if product > 0:
                    place = size * E.columns[row, one] + E.columns[row, other]
                    blocks[zones.offsets[zone] + place] += product
    return blocks


@compiled_in_place
def _step(
    edges: Edges,
    scale: Singles,
    zones: Zones,
    U: ShortRows,
    E: ShortRows,
    whitening: Floats,
    following: ShortRows,
    product: _Row,
) -> float:
    """max(U - KU + KH, 0) for these rows, with H = E whitening. Returns their part of tr(U'KH).

    Only the columns that K E touches are computed, since no other can gain from its neighbours.
    """
    sums, touched = product
    linear, first = 0.0, 0
    while first < len(edges):
        row, last = edges[first].row, row_end(edges, first)
        zone = zones.of_sample[row]
        size = zones.starts[zone + 1] - zones.starts[zone]
        count = _multiply(edges[first:last], scale, zones, E, product)
        for share in range(U.values.shape[1]):
            following.values[row, share] = 0
        for column in touched[:count]:
            value = 0.0
            for other in touched[:count]:
                value += sums[other] * whitening[zones.offsets[zone] + size * column + other]
            own = _entry(U, row, column)
            linear += own * value
            _keep(following, row, column, own - _entry(E, row, column) + value)
        for column in touched[:count]:
            sums[column] = 0
        first = last
    return linear


@compiled_inner
def _entry(X: ShortRows, row: int, column: int) -> float:
    for share in range(X.values.shape[1]):
        if X.columns[row, share] == column:
            return float(X.values[row, share])
    return 0.0


@compiled
def _assign(U: ShortRows, root: Singles, zones: Zones, labels: Labels) -> None:
    scale = np.zeros(len(zones.clusters) + ZONE)  # U' sqrt(degree)
    for row, zone in enumerate(zones.of_sample):
        for share in range(U.values.shape[1]):
            if U.values[row, share] > 0:
                scale[zones.starts[zone] + U.columns[row, share]] += (
                    U.values[row, share] * root[row]
                )
    for row, zone in enumerate(zones.of_sample):
        most = 0.0
        for share in range(U.values.shape[1]):
            place = zones.starts[zone] + U.columns[row, share]
            if U.values[row, share] > 0 and U.values[row, share] * scale[place] > most:
                most = U.values[row, share] * scale[place]
                labels[row] = zones.clusters[place]
