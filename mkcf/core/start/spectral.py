"""The start of the SMKCF paper's experiments."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mkcf.core.kernels import SparseKernel, multiply_rows
from mkcf.core.kmeans import kmeans
from mkcf.core.parallel import Pool
from mkcf.spans import spans
from mkcf.types import Floats

BLOCK_ENTRIES = 2**16


def spectral_start(
    kernels: Sequence[SparseKernel], clusters: int, rng: np.random.Generator, pool: Pool
) -> NDArray[np.int32]:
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
