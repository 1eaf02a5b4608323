"""A position is not an id: samples are paired by place only where both sides have an order."""

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import mkcf
from mkcf.io.ids import escape
from tests.helpers import blobs, gaussian_kernel
from tests.io import layouts
from tests.io.dataset.common import assembled, lines
from tests.io.forms import annotated, refusal

POINTS, TRUTH = blobs(60, clusters=2)
KERNEL = gaussian_kernel(POINTS)
NAMES = layouts.names_for(POINTS)
EDGES = {"layout": "edges", "role": "kernel"}


def test_named_edges_have_no_order_until_ids_give_one():
    edges = layouts.edges(KERNEL, NAMES)
    np.save("x.npy", POINTS)
    np.save("y.npy", TRUTH)
    for specs, options in [
        (["x.npy"], {}),
        ([], {"keep_samples": "y.npy"}),
        ([], {"batch": "y.npy"}),
    ]:
        assert "no order" in refusal(edges, *specs, **options, **EDGES)
        found = assembled(edges, *specs, ids=lines("ids.txt", *NAMES), **options, **EDGES)
        assert found.ids == [
            n for n, y in zip(NAMES, TRUTH, strict=True) if y or "keep_samples" not in options
        ]
    result = mkcf.cluster(mkcf.build_kernels(edges, **EDGES), 2, "fit")
    for labels in (result, "fit", "fit/labels.tsv"):
        with pytest.raises(mkcf.InputError, match="no order"):
            mkcf.evaluate(labels, "y.npy")
    pd.Series(TRUTH, NAMES).to_csv("y.csv")
    assert mkcf.evaluate("fit", "y.csv")["ari"] == 1


def test_row_numbers_lead_back_to_rows_and_never_to_names():
    kept = np.arange(60) % 4 > 0
    np.save("mask.npy", kept)
    result = mkcf.cluster(mkcf.build_kernels(POINTS, keep_samples="mask.npy"), 2, "fit")
    assert mkcf.evaluate("fit", TRUTH)["ari"] == mkcf.evaluate(result, TRUTH)["ari"] == 1
    from_one = [str(row + 1) for row in range(60)]
    pd.Series(TRUTH, from_one).to_csv("y.csv")
    with pytest.raises(mkcf.InputError, match="--id-column none"):
        mkcf.evaluate("fit", "y.csv")
    assert mkcf.evaluate("fit", "y.csv", id_column="none", column="2")["ari"] == 1
    assert "no ids to find in it" in refusal(POINTS[:50], batch="y.csv")
    annotated(POINTS, obs=pd.DataFrame(index=from_one))
    codes = anndata.read_h5ad(mkcf.export("fit", "b.h5ad", into="a.h5ad")).obs["mkcf"].cat.codes
    assert_array_equal(codes[kept], result.labels)
    annotated(POINTS[:50], obs=pd.DataFrame(index=from_one[:50]))
    with pytest.raises(mkcf.InputError, match="names of their own"):
        mkcf.export("fit", "b.h5ad", into="a.h5ad")


def test_the_truth_may_be_the_table_whose_empty_rows_were_left_out():
    frame = pd.DataFrame(POINTS, columns=list("abcdefgh")).assign(kind=np.array(["u", "v"])[TRUTH])
    frame.iloc[3, :8] = np.nan
    frame.to_csv("t.csv", index=False)
    mkcf.cluster(mkcf.build_kernels("t.csv", missing="skip"), 2, "fit")
    assert mkcf.evaluate("fit", "t.csv", column="Kind")["ari"] == 1


def test_ids_cover_a_stack():
    ids = lines("ids.txt", "id", *NAMES)
    assert assembled(POINTS[:20], POINTS[20:], stack=True, ids=ids).ids == NAMES
    assert "the stack has 50" in refusal(POINTS[:20], POINTS[30:], stack=True, ids=ids)


def test_row_numbers_in_a_stack_are_no_bare_numbers():
    np.save("plain.npy", POINTS[:2])
    annotated(POINTS[:2], obs=pd.DataFrame(index=["u", "v"]))
    assert assembled("plain.npy", "a.h5ad", stack=True).ids == ["plain_0", "plain_1", "u", "v"]


def test_our_own_escapes_are_read_back():
    pytest.importorskip("pyarrow")
    odd = ["-ctrl", "a\\b", "=x", "tab\t", " end,"]
    pd.DataFrame(POINTS[:, :3], odd + NAMES[5:], odd[:3]).to_parquet("x.parquet")
    mkcf.export(mkcf.build_kernels("x.parquet"), "out")
    assert assembled(POINTS, ids="out/ids.txt").ids[:5] == odd
    cut = lines("cut.txt", *map(escape, odd[:3]))
    assert assembled(POINTS[:3], ids=cut).ids == odd[:3]
    found = assembled("x.parquet", keep_features=cut, keep_samples=cut)
    assert found.ids == found.dataset.inputs[0].feature_names == odd[:3]
    paths = ["C:\\new", "C:\\temp"]
    assert assembled(POINTS[:2], ids=lines("paths.txt", *paths)).ids == paths
