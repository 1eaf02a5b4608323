"""What users would run instead of mkcf, on a symmetric neighbour graph."""

import random

import numpy as np
from scipy.sparse import csr_array, triu


def neighbor_graph(neighbors):
    """Unit weights between each sample and its listed neighbours, averaged over both directions."""
    samples, width = neighbors.shape
    starts = np.arange(0, neighbors.size + 1, width, dtype=np.int32)
    ends = neighbors.ravel().astype(np.int32)
    directed = csr_array((np.ones(neighbors.size), ends, starts), (samples, samples))
    return (directed + directed.T) / 2


def leiden(graph, clusters, seed=0):
    """igraph's Leiden, with the resolution bisected until it gives `clusters`, or comes nearest."""
    import igraph

    edges = triu(graph, k=1).tocoo()
    network = igraph.Graph(graph.shape[0], np.column_stack([edges.row, edges.col]))
    weights, low, high, best = edges.data.tolist(), 1e-3, 1e3, None
    for _ in range(20):
        random.seed(seed)
        resolution = (low * high) ** 0.5
        found = network.community_leiden("modularity", weights, resolution, n_iterations=2)
        if best is None or abs(len(found) - clusters) < abs(len(best) - clusters):
            best = found
        if len(found) == clusters:
            break
        low, high = (resolution, high) if len(found) < clusters else (low, resolution)
    return np.array(best.membership)


def spectral(graph, clusters, seed=0):
    """scikit-learn's spectral clustering, with its multigrid solver."""
    from sklearn.cluster import spectral_clustering

    return spectral_clustering(graph, n_clusters=clusters, eigen_solver="amg", random_state=seed)
