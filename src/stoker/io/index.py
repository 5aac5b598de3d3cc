"""Indexes, and their cache on disk.

An entry is a checksum, the size of a JSON header, the header, and the arrays. Entries are disposable:
one that is stale, damaged or from other code is built again.
"""

import fcntl
import functools
import hashlib
import json
import logging
import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from stoker.core import faults, urls
from stoker.core.arrays import Array, as_bytes
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.io.files import Files

log = logging.getLogger("stoker")

MOST_FAULTS = faults.MOST_FAULTS
_PREFIX = struct.Struct("<QQ")
_SMALLEST_MAPPED = 1 << 23  # A map holds a file open, so small entries are simply read.
_KEPT_SECONDS = 30 * 24 * 3600
_FILE_ARRAYS = ("folder", "stamps", "sizes", "spool", "spooled_at")


@dataclass(frozen=True, eq=False)
class Index:
    """What a format knows about its records without decoding them."""

    ids: Strings
    files: Files
    arrays: dict[str, Array]  # Lengths, byte positions and the like.
    facts: dict[str, Any] = field(default_factory=dict)  # Small values that survive JSON.
    faults: dict[int, FormatError] = field(default_factory=dict)  # Records that are listed but unreadable.


def cache_folder() -> Path:
    return Path(os.environ.get("STOKER_CACHE") or platformdirs.user_cache_dir("stoker"))


def cached_index(options: object, inputs: Files, build: Callable[[], Index]) -> Index:
    """Return `build()`, from the cache if neither `inputs` nor the index's own files have changed.

    `options` names the format and all else that the index depends on; its `repr` is part of the key.
    Of several processes that want one index, one builds it while the others wait.
    """
    with urls.listed_in(inputs.paths):
        return _cached_index(options, inputs, build)


def _cached_index(options: object, inputs: Files, build: Callable[[], Index]) -> Index:
    if not inputs.repeatable():
        return build()
    name = _digest(repr(options).encode(), inputs.folder, *inputs.paths.pack())
    version = _digest(code_version(), inputs.stamps)
    path = cache_folder() / f"{name}.index"
    if index := _load(path, version):
        return index
    with _building(path) as writable:
        if index := _load(path, version):
            return index
        index = build()
        if writable and index.files.repeatable() and inputs.unchanged():
            try:
                _save(path, version, index)
            except OSError as error:
                log.info("the index is not cached in %s: %s", path.parent, error.strerror)
            else:  # A mapped index shares its memory with the other ranks.
                large = index.files.spool.nbytes + index.ids.starts.nbytes > 16 * _SMALLEST_MAPPED
                return (large and _load(path, version)) or index
        return index


def _digest(*parts: bytes | Array) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part if isinstance(part, bytes) else part.tobytes()).digest())
    return digest.hexdigest()[:32]


@functools.cache
def code_version() -> bytes:
    """Return a value that changes with any code that can shape an index."""
    package = Path(__file__).parents[1]
    sources = sorted(
        path for layer in ("core", "io", "formats", "corpora") for path in (package / layer).rglob("*.py")
    )
    return str([zlib.crc32(path.read_bytes()) for path in sources]).encode()


@contextmanager
def _building(path: Path) -> Iterator[bool]:
    """Hold the entry's lock, and tell whether the cache can be written."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(open(path.with_suffix(".lock"), "w"))
        except OSError as error:
            log.info("the index is not cached in %s: %s", path.parent, error.strerror)
            lock = None
        if lock:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child may hold the file open.
        yield lock is not None


def _save(path: Path, version: str, index: Index) -> None:
    files = index.files
    own = [*index.ids.pack(), *files.paths.pack(), *(getattr(files, name) for name in _FILE_ARRAYS)]
    arrays: list[Array] = [np.ascontiguousarray(array) for array in (*own, *index.arrays.values())]
    header = {
        "version": version,
        "arrays": [(array.dtype.str, array.shape) for array in arrays],
        "names": list(index.arrays),
        "facts": index.facts,
        "faults": [(int(record), vars(error)) for record, error in index.faults.items()],
    }
    text = json.dumps(header).encode()
    temporary = path.with_suffix(f".{os.urandom(8).hex()}.part")
    try:
        with open(temporary, "wb") as file:
            file.seek(_PREFIX.size)
            checksum = 0
            for part in (memoryview(text), *(as_bytes(array).data for array in arrays)):
                for block in (part, bytes(-(file.tell() + len(part)) % 64)):
                    checksum = zlib.crc32(block, checksum)
                    file.write(block)
            file.seek(0)
            file.write(_PREFIX.pack(checksum, len(text)))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sweep(path.parent)


def _load(path: Path, version: str) -> Index | None:
    try:
        with open(path, "rb") as file:
            checksum, header_size = _PREFIX.unpack(file.read(_PREFIX.size))
            size = os.fstat(file.fileno()).st_size
            header = json.loads(file.read(min(header_size, size)))
            if not isinstance(header, dict) or header.get("version") != version:
                return None
            file.seek(_PREFIX.size)
            # Reading, rather than touching the map, keeps unused arrays out of this process's memory.
            blocks = iter(lambda: file.read(1 << 20), b"")
            if functools.reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0) != checksum:
                return None
            file.seek(0)
            small = size < _SMALLEST_MAPPED
            data = bytearray(file.read()) if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError, struct.error):
        return None
    arrays, at = list[Any](), _PREFIX.size + header_size
    for dtype, shape in header["arrays"]:
        at += -at % 64
        arrays.append(np.ndarray(shape, dtype, data, at))
        at += arrays[-1].nbytes
    own = 4 + len(_FILE_ARRAYS)
    files = Files(Strings.packed(*arrays[2:4]), *arrays[4:own])
    if not files.unchanged():
        return None
    with suppress(OSError):
        os.utime(path)  # Marks the entry as in use.
    errors = {record: FormatError(**fields) for record, fields in header["faults"]}
    named = dict(zip(header["names"], arrays[own:], strict=True))
    return Index(Strings.packed(*arrays[:2]), files, named, header["facts"], errors)


def _sweep(folder: Path) -> None:
    """Delete what has not been used for a month. This looks at most once a day."""
    marker, now = folder / "swept", time.time()
    with suppress(OSError):
        if marker.exists() and now - marker.stat().st_mtime < 24 * 3600:
            return
        marker.touch()
        for path in folder.glob("[0-9a-f]" * 32 + ".*"):
            if (
                path.suffix in (".index", ".job", ".lock", ".part")
                and now - path.stat().st_mtime > _KEPT_SECONDS
            ):
                path.unlink()
