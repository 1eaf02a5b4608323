from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import block_diag, csr_array

from mkcf.core.parallel import Pool
from mkcf.core.solvers.nmf import gram as gram_module
from mkcf.core.solvers.nmf.laplacian import Laplacian, neighbor_graph
from mkcf.core.solvers.nmf.matrix import BlockMatrix
from mkcf.core.solvers.nmf.solver import Solver, choose_model
from mkcf.options import NmfOptions
from mkcf.presets import DEFAULT, PAPER
from mkcf.spans import spans
from tests.core.solvers.nmf import twin
from tests.helpers import squared_distances


def published(method="asnmf-srp", **options):
    return choose_model(method, PAPER, NmfOptions(**options))


WEIGHTS = {"alpha": 2, "beta": 3, "lambda_": 0.01}
PUBLISHED = published(**WEIGHTS)
VARIANTS = {
    "published": (PUBLISHED, twin.asnmf_srp),
    "balanced": (replace(PUBLISHED, gamma=0.3, reweighting=0.5), twin.asnmf_srp),
    "no encoder": (published(**WEIGHTS, encoder=False), twin.asnmf_srp),
    "first order": (published(**WEIGHTS, w2=0), twin.asnmf_srp),
    "frobenius": (published(**WEIGHTS, feature_norm="frobenius"), twin.asnmf_srp),
    "nmf": (published("nmf"), twin.nmf),
    "rnmf": (published("rnmf"), twin.rnmf),
    "gnmf": (published("gnmf", alpha=2), twin.gnmf),
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def sample(seed=0, samples=45, features=13, concepts=3):
    rng = np.random.default_rng(seed)
    x = rng.random((samples, features), np.float32) * (rng.random((samples, features)) < 0.6)
    return x, rng.random((features, concepts)), rng.random((samples, concepts))


def neighbors_of(x, count=4):
    distances = squared_distances(x) + np.diag(np.full(len(x), np.inf))
    return np.argsort(distances, axis=1, kind="stable")[:, :count].astype(np.int32)


def matrix(x, form=np.asarray, threads=1, height=16):
    cuts = spans(len(x), height)
    return BlockMatrix(lambda index: form(x[cuts[index]]), cuts, x.shape[1], Pool(threads), threads)


def solver_for(x, model, balance_for=None, **layout):
    return Solver(matrix(x, **layout), neighbor_graph(neighbors_of(x)), model, balance_for)


def dense_problem(x, model):
    return x.T.astype(float), twin.laplacian(twin.first_order(neighbors_of(x)), w2=model.w2)


@every_variant
@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize("panel", [2**21, 40], ids=["C kept", "C streamed"])
def test_every_iterate_equals_the_twin(variant, form, panel, monkeypatch):
    monkeypatch.setattr(gram_module, "PANEL_ENTRIES", panel)
    model, step = VARIANTS[variant]
    x, u, v = sample()
    problem = dense_problem(x, model)
    iterates = list(islice(solver_for(x, model, form=form).descend(u, v), 25))
    assert len(iterates) == 25
    v = v.T
    for iterate in iterates:
        assert_allclose(iterate.u, u, rtol=1e-9)
        assert_allclose(iterate.v, v.T, rtol=1e-9)
        assert_allclose(iterate.terms, twin.terms(*problem, u, v, model), rtol=1e-9)
        u, v = step(*problem, u, v, model)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize(("samples", "features", "wide"), [(21, 300, True), (300, 21, False)])
def test_the_lengths_of_Cs_rows_are_found_from_the_smaller_side(
    form, samples, features, wide, monkeypatch
):
    monkeypatch.setattr(gram_module, "PANEL_ENTRIES", 40)
    x = sample(samples=samples, features=features)[0]
    blocks, C = matrix(x, form), x.T.astype(float) @ x
    assert gram_module._is_wide(blocks) == wide
    assert_allclose(gram_module.Gram(blocks).row_squares, (C**2).sum(axis=1), rtol=1e-12)


def slopes(function, point, step=1e-6):
    nudges = step * np.eye(point.size).reshape(-1, *point.shape)
    rises = [function(point + nudge) - function(point - nudge) for nudge in nudges]
    return np.reshape(rises, point.shape) / (2 * step)


@every_variant
def test_gradients_equal_finite_differences(variant):
    model, _ = VARIANTS[variant]
    x, u, v = sample(samples=20, features=7)
    solver, problem = solver_for(x, model), dense_problem(x, model)
    at = solver.evaluate(u, v)
    # Eq. 28, as printed, is the gradient of Eq. 24 with its fourth term doubled.
    doubled = model.reweighting == 1 and not model.frobenius
    minimized = replace(model, gamma=2 * model.gamma) if doubled else model

    def objective(u, v):
        return sum(twin.terms(*problem, u, v.T, minimized))

    gain, loss = solver.u_gradient(at)
    expected = slopes(lambda u: objective(u, v), u)
    assert_allclose((1 if model.robust else 2) * (loss - gain), expected, rtol=1e-5, atol=1e-5)
    gain, loss = solver.v_gradient(at, slice(None), x @ u, u.T @ u, v.sum(axis=0))
    factor = 1 / np.linalg.norm(x - v @ u.T, axis=1, keepdims=True) if model.robust else 2
    expected = slopes(lambda v: objective(u, v), v)
    assert_allclose(factor * (loss - gain), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("walk_length", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("weighted", [False, True])
def test_laplacian_equals_the_twin(walk_length, weighted):
    neighbors = neighbors_of(sample()[0])
    neighbors[:20, 2:] = neighbors[7] = neighbors[neighbors == 7] = -1  # 7 is left with no edge
    w = twin.first_order(neighbors)
    assert_array_equal(neighbor_graph(neighbors).toarray(), w)
    if weighted:
        w *= np.add.outer(*[np.arange(len(w)) % 4 + 1] * 2) / 8
    expected = twin.laplacian(w, 0.5, 3, walk_length)
    laplacian = Laplacian(csr_array(w), 0.5, 3, walk_length, Pool())
    assert_allclose(np.diag(laplacian.plus), (abs(expected) + expected) / 2, atol=1e-12)
    assert_allclose(laplacian.minus(np.eye(len(w))), (abs(expected) - expected) / 2, atol=1e-12)


@every_variant
@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.filterwarnings("error")
def test_zero_rows_and_columns_stay_finite(variant, form):
    x, u, v = sample()
    x[[0, 20]] = x[:, [1, 12]] = x[32:] = 0
    for data in (x, 0 * x):
        solver = solver_for(data, VARIANTS[variant][0], form=form)
        *_, last = islice(solver.descend(u, v), 40)
        assert np.isfinite(last.terms).all() and np.isfinite(last.v).all()
        assert last.objective < solver.evaluate(u, v).objective
        assert last.u[[1, 12]].max() < 1e-3


@every_variant
@pytest.mark.filterwarnings("error")
def test_an_exact_fit_is_kept(variant):
    u, v = np.eye(3).repeat(4, axis=0) / 2, 2 * np.eye(3).repeat(10, axis=0)
    model, _ = VARIANTS[variant]
    exact = replace(model, beta=40, lambda_=0)  # V'V = 40 I, so C = 40 UU'
    *_, last = islice(solver_for(v @ u.T, exact).descend(u, v), 5)
    assert_allclose(last.u, u, atol=1e-9)
    assert_allclose(last.v, v, atol=1e-9)
    assert last.objective < 1e-4


def test_an_update_that_would_rise_is_damped():
    x, u, v = sample()
    model, problem = replace(PUBLISHED, beta=10), dense_problem(x, PUBLISHED)
    plain, factors = [], (u, v.T)
    for _ in range(300):
        plain.append(sum(twin.terms(*problem, *factors, model)))
        factors = twin.asnmf_srp(*problem, *factors, model)
    assert np.diff(plain).max() > 1e-6
    guarded = [at.objective for at in islice(solver_for(x, model).descend(u, v), 300)]
    assert np.diff(guarded).max() <= 0
    assert guarded[-1] <= plain[-1]


@every_variant
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_objective_never_rises(variant, scale):
    model, _ = VARIANTS[variant]
    x, u, v = sample(seed=1)
    x *= scale
    problem = dense_problem(x, model)
    iterates = islice(solver_for(x, model).descend(u, v), 60)
    values = [sum(twin.terms(*problem, at.u, at.v.T, model)) for at in iterates]
    assert len(values) == 60
    assert all(after <= before * (1 + 1e-12) for before, after in pairwise(values))


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_threads_change_no_bit(form, monkeypatch):
    monkeypatch.setattr(gram_module, "PANEL_ENTRIES", 40)
    x, u, v = sample(samples=200)
    one, three = (
        next(islice(solver_for(x, PUBLISHED, form=form, threads=n).descend(u, v), 10, None))
        for n in (1, 3)
    )
    assert_array_equal(one.v, three.v)
    assert one.terms == three.terms


@pytest.mark.parametrize("norm", ["l21", "frobenius"])
def test_balanced_terms_follow_the_size_and_units_of_the_data(norm):
    model = choose_model("asnmf-srp", DEFAULT, NmfOptions(feature_norm=norm))
    x, u, v = sample()
    graph = neighbor_graph(neighbors_of(x))

    def terms(x, graph, v):
        return np.array(Solver(matrix(x), graph, model, balance_for=3).evaluate(u, v).terms)

    plain = terms(x, graph, v)
    assert_allclose(terms(1024 * x, graph, 1024 * v), 1024**2 * plain)
    fourfold = terms(np.tile(x, (4, 1)), block_diag([graph] * 4, "csr"), np.tile(v, (4, 1)))
    assert_allclose(fourfold[:4], 4 * plain[:4])
    assert_allclose(fourfold[4], 4 * plain[4], rtol=2 / len(x))  # Eq. 22 leaves out i = j
