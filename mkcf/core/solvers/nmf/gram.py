"""The features' inner products C = X'X, which are kept only where they are few."""

import numpy as np

from mkcf.core.blocks import SparseRows, row_dots
from mkcf.core.jit import compiled
from mkcf.core.solvers.nmf.matrix import BlockMatrix, transposed_product
from mkcf.progress import SILENT, Advance, Reporter
from mkcf.result import dense
from mkcf.spans import length, spans
from mkcf.types import Block, Floats

# C is computed in panels of so many entries. If one panel holds it all, it is kept.
PANEL_ENTRIES = 2**21
STRIPS = 8  # of a dense panel, for the threads to share
LEAST_SAMPLES_AT_ONCE = 8


def gram_memory(features: int, threads: int) -> int:
    """Peak bytes of a `Gram`, whichever way it takes."""
    panel = min(features**2, max(features, PANEL_ENTRIES))
    by_features = panel + panel * min(threads, STRIPS) // STRIPS
    copies = 2 + threads  # some samples, their product with C, and each thread's term of that
    by_samples = 0 if _fits(features) else copies * features * _samples_at_once(features)
    return 8 * (max(by_features, by_samples) + 2 * features)


class Gram:
    """C as an operator, and the squared lengths of its rows."""

    def __init__(self, x: BlockMatrix, reporter: Reporter = SILENT) -> None:
        self._x = x
        self.kept: Floats | None = None
        self.row_squares = np.zeros(x.features)
        with reporter.stage("Relating the features", 1) as advance:
            if _fits(x.features) or not _is_wide(x):
                self._measure_by_features(advance)
            else:
                self._measure_by_samples(advance)

    def __matmul__(self, factor: Floats) -> Floats:
        """C A, in one pass over X unless C is kept."""
        if self.kept is not None:
            return self.kept @ factor
        return self._x.totals(lambda _, block: [transposed_product(block, block @ factor)])[0]

    def _measure_by_features(self, advance: Advance) -> None:
        """Form C's upper triangle, a panel at a time. This is quadratic in the features."""
        first, features = 0, self._x.features
        while first < features:
            width = features - first
            height = min(width, max(1, PANEL_ENTRIES // width))
            panel = _panel(self._x, first, height)
            # C is symmetric: what lies right of the diagonal block serves later rows too.
            self.row_squares[first : first + height] += row_dots(panel, panel)
            beyond = panel[:, height:].T
            self.row_squares[first + height :] += row_dots(beyond, beyond)
            if height == features:
                self.kept = panel
            del panel, beyond
            first += height
            advance((width**2 - (width - height) ** 2) / features**2)

    def _measure_by_samples(self, advance: Advance) -> None:
        """The diagonal of CC is the sum of x * Cx over samples x. This is quadratic in those."""
        x = self._x
        for block in map(x.block, range(len(x.spans))):
            for rows in spans(block.shape[0], _samples_at_once(x.features)):
                some = np.ascontiguousarray(dense(block[rows]).T, np.float64)
                self.row_squares += row_dots(some, self @ some)
                advance(length(rows) / x.samples)


def _fits(features: int) -> bool:
    return features**2 <= PANEL_ENTRIES


def _samples_at_once(features: int) -> int:
    return max(LEAST_SAMPLES_AT_ONCE, PANEL_ENTRIES // 4 // features)


def _is_wide(x: BlockMatrix) -> bool:
    """Whether going by samples takes fewer operations than going by features."""
    entries = sum(x.block(index).size for index in range(len(x.spans)))
    by_samples = x.samples * (2 * entries + len(x.spans) * x.features)
    by_features = entries**2 / (2 * x.samples) + x.features**2
    return bool(by_samples < by_features)


def _panel(x: BlockMatrix, first: int, height: int) -> Floats:
    """C[first : first + height, first:]."""
    panel = np.zeros((height, x.features - first))
    for block in map(x.block, range(len(x.spans))):
        if isinstance(block, np.ndarray):
            _add_dense(x, block, first, panel)
        else:
            _add_sparse(SparseRows.of(block, np.float32), first, panel)
    return panel


def _add_dense(x: BlockMatrix, block: Block, first: int, panel: Floats) -> None:
    columns = np.asarray(block[:, first:], np.float64)

    def add(strip: slice) -> None:
        panel[:, strip] += columns[:, : len(panel)].T @ columns[:, strip]

    list(x.pool.map(add, spans(panel.shape[1], -(-panel.shape[1] // STRIPS)), x.threads))


@compiled
def _add_sparse(block: SparseRows, first: int, panel: Floats) -> None:
    """Add the outer product of each CSR row with itself, where it falls in the panel."""
    indptr, indices, data = block
    for row in range(len(indptr) - 1):
        start, end = indptr[row], indptr[row + 1]
        beyond = end
        while start < beyond:  # bisect for the row's first column in the panel
            middle = (start + beyond) // 2
            if indices[middle] < first:
                start = middle + 1
            else:
                beyond = middle
        for left in range(start, end):
            if indices[left] >= first + len(panel):
                break
            products, value = panel[indices[left] - first], np.float64(data[left])
            for right in range(start, end):
                products[indices[right] - first] += value * data[right]
