"""The order of records in an epoch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from stoker.core.arrays import Array, Hashes, Ints, offsets_of, runs, spread, stable_order
from stoker.core.seeds import EpochSeed, hashed

_BLOCKS_PER_WINDOW = 16


def shuffle_within(items: Ints, bounds: Ints, key: np.uint64) -> Ints:
    """Shuffle each range of `items` between neighbouring `bounds`, in place, and return `items`."""
    from stoker.plan._kernels import shuffle

    shuffle(items, bounds, key)
    return items


def permutation(count: int, key: np.uint64) -> Ints:
    return shuffle_within(np.arange(count), np.array([0, count]), key)


def fractions(hashes: Hashes) -> Array:
    """Return a number in [0, 1) for each hash."""
    return (hashes >> np.uint64(11)) * 2.0**-53


def interleaved(kinds: Ints, key: np.uint64) -> Ints:
    """Return a random order in which the items of each kind are evenly spaced. Kinds are numbers from 0."""
    order = permutation(len(kinds), key)
    if not kinds.any():
        return order
    order = order[stable_order(kinds[order])]
    bounds = runs(kinds[order])
    counts, phases = np.diff(bounds), fractions(hashed(~key, kinds[order[bounds[:-1]]]))
    places = (spread(np.zeros_like(counts), counts) + phases.repeat(counts)) / counts.repeat(counts)
    return order[stable_order((places * 2.0**31).astype(np.int64))]


@dataclass(frozen=True, eq=False)
class Records:
    """All that a packer knows: the records, and how to order them."""

    lengths: Ints
    draw: EpochSeed
    shuffle: bool = True
    groups: Ints | None = None  # Any numbers; a batch holds records of one group.
    window_frames: int | None = None  # Shuffle only within windows of this size, each a few runs on disk.
    block_frames: int | None = None  # The size of those runs, if not a sixteenth of a window.
    on_disk: Ints | None = None  # The records in their order on disk, if that is not their own.
    max_decoded_frames: int | None = None  # The most that may be mixed, where whole records must be decoded.
    capped: Mapping[str, Ints] = field(default_factory=dict)  # The lengths of other streams that have a cap.
    originals: Hashes | None = None  # Equal for the repeats of a record, which should not share a batch.
    shuffle_groups: bool = False  # Whether groups that follow each other get a new order in each epoch.

    # A rank's share of the blocks has these too.
    windows: Ints | None = None  # The window of each record. They are in their final order already.
    trim: tuple[int, int] = (0, 0)  # The frames of the first and the last record that other ranks take.
    tight: bool = False  # Whether to make as few batches as can be, however little they vary.

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, records: Ints | slice) -> "Records":
        return replace(
            self,
            lengths=self.lengths[records],
            groups=None if self.groups is None else self.groups[records],
            capped={name: lengths[records] for name, lengths in self.capped.items()},
            originals=None if self.originals is None else self.originals[records],
        )

    def in_blocks(self, draw: EpochSeed) -> Ints:
        """Return the records in runs that are contiguous on disk, with the runs shuffled."""
        assert self.window_frames is not None
        order = np.arange(len(self)) if self.on_disk is None else self.on_disk
        size = self.block_frames or max(self.window_frames // _BLOCKS_PER_WINDOW, 1)
        blocks = (offsets_of(self.lengths[order])[:-1] + int(draw.key("phase")) % size) // size
        counts = np.diff(runs(blocks))
        return order[stable_order(np.repeat(permutation(len(counts), draw.key("blocks")), counts))]

    def ordered(self, *, fixed_windows: bool = False) -> tuple[Ints, Ints | None]:
        """Return the records in this epoch's order, and the window of each, which never falls.

        With `fixed_windows`, every epoch has the same records in each window, and only their order changes.
        """
        if self.windows is not None:
            return np.arange(len(self)), self.windows
        if self.window_frames is None:
            order = permutation(len(self), self.draw.key("order")) if self.shuffle else np.arange(len(self))
            return order, None
        draw = EpochSeed(self.draw.seed) if fixed_windows else self.draw
        order = self.in_blocks(draw) if self.shuffle else np.arange(len(self))
        counts = np.diff(runs(offsets_of(self.lengths[order])[:-1] // self.window_frames))
        if not self.shuffle:
            return order, np.repeat(np.arange(len(counts)), counts)
        turns = permutation(len(counts), self.draw.key("windows"))
        windows = np.repeat(turns, counts)
        moved = stable_order(windows)
        order, windows = order[moved], windows[moved]
        return shuffle_within(order, runs(windows), self.draw.key("order")), windows

    def by_group(self, order: Ints) -> tuple[Ints | None, Ints]:
        """Return the stable order that brings the groups of `order` together, if any, and their bounds."""
        if self.groups is None:
            return None, np.array([0, len(order)] if len(order) else [0])
        groups = np.unique(self.groups, return_inverse=True)[1][order]
        moved = stable_order(groups)
        return moved, runs(groups[moved])
