import json
import re
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, random_array
from sklearn.metrics import adjusted_rand_score

import mkcf
from benchmarks.datasets import load
from mkcf.core.solvers.nmf.solver import choose_model
from mkcf.errors import InputError, UsageError
from mkcf.options import NmfOptions
from mkcf.presets import PAPER
from mkcf.progress import Reporter
from tests.core.solvers.nmf import twin
from tests.core.solvers.nmf.test_solver import neighbors_of
from tests.helpers import blobs, gaussian_kernel, labels_in, needs_data, refused, run, write_zarr

TERMS = ["decoder", "encoder", "graph", "features", "sparsity"]


class Notes(Reporter):
    text = ""

    def note(self, message):
        self.text += message + "\n"

    warn = note


def fit(inputs, clusters=4, build=(), output=None, **options):
    store = mkcf.build_kernels(inputs, "store.zarr", force=True, **dict(build))
    return mkcf.cluster(store, clusters, output, **{"method": "asnmf-srp"} | options)


def counts(samples=200, features=120, seed=0):
    """Documents that each draw most of their words from one of four topics."""
    labels = np.arange(samples) % 4
    rates = 0.05 + 0.6 * (labels[:, None] == np.arange(features) % 4)
    return np.random.default_rng(seed).poisson(rates).astype(float), labels


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (
            "asnmf-srp",
            {"alpha": 2, "beta": 30, "lambda_": 0.01, "w1": 0.5, "w2": 3, "walk_length": 3},
        ),
        ("asnmf-srp", {"encoder": False, "feature_norm": "frobenius", "w2": 0}),
        ("gnmf", {"alpha": 3}),
        ("rnmf", {}),
        ("nmf", {}),
    ],
)
def test_the_paper_preset_is_the_twin_from_file_to_result(method, options):
    views = [np.random.default_rng(seed).random((60, 5), np.float32) for seed in (1, 2)]
    inputs = write_zarr("views.zarr", a=views[0], b=views[1])
    build = {"preset": "paper", "scale": "none"}
    result = fit(inputs, 3, build, method=method, neighbors=4, max_iter=6, **options)

    model = choose_model(method, PAPER, NmfOptions(**options))
    x = np.hstack(views).T.astype(float)
    union = np.maximum(*(twin.first_order(neighbors_of(view)) for view in views))
    laplacian = twin.laplacian(union, model.w1, model.w2, model.walk_length)
    rng = np.random.default_rng(0).spawn(1)[0]
    u, v = rng.random((10, 3)), rng.random((60, 3)).T
    for row in range(7):
        expected = twin.terms(x, laplacian, u, v, model)
        assert_allclose([result.trace[term][row] for term in TERMS], expected, rtol=1e-9)
        assert_allclose(result.trace["objective"][row], sum(expected))
        product = u @ v
        u, v = getattr(twin, method.replace("-", "_"))(x, laplacian, u, v, model)
    assert_allclose(result.factors["U"] @ result.factors["V"].T, product, rtol=1e-5)


