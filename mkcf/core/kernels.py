"""Sparse kernels from weighted neighbour lists: Eq. 1-3 of the SMKCF paper."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class SparseKernel(NamedTuple):
    """K = (I + D^-1/2 A D^-1/2) / 2 as symmetric CSR, with sorted indices and its diagonal.

    It may hold stored zeros. Off the diagonal, A_ij = 2 K_ij sqrt(degree_i degree_j).
    """

    indptr: NDArray[np.int64]
    indices: NDArray[np.int32]
    data: NDArray[np.float32]
    degree: NDArray[np.float32]
