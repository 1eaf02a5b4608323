"""The functions behind the commands. Each imports its job only when it is called."""

from mkcf.api.clustering import build_kernels, cluster, read_kernels, sweep
from mkcf.api.results import evaluate, export, markers, predict, report

__all__ = [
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
