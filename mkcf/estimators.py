"""scikit-learn estimators over `build_kernels`, `cluster` and `predict`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from mkcf import api
from mkcf.api.keywords import DEFAULT_STORE
from mkcf.errors import missing_extra
from mkcf.options import Method, Metric, PresetName, Scale, SearchMode

with missing_extra("sklearn", "An estimator"):
    from sklearn.base import BaseEstimator, ClusterMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data


@dataclass(repr=False, eq=False)
class _Clusterer(ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """Keeps the files of its store in memory, so that a fitted estimator can be pickled."""

    _method: ClassVar[Method]

    # An estimator that an earlier release pickled takes these defaults for what it lacks.
    n_clusters: int | Literal["auto"] = 8
    _: KW_ONLY
    n_neighbors: int | None = None
    precomputed: bool = False
    scale: Scale | None = None
    metric: Metric | None = None
    preset: PresetName = "default"
    search: SearchMode = "exact"
    n_init: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    random_state: int | np.random.RandomState | None = 0
    max_memory: int | str | None = None
    threads: int | None = None
    min_size: int | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the samples.

        Args:
            X: Samples x features, dense or sparse; or, if `precomputed`, one square kernel.
            y: Ignored.

        Returns:
            The estimator itself.

        Raises:
            ValueError: `X` or a parameter cannot be used.
            BudgetError: The work cannot fit in `max_memory`.
        """
        X = validate_data(self, X, accept_sparse=("csr", "csc"), ensure_min_samples=2)
        with TemporaryDirectory(prefix="mkcf-") as folder:
            store = Path(folder, DEFAULT_STORE)
            api.build_kernels(
                X,
                store,
                role="kernel" if self.precomputed else "features",
                neighbors=self.n_neighbors,
                scale=self.scale,
                metric=self.metric,
                preset=self.preset,
                search=self.search,
                **self._resources(),
            )
            self.result_ = api.cluster(
                store,
                self.n_clusters,
                method=self._method,
                seed=self._seed(),
                restarts=self.n_init,
                max_iter=self.max_iter,
                tol=self.tol,
                min_size=self.min_size,
                **self._terms(),
                **self._resources(),
            )
            files = filter(Path.is_file, store.rglob("*"))
            self._files = {file.relative_to(store).as_posix(): file.read_bytes() for file in files}
        self.labels_, self.confidence_ = self.result_.labels, self.result_.confidence
        self.n_clusters_: int = self.result_.run["clusters"]
        # To find that the start cannot be bettered also takes one.
        self.n_iter_: int = max(1, self.result_.run["iterations"])
        return self

    def predict(self, X: Any) -> NDArray[np.int32]:
        """Label new samples by the votes of their nearest old ones.

        Args:
            X: Their features; or, if `precomputed`, the kernel between them and the old samples.

        Returns:
            Each one's cluster.

        Raises:
            ValueError: The estimator is not fitted, or `X` does not match what it was fitted on.
        """
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=("csr", "csc"), reset=False)
        with TemporaryDirectory(prefix="mkcf-") as folder:
            store = Path(folder, DEFAULT_STORE)
            for name, content in self._files.items():
                (store / name).parent.mkdir(parents=True, exist_ok=True)
                (store / name).write_bytes(content)
            return api.predict(self.result_, X, store=store, **self._resources()).labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.pairwise = True, bool(self.precomputed)
        return tags

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)  # the same labels as --seed gives
        return int(check_random_state(self.random_state).randint(2**31))

    def _resources(self) -> dict[str, Any]:
        return {"max_memory": self.max_memory, "threads": self.threads}

    def _terms(self) -> dict[str, Any]:
        return {}


class SMKCF(_Clusterer):
    """Sparse multiple kernel concept factorization, as a scikit-learn estimator.

    A parameter that is None leaves the choice to the preset.

    Args:
        n_clusters: How many clusters to make, or "auto" to have mkcf choose.
        n_neighbors: How many to keep for each sample.
        precomputed: Whether `X` is a kernel.
        scale: How to scale the features.
        metric: How to compare them.
        preset: "paper" follows the method's paper in every step.
        search: "approx" is far faster on many samples.
        n_init: How many halvings judge the levels; or, under "paper", how many starts are tried.
        max_iter: The most iterations of the factorization.
        tol: The relative change at which it stops.
        random_state: An integer gives the same labels as that `--seed`.
        max_memory: The most that the whole process may take, in bytes or as text such as "512M".
        threads: How many to use. The default is one for each core.
        min_size: The smallest group that may be a cluster.

    Attributes:
        labels_: Each sample's cluster. They are numbered from 0 by falling size; -1 is none.
        confidence_: How firmly each sample belongs to its cluster, from 0 to 1.
        n_clusters_: How many clusters there are.
        n_iter_: How many iterations were run.
        result_: The whole `mkcf.Result`, with the factors.

    Example:
        >>> model = mkcf.SMKCF("auto").fit(X)
        >>> model.n_clusters_, model.predict(X_new)[:3]
        (10, array([2, 2, 9], dtype=int32))
    """

    _method = "smkcf"


@dataclass(repr=False, eq=False, kw_only=True)
class ASNMFSRP(_Clusterer):
    """The NMF method ASNMF-SRP, as a scikit-learn estimator.

    It has the parameters and attributes of `SMKCF`, and the weights of three terms.

    Args:
        alpha: The weight of the graph.
        beta: The weight of the relationships between features.
        sparsity: The weight of sparsity, which the paper calls lambda.

    Example:
        >>> model = mkcf.ASNMFSRP(10, alpha=100).fit(X)
        >>> model.result_.factors["top_features"][0]  # each cluster's most telling feature
    """

    _method = "asnmf-srp"

    alpha: float | None = None
    beta: float | None = None
    sparsity: float | None = None  # lambda; to scikit-learn, lambda_ would be a fitted value

    def _terms(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "beta": self.beta, "lambda_": self.sparsity}
