"""Plans for truncated back-propagation through time.

Each rank has some slots, which are the rows of its batches. A record takes the slot that is free first, and
keeps it for as many steps as it has pieces.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stoker.core.arrays import Ints, offsets_of, stable_order
from stoker.core.errors import StokerError
from stoker.plan.batches import UNEVEN_ADVICE
from stoker.plan.layout import Fetch, Layout, Plan, Remainder, Schedule, Turn, WholePlan, fetches_of
from stoker.plan.order import Records, permutation


@dataclass(frozen=True, eq=False)
class _Queues:
    """For each record: its length, its slot, its first step and its number of steps."""

    records: Ints
    lengths: Ints
    slots: Ints
    firsts: Ints
    steps: Ints

    def take(self, which: Ints) -> "_Queues":
        return _Queues(*(array[which] for array in vars(self).values()))

    def end(self) -> int:
        return int((self.firsts + self.steps).max(initial=0))

    def extend_to(self, goal: int) -> None:
        """Keep some slot busy until step `goal`, by starting last records later or cutting them finer."""
        end = self.end()
        queues = [np.flatnonzero(self.slots == slot) for slot in np.unique(self.slots)] if end < goal else []
        queues.sort(key=lambda queue: int(self.steps[queue].sum()))
        if queues and int(self.steps.sum()) >= goal:
            queues.pop()  # Waiting is enough, and the longest queue has no steps to spare.
        elif queues:
            end = 0
        for queue in reversed(queues):
            if end == goal:
                break
            missing = max(goal - int(self.steps.sum()), 0)
            room = (self.lengths - self.steps)[queue[::-1]]
            self.steps[queue[::-1]] += np.diff(np.minimum(offsets_of(room), missing))
            left = np.cumsum(self.steps[queue[::-1]])[::-1]  # The steps from each record to the queue's end.
            firsts, stop = left[0] - left, min(goal, end + int(left[0]))
            late = np.arange(len(queue)) >= np.count_nonzero(left >= stop - end) - 1
            self.firsts[queue], end = np.where(late, stop - left, firsts), stop


@dataclass(frozen=True, eq=False)
class SlotPlan(WholePlan):
    groups: list[Ints]  # The records of each group, in order. The groups follow each other.
    lengths: Ints
    slots: int
    length: int
    windows: Ints | None  # Of each record, if there are any.

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        by_group, steps, lost, all_steps = [], [], 0, 0
        for records in self.groups:
            queues = self._queue(records, world_size)
            ranks = queues.slots % world_size
            ends = np.zeros(world_size, np.int64)
            np.maximum.at(ends, ranks, queues.firsts + queues.steps)
            goal = int(ends.min() if remainder == "drop" else ends.max())
            own = queues.take(np.flatnonzero(ranks == rank))
            own.slots[:] //= world_size
            if remainder == "drop":
                given = np.clip(goal - queues.firsts, 0, None) * self.length
                lost += int(np.maximum(queues.lengths - given, 0).sum())
                own = own.take(np.flatnonzero(own.firsts < goal))
                np.minimum(own.steps, goal - own.firsts, out=own.steps)
            elif remainder == "split":
                if strict and np.bincount(ranks, queues.lengths, world_size).min() < goal:
                    raise StokerError(
                        f"{world_size} ranks cannot take equal steps: one needs {goal:,}, and another has fewer "
                        f"frames than that. {UNEVEN_ADVICE}"
                    )
                own.extend_to(goal)
            by_group.append(own)
            steps.append(int(ends[rank]) if remainder == "uneven" else goal)
            all_steps += goal
        return replace(
            self._in_a_row(by_group, steps), all_steps=all_steps, dropped={"frames": lost} if lost else {}
        )

    def steps_alone(self, *, only_full: bool = False) -> int:
        return sum(self._queue(records, 1).end() for records in self.groups)

    def alone(self, steps: int, *, only_full: bool = False) -> Schedule:
        by_group = [self._queue(records, 1) for records in self.groups]
        missing = steps - sum(queues.end() for queues in by_group)
        for queues in reversed(by_group):
            more = min(missing, int(queues.lengths.sum()) - queues.end())
            queues.extend_to(queues.end() + more)
            missing -= more
        return self._in_a_row(by_group, [queues.end() for queues in by_group])

    def _in_a_row(self, by_group: list[_Queues], steps: list[int]) -> Schedule:
        """Return the schedule in which each group's queues have so many steps, one group after another."""
        for queues, first in zip(by_group, offsets_of(np.array(steps)), strict=False):
            queues.firsts[:] += first
        arrays = zip(*(vars(queues).values() for queues in by_group), strict=True)
        own, total = _Queues(*map(np.concatenate, arrays)), sum(steps)
        own = own.take(stable_order(own.slots))
        return _SlotSchedule(total, total, self, own, own.slots * total + own.firsts)

    def _queue(self, records: Ints, world_size: int) -> _Queues:
        from stoker.plan._kernels import queue_in_slots

        lengths = self.lengths[records]
        queues = _Queues(
            records, lengths, np.empty_like(records), np.empty_like(records), -(-lengths // self.length)
        )
        queue_in_slots(queues.steps, np.arange(self.slots * world_size), queues.slots, queues.firsts)
        return queues

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        raise no_other_world_size(turn)


def no_other_world_size(turn: Turn) -> StokerError:
    return StokerError(
        f"this checkpoint was saved mid-epoch with world size {turn.world_size}. Truncated cannot resume on "
        "another, because each slot is in the middle of a record whose state only its rank has. Use the "
        "same world size, or a checkpoint from the end of an epoch."
    )


@dataclass(frozen=True, eq=False)
class _SlotSchedule(Schedule):
    plan: SlotPlan
    queues: _Queues
    keys: Ints  # Rising: each record's slot, then its first step.

    @cached_property
    def windows(self) -> Ints:
        """They are so long that a record that must be decoded whole lies in at most two."""
        return np.arange(self.steps) // max(int(self.queues.steps.max(initial=1)), 16)

    def fetches(self) -> list[Fetch]:
        queues, windows = self.queues, self.plan.windows
        if windows is None:
            return []
        return fetches_of(
            windows[queues.records], queues.records, queues.firsts, queues.firsts + queues.steps
        )

    def layout(self, start: int, stop: int) -> Layout:
        count, length, queues = self.plan.slots, self.plan.length, self.queues
        steps, slots = np.divmod(np.arange(start * count, stop * count), count)
        bounds = np.arange(stop - start + 1) * count
        if not len(self.keys):
            return Layout(np.full_like(steps, -1), bounds, steps * 0, steps * 0, length, resets=steps >= 0)
        rows = queues.take(np.searchsorted(self.keys, slots * self.steps + steps, "right") - 1)
        piece = steps - rows.firsts
        busy = (rows.slots == slots) & (piece >= 0) & (piece < rows.steps)
        # A record with steps to spare leaves a frame for each of them.
        first, last = (np.minimum(i * length, rows.lengths - rows.steps + i) for i in (piece, piece + 1))
        records = np.where(busy, rows.records, -1)
        return Layout(
            records, bounds, first * busy, (last - first) * busy, length, resets=~busy | (piece == 0)
        )


def plan_slots(records: Records, slots: int, length: int) -> SlotPlan:
    order, in_order = records.ordered()
    windows = None
    if in_order is not None:
        windows = np.empty_like(order)
        windows[order] = in_order
    order = order[records.lengths[order] > 0]
    moved, segments = records.by_group(order)
    groups = np.split(order if moved is None else order[moved], segments[1:-1])
    if records.shuffle_groups:
        groups = [groups[i] for i in permutation(len(groups), records.draw.key("groups"))]
    if windows is not None:  # Each group goes through the windows anew.
        count = int(windows.max(initial=0)) + 1
        for number, group in enumerate(groups):
            windows[group] += number * count
    return SlotPlan(groups, records.lengths, slots, length, windows)
