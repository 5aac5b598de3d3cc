"""Byte ranges of remote files: merged into few requests, read ahead, and cached. `Files` calls this."""

import functools
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.core import memory, urls
from stoker.core.arrays import Bytes, Ints, offsets_of
from stoker.core.strings import Strings
from stoker.io.remote_cache import BLOCK_BYTES, DiskCache, Spans
from stoker.io.remote_client import Client, lock, run_all, setting
from stoker.io.remote_stores import WHOLE, Stamp

log = logging.getLogger("stoker")

_GAP_BYTES = 1 << 16  # Reading this much in vain is cheaper than another request.
_PART_BYTES = 1 << 22  # A longer range is several requests.
_WAVE_BYTES = 1 << 26  # Of merged ranges in memory at once.
_LEAST_AHEAD, _MOST_AHEAD = 1 << 16, 1 << 24
_HOP_BYTES = 1 << 20  # A scan that skips less than this is still sequential.
_AHEAD_BYTES, _WARM_BYTES = 1 << 26, 1 << 28
_CACHE_BYTES = 10 << 30


class _Target(NamedTuple):
    """Memory that waits for the bytes from `start` of a file."""

    file: int
    start: int
    out: memoryview

    def split(self, size: int) -> Iterator["_Target"]:
        """Yield the parts between the multiples of `size` in the file."""
        for at in range(-(self.start % size), len(self.out), size):
            yield _Target(self.file, self.start + max(at, 0), self.out[max(at, 0) : at + size])


class _Merged(NamedTuple):
    """One read that covers the ranges numbered `members`."""

    file: int
    start: int
    size: int
    members: Ints


