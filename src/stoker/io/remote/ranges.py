"""Byte ranges of remote files: merged into few requests, read ahead, and cached. `Files` calls this.

fsspec's `merge_offset_ranges` and `cat_ranges` take twice as long for a window of 100 MB (records of 1 kB or
100 kB, HTTP with 20 ms), and do not tell which version of a file they have read.
"""

import functools
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Bytes, Ints, offsets_of, runs
from stoker.core.sharing import CAN_MEET, SharedBytes
from stoker.core.strings import Strings
from stoker.io.digests import digest
from stoker.io.remote.backend import WHOLE, Stamp
from stoker.io.remote.cache import BLOCK_BYTES, DiskCache, ScratchCache, Spans
from stoker.io.remote.client import Client, lock, run_all, setting

log = logging.getLogger("stoker")

_GAP_BYTES = 1 << 16  # Reading this much in vain is cheaper than another request.
_REQUEST_BYTES = 1 << 23  # A longer range is several requests.
_WAVE_BYTES = 1 << 26  # Of merged ranges in memory at once.
_LEAST_AHEAD, _MOST_AHEAD = 1 << 16, 1 << 24
_HOP_BYTES = 1 << 20  # A scan that skips less than this is still sequential.
_AHEAD_BYTES = 1 << 26
_CACHE_BYTES = 10 << 30

Cache = DiskCache | ScratchCache


class _Target(NamedTuple):
    """Memory that waits for the bytes from `start` of a file."""

    file: int
    start: int
    out: memoryview

    def split(self, size: int) -> Iterator["_Target"]:
        """Yield the pieces between the multiples of `size` in the file."""
        for at in range(-(self.start % size), len(self.out), size):
            yield _Target(self.file, self.start + max(at, 0), self.out[max(at, 0) : at + size])


class _Fetched(NamedTuple):
    """Bytes in memory: run `i` lies from `starts[i]` to `ends[i]` on a line through all files, and at `at[i]`."""

    starts: Ints
    ends: Ints
    at: Ints
    data: Bytes

    def find(self, starts: Ints, sizes: Ints) -> Ints:
        """Return where each range is in `data`, or -1 if no run holds it."""
        run = np.searchsorted(self.starts, starts, "right") - 1
        return np.where(
            (run >= 0) & (starts + sizes <= self.ends[run]), self.at[run] + starts - self.starts[run], -1
        )

    def serve(self, starts: Ints, sizes: Ints, out: Bytes, at: Ints) -> Ints:
        """Copy the ranges that lie within a run, and return the numbers of the others."""
        places = self.find(starts, sizes)
        here = places >= 0
        memory.copy_ranges(self.data, places[here], sizes[here], out, at[here])
        return np.flatnonzero(~here)


