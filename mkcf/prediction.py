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
    """New samples' places in an earlier clustering, as `mkcf.predict` returns them.

    Samples are in the order of the input, after any stacking, joining and selecting.

    Attributes:
        labels: Each sample's cluster, as int32, numbered as in the earlier clustering. It is -1
            for a sample with no neighbour, beyond the result's threshold or under `min_confidence`.
        confidence: From 0 to 1, as float32. It is low where the sample's neighbours disagree, are
            themselves unsure, or are far away.
        ids: The samples' names, or None if the input has none. Samples that were selected from
            such an input are named by their row numbers in it.

    Example:
        >>> prediction = mkcf.predict("smkcf-k10", "new.h5ad")
        >>> cluster_of = dict(zip(prediction.ids, prediction.labels))
        >>> unlike_any = prediction.confidence < 0.25
    """

    labels: NDArray[np.int32]
    confidence: NDArray[np.float32]
    ids: Sequence[str] | None
