"""The labelled sets, read from the folder that MKCF_DATA names (see docs/contributing.md)."""

import os
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

PANEL = (
    *("mnist", "mnist4k", "usps", "tdt2", "coil20", "msra25", "semeion", "pendigits"),
    *("vehicle", "hitech", "worm_neuron"),
)
MULTI_VIEW = ("mfeat", "msrc", "100leaves", "bbcsport")


def load(name, shuffle=True):
    """A set's views, dense or CSR, and its labels. Many sets come sorted by class."""
    if "MKCF_DATA" not in os.environ:
        raise SystemExit("Set MKCF_DATA to the folder of labelled sets.")
    with np.load(Path(os.environ["MKCF_DATA"]) / f"{name}.npz") as file:
        labels = file["y"].ravel()
        keys = sorted({key.partition("_")[0] for key in file if key.startswith("X")})
        views = [file[key] if key in file else _sparse(file, key) for key in keys]
    if not shuffle:
        return views, labels
    order = np.random.default_rng(0).permutation(len(labels))
    return [view[order] for view in views], labels[order]


def _sparse(file, key):
    parts = tuple(file[f"{key}_{part}"] for part in ("data", "indices", "indptr"))
    return csr_array(parts, shape=tuple(file[f"{key}_shape"]))
