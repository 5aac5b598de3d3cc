"""`Source`, the class of everything that a reader can read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.source import filtering
from stoker.source.column import Memo
from stoker.source.holding import Budget, kept
from stoker.source.table import Table
from stoker.source.traits import Reads, Traits, Varies
from stoker.source.transform import Function, RecordFunction, Transform, as_transforms, transformed
from stoker.source.values import FieldColumn, as_array, as_record, stream_of

Steps = Transform | Function | Sequence[Transform | Function]


class Source:
    """Records that can be listed and read. For a format of your own, write `index` and `read`.

    >>> class Ramps(Source):
    ...     def index(self):
    ...         return ["short", "long"], {"x": [2, 5]}
    ...     def read(self, record):
    ...         return {"x": np.arange([2, 5][record])}
    >>> Ramps()["short"]
    {'x': array([0, 1])}
    """

    _sequential = False  # Whether a reader takes `_tables`, one after another, rather than `_table`.
    _once = False  # Whether its tables can be read only one time.
    _leaves = 1  # How many sources this one is composed of.
    _traits = Traits()

    def index(self) -> tuple[Iterable[str], Mapping[str, ArrayLike]]:
        """Return the ids, and for each stream whose frames should be counted, the length of every record."""
        raise TypeError(f"{type(self).__name__} must define index() and read()")

    def read(self, record: int) -> Mapping[str, Any]:
        """Return the record at this position of the index, as a dict of streams. Threads call this at once."""
        raise TypeError(f"{type(self).__name__} must define index() and read()")

    def __len__(self) -> int:
        return len(table_of(self))

    @property
    def ids(self) -> Sequence[str]:
        """The id of each record, in order."""
        return table_of(self).ids

    @property
    def streams(self) -> dict[str, Stream]:
        """The kind, shape and type of each stream."""
        return (self._first_table() if self._sequential else table_of(self)).streams

    def __getitem__(self, key: str | int) -> dict[str, Any]:
        """Return the record with this id, or at this position. Random transforms use seed 0 and epoch 0."""
        table = table_of(self)
        if not isinstance(key, str):
            if isinstance(key, slice):
                raise TypeError("a source cannot be sliced; use source.filter(ids=source.ids[a:b])")
            if not -len(table) <= key < len(table):
                raise IndexError(f"there is no record {key}; the source has {len(table):,}")
            return table.record(range(len(table))[key])
        if (record := table.ids.position(key)) < 0:
            raise KeyError(f"no record has the id {key!r}; the ids are {table.ids}")
        return table.record(record)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for table in tables_of(self, EpochSeed()):
            yield from map(table.record, range(len(table)))

    def __contains__(self, key: object) -> bool:
        return key in self.ids

    def __repr__(self) -> str:
        if self._sequential:
            return "<Source, read as a stream>"
        streams = "; ".join(f"{name}: {stream}" for name, stream in self.streams.items())
        return f"<Source of {len(self):,} records; {streams}>"

    def filter(
        self,
        *,
        ids: Iterable[str] | None = None,
        min_frames: int | None = None,
        max_frames: int | None = None,
        by: str | None = None,
    ) -> "Source":
        """Return the records with these ids and lengths (both limits included), in their old order.

        `by` names the stream whose frames count; by default it is the first with a time axis.
        """
        varies = Varies.RECORDS if Varies.LENGTHS in self._traits.varies else Varies.NOTHING
        return Derived(filtering.Filter(ids, min_frames, max_frames, by), self, Traits(varies))

    def transform(self, streams: Mapping[str, Steps] | None = None, /, **named: Steps) -> "Source":
        """Return the source with transforms or functions `(array, rng) -> array` applied to streams.

        A dict serves for stream names that are not identifiers.
        """
        if not isinstance(streams, Mapping | None):
            raise TypeError("name the stream to transform, as in source.transform(feats=[...])")
        source = self
        for name, steps in {**(streams or {}), **named}.items():
            for transform in as_transforms(steps):
                source = Derived(partial(transformed, {name: [transform]}), source, transform.traits())
        return source

    def map(self, function: Callable[[dict[str, Any]], Mapping[str, Any]]) -> "Source":
        """Return the source with each record, a dict of streams, replaced by `function(record)`."""
        return Derived(RecordFunction(function), self, Traits(Varies.FUNCTIONS))

    def chunks(
        self,
        widths: int | Sequence[int],
        *,
        left: int = 0,
        right: int = 0,
        subsampling: int = 1,
        overlap: int = 0,
        inputs: str | Iterable[str] | None = None,
        periods: Mapping[str, int] | None = None,
        weights: str | None = None,
        tolerance: int = 0,
    ) -> "Source":
        """Return the records cut into chunks of these widths, as Kaldi cuts egs, and anew in each epoch.

        The streams in `inputs` (by default the dense ones) get `left` and `right` frames of context, with the
        record's edges repeated. Other streams with a time axis get one frame for every `subsampling` input
        frames, and may come at either rate. A stream in `periods` has a row every so many frames, like online
        ivectors, and gives each chunk the row at its middle. `weights` names a new stream that makes the frames
        which chunks share count once. Lengths may disagree by `tolerance` frames. A batch holds one width.

        >>> from stoker import from_arrays
        >>> corpus = from_arrays(x=[np.arange(8.0)], y=[np.arange(8)], ids=["utt"])
        >>> corpus.chunks(4, left=1, right=1, subsampling=2)["utt-4"]
        {'x': array([3., 4., 5., 6., 7., 7.]), 'y': array([4, 6])}
        """
        from stoker.source.chunks import Chunker

        options = left, right, subsampling, overlap, inputs, periods, weights, tolerance
        return Derived(Chunker(widths, *options, sequential=self._sequential), self, Traits(Varies.IDS))

    def cache(self, *, max_bytes: int | None = None) -> "Source":
        """Return the source with decoded records kept in memory, until `max_bytes` are used.

        What comes before the cache stays as in epoch 0. Transforms after it stay random.
        """
        if max_bytes is not None and max_bytes < 0:
            raise ValueError(f"{max_bytes=} cannot be negative")
        return _Cached(self, None if max_bytes is None else int(max_bytes))

    def _table(self, draw: EpochSeed) -> Table:
        """Return the source as it stands in one epoch."""
        return self._own_table

    def _tables(self, draw: EpochSeed) -> Iterator[Table]:
        """Yield the records in order, as tables of bounded size. Every rank must get the same tables."""
        yield table_of(self, draw)

    def _first_table(self) -> Table:
        """Return the first of `_tables`, without using up an input that can be read only once."""
        return table_of(self)

    @cached_property
    def _own_table(self) -> Table:
        keys, given = self.index()
        ids = Strings.of(map(str, keys))
        if not isinstance(given, Mapping):
            raise TypeError("index() must return the ids and a dict of stream names to lengths")
        lengths = {name: np.array(values, np.int64) for name, values in given.items()}
        for name, values in lengths.items():
            if values.shape != (len(ids),) or (values < 0).any():
                raise ValueError(
                    f"index() must give {name!r} one length, 0 or more, for each of {len(ids)} ids"
                )
        read = self._read_record
        first = Table(ids, {}).probe(lambda record: read(record, Memo()))
        if unknown := lengths.keys() - first.keys():
            raise StokerError(
                f"index() gives lengths for {sorted(unknown)}, but read() returns {list(first)}"
            )
        columns = {}
        for name, value in first.items():
            stream = stream_of(as_array(value))
            columns[name] = FieldColumn(
                read, name, stream, lengths.get(name), len(ids), exact=name in lengths
            )
        return Table(ids, columns)

    def _read_record(self, record: int, memo: Memo) -> Mapping[str, Any]:
        return as_record(self.read(record), "read()")


def check_source(source: object) -> None:
    if not isinstance(source, Source):
        raise TypeError(f"expected a source, such as read_kaldi() returns; got {source!r:.60}")


def table_of(source: Source, draw: EpochSeed = EpochSeed()) -> Table:  # noqa: B008 - a tuple
    """Return `source` as it stands in one epoch. A sequential source is spooled, or refuses."""
    check_source(source)
    if not source._traits.varies or (draw.bounding and not plan_varies(source)):
        draw = EpochSeed()
    last = vars(source).get("_last_table")
    if last is None or last[0] != draw:
        last = vars(source)["_last_table"] = draw, source._table(draw)
    table: Table = last[1]
    return table


def bounding_table(source: Source) -> Table:
    """Return every record that any epoch can hold, at its longest. It is for checks, not for reading."""
    return table_of(source, EpochSeed(bounding=True))


def tables_of(source: Source, draw: EpochSeed) -> Iterator[Table]:
    """Yield all records of any source in order, as one table or, if it is sequential, as many."""
    return source._tables(draw)


blocks_of = tables_of


def traits_of(source: Source) -> Traits:
    return source._traits


def files_of(source: Source) -> Iterator[str]:
    """Yield the absolute path or URL of every file that `source` reads. Some may come twice, or not exist."""
    return source._traits.paths()


def runs_commands(source: Source) -> bool:
    """Tell whether some of the data comes from commands, so that it can change while `files_of` do not."""
    return source._traits.commands


def plan_varies(source: Source) -> bool:
    """Tell whether the ids, lengths or groups may differ between epochs."""
    return bool(source._traits.varies & Varies.PLAN)


def is_sampled(source: Source) -> bool:
    """Tell whether a mix with quotas is part of `source`."""
    return Varies.SAMPLE in source._traits.varies


def is_sequential(source: Source) -> bool:
    return source._sequential


def is_single_pass(source: Source) -> bool:
    return source._once


class Indexed(Source):
    """A source that is the same table in every epoch. Formats return this.

    `reads` has all of its lists, models and data files. `commands` says that some data comes from commands.
    """

    def __init__(self, table: Table, *, reads: Reads = None, commands: bool = False) -> None:
        self._own_table, self._traits = table, Traits.of(reads, commands=commands)


class Derived(Source):
    """A function of another source's table, or of each of its tables. `traits` are those that it adds."""

    def __init__(
        self,
        function: Callable[[Table, EpochSeed], Table],
        base: Source,
        traits: Traits = Traits(Varies.VALUES | Varies.LENGTHS),  # noqa: B008 - frozen
    ) -> None:
        self._function, self._base, self._traits = function, base, base._traits | traits
        self._sequential, self._once, self._leaves = base._sequential, base._once, base._leaves
        if not self._sequential:
            table_of(self)  # Mistakes show where they were made.

    def _table(self, draw: EpochSeed) -> Table:
        return self._function(table_of(self._base, draw), draw)

    def _tables(self, draw: EpochSeed) -> Iterator[Table]:
        if not self._sequential:
            yield table_of(self, draw)
            return
        for table in tables_of(self._base, draw):
            if len(table):
                yield self._function(table, draw)

    def _first_table(self) -> Table:
        return self._function(self._base._first_table(), EpochSeed())


class _Cached(Source):
    def __init__(self, base: Source, max_bytes: int | None) -> None:
        self._base, self._max_bytes, self._leaves = base, max_bytes, base._leaves
        self._traits = base._traits
        self._kept: tuple[int, Table] | None = None
        table_of(self)

    def _table(self, draw: EpochSeed) -> Table:
        if self._kept is None or self._kept[0] != draw.seed:
            table, budget = table_of(self._base, EpochSeed(draw.seed)), Budget(self._max_bytes)
            columns = {name: kept(column, budget) for name, column in table.columns.items()}
            self._kept = draw.seed, replace(table, columns=columns)
        return self._kept[1]
