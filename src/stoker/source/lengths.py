"""Streams whose lengths the index does not give for certain, as after a user's function."""

from dataclasses import replace
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.io.derived import remembered
from stoker.source.column import Column, Computed, Memo, Pieces, check_value
from stoker.source.table import Table

_SAMPLED = 16


def measured(column: Column, records: Ints, memo: Memo) -> tuple[Column, Pieces]:
    """Return a column and the pieces of it that are these records. If need be, they are read to count them."""
    if column.lengths is None or not column.exact:
        column, records = _Loaded(column.load(records, memo), column.stream), np.arange(len(records))
    return column, Pieces.whole(column, records, memo)


class _Loaded(Column):
    def __init__(self, values: list[Any], stream: Stream) -> None:
        for value in values:
            check_value(value, stream, None)
        self.values, self.stream = values, stream
        self.lengths = np.array([value.shape[0] for value in values], np.int64)

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return [self.values[record] for record in records.tolist()]


def keeps_lengths(table: Table, by: str | None) -> bool:
    """Tell whether a stream has the lengths in the index: in its shortest and longest records, and some others."""
    name, lengths = table.counted(by)
    if table.columns[name].exact or not len(table):
        return True
    spaced = np.linspace(0, len(table) - 1, _SAMPLED).astype(np.int64).tolist()
    for record in {*remembered(_shortest_and_longest, lengths).tolist(), *spaced}:
        try:
            if np.shape(table.value(name, record))[:1] != (lengths[record],):
                return False
        except FormatError:  # The reader reports it.
            continue
    return True


def _shortest_and_longest(lengths: Ints) -> Ints:
    return np.array([lengths.argmin(), lengths.argmax()])


def with_checked_lengths(table: Table, by: str | None) -> Table:
    """Return the table with a stream's lengths taken as true. Reading a record that has another raises."""
    name = table.counted(by)[0]
    column = table.columns[name]
    return table if column.exact else replace(table, columns={**table.columns, name: _LengthChecked(column)})


class _LengthChecked(Computed):
    def __init__(self, base: Column) -> None:
        self.base, self.stream, self.lengths = base, base.stream, base.lengths

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values = self.base.load(records, memo)
        for value, length in zip(values, Pieces.whole(self, records, memo).counts.tolist(), strict=True):
            check_value(value, self.stream, length)
        return values

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        self.base.fill(pieces, out, at)

    def rows(self, pieces: Pieces) -> SparseRows:
        return self.base.rows(pieces)
