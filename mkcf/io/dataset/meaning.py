"""What an array means: features, kernels or distances, and how its pairs are laid out."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from mkcf.errors import InputError
from mkcf.io.dataset import kernel_check
from mkcf.io.formats.contents import FoundMatrix
from mkcf.io.sources import limits
from mkcf.io.sources.condensed import Condensed, Triangle
from mkcf.io.sources.dense import Dense
from mkcf.io.sources.protocol import Input
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Array, Shape
from mkcf.memory import Budget
from mkcf.options import ReadOptions

SAY_WHAT = "Say what it is: --as distance if small means near, or --as kernel if large does."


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
        shape, skips = node.shape, self.options.missing == "skip"
        if len(shape) in (1, 2):
            return Dense(node, skip_missing=skips)
        if len(shape) == 3 and self.options.role != "features":
            if self.columns is None:
                first, last = shape[1] == shape[2], shape[0] == shape[1]
            else:
                first, last = shape[2] == self.columns, shape[1] == self.columns
            if first and last:
                last = self._has_layers_last(node)
            if (first or last) and (source := Dense(node, last, skips)).layers <= limits.LAYERS:
                return source
        raise InputError(
            f"{node.origin} has shape {shape}: neither a matrix nor a stack of up to "
            f"{limits.LAYERS} kernels. Reshape it to samples x features, or pick another array "
            "with FILE::path."
        )

    def of(self, matrix: FoundMatrix, source: Dense | Sparse, name: str, kind: str) -> Input:
        """`kind` is the file's format, for messages."""
        options, shape = self.options, matrix.node.shape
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
        if not source.is_sparse and (triangle := matrix.triangle or self._triangle(source)):
            if not (role or triangle.has_diagonal):
                raise InputError(f"{source.origin} is a triangle with no diagonal. {SAY_WHAT}")
            square = Condensed(source, triangle, triangle.samples(rows * columns) or 0)
            if not (matrix.triangle or options.layout):
                kernel_check.require_upper_order(square, source, self.budget)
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
                    kernel_check.require_kernel(Input((), "kernel", Dense(cube, last)), self.budget)
                    return last
        return False


def format_shape(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def safe_name(name: str) -> str:
    """A name that can be a path in the store and a word in --kernels."""
    return re.sub(r"[^\w.+-]", "_", name.replace("/", ".")).strip(".") or "X"
