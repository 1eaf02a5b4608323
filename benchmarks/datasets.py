"""The labelled sets, read from the folder that MKCF_DATA names (see docs/contributing.md)."""

import os
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

_NAMES = {
    "kernels": "ar10p cornell football heart jaffe politicsuk texas washington wisconsin_kernels "
    "yale_kernels",
    "views": "100leaves 3sources bbc4view bbcsport ccv cub landuse21 mfeat movies msrc pie "
    "prokaryotic reuters1200 wikipedia",
    "text": "basehock hitech k1b medical tdt2 wap webkb4",
    "images": "alphadigs coil20 mnist4k msra25 orl semeion usps warppie",
    "cells": "bladder cbmc_rna cell_lines pancreas pbmc_rna smfish worm_neuron",
    "tables": "krvs lung_small lymphoma pendigits tox171 vehicle",
}
_FIELD_NAMES = {
    "families": "phages rrna16s scop40 astral95",
    "networks": "email cora polblogs",
    "matrices": "dud ravel hmp hgdp vowels",
    "embeddings": "banking77 clinc150 googlenews stackoverflow agnews",
    "measurements": "penguins iris wine wholesale geyser flowsom hipc_tcells pbmc700_pca "
    "mix3_harmony",
}
FAMILIES = {family: sorted(names.split()) for family, names in _NAMES.items()}  # the broad panel
FIELD = {family: names.split() for family, names in _FIELD_NAMES.items()}
# About a third of each family of the field panel, on which no default was chosen.
HELD_OUT = ("rrna16s", "polblogs", "hmp", "clinc150", "hipc_tcells", "pbmc700_pca", "wine")

MULTI_VIEW = ("mfeat", "msrc", "100leaves", "bbcsport")


def load(name, shuffle=True):
    """A set's views, kernels or distances, and its labels. Many come sorted by class."""
    with _open(name) as file:
        labels = file["y"].ravel()
        keys = {key.partition("_")[0] for key in file if key[0] in "XKD"}
        keys = sorted(keys, key=lambda key: (len(key), key))
        arrays = [file[key] if key in file else _sparse(file, key) for key in keys]
        if "source" in file:
            ends, shape = (file["source"], file["target"]), (len(labels), len(labels))
            edges = csr_array((file["value"].astype(float), ends), shape)
            arrays = [edges.maximum(edges.T)]
    if not shuffle:
        return arrays, labels
    order = np.random.default_rng(0).permutation(len(labels))
    if role(name) == "features":
        return [view[order] for view in arrays], labels[order]
    return [pairs[order][:, order] for pairs in arrays], labels[order]


def batches(name):
    """Each sample's batch, in the file's own order."""
    with _open(name) as file:
        return file["batch"]


def role(name):
    with _open(name) as file:
        if "D0" in file:
            return "distance"
        return "kernel" if "K0" in file or "source" in file else "features"


def _open(name):
    if "MKCF_DATA" not in os.environ:
        raise SystemExit("Set MKCF_DATA to the folder of labelled sets.")
    return np.load(Path(os.environ["MKCF_DATA"]) / f"{name}.npz")


def _sparse(file, key):
    parts = tuple(file[f"{key}_{part}"] for part in ("data", "indices", "indptr"))
    return csr_array(parts, shape=tuple(file[f"{key}_shape"]))
