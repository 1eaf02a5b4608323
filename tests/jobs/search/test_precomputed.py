"""Matrices of pairs, from any layout to the same lists, and from any refusal to the clusters."""

import contextlib
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mkcf
from mkcf.core.metrics import scores
from mkcf.core.parallel import Pool
from mkcf.io.dataset.loading import open_dataset
from mkcf.jobs.search.base import SearchContext
from mkcf.jobs.search.precomputed import PrecomputedSearch
from mkcf.memory import Budget
from mkcf.options import BuildOptions, ReadOptions
from tests import twins
from tests.helpers import blobs, gaussian_kernel, squared_distances
from tests.io import layouts
from tests.io.forms import saved, zarr_array
from tests.io.layouts import LAYOUTS, WITH_DIAGONAL, labelled, lower, named, text
from tests.jobs.build.test_kernels import assert_same_stores, stored
from tests.jobs.search.common import Heard, assert_best_forest

POINTS, TRUTH = blobs(90, clusters=3)
D, K = squared_distances(POINTS), gaussian_kernel(POINTS)
NEAR = np.quantile(D, 0.25) > D


def npy(values, path="m.npy"):
    return saved(path, np.save, values)


def tied(samples, levels, seed=0):
    """Symmetric, and full of ties."""
    values = np.triu(np.random.default_rng(seed).integers(1, 1 + levels, size=(samples, samples)))
    return (values + np.triu(values, 1).T) / 2


def with_gaps_and_diagonal(matrix, has_gaps, diagonal):
    matrix = np.where(has_gaps & (matrix == 1), np.nan, matrix)
    np.fill_diagonal(matrix, diagonal)
    return matrix


def outcome_of(spec, width, **options):
    """All that a store's kernels are made from. Unlike a whole build, it is quick."""
    with open_dataset([spec], ReadOptions(**options), Budget()) as dataset, Pool() as pool:
        context = SearchContext(width, 2**26, pool, None, None)
        search = PrecomputedSearch(dataset.inputs[0], context, BuildOptions(neighbors=width))
        finds = [f for part in range(len(search.work)) for _, f in search.run(part, lambda _: None)]
        return search.finish(0, lambda kind: (f for f in finds if isinstance(f, kind)))


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=6)
@given(
    matrix=st.builds(tied, st.integers(10, 30), st.sampled_from([3, 50]), st.integers(0, 99)),
    role=st.sampled_from(["kernel", "distance"]),
    has_gaps=st.booleans(),
    width=st.sampled_from([1, 6]),
)
def test_every_layout_gives_the_lists_and_links_of_its_square(
    layout, matrix, role, has_gaps, width
):
    diagonal = 99 * (layout in WITH_DIAGONAL and role == "kernel")
    matrix = with_gaps_and_diagonal(matrix, has_gaps, diagonal)
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        spec, needed = LAYOUTS[layout](matrix)
        outcome = outcome_of(spec, width, role=role, missing="skip" if has_gaps else None, **needed)
    lists = outcome.read(slice(0, len(matrix)))
    nearness = np.nan_to_num(matrix if role == "kernel" else -matrix, nan=-np.inf)
    np.fill_diagonal(nearness, -np.inf)
    assume(outcome.ranking.unrelated is None)
    nearest = twins.neighbors(nearness, width)
    expected = np.take_along_axis(nearness, nearest, 1)
    is_filled = expected > -1000
    assert_array_equal(lists.indices, np.where(is_filled, nearest, -1))
    assert_array_equal(lists.scores, np.where(is_filled, expected, -np.inf))
    assert_array_equal(lists.diagonal, diagonal)
    assert_best_forest(outcome.links, nearness)


