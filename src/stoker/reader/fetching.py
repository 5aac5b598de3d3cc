"""Fetching the bytes of a window in the background, and keeping them while tasks need them."""

import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import numpy as np

from stoker.core.arrays import Ints
from stoker.plan.layout import Fetch
from stoker.source.places import Need
from stoker.source.table import Table

log = logging.getLogger("stoker")

_PATIENCE_SECONDS = 1.0  # With the last tasks of a window, before the next but one takes memory of its own.


class FetchedWindow:
    """What these records need, fetched once `wait` returns, and kept as long as this object lives.

    It is `shared` if other workers of the rank fetch the same.
    """

    def __init__(
        self, table: Table, records: Ints, *, wait: Callable[[], object] | None = None, shared: bool = False
    ) -> None:
        self.arrived, self.released = arrived, released = threading.Event(), threading.Event()
        dropped = queue.SimpleQueue[None]()
        weakref.finalize(self, dropped.put, None)  # The garbage collector may call it, so it takes no lock.

        def keep() -> None:
            with ExitStack() as stack:
                try:
                    if wait:
                        wait()
                    for store, *ranges in _needs(table, records) if dropped.empty() else ():
                        stack.enter_context(store.keep(*ranges, shared=shared))
                except (
                    Exception
                ) as error:  # The read that needs these bytes meets it again, and names its record.
                    log.debug("a window was not fetched ahead: %r", error)
                finally:
                    arrived.set()
                dropped.get()
            released.set()

        threading.Thread(target=keep, name="stoker-fetch", daemon=True).start()


def _needs(table: Table, records: Ints) -> list[Need]:
    """Return what all columns need of each store."""
    by_store: dict[int, list[Need]] = {}
    for column in table.columns.values():
        for need in column.needs(records):
            by_store.setdefault(id(need.store), []).append(need)
    fields = (zip(*needs, strict=True) for needs in by_store.values())
    return [Need(stores[0], *map(np.concatenate, ranges)) for stores, *ranges in fields]


class Fetcher:
    """Keeps the windows that the steps in progress read, and one more."""

    def __init__(self, table: Table, fetches: Iterable[Fetch], first: int, *, shared: bool) -> None:
        self._table, self._shared = table, shared
        self._waiting = deque(sorted((f for f in fetches if f.stop > first), key=lambda fetch: fetch.first))
        self._open: list[tuple[Fetch, FetchedWindow]] = []

    def for_steps(self, start: int, stop: int) -> list[FetchedWindow]:
        """Return what these steps must wait for, and hold until they are filled. Steps come in order."""
        ending = [window.released for fetch, window in self._open if fetch.stop <= start]
        self._open = [(fetch, window) for fetch, window in self._open if fetch.stop > start]
        while self._waiting and not (self._open and self._open[-1][0].first >= stop):
            # A window takes over the memory of one that ends. Without one, it lets the one before it come first.
            wait = self._open[-1][1].arrived.wait if self._open else None
            if ending:
                wait = partial(ending.pop().wait, _PATIENCE_SECONDS)
            fetch = self._waiting.popleft()
            window = FetchedWindow(self._table, fetch.records, wait=wait, shared=self._shared)
            self._open.append((fetch, window))
        return [window for fetch, window in self._open if fetch.first < stop]

    def at_last_window(self, step: int) -> bool:
        return not self._waiting and bool(self._open) and self._open[-1][0].first <= step
