"""Threads for compiled loops and BLAS, which both release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool:
    """Workers with one BLAS thread each, so that no sum depends on how many there are."""

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._executor = ThreadPoolExecutor(threads)

    def __enter__(self) -> "Pool":
        self._blas = threadpool_limits(1, "blas")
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

    def run(self, function: Callable[[Item], Any], items: Iterable[Item]) -> None:
        """Call `function` on every item, for its effect."""
        deque(self.map(function, items, ahead=8 * self.threads), maxlen=0)