def _merge(files: Ints, offsets: Ints, sizes: Ints) -> list[_Merged]:
    """Return reads that cover the ranges, with those that lie close together in one."""
    order = np.lexsort((offsets, files))
    order = order[sizes[order] > 0]
    if not len(order):
        return []
    files, starts, ends = files[order], offsets[order], offsets[order] + sizes[order]
    apart = (
        (np.diff(files) != 0) | (np.diff(starts // _PART_BYTES) != 0) | (starts[1:] - ends[:-1] > _GAP_BYTES)
    )
    firsts = np.append(0, np.flatnonzero(apart) + 1)
    totals = np.maximum.reduceat(ends, firsts) - starts[firsts]
    columns = (files[firsts].tolist(), starts[firsts].tolist(), totals.tolist(), np.split(order, firsts[1:]))
    return list(map(_Merged, *columns))


@functools.cache
def _temporary_cache(pid: int) -> DiskCache:
    folder = tempfile.mkdtemp(prefix="stoker-")
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)  # Unlike `atexit`, it runs in workers too.
    log.warning("a server sends only whole files, so they are kept in %s while this program runs", folder)
    return DiskCache(Path(folder), int(setting("STOKER_REMOTE_CACHE_BYTES", _CACHE_BYTES)))


class Remote:
    """The remote ones among numbered files. Callers have checked that each range lies within its file."""

    def __init__(self, paths: Strings, stamps: Ints, client: Client | None = None) -> None:
        self._paths, self._stamps, self.client = paths, stamps, client or Client()
        self._opened = time.time_ns()
        self._spans: dict[int, tuple[Spans, Spans]] = {}
        folder, max_bytes = (
            os.environ.get("STOKER_REMOTE_CACHE"),
            setting("STOKER_REMOTE_CACHE_BYTES", _CACHE_BYTES),
        )
        self._cache = DiskCache(Path(folder).expanduser().absolute(), int(max_bytes)) if folder else None
        urls.in_use.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._paths, self._stamps, self.client)

    def _kept(self) -> tuple[Spans, Spans]:
        """Return what was read ahead and what was warmed. A fork cannot use its parent's locks."""
        pid = os.getpid()
        return self._spans.get(pid) or self._spans.setdefault(pid, (Spans(_AHEAD_BYTES), Spans(_WARM_BYTES)))

    def read_into(self, files: Ints, offsets: Ints, sizes: Ints, out: Bytes, at: Ints) -> None:
        if warmed := self._kept()[1]:
            sizes = sizes.copy()
            for i, (*place, first) in enumerate(np.stack([files, offsets, sizes, at], axis=1).tolist()):
                if (data := warmed.find(*place)) is not None:
                    out[first : first + len(data)], sizes[i] = data, 0
        merged = _merge(files, offsets, sizes)
        direct = [
            _Target(file, start, out[at[members[0]] :][:size].data)
            for file, start, size, members in merged
            if len(members) == 1
        ]
        for read, data in self._in_waves([read for read in merged if len(read.members) > 1], direct):
            which = read.members
            memory.copy_from(data.ctypes.data + offsets[which] - read.start, sizes[which], out, at[which])

    def read_range(self, file: int, offset: int, out: Bytes) -> None:
        """Fill `out`, and read further ahead the longer a scan goes on."""
        ahead, size = self._kept()[0], len(out)
        if size >= _MOST_AHEAD or not size:
            self._fetch([_Target(file, offset, out.data)])
            return
        if (data := ahead.find(file, offset, size)) is None:
            window, passed = _LEAST_AHEAD, None
            if (last := ahead.before(file, offset)) and offset < last[0] + len(last[1]) + _HOP_BYTES:
                window, passed = min(4 * len(last[1]), _MOST_AHEAD), last[0]
            data = np.empty(min(max(window, size), int(self._stamps[file, 0]) - offset), np.uint8)
            self._fetch([_Target(file, offset, data.data)])
            ahead.add(file, offset, data, passed)
        out[:] = data[:size]

    def warm(self, files: Ints, offsets: Ints, sizes: Ints) -> None:
        """Fetch and keep the short ranges that lie close together: at random, each costs a request."""
        merged = _merge(files, offsets, np.where(sizes <= 4 * _GAP_BYTES, sizes, 0))
        for read, data in self._in_waves([read for read in merged if len(read.members) > 1], []):
            self._kept()[1].add(read.file, read.start, data.copy())

    def _in_waves(self, reads: list[_Merged], others: list[_Target]) -> Iterator[tuple[_Merged, Bytes]]:
        """Yield each read with its bytes. `others` are fetched along with the first of them."""
        at, first = offsets_of(np.array([read.size for read in reads], np.int64)), 0
        while others or first < len(reads):
            stop = max(int(np.searchsorted(at, at[first] + _WAVE_BYTES, "right")) - 1, first + 1)
            wave, bounds = reads[first:stop], at[first : stop + 1] - at[first]
            parts = np.split(memory.empty((int(bounds[-1]),)), bounds[1:-1])
            pairs = list(zip(wave, parts, strict=False))
            self._fetch([*others, *(_Target(read.file, read.start, data.data) for read, data in pairs)])
            yield from pairs
            others, first = [], stop

    def _fetch(self, targets: list[_Target]) -> None:
        jobs: list[Callable[[], Awaitable[None]]] = []
        missing: dict[tuple[DiskCache, str, int], list[_Target]] = {}
        for target in targets:
            stamp = self._stamp(target.file)
            cache = self._cache if stamp.changed < self._opened - 3 * 10**9 else None
            if cache is None and stamp.kind != WHOLE:
                parts = target.split(_PART_BYTES) if len(target.out) > _PART_BYTES else [target]
                jobs += [partial(self._get, part) for part in parts if len(part.out)]
                continue
            # Without a version that can be trusted, a copy serves only as long as this object.
            name = (self._paths[target.file], stamp, 0 if cache else self._opened)
            key = hashlib.sha256(ascii(name).encode()).hexdigest()[:32]
            cache = cache or _temporary_cache(os.getpid())
            for part in target.split(BLOCK_BYTES):
                if len(part.out) and not cache.read(key, part.start, part.out):
                    start = 0 if stamp.kind == WHOLE else part.start - part.start % BLOCK_BYTES
                    missing.setdefault((cache, key, start), []).append(part)
        run_all(jobs + [partial(self._download, *place, parts) for place, parts in missing.items()])

    def _stamp(self, file: int) -> Stamp:
        return Stamp(*self._stamps[file].tolist())

    async def _get(self, target: _Target) -> None:
        file, start, rest = target

        def put(block: bytes | memoryview) -> None:
            nonlocal rest
            rest[: len(block)] = block
            rest = rest[len(block) :]

        await self.client.get(self._paths[file], self._stamp(file), start, start + len(rest), put)

    async def _download(self, cache: DiskCache, key: str, start: int, parts: list[_Target]) -> None:
        """Bring one block, or all of a file that comes only whole, to the cache and to these parts."""
        file, pending = parts[0].file, bytearray()
        stamp = self._stamp(file)
        stop = stamp.size if stamp.kind == WHOLE else min(start + BLOCK_BYTES, stamp.size)

        def put(received: bytes | memoryview) -> None:
            nonlocal start
            pending.extend(received)
            while pending and len(pending) >= (size := min(BLOCK_BYTES, stop - start)):
                block = memoryview(pending[:size])
                cache.write(key, start, block)
                for part in parts:
                    if start <= part.start < start + size:
                        part.out[:] = block[part.start - start :][: len(part.out)]
                del pending[:size]
                start += size

        async with lock((key, start)):
            if parts := [part for part in parts if not cache.read(key, part.start, part.out)]:
                await self.client.get(self._paths[file], stamp, start, stop, put)
