"""Blocks: runs of records that are cheap to read together. They are the same in every epoch."""

import itertools
from dataclasses import dataclass

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of, runs, spread
from stoker.io.derived import PORTION, in_portions

MOST_SHUFFLED = 4_000_000  # Above so many records, a full shuffle takes every rank too long.
MOST_BLOCKS = 1 << 20  # About. Every rank orders them in every epoch, so a larger corpus has larger blocks.
_PORTION = 1 << 18  # The records that are cut at a time. Checkpoints rely on it.


@dataclass(frozen=True, eq=False)
class Blocks:
    """Block `k` is records `order[bounds[k]:bounds[k + 1]]`."""

    order: Ints | None  # `None` if the records lie in their own order.
    bounds: Ints
    shards: Ints  # Of each block, from 0. The blocks of a shard are kept apart.
    weights: Ints  # Of each block, in whatever unit a window is measured: bytes, frames or records.

    def __len__(self) -> int:
        return len(self.shards)

    @classmethod
    def of_equal_size(cls, count: int, size: int) -> "Blocks":
        bounds = np.append(np.arange(0, count, size), count)
        return cls(None, bounds, np.zeros(len(bounds) - 1, np.int64), np.diff(bounds))

    def records(self, blocks: Ints) -> Ints:
        """Return the records of these blocks in a row."""
        places = spread(self.bounds[blocks], self.bounds[blocks + 1] - self.bounds[blocks])
        return places if self.order is None else self.order[places]

    def portions(self) -> list[tuple[slice, Ints]]:
        """Return the places in `order` of some blocks at a time, and where each block starts among them."""
        cuts, bounds = runs(self.bounds[:-1] // PORTION).tolist(), self.bounds
        return [(slice(bounds[a], bounds[b]), bounds[a:b] - bounds[a]) for a, b in itertools.pairwise(cuts)]


def count_shards(files: Array, offsets: Ints, copies: Ints | None) -> Ints:
    """Return how many files the records go through, as an array of one. It is 0 if they ever go back.

    Where `copies` changes, they may start again.
    """

    def steps_within(span: slice) -> int:
        span = slice(span.start, span.stop + 1)
        steps, back = np.diff(files[span].astype(np.int64)), np.diff(offsets[span]) < 0
        if copies is not None:
            steps[np.diff(copies[span]) != 0] = 1
        return -1 if ((steps < 0) | ((steps == 0) & back)).any() else int(np.count_nonzero(steps))

    steps = in_portions(steps_within, len(files))
    return np.array([0 if -1 in steps else sum(steps) + 1])


def cut_blocks(shards: Array, offsets: Ints, weights: Array, size: int, shard_count: int) -> Ints:
    """Return the first record, the shard and the weight of each block, as three rows.

    The records lie in order. Each shard is cut into equal blocks of at least `size`, but never between records
    with one offset. Where there are too many shards for a block each, blocks reach across them.
    """
    apart = shard_count <= MOST_BLOCKS
    found, total = [], 0
    for start in range(0, len(shards), _PORTION):
        before = min(start, 1)  # The record before tells whether a block may start with the first.
        shard, offset = (array[start - before : start + _PORTION] for array in (shards, offsets))
        differs = np.append(True, (shard[1:] != shard[:-1]) | (offset[1:] != offset[:-1]))[before:]
        shard, totals = shard[before:], offsets_of(np.maximum(weights[start : start + _PORTION], 1))
        edges = totals[runs(shard) if apart else [0, -1]]
        counts = np.maximum(np.diff(edges) // size, 1)
        steps = spread(np.zeros_like(counts), counts) * (np.diff(edges) // counts).repeat(counts)
        wanted = np.searchsorted(totals, edges[:-1].repeat(counts) + steps)
        allowed = np.flatnonzero(differs)
        nearest = np.searchsorted(allowed, wanted, "right") - 1
        cuts = allowed[np.unique(nearest[nearest >= 0])]
        found.append(np.stack([cuts + start, shard[cuts] * apart, totals[cuts] + total]))
        total += int(totals[-1])
    firsts, shard, before_block = np.concatenate(found, axis=1)
    return np.stack([firsts, shard, np.diff(before_block, append=total)])
