"""Plans whose batches hold whole records."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.arrays import Hashes, Ints, offsets_of, runs, spread, stable_order
from stoker.plan.batches import Batches, BatchPlan
from stoker.plan.layout import Fetch, Layout, PerStream, Plan, fetches_of
from stoker.plan.order import Records, fractions, permutation, shuffle_within

_POOL_SPREAD = 0.02  # How far the lengths may differ that `Buckets` shuffles together. Less pads less.
_LEAST_ROUND_BATCHES = 6  # Keeping repeats apart sorts fewer records at a time, but no fewer than this.


@dataclass(frozen=True, eq=False)
class FullRows:
    """Adds empty rows to each batch, up to the most that its records allow."""

    rooms: Ints
    most: int  # The rows of a batch without records.

    def pad(self, layout: Layout) -> Layout:
        counts, rows = np.diff(layout.bounds), np.full(len(layout), self.most)
        np.minimum.at(rows, np.repeat(np.arange(len(layout)), counts), self.rooms[layout.records])
        bounds = offsets_of(rows)
        records = np.full(bounds[-1], -1)
        records[spread(bounds[:-1], counts)] = layout.records
        return replace(layout, records=records, bounds=bounds, keeps_shape=True)


@dataclass(frozen=True, eq=False)
class RecordPlan(BatchPlan):
    order: Ints  # Item `i` is record `order[i]`.
    item_windows: Ints | None
    multiple: PerStream = 1
    full_rows: FullRows | None = None
    end_to_end: bool = False
    planned: Collection[str] = ()
    unit = "records"

    def lay_out(self, items: Ints, bounds: Ints) -> Layout:
        layout = Layout(
            self.order[items],
            bounds,
            multiple=self.multiple,
            end_to_end=self.end_to_end,
            planned=self.planned,
        )
        return self.full_rows.pad(layout) if self.full_rows else layout

    def fetches(self, batches: Batches) -> list[Fetch]:
        assert batches.windows is not None and self.item_windows is not None
        items, steps = spread(batches.starts, batches.counts), np.arange(len(batches)).repeat(batches.counts)
        own, due = self.item_windows[items], batches.windows[steps]
        # A batch of a rare group reaches far ahead. It must not bring in whole windows early.
        return fetches_of(np.where(own > due + 1, due, own), self.order[items], steps, steps + 1)

    def hold_back(self, world_size: int) -> tuple[Plan, Ints]:
        # The spare step lets the source's last batches be split, however few records follow.
        used, unused = self.batches.whole_steps(world_size, spare_steps=int(world_size > 1))
        kept = self.layout(self.batches.take(unused)).records
        return replace(self, batches=self.batches.take(used)), kept[kept >= 0]


def _batches(stops: Ints) -> tuple[Ints, Ints]:
    counts = np.diff(stops, prepend=0)
    return stops - counts, counts


def plan_sequences(records: Records, rooms: Ints, full: int | None) -> RecordPlan:
    """Cut the records into batches as they come. `rooms` has the most rows that each one's batch may have."""
    from stoker.plan._kernels import cut_in_order

    return _as_they_come(records, lambda order, *arrays: cut_in_order(rooms[order], *arrays), full)


def plan_end_to_end(records: Records, max_records: int, max_frames: int) -> RecordPlan:
    from stoker.plan._kernels import cut_end_to_end

    def cut(order: Ints, segments: Ints, stops: Ints) -> int:
        return cut_end_to_end(records.lengths[order], segments, max_records, max_frames, stops)

    return _as_they_come(records, cut, None)


def _as_they_come(records: Records, cut: Callable[[Ints, Ints, Ints], int], full: int | None) -> RecordPlan:
    order, windows = records.ordered()
    moved, segments = records.by_group(order)
    if moved is not None:
        order, windows = order[moved], None if windows is None else windows[moved]
    stops = np.empty_like(order)
    starts, counts = _batches(stops[: cut(order, segments, stops)])
    batches = Batches(starts, counts, None if windows is None else windows[starts], full=full)
    if moved is not None:  # A batch comes when its first record would.
        batches = batches.take(np.argsort(moved[starts]))
    return RecordPlan(batches, order, windows)


def plan_buckets(records: Records, lengths: Ints, rooms: Ints, quadratic: float = 0.0) -> RecordPlan:
    """Cut batches of records of like padded `lengths`. Their number and sizes depend on the lengths alone."""
    from stoker.plan._kernels import cut_sorted

    order, windows = records.ordered(fixed_windows=True)
    sorted_apart = windows
    if records.originals is not None and not records.tight:
        sorted_apart = _rounds(records.originals[order], windows, rooms[order])
    moved = stable_order(int(lengths.max(initial=0)) - lengths[order])
    if records.capped:  # Another stream may leave less room than the length does.
        moved = moved[stable_order(rooms[order[moved]])]
    if sorted_apart is not None:
        moved = moved[stable_order(sorted_apart[moved])]
    by_group, segments = records.by_group(order[moved])
    moved = moved if by_group is None else moved[by_group]
    order, windows = order[moved], None if windows is None else windows[moved]
    if sorted_apart is not None:
        segments = np.union1d(segments, runs(sorted_apart[moved]))

    stops, pools = moved, np.zeros(len(order) + 1, np.int64)
    pool_spread = -1.0 if records.tight else _POOL_SPREAD
    count, pool_count = cut_sorted(lengths[order], rooms[order], segments, pool_spread, stops, pools)
    starts, counts = _batches(stops[:count])
    batches, turns = Batches(starts, counts, None if windows is None else windows[starts]), np.arange(count)
    if records.shuffle and count:
        pools = pools[: pool_count + 1]
        if records.windows is None:
            shuffle_within(order, pools, records.draw.key("pools"))
        else:  # The records came shuffled, with the shards taking turns.
            offsets = np.arange(pool_count).repeat(np.diff(pools)) * len(order)
            order = np.sort(order + offsets) - offsets
        turns = permutation(count, records.draw.key("batches"))
        widths = np.maximum.reduceat(lengths[order], starts)
        batches = replace(batches, costs=counts * widths * (1 + widths * quadratic))
    if batches.windows is not None:
        turns = turns[stable_order(batches.windows[turns])]
    return RecordPlan(batches.take(turns), order, windows)


def _rounds(originals: Hashes, windows: Ints | None, rooms: Ints) -> Ints:
    """Divide each window into rounds that have the same share of every corpus, and a record's repeats apart."""
    windows = np.zeros(len(rooms), np.int64) if windows is None else windows
    if not len(windows):
        return windows
    order = np.argsort(originals, kind="stable")
    order = order[stable_order(windows[order])]
    bounds = runs(originals[order], windows[order])
    counts, phases = np.diff(bounds), np.empty(len(order))
    turns = spread(np.zeros_like(counts), counts) + fractions(originals[order])
    phases[order] = turns / counts.repeat(counts)
    batches = (1 / rooms).sum() / (len(runs(windows)) - 1)
    rounds = max(min(int(counts.max()), int(batches) // _LEAST_ROUND_BATCHES), 1)
    return windows * rounds + np.minimum((phases * rounds).astype(np.int64), rounds - 1)
