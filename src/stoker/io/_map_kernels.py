"""Mapping files, and having Linux copy from the maps."""

import mmap

import numpy as np
from numba import types

from stoker.core import _libc
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.io._file_kernels import PATH_BYTES, spell_path

_int, _long = types.int32, types.int64
_mmap = types.ExternalFunction("mmap", _long(_long, _long, _int, _int, _int, _long))
_munmap = types.ExternalFunction("munmap", _int(_long, _long))
_getpid = types.ExternalFunction("getpid", _int())
_copy = types.ExternalFunction("process_vm_writev", _long(_int, _long, _long, _long, _long, _long))

_READ, _SHARED = mmap.PROT_READ, mmap.MAP_SHARED
_MOST_VECTORS = 1024  # IOV_MAX


@kernel
def map_files(folder: Bytes, names: Bytes, starts: Ints, ends: Ints, sizes: Ints, addresses: Ints) -> None:
    """Set the address of each file's map, or -1. No file stays open."""
    path = np.empty(PATH_BYTES, np.uint8)
    for i in range(len(starts)):
        spell_path(folder, names, starts[i], ends[i], path)
        descriptor, addresses[i] = _libc.open_file(path), -1
        if descriptor >= 0:
            addresses[i] = _mmap(0, sizes[i], _READ, _SHARED, descriptor, 0)
            _libc.close(descriptor)


@kernel
def unmap_files(sizes: Ints, addresses: Ints) -> None:
    for i in range(len(sizes)):
        if addresses[i] != -1:
            _munmap(addresses[i], sizes[i])


@inline
def _add(vectors: Ints, count: int, address: int, size: int) -> int:
    """Add a range to `count` `struct iovec`s, and return how many there are then."""
    if count and vectors[count - 1, 0] + vectors[count - 1, 1] == address:
        vectors[count - 1, 1] += size
        return count
    vectors[count, 0], vectors[count, 1] = address, size
    return count + 1


@kernel
def copy_ranges(
    addresses: Ints, file_sizes: Ints, files: Ints, offsets: Ints, sizes: Ints, out: Bytes, at: Ints
) -> bool:
    """Copy ranges of mapped files to `out`, and tell whether all were in bounds and could be read."""
    sources, targets = np.empty((_MOST_VECTORS, 2), np.int64), np.empty((_MOST_VECTORS, 2), np.int64)
    for first in range(0, len(files), _MOST_VECTORS):
        source_count = target_count = total = 0
        for i in range(first, min(first + _MOST_VECTORS, len(files))):
            room = min(len(out) - at[i], file_sizes[files[i]] - offsets[i])
            if min(offsets[i], sizes[i], at[i]) < 0 or sizes[i] > room or addresses[files[i]] == -1:
                return False
            source_count = _add(sources, source_count, addresses[files[i]] + offsets[i], sizes[i])
            target_count = _add(targets, target_count, np.int64(out.ctypes.data) + at[i], sizes[i])
            total += sizes[i]
        if _copy(_getpid(), sources.ctypes.data, source_count, targets.ctypes.data, target_count, 0) != total:
            return False
    return True
