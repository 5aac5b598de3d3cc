"""Shuffle windows whose records are cut into pieces: each is decoded once, and kept for all of them."""

import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.source.caching.arenas import untouched_zeros
from stoker.source.caching.columns import Caching, cached_bytes, warm
from stoker.source.column import Memo
from stoker.source.table import Table

DECODED_BYTES = 1 << 29  # What a window may keep decoded in memory without being asked to.
_CLAIM_FRAMES = 1 << 15  # What a thread takes on at a time, so that all can help.
_FREE, _CLAIMED, _READY = range(3)


def most_decoded_frames(table: Table) -> int:
    """Return how many frames a window may hold."""
    return DECODED_BYTES // max(sum(cached_bytes(c) for c in table.columns.values() if c.stream.timed), 1)


class Window:
    """`table` is the one to fill from, after `prepare`.

    Decoded records stay in memory as long as the window lives: those of streams that cannot be sliced, and all
    if its `frames` are known and few enough, because that is quicker than reading single frames.
    """

    def __init__(self, table: Table, lengths: Ints, *, frames: int = 0) -> None:
        everything = 0 < frames <= most_decoded_frames(table)
        self.table, self._lengths = Caching(everything=everything).table(table), lengths
        self._cached = [
            self.table.columns[name] for name, c in table.columns.items() if everything or not c.sliceable
        ]
        self._state = untouched_zeros(len(table), np.uint8)
        self._changed = threading.Condition()

    def prepare(self, records: Ints, before_each: Callable[[int], None] | None = None) -> None:
        """Return once these records are decoded. Each is read by one thread, for all streams together."""
        if not self._cached or not len(missing := records[(records >= 0) & (self._state[records] != _READY)]):
            return
        wanted = np.unique(missing)
        totals = offsets_of(self._lengths[wanted])
        cuts = np.unique(np.searchsorted(totals, np.arange(_CLAIM_FRAMES, totals[-1], _CLAIM_FRAMES)))
        for part in np.split(wanted, len(wanted) if before_each else cuts):
            with self._changed:
                mine = part[self._state[part] == _FREE]
                self._state[mine] = _CLAIMED
            if len(mine):
                if before_each:
                    before_each(int(mine[0]))
                self._decode(mine)
        with self._changed:
            self._changed.wait_for(lambda: (self._state[wanted] == _READY).all())

    def _decode(self, records: Ints) -> None:
        try:
            memo = Memo()
            # The fill that needs a bad record meets the error again, and reports it.
            with suppress(Exception):
                for column in self._cached:
                    warm(column, records, memo)
        finally:
            with self._changed:
                self._state[records] = _READY
                self._changed.notify_all()
