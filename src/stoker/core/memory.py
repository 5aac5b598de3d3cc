"""Large arrays in reused memory, and copies between places in memory.

Fresh memory costs a page fault for every page, which is as slow as reading the data that goes there.
"""

import ctypes
import math
import os
import sys
import tempfile
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from stoker.core.arrays import Array, Bytes, Ints, as_bytes

_SMALLEST = 1 << 17  # malloc reuses smaller blocks by itself.
_HUGE, _LARGEST = 96 << 20, 1 << 30  # A task's arrays are not huge.
_ALIGNMENT = 64  # What JAX needs to take an array without a copy.
_libc, _MFD_CLOEXEC = ctypes.CDLL(None, use_errno=True), 1

# A deque's operations are atomic. A lock would deadlock when the collector runs a finalizer under it.
_free: deque[Bytes] = deque(maxlen=12)
_free_huge: deque[Bytes] = deque(maxlen=1)  # A window's bytes, which batches would push out.


def _free_block(free: deque[Bytes], size: int) -> Bytes | None:
    """Return a block that fits. Failing that, give up one that is a little short: the new one replaces it."""
    short = None
    for _ in range(len(free)):
        try:
            block = free.pop()  # The one freed last is the likeliest to be in the processor's cache.
        except IndexError:
            break
        if size <= len(block) <= 3 * size:
            if short is not None:
                free.appendleft(short)
            return block
        if short is None and size // 3 < len(block) < size:
            short = block
        else:
            free.appendleft(block)
    return None


def empty(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> Array:
    """Return an uninitialized array. Its memory is reused only once nothing refers to it or a view of it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(shape, dtype)
    free = _free if size < _HUGE else _free_huge
    block = _free_block(free, size)
    if block is None:
        block = np.empty(size + size // 8, np.uint8)
        block = block[-block.ctypes.data % _ALIGNMENT :]
    # Views name the last array in their chain of bases as their own base, so the memoryview makes that `lease`.
    lease = np.frombuffer(block.data, np.uint8, size)
    weakref.finalize(lease, free.append, block).atexit = False
    return lease.view(dtype).reshape(shape)


def release() -> None:
    """Give the unused blocks back to the system."""
    _free.clear()
    _free_huge.clear()


def nameless_file(name: str) -> int:
    """Return the descriptor of a new file without a path. On Linux it lies in memory, and /proc shows its `name`."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as temporary:
            return os.dup(temporary.fileno())
    file: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)  # Conda's Python has no `os.memfd_create`.
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def copy_from(addresses: Ints, sizes: Ints, out: Array, at: Ints) -> None:
    """Copy `sizes` bytes from each address to the byte positions `at` of `out`.

    The caller keeps the memory at those addresses alive.
    """
    from stoker.core import _kernels

    if not _kernels.copy_from(addresses, sizes, as_bytes(out), at):
        raise IndexError("a copy would run past the end of its array")


def copy_ranges(data: Bytes, starts: Ints, sizes: Ints, out: Array, at: Ints) -> None:
    """Copy ranges of `data`, which the caller has checked, to the byte positions `at` of `out`."""
    copy_from(starts + data.ctypes.data, sizes, out, at)
