"""The first- and higher-order graph of Eq. 11-17, as an operator: its powers are never formed."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.core.blocks import SparseRows
from mkcf.core.jit import compiled
from mkcf.core.parallel import Pool
from mkcf.spans import spans
from mkcf.types import Floats

ROWS_PER_TASK = 8192


def neighbor_graph(neighbors: NDArray[np.int32]) -> csr_array:
    """Eq. 11: an edge of weight 1 wherever either sample lists the other. -1 lists no one."""
    listed = neighbors >= 0
    indptr = np.concatenate([[0], np.cumsum(listed.sum(axis=1))])
    samples, edges = len(neighbors), indptr[-1]
    indptr = indptr.astype(np.int32 if 2 * edges < 2**31 else np.int64)
    directed = csr_array((np.ones(edges, np.float32), neighbors[listed], indptr), (samples,) * 2)
    directed.sort_indices()
    return directed.maximum(directed.T)


class Laplacian:
    """L = w1 L1 + w2 L2 (Eq. 17), split as L+ - L-: its diagonal, and the rest negated.

    The attachment score of an edge is deg_i deg_j, so Eq. 14 is P = W1 diag(deg) / max score.
    W2 is the mean of P, ... P^d (Eq. 15, 16) and their transposes: Eq. 29 needs a symmetric L.
    """

    def __init__(
        self, graph: csr_array, w1: float, w2: float, walk_length: int, pool: Pool
    ) -> None:
        """`graph` is W1: symmetric, with no diagonal."""
        self._edges = SparseRows.of(graph, np.float32)
        self._pool, self._w1 = pool, w1
        self._walk_length, self._walk_weight = (walk_length if w2 else 0), w2 / (2 * walk_length)
        self._ones = np.ones(graph.shape[0])
        degree = np.zeros((graph.shape[0], 1))
        self._add_product(self._ones, self._ones, self._ones[:, None], degree)
        self._attraction = degree[:, 0] / (_top_score(self._edges, degree[:, 0]) or 1)
        self._loops = np.zeros(len(degree))
        if self._walk_length > 1:
            self._loops = 2 * self._walk_weight * self._returns()
        self.plus: Floats = self.minus(self._ones[:, None])[:, 0]

    def minus(self, v: Floats) -> Floats:
        """L- V."""
        ones, attraction = self._ones, self._attraction
        product = v * -self._loops[:, None]
        if self._w1:
            self._add_product(self._w1 * ones, ones, v, product)
        for left, right in ((ones, attraction), (attraction, ones)) if self._walk_length else ():
            walked = v  # Horner's rule: P (V + P (V + ...))
            for _ in range(self._walk_length - 1):
                walked = self._add_product(left, right, walked, v.copy())
            self._add_product(self._walk_weight * left, right, walked, product)
        return np.maximum(product, 0, out=product)  # removing the loops can round below zero

    def _add_product(self, left: Floats, right: Floats, v: Floats, out: Floats) -> Floats:
        """out += diag(left) W1 diag(right) V."""
        self._pool.run(
            lambda rows: _add_product(self._edges, left, right, v, out, rows.start, rows.stop),
            spans(len(v), ROWS_PER_TASK),
        )
        return out

    def _returns(self) -> Floats:
        """The diagonal of P + ... + P^d, which the symmetric matrix similar to P shares."""
        samples = len(self._ones)
        returns = np.zeros(samples)
        scratch = np.zeros((2, samples)), np.zeros((2, samples), np.int32)
        _returns(self._edges, np.sqrt(self._attraction), self._walk_length, *scratch, returns)
        return returns


def _top_score(edges: SparseRows, degree: Floats) -> float:
    """The largest deg_i deg_j over the edges."""
    (indptr, indices, _), top = edges, 0.0
    for rows in spans(len(degree), ROWS_PER_TASK):
        bounds = indptr[rows.start : rows.stop + 1]
        scores = np.repeat(degree[rows], np.diff(bounds)) * degree[indices[bounds[0] : bounds[-1]]]
        top = scores.max(initial=top)
    return top


@compiled
def _add_product(
    edges: SparseRows, left: Floats, right: Floats, v: Floats, out: Floats, first: int, last: int
) -> None:
    indptr, indices, data = edges
    for row in range(first, last):
        for edge in range(indptr[row], indptr[row + 1]):
            other = indices[edge]
            weight = left[row] * data[edge] * right[other]
            for concept in range(v.shape[1]):
                out[row, concept] += weight * v[other, concept]


@compiled
def _returns(
    edges: SparseRows,
    root: Floats,
    walk_length: int,
    mass: Floats,
    reached: NDArray[np.int32],
    returns: Floats,
) -> None:
    """With y_a = B^a e_i, B^(a+b) has y_a . y_b on its diagonal: half of each walk is enough."""
    indptr, indices, data = edges
    for sample in range(len(returns)):
        here, count = 0, 1
        mass[0, sample], reached[0, 0] = 1, sample
        for steps in range(1, walk_length + 1, 2):
            there, found = 1 - here, 0
            for place in range(count):
                node = reached[here, place]
                for edge in range(indptr[node], indptr[node + 1]):
                    other = indices[edge]
                    moved = mass[here, node] * root[node] * data[edge] * root[other]
                    if moved > 0 and mass[there, other] == 0:
                        reached[there, found] = other
                        found += 1
                    mass[there, other] += moved
            for place in range(found):
                node = reached[there, place]
                returns[sample] += mass[here, node] * mass[there, node]
                if steps < walk_length:
                    returns[sample] += mass[there, node] ** 2
            for place in range(count):
                mass[here, reached[here, place]] = 0
            here, count = there, found
        for place in range(count):
            mass[here, reached[here, place]] = 0
