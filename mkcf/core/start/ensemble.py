"""The start: weigh the kernels, repair their graph, propose partitions, take the consensus."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mkcf.core.graph.consensus import consensus, consensus_memory
from mkcf.core.graph.csr import (
    Graph,
    add_edges,
    contract,
    partition_quality,
    renumber,
    scale_edges,
    sharpen,
)
from mkcf.core.graph.fusion import fusion_memory
from mkcf.core.graph.moves import refine
from mkcf.core.graph.multilevel import (
    FINE,
    WHOLE_GRAPH,
    by_linkage,
    by_modularity,
    coarsen,
    find_supernodes,
    holding_resolution,
)
from mkcf.core.kernels import SparseKernel
from mkcf.core.quality.choose_k import Quality, ranked
from mkcf.core.start import components, small_clusters
from mkcf.core.start.counts import chance_replication, find_candidates, partition_halves, replicate
from mkcf.core.start.duplicates import DuplicateGroups, duplicates_memory, find_duplicates
from mkcf.core.start.kernel_weights import Fusion
from mkcf.core.start.tuning import TUNING
from mkcf.types import Floats, Labels

RESTARTS = TUNING.restarts
SEVERED = 1e-7  # what is left of an edge that should not count
KEPT_EDGES = 2**18  # a graph of supernodes with more is fused anew when needed


class Geometry(Protocol):
    """What the features say about the samples, given the kernels' weights."""

    def centers(self, weights: Floats, groups: Labels) -> NDArray[np.float32]: ...

    def originals(self, weights: Floats) -> Labels:
        """For each sample, the first one that is equal to it."""


@dataclass(frozen=True)
class Start:
    labels: Labels  # exactly the clusters asked for
    weights: Floats  # of the kernels, summing to 1


def start_memory(
    samples: int, kernel_entries: Sequence[int], restarts: int | None = None, locating: int = 0
) -> int:
    """Peak bytes of a start, beyond the largest kernel, if reading features takes `locating`."""
    graph = fusion_memory(samples)
    partitions = 4 * samples * (2 * (restarts or RESTARTS) + 2)
    # No kernel is loaded while two graphs are held, or during the consensus.
    working = graph + max(graph + 24 * samples, locating, consensus_memory(samples))
    return max(graph, working - 8 * max(kernel_entries)) + partitions + starter_memory(samples)


def starter_memory(samples: int) -> int:
    """Bytes that a `Starter` holds between calls."""
    return 24 * samples + 8 * KEPT_EDGES + duplicates_memory(samples, WHOLE_GRAPH)


