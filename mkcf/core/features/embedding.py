"""From a view's rows to the points that are searched, and the principal axes on the way."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from mkcf.core.blocks import multiply, normalize_rows, select_columns, squared_lengths, values_of
from mkcf.core.features.batches import Correction
from mkcf.core.features.scaling import Scaling
from mkcf.core.parallel import Pool
from mkcf.options import Metric
from mkcf.result import dense
from mkcf.spans import spans
from mkcf.types import Arrays, Block, Floats, Indices, Labels, Mask, Points, Singles

CACHED_ENTRIES = 2**16  # scaled at once, so that they stay in the processor's cache
SPARE_AXES = 14  # carried along, so that the wanted ones converge sooner
DOMINANT = 10  # times the variance of the last component
ASKED_DONORS = 16  # for a missing value, before the column's median is taken


class Donors:
    """Random rows of a view. A row that lacks a value takes it from the nearest that has it.

    Nearness is measured on the values that the row has, each in its column's deviations. A value
    is copied and not averaged, so that counts stay whole and flags stay flags.
    """

    def __init__(self, rows: Floats) -> None:
        self._rows = rows
        known = np.maximum(np.count_nonzero(~np.isnan(rows), axis=0), 1)
        # NaN sorts last. A column that no donor has is filled with zeros.
        self._medians = np.nan_to_num(np.sort(rows, axis=0)[known // 2, np.arange(len(known))])
        deviations = np.nan_to_num(rows - self._medians)
        spreads = np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / known)
        self._factors = 1 / np.where(spreads > 0, spreads, np.inf)
        self._standard = deviations * self._factors
        self._squares = np.square(self._standard)

    def fill(self, block: Block) -> Block:
        """The block itself if it has no NaN, and otherwise a copy with values in their place."""
        if not np.isnan(values_of(block)).any():
            return block
        block = block.copy()
        incomplete = np.flatnonzero(rows_with_gaps(block))
        for span in spans(len(incomplete), max(1, CACHED_ENTRIES // max(self._rows.shape))):
            rows = incomplete[span]
            filled = dense(block[rows]).astype(np.float64)
            places, columns = np.nonzero(np.isnan(filled))
            block[rows[places], columns] = self._donate(filled, places, columns)
        return block

    def _donate(self, rows: Floats, places: NDArray[np.intp], columns: NDArray[np.intp]) -> Floats:
        """A value for each gap in `rows`, which is in row `places[i]` and column `columns[i]`."""
        standard = np.nan_to_num((rows - self._medians) * self._factors)
        distances = ~np.isnan(rows) @ self._squares.T - 2 * standard @ self._standard.T
        count = min(ASKED_DONORS, len(self._rows))
        nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
        order = np.argsort(np.take_along_axis(distances, nearest, axis=1), axis=1)
        values = np.full(len(places), np.nan)
        for donors in np.take_along_axis(nearest, order, axis=1).T:
            values = np.where(np.isnan(values), self._rows[donors[places], columns], values)
        return np.where(np.isnan(values), self._medians[columns], values)


@dataclass(frozen=True)
class Embedding:
    """How rows become points, whose Euclidean neighbours are then sought.

    The steps, in order: fill the gaps; scale; for the cosine, normalise; centre; project; damp;
    divide by `unit`; and take out the difference of the row's batch.
    """

    scaling: Scaling
    metric: Metric
    features: int
    sparse: bool  # whether the points are, whatever form the input has
    unit: float = 1.0  # a power of two that brings the points within the range of float32
    spherical: bool = False  # whether the components are normalised in their turn
    center: Floats | None = None
    axes: Floats | None = None  # (columns, principal components)
    columns: Indices | None = None  # the features that `center` and `axes` cover, if not all
    damping: Floats | None = None  # a factor for each component
    correction: Correction | None = None
    donors: Donors | None = None  # not saved, as the store's own rows can serve

    def __str__(self) -> str:
        reduced = "" if self.axes is None else f", on {self.axes.shape[1]} principal components"
        corrected = "" if self.correction is None else ", with the batches corrected"
        return f"{self.scaling} --metric {self.metric}{reduced}{corrected}"

    @property
    def unit_rows(self) -> bool:
        return self.metric == "cosine" or self.scaling.scale in ("unit", "tfidf")

    @property
    def dimensions(self) -> int:
        """Unit rows get one more, which puts a zero row at right angles to all others."""
        return (self.features if self.axes is None else self.axes.shape[1]) + self.unit_rows

    def embed(self, block: Block, batches: Labels | None = None) -> Points:
        """Without the rows' `batches`, the differences between batches stay in."""
        if self.sparse:
            scaled, zero = self.scale(csr_array(block))
            if self.unit_rows:
                scaled = hstack([scaled, csr_array(zero[:, None].astype(np.float64))], format="csr")
            return csr_array(scaled * (1 / self.unit))
        points = np.empty((block.shape[0], self.dimensions), np.float32)
        for rows, scaled, zero in self._scaled_pieces(block):
            coordinates = self._project(scaled)
            if self.damping is not None:
                coordinates *= self.damping
            if self.spherical:
                coordinates[zero] = 0
                normalize_rows(coordinates)
            count = coordinates.shape[1]
            with np.errstate(over="ignore"):  # callers deal with infinite coordinates
                np.multiply(coordinates, 1 / self.unit, out=points[rows, :count], casting="unsafe")
            points[rows, count:] = zero[:, None]
        if self.correction and batches is not None:
            self.correction.apply(points, self.without_zero_rows(points, batches))
        return points

    def without_zero_rows(self, points: Singles, batches: Labels) -> Labels:
        """The points' batches, with -1 for a row that was zero and so has no direction."""
        return np.where(self.unit_rows & (points[:, -1] != 0), -1, batches).astype(np.int32)

    def residuals(self, block: Block) -> Floats:
        """How far each row lies off the principal axes, where a search cannot see it."""
        assert self.center is not None
        squares = np.empty(block.shape[0])
        for rows, scaled, _ in self._scaled_pieces(block):
            toward_center = self.select(scaled) @ self.center
            from_center = squared_lengths(scaled) - 2 * toward_center + self.center @ self.center
            squares[rows] = from_center - squared_lengths(self._project(scaled))
        return np.sqrt(np.maximum(squares, 0))

    def scale(self, block: Block) -> tuple[Block, Mask]:
        """Scaled rows in the same form, and which of them were zero and so cannot be normalised."""
        scaled = self.scaling.apply(self.donors.fill(block) if self.donors else block)
        return scaled, normalize_rows(scaled) if self.unit_rows else np.zeros(block.shape[0], bool)

    def select(self, block: Block) -> Block:
        return block if self.columns is None else select_columns(block, self.columns)

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        """Settings and arrays, for the store."""
        settings = {"scale": self.scaling.scale, "metric": self.metric}
        search = {"sparse_search": self.sparse, "unit": self.unit, "spherical": self.spherical}
        fitted = {name: getattr(self, name) for name in _FITTED if getattr(self, name) is not None}
        if self.correction:
            fitted["batch_anchors"] = self.correction.anchors
            fitted["batch_shifts"] = self.correction.shifts
            fitted["batch_bandwidth"] = np.array([self.correction.bandwidth])
        return settings | search, self.scaling.arrays | fitted

    @classmethod
    def restored(cls, features: int, settings: dict[str, Any], arrays: Arrays) -> "Embedding":
        """The inverse of `saved`, for stores of every version."""
        fitted: dict[str, Any] = {name: arrays.pop(name, None) for name in _FITTED}
        if "batch_anchors" in arrays:
            anchors, shifts = arrays.pop("batch_anchors"), arrays.pop("batch_shifts")
            fitted["correction"] = Correction(anchors, shifts, arrays.pop("batch_bandwidth").item())
        elif "batch_means" in arrays:
            means, target = arrays.pop("batch_means"), arrays.pop("batch_target")
            fitted["correction"] = Correction.centering(means, target)
        return cls(
            Scaling(settings["scale"], arrays),
            settings["metric"],
            features,
            settings["sparse_search"],
            settings["unit"],
            settings.get("spherical", False),  # stores of version 1 lack it
            **fitted,
        )

    def _scaled_pieces(self, block: Block) -> Iterator[tuple[slice, Block, Mask]]:
        """Sparse rows stay sparse on their way to the axes, unless a shift would fill them in."""
        is_shifted = "shift" in self.scaling.arrays
        if isinstance(block, csr_array) and self.axes is not None and not is_shifted:
            yield slice(None), *self.scale(block)
            return
        for rows in spans(block.shape[0], max(1, CACHED_ENTRIES // self.features)):
            yield rows, *self.scale(dense(block[rows]))

    def _project(self, scaled: Block) -> Floats:
        """Centre the rows and turn them onto the axes. Dense rows are overwritten."""
        scaled = self.select(scaled)
        if isinstance(scaled, csr_array):
            assert self.axes is not None
            origin = 0 if self.center is None else self.center @ self.axes
            return np.asarray(multiply(scaled, self.axes) - origin)
        if self.center is not None:
            scaled -= self.center
        return scaled if self.axes is None else scaled @ self.axes


_FITTED = ("center", "axes", "columns", "damping")


def rows_with_gaps(block: Block) -> Mask:
    return np.asarray(np.isnan(block.sum(axis=1, dtype=np.float64)))


def pca_memory(features: int, count: int) -> int:
    """Peak bytes of `principal_axes` on one thread, without its blocks."""
    basis_copies = 5  # the basis, its image, and LAPACK's work in decomposing that
    return basis_copies * 8 * features * min(features, count + SPARE_AXES)


def principal_axes(
    blocks: Callable[[], Iterable[Block]],
    center: Floats,
    count: int,
    pool: Pool,
    iterations: int = 6,
) -> Floats:
    """(features, count) orthonormal axes, by the falling spread of the rows about `center`.

    Each call of `blocks` gives the same rows, in float32. The method is the subspace iteration of
    Halko, Martinsson and Tropp, "Finding structure with randomness" (2011). It needs only products
    with the rows, so it holds nothing of features x features, and sparse rows stay sparse.
    """
    features = len(center)
    shape = features, min(features, count + SPARE_AXES)
    basis = np.random.default_rng(0).standard_normal(shape)
    for _ in range(iterations):
        scatter = partial(_scatter_times, basis.astype(np.float32), center.astype(np.float32))
        basis.fill(0)
        for image in pool.map(scatter, blocks()):
            basis += image
        del scatter, image
        basis = np.linalg.svd(basis, full_matrices=False).U
    return np.ascontiguousarray(basis[:, :count])


def damping(blocks: Iterable[Block], center: Floats, axes: Floats) -> Floats:
    """A factor for each component, which partly whitens those that dwarf the last one.

    Such components often carry a nuisance, as the lighting in photographs of faces.
    """
    origin, variances = center @ axes, np.zeros(axes.shape[1])
    for block in blocks:
        variances += np.square(block @ axes - origin).sum(axis=0)
    if variances[-1] <= 1e-6 * variances[0]:  # the rows span fewer axes, so the last is rounding
        return np.ones_like(variances)
    return np.asarray((1 / np.maximum(variances / (DOMINANT * variances[-1]), 1)) ** 0.25)


def _scatter_times(basis: Singles, center: Singles, block: Block) -> Singles:
    """The scatter matrix of these rows about `center`, times `basis`."""
    if isinstance(block, np.ndarray):
        block = block - center
        return np.asarray(block.T @ (block @ basis))
    coordinates = multiply(block, basis) - center @ basis
    image = block.T @ coordinates
    image -= np.outer(center, coordinates.sum(axis=0))
    return np.asarray(image)
