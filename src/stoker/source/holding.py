"""Keeping decoded records in memory: for a shuffle window, or for `source.cache()`."""

import copy
import os
import sys
import threading
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.sparse import SparseRows
from stoker.source.column import (
    Column,
    Computed,
    DenseColumn,
    Memo,
    Pieces,
    Rearranged,
    RecordColumn,
    SparseColumn,
)
from stoker.source.combined import Chained, in_order
from stoker.source.memory_columns import InMemory

_ENTRY = np.dtype([("index", np.int32), ("value", np.float32)])

_granting = threading.Lock()  # No worker may be forked while a thread that it will lack holds this.
os.register_at_fork(
    before=_granting.acquire, after_in_parent=_granting.release, after_in_child=_granting.release
)


class Budget:
    """The bytes that several columns may still keep. `None` means no limit."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self.max_bytes, self.left = max_bytes, max_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, (self.max_bytes,)

    def grant(self, sizes: Ints) -> int:
        """Return how many of these items fit, from the first, and count them as kept."""
        if self.left is None:
            return len(sizes)
        with _granting:
            totals = offsets_of(sizes)
            count = int(np.searchsorted(totals, self.left, "right")) - 1
            self.left -= int(totals[count])
            return count


def held(column: Column, *, everything: bool) -> Column:
    """Return a column that decodes each record once and keeps it: those that cannot be sliced, or `everything`."""
    if isinstance(column, Rearranged):
        column = copy.copy(column)
        column.base = held(column.base, everything=everything)
    elif isinstance(column, Chained):
        column = copy.copy(column)
        column.parts = [held(part, everything=everything) for part in column.parts]
    elif not isinstance(column, InMemory) and (everything or not column.sliceable):
        return kept(column)
    return column


def held_bytes(column: Column) -> int:
    """Return about how much memory `held` takes for each frame."""
    if isinstance(column, Rearranged):
        return held_bytes(column.base) * column.step
    if isinstance(column, Chained):
        return max(map(held_bytes, column.parts))
    return column.stream.frame_bytes


def kept(base: Column, budget: Budget | None = None) -> Column:
    """Return `base`, keeping each record that it decodes while the budget lasts."""
    # Unchecked lengths can be trusted only inside a window, whose packer cuts every stream by them.
    if base.lengths is not None and (base.exact or budget is None):
        if base.stream.is_array:
            return _HeldArrays(base, budget or Budget())
        if base.stream.kind == "sparse":
            return _HeldRows(base, budget or Budget())
    return _HeldValues(base, budget or Budget())


class _Held(Computed):
    def __init__(self, base: Column, budget: Budget) -> None:
        self.base, self.budget = base, budget
        self.stream, self.lengths, self.exact = base.stream, base.lengths, base.exact
        self.sliceable = base.sliceable  # A cache must not change the plan.
        self._kept: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.base, self.budget)  # Another process starts empty.


class _HeldFrames(_Held):
    """Records lie in slabs, one for each time that some were missing. Their addresses make one flat table."""

    def __init__(self, base: Column, budget: Budget) -> None:
        super().__init__(base, budget)
        assert base.lengths is not None
        self._addresses = np.zeros(len(base.lengths), np.int64)  # Pages that stay zero take no memory.

    def _missing(self, records: Ints) -> Ints:
        missing: Ints = records[self._addresses[records] == 0]
        _, firsts = np.unique(missing, return_index=True)
        return missing[np.sort(firsts)]  # A window gives the order on disk.

    def _keep(self, records: Ints, slab: Array, at: Ints) -> None:
        self._kept[id(slab)] = slab
        self._addresses[records] = slab.ctypes.data + at[: len(records)] * slab.strides[0]


class _HeldArrays(_HeldFrames, DenseColumn):
    def warm(self, records: Ints, memo: Memo) -> None:
        pieces = self.whole(self._missing(records), memo)
        if count := self.budget.grant(pieces.counts * self.stream.frame_bytes):
            pieces = pieces.take(np.arange(count))
            at = offsets_of(pieces.counts)
            slab = np.empty((at[-1], *self.stream.frame_shape), self.stream.dtype)
            self.base.fill(pieces, slab, at[:-1])
            self._keep(pieces.records, slab, at)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        addresses, size = self._addresses[pieces.records], self.stream.frame_bytes
        if not addresses.all():
            self.warm(pieces.records, pieces.memo)
            addresses = self._addresses[pieces.records]
            if (absent := addresses == 0).any():
                self.base.fill(pieces.take(absent), out, at[absent])
                pieces, addresses, at = pieces.take(~absent), addresses[~absent], at[~absent]
        memory.copy_from(addresses + pieces.starts * size, pieces.counts * size, out, at * size)


class _HeldRows(_HeldFrames, SparseColumn):
    """A frame is held as the address and the size of its entries."""

    def warm(self, records: Ints, memo: Memo) -> None:
        records = self._missing(records)
        if not len(records) or self.budget.left == 0:
            return
        pieces = self.whole(records, memo)
        rows, at = self.base.rows(pieces), offsets_of(pieces.counts)
        count = self.budget.grant(np.diff(rows.indptr[at]) * _ENTRY.itemsize + pieces.counts * 16)
        if count < len(records):
            self.budget.left = 0  # Or each later batch would decode its records twice.
        rows = rows.slice(0, at[count])
        entries = np.empty(len(rows.indices), _ENTRY)
        entries["index"], entries["value"] = rows.indices, rows.values
        self._kept[id(entries)] = entries
        places = rows.indptr * _ENTRY.itemsize
        self._keep(
            records[:count], np.stack([entries.ctypes.data + places[:-1], np.diff(places)], axis=1), at
        )

    def rows(self, pieces: Pieces) -> SparseRows:
        self.warm(pieces.records, pieces.memo)
        absent = self._addresses[pieces.records] == 0
        if not absent.any():
            return self._kept_rows(pieces)
        parts = [self._kept_rows(pieces.take(~absent)), self.base.rows(pieces.take(absent))]
        return in_order(SparseRows.concat(parts), pieces.counts, np.argsort(absent, kind="stable"))

    def _kept_rows(self, pieces: Pieces) -> SparseRows:
        at = offsets_of(pieces.counts)
        frames = np.empty((at[-1], 2), np.int64)
        memory.copy_from(
            self._addresses[pieces.records] + pieces.starts * 16, pieces.counts * 16, frames, at * 16
        )
        addresses, sizes = frames.T.copy()
        places = offsets_of(sizes)
        entries = np.empty(places[-1] // _ENTRY.itemsize, _ENTRY)
        memory.copy_from(addresses, sizes, entries, places)
        return SparseRows(places // _ENTRY.itemsize, entries["index"].copy(), entries["value"].copy())


class _HeldValues(_Held, RecordColumn):
    def warm(self, records: Ints, memo: Memo) -> None:
        self._values(records, memo)

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return [copy.deepcopy(value) for value in self._values(records, memo)]

    def lend(self, records: Ints, memo: Memo) -> list[Any]:
        return self._values(records, memo)

    def undecoded(self) -> Column | None:
        return _Borrowed(self)

    def _values(self, records: Ints, memo: Memo) -> list[Any]:
        missing = [record for record in dict.fromkeys(records.tolist()) if record not in self._kept]
        values = self.base.load(np.array(missing), memo) if missing else []
        count = self.budget.grant(np.array([_size(value) for value in values], np.int64))
        fresh = dict(zip(missing, values, strict=True))
        for record in missing[:count]:
            value = fresh[record]  # A view would keep all of its base alive.
            self._kept[record] = value if getattr(value, "base", None) is None else value.copy()
        return [fresh[record] if record in fresh else self._kept[record] for record in records.tolist()]


class _Borrowed(RecordColumn):
    """The kept values themselves, for built-in transforms, which change nothing in place."""

    def __init__(self, owner: _HeldValues) -> None:
        self.owner, self.stream, self.lengths = owner, owner.stream, owner.lengths

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return self.owner._values(records, memo)


def _size(value: Any) -> int:
    """Return about how many bytes a value holds."""
    if isinstance(value, np.ndarray):
        return value.nbytes + 128
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    arrays = [part for part in getattr(value, "__dict__", {}).values() if isinstance(part, np.ndarray)]
    return sys.getsizeof(value) + sum(map(_size, [*parts, *arrays]))
