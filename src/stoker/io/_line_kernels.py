"""Finding lines, and the byte order marks that any of them may start with."""

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

MARK_BYTES = 3


@inline
def is_mark(data: Bytes, at: int, end: int) -> bool:
    """Tell whether a byte order mark starts at `at`, which is before `end`."""
    return bool(data[at] == 0xEF and at + 2 < end and data[at + 1] == 0xBB and data[at + 2] == 0xBF)


@kernel
def find_lines(data: Bytes, starts: Ints, ends: Ints) -> int:
    """Find the lines that are not blank, without their outer blanks. Return their number, even with no room."""
    count, at, size = 0, 0, len(data)
    while at < size:
        if data[at] == 32 or 9 <= data[at] <= 13:
            at += 1
        elif is_mark(data, at, size):
            at += MARK_BYTES
        else:
            start = at
            while at < size and data[np.uint64(at)] != 10 and data[np.uint64(at)] != 13:
                at += 1
            if count < len(starts):
                end = at
                while data[end - 1] == 32 or 9 <= data[end - 1] <= 13:
                    end -= 1
                starts[count], ends[count] = start, end
            count += 1
    return count
