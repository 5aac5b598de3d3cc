"""Columns that decode each record once and keep it on a shelf: for a shuffle window, or for `source.cache()`."""

import copy
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.sparse import SparseRows
from stoker.core.strings import Strings
from stoker.source.column import Column, Computed, DenseColumn, Memo, Pieces, Rearranged, SparseColumn
from stoker.source.combined import Chained, in_order
from stoker.source.memory_columns import InMemory
from stoker.source.places import Need
from stoker.source.shelves import PrivateShelf, Shelf

T = TypeVar("T")

_ENTRY = np.dtype([("index", np.int32), ("value", np.float32)])
_FRAME_BYTES = 16  # Of a sparse frame: where its entries start in its record, and their size.


class Keeper:
    """Gives held columns their shelves, and decodes for them. This one serves a window of one epoch."""

    def shelf(self, count: int) -> Shelf:
        return PrivateShelf(count)

    def decode(self, read: Callable[[Memo], T], memo: Memo) -> tuple[T, bool]:
        """Return `read(memo)`, and whether it may be kept."""
        return read(memo), True

    def holds_frames(self, column: Column) -> bool:
        """Tell whether to go by the column's lengths. A window's packer cuts every stream by them anyway."""
        return column.lengths is not None


def held(
    column: Column, *, everything: bool, keeper: Keeper | None = None, count: int | None = None
) -> Column:
    """Return a column that keeps what it decodes: the records that cannot be sliced, or `everything`.

    `count` is the number of records, for a column that has no lengths.
    """
    keeper = keeper or Keeper()
    if isinstance(column, Chained):
        column = copy.copy(column)
        parts = zip(column.parts, column.sizes, strict=True)
        column.parts = [held(part, everything=everything, keeper=keeper, count=size) for part, size in parts]
    elif isinstance(column, Rearranged) and column.base.lengths is not None:
        column = copy.copy(column)
        column.base = held(column.base, everything=everything, keeper=keeper)
    elif not isinstance(column, InMemory) and (everything or not column.sliceable):
        count = count if column.lengths is None else len(column.lengths)
        if count is None:
            return column
        if keeper.holds_frames(column) and column.stream.is_array:
            return _HeldArrays(column, keeper, count)
        if keeper.holds_frames(column) and column.stream.kind == "sparse":
            return _HeldRows(column, keeper, count)
        return _HeldValues(column, keeper, count)
    return column


def held_bytes(column: Column) -> int:
    """Return about how much memory `held` takes for each frame."""
    if isinstance(column, Rearranged):
        return held_bytes(column.base) * column.step
    if isinstance(column, Chained):
        return max(map(held_bytes, column.parts))
    return column.stream.frame_bytes


class _Held(Computed):
    def __init__(self, base: Column, keeper: Keeper, count: int) -> None:
        self.base, self.keeper, self.shelf = base, keeper, keeper.shelf(count)
        self.stream, self.lengths, self.exact = base.stream, base.lengths, base.exact
        self.sliceable, self.light = base.sliceable, base.light  # A cache must not change the plan.

    def _missing(self, records: Ints) -> Ints:
        missing: Ints = records[~self.shelf.has(records)]
        _, firsts = np.unique(missing, return_index=True)
        return missing[np.sort(firsts)]  # A window gives the order on disk.

    def needs(self, records: Ints) -> list[Need]:
        return self.base.needs(missing) if len(missing := self._missing(records)) else []