@pytest.mark.parametrize("method", ["asnmf-srp", "gnmf", "rnmf", "nmf"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_each_cluster_has_its_concept_and_top_features(method, preset):
    x, truth = counts()
    # From a random start, a heavy graph term leaves GNMF's concepts as mixtures of the clusters.
    alpha = 1 if (method, preset) == ("gnmf", "paper") else None
    result = fit(csr_array(x), build={"preset": preset}, method=method, alpha=alpha)
    assert adjusted_rand_score(truth, result.labels) > 0.95
    assert np.diff(result.trace["objective"]).max() <= 0
    for cluster, features in enumerate(result.factors["top_features"].T):
        assert set(features % 4) == {np.bincount(truth[result.labels == cluster]).argmax()}


def test_top_features_are_named():
    x, truth = counts()
    names = [f"topic{j % 4} é{j}" for j in range(x.shape[1])]
    np.savetxt("words.csv", x, "%d", ",", header=",".join(names), comments="", encoding="utf-8")
    result = fit("words.csv", output="result")
    factors = zarr.open_group("result/factors.zarr", mode="r")
    assert factors["U"].shape == (120, 4) and factors["V"].shape == (200, 4)
    top = factors["top_feature_names"][:]
    assert top.tolist() == np.array(names)[factors["top_features"][:]].tolist()
    assert top[0, result.labels[0]].startswith(f"topic{truth[0]}")


@pytest.mark.parametrize("scale", [None, "none"])
def test_units_change_no_label(scale):
    x = np.random.default_rng(0).normal(size=(600, 6))
    one, thousand = (fit(x * unit, 6, {"scale": scale}) for unit in (1, 1000))
    assert sum(one.trace["labels_changed"]) > 0
    assert_array_equal(one.labels, thousand.labels)
    assert_allclose(one.trace["objective"], thousand.trace["objective"], rtol=1e-5)


def test_dense_and_sparse_files_give_the_same_factors():
    x = counts()[0]
    dense, sparse = (fit(form(x), build={"scale": "none"}) for form in (np.asarray, csr_array))
    assert_array_equal(dense.labels, sparse.labels)
    assert_allclose(dense.factors["V"], sparse.factors["V"], rtol=1e-4)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_negative_features_are_split(form):
    x, truth = blobs()
    x[:, 0] = abs(x[:, 0])
    build, notes = {"scale": "none", "metric": "euclidean"}, Notes()
    signed = fit(form(x), build=build, reporter=notes, method="nmf", max_iter=200, tol=0)
    assert "negative values in 7 of 8 features" in notes.text
    assert adjusted_rand_score(truth, signed.labels) == 1
    u, below, v = (signed.factors[name] for name in ("U", "U_negative", "V"))
    assert min(u.min(), below.min(), v.min()) >= 0 and not below[0].any()
    (factor,) = signed.run["options"]["X"].values()
    assert np.linalg.norm(v @ (u - below).T / factor - x) < 0.3 * np.linalg.norm(x)


def test_the_paper_preset_refuses_negative_features():
    x, truth = blobs()
    with pytest.raises(InputError, match="--scale minmax"):
        fit(x, build={"preset": "paper"})
    result = fit(x, build={"preset": "paper", "scale": "minmax"})
    assert adjusted_rand_score(truth, result.labels) == 1


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("kernel", [True, False])
def test_a_store_without_features(preset, kernel):
    x, truth = blobs()
    notes, build = Notes(), {"preset": preset, "features": False}
    result = fit(gaussian_kernel(x) if kernel else x, build=build, reporter=notes)
    assert "fused kernel's unit rows" in notes.text
    assert result.factors["U"].shape == (200, 4)
    assert adjusted_rand_score(truth, result.labels) > 0.95


def test_features_beside_a_kernel_are_factorized():
    x, truth = blobs()
    result = fit(write_zarr("both.zarr", rbf=gaussian_kernel(x), x=x))
    assert result.factors["U"].shape == (8, 4)
    assert adjusted_rand_score(truth, result.labels) == 1


def test_a_view_of_noise_has_no_say():
    x, truth = counts()
    noise = 1000 * np.random.default_rng(1).random((200, 30))
    inputs = write_zarr("views.zarr", noise=noise, words=x)
    result = fit(inputs)
    assert adjusted_rand_score(truth, result.labels) > 0.95
    assert result.factors["top_features"].min() >= 30
    assert fit(inputs, kernels=["words"]).factors["U"].shape == (120, 4)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize(
    ("rows", "clusters"), [("zeros", 3), ("copies", 5), ("few", 6), ("few", 1)]
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_data_gets_every_cluster(preset, rows, clusters):
    x = counts(40)[0]
    x = {"zeros": x * (np.arange(40) % 2)[:, None], "copies": x[np.arange(40) % 2], "few": x[:6]}
    result = fit(x[rows], clusters, {"preset": preset}, max_iter=30)
    is_empty = (preset == "default") & ~x[rows].any(axis=1)
    assert set(result.labels[~is_empty]) == set(range(clusters))
    assert (result.labels[is_empty] == -1).all()
    assert np.isfinite(result.factors["V"]).all() and np.isfinite(result.confidence).all()


def test_the_paper_stops_when_the_factors_do():
    x, paper = counts()[0], {"preset": "paper"}
    stopped = fit(x, build=paper, tol=0.01)
    count = stopped.run["iterations"]
    earlier = [fit(x, build=paper, max_iter=count - back) for back in (2, 1)]
    assert stopped.run["converged"] and not earlier[0].run["converged"]

    def moved(*pair):  # sorted, since the concepts may be numbered differently
        return max(np.ptp([np.sort(r.factors[name]) for r in pair], axis=0).max() for name in "UV")

    assert moved(*earlier) > 0.01 >= moved(earlier[1], stopped)
    assert fit(x, build=paper, max_iter=0).run["iterations"] == 0


def test_restarts_keep_the_lowest_objective():
    x, options = counts()[0], {"build": {"preset": "paper"}, "max_iter": 9, "seed": 1}
    reached = [fit(x, restarts=count, **options).run["objective"] for count in (1, 3, 8)]
    assert reached[0] >= reached[1] >= reached[2] and reached[0] > reached[2]


def test_the_restarts_on_record_are_those_that_ran():
    x = counts(60)[0]
    unasked = fit(x, max_iter=0)
    asked = fit(x, max_iter=0, restarts=unasked.run["options"]["restarts"])
    assert unasked.run["options"]["restarts"] == fit(x, method="smkcf").run["options"]["restarts"]
    assert_array_equal(unasked.factors["V"], asked.factors["V"])
    assert fit(x, build={"preset": "paper"}, max_iter=0).run["options"]["restarts"] == 1


def test_a_view_with_absent_samples_is_refused_and_the_advice_works():
    x, truth = blobs()
    some = np.where(np.arange(200)[:, None] % 5, x, np.nan)
    inputs, build = write_zarr("views.zarr", whole=x, some=some), {"missing": "skip"}
    with pytest.raises(InputError, match="some has only 160 of the 200 samples"):
        fit(inputs, build=build)
    for advised in (
        fit(inputs, build=build, method="smkcf"),
        fit(inputs, build=build, kernels=["whole"]),
        fit(inputs, build=build | {"features": False}),
    ):
        assert adjusted_rand_score(truth, advised.labels) == 1


def test_uncorrected_batches_get_a_warning():
    np.save("batch.npy", np.arange(200) // 100)
    for build, warned in (({"batch": "batch.npy"}, True), ({}, False)):
        fit(counts()[0], build=build, reporter=(notes := Notes()), max_iter=1)
        assert ("batch differences left in" in notes.text) == warned


def test_wrong_weights_are_refused():
    x = counts()[0]
    with pytest.raises(UsageError, match="--lambda must be 0 or more"):
        fit(x, lambda_=-1)
    with pytest.raises(UsageError, match="--walk-length sets a term that gnmf does not have"):
        fit(x, method="gnmf", walk_length=3)
    with pytest.raises(InputError, match="overflows"):
        fit(x, beta=1e200)


@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_the_smallest_budget_holds_and_changes_nothing(shape):
    rng = np.random.default_rng(0)
    if shape == "tall":  # X takes 23 MiB
        x = rng.random((4000, 8), np.float32) @ rng.random((8, 1500), np.float32)
    else:  # C would take 6.7 GiB
        x = random_array((1000, 30_000), density=0.01, rng=rng, format="csr")
    mkcf.build_kernels(x, neighbors=6)
    command = ("cluster", "--method", "asnmf-srp", "-k", 12, "--max-iter", 2)
    least = int(re.search(r"--max-memory (\d+)M", refused(*command, "--max-memory", "100M"))[1])
    assert least < 320
    tight = run(*command, "--max-memory", f"{least}M", "-o", "tight")
    assert tight.peak_mib <= least
    assert "streamed" in tight.stderr
    assert "streamed" not in run(*command, "--threads", 2, "-o", "roomy").stderr
    assert_array_equal(labels_in("tight"), labels_in("roomy"))
    runs = [json.loads(Path(name, "run.json").read_text()) for name in ("tight", "roomy")]
    assert runs[0]["objective"] == runs[1]["objective"]


@needs_data
@pytest.mark.parametrize(
    ("build", "options", "floor"),
    [({}, {}, 0.6), ({"preset": "paper", "scale": "none"}, {"alpha": 1, "lambda_": 1e-4}, 0.4)],
)
def test_accuracy_on_semeion(build, options, floor):
    (x,), truth = load("semeion")
    assert adjusted_rand_score(truth, fit(x, 10, build, **options).labels) > floor
