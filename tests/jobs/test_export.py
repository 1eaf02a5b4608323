import json
import re
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from scipy.io import mmread
from scipy.sparse import csr_array, eye_array, load_npz

import mkcf
from mkcf.core.metrics import scores
from mkcf.io.store import h5ad, results
from mkcf.io.store.store import Store
from mkcf.jobs.export import annotations
from mkcf.jobs.export import graph as graph_module
from mkcf.progress import Reporter
from tests.helpers import DATA, blobs, needs_data, refused, run

anndata = pytest.importorskip("anndata")

POINTS, TRUTH = blobs()
IDS = [f"cell é{row}" for row in range(len(POINTS))]


class Said(Reporter):
    notes = warnings = ""

    def note(self, message):
        self.notes += message

    def warn(self, message):
        self.warnings += message


def write_cells(path="cells.h5ad", ids=IDS, **more):
    cells = anndata.AnnData(POINTS[: len(ids)], obs={"kind": TRUTH[: len(ids)]}, **more)
    cells.obs_names, cells.var_names = ids, [f"gene{j}" for j in range(8)]
    cells.write_h5ad(path)
    return path


def fit(inputs, clusters=4, **options):
    return mkcf.cluster(mkcf.build_kernels(inputs, force=True), clusters, "fit", **options)


@pytest.mark.filterwarnings("error::anndata.OldFormatWarning")
@pytest.mark.parametrize("into", [None, "cells.h5ad"])
@pytest.mark.parametrize("method", ["smkcf", "asnmf-srp"])
def test_anndata_reads_the_result(method, into):
    result = fit(write_cells(), method=method)
    before = Path("cells.h5ad").read_bytes()
    cells = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into=into))
    assert list(cells.obs_names) == IDS
    assert list(cells.obs["mkcf"]) == list(map(str, result.labels))
    assert list(cells.obs["mkcf"].cat.categories) == ["0", "1", "2", "3"]
    np.testing.assert_array_equal(cells.obs["mkcf_confidence"], result.confidence)
    assert json.loads(cells.uns["mkcf"]["run"])["method"] == method
    factors = result.factors
    np.testing.assert_array_equal(cells.obsm["X_mkcf"], factors["U" if method == "smkcf" else "V"])
    if method == "smkcf":
        assert "mkcf" not in cells.varm
    else:
        np.testing.assert_array_equal(cells.varm["mkcf"], factors["U"])
        assert cells.var_names[3] == "gene3"
    if into:
        np.testing.assert_array_equal(cells.X, POINTS)
        assert list(cells.obs) == ["kind", "mkcf", "mkcf_confidence"]
    assert Path("cells.h5ad").read_bytes() == before


@pytest.mark.parametrize("absent", [False, True])
def test_the_graph_is_the_weighted_sum_of_the_kernels_affinities(absent, monkeypatch):
    monkeypatch.setattr(graph_module, "BLOCK_ENTRIES", 1000)
    monkeypatch.setattr(h5ad, "BLOCK_ENTRIES", 300)
    some = np.where(np.arange(200)[:, None] % 3, POINTS[:, :5], np.nan)
    store = mkcf.build_kernels([POINTS, some] if absent else POINTS, missing="skip")
    result = mkcf.cluster(store, 4, "fit")
    graph = anndata.read_h5ad(mkcf.export("fit", "out.h5ad")).obsp["connectivities"].toarray()
    store, expected = zarr.open_group("kernels.zarr", mode="r"), 0
    for number, (name, kernel) in enumerate(mkcf.read_kernels("kernels.zarr").items()):
        root = np.sqrt(store[f"kernels/{number}/degree"][:])
        affinity = (2 * kernel.toarray() - np.eye(len(root))) * np.outer(root, root)
        expected += result.run["kernel_weights"][name] * affinity
    np.testing.assert_allclose(graph, expected, atol=1e-6)
    np.testing.assert_array_equal(graph, graph.T)


def test_kernels_that_the_clustering_made_anew_are_exported_too():
    fit(POINTS, neighbors=7)
    remade = anndata.read_h5ad(mkcf.export("fit", "out.h5ad")).obsp["connectivities"]
    mkcf.cluster(mkcf.build_kernels(POINTS, "seven.zarr", neighbors=7), 4, "fit")
    stored = anndata.read_h5ad(mkcf.export("fit", "out.h5ad")).obsp["connectivities"]
    np.testing.assert_allclose(remade.toarray(), stored.toarray(), atol=1e-6)


