"""CNTK's timeline: sweeps without a break between them, and a position that counts samples.

The timeline is a chain of legs, each one shuffle window of one sweep. A leg makes the next when it is first
needed, and only cursors refer to legs, so what has been read is freed. The items of a leg are sequences or,
in frame mode, single frames. Item number `i` of the timeline belongs to worker `i % workers`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Ints, offsets_of, runs
from stoker.core.errors import StokerError
from stoker.plan.frames import FramePlan
from stoker.plan.layout import Layout
from stoker.plan.order import Records

ENDLESS = 1 << 62
Flags = NDArray[np.bool_]


class Mark(NamedTuple):
    """Where a leg starts."""

    sweep: int = 0
    window: int = 0
    position: int = 0
    turn: int = 0  # The number of its first item, for dealing to workers.


class Limit(NamedTuple):
    """An item is delivered if it starts before both."""

    samples: int = ENDLESS
    sweeps: int = ENDLESS


class Worker(NamedTuple):
    rank: int = 0
    workers: int = 1

    def share(self, total: int) -> int:
        return total // self.workers + (self.rank < total % self.workers)


@dataclass(frozen=True, eq=False)
class SequenceItems:
    """Whole records in some order."""

    order: Ints
    firsts: Ints  # The position of each within the leg, followed by their total.

    def __len__(self) -> int:
        return len(self.order)

    def position(self, item: int) -> int:
        return int(self.firsts[item])

    def before(self, position: int) -> int:
        """Return how many items start before a position."""
        return len(self) if position >= self.firsts[-1] else int(self.firsts.searchsorted(position))

    def sizes(self, items: Ints) -> Ints:
        return self.firsts[items + 1] - self.firsts[items]

    def locate(self, items: Ints) -> tuple[Ints, Ints | None]:
        """Return the record of each item and, if it is a single frame, which."""
        return self.order[items], None


@dataclass(frozen=True, eq=False)
class FrameItems:
    """The frames of one window of a plan. The methods are those of `SequenceItems`."""

    plan: FramePlan
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def position(self, item: int) -> int:
        return item

    def before(self, position: int) -> int:
        return min(max(position, 0), len(self))

    def sizes(self, items: Ints) -> Ints:
        return np.ones_like(items)

    def locate(self, items: Ints) -> tuple[Ints, Ints | None]:
        layout = self.plan.lay_out(items + self.start, np.array([0, len(items)]))
        return layout.records, layout.starts


Items = SequenceItems | FrameItems


def sequence_windows(records: Records) -> Iterator[SequenceItems]:
    """Yield the shuffle windows of one sweep."""
    order, windows = records.ordered()
    for start, stop in pairwise([0, len(order)] if windows is None else runs(windows).tolist()):
        yield SequenceItems(order[start:stop], offsets_of(records.lengths[order[start:stop]]))


def frame_windows(plan: FramePlan) -> Iterator[FrameItems]:
    return (FrameItems(plan, *span) for span in pairwise(plan.window_bounds.tolist()))


@dataclass(eq=False)
class Leg:
    mark: Mark
    items: Items
    ends_sweep: bool
    content: Any  # What the records are read from.
    load: "Callable[[Mark], Leg]"
    invalid: Ints | None = None  # Records that take up their place on the timeline, but are not delivered.
    deals_anew: bool = False  # Whether every sweep's first item goes to worker 0.
    span: int = 1  # What it adds to the number of the window.
    _following: "Leg | None" = field(default=None, init=False, repr=False)

    @cached_property
    def end(self) -> Mark:
        """Where the next leg starts."""
        sweep, window, position, turn = self.mark
        position, turn = position + self.items.position(len(self.items)), turn + len(self.items)
        if self.ends_sweep:
            return Mark(sweep + 1, 0, position, 0 if self.deals_anew else turn)
        return Mark(sweep, window + self.span, position, turn)

    @property
    def following(self) -> "Leg":
        # Python 3.11's `cached_property` has one lock for all legs, and loading may read another timeline.
        if self._following is None:
            self._following = self.load(self.end)
        return self._following


class Cursor(NamedTuple):
    """The place before an item, or after a leg's last."""

    leg: Leg
    item: int

    @property
    def position(self) -> int:
        return self.leg.mark.position + self.leg.items.position(self.item)

    @property
    def sweeps(self) -> int:
        """How many sweeps lie wholly before it."""
        return (self.leg.end if self.item == len(self.leg.items) else self.leg.mark).sweep


