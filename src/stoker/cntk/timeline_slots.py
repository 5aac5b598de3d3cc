"""Truncated minibatches on CNTK's timeline.

In a slot, sequences follow each other with no gap, and each step delivers the slot's next `length` samples.
A slot takes sequences only until it has more than that, so between steps it holds at most one.
"""

from collections.abc import Sequence

import numpy as np

from stoker.cntk.timeline import Cut, Flags, Limit, Pieces, Place, Queued, Run, Worker, ahead
from stoker.core.arrays import Ints, offsets_of, spread
from stoker.core.errors import StokerError
from stoker.plan.order import stable_order


def cut_slots(place: Place, limit: Limit, worker: Worker, slots: int, length: int, count: int) -> Cut | None:
    """Return 1 to `count` truncated minibatches, or `None` at the end.

    A sequence whose slot no longer exists waits, and goes to the first slot that has room.
    """
    from stoker.cntk._timeline_kernels import queue_end_to_end

    seated = [queued for queued in place.queued if 0 <= queued.slot < slots]
    queue = seated + [queued for queued in place.queued if not 0 <= queued.slot < slots]
    old, kept, reach = len(queue), len(seated), 1
    while True:
        fresh, end = ahead(place.cursor, limit, worker, slots * length * count * reach, 2 * slots * reach)
        run = _after(queue, fresh)
        done, slot, starts = np.zeros((3, len(run)), np.int64)
        done[:old], slot[:kept] = [queued.done for queued in queue], [queued.slot for queued in seated]
        left, ends = (run.sizes - done) * run.valid(), np.zeros(slots, np.int64)
        ends[slot[:kept]] = left[:kept]
        taken = kept + queue_end_to_end(left[kept:], ends, length, count, slot[kept:], starts[kept:])
        if end or ends.min() > count * length:
            break
        if not left.any() and fresh.cursor(-1).sweeps > place.cursor.sweeps + worker.workers:
            raise StokerError(f"all sequences of partition {worker.rank} are invalid")
        reach *= 2
    steps = min(count, -(-int(ends.max()) // length))
    if not steps:
        return None
    stops = (starts + left)[:taken]
    # The step at which each sequence joins its slot. It never falls.
    joins = np.maximum((starts[:taken] - 1) // length, 0)
    closes = _closing(place, queue, run)

    firsts, lasts = starts[:taken] // length, np.maximum(stops - 1, 0) // length
    spans = np.maximum(np.minimum(lasts + 1, steps) - firsts, 0) * (left[:taken] > 0)
    which, step = np.repeat(np.arange(taken), spans), spread(firsts, spans)
    order = stable_order(step * slots + slot[which])
    which, step = which[order], step[order]
    begins = np.maximum(starts[which], step * length)
    skipped = begins - starts[which]
    offsets = done[which] + skipped
    counts = np.minimum(stops[which], (step + 1) * length) - begins
    new_in_slot = np.ones(taken, bool)
    new_in_slot[:kept] = [queued.new_in_slot for queued in seated]
    resets = new_in_slot[which] & (skipped == 0)

    def after(k: int) -> Place:
        joined, boundary = int(joins.searchsorted(k, "right")), (k + 1) * length
        busy = np.flatnonzero((stops[:joined] > boundary) & (left[:joined] > 0))
        given = boundary - starts[busy]
        facts = (done[busy] + given).tolist(), closes[busy].tolist(), (given == 0).tolist()
        going_on = map(Queued, slot[busy].tolist(), map(run.cursor, busy.tolist()), *facts)
        cursor = run.cursor(joined - 1, after=True) if joined > old else place.cursor
        return Place(cursor, (*going_on, *(queued._replace(slot=-1) for queued in queue[joined:])))

    flags = np.isin(np.arange(steps), lasts[closes[:taken]]).tolist()
    bounds = offsets_of(np.bincount(step, minlength=steps))
    return Cut(run.take(which), bounds, flags, after, Pieces(offsets, counts, slot[which], resets, length))


def _after(queue: Sequence[Queued], run: Run) -> Run:
    """Return the queued sequences, followed by the run."""
    legs = {leg: i for i, leg in enumerate(dict.fromkeys([*run.legs, *(queued.at.leg for queued in queue)]))}
    cursors = (queued.at for queued in queue)
    rows = [
        (legs[leg], item, leg.items.position(item + 1) - leg.items.position(item)) for leg, item in cursors
    ]
    columns: Ints = np.array(rows, np.int64).reshape(-1, 3).T
    return Run(list(legs), *map(np.concatenate, zip(columns, (run.leg, run.items, run.sizes), strict=True)))


def _closing(place: Place, queue: Sequence[Queued], run: Run) -> Flags:
    """Tell for each sequence whether the position reached the end of a sweep when a slot took it."""
    closes = np.zeros(len(run), bool)
    closes[: len(queue)] = [queued.ends_sweep for queued in queue]
    sweeps = run.sweeps(np.arange(len(queue), len(run)), True)
    closes[len(queue) :] = np.diff(sweeps, prepend=place.cursor.sweeps) > 0
    return closes
