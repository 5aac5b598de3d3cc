"""Plans whose batches hold single frames.

The records are laid end to end, and that line of frames is cut into windows. A keyed bijection shuffles each
window, so that billions of frames need no stored permutation.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from stoker.core.arrays import Hashes, Ints, grouped, offsets_of
from stoker.core.seeds import hashed
from stoker.plan.batches import Batches, BatchPlan
from stoker.plan.layout import Fetch, Layout
from stoker.plan.order import Records, permutation

_FRAMES_IN_ORDER = 1 << 16  # The window when nothing is shuffled: it only bounds what is kept decoded.


@dataclass(frozen=True, eq=False)
class FramePlan(BatchPlan):
    order: Ints
    firsts: Ints  # Where each record of `order` starts on the line.
    window_bounds: Ints
    keys: Hashes  # One for each window, or none if nothing is shuffled.
    guide: Ints  # The record at every position that is a multiple of `2**shift`.
    shift: int
    decoded_frames: int
    unit = "frames"

    def lay_out(self, items: Ints, bounds: Ints) -> Layout:
        from stoker.plan._kernels import locate_frames, shuffle_positions

        positions, found, frames = items, np.empty_like(items), np.empty_like(items)
        if len(self.keys):
            shuffle_positions(items, self.window_bounds, self.keys, positions := np.empty_like(items))
        locate_frames(positions, self.firsts, self.guide, self.shift, found, frames)
        return Layout(self.order[found], bounds, frames, np.ones_like(items), width=1, single_frames=True)

    def fetches(self, batches: Batches) -> list[Fetch]:
        assert batches.windows is not None
        fetches = []
        for steps in grouped(batches.windows):
            start, stop = self.window_bounds[batches.windows[steps[0]] :][:2]
            first, last = np.searchsorted(self.firsts, [start, stop - 1], "right") - 1
            fetches.append(Fetch(int(steps[0]), int(steps[-1]) + 1, self.order[first : last + 1]))
        return fetches


def plan_frames(records: Records, size: int) -> FramePlan:
    total = int(records.lengths.sum())
    window = records.window_frames or records.max_decoded_frames or total
    if records.windows is not None:
        order = np.arange(len(records))
        even = -(-total // (int(records.windows.max(initial=0)) + 1))
        window = records.window_frames or min(window, even)
    elif not records.shuffle:
        order, window = np.arange(len(records)), _FRAMES_IN_ORDER
    elif records.window_frames:
        order = records.in_blocks(records.draw)
    else:
        order = permutation(len(records), records.draw.key("order"))
    moved, segments = records.by_group(order)
    order = order if moved is None else order[moved]
    firsts = offsets_of(records.lengths[order])
    end = total - records.trim[1]
    edges = np.unique(firsts[segments].clip(records.trim[0], end))  # Of the groups that have frames.
    share = window // max(len(edges) - 1, 1) if window < total else total  # Groups have a window each.
    window = max(-(-share // size), 1) * size

    def every(step: int) -> Ints:
        spans = itertools.pairwise(edges)
        return np.concatenate([*(np.arange(start, stop, step) for start, stop in spans), [end]])

    cuts, window_bounds = every(size), every(window)
    starts = cuts[:-1]
    batches = Batches(starts, np.diff(cuts), np.searchsorted(window_bounds, starts, "right") - 1, full=size)
    if len(edges) > 2:  # Each group is spread evenly over the epoch.
        groups = np.searchsorted(edges, starts, "right") - 1
        shares = (starts - edges[groups] + size / 2) / np.diff(edges)[groups]
        batches = batches.take(np.argsort(shares, kind="stable"))
    keys = hashed(records.draw.key("frames"), np.arange((len(window_bounds) - 1) * records.shuffle))
    shift = (total // max(len(order), 1)).bit_length()
    marks = np.arange((total >> shift) + 2) << shift
    guide = np.minimum(np.searchsorted(firsts, marks, "right"), len(order)) - 1
    decoded = min(window * (len(edges) - 1), total)
    return FramePlan(batches, order, firsts, window_bounds, keys, guide, shift, decoded)
