"""A graph as blocks of edges. Blocks that don't fit in memory are kept on disk.

Everything that is done to a graph is a pass over its blocks. Sums are made in the order of the
edges, so no result depends on the threads or on where the blocks are.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from mkcf.core.jit import compiled, compiled_inner
from mkcf.core.parallel import Pool
from mkcf.types import Indices, Labels

# The affinity is what the kernels give an edge, by its rank in a list. The closeness is the
# affinity, raised for a short edge and lowered for a long one.
EDGE = np.dtype([("row", "i4"), ("column", "i4"), ("affinity", "f4"), ("closeness", "f4")])
Edges: TypeAlias = NDArray[Any]
NO_GROUP = -1
TINY = np.finfo(np.float32).tiny  # No edge weighs less, so that none is lost.

Item = TypeVar("Item")
Result = TypeVar("Result")


class Sliceable(Protocol):
    def __getitem__(self, span: slice, /) -> Edges: ...


class Scratch(Protocol):
    """A file that is removed when nothing refers to it."""

    def put(self, values: Edges) -> Sliceable: ...


@dataclass
class Workspace:
    """What the passes over graphs may use."""

    pool: Pool
    threads: int
    room: int  # the bytes that are still free for edges
    new_scratch: Callable[[], Scratch]

    def map(self, function: Callable[[Item], Result], items: list[Item]) -> Iterator[Result]:
        return self.pool.map(function, items, min(self.threads, len(items)) or 1)


class Shelf:
    """Holds arrays of edges for as long as it lives: in memory while there is room."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._scratch: Scratch | None = None

    def put(self, edges: Edges) -> Sliceable:
        if edges.nbytes > self._workspace.room:
            self._scratch = self._scratch or self._workspace.new_scratch()
            return self._scratch.put(edges)
        self._workspace.room -= edges.nbytes
        weakref.finalize(self, _give_back, self._workspace, edges.nbytes)
        return edges


def _give_back(workspace: Workspace, size: int) -> None:
    workspace.room += size


