"""The order by blocks, in which a rank plans and reads only its own share of an epoch.

1. The blocks are put in a random line, in which the shards take turns.
2. The line is cut into a share of equal cost for each rank, and each share into windows of whole blocks.
3. A rank shuffles the records of each of its windows, and has the packer plan them as if it were alone.
4. All ranks work out one number of steps from the blocks' costs, and split some batches to reach it.
"""

import itertools
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints, offsets_of, runs
from stoker.core.seeds import EpochSeed
from stoker.core.threads import map_threads
from stoker.io.derived import distinct, remembered
from stoker.plan.blocks import Blocks
from stoker.plan.layout import Plan, Remainder, Schedule, Turn
from stoker.plan.order import Records, interleaved
from stoker.plan.packers import Buckets, Frames, Packer, Truncated
from stoker.plan.shares import PlanForRanks, SharePlan, StepRun, plan_all

# A checkpoint within an epoch relies on these: a change needs a new checkpoint version.
_MOST_COUNTED = 1 << 18  # With so few records, it is quick to plan every share just to count its steps.
_SAMPLED_WINDOWS, _SAMPLED_RECORDS = 16, 1 << 18  # At most, to learn what a window adds to the steps.
_SPARE_STEPS, _SPARE_SHARE = 0.25, 0.005  # For each window, and of all: room for chance.
_MOST_GROWTH = 4  # Windows that are so many times as large always make up for bad luck.


class Costs(NamedTuple):
    """What records take of a step, in the packer's unit."""

    least: int
    most: int
    blocks: Ints


def costs_of(packer: Packer, records: Records, blocks: Blocks) -> Costs:
    found = remembered(_costs_of, packer, _sizes(records), blocks)
    return Costs(int(found[0]), int(found[1]), found[2:])


def _sizes(records: Records) -> Records:
    """Return all that costs depend on."""
    return Records(records.lengths, EpochSeed(), capped=records.capped)


def _costs_of(packer: Packer, records: Records, blocks: Blocks) -> Ints:
    def of(portion: tuple[slice, Ints]) -> tuple[int, int, Ints]:
        places, starts = portion
        costs = packer.costs(records.take(places if blocks.order is None else blocks.order[places]))
        return costs.min(), costs.max(), np.add.reduceat(costs, starts)

    least, most, sums = zip(*map_threads(of, blocks.portions()), strict=True)
    return np.concatenate([[min(least), max(most)], *sums])


@dataclass(frozen=True, eq=False)
class BlockPlan(PlanForRanks):
    packer: Packer
    records: Records
    blocks: Blocks
    costs: Costs
    window: int  # In the unit of the blocks' weights.
    enough: dict[int, int] = field(default_factory=dict)  # Steps by world size. Epochs may share it.

    def for_ranks(self, world_size: int, remainder: Remainder) -> Plan:
        packer, records = self.packer, self.records
        windows = max(round(int(self.blocks.weights.sum()) / world_size / self.window), 1)
        if world_size == windows == 1:
            return _OneWindow(self._whole(), len(records))
        if world_size not in self.enough:
            self.enough[world_size] = int(
                remembered(_enough_steps, replace(self, enough={}), world_size, windows)[0]
            )
        line = _Line(self, records.draw, world_size, windows)
        only_full = remainder == "drop" and packer.full is not None
        items = line.items()
        if packer.full and records.groups is None:
            steps = items // packer.full if only_full else -(-items // packer.full)
        elif not only_full and (enough := self.enough[world_size]) and enough <= items.min():
            steps = np.full(world_size, enough)
        else:
            steps = remembered(_count_steps, replace(self, enough={}), world_size, windows, only_full).copy()
        dropped = 0
        if only_full:
            steps[:] = steps.min()
            dropped = int(items.sum() - steps.sum() * packer.full)
        elif remainder != "uneven":
            steps[:] = steps.max()
            if (items < steps).any():  # Such as with batches of one. A plan of all records may yet do it.
                return self._whole()
        planned = partial(line.planned, steps, only_full=only_full)
        return SharePlan(packer, steps, planned, {packer.unit: dropped} if dropped else {})

    def _whole(self) -> Plan:
        return plan_all(self.packer, replace(self.records, window_frames=None))


