"""Choosing records: `source.filter` and `source.split`."""

import io
import logging
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, first_true, offsets_of
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.io.derived import PORTION, first_flagged, flagged, remembered
from stoker.io.lines import decode_text
from stoker.source.combined import Chained
from stoker.source.fields import labels_of, lacks, python_values
from stoker.source.lengths import keeps_lengths, with_checked_lengths
from stoker.source.portions import portions_of
from stoker.source.table import Table
from stoker.source.traits import Varies

log = logging.getLogger("stoker")

MOST_LOST = 0.1  # The share of ids that may match nothing, with only a warning.
_MOST_SPEEDS = 256  # The lengths of a record at which `where` is tried before training.


@dataclass(frozen=True)
class Limits:
    """The least and the most frames, or seconds, of a record. `None` means no limit."""

    unit: str
    least: float | None
    most: float | None

    def __post_init__(self) -> None:
        for name, value in (("min", self.least), ("max", self.most)):
            if value is not None and (not isinstance(value, numbers.Real) or np.isnan(float(value))):
                raise ValueError(f"{name}_{self.unit} must be a number; got {value!r}")
        if self.least is not None and self.most is not None and self.least > self.most:
            raise ValueError(f"min_{self.unit}={self.least} is above max_{self.unit}={self.most}")

    def __bool__(self) -> bool:
        return (self.least, self.most) != (None, None)


def id_list(ids: Iterable[str]) -> Strings:
    """Return the distinct ids in a collection, or on the lines of an open file."""
    if isinstance(ids, str | bytes):
        raise TypeError("ids must be a collection of ids, not one string")
    if isinstance(ids, io.TextIOBase):
        text = decode_text(ids.read().encode(errors="surrogateescape"), None)
        ids = filter(None, map(str.strip, text.split("\n")))
    return (ids if isinstance(ids, Strings) else Strings.of(map(str, ids))).unique()[0]


class _Choice(ABC):
    """Turns a table into some of its records. While its ids stay the same object, so do those chosen."""

    reason: str | None = None  # Why the others count as left out, if they do.
    varies = Varies.NOTHING
    _last: tuple[Strings, Ints] | None = None

    @abstractmethod
    def _kept(self, table: Table) -> Array:
        """Tell for each record whether it stays."""

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        if (last := self._last) is None or last[0] is not table.ids or self.varies:
            last = self._last = table.ids, flagged(self._kept(table))
        return table if len(last[1]) == len(table) else table.take(last[1], self.reason)


class Filter(_Choice):
    """Turns a table into the records that pass. `Source.filter` explains the options; `tables` are its input."""

    reason = "filtered"
    _keeps_lengths: bool | None = None  # Whether the functions before it seem to. The first table tells.

    def __init__(
        self,
        ids: Strings | None,
        limits: Iterable[Limits],
        *,
        by: str | None,
        where: Callable[[dict[str, Any]], object] | None,
        base: Varies,
        tables: Callable[[EpochSeed], Table],
    ) -> None:
        if ids is not None and Varies.IDS in base:
            raise ValueError(
                "the ids of chunks change from epoch to epoch, so a list cannot select them. Filter the records "
                "before cutting them."
            )
        if where is not None and not callable(where):
            raise TypeError(f"where must be a function of a record's fields, but is {where!r:.60}")
        self.ids, self.limits, self.by, self.where = ids, [*filter(None, limits)], by, where
        self.random_lengths, self.tables = Varies.LENGTHS in base, tables
        moves = base & (Varies.LENGTHS | Varies.IDS) and (self.limits or where)
        self.varies = Varies.RECORDS if moves else Varies.NOTHING

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        if self.limits and self._keeps_lengths is None and len(table):
            self._keeps_lengths = keeps_lengths(table, self.by)
        table = self._checked(table)
        if draw.bounding and self.random_lengths and self.varies:
            return self._bounding(table, draw)
        return super().__call__(table, draw)

    def _checked(self, table: Table) -> Table:
        return with_checked_lengths(table, self.by) if self._keeps_lengths else table

    def _kept(self, table: Table) -> Array:
        keep = lazy.constant(True, len(table))
        for limits in self.limits:
            name, lengths = table.frames(self.by)
            keep = lazy.rowwise(_within, keep, lengths, _units(table, name, limits), limits=limits)
        bad = table.are_bad()
        # The lengths of bad records are unknown, and they must not vanish unseen.
        keep = lazy.rowwise(np.logical_or, keep, bad)
        if self.ids is not None:
            keep = lazy.rowwise(np.greater, keep, lazy.rowwise(lacks, table.ids, known=self.ids))
        if self.where:  # Nothing shows what a function depends on, so every process asks it.
            asked, keep = lazy.rowwise(np.greater, keep, bad), np.array(keep)
            for start in range(0, len(table), PORTION):
                records = np.flatnonzero(asked[start : start + PORTION]) + start
                keep[records] = [bool(self.where(fields)) for fields in _fields(table, records, self.by)]
        return keep

    def _bounding(self, table: Table, draw: EpochSeed) -> Table:
        """Return the records that pass at any length that they can have, none longer than when it does."""
        try:
            name = table.frames(self.by)[0]
        except ValueError:  # Then `where` sees none.
            return super().__call__(table, draw)
        longest, last = lazy.constant(np.int64(-1), len(table)), None
        for rank in range(_MOST_SPEEDS if self.where else 1):
            other = self._checked(self.tables(draw._replace(epoch=rank)))
            own = other.counted(name)[1]
            if len(other) != len(table):
                break
            if last is not None and first_flagged(lazy.rowwise(np.not_equal, own, last)) is None:
                break
            last = own
            for limits in self.limits:
                own = lazy.rowwise(_at_most, own, _units(other, name, limits), most=limits.most)
            longest = lazy.rowwise(_longer_if, self._kept(_with_lengths(other, name, own)), own, longest)
        passing = flagged(lazy.rowwise(np.greater_equal, longest, lazy.constant(0, len(table))))
        lengths = lazy.rowwise(np.minimum, table.counted(name)[1], longest)
        return _with_lengths(table, name, lengths).take(passing, self.reason)


