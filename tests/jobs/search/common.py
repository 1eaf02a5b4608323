from typing import NamedTuple

import numpy as np
import zarr
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

import mkcf
from mkcf.progress import Reporter
from tests import twins


class Heard(Reporter):
    notes = warnings = ""

    def note(self, message):
        self.notes += message + "\n"

    def warn(self, message):
        self.warnings += message + "\n"


class Built(NamedTuple):
    indices: np.ndarray
    values: np.ndarray
    recall: float | None
    notes: str
    warnings: str


def build(features, **options):
    """Build kernels.zarr, and give its last ranking with what the build said."""
    heard = Heard()
    store = zarr.open_group(mkcf.build_kernels(features, force=True, reporter=heard, **options))
    rankings = store.attrs["mkcf"]["rankings"]
    indices, values = (store[f"rankings/{len(rankings) - 1}/{n}"][:] for n in ("indices", "values"))
    return Built(indices, values, rankings[-1]["recall"], heard.notes, heard.warnings)


def assert_nearest(indices, values, distances):
    """Each list holds distinct others at their true distances, and no list could be nearer."""
    nearest = twins.neighbors(-distances, indices.shape[1])
    for listed in (indices, nearest):
        np.testing.assert_array_equal(values, np.take_along_axis(distances, listed, 1))
    assert all(len({row, *listed}) == 1 + len(listed) for row, listed in enumerate(indices))


def assert_best_forest(links, scores, sign=1, rtol=0):
    """The links are pairs of the matrix, they close no cycle, and no forest has better scores."""
    first, second, values = links
    np.testing.assert_allclose(sign * values, twins.forest_scores(scores), rtol)
    np.testing.assert_allclose(sign * values, np.fmax(scores, scores.T)[first, second], rtol)
    graph = csr_array((np.ones(len(first)), (first, second)), scores.shape)
    assert connected_components(graph, directed=False)[0] == len(scores) - len(first)


def recall(found, true):
    return (true[:, :, None] == found[:, None, :]).any(axis=2).mean()


def purity(indices, labels):
    """The share of neighbours that have their sample's label."""
    return (labels[indices] == labels[:, None]).mean()


def counts(samples, features, total, shared, kinds=4):
    """Sparse counts and their kinds. `shared` is the weight of a profile common to all kinds."""
    rng = np.random.default_rng(0)
    profiles = rng.dirichlet(np.full(features, 0.05), kinds + 1)
    labels = rng.permutation(samples) % kinds
    rates = total * (shared * profiles[-1] + (1 - shared) * profiles[:-1])
    return csr_array(rng.poisson(rates[labels]).astype(np.float32)), labels