def _enough_steps(plan: BlockPlan, world_size: int, windows: int) -> Ints:
    """Return steps that every share fits in, and that are the same in every epoch, or 0 to count them.

    They suffice for certain if a share is planned tightly, and as a rule if it is planned in its windows.
    """
    packer, records, costs = plan.packer, plan.records, plan.costs
    if len(records) <= _MOST_COUNTED and not isinstance(packer, Buckets):
        return np.array([0])
    step, slack = packer.capacity(costs.least, costs.most)
    groups = 1 if records.groups is None else len(distinct(records.groups))
    cost = (int(costs.blocks.sum()) / world_size + costs.most) / step
    certain = int(cost + groups * slack)
    if packer.full or packer.cuts_records:  # Windows add nothing.
        return np.array([certain])
    if not (records.shuffle or isinstance(packer, Buckets)):  # Planning tightly would change the order.
        return np.array([0])

    total = world_size * windows
    sampled = min(max(total * _SAMPLED_RECORDS // len(records), 1), _SAMPLED_WINDOWS, total)
    line = _Line(plan, EpochSeed(records.draw.seed), total, 1)
    _, sample = line.share(0, sampled, shares=sampled)
    added = packer.plan(sample).steps_alone() - packer.costs(sample).sum() / step
    for_window = max(added / sampled + _SPARE_STEPS, slack / _MOST_GROWTH)
    return np.array([max(int(np.ceil(cost * (1 + _SPARE_SHARE) + windows * for_window)), certain)])


def _count_steps(plan: BlockPlan, world_size: int, windows: int, only_full: bool) -> Ints:
    line = _Line(plan, plan.records.draw, world_size, windows)
    plans = (plan.packer.plan(line.share(rank, windows)[1]) for rank in range(world_size))
    return np.array([each.steps_alone(only_full=only_full) for each in plans])


class _Line:
    """The blocks in the order of one epoch, cut into `count` shares of equal cost."""

    def __init__(self, plan: BlockPlan, draw: EpochSeed, count: int, windows: int) -> None:
        self.plan, self.draw, self.windows = plan, draw, windows
        blocks, shuffle = plan.blocks, plan.records.shuffle
        self.blocks = interleaved(blocks.shards, draw.key("blocks")) if shuffle else np.arange(len(blocks))
        self.totals = offsets_of(plan.costs.blocks[self.blocks])
        self.marks = [int(self.totals[-1]) * k // count for k in range(count + 1)]
        self.by_frames = isinstance(plan.packer, Frames) and plan.records.groups is None

    def _around(self, start: int, stop: int) -> tuple[slice, Ints, Ints]:
        """Return the part of the line that touches these costs, its records, and the cost before each."""
        first = max(int(np.searchsorted(self.totals, start)) - 1, 0)
        part = slice(first, int(np.searchsorted(self.totals, stop, "right")))
        numbers = self.plan.blocks.records(self.blocks[part])
        totals = offsets_of(self.plan.packer.costs(_sizes(self.plan.records).take(numbers)))
        return part, numbers, totals + self.totals[first]

    def items(self) -> Ints:
        """Return how many steps each share can be split into at most: its records, or its frames."""
        packer = self.plan.packer
        if self.by_frames or self.plan.costs.least == self.plan.costs.most == 1:
            return np.diff(self.marks).astype(np.int64)
        firsts, borders = offsets_of(np.diff(self.plan.blocks.bounds)[self.blocks]), []
        for mark in self.marks:
            part, _, totals = self._around(mark, mark)
            place = int(np.searchsorted(totals, mark))
            borders.append((firsts[part.start] + place, totals[place]))
        records, costs = (np.diff(column).astype(np.int64) for column in zip(*borders, strict=True))
        if isinstance(packer, Truncated):  # All but a record's last piece are full.
            return np.maximum((costs - records) * packer.length + records, costs)
        return costs if isinstance(packer, Frames) else records

    def share(self, number: int, windows: int, *, shares: int = 1) -> tuple[Ints, Records]:
        """Return the numbers of a share's records in their final order, and what the packer needs of them."""
        plan, (start, stop) = self.plan, (self.marks[number], self.marks[number + shares])
        part, numbers, totals = self._around(start, stop)
        blocks = self.blocks[part]
        counts = plan.blocks.bounds[blocks + 1] - plan.blocks.bounds[blocks]
        first, last = np.searchsorted(totals, [start, stop]).tolist()
        trim = 0, 0
        if self.by_frames and start < stop:  # A record on the border is in both shares.
            first -= totals[first] > start
            trim = int(start - totals[first]), int(totals[last] - stop)
        numbers, block_of = numbers[first:last], np.arange(len(blocks)).repeat(counts)[first:last]
        weights = plan.blocks.weights[blocks] / counts * np.bincount(block_of, minlength=len(blocks))
        middles = (np.cumsum(weights) - weights / 2) / max(weights.sum(), 1)
        window_of = np.minimum((middles * windows).astype(np.int64), windows - 1)[block_of]
        if plan.records.shuffle and not isinstance(plan.packer, Frames):
            shards = plan.blocks.shards[blocks][block_of]
            for a, b in itertools.pairwise(runs(window_of).tolist()):
                numbers[a:b] = numbers[a:b][interleaved(shards[a:b], self.draw.key("window", number, a))]
        draw = self.draw.branch("share", number)
        return numbers, replace(plan.records.take(numbers), draw=draw, windows=window_of, trim=trim)

    def planned(self, steps: Ints, rank: int, *, only_full: bool) -> list[StepRun]:
        """Plan a share in so many steps. In the rare case that it needs more, plan tightly, in larger windows."""
        if not steps[rank]:
            return []
        windows, tight = self.windows, False
        while True:
            numbers, records = self.share(rank, windows)
            plan = self.plan.packer.plan(replace(records, tight=tight))
            if only_full or (tight and windows == 1) or plan.steps_alone() <= steps[rank]:
                return [StepRun(numbers, plan.alone(int(steps[rank]), only_full=only_full))]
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
