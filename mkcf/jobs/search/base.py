"""What every search has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mkcf.catalog import Ranking
from mkcf.core.neighbors.lists import Found, Neighbors
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchFile, ScratchRows
from mkcf.io.sources.protocol import Input
from mkcf.progress import SILENT, Reporter
from mkcf.types import Arrays

Tick: TypeAlias = Callable[[float], None]  # reports work done; raises if the job is stopping


@dataclass(frozen=True)
class SearchContext:
    """The threads, memory and scratch file that a search may use."""

    width: int  # neighbours to keep
    room: int  # bytes
    pool: Pool
    scratch: ScratchFile
    # Given a way to compute some arrays, returns the ones that all processes use.
    agree: Callable[[Callable[[], Arrays]], Arrays]
    reporter: Reporter = SILENT
    keep_points: Callable[[ScratchRows], None] | None = None  # copies them to the store


class Search(ABC):
    """The parts depend on the input and the options, never on the budget or the threads."""

    rankings: tuple[Ranking, ...]
    dtype: np.dtype[Any]  # of the scores
    work: list[float]  # of each part, in the units that `run` ticks
    threads: int  # how many parts fit in memory at once
    index: Arrays = {}  # noqa: RUF012 - what `SearchContext.agree` gave

    @abstractmethod
    def run(self, part: int, tick: Tick) -> Iterator[tuple[int, Found]]:
        """What one part finds, and for which ranking. Safe to call from several threads."""

    def close(self) -> None:  # noqa: B027
        """Free what only `run` needs."""

    def finish(self, layer: int, lists: Neighbors) -> tuple[Ranking, Neighbors]:
        """One ranking as it is stored, given the merged lists of all parts."""
        return self.rankings[layer], lists

    def fitted(self, layer: int) -> Arrays:
        """What the store keeps beside a ranking, so that new samples can be scored alike."""
        return {}


# Can be pickled, so that another process can open the same search.
Opener: TypeAlias = Callable[[Input, SearchContext], Search]
