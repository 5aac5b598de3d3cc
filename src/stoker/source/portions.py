"""Reading all of a table, a few megabytes at a time and without padding: for writing and checking."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of, runs
from stoker.core.sparse import SparseRows
from stoker.source.column import Memo, check_value
from stoker.source.lengths import measured
from stoker.source.table import Table

T = TypeVar("T")

_PORTION_BYTES = 1 << 22
_RECORD_BYTES = 64  # What a record weighs besides its frames.


def sizes_of(table: Table, records: Ints) -> Ints:
    """Return about how many bytes each record has."""
    sizes = np.full(len(records), _RECORD_BYTES)
    for column in table.columns.values():
        sizes += column.stream.frame_bytes * (1 if column.lengths is None else column.lengths[records])
    return sizes


class Portion:
    """Some records of a table. `first` is the number of the first among all that are being read."""

    def __init__(self, table: Table, records: Ints, first: int = 0) -> None:
        self.table, self.records, self.first = table, records, first
        self.ids, self.memo = table.ids.take(records), Memo()

    def __len__(self) -> int:
        return len(self.records)

    def values(self, name: str) -> list[Any]:
        """Return each record's value."""
        return self.named(name, lambda portion: portion._values(name))

    def frames(self, name: str) -> tuple[Array, Ints]:
        """Return the frames of an array stream end to end, and how many each record has."""
        return self.named(name, lambda portion: portion._frames(name))

    def rows(self, name: str) -> tuple[SparseRows, Ints]:
        """Return the frames of a sparse stream end to end, and how many each record has."""
        return self.named(name, lambda portion: portion._rows(name))

    def _values(self, name: str) -> list[Any]:
        column = self.table.columns[name]
        values = column.load(self.records, self.memo)
        for value in values if column.stream.kind not in ("text", "object") else ():
            check_value(value, column.stream, None)
        return values

    def _frames(self, name: str) -> tuple[Array, Ints]:
        column, pieces = measured(self.table.columns[name], self.records, self.memo)
        return pieces.gather(column)[0], pieces.counts

    def _rows(self, name: str) -> tuple[SparseRows, Ints]:
        column, pieces = measured(self.table.columns[name], self.records, self.memo)
        return column.rows(pieces), pieces.counts

    def named(self, name: str, read: "Callable[[Portion], T]") -> T:
        """Return `read(self)`. If that fails, find the record to blame."""
        try:
            return read(self)
        except Exception:
            for record in self.records.tolist():
                self.table.naming(name, record, partial(read, Portion(self.table, np.array([record]))))
            raise


def portions_of(table: Table, records: Ints, first: int = 0) -> Iterator[Portion]:
    """Yield these records in order. The cuts depend on the index alone."""
    bounds = runs(offsets_of(sizes_of(table, records))[:-1] // _PORTION_BYTES).tolist()
    for start, stop in itertools.pairwise(bounds):
        yield Portion(table, records[start:stop], first + start)