class _HeldArrays(_Held, DenseColumn):
    def warm(self, records: Ints, memo: Memo) -> None:
        assert self.lengths is not None
        records, size = self._missing(records), self.stream.frame_bytes
        records = records[self.lengths[records] * size <= self.shelf.room]
        if len(records):
            at = offsets_of(self.lengths[records])
            frames = np.empty((at[-1], *self.stream.frame_shape), self.stream.dtype)
            _, steady = self.keeper.decode(
                lambda memo: self.base.fill(self.whole(records, memo), frames, at[:-1]), memo
            )
            if steady:
                self.shelf.put(records, frames, at * size)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        size = self.stream.frame_bytes
        if not self.shelf.has(pieces.records).all():
            self.warm(pieces.records, pieces.memo)
            if len(absent := np.flatnonzero(~(present := self.shelf.has(pieces.records)))):
                rest, where = pieces.take(absent), at[absent]
                self.keeper.decode(
                    lambda memo: self.base.fill(replace(rest, memo=memo), out, where), pieces.memo
                )
                pieces, at = pieces.take(present), at[np.flatnonzero(present)]
        self.shelf.copy(pieces.records, pieces.starts * size, pieces.counts * size, out, at * size)


class _HeldRows(_Held, SparseColumn):
    """`shelf` has the frames of a record, and `entries` what they refer to."""

    def __init__(self, base: Column, keeper: Keeper, count: int) -> None:
        super().__init__(base, keeper, count)
        self.entries = keeper.shelf(count)

    def warm(self, records: Ints, memo: Memo) -> None:
        assert self.lengths is not None
        if not self.shelf.room or not len(records := self._missing(records)):
            return
        rows, steady = self.keeper.decode(lambda memo: self.base.rows(self.whole(records, memo)), memo)
        if steady:
            entries = np.empty(len(rows.indices), _ENTRY)
            entries["index"], entries["value"] = rows.indices, rows.values
            places, counts = rows.indptr * _ENTRY.itemsize, self.lengths[records]
            at = offsets_of(counts)
            self.entries.put(records, entries, places[at])
            frames = np.stack([places[:-1] - np.repeat(places[at[:-1]], counts), np.diff(places)], axis=1)
            self.shelf.put(records, frames, at * _FRAME_BYTES)

    def rows(self, pieces: Pieces) -> SparseRows:
        self.warm(pieces.records, pieces.memo)
        present = self.shelf.has(pieces.records) & self.entries.has(pieces.records)
        if present.all():
            return self._kept_rows(pieces)
        rest = pieces.take(~present)
        fresh, _ = self.keeper.decode(lambda memo: self.base.rows(replace(rest, memo=memo)), pieces.memo)
        parts = [self._kept_rows(pieces.take(present)), fresh]
        return in_order(SparseRows.concat(parts), pieces.counts, np.argsort(~present, kind="stable"))

    def _kept_rows(self, pieces: Pieces) -> SparseRows:
        at, size = offsets_of(pieces.counts), _FRAME_BYTES
        frames = np.empty((at[-1], 2), np.int64)
        self.shelf.copy(pieces.records, pieces.starts * size, pieces.counts * size, frames, at * size)
        offsets, sizes = frames.T.copy()
        places = offsets_of(sizes)
        entries = np.empty(places[-1] // _ENTRY.itemsize, _ENTRY)
        self.entries.copy(np.repeat(pieces.records, pieces.counts), offsets, sizes, entries, places)
        return SparseRows(places // _ENTRY.itemsize, entries["index"].copy(), entries["value"].copy())


class _HeldValues(_Held):
    """Values of any kind are kept as pickles. One that has none is decoded every time."""

    def warm(self, records: Ints, memo: Memo) -> None:
        if self.shelf.room:
            self._decoded(self._missing(records), memo)

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        fresh = self._decoded(self._missing(records), memo)
        values, used = [], set()
        for record in records.tolist():
            if record not in fresh:
                values.append(pickle.loads(self.shelf.read(record)))
            else:
                values.append(copy.deepcopy(fresh[record]) if record in used else fresh[record])
                used.add(record)
        return values

    def _decoded(self, records: Ints, memo: Memo) -> dict[int, Any]:
        if not len(records):
            return {}
        values, steady = self.keeper.decode(lambda memo: self.base.load(records, memo), memo)
        if steady and self.shelf.room:
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pickles = Strings.of_bytes([pickle.dumps(value, 5) for value in values])
                self.shelf.put(records, *pickles.pack())
        return dict(zip(records.tolist(), values, strict=True))