class Starter:
    """Prepares one graph, for starts with any of `counts` clusters.

    With no counts it only serves to rank them. One kernel is in use at a time. Features are read
    only if the graph needs repair.
    """

    def __init__(
        self,
        kernels: Sequence[SparseKernel],
        fusion: Fusion,
        counts: Sequence[int],
        min_size: int | None,
        seed: int,
        geometry: Geometry | None,
    ) -> None:
        self._kernels, self._fusion, self._seed = kernels, fusion, seed
        # A size that is only the default limits what is found, but not what is asked for.
        self._min_size, self._floor = min_size or TUNING.min_size, min_size or 1
        self._duplicates: DuplicateGroups | None = None
        self._bridges: components.Bridges | None = None
        self._kept: Graph | None = None
        self.notes: list[str] = []
        rng, graph = np.random.default_rng(seed), fusion.graph(kernels)
        self._supernodes = find_supernodes(graph, max(counts, default=1), rng)
        self._keep(contract(graph, self._supernodes))
        del graph
        self._repair(counts, geometry, rng)

    @cached_property
    def _chance(self) -> float:
        return chance_replication(self._kernels, self._fusion.weights)

    def rank_counts(self) -> list[Quality]:
        """The numbers of clusters that the graph may hold, best first."""
        rng, sizes = np.random.default_rng(self._seed), np.bincount(self._supernodes)
        graph, groups = self._graph(), self._of_nodes(self._small_groups)
        self._kept = None  # it is overwritten, so that each small group counts as a component
        graph = scale_edges(graph, lambda i, j: np.where(groups[i] == groups[j], 1, SEVERED))
        found = find_candidates(graph, sizes, self._min_size, self._chance, rng)
        return ranked(candidate.quality for candidate in found)

    def judge(self, labels: Labels) -> tuple[float, bool]:
        """The stability of the samples' labels, and whether they replicate better than chance."""
        rng, sizes = np.random.default_rng(self._seed), np.bincount(self._supernodes)
        graph, of_nodes = self._graph(), self._of_nodes(labels)
        resolution, count = holding_resolution(graph, renumber(of_nodes)), int(labels.max()) + 1
        found = replicate(graph, sizes, of_nodes, count, resolution, self._chance, rng)
        return found.with_whole, found.between_halves > self._chance

    def start(self, clusters: int, restarts: int | None = None, counted: bool = False) -> Start:
        """If `counted`, the number comes from `rank_counts`, and has room for the small groups."""
        rng = np.random.default_rng([self._seed, clusters])
        of_nodes = self._of_nodes(small_clusters.candidates(self._small_groups, clusters))
        large = clusters - counted * int(of_nodes.max() + 1)
        labels = self._agree(large, of_nodes, restarts or RESTARTS, rng)
        waiting = small_clusters.passengers(of_nodes, labels)
        if large + len(waiting) < clusters:
            return self.start(clusters, restarts)
        while (wanted := large + len(waiting) - clusters) and large > 1:
            labels, before = self._merge_arbitrary(labels, of_nodes, wanted, rng), large
            if (large := int(labels.max()) + 1) == before:
                break
        promoted = waiting[: clusters - large]
        moved = np.isin(of_nodes, promoted)
        labels[moved] = large + np.searchsorted(promoted, of_nodes[moved])
        return Start(self._refine(labels, rng), self._fusion.weights)

    def _repair(
        self, counts: Sequence[int], geometry: Geometry | None, rng: np.random.Generator
    ) -> None:
        """Note the small groups, give duplicate groups their edges, and bridge the components."""
        most, weights, samples = max(counts, default=1), self._fusion.weights, len(self._supernodes)
        wanted = components.Wanted.of(counts or [1], self._floor, samples)
        originals = geometry.originals(weights) if geometry else np.arange(samples, dtype=np.int32)
        locate = partial(geometry.centers, weights) if geometry else None
        coarse, communities = self._communities(most, rng)
        self._small_groups = small_clusters.find_small_groups(
            coarse, communities, originals == np.arange(samples), wanted, self._min_size
        )
        stranded = np.zeros(samples, np.bool_)
        if counts:
            self.notes += components.describe(coarse, communities, wanted, geometry is not None)
            stranded = components.is_stranded(coarse, wanted)[communities]
        if locate:
            self._supernodes, self._duplicates = find_duplicates(
                self._supernodes, communities, originals, stranded, most, locate, rng
            )
        if self._duplicates:
            self.notes.append(self._duplicates.describe(self._supernodes, originals))
            self._kept = None
            del coarse
            coarse, communities = self._communities(most, rng)
        if counts:
            self._bridges = components.find_bridges(coarse, communities, wanted, locate, rng)

    def _agree(
        self, clusters: int, groups: Labels, restarts: int, rng: np.random.Generator
    ) -> Labels:
        """The consensus of two partitions for each restart, as labels of the supernodes."""
        graph, sizes = self._faded(self._graph(), groups), self._sizes(groups)
        least_share = max(TUNING.outlying / clusters, self._floor / sizes.sum())
        floor = least_share * graph.volume.sum()
        partitions = [by_linkage(graph, clusters, floor, rng)]
        if TUNING.clean_cut < partition_quality(graph, partitions[0])[0] < TUNING.noisy_cut:
            del graph
            graph, partitions = self._faded(self._fused(sharp=True), groups), []
        while len(partitions) < restarts:
            partitions.append(by_linkage(graph, clusters, floor, rng))
        resolution = float(np.median([holding_resolution(graph, one) for one in partitions]))
        partitions += [
            by_modularity(graph, clusters, floor, resolution, rng) for _ in range(restarts)
        ]
        cuts = np.array([partition_quality(graph, one)[0] for one in partitions]) + 1e-3
        votes = (cuts.min() / cuts) ** TUNING.voting_power
        return consensus(partitions, votes, sizes, least_share * sizes.sum())

    def _merge_arbitrary(
        self, labels: Labels, groups: Labels, most: int, rng: np.random.Generator
    ) -> Labels:
        graph = self._faded(self._graph(), groups)
        resolution, count = holding_resolution(graph, labels), int(labels.max()) + 1
        halves = partition_halves(graph, count, TUNING.outlying / count, resolution, rng)
        return small_clusters.merge_arbitrary(graph, self._sizes(groups), halves, labels, most)

    def _sizes(self, groups: Labels) -> Floats:
        sizes = np.bincount(self._supernodes)
        return np.where(groups == small_clusters.NO_GROUP, sizes, small_clusters.FADED * sizes)

    def _faded(self, graph: Graph, groups: Labels) -> Graph:
        graph = self._bridged(graph)
        if (groups == small_clusters.NO_GROUP).all():
            return graph
        self._kept = None  # it may be the one that is overwritten
        return small_clusters.faded(graph, groups)

    def _of_nodes(self, labels: Labels) -> Labels:
        """For each supernode, the label of one of its samples."""
        of_nodes = np.empty(self._supernodes.max() + 1, np.int32)
        of_nodes[self._supernodes] = labels
        return of_nodes

    def _refine(self, agreed: Labels, rng: np.random.Generator) -> Labels:
        """The samples' labels, from those of the supernodes."""
        labels = agreed[self._supernodes]
        labels = refine(self._fusion.graph(self._kernels), labels, rng, least_nodes=self._floor)
        if self._duplicates:  # their samples' own edges are no guide
            moved = refine(self._graph(), agreed, rng)[self._supernodes]
            labels = np.where(np.isin(self._supernodes, self._duplicates.nodes), moved, labels)
        return labels

    def _communities(self, clusters: int, rng: np.random.Generator) -> tuple[Graph, Labels]:
        """The graph of communities much smaller than a cluster, and each sample's community."""
        graph = self._graph()
        communities = coarsen(graph, 2 * FINE * clusters, clusters, rng)[-1]
        return contract(graph, communities), communities[self._supernodes]

    def _bridged(self, graph: Graph) -> Graph:
        if bridges := self._bridges:
            return add_edges(graph, self._supernodes[bridges.ends], bridges.weights)
        return graph

    def _graph(self) -> Graph:
        return self._kept or self._keep(self._fused(sharp=False))

    def _fused(self, sharp: bool) -> Graph:
        """The fused graph of supernodes."""
        graph = self._fusion.graph(self._kernels)
        graph = contract(sharpen(graph) if sharp else graph, self._supernodes)
        return self._duplicates.rewire(graph) if self._duplicates else graph

    def _keep(self, graph: Graph) -> Graph:
        self._kept = graph if len(graph.data) + 2 * graph.nodes <= KEPT_EDGES else None
        return graph
