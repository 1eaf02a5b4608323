"""The parts of a search: dealing them out, keeping them, and reading them back."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mkcf.core.neighbors.lists import Found
from mkcf.io.dataset.files import Watch
from mkcf.io.store.checkpoints import Workspace, write_arrays
from mkcf.jobs.search.base import Kind, Search, Tick
from mkcf.jobs.search.on_disk import joined

LEAST_ENTRIES = 2**15  # small finds are written together


class Shares:
    """Deals parts out to `count` shares, the largest first and each to the least loaded."""

    def __init__(self, count: int) -> None:
        self._count, self._loads = count, [(0.0, 1)]

    def deal(self, work: Sequence[float]) -> list[int]:
        """The share, from 1, of each part. Loads carry over from one call to the next."""
        shares = [0] * len(work)
        for part in np.argsort(np.negative(work), kind="stable"):
            load, shares[part] = heapq.heappop(self._loads)
            heapq.heappush(self._loads, (load + work[part], shares[part]))
            if shares[part] == len(self._loads) < self._count:  # open one more, still idle
                heapq.heappush(self._loads, (0.0, len(self._loads) + 1))
        return shares


@dataclass(frozen=True)
class Parts:
    """The parts of one search, as files in the workspace."""

    name: str
    search: Search
    workspace: Workspace
    watch: Watch  # of the inputs

    def file(self, part: int) -> str:
        return f"{self.name}-{part}"

    @contextmanager
    def saving(self, part: int) -> Iterator[Path]:
        """A path to write, which becomes the part unless the input has changed."""
        with self.workspace.saving(self.file(part)) as path:
            yield path
            self.watch.glance()

    def finished(self, layer: int, kind: type[Kind]) -> Iterator[Kind]:
        """All that the parts found of one kind, for one layer."""
        for part in range(len(self.search.work)):
            members = self.workspace.load(self.file(part), f"{layer}/{kind.__name__}/")
            arrays = (array for _, array in members)
            yield from map(kind, *[arrays] * len(kind._fields))


def write_part(path: Path, search: Search, part: int, tick: Tick) -> None:
    def members() -> Iterator[tuple[str, NDArray[Any]]]:
        numbers = count()
        finds = search.run(part, tick)
        for (layer, kind), alike in groupby(finds, lambda find: (find[0], type(find[1]))):
            pieces: Iterator[Any] = (piece for _, piece in alike)
            for piece in joined(pieces, LEAST_ENTRIES) if kind is Found else pieces:
                for array in piece:
                    yield f"{layer}/{kind.__name__}/{next(numbers)}", array

    write_arrays(path, members())
