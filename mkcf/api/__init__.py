"""The functions behind the commands. Each imports its job only when it is called."""

from mkcf.api.build import build_kernels, read_kernels
from mkcf.api.clustering import cluster, sweep
from mkcf.api.keywords import DEFAULT_STORE, ClusterKeywords, KernelFormat, Location, ReadKeywords
from mkcf.api.results import evaluate, export, markers, predict, report

__all__ = [
    "DEFAULT_STORE",
    "ClusterKeywords",
    "KernelFormat",
    "Location",
    "ReadKeywords",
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