def seek(leg: Leg, position: int) -> Cursor:
    """Return the place of the first item, from this leg on, that starts at `position` or later."""
    while position > leg.end.position:
        leg = leg.following
    return Cursor(leg, leg.items.before(position - leg.mark.position))


@dataclass(frozen=True, eq=False)
class Run:
    """Some items, which may lie in several legs."""

    legs: Sequence[Leg]
    leg: Ints  # Which of them each item is in.
    items: Ints
    sizes: Ints

    def __len__(self) -> int:
        return len(self.items)

    def take(self, which: Ints | slice) -> "Run":
        return Run(self.legs, self.leg[which], self.items[which], self.sizes[which])

    def cursor(self, i: int, *, after: bool = False) -> Cursor:
        return Cursor(self.legs[self.leg[i]], int(self.items[i]) + after)

    def sweeps(self, which: Ints, after: Flags | bool) -> Ints:
        """Return `cursor(i, after=after).sweeps` for several items."""
        facts = np.array([(leg.mark.sweep, leg.end.sweep, len(leg.items)) for leg in self.legs])
        own: Ints = facts[self.leg[which]]
        return np.where(self.items[which] + after == own[:, 2], own[:, 1], own[:, 0])

    def by_leg(self) -> Iterator[tuple[Leg, Ints | slice]]:
        """Yield each leg that has items, and which they are."""
        if len(self.legs) == 1:
            yield self.legs[0], slice(None)
            return
        order = np.argsort(self.leg, kind="stable")
        for start, stop in pairwise(runs(self.leg[order]).tolist()):
            yield self.legs[self.leg[order[start]]], order[start:stop]

    def valid(self) -> Flags:
        valid = np.ones(len(self), bool)
        for leg, which in self.by_leg():
            if leg.invalid is not None:
                valid[which] = ~np.isin(leg.items.locate(self.items[which])[0], leg.invalid)
        return valid


