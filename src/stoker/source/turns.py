"""Which records of a corpus have their turn in an epoch that takes only some.

Turns come in rounds. A round is a random order of all records, and each epoch takes the next so many. So no
record is ever two turns ahead of another. The order is stratified: the records are sorted into as many strata
as an epoch takes, and it gets about one of each. So every epoch has nearly the same lengths and shares.

Records go by their place in the `line` of their table, and runs of neighbours there may take turns together.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Hashes, Ints, offsets_of, stable_order
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.io.derived import changes
from stoker.plan.blocks import MOST_SHUFFLED
from stoker.plan.order import permutation, shuffle_within
from stoker.source.places import heaviest
from stoker.source.runs import Runs
from stoker.source.table import Table

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the circle evenly.
_RUN_RECORDS, _RUNS_PER_EPOCH = 64, 16  # At most and at least, where runs are cheaper to fetch.
# At most in a round, and at least in an epoch, where runs are only cheaper to draw.
_MOST_RUNS, _RUNS_TO_MIX_WELL = 1 << 18, 1 << 10


class Quota(NamedTuple):
    """The records that a corpus gives to an epoch, and those that all corpora of its mix have."""

    records: int
    mix_size: int

    def run(self, size: int) -> int:
        """Return how many neighbours in a line of `size` take turns together, if drawing each would take too long."""
        if self.mix_size <= MOST_SHUFFLED:
            return 0
        return max(min(self.mix_size // _MOST_RUNS, self.records // _RUNS_TO_MIX_WELL), size // _MOST_RUNS)


def line(table: Table, quota: Quota, draw: EpochSeed) -> Ints | None:
    """Return the readable records and then the others, unless that is their own order."""
    records = lazy.all_but(len(table), list(table.faults))
    order = None
    if draw.in_runs and draw.shuffle_shards:
        good = table.take(records) if table.faults else table
        places = heaviest(filter(None, (column.places() for column in good.columns.values())))
        if places and not places.count_shards(good.copies):
            order = places.on_disk()
    few_runs = quota.run(len(records)) > quota.records // _RUNS_TO_MIX_WELL
    if few_runs and not draw.in_runs and table.turns is None:
        order = _scattered(len(records))  # Each run must then be from all over the corpus.
    if not table.faults:
        return order
    return lazy.chained(
        [records if order is None else lazy.taken(records, order), np.array(sorted(table.faults))]
    )


def _scattered(size: int) -> Ints:
    stride = next(n for n in itertools.count(int(size * _GOLDEN)) if math.gcd(n, size) == 1)
    multiples = lazy.rowwise(np.multiply, lazy.all_but(size), lazy.constant(stride, size))
    scattered: Ints = lazy.rowwise(np.remainder, multiples, lazy.constant(size, size))
    return scattered


def round_of(table: Table, count: int, quota: Quota, draw: EpochSeed) -> Runs:
    """Return the readable records in the order of round `draw.epoch`, of which an epoch takes `count`."""
    size, records = len(table) - len(table.faults), line(table, quota, draw)
    if records is not None:
        table = table.take(lazy.taken(records, lazy.all_but(size)))
    run = quota.run(size)
    if draw.in_runs:
        run = max(min(count // _RUNS_PER_EPOCH, _RUN_RECORDS), run, 1)
    order = _in_runs(size, run, count, draw) if run and size else _singly(table, count, draw)
    if table.turns is None or table.corpus is None or not size:
        return order
    return _behind_first(order, table.corpus, table.turns)


def _singly(table: Table, count: int, draw: EpochSeed) -> Runs:
    records = permutation(len(table), draw.key("ties"))
    if any(column.lengths is not None for column in table.columns.values()):
        records = records[stable_order(table.counted()[1][records])]
    if table.corpus is not None:
        records = records[stable_order(table.corpus.unique()[1][records])]
    return Runs(_stratified(records, count, draw), np.ones_like(records))


def _in_runs(size: int, run: int, count: int, draw: EpochSeed) -> Runs:
    """Return runs of `run` neighbours. Each epoch's are from all over the corpus."""
    bounds = np.arange(-(int(draw.key("phase")) % run), size + run, run).clip(0, size)
    return Runs.between(bounds).take(_stratified(np.arange(len(bounds) - 1), count // run, draw))


def _behind_first(order: Runs, corpus: Strings, turns: Ints) -> Runs:
    """For a table that is itself a sample: its corpora keep their places, but who is a turn behind goes first."""
    order = order.split(changes(lazy.rowwise(_kinds, corpus, turns)))[0]
    corpora = corpus.take(order.starts).unique()[1]
    places, waiting = stable_order(corpora), order.take(np.lexsort((turns[order.starts], corpora)))
    # Both go corpus by corpus. Laid side by side, the waiting runs are cut where the places end.
    firsts, edges = offsets_of(waiting.counts), offsets_of(order.counts[places])
    pieces, old = Runs.between(firsts).split(edges)
    moved = stable_order(places[np.searchsorted(edges, pieces.starts, "right") - 1])
    return Runs(pieces.starts + (waiting.starts - firsts[:-1])[old], pieces.counts).take(moved)


def _kinds(corpus: Strings, turns: Ints) -> Hashes:
    return corpus.hashes(np.uint64(0)) ^ turns.view(np.uint64)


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

    def __init__(self, table: Table, quota: Quota) -> None:
        self._table, self._size, self._quota = table, len(table) - len(table.faults), quota
        count = quota.records % self._size
        # Where most records come, it is the others that take turns: to be left out.
        self._left_out = 2 * count > self._size
        self._count = self._size - count if self._left_out else count
        self._rounds: dict[EpochSeed, Runs] = {}

    def records(self, draw: EpochSeed) -> Runs:
        """Return the records of an epoch, in order."""
        wanted = spans(self._size, self._count, draw.epoch) if self._count else ()
        turns = Runs.concat(self._round(draw._replace(epoch=number)).cut(span) for number, span in wanted)
        return turns.sorted().others(self._size) if self._left_out else turns.sorted()

    def before(self, records: Runs, draw: EpochSeed) -> tuple[Runs, Ints, Ints]:
        """Return what `Runs.split` does, and how many turns the records of each new run have had in earlier epochs."""
        number, begun = divmod(draw.epoch * self._count, self._size)
        ahead = self._round(draw._replace(epoch=number)).cut(slice(begun)) if begun else Runs.concat([])
        records, old, is_ahead = records.among(ahead)
        return records, old, draw.epoch - number - is_ahead if self._left_out else number + is_ahead

    def _round(self, draw: EpochSeed) -> Runs:
        """Return a round whose first epoch has none of the records that it got from the round before."""
        order = self._drawn(draw)
        if not (shared := draw.epoch * self._size % self._count):
            return order
        # Only the first `count` move, and the end of a round never does: so the one before need not be mended.
        taken = self._drawn(draw._replace(epoch=draw.epoch - 1)).cut(slice(-shared, None))
        start, _, again = order.cut(slice(self._count)).among(taken)
        return Runs.concat([start.take(~again), start.take(again), order.cut(slice(self._count, None))])

    def _drawn(self, draw: EpochSeed) -> Runs:
        if (order := self._rounds.get(draw)) is None:
            order = round_of(self._table, self._count, self._quota, draw)
            self._rounds = dict([*self._rounds.items(), (draw, order)][-3:])
        return order
