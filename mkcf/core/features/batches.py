"""The arithmetic of `--batch`: each batch is moved onto the others, group by group.

Soft clusters, the *anchors*, are laid over all the batches, and within each anchor every batch is
shifted onto the mean of those near it. That is the idea of Korsunsky et al., "Fast, sensitive and
accurate integration of single-cell data with Harmony" (2019). It cannot join batches that lie
farther apart than their groups do, so a batch that shows the same pattern of groups as the others
is first moved as a whole. Neither step moves a batch that shares no group with another.
"""

from typing import NamedTuple

import numpy as np

from mkcf.core.jit import compiled, compiled_sum
from mkcf.core.kmeans import kmeans
from mkcf.types import Floats, Labels, Mask, Reals, Singles

SAMPLE_ROWS, SAMPLE_ENTRIES = 10_000, 2**20  # the most to fit to, unless batches are many
ROWS_PER_BATCH = 60  # the least that each batch gives to those points, if it has as many
ANCHORS, ROWS_PER_ANCHOR = 50, 30
SHIFT_ENTRIES = 2**18  # the most in all the shifts, unless one anchor takes more
ROUNDS = 15
# Two squared distances, as shares of the points' variance: the width of an anchor, and the
# distance beyond which two batches' parts of an anchor are different groups.
BANDWIDTH, REACH = 0.07, 0.5
CLOUD_REACH = 0.9  # the same for batches without groups, as a share of the variance within them
PATTERN_ROWS, PATTERN_CENTERS = 500, 12  # of one batch, when it is matched as a whole
PATTERN_GAIN = 0.1  # the share of its variance that a match must explain, beyond chance


class Correction(NamedTuple):
    """A point of batch b moves by the mean of `shifts[b]`, weighted toward its nearest anchors."""

    anchors: Singles  # (anchors, dimensions), among the corrected points
    shifts: Singles  # (batches, anchors, dimensions)
    bandwidth: float

    @classmethod
    def centering(cls, means: Reals, target: Reals) -> "Correction":
        """Each batch's mean is moved onto one target. Stores of version 2 knew no other way."""
        return cls(
            target[None].astype(np.float32), (target - means)[:, None].astype(np.float32), 1.0
        )

    def apply(self, points: Singles, batches: Labels) -> None:
        """Correct the points in place. One whose batch is -1 stays."""
        _move(points, batches, self.anchors, self.shifts, self.bandwidth)