@pytest.mark.parametrize(
    ("role", "diagonal", "forms"),
    [("kernel", 99, WITH_DIAGONAL), ("distance", 0, layouts.WITHOUT_DIAGONAL)],
    ids=["kernel", "distance"],
)
def test_every_layout_gives_the_store_of_its_square(role, diagonal, forms):
    matrix = with_gaps_and_diagonal(tied(25, 4), True, diagonal)
    options = {"role": role, "missing": "skip", "neighbors": 6, "preset": "paper"}
    square = Path(mkcf.build_kernels(matrix, "square.zarr", **options)).resolve()
    for layout, write in forms.items():
        Path(layout).mkdir()
        with contextlib.chdir(layout):
            spec, needed = write(matrix)
            assert_same_stores(square, mkcf.build_kernels(spec, **options, **needed))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Distances that make several parts, and the store of their square."""
    matrix = (2 * tied(3600, 200)).astype(np.uint8)
    np.fill_diagonal(matrix, 0)
    output = tmp_path_factory.mktemp("pairs") / "square.zarr"
    return matrix, mkcf.build_kernels(matrix, output, role="distance")


def large_layouts(matrix):
    yield npy(layouts.condensed(matrix)), {}
    yield zarr_array(np.tril(matrix), chunks=(500, 300)), {"layout": "lower"}


def test_shares_of_a_triangle_merge_and_a_lost_part_is_redone(large):
    for number, (spec, options) in enumerate(large_layouts(large[0])):
        options |= {"role": "distance", "output": f"{number}.zarr"}
        for part in ("2/2", "1/2"):
            mkcf.build_kernels(spec, part=part, **options)
        first, *others = sorted(Path(f"{number}.zarr.partial").glob("parts-*/*.npz"))
        assert len(others) >= 2
        first.unlink()
        assert_same_stores(mkcf.build_kernels(spec, **options), large[1])


def test_workers_of_dask_read_triangles_and_edges(large):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=2, protocol="tcp://", **local) as cluster:
        common = {"role": "distance", "force": True, "scheduler": cluster.scheduler_address}
        for spec, options in large_layouts(large[0]):
            assert_same_stores(mkcf.build_kernels(spec, **common, **options), large[1])
        spec, options = LAYOUTS["named edges"](D)
        square = mkcf.build_kernels(D, "square.zarr", role="distance")
        assert_same_stores(square, mkcf.build_kernels(spec, **common, **options))


def hubs():
    rng = np.random.default_rng(0)
    counts = rng.random((240, 60)) + 0.6 * (np.arange(60) % 3 == np.arange(240)[:, None] % 3)
    counts *= np.exp(rng.normal(0, 2, (240, 1)))
    return counts @ counts.T


def near_edges(values, header=(), names=range(90)):
    rows = [(names[i], names[j], *values(i, j)) for i, j in np.argwhere(np.triu(NEAR))]
    return text("m.tsv", [header] * bool(header) + rows)


WORDS = [f"n{row}" for row in range(90)]
# Each file, and the options that its messages must name, one message after another.
ADVICE = {
    "distances": (lambda: npy(D), ["--as distance"]),
    "a dirty diagonal": (lambda: npy(D + np.diag(50.0 * (np.arange(90) < 3))), ["--as distance"]),
    "shifted distances": (lambda: npy(D - 40), ["--as distance"]),
    "a vector": (lambda: npy(layouts.condensed(D)), ["--as distance"]),
    "one triangle": (lambda: npy(np.triu(D)), ["--as distance --layout upper"]),
    "a blank triangle": (
        lambda: text("m.csv", labelled(np.where(np.tri(90, k=-1), "", K.astype(str))), ","),
        ["--as kernel --layout upper"],
    ),
    "NaN": (lambda: npy(np.where(NEAR, K, np.nan)), ["--missing skip"]),
    "PHYLIP with NA": (
        lambda: text("m.phy", [[90], *named(lower(np.where(NEAR, K, np.nan), False))]),
        ["--as kernel", "--missing skip"],
    ),
    "a ragged triangle": (lambda: text("m.txt", lower(D, False)), ["--as distance"]),
    "numbered edges": (
        lambda: near_edges(lambda i, j: [D[i, j]]),
        ["--layout edges", "--as distance"],
    ),
    "edges without values": (lambda: near_edges(lambda i, j: []), ["--layout edges"]),
    "edges with several values": (
        lambda: near_edges(lambda i, j: [i, K[i, j]], ["source", "target", "n", "2nd"], WORDS),
        ["--layout edges", "--as kernel", "--value-column=2nd"],
    ),
    "samples in columns": (
        lambda: text("m.tsv", [["gene_id", *WORDS], *named(POINTS.T)]),
        ["--transpose"],
    ),
    "hubs": (lambda: npy(hubs()), ["--kernel-scale unit"]),
}


@pytest.mark.parametrize("case", ADVICE)
def test_advice_leads_to_the_planted_clusters(case):
    write, steps = ADVICE[case]
    spec, options = write(), {}

    def messages():
        try:
            mkcf.build_kernels(spec, force=True, reporter=(heard := Heard()), **options)
        except mkcf.InputError as error:
            return str(error)
        return heard.warnings

    for step in steps:
        said = messages()
        for flag, value in re.findall(r"--([\w-]+)(?:[ =](\w+))?", step):
            assert f"--{flag}" + f" {value}" * (" " in step) in said
            options["role" if flag == "as" else flag.replace("-", "_")] = value or True
    assert not messages()
    truth = np.arange(240) % 3 if case == "hubs" else TRUTH
    if case == "edges with several values":
        truth = TRUTH[[WORDS.index(name) for name in stored("ids")]]
    assert scores(mkcf.cluster("kernels.zarr", 3).labels, truth)["acc"] == 1


@pytest.mark.parametrize(
    ("matrix", "role"),
    [(-D, None), (K - 0.9, None), (np.where(NEAR, D, np.inf), "distance")],
    ids=["negated distances", "partly below zero", "infinite distances"],
)
def test_values_below_zero_or_infinite_are_clustered_and_predicted(matrix, role):
    store = mkcf.build_kernels(matrix[:70, :70], role=role, reporter=(heard := Heard()))
    old = mkcf.cluster(store, 3, "result")
    new = mkcf.predict("result", matrix[70:, :70])
    assert scores(np.r_[old.labels, new.labels], TRUTH)["acc"] == 1
    assert np.median(new.confidence) > 0.5
    assert not heard.warnings


@pytest.mark.parametrize("layout", ["plain text", "upper Zarr", "GCTA binary"])
@pytest.mark.parametrize("scale", ["unit", "centered"])
def test_a_scaled_linear_kernel_is_ranked_by_cosine(layout, scale):
    points = POINTS + 3
    spec, options = LAYOUTS[layout](points @ points.T)
    mkcf.build_kernels(spec, kernel_scale=scale, **options)
    points -= points.mean(axis=0) * (scale == "centered")
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    nearest = twins.neighbors(cosines := points @ points.T, 20)
    assert_array_equal(stored("rankings/0/indices"), nearest)
    assert_allclose(stored("rankings/0/values"), np.take_along_axis(cosines, nearest, 1), 1e-6)


def test_a_scaled_list_of_edges_is_ranked_as_its_square():
    kernel = (POINTS + 3) @ (POINTS + 3).T
    edges = text("k.tsv", [(i, j, kernel[i, j]) for i, j in np.argwhere(np.tri(90))])
    options = {"role": "kernel", "kernel_scale": "unit"}
    square = mkcf.build_kernels(np.tril(kernel) + np.tril(kernel, -1).T, "square.zarr", **options)
    assert_same_stores(square, mkcf.build_kernels(edges, layout="edges", **options))


@pytest.mark.parametrize("scale", ["unit", "centered"])
def test_new_samples_are_scaled_as_the_old_were(scale):
    kernel = hubs()
    old = mkcf.cluster(mkcf.build_kernels(kernel[:180, :180], kernel_scale=scale), 3, "result")
    labels = mkcf.predict("result", kernel[:, :180]).labels
    assert_array_equal(labels[:180], old.labels)


def test_a_threshold_on_a_scaled_kernel_cannot_be_tested_without_the_new_diagonal():
    kernel = hubs()
    store = mkcf.build_kernels(kernel[:180, :180], kernel_scale="unit")
    with pytest.raises(mkcf.InputError, match="each new sample's similarity to itself"):
        mkcf.predict(mkcf.cluster(store, threshold=0.9), kernel[180:, :180])


CENTERED = pytest.mark.xfail(reason="0.44: centred, the rows differ most by size", strict=True)


@pytest.mark.parametrize(
    ("scale", "floor"), [("unit", 0.99), pytest.param("centered", 0.6, marks=CENTERED)]
)
def test_scaling_a_kernel_shows_the_kinds_behind_the_sizes(scale, floor):
    kernel = hubs()
    old = mkcf.cluster(mkcf.build_kernels(kernel[:180, :180], kernel_scale=scale), 3, "result")
    labels = np.r_[old.labels, mkcf.predict("result", kernel[180:, :180]).labels]
    assert scores(labels, np.arange(240) % 3)["acc"] > floor


def test_a_table_of_new_samples_may_have_gaps_and_any_names():
    names = ["label", "id", "target", *WORDS[3:]]
    rows = named(np.where(NEAR, K, np.nan)[:, :70], names)
    spec = text("old.csv", [["", *names[:70]], *rows[:70]], ",")
    old = mkcf.cluster(mkcf.build_kernels(spec, missing="skip"), 3, "result")
    spec = text("new.csv", [["", *names[:70]], *rows[70:]], ",")
    new = mkcf.predict("result", spec, missing="skip")
    assert scores(np.r_[old.labels, new.labels], TRUTH)["acc"] == 1
    assert list(new.ids) == names[70:]


@pytest.mark.parametrize("layout", [None, "upper"])
def test_the_estimate_of_a_long_build_names_the_half_scan(layout, monkeypatch):
    monkeypatch.setattr("mkcf.jobs.build.plan.SLOW_SECONDS", 0)
    mkcf.build_kernels(K, layout=layout, dry_run=True, reporter=(heard := Heard()))
    assert ("--layout upper reads only half" in heard.notes) == (layout is None)


def test_shares_of_a_list_of_edges_merge():
    spec, options = LAYOUTS["named edges"](D)
    for part in ("2/2", "1/2", None):
        mkcf.build_kernels(spec, part=part, role="distance", reporter=(heard := Heard()), **options)
    assert "1 of 1 parts were done" in heard.notes
    assert_same_stores(mkcf.build_kernels(D, "square.zarr", role="distance"), "kernels.zarr")


def test_a_constant_kernel_gives_a_warning_and_no_confidence():
    store = mkcf.build_kernels(np.ones((50, 50)), reporter=(heard := Heard()))
    assert "50 of 50 samples have the same value" in heard.warnings
    assert not mkcf.cluster(store, 2).confidence.any()


@pytest.mark.parametrize(
    ("matrix", "option", "value"),
    [
        (K, "scale", "unit"),
        (K, "metric", "cosine"),
        (K, "search", "approx"),
        (layouts.condensed(K), "transpose", True),
        (K, "delimiter", ","),
        (K, "encoding", "cp1252"),
        (K, "value_column", "3"),
        (POINTS, "kernel_scale", "unit"),
    ],
)
def test_an_option_without_effect_gets_a_warning(matrix, option, value):
    options = {option: value, "role": "kernel" if matrix.ndim == 1 else None}
    mkcf.build_kernels(matrix, dry_run=True, reporter=(heard := Heard()), **options)
    (warning,) = heard.warnings.splitlines()
    assert re.match(f"--{option.replace('_', '-')} .*has no effect", warning)
