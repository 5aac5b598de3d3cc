"""`join` and `concat`."""

import copy
import itertools
import logging
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, first_true
from stoker.core.checks import check_choice
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.io.derived import flagged, remembered
from stoker.source.alignment import names_in
from stoker.source.base import Source, bounding_table, check_source, table_of, tables_of
from stoker.source.column import Column, ones
from stoker.source.combined import Broadcast
from stoker.source.filtering import MOST_LOST
from stoker.source.keys import repeats_in
from stoker.source.table import PER_RECORD, Table, chain, check_class_names, no_corpus
from stoker.source.traits import Varies

log = logging.getLogger("stoker")


def join(
    *sources: Source,
    missing: Literal["raise", "drop"] = "raise",
    broadcast: str | Iterable[str] = (),
    **named: Source,
) -> Source:
    """Return the streams of several sources side by side, matched by id, in the order of the first.

    A keyword names the stream of a source that has one. Records that lack a partner are left out, with a
    warning; losing over 10% of the first source is an error unless `missing="drop"`. The streams in
    `broadcast` hold one vector per record, which is repeated for each frame.

    >>> from stoker import from_arrays
    >>> words = from_arrays(data=["yes", "no"], ids=["a", "b"])
    >>> join(label=from_arrays(data=[0, 1], ids=["b", "a"]), word=words)["a"]
    {'label': array(1), 'word': 'yes'}
    """
    check_choice("missing", missing, ("raise", "drop"))
    with_names = [*((None, source) for source in sources), *named.items()]
    return Joined(with_names, drop=missing == "drop", broadcast=names_in(broadcast))


def concat(*sources: Source | Sequence[Source]) -> Source:
    """Return the records of several sources with the same streams, one source after another."""
    return _Concatenated(
        [source for item in sources for source in (item if isinstance(item, Sequence) else [item])]
    )


class Composed(Source):
    """A source made of several, each of which gets random numbers of its own."""

    def __init__(self, inputs: Sequence[Source]) -> None:
        if not inputs:
            raise ValueError("expected at least one source")
        for each in inputs:
            check_source(each)
        self._inputs = list(inputs)
        self._traits = reduce(operator.or_, (each._traits for each in inputs))
        *self._firsts, self._leaves = itertools.accumulate((each._leaves for each in inputs), initial=0)

    def _made_of(self) -> list[Source]:
        return self._inputs

    def _remade_of(self, inputs: list[Source]) -> Source:
        twin = copy.copy(self)
        twin._inputs, twin._last_table = inputs, None
        twin._sequential = twin._once = False
        return twin

    def _draws(self, draw: EpochSeed) -> Iterator[tuple[Source, EpochSeed]]:
        for each, first in zip(self._inputs, self._firsts, strict=True):
            yield each, draw.branch("part", first) if first else draw


class _Concatenated(Composed):
    def __init__(self, inputs: Sequence[Source]) -> None:
        super().__init__(inputs)
        self._sequential = any(each._sequential for each in inputs)
        self._once = any(each._once for each in inputs)
        check_class_names({f"source {i + 1}": table_of(s) for i, s in enumerate(inputs) if not s._sequential})
        if not self._sequential:
            table_of(self)

    def _table(self, draw: EpochSeed) -> Table:
        tables = [table_of(*each) for each in self._draws(draw)]
        before = Counter[int]()
        for i, source in enumerate(self._inputs):
            if (repeat := before[id(source)]) and tables[i].copies is None:
                tables[i] = replace(tables[i], copies=lazy.constant(repeat, len(tables[i])))
            before[id(source)] += 1
        return chain(tables)

    def _in_sequence(self, draw: EpochSeed) -> Iterator[Table]:
        if not self._sequential:
            yield table_of(self, draw)
            return
        for each in self._draws(draw):
            yield from map(self._completed, tables_of(*each))

    def _first_table(self) -> Table:
        return self._completed(self._inputs[0]._first_table())

    def _completed(self, table: Table) -> Table:
        """Return the table with corpora and weights if any input has them, so that every batch does."""
        if table.corpus is not None or not self._traits.mixed:
            return table
        return replace(table, corpus=no_corpus(len(table)), weights=np.ones(len(table), np.float32))


