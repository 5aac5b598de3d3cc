"""Cutting the timeline into minibatches: by a size for each call, or into slots without gaps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.cntk.minibatch import SlotRows
from stoker.cntk.timeline import Partition, ReadLimit, ShuffleWindow, TimelinePosition, Unfinished, by_window
from stoker.core.arrays import Ints, offsets_of, spread, stable_order
from stoker.core.errors import StokerError


class MinibatchRequest(NamedTuple):
    """What one call asks for."""

    limit: ReadLimit
    partition: Partition
    share: int  # The samples for this worker or, with `length`, its slots.
    length: int = 0  # The truncation length.


class MinibatchPlan(NamedTuple):
    """Some minibatches in a row. Number `k` has the items at `starts[bounds[k] : bounds[k + 1]]`."""

    windows: Sequence[ShuffleWindow]
    starts: Ints
    bounds: Ints
    ends_sweep: list[bool]
    after: Callable[[int], TimelinePosition]  # The position after each.
    slot_rows: SlotRows | None = None


class _Upcoming:
    """A worker's unfinished sequences, and then its next items: at least `samples` in size and `count` in number.

    If the limit comes first, `end` is the sample at which it does.
    """

    def __init__(
        self, at: TimelinePosition, limit: ReadLimit, partition: Partition, *, samples: int, count: int
    ) -> None:
        window, (rank, workers) = at.window, partition
        self.windows, self.end = [window], None
        while at.sample > window.end.sample:
            self.windows.append(window := window.following())
        item = window.items_at(at.sample)
        starts = [np.array([sequence.start for sequence in at.unfinished], np.int64)]
        sizes = [self._sizes(starts[0]) if at.unfinished else starts[0]]
        while samples > 0 or count > 0:
            start, end = window.start, window.end
            stop = window.items_at(min(limit.samples, end.sample)) if start.sweep < limit.sweeps else 0
            if (first := item + (rank - start.item - item) % workers) < stop:
                likely = -(-samples * len(window) // (end.sample - start.sample))
                item = min(int(first) + (max(likely, count) - 1) * workers + 1, stop)
                items = np.arange(first, item, workers)
                starts.append(window.samples_of(items))
                sizes.append(window.samples_of(items + 1) - starts[-1])
                samples, count = samples - int(sizes[-1].sum()), count - len(items)
            elif end.sample >= limit.samples or end.sweep >= limit.sweeps:
                self.end = int(window.samples_of(max(stop, item)))
                break
            elif end.sweep > start.sweep and end.item == 0 and (total := start.item + len(window)) <= rank:
                raise StokerError(f"a sweep has {total} sequences, which leaves none for partition {rank}")
            else:
                window, item = window.following(), 0
                self.windows.append(window)
        self.starts, self.sizes = np.concatenate(starts), np.concatenate(sizes)

    def _sizes(self, starts: Ints) -> Ints:
        sizes = np.empty_like(starts)
        for window, which in by_window(self.windows, starts):
            sizes[which] = window.samples_of(window.items_at(starts[which]) + 1) - starts[which]
        return sizes

    def valid(self) -> NDArray[np.bool_]:
        valid = np.ones(len(self.starts), bool)
        if len(self.windows[0].invalid):
            for window, which in by_window(self.windows, self.starts):
                valid[which] = ~np.isin(window.locate(self.starts[which])[0], window.invalid)
        return valid

    def sweeps_ended(self, first: int, then: Ints, looked_on: NDArray[np.bool_] | bool = False) -> Ints:
        """Return how many sweeps end as the position moves from `first` to each of `then` in turn.

        An empty last window comes to light only once the position passes it, or has `looked_on` for more.
        """
        ends = [2 * w.end.sample + (not len(w)) for w in self.windows if w.end.sweep > w.start.sweep]
        passed = np.array(ends, np.int64).searchsorted(np.append(2 * first, 2 * then + looked_on), "right")
        return passed[1:] - passed[:-1]


def cut_sequences(at: TimelinePosition, request: MinibatchRequest, count: int) -> MinibatchPlan | None:
    """Return 1 to `count` minibatches whose sizes add up to at most the share, or `None` at the end."""
    from stoker.cntk._kernels import cut_by_sum

    items = _Upcoming(at, request.limit, request.partition, samples=request.share * count, count=count)
    bounds = np.zeros(count + 1, np.int64)
    bounds = bounds[: 1 + cut_by_sum(items.sizes, request.share, items.end is not None, bounds[1:])]
    if len(bounds) == 1:
        return None
    starts, sizes, lasts = items.starts[: bounds[-1]], items.sizes[: bounds[-1]], bounds[1:] - 1
    # With room to spare, a worker passes over others' items, up to its own next one or the limit.
    full = np.add.reduceat(sizes, bounds[:-1]) >= request.share
    following = np.concatenate((items.starts, [items.end or 0]))[bounds[1:]]
    positions = np.where(full, starts[lasts] + sizes[lasts], following)
    turned_down = ~full & (bounds[1:] < len(items.starts))  # Then the next item has been loaded.
    seen = positions + turned_down

    def after(k: int) -> TimelinePosition:
        return TimelinePosition(at.window.reaching(seen[k]), int(positions[k]))

    if len(at.window.invalid):
        valid = items.valid()[: len(starts)]
        starts, bounds = starts[valid], offsets_of(valid)[bounds]
    ends_sweep = (items.sweeps_ended(at.sample, positions, ~full) > 0).tolist()
    return MinibatchPlan(items.windows, starts, bounds, ends_sweep, after)


def cut_slots(at: TimelinePosition, request: MinibatchRequest, count: int) -> MinibatchPlan | None:
    """Return 1 to `count` truncated minibatches, or `None` at the end.

    In a slot, sequences follow each other with no gap, and each step delivers the slot's next `length` samples.
    A slot takes sequences only until it has more than that, so between steps it holds at most one. A sequence
    whose slot no longer exists waits, and goes to the first slot that has room.
    """
    from stoker.cntk._kernels import queue_end_to_end

    limit, partition, slots, length = request
    seated = [sequence for sequence in at.unfinished if 0 <= sequence.slot < slots]
    queue = seated + [sequence for sequence in at.unfinished if not 0 <= sequence.slot < slots]
    at, old, kept, reach = at._replace(unfinished=queue), len(queue), len(seated), slots
    while True:
        items = _Upcoming(at, limit, partition, samples=length * count * reach, count=2 * reach)
        done, slot, starts = np.zeros((3, len(items.starts)), np.int64)  # `starts` count within the slot.
        done[:old], slot[:kept] = [each.done for each in queue], [each.slot for each in seated]
        left, ends = (items.sizes - done) * items.valid(), np.zeros(slots, np.int64)
        ends[slot[:kept]] = left[:kept]
        taken = kept + queue_end_to_end(left[kept:], ends, length, count, slot[kept:], starts[kept:])
        positions = items.starts + items.sizes
        sweeps = items.sweeps_ended(at.sample, positions[old:])
        if items.end is not None or ends.min() > count * length:
            break
        if not left.any() and sweeps.sum() > partition.workers + 1:
            raise StokerError(f"all sequences of partition {partition.rank} are invalid")
        reach *= 2
    if not (steps := min(count, -(-int(ends.max()) // length))):
        return None
    starts, stops, some = starts[:taken], (starts + left)[:taken], left[:taken] > 0
    joins = np.maximum((starts - 1) // length, 0)  # The step at which each joins its slot. It never falls.
    closes = np.concatenate((np.array([each.ends_sweep for each in queue], bool), sweeps > 0))

    firsts, lasts = starts // length, np.maximum(stops - 1, 0) // length
    spans = np.maximum(np.minimum(lasts + 1, steps) - firsts, 0) * some
    which, step = np.repeat(np.arange(taken), spans), spread(firsts, spans)
    order = stable_order(step * slots + slot[which])
    which, step = which[order], step[order]
    begins = np.maximum(starts[which], step * length)
    skipped, counts = begins - starts[which], np.minimum(stops[which], (step + 1) * length) - begins
    new_in_slot = np.ones(taken, bool)
    new_in_slot[:kept] = [each.new_in_slot for each in seated]
    rows = SlotRows(done[which] + skipped, counts, slot[which], new_in_slot[which] & (skipped == 0), length)

    def after(k: int) -> TimelinePosition:
        joined, boundary = int(joins.searchsorted(k, "right")), (k + 1) * length
        busy = np.flatnonzero((stops[:joined] > boundary) & some[:joined])
        given = boundary - starts[busy]
        facts = np.stack([slot[busy], items.starts[busy], done[busy] + given, closes[busy], given == 0], 1)
        unfinished = [Unfinished(*row) for row in facts.tolist()]
        unfinished += [each._replace(slot=-1) for each in queue[joined:]]
        sample = int(positions[joined - 1]) if joined > old else at.sample
        return TimelinePosition(at.window, sample, unfinished)

    ends_sweep = np.isin(np.arange(steps), lasts[closes[:taken]]).tolist()
    bounds = offsets_of(np.bincount(step, minlength=steps))
    return MinibatchPlan(items.windows, items.starts[which], bounds, ends_sweep, after, rows)
