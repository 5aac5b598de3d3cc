"""Sharing batches among ranks, so that all take the same number of steps without talking to each other."""

import heapq
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of, runs, spread
from stoker.core.errors import StokerError
from stoker.plan.layout import Fetch, Layout, Plan, Remainder, Schedule, Turn, WholePlan

_STEPS_REGROUPED = 64  # Batches trade places only within so many steps, which keeps the order random.

UNEVEN_ADVICE = 'Use remainder="drop" to leave out the last few, or remainder="uneven" for evaluation.'


@dataclass(frozen=True, eq=False)
class Batches:
    """Batch `k` is items `starts[k] .. starts[k] + counts[k]`. An item is a record or a frame."""

    starts: Ints
    counts: Ints
    windows: Ints | None = None
    costs: Array | None = None  # If given, each step gets batches of like cost.
    full: int | None = None  # The count that batches are meant to have, if there is one.

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, which: Array | slice) -> "Batches":
        windows = None if self.windows is None else self.windows[which]
        costs = None if self.costs is None else self.costs[which]
        return Batches(self.starts[which], self.counts[which], windows, costs, self.full)

    def whole_steps(self, world_size: int, spare_steps: int = 0) -> tuple[Ints, Ints]:
        """Return which batches make whole steps of full batches, and which are left over."""
        used = np.arange(len(self)) if self.full is None else np.flatnonzero(self.counts == self.full)
        used = used[: max(len(used) // world_size - spare_steps, 0) * world_size]
        return used, np.setdiff1d(np.arange(len(self)), used, assume_unique=True)

    def regrouped(self, world_size: int) -> "Batches":
        """Return the batches with those of like cost side by side."""
        steps = len(self) // world_size
        if self.costs is None or world_size == 1 or not steps:
            return self
        spans = np.arange(steps) // _STEPS_REGROUPED
        if self.windows is not None:
            counts = np.diff(runs(spans + self.windows[::world_size][:steps] * steps))
            spans = np.repeat(np.arange(len(counts)), counts)
        grid = np.lexsort((self.costs[: steps * world_size], np.repeat(spans, world_size))).reshape(steps, -1)
        grid = grid[np.argsort(grid.min(axis=1))]
        return self.take(np.concatenate([grid.ravel(), np.arange(grid.size, len(self))]))

    def split_for(self, world_size: int) -> "Batches":
        """Return the batches with the last ones split until their number divides evenly."""
        needed = -len(self) % world_size
        spare = np.cumsum(self.counts[::-1] - 1)
        reach = max(len(self) % world_size, int(np.searchsorted(spare, needed)) + 1)
        return self.split(needed, min(reach, len(self)))

    def split(self, needed: int, reach: int) -> "Batches":
        """Return `needed` more batches, by splitting the largest of the last `reach`.

        If there are too few items for that, empty batches make up the number.
        """
        if not needed:
            return self
        splits = np.ones(len(self), np.int64)
        largest = len(self) - 1 - np.argsort(-self.counts[::-1][:reach], kind="stable")[:needed]
        heap = [(-float(self.counts[k]), -k) for k in largest.tolist() if self.counts[k] > 1]
        heapq.heapify(heap)
        while needed and heap:
            k = -heapq.heappop(heap)[1]
            splits[k], needed = splits[k] + 1, needed - 1
            if splits[k] < self.counts[k]:
                heapq.heappush(heap, (-float(self.counts[k] / splits[k]), -k))
        shares = splits.copy()
        splits[-1] += needed
        whole = np.repeat(np.arange(len(self)), splits)
        split, part, shares = self.take(whole), spread(np.zeros_like(splits), splits), shares[whole]
        first, last = (split.counts * np.minimum(part + i, shares) // shares for i in (0, 1))
        return replace(split, starts=split.starts + first, counts=last - first)

    def for_ranks(self, world_size: int, remainder: Remainder) -> tuple["Batches", int]:
        """Return the batches in the order in which the ranks take them in turn, and how many are taken."""
        if remainder == "drop":
            used, unused = self.whole_steps(world_size)
            numbered = replace(self, starts=np.arange(len(self))).take(used).regrouped(world_size)
            return self.take(np.concatenate([numbered.starts, unused])), len(used)
        batches = self.regrouped(world_size)
        batches = batches.split_for(world_size) if remainder == "split" else batches
        return batches, len(batches)


@dataclass(frozen=True, eq=False)
class BatchPlan(WholePlan):
    """A plan whose batches are independent, so that any rank can take any of them."""

    batches: Batches
    unit: ClassVar[str]

    @abstractmethod
    def lay_out(self, items: Ints, bounds: Ints) -> Layout:
        """Return the layout of batches made of these items."""

    @abstractmethod
    def fetches(self, batches: Batches) -> list[Fetch]:
        """Return what a rank whose steps are these batches should fetch ahead."""

    def layout(self, batches: Batches) -> Layout:
        return self.lay_out(spread(batches.starts, batches.counts), offsets_of(batches.counts))

    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        ordered, used = self.batches.for_ranks(world_size, remainder)
        if strict and not ordered.counts.all():
            raise StokerError(
                f"{world_size} ranks cannot take equal steps: {self.batches.counts.sum():,} {self.unit} in "
                f"{len(self.batches):,} batches cannot be split into {len(ordered):,}. {UNEVEN_ADVICE}"
            )
        own = ordered.take(np.arange(rank, used, world_size))
        dropped = {self.unit: int(ordered.counts[used:].sum())} if used < len(ordered) else {}
        return BatchSchedule(len(own), -(-used // world_size), self, own, dropped=dropped)

    def after(self, turn: Turn, remainder: Remainder) -> Plan:
        ordered, used = self.batches.for_ranks(turn.world_size, remainder)
        rest = ordered.take(slice(min(turn.steps * turn.world_size, used), None))
        return replace(self, batches=rest.take(rest.counts > 0))

    def steps_alone(self, *, only_full: bool = False) -> int:
        return len(self.batches.whole_steps(1)[0]) if only_full else len(self.batches)

    def alone(self, steps: int, *, only_full: bool = False) -> "BatchSchedule":
        batches = self.batches.take(self.batches.whole_steps(1)[0][:steps]) if only_full else self.batches
        return BatchSchedule(steps, steps, self, batches.split(steps - len(batches), len(batches)))


@dataclass(frozen=True, eq=False)
class BatchSchedule(Schedule):
    plan: BatchPlan
    batches: Batches

    @property
    def windows(self) -> Ints | None:
        return self.batches.windows

    @property
    def decoded_frames(self) -> int:
        return self.plan.decoded_frames or 0

    def fetches(self) -> list[Fetch]:
        return [] if self.windows is None else self.plan.fetches(self.batches)

    def layout(self, start: int, stop: int) -> Layout:
        return self.plan.layout(self.batches.take(slice(start, stop)))
