"""The order by blocks, in which a rank plans and reads only its own share of an epoch.

1. The blocks are put in a random line, in which the shards take turns.
2. The line is cut into a share of equal cost for each rank, and each share into windows of whole blocks.
3. A rank shuffles the records of each of its windows, and has the packer plan them as if it were alone.
4. All ranks work out one number of steps from the blocks' costs, and split some batches to reach it.

When the world size changes within an epoch, the batches that are left are dealt again in runs.
"""

import itertools
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints, offsets_of, runs
from stoker.core.seeds import EpochSeed
from stoker.plan.blocks import Blocks
from stoker.plan.layout import Fetch, Layout, Plan, Remainder, Schedule, Turn, WholePlan
from stoker.plan.order import Records, interleaved
from stoker.plan.packers import Buckets, Frames, Packer, Truncated
from stoker.plan.sharing import BatchSchedule
from stoker.plan.slots import no_other_world_size

_MOST_COUNTED = (
    1 << 18
)  # Up to so many records, it is quick to count the steps of every rank by planning them.
_SAMPLED_WINDOWS, _SAMPLED_RECORDS = 16, 1 << 18  # At most, to learn what a window adds to the steps.
_SPARE_STEPS, _SPARE_SHARE = 0.25, 0.005  # For each window, and of all: room for chance.
_MOST_GROWTH = 4  # Windows that are so many times as large always make up for bad luck.


class Costs(NamedTuple):
    """What records take of a step, in the packer's unit."""

    least: int
    most: int
    blocks: Ints


def costs_of(packer: Packer, records: Records, blocks: Blocks) -> Ints:
    """Return the least and the most that a record costs, followed by the cost of each block."""
    least, most, sums = [], [], []
    for which, starts in blocks.portions():
        costs = packer.costs(records.take(which))
        least.append(costs.min())
        most.append(costs.max())
        sums.append(np.add.reduceat(costs, starts))
    return np.concatenate([[min(least), max(most)], *sums])


class _Piece(NamedTuple):
    """Some steps of one share. The schedule's record `i` is `records[i]`."""

    records: Ints
    schedule: Schedule

    def part(self, start: int, stop: int, more: int = 0) -> "_Piece":
        """Return steps `start .. stop`, split into `more` than that."""
        assert isinstance(self.schedule, BatchSchedule)
        batches = self.schedule.batches.take(slice(start, stop))
        batches = batches.split(more, len(batches))
        return _Piece(self.records, BatchSchedule(len(batches), len(batches), self.schedule.plan, batches))

    def items(self) -> int:
        assert isinstance(self.schedule, BatchSchedule)
        return int(self.schedule.batches.counts.sum())


class _Regrouped(Plan):
    """A plan that becomes another once the world size is known."""

    @abstractmethod
    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan: ...

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        return self.for_ranks(world_size, remainder).schedule(rank, world_size, remainder, strict=strict)

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        return self.for_ranks(turn.world_size, remainder).after(turn, remainder)


