"""Loom, MuData, old AnnData and Cell Ranger: the cells are the samples, under their own names."""

import warnings
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from mkcf.io.dataset.labels import read_labels
from mkcf.options import ReadOptions
from tests.helpers import DATA, needs_data
from tests.io import forms
from tests.io.forms import features, kernel, read, refusal

CELLS, GENES = [f"cell{i}" for i in range(30)], [f"gene{i}" for i in range(11)]
EMBEDDING = features(columns=3, seed=2)


def assert_reads(spec, saved, ids=CELLS, names=GENES, role="features"):
    dataset, values = read(spec)
    assert_array_equal(*values.values(), saved)
    (one,) = dataset.inputs
    assert (dataset.ids, one.feature_names, one.role) == (ids, names, role)


def loom(cell_names="CellID", gene_names="Gene", cells=CELLS):
    with h5py.File("a.loom", "w") as file:
        file["matrix"], file["layers/spliced"] = features().T, features(seed=1).T
        file[f"col_attrs/{cell_names}"], file[f"row_attrs/{gene_names}"] = cells, GENES
        file["col_attrs/pca"], file["row_attrs/loadings"] = EMBEDDING, EMBEDDING[:11]
        file["col_attrs/kind"] = np.arange(30) % 3
        graph = sp.coo_array(kernel())
        for name, values in zip("abw", (graph.row, graph.col, graph.data), strict=True):
            file[f"col_graphs/knn/{name}"] = values
    return "a.loom"


@pytest.mark.parametrize("names", [("CellID", "Gene"), ("obs_names", "var_names")])
def test_every_part_of_a_loom_file(names):
    path = loom(*names)
    for inside in ("", "::matrix"):
        assert_reads(path + inside, features())
    for inside in ("::layers", "::layers/spliced"):
        assert_reads(path + inside, features(seed=1))
    assert_reads(f"{path}::col_attrs/pca", EMBEDDING, names=None)
    assert_reads(f"{path}::row_attrs/loadings", EMBEDDING[:11], GENES, None)
    assert_reads(f"{path}::col_graphs/knn", kernel(), names=None, role="kernel")
    assert read_labels(f"{path}::col_attrs/kind", ReadOptions()).ids == CELLS


def test_loom_2_escapes_what_is_not_ascii():
    cells = [f"Zoë {i}" for i in range(30)]
    escaped = np.array([cell.encode("ascii", "xmlcharrefreplace") for cell in cells])
    assert read(loom(cells=escaped))[0].ids == cells


def test_anndata_from_before_version_0_7():
    def records(**fields):
        return np.array(
            list(zip(*fields.values(), strict=True)),
            [(name, values.dtype, values.shape[1:]) for name, values in fields.items()],
        )

    counts, codes = sp.csr_array(features(columns=14)), np.int8(np.arange(30) % 3 - 1)
    all_genes = [f"gene{i}" for i in range(14)]
    with h5py.File("old.h5ad", "w") as file:
        file["X"], file["uns/kind_categories"] = features(), np.bytes_(["B", "T"])
        file["obs"] = records(index=np.bytes_(CELLS), kind=codes, depth=np.arange(30))
        file["var"], file["raw.var"] = (records(index=np.bytes_(g)) for g in (GENES, all_genes))
        file["obsm"] = records(X_pca=EMBEDDING, X_umap=EMBEDDING[:, :2])
        for name in ("data", "indices", "indptr"):
            file[f"raw.X/{name}"] = getattr(counts, name)
        file["raw.X"].attrs.update(h5sparse_format="csr", h5sparse_shape=counts.shape)
    with warnings.catch_warnings(action="ignore"):
        data = anndata.read_h5ad("old.h5ad")
    assert_reads("old.h5ad", data.X)
    for inside in ("raw", "raw/X", "raw.X"):
        assert_reads(f"old.h5ad::{inside}", data.raw.X.toarray(), names=all_genes)
    assert_reads("old.h5ad::obsm/X_pca", data.obsm["X_pca"], names=None)
    labels = read_labels("old.h5ad::obs/kind", ReadOptions())
    assert labels.ids == CELLS
    assert_array_equal(labels.missing, data.obs["kind"].isna())
    assert list(labels.values[~labels.missing]) == list(data.obs["kind"].dropna())
    assert_array_equal(read_labels("old.h5ad", ReadOptions(), "depth").values, np.arange(30))


