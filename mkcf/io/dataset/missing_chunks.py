"""Missing chunks. They read as a fill value, and healthy stores leave out all-zero chunks too."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.errors import InputError
from mkcf.io.sources.dense import Dense
from mkcf.io.sources.sparse import Sparse
from mkcf.io.sources.tree import Array, ChunkSurvey

_PLAUSIBLE_RUN = 16  # of zeros among a sparse matrix's values or indices


def check(
    source: Dense | Sparse, is_kernel: bool, half: str | None = None
) -> tuple[list[Any], list[str]]:
    """Refuse gaps that must be damage. Returns stamps for the fingerprint, and warnings.

    If only the "upper" or the "lower" `half` of a square is read, the other's chunks may be absent.
    """
    stamps, warnings = [], []
    for array in [source.array] if not source.is_sparse else source.parts:
        survey = array.survey()
        if survey and half and not source.is_sparse:
            survey = _excusing_other_half(source, survey, half)
        if not source.is_sparse and is_kernel:
            _require_diagonal(source, survey)
        elif source.is_sparse and array.size == source.stored:  # not its pointers
            require_entries(array, survey)
        stamps.append(survey and survey.stamp)
        warnings += _warn_of_gaps(array, survey)
    return stamps, warnings


def _excusing_other_half(square: Dense, survey: ChunkSurvey, half: str) -> ChunkSurvey:
    _, height, width = square.arrange(survey.cell)
    tops, lefts = np.ogrid[: square.shape[1] : height, : square.shape[2] : width]
    is_unread = lefts + width <= tops if half == "upper" else tops + height <= lefts
    present = survey.present.copy()
    square.as_stack(present)[:, is_unread] = True
    return replace(survey, present=present)


def _warn_of_gaps(array: Array, survey: ChunkSurvey | None) -> list[str]:
    if survey is None or survey.present.all():
        return []
    return [
        f"{array.origin}: {np.count_nonzero(~survey.present)} of {survey.present.size} chunks are "
        f"not stored, such as chunk {_first(survey, ~survey.present)}, and read as "
        f"{survey.fill!s:.20}. That is normal only if they held nothing else."
    ]


def _require_diagonal(kernel: Dense, survey: ChunkSurvey | None) -> None:
    if survey is None or survey.present.all():
        return
    _, height, width = kernel.arrange(survey.cell)
    steps = np.union1d(*(np.arange(0, kernel.shape[1], side) for side in (height, width)))
    diagonal = np.zeros_like(survey.present)
    kernel.as_stack(diagonal)[:, steps // height, steps // width] = True
    if (lost := diagonal & ~survey.present).any():
        raise _missing(kernel.array, _first(survey, lost), "part of the kernel's diagonal")


def require_entries(vector: Array, survey: ChunkSurvey | None) -> None:
    """For a sparse matrix's values or indices, or for ids."""
    if survey is None or survey.present.all():
        return
    first = int(survey.present.argmin()) * (cell := math.prod(survey.cell))
    if vector.is_text or min(cell, vector.size - first) > _PLAUSIBLE_RUN:
        raise _missing(vector, _first(survey, ~survey.present), "some of its entries")


def _first(survey: ChunkSurvey, chosen: NDArray[Any]) -> str:
    return survey.name(tuple(map(int, np.unravel_index(chosen.argmax(), chosen.shape))))


def _missing(array: Array, chunk: str, content: str) -> InputError:
    return InputError(
        f"{array.origin} lacks chunk {chunk}, which holds {content}. Copy or save it again."
    )
