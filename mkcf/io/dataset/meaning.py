"""What an array means: features, kernels or distances, and how its pairs are laid out.

Whether a square is what it is taken for is judged on the entries among a few samples. A missing
chunk reads as a fill value, and healthy stores leave out all-zero chunks too, so only the meaning
shows whether one is damage.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array, tril, triu

from mkcf.errors import InputError
from mkcf.io.formats.contents import FoundMatrix
from mkcf.io.sources import limits
from mkcf.io.sources.dense import Condensed, Dense, Triangle
from mkcf.io.sources.protocol import DenseSource, Half, Input, Source
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Array, ChunkSurvey, Shape
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from mkcf.types import Floats, Positions

SAY_WHAT = "Say what it is: --as distance if small means near, or --as kernel if large does."
_ENTRIES = 2**16  # in the sample of one layer, or of all those that share a chunk
_SAMPLE_BYTES = 48  # for each of those, with the arrays that the checks make
_TOLERANCE = 1e-4  # between mirrored entries, as a share of the largest
_NEGLIGIBLE = 1e-2  # on the diagonal, as a share of the largest entry
_EXTREME = 0.05  # A diagonal entry is at one end of its row if at most this share lies beyond it.
_JUDGED = 64  # samples, by whose pairs the order of a vector is judged
_CHANCE = 5  # standard deviations, which pairs in a wrong order don't reach

_Sample: TypeAlias = Floats | csr_array
_PLAUSIBLE_RUN = 16  # of zeros among a sparse matrix's values or indices


@dataclass(frozen=True)
class Meaning:
    """The rules that hold for every array of one file.

    With `columns`, the arrays are blocks between new samples and so many old ones.
    """

    options: ReadOptions
    budget: Budget
    columns: int | None
    is_matlab: bool

    def stored(self, node: Array | Sparse) -> Dense | Sparse:
        """The array as it lies in the file. A 3-D one is cut along the axis that leaves kernels."""
        if isinstance(node, Sparse):
            return node
        shape = node.shape
        skips = self.options.missing == "skip"
        if len(shape) in (1, 2):
            return Dense(node, skip_missing=skips)
        if len(shape) == 3 and self.options.role != "features":
            if self.columns is None:
                first = shape[1] == shape[2]
                last = shape[0] == shape[1]
            else:
                first = shape[2] == self.columns
                last = shape[1] == self.columns
            if first and last:
                last = self._has_layers_last(node)
            source = Dense(node, last, skips)
            if (first or last) and source.layers <= limits.LAYERS:
                return source
        raise InputError(
            f"{node.origin} has shape {shape}: neither a matrix nor a stack of up to "
            f"{limits.LAYERS} kernels. Reshape it to samples x features, or pick another array "
            "with FILE::path."
        )

    def of(self, matrix: FoundMatrix, source: Dense | Sparse, name: str, kind: str) -> Input:
        """`kind` is the file's format, for messages."""
        options = self.options
        shape = matrix.node.shape
        rows, columns = source.shape[-2:]
        if not rows * columns * source.layers:
            raise InputError(f"{source.origin} is empty: its shape is {format_shape(shape)}.")
        names = tuple(f"{name}.{i}" for i in range(source.layers)) if len(shape) == 3 else (name,)
        role = options.role or matrix.role
        pairs = Input(names, role or "kernel", source, skips_missing=options.missing == "skip")
        features = replace(pairs, role="features")
        if self.columns is not None:
            return pairs
        if role == "features":
            if matrix.half or matrix.triangle:
                raise InputError(f"{source.origin} holds pairs, not features. {SAY_WHAT}")
            return features
        triangle = None if source.is_sparse else matrix.triangle or self._triangle(source)
        if not source.is_sparse and triangle:
            if not (role or triangle.has_diagonal):
                raise InputError(f"{source.origin} is a triangle with no diagonal. {SAY_WHAT}")
            square = Condensed(source, triangle, triangle.samples(rows * columns) or 0)
            if not (matrix.triangle or options.layout):
                require_upper_order(square, source, self.budget)
            return replace(pairs, source=square, half=triangle.half)
        if min(rows, columns) == 1 and not (matrix.name or matrix.is_features or role):
            could_be_pairs = Triangle().samples(rows * columns) is not None
            raise InputError(
                f"{source.origin} is a vector, such as labels ({matrix.remark or kind}). If it is "
                "data, use --as features"
                + ", or --as distance if it lists all pairs as pdist does" * could_be_pairs
                + "."
            )
        half = matrix.half or (options.layout if options.layout in ("upper", "lower") else None)
        if rows != columns or (matrix.is_features and not (role or half)):
            return features
        return replace(pairs, half=half)

    def _triangle(self, source: Dense) -> Triangle | None:
        """A vector is a condensed matrix if the options say that it holds pairs."""
        layers, rows, columns = source.shape
        layout = self.options.layout
        if layers > 1 or min(rows, columns) > 1 or not (layout or self.options.role):
            return None
        if Triangle().samples(rows * columns) is not None:
            return Triangle("lower" if layout == "lower" else "upper")
        if layout:
            raise InputError(
                f"{source.origin} has {rows * columns:,} values, but a condensed matrix of n "
                "samples has n(n - 1)/2. Check that it is whole."
            )
        return None

    def _has_layers_last(self, cube: Array) -> bool:
        """Where the shape allows both: MATLAB's custom, or the way that gives kernels."""
        if self.is_matlab:
            return True
        if self.columns is None:
            for last in (False, True):
                with suppress(InputError):
                    require_kernel(Input((), "kernel", Dense(cube, last)), self.budget)
                    return last
        return False


