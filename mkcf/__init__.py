"""Cluster data whose kernels do not fit in memory. docs/python.md describes these names."""

from typing import TYPE_CHECKING, Any

from mkcf.api import (
    build_kernels,
    cluster,
    evaluate,
    export,
    markers,
    predict,
    read_kernels,
    report,
    sweep,
)
from mkcf.errors import BudgetError, InputError, MkcfError, UsageError
from mkcf.progress import Reporter
from mkcf.result import Prediction, Result
from mkcf.version import __version__

if TYPE_CHECKING:
    from mkcf.estimators import ASNMFSRP as ASNMFSRP
    from mkcf.estimators import SMKCF as SMKCF

__all__ = [
    "BudgetError",
    "InputError",
    "MkcfError",
    "Prediction",
    "Reporter",
    "Result",
    "UsageError",
    "__version__",
    "build_kernels",
    "cluster",
    "evaluate",
    "export",
    "markers",
    "predict",
    "read_kernels",
    "report",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """The estimators need scikit-learn, so they are imported only when asked for."""
    if name not in ("ASNMFSRP", "SMKCF"):
        raise AttributeError(f"module 'mkcf' has no attribute {name!r}")
    from mkcf import estimators

    return getattr(estimators, name)
