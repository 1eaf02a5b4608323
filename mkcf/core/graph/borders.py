"""Whether a split of the tree follows a real border, or only cuts one cloud in two.

Slide a cut from the far end of one side to the far end of the other. In one cloud, whether round,
long or bent, the weight that it crosses rises and then falls. At a real border there is a valley.
"""

from functools import reduce

import numpy as np

from mkcf.core.graph.edges import Edges, Graph
from mkcf.core.graph.tree import Tree
from mkcf.core.graph.tuning import CHANCE_DEPTHS
from mkcf.core.jit import compiled
from mkcf.types import Floats, Labels

GROUPS = 256  # the cut slides over so many groups of samples, at most


def evidence(tree: Tree, graph: Graph, split: int) -> float:
    """The depth of a split's valley, over what chance gives. Above 1 its border is real.

    The graph's nodes are the tree's places.
    """
    depth, crossing = valley(tree, graph, split)
    return depth / float(np.interp(crossing, [0.1, 0.25], CHANCE_DEPTHS))


def valley(tree: Tree, graph: Graph, split: int) -> tuple[float, float]:
    branch = tree.branch(split)
    groups = _groups(tree, split)
    count = int(groups[-1]) + 1
    sums = graph.map(lambda edges: _between(edges, groups, branch.start, count), branch)
    affinity, closeness = reduce(np.add, sums) / graph.degree[branch].mean()
    sizes = np.bincount(groups)
    is_right = np.arange(count) >= groups[tree.left[split]]
    position = _positions(affinity, is_right)
    order = np.argsort(position)
    position, passed = position[order], np.cumsum(sizes[order])[:-1]
    crossed, counted = (
        _crossed(weights[np.ix_(order, order)]) for weights in (closeness, affinity)
    )
    # The floor is the mean over an eighth of the way, since a single cut may be lucky.
    integral = np.append(0, np.cumsum(crossed * np.diff(position)))
    reach = (position[-1] - position[0]) / 16
    best = 0.0, 0.0
    for middle in np.linspace(position[0] + reach, position[-1] - reach, 29):
        floor = np.diff(np.interp([middle - reach, middle + reach], position, integral))[0]
        at = np.searchsorted(position, middle)
        if min(at - 1, count - 1 - at) < 2:
            continue
        sides = slice(at - 1), slice(at, None)
        rim, weight = min(_rim(crossed[side], counted[side]) for side in sides)
        depth = np.sqrt(weight) * (1 - np.sqrt(max(floor, 0) / (2 * reach) / rim))
        best = max(best, (float(depth), weight / min(passed[at - 1], sizes.sum() - passed[at - 1])))
    return best


def _groups(tree: Tree, split: int) -> Labels:
    """For each place of a branch, its group. They are made by the most even splits below it."""
    branch = tree.branch(split)
    below = np.flatnonzero((tree.borders > branch.start) & (tree.borders < branch.stop))
    smaller = np.minimum(tree.left[below], tree.right[below])
    chosen = np.append(below[np.argsort(-smaller, kind="stable")[: GROUPS - 2]], split)
    starts = np.zeros(branch.stop - branch.start, np.int32)
    starts[tree.borders[chosen] - branch.start] = 1
    return np.cumsum(starts, dtype=np.int32)


@compiled
def _between(edges: Edges, groups: Labels, top: int, count: int) -> Floats:
    """(2, count, count): the affinity and closeness between groups, which start at row `top`."""
    sums = np.zeros((2, count, count))
    for edge in edges:
        row, column = edge.row - top, edge.column - top
        if 0 <= row < len(groups) and 0 <= column < len(groups):
            sums[0, groups[row], groups[column]] += edge.affinity
            sums[1, groups[row], groups[column]] += edge.closeness
    return sums


def _positions(affinity: Floats, is_right: np.ndarray) -> Floats:
    """A smooth coordinate from one side to the other: the sides, diffused along the edges."""
    volume = affinity.sum(axis=1) + 1e-9
    laplacian = np.diag(volume * (1 + 1e-9)) - affinity
    position = is_right.astype(np.float64)
    for _ in range(STEPS):
        position -= np.average(position, weights=volume)
        position = np.linalg.solve(laplacian, volume * position)
    return position


STEPS = 1


def _crossed(weights: Floats) -> Floats:
    """The weight between the first groups and the rest, after each group but the last."""
    return np.cumsum(np.triu(weights, 1).sum(axis=1) - np.tril(weights, -1).sum(axis=1))[:-1]


def _rim(crossed: Floats, counted: Floats) -> tuple[float, float]:
    """The most that cuts cross over a quarter of one side, in closeness and in affinity."""
    window = np.ones(max(1, len(crossed) // 4))
    means = np.convolve(crossed, window / len(window), "valid")
    start = means.argmax()
    return max(float(means[start]), 1e-300), max(
        float(counted[start : start + len(window)].mean()), 0
    )