def _within(keep: Array, lengths: Ints, units: Array, *, limits: Limits) -> Array:
    sizes = lengths / units
    if limits.least is not None:
        keep = keep & (sizes >= limits.least)
    return keep if limits.most is None else keep & (sizes <= limits.most)


def _at_most(lengths: Ints, units: Array, *, most: float | None) -> Ints:
    return lengths if most is None else np.minimum(lengths, most * units).astype(np.int64)


def _longer_if(passes: Array, lengths: Ints, longest: Ints) -> Ints:
    return np.where(passes, np.maximum(lengths, longest), longest)


def _with_lengths(table: Table, name: str, lengths: Ints) -> Table:
    column = Chained([table.columns[name]], [len(table)])  # A `Taken` would be seen through by the next.
    column.lengths = lengths
    return replace(table, columns={**table.columns, name: column})


def _units(table: Table, name: str, limits: Limits) -> Array:
    """Return how many frames of each record make a unit of the limits."""
    rates = lazy.constant(1, len(table)) if limits.unit == "frames" else table.rates(name)
    if rates is None:
        raise ValueError(f"the frame rate of {name!r} is not known, so give its limits in frames")
    return rates


class _Metadata(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"where= sees only what is known without decoding or calling your functions: {list(self)}, but not "
            f"{name!r}. Filter before map and transform."
        )


def _fields(table: Table, records: Ints, by: str | None) -> Iterator[dict[str, Any]]:
    """Yield what is known of each record without decoding it."""
    light = [name for name, column in table.columns.items() if column.light and not column.stream.timed]
    known: dict[str, Array] = {}
    with suppress(ValueError) if by is None else nullcontext():  # Not every source has frames to count.
        name, known["length"] = table.frames(by)
        if (rates := table.rates(name)) is not None:
            known["seconds"] = lazy.rowwise(np.divide, known["length"], rates)
    for portion in portions_of(table.select(light), records):
        values = {name: array[portion.records].tolist() for name, array in known.items()}
        values |= {name: python_values(portion, name) for name in light} | {"id": list(portion.ids)}
        for row in zip(*values.values(), strict=True):
            yield _Metadata(zip(values, row, strict=True))


def check_listed(ids: Strings, tables: Iterable[Table]) -> Iterator[Table]:
    """Yield the tables. After the last, warn of the ids that none has had, or raise if they are many."""
    unused, examples = np.ones(len(ids), bool), None
    for table in tables:
        unused &= remembered(_unused, ids, table.ids)
        examples = examples or list(table.ids[:3])
        yield table
    if len(lost := np.flatnonzero(unused)):
        message = (
            f"{len(lost):,} of the {len(ids):,} ids given to filter match no record, such as "
            f"{ids.take(lost[:3])}; the source has ids such as {examples}."
        )
        if len(lost) > MOST_LOST * len(ids):
            raise StokerError(f"{message} Check that they are spelt alike, or pass missing='drop'.")
        log.warning("%s", message)


def _unused(listed: Strings, ids: Strings) -> Array:
    unused = np.ones(len(listed) + 1, bool)
    unused[listed.find(ids)] = False  # -1 leads to the spare one.
    return unused[:-1]


def split_groups(table: Table, share: float, by: str | None, seed: int) -> Strings:
    """Return the values of stream `by`, or the ids, whose records come nearest to this share of all."""
    return remembered(_draw_side, table.ids if by is None else labels_of(table, by), share, by, seed)


def _draw_side(labels: Strings, share: float, by: str | None, seed: int) -> Strings:
    groups, which = labels.unique()
    if len(groups) < 2:
        raise StokerError(f"a split needs two or more different values of {by or 'id'!r}, but has {groups}")
    # By a hash of its name, a group stays on its side while the corpus grows or is reordered.
    order = np.argsort(groups.hashes(EpochSeed(seed).key("split")), kind="stable")
    sizes, wanted = np.bincount(which)[order], share * len(labels)
    count = int(np.searchsorted(offsets_of(sizes), wanted, "right")) - 1
    chosen = np.arange(len(groups)) < count
    lacking = wanted - sizes[:count].sum()
    while (group := first_true(~chosen & (sizes < 2 * lacking))) is not None:
        chosen[group], lacking = True, lacking - sizes[group]
    if chosen.all() or not chosen.any():  # Neither side may be empty.
        chosen[sizes.argmin()] ^= True
    return groups.take(order[chosen]).compact()


class Side(_Choice):
    """Turns a table into the records whose id, or value of `by`, is among `groups`, or into the others."""

    def __init__(self, groups: Strings, by: str | None, *, inside: bool) -> None:
        self.groups, self.by, self.inside = groups, by, inside

    def _kept(self, table: Table) -> Array:
        labels = table.ids if self.by is None else labels_of(table, self.by)
        outside = lazy.rowwise(lacks, labels, known=self.groups)
        return lazy.rowwise(np.logical_not, outside) if self.inside else outside
