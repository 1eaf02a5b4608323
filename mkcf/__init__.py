"""Cluster data whose kernels do not fit in memory. docs/python.md describes these names."""

from mkcf.api import build_kernels, cluster, read_kernels, sweep
from mkcf.errors import BudgetError, InputError, MkcfError, UsageError
from mkcf.progress import Reporter
from mkcf.result import Result
from mkcf.version import __version__

__all__ = [
    "BudgetError",
    "InputError",
    "MkcfError",
    "Reporter",
    "Result",
    "UsageError",
    "__version__",
    "build_kernels",
    "cluster",
    "read_kernels",
    "sweep",
]
