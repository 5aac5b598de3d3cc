"""Names for the array types that pass between layers, and small whole-array idioms."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Hashes = NDArray[np.uint64]


def offsets_of(sizes: Array) -> Ints:
    """Return where items of these sizes start when laid end to end, followed by their total.

    >>> offsets_of(np.array([2, 0, 3]))
    array([0, 2, 2, 5])
    """
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def spread(starts: Ints, counts: Ints) -> Ints:
    """Return the ranges `start .. start + count`, end to end.

    >>> spread(np.array([10, 5]), np.array([2, 3]))
    array([10, 11,  5,  6,  7])
    """
    offsets = offsets_of(counts)
    shifts: Ints = (starts - offsets[:-1]).repeat(counts)
    return np.arange(offsets[-1], dtype=np.int64) + shifts


def runs(values: Array, *others: Array) -> Ints:
    """Return where each run of equal values starts, followed by the number of values. `others` must be equal too.

    >>> runs(np.array([7, 7, 2]))
    array([0, 2, 3])
    """
    if not len(values):
        return np.zeros(1, np.int64)
    differs = values[1:] != values[:-1]
    for other in others:
        differs |= other[1:] != other[:-1]
    return np.concatenate(([0], np.flatnonzero(differs) + 1, [len(values)]))


def stable_order(keys: Ints) -> Ints:
    """Return `np.argsort(keys, kind="stable")` for keys from 0, about ten times as fast."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def grouped(keys: Ints) -> list[Ints]:
    """Return the positions that have each key, for the keys that occur, in rising order. Keys are from 0."""
    order = stable_order(keys)
    return [order[start:stop] for start, stop in itertools.pairwise(runs(keys[order]).tolist())]


def first_true(flags: Array) -> int | None:
    """Return the position of the first flag that is set, if any is.

    >>> first_true(np.array([False, True, True])), first_true(np.array([False]))
    (1, None)
    """
    return int(flags.argmax()) if flags.any() else None


def as_bytes(array: Array) -> Bytes:
    """Return the memory of a contiguous array as a flat view of bytes."""
    return array.reshape(-1).view(np.uint8)
