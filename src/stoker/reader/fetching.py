"""Fetching the bytes of a window in the background, and keeping them while tasks need them."""

import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from stoker.core.arrays import Ints
from stoker.plan.layout import Fetch
from stoker.source.places import Need
from stoker.source.table import Table

log = logging.getLogger("stoker")


class FetchedWindow:
    """What these records need, fetched once `after` has come, and kept as long as this object lives.

    With `only_whole`, that is only what cannot be read record by record.
    """

    def __init__(
        self, table: Table, records: Ints, *, after: threading.Event | None = None, only_whole: bool = False
    ) -> None:
        self.arrived, dropped = threading.Event(), queue.SimpleQueue[None]()
        weakref.finalize(self, dropped.put, None)  # The garbage collector may call it, so it takes no lock.
        arguments = table, records, only_whole, after, self.arrived, dropped
        threading.Thread(target=_keep, args=arguments, name="stoker-fetch", daemon=True).start()


def _keep(
    table: Table,
    records: Ints,
    only_whole: bool,
    after: threading.Event | None,
    arrived: threading.Event,
    dropped: "queue.SimpleQueue[None]",
) -> None:
    with ExitStack() as stack:
        try:
            if after:
                after.wait()
            by_store: dict[int, list[Need]] = {}
            for column in table.columns.values() if dropped.empty() else ():
                for need in column.needs(records):
                    by_store.setdefault(id(need.store), []).append(need)
            for needs in by_store.values():
                [store, *_], *ranges = zip(*needs, strict=True)
                if store.read_whole or not only_whole:
                    stack.enter_context(store.keep(*map(np.concatenate, ranges)))
        except Exception as error:  # The read that needs these bytes meets it again, and names its record.
            log.debug("a window was not fetched ahead: %r", error)
        finally:
            arrived.set()
        dropped.get()


class Fetcher:
    """Keeps the windows that the steps in progress read, and one more."""

    def __init__(self, table: Table, fetches: Iterable[Fetch], first: int, *, only_whole: bool) -> None:
        self._table, self._only_whole = table, only_whole
        self._waiting = deque(sorted((f for f in fetches if f.stop > first), key=lambda fetch: fetch.first))
        self._open: list[tuple[Fetch, FetchedWindow]] = []
        self._latest: threading.Event | None = None

    def for_steps(self, start: int, stop: int) -> list[FetchedWindow]:
        """Return what these steps must wait for, and hold until they are filled. Steps come in order."""
        self._open = [(fetch, kept) for fetch, kept in self._open if fetch.stop > start]
        while self._waiting and not (self._open and self._open[-1][0].first >= stop):
            fetch = self._waiting.popleft()
            kept = FetchedWindow(self._table, fetch.records, after=self._latest, only_whole=self._only_whole)
            self._open.append((fetch, kept))
            self._latest = kept.arrived
        return [kept for fetch, kept in self._open if fetch.first < stop]

    def at_last_window(self, step: int) -> bool:
        return not self._waiting and bool(self._open) and self._open[-1][0].first <= step
