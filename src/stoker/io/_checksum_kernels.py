"""Finding and checking extents. Saved indexes hold the values of the checksum: never change them."""

import numpy as np

from stoker.core._hash import mix
from stoker.core.arrays import Array, Bytes, Hashes, Ints
from stoker.core.jit import inline, kernel


@inline
def _absorb(lane: np.uint64, word: np.uint64) -> np.uint64:
    """Return the lane's next state. For a given lane no two words give the same one, and the other way round."""
    lane = (lane ^ word) * np.uint64(0x9E3779B97F4A7C15)
    return (lane << np.uint64(31)) | (lane >> np.uint64(33))


@kernel
def fill_checksums(data: Bytes, starts: Ints, sizes: Ints, out: Hashes) -> None:
    """Hash each range of `data`, as little-endian words in four lanes and then as single bytes."""
    for i in range(len(out)):
        start, end = starts[i], starts[i] + sizes[i]
        tail = end - (end - start) % 32
        words = data[start:tail].view(np.uint64)
        a, b, c, d = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
        for j in range(0, len(words), 4):
            a, b = _absorb(a, words[np.uint64(j)]), _absorb(b, words[np.uint64(j + 1)])
            c, d = _absorb(c, words[np.uint64(j + 2)]), _absorb(d, words[np.uint64(j + 3)])
        for at in range(tail, end):
            a = _absorb(a, np.uint64(data[at]))
        out[i] = mix(mix(mix(mix(np.uint64(end - start), a), b), c), d)


@kernel
def find_unseen(cuts: Ints, seen: Array, starts: Ints, sizes: Ints, firsts: Ints, counts: Ints) -> None:
    """Set the first extent of each range, and their number if any is not `seen`. Ranges lie within the cuts."""
    for i in range(len(starts)):
        first = stop = np.searchsorted(cuts, starts[i], side="right") - 1
        unseen = False
        while sizes[i] > 0 and cuts[stop] < starts[i] + sizes[i]:
            unseen |= not seen[stop]
            stop += 1
        firsts[i], counts[i] = first, (stop - first) * unseen
