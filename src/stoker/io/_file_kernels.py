"""Stamping and reading many files in one call."""

import numpy as np

from stoker.core import _libc
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

PATH_BYTES = 8192  # Twice what any system allows, so that a path cut to this size names no file.


@inline
def spell_path(folder: Bytes, names: Bytes, start: int, end: int, path: Bytes) -> None:
    size = 0 if start < end and names[start] == 47 else min(len(folder), len(path) - 1)
    _libc.memmove(path.ctypes.data, folder.ctypes.data, size)
    for at in range(start, min(end, start + len(path) - 1 - size)):
        path[size] = names[at] if names[at] else 10  # A zero would cut the name short.
        size += 1
    path[size] = path[-1] = 0


@kernel
def stamp_files(folder: Bytes, names: Bytes, starts: Ints, ends: Ints, stamps: Ints) -> None:
    path, status = np.empty(PATH_BYTES, np.uint8), np.empty(_libc.STATUS_WORDS, np.int64)
    for i in range(len(starts)):
        spell_path(folder, names, starts[i], ends[i], path)
        stamps[i, 0], stamps[i, 1], stamps[i, 2], stamps[i, 3] = _libc.stamp(-1, path, status)


@kernel
def read_ranges(
    folder: Bytes,
    names: Bytes,
    starts: Ints,
    ends: Ints,
    stamps: Ints,
    file_sizes: Ints,
    spool: Bytes,
    spooled_at: Ints,
    order: Ints,
    files: Ints,
    offsets: Ints,
    sizes: Ints,
    out: Bytes,
    at: Ints,
) -> int:
    """Copy the ranges listed in `order` to `out`. Return the first one that failed, or -1."""
    for i in order:
        if min(offsets[i], sizes[i], at[i]) < 0 or sizes[i] > len(out) - at[i]:
            return int(i)
        if sizes[i] > file_sizes[files[i]] - offsets[i]:
            return int(i)
    path, status = np.empty(PATH_BYTES, np.uint8), np.empty(_libc.STATUS_WORDS, np.int64)
    target, source = np.int64(out.ctypes.data), np.int64(spool.ctypes.data)
    n = 0
    while n < len(order):
        i = order[n]
        file, descriptor, good = files[i], -1, True
        if spooled_at[file] < 0:
            spell_path(folder, names, starts[file], ends[file], path)
            descriptor = _libc.open_file(path)
            if descriptor < 0:
                return int(i)
        while good and n < len(order) and files[order[n]] == file:
            i = order[n]
            size = 0
            while n < len(order):  # Ranges that follow on, in the file and in `out`, are one read.
                j = order[n]
                if files[j] != file or offsets[j] != offsets[i] + size or at[j] != at[i] + size:
                    break
                size, n = size + sizes[j], n + 1
            if descriptor < 0:
                _libc.memmove(target + at[i], source + spooled_at[file] + offsets[i], size)
            else:
                good = _libc.read_fully(descriptor, target + at[i], size, offsets[i])
        if descriptor >= 0:
            # Checked after reading, so that bytes from a file being rewritten never count.
            file_size, modified, _, _ = _libc.stamp(descriptor, path, status)
            _libc.close(descriptor)
            if not good or file_size != stamps[file, 0] or modified != stamps[file, 1]:
                return int(i)
    return -1
