"""Edges for groups of copies: samples whose lists hold little but each other.

Such lists say nothing of what lies around. Tables of rounded or categorical values are full of
them. So the groups are compared by their features, and get the edges that longer lists would have.
"""

import numpy as np
from scipy.sparse import csr_array, vstack

from mkcf.catalog import Links
from mkcf.core.blocks import squared_lengths
from mkcf.core.graph.tuning import SPECK
from mkcf.io.sources.row_blocks import reading_memory, row_blocks
from mkcf.io.store.store import Store
from mkcf.jobs.views import load_embedding, load_view
from mkcf.spans import spans, with_spans, within
from mkcf.types import Floats, Labels, Positions

MOST_GROUPS = 4096  # the largest are compared
MOST_ENTRIES = 2**19  # of their points


def copies_memory(store: Store) -> int:
    """Peak bytes of `around_copies`, beyond a few numbers for each sample."""
    kept = (store.features(number) for number, view in enumerate(store.views) if view.kept)
    return max((reading_memory(source) + 32 * MOST_ENTRIES for source in kept), default=0)


def around_copies(
    store: Store, ranking: int, width: int, groups: Labels
) -> tuple[Links, Floats] | None:
    """Pairs from each group to the nearest others, with scores for values, and their weights."""
    about, sizes = store.rankings[ranking], np.bincount(groups)
    views = [n for n, view in enumerate(store.views) if view.kept and view.name == about.source]
    fills_list = sizes > width / 4  # as wide as the narrowest kernel
    if (
        not views
        or about.measure != "sqeuclidean"
        or sizes[fills_list].sum() < SPECK[0] * len(groups)
    ):
        return None
    members = store.members(about.source)
    present = np.arange(len(groups)) if members is None else members
    rows = np.unique(groups[present], return_index=True)[1]
    source = store.features(views[0])
    entries = source.stored / source.shape[0] if source.is_sparse else source.shape[1]
    most = min(MOST_GROUPS, max(2, int(MOST_ENTRIES / (1 + entries))))
    rows = np.sort(rows[np.argsort(-sizes[groups[present[rows]]], kind="stable")[:most]])
    if len(rows) < 2:
        return None
    samples = present[rows]
    nearest, squares = _nearest(_points(store, views[0], rows), min(width, len(rows) - 1))
    # A sample would list those of its own group and of the others, the near ones more.
    own, others = sizes[groups[samples]], sizes[groups[samples[nearest]]]
    pull = others * np.exp(-4 * squares / np.maximum(squares[:, -1:], 1e-300))
    crowd = (own + pull.sum(axis=1))[:, None]
    weights = pull * own[:, None] / crowd
    # In a crowd of many lists' length, the next group is as many lists away.
    squares *= np.maximum(crowd / width, 1) ** 2
    pairs = Links(np.repeat(samples, nearest.shape[1]), samples[nearest].ravel(), -squares.ravel())
    is_needed = fills_list[groups[pairs.first]]
    return pairs.take(is_needed), weights.ravel()[is_needed]


def _points(store: Store, view: int, rows: Positions) -> csr_array:
    """These rows of a view, which are in order, as the search saw them."""
    embedding, stored = load_embedding(store, view), load_view(store, view)
    points = []
    for span, block in with_spans(row_blocks(stored.source, reading_memory(stored.source))):
        own = within(rows, span)
        if len(own):
            batches = stored.batches.codes[span][own] if stored.batches else None
            points.append(csr_array(embedding.embed(block[own], batches), dtype=np.float64))
    return vstack(points, format="csr") * embedding.unit


def _nearest(points: csr_array, width: int) -> tuple[Positions, Floats]:
    """Each point's nearest others, and their squared distances."""
    lengths, nearest, found = squared_lengths(points), [], []
    for rows in spans(len(lengths), MOST_ENTRIES // 4 // len(lengths)):
        squares = lengths[rows, None] + lengths - 2 * (points[rows] @ points.T).toarray()
        np.fill_diagonal(squares[:, rows], np.inf)
        nearest.append(np.argsort(squares, axis=1, kind="stable")[:, :width].copy())
        found.append(np.take_along_axis(squares, nearest[-1], axis=1))
    return np.vstack(nearest), np.maximum(np.vstack(found), 0)