def _merge(starts: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the runs that cover ranges in ascending order: their first ranges, starts and ends."""
    reach = np.maximum.accumulate(starts + sizes)
    firsts = np.append(0, np.flatnonzero(starts[1:] - reach[:-1] > _GAP_BYTES) + 1)
    return firsts, starts[firsts], reach[np.append(firsts[1:], len(starts)) - 1]


@functools.cache
def _scratch_cache(pid: int) -> ScratchCache:
    folder = tempfile.gettempdir()
    log.warning("a server sends only whole files, so they are kept in %s while this program runs", folder)
    return ScratchCache(int(setting("STOKER_REMOTE_CACHE_BYTES", _CACHE_BYTES)))


class Remote:
    """The remote ones among numbered files. Callers have checked that each range lies within its file."""

    def __init__(self, paths: Strings, stamps: Ints, client: Client | None = None) -> None:
        self._paths, self._stamps, self.client = paths, stamps, client or Client()
        self._line = offsets_of(np.maximum(stamps[:, 0], 0) + _GAP_BYTES + 1)  # No run spans two files.
        self._opened = time.time_ns()
        self._ahead: dict[int, Spans] = {}  # For each process: a fork cannot use its parent's locks.
        self._kept: dict[object, _Fetched] = {}
        folder = os.environ.get("STOKER_REMOTE_CACHE")
        max_bytes = int(setting("STOKER_REMOTE_CACHE_BYTES", _CACHE_BYTES))
        self._cache = DiskCache(Path(folder).expanduser().absolute(), max_bytes) if folder else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._paths, self._stamps, self.client)

    @contextmanager
    def keep(self, files: Ints, offsets: Ints, sizes: Ints, *, shared: bool) -> Iterator[None]:
        """Fetch these ranges, and serve reads within them from memory until the block ends.

        If they are `shared`, one of the processes of this one's parent fetches them for all.
        """
        starts, sizes = (self._line[files] + offsets)[sizes > 0], sizes[sizes > 0]
        order, key = np.argsort(starts), object()
        if len(order) and (CAN_MEET or not shared):
            starts, ends = _merge(starts[order], sizes[order])[1:]
            at, fill = offsets_of(ends - starts), partial(self._fetch_runs, starts, ends, [])
            if shared:
                key = common = SharedBytes(self._name(starts, ends), int(at[-1]), fill)
            self._kept[key] = _Fetched(starts, ends, at, common.data) if shared else fill()
        try:
            yield
        finally:
            self._kept.pop(key, None)

    def _name(self, starts: Ints, ends: Ints) -> str:
        files = np.searchsorted(self._line, starts, "right") - 1
        places = np.column_stack([self._stamps[files], starts - self._line[files], ends - starts])
        return digest(b"%d" % os.getppid(), places, *self._paths.take(files).pack())

    def in_memory(self, files: Ints, offsets: Ints, sizes: Ints) -> tuple[Bytes, Ints] | None:
        """Return kept bytes and where these ranges start in them, if one call of `keep` has them all."""
        found = (
            (kept.data, kept.find(self._line[files] + offsets, sizes)) for kept in self._kept.copy().values()
        )
        return next(((data, places) for data, places in found if places.min() >= 0), None)

    def read_into(self, files: Ints, offsets: Ints, sizes: Ints, out: Bytes, at: Ints) -> None:
        starts, left = self._line[files] + offsets, np.flatnonzero(sizes)
        for kept in self._kept.copy().values():
            left = left[kept.serve(starts[left], sizes[left], out, at[left])]
            if not len(left):
                return
        # Scattered bytes bring their gaps along, so they are fetched in waves that bound the memory.
        left = left[np.argsort(starts[left])]
        costs = sizes[left] + np.minimum(np.diff(starts[left], prepend=0), _GAP_BYTES)
        for wave in np.split(left, runs(np.cumsum(costs) // _WAVE_BYTES)[1:])[:-1]:
            firsts, run_starts, run_ends = _merge(starts[wave], sizes[wave])
            counts = np.diff(firsts, append=len(wave))
            alone, together = wave[firsts[counts == 1]], wave[(counts > 1).repeat(counts)]
            places = (x[alone].tolist() for x in (files, offsets, sizes, at))
            direct = [
                _Target(file, start, out.data[i : i + size])
                for file, start, size, i in zip(*places, strict=True)
            ]
            fetched = self._fetch_runs(run_starts[counts > 1], run_ends[counts > 1], direct)
            fetched.serve(starts[together], sizes[together], out, at[together])

    def _fetch_runs(
        self, starts: Ints, ends: Ints, others: list[_Target], data: Bytes | None = None
    ) -> _Fetched:
        """Return these runs, in `data` if that is given. `others` are fetched along with them."""
        at, files = offsets_of(ends - starts), np.searchsorted(self._line, starts, "right") - 1
        data = memory.empty((int(at[-1]),)) if data is None else data
        places = (x.tolist() for x in (files, starts - self._line[files], at[:-1], at[1:]))
        targets = [_Target(file, start, data.data[i:j]) for file, start, i, j in zip(*places, strict=True)]
        self._fetch(others + targets)
        return _Fetched(starts, ends, at, data)

    def read_on(self, file: int, offset: int, out: Bytes) -> None:
        """Fill `out`, and read further ahead the longer a scan goes on."""
        ahead, size = self._ahead.setdefault(os.getpid(), Spans(_AHEAD_BYTES)), len(out)
        if size >= _MOST_AHEAD or self._kept:
            files, offsets, sizes, at = np.array([[file], [offset], [size], [0]])
            self.read_into(files, offsets, sizes, out, at)
            return
        if (data := ahead.find(file, offset, size)) is None:
            window, passed = _LEAST_AHEAD, None
            if (last := ahead.before(file, offset)) and offset < last[0] + len(last[1]) + _HOP_BYTES:
                window, passed = min(4 * len(last[1]), _MOST_AHEAD), last[0]
            data = np.empty(min(max(window, size), int(self._stamps[file, 0]) - offset), np.uint8)
            self._fetch([_Target(file, offset, data.data)])
            ahead.add(file, offset, data, passed)
        out[:] = data[:size]

    def _fetch(self, targets: list[_Target]) -> None:
        jobs: list[Callable[[], Awaitable[None]]] = []
        missing: dict[tuple[Cache, str, int], list[_Target]] = {}
        for target in targets:
            stamp = self._stamp(target.file)
            cache: Cache | None = self._cache if stamp.changed < self._opened - 3 * 10**9 else None
            if cache is None and stamp.kind != WHOLE:
                pieces = target.split(_REQUEST_BYTES) if len(target.out) > _REQUEST_BYTES else [target]
                jobs += [partial(self._get, piece) for piece in pieces if len(piece.out)]
                continue
            # Without a version that can be trusted, a copy serves only as long as this object.
            name = (self._paths[target.file], stamp, 0 if cache else self._opened)
            key = hashlib.sha256(ascii(name).encode()).hexdigest()[:32]
            cache = cache or _scratch_cache(os.getpid())
            for piece in target.split(BLOCK_BYTES):
                if len(piece.out) and not cache.read(key, piece.start, piece.out):
                    start = 0 if stamp.kind == WHOLE else piece.start - piece.start % BLOCK_BYTES
                    missing.setdefault((cache, key, start), []).append(piece)
        run_all(jobs + [partial(self._download, *place, pieces) for place, pieces in missing.items()])

    def _stamp(self, file: int) -> Stamp:
        return Stamp(*self._stamps[file].tolist())

    async def _get(self, target: _Target) -> None:
        file, start, rest = target

        def put(block: bytes | memoryview) -> None:
            nonlocal rest
            rest[: len(block)] = block
            rest = rest[len(block) :]

        await self.client.get(self._paths[file], self._stamp(file), start, start + len(rest), put)

    async def _download(self, cache: Cache, key: str, start: int, pieces: list[_Target]) -> None:
        """Bring one block, or all of a file that comes only whole, to the cache and to these pieces."""
        file, pending = pieces[0].file, bytearray()
        stamp = self._stamp(file)
        stop = stamp.size if stamp.kind == WHOLE else min(start + BLOCK_BYTES, stamp.size)

        def put(received: bytes | memoryview) -> None:
            nonlocal start
            pending.extend(received)
            while pending and len(pending) >= (size := min(BLOCK_BYTES, stop - start)):
                block = memoryview(pending[:size])
                cache.write(key, start, block)
                for piece in pieces:
                    if start <= piece.start < start + size:
                        piece.out[:] = block[piece.start - start :][: len(piece.out)]
                del pending[:size]
                start += size

        async with lock((key, start)):
            if pieces := [piece for piece in pieces if not cache.read(key, piece.start, piece.out)]:
                await self.client.get(self._paths[file], stamp, start, stop, put)
