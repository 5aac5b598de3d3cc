"""Kernels for alignments and for checking where an scp points."""

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import kernel


@kernel
def unpack_integers(data: Bytes, counts: Ints, out: Ints, at: Ints) -> int:
    """Write runs of integers, each after its size byte, to their places. Return the first bad run, or -1."""
    byte, one = np.uint64(0), np.uint64(1)
    for run in range(len(counts)):
        bad, target = 0, out[at[run] : at[run] + counts[run]]
        for i in range(len(target)):
            bad |= data[byte] ^ 4
            low = np.uint32(data[byte + one]) | np.uint32(data[byte + np.uint64(2)]) << np.uint32(8)
            high = np.uint32(data[byte + np.uint64(3)]) | np.uint32(data[byte + np.uint64(4)]) << np.uint32(8)
            target[i] = np.int32(low | high << np.uint32(16))
            byte += np.uint64(5)
        if bad:
            return run
    return -1


@kernel
def find_outside(ids: Ints, at: Ints, counts: Ints, lowest: int, limit: int) -> tuple[int, int]:
    """Return the first run of `ids` that has a value outside `lowest .. limit` and that value, or -1."""
    for run in range(len(counts)):
        for value in ids[at[run] : at[run] + counts[run]]:
            if not lowest <= value < limit:
                return run, value
    return -1, 0


@kernel
def look_up(ids: Ints, at: Ints, counts: Ints, table: Ints) -> None:
    """Replace runs of checked `ids` with their entries in `table`."""
    for run in range(len(counts)):
        target = ids[at[run] : at[run] + counts[run]]
        for i in range(len(target)):
            target[i] = table[np.uint64(target[i])]


@kernel
def follow_keys(data: Bytes, bounds: Ints, keyed: NDArray[np.bool_]) -> None:
    """Tell whether each range is empty, or ends with the first word of a line and the blanks after it."""
    for i in range(len(keyed)):
        at, words, in_word = bounds[i + 1], 0, False
        while at > bounds[i] and (data[at - 1] >= 32 or data[at - 1] == 9):
            at -= 1
            words, in_word = words + (data[at] > 32 and not in_word), data[at] > 32
        after_binary = at > bounds[i] and data[at - 1] not in (10, 13)
        keyed[i] = bounds[i] == bounds[i + 1] or (
            (words == 1 or after_binary) and data[bounds[i + 1] - 1] <= 32
        )
