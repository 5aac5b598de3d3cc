"""Reading a sequential source: each bounded buffer is planned like a small epoch.

Every rank reads all of it and makes the same plans. Records that do not make a whole step of full
batches are carried into the next buffer.
"""

import threading
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.layout import Plan, Turn
from stoker.reader.checkpoint import Position, digest
from stoker.reader.ordering import Order
from stoker.reader.prefetch import read_ahead
from stoker.reader.table_plan import PlanOptions, counted, no_records, plan_table
from stoker.reader.tasks import RankPlan
from stoker.source.base import Source, tables_of
from stoker.source.caching.columns import cached_bytes
from stoker.source.table import Table, chain

BUFFER_BYTES = 1 << 28
BUFFER_RECORDS = 8192
_TABLES_AHEAD = 2  # Seen before a buffer is cut, so that the last buffer is never tiny.


def buffer_plans(
    source: Source, options: PlanOptions, position: Position, rank: int, world_size: int
) -> Generator[RankPlan, None, None]:
    """Yield the plan of each buffer of an epoch from `position`, replaying the plans of those before it."""
    order, within = position.order or Order(), replace(options, window_frames=None)
    draw = order.draw(options.seed, position.epoch, shuffle=options.shuffle)
    # Ranks stay in step until the last buffer, or one's position would not be another's.
    midway = "split" if options.remainder == "uneven" and not order.is_version_1 else options.remainder
    *earlier, (_, skip) = position.turns_for(world_size)
    carried: list[Table] = []
    seen, matched = "", not position.seen
    with closing(read_ahead(partial(_buffers, source, options, draw))) as buffers:
        for number, (fresh, last) in enumerate(buffers):
            tables = [*carried, *fresh]
            table = chain(tables, [f"the records from {t.ids[:1]}" for t in tables])
            planned = plan_table(table, within, order, draw.branch(number))
            seen = digest(seen, *(part for t in fresh for part in (t.ids, counted(t, options.packer)[1])))
            plan: Plan = planned.packer.plan(planned.records)
            kept, remainder = [], options.remainder if last else midway
            while True:
                size = earlier[0].world_size if earlier else world_size
                if not last:
                    plan, records = plan.hold_back(size)
                    kept.append(records)
                schedule = plan.schedule(0 if earlier else rank, size, remainder, strict=False)
                if not earlier or earlier[0].steps > schedule.all_steps:
                    break
                plan = plan.after(earlier.pop(0), remainder)
            matched |= seen == position.seen
            if earlier:
                earlier[0] = Turn(size, earlier[0].steps - schedule.all_steps)
            elif skip and skip >= schedule.all_steps and not last:
                skip -= schedule.all_steps
            elif matched:
                yield RankPlan(planned, schedule, skip, last, seen)
                skip = 0
            else:
                break
            if kept:
                good = np.setdiff1d(np.arange(sum(map(len, tables))), list(planned.faults))
                carried = _carried(tables, np.sort(good[np.concatenate(kept)]))
    if not matched or earlier:
        raise StokerError(
            "the checkpoint does not fit: the source's ids or lengths differ from when it was saved"
        )


def _carried(tables: list[Table], records: Ints) -> list[Table]:
    """Return these records of the chained tables, so that only the tables that hold them stay in memory."""
    firsts = offsets_of(np.array([len(table) for table in tables]))
    shares = zip(tables, firsts, np.split(records, np.searchsorted(records, firsts[1:-1])), strict=False)
    return [replace(table.take(share - first), left_out={}) for table, first, share in shares if len(share)]


def _buffers(
    source: Source, options: PlanOptions, draw: EpochSeed, stop: threading.Event
) -> Iterator[tuple[list[Table], bool]]:
    """Yield the tables of each buffer, and whether it is the last."""
    tables: list[Table] = []
    shares: list[float] = []
    any_records = False
    filled = 0.0  # By all tables but those that are only looked ahead at.
    for table in tables_of(source, draw):
        if stop.is_set():
            return
        any_records |= len(table) > 0
        for part in _at_most_one_buffer(table, options):
            tables.append(part)
            shares.append(_share(part, options))
            filled += shares[-_TABLES_AHEAD - 1] if len(shares) > _TABLES_AHEAD else 0
            if filled >= 1:
                yield tables[:-_TABLES_AHEAD], False
                filled = 0.0
                del tables[:-_TABLES_AHEAD], shares[:-_TABLES_AHEAD]
    if not any_records:
        raise no_records(sum((Counter(table.left_out) for table in tables), Counter[str]()))
    yield tables, True


def _at_most_one_buffer(table: Table, options: PlanOptions) -> Iterator[Table]:
    count = min(int(np.ceil(_share(table, options))), len(table))
    if count <= 1:
        yield table
        return
    for i, records in enumerate(np.array_split(np.arange(len(table)), count)):
        yield replace(table.take(records), left_out={} if i else table.left_out)


def _share(table: Table, options: PlanOptions) -> float:
    """Return how much of a buffer the table fills."""
    if options.window_frames:
        return int(counted(table, options.packer)[1].sum()) / options.window_frames
    sizes = (int(c.lengths.sum()) * cached_bytes(c) for c in table.columns.values() if c.lengths is not None)
    return max(sum(sizes) / BUFFER_BYTES, len(table) / BUFFER_RECORDS)
