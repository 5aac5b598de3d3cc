"""Shuffle windows: the records that a run of steps reads, brought near once for all of them."""

import threading
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.source.column import Column, Memo
from stoker.source.table import Table

_CLAIM_FRAMES = 1 << 15  # What a thread takes on at a time, so that all can help.
_FREE, _CLAIMED, _READY = range(3)


class Window:
    """`table` is the one to fill from, after `prepare`.

    With `hold`, decoded records stay in memory as long as the window lives: all of them if `everything`, and
    otherwise those of streams that cannot be sliced. `records` are read first, in their order: into memory where
    they are held, and otherwise into the page cache.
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
        self._held = [
            column
            for column, original in zip(self.table.columns.values(), table.columns.values(), strict=True)
            if hold and (everything or not original.sliceable)
        ]
        self._state = np.zeros(len(table), np.uint8)
        self._changed = threading.Condition()

    def prepare(self, records: Ints) -> None:
        """Return once these records are near. Each is read by one thread, for all streams together."""
        if (ahead := self._records) is not None:
            self._bring(ahead, list(self.table.columns.values()))
            self._records = None
        if self._held and len(missing := records[(records >= 0) & (self._state[records] != _READY)]):
            self._bring(np.unique(missing), self._held)

    def _bring(self, wanted: Ints, columns: list[Column]) -> None:
        totals = offsets_of(self._lengths[wanted])
        cuts = np.searchsorted(totals, np.arange(_CLAIM_FRAMES, totals[-1], _CLAIM_FRAMES))
        for part in np.split(wanted, np.unique(cuts)):
            with self._changed:
                mine = part[self._state[part] == _FREE]
                self._state[mine] = _CLAIMED
            if len(mine):
                self._warm(mine, columns)
        with self._changed:
            self._changed.wait_for(lambda: (self._state[wanted] == _READY).all())

    def _warm(self, records: Ints, columns: list[Column]) -> None:
        try:
            memo = Memo()
            # The fill that needs a bad record meets the error again, and reports it.
            with suppress(Exception):
                for column in columns:
                    column.warm(records, memo)
        finally:
            with self._changed:
                self._state[records] = _READY
                self._changed.notify_all()
