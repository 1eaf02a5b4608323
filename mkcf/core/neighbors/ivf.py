"""Cells for the approximate search: which samples are worth comparing.

Every sample lives in the cell of its nearest centre, and visits each cell whose centre is at most
`reach` farther from it, in squared distance. Two samples meet if either visits the other's cell.
Where two cells would visit each other so much that many pairs met twice, they are linked: all of
one visit the other, and none come back.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mkcf.core.blocks import squared_lengths
from mkcf.core.kmeans import kmeans, lloyd, nearest_center
from mkcf.core.parallel import Pool
from mkcf.types import Indices, Mask, Singles

BLOCK_ROWS, BLOCK_ENTRIES = 512, 2**18
# Of two cells' members, the shares that visit the other, added up. At 1, a link costs as much as
# the visits that it replaces. It also misses no pair, so it pays a little sooner.
LINKED_SHARE = 0.8


def cell_count(samples: int) -> int:
    """Near sqrt(n), where comparing with the centres costs what comparing within cells does."""
    return math.ceil(1.2 * math.sqrt(samples))


def block_rows(cells: int) -> int:
    """How many points each block of `visitors` holds: whole bytes of its bits."""
    return 8 * max(1, min(BLOCK_ROWS, BLOCK_ENTRIES // cells) // 8)


def place_centers(sample: Singles, cells: int, rng: np.random.Generator, pool: Pool) -> Singles:
    """Rough k-means centres, ordered so that neighbouring cells tend to be stored together."""
    centers = lloyd(sample, sample[rng.choice(len(sample), cells, replace=False)], 5, pool)
    regions = kmeans(centers, math.isqrt(cells), rng, restarts=1)
    return np.asarray(centers[np.argsort(regions, kind="stable")], np.float32)


def margins(points: Singles, centers: Singles) -> Singles:
    """(points, cells): how much farther each centre is than the nearest."""
    distances = (-2 * points) @ centers.T
    distances += squared_lengths(centers)
    distances -= distances.min(axis=1, keepdims=True)
    return np.asarray(distances)


def link_cells(sample: Singles, centers: Singles, reach: float) -> Mask:
    """(cells, cells): whether all of one cell visit the other, judged by a sample of the points."""
    cells = len(centers)
    homes = nearest_center(sample, centers)[0]
    shares = np.zeros((cells, cells), np.uint8)  # in hundredths
    for cell in np.unique(homes):
        members = np.flatnonzero(homes == cell)[: block_rows(cells)]
        shares[cell] = 100 * (margins(sample[members], centers) <= reach).mean(axis=0)
    linked = np.triu(shares + shares.T >= 100 * LINKED_SHARE, 1)
    # Every other link is turned around, which spreads the work evenly.
    turned = np.zeros_like(linked)
    turned[::2, ::2], turned[1::2, 1::2] = linked[::2, ::2], linked[1::2, 1::2]
    return np.asarray(linked & ~turned | turned.T)


class Cells(NamedTuple):
    centers: Singles
    sizes: NDArray[np.int64]
    reach: float
    links: Mask

    def visitors(self, blocks: Iterable[tuple[Singles, Indices]], width: int) -> NDArray[np.uint8]:
        """For each cell, which points visit it, as packed bits. Each block comes with its homes.

        A point goes beyond `reach` where it would otherwise not meet `width` others.
        """
        packed = []
        for points, homes in blocks:
            margin = margins(points, self.centers)
            visits = margin <= self.reach
            for row in np.flatnonzero(~(visits & (self.sizes > width)).any(axis=1)):
                order = np.argsort(margin[row], kind="stable")
                enough = 1 + np.searchsorted(np.cumsum(self.sizes[order]), width + 1)
                visits[row, order[:enough]] = True
            distinct, places = np.unique(homes, return_inverse=True)
            visits |= self.links[homes]
            visits &= np.ascontiguousarray(~self.links[:, distinct].T)[places]
            packed.append(np.packbits(visits.T.copy(), axis=1))  # It is slow along the other axis.
        return np.hstack(packed)
