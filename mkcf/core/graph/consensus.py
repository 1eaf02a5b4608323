"""The partition on which many partitions agree."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.graph.csr import Graph
from mkcf.core.graph.linkage import agglomerate
from mkcf.types import Floats, Labels

LINKED_GROUPS = 600  # average linkage takes time and memory quadratic in their number


def consensus_memory(samples: int) -> int:
    """Peak bytes of `consensus`, beyond its input."""
    return 64 * samples + 24 * min(samples, LINKED_GROUPS) ** 2


def consensus(partitions: Sequence[Labels], votes: Floats, counts: Floats, floor: float) -> Labels:
    """Average linkage on how often two samples share a cluster.

    Each partition has its `votes`, each node is `counts` samples, and a cluster needs `floor`.
    This is evidence accumulation (Fred and Jain, "Combining multiple clusterings using evidence
    accumulation", 2005). Nodes that are never separated form a group, and only the largest groups
    are linked. Any other goes where most of its cluster in the best partition went. Where the
    clusters are too many for that, the best partition stands alone.
    """
    best = partitions[int(votes.argmax())]
    clusters = int(best.max()) + 1
    if 2 * clusters > LINKED_GROUPS:
        return best
    groups = best.astype(np.int64)
    for labels in partitions:
        _, members, groups = np.unique(groups * clusters + labels, True, True)
    sizes, first = np.bincount(groups, counts), best[members]
    # The largest group of each of the best partition's clusters is linked, however small.
    order = np.argsort(-sizes, kind="stable")
    leaders = order[np.unique(first[order], return_index=True)[1]]
    linked = np.concatenate([leaders, order[~np.isin(order, leaders)]])[:LINKED_GROUPS]
    choices = np.array([labels[members[linked]] for labels in partitions]).T
    merged = agglomerate(_coassociation(choices, votes, sizes[linked], clusters), clusters, floor)
    shared = csr_array((sizes[linked], (first[linked], merged)), (clusters, clusters))
    of_group = shared.argmax(axis=1).astype(np.int32)[first]
    of_group[linked] = merged
    return np.asarray(of_group[groups])


def _coassociation(choices: Labels, votes: Floats, sizes: Floats, clusters: int) -> Graph:
    """Groups, joined by the pairs of their samples that share a cluster, over all partitions."""
    groups, voters = choices.shape
    columns = (choices + clusters * np.arange(voters)).ravel()
    weights = np.outer(sizes, np.sqrt(votes)).astype(np.float32).ravel()
    membership = csr_array((weights, columns, voters * np.arange(groups + 1)))
    pairs = membership @ membership.T
    indptr, indices = pairs.indptr.astype(np.int64), pairs.indices.astype(np.int32, copy=False)
    return Graph(indptr, indices, pairs.data, sizes)
