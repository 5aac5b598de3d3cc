"""lilcom's format. Its library takes 7.7 ns for a value and holds the GIL, so that threads do not help.

After `L` and a zero comes a stream of integers, packed from the lowest bit. Each has as many bits as a running
width says, and is preceded by the change to the width of the next. The first are a header; the others are what
remains of each value, in ticks, after a prediction from its neighbours along each axis.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.core._bits import word_at
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

SPARE_BYTES = 24  # What may be read after the last chunk.
_HEADER_NUMBERS = 6  # The axes, the tick's power of two, and for each axis its size and coefficient.

# The next bit, the two bits there, the width, whether it has not just fallen, and the zero widths to come.
State = tuple[int, int, int, int, int]


@inline
def _next_number(data: Bytes, state: State, end: int) -> tuple[int, State]:
    """Return a number and the new state. After bad data, its next bit lies beyond `end`.

    The two bits in the state spare each number the wait for a load, which would halve the speed.
    """
    at, change, width, level, zeros = state
    if at > end or width > 32:
        return 0, (end + 1, 0, 0, 0, 0)
    bits = word_at(data, at >> 3) >> (at & 7)
    if width == 0:
        if zeros == 0:  # A run of zero widths starts with its length: so many zeros, a one, and as many bits.
            size = 0
            while size < 31 and not (bits >> size) & 1:
                size += 1
            at += size + 1
            zeros = (1 << size) + ((word_at(data, at >> 3) >> (at & 7)) & ((1 << size) - 1))
            at += size
        return 0, (at, (word_at(data, at >> 3) >> (at & 7)) & 3, int(zeros == 1), 1, zeros - 1)
    # A 0 keeps the width, 1 and 0 lower it, 1 and 1 raise it. If neither neighbour is wider, the top bit is set.
    rises, falls = int(change == 3), int(change == 1)
    used, known = 1 + (change & 1), level & ~rises
    size = width - known
    number = ((bits >> used) & ((1 << size) - 1)) | (known << size)
    after = at + used + size, (bits >> (used + size)) & 3, width + rises - falls, 1 - falls, 0
    return (number >> 1) ^ -(number & 1), after


@kernel
def decompress(
    data: Bytes, bounds: Ints, skips: Ints, counts: Ints, out: NDArray[np.float32], at: Ints
) -> int:
    """Write `counts[i]` rows of the matrix in chunk `i`, after its first `skips[i]`, to `out[at[i]:]`.

    Return the first chunk that is no such matrix, or -1. `data` ends in `SPARE_BYTES`.
    """
    header, row = np.empty(_HEADER_NUMBERS, np.int64), np.empty(out.shape[1], np.float32)
    for i in range(len(skips)):
        first, end, needed = bounds[i], 8 * bounds[i + 1], skips[i] + counts[i]
        start = word_at(data, first)
        if start & 0xFFFF != ord("L") or at[i] + counts[i] > len(out):
            return i
        state = 8 * first + 21, start >> 21 & 3, start >> 16 & 31, 1, 0
        for j in range(len(header)):
            header[j], state = _next_number(data, state, end)
        axes, power, rows, down, columns, across = header
        if state[0] > end or axes != 2 or abs(power) > 20 or columns != len(row) or rows < needed:
            return i
        tick, above, beside = np.float32(2.0**power), np.float32(down / 256), np.float32(across / 256)
        row[:] = 0
        for frame in range(needed):
            value = np.float32(0)
            for j in range(len(row)):
                ticks, state = _next_number(data, state, end)
                value = row[j] = value * beside + row[j] * above + np.float32(ticks) * tick
            if state[0] > end:
                return i
            if frame >= skips[i]:
                target = out[at[i] + frame - skips[i]]
                for j in range(len(row)):
                    target[j] = row[j]
        if rows == needed and state[0] <= end - 8:  # The last value must end in the last byte.
            return i
    return -1
