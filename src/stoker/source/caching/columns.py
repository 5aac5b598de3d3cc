"""Columns that decode each record once, and keep it in an arena."""

import copy
import pickle
import random
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.sparse import SparseRows
from stoker.core.strings import Strings
from stoker.source.caching.arenas import Arena, PrivateArena
from stoker.source.column import Column, Computed, DenseColumn, Memo, Pieces, Rearranged, SparseColumn
from stoker.source.combined import Chained, in_order
from stoker.source.memory_columns import InMemory
from stoker.source.places import Need
from stoker.source.table import Table

T = TypeVar("T")

_ENTRY = np.dtype([("index", np.int32), ("value", np.float32)])
_FRAME_BYTES = 16  # Of a sparse frame: where its entries start in its record, and their size.
_SIZE_BYTES = 8
_LARGE_BYTES = 1 << 16  # Such values are kept one by one. Joining photographs makes a first epoch 40% slower.


class RandomWatch:
    """Tells whether users' code has drawn random numbers: from its `rng`, these generators or a global one."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators = generators

    def read(self, read: Callable[[Memo], T], memo: Memo) -> tuple[T, bool]:
        """Return `read(memo)`, and whether it is the same in every epoch."""
        own, before = memo.shared(self, Memo), self._states()  # Later functions draw in the other.
        result = read(own)
        memo.drew |= own.drew
        own.drew |= self._states() != before
        return result, not own.drew

    def _states(self) -> bytes:
        torch = [sys.modules["torch"].default_generator] if "torch" in sys.modules else []
        states: list[Any] = [random.getstate(), np.random.get_state()]
        for generator in (*self._generators, *torch):
            if isinstance(generator, random.SystemRandom):
                states.append(generator.random())
            elif isinstance(generator, np.random.Generator | np.random.RandomState | random.Random):
                states.append(generator)
            else:
                states.append(generator.get_state().numpy())
        return pickle.dumps(states)


@dataclass(frozen=True, kw_only=True)
class Caching:
    """Makes columns keep what they decode: the records that cannot be sliced, or `everything`."""

    everything: bool
    new_arena: Callable[[int], Arena] = PrivateArena  # Of so many records.
    watch: RandomWatch | None = None  # A function may draw for only some records. Those are not kept.
    cuts: bool = True  # Whether a packer cuts every stream by its lengths, so that even guessed ones hold.

    def table(self, table: Table) -> Table:
        return replace(table, columns={name: self.column(c, len(table)) for name, c in table.columns.items()})

    def column(self, column: Column, count: int) -> Column:
        """Return a column of `count` records, cached as near to its files as gives the same frames."""
        if isinstance(column, Chained):
            column = copy.copy(column)
            column.columns = list(map(self.column, column.columns, column.sizes))
        elif isinstance(column, Rearranged) and (lengths := column.base.lengths) is not None:
            column = copy.copy(column)
            column.base = self.column(column.base, len(lengths))
        elif not isinstance(column, InMemory) and (self.everything or not column.sliceable):
            by_frames = column.lengths is not None and (column.exact or self.cuts)
            if by_frames and column.stream.is_array:
                return _CachedArrays(column, self, count)
            if by_frames and column.stream.kind == "sparse":
                return _CachedRows(column, self, count)
            return _CachedValues(column, self, count)
        return column


def warm(column: Column, records: Ints, memo: Memo) -> None:
    """Decode these records into the arenas of a column that `Caching` has made."""
    if isinstance(column, _Cached):
        column.warm(records, memo)
    elif isinstance(column, Chained):
        for own, _, local in column.by_column(records):
            warm(own, local, memo)
    elif isinstance(column, Rearranged):
        warm(column.base, column.in_base(records), memo)


def cached_bytes(column: Column) -> int:
    """Return about how much memory a cache takes for each frame."""
    if isinstance(column, Rearranged):
        return cached_bytes(column.base) * column.step
    if isinstance(column, Chained):
        return max(map(cached_bytes, column.columns))
    return column.stream.frame_bytes


class _Cached(Computed):
    def __init__(self, base: Column, caching: Caching, count: int) -> None:
        self.base, self.watch, self.arena = base, caching.watch, caching.new_arena(count)
        self.stream, self.lengths, self.exact = base.stream, base.lengths, base.exact
        self.sliceable, self.light = base.sliceable, base.light  # A cache must not change the plan.

    @abstractmethod
    def warm(self, records: Ints, memo: Memo) -> None:
        """Decode and keep those of the records that are missing, as far as there is room."""

    def _decode(self, read: Callable[[Memo], T], memo: Memo) -> tuple[T, bool]:
        """Return `read(memo)`, and whether it may be kept."""
        return self.watch.read(read, memo) if self.watch else (read(memo), True)

    def _missing(self, records: Ints) -> Ints:
        missing: Ints = records[~self.arena.has(records)]
        _, firsts = np.unique(missing, return_index=True)
        return missing[np.sort(firsts)]  # A window gives the order on disk.

    def needs(self, records: Ints) -> list[Need]:
        return self.base.needs(missing) if len(missing := self._missing(records)) else []


class _CachedArrays(_Cached, DenseColumn):
    def warm(self, records: Ints, memo: Memo) -> None:
        assert self.lengths is not None
        records, size = self._missing(records), self.stream.frame_bytes
        records = records[self.lengths[records] * size <= self.arena.room]
        if len(records):
            at = offsets_of(self.lengths[records])
            frames = np.empty((at[-1], *self.stream.frame_shape), self.stream.dtype)
            _, steady = self._decode(
                lambda memo: self.base.fill(Pieces.whole(self, records, memo), frames, at[:-1]), memo
            )
            if steady:
                self.arena.put(records, frames, at * size)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        size = self.stream.frame_bytes
        if not self.arena.has(pieces.records).all():
            self.warm(pieces.records, pieces.memo)
            if len(absent := np.flatnonzero(~(present := self.arena.has(pieces.records)))):
                rest, where = pieces.take(absent), at[absent]
                self._decode(lambda memo: self.base.fill(replace(rest, memo=memo), out, where), pieces.memo)
                pieces, at = pieces.take(present), at[np.flatnonzero(present)]
        self.arena.copy(pieces.records, pieces.starts * size, pieces.counts * size, out, at * size)


class _CachedRows(_Cached, SparseColumn):
    """`arena` has the frames of a record, and `entries` what they refer to."""

    def __init__(self, base: Column, caching: Caching, count: int) -> None:
        super().__init__(base, caching, count)
        self.entries = caching.new_arena(count)

    def warm(self, records: Ints, memo: Memo) -> None:
        assert self.lengths is not None
        if not self.arena.room or not len(records := self._missing(records)):
            return
        rows, steady = self._decode(lambda memo: self.base.rows(Pieces.whole(self, records, memo)), memo)
        if steady:
            entries = np.empty(len(rows.indices), _ENTRY)
            entries["index"], entries["value"] = rows.indices, rows.values
            places, counts = rows.indptr * _ENTRY.itemsize, self.lengths[records]
            at = offsets_of(counts)
            self.entries.put(records, entries, places[at])
            frames = np.stack([places[:-1] - np.repeat(places[at[:-1]], counts), np.diff(places)], axis=1)
            self.arena.put(records, frames, at * _FRAME_BYTES)

    def rows(self, pieces: Pieces) -> SparseRows:
        self.warm(pieces.records, pieces.memo)
        present = self.arena.has(pieces.records) & self.entries.has(pieces.records)
        if present.all():
            return self._kept_rows(pieces)
        rest = pieces.take(~present)
        fresh, _ = self._decode(lambda memo: self.base.rows(replace(rest, memo=memo)), pieces.memo)
        rows = [self._kept_rows(pieces.take(present)), fresh]
        return in_order(SparseRows.concat(rows), pieces.counts, np.argsort(~present, kind="stable"))

    def _kept_rows(self, pieces: Pieces) -> SparseRows:
        at, size = offsets_of(pieces.counts), _FRAME_BYTES
        frames = np.empty((at[-1], 2), np.int64)
        self.arena.copy(pieces.records, pieces.starts * size, pieces.counts * size, frames, at * size)
        offsets, sizes = frames.T.copy()
        places = offsets_of(sizes)
        entries = np.empty(places[-1] // _ENTRY.itemsize, _ENTRY)
        self.entries.copy(np.repeat(pieces.records, pieces.counts), offsets, sizes, entries, places)
        return SparseRows(places // _ENTRY.itemsize, entries["index"].copy(), entries["value"].copy())


class _CachedValues(_Cached):
    """Values of any kind are kept as pickles. One that has none is decoded every time."""

    borrows = False  # Whether images are given where they lie.

    def warm(self, records: Ints, memo: Memo) -> None:
        if self.arena.room:
            self._decoded(self._missing(records), memo)

    def undecoded(self) -> Column | None:
        lender = copy.copy(self)
        lender.borrows = True
        return lender if self.stream.dtype == np.uint8 else None

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        fresh = self._decoded(self._missing(records), memo)
        values, used = [], set()
        for record in records.tolist():
            if record not in fresh:
                data = memoryview(self.arena.read(record))
                stop = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES])
                pixels = data[stop:] if self.borrows else bytearray(data[stop:])
                values.append(pickle.loads(data[_SIZE_BYTES:stop], buffers=[pixels]))
            else:
                values.append(copy.deepcopy(fresh[record]) if record in used else fresh[record])
                used.add(record)
        return values

    def _decoded(self, records: Ints, memo: Memo) -> dict[int, Any]:
        if not len(records):
            return {}
        values, steady = self._decode(lambda memo: self.base.load(records, memo), memo)
        if steady and self.arena.room:
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                step = 1 if getattr(values[0], "nbytes", 0) > _LARGE_BYTES else len(values)
                for i in range(0, len(values), step):
                    pickles = Strings.of_bytes([_pickled(value) for value in values[i : i + step]])
                    self.arena.put(records[i : i + step], *pickles.pack())
        return dict(zip(records.tolist(), values, strict=True))


def _pickled(value: Any) -> bytes:
    """Return the size of a value's pickle, the pickle, and for an image its pixels, which can be used in place."""
    pixels: list[pickle.PickleBuffer] = []
    is_image = type(value) is np.ndarray and value.dtype == np.uint8
    data = pickle.dumps(value, 5, buffer_callback=pixels.append if is_image else None)
    return b"".join([len(data).to_bytes(_SIZE_BYTES), data, *(each.raw() for each in pixels)])
