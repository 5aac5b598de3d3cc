"""Random keys of records. They follow from the id, and from a salt wherever ids are equal."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Hashes, Ints, runs
from stoker.core.seeds import EpochSeed, hashed
from stoker.core.strings import Strings
from stoker.io.derived import remembered, summary
from stoker.source.table import Table

_MOST_REMEMBERED = 1 << 23  # Ids of a sequential pass, at 8 bytes each.


def keys_of(table: Table, key: np.uint64, records: Ints | None = None) -> Hashes:
    """Return 64 random bits for each of these records, or of all."""
    ids, salts = table.ids, table.salts
    if records is not None:
        return _keys(ids.take(records), None if salts is None else salts[records], key=key)
    return lazy.rowwise(_keys, ids, salts, key=key)


def _keys(ids: Strings, salts: Hashes | None, *, key: np.uint64) -> Hashes:
    return ids.hashes(key) if salts is None else ids.hashes(key) ^ salts


def repeats_in(ids: Strings) -> Ints:
    return remembered(Strings.repeats, ids)


def with_own_keys(table: Table, draw: EpochSeed) -> Table:
    """Return the table with a key of its own for each record. The first with each id keeps the one it has."""
    if draw.version_1 or table.own_keys:
        return table
    if len(repeats_in(table.ids)):
        table = _salted(table, remembered(_times_before, keys_of(table, np.uint64(0))))
    return replace(table, own_keys=True)


def _times_before(keys: Hashes) -> Ints:
    order = np.argsort(keys := np.asarray(keys), kind="stable")
    bounds = runs(keys[order])
    earlier = np.empty(len(keys), np.int64)
    earlier[order] = np.arange(len(keys)) - np.repeat(bounds[:-1], np.diff(bounds))
    return earlier


def with_own_keys_in_turn(tables: Iterable[Table], draw: EpochSeed) -> Iterator[Table]:
    """Do the same across the tables of one pass. Once too many ids have gone by, all count as repeats."""
    seen: list[Hashes] = []  # Each is sorted, and over twice as long as the next.
    count = 0
    for table in tables:
        first, count = count, count + len(table)
        if draw.version_1 or not len(table):
            yield table
            continue
        keys, again = np.asarray(keys_of(table, np.uint64(0))), np.full(len(table), first > _MOST_REMEMBERED)
        if first <= _MOST_REMEMBERED:
            for known in seen:
                again |= known.take(np.searchsorted(known, keys), mode="clip") == keys
            while seen and len(seen[-1]) <= 2 * len(keys):
                keys = np.concatenate([seen.pop(), keys])
            seen.append(np.sort(keys))
        yield _salted(table, again * np.arange(first, count))


def _salted(table: Table, numbers: Ints) -> Table:
    """Return the table with new keys for the records whose number is not 0."""
    if not summary(numbers).most:
        return table
    old = lazy.constant(np.uint64(0), len(table)) if table.salts is None else table.salts
    key = EpochSeed().key("repeat", table.steps, len(table))
    return replace(table, salts=lazy.rowwise(_new_salts, old, numbers, key=key))


def _new_salts(old: Hashes, numbers: Ints, *, key: np.uint64) -> Hashes:
    # The old salt goes in, or a repeat of repeats could get the key that one of them has from before.
    return np.where(numbers > 0, hashed(key, numbers ^ old.view(np.int64)), old)
