"""Sources that can be read only from front to back."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.source.arrays import column_of
from stoker.source.base import Source
from stoker.source.identity import snapshot
from stoker.source.table import Table
from stoker.source.traits import Reads, Traits
from stoker.source.values import as_array, as_record, owned

TABLE_BYTES = 1 << 23
_TABLE_RECORDS = 256


class SequentialSource(Source):
    """The tables that `tables()` yields, each of about `TABLE_BYTES` and the same on every rank.

    `spool()` returns all records as one indexed table, for joins and look-ups. With `once`, `tables` can be
    called only one time, as for standard input. With `shuffles`, it takes a key by which to
    shuffle its files, or `None`. `name` is for errors. `reads` and `commands` are as for
    `Indexed`.
    """

    _sequential = True

    def __init__(
        self,
        name: str,
        tables: Callable[..., Iterator[Table]],
        spool: Callable[[], Table] | None = None,
        *,
        once: bool = False,
        shuffles: bool = False,
        reads: Reads = None,
        commands: bool = False,
    ) -> None:
        self._traits = Traits.of(reads, commands=commands)
        self._name, self._open, self._spool, self._once = name, tables, spool, once
        self._shuffles, self._opened = shuffles, False
        self._first: Table | None = None
        self._rest: Iterator[Table] | None = None  # What is left of a single pass after a look at its start.
        self._spooled: Table | None = None

    def _use(self) -> None:
        if self._once and self._opened:
            raise StokerError(
                f"{self._name} can be read only once. For more epochs, give something that can be opened again."
            )
        self._opened = True

    def _table(self, draw: EpochSeed) -> Table:
        if self._spool is None:
            raise TypeError(
                f"{self._name} can be read only in order: it has no length or ids, and cannot be joined, mixed or "
                "cached. Store it first, for example with stoker.convert."
            )
        if self._spooled is None:
            self._use()
            self._spooled = self._spool()
        return self._spooled

    def _in_sequence(self, draw: EpochSeed) -> Iterator[Table]:
        if self._once and self._spooled is not None:
            yield self._spooled
        elif self._rest is not None and self._first is not None:
            rest, self._rest = self._rest, None
            yield self._first
            yield from rest
        else:
            self._use()
            key = draw.key("shards") if draw.shuffle_shards else None
            yield from self._open(key) if self._shuffles else self._open()

    def _first_table(self) -> Table:
        if self._first is None:
            tables = self._in_sequence(EpochSeed())
            self._first = next(tables, None)
            self._rest = tables if self._once else None
        if self._first is None:
            raise StokerError(f"{self._name} has no records")
        return self._first


_Dicts = Iterable[Mapping[str, Any]]


def from_iterable(records: _Dicts | Callable[[], _Dicts], *, id_key: str | None = None) -> Source:
    """Return a sequential source of dicts of streams, as `from_arrays` takes them in lists.

    Give a list, any other iterable, or a function that returns one for each epoch. Every rank must get the same
    records in the same order, and keeps its share. `id_key` names the field that holds the id: by default
    "id" or "__key__" if there is one, and otherwise records are numbered.
    """
    if not (isinstance(records, Iterable) or callable(records)):
        raise TypeError(f"expected an iterable of dicts, or a function that returns one; got {records!r:.60}")
    code = Traits(code=() if isinstance(records, Sequence) else (snapshot(records),))  # It may read files.
    tables = _IterableTables(records, id_key)
    return SequentialSource("the iterable", tables, once=isinstance(records, Iterator), reads=code)


class _IterableTables:
    def __init__(self, records: _Dicts | Callable[[], _Dicts], id_key: str | None) -> None:
        self.records, self.id_key = records, id_key

    def __call__(self) -> Iterator[Table]:
        records = self.records if isinstance(self.records, Iterable) else self.records()
        return tables_of_records(self._with_ids(records))

    def _with_ids(self, records: _Dicts) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for number, item in enumerate(records):
            record = dict(as_record(item, "the iterable"))
            key = self.id_key or ("id" if "id" in record else "__key__")
            if self.id_key and key not in record:
                raise StokerError(
                    f"record {number} of the iterable has no field {key!r}, only {list(record)}"
                )
            yield (
                str(record.pop(key, number)),
                dict(zip(record, owned([*map(as_array, record.values())]), strict=True)),
            )


def tables_of_records(records: Iterator[tuple[str, Mapping[str, Any]]]) -> Iterator[Table]:
    """Yield tables that hold these (id, record) pairs in memory. The first table fixes the streams."""
    streams: dict[str, Stream] = {}
    while True:
        pairs, size = [], 0
        for key, record in itertools.islice(records, _TABLE_RECORDS):
            pairs.append((key, record))
            size += sum(getattr(value, "nbytes", 0) for value in record.values())
            if size >= TABLE_BYTES:
                break
        if not pairs:
            return
        names = list(streams or pairs[0][1])
        for key, record in pairs:
            if record.keys() != set(names):
                raise StokerError(
                    f"record {key!r} has the streams {list(record)}, but those before it have {names}"
                )
        ids = Strings.of(key for key, _ in pairs)
        columns = {
            name: column_of(name, [record[name] for _, record in pairs], ids, streams.get(name))
            for name in names
        }
        table = Table(ids, columns)
        streams = {name: _open_to_sizes(stream) for name, stream in table.streams.items()}
        yield table


def _open_to_sizes(stream: Stream) -> Stream:
    """Images that happen to have one size in the first table may differ later."""
    is_image = stream.is_array and not stream.timed and len(stream.frame_shape) == 3
    return Stream.of_arrays(None, stream.dtype, timed=False) if is_image else stream
