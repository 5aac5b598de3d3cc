"""Applying transforms and users' functions to a table."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.core.arrays import Hashes, Ints
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.source.column import Column, Computed, Memo, RecordColumn, ones
from stoker.source.table import Table
from stoker.source.traits import Reads, Traits, Varies
from stoker.source.values import FieldColumn, as_array, as_record, conform, owned, stream_of

Function = Callable[[Any, np.random.Generator], Any]


@dataclass(frozen=True, eq=False)
class Scope:
    """Where a transform is applied: to stream `name` of `table`, in the epoch of `draw`."""

    table: Table
    name: str
    draw: EpochSeed

    def keys(self, records: Ints | None = None) -> Hashes:
        """Return a random key for these records, or all. It depends on seed, epoch, id and this step."""
        ids, salts = self.table.ids, self.table.salts
        if records is not None:
            ids, salts = ids.take(records), None if salts is None else salts[records]
        keys = ids.hashes(self.draw.key("transform", self.name, self.table.steps))
        return keys if salts is None else keys ^ salts


class Transform(ABC):
    """A built-in transform. It declares its output's shape, type and lengths, so that plans can count them."""

    @property
    def random(self) -> bool:
        """Whether its output depends on the seed or the epoch. What comes after such a one is never cached."""
        return True

    @property
    def random_lengths(self) -> bool:
        """Whether its lengths do. If `scope.draw.bounding`, it must then give the longest that it ever can."""
        return False

    @property
    def reads(self) -> Reads:
        """The files that it reads, and `traits_of` the sources that it does."""
        return None

    def traits(self) -> Traits:
        varies = Varies.VALUES if self.random else Varies.NOTHING
        return Traits.of(self.reads, varies=varies | Varies.LENGTHS if self.random_lengths else varies)

    @abstractmethod
    def wrap(self, column: Column, scope: Scope) -> Column:
        """Return the transformed column, or raise if `column` does not suit. This runs for every epoch."""


class MappedColumn(Computed, RecordColumn):
    """A function of each whole record of `base`. Subclasses write `apply`, and set what it changes."""

    def __init__(self, base: Column, scope: Scope) -> None:
        self.base, self.scope = base, scope
        self.stream, self.lengths, self.exact = base.stream, base.lengths, base.exact

    @abstractmethod
    def apply(self, value: Any, record: int, key: int) -> Any:
        """Return the new value. `value` may be changed in place; `key` is the record's random key."""

    def each(self, records: Ints, memo: Memo) -> Iterator[Any]:
        # One at a time, so that each result is copied while it is in the processor's cache.
        inputs = self.base.load(records, memo), records.tolist(), self.scope.keys(records).tolist()
        # Not `map`, which would take a function's StopIteration for the end of the records.
        return (self.apply(*arguments) for arguments in zip(*inputs, strict=True))

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return list(self.each(records, memo))


class _FunctionColumn(MappedColumn):
    def __init__(self, base: Column, scope: Scope, function: Function, stream: Stream) -> None:
        super().__init__(base, scope)
        self.function, self.stream, self.exact = function, stream, not stream.timed
        if not (stream.timed and base.stream.timed):
            self.lengths = None if stream.timed else ones(len(scope.table))

    def apply(self, value: Any, record: int, key: int) -> Any:
        return conform(self.function(value, np.random.default_rng(key)), self.stream)

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return owned(self.each(records, memo))


class PlainFunction(Transform):
    """A user's function `(value, rng) -> value`. What it returns for one record tells the new stream."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._stream: Stream | None = None

    def wrap(self, column: Column, scope: Scope) -> Column:
        if self._stream is None:
            table, name = scope.table, scope.name

            def call(record: int) -> Any:
                value = table.value(name, record)
                return table.naming(name, record, lambda: self.function(value, np.random.default_rng(0)))

            result = table.probe(call)
            if result is None:
                raise TypeError(f"{self.function!r} returned None; it must return the new value of {name!r}")
            self._stream = _stream_after(column.stream, as_array(result))
        return _FunctionColumn(column, scope, self.function, self._stream)


def _stream_after(before: Stream, value: Any) -> Stream:
    """Return the stream of what a function made of a value of `before`."""
    stream = stream_of(value, timed=before.timed or before.kind in ("text", "object"))
    if before.shape is None and stream.is_array and stream.shape and not stream.timed:
        return replace(stream, shape=None)
    if stream.kind == before.kind == "object" and not isinstance(value, dict):
        return before
    return replace(stream, rate=before.rate if stream.timed else None)


def as_transforms(steps: Transform | Function | Sequence[Transform | Function]) -> list[Transform]:
    steps = steps if isinstance(steps, Sequence) else [steps]
    for step in steps:
        if isinstance(step, type) or not (isinstance(step, Transform) or callable(step)):
            raise TypeError(
                f"expected a transform such as Context(5, 5), or a function (array, rng); got {step!r}"
            )
    return [step if isinstance(step, Transform) else PlainFunction(step) for step in steps]


def transformed(steps: Mapping[str, Sequence[Transform]], table: Table, draw: EpochSeed) -> Table:
    for name, transforms in steps.items():
        column = table.column(name)
        for transform in transforms:
            column = transform.wrap(column, Scope(table, name, draw))
            table = replace(table, columns={**table.columns, name: column}, steps=table.steps + 1)
    return table


class RecordFunction:
    """A user's function of a whole record. What it returns for one record tells the new streams."""

    def __init__(self, function: Callable[[dict[str, Any]], Mapping[str, Any]]) -> None:
        self.function = function
        # With each stream comes the input whose lengths it likely has.
        self._streams: dict[str, tuple[Stream, str | None]] = {}

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        if not self._streams:
            self._streams = table.probe(lambda record: self._learn(table, record))
        read, inputs = _Mapped(self.function, table), table.columns
        columns = {}
        for name, (stream, like) in self._streams.items():
            lengths = None if like is None else table.columns[like].lengths
            columns[name] = FieldColumn(read, name, stream, lengths, len(table), exact=False, inputs=inputs)
        return replace(table, columns=columns)

    def _learn(self, table: Table, record: int) -> dict[str, tuple[Stream, str | None]]:
        before = table.record(record)
        timed = {name: before[name].shape[0] for name, stream in table.streams.items() if stream.timed}
        streams = {}
        for name, value in as_record(self.function(before), "the function given to map").items():
            value = as_array(value)
            stream = _stream_after(table.streams[name], value) if name in table.columns else stream_of(value)
            alike = (other for other, length in timed.items() if stream.timed and length == value.shape[0])
            streams[name] = stream, name if name in timed else next(alike, None)
        return streams


@dataclass(frozen=True, eq=False)
class _Mapped:
    function: Callable[[dict[str, Any]], Mapping[str, Any]]
    table: Table

    def __call__(self, record: int, memo: Memo) -> Mapping[str, Any]:
        before = {name: self.table.value(name, record, memo) for name in self.table.columns}
        return as_record(self.function(before), "the function given to map")
