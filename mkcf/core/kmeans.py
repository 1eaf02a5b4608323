"""Lloyd's k-means from a greedy k-means++ start, in blocks of rows."""

import numpy as np
from scipy.sparse import csc_array

from mkcf.core.blocks import squared_lengths
from mkcf.core.parallel import Pool
from mkcf.spans import spans
from mkcf.types import Floats, Labels, Reals

BLOCK_ENTRIES = 2**18


def kmeans(points: Reals, clusters: int, rng: np.random.Generator, restarts: int = 10) -> Labels:
    """The labels of the restart with the least squared error. No cluster is empty."""
    tries = (lloyd(points, _spread_centers(points, clusters, rng), 100) for _ in range(restarts))
    labels, errors = min(
        (nearest_center(points, centers) for centers in tries), key=lambda fit: fit[1].sum()
    )
    return fill_empty_clusters(labels, clusters, errors)


def lloyd(points: Reals, centers: Reals, iterations: int, pool: Pool | None = None) -> Reals:
    """Move each centre to the mean of its points, until the squared error stops falling."""
    previous = np.inf
    for _ in range(iterations):
        labels, errors = nearest_center(points, centers, pool)
        ones, steps = np.ones(len(points), points.dtype), np.arange(len(points) + 1)
        sums = csc_array((ones, labels, steps), (len(centers), len(points))) @ points
        sizes = np.bincount(labels, minlength=len(centers))[:, None].astype(points.dtype)
        centers = np.divide(sums, sizes, out=centers.copy(), where=sizes > 0)
        if errors.sum() >= (1 - 1e-5) * previous:
            break
        previous = errors.sum()
    return centers


def nearest_center(
    points: Reals, centers: Reals, pool: Pool | None = None
) -> tuple[Labels, Floats]:
    """Each point's nearest centre, and its squared distance from it."""
    labels, errors = np.empty(len(points), np.int32), np.empty(len(points))
    half_norms = squared_lengths(centers) / 2

    def assign(rows: slice) -> None:
        closeness = points[rows] @ centers.T
        closeness -= half_norms
        labels[rows] = closeness.argmax(axis=1)
        best = np.take_along_axis(closeness, labels[rows, None], axis=1)[:, 0]
        errors[rows] = np.maximum(squared_lengths(points[rows]) - 2 * best, 0)

    (pool or Pool()).run(assign, spans(len(points), max(1, BLOCK_ENTRIES // len(centers))))
    return labels, errors


def fill_empty_clusters(labels: Labels, clusters: int, misfit: Reals) -> Labels:
    """Give each empty cluster the worst-fitting sample that another cluster can spare."""
    sizes = np.bincount(labels, minlength=clusters)
    empty = np.flatnonzero(sizes == 0).tolist()
    for sample in np.argsort(-misfit, kind="stable") if empty else ():
        if sizes[labels[sample]] > 1:
            sizes[labels[sample]] -= 1
            labels[sample] = empty.pop()
            if not empty:
                break
    return labels


def _spread_centers(points: Reals, clusters: int, rng: np.random.Generator) -> Reals:
    norms = squared_lengths(points)
    errors = np.full(len(points), np.inf)
    chosen: list[int] = []
    candidates = rng.integers(len(points), size=1)
    for _ in range(clusters):
        distances = norms[candidates, None] + norms - 2 * points[candidates] @ points.T
        outcomes = np.minimum(errors, np.maximum(distances, 0))
        best = outcomes.sum(axis=1).argmin()
        chosen.append(candidates[best])
        errors = outcomes[best]
        draws = rng.random(2 + int(np.log(clusters))) * errors.sum()
        candidates = np.minimum(np.searchsorted(np.cumsum(errors), draws), len(points) - 1)
    return points[chosen]
