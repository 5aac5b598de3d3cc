"""`Source`, the class of everything that a reader can read."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

from numpy.typing import ArrayLike

from stoker.core.arrays import Array
from stoker.core.checks import check_choice
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.plan.splitting import Splitter
from stoker.source import fields, filtering
from stoker.source.alignment import Streams, names_in
from stoker.source.caching.steady import Cache, Steady, caches, steady
from stoker.source.chunks import Chunker
from stoker.source.column import Memo
from stoker.source.cropping import Cropper, FrameSelector, Short
from stoker.source.filtering import Limits
from stoker.source.functions import Length, RecordFunction, Steps, as_transforms, table_from
from stoker.source.identity import files_in, files_named
from stoker.source.keys import with_own_keys_in_turn
from stoker.source.table import Table
from stoker.source.traits import Reads, Traits, Varies
from stoker.source.transform import transformed

log = logging.getLogger("stoker")

_OTHER_IDS = Varies.RECORDS | Varies.IDS
_FROZEN = (
    "this source changes from epoch to epoch, but a DataLoader would get the same random numbers and records in "
    "each. Use stoker.Reader(source, stoker.Sequences(batch_size)), or its dataloader(workers=N)."
)


class Source:
    """Records that can be listed and read. For a format of your own, write `index` and `read`.

    >>> import numpy as np
    >>> class Ramps(Source):
    ...     def index(self):
    ...         return ["short", "long"], {"x": [2, 5]}
    ...     def read(self, record):
    ...         return {"x": np.arange([2, 5][record])}
    >>> Ramps()["short"]
    {'x': array([0, 1])}
    """

    _sequential = False  # Whether a reader takes `_in_sequence`, one after another, rather than `_table`.
    _once = False  # Whether its tables can be read only one time.
    _leaves = 1  # How many sources this one is composed of.
    _last_table: tuple[EpochSeed, Table] | None = None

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
        loading = sys.modules.get("torch.utils.data")
        if loading and (worker := loading.get_worker_info()) and hasattr(worker.dataset, "__len__"):
            return self.__getitems__([key])[0]
        return table_of(self).record(table_of(self).position(key))

    def __getitems__(self, keys: Sequence[str | int]) -> list[dict[str, Any]]:
        """Return a batch for PyTorch's `DataLoader`, which knows no epochs: so only if nothing is random."""
        table, memo = table_of(self), Memo()
        records = [table.record(table.position(key), memo) for key in keys]
        if memo.drew or self._traits.varies & ~Varies.FUNCTIONS:
            raise TypeError(_FROZEN)
        return records

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for table in tables_of(self, EpochSeed()):
            yield from map(table.record, range(len(table)))

    def __contains__(self, key: object) -> bool:
        return key in self.ids

    def __repr__(self) -> str:
        if self._sequential:
            return "<Source, read sequentially>"
        streams = "; ".join(f"{name}: {stream}" for name, stream in self.streams.items())
        return f"<Source of {len(self):,} records; {streams}>"

    def column(self, name: str) -> Array | list[Any]:
        """Return one stream of all records: an array if it has numbers and no time axis, or else a list."""
        return fields.values_of(tables_of(self, EpochSeed()), name)

    def filter(
        self,
        *,
        ids: Iterable[str] | None = None,
        min_frames: int | None = None,
        max_frames: int | None = None,
        min_seconds: float | None = None,
        max_seconds: float | None = None,
        where: Callable[[dict[str, Any]], object] | None = None,
        by: str | None = None,
        missing: Literal["raise", "drop"] = "raise",
    ) -> "Source":
        """Return the records with these ids and lengths (limits included), in their old order. None is decoded.

        `by` names the stream whose frames count; by default it is the first with a time axis. `where` gets a dict
        of a record's `id`, its `length` and `seconds` if they are known, and its light fields, such as `speaker`.
        Ids that match no record are a warning, and over 10% of them an error, unless `missing="drop"`.
        """
        check_choice("missing", missing, ("raise", "drop"))
        listed = None if ids is None else filtering.id_list(ids)
        limits = Limits("frames", min_frames, max_frames), Limits("seconds", min_seconds, max_seconds)
        tables = partial(table_of, self)
        choice = filtering.Filter(listed, limits, by=by, where=where, base=self._traits.varies, tables=tables)
        check = None if listed is None or missing == "drop" else partial(filtering.check_listed, listed)
        return Derived(choice, self, Traits(choice.varies, code=(where,) if where else ()), check=check)

    def split(self, share: float, *, by: str | None = None, seed: int = 0) -> tuple["Source", "Source"]:
        """Return the rest, and a random part with about this share of the records.

        No value of stream `by`, such as a speaker, is in both. The order of the records does not matter.
        """
        if not 0 < share < 1:
            raise ValueError(f"{share=} must be between 0 and 1, such as 0.05")
        if by is None and Varies.IDS in self._traits.varies:
            raise ValueError("the ids of chunks change between epochs. Split records before cutting them.")
        groups = filtering.split_groups(bounding_table(self), share, by, seed)
        rest, part = (
            Derived(filtering.Side(groups, by, inside=inside), self, Traits()) for inside in (False, True)
        )
        return rest, part

    def select(self, *names: str | Sequence[str]) -> "Source":
        """Return the source with only these streams, in this order."""
        if not (chosen := [name for item in names for name in names_in(item)]):
            raise ValueError("name at least one stream to keep")
        return Derived(partial(fields.selected, chosen), self, Traits())

    def rename(self, names: Mapping[str, str] | None = None, /, **named: str) -> "Source":
        """Return the source with streams under new names, given as `old="new"` or in a dict."""
        return Derived(partial(fields.renamed, {**(names or {}), **named}), self, Traits())

    def to_classes(self, name: str, *, names: Iterable[str] | None = None) -> "Source":
        """Return the source with a stream of text as class numbers: the positions in `streams[name].names`.

        By default these are its distinct values, sorted. Pass those of the training set for a test set.
        """
        names = fields.class_names(bounding_table(self), name) if names is None else names
        source = Derived(fields.Classes(name, names), self, Traits())
        if not self._sequential:
            bounding_table(source)  # A record that is seldom sampled is checked now too.
        return source

    def transform(self, streams: Mapping[str, Steps] | None = None, /, **named: Steps) -> "Source":
        """Return the source with transforms or functions `(array, rng) -> array` applied to streams.

        A dict serves for stream names that are not identifiers.
        """
        if not isinstance(streams, Mapping | None):
            raise TypeError("name the stream to transform, as in source.transform(feats=[...])")
        source = self
        for name, steps in {**(streams or {}), **named}.items():
            for transform in as_transforms(steps):
                source = Derived(partial(transformed, name, transform), source, transform.traits())
        return source

    def map(
        self, function: Callable[..., Mapping[str, Any]], *, lengths: Mapping[str, Length | str] | None = None
    ) -> "Source":
        """Return the source with each record, a dict of streams, replaced by `function(record)`.

        A function with further parameters called `id` or `rng` gets those too. `lengths` declares the frames of new
        streams: a number, the name of an old stream that has as many, or a function of the stream's old length.
        """
        return Derived(
            RecordFunction(function, lengths or {}), self, Traits(Varies.FUNCTIONS, code=(function,))
        )

    def random_crop(
        self,
        frames: int | None = None,
        *,
        seconds: float | None = None,
        short: Short = "pad",
        by: str | None = None,
        streams: Streams = None,
    ) -> "Source":
        """Return a window of each record, at a uniform offset that is new in each epoch. Only it is read.

        `frames` counts stream `by`. The same span is cut from `streams`: by default from all whose frames run
        alongside, at any rate. A dict gives rates that are not known.
        A record that is too short is padded, repeated, or kept as it is.
        """
        cropper = Cropper(frames, seconds, short=short, by=by, streams=streams)
        return Derived(cropper, self, Traits(Varies.VALUES))

    def select_frames(self, by: str, *, streams: str | Sequence[str] | None = None) -> "Source":
        """Return the frames at which stream `by`, such as a VAD, is not 0, and drop that stream.

        They are taken from `streams`: by default from all that have as many frames. `by` is read now, to count
        them. Records that have none are left out.
        """
        selector = FrameSelector(by, streams, base=self._traits.varies)
        return Derived(selector, self, Traits(selector.varies))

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
        jitter: bool = False,
    ) -> "Source":
        """Return the records cut into chunks of these widths, as Kaldi cuts egs, and anew in each epoch.

        The streams in `inputs` (by default the dense ones) get `left` and `right` frames of context, with the
        record's edges repeated. Other streams with a time axis get one frame for every `subsampling` input
        frames, and may come at either rate. A stream in `periods` has a row every so many frames, like online
        ivectors, and gives each chunk the row at its middle. `weights` names a new stream that makes the frames
        which chunks share count once. Lengths may disagree by `tolerance` frames. A batch holds one width.
        With `jitter`, each chunk also moves at random, as far as the record and its neighbours allow.

        >>> import numpy as np
        >>> from stoker import from_arrays
        >>> corpus = from_arrays(x=[np.arange(8.0)], y=[np.arange(8)], ids=["utt"])
        >>> corpus.chunks(4, left=1, right=1, subsampling=2)["utt-4"]
        {'x': array([3., 4., 5., 6., 7., 7.]), 'y': array([4, 6])}
        """
        chunker = Chunker(
            Splitter(
                [*widths] if isinstance(widths, Iterable) else [widths],
                overlap=overlap,
                subsampling=subsampling,
            ),
            left=left,
            right=right,
            inputs=names_in(inputs),
            periods=dict(periods or {}),
            weights=weights,
            tolerance=tolerance,
            jitter=jitter,
            sequential=self._sequential,
        )
        return Derived(chunker, self, Traits(Varies.IDS))

    def cache(self, *, max_bytes: int | None = None) -> "Source":
        """Return the same source, with decoded records kept in memory that a machine's ranks and workers share.

        Only what is the same in every epoch is kept: of a source that is random, the steps before that. By default
        all caches together take a quarter of the machine's memory. Records that do not fit are decoded each time.
        """
        if max_bytes is not None and not max_bytes >= 0:
            raise ValueError(f"{max_bytes=} cannot be negative")
        return _cached(self, max_bytes)

    def _made_of(self) -> list["Source"]:
        """Return the sources that this one is made of."""
        return []

    def _remade_of(self, inputs: list["Source"]) -> "Source":
        """Return this source made of others, which are indexed and give the same records."""
        return self

    def _table(self, draw: EpochSeed) -> Table:
        """Return the source as it stands in one epoch."""
        return self._own_table

    def _in_sequence(self, draw: EpochSeed) -> Iterator[Table]:
        """Yield the records in order, as tables of bounded size. Every rank must get the same tables."""
        yield table_of(self, draw)

    def _first_table(self) -> Table:
        """Return the first of `_in_sequence`, without using up an input that can be read only once."""
        return table_of(self)

    @cached_property
    def _traits(self) -> Traits:
        return Traits(Varies.FUNCTIONS, code=(self,))

    @cached_property
    def _own_table(self) -> Table:
        return table_from(*self.index(), self.read)


