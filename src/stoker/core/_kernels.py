"""Loops over memory and random keys."""

import numpy as np
from numpy.typing import NDArray

from stoker.core import _libc
from stoker.core._hash import mix, uniform
from stoker.core.arrays import Bytes, Hashes, Ints
from stoker.core.jit import kernel


@kernel
def copy_from(addresses: Ints, sizes: Ints, out: Bytes, at: Ints) -> bool:
    target = np.int64(out.ctypes.data)
    for i in range(len(addresses)):
        if min(at[i], sizes[i]) < 0 or sizes[i] > len(out) - at[i]:
            return False
        _libc.memmove(target + at[i], addresses[i], sizes[i])
    return True


@kernel
def pad_rows(out: Bytes, firsts: Ints, counts: Ints, frame_bytes: int, pattern: Bytes) -> None:
    """Repeat `pattern` from the end of each row's `counts` frames to the first frame of the next row."""
    target, source = np.int64(out.ctypes.data), np.int64(pattern.ctypes.data)
    for i in range(len(counts)):
        stop = firsts[i + 1] * frame_bytes
        for at in range((firsts[i] + counts[i]) * frame_bytes, stop, len(pattern)):
            _libc.memmove(target + at, source, min(len(pattern), stop - at))


@kernel
def fill_hashes(key: np.uint64, counters: Ints, out: Hashes) -> None:
    for i in range(len(counters)):
        out[i] = mix(key, np.uint64(counters[i]))


@kernel
def fill_uniform(keys: Hashes, out: NDArray[np.float64]) -> None:
    for i in range(len(keys)):
        for j in range(out.shape[1]):
            out[i, j] = uniform(keys[i], j)