class Joined(Composed):
    """See `join`. With `first_wins`, an id that a partner has twice means its first record, as in CNTK."""

    def __init__(
        self,
        inputs: Sequence[tuple[str | None, Source]],
        *,
        drop: bool,
        broadcast: Sequence[str],
        first_wins: bool = False,
    ) -> None:
        super().__init__([source for _, source in inputs])
        self._names = [name for name, _ in inputs]
        self._drop, self._broadcast, self._first_wins = drop, broadcast, first_wins
        self._matched: tuple[list[Strings], list[Ints | None]] | None = None
        self._check_partners()
        bounding_table(self)  # Every record that can come is checked now, and never again.
        table_of(self)

    def _check_partners(self) -> None:
        first, *partners = (each._traits.varies for each in self._inputs)
        if partners and any(Varies.IDS in varies for varies in (first, *partners)):
            raise ValueError(
                "the ids of chunks change from epoch to epoch. Join the sources before cutting them."
            )
        if not self._drop and any(Varies.RECORDS in varies for varies in partners):
            raise ValueError(
                "a source whose records change from epoch to epoch, such as a mix with quotas, must come first "
                "in a join: as a partner, it would lack other records each time."
            )

    def _table(self, draw: EpochSeed) -> Table:
        tables = [
            _renamed(table_of(*each), name) for each, name in zip(self._draws(draw), self._names, strict=True)
        ]
        counts = Counter(name for table in tables for name in table.columns)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(
                f"several sources have a stream {repeated[0]!r}; name them, as in join(feats=a, labels=b)"
            )
        ids = [table.ids for table in tables]
        if self._matched is None or any(a is not b for a, b in zip(ids, self._matched[0], strict=True)):
            self._matched = ids, self._match(tables, check=self._matched is None)
        tables = [
            table if records is None else table.take(records, None if i else "no partner")
            for i, (table, records) in enumerate(zip(tables, self._matched[1], strict=True))
        ]
        joined = replace(
            tables[0],
            columns={name: column for table in tables for name, column in table.columns.items()},
            **{name: _first_given(tables, name) for name in PER_RECORD},
            faults={record: error for table in reversed(tables) for record, error in table.faults.items()},
            cut=any(table.cut for table in tables),
            steps=max(table.steps for table in tables),
        )
        spread = {name: self._over_frames(joined, name) for name in self._broadcast}
        return replace(joined, columns={**joined.columns, **spread})

    def _match(self, tables: Sequence[Table], *, check: bool) -> list[Ints | None]:
        """Return the records to take from each table, or `None` for all as they are."""
        first, *partners = tables
        if all(_same_ids(first.ids, table.ids) for table in partners):
            return [None] * len(tables)
        found = [remembered(Strings.find, table.ids, first.ids) for table in partners]
        kept = flagged(lazy.rowwise(_all_found, *found))
        if check:
            self._check_match(tables, found, len(kept))
        if len(kept) == len(first):
            return [None, *found]
        return [kept, *(lazy.taken(positions, kept) for positions in found)]

    def _check_match(self, tables: Sequence[Table], found: Sequence[Ints], kept: int) -> None:
        first, labels, reports = tables[0], [", ".join(map(repr, table.columns)) for table in tables], []
        for table, label, positions in zip(tables[1:], labels[1:], found, strict=True):
            if not self._first_wins:
                _check_unambiguous(first, table, positions, labels[0], label)
            if len(lost := flagged(lazy.rowwise(np.signbit, positions))):
                others = table.ids.take(remembered(_some_unused, positions, len(table))) or table.ids[:3]
                reports.append(
                    f"{label} lacks {len(lost):,}, such as {first.ids.take(lost[:3])}, and has {others}"
                )
        if count := len(first) - kept:
            message = f"{count:,} of the {len(first):,} records of {labels[0]} have no partner: {'; '.join(reports)}."
            if not kept or (count > MOST_LOST * len(first) and not self._drop):
                advice = " or pass missing='drop'" if kept else ""
                raise StokerError(f"{message} Check that the ids are spelt alike{advice}.")
            log.warning("%s They are left out.", message)

    def _over_frames(self, table: Table, name: str) -> Column:
        column = table.column(name)
        others = {key: value for key, value in table.columns.items() if key not in self._broadcast}
        if (
            not column.stream.is_array
            or column.lengths is None
            or not any(c.stream.timed for c in others.values())
        ):
            raise ValueError(
                f"broadcast needs {name!r} to hold arrays, and another stream to have a time axis"
            )
        wrong = table.readable(flagged(lazy.rowwise(np.not_equal, column.lengths, ones(len(table)))))
        if len(wrong):
            raise StokerError(
                f"record {table.ids[wrong[0]]!r} has {column.lengths[wrong[0]]} frames of {name!r}, "
                "but broadcast needs exactly one vector per record."
            )
        by, lengths = replace(table, columns=others).counted()
        return Broadcast(column, lengths, others[by].stream.rate)


def _first_given(tables: Sequence[Table], field: str) -> Any:
    return next((value for table in tables if (value := getattr(table, field)) is not None), None)


def _all_found(*positions: Ints) -> Array:
    found: Array = np.min(positions, axis=0) >= 0
    return found


def _some_unused(positions: Ints, count: int) -> Ints:
    unused = np.ones(count + 1, bool)
    unused[positions] = unused[-1] = False  # That is where -1 leads.
    return np.flatnonzero(unused)[:3]


def _same_ids(ids: Strings, others: Strings) -> bool:
    """Tell whether the records of two tables are partners as they stand."""
    return (
        len(ids) == len(others)
        and bool(remembered(_are_equal, ids, others)[0])
        and not len(repeats_in(others))
    )


def _are_equal(ids: Strings, others: Strings) -> Array:
    (data, offsets), (other_data, other_offsets) = ids.pack(), others.pack()
    return np.array([np.array_equal(offsets, other_offsets) and np.array_equal(data, other_data)])


def _check_unambiguous(first: Table, partner: Table, positions: Ints, label: str, partner_label: str) -> None:
    repeats = partner.ids.take(repeats_in(partner.ids))
    if len(repeats) and (i := first_true(remembered(Strings.find, first.ids, repeats) >= 0)) is not None:
        raise StokerError(
            f"{partner_label} has the id {repeats[i]!r} more than once, so it is unclear which record is the "
            "partner. Remove one of them."
        )
    again = repeats_in(first.ids)
    if (i := first_true(positions[again] >= 0)) is not None:
        raise StokerError(
            f"{label} has the id {first.ids[again[i]]!r} more than once, and all of them would get the same record of "
            f"{partner_label}. Join each source to its own partner before concat or mix, or make the ids differ."
        )


def _renamed(table: Table, name: str | None) -> Table:
    if name is None:
        return table
    if len(table.columns) != 1:
        raise ValueError(
            f"{name}= names one stream, but this source has {list(table.columns)}; pass it without a name"
        )
    return replace(table, columns={name: next(iter(table.columns.values()))})