def fitting_rows(batches: int, dimensions: int) -> int:
    """How many points `fit_correction` should be given."""
    return max(ROWS_PER_BATCH * batches, min(SAMPLE_ROWS, SAMPLE_ENTRIES // dimensions))


def correction_memory(batches: int, dimensions: int) -> int:
    """Bytes of a correction in so many dimensions, or fewer."""
    one_anchor = (batches + 1) * dimensions
    return 4 * max(one_anchor, min(ANCHORS * one_anchor, 2 * SHIFT_ENTRIES))


def fitting_memory(samples: int, batches: int, dimensions: int) -> int:
    """Peak bytes of `fit_correction` with its points, in so many dimensions or fewer."""
    rows = min(samples, max(ROWS_PER_BATCH * batches, SAMPLE_ROWS))
    entries = min(rows * dimensions, max(ROWS_PER_BATCH * batches * dimensions, SAMPLE_ENTRIES))
    patterns = 8 * 2**20 + 24 * min(entries, PATTERN_ROWS * dimensions) + 3000 * dimensions
    return 100 * rows + 16 * entries + max(patterns, 12 * correction_memory(batches, dimensions))


def fit_correction(
    points: Singles, batches: Labels, count: int, hold_first: bool = False
) -> tuple[Correction, Mask]:
    """The correction of `count` batches, and which of them share no group with another.

    With `hold_first`, batch 0 stays where it is and the others come to it.
    """
    is_usual = _are_usual(points, batches)
    points, batches = points[is_usual], batches[is_usual]
    if not len(points):
        origin = np.zeros(points.shape[1], np.float32)
        return Correction.centering(np.tile(origin, (count, 1)), origin), np.ones(count, bool)
    whole = _whole_shifts(points, batches, count, hold_first)
    points += whole[batches]
    variance = float(points.var(axis=0, dtype=np.float64).sum()) or 1.0
    most = max(1, min(ANCHORS, SHIFT_ENTRIES // (count * points.shape[1])))
    wanted = min(max(2, len(points) // ROWS_PER_ANCHOR), most)
    anchors = _centers(points, wanted)[0].astype(np.float32)
    shifts = np.zeros((count, *anchors.shape), np.float32)
    for _ in range(ROUNDS):
        sizes, sums = np.zeros(shifts.shape[:2]), np.zeros(shifts.shape)
        _sum_by_anchor(points, batches, anchors, shifts, BANDWIDTH * variance, sizes, sums)
        anchors, shifts, trust = _align(sizes, sums, REACH * variance, hold_first)
    shared = (trust * sizes).sum(axis=1) / np.maximum(sizes.sum(axis=1), 1)
    if shared[batches].min() < 0.25:
        means = sums.sum(axis=1) / np.maximum(sizes.sum(axis=1), 1)[:, None]
        if _are_one_cloud(points, batches, means):
            target = means[0] if hold_first else points.mean(axis=0)
            return Correction.centering(means - whole, target), np.zeros(count, bool)
    is_alone = shared < 0.02
    shifts[is_alone] = 0
    return Correction(anchors, shifts + whole[:, None], BANDWIDTH * variance), is_alone


def _align(
    sizes: Floats, sums: Floats, reach: float, hold_first: bool
) -> tuple[Singles, Singles, Floats]:
    """New anchors and shifts, from the size and the sum of each batch's part of each anchor.

    Also how far each part is trusted to be the same group as the rest of its anchor, from 0 to 1.
    It is not if either is nearly empty, or if they lie out of reach of each other.
    """
    tiny = 1e-9
    means = sums / (sizes[..., None] + tiny)
    other_sizes = sizes.sum(axis=0) - sizes
    other_means = (sums.sum(axis=0) - sums) / (other_sizes[..., None] + tiny)
    gaps = np.square(means - other_means).sum(axis=2)
    smaller = np.minimum(sizes, other_sizes)
    trust = np.exp(-((gaps / reach) ** 4)) * smaller / (smaller + 2)

    say = trust + tiny * (sizes + tiny)  # an anchor that no batches share lies among its own points
    if hold_first:
        say[0] *= 1e6
    targets = np.einsum("ba,bad->ad", say / say.sum(axis=0), means)
    shifts = trust[..., None] * (targets - means)
    if hold_first:
        shifts[0] = 0
    corrected = sums + sizes[..., None] * shifts
    anchors = corrected.sum(axis=0) / (sizes.sum(axis=0)[:, None] + tiny)
    return anchors.astype(np.float32), shifts.astype(np.float32), trust


def _whole_shifts(points: Singles, batches: Labels, count: int, hold_first: bool) -> Singles:
    """For each batch, the shift that lays its pattern of groups on the others', if any does.

    The largest batches are placed first. One that matches none of those is tried again at the end.
    """
    rng, sizes = np.random.default_rng(0), np.bincount(batches, minlength=count)
    members = np.split(np.argsort(batches, kind="stable"), np.cumsum(sizes)[:-1])
    order = sorted(np.flatnonzero(sizes).tolist(), key=lambda b: (hold_first and b > 0, -sizes[b]))
    shifts = np.zeros((count, points.shape[1]), np.float32)
    placed: dict[int, Floats] = {}  # the centres of the largest batches, where they now lie
    for batch in 2 * order:
        if shifts[batch].any():
            continue
        own = points[rng.permutation(members[batch])[:PATTERN_ROWS]].astype(np.float64)
        centers, weights = _centers(own, min(PATTERN_CENTERS, len(own) // 5))
        others = [pattern for other, pattern in placed.items() if other != batch]
        if others and not (hold_first and batch == 0):
            reference = _centers(np.vstack(others), 3 * PATTERN_CENTERS)[0]
            shifts[batch] = _shift_beyond_chance(own, centers, weights, reference, rng)
        if batch in placed or len(placed) < 12:
            placed[batch] = centers + shifts[batch]
    return shifts


def _shift_beyond_chance(
    points: Floats, centers: Floats, weights: Floats, reference: Floats, rng: np.random.Generator
) -> Floats:
    """The best shift, unless staying does nearly as well, or a cloud without groups would."""
    unmoved, best, shift = _match(centers, weights, reference)
    needed = PATTERN_GAIN * points.var(axis=0).sum()
    if best <= unmoved + needed:
        return np.zeros_like(shift)
    by_chance = _match(*_centers(_cloud_like(points, rng), len(centers)), reference)[1]
    return shift if best > by_chance + needed else np.zeros_like(shift)


def _match(centers: Floats, weights: Floats, reference: Floats) -> tuple[float, float, Floats]:
    """The variance among `centers` that `reference` reproduces unmoved and at best, and that shift.

    Each shift that lays one centre on one of the reference is tried, and refined by the pairs that
    it brings together. A single pair reproduces no variance, so a match takes two groups or more.
    """
    basis = np.linalg.qr(np.vstack([centers, reference]).T).Q  # few axes, however wide the points
    centers, reference = centers @ basis, reference @ basis
    tolerance = weights @ np.square(centers - weights @ centers).sum(axis=1) / 2
    if not tolerance:
        return 0.0, 0.0, np.zeros(len(basis))
    offsets = (reference - centers[:, None]).reshape(-1, basis.shape[1])
    shifts = np.vstack([np.zeros(basis.shape[1]), offsets])
    for _ in range(3):
        gaps = np.square(offsets).sum(axis=1) - 2 * shifts @ offsets.T
        partners = reference[gaps.reshape(len(shifts), len(centers), -1).argmin(axis=2)]
        misses = np.square(centers + shifts[:, None] - partners).sum(axis=2)
        matched = weights * np.exp(-np.minimum(misses / tolerance, 50))
        shares = matched / matched.sum(axis=1, keepdims=True)
        shifts[1:] = np.einsum("sc,scd->sd", shares, partners - centers)[1:]
    deviations = centers - (shares @ centers)[:, None]
    reproduced = np.einsum("sc,scd,scd->s", matched, deviations, partners)
    return reproduced[0], reproduced.max(), basis @ shifts[reproduced.argmax()]


def _are_one_cloud(points: Singles, batches: Labels, means: Floats) -> bool:
    """Whether the batches hold no groups, and lie nearer to each other than their own radius.

    Such batches have no pattern to match, as when one cluster is split further.
    """
    rng, present = np.random.default_rng(0), means[np.unique(batches)]
    drawn = rng.permutation(len(points))[:PATTERN_ROWS]
    centered = points[drawn] - means[batches[drawn]]
    variance = centered.var(axis=0).sum()
    farthest = np.square(present - present.mean(axis=0)).sum(axis=1).max()
    # For two batches, the left side is their squared distance.
    if 2 * len(present) * farthest >= CLOUD_REACH * variance * (len(present) - 1):
        return False

    def left_unexplained(rows: Floats) -> float:
        centers, weights = _centers(rows, 4)
        between = weights @ np.square(centers - weights @ centers).sum(axis=1)
        return float(1 - between / rows.var(axis=0).sum())

    return left_unexplained(centered) > 0.9 * left_unexplained(_cloud_like(centered, rng))


def _cloud_like(points: Floats, rng: np.random.Generator) -> Floats:
    """As many Gaussian points, with the same covariance."""
    mixtures = rng.standard_normal((len(points), len(points))) / np.sqrt(len(points))
    return np.asarray(mixtures @ (points - points.mean(axis=0)))


def _centers(points: Reals, count: int) -> tuple[Floats, Floats]:
    """The centres of about `count` clusters, and the share of the points in each."""
    origin = points.mean(axis=0)  # k-means multiplies points, which an offset would round away
    count = max(1, min(count, len(points)))
    labels = kmeans(points - origin, count, np.random.default_rng(0), restarts=1)
    centers = [points[labels == label].mean(axis=0, dtype=np.float64) for label in range(count)]
    return np.array(centers), np.bincount(labels) / len(points)


def _are_usual(points: Singles, batches: Labels) -> Mask:
    """Which points lie near enough to the rest of their batch to have a say."""
    is_usual = np.isfinite(points).all(axis=1) & (batches >= 0)
    for batch in np.unique(batches[is_usual]):
        rows = np.flatnonzero(is_usual & (batches == batch))
        distances = np.abs(points[rows] - np.median(points[rows], axis=0)).max(axis=1)
        is_usual[rows] = distances / 10 <= np.quantile(distances, 0.9, method="lower")
    return np.asarray(is_usual)


@compiled_sum
def _weigh(
    point: Singles, anchors: Singles, shifts: Singles, bandwidth: float, out: Floats
) -> None:
    """The point's share in each anchor, which falls with its distance once it is shifted there."""
    nearest = np.inf
    for anchor in range(len(anchors)):
        distance = 0.0
        for axis in range(len(point)):
            gap = np.float64(point[axis] + shifts[anchor, axis] - anchors[anchor, axis])
            distance += gap * gap
        out[anchor] = min(distance, 1e300)
        nearest = min(nearest, out[anchor])
    total = 0.0
    for anchor in range(len(anchors)):
        out[anchor] = np.exp((nearest - out[anchor]) / bandwidth)
        total += out[anchor]
    for anchor in range(len(anchors)):
        out[anchor] /= total


@compiled
def _sum_by_anchor(
    points: Singles,
    batches: Labels,
    anchors: Singles,
    shifts: Singles,
    bandwidth: float,
    sizes: Floats,
    sums: Floats,
) -> None:
    shares = np.empty(len(anchors))
    for row, batch in enumerate(batches):
        _weigh(points[row], anchors, shifts[batch], bandwidth, shares)
        for anchor, share in enumerate(shares):
            sizes[batch, anchor] += share
            for axis in range(points.shape[1]):
                sums[batch, anchor, axis] += share * points[row, axis]


@compiled
def _move(
    points: Singles, batches: Labels, anchors: Singles, shifts: Singles, bandwidth: float
) -> None:
    shares = np.empty(len(anchors))
    for row, batch in enumerate(batches):
        if batch < 0:
            continue
        _weigh(points[row], anchors, shifts[batch], bandwidth, shares)
        for anchor, share in enumerate(shares):
            if share > 1e-6:
                for axis in range(points.shape[1]):
                    points[row, axis] += np.float32(share) * shifts[batch, anchor, axis]
