"""Finding lines, and the byte order marks that any of them may start with."""

import numpy as np
from numba import types

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

MARK_BYTES = 3

_memchr = types.ExternalFunction("memchr", types.int64(types.int64, types.int32, types.int64))


@inline
def _next(data: Bytes, at: int, letter: int) -> int:
    """Return the first position of `letter` from `at` on, or the size of `data`."""
    start = np.int64(data.ctypes.data)
    found = _memchr(start + at, letter, len(data) - at)
    return int(found - start) if found else len(data)


@inline
def is_mark(data: Bytes, at: int, end: int) -> bool:
    """Tell whether a byte order mark starts at `at`, which is before `end`."""
    return bool(data[at] == 0xEF and at + 2 < end and data[at + 1] == 0xBB and data[at + 2] == 0xBF)


@kernel
def find_lines(data: Bytes, starts: Ints, ends: Ints) -> int:
    """Find the lines that are not blank, without their outer blanks. Return their number, even with no room."""
    count, at, size, next_newline, next_return = 0, 0, len(data), -1, -1
    while at < size:
        if data[at] == 32 or 9 <= data[at] <= 13:
            at += 1
        elif is_mark(data, at, size):
            at += MARK_BYTES
        else:
            if next_newline < at:
                next_newline = _next(data, at, 10)
            if next_return < at:
                next_return = _next(data, at, 13)
            start, at = at, min(next_newline, next_return)
            if count < len(starts):
                end = at
                while data[end - 1] == 32 or 9 <= data[end - 1] <= 13:
                    end -= 1
                starts[count], ends[count] = start, end
            count += 1
    return count
