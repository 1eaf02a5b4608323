"""Threads for compiled loops and BLAS, which both release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool:
    """Workers with one BLAS thread each, so that no sum depends on how many there are."""

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._executor = ThreadPoolExecutor(threads)
        self._stopping = False

    def __enter__(self) -> "Pool":
        self._blas = _libraries().limit(limits=1, user_api="blas")
        return self

    def __exit__(self, *error: object) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._blas.restore_original_limits()

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], ahead: int | None = None
    ) -> Iterator[Result]:
        """Results in order, with at most `ahead` items (one a thread) begun and not yet taken."""
        ahead = ahead or self.threads
        if min(ahead, self.threads) == 1:
            yield from map(function, items)
            return
        running: deque[Future[Result]] = deque()
        try:
            for item in items:
                running.append(self._executor.submit(function, item))
                del item
                if len(running) == ahead:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()
            wait(running)

    def prefetch(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        """The items, each made by a worker while the caller uses the one before."""
        if self.threads == 1:
            yield from items
            return
        upcoming = self._executor.submit(list, islice(items, 1))
        try:
            while upcoming.result():
                made = upcoming.result()
                upcoming = self._executor.submit(list, islice(items, 1))
                yield made.pop()
        finally:
            if not upcoming.cancel():
                wait([upcoming])

    def run(
        self, function: Callable[[Item], Any], items: Iterable[Item], threads: int | None = None
    ) -> None:
        """Call `function` on every item, for its effect. Each thread takes the next when free."""
        items = list(items)
        threads = min(threads or self.threads, len(items))
        pending = iter(items)  # a list's iterator can be shared between threads

        def work() -> None:
            with suppress(_Stopping):
                for item in pending:
                    self.check()
                    function(item)

        if threads <= 1:
            work()
            return
        workers = [self._executor.submit(work) for _ in range(threads)]
        try:
            wait(workers, return_when=FIRST_EXCEPTION)
        finally:  # after an error or Ctrl-C, no worker may go on using the caller's files
            self._stopping = True
            wait(workers)
            self._stopping = False
        for worker in workers:
            worker.result()

    def check(self) -> None:
        """Long calls under `run` call this now and then; it ends them if the run has failed."""
        if self._stopping:
            raise _Stopping


class _Stopping(Exception):
    pass


@cache
def _libraries() -> ThreadpoolController:
    """Finding them is slow, and NumPy's BLAS, the one in use, is loaded before any pool."""
    return ThreadpoolController()
