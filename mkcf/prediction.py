"""What a prediction gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Prediction:
    """New samples' places in an earlier clustering, in the order of the input."""

    labels: NDArray[np.int32]
    confidence: NDArray[np.float32]  # from 0 to 1
    ids: Sequence[str] | None  # if the input names its samples
