"""The folder in which a machine keeps indexes, and results derived from them.

Entries are disposable, and private to their user, since they hold what the corpus does. A large one is mapped
without being read. It is sealed with a modification time that its header names and that no later write can
leave behind; if that time is gone, the entry's checksum is compared.
"""

import logging
import mmap
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from isal.isal_zlib import crc32

from stoker.core.arrays import Array, Bytes
from stoker.core.errors import StokerError
from stoker.core.locks import taking_turns
from stoker.io.digests import digest
from stoker.io.index_file import laid_out, parse
from stoker.io.output import open_output

log = logging.getLogger("stoker")

SMALLEST_MAPPED = 1 << 23  # A map holds a file open, so small entries are simply read.
_SMALLEST_SEALED = 1 << 26  # Below this, the checksum is quicker than waiting for the disk.
_KEPT_SECONDS = 30 * 24 * 3600

_mapped: weakref.WeakKeyDictionary[mmap.mmap, str] = weakref.WeakKeyDictionary()  # What each map holds.


def cache_folder() -> Path:
    return Path(os.environ.get("STOKER_CACHE") or platformdirs.user_cache_dir("stoker"))


def entry_path(*key: bytes | Array) -> Path:
    return cache_folder() / f"{digest(b'%d' % os.geteuid(), *key)}.index"


@contextmanager
def building(path: Path) -> Iterator[None]:
    """Hold an entry's lock, so that other processes wait for it instead of doing the same work."""
    with ExitStack() as stack:
        with suppress(OSError):  # The folder may be read-only.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(taking_turns(path.with_suffix(".lock")))
        yield


def write_entry(path: Path, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> int:
    """Write an entry, followed by its CRC-32, and return its size. That is 0 if it cannot be written."""
    seal, checksum = int(time.time()) // 2 * 2 - 2, 0  # Some file systems keep only even seconds.
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_output(path, private=True) as file:
            for part in laid_out({**header, "seal": seal}, arrays):
                checksum = crc32(part, checksum)
                file.write(part)
            file.write(checksum.to_bytes(4))
            if (size := file.tell()) >= _SMALLEST_SEALED:
                file.flush()
                os.fsync(file.fileno())  # A crash must not leave a sealed entry with holes.
                os.utime(file.fileno(), (time.time(), seal))
    except (StokerError, OSError) as error:
        log.info("the index is not cached: %s", error)
        return 0
    _sweep(path.parent)
    return size


def read_entry(path: Path, version: str) -> tuple[dict[str, Any], dict[str, Array]] | None:
    """Return the header and the arrays of an entry, unless it is missing, damaged or of another version."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        small = status.st_size < SMALLEST_MAPPED
        buffer = bytearray(file.read()) if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        data: Bytes = np.frombuffer(buffer, np.uint8)
        header, arrays = parse(data[:-4])
        if header.get("version") != version or status.st_uid != os.geteuid():
            return None
        if status.st_mtime != header["seal"] or status.st_size < _SMALLEST_SEALED:
            # Reading, rather than touching the map, keeps unused arrays out of this process's memory.
            checksum, end = 0, len(data) - 4
            for at in range(0, end, 1 << 20):
                checksum = crc32(os.pread(file.fileno(), min(1 << 20, end - at), at), checksum)
            if checksum.to_bytes(4) != data[-4:].tobytes():
                return None
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))  # Marks the entry as in use.
        if isinstance(buffer, mmap.mmap):
            _mapped[buffer] = f"{path.name} {version} {len(data)} {data[-4:].tobytes().hex()}"
        return header, arrays
    return None


def place_in_entry(array: Array) -> str | None:
    """Return which part of which mapped entry an array is, or what a large constant one holds."""
    if array.size > SMALLEST_MAPPED // 8 and not any(array.strides):
        return f"{array.flat[0]} {array.dtype.str} {array.shape}"
    for ref in _mapped.keyrefs():
        if (mapped := ref()) is not None:
            offset = array.ctypes.data - np.frombuffer(mapped, np.uint8).ctypes.data
            if 0 <= offset < len(mapped):
                return f"{_mapped[mapped]} {offset} {array.dtype.str} {array.shape} {array.strides}"
    return None


def _sweep(folder: Path) -> None:
    """Delete what has not been used for a month. This looks at most once a day."""
    marker, now = folder / "swept", time.time()
    with suppress(OSError):
        if marker.exists() and now - marker.stat().st_mtime < 24 * 3600:
            return
        marker.touch()
        name = "[0-9a-f]" * 32
        for path in (*folder.glob(f"{name}.*"), *folder.glob(f".{name}.*.part")):
            with suppress(OSError):
                used = max(path.stat().st_atime, path.stat().st_mtime)
                if (
                    path.suffix in (".index", ".derived", ".job", ".lock", ".part", ".stale")
                    and now - used > _KEPT_SECONDS
                ):
                    path.unlink()
