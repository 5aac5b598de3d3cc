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

SPARE_BYTES = 16  # What may be read after the last chunk.
_HEADER_NUMBERS = 6  # The axes, the tick's power of two, and for each axis its size and coefficient.

State = tuple[int, int, int, int]  # The next bit, the last width and this one, and the zero widths to come.


@inline
def _read_numbers(data: Bytes, state: State, end: int, numbers: Ints) -> State:
    """Fill `numbers`, and return the new state. After bad data, its next bit lies beyond `end`."""
    at, before, width, zeros = state
    for i in range(len(numbers)):
        if at > end or width > 32:
            return end + 1, 0, 0, 0
        bits = word_at(data, at >> 3) >> (at & 7)
        if width:
            changes = bits & 1
            after, used = width + (bits & 2) * changes - changes, 1 + changes
        else:  # A run of zero widths starts with its length: so many zeros, a one, and as many bits.
            if zeros == 0:
                size = 0
                while size < 31 and not (bits >> size) & 1:
                    size += 1
                at += size + 1
                zeros = (1 << size) + ((word_at(data, at >> 3) >> (at & 7)) & ((1 << size) - 1))
                at += size
            zeros -= 1
            after, used = int(zeros == 0), 0
        # Where the neighbours did not force this width, the top bit is known to be set.
        known = int(before <= width) & int(after <= width) & int(width > 0)
        size = width - known
        number = ((bits >> used) & ((1 << size) - 1)) | (known << size)
        numbers[i] = (number >> 1) ^ -(number & 1)
        at, before, width = at + used + size, width, after
    return at, before, width, zeros


@kernel
def decompress(
    data: Bytes, bounds: Ints, skips: Ints, counts: Ints, out: NDArray[np.float32], at: Ints
) -> int:
    """Write `counts[i]` rows of the matrix in chunk `i`, after its first `skips[i]`, to `out[at[i]:]`.

    Return the first chunk that is no such matrix, or -1. `data` ends in `SPARE_BYTES`.
    """
    header, ticks = np.empty(_HEADER_NUMBERS, np.int64), np.empty(out.shape[1], np.int64)
    row = np.empty(out.shape[1], np.float32)
    for i in range(len(skips)):
        first, end = bounds[i], 8 * bounds[i + 1]
        if (
            bounds[i + 1] - first < 4
            or data[first] != ord("L")
            or data[first + 1]
            or at[i] + counts[i] > len(out)
        ):
            return i
        width = int(np.int64(data[first + 2] & 31))
        state = _read_numbers(data, (8 * first + 21, width, width, 0), end, header)
        axes, power, rows, down, columns, across = header
        if (
            state[0] > end
            or axes != 2
            or abs(power) > 20
            or columns != len(row)
            or rows < skips[i] + counts[i]
        ):
            return i
        tick, above, beside = np.float32(2.0**power), np.float32(down / 256), np.float32(across / 256)
        row[:] = 0
        for frame in range(skips[i] + counts[i]):
            state = _read_numbers(data, state, end, ticks)
            if state[0] > end:
                return i
            value = np.float32(0)
            for j in range(len(row)):
                value = row[j] = value * beside + row[j] * above + np.float32(ticks[j]) * tick
            if frame >= skips[i]:
                target = out[at[i] + frame - skips[i]]
                for j in range(len(row)):
                    target[j] = row[j]
        if rows == skips[i] + counts[i] and state[0] <= end - 8:  # The last value must end in the last byte.
            return i
    return -1
