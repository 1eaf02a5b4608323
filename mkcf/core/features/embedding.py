"""From a view's features to the points whose Euclidean neighbours are wanted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from mkcf.core.blocks import multiply, select_columns
from mkcf.core.features.batches import Centering
from mkcf.core.features.scaling import Scaling, normalize_rows, squared_lengths
from mkcf.options import Metric
from mkcf.spans import spans
from mkcf.types import Arrays, Block, Floats, Indices, Labels, Points

CACHED_ENTRIES = 2**16  # scaled at once, so that they stay in the processor's cache


@dataclass(frozen=True)
class Embedding:
    """How rows become points.

    The steps, in order: scale; for the cosine, normalise; centre; project; damp; divide by
    `unit`; and take out the difference of the row's batch.
    """

    scaling: Scaling
    metric: Metric
    features: int
    sparse: bool  # whether the points are, whatever form the input has
    unit: float = 1.0  # a power of two that brings the points within the range of float32
    center: Floats | None = None
    axes: Floats | None = None  # (columns, principal components)
    columns: Indices | None = None  # the features that `center` and `axes` cover, if not all
    spherical: bool = False  # whether the components are normalised in their turn
    centering: Centering | None = None
    damping: Floats | None = None  # a factor for each component

    def __str__(self) -> str:
        reduced = "" if self.axes is None else f", on {self.axes.shape[1]} principal components"
        centered = "" if self.centering is None else ", with each batch centred"
        scale = f"--scale {self.scaling.scale}"
        if self.scaling.scale == "balanced":
            compressed = "long tails compressed, " if "knee" in self.scaling.arrays else ""
            scale = f"{compressed}each column divided by its spread within groups, and"
        return f"{scale} --metric {self.metric}{reduced}{centered}"

    @property
    def unit_rows(self) -> bool:
        return self.metric == "cosine" or self.scaling.scale in ("unit", "tfidf")

    @property
    def dimensions(self) -> int:
        """Unit rows get one more, which puts a zero row at right angles to all others."""
        return (self.features if self.axes is None else self.axes.shape[1]) + self.unit_rows

    @property
    def keeps_zeros(self) -> bool:
        """Whether sparse rows can be embedded without being made dense first."""
        return self.sparse or (self.axes is not None and "shift" not in self.scaling.arrays)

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
            if self.centering and batches is not None:
                points[rows] += self.centering.shifts(batches[rows]) * ~zero[:, None]
        return points

    def residuals(self, block: Block) -> Floats:
        """How far each row lies off the principal axes, where a search cannot see it."""
        assert self.center is not None
        squares = np.empty(block.shape[0])
        for rows, scaled, _ in self._scaled_pieces(block):
            toward_center = self.select(scaled) @ self.center
            from_center = squared_lengths(scaled) - 2 * toward_center + self.center @ self.center
            squares[rows] = from_center - squared_lengths(self._project(scaled))
        return np.sqrt(np.maximum(squares, 0))

    def scale(self, block: Block) -> tuple[Block, NDArray[np.bool_]]:
        """Scaled rows in the same form, and which of them were zero and so cannot be normalised."""
        scaled = self.scaling.apply(block)
        return scaled, normalize_rows(scaled) if self.unit_rows else np.zeros(block.shape[0], bool)

    def select(self, block: Block) -> Block:
        return block if self.columns is None else select_columns(block, self.columns)

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        """Settings and arrays, for the store."""
        settings = {"scale": self.scaling.scale, "metric": self.metric}
        search = {"sparse_search": self.sparse, "unit": self.unit, "spherical": self.spherical}
        fitted: dict[str, NDArray[Any] | None] = {
            "center": self.center,
            "axes": self.axes,
            "columns": self.columns,
            "damping": self.damping,
        }
        if self.centering:
            fitted["batch_means"], fitted["batch_target"] = self.centering
        arrays = {name: array for name, array in fitted.items() if array is not None}
        return settings | search, self.scaling.arrays | arrays

    @classmethod
    def restored(cls, features: int, settings: dict[str, Any], arrays: Arrays) -> "Embedding":
        """The inverse of `saved`."""
        center, axes, columns = (arrays.pop(name, None) for name in ("center", "axes", "columns"))
        damping, centering = arrays.pop("damping", None), None
        if "batch_means" in arrays:
            centering = Centering(arrays.pop("batch_means"), arrays.pop("batch_target"))
        scaling = Scaling(settings["scale"], arrays)
        search = settings["metric"], features, settings["sparse_search"], settings["unit"]
        spherical = settings.get("spherical", False)  # stores of 0.1.0 lack it
        return cls(scaling, *search, center, axes, columns, spherical, centering, damping)

    def _scaled_pieces(self, block: Block) -> Iterator[tuple[slice, Block, NDArray[np.bool_]]]:
        if isinstance(block, csr_array) and self.keeps_zeros:
            yield slice(None), *self.scale(block)
            return
        for rows in spans(block.shape[0], max(1, CACHED_ENTRIES // self.features)):
            yield rows, *self.scale(as_dense(block[rows]))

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


def as_dense(block: Block) -> NDArray[Any]:
    return block.toarray() if isinstance(block, csr_array) else block
