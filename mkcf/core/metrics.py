"""How well clusters agree with true classes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array, csr_array, eye_array, hstack


def scores(labels: ArrayLike, truth: ArrayLike) -> dict[str, float]:
    """ACC, NMI over the mean and over the larger entropy, ARI and purity."""
    counts = contingency(labels, truth)
    samples = counts.sum()
    clusters, classes = counts.sum(axis=1), counts.sum(axis=0)
    entropies = _entropy(clusters), _entropy(classes)
    information = max(0.0, sum(entropies) - _entropy(counts.data))
    return {
        "acc": float(_best_matching(counts) / samples),
        "nmi": min(1.0, 2 * information / sum(entropies)) if any(entropies) else 1.0,
        "nmi_max": min(1.0, information / max(entropies)) if any(entropies) else 1.0,
        "ari": adjusted_rand_index(counts),
        "purity": float(counts.max(axis=1).sum() / samples),
    }


def contingency(labels: ArrayLike, truth: ArrayLike) -> csr_array:
    """(clusters, classes): how many samples each pair has, in the sorted order of their values."""
    rows, columns = (np.unique(values, return_inverse=True)[1] for values in (labels, truth))
    return coo_array((np.ones(len(rows), np.int64), (rows, columns))).tocsr()


def adjusted_rand_index(counts: csr_array) -> float:
    both, first, second, total = (
        int((sizes * (sizes - 1) // 2).sum())
        for sizes in (counts.data, counts.sum(axis=1), counts.sum(axis=0), counts.sum()[None])
    )
    most = total * (first + second) - 2 * first * second
    return 2 * (total * both - first * second) / most if most else 1.0


def _entropy(sizes: NDArray[Any]) -> float:
    shares = sizes / sizes.sum()
    return float(-(shares * np.log(shares)).sum())


def _best_matching(counts: csr_array) -> float:
    """The most samples that a one-to-one pairing of clusters with classes gets right."""
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    # Each cluster may also stay unpaired, and every choice is worth one more than it gets right.
    worth = csr_array((counts.data + 1.0, counts.indices, counts.indptr), counts.shape)
    worth = hstack([worth, eye_array(counts.shape[0])], format="csr")
    worth.indices, worth.indptr = worth.indices.astype(np.int32), worth.indptr.astype(np.int32)
    rows, columns = min_weight_full_bipartite_matching(worth, maximize=True)
    return float(worth[rows, columns].sum() - len(rows))
