"""Loops over packed strings. String `i` is `data[starts[i]:ends[i]]`."""

import numpy as np
from numpy.typing import NDArray

from stoker.core._hash import mix
from stoker.core.arrays import Bytes, Hashes, Ints
from stoker.core.jit import inline, kernel


@inline
def _hash(data: Bytes, start: int, end: int) -> np.uint64:
    state = np.uint64(0xCBF29CE484222325)  # FNV-1a. Checkpoints rely on it: never change it.
    for at in range(start, end):
        state = (state ^ np.uint64(data[np.uint64(at)])) * np.uint64(0x100000001B3)
    return state


@inline
def _same(data: Bytes, start: int, end: int, other: Bytes, other_start: int, other_end: int) -> bool:
    size = end - start
    if size != other_end - other_start:
        return False
    while size and data[np.uint64(start + size - 1)] == other[np.uint64(other_start + size - 1)]:
        size -= 1
    return size == 0


@inline
def _slot(
    table: NDArray[np.int32], data: Bytes, starts: Ints, ends: Ints, text: Bytes, start: int, end: int
) -> int:
    """Return the slot that holds `text[start:end]`, or the empty one where it belongs."""
    slot = int(mix(_hash(text, start, end), np.uint64(0)) >> np.uint64(1)) & (len(table) - 1)
    while table[slot] and not _same(data, starts[table[slot] - 1], ends[table[slot] - 1], text, start, end):
        slot = (slot + 1) & (len(table) - 1)
    return slot


@kernel
def hash_strings(data: Bytes, starts: Ints, ends: Ints, key: np.uint64, out: Hashes) -> None:
    for i in range(len(starts)):
        out[i] = mix(key, _hash(data, starts[i], ends[i]))


@kernel
def build_table(data: Bytes, starts: Ints, ends: Ints, table: NDArray[np.int32]) -> int:
    """Enter the first position of each distinct string, plus 1. Return how many there are."""
    distinct = 0
    for i in range(len(starts)):
        if i == 0 or not _same(data, starts[i - 1], ends[i - 1], data, starts[i], ends[i]):
            slot = _slot(table, data, starts, ends, data, starts[i], ends[i])
            if table[slot] == 0:
                table[slot] = i + 1
                distinct += 1
    return distinct


@kernel
def look_up(
    table: NDArray[np.int32],
    distinct: bool,
    data: Bytes,
    starts: Ints,
    ends: Ints,
    text: Bytes,
    text_starts: Ints,
    text_ends: Ints,
    out: Ints,
) -> None:
    found = -1
    for i in range(len(text_starts)):
        start, end = text_starts[i], text_ends[i]
        guess = found + distinct  # Lists tend to be in the same order, and repeats to be adjacent.
        if 0 <= guess < len(starts) and _same(data, starts[guess], ends[guess], text, start, end):
            found = guess
        else:
            found = int(table[_slot(table, data, starts, ends, text, start, end)]) - 1
        out[i] = found


@kernel
def append_numbers(
    data: Bytes, starts: Ints, ends: Ints, glue: Bytes, numbers: Ints, out: Bytes, at: Ints
) -> None:
    size = 0
    for i in range(len(starts)):
        for j in range(starts[i], ends[i]):
            out[size] = data[j]
            size += 1
        for letter in glue:
            out[size] = letter
            size += 1
        rest, digits = numbers[i], 1
        while rest >= 10:
            rest, digits = rest // 10, digits + 1
        rest, size = numbers[i], size + digits
        for j in range(digits):
            out[size - 1 - j] = 48 + rest % 10
            rest //= 10
        at[i + 1] = size


@kernel
def split_at(
    data: Bytes, starts: Ints, ends: Ints, is_gap: Bytes, head_ends: Ints, tail_starts: Ints
) -> None:
    for i in range(len(starts)):
        at, end = starts[i], ends[i]
        while at < end and not is_gap[data[np.uint64(at)]]:
            at += 1
        head_ends[i] = at
        while at < end and is_gap[data[np.uint64(at)]]:
            at += 1
        tail_starts[i] = at
