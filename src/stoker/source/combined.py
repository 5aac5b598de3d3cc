"""Columns made of other columns: a selection of records, several in a row, a vector on every frame."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, grouped, offsets_of, spread
from stoker.core.sparse import SparseRows
from stoker.source.column import Column, DenseColumn, Memo, Pieces, Rearranged, ones
from stoker.source.places import Need, Places


class Taken(Rearranged):
    """Record `i` is record `records[i]` of `base`."""

    records: Ints

    def __init__(self, base: Column, records: Ints) -> None:
        if isinstance(base, Taken):
            records = lazy.taken(base.records, records)
            base = base.base
        self.base, self.records = base, records
        self.stream, self.exact, self.sliceable = base.stream, base.exact, base.sliceable
        self.light = base.light
        if base.lengths is None or base.stream.timed:
            self.lengths = None if base.lengths is None else lazy.taken(base.lengths, records)
        else:
            self.lengths = ones(len(records))

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return self.base.load(self.records[records], memo)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        self.base.fill(pieces.of(self.records[pieces.records]), out, at)

    def rows(self, pieces: Pieces) -> SparseRows:
        return self.base.rows(pieces.of(self.records[pieces.records]))

    def undecoded(self) -> Column | None:
        undecoded = self.base.undecoded()
        return undecoded and Taken(undecoded, self.records)


class Chained(Column):
    """The records of `columns`, of which there are `sizes`, one column after another."""

    def __init__(self, columns: Sequence[Column], sizes: Sequence[int]) -> None:
        self.columns, self.sizes = list[Column](), list[int]()
        for column, size in zip(columns, sizes, strict=True):  # Chains of chains do not nest.
            self.columns += column.columns if isinstance(column, Chained) else [column]
            self.sizes += column.sizes if isinstance(column, Chained) else [size]
        self.firsts = offsets_of(np.array(self.sizes))
        streams = [column.stream for column in columns]
        classes = [stream.classes for stream in streams]
        shapes = {stream.shape for stream in streams}
        if streams[0].kind == "sparse":  # A sparse dimension is often just the largest index seen.
            shapes = {max(stream.frame_shape for stream in streams)}
        self.stream = replace(
            streams[0],
            shape=shapes.pop() if len(shapes) == 1 else None,
            classes=None if None in classes else max(filter(None, classes), default=None),
            names=streams[0].names if all(stream.names == streams[0].names for stream in streams) else None,
            rate=streams[0].rate if len({stream.rate for stream in streams}) == 1 else None,
        )
        lengths = [column.lengths for column in columns if column.lengths is not None]
        self.lengths = lazy.chained(lengths) if len(lengths) == len(columns) else None
        self.exact = all(column.exact for column in columns)
        self.sliceable = all(column.sliceable for column in columns)
        self.light = all(column.light for column in columns)

    def by_column(self, records: Ints) -> Iterator[tuple[Column, Ints, Ints]]:
        """Yield each column that is needed, which of `records` it holds, and their numbers in it."""
        numbers = np.searchsorted(self.firsts, records, "right") - 1
        for which in grouped(numbers):
            number = numbers[which[0]]
            yield self.columns[number], which, records[which] - self.firsts[number]

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values: list[Any] = [None] * len(records)
        for column, which, local in self.by_column(records):
            for i, value in zip(which.tolist(), column.load(local, memo), strict=True):
                if self.stream.kind == "sparse":
                    value.resize(value.shape[0], *self.stream.frame_shape)
                values[i] = value
        return values

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        for column, which, local in self.by_column(pieces.records):
            column.fill(pieces.take(which).of(local), out, at[which])

    def rows(self, pieces: Pieces) -> SparseRows:
        needed = list(self.by_column(pieces.records))
        rows = SparseRows.concat(
            [column.rows(pieces.take(which).of(local)) for column, which, local in needed]
        )
        if len(needed) <= 1:
            return rows
        return in_order(rows, pieces.counts, np.concatenate([which for _, which, _ in needed]))

    def needs(self, records: Ints) -> list[Need]:
        return [need for column, _, local in self.by_column(records) for need in column.needs(local)]

    def places(self) -> Places | None:
        return Places.chain([column.places() for column in self.columns], self.sizes)

    def rates(self) -> Array | None:
        rates = [rates for column in self.columns if (rates := column.rates()) is not None]
        return lazy.chained(rates) if len(rates) == len(self.columns) else None

    def undecoded(self) -> Column | None:
        found = [undecoded for column in self.columns if (undecoded := column.undecoded())]
        return Chained(found, self.sizes) if len(found) == len(self.columns) else None


def scattered(columns: Sequence[Column], groups: Sequence[Ints]) -> Column:
    """Return the column whose records `groups[i]`, which rise, are those of `columns[i]`."""
    if len(columns) == 1:
        return columns[0]
    return Taken(Chained(columns, [*map(len, groups)]), np.argsort(np.concatenate(groups)))


def in_order(rows: SparseRows, counts: Ints, order: Ints) -> SparseRows:
    """Return the rows of pieces 0, 1, ..., of `counts` frames, given those of pieces `order[0]`, `order[1]`, ..."""
    firsts = np.empty_like(counts)
    firsts[order] = offsets_of(counts[order])[:-1]
    return rows.take(spread(firsts, counts))


class Broadcast(Rearranged, DenseColumn):
    """The one frame of each record of `base`, repeated `lengths` times."""

    def __init__(self, base: Column, lengths: Ints, rate: float | None) -> None:
        self.base, self.lengths, self.sliceable = base, lengths, base.sliceable
        self.stream = replace(base.stream, timed=True, rate=rate)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        frames, _ = Pieces.whole(self.base, pieces.records, pieces.memo).gather(self.base)
        out[spread(at, pieces.counts)] = np.repeat(frames, pieces.counts, axis=0)

    def places(self) -> Places | None:
        return None  # One vector is too small to decide the order.

    def rates(self) -> Array | None:
        return None
