from itertools import islice

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from mkcf.core.kernels import sparse_kernel
from mkcf.core.parallel import Pool
from mkcf.core.solvers import sparse_smkcf
from mkcf.core.solvers.factors import assign, top_rows
from mkcf.core.solvers.sparse_factor import UNUSED, ShortRows, start_from_labels
from tests.core.solvers import twin
from tests.core.solvers.test_smkcf import matrix


def kernel_of(points, width):
    distances, chosen = KDTree(points).query(points, range(2, width + 2))
    chosen, values = chosen.astype(np.int32), np.exp(-((distances / distances[:, [4]]) ** 2))
    return sparse_kernel(chosen, values)


def cloud_in_cells(samples, clusters, dimensions=3):
    """One cloud cut up around its first points, so that every cluster touches several."""
    points = np.random.default_rng(0).random((samples, dimensions))
    labels = KDTree(points[:clusters]).query(points)[1].astype(np.int32)
    return [kernel_of(points, width) for width in (6, 12, 20)], labels


def allowed_in(U, clusters):
    return ShortRows(U.columns, (U.columns != UNUSED) * 1.0).to_csr(clusters).toarray()


@pytest.mark.parametrize("clusters", [1, 2, 30])
@pytest.mark.parametrize("weights", [np.array([0.5, 0.3, 0.2]), np.array([0.0, 1.0, 0.0])])
def test_iterates_equal_the_dense_twins_and_descend(clusters, weights):
    kernels, labels = cloud_in_cells(200, clusters)
    U = start_from_labels(kernels, weights, labels, clusters)
    dense, allowed = [matrix(kernel).toarray() for kernel in kernels], allowed_in(U, clusters)
    expected, objectives = np.eye(clusters)[labels] / np.sqrt(np.bincount(labels)), []
    for now in islice(sparse_smkcf.iterate(kernels, U, clusters, weights, Pool()), 12):
        np.testing.assert_allclose(U.to_csr(clusters).toarray(), expected, atol=1e-9)
        np.testing.assert_array_equal(assign(now.U, labels, U.columns), expected.argmax(axis=1))
        objective, expected = twin.confined_step(dense, expected, weights, allowed)
        assert now.objective == pytest.approx(objective, rel=1e-12)
        objectives.append(now.objective)
    assert (np.diff(objectives) < 0).all()


def test_a_sample_has_places_for_the_clusters_with_most_of_its_edges():
    kernels, labels = cloud_in_cells(200, 30)
    U = start_from_labels(kernels, np.array([0.0, 0.0, 1.0]), labels, 30)
    own, sizes = np.eye(30)[labels], np.bincount(labels)
    edges = matrix(kernels[2]) @ own * (4 * sizes >= sizes[labels, None]) + 9 * own
    fourth = np.sort(edges, axis=1)[:, [-4]]
    np.testing.assert_array_equal(allowed_in(U, 30), (edges >= fourth) & (edges > 0))


def test_submatrices_come_close_to_the_whole_eigenproblem():
    """In twelve dimensions a concept overlaps far more others than a submatrix holds."""
    clusters, weights = sparse_smkcf.WHOLE_GRAM + 44, np.array([0.0, 0.0, 1.0])
    kernels, labels = cloud_in_cells(2400, clusters, dimensions=12)
    U = start_from_labels(kernels, weights, labels, clusters)
    K, allowed = [matrix(kernels[2])], allowed_in(U, clusters)
    expected, objectives = U.to_csr(clusters).toarray(), []
    for now in islice(sparse_smkcf.iterate(kernels, U, clusters, weights, Pool()), 3):
        found = U.to_csr(clusters).toarray()
        assert np.linalg.norm(found - expected) <= 0.005 * np.linalg.norm(expected)
        objectives.append(twin.terms(K, found, [1.0])[0])
        assert now.gain == pytest.approx(1200 - objectives[-1], rel=5e-4)
        expected = twin.confined_step(K, expected, [1.0], allowed)[1]
    assert (np.diff(objectives) < 0).all()


@pytest.mark.parametrize("clusters", [40, sparse_smkcf.WHOLE_GRAM + 1])
def test_threads_change_no_bit(clusters):
    (kernels, labels), weights, ends = cloud_in_cells(1500, clusters), np.full(3, 1 / 3), []
    for threads in (1, 3):
        U = start_from_labels(kernels, weights, labels, clusters)
        with Pool(threads) as pool:
            list(islice(sparse_smkcf.iterate(kernels, U, clusters, weights, pool), 2))
        ends.append(U.values)
    np.testing.assert_array_equal(*ends)


@pytest.mark.parametrize("size", [3, 5, 10])
def test_a_small_cluster_neither_grows_nor_vanishes(size):
    """Its samples have too few neighbours among themselves, so they point into the large one."""
    labels = np.repeat(np.int32([0, 1]), [2000, size])
    points = np.random.default_rng(0).standard_normal((len(labels), 5)) + 3 * labels[:, None]
    kernels, weights = [kernel_of(points, 20)], np.ones(1)
    U = start_from_labels(kernels, weights, labels, 2)
    for now in islice(sparse_smkcf.iterate(kernels, U, 2, weights, Pool()), 30):
        np.testing.assert_array_equal(assign(now.U, labels, U.columns), labels)


@pytest.mark.parametrize("samples", [7, 300])
def test_top_rows_are_the_same_for_a_sparse_factor(samples):
    rng = np.random.default_rng(0)
    factor = rng.integers(1, 9, (samples, 5)) * (rng.random((samples, 5)) < [0, 0.02, 0.05, 0.5, 1])
    expected = np.argsort(-factor, axis=0, kind="stable")[:20]
    np.testing.assert_array_equal(top_rows(factor), expected)
    np.testing.assert_array_equal(top_rows(csr_array(factor)), expected)
