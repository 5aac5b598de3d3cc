"""Plans whose batches hold whole records."""

from dataclasses import dataclass, replace

import numpy as np

from stoker.core.arrays import Ints, offsets_of, runs, spread
from stoker.plan.layout import Layout, Plan
from stoker.plan.order import Records, permutation, shuffle_within, stable_order
from stoker.plan.sharing import Batches, BatchPlan

_NO_LIMIT = 2**62


@dataclass(frozen=True, eq=False)
class FullRows:
    """Adds empty rows to each batch, up to the most that its padded length allows."""

    lengths: Ints
    max_records: int | None
    max_frames: int | None
    quadratic_frames: float | None = None

    def pad(self, layout: Layout) -> Layout:
        counts, longest = np.diff(layout.bounds), np.ones(len(layout), np.int64)
        np.maximum.at(longest, np.repeat(np.arange(len(layout)), counts), self.lengths[layout.records])
        widths, rows = padded(longest, layout.multiple), np.full(len(layout), self.max_records or _NO_LIMIT)
        if self.max_frames:
            costs = widths + widths * widths * (1 / self.quadratic_frames if self.quadratic_frames else 0.0)
            rows = np.clip((self.max_frames / costs).astype(np.int64), 1, rows)
        bounds = offsets_of(rows)
        records = np.full(bounds[-1], -1)
        records[spread(bounds[:-1], counts)] = layout.records
        return replace(layout, records=records, bounds=bounds, keeps_shape=True)


@dataclass(frozen=True, eq=False)
class RecordPlan(BatchPlan):
    order: Ints  # Item `i` is record `order[i]`.
    multiple: int
    full_rows: FullRows | None = None
    unit = "records"

    def lay_out(self, items: Ints, bounds: Ints) -> Layout:
        layout = Layout(self.order[items], bounds, multiple=self.multiple)
        return self.full_rows.pad(layout) if self.full_rows else layout

    def hold_back(self, world_size: int) -> tuple[Plan, Ints]:
        # The spare step lets the stream's last batches be split, however few records follow.
        used, unused = self.batches.whole_steps(world_size, spare_steps=int(world_size > 1))
        kept = self.layout(self.batches.take(unused)).records
        return replace(self, batches=self.batches.take(used)), kept[kept >= 0]


def padded(lengths: Ints, multiple: int) -> Ints:
    """Return the lengths rounded up to a multiple."""
    return lengths if multiple == 1 else -(-lengths // multiple) * multiple


def _batches(stops: Ints) -> tuple[Ints, Ints]:
    counts = np.diff(stops, prepend=0)
    return stops - counts, counts


def plan_sequences(records: Records, size: int | None, max_frames: int | None, multiple: int) -> RecordPlan:
    """Cut the records into batches as they come."""
    from stoker.plan._kernels import cut_in_order

    order, windows = records.ordered()
    moved, segments = records.by_group(order)
    order = order if moved is None else order[moved]
    stops, lengths = np.empty_like(order), padded(np.maximum(records.lengths[order], 1), multiple)
    count = cut_in_order(lengths, segments, size or _NO_LIMIT, max_frames or _NO_LIMIT, stops)
    starts, counts = _batches(stops[:count])
    turns = starts if moved is None else moved[starts]  # A batch comes when its first record would.
    batches = Batches(
        starts, counts, None if windows is None else windows[turns], full=None if max_frames else size
    )
    return RecordPlan(batches if moved is None else batches.take(np.argsort(turns)), order, multiple)


def plan_buckets(
    records: Records, max_frames: int, max_records: int | None, quadratic_frames: float | None, multiple: int
) -> RecordPlan:
    """Cut batches of records of like length. Their number and sizes depend on the lengths alone."""
    from stoker.plan._kernels import cut_sorted

    order, windows = records.ordered(fixed_windows=True)
    lengths = padded(np.maximum(records.lengths, 1), multiple)
    longest = int(lengths.max(initial=0))
    keys = longest - lengths[order]
    keys += 0 if windows is None else windows * (longest + 1)
    order = order[stable_order(keys)]
    moved, segments = records.by_group(order)
    order = order if moved is None else order[moved]
    if windows is not None:
        windows = windows if moved is None else windows[moved]
        segments = np.union1d(segments, runs(windows))

    stops, pools = keys, np.zeros(len(order) + 1, np.int64)
    quadratic = 1 / quadratic_frames if quadratic_frames else 0.0
    limits = (max_records or _NO_LIMIT, max_frames, quadratic)
    count, pool_count = cut_sorted(lengths[order], segments, *limits, stops, pools)
    starts, counts = _batches(stops[:count])
    windows = None if windows is None else windows[starts]
    turns, costs = np.arange(count), None
    if records.shuffle and count:
        shuffle_within(order, pools[: pool_count + 1], records.draw.key("pools"))
        turns = permutation(count, records.draw.key("batches"))
        widths = np.maximum.reduceat(lengths[order], starts)
        costs = counts * widths * (1 + widths * quadratic)
    turns = turns if windows is None else turns[stable_order(windows[turns])]
    return RecordPlan(Batches(starts, counts, windows, costs).take(turns), order, multiple)
