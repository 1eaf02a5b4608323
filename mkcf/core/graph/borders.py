"""Whether a split of the tree follows a real border, or only cuts one cloud in two.

Slide a cut from the far end of one side to the far end of the other. In one cloud, whether round,
long or bent, the weight that it crosses rises and then falls. At a real border there is a valley.
Every graph here has the tree's places as its nodes.
"""

from functools import reduce

import numpy as np

from mkcf.core.graph.edges import Edges, Graph
from mkcf.core.graph.tree import Tree
from mkcf.core.jit import compiled
from mkcf.types import Floats, Labels, Mask

GROUPS = 128  # of samples on each side, at most. The cut slides over whole groups.
STOPS = 32  # where the valley's floor is looked for, evenly along the way


def valley_depth(tree: Tree, graph: Graph, split: int, share: float = 1) -> float:
    """How far the floor of a split's valley lies below this share of its lower rim.

    It is a difference of roots, whose noise is the same at any weight.
    """
    branch, groups = tree.branch(split), _groups(tree, split)
    count = int(groups[-1]) + 1
    sums = graph.map(lambda edges: _between(edges, groups, branch.start, count), branch)
    affinity, closeness = reduce(np.add, sums) / graph.degree[branch].mean()
    position = _positions(affinity, np.arange(count) >= groups[tree.left[split]])
    order = np.argsort(position)
    position = position[order]
    # The closeness shows the valley, since it follows the density. The affinity counts samples.
    height = _crossed(closeness[np.ix_(order, order)])
    weight = _crossed(affinity[np.ix_(order, order)])

    # A single cut may be lucky, so the floor is the mean height over an eighth of the way.
    stops = np.linspace(position[0], position[-1], STOPS + 1)
    area = np.interp(stops, position, np.append(0, np.cumsum(height * np.diff(position))))
    reach = STOPS // 16
    depth = 0.0
    for stop in range(reach, STOPS + 1 - reach):
        passed = int(np.searchsorted(position, stops[stop]))
        if not 3 <= passed <= count - 3:
            continue
        floor = (area[stop + reach] - area[stop - reach]) / (stops[2 * reach] - stops[0])
        sides = slice(passed - 1), slice(passed, None)
        # One close pair can raise a rim, so the side with fewer samples says how sure that is.
        rim, rim_weight = np.min([_rim(height[side], weight[side]) for side in sides], axis=0)
        if 0 <= floor < rim:
            depth = max(depth, np.sqrt(rim_weight) * (np.sqrt(share) - np.sqrt(floor / rim)))
    return float(depth)


def _groups(tree: Tree, split: int) -> Labels:
    """The group of each place that a split divides. Each side's most even splits make them."""
    branch, border = tree.branch(split), int(tree.borders[split])
    starts = np.zeros(branch.stop - branch.start, np.int32)
    starts[border - branch.start] = 1
    for first, last in ((branch.start, border), (border, branch.stop)):
        below = np.flatnonzero((tree.borders > first) & (tree.borders < last))
        chosen = below[np.argsort(-tree.smaller[below], kind="stable")[: GROUPS - 1]]
        starts[tree.borders[chosen] - branch.start] = 1
    return np.cumsum(starts, dtype=np.int32)


@compiled
def _between(edges: Edges, groups: Labels, top: int, count: int) -> Floats:
    """(2, count, count): the affinity and the closeness between groups that start at row `top`."""
    sums = np.zeros((2, count, count))
    for edge in edges:
        row, column = edge.row - top, edge.column - top
        if 0 <= row < len(groups) and 0 <= column < len(groups):
            sums[0, groups[row], groups[column]] += edge.affinity
            sums[1, groups[row], groups[column]] += edge.closeness
    return sums


def _positions(affinity: Floats, is_right: Mask) -> Floats:
    """A smooth coordinate along the way: the voltage when a current flows from side to side."""
    volume = affinity.sum(axis=1) + 1e-9
    laplacian = np.diag(volume * (1 + 1e-9)) - affinity  # the excess makes it invertible
    current = volume * (is_right - np.average(is_right, weights=volume))
    return np.linalg.solve(laplacian, current).astype(np.float64)


def _crossed(weights: Floats) -> Floats:
    """The weight between the first groups and the rest, after each group but the last."""
    change = np.triu(weights, 1).sum(axis=1) - np.tril(weights, -1).sum(axis=1)
    return np.asarray(np.maximum(np.cumsum(change)[:-1], 0))


def _rim(height: Floats, weight: Floats) -> tuple[float, float]:
    """The greatest mean height over a quarter of one side's cuts, and their mean weight."""
    width = max(1, len(height) // 4)
    means = np.convolve(height, np.full(width, 1 / width), "valid")
    start = means.argmax()
    return float(means[start]), float(weight[start : start + width].mean())
