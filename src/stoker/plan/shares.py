"""Plans in which each rank has a share of its own, which only it plans.

When the world size changes within an epoch, the batches that are left are shared anew in runs, so that a rank
plans only the few old shares that its run touches.
"""

import itertools
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.plan.batches import BatchSchedule
from stoker.plan.layout import Fetch, Layout, Plan, Remainder, Schedule, Turn, WholePlan
from stoker.plan.order import Records
from stoker.plan.packers import Packer, Truncated
from stoker.plan.slots import no_other_world_size


class StepRun(NamedTuple):
    """Some steps of one share. The schedule's record `i` is `records[i]`."""

    records: Ints
    schedule: Schedule

    def cut(self, start: int, stop: int, more: int = 0) -> "StepRun":
        """Return steps `start .. stop`, split into `more` than that."""
        assert isinstance(self.schedule, BatchSchedule)
        batches = self.schedule.batches.take(slice(start, stop))
        batches = batches.split(more, len(batches))
        return StepRun(self.records, BatchSchedule(len(batches), len(batches), self.schedule.plan, batches))

    def items(self) -> int:
        assert isinstance(self.schedule, BatchSchedule)
        return int(self.schedule.batches.counts.sum())


class PlanForRanks(Plan):
    """A plan that becomes another once the world size is known."""

    @abstractmethod
    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan: ...

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        return self.for_ranks(world_size, remainder).schedule(rank, world_size, remainder, strict=strict)

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        return self.for_ranks(turn.world_size, remainder).after(turn, remainder)


def plan_all(packer: Packer, records: Records) -> Plan:
    """Return the plan of a whole epoch, from which every rank takes some batches."""
    plan = packer.plan(records := records.take(slice(None)))  # As plain arrays.
    return (
        plan
        if packer.full or packer.cuts_records or not records.shuffle
        else _TightIfNeeded(plan, packer, records)
    )


@dataclass(frozen=True, eq=False)
class _TightIfNeeded(PlanForRanks):
    """An unlucky order may leave nearly every record alone in its batch, and too few to split for equal steps."""

    plan: WholePlan
    packer: Packer
    records: Records

    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan:
        if remainder == "split" and self.plan.steps_alone() > len(self.records) // world_size * world_size:
            return self.packer.plan(replace(self.records, tight=True))
        return self.plan


@dataclass(frozen=True, eq=False)
class SharePlan(Plan):
    """The steps of each rank of one world size. Only those that are asked for are planned."""

    packer: Packer
    steps: Ints
    runs: Callable[[int], list[StepRun]]
    dropped: Mapping[str, int]

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        steps = int(self.steps[rank]), int(self.steps.max())
        return _ShareSchedule(*steps, partial(self.runs, rank), dropped=self.dropped)

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        if isinstance(self.packer, Truncated):
            raise no_other_world_size(turn)
        return _Rest(self, turn.steps)


@dataclass(frozen=True, eq=False)
class _Rest(PlanForRanks):
    """What the ranks have left after `taken` steps, one rank's batches after another's."""

    before: SharePlan
    taken: int

    @cached_property
    def _firsts(self) -> Ints:
        return offsets_of(np.maximum(self.before.steps - self.taken, 0))

    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan:
        total, dropped = int(self._firsts[-1]), self.before.dropped
        if remainder == "drop" and total % world_size:
            unit, total = self.before.packer.unit, total - total % world_size
            lost = sum(run.items() for run in self._left(total, int(self._firsts[-1])))
            dropped = {unit: dropped.get(unit, 0) + lost}
        marks = total * np.arange(world_size + 1) // world_size
        steps = np.diff(marks) if remainder == "uneven" else np.full(world_size, -(-total // world_size))
        return SharePlan(self.before.packer, steps, partial(self._runs, marks, steps), dropped)

    def _runs(self, marks: Ints, steps: Ints, rank: int) -> list[StepRun]:
        start, stop = marks[rank : rank + 2].tolist()
        if steps[rank] and marks[-1] < steps.sum() == len(steps):  # Several ranks share one batch.
            sharing = np.flatnonzero(marks[:-1] == start).tolist()
            [run] = self._left(start, start + 1)
            return [run.cut(0, 1, len(sharing) - 1).cut(rank - sharing[0], rank - sharing[0] + 1)]
        runs = self._left(start, stop)
        if stop - start < steps[rank]:
            k = int(np.argmax([run.items() - run.schedule.steps for run in runs]))
            runs[k] = runs[k].cut(0, runs[k].schedule.steps, 1)
        return runs

    def _left(self, start: int, stop: int) -> list[StepRun]:
        """Return batches `start .. stop` of those that are left."""
        firsts, runs = self._firsts, []
        for rank in np.flatnonzero(np.maximum(firsts[:-1], start) < np.minimum(firsts[1:], stop)).tolist():
            at = int(firsts[rank]) - self.taken
            for run in self.before.runs(rank):
                first, last = max(start, firsts[rank], at), min(stop, at + run.schedule.steps)
                if first < last:
                    runs.append(run.cut(int(first - at), last - at))
                at += run.schedule.steps
        return runs


@dataclass(frozen=True, eq=False)
class _ShareSchedule(Schedule):
    """Its number of steps is known at once, and its batches are planned when they are first needed."""

    plan_runs: Callable[[], list[StepRun]]

    @cached_property
    def _runs(self) -> list[StepRun]:
        return self.plan_runs()

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *itertools.accumulate(run.schedule.steps for run in self._runs)]

    @cached_property
    def windows(self) -> Ints:
        numbers, first = [np.zeros(0, np.int64)], 0
        for _, schedule in self._runs:
            assert schedule.windows is not None
            numbers.append(schedule.windows + first)
            first = int(numbers[-1].max()) + 1
        return np.concatenate(numbers)

    @property
    def decoded_frames(self) -> int:
        return max((schedule.decoded_frames for _, schedule in self._runs), default=0)

    def fetches(self) -> list[Fetch]:
        return [
            Fetch(first + fetch.first, first + fetch.stop, records[fetch.records])
            for first, (records, schedule) in zip(self._firsts, self._runs, strict=False)
            for fetch in schedule.fetches()
        ]

    def layout(self, start: int, stop: int) -> Layout:
        k = bisect_right(self._firsts, start) - 1
        records, schedule = self._runs[k]
        layout = schedule.layout(start - self._firsts[k], stop - self._firsts[k])
        return replace(layout, records=np.where(layout.records < 0, -1, records[layout.records]))
