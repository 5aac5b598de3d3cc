"""Keeping remote bytes near: for a short while in memory, or in blocks on disk. Both are bounded."""

import logging
import os
import tempfile
import threading
from bisect import bisect_right, insort
from contextlib import suppress
from pathlib import Path

from isal.isal_zlib import crc32

from stoker.core.arrays import Bytes
from stoker.core.errors import StokerError
from stoker.io.output import open_output

log = logging.getLogger("stoker")

BLOCK_BYTES = 1 << 20
_PAGE_BYTES = 1 << 15  # Each has a checksum, so that a small read need not check its whole block.
_HEADER_BYTES = 4 * BLOCK_BYTES // _PAGE_BYTES
_SWEEPS = 32  # While a cache's worth of bytes is written.
_ENTRIES = "*" + "[0-9a-f]" * 32 + ".*.block*"  # With the drafts of killed writers.


class Spans:
    """Runs of bytes from numbered files. The oldest make room for new ones."""

    def __init__(self, max_bytes: int) -> None:
        self._room, self._lock = max_bytes, threading.Lock()
        self._spans: dict[tuple[int, int], Bytes] = {}
        self._places: list[tuple[int, int]] = []  # The keys of `_spans`, sorted.

    def before(self, file: int, offset: int) -> tuple[int, Bytes] | None:
        """Return the start and the bytes of the last span that starts at `offset` or before."""
        with self._lock:
            i = bisect_right(self._places, (file, offset)) - 1
            if i < 0 or self._places[i][0] != file:
                return None
            return self._places[i][1], self._spans[self._places[i]]

    def find(self, file: int, offset: int, size: int) -> Bytes | None:
        if (span := self.before(file, offset)) and offset + size <= span[0] + len(span[1]):
            return span[1][offset - span[0] : offset - span[0] + size]
        return None

    def add(self, file: int, start: int, data: Bytes, replacing: int | None = None) -> None:
        with self._lock:
            for old in (start, replacing):
                if old is not None and (file, old) in self._spans:
                    self._drop((file, old))
            while self._spans and self._room < len(data):
                self._drop(next(iter(self._spans)))
            self._spans[file, start] = data
            self._room -= len(data)
            insort(self._places, (file, start))

    def _drop(self, place: tuple[int, int]) -> None:
        self._room += len(self._spans.pop(place))
        del self._places[bisect_right(self._places, place) - 1]


def _checksums(data: memoryview) -> bytes:
    pages = (data[at : at + _PAGE_BYTES] for at in range(0, len(data), _PAGE_BYTES))
    return b"".join(crc32(page).to_bytes(4) for page in pages)


class DiskCache:
    """Blocks in a folder that processes may share. The least recently used go; a damaged one is a miss.

    `key` is 32 hexadecimal digits that stand for one version of one file. fsspec's `blockcache` cannot serve:
    it has no bound on its size and no checksums.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._credit = 0  # The bytes that this process may write before it looks at the folder again.
        self._warned = False

    def _path(self, key: str, offset: int) -> str:
        return f"{self._folder}/{key}.{offset // BLOCK_BYTES}.block"

    def read(self, key: str, offset: int, out: memoryview) -> bool:
        """Fill `out` with bytes that lie in one block, if that block is here."""
        page, skip = divmod(offset % BLOCK_BYTES, _PAGE_BYTES)
        pages = -(-(skip + len(out)) // _PAGE_BYTES)
        try:
            with open(self._path(key, offset), "rb", buffering=0) as file:
                expected = os.pread(file.fileno(), 4 * pages, 4 * page)
                data = os.pread(file.fileno(), pages * _PAGE_BYTES, _HEADER_BYTES + page * _PAGE_BYTES)
                with suppress(OSError):  # A read-only cache still serves.
                    os.utime(file.fileno())
        except OSError:
            return False
        if len(data) < skip + len(out) or _checksums(memoryview(data)) != expected:
            return False
        out[:] = memoryview(data)[skip : skip + len(out)]
        return True

    def write(self, key: str, offset: int, block: memoryview) -> None:
        size = _HEADER_BYTES + len(block)
        if size > self._max_bytes:
            return
        try:
            if self._credit < size:
                self._credit = max(self._max_bytes // _SWEEPS, size)
                self._sweep(self._max_bytes - self._credit)
            self._credit -= size
            with open_output(self._path(key, offset), private=True) as file:
                file.writelines((_checksums(block).ljust(_HEADER_BYTES, b"\0"), block))
        except (OSError, StokerError) as error:
            if not self._warned:
                log.warning("remote files are not cached in %s: %s", self._folder, error)
            self._warned = True

    def _sweep(self, max_bytes: int) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries = []
        for path in self._folder.glob(_ENTRIES):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in entries) - max_bytes
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= size


class ScratchCache:
    """As `DiskCache`, but for one process and in a file without a name, which no kind of exit leaves behind."""

    def __init__(self, max_bytes: int) -> None:
        self._file, self._lock = tempfile.TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        self._most = max(max_bytes // BLOCK_BYTES, 1)
        self._slots: dict[tuple[str, int], int] = {}  # The one used least recently comes first.

    def read(self, key: str, offset: int, out: memoryview) -> bool:
        block, skip = divmod(offset, BLOCK_BYTES)
        with self._lock:
            if (key, block) not in self._slots:
                return False
            self._slots[key, block] = slot = self._slots.pop((key, block))
            return os.preadv(self._file.fileno(), [out], slot * BLOCK_BYTES + skip) == len(out)

    def write(self, key: str, offset: int, block: memoryview) -> None:
        place = (key, offset // BLOCK_BYTES)
        with self._lock, suppress(OSError):  # With a full disk, the block is fetched again.
            if place in self._slots:
                return
            if len(self._slots) < self._most:
                slot = len(self._slots)
            else:
                slot = self._slots[oldest := next(iter(self._slots))]
                self._slots["", slot] = self._slots.pop(oldest)  # Stays taken if the write fails.
            if os.pwrite(self._file.fileno(), block, slot * BLOCK_BYTES) == len(block):
                self._slots.pop(("", slot), None)
                self._slots[place] = slot