@dataclass(frozen=True, eq=False)
class BlockPlan(_Regrouped):
    packer: Packer
    records: Records
    blocks: Blocks
    costs: Costs
    window: int  # In the unit of the blocks' weights.

    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan:
        packer, records = self.packer, self.records
        windows = max(round(int(self.blocks.weights.sum()) / world_size / self.window), 1)
        if world_size == windows == 1:
            return _OneWindow(self._whole(), len(records))
        line = _Line(self, records.draw, world_size, windows)
        only_full = remainder == "drop" and packer.full is not None
        items = line.items()
        if packer.full and records.groups is None:
            steps = items // packer.full if only_full else -(-items // packer.full)
        elif not only_full and (enough := self._enough_steps(world_size, windows)) and enough <= items.min():
            steps = np.full(world_size, enough)
        else:
            plans = (packer.plan(line.share(rank, windows)[1]) for rank in range(world_size))
            steps = np.array([plan.steps_alone(only_full=only_full) for plan in plans])
        dropped = 0
        if only_full:
            steps[:] = steps.min()
            dropped = int(items.sum() - steps.sum() * packer.full)
        elif remainder != "uneven":
            steps[:] = steps.max()
            if (items < steps).any():  # Such as with batches of one. Dealing single batches may yet do it.
                return self._whole()
        pieces = partial(line.pieces, steps, only_full=only_full)
        return _Shares(packer, steps, pieces, {_unit(packer): dropped} if dropped else {})

    def _whole(self) -> WholePlan:
        return self.packer.plan(replace(self.records, window_frames=None))

    def _enough_steps(self, world_size: int, windows: int) -> int | None:
        """Return steps that every share fits in, and that are the same in every epoch; or leave it to counting.

        They suffice for certain if a share is planned tightly, and as a rule if it is planned in its windows.
        """
        packer, records, costs = self.packer, self.records, self.costs
        if len(records) <= _MOST_COUNTED and not (isinstance(packer, Buckets) and records.groups is None):
            return None
        step, slack = packer.capacity(costs.least, costs.most)
        groups = 1 if records.groups is None else len(np.unique(records.groups))
        cost = (int(costs.blocks.sum()) / world_size + costs.most) / step
        certain = int(cost + groups * slack)
        if packer.full or packer.cuts_records:  # Windows add nothing.
            return certain

        total = world_size * windows
        sampled = min(max(total * _SAMPLED_RECORDS // len(records), 1), _SAMPLED_WINDOWS, total)
        line = _Line(self, EpochSeed(records.draw.seed), total, 1)
        _, sample = line.share(0, sampled, shares=sampled)
        added = packer.plan(sample).steps_alone() - packer.costs(sample).sum() / step
        for_window = max(added / sampled + _SPARE_STEPS, slack / _MOST_GROWTH)
        return max(int(np.ceil(cost * (1 + _SPARE_SHARE) + windows * for_window)), certain)


def _unit(packer: Packer) -> str:
    return "frames" if isinstance(packer, Frames) else "records"


class _Line:
    """The blocks in the order of one epoch, cut into `count` shares of equal cost."""

    def __init__(self, plan: BlockPlan, draw: EpochSeed, count: int, windows: int) -> None:
        self.plan, self.draw, self.windows = plan, draw, windows
        blocks, shuffle = plan.blocks, plan.records.shuffle
        self.blocks = interleaved(blocks.shards, draw.key("blocks")) if shuffle else np.arange(len(blocks))
        self.totals = offsets_of(plan.costs.blocks[self.blocks])
        self.marks = [int(self.totals[-1]) * k // count for k in range(count + 1)]
        self.by_frames = isinstance(plan.packer, Frames) and plan.records.groups is None

    def _around(self, start: int, stop: int) -> tuple[Ints, Ints, Ints, Ints]:
        """Return the blocks that touch these costs; and their records, with the block and the cost before each."""
        first = max(int(np.searchsorted(self.totals, start)) - 1, 0)
        blocks = self.blocks[first : np.searchsorted(self.totals, stop, "right")]
        numbers, counts = self.plan.blocks.records(blocks)
        totals = offsets_of(self.plan.packer.costs(self.plan.records.take(numbers))) + self.totals[first]
        return blocks, numbers, np.arange(len(blocks)).repeat(counts), totals

    def items(self) -> Ints:
        """Return how many steps each share can be split into at most: its records, or its frames."""
        packer, blocks = self.plan.packer, self.plan.blocks
        if self.by_frames or self.plan.costs.least == self.plan.costs.most == 1:
            return np.diff(self.marks)
        counts, before = offsets_of(np.diff(blocks.bounds)[self.blocks]), []
        for mark in self.marks[:-1]:
            _, _, _, totals = self._around(mark, mark)
            place = int(np.searchsorted(totals, mark))
            before.append((counts[max(np.searchsorted(self.totals, mark) - 1, 0)] + place, totals[place]))
        records, costs = np.diff([*before, (counts[-1], self.totals[-1])], axis=0).T
        if isinstance(packer, Truncated):  # All but a record's last piece are full.
            return np.maximum((costs - records) * packer.length + records, costs)
        return costs if isinstance(packer, Frames) else records

    def share(self, number: int, windows: int, *, shares: int = 1) -> tuple[Ints, Records]:
        """Return the numbers of a share's records in their final order, and what the packer needs of them."""
        plan, (start, stop) = self.plan, (self.marks[number], self.marks[number + shares])
        blocks, numbers, block_of, totals = self._around(start, stop)
        first, last = np.searchsorted(totals, [start, stop]).tolist()
        trim = 0, 0
        if self.by_frames and start < stop:  # A record on the border is in both shares.
            first -= totals[first] > start
            trim = int(start - totals[first]), int(totals[last] - stop)
        elif number + shares == len(self.marks) - 1:
            last = len(numbers)  # With any that cost nothing.
        numbers, block_of = numbers[first:last], block_of[first:last]
        weights = plan.blocks.weights[blocks] * np.bincount(block_of, minlength=len(blocks))
        weights = weights / (plan.blocks.bounds[blocks + 1] - plan.blocks.bounds[blocks])
        middles = (np.cumsum(weights) - weights / 2) / max(weights.sum(), 1)
        window_of = np.minimum((middles * windows).astype(np.int64), windows - 1)[block_of]
        if plan.records.shuffle and not isinstance(plan.packer, Frames):
            shards = plan.blocks.shards[blocks][block_of]
            for a, b in itertools.pairwise(runs(window_of).tolist()):
                numbers[a:b] = numbers[a:b][interleaved(shards[a:b], self.draw.key("window", number, a))]
        draw = self.draw.branch("share", number)
        return numbers, replace(plan.records.take(numbers), draw=draw, windows=window_of, trim=trim)

    def pieces(self, steps: Ints, rank: int, *, only_full: bool) -> list[_Piece]:
        """Plan a share in so many steps. In the rare case that it needs more, plan tightly, in larger windows."""
        if not steps[rank]:
            return []
        windows, tight = self.windows, False
        while True:
            numbers, records = self.share(rank, windows)
            plan = self.plan.packer.plan(replace(records, tight=tight))
            if only_full or (tight and windows == 1) or plan.steps_alone() <= steps[rank]:
                return [_Piece(numbers, plan.alone(int(steps[rank]), only_full=only_full))]
            windows, tight = windows * 3 // 4 if tight else windows, True


@dataclass(frozen=True, eq=False)
class _OneWindow(Plan):
    """A corpus that one rank can fetch at once. It keeps the order of a full shuffle."""

    whole: Plan
    count: int

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        schedule = self.whole.schedule(rank, world_size, remainder, strict=strict)
        return replace(schedule, all_at_once=np.arange(self.count))

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        return replace(self, whole=self.whole.after(turn, remainder))


@dataclass(frozen=True, eq=False)
class _Shares(Plan):
    """The steps of each rank of one world size. Only those that are asked for are planned."""

    packer: Packer
    steps: Ints
    pieces: Callable[[int], list[_Piece]]
    dropped: Mapping[str, int]

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        steps = int(self.steps[rank]), int(self.steps.max())
        return _ShareSchedule(*steps, partial(self.pieces, rank), dropped=self.dropped)

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        if isinstance(self.packer, Truncated):
            raise no_other_world_size(turn)
        return _Rest(self, turn.steps)


@dataclass(frozen=True, eq=False)
class _Rest(_Regrouped):
    """What the ranks have left after `taken` steps, one rank's batches after another's."""

    before: _Shares
    taken: int

    @cached_property
    def _firsts(self) -> Ints:
        return offsets_of(np.maximum(self.before.steps - self.taken, 0))

    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan:
        total, dropped = int(self._firsts[-1]), self.before.dropped
        if remainder == "drop" and total % world_size:
            unit, total = _unit(self.before.packer), total - total % world_size
            lost = sum(piece.items() for piece in self._run(total, int(self._firsts[-1])))
            dropped = {unit: dropped.get(unit, 0) + lost}
        marks = total * np.arange(world_size + 1) // world_size
        steps = np.diff(marks) if remainder == "uneven" else np.full(world_size, -(-total // world_size))
        return _Shares(self.before.packer, steps, partial(self._pieces, marks, steps), dropped)

    def _pieces(self, marks: Ints, steps: Ints, rank: int) -> list[_Piece]:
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

    def _run(self, start: int, stop: int) -> list[_Piece]:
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

    plan_pieces: Callable[[], list[_Piece]]

    @cached_property
    def _pieces(self) -> list[_Piece]:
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
    def held_frames(self) -> int:
        return max((schedule.held_frames for _, schedule in self._pieces), default=0)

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
