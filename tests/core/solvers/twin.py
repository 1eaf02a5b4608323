"""SMKCF's iteration as its paper writes it, on dense matrices."""

import numpy as np


def orthogonal_factor(K, U):
    """Eq. 8-10."""
    P, _, Qt = np.linalg.svd(K @ U, full_matrices=False)
    return P @ Qt


def terms(kernels, U, weights):
    """The objective (Eq. 5), AU and B (Eq. 15). Without `weights`, those of Eq. 13 are used."""
    H = [orthogonal_factor(K, U) for K in kernels]
    xi = np.array(  # Eq. 11
        [
            K.diagonal().sum() - 2 * np.vdot(U, K @ H_r) + np.vdot(U, K @ U)
            for K, H_r in zip(kernels, H, strict=True)
        ]
    )
    w = np.sqrt(xi).sum() / np.sqrt(xi) if weights is None else weights  # 1 / mu
    AU = sum(w_r * (K @ U) for w_r, K in zip(w, kernels, strict=True))
    B = -sum(w_r * (K @ H_r) for w_r, K, H_r in zip(w, kernels, H, strict=True))
    return w @ xi, AU, B


def published_step(kernels, U, weights=None):
    """The objective at U, and the next U by Eq. 17."""
    objective, AU, B = terms(kernels, U, weights)
    return objective, U * (-B + np.abs(B)) / np.maximum(2 * AU, 1e-300)


def confined_step(K, U, allowed):
    """The objective at U, and the next U by a gradient step. U and H keep to `allowed`."""
    P, _, Qt = np.linalg.svd(K @ U * allowed, full_matrices=False)
    H = P @ Qt
    objective = K.trace() - 2 * np.vdot(U, K @ H) + np.vdot(U, K @ U)
    return objective, np.maximum(U - K @ U + K @ H, 0) * allowed
