"""Plans in which each rank has a share of its own, which only it plans.

When the world size changes within an epoch, the batches that are left are dealt again in runs, so that a rank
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
from stoker.plan.layout import Fetch, Layout, Plan, Remainder, Schedule, Turn
from stoker.plan.packers import Packer, Truncated
from stoker.plan.sharing import BatchSchedule
from stoker.plan.slots import no_other_world_size


class Piece(NamedTuple):
    """Some steps of one share. The schedule's record `i` is `records[i]`."""

    records: Ints
    schedule: Schedule

    def part(self, start: int, stop: int, more: int = 0) -> "Piece":
        """Return steps `start .. stop`, split into `more` than that."""
        assert isinstance(self.schedule, BatchSchedule)
        batches = self.schedule.batches.take(slice(start, stop))
        batches = batches.split(more, len(batches))
        return Piece(self.records, BatchSchedule(len(batches), len(batches), self.schedule.plan, batches))

    def items(self) -> int:
        assert isinstance(self.schedule, BatchSchedule)
        return int(self.schedule.batches.counts.sum())


class Regrouped(Plan):
    """A plan that becomes another once the world size is known."""

    @abstractmethod
    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan: ...

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        return self.for_ranks(world_size, remainder).schedule(rank, world_size, remainder, strict=strict)

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        return self.for_ranks(turn.world_size, remainder).after(turn, remainder)


@dataclass(frozen=True, eq=False)
class Shares(Plan):
    """The steps of each rank of one world size. Only those that are asked for are planned."""

    packer: Packer
    steps: Ints
    pieces: Callable[[int], list[Piece]]
    dropped: Mapping[str, int]

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        steps = int(self.steps[rank]), int(self.steps.max())
        return _ShareSchedule(*steps, partial(self.pieces, rank), dropped=self.dropped)

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        if isinstance(self.packer, Truncated):
            raise no_other_world_size(turn)
        return _Rest(self, turn.steps)


@dataclass(frozen=True, eq=False)
class _Rest(Regrouped):
    """What the ranks have left after `taken` steps, one rank's batches after another's."""

    before: Shares
    taken: int

    @cached_property
    def _firsts(self) -> Ints:
        return offsets_of(np.maximum(self.before.steps - self.taken, 0))

    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan:
        total, dropped = int(self._firsts[-1]), self.before.dropped
        if remainder == "drop" and total % world_size:
            unit, total = self.before.packer.unit, total - total % world_size
            lost = sum(piece.items() for piece in self._run(total, int(self._firsts[-1])))
            dropped = {unit: dropped.get(unit, 0) + lost}
        marks = total * np.arange(world_size + 1) // world_size
        steps = np.diff(marks) if remainder == "uneven" else np.full(world_size, -(-total // world_size))
        return Shares(self.before.packer, steps, partial(self._pieces, marks, steps), dropped)

    def _pieces(self, marks: Ints, steps: Ints, rank: int) -> list[Piece]:
        start, stop = marks[rank : rank + 2].tolist()
        if steps[rank] and marks[-1] < steps.sum() == len(steps):  # Several ranks share one batch.
            sharing = np.flatnonzero(marks[:-1] == start).tolist()
            [piece] = self._run(start, start + 1)
            return [piece.part(0, 1, len(sharing) - 1).part(rank - sharing[0], rank - sharing[0] + 1)]
        pieces = self._run(start, stop)
        if stop - start < steps[rank]:
            k = int(np.argmax([piece.items() - piece.schedule.steps for piece in pieces]))
            pieces[k] = pieces[k].part(0, pieces[k].schedule.steps, 1)
        return pieces

    def _run(self, start: int, stop: int) -> list[Piece]:
        """Return batches `start .. stop` of those that are left."""
        firsts, pieces = self._firsts, []
        for rank in np.flatnonzero(np.maximum(firsts[:-1], start) < np.minimum(firsts[1:], stop)).tolist():
            at = int(firsts[rank]) - self.taken
            for piece in self.before.pieces(rank):
                first, last = max(start, firsts[rank], at), min(stop, at + piece.schedule.steps)
                if first < last:
                    pieces.append(piece.part(int(first - at), last - at))
                at += piece.schedule.steps
        return pieces


@dataclass(frozen=True, eq=False)
class _ShareSchedule(Schedule):
    """Its number of steps is known at once, and its batches are planned when they are first needed."""

    plan_pieces: Callable[[], list[Piece]]

    @cached_property
    def _pieces(self) -> list[Piece]:
        return self.plan_pieces()

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *itertools.accumulate(piece.schedule.steps for piece in self._pieces)]

    @cached_property
    def windows(self) -> Ints:
        parts, first = [np.zeros(0, np.int64)], 0
        for _, schedule in self._pieces:
            assert schedule.windows is not None
            parts.append(schedule.windows + first)
            first = int(parts[-1].max()) + 1
        return np.concatenate(parts)

    @property
    def decoded_frames(self) -> int:
        return max((schedule.decoded_frames for _, schedule in self._pieces), default=0)

    def fetches(self) -> list[Fetch]:
        return [
            Fetch(first + fetch.first, first + fetch.stop, records[fetch.records])
            for first, (records, schedule) in zip(self._firsts, self._pieces, strict=False)
            for fetch in schedule.fetches()
        ]

    def layout(self, start: int, stop: int) -> Layout:
        k = bisect_right(self._firsts, start) - 1
        records, schedule = self._pieces[k]
        layout = schedule.layout(start - self._firsts[k], stop - self._firsts[k])
        return replace(layout, records=np.where(layout.records < 0, -1, records[layout.records]))
