"""Graphs from matrices, and back."""

import numpy as np
from scipy.sparse import coo_array, triu

from mkcf.core.graph.edges import Graph, Workspace, join, make_edges
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchFile
from mkcf.spans import spans


def graph_of(affinity, gain=1, room=2**30, threads=1):
    """`gain` is a number, or one for each edge above the diagonal."""
    upper = triu(coo_array(affinity), 1)
    edges = make_edges(upper.row, upper.col, upper.data, upper.data * gain)
    counts = np.bincount(edges["row"], minlength=upper.shape[0])
    workspace = Workspace(Pool(threads), threads, room, ScratchFile)
    return Graph(edges.__getitem__, spans(len(edges), 50_000), counts, workspace)


def matrix_of(graph, weight="affinity"):
    edges = join(graph.map(np.copy))
    return coo_array((edges[weight], (edges["row"], edges["column"])), (graph.nodes,) * 2).tocsr()


def random_affinity(nodes, degree, seed):
    rng = np.random.default_rng(seed)
    ends = rng.integers(nodes, size=(2, nodes * degree // 2))
    one_way = coo_array((rng.uniform(0.1, 1, ends.shape[1]), ends), (nodes, nodes))
    upper = triu(one_way + one_way.T, 1)
    return (upper + upper.T).tocsr()
