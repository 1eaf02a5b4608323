"""Sparse Multiple Kernel Concept Factorization with Adaptive Orthogonal Factors, Algorithm 1.

This is the method as published, with a dense U. There are n samples, c concepts and m kernels.
Memory is four n x c matrices, whatever m is: each H_r is added to B as soon as it is known.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mkcf.core.kernels import SparseKernel, multiply_rows
from mkcf.core.kmeans import kmeans
from mkcf.core.parallel import Pool
from mkcf.spans import length, spans
from mkcf.types import Floats, Labels

BLOCK_ENTRIES = 2**16


@dataclass(frozen=True)
class Iterate:
    """U, with the H_r and the weights that are best for it."""

    U: Floats  # (n, c); the next step overwrites it
    objective: float  # Eq. 5
    gain: float  # how far the objective lies below its value at U = 0: all that varies
    influence: Floats  # (m,) each kernel's share of A and B


def solver_memory(samples: int, clusters: int, threads: int) -> int:
    """Peak bytes, U included."""
    factors = 4 * samples * clusters  # U, E, AU and B
    eigenproblem, labels = 6 * clusters**2, 4 * samples
    blocks, block_grams = 3 * max(BLOCK_ENTRIES, 256 * clusters), 2 * clusters**2
    return 8 * (factors + eigenproblem + labels + threads * (blocks + block_grams))


def spectral_start(
    kernels: Sequence[SparseKernel], clusters: int, rng: np.random.Generator, pool: Pool
) -> Labels:
    """The labels that the paper's results start from: k-means on a power-iterated embedding."""
    samples = len(kernels[0].degree)
    blocks = spans(samples, max(256, BLOCK_ENTRIES // clusters))
    embedding = rng.standard_normal((samples, clusters))
    for _ in range(2 * math.ceil(math.log2(samples))):
        # The sum of the kernels without its diagonal, scaled so that its powers stay in range.
        image = embedding * (-len(kernels) / 2)
        for r in range(len(kernels)):
            _add_product(kernels[r], embedding, image, blocks, pool)
        embedding = np.multiply(image, 2 / len(kernels), out=image)
    # A thin SVD, through the small R of a QR so as to need no more n x c matrices.
    _, singular_values, directions = np.linalg.svd(np.linalg.qr(embedding, mode="r"))
    floor = 1e-14 * singular_values[0] or 1
    embedding = embedding @ (directions.T / np.maximum(singular_values, floor))
    norms = np.linalg.norm(embedding, axis=1, keepdims=True)
    embedding /= np.where(norms > 0, norms, 1)
    return kmeans(embedding, clusters, rng)


def _add_product(
    kernel: SparseKernel, dense: Floats, total: Floats, blocks: list[slice], pool: Pool
) -> None:
    def block(rows: slice) -> None:
        total[rows] += multiply_rows(kernel, dense, rows, np.empty_like(total[rows]))

    pool.run(block, blocks)


def iterate(
    kernels: Sequence[SparseKernel], U: Floats, weights: Floats | None, pool: Pool
) -> Iterator[Iterate]:
    """The start, then one iterate per step, without end. U is updated in place.

    Fixed `weights`, which sum to 1, take the place of the 1 / mu that Eq. 13 would learn.
    """
    samples = len(U)
    blocks = spans(samples, max(256, BLOCK_ENTRIES // U.shape[1]))
    trace = samples / 2  # of every kernel
    E, AU, minus_B = np.empty((3, *U.shape))

    def project(kernel: SparseKernel) -> tuple[Floats, float]:
        """Eq. 8: E = K U. Returns E'E, (c, c), and tr(U'KU)."""

        def block(rows: slice) -> tuple[Floats, float]:
            product = multiply_rows(kernel, U, rows, E[rows])
            return product.T @ product, float(np.vdot(U[rows], product))

        gram, quadratic = np.zeros((U.shape[1], U.shape[1])), 0.0
        for block_gram, block_quadratic in pool.map(block, blocks):
            gram += block_gram
            quadratic += block_quadratic
        return gram, quadratic

    def accumulate(kernel: SparseKernel, whitening: Floats, weight: float) -> None:
        """Eq. 15: add this kernel's terms to AU and -B, with H = E whitening."""

        def block(rows: slice) -> None:
            KE = multiply_rows(kernel, E, rows, np.empty((length(rows), U.shape[1])))
            minus_B[rows] += KE @ (weight * whitening)
            AU[rows] += np.multiply(E[rows], weight, out=KE)

        pool.run(block, blocks)

    def step(rows: slice) -> None:
        """Eq. 17, in which A has no negative entry."""
        U[rows] *= np.maximum(minus_B[rows], 0) / np.where(AU[rows] > 0, AU[rows], np.inf)

    while True:
        AU.fill(0)
        minus_B.fill(0)
        gains = np.zeros(len(kernels))
        for r in range(len(kernels)):
            if weights is None or weights[r] > 0:
                kernel = kernels[r]
                gram, quadratic = project(kernel)
                whitening, singular_values = polar(gram)
                gains[r] = 2 * singular_values.sum() - quadratic
                # Eq. 13, less a factor that all kernels share and that cancels in Eq. 17.
                weight = _roots(trace - gains[r]) ** -1 if weights is None else weights[r]
                accumulate(kernel, whitening, float(weight))
                del kernel
        yield measure(U, trace, gains, weights)
        pool.run(step, blocks)


def polar(gram: Floats) -> tuple[Floats, Floats]:
    """Eq. 9-10 from E'E: the (c, c) matrix W with H = E W, and E's singular values."""
    squares, vectors = np.linalg.eigh(gram)
    kept = squares > 1e-14 * squares[-1]  # a concept that has died adds nothing
    singular_values, vectors = np.sqrt(squares[kept]), vectors[:, kept]
    return (vectors / singular_values) @ vectors.T, singular_values


def measure(U: Floats, trace: float, gains: Floats, weights: Floats | None) -> Iterate:
    """The objective, given each kernel's trace and how far U brings its loss below that."""
    losses = trace - gains  # xi_r of Eq. 11
    if weights is not None:
        return Iterate(U, float(weights @ losses), float(weights @ gains), weights)
    # With the mu of Eq. 13, Eq. 5 is (sum of sqrt xi_r)^2.
    roots, root_at_zero = _roots(losses), math.sqrt(trace)
    gain = (gains / (root_at_zero + roots)).sum() * (root_at_zero + roots).sum()
    return Iterate(U, float(roots.sum() ** 2), float(gain), (1 / roots) / (1 / roots).sum())


def _roots(losses: Floats) -> Floats:
    return np.sqrt(np.maximum(losses, 1e-12))  # a loss is 0 when every sample is a concept
