import pickle
import subprocess
import sys

import numpy as np
import pytest

import mkcf
from mkcf.core.metrics import scores
from tests.helpers import blobs, gaussian_kernel

pytest.importorskip("sklearn")

from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

POINTS, TRUTH = blobs(260)


@parametrize_with_checks([mkcf.SMKCF(2), mkcf.ASNMFSRP(2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [mkcf.SMKCF(4), mkcf.ASNMFSRP(4, sparsity=0.01)], ids=repr)
def test_a_pipeline_is_cloned_fitted_pickled_and_asked(estimator):
    pipeline = clone(make_pipeline(StandardScaler(), estimator))
    labels = pipeline.fit_predict(POINTS[:200])
    new = pickle.loads(pickle.dumps(pipeline)).predict(POINTS[200:])
    assert scores(np.concatenate([labels, new]), TRUTH)["acc"] > 0.98


def test_parameters_reach_the_functions():
    estimator = mkcf.ASNMFSRP(7, sparsity=0.5, n_neighbors=8, scale="minmax", random_state=3)
    store = mkcf.build_kernels(POINTS, neighbors=8, scale="minmax")
    result = mkcf.cluster(store, 7, method="asnmf-srp", lambda_=0.5, seed=3)
    np.testing.assert_array_equal(estimator.fit(POINTS).labels_, result.labels)
    assert estimator.result_.trace["objective"] == result.trace["objective"]


def test_cross_validation_cuts_a_precomputed_kernel():
    estimator, kernel = mkcf.SMKCF(4, precomputed=True), gaussian_kernel(POINTS)
    assert (
        min(cross_val_score(estimator, kernel, TRUTH, scoring="adjusted_rand_score", cv=2)) > 0.95
    )


def test_scikit_learn_is_imported_only_for_an_estimator():
    script = "import sys; from mkcf import *; assert not {'sklearn', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not hasattr(mkcf, "KMeans")
