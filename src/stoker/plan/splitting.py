"""Cutting utterances into chunks of a few widths, by Kaldi's rules.

A *split* is any number of chunks of the main width, and up to two of the others. An utterance takes one of
the splits that fit its length best, in rising or falling order. Its chunks overlap if they are too long in
all, and have gaps if too short. The caller makes the random choices, so that they can be Kaldi's own.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Array, Hashes, Ints, offsets_of, spread

MOST_WIDTHS = 32
MOST_FRAMES = 1 << 24  # In a chunk or its context. Up to here, float32 counts exactly.
_MOST_LISTED = 1 << 24  # The chunks in all splits together.
_COSTS_AT_ONCE = 1 << 20
_NEAR_TIE = np.float32(1.9999)


@dataclass(frozen=True, eq=False)
class Cuts:
    """Chunk `i` is `widths[i]` input frames from `starts[i]` of utterance `utterances[i]`, in order."""

    utterances: Ints
    starts: Ints
    widths: Ints
    subsampling: int

    def __len__(self) -> int:
        return len(self.starts)

    def distinct(self) -> "Cuts":
        """Return the chunks without those that start where the next does, as chunks one frame apart may."""
        twins = np.flatnonzero(self.starts[:-1] == self.starts[1:])
        if not len(twins := twins[self.utterances[twins] == self.utterances[twins + 1]]):
            return self
        utterances, starts, widths = (
            np.delete(a, twins) for a in (self.utterances, self.starts, self.widths)
        )
        return Cuts(utterances, starts, widths, self.subsampling)

    def weights(self, chunks: Ints) -> NDArray[np.float32]:
        """Return, for each output frame of these chunks, one over the number of chunks that cover it."""
        from stoker.plan._splitting import share_frames

        weights = np.empty(int((self.widths[chunks] // self.subsampling).sum()), np.float32)
        share_frames(self.utterances, self.starts, self.widths, self.subsampling, chunks, weights)
        return weights


class Choices(NamedTuple):
    """Utterance `i` takes one of `splits[firsts[i]:][:counts[i]]`, and `repeats[i]` more main chunks."""

    lengths: Ints
    repeats: Ints
    firsts: Ints
    counts: Ints  # 0 for an utterance that is shorter than every width.
    splits: Ints


class Splitter:
    """Widths, the first of which is the main one, and the overlap to aim for, all in input frames.

    Widths are rounded up to multiples of `subsampling`.

    >>> splitter = Splitter([150, 110, 90], subsampling=3)
    >>> choices = splitter.choices(np.array([60, 400]))
    >>> choices.counts
    array([0, 1])
    >>> cuts = splitter.cut(choices, np.zeros(2, np.int64), np.ones(2, bool), np.zeros(2, np.uint64))
    >>> cuts.starts, cuts.widths
    (array([  0, 144, 291]), array([150, 150, 111]))
    """

    def __init__(self, widths: Sequence[int], *, overlap: int = 0, subsampling: int = 1) -> None:
        widths = [operator.index(width) for width in widths]
        self.overlap, self.subsampling = operator.index(overlap), operator.index(subsampling)
        if not 1 <= subsampling <= MOST_FRAMES:
            raise ValueError(f"the subsampling factor must be from 1 to {MOST_FRAMES:,}, not {subsampling}")
        if not 1 <= len(widths) <= MOST_WIDTHS or not 1 <= min(widths) <= max(widths) <= MOST_FRAMES:
            raise ValueError(
                f"expected 1 to {MOST_WIDTHS} widths, each from 1 to {MOST_FRAMES:,}; got {widths}"
            )
        self.widths = [-(-width // subsampling) * subsampling for width in widths]
        main, *others = self.widths
        if not 0 <= overlap < main:
            raise ValueError(f"the overlap, {overlap}, must be from 0 and below the first width, {main}")
        self._longest = 2 * max(self.widths) + main  # Longer utterances first put main chunks aside.
        if (len(widths) * (self._longest + main) // (main - overlap)) ** 2 // 2 > _MOST_LISTED:
            raise ValueError(
                f"the widths {widths} with an overlap of {overlap} allow too many splits; "
                "put a larger width first, or lower the overlap"
            )
        durations = {}
        for pair in itertools.product([(), *((width,) for width in others)], repeat=2):
            split = pair[0] + pair[1]  # Not sorted yet: Kaldi lists two other widths in both orders.
            while (duration := self._duration(split)) <= self._longest + main:
                durations[split] = duration
                split = tuple(sorted((*split, main)))
        splits = sorted(filter(None, durations))
        self._durations = np.array([durations[split] for split in splits], np.float32)
        self._widest = np.array([max(split) for split in splits])
        self.sizes = np.array([len(split) for split in splits])
        """The number of chunks in each split."""
        self._members = np.array([width for split in splits for width in sorted(split)])

    def _duration(self, split: tuple[int, ...]) -> np.float32:
        widths, share = np.array(split, np.float32), np.float32(self.overlap) / np.float32(self.widths[0])
        overlaps = share * np.minimum(widths[:-1], widths[1:])
        return np.float32(np.subtract.reduce(overlaps, initial=np.float32(sum(split))))

    def choices(self, lengths: Ints) -> Choices:
        """Return the splits that suit utterances of these lengths."""
        step = self.widths[0] - self.overlap
        repeats = np.maximum(-((self._longest - lengths) // step), 0)
        rests = lengths - repeats * step
        distinct = np.flatnonzero(np.bincount(rests))
        portions = np.array_split(distinct, len(distinct) * len(self.sizes) // _COSTS_AT_ONCE + 1)
        counts, splits = (np.concatenate(arrays) for arrays in zip(*map(self._best, portions), strict=True))
        which = np.zeros(int(rests.max(initial=0)) + 1, np.int64)
        which[distinct] = np.arange(len(distinct))
        which = which[rests]
        return Choices(lengths, repeats, offsets_of(counts)[which], counts[which], splits)

    def _best(self, lengths: Ints) -> tuple[Ints, Ints]:
        """Return how many splits come near the least cost for each length, and those splits."""
        excess = self._durations - lengths[:, None].astype(np.float32)
        costs = np.where(excess > 0, excess, -2 * excess)  # A lost frame is twice as bad as a repeated one.
        costs[self._widest > lengths[:, None]] = np.inf
        near = costs < costs.min(axis=1, keepdims=True) + _NEAR_TIE
        return near.sum(axis=1), near.nonzero()[1]

    def cut(self, choices: Choices, picks: Ints, falling: Array, keys: Hashes) -> Cuts:
        """Cut each utterance by its choice number `picks[i]`. Its key decides where uneven gaps go."""
        from stoker.plan._splitting import lay_out

        kept = np.flatnonzero(choices.counts)
        splits = choices.splits[choices.firsts[kept] + picks[kept]]
        sizes = self.sizes[splits]
        counts = sizes + choices.repeats[kept]
        widths, starts = np.empty((2, int(counts.sum())), np.int64)
        members = self._members[spread(offsets_of(self.sizes)[splits], sizes)]
        utterances = (choices.lengths[kept], sizes, counts, falling[kept], keys[kept])
        lay_out(members, self.widths[0], self.subsampling, *utterances, widths, starts)
        return Cuts(np.repeat(kept, counts), starts, widths, self.subsampling)
