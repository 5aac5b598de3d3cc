"""Which order a table is read in, and how large its blocks and windows are.

A checkpoint within an epoch relies on these sizes, and is refused if they give other blocks.
"""

from typing import Literal, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, runs
from stoker.core.seeds import EpochSeed
from stoker.io.index_cache import remembered
from stoker.plan.block_plan import BlockPlan, Costs, costs_of
from stoker.plan.blocks import MOST_BLOCKS, Blocks, cut_blocks, lie_in_order
from stoker.plan.order import Records
from stoker.plan.packers import Packer
from stoker.source.places import Places
from stoker.source.table import Table, language_groups

OrderOption = Literal["auto", "records", "blocks"]

MOST_SHUFFLED = 4_000_000  # Above so many records, a full shuffle takes every rank too long.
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
    - "version 1": the same, as checkpoints of that version expect it.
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
        return self in VERSION_1

    def on_disk(self, places: Places | None) -> Ints | None:
        """Return the order from which the runs of a window are taken, unless it is the records' own."""
        if places is None or self.name == "version 1, unplaced":
            return None
        if self.name == "version 1, by file":
            return np.argsort(places.file, kind="stable")
        return places.on_disk()

    def groups(self, table: Table) -> Ints | None:
        if (
            self.name == "version 1, mixed languages"
            and table.groups is not None
            and table.corpus is not None
        ):
            return table.groups ^ language_groups(table.corpus)
        return table.groups

    def draw(self, seed: int, epoch: int, *, shuffle: bool) -> EpochSeed:
        if self.is_version_1:
            return EpochSeed(seed, epoch, shared_keys=True)
        return EpochSeed(seed, epoch, shuffle_shards=shuffle, in_runs=self.name == "blocks")


# That version knew less of where records lie: not where a segment is in its file, nor what a `map` has renamed.
VERSION_1 = [Order("version 1"), Order("version 1, by file"), Order("version 1, unplaced")]
VERSION_1.append(Order("version 1, mixed languages"))  # Nor did it group egs by the language in their keys.
ORDER_NAMES = ("records", "blocks", "runs", *(order.name for order in VERSION_1))


def choose_order(table: Table, by: str, option: OrderOption, *, windowed: bool) -> Order:
    """Return the order that suits a table. Every rank comes to the same."""
    if option == "records":
        return Order()
    places = {name: found for name, column in table.columns.items() if (found := column.places())}
    slow = {name: found for name, found in places.items() if found.slow}
    if slow or windowed or (places and option == "blocks"):
        choice = slow or places
        return Order("blocks", max(choice, key=lambda name: _total(choice[name].sizes), default=by))
    return Order("runs") if option == "blocks" or len(table) > MOST_SHUFFLED else Order()


def plan_by_blocks(table: Table, order: Order, packer: Packer, records: Records) -> BlockPlan:
    count, known_by = len(records), [records.lengths, *records.capped.values()]
    if order.name == "runs":
        blocks = Blocks.of_equal_size(count, max(-(-count // MOST_BLOCKS), _RUN_RECORDS))
    else:
        places = table.column(order.stream).places() or Places.in_order(count)
        blocks = _blocks_at(places, table, records)
        known_by += [places.file, places.offsets, places.sizes]
    label = f"block costs, {packer!r}, {order}, {len(blocks)}, {records.window_frames}, {records.shuffle}"
    found = remembered(label, known_by, lambda: costs_of(packer, records, blocks))
    costs = Costs(int(found[0]), int(found[1]), found[2:])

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
    shards, offsets, count = places.file, places.offsets, len(records)
    if table.copies is not None:  # Each repeat is fetched anew, at another time.
        shards = table.copies * (int(shards.max()) + 1) + shards
    total = _total(places.sizes)
    uncut = len(runs(offsets)) if table.cut else count
    size = min(max(total * _BLOCK_RECORDS // uncut, total // _FEWEST_BLOCKS), BLOCK_BYTES)
    weights = places.sizes
    if records.window_frames:
        weights, frames = records.lengths, _total(records.lengths)
        size = min(size * frames // total if total else frames, records.window_frames // 8)
        total = frames
    size = max(size, total // MOST_BLOCKS, 1)

    order, arrays = None, [shards, offsets, weights]
    if not remembered("lie in order", arrays[:2], lambda: np.array([lie_in_order(shards, offsets)]))[0]:
        if records.shuffle:
            order = np.lexsort((offsets, shards))
            shards, offsets, weights = (array[order] for array in arrays)
        elif not places.whole_sizes.any():
            # The order must stay, so no two records are known to lie together.
            shards, offsets = np.zeros(count, np.int64), np.arange(count)
    label = f"blocks of {size}, {records.shuffle}"
    firsts, shard, weight = remembered(label, arrays, lambda: cut_blocks(shards, offsets, weights, size))
    if places.whole_sizes.any() and not records.window_frames:  # However few of its records are left.
        weight = np.maximum(
            weight, places.whole_sizes[places.file[firsts if order is None else order[firsts]]]
        )
    return Blocks(order, np.append(firsts, count), shard, weight)


def _total(sizes: Array) -> int:
    return int(remembered("total", [sizes], lambda: np.array([sizes.sum(dtype=np.int64)]))[0])
