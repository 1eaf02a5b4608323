"""Stores, results and pickled estimators that a release wrote still work."""

import hashlib
import json
import pickle
from pathlib import Path

import anndata
import numpy as np
import pytest
import scipy.sparse

import mkcf
from mkcf.core.metrics import scores
from mkcf.io.store.store import Store
from mkcf.options import BuildOptions, identity
from tests.helpers import labels_in, read_tsv, run

INPUTS = {"features": "features.tsv", "kernels": "kernels.npy", "sparse": "sparse.npz"}
METHODS = ("smkcf", "asnmf-srp", "nmf", "rnmf", "gnmf")
RESULTS = [
    *(f"{store}-{method}" for store in INPUTS for method in METHODS[:2]),
    "features-gnmf",
    "paper-smkcf",
    "sweep/smkcf-k3",
]


def is_right(labels):
    return scores(labels, np.load("truth.npy"))["acc"] == 1


@pytest.mark.parametrize("store", INPUTS)
@pytest.mark.parametrize("method", METHODS[:2])
def test_a_store_clusters(store, method):
    assert is_right(mkcf.cluster(f"{store}.zarr", 3, method=method).labels)


@pytest.mark.parametrize("store", INPUTS)
def test_the_command_that_built_a_store_still_gives_its_key(store):
    """So that a pipeline's rerun may replace the store. Only the input's folder differs."""
    old = Store(Path(f"{store}.zarr")).provenance
    new = Store(mkcf.build_kernels(INPUTS[store], "again.zarr", neighbors=8, search="exact"))
    recipe = json.dumps(
        [old["fingerprint"], identity(BuildOptions(**old["options"]))], sort_keys=True
    )
    moved = recipe.replace("/example", str(Path.cwd()))
    assert new.key == hashlib.sha256(moved.encode()).hexdigest()


@pytest.mark.parametrize("store", INPUTS)
def test_a_store_exports(store):
    folder = mkcf.export(f"{store}.zarr", "out")
    kernels = mkcf.read_kernels(f"{store}.zarr")
    assert len(kernels) > 1
    for name, kernel in kernels.items():
        assert kernel.nnz and not (scipy.sparse.load_npz(folder / f"{name}.npz") != kernel).nnz


def test_the_papers_preset_gives_the_same_kernels_and_labels():
    store = mkcf.build_kernels("features.tsv", "again.zarr", preset="paper")
    old, new = mkcf.read_kernels("paper.zarr"), mkcf.read_kernels(store)
    assert list(old) == list(new)
    for name in old:
        np.testing.assert_allclose(new[name].toarray(), old[name].toarray(), rtol=1e-4)
    for method in METHODS:
        result = mkcf.cluster(store, 3, method=method, max_iter=20)
        np.testing.assert_array_equal(result.labels, labels_in(f"paper-{method}"))
        objective = np.array(read_tsv(f"paper-{method}/trace.tsv")["objective"], float)
        np.testing.assert_allclose(result.trace["objective"], objective, rtol=1e-4)


@pytest.mark.parametrize("result", RESULTS)
def test_a_result_predicts_and_exports(result):
    source = INPUTS.get(result.split("-")[0], "features.tsv")
    np.testing.assert_array_equal(mkcf.predict(result, source).labels, labels_in(result))
    exported = anndata.read_h5ad(mkcf.export(result, "out.h5ad"))
    np.testing.assert_array_equal(exported.obs["mkcf"].astype(int), labels_in(result))


@pytest.mark.parametrize("result", [*RESULTS, "sweep"])
def test_a_result_is_reported(result):
    pytest.importorskip("jinja2")
    assert "3 clusters" in mkcf.report(result, truth="truth.npy").read_text("utf-8")


def test_results_are_replaced_by_a_rerun():
    mkcf.cluster("features.zarr", 2, "features-nmf")
    assert labels_in("features-nmf").max() == 1
    mkcf.sweep("features.zarr", [3, 5], "sweep")
    assert {path.name for path in Path("sweep").iterdir()} == {"smkcf-k3", "smkcf-k5", "sweep.tsv"}


@pytest.mark.parametrize("name", ["SMKCF", "ASNMFSRP"])
@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_a_pickled_estimator_predicts_and_fits_again(name):
    clone = pytest.importorskip("sklearn.base").clone
    X = np.loadtxt("features.tsv", skiprows=1, usecols=range(1, 7))
    estimator = pickle.loads(Path(f"{name}.pickle").read_bytes())
    assert is_right(estimator.labels_)
    assert all(factor.shape[-1] == 3 for factor in estimator.result_.factors.values())
    np.testing.assert_array_equal(estimator.predict(X), estimator.labels_)
    assert is_right(clone(estimator).fit_predict(X))


def test_absent_samples_batches_and_scaled_kernels_are_read_as_they_were_written(release):
    if release == "0.1.0":
        pytest.skip("These came with 0.2.0.")
    new_samples = {
        "assembled": (["features.tsv", "partial.npy"], {"missing": "skip", "batch": "batch.npy"}),
        "scaled": ("kernels.npy", {}),
    }
    for name, (inputs, options) in new_samples.items():
        assert is_right(mkcf.cluster(f"{name}.zarr", 3).labels)
        predicted = mkcf.predict(f"{name}-smkcf", inputs, **options)
        np.testing.assert_array_equal(predicted.labels, labels_in(f"{name}-smkcf"))


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("inspect features.zarr", 0),
        ("cluster nowhere.zarr -k 3", 1),
        ("cluster features.zarr -k 0", 2),
        ("cluster --no-such-flag", 2),
    ],
)
def test_exit_codes(command, code):
    assert run(*command.split(), check=False).code == code


def test_a_budget_error_says_what_is_needed():
    with pytest.raises(mkcf.BudgetError) as refusal:
        mkcf.cluster("features.zarr", 3, max_memory="1M")
    assert mkcf.cluster("features.zarr", 3, max_memory=refusal.value.needed).run["clusters"] == 3
