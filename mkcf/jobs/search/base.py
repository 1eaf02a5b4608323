"""What every search has in common."""

import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeAlias, TypeVar

from mkcf.catalog import Links, Ranking
from mkcf.core.neighbors.lists import Found
from mkcf.core.neighbors.precomputed import Worst
from mkcf.core.parallel import Pool
from mkcf.io.scratch import ScratchFile, ScratchRows
from mkcf.io.sources.protocol import Input
from mkcf.jobs.search.on_disk import ListReader
from mkcf.progress import SILENT, Reporter
from mkcf.types import Arrays, Mask

Tick: TypeAlias = Callable[[float], None]  # reports work done; raises if the job is stopping
# What a part finds, each with its layer: candidates for the lists and for the forest, and tallies.
Finds: TypeAlias = Iterator[tuple[int, Found | Links | Worst]]
Kind = TypeVar("Kind", Found, Links, Worst)
Tool = TypeVar("Tool")


class Finished(Protocol):
    def __call__(self, kind: type[Kind]) -> Iterator[Kind]:
        """All that the parts found of one kind, for one layer."""


@dataclass(frozen=True)
class SearchContext:
    """The threads, memory and scratch file that a search may use."""

    width: int  # neighbours to keep
    room: int  # bytes
    pool: Pool
    scratch: ScratchFile
    # Given a way to compute some arrays, returns the ones that all processes use.
    agree: Callable[[Callable[[], Arrays]], Arrays] = operator.call
    reporter: Reporter = SILENT
    keep_points: Callable[[ScratchRows], None] | None = None  # copies them to the store


@dataclass(frozen=True)
class Outcome:
    """One ranking as it is stored, but with scores for values."""

    ranking: Ranking
    read: ListReader
    links: Links | None  # the spanning forest, best first
    related: Mask | None = None  # which of those links count, if not all
    fitted: Arrays = field(default_factory=dict)  # what is needed to score new samples alike
    held: int = 0  # bytes behind `read`


class Search(ABC):
    """The parts depend on the input and the options, never on the budget or the threads."""

    layers: int = 1  # how many rankings it makes
    work: list[float]  # of each part, in the units that `run` ticks
    threads: int  # how many parts fit in memory at once
    index: Arrays = {}  # noqa: RUF012 - what `SearchContext.agree` gave

    @abstractmethod
    def run(self, part: int, tick: Tick) -> Finds:
        """Safe to call from several threads."""

    @abstractmethod
    def close(self) -> None:
        """Free what only `run` needs."""

    @abstractmethod
    def finish(self, layer: int, finished: Finished) -> Outcome: ...


# Can be pickled, so that another process can open the same search.
Opener: TypeAlias = Callable[[Input, SearchContext], Search]


class Toolbox(Generic[Tool]):
    """Lends each running part a tool, such as a forest, that an earlier part has used."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, Tool]] = []
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, make: Callable[[], Tool], kind: int = 0) -> Iterator[Tool]:
        """Parts come one kind after another, so the idle tools of other kinds are dropped."""
        with self._lock:
            self._idle = [idle for idle in self._idle if idle[0] == kind]
            tool = self._idle.pop()[1] if self._idle else None
        if tool is None:
            tool = make()
        yield tool
        with self._lock:
            self._idle.append((kind, tool))

    def clear(self) -> None:
        self._idle = []
