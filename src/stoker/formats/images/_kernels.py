"""Loops over the lines of map files."""

from stoker.core._numbers import parse_int
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import kernel


@kernel
def find_columns(data: Bytes, starts: Ints, ends: Ints, counts: Ints, firsts: Ints, stops: Ints) -> None:
    """Count the columns between tabs in each line, and find the first three, without their outer blanks."""
    for line in range(len(starts)):
        at, end, count = starts[line], ends[line], 0
        while at < end:
            start = at
            while at < end and data[at] != 9:
                at += 1
            stop = at
            while stop > start and data[stop - 1] == 32:
                stop -= 1
            if count < 3:
                firsts[3 * line + count], stops[3 * line + count] = start, stop
            while at < end and (data[at] == 32 or data[at] == 9):
                at += 1
            count += 1
        counts[line] = count


@kernel
def parse_labels(data: Bytes, starts: Ints, ends: Ints, labels: Ints) -> None:
    """Parse each string as a class number. Anything else gives a negative number."""
    for i in range(len(starts)):
        value, after = parse_int(data, starts[i], ends[i])
        labels[i] = value if starts[i] < after == ends[i] else -1
