"""Where the factors start, and how labels are read from where they end."""

import numpy as np

from mkcf.core.blocks import ratio, squared_lengths
from mkcf.core.graph.cuts import keep_clusters
from mkcf.core.kmeans import kmeans
from mkcf.core.solvers.factors import assign
from mkcf.core.solvers.nmf.matrix import BlockMatrix, transposed_product
from mkcf.types import Floats, Labels

# A sample's coefficient for the other concepts at the start, since a zero could never grow.
FLOOR = 0.01


def random_start(x: BlockMatrix, concepts: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """U and V, uniform on [0, 1)."""
    return rng.random((x.features, concepts)), rng.random((x.samples, concepts))


def start_from_labels(x: BlockMatrix, labels: Labels, concepts: int) -> tuple[Floats, Floats]:
    """Each cluster's mean direction as U, and its members as V. Suits rows of about unit length."""
    v = np.full((len(labels), concepts), FLOOR)
    v[np.arange(len(labels)), labels] += labels >= 0
    shared = FLOOR * (1 - 1 / concepts)  # so that all other clusters weigh FLOOR together
    (sums,) = x.totals(lambda rows, block: [transposed_product(block, v[rows] - shared)])
    return unit_rows(sums.T).T, v


def labels_by_largest(v: Floats, previous: Labels, zones: Labels, least: int) -> Labels:
    """Each sample's largest coefficient, if that concept is in the zone of its previous one."""
    labels = assign(v, previous)
    may_move = (previous >= 0) & (zones[labels] == zones[previous])
    return keep_clusters(np.where(may_move, labels, previous), previous, least)


def labels_by_kmeans(v: Floats, rng: np.random.Generator) -> Labels:
    """k-means on V's unit rows, since from a random start clusters may share their concepts.

    Each cluster then takes the number of the concept in which it stands out most, among those left.
    """
    directions, concepts = unit_rows(v), v.shape[1]
    labels = kmeans(directions, concepts, rng)
    sums = np.stack([np.bincount(labels, column) for column in directions.T], axis=1)
    weight = ratio(sums, sums.sum(axis=0) * np.bincount(labels)[:, None])
    numbers = np.empty(concepts, np.int32)
    for _ in range(concepts):
        cluster, concept = divmod(weight.argmax(), concepts)
        numbers[cluster] = concept
        weight[cluster] = weight[:, concept] = -1
    return numbers[labels]


def unit_rows(array: Floats) -> Floats:
    return ratio(array, np.sqrt(squared_lengths(array))[:, None])
