"""Whole streams of a table: their values, their names, and text as class numbers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.io.derived import first_flagged, remembered
from stoker.source.column import Column
from stoker.source.combined import Chained, Taken
from stoker.source.memory_columns import ArrayColumn, TextColumn
from stoker.source.portions import Portion, portions_of
from stoker.source.table import Table


def python_values(portion: Portion, name: str) -> list[Any]:
    """Return the values of a stream, with numbers as Python's own."""
    stream = portion.table.columns[name].stream
    if stream.is_array and not stream.timed and not stream.shape:
        return list(portion.frames(name)[0].tolist())
    return portion.values(name)


def values_of(tables: Iterable[Table], name: str) -> Array | list[Any]:
    """Return one stream of all records: an array if all have one shape and no time axis, or else a list."""
    arrays: list[Array] = []
    values: list[Any] = []
    for table in tables:
        column = table.column(name)
        if table.faults and not column.light:
            raise table.fault(min(table.faults))
        stacked = column.stream.is_array and not column.stream.timed
        if stacked:
            arrays.append(np.zeros((0, *column.stream.frame_shape), column.stream.dtype))
        for portion in portions_of(table.select([name]), np.arange(len(table))):
            if stacked:
                arrays.append(portion.frames(name)[0])
            else:
                values += portion.values(name)
    if arrays and not values:
        return np.concatenate(arrays)
    return [*(value for array in arrays for value in array), *values]


def labels_of(table: Table, name: str) -> Strings:
    """Return a stream of text or single numbers, as text."""
    column = table.column(name)
    if column.stream.timed or column.stream.shape != () or column.stream.kind == "object":
        raise ValueError(f"{name!r} must hold a text or a number for each record, but is {column.stream}")
    if (texts := _ready_texts(column)) is not None:
        return texts
    if column.light:  # No code of a user's has a part in it.
        return remembered(_read_labels, Table(table.ids, {name: column}, faults=dict(table.faults)), name)
    return _read_labels(table, name)


def _read_labels(table: Table, name: str) -> Strings:
    records = np.arange(len(table)) if table.columns[name].light else table.readable()
    found = [Strings.of(map(str, python_values(p, name))) for p in portions_of(table.select([name]), records)]
    positions = np.zeros(len(table), np.int64)
    positions[records] = np.arange(1, len(records) + 1)
    return Strings.concat([Strings.of([""]), *found]).take(positions)


def _ready_texts(column: Column) -> Strings | None:
    """Return the texts of a column without a Python object for each, if it holds them so: 12 times as fast."""
    if isinstance(column, Taken):
        return None if (texts := _ready_texts(column.base)) is None else lazy.taken(texts, column.records)
    if isinstance(column, Chained):
        found = [texts for each in column.columns if (texts := _ready_texts(each)) is not None]
        return lazy.chained(found) if len(found) == len(column.columns) else None
    if isinstance(column, ArrayColumn):
        return lazy.rowwise(_as_texts, column.frames)
    return column.texts if isinstance(column, TextColumn) else None


def _as_texts(numbers: Array) -> Strings:
    values, which = np.unique(numbers, return_inverse=True)
    return Strings.of(map(str, values.tolist())).take(which)


def lacks(labels: Strings, *, known: Strings) -> Array:
    """Tell for each label whether it is not among those that are known."""
    return known.find(labels) < 0


def selected(names: Sequence[str], table: Table, draw: EpochSeed) -> Table:
    return table.select(names)


def renamed(names: Mapping[str, str], table: Table, draw: EpochSeed) -> Table:
    for name, new_name in names.items():
        table.column(name)
        if not isinstance(new_name, str):
            raise TypeError(f"the new name of {name!r} must be a string; got {new_name!r:.60}")
    new = [names.get(name, name) for name in table.columns]
    if len(set(new)) < len(new):
        raise ValueError(f"the streams would be {new}, but each needs a name of its own")
    return replace(table, columns=dict(zip(new, table.columns.values(), strict=True)))


def class_names(table: Table, name: str) -> list[str]:
    """Return the distinct values of a stream, sorted."""
    labels = lazy.taken(labels_of(table, name), lazy.all_but(len(table), list(table.faults)))
    key = None if table.columns[name].stream.kind == "text" else float
    return sorted(remembered(_distinct, labels), key=key)


def _distinct(labels: Strings) -> Strings:
    return labels.unique()[0]


class Classes:
    """Turns stream `name` of a table into the position of each value among `names`."""

    def __init__(self, name: str, names: Iterable[str]) -> None:
        if isinstance(names, str | set | frozenset):
            raise TypeError("names must be a list of the classes, in the order of their numbers")
        self.name, self.names = name, Strings.of(map(str, names))
        if len(repeats := self.names.repeats()):
            raise ValueError(f"names has {self.names[repeats[0]]!r} more than once")
        self.stream = Stream(
            "integer", (), np.dtype(np.int64), timed=False, classes=len(self.names), names=tuple(self.names)
        )
        self._last: tuple[Column, Column] | None = None

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        if (last := self._last) is None or last[0] is not table.column(self.name):
            last = self._last = table.column(self.name), self._column(table)
        return replace(table, columns={**table.columns, self.name: last[1]})

    def _column(self, table: Table) -> Column:
        labels = labels_of(table, self.name)
        unknown = lazy.rowwise(lacks, labels, known=self.names)
        if (record := first_flagged(lazy.rowwise(np.greater, unknown, table.are_bad()))) is not None:
            raise StokerError(
                f"record {table.ids[record]!r} has the {self.name} {labels[record]!r}, which is not among the "
                f"names {self.names}. Add it, or leave such records out with filter(where=...)."
            )
        classes = ArrayColumn(np.arange(max(len(self.names), 1)), None, self.stream)
        return Taken(classes, lazy.rowwise(_positions, labels, names=self.names))


def _positions(labels: Strings, *, names: Strings) -> Ints:
    return names.find(labels).clip(0)  # A bad record may have any label.