def ahead(
    cursor: Cursor, limit: Limit, worker: Worker, samples: int, count: int
) -> tuple[Run, Cursor | None]:
    """Return a worker's next items: at least `samples` in size and `count` in number, if the limit allows.

    If no other item of the worker's comes before the limit, the place of the limit is returned too.
    """
    (leg, item), (rank, workers) = cursor, worker
    legs, parts, sizes = list[Leg](), list[Ints](), list[Ints]()
    end = None
    while samples > 0 or count > 0:
        stop = max(
            leg.items.before(limit.samples - leg.mark.position) * (leg.mark.sweep < limit.sweeps), item
        )
        first = item + (rank - leg.mark.turn - item) % workers
        if first < stop:
            likely = -(-samples * len(leg.items) // (leg.end.position - leg.mark.position))
            item = min(first + (max(likely, count) - 1) * workers + 1, stop)
            legs.append(leg)
            parts.append(np.arange(first, item, workers))
            sizes.append(leg.items.sizes(parts[-1]))
            samples, count = samples - int(sizes[-1].sum()), count - len(parts[-1])
        elif stop < len(leg.items) or leg.end.position >= limit.samples or leg.end.sweep >= limit.sweeps:
            end = Cursor(leg, stop)
            break
        elif leg.ends_sweep and leg.deals_anew and (total := leg.mark.turn + len(leg.items)) <= rank:
            raise StokerError(f"a sweep has {total} sequences, which leaves none for partition {rank}")
        else:
            leg, item = leg.following, 0
    distinct = {leg: number for number, leg in enumerate(dict.fromkeys(legs))}
    numbers = np.repeat(np.array([distinct[leg] for leg in legs], np.int64), [len(part) for part in parts])
    nothing = [np.zeros(0, np.int64)]
    return Run(
        list(distinct), numbers, np.concatenate(parts or nothing), np.concatenate(sizes or nothing)
    ), end


class Queued(NamedTuple):
    """A sequence that a slot has taken from the timeline, and not finished."""

    slot: int  # -1 while it waits for one.
    at: Cursor
    done: int  # The samples already delivered.
    ends_sweep: bool
    new_in_slot: bool  # Whether the slot has yet to deliver any of it.


class Place(NamedTuple):
    """All that decides what comes next."""

    cursor: Cursor
    queued: tuple[Queued, ...] = ()


class Pieces(NamedTuple):
    """For each row of truncated minibatches: its samples, its slot, and whether it is new in that slot."""

    starts: Ints
    counts: Ints
    slots: Ints
    resets: Flags
    width: int

    def take(self, rows: Ints | slice) -> "Pieces":
        return Pieces(self.starts[rows], self.counts[rows], self.slots[rows], self.resets[rows], self.width)


@dataclass(frozen=True, eq=False)
class Cut:
    """Some minibatches in a row."""

    rows: Run
    bounds: Ints
    ends_sweep: list[bool]
    after: Callable[[int], Place]  # The place after each.
    pieces: Pieces | None = None

    def __len__(self) -> int:
        return len(self.ends_sweep)

    def part(self, start: int, stop: int) -> "Cut":
        """Return the minibatches `start .. stop`."""
        if start == 0 and stop >= len(self):
            return self
        bounds = self.bounds[start : stop + 1]
        rows, after = slice(bounds[0], bounds[-1]), self.after
        pieces = self.pieces and self.pieces.take(rows)
        return Cut(
            self.rows.take(rows),
            bounds - bounds[0],
            self.ends_sweep[start:stop],
            lambda k: after(start + k),
            pieces,
        )

    def layout(self) -> Layout:
        """Return the rows. Each record is numbered as in its own leg."""
        records, frames = np.empty((2, len(self.rows)), np.int64)
        single = False
        for leg, which in self.rows.by_leg():
            records[which], starts = leg.items.locate(self.rows.items[which])
            if starts is not None:
                frames[which], single = starts, True
        if pieces := self.pieces:
            return Layout(
                records, self.bounds, pieces.starts, pieces.counts, pieces.width, resets=pieces.resets
            )
        if single:
            return Layout(records, self.bounds, frames, self.rows.sizes, width=1, single_frames=True)
        return Layout(records, self.bounds)


def cut_sequences(place: Place, limit: Limit, worker: Worker, share: int, count: int) -> Cut | None:
    """Return 1 to `count` minibatches whose sizes add up to at most `share` each, or `None` at the end."""
    from stoker.cntk._timeline_kernels import cut_by_sum

    run, end = ahead(place.cursor, limit, worker, share * count, count)
    stops = np.empty(count, np.int64)
    stops = stops[: cut_by_sum(run.sizes, share, end is not None, stops)]
    if not len(stops):
        return None
    bounds = np.concatenate(([0], stops))
    run_ends = int(stops[-1]) == len(run)
    # With room to spare, a worker passes over others' items, up to its own next one or the limit.
    full = np.add.reduceat(run.sizes[: stops[-1]], bounds[:-1]) >= share
    last = end if run_ends and not full[-1] else None
    places = np.minimum(stops - full, len(run) - 1)
    sweeps = np.concatenate(([place.cursor.sweeps], run.sweeps(places, full)))
    if last:
        sweeps[-1] = last.sweeps

    def after(k: int) -> Place:
        return Place(last if last and k == len(stops) - 1 else run.cursor(places[k], after=bool(full[k])))

    rows = run.take(slice(stops[-1]))
    if any(leg.invalid is not None for leg in rows.legs):
        valid = rows.valid()
        rows, bounds = rows.take(np.flatnonzero(valid)), offsets_of(valid)[bounds]
    return Cut(rows, bounds, (sweeps[1:] > sweeps[:-1]).tolist(), after)
