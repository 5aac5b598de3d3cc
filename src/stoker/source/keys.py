"""Random keys of records. They follow from the id, and from a salt wherever ids are equal."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from stoker.core.arrays import Hashes, Ints, runs
from stoker.core.seeds import EpochSeed, hashed
from stoker.source.index_arrays import repeats_in
from stoker.source.table import Table

_MOST_REMEMBERED = 1 << 23  # Ids of a sequential pass, at 8 bytes each.


def keys_of(table: Table, key: np.uint64, records: Ints | None = None) -> Hashes:
    """Return 64 random bits for each of these records, or of all."""
    ids, salts = table.ids, table.salts
    if records is not None:
        ids, salts = ids.take(records), None if salts is None else salts[records]
    return ids.hashes(key) if salts is None else ids.hashes(key) ^ salts


def with_own_keys(table: Table, draw: EpochSeed) -> Table:
    """Return the table with a key of its own for each record. The first with each id keeps the one it has."""
    if draw.shared_keys or not len(repeats_in(table.ids)):
        return table
    keys = keys_of(table, np.uint64(0))
    order = np.argsort(keys, kind="stable")
    bounds = runs(keys[order])
    earlier = np.empty(len(table), np.int64)
    earlier[order] = np.arange(len(table)) - np.repeat(bounds[:-1], np.diff(bounds))
    return _salted(table, earlier)


def with_own_keys_in_turn(tables: Iterable[Table], draw: EpochSeed) -> Iterator[Table]:
    """Do the same across the tables of one pass. Once too many ids have gone by, all count as repeats."""
    seen: list[Hashes] = []  # Each is sorted, and over twice as long as the next.
    count = 0
    for table in tables:
        first, count = count, count + len(table)
        if draw.shared_keys or not len(table):
            yield table
            continue
        keys, again = keys_of(table, np.uint64(0)), np.full(len(table), first > _MOST_REMEMBERED)
        if first <= _MOST_REMEMBERED:
            for known in seen:
                again |= known.take(np.searchsorted(known, keys), mode="clip") == keys
            while seen and len(seen[-1]) <= 2 * len(keys):
                keys = np.concatenate([seen.pop(), keys])
            seen.append(np.sort(keys))
        yield _salted(table, again * np.arange(first, count))


def _salted(table: Table, numbers: Ints) -> Table:
    """Return the table with new keys for the records whose number is not 0."""
    if not numbers.any():
        return table
    old = np.zeros(len(table), np.uint64) if table.salts is None else table.salts
    # The old salt goes in, or a repeat of repeats could get the key that one of them has from before.
    new = hashed(EpochSeed().key("repeat", table.steps, len(table)), numbers ^ old.view(np.int64))
    return replace(table, salts=np.where(numbers > 0, new, old))
