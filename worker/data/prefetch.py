"""Loads the next batches while the current one is being computed."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Prefetcher(Generic[K, V]):
    """Equivalent to calling `load(key)`, which must be pure. One thread uses a Prefetcher.

    `load` runs on a single background thread, so it never runs twice at once. `discard` gets each result
    that is not handed out.
    """

    def __init__(self, load: Callable[[K], V], discard: Callable[[V], None] = lambda _: None) -> None:
        self._load, self._discard = load, discard
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._pending: dict[K, Future[V]] = {}

    def get(self, key: K, upcoming: Sequence[K] = ()) -> V:
        """Returns `load(key)` or raises what it raised. It starts on `upcoming`, and drops all other work.

        Each result is handed out once, so the caller may write to it.
        """
        wanted = self._pending.pop(key, None)
        self._drop([stale for stale in self._pending if stale not in upcoming])
        if wanted is None:
            wanted = self._pool.submit(self._load, key)
        for later in upcoming:
            if later not in self._pending:
                self._pending[later] = self._pool.submit(self._load, later)
        return wanted.result()

    def clear(self) -> None:
        """Drops the queued work and waits for the load in progress."""
        futures = list(self._pending.values())
        self._drop(list(self._pending))
        wait([future for future in futures if not future.cancelled()])

    def _drop(self, keys: Sequence[K]) -> None:
        for future in [self._pending.pop(key) for key in reversed(keys)]:
            if not future.cancel():
                future.add_done_callback(
                    lambda done: None if done.exception() else self._discard(done.result())
                )