def format_shape(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def safe_name(name: str) -> str:
    """A name that can be a path in the store and a word in --kernels."""
    return re.sub(r"[^\w.+-]", "_", name.replace("/", ".")).strip(".") or "X"


def can_be_read(source: Source, budget: Budget) -> bool:
    """False if not even one chunk fits, which any job will refuse with the budget that it needs."""
    if budget.limit is None or source.is_sparse:
        return True
    return budget.reserved + _dense_memory(source) <= budget.limit


def require_kernel(matrices: Input, budget: Budget) -> None:
    """Refuse a square array unless every layer looks like a kernel and like nothing else."""
    for what, sample in _samples(matrices, budget):
        _check_triangles(what, sample, matrices.half, "--as kernel or --as distance, and ")
        if not matrices.half and not _is_symmetric(sample):
            raise InputError(
                f"{what} is square but not symmetric. Say what it is: --as kernel for directed "
                "similarities, --as distance for distances, or --as features."
            )
        if _diagonal_end(sample, matrices.half) < 0:
            raise InputError(
                f"{what} has a diagonal that is zero, or typically the least of its row. {SAY_WHAT}"
            )


def doubt_pairs(matrices: Input, budget: Budget) -> Iterator[str]:
    """Warnings about a square that the user has called a kernel or a distance."""
    source = matrices.source
    is_distance = matrices.role == "distance"
    if not source.is_sparse and math.prod(source.chunks) > 64 * _ENTRIES:
        return  # Decoding so large a chunk would repeat much of the scan.
    for what, sample in _samples(matrices, budget):
        try:
            _check_triangles(what, sample, matrices.half, "")
        except InputError as error:
            # A directed graph may be triangular. Among dense distances, the zeros would be nearest.
            if matrices.half or (is_distance and not source.is_sparse):
                raise
            yield str(error)
        if is_distance and not source.is_sparse and _diagonal_end(sample, matrices.half) > 0:
            yield f"{what} is largest on its diagonal. If large means near, use --as kernel."


def require_upper_order(upper: Condensed, vector: Dense, budget: Budget) -> None:
    """Refuse a vector of pairs that makes far more sense in the order of the lower triangle."""
    samples = upper.shape[1]
    if samples < 16 or math.prod(vector.chunks) > 64 * _ENTRIES or not can_be_read(upper, budget):
        return
    chosen = np.sort(np.random.default_rng(0).choice(samples, min(samples, _JUDGED), replace=False))
    as_upper = _transitivity(upper, chosen)
    if as_upper > 2 * _CHANCE:
        return
    as_lower = _transitivity(Condensed(vector, Triangle("lower"), samples), chosen)
    if as_lower > max(_CHANCE, 2 * as_upper):
        raise InputError(
            f"{vector.origin} seems to list its pairs as (1,0), (2,0), (2,1), ..., the order of a "
            "lower triangle. If so, add --layout lower. For the order of pdist, (0,1), (0,2), "
            "(0,3), ..., add --layout condensed."
        )


def _transitivity(triangle: Condensed, chosen: Positions) -> float:
    """How surely two samples that are near a third are near each other, in standard deviations.

    This is the sum over all triples of the product of their three centred ranks. Pairs in a wrong
    order belong to unrelated samples, and then the products cancel out.
    """
    rows = [triangle.read(slice(1), slice(i, i + 1), slice(None))[0, 0, chosen] for i in chosen]
    triangle.release()
    is_pair = ~np.eye(len(chosen), dtype=bool)
    half = np.nan_to_num(np.array(rows, np.float64))
    _, codes, counts = np.unique((half + half.T)[is_pair], return_inverse=True, return_counts=True)
    ranks = np.zeros(is_pair.shape)
    ranks[is_pair] = (np.cumsum(counts) - counts / 2)[codes]
    means = ranks.sum(axis=0) / (len(chosen) - 1)
    centred = is_pair * (ranks - means - means[:, None] + means.mean())
    spread = math.sqrt(6 * np.trace(np.linalg.matrix_power(centred**2, 3)))
    return abs(float(np.trace(np.linalg.matrix_power(centred, 3)))) / (spread or 1)


def _check_triangles(what: str, sample: _Sample, half: Half | None, other_flags: str) -> None:
    """Refuse a matrix that is filled on one side of its diagonal, unless that side is read."""
    entries = coo_array(sample if isinstance(sample, csr_array) else np.nan_to_num(sample))
    above, below = (np.count_nonzero(side.data) for side in (triu(entries, 1), tril(entries, -1)))
    filled = "upper" if above else "lower"
    if min(above, below) == 0 and max(above, below) >= min(3, sample.shape[0]) and half != filled:
        raise InputError(
            f"{what} seems to have values only in its {filled} triangle. "
            f"If they stand for a symmetric matrix, use {other_flags}--layout {filled}."
        )


def _is_symmetric(sample: _Sample) -> bool:
    """A value that is not finite is left for the scan to judge."""
    with np.errstate(invalid="ignore"):
        pair = sample - sample.T, sample
    difference, largest = (
        np.abs(_finite(one if isinstance(one, np.ndarray) else one.data)).max(initial=0)
        for one in pair
    )
    return bool(difference <= _TOLERANCE * largest)


def _finite(values: Any) -> Floats:
    return np.where(np.isfinite(values), values, 0)


def _diagonal_end(sample: _Sample, half: Half | None) -> int:
    """-1 if a row's diagonal entry is typically among its least, 1 if among its largest, else 0.

    It goes by rank, as computed distances often have noise, a shift or garbage on their diagonal.
    """
    if isinstance(sample, csr_array):
        sample = sample[: math.isqrt(_ENTRIES), : math.isqrt(_ENTRIES)].toarray()
    if half:
        is_read = np.tri(len(sample), dtype=bool)
        sample = np.where(is_read if half == "lower" else is_read.T, sample, sample.T)
    diagonal = _finite(sample.diagonal())[:, None]
    others = np.where(np.eye(len(sample), dtype=bool), np.nan, sample)
    below = (others < diagonal).sum(axis=1)
    above = (others > diagonal).sum(axis=1)
    differs = below + above > 0
    if not differs.any():
        return 0 if diagonal.any() else -1
    share_below = np.median(below[differs] / (below + above)[differs])
    # In a graph, most of a row is as low as its diagonal, and a few loops mark it as a kernel.
    has_loops = diagonal.max() > _NEGLIGIBLE * _finite(sample).max()
    is_graph = has_loops and np.median((others == diagonal).mean(axis=1)) > 0.5
    return int(share_below >= 1 - _EXTREME) - int(share_below <= _EXTREME and not is_graph)


def _samples(matrices: Input, budget: Budget) -> Iterator[tuple[str, _Sample]]:
    """Each layer's name, for messages, and its sample."""
    source = matrices.source
    job = f"Reading {source.origin}"
    if source.is_sparse:
        budget.grant(job, source.read_cost(2 * _ENTRIES))
        block = next(source.row_blocks(2 * _ENTRIES))
        yield source.origin, block[:, : block.shape[0]].astype(np.float64)
        return
    budget.grant(job, _dense_memory(source))
    layers, size, _ = source.shape
    depth, height, width = source.chunks
    # The four corners, unless chunks are so few that decoding theirs would repeat much of the scan,
    # or two of them lie in a half that is not to be read.
    side = _side(source)
    spans = [slice(0, side)]
    if size > side and size**2 >= 64 * height * width and not matrices.half:
        spans = [slice(0, side // 2), slice(size - side // 2, size)]
    for first in range(0, layers, depth):
        group = slice(first, min(first + depth, layers))
        tiles: NDArray[Any] = np.block([[source.read(group, r, c) for c in spans] for r in spans])
        source.release()
        for layer, sample in enumerate(tiles.astype(np.float64), first):
            yield f"Layer {layer} of {source.origin}" if layers > 1 else source.origin, sample


def _side(source: DenseSource) -> int:
    return min(source.shape[1], max(16, math.isqrt(_ENTRIES // source.chunks[0])))


def _dense_memory(source: DenseSource) -> int:
    entries = source.chunks[0] * _side(source) ** 2
    return source.read_cost(entries) + _SAMPLE_BYTES * entries


def doubt_chunks(
    source: Dense | Sparse, array: Array, survey: ChunkSurvey, is_kernel: bool, half: str | None
) -> Iterator[str]:
    """Refuse gaps in one of a source's arrays that must be damage, and warn of any others.

    If only the "upper" or the "lower" `half` of a square is read, the other's chunks may be absent.
    """
    if half and not source.is_sparse:
        survey = _excusing_other_half(source, survey, half)
    if survey.present.all():
        return
    if not source.is_sparse and is_kernel:
        _require_diagonal(source, survey)
    elif source.is_sparse and array.size == source.stored:  # not its pointers
        require_entries(array, survey)
    yield (
        f"{array.origin}: {np.count_nonzero(~survey.present)} of {survey.present.size} chunks "
        f"are not stored, such as chunk {_first(survey, ~survey.present)}, and read as "
        f"{survey.fill!s:.20}. That is normal only if they held nothing else."
    )


def _excusing_other_half(square: Dense, survey: ChunkSurvey, half: str) -> ChunkSurvey:
    _, height, width = square.arrange(survey.cell)
    tops, lefts = np.ogrid[: square.shape[1] : height, : square.shape[2] : width]
    is_unread = lefts + width <= tops if half == "upper" else tops + height <= lefts
    present = survey.present.copy()
    square.as_stack(present)[:, is_unread] = True
    return replace(survey, present=present)


def _require_diagonal(kernel: Dense, survey: ChunkSurvey) -> None:
    _, height, width = kernel.arrange(survey.cell)
    steps = np.union1d(*(np.arange(0, kernel.shape[1], side) for side in (height, width)))
    diagonal = np.zeros_like(survey.present)
    kernel.as_stack(diagonal)[:, steps // height, steps // width] = True
    lost = diagonal & ~survey.present
    if lost.any():
        raise _missing(kernel.array, _first(survey, lost), "part of the kernel's diagonal")


def require_entries(vector: Array, survey: ChunkSurvey | None) -> None:
    """For a sparse matrix's values or indices, or for ids."""
    if survey is None or survey.present.all():
        return
    cell = math.prod(survey.cell)
    first = int(survey.present.argmin()) * cell
    if vector.is_text or min(cell, vector.size - first) > _PLAUSIBLE_RUN:
        raise _missing(vector, _first(survey, ~survey.present), "some of its entries")


def _first(survey: ChunkSurvey, chosen: NDArray[Any]) -> str:
    return survey.name(tuple(map(int, np.unravel_index(chosen.argmax(), chosen.shape))))


def _missing(array: Array, chunk: str, content: str) -> InputError:
    return InputError(
        f"{array.origin} lacks chunk {chunk}, which holds {content}. Copy or save it again."
    )
