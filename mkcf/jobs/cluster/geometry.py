"""Where a store's samples lie, by its features. The start asks where the graph cannot tell."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from mkcf.catalog import Recipe
from mkcf.core.features.embedding import Embedding, as_dense
from mkcf.core.graph.fusion import fusion_memory
from mkcf.core.neighbors.lists import NONE
from mkcf.io.sources.row_blocks import DENSE_ENTRIES, reading_memory, row_blocks
from mkcf.io.store.store import Store
from mkcf.jobs.views import block_memory, load_embedding, load_view, pieces
from mkcf.spans import spans
from mkcf.types import Block, Floats, Labels

LEAST_DIMENSIONS, MOST_DIMENSIONS = 64, 1024  # of the centres
LIST_ENTRIES = 2**18  # read at once


class StoredGeometry:
    def __init__(self, store: Store, recipes: Sequence[Recipe]) -> None:
        self._store, self._recipes = store, recipes
        sources = [store.rankings[recipe.ranking].source for recipe in recipes]
        # Those whose features the store keeps, each with the kernels made from it.
        self.views = {
            number: [r for r, source in enumerate(sources) if source == view.name]
            for number, view in enumerate(store.views)
            if view.kept and view.name in sources
        }

    @property
    def memory(self) -> int:
        """Bytes for reading the features."""
        sources = (self._store.points(view) or self._store.features(view) for view in self.views)
        return max((reading_memory(one) + block_memory(one) for one in sources), default=0)

    def centers(self, weights: Floats, groups: Labels) -> NDArray[np.float32]:
        """Each view adds a spread in proportion to its kernels' weight."""
        count = int(groups.max()) + 1
        # They take the room of a fused graph, as none is held meanwhile.
        affordable = fusion_memory(len(groups)) // (16 * count)
        widest = max(load_embedding(self._store, view).dimensions for view in self.views)
        dimensions = max(LEAST_DIMENSIONS, min(MOST_DIMENSIONS, affordable, widest))
        combined = np.zeros((count, dimensions), np.float32)
        for view, kernels in self.views.items():
            if not (weight := weights[kernels].sum()):
                continue
            members = self._store.members(self._store.views[view].name)
            own = groups if members is None else groups[members]
            centers, top = np.zeros(combined.shape), 0
            for points in self._sketches(view, dimensions):
                present, places = np.unique(own[top : top + len(points)], return_inverse=True)
                membership = np.ones(len(points)), (places, np.arange(len(points)))
                centers[present] += csr_array(membership) @ points
                top += len(points)
            sizes = np.bincount(own, minlength=count)[:, None]
            centers /= np.maximum(sizes, 1)
            # A group that the view lacks stays in the middle.
            np.subtract(centers, centers.mean(axis=0, where=sizes > 0), centers, where=sizes > 0)
            centers *= np.sqrt(weight * count / (np.vdot(centers, centers) or 1))
            combined += centers
            del centers
        return combined

    def originals(self, weights: Floats) -> Labels:
        """For each sample, the first one at no distance from it in every view that has weight."""
        samples = self._store.samples
        originals = np.zeros(samples, np.int64)
        for kernels in self.views.values():
            if weights[kernels].any():
                keys = originals * samples + self._first_copies(self._recipes[kernels[-1]].ranking)
                _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
                originals = firsts[places]
        return originals.astype(np.int32)

    def _first_copies(self, ranking: int) -> Labels:
        """Ties go to the lowest index, so a row's first neighbour is its first copy, if any."""
        firsts = np.arange(self._store.samples, dtype=np.int32)
        for span in spans(len(firsts), max(1, LIST_ENTRIES // self._store.neighbors)):
            nearest, values, _ = self._store.ranking_arrays(ranking, span)
            is_copy = (values[:, 0] == 0) & (nearest[:, 0] != NONE)
            np.minimum(firsts[span], nearest[:, 0], out=firsts[span], where=is_copy)
        return firsts

    def _sketches(self, view: int, dimensions: int) -> Iterator[Floats]:
        """A view's points, their coordinates dealt into `dimensions` sums under random signs."""
        embedding = load_embedding(self._store, view)
        rng, count = np.random.default_rng(view), embedding.dimensions
        signs = rng.choice([-1.0, 1.0], count)
        sums = rng.permutation(max(count, dimensions))[:count] % dimensions
        sketch = csr_array((signs, sums, np.arange(count + 1)), (count, dimensions))
        step = max(1, DENSE_ENTRIES // 4 // max(dimensions, 0 if embedding.sparse else count))
        return (as_dense(points @ sketch) for points in self._points(view, embedding, step))

    def _points(self, view: int, embedding: Embedding, step: int) -> Iterator[Block]:
        """`step` rows at a time, at most."""
        if kept := self._store.points(view):
            for block in row_blocks(kept, reading_memory(kept)):
                yield from (block[span] for span in spans(block.shape[0], step))
            return
        stored = load_view(self._store, view)
        blocks = row_blocks(stored.source, reading_memory(stored.source))
        for block, codes in pieces(blocks, embedding, stored.batches, step):
            yield embedding.embed(block, codes)
