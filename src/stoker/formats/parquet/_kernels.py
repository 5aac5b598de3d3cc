"""Finding decoded values again among the bytes that they were decoded from."""

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

_NEEDLE_BYTES = 16
_MOST_REACH = 1 << 16  # More than a page header with its statistics and levels, as a rule.


@inline
def _common(values: Bytes, start: int, raw: Bytes, at: int) -> int:
    """Return how many bytes agree from these places on."""
    most, size = min(len(values) - start, len(raw) - at), 0
    while size + 64 <= most:
        differing = np.uint8(0)
        for i in range(64):
            differing |= values[np.uint64(start + size + i)] ^ raw[np.uint64(at + size + i)]
        if differing:
            break
        size += 64
    while size < most and values[start + size] == raw[at + size]:
        size += 1
    return size


@inline
def _next_run(values: Bytes, start: int, raw: Bytes, at: int) -> tuple[int, int]:
    """Return the nearest places from which both agree again, or the end of `values`."""
    reach = _NEEDLE_BYTES
    while reach <= _MOST_REACH:
        for first in (start, start + reach // 2):
            needle = min(_NEEDLE_BYTES, len(values) - first)
            for place in range(at, min(at + reach, len(raw) - needle + 1) if needle > 0 else at):
                if values[first] != raw[place]:
                    continue
                if _common(values[: first + needle], first, raw, place) == needle:
                    back, most = 0, min(first - start, place)
                    while back < most and values[first - back - 1] == raw[place - back - 1]:
                        back += 1
                    return first - back, place - back
        reach *= 2
    return len(values), at


@kernel
def find_runs(values: Bytes, raw: Bytes, runs: Ints) -> int:
    """Cut `values` into runs, each as its start and its place in `raw`, or -1 if it is not there.

    Return their number, or -1 if `runs` is too short.
    """
    count = start = at = 0
    while start < len(values):
        if count + 2 > len(runs):
            return -1
        first, at = _next_run(values, start, raw, at)
        if first > start:
            runs[count, 0], runs[count, 1], count = start, -1, count + 1
        size = _common(values, first, raw, at)
        if size:
            runs[count, 0], runs[count, 1], count = first, at, count + 1
        start, at = first + size, at + size
    return count
