"""Finding the samples whose neighbours say nothing about them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mkcf.core.neighbors.lists import NONE
from mkcf.io.store.store import Store
from mkcf.spans import spans

LIST_ENTRIES = 2**16  # read at once


def uninformative_samples(store: Store, rankings: Iterable[int]) -> NDArray[np.int64]:
    """Those that in each ranking are absent, all zero, or equally near to all the others."""
    found = np.ones(store.samples, np.bool_)
    for ranking in rankings:
        if found.any():
            found &= _uninformative_in(store, ranking)
    return np.flatnonzero(found)


def _uninformative_in(store: Store, ranking: int) -> NDArray[np.bool_]:
    """Ties go to the lowest index, so a sample that ties with all others lists the first ones."""
    about = store.rankings[ranking]
    empty, ties, copies = np.zeros((3, store.samples), np.bool_)
    members = store.members(about.source)
    last_listed = store.neighbors if members is None else members[: store.neighbors + 1][-1]
    for rows in spans(store.samples, max(1, LIST_ENTRIES // store.neighbors)):
        indices, values, diagonal = store.ranking_arrays(ranking, rows)
        empty[rows], copies[rows] = indices[:, 0] == NONE, values[:, 0] == diagonal
        if store.neighbors > 1:
            ties[rows] = (values[:, 0] == values[:, -1]) & (indices.max(axis=1) <= last_listed)
    empty[store.ranking_fitted(ranking).get("zero_rows", [])] = True
    # Copies of the first row list the same samples, and rightly so, unless there is no other row.
    return np.asarray(empty | (ties & (~copies | (ties | empty).all())))
