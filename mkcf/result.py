"""What a clustering gives back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Result:
    """One clustering, with the samples in the order of the input."""

    labels: NDArray[np.int32]  # 0..C-1, by falling size
    confidence: NDArray[np.float32]  # from 0 to 1
    trace: Mapping[str, Sequence[float]]  # the columns of trace.tsv
    factors: Mapping[str, NDArray[Any]]  # the arrays of factors.zarr
    run: dict[str, Any]  # run.json
