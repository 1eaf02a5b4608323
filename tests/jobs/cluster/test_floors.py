"""Accuracy on small labelled sets, a little below what docs/accuracy.md reports."""

import numpy as np
import pytest

import mkcf
from benchmarks import datasets
from benchmarks.accuracy import classes, mistakes_caught, truth
from tests.helpers import needs_data
from tests.jobs.cluster.common import accuracy, built, clustered

SET_FLOORS = {
    "usps": 0.95,
    "coil20": 0.9,
    "mnist4k": 0.76,
    "pendigits": 0.82,
    "bbcsport": 0.96,
    "100leaves": 0.93,
}
BELOW_FLOOR = {
    "pendigits": pytest.mark.xfail(reason="0.80: rare styles take clusters", strict=True)
}
# A few small sets of each family, with floors for the mean ACC and the mean ARI under -k auto.
FAMILY_FLOORS = {
    "kernels": ("cornell texas washington yale_kernels", 0.49, 0.19),
    "views": ("3sources msrc", 0.83, 0.55),
    "text": ("basehock medical", 0.64, 0.15),
    "images": ("orl warppie", 0.82, 0.75),
    "cells": ("cbmc_rna pancreas", 0.69, 0.55),
    "tables": ("lung_small tox171", 0.62, 0.27),
}


@needs_data
@pytest.mark.parametrize(
    ("name", "floor"),
    [pytest.param(*pair, marks=BELOW_FLOOR.get(pair[0], ())) for pair in SET_FLOORS.items()],
)
def test_accuracy_floor(name, floor):
    result = clustered(datasets.load(name)[0], classes(name))
    assert accuracy(result, truth(name)) >= floor


@needs_data
@pytest.mark.parametrize("family", datasets.FAMILIES)
def test_each_family_keeps_its_floors(family):
    (names, *floors), found = FAMILY_FLOORS[family], []
    for name in names.split():
        store = built(datasets.load(name)[0], role=datasets.role(name))
        given, auto = (mkcf.cluster(store, count) for count in (classes(name), "auto"))
        found.append([accuracy(given, truth(name)), mkcf.evaluate(auto, truth(name))["ari"]])
    assert (np.mean(found, axis=0) >= floors).all()


@needs_data
def test_the_least_confident_tenth_holds_many_of_the_mistakes():
    result = clustered(datasets.load("usps")[0], 10)
    assert mistakes_caught(result.labels, result.confidence, truth("usps")) > 0.5
