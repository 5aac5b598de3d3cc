"""Loops over the lines of map files."""

from stoker.core._numbers import parse_int
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel


@inline
def _skip_blanks(data: Bytes, at: int, end: int) -> int:
    while at < end:
        if data[at] == 32 or data[at] == 9:
            at += 1
        elif data[at] == 0xEF and at + 2 < end and data[at + 1] == 0xBB and data[at + 2] == 0xBF:
            at += 3  # A byte order mark.
        else:
            break
    return at


@kernel
def find_columns(data: Bytes, starts: Ints, ends: Ints, counts: Ints, spans: Ints) -> None:
    """Count the columns between tabs in each line, and find the first three, without their outer blanks.

    `spans` has the shape (3, 2, lines): the column, and then its start and end.
    """
    for line in range(len(starts)):
        end, count = ends[line], 0
        at = _skip_blanks(data, starts[line], end)
        while at < end:
            start = at
            while at < end and data[at] != 9:
                at += 1
            stop = at
            while data[stop - 1] == 32:
                stop -= 1
            if count < 3:
                spans[count, 0, line], spans[count, 1, line] = start, stop
            at, count = _skip_blanks(data, at, end), count + 1
        counts[line] = count


@kernel
def parse_labels(data: Bytes, starts: Ints, ends: Ints, labels: Ints) -> None:
    """Parse each string as a class number. Anything else gives a negative number."""
    for i in range(len(starts)):
        value, after = parse_int(data, starts[i], ends[i])
        labels[i] = value if starts[i] < after == ends[i] else -1
