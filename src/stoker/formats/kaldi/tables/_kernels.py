"""Kernels for alignments and for the lines of an scp."""

import numpy as np
from numpy.typing import NDArray

from stoker.core._numbers import parse_int
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.kaldi.tables import codes as c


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
def map_integers(out: Ints, at: Ints, counts: Ints, lowest: int, limit: int, table: Ints) -> tuple[int, int]:
    """Check that runs of `out` lie in `lowest .. limit`, and look them up if there is a table.

    Return the first bad run and its value, or -1.
    """
    for run in range(len(counts)):
        target = out[at[run] : at[run] + counts[run]]
        for i in range(len(target)):
            if not lowest <= target[i] < limit:
                return run, target[i]
            if len(table):
                target[i] = table[np.uint64(target[i])]
    return -1, 0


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


@inline
def _span(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """Return the ends of `3:7`, or -1 for those of `:`, and the position after it, which is -1 if it is bad."""
    if at < end and data[at] == 58:
        return -1, -1, at + 1
    first, colon = parse_int(data, at, end)
    if colon == at or colon >= end or data[colon] != 58:
        return -1, -1, -1
    last, after = parse_int(data, colon + 1, end)
    return first, last, after if after > colon + 1 and 0 <= first <= last else -1


@kernel
def parse_places(data: Bytes, starts: Ints, ends: Ints, out: Ints) -> int:
    """Split each `path:offset[rows,columns]` into a column of `out`. Return the first bad one, or -1."""
    for i in range(len(starts)):
        start, end = starts[i], ends[i]
        for field in range(len(out)):
            out[field, i] = -1
        if start == end:
            return i
        if data[end - 1] == 93:
            close = end = end - 1
            while end > start and data[end] != 91:
                end -= 1
            out[c.FIRST_ROW, i], out[c.LAST_ROW, i], after = _span(data, end + 1, close)
            if 0 <= after < close and data[after] == 44:
                out[c.FIRST_COLUMN, i], out[c.LAST_COLUMN, i], after = _span(data, after + 1, close)
            if after != close or end == start:
                return i
        digits = end
        while digits > start and 48 <= data[digits - 1] <= 57:
            digits -= 1
        if start + 1 < digits < end and data[digits - 1] == 58:
            out[c.OFFSET, i], after = parse_int(data, digits, end)
            if after != end:
                return i
            end = digits - 1
        out[c.PATH_END, i] = end
    return -1