@pytest.mark.parametrize("rows", ["shuffled", "more", "fewer", "all three"])
def test_into_joins_on_ids(rows, monkeypatch):
    monkeypatch.setattr(h5ad, "BLOCK_ENTRIES", 100)
    fit(write_cells())
    plain = anndata.read_h5ad(mkcf.export("fit", "plain.h5ad"))
    strangers = [f"stranger {row}" for row in range(60)]
    shuffled = np.random.default_rng(0).permutation
    ids = {
        "shuffled": list(shuffled(IDS)),
        "more": strangers[:40] + IDS[:90] + strangers[40:] + IDS[90:],
        "fewer": IDS[::3],
        "all three": list(shuffled(IDS[50:] + strangers)),
    }[rows]
    other = anndata.AnnData(np.ones((len(ids), 2)))
    other.obs_names = list(map(str, ids))
    other.write_h5ad("other.h5ad")
    mkcf.export("fit", "out.h5ad", into="other.h5ad", reporter=(said := Said()))
    cells = anndata.read_h5ad("out.h5ad")
    known = cells.obs_names.isin(IDS)
    found, expected, unknown = cells[known], plain[cells.obs_names[known]], cells[~known]
    assert list(cells.obs_names) == ids and found.obs.equals(expected.obs)
    np.testing.assert_array_equal(found.obsm["X_mkcf"], expected.obsm["X_mkcf"])
    for name in ("mkcf_connectivities", "mkcf_distances"):
        assert cells.obsp[name].has_canonical_format
        assert cells.obsp[name].nnz == expected.obsp[name].nnz
        np.testing.assert_array_equal(found.obsp[name].toarray(), expected.obsp[name].toarray())
    assert unknown.obs.isna().all(axis=None) and not unknown.obsm["X_mkcf"].any()
    assert ("connectivities" in cells.obsp) == known.all()
    assert ("60 samples of other.h5ad are not in fit" in said.notes) == (not known.all())
    assert ("are left out" in said.warnings) == (known.sum() < 200)


def test_a_stacked_result_goes_back_into_each_file():
    """The files' ids collide, so the store's have the file's name in front."""
    for name, rows in (("first", slice(100)), ("second", slice(100, 200))):
        cells = anndata.AnnData(POINTS[rows])
        cells.write_h5ad(f"{name}.h5ad")
    result = mkcf.cluster(mkcf.build_kernels(["first.h5ad", "second.h5ad"], stack=True), 4, "fit")
    cells = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into="second.h5ad"))
    np.testing.assert_array_equal(cells.obs["mkcf"].cat.codes, result.labels[100:])


def test_keys_keep_clusterings_apart_and_a_replacement_is_announced():
    def warnings(output, **options):
        mkcf.export("fit", output, reporter=(said := Said()), **options)
        return said.warnings

    four = fit(write_cells())
    assert not warnings("first.h5ad", into="cells.h5ad") + warnings("first.h5ad", into="cells.h5ad")
    three = mkcf.cluster("kernels.zarr", 3, "fit")
    assert "has a clustering under the key 'mkcf'" in warnings("again.h5ad", into="first.h5ad")
    assert "has obs/kind" in warnings("kind.h5ad", into="cells.h5ad", key="kind")
    assert not warnings("both.h5ad", into="first.h5ad", key="three")
    cells = anndata.read_h5ad("both.h5ad")
    for key, result in (("mkcf", four), ("three", three)):
        np.testing.assert_array_equal(cells.obs[key].cat.codes, result.labels)
        np.testing.assert_array_equal(cells.obsm[f"X_{key}"], result.factors["U"])
        assert cells.uns[key]["connectivities_key"] in cells.obsp
    assert "the clustering under mkcf" in warnings("first.h5ad", into="cells.h5ad", key="three")
    for key in ("", "a/b", "neighbors", "_index"):
        with pytest.raises(mkcf.UsageError, match="--key"):
            mkcf.export("fit", "bad.h5ad", into="cells.h5ad", key=key)


def test_a_result_with_no_factors_and_samples_in_no_cluster():
    result = fit(write_cells())
    mkcf.export("fit", "first.h5ad", into="cells.h5ad")
    labels = np.where(np.arange(200) % 9, result.labels, -1).astype(np.int32)
    bare = replace(result, labels=labels, factors={}, trace={name: [] for name in result.trace})
    results.write_result(Path("bare"), bare, Store(Path("kernels.zarr")))
    for into in (None, "first.h5ad"):
        cells = anndata.read_h5ad(mkcf.export("bare", "out.h5ad", into=into))
        np.testing.assert_array_equal(cells.obs["mkcf"].cat.codes, labels)
        assert list(cells.obs["mkcf"].cat.categories) == ["0", "1", "2", "3"]
        np.testing.assert_array_equal(cells.obs["mkcf_confidence"], result.confidence)
        assert not cells.obsm and "use_rep" not in cells.uns["mkcf"]["params"]
    assert mkcf.evaluate("bare", result.labels)["acc"] == np.mean(labels >= 0)


