"""What each corpus of a weighted mix gives to an epoch.

Each has a fixed quota of records: some whole copies of the corpus, and a remainder for which its records take turns.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Hashes, Ints, first_true, grouped, offsets_of
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed, hashed
from stoker.io.derived import summary
from stoker.source.base import Source, table_of, traits_of
from stoker.source.keys import with_own_keys
from stoker.source.lengths import keeps_lengths, with_checked_lengths
from stoker.source.runs import Runs
from stoker.source.table import Table, chain
from stoker.source.traits import Varies
from stoker.source.turns import Quota, Turns, line, round_of, spans

_MOST_DRAWS = 100


def count_quotas(
    names: list[str],
    tables: list[Table],
    *,
    shares: Array | None,
    temperature: float,
    by: str | None,
    epoch_records: int | None,
) -> list[int]:
    """Return how many records each corpus gives to an epoch."""
    counts = np.array([len(table) - len(table.faults) for table in tables])
    sizes = counts if by is None else np.array([_total_frames(table, by) for table in tables])
    if shares is None:
        shares = (sizes / max(sizes.max(), 1)) ** (1 / temperature) * (sizes > 0)
    if (i := first_true((shares > 0) & (sizes == 0))) is not None:
        raise StokerError(f"corpus {names[i]!r} is empty, so it cannot fill its share. Give it the weight 0.")
    if not shares.any():
        return [0] * len(names)
    ideal = shares / shares.sum() * sizes[shares > 0].sum() * counts / np.maximum(sizes, 1)
    total = round(ideal.sum()) if epoch_records is None else int(epoch_records)
    ideal *= total / ideal.sum()
    quotas = np.maximum(np.floor(ideal), shares > 0).astype(np.int64)
    while excess := int(quotas.sum()) - total:
        if excess < 0:
            quotas[np.argmax(ideal - quotas)] += 1
        else:
            quotas[np.argmax(np.where(quotas > 1, quotas - ideal, -np.inf))] -= 1
    return list(quotas.tolist())


def _total_frames(table: Table, by: str) -> int:
    return int(
        summary((with_checked_lengths(table, by) if keeps_lengths(table, by) else table).frames(by)[1]).total
    )


class _Sample(NamedTuple):
    """Places in the `line` of a table. For each run, which copy of its corpus it is in, and its earlier turns."""

    table: Table
    places: Runs
    copies: Ints
    turns: Ints


class Quotas:
    """Draws `counts[i]` records of each source for every epoch. `tables` are those of the first."""

    def __init__(self, sources: Sequence[Source], tables: Sequence[Table], counts: list[int]) -> None:
        self.counts, self._sizes = counts, [len(table) - len(table.faults) for table in tables]
        self._quotas = [Quota(count, sum(self._sizes)) for count in counts]
        self._turns = {
            i: Turns(tables[i], self._quotas[i])
            for i, source in enumerate(sources)
            if counts[i] and not traits_of(source).varies & (Varies.RECORDS | Varies.IDS)
        }

    def sample(
        self, draws: Sequence[tuple[Source, EpochSeed]], labels: Sequence[str]
    ) -> tuple[Table, list[int]]:
        """Return the records of an epoch, and how many of them each corpus gives. Errors use the `labels`."""
        samples, names, lines, sizes, left_out = list[_Sample](), [], [], [], Counter[str]()
        for i, (source, draw) in enumerate(draws):
            if i in self._turns:
                own = list(self._copies(i, source, self._turns[i], draw))
            else:
                own = list(self._rounds(i, source, draw)) if self.counts[i] else []
            left_out += Counter((own[0].table if own else table_of(source, draw)).left_out)
            if own and own[0].table.faults:
                own[0] = _with_bad_records(own[0])
            samples += [each._replace(table=with_own_keys(each.table, draw)) for each in own]
            names += [labels[i]] * len(own)
            lines += [line(each.table, self._quotas[i], draw) for each in own]
            sizes.append(sum(each.places.size for each in own))

        tables, places, copies, turns = zip(*samples, strict=True)
        bounds = offsets_of(np.concatenate([runs.counts for runs in places]))
        table = chain(tables, names).take(_records_at(places, lines, [*map(len, tables)]))
        table = replace(table, left_out=left_out, own_keys=True)
        if self._turns:
            table = replace(table, turns=_sum(lazy.repeated(np.concatenate(turns), bounds), table.turns))
        return _as_copies(table, np.concatenate(copies), bounds), sizes

    def _copies(self, i: int, source: Source, turns: Turns, draw: EpochSeed) -> Iterator[_Sample]:
        """Yield whole copies of a corpus, and then the records whose turn it is. Each is augmented anew."""
        size, quota = self._sizes[i], self.counts[i]
        whole, count = quota // size, -(-quota // size)
        rest = turns.records(draw)
        places = Runs.concat([Runs(np.zeros(whole, np.int64), np.full(whole, size)), rest])
        places, old, before = turns.before(places, draw)
        copies = np.minimum(old, whole)
        for runs in grouped(copies) if traits_of(source).varies else [np.arange(len(copies))]:
            table = table_of(source, draw._replace(epoch=draw.epoch * count + int(copies[runs[0]])))
            yield _Sample(
                table, places.take(runs), copies[runs], (before + copies)[runs] + draw.epoch * whole
            )

    def _rounds(self, i: int, source: Source, draw: EpochSeed) -> Iterator[_Sample]:
        """Yield the next records of a corpus that changes, such as a mix. Each of its epochs is one round."""
        copy, quota = 0, self.counts[i]
        for number, span in spans(self._sizes[i], quota, draw.epoch):
            own, start, lacking = draw._replace(epoch=number), span.start, span.stop - span.start
            # After a filter its size may vary. Then its last records miss a turn, or another draw fills the gap.
            for _ in range(_MOST_DRAWS):
                table = table_of(source, own)
                order = round_of(table, quota, self._quotas[i], own)
                places = order.cut(slice(start, start + lacking)).sorted()
                yield _Sample(table, places, np.full_like(places.starts, copy), np.zeros_like(places.starts))
                copy += 1
                if not (lacking := lacking - places.size):
                    break
                own, start = own.branch("gap", draw.epoch), 0


def _records_at(places: Sequence[Runs], lines: Sequence[Ints | None], sizes: Sequence[int]) -> Ints:
    """Return the records at these places of the lines of some tables, by their numbers in the chain of those."""
    firsts = offsets_of(np.array(sizes))
    moved = (Runs(runs.starts + first, runs.counts) for runs, first in zip(places, firsts, strict=False))
    numbers = Runs.concat(moved).numbers()
    if all(each is None for each in lines):
        return numbers
    within = lazy.chained(
        [lazy.all_but(n) if each is None else each for each, n in zip(lines, sizes, strict=True)]
    )
    return lazy.taken(_sum(lazy.repeated(firsts[:-1], firsts), within), numbers)


def _with_bad_records(sample: _Sample) -> _Sample:
    """Bad records take no turns: each is there once, to be reported before training."""
    table, places, copies, turns = sample
    bad = Runs.between(np.array([len(table) - len(table.faults), len(table)]))
    return _Sample(table, Runs.concat([bad, places]), np.append(0, copies), np.append(0, turns))


def _as_copies(table: Table, copies: Ints, bounds: Ints) -> Table:
    """Return the table with the copy that each run of records is in, and with random numbers of its own for each."""
    if not copies.any():
        return table
    inner = 1 if table.copies is None else summary(table.copies).most + 1
    return replace(
        table,
        salts=lazy.rowwise(_hashed_by_copy, lazy.repeated(copies, bounds), table.salts),
        copies=_sum(lazy.repeated(copies * inner, bounds), table.copies),
    )


def _sum(values: Ints, others: Ints | None) -> Ints:
    return values if others is None else lazy.rowwise(np.add, values, others)


def _hashed_by_copy(copies: Ints, salts: Hashes | None) -> Hashes:
    return hashed(EpochSeed().key("copy"), copies if salts is None else copies ^ salts.view(np.int64))