def block_edges(nodes: int) -> int:
    """Blocks grow with the graph, since regrouping reads a piece of each for every other."""
    return max(2**17, nodes // 4)


class Graph:
    """Holds each edge once from each end, sorted by row, and no edge from a node to itself."""

    def __init__(
        self,
        make: Callable[[Item], Edges],
        items: list[Item],
        most_edges: NDArray[Any],
        workspace: Workspace,
    ) -> None:
        """Sum the edges that `make` gives for each item. They may come in any order.

        `most_edges` has an entry for each node: about how many of them start there, at most.
        """
        self.nodes, self.workspace = len(most_edges), workspace
        self.edge_counts = np.zeros(self.nodes, np.int32)
        self.degree = np.zeros(self.nodes, np.float32)  # the sum of a node's affinities
        blocks = (np.cumsum(most_edges) - most_edges) // block_edges(self.nodes)
        tops = np.append(0, np.flatnonzero(np.diff(blocks)) + 1)
        self._spans = [slice(*ends) for ends in pairwise([*tops.tolist(), self.nodes])]
        del blocks

        def deal(item: Item) -> tuple[Edges, NDArray[np.int64]]:
            edges = make(item)
            return _deal(edges, tops) if len(tops) > 1 else (edges, np.array([0, len(edges)]))

        def collect(block: int) -> Edges:
            pieces = [edges[ends[block] : ends[block + 1]] for edges, ends in dealt]
            span = self._spans[block]
            return _summed(join(pieces), span.start, self.edge_counts[span], self.degree[span])

        table, self._shelf = Shelf(workspace), Shelf(workspace)
        dealt = [(table.put(edges), ends) for edges, ends in workspace.map(deal, items)]
        self._blocks = list(map(self._shelf.put, workspace.map(collect, list(range(len(tops))))))
        self.edges = int(self.edge_counts.sum())

    def map(
        self, function: Callable[[Edges], Result], rows: slice | None = None
    ) -> Iterator[Result]:
        """The function's result for each block, or for each one that has some of these rows."""
        blocks = self._blocks
        if rows:
            wanted = (span.start < rows.stop and rows.start < span.stop for span in self._spans)
            blocks = [block for block, is_wanted in zip(blocks, wanted, strict=True) if is_wanted]
        return self.workspace.map(lambda block: function(block[:]), blocks)

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call `function(edges, *arguments)` on each block. It may write only to its rows."""
        for _ in self.map(lambda edges: function(edges, *arguments)):
            pass

    def contract(self, groups: Labels, extra: Edges | None = None) -> "Graph":
        """The graph with a node for each group, and without the nodes in NO_GROUP.

        `extra` are more edges between the old nodes.
        """
        sizes = np.bincount(groups + 1, self.edge_counts)[1:].astype(np.int64)
        blocks = self._blocks if extra is None else [*self._blocks, extra]
        is_crowded = sizes.max(initial=0) > block_edges(self.nodes)

        def regrouped(block: Sliceable) -> Edges:
            edges = regroup(block[:], groups)
            if not is_crowded:
                return edges
            # A group's edges come together in one block, so those of a large one are summed first.
            return _summed(
                edges, 0, np.zeros(len(sizes), np.int32), np.zeros(len(sizes), np.float32)
            )

        return Graph(regrouped, blocks, sizes, self.workspace)

    @staticmethod
    def sum(graphs: "list[Graph]", change: Callable[[int, Edges], Edges]) -> "Graph":
        """Add graphs on the same nodes. `change(number, edges)` may overwrite a copy of a block."""
        items = [(number, block) for number, one in enumerate(graphs) for block in one._blocks]
        sizes = np.sum([one.edge_counts for one in graphs], axis=0)
        workspace = graphs[0].workspace
        return Graph(lambda item: change(item[0], item[1][:].copy()), items, sizes, workspace)


def make_edges(rows: Indices, columns: Indices, affinity: Any, closeness: Any) -> Edges:
    """The edges between these samples, from both ends."""
    edges = np.empty((2, len(rows)), EDGE)
    edges["row"] = rows, columns
    edges["column"] = columns, rows
    edges["affinity"] = affinity
    edges["closeness"] = closeness
    return edges.ravel()


def join(pieces: Iterable[Edges]) -> Edges:
    # NumPy copies bytes far faster than records.
    flat = [piece.view(np.uint8) for piece in pieces]
    return (flat[0] if len(flat) == 1 else np.concatenate([np.empty(0, np.uint8), *flat])).view(
        EDGE
    )


@compiled
def regroup(edges: Edges, groups: Labels) -> Edges:
    """The edges that join different groups, with the groups as their ends."""
    kept = np.empty_like(edges)
    count = 0
    for edge in edges:
        row, column = groups[edge.row], groups[edge.column]
        kept[count] = edge
        kept[count].row = row
        kept[count].column = column
        count += (row != column) & (row != NO_GROUP) & (column != NO_GROUP)
    return kept[:count] if count > 0.9 * len(edges) else kept[:count].copy()


@compiled_inner
def row_end(edges: Edges, first: int) -> int:
    """Where the row of this edge ends."""
    last = first
    while last < len(edges) and edges[last].row == edges[first].row:
        last += 1
    return last


@compiled
def _deal(edges: Edges, tops: NDArray[np.int64]) -> tuple[Edges, NDArray[np.int64]]:
    """The edges sorted by the block of their row, and where each block's start and end."""
    blocks = np.empty(len(edges), np.int32)
    ends = np.zeros(len(tops) + 1, np.int64)
    for place in range(len(edges)):
        block, last = 0, len(tops)  # a binary search
        while last - block > 1:
            middle = (block + last) // 2
            block, last = (middle, last) if tops[middle] <= edges[place].row else (block, middle)
        blocks[place] = block
        ends[block + 1] += 1
    for block in range(len(tops)):
        ends[block + 1] += ends[block]
    cursors = ends.copy()
    dealt = np.empty_like(edges)
    for place in range(len(edges)):
        dealt[cursors[blocks[place]]] = edges[place]
        cursors[blocks[place]] += 1
    return dealt, ends


@compiled
def _summed(edges: Edges, top: int, counts: Indices, degree: NDArray[np.float32]) -> Edges:
    """The edges sorted by row, with those between the same nodes added up.

    `counts` and `degree` are zero, and are filled in. They start at row `top`.
    """
    longest = 0
    for edge in edges:
        counts[edge.row - top] += 1
        longest = max(longest, counts[edge.row - top])
    ends = np.zeros(len(counts), np.int64)  # of what has been placed in each row
    for row in range(1, len(counts)):
        ends[row] = ends[row - 1] + counts[row - 1]
    by_row = np.empty_like(edges)
    for edge in edges:
        by_row[ends[edge.row - top]] = edge
        ends[edge.row - top] += 1
    # A hash table says where the row already has a column. What earlier rows left in it is stale.
    table = np.full(4 * longest, -1, np.int32)
    kept = 0
    for row in range(len(counts)):
        first, slots = kept, np.uint64(4 * counts[row])
        total = 0.0
        for place in range(ends[row] - counts[row], ends[row]):
            edge = by_row[place]
            total += edge.affinity
            slot = (np.uint64(np.uint32(edge.column * 2654435761)) * slots) >> np.uint64(32)
            while table[slot] >= first and by_row[table[slot]].column != edge.column:
                slot = (slot + np.uint64(1)) % slots
            if table[slot] >= first:
                by_row[table[slot]].affinity += edge.affinity
                by_row[table[slot]].closeness += edge.closeness
            else:
                by_row[kept] = edge
                table[slot] = kept
                kept += 1
        counts[row] = kept - first
        degree[row] = total
    return by_row[:kept].copy()