def test_an_export_that_the_user_has_changed_is_not_replaced():
    fit(write_cells())
    for _ in range(2):
        mkcf.export("fit", "out.h5ad", into="cells.h5ad")
        mkcf.export("kernels.zarr", "matrices")
    with h5py.File("out.h5ad", "r+") as file:
        file["obs/mkcf/codes"][0] = -1  # which changes neither the file's size nor its entries
    Path("matrices/ids.txt").write_text("mine")
    for source, output in [("fit", "out.h5ad"), ("kernels.zarr", "matrices")]:
        with pytest.raises(mkcf.InputError, match="will not replace"):
            mkcf.export(source, output)
    assert anndata.read_h5ad("out.h5ad").obs["mkcf"].isna().sum() == 1


def test_thousands_of_clusters_and_a_threshold():
    pairs = np.repeat(np.arange(2100.0), 2) + np.tile([0, 0.01], 2100)
    store = mkcf.build_kernels(np.c_[pairs, pairs], metric="euclidean", scale="none")
    for folder, options in [("many", {"clusters": 2100}), ("near", {"threshold": 0.1})]:
        result = mkcf.cluster(store, output=folder, **options)
        cells = anndata.read_h5ad(mkcf.export(folder, f"{folder}.h5ad"))
        np.testing.assert_array_equal(cells.obs["mkcf"].cat.codes, result.labels)
        assert mkcf.evaluate(folder, np.arange(4200) // 2)["ari"] == 1
        if folder == "many":
            np.testing.assert_array_equal(cells.obsm["X_mkcf"].toarray(), result.factors["U"])
        else:
            assert not cells.obsm


def test_a_wide_factor_is_sparse(monkeypatch):
    monkeypatch.setattr(annotations, "WIDEST_DENSE", 3)
    factor = fit(write_cells()).factors["U"]
    found = anndata.read_h5ad(mkcf.export("fit", "out.h5ad")).obsm["X_mkcf"]
    np.testing.assert_array_equal(found.toarray(), factor)
    other = write_cells("other.h5ad", ["new", *IDS[:0:-1]])
    found = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into=other)).obsm["X_mkcf"]
    np.testing.assert_array_equal(found.toarray(), np.vstack([np.zeros(4), factor[:0:-1]]))


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_samples_that_ids_cannot_tell_apart_are_paired_only_in_order():
    twice = ["same", "same", *IDS[2:]]
    result = fit(write_cells(ids=twice))
    cells = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into="cells.h5ad"))
    np.testing.assert_array_equal(cells.obs["mkcf"].cat.codes, result.labels)
    for ids, where in ((twice[::-1], "other.h5ad"), (twice[1:], "fit")):
        with pytest.raises(mkcf.InputError, match=f"'same' occurs more than once in {where}"):
            mkcf.export("fit", "out.h5ad", into=write_cells("other.h5ad", ids))
    fit(POINTS)
    with pytest.raises(mkcf.InputError, match="has 199 samples but fit has 200, and no ids"):
        mkcf.export("fit", "out.h5ad", into="other.h5ad")


def test_scanpy_works_on_the_exported_graph_and_labels():
    scanpy = pytest.importorskip("scanpy")
    pytest.importorskip("igraph")
    fit(POINTS + 1.5 * np.random.default_rng(0).standard_normal(POINTS.shape))  # so groups touch
    cells = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into=write_cells()))
    scanpy.tl.leiden(cells, resolution=0.3, flavor="igraph", n_iterations=2)
    assert scores(cells.obs["leiden"].cat.codes, cells.obs["mkcf"].cat.codes)["ari"] > 0.95
    for key in (None, "mkcf"):
        scanpy.tl.paga(cells, groups="mkcf", neighbors_key=key)
        assert cells.uns.pop("paga")["connectivities"].shape == (4, 4)
    cells.write_h5ad("again.h5ad")


def test_a_graph_of_the_users_stays_and_an_earlier_export_goes():
    own = csr_array(eye_array(len(IDS)))
    fit(write_cells(obsp={"connectivities": own}, uns={"neighbors": {"mine": 1}}))
    cells = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into="cells.h5ad"))
    assert (cells.obsp["connectivities"] != own).nnz == 0
    assert (dict(cells.uns["neighbors"]), "distances" in cells.obsp) == ({"mine": 1}, False)

    fit(write_cells(), method="nmf")
    mkcf.export("fit", "first.h5ad", into="cells.h5ad")
    fit("cells.h5ad", 3, neighbors=5)
    cells = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into="first.h5ad"))
    assert list(cells.obs) == ["kind", "mkcf", "mkcf_confidence"]
    assert (cells.obsm["X_mkcf"].shape[1], list(cells.varm)) == (3, [])
    assert (cells.obsp["connectivities"] != cells.obsp["mkcf_connectivities"]).nnz == 0


