"""Users' code: functions of a stream, functions of a record, and the methods of a subclass of `Source`."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, first_true
from stoker.core.checks import check_count
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.io.derived import distinct
from stoker.source.column import Column, Computed, Memo, Pieces, check_value, copy_pieces, ones
from stoker.source.keys import with_own_keys
from stoker.source.portions import Portion, portions_of
from stoker.source.table import Table
from stoker.source.traits import Traits, Varies
from stoker.source.transform import Scope, Transform
from stoker.source.values import FieldColumn, as_array, as_record, conform, owned, stream_of

Function = Callable[[Any, np.random.Generator], Any]
Length = int | Callable[[int], int]


@dataclass(frozen=True)
class Apply:
    """A function `(value, rng) -> value` with what a plan must know of its output.

    `length` is the number of frames that it returns, or a function from the input's number to that. Filters and
    packers can then count the stream, and each record is checked as it is read. `rate` is its frames a second,
    if the function changes that. What it returns for one record tells the new type and shape.

    >>> from stoker import from_arrays
    >>> halved = Apply(lambda x, rng: x[::2], length=lambda n: (n + 1) // 2)
    >>> from_arrays(x=[np.arange(3), np.arange(9)]).transform(x=halved).filter(max_frames=2).ids
    ['0']
    """

    function: Function
    _: KW_ONLY
    length: Length | None = None
    rate: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.function, type) or not callable(self.function):
            raise TypeError(
                f"expected a transform such as Context(5, 5), or a function (array, rng); got {self.function!r}"
            )
        if self.length is not None and not callable(self.length):
            check_count("length", self.length)
        if self.rate is not None and not 0 < self.rate < np.inf:
            raise ValueError(f"rate={self.rate} must be a number of frames a second")


Steps = Transform | Apply | Function | Sequence[Transform | Apply | Function]


class _Call(Transform):
    """One use of a function. It keeps the stream that it has learnt from the first table."""

    def __init__(self, declared: Apply) -> None:
        self.function, self.length, self.rate = declared.function, declared.length, declared.rate
        self._stream: Stream | None = None

    def traits(self) -> Traits:
        return Traits(Varies.FUNCTIONS, code=(self.function,))

    def wrap(self, column: Column, scope: Scope) -> Column:
        table, name = scope.table, scope.name
        stream = self._stream = self._stream or self._learn(column, table, name)
        lengths: Ints | None
        if not stream.timed:
            lengths, exact = ones(len(table)), True
        elif self.length is None:
            lengths, exact = column.lengths if column.stream.timed else None, False
        else:
            lengths, exact = _declared(self.length, table, name), True
        return _FunctionColumn(column, scope, self.function, stream, lengths, exact=exact)

    def _learn(self, column: Column, table: Table, name: str) -> Stream:
        def call(record: int) -> Any:
            value = table.value(name, record)
            return table.naming(name, record, lambda: self.function(value, np.random.default_rng(0)))

        result = table.probe(call)
        if result is None:
            raise TypeError(f"{self.function!r} returned None; it must return the new value of {name!r}")
        stream = _stream_after(column.stream, as_array(result))
        if not stream.timed and (self.length, self.rate) != (None, None):
            raise ValueError(f"a length or rate needs a time axis, but the function makes {name!r} {stream}")
        return replace(stream, rate=self.rate or stream.rate)


def as_transforms(steps: Steps) -> list[Transform]:
    steps = steps if isinstance(steps, Sequence) else [steps]
    declared = [step if isinstance(step, Transform | Apply) else Apply(step) for step in steps]
    return [_Call(step) if isinstance(step, Apply) else step for step in declared]


def _declared(length: Length, table: Table, name: str) -> Ints:
    """Return the lengths of what a function makes of stream `name`."""
    if not callable(length):
        return lazy.constant(np.int64(length), len(table))
    lengths = table.frames(name)[1]
    before = distinct(lengths)
    after = np.array([operator.index(length(frames)) for frames in before.tolist()], np.int64)
    return lazy.taken(after.clip(0), lazy.positions_in(before, lengths))  # As `x[2:]` does to a single frame.


def _drawing(call: Callable[[np.random.Generator], Any], key: int, memo: Memo) -> Any:
    """Return `call(rng)`, and note in `memo` if it has drawn from `rng`."""
    seed = np.random.SeedSequence(key)
    bits = np.random.PCG64(seed)
    before = bits.state
    result = call(np.random.Generator(bits))
    if bits.state != before or seed.n_children_spawned:
        memo.drew = True
    return result


@dataclass(eq=False)
class _FunctionColumn(Computed):
    base: Column
    scope: Scope
    function: Function
    stream: Stream
    lengths: Ints | None
    exact: bool = field(kw_only=True)

    def _results(self, records: Ints, memo: Memo) -> Iterator[Any]:
        # One at a time, so that each result is copied while it is in the processor's cache.
        values, keys = self.base.load(records, memo), self.scope.keys(records).tolist()
        known = (
            self.lengths[records] if self.exact and self.stream.timed and self.lengths is not None else None
        )
        for i, (value, key) in enumerate(zip(values, keys, strict=True)):
            result = conform(_drawing(partial(self.function, value), key, memo), self.stream)
            if known is not None:
                check_value(result, self.stream, known[i])
            yield result

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return owned(self._results(records, memo))

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        copy_pieces(self, self._results, pieces, out, at)

    def rates(self) -> Array | None:
        return self.base.rates() if self.stream.rate == self.base.stream.rate else None


def _stream_after(before: Stream, value: Any) -> Stream:
    """Return the stream of what a function made of a value of `before`."""
    stream = stream_of(value, timed=before.timed or before.kind in ("text", "object"))
    stream = replace(stream, bgr=before.bgr and stream.is_array)
    if before.shape is None and stream.is_array and stream.shape and not stream.timed:
        return replace(stream, shape=None)
    if stream.kind == before.kind == "object" and not isinstance(value, dict):
        return before
    return replace(stream, rate=before.rate if stream.timed else None)


class RecordFunction:
    """A user's function of a whole record. What it returns for one record tells the new streams."""

    def __init__(
        self, function: Callable[..., Mapping[str, Any]], lengths: Mapping[str, Length | str]
    ) -> None:
        for name, length in lengths.items():
            if not (isinstance(length, str) or callable(length)):
                check_count(f"lengths[{name!r}]", length)
        self.function, self.lengths, self.extras = function, dict(lengths), _extras(function)
        # With each stream comes the input whose lengths it likely has.
        self._streams: dict[str, tuple[Stream, str | None]] = {}

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        if "rng" in self.extras:
            table = replace(with_own_keys(table, draw), steps=table.steps + 1)
        read = _Mapped(self.function, self.extras, Scope(table, "", draw))
        if not self._streams:
            self._streams = table.probe(lambda record: self._learn(read, table, record))
        columns = {}
        for name, (stream, like) in self._streams.items():
            length = self.lengths.get(name)
            if length is None:
                lengths = None if like is None else table.columns[like].lengths
            else:
                lengths = (
                    table.frames(length)[1] if isinstance(length, str) else _declared(length, table, name)
                )
            exact = length is not None
            columns[name] = FieldColumn(
                read, name, stream, lengths, len(table), exact=exact, inputs=table.columns
            )
        return replace(table, columns=columns)

    def _learn(self, read: "_Mapped", table: Table, record: int) -> dict[str, tuple[Stream, str | None]]:
        before = table.record(record)
        timed = {name: before[name].shape[0] for name, stream in table.streams.items() if stream.timed}
        streams = {}
        for name, value in next(read.call([before], np.array([record]), Memo())).items():
            value = as_array(value)
            stream = _stream_after(table.streams[name], value) if name in table.columns else stream_of(value)
            alike = (other for other, length in timed.items() if stream.timed and length == value.shape[0])
            streams[name] = stream, name if name in timed else next(alike, None)
        known = [name for name, (stream, _) in streams.items() if stream.timed]
        if unknown := self.lengths.keys() - known:
            raise ValueError(
                f"lengths names {sorted(unknown)}, but the new streams with a time axis are {known}"
            )
        return streams


def _extras(function: Callable[..., Any]) -> list[str]:
    """Return which of `id` and `rng` the function takes after the record, and has no value of its own for."""
    try:
        _, *others = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions do not tell.
        return []
    # A decorator may hand over further arguments by itself, so other names are for the call to refuse.
    return [p.name for p in others if p.name in ("id", "rng") and (p.default is p.empty or p.default is None)]


@dataclass(frozen=True, eq=False)
class _Mapped:
    function: Callable[..., Mapping[str, Any]]
    extras: Sequence[str]
    scope: Scope

    def __call__(self, records: Ints, memo: Memo) -> Iterator[Mapping[str, Any]]:
        table = self.scope.table
        if (i := first_true(table.are_bad(records))) is not None:
            raise table.fault(int(records[i]))
        return self.call(self._inputs(records, memo), records, memo)

    def _inputs(self, records: Ints, memo: Memo) -> Iterator[dict[str, Any]]:
        """Load a few megabytes at a time: a task is sized by what the function returns, which may be far less."""
        table = self.scope.table
        singly = (Portion(table, one) for one in records[:, None])
        for portion in (
            portions_of(table, records) if all(map(_has_known_size, table.columns.values())) else singly
        ):
            streams = [
                portion.named(name, partial(_load, column, memo)) for name, column in table.columns.items()
            ]
            yield from (dict(zip(table.columns, row, strict=True)) for row in zip(*streams, strict=True))

    def call(
        self, inputs: Iterable[dict[str, Any]], records: Ints, memo: Memo
    ) -> Iterator[Mapping[str, Any]]:
        ids = list(self.scope.table.ids.take(records)) if "id" in self.extras else None
        keys = self.scope.keys(records).tolist() if "rng" in self.extras else None
        for i, before in enumerate(inputs):
            call = partial(self.function, before, **({"id": ids[i]} if ids else {}))
            after = _drawing(partial(_with_rng, call), keys[i], memo) if keys else call()
            yield as_record(after, "the function given to map")


def _has_known_size(column: Column) -> bool:
    stream = column.stream
    return column.light or (
        column.exact and column.lengths is not None and stream.is_array and stream.shape is not None
    )


def _load(column: Column, memo: Memo, portion: Portion) -> list[Any]:
    return column.load(portion.records, memo)


def _with_rng(function: Callable[..., Any], rng: np.random.Generator) -> Any:
    return function(rng=rng)


def table_from(
    keys: Iterable[str], given: Mapping[str, ArrayLike], read: Callable[[int], Mapping[str, Any]]
) -> Table:
    """Return the table of a user's source, from what its `index` returned and its `read`."""
    ids, reader = Strings.of(map(str, keys)), partial(_read_records, read)
    if not isinstance(given, Mapping):
        raise TypeError("index() must return the ids and a dict of stream names to lengths")
    lengths = {name: np.array(values, np.int64) for name, values in given.items()}
    for name, values in lengths.items():
        if values.shape != (len(ids),) or (values < 0).any():
            raise ValueError(f"index() must give {name!r} one length, 0 or more, for each of {len(ids)} ids")
    first = Table(ids, {}).probe(lambda record: next(reader(np.array([record]), Memo())))
    if unknown := lengths.keys() - first.keys():
        raise StokerError(f"index() gives lengths for {sorted(unknown)}, but read() returns {list(first)}")
    columns = {
        name: FieldColumn(
            reader, name, stream_of(as_array(value)), lengths.get(name), len(ids), exact=name in lengths
        )
        for name, value in first.items()
    }
    return Table(ids, columns)


def _read_records(read: Callable[[int], Any], records: Ints, memo: Memo) -> Iterator[Mapping[str, Any]]:
    return (as_record(read(record), "read()") for record in records.tolist())
