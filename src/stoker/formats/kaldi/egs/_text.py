"""Kernels that print and parse graphs."""

import numpy as np

from stoker.core._numbers import parse_float
from stoker.core._printing import print_float, print_int
from stoker.core.arrays import Array, Bytes
from stoker.core.jit import inline, kernel

_TAB, _NEWLINE, _SPACE = 9, 10, 32


@kernel
def print_graph(start: int, offsets: Array, entries: Array, out: Bytes) -> int:
    """Print a checked graph, its start state first. Return the number of bytes."""
    at = 0
    for turn in range(len(offsets) - 1):
        state = start if turn == 0 else turn - (turn <= start)
        first, count = offsets[state], offsets[state + 1] - offsets[state]
        final = count > 0 and entries[3 * first] < 0
        for i in range(count):
            entry = 3 * (first + (i + final) % count)  # The final cost is stored first and printed last.
            at = print_int(out, at, state)
            if entries[entry] >= 0:
                for field in range(3):  # The target, and the label twice.
                    out[at] = _TAB
                    at = print_int(out, at + 1, entries[entry if field else entry + 2])
            cost = np.int32(entries[entry + 1]).view(np.float32)
            if cost != 0:
                out[at] = _TAB
                at = print_float(out, at + 1, float(cost))
            out[at] = _NEWLINE
            at += 1
    return at


@inline
def _is_space(byte: int) -> bool:
    return byte == _SPACE or _TAB <= byte <= 13


@kernel
def parse_lines(text: Bytes, fields: Array, costs: Array) -> tuple[int, int, int]:
    """Parse a graph's lines into (source, target, label, label) and a cost; a final state's target is -1.

    Return the numbers of lines and states, and the place of a fault or -1. A line break starts each line.
    """
    at = lines = states = 0
    end, numbers = len(text), np.empty(5)
    while at < end:
        at += 1
        start, words = at, 0
        while at < end and text[np.uint64(at)] != _NEWLINE:
            if _is_space(text[np.uint64(at)]):
                at += 1
                continue
            value, after = parse_float(text, at, end)
            if words == 5 or after == at or (after < end and not _is_space(text[np.uint64(after)])):
                return lines, states, start
            numbers[words], words, at = value, words + 1, after
        integers = 4 if words > 3 else 1
        if not 0 <= words - integers <= 1:
            return lines, states, start
        for i in range(4):
            if i < integers and not (0 <= numbers[i] < 2**31 and numbers[i] == int(numbers[i])):
                return lines, states, start
            fields[lines, i] = numbers[i] if i < integers else -1
        costs[lines] = numbers[integers] if words > integers else 0
        states, lines = max(states, fields[lines, 0] + 1, fields[lines, 1] + 1), lines + 1
    return lines, states, -1
