"""Which order a table is read in, and how large its blocks and windows are.

A checkpoint within an epoch relies on these sizes, and is refused if they give other blocks.
"""

from typing import Literal, NamedTuple

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Ints
from stoker.core.seeds import EpochSeed
from stoker.io.derived import in_portions, remembered, summary
from stoker.plan.block_plan import BlockPlan, costs_of
from stoker.plan.blocks import MOST_BLOCKS, MOST_SHUFFLED, Blocks, count_shards, cut_blocks
from stoker.plan.order import Records
from stoker.plan.packers import Packer
from stoker.source.places import Places
from stoker.source.table import Table

OrderOption = Literal["auto", "records", "blocks"]

BLOCK_BYTES = 1_850_000  # At least. Smaller blocks mix better, but should bring 15 typical records a request.
WINDOW_BYTES = 1 << 28  # For records up to the typical size. Larger ones get less, down to the least.
_TYPICAL_RECORD_BYTES, _LEAST_WINDOW_BYTES = 100_000, 1 << 26
_BLOCK_RECORDS = 20  # A small corpus has smaller blocks, down to this,
_FEWEST_BLOCKS = 4096  # so as to have this many.
_WINDOW_BLOCKS = 6  # At least.
_WINDOW_BATCHES = 20  # Fewer would pad much,
_MOST_WINDOW_BYTES = 1 << 29  # but they may not take more than this.
_RUN_RECORDS, _WINDOW_OF_RUNS = 16, 1 << 16


class Order(NamedTuple):
    """How an epoch is shuffled.

    - "records": all of them at once, or within `window_frames` for all ranks together.
    - "version 1": the same, as checkpoints of that version expect it. `version_1.py` has the differences.
    - "blocks": by the places of `stream`, with each window fetched ahead.
    - "runs": by short runs of record numbers, in large windows. It serves huge corpora on fast disks.
    """

    name: str = "records"
    stream: str = ""

    @property
    def by_blocks(self) -> bool:
        return self.name in ("blocks", "runs")

    @property
    def is_version_1(self) -> bool:
        return self.name.startswith("version 1")

    def draw(self, seed: int, epoch: int, *, shuffle: bool) -> EpochSeed:
        if self.is_version_1:
            return EpochSeed(seed, epoch, version_1=True)
        return EpochSeed(seed, epoch, shuffle_shards=shuffle, in_runs=self.name == "blocks")


def choose_order(table: Table, by: str, option: OrderOption, *, windowed: bool) -> Order:
    """Return the order that suits a table. Every rank comes to the same."""
    if option == "records":
        return Order()
    places = {name: found for name, column in table.columns.items() if (found := column.places())}
    slow = {name: found for name, found in places.items() if found.slow}
    if slow or windowed or (places and option == "blocks"):
        choice = slow or places
        return Order("blocks", max(choice, key=lambda name: summary(choice[name].sizes).total, default=by))
    return Order("runs") if option == "blocks" or len(table) > MOST_SHUFFLED else Order()


def plan_by_blocks(table: Table, order: Order, packer: Packer, records: Records) -> BlockPlan:
    count = len(records)
    if order.name == "runs":
        blocks = Blocks.of_equal_size(count, max(-(-count // MOST_BLOCKS), _RUN_RECORDS))
    else:
        places = table.column(order.stream).places() or Places.in_order(count)
        blocks = _blocks_at(places, table, records)
    costs = costs_of(packer, records, blocks)

    total = int(blocks.weights.sum())
    batches = max(int(costs.blocks.sum()) / packer.capacity(costs.least, costs.most).step, 1)
    for_batches = int(total / batches * _WINDOW_BATCHES)
    if order.name == "runs":
        window = max(_WINDOW_OF_RUNS, for_batches)
    else:
        # The more records a block has, the longer it weighs on training, and the more blocks must be mixed.
        for_mixing = min(
            max(WINDOW_BYTES * _TYPICAL_RECORD_BYTES * count // total, _LEAST_WINDOW_BYTES), WINDOW_BYTES
        )
        for_blocks = _WINDOW_BLOCKS * total // len(blocks)
        window = records.window_frames or max(for_mixing, for_blocks, min(for_batches, _MOST_WINDOW_BYTES))
    return BlockPlan(packer, records, blocks, costs, window)


def _blocks_at(places: Places, table: Table, records: Records) -> Blocks:
    """Cut the records into blocks where they lie. They weigh their bytes, or with `window_frames` their frames."""
    shards, offsets, count = places.shards(table.copies), places.offsets, len(records)
    total = summary(places.sizes).total
    uncut = int(remembered(_count_runs, offsets)[0]) + 1 if table.cut else count
    size = min(max(total * _BLOCK_RECORDS // uncut, total // _FEWEST_BLOCKS), BLOCK_BYTES)
    weights = places.sizes
    if records.window_frames:
        weights, frames = records.lengths, summary(records.lengths).total
        size = min(size * frames // total if total else frames, records.window_frames // 8)
        total = frames
    size = max(size, total // MOST_BLOCKS, 1)

    order = None
    if not (shard_count := places.count_shards(table.copies)):
        if records.shuffle:
            order = remembered(np.lexsort, (offsets, shards))
            shards, offsets, weights = (lazy.taken(array, order) for array in (shards, offsets, weights))
            shard_count = int(remembered(count_shards, shards, offsets, None)[0])
        elif not places.whole_sizes.any():
            # The order must stay, so no two records are known to lie together.
            shards, offsets = lazy.constant(0, count), lazy.all_but(count)
    firsts, shard, weight = remembered(cut_blocks, shards, offsets, weights, size, shard_count)
    if places.whole_sizes.any() and not records.window_frames:  # However few of its records are left.
        weight = np.maximum(
            weight, places.whole_sizes[places.file[firsts if order is None else order[firsts]]]
        )
    return Blocks(order, np.append(firsts, count), shard, weight)


def _count_runs(offsets: Ints) -> Ints:
    """Return how often the offset changes, as an array of one."""
    counts = in_portions(
        lambda span: np.count_nonzero(np.diff(offsets[span.start : span.stop + 1])), len(offsets)
    )
    return np.array([sum(counts)])
