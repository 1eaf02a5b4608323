"""What a clustering and a prediction give back."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Result:
    """One clustering, as `mkcf.cluster` returns it. Samples are in the order of the input.

    Attributes:
        labels: Each sample's cluster, as int32. Clusters are numbered from 0 by falling size. A
            sample in no cluster has -1.
        confidence: How firmly each sample belongs to its cluster, from 0 to 1, as float32.
        trace: The columns of trace.tsv, with a row for the start and one for each iteration.
        factors: The matrices of factors.zarr by name, with a column for each cluster. SMKCF gives
            `U` and `top_samples`; the NMF methods also give `V` and `top_features`. SMKCF's `U`
            is held sparse until it is first read, and then takes 4 bytes for each sample and
            cluster.
        run: The content of run.json: the options as they were used, the clusters' sizes, the
            kernels' weights and the cost.
        levels: Up to six nested clusterings by name, such as `k4`, from coarse to fine. One of them
            is `labels`. Only the default SMKCF gives any.
        clusters: The columns of clusters.tsv: each `cluster`, its `size`, the id of its
            `representative`, and its median `confidence`.

    Example:
        >>> result = mkcf.cluster("kernels.zarr", 10)
        >>> doubtful = result.labels[result.confidence < 0.5]
        >>> most_typical = result.factors["top_samples"][0]  # one sample of each cluster
    """

    labels: NDArray[np.int32]
    confidence: NDArray[np.float32]
    trace: Mapping[str, Sequence[float]]
    factors: Mapping[str, NDArray[Any]]
    run: dict[str, Any]
    levels: Mapping[str, NDArray[np.int32]] = field(default_factory=dict)
    clusters: Mapping[str, Any] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A result that was pickled before 0.3.0 lacks the last two."""
        vars(self).update({"levels": {}, "clusters": {}} | state)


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


class Factors(UserDict[str, Any]):
    """Matrices with a column for each cluster. A sparse one becomes dense when it is first read.

    mkcf itself goes through `data` or `held_arrays`, and so never makes one dense.
    """

    def __getitem__(self, name: str) -> NDArray[Any]:
        self.data[name] = matrix = dense(self.data[name])
        return matrix

    def reorder(self, order: NDArray[np.integer]) -> None:
        """Make column `order[c]` the new column c."""
        for name, held in self.data.items():
            self.data[name] = held[:, order] if hasattr(held, "toarray") else held.take(order, -1)


def held_arrays(result: Result) -> dict[str, NDArray[Any] | csr_array]:
    """The arrays of factors.zarr, each dense or sparse as the result holds it."""
    factors = result.factors  # a plain dict in a result that 0.1.0 pickled
    held = factors.data if isinstance(factors, Factors) else factors
    levels = {f"levels/{name}": labels for name, labels in result.levels.items()}
    return {"labels": result.labels, "confidence": result.confidence, **held, **levels}


def dense(block: NDArray[Any] | csr_array) -> NDArray[Any]:
    return block.toarray() if hasattr(block, "toarray") else block
