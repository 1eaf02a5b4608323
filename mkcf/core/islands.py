"""Bridges between the parts of a graph that no edge joins, from where their samples lie."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.core.graph import Floats, Graph, Labels, add_edges
from mkcf.core.linkage import SMALL, components
from mkcf.spans import spans

DIMENSIONS = 64  # of the pieces' centres
BRIDGES = 10  # from each island
# A small island counts as one more sample, with a sample's edges. A large one may be a cluster,
# so its bridges are too faint to matter until the real edges have run out.
FAINT = 1e-6


class Bridges(NamedTuple):
    """Edges between samples, as `graph.add_edges` takes them."""

    ends: NDArray[np.int64]
    weights: Floats


def describe(coarse: Graph, pieces: Labels, clusters: int, located: bool) -> tuple[str, ...]:
    """What a user should know about the components of a graph, given with its samples' pieces."""
    parts = components(coarse)
    sizes, small = np.bincount(parts[pieces]), _is_small(coarse, parts, clusters)
    if len(sizes) == 1:
        return ()
    note = f"The neighbour graph has {len(sizes)} separate parts"
    if small.any():
        note += f", {small.sum()} of them too small to be clusters ({sizes[small].sum()} samples)"
    if not small.any() and len(sizes) <= clusters:
        return (f"{note}.",)
    if located:
        return (f"{note}. Parts were joined to those nearest in the features.",)
    return (f"{note}. With no features to go by, parts were joined arbitrarily.",)


def find_bridges(
    coarse: Graph,
    pieces: Labels,
    clusters: int,
    locate: Callable[[Labels], NDArray[np.float32]],
    rng: np.random.Generator,
) -> Bridges | None:
    """Link islands to their nearest pieces until none is small and at most `clusters` remain.

    `coarse` has a node for each of `pieces`, and `locate` gives the centres of groups of samples.
    """
    sizes, members = np.bincount(pieces), np.argsort(pieces, kind="stable")
    sample_volume = coarse.volume.sum() / len(pieces) or 1
    centers, found = None, []
    while True:
        parts = components(coarse)
        small = _is_small(coarse, parts, clusters)
        islands = np.flatnonzero(small | (len(small) > clusters))
        if len(small) == 1 or not len(islands):
            break
        centers = locate(pieces) if centers is None else centers
        ends, shares = _nearest_pieces(centers, sizes, parts, islands)
        strength = np.where(small[parts[ends[0]]], 1, FAINT)
        found.append(Bridges(ends, shares * strength * sample_volume))
        coarse = add_edges(coarse, *found[-1])
    if not found:
        return None
    ends = np.hstack([bridges.ends for bridges in found])
    # Landing on samples at random, the bridges outweigh no sample's own edges.
    samples = members[(np.cumsum(sizes) - sizes)[ends] + rng.integers(sizes[ends])]
    return Bridges(samples, np.concatenate([bridges.weights for bridges in found]))


def _is_small(graph: Graph, parts: Labels, clusters: int) -> NDArray[np.bool_]:
    return np.bincount(parts, graph.volume) <= SMALL * graph.volume.sum() / clusters


def _nearest_pieces(
    centers: NDArray[np.float32],
    sizes: NDArray[np.int64],
    parts: Labels,
    islands: NDArray[np.int64],
) -> Bridges:
    """From each island's largest piece to the nearest pieces outside it, with shares of 1."""
    order = np.lexsort((-sizes, parts))
    sources = order[np.searchsorted(parts[order], islands)]
    count = min(BRIDGES, len(centers) - 1)
    lengths = np.einsum("ij,ij->i", centers, centers)
    ends, shares = [], []
    for block in spans(len(sources), max(1, 2**18 // len(centers))):
        source = sources[block]
        squares = lengths[source, None] + lengths - 2 * centers[source] @ centers.T
        squares[parts[source, None] == parts] = np.inf
        nearest = np.argpartition(squares, count - 1, axis=1)[:, :count]
        squares = np.maximum(np.take_along_axis(squares, nearest, axis=1), 1e-12, dtype=np.float64)
        weights = (squares.min(axis=1, keepdims=True) / squares) ** 2
        rows, places = np.nonzero(weights > 1e-6)
        ends.append(np.array([source[rows], nearest[rows, places]]))
        shares.append((weights / weights.sum(axis=1, keepdims=True))[rows, places])
    return Bridges(np.hstack(ends), np.concatenate(shares))