def check_source(source: object) -> None:
    if not isinstance(source, Source):
        raise TypeError(f"expected a source, such as read_kaldi() returns; got {source!r:.60}")


def table_of(source: Source, draw: EpochSeed = EpochSeed()) -> Table:  # noqa: B008 - a tuple
    """Return `source` as it stands in one epoch. A sequential source is spooled, or refuses."""
    check_source(source)
    if not source._traits.varies or (draw.bounding and not plan_varies(source)):
        draw = EpochSeed()
    if (last := source._last_table) is None or last[0] != draw:
        table = source._table(draw)
        if last and table.ids is not last[1].ids and not source._traits.varies & _OTHER_IDS:
            table = replace(table, ids=last[1].ids)  # What has been worked out from them then stays valid.
        last = source._last_table = draw, table
    return last[1]


def bounding_table(source: Source) -> Table:
    """Return every record that any epoch can hold, at its longest. It is for checks, not for reading."""
    return table_of(source, EpochSeed(bounding=True))


def tables_of(source: Source, draw: EpochSeed) -> Iterator[Table]:
    """Yield all records of any source in order, as one table or, if it is sequential, as many."""
    return source._in_sequence(draw)


def traits_of(source: Source) -> Traits:
    return source._traits


def files_of(source: Source) -> Iterator[str]:
    """Yield the absolute path or URL of every file that `source` reads. Some may come twice, or not exist."""
    for path in source._traits.paths():
        yield from files_named(path) if source._traits.commands and " " in path else [path]
    yield from files_in(source._traits.code)