@pytest.mark.parametrize("path", ["a.h5ad", "a.zarr"])
def test_a_data_frame_in_obsm(path):
    frame = pd.DataFrame(EMBEDDING, CELLS, ["z", "y", "x"])
    frame["count"] = pd.array(range(30), "Int64")
    frame["kind"], frame["note"] = pd.Categorical([1, 2] * 15), CELLS
    forms.annotated(features(), path, obs=frame[[]], obsm={"proteins": frame})
    numbers = np.c_[EMBEDDING, range(30)]
    assert_reads(f"{path}::obsm/proteins", numbers, names=["z", "y", "x", "count"])
    dataset, values = read(f"{path}::obsm/proteins", drop_columns=("y",))
    assert_array_equal(values["proteins"], numbers[:, [0, 2, 3]])
    assert "categories: kind, note." in dataset.warnings[0]
    assert "does not name exactly one column" in refusal(
        f"{path}::obsm/proteins", drop_columns=("typo",)
    )


def multimodal(path, rna_cells=range(30), protein_cells=range(30), axis=0):
    mudata = pytest.importorskip("mudata")

    def modality(values, rows, names):
        frame = pd.DataFrame(values, CELLS, names).iloc[list(rows)]
        return anndata.AnnData(frame, obsm={"pca": EMBEDDING[list(rows)]})

    with (
        warnings.catch_warnings(action="ignore"),
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        rna = modality(features(), rna_cells, GENES)
        protein = modality(features(columns=4), protein_cells, list("abcd"))
        data = mudata.MuData({"rna": rna, "protein": protein}, axis=axis)
        data.obs["kind"] = pd.Categorical(data.obs_names.str[-1])
        (data.write_h5mu if path.endswith("h5mu") else data.write_zarr)(path)
    return path


@pytest.mark.parametrize("path", ["a.h5mu", "a.zarr"])
def test_modalities_are_views_joined_by_barcode(path):
    shuffled = np.random.default_rng(0).permutation(30)
    dataset, values = read(multimodal(path, protein_cells=shuffled))
    assert (list(values), dataset.ids) == (["rna", "protein"], CELLS)
    assert_array_equal(values["rna"], features())
    assert_array_equal(values["protein"], features(columns=4))
    assert [one.feature_names for one in dataset.inputs] == [GENES, list("abcd")]
    own_order = [CELLS[i] for i in shuffled]
    assert_reads(f"{path}::mod/protein/obsm/pca", EMBEDDING[shuffled], own_order, None)
    assert read_labels(path, ReadOptions(), "kind").ids == CELLS


def test_modalities_of_different_cells_need_a_join():
    path = multimodal("a.h5mu", protein_cells=range(29, 9, -1))
    assert "--join" in refusal(path)
    dataset, values = read(path, join="inner")
    assert dataset.ids == CELLS[10:]
    assert_array_equal(values["protein"], features(columns=4)[10:])


def test_modalities_that_are_batches_are_to_be_stacked():
    path = multimodal("a.h5mu", range(10), range(10, 30), axis=1)
    assert "Give a.h5mu::mod/rna a.h5mu::mod/protein --stack" in refusal(path)


@needs_data
def test_real_mudata_in_another_order():
    (first, values), (second, reordered) = (
        read(DATA.parent / "files" / f"cbmc_{name}.h5mu") for name in ("processed", "reordered")
    )
    assert (first.ids, list(values)) == (second.ids, ["rna", "prot"])
    assert_array_equal(reordered["prot"], values["prot"])


def cell_ranger(prefix, gene_file="features.tsv"):
    Path(f"{prefix}x").parent.mkdir(parents=True, exist_ok=True)
    scipy.io.mmwrite(f"{prefix}matrix.mtx", sp.coo_array(features().T))
    Path(f"{prefix}barcodes.tsv").write_text("\n".join(CELLS))
    Path(f"{prefix}{gene_file}").write_text("".join(f"ENSG\t{gene}\n" for gene in GENES))


@pytest.mark.parametrize(
    ("prefix", "gene_file"),
    [
        ("run/", "features.tsv"),
        ("run/GSM1_", "features.tsv"),
        ("run/outs/filtered_feature_bc_matrix/", "features.tsv"),
        ("run/filtered_gene_bc_matrices/hg19/", "genes.tsv"),
        ("run/count/sample_filtered_feature_bc_matrix/", "features.tsv"),
        ("run/outs/per_sample_outs/a/count/sample_filtered_feature_bc_matrix/", "features.tsv"),
    ],
)
def test_cell_ranger_folders(prefix, gene_file):
    cell_ranger(prefix, gene_file)
    assert_reads("run", features())
    for file in list(Path("run").rglob("*.[mt]??")):
        forms.gzipped(file)
    assert_reads("run", features())


def test_peaks_are_named_by_their_places():
    cell_ranger(prefix := "run/outs/filtered_peak_bc_matrix/", "unused.txt")
    Path(f"{prefix}peaks.bed").write_text("".join(f"chr1\t{i}\t{i + 5}\n" for i in range(11)))
    assert_reads("run", features(), names=[f"chr1:{i}-{i + 5}" for i in range(11)])


@pytest.mark.parametrize("path", ["run", "a.h5"])
def test_only_gene_expression_is_read_unless_more_is_asked_for(path):
    types = ["Multiplexing Capture"] * 2 + ["Gene Expression"] * 9
    cell_ranger("run/")
    Path("run/features.tsv").write_text("".join(map("ENSG\t{}\t{}\n".format, GENES, types)))
    with h5py.File(forms.tenx(features()), "r+") as file:
        file["matrix/features/feature_type"] = np.bytes_(types)
    dataset, values = read(path)
    assert_array_equal(values["matrix"], features()[:, 2:])
    assert dataset.inputs[0].feature_names == GENES[2:]
    (warning,) = dataset.warnings
    assert "Multiplexing Capture (2)" in warning
    assert_reads(warning.partition("give ")[2].partition(";")[0], features())
    Path("tags.txt").write_text("\n".join(GENES[:2]))
    assert_array_equal(read(path, keep_features="tags.txt")[1]["matrix"], features()[:, :2])


def test_the_fingerprint_follows_the_barcodes():
    cell_ranger("run/")
    before = read("run")[0].fingerprint
    Path("run/barcodes.tsv").write_text("\n".join(CELLS[::-1]))
    assert read("run")[0].fingerprint != before


def test_a_folder_of_several_matrices_is_refused():
    for prefix in ("run/a_", "run/b_"):
        cell_ranger(prefix)
    assert "run/a_matrix.mtx, run/b_matrix.mtx" in refusal("run")


def test_the_columns_of_a_data_frame_are_watched_like_any_array():
    frame = pd.DataFrame(EMBEDDING, CELLS, list("xyz"))
    path = forms.annotated(features(), "a.zarr", obs=frame[[]], obsm={"pca": frame})
    whole, _ = read(f"{path}::obsm/pca")
    next(file for file in Path(path, "obsm/pca/y").rglob("0") if file.is_file()).unlink()
    damaged, _ = read(f"{path}::obsm/pca")
    assert "a.zarr::obsm/pca/y" in damaged.warnings[0]
    assert damaged.fingerprint != whole.fingerprint
