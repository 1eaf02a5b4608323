"""Lists of neighbours a block of rows at a time, with the rest in a scratch file."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mkcf.core.jit import compiled
from mkcf.core.neighbors.lists import Found, Neighbors
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchArray, ScratchFile
from mkcf.spans import length, spans
from mkcf.types import Indices, Reals

ENTRY_BYTES = 64  # for each entry of a block, with all the copies that are made of it
LEAST_ENTRIES, MOST_ENTRIES = 2**17, 2**20  # of a block
BLOCK_BYTES = 16

ListReader: TypeAlias = Callable[[slice], Neighbors]  # gives the lists of some rows, with scores


def block_entries(room: int, samples: int = 0) -> int:
    """How many entries a block has. No result depends on it.

    Blocks grow with the samples, or there would be too many to keep track of. That takes
    `BLOCK_BYTES` for each sample, which the caller must have counted besides `room`.
    """
    in_room = min(MOST_ENTRIES, max(LEAST_ENTRIES, room // ENTRY_BYTES))
    return max(in_room, samples * BLOCK_BYTES // ENTRY_BYTES)


class ScratchLists:
    """Every sample's list, written and read by blocks of rows."""

    def __init__(self, file: ScratchFile, samples: int, width: int, dtype: DTypeLike) -> None:
        self._indices = file.zeros((samples, width), np.int32)
        self._scores = file.zeros((samples, width), dtype)

    def put(self, rows: slice, lists: Neighbors) -> None:
        self._indices[rows] = lists.indices
        self._scores[rows] = lists.scores

    def take(self, rows: slice) -> Neighbors:
        scores = self._scores[rows]
        return Neighbors(self._indices[rows], scores, np.zeros(len(scores), scores.dtype))


class Shelves:
    """Sorts entries into blocks of samples. Within a block they keep their order."""

    def __init__(self, file: ScratchFile, blocks: list[slice], dtype: DTypeLike) -> None:
        self._file = file
        self._firsts = np.array([block.start for block in blocks], np.int32)
        self._dtype = np.dtype([("row", "i4"), ("column", "i4"), ("score", dtype)])
        self._deliveries: list[tuple[ScratchArray, NDArray[np.int64]]] = []

    def put(self, found: Found, samples: Indices) -> None:
        """Each entry goes to the block of its sample in `samples`."""
        records = np.empty(len(samples), self._dtype)
        starts = _deal(*found, samples, self._firsts, records)
        self._deliveries.append((self._file.put(records), starts))

    def pieces(self, block: int) -> Iterator[Found]:
        for records, starts in self._deliveries:
            own = records[starts[block] : starts[block + 1]]
            yield Found(own["row"].copy(), own["column"].copy(), own["score"].copy())


@compiled
def _deal(
    rows: Indices, columns: Indices, scores: Reals, samples: Indices, firsts: Indices, out: Any
) -> NDArray[np.int64]:
    """A counting sort by block. Returns where each block starts in `out`, and the end."""
    blocks, starts = np.empty(len(samples), np.int32), np.zeros(len(firsts) + 1, np.int64)
    for entry in range(len(samples)):
        block, span = 0, len(firsts)
        while span > 1:  # a binary search without a branch
            block += span // 2 * (firsts[block + span // 2] <= samples[entry])
            span -= span // 2
        blocks[entry] = block
        starts[block + 1] += 1
    for block in range(len(firsts)):
        starts[block + 1] += starts[block]
    ends = starts.copy()
    for entry in range(len(samples)):
        record = out[ends[blocks[entry]]]
        record.row = rows[entry]
        record.column = columns[entry]
        record.score = scores[entry]
        ends[blocks[entry]] += 1
    return starts


def joined(finds: Iterable[Found], entries: int) -> Iterator[Found]:
    """The same entries in fewer pieces, which have at least so many, but for the last."""
    waiting, count = [], 0
    for found in finds:
        waiting.append(found)
        count += len(found.rows)
        if count >= entries:
            found, waiting, count = Found.join(waiting), [], 0
            yield found
    if waiting:
        yield Found.join(waiting)


def merge_by_blocks(
    finds: Iterable[Found], shape: tuple[int, int], file: ScratchFile, entries: int, pool: Pool
) -> Iterator[tuple[slice, Neighbors]]:
    """The float32 lists that some candidates make, for consecutive rows.

    A second thread reads ahead, and merges one block while the caller uses another.
    """
    samples, width = shape
    blocks = spans(samples, max(1, entries // width))
    shelves = Shelves(file, blocks, np.float32)
    for found in pool.prefetch(joined(finds, entries // 2)):
        shelves.put(found, found.rows)

    def merge(number: int) -> tuple[slice, Neighbors]:
        lists = Neighbors.empty(length(blocks[number]), width, np.float32)
        for found in shelves.pieces(number):
            lists.merge(found, blocks[number].start)
        return blocks[number], lists

    return pool.prefetch(map(merge, range(len(blocks))))
