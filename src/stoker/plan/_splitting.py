"""Kernels for cutting utterances into chunks."""

import numpy as np

from stoker.core._hash import uniform
from stoker.core.arrays import Array, Hashes, Ints
from stoker.core.jit import inline, kernel


@inline
def _order_widths(members: Ints, main: int, falling: bool, widths: Ints) -> None:
    """Fill `widths` with the sorted `members` and as many main widths as there is room for, in order."""
    count, taken = len(widths), 0
    for i in range(count):
        from_split = taken < len(members) and (members[taken] < main or len(members) - taken == count - i)
        widths[count - 1 - i if falling else i] = members[taken] if from_split else main
        taken += from_split


@inline
def _share_overlaps(excess: int, widths: Ints, subsampling: int, gaps: Ints) -> None:
    """Make neighbours overlap by `excess` output frames in all, each pair by its narrower one's share."""
    pairs, total = len(widths) - 1, 0
    for i in range(pairs):
        total += min(widths[i], widths[i + 1]) // subsampling
    gaps[0], left = 0, excess
    for i in range(pairs):
        narrower = min(widths[i], widths[i + 1]) // subsampling
        gaps[i + 1] = -int(np.float32(excess) * np.float32(narrower) / np.float32(total))
        left += gaps[i + 1]
    for i in range(left):
        gaps[1 + i % pairs] -= 1


@inline
def _share_gaps(spare: int, key: np.uint64, gaps: Ints) -> None:
    """Share `spare` output frames evenly among the places before, between and after the chunks."""
    places = len(gaps) + 1
    each, left = spare // places, spare % places
    for i in range(len(gaps)):
        lucky = uniform(key, i) * (places - i) < left
        gaps[i] = each + lucky
        left -= lucky


@kernel
def lay_out(
    members: Ints,
    main: int,
    subsampling: int,
    lengths: Ints,
    sizes: Ints,
    counts: Ints,
    falling: Array,
    keys: Hashes,
    widths: Ints,
    starts: Ints,
) -> None:
    """Place `counts[i]` chunks in utterance `i`: its `sizes[i]` members, and main ones for the rest."""
    member = first = 0
    for i in range(len(lengths)):
        mine, gaps = widths[first : first + counts[i]], starts[first : first + counts[i]]
        _order_widths(members[member : member + sizes[i]], main, falling[i], mine)
        total = 0
        for width in mine:
            total += width
        spare = (lengths[i] + subsampling - 1 - total) // subsampling
        if spare < 0:
            _share_overlaps(-spare, mine, subsampling, gaps)
        else:
            _share_gaps(spare, keys[i], gaps)
        end = 0
        for j in range(counts[i]):
            starts[first + j] = end + gaps[j] * subsampling
            end = starts[first + j] + mine[j]
        member, first = member + sizes[i], first + counts[i]


@kernel
def share_frames(utterances: Ints, starts: Ints, widths: Ints, step: int, chunks: Ints, out: Array) -> None:
    """Write one over the number of chunks that cover each output frame of `chunks`."""
    at = 0
    for chunk in chunks:
        # Starts and ends both rise, so the chunks that cover a frame are a range, `low` to `high`.
        low = high = chunk
        utterance, start = utterances[chunk], starts[chunk]
        while low > 0 and utterances[low - 1] == utterance and starts[low - 1] + widths[low - 1] > start:
            low -= 1
        for i in range(widths[chunk] // step):
            frame = start + i * step
            while high + 1 < len(starts) and utterances[high + 1] == utterance and starts[high + 1] <= frame:
                high += 1
            while low < chunk and starts[low] + widths[low] <= frame:
                low += 1
            out[at] = 1 / (high - low + 1)
            at += 1