@needs_data
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["anndata_0.7.8.h5ad", "pbmc.h5ad", "smfish.h5ad"])
def test_real_files_old_and_new(name):
    path = DATA.parent / "files" / name
    result = fit(path, 3)
    before = anndata.read_h5ad(path)
    after = anndata.read_h5ad(mkcf.export("fit", "out.h5ad", into=path))
    assert after.obs[list(before.obs)].equals(before.obs)
    assert set(after.uns) >= set(before.uns)
    np.testing.assert_array_equal(after.obs["mkcf"].cat.codes, result.labels)
    assert after.obsp["mkcf_connectivities"].shape == (before.n_obs, before.n_obs)


def test_other_samples_and_other_files_are_refused():
    fit(write_cells())
    np.save("plain.npy", POINTS)
    with h5py.File("linked.h5ad", "w") as file:
        file.update(X=POINTS, obs=h5py.ExternalLink("cells.h5ad", "obs"))
    causes = {
        write_cells("others.h5ad", ["a", "b"]): "none of the samples of fit: its first id is 'a'",
        "plain.npy": "not an .h5ad file",
        "linked.h5ad": "keeps its obs in another file",
        "nothing.h5ad": "does not exist",
    }
    for into, cause in causes.items():
        with pytest.raises(mkcf.InputError, match=cause):
            mkcf.export("fit", "out.h5ad", into=into)
    for source, output, more in [
        ("fit", "out", {}),
        ("fit", "out.h5ad", {"format": "mtx"}),
        ("kernels.zarr", "out.h5ad", {}),
        ("kernels.zarr", "-", {}),
        ("kernels.zarr", "out", {"key": "mine"}),
    ]:
        with pytest.raises(mkcf.UsageError):
            mkcf.export(source, output, **more)
    assert not list(Path().glob("*out*"))


def test_only_an_export_is_replaced():
    fit(write_cells())
    for _ in range(2):
        mkcf.export("fit", "out.h5ad")
    with pytest.raises(mkcf.InputError, match="is an input"):
        mkcf.export("fit", "out.h5ad", into="out.h5ad")
    anndata.read_h5ad("out.h5ad").write_h5ad("out.h5ad")  # now it holds the user's work
    for output in ("out.h5ad", "cells.h5ad"):
        with pytest.raises(mkcf.InputError, match="will not replace"):
            mkcf.export("fit", output)


def test_the_matrices_are_not_loaded_and_the_least_budget_is_kept():
    fit(blobs(10_000)[0])
    cells = anndata.AnnData(np.ones((10_000, 4000), np.float32))
    cells.write_h5ad("large.h5ad")
    for call in (
        ["fit", "--into", "large.h5ad", "-o", "out.h5ad"],
        ["kernels.zarr", "-o", "k", "--format", "mtx"],
    ):
        message = refused("export", *call, "--max-memory", "201M")
        least = int(re.search(r"--max-memory (\d+)M", message)[1])
        assert run("export", *call, "--max-memory", f"{least}M").peak_mib <= least
    for name in ("large.h5ad", "out.h5ad"):
        Path(name).unlink()


@pytest.mark.filterwarnings("ignore:The default value for `spmatrix`")
@pytest.mark.parametrize(("format", "read"), [("npz", load_npz), ("mtx", mmread)])
def test_kernels_go_to_a_folder_exactly(format, read):
    mkcf.export(mkcf.build_kernels(write_cells()), "out", format=format)
    for name, kernel in mkcf.read_kernels("kernels.zarr").items():
        exported = read(f"out/{name}.{format}").astype(np.float32)
        np.testing.assert_array_equal(exported.toarray(), kernel.toarray())
    assert Path("out/ids.txt").read_text("utf-8").splitlines() == IDS


def test_a_folder_keeps_what_the_user_put_there():
    mkcf.export(mkcf.build_kernels(POINTS), "out")
    Path("out/mine.npz").write_text("mine")
    mkcf.export("kernels.zarr", "out", format="mtx")
    assert [path.name for path in Path("out").glob("*.npz")] == ["mine.npz"]
    Path("out/X@5.npz").write_text("mine")
    for output in ("out", "kernels.zarr"):
        with pytest.raises(mkcf.InputError, match="will not replace"):
            mkcf.export("kernels.zarr", output)
    assert Path("out/X@5.npz").read_text() == "mine"