def runs_commands(source: Source) -> bool:
    """Tell whether some of the data comes from commands, so that it can change while `files_of` do not."""
    return source._traits.commands


def plan_varies(source: Source) -> bool:
    """Tell whether the ids, lengths or groups may differ between epochs."""
    return bool(source._traits.varies & Varies.PLAN)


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
    """A function of another source's table, or of each of its tables. `traits` are those that it adds.

    `check` sees all records of `base` go by: now, or in each pass if it is sequential.
    """

    def __init__(
        self,
        function: Callable[[Table, EpochSeed], Table],
        base: Source,
        traits: Traits,
        *,
        check: Callable[[Iterable[Table]], Iterator[Table]] | None = None,
    ) -> None:
        self._function, self._base, self._added, self._check = function, base, traits, check
        self._traits, self._leaves = base._traits | traits, base._leaves
        self._sequential, self._once = base._sequential, base._once
        if not self._sequential:
            if check:
                list(check([bounding_table(base)]))
            table_of(self)  # Mistakes show where they were made.

    def _made_of(self) -> list[Source]:
        return [self._base]

    def _remade_of(self, inputs: list[Source]) -> Source:
        return Derived(self._function, inputs[0], self._added)

    def _table(self, draw: EpochSeed) -> Table:
        return self._function(table_of(self._base, draw), draw)

    def _in_sequence(self, draw: EpochSeed) -> Iterator[Table]:
        if not self._sequential:
            yield table_of(self, draw)
            return
        tables = tables_of(self._base, draw)
        tables = self._check(tables) if self._check else tables
        for table in with_own_keys_in_turn(tables, draw) if self._added.varies else tables:
            if len(table):
                yield self._function(table, draw)

    def _first_table(self) -> Table:
        return self._function(self._base._first_table(), EpochSeed()) if self._sequential else table_of(self)


