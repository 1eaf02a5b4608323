import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

import mkcf
from mkcf.jobs import markers as job
from mkcf.jobs.fitted import Fitted
from mkcf.progress import SILENT
from tests.helpers import blobs, gaussian_kernel, read_tsv, refused, run


def cells(samples=240, genes=150, seed=0):
    """Type t has more of the genes 10t to 10t + 9, and type 0 is sequenced five times as deep."""
    rng = np.random.default_rng(seed)
    types = np.arange(samples) % 3
    rates = np.where(np.arange(genes) // 10 == types[:, None], 6, 0.3)
    rates[:, -1] = 40  # abundant everywhere
    return rng.poisson(rates * np.where(types == 0, 5, 1)[:, None]), types


def plain_contrast(values, inside):
    own, rest = values[inside], values[~inside]
    spread = np.sqrt((own.var(0) + rest.var(0)) / 2 + values.var(0) / 100)
    spread[spread == 0] = np.inf
    return {
        "score": (own.mean(0) - rest.mean(0)) / spread,
        "mean_in": own.mean(0),
        "mean_out": rest.mean(0),
        "share_in": (own != 0).mean(0),
        "share_out": (rest != 0).mean(0),
    }


def assert_matches_plain(table, values, labels, described=None):
    clusters, features = np.array(table["cluster"]), np.array(table["feature"], int)
    assert set(clusters) == (described or set(labels))
    for cluster in set(clusters):
        rows = clusters == cluster
        for name, expected in plain_contrast(values, labels == cluster).items():
            found = np.array(table[name])[rows]
            np.testing.assert_allclose(found, expected[features[rows]], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize("method", ["smkcf", "gnmf"])
def test_counts_give_the_planted_genes_whatever_the_depth(form, method):
    counts, types = cells()
    result = mkcf.cluster(mkcf.build_kernels(form(counts)), 3, method=method)
    table = mkcf.markers(result)
    assert_matches_plain(table, np.log1p(1e4 * counts / counts.sum(1)[:, None]), result.labels)
    for cluster, feature in zip(table["cluster"], table["feature"], strict=True):
        assert int(feature) // 10 == np.median(types[result.labels == cluster])


def test_measurements_are_taken_as_given_and_may_be_lower():
    rng = np.random.default_rng(0)
    values = 1e9 + rng.standard_normal((90, 5))
    values[:30, 2] -= 30
    values[:, 4] = 0.1
    result = mkcf.cluster(mkcf.build_kernels(values, scale="none"), 2)
    table = mkcf.markers(result)
    assert "4" not in table["feature"]
    lowest = np.argmin(table["score"])
    assert (lowest, table["cluster"][lowest], table["feature"][lowest]) == (4, 1, "2")
    expected = plain_contrast(values - 1e9, result.labels == 1)["score"][2]
    assert table["score"][lowest] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["pixels", "late fractions"])
def test_what_only_resembles_counts_is_not_normalised(kind):
    values = cells(900, 600)[0].astype(float)
    if kind == "pixels":
        values = values.clip(max=4)
    else:
        values[-1] += 0.5  # beyond the first block
    result = mkcf.cluster(mkcf.build_kernels(values), 3)
    assert_matches_plain(mkcf.markers(result), values, result.labels)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_markers_do_not_depend_on_the_room(form):
    result = mkcf.cluster(mkcf.build_kernels(form(cells()[0])), 5)
    scan = job.ViewScan(Fitted(result, None).store, 0, result.labels, SILENT)
    assert scan.markers(5, 20, 0) == scan.markers(5, 20, 2**30)


def test_the_table_keeps_names_as_text_and_replaces_only_itself():
    points = blobs(60, 2, 2)[0]
    np.savetxt("left.csv", points, delimiter=",", header='=SUM(A1),"a\tb"', comments="")
    np.save("right.npy", -points)
    mkcf.cluster(mkcf.build_kernels(["left.csv", "right.npy"]), 2, "fit")
    mkcf.markers("fit", "markers.tsv", top=1)
    mkcf.markers("fit", "markers.tsv")
    assert run("markers", "fit").stdout == Path("markers.tsv").read_text()
    table = read_tsv("markers.tsv")
    assert " ".join(table) == "cluster view feature score mean_in mean_out share_in share_out"
    assert table["cluster"] == list("00001111")
    assert table["view"] == ["left", "left", "right", "right"] * 2
    assert set(table["feature"]) == {r"\=SUM(A1)", r"a\tb", "0", "1"}
    with pytest.raises(mkcf.InputError, match="will not replace"):
        mkcf.markers("fit", "left.csv")


def test_a_view_is_judged_on_the_samples_that_it_has():
    points, truth = blobs(80, 6, 4)
    present = (truth != 0) & (np.arange(80) > 5)
    partial = np.where(present[:, None], points[:, 3:], np.nan)
    result = mkcf.cluster(mkcf.build_kernels([points, partial], missing="skip"), 4)
    table = mkcf.markers(result)
    second = np.array(table["view"]) != table["view"][0]
    table = {name: np.array(column)[second] for name, column in table.items()}
    assert_matches_plain(table, partial[present], result.labels[present])


def test_single_samples_and_those_in_no_cluster_count_only_among_the_rest():
    values, labels = blobs(300, 6, 3)
    labels[:20], labels[20:220] = -1, 3 + np.arange(200)
    result = mkcf.cluster(mkcf.build_kernels(values), 3)
    result = replace(result, labels=labels.astype(np.int32), run=result.run | {"clusters": 203})
    assert_matches_plain(mkcf.markers(result), values, labels, described={0, 1, 2})


def test_a_store_without_features_is_explained():
    points = blobs(60)[0]
    with pytest.raises(mkcf.InputError, match="from kernels or distances"):
        mkcf.markers(mkcf.cluster(mkcf.build_kernels(gaussian_kernel(points)), 4))
    with pytest.raises(mkcf.InputError, match="--no-features"):
        mkcf.markers(mkcf.cluster(mkcf.build_kernels(points, "bare.zarr", features=False), 4))


def test_one_cluster_has_no_markers():
    assert mkcf.markers(mkcf.cluster(mkcf.build_kernels(blobs(60)[0]), 1))["feature"] == []


def test_sums_too_large_for_the_budget_are_taken_in_turns():
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(400), 20)
    columns = rows % 40 * 10_000 + rng.integers(30, size=len(rows))
    wide = csr_array((np.ones(len(rows)), (rows, columns)), (400, 400_000))
    mkcf.cluster(mkcf.build_kernels(wide, scale="unit"), 40, "fit")  # 366 MiB of sums
    least = re.search(r"--max-memory (\d+)M", refused("markers", "fit", "--max-memory", "100M"))[1]
    done = run("markers", "fit", "--max-memory", f"{least}M")
    assert done.peak_mib <= int(least) < 320
    assert done.stdout.count("\n") == 401
