"""Shuffle windows: the records that a run of steps reads, brought near once for all of them."""

import threading
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.source.column import Memo
from stoker.source.table import Table

_CLAIM_FRAMES = 1 << 15  # What a thread takes on at a time, so that all can help.
_FREE, _CLAIMED, _READY = range(3)


class Window:
    """`table` is the one to fill from, after `prepare`.

    With `hold`, decoded records stay in memory as long as the window lives: all of them if `everything`, and
    otherwise those of streams that cannot be sliced. Without it, `records` are read ahead into the page cache.
    """

    def __init__(
        self,
        table: Table,
        lengths: Ints,
        *,
        hold: bool = False,
        everything: bool = False,
        records: Ints | None = None,
    ) -> None:
        self.table, self._lengths, self._records = table, lengths, records
        if hold:
            self.table = replace(
                table, columns={name: c.held(everything) for name, c in table.columns.items()}
            )
        self._warmed = [
            column
            for column, original in zip(self.table.columns.values(), table.columns.values(), strict=True)
            if everything or not hold or not original.sliceable
        ]
        self._state = np.zeros(len(table), np.uint8)
        self._changed = threading.Condition()
        self._done = not self._warmed

    def prepare(self, records: Ints) -> None:
        """Return once these records are near. Each is read by one thread, for all streams together."""
        if self._done:
            return
        whole = self._records
        if whole is None:
            records = np.unique(records[(records >= 0) & (self._state[records] != _READY)])
        wanted = records if whole is None else whole
        totals = offsets_of(self._lengths[wanted])
        cuts = np.searchsorted(totals, np.arange(_CLAIM_FRAMES, totals[-1], _CLAIM_FRAMES))
        for part in np.split(wanted, np.unique(cuts)):
            with self._changed:
                mine = part[self._state[part] == _FREE]
                self._state[mine] = _CLAIMED
            if len(mine):
                self._warm(mine)
        with self._changed:
            self._changed.wait_for(lambda: (self._state[wanted] == _READY).all())
        self._done = whole is not None

    def _warm(self, records: Ints) -> None:
        try:
            memo = Memo()
            with suppress(
                Exception
            ):  # The fill that needs the bad record meets the error again, and reports it.
                for column in self._warmed:
                    column.warm(records, memo)
        finally:
            with self._changed:
                self._state[records] = _READY
                self._changed.notify_all()