def _cached(source: Source, max_bytes: float | None) -> Source:
    """Return `source` with a cache after each of its largest inputs that is the same in every epoch."""
    found: dict[int, Steady] = {}
    waiting = [source]
    while waiting:
        varies = (each := waiting.pop())._traits.varies
        if id(each) in found:
            continue
        if varies in Varies.FUNCTIONS and (known := steady(table_of(each), has_functions=bool(varies))):
            found[id(each)] = known
        else:
            waiting += each._made_of()
    if not found:
        log.warning("nothing is cached, since reading a record of this source draws random numbers")
    cached = _rebuilt(source, dict(zip(found, caches(list(found.values()), max_bytes), strict=True)))
    return Derived(partial(_as_in_version_1, cached), cached, Traits()) if plan_varies(source) else cached


def _as_in_version_1(cached: Source, table: Table, draw: EpochSeed) -> Table:
    """A version 1 checkpoint counts steps in epoch 0, at which a cache then stood still."""
    return table_of(cached, draw._replace(epoch=0)) if draw.version_1 else table


def _rebuilt(source: Source, cache_after: Mapping[int, Cache]) -> Source:
    if id(source) not in cache_after:
        return source._remade_of([_rebuilt(each, cache_after) for each in source._made_of()])
    cached = Derived(cache_after[id(source)], source, Traits())
    cached._sequential = cached._once = False  # It has been spooled.
    return cached
