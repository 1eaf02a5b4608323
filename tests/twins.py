"""The equations as the SMKCF paper writes them, on dense matrices."""

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree


def pair_hashes(samples):
    """MurmurHash3's finalizer, of (2i + 1)(2j + 1)."""
    odd = 2 * np.arange(samples, dtype=np.uint32) + 1
    bits = np.outer(odd, odd)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def neighbors(scores, width):
    """Each row's highest scores, other than its own. Ties go to the pair with the higher hash."""
    scores = np.array(scores, np.float64)
    np.fill_diagonal(scores, -np.inf)
    return np.lexsort((~pair_hashes(len(scores)), -scores))[:, :width]


def forest_scores(scores):
    """The scores in a best spanning forest, falling. NaN and -inf are no edge."""
    scores = np.fmax(scores, scores.T)
    is_edge = np.isfinite(scores) & ~np.eye(len(scores), dtype=bool)
    levels, ranks = np.unique(-scores[is_edge], return_inverse=True)
    weights = np.zeros(scores.shape)
    weights[is_edge] = 1 + ranks
    return -levels[np.sort(minimum_spanning_tree(weights).data).astype(int) - 1]


def sparse_kernel(kappa, chosen):
    """Eq. 1-3."""
    rows = np.arange(len(kappa))[:, None]
    S = np.zeros(kappa.shape)
    S[rows, chosen] = np.maximum(kappa[rows, chosen], 0)
    S /= np.where(S.any(axis=1), S.sum(axis=1), 1)[:, None]
    A = (S + S.T) / 2
    degree = np.where(A.any(axis=1), A.sum(axis=1), 1)
    return (np.eye(len(A)) + A / np.sqrt(np.outer(degree, degree))) / 2


def twelve_kernels(X, width):
    products = X @ X.T
    distances = ((X[:, None] - X[None]) ** 2).sum(axis=2)
    dense = [products, (1 + products) ** 2, (1 + products) ** 4, products**2, products**4]
    kernels = [sparse_kernel(kappa, neighbors(products, width)) for kappa in dense]
    for t in 2.0 ** np.arange(-3, 4):
        kappa = np.exp(-distances / (2 * t * distances.mean()))
        kernels.append(sparse_kernel(kappa, neighbors(-distances, width)))
    return kernels


def smkcf_step(kernels, U, weights=None):
    """The objective at U, the H_r, and the next U. With `weights`, a projected gradient step."""
    H = []
    for K in kernels:
        P, _, Qt = np.linalg.svd(K @ U, full_matrices=False)  # Eq. 8-9
        H.append(P @ Qt)  # Eq. 10
    xi = np.array(  # Eq. 11
        [
            K.diagonal().sum() - 2 * np.vdot(U, K @ H_r) + np.vdot(U, K @ U)
            for K, H_r in zip(kernels, H, strict=True)
        ]
    )
    w = np.sqrt(xi).sum() / np.sqrt(xi) if weights is None else weights  # 1 / mu, by Eq. 13
    AU = sum(w_r * (K @ U) for w_r, K in zip(w, kernels, strict=True))
    B = -sum(w_r * (K @ H_r) for w_r, K, H_r in zip(w, kernels, H, strict=True))  # Eq. 15
    if weights is not None:
        return w @ xi, H, np.maximum(U - B - AU, 0)
    return w @ xi, H, U * (-B + np.abs(B)) / np.maximum(2 * AU, 1e-300)  # Eq. 17
