"""Which records of a corpus have their turn in an epoch that takes only some.

Turns come in rounds. A round is a random order of all records, and each epoch takes the next so many. So no
record is ever two turns ahead of another. The order is stratified: the records are sorted into as many strata
as an epoch takes, and it gets about one of each. So every epoch has nearly the same lengths and shares.
"""

from collections.abc import Iterator

import numpy as np

from stoker.core.arrays import Ints, runs, spread
from stoker.core.seeds import EpochSeed
from stoker.plan.order import permutation, shuffle_within, stable_order
from stoker.source.places import heaviest
from stoker.source.table import Table

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the circle evenly.
_RUN_RECORDS = 64  # At most,
_RUNS_PER_EPOCH = 16  # and at least.


def round_of(table: Table, count: int, draw: EpochSeed) -> Ints:
    """Return the readable records in the order of round `draw.epoch`, of which an epoch takes `count`."""
    records = table.readable()
    order = _in_runs(table, records, count, draw) if draw.in_runs else _singly(table, records, count, draw)
    if table.turns is not None and table.corpus is not None:
        # The table is itself a sample. Its corpora keep their places, but whoever is a turn behind goes first.
        corpora = table.corpus.unique()[1][order]
        order[stable_order(corpora)] = order[np.lexsort((table.turns[order], corpora))]
    return order


def _singly(table: Table, records: Ints, count: int, draw: EpochSeed) -> Ints:
    records = records[permutation(len(records), draw.key("ties"))]
    if any(column.lengths is not None for column in table.columns.values()):
        records = records[stable_order(table.counted()[1][records])]
    if table.corpus is not None:
        records = records[stable_order(table.corpus.unique()[1][records])]
    return _stratified(records, count, draw)


def _in_runs(table: Table, records: Ints, count: int, draw: EpochSeed) -> Ints:
    """Return runs of neighbours, which are cheap to fetch together. Each epoch's are from all over the corpus."""
    if places := heaviest(filter(None, (column.places() for column in table.columns.values()))):
        records = records[places.take(records).on_disk()]
    size = min(max(count // _RUNS_PER_EPOCH, 1), _RUN_RECORDS)
    bounds = runs((np.arange(len(records)) + int(draw.key("phase")) % size) // size)
    order = _stratified(np.arange(len(bounds) - 1), count // size, draw)
    return records[spread(bounds[order], np.diff(bounds)[order])]


def _stratified(items: Ints, strata: int, draw: EpochSeed) -> Ints:
    """Return the items in a random order in which any `strata` in a row are spread evenly over the old one."""
    strata = max(min(strata, len(items)), 1)
    bounds = np.arange(strata + 1) * len(items) // strata
    sizes = np.diff(bounds)
    # The members of a stratum come at even distances. Its phase is the same in every round, so that the end of
    # one round and the start of the next make a balanced epoch too.
    phases = (np.arange(strata) * _GOLDEN + int(EpochSeed(draw.seed).key("phase")) / 2**64) % 1
    times = (np.arange(len(items)) + np.repeat(phases - bounds[:-1], sizes)) / np.repeat(sizes, sizes)
    return shuffle_within(items, bounds, draw.key("turns"))[stable_order((times * 2**31).astype(np.int64))]


def spans(size: int, count: int, epoch: int) -> Iterator[tuple[int, slice]]:
    """Yield the rounds of `size` records that an epoch of `count` draws on, and its part of each.

    >>> list(spans(5, 3, epoch=1))
    [(0, slice(3, 5, None)), (1, slice(0, 1, None))]
    """
    start, stop = epoch * count, (epoch + 1) * count
    for number in range(start // size, (stop - 1) // size + 1):
        yield number, slice(max(start - number * size, 0), min(stop - number * size, size))


class Turns:
    """The turns of records that are the same in every epoch. No epoch gets one twice."""

    def __init__(self, table: Table, count: int) -> None:
        self._table, self._size = table, len(table) - len(table.faults)
        # Where most records come, it is the others that take turns: to be left out.
        self._left_out = 2 * count > self._size
        self._count = self._size - count if self._left_out else count
        self._rounds: dict[EpochSeed, Ints] = {}

    def records(self, draw: EpochSeed) -> Ints:
        """Return the records of an epoch, in their own order."""
        wanted = spans(self._size, self._count, draw.epoch) if self._count else ()
        turns = [self._round(draw._replace(epoch=number))[span] for number, span in wanted]
        chosen = np.sort(np.concatenate([np.zeros(0, np.int64), *turns]))
        if self._left_out:
            return self._table.readable(np.delete(np.arange(len(self._table)), chosen))
        return chosen

    def before(self, draw: EpochSeed) -> Ints:
        """Return how many turns each record has had in earlier epochs."""
        number, begun = divmod(draw.epoch * self._count, self._size)
        counts = np.full(len(self._table), number)
        if begun:
            counts[self._round(draw._replace(epoch=number))[:begun]] += 1
        return draw.epoch - counts if self._left_out else counts

    def _round(self, draw: EpochSeed) -> Ints:
        """Return a round whose first epoch has none of the records that it got from the round before."""
        order = self._drawn(draw)
        if not (shared := draw.epoch * self._size % self._count):
            return order
        # Only the first `count` move, and the end of a round never does: so the one before need not be mended.
        taken = self._drawn(draw._replace(epoch=draw.epoch - 1))[-shared:]
        start = order[: self._count]
        return np.concatenate([start[np.argsort(np.isin(start, taken), kind="stable")], order[self._count :]])

    def _drawn(self, draw: EpochSeed) -> Ints:
        if (order := self._rounds.get(draw)) is None:
            order = round_of(self._table, self._count, draw)
            self._rounds = dict([*self._rounds.items(), (draw, order)][-3:])
        return order
