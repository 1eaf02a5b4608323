"""Matrices of zeros and ones that are saved beside the views: masks, and one-hot labels."""

import re
from dataclasses import replace

import numpy as np

from mkcf.io.formats.contents import LABEL_NAME, Contents, FoundMatrix
from mkcf.io.sources.tree import Array
from mkcf.memory import MIB

_TRUTH_NAME = re.compile(f"{LABEL_NAME.pattern}|y|gt|gnd")
_JUDGED_SIDE = 512  # of the corner by which a matrix is judged
_JUDGING_BYTES = 16 * MIB


def without_indicators(contents: Contents) -> Contents:
    """Leave them out, each with a warning."""
    views, warnings = [], []
    for matrix in contents.matrices:
        purpose = _apparent_purpose(matrix, others=len(contents.matrices) - 1)
        if purpose and isinstance(matrix.node, Array) and _starts_binary(matrix.node):
            warnings.append(
                f"{matrix.node.origin} is left out, as its zeros and ones look like {purpose}. "
                "If it is data, name it as a further input."
            )
        else:
            views.append(matrix)
    return replace(contents, matrices=views, warnings=warnings) if views else contents


def _apparent_purpose(matrix: FoundMatrix, others: int) -> str | None:
    """What a matrix's name or shape suggests, unless it lies in a group or a cell of views."""
    if "/" in matrix.name or len(matrix.node.shape) != 2:
        return None
    if others and _TRUTH_NAME.fullmatch(matrix.name[:99]):
        return "labels"
    if others > 1 and min(matrix.node.shape) == others:
        return f"a mask of which samples the {others} other matrices hold"
    return None


def _starts_binary(matrix: Array) -> bool:
    if matrix.read_cost(_JUDGED_SIDE**2) > _JUDGING_BYTES:
        return False
    corner = matrix.read(tuple(slice(0, min(length, _JUDGED_SIDE)) for length in matrix.shape))
    return bool(np.isin(corner, (0, 1)).all())
