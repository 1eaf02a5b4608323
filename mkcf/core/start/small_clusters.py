"""Small groups that stand apart, and when they deserve a cluster.

Such a group may be a rare class or a speck, and its own edges cannot tell which. So the graph is
first clustered without it. It gets a cluster only in exchange for a border that was arbitrary.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.graph.csr import Graph, crossings, inner_weight, scale_edges
from mkcf.core.graph.linkage import connected_components, groups_after, merge_order
from mkcf.core.start.components import Wanted, is_small
from mkcf.core.start.tuning import TUNING
from mkcf.types import Floats, Labels, Mask

NO_GROUP = -1
FADED = 2.0**-10  # the weight of a node that should follow its neighbours, but sway none


def find_small_groups(
    coarse: Graph, communities: Labels, distinct: Mask, wanted: Wanted, min_size: int
) -> Labels:
    """Each sample's group, numbered by falling size, or NO_GROUP.

    `coarse` has a node for each of `communities`. Only the `distinct` samples count toward a size.
    """
    nodes, components = np.arange(coarse.nodes, dtype=np.int32), connected_components(coarse)
    cut, members = coarse.volume - inner_weight(coarse, nodes), np.bincount(communities)
    # Each list weighs 1, and an edge is the mean of its two directions.
    listed, leaving = (coarse.volume + cut) / members - 1, cut / coarse.volume.clip(1e-30)
    is_apart = (listed < TUNING.listed) & (leaving < TUNING.leaving * np.median(leaving))
    is_apart &= is_small(coarse.volume, nodes, wanted)
    in_small_component = is_small(coarse.volume, components, wanted)[components]
    groups = np.where(in_small_component, components, coarse.nodes + nodes)[communities]
    sizes = np.bincount(groups, distinct & (in_small_component | is_apart)[communities])
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    return np.where(sizes >= min_size, ranks, NO_GROUP).astype(np.int32)[groups]


def candidates(groups: Labels, clusters: int) -> Labels:
    """The groups that could each get a cluster. Where most samples are in one, none stands out."""
    most = clusters - 1 if np.mean(groups == NO_GROUP) > 0.5 else 0
    return np.where(groups < most, groups, NO_GROUP)


def faded(graph: Graph, groups: Labels) -> Graph:
    """The graph, overwritten, in which the nodes of `groups` follow the others but sway none."""
    weights = np.where(groups == NO_GROUP, 1, FADED).astype(np.float32)
    return scale_edges(graph, lambda starts, ends: np.minimum(weights[starts], weights[ends]))


def passengers(groups: Labels, labels: Labels) -> NDArray[np.int64]:
    """The groups that can leave their clusters without emptying one, largest first."""
    grouped = groups != NO_GROUP
    has_body = np.bincount(labels, ~grouped) > 0
    return np.setdiff1d(groups[grouped], groups[~has_body[labels]]).astype(np.int64)


def merge_arbitrary(
    graph: Graph, sizes: Floats, partitions: Sequence[Labels], labels: Labels, most: int
) -> Labels:
    """The labels without their arbitrary borders, or without the `most` widest of those.

    Each node is `sizes` samples. The `partitions` of halves put a real border in the same place,
    give or take the samples that touch it. A border is arbitrary if most of them carry more
    samples across it than edges do, and if more edges cross it than cross any real border.
    """
    count = int(labels.max()) + 1
    by_edges, doubts = crossings(graph, labels), csr_array((count, count))
    for other in partitions:
        shared = csr_array((sizes, (labels, other)), (count, count))
        there, back = shared / shared.sum(axis=1)[:, None], shared / shared.sum(axis=0).clip(FADED)
        carried = csr_array(there @ back.T)
        doubts += (carried > by_edges).multiply(carried > TUNING.wavering)
    widths = by_edges.maximum(by_edges.T)
    doubted = widths.multiply(doubts.maximum(doubts.T) > len(partitions) / 2)
    # Halves that divide a large cluster must join others, however far apart those lie.
    widest_real = (widths - doubted).max()
    links = csr_array(doubted.multiply(doubted > widest_real), dtype=np.float32)
    rows = links.indptr.astype(np.int64), links.indices.astype(np.int32), links.data
    return groups_after(merge_order(Graph(*rows, np.ones(count)))[:most], count)[labels]
