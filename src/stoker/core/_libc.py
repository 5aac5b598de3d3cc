"""The C library calls that let a kernel read files without the GIL. Pointers pass as integers."""

import ctypes
import os
import platform
import sys

from numba import types

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline

_int, _long = types.int32, types.int64
_open = types.ExternalFunction("open", _int(_long, _int))
_pread = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC

close = types.ExternalFunction("close", _int(_int))
memmove = types.ExternalFunction("memmove", _long(_long, _long, _long))
memset = types.ExternalFunction("memset", _long(_long, _int, _long))

STATUS_WORDS = 32  # Room for a `struct stat` or `struct statx`, in 64-bit words.

if sys.platform == "darwin":
    _suffix = "$INODE64" if platform.machine() == "x86_64" else ""
    _stat = types.ExternalFunction("stat" + _suffix, _int(_long, _long))
    _fstat = types.ExternalFunction("fstat" + _suffix, _int(_int, _long))
    _MODE, _INODE, _SIZE, _CHANGED, _MODIFIED = 0, 1, 12, 8, 6

    @inline
    def _get_status(descriptor: int, path: Bytes, status: Ints) -> int:
        if descriptor < 0:
            return int(_stat(path.ctypes.data, status.ctypes.data))
        return int(_fstat(descriptor, status.ctypes.data))

else:
    if not hasattr(ctypes.CDLL(None), "statx"):  # LLVM would abort the process.
        raise ImportError("stoker needs glibc 2.28 or musl 1.2.5, for statx: run it in a newer container")
    # Unlike `struct stat`, `struct statx` has one layout on every processor.
    _statx = types.ExternalFunction("statx", _int(_int, _long, _int, _int, _long))
    _MODE, _INODE, _SIZE, _CHANGED, _MODIFIED = 3, 4, 5, 12, 14
    _AT_FDCWD, _AT_EMPTY_PATH, _STATX_BASIC_STATS = -100, 0x1000, 0x7FF

    @inline
    def _get_status(descriptor: int, path: Bytes, status: Ints) -> int:
        result = status.ctypes.data
        if descriptor < 0:
            return int(_statx(_AT_FDCWD, path.ctypes.data, 0, _STATX_BASIC_STATS, result))
        empty = path.ctypes.data + len(path) - 1
        return int(_statx(descriptor, empty, _AT_EMPTY_PATH, _STATX_BASIC_STATS, result))


@inline
def stamp(descriptor: int, path: Bytes, status: Ints) -> tuple[int, int, int, int]:
    """Return (size, modified, changed, inode) of an open file, or of `path` if `descriptor` is -1.

    Times are in nanoseconds. The size is -1 for anything but a regular file. `path` ends in a zero.
    """
    if _get_status(descriptor, path, status) != 0 or (status[_MODE] >> 32) & 0o170000 != 0o100000:
        return -1, 0, 0, 0
    modified = status[_MODIFIED] * 10**9 + (status[_MODIFIED + 1] & 0xFFFFFFFF)
    changed = status[_CHANGED] * 10**9 + (status[_CHANGED + 1] & 0xFFFFFFFF)
    return status[_SIZE], modified, changed, status[_INODE]


@inline
def open_file(path: Bytes) -> int:
    return int(_open(path.ctypes.data, _FLAGS))


@inline
def read_fully(descriptor: int, address: int, size: int, offset: int) -> bool:
    while size > 0:
        count = _pread(descriptor, address, min(size, 1 << 30), offset)
        if count <= 0:
            return False
        address, size, offset = address + count, size - count, offset + count
    return True
