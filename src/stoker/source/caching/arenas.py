"""Where decoded records are kept: in a process's own memory, or in memory that a machine's ranks share."""

import ctypes
import fcntl
import logging
import mmap
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.sharing import among_threads, open_shared

log = logging.getLogger("stoker")

_USED, _FULL = range(2)  # The first words of a shared memory.
_pool: "list[weakref.ref[SharedMemory]]" = []


def untouched_zeros(count: int, dtype: type[np.generic]) -> Array:
    """Return zeros that take memory only where they are written. NumPy's own would come in pages of 2 MB."""
    pages = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype, count)


class Arena(ABC):
    """Some bytes for each record of a column. Once they are there, they never change or move."""

    _starts: Ints  # From `_origin`, or 0 for a record that is absent.
    _sizes: Ints
    _origin = 0

    @property
    @abstractmethod
    def room(self) -> float:
        """The bytes that still fit."""

    @abstractmethod
    def put(self, records: Ints, data: Array, bounds: Ints) -> None:
        """Keep the bytes from `bounds[i]` to `bounds[i + 1]` of `data` for `records[i]`, as far as they fit."""

    def has(self, records: Ints) -> Array:
        present: Array = self._starts[records] != 0
        return present

    def copy(self, records: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        """Copy `sizes` bytes from `offsets` of records that are present to the byte positions `at` of `out`."""
        memory.copy_from(self._starts[records] + (offsets + self._origin), sizes, out, at)

    @abstractmethod
    def read(self, record: int) -> bytes | memoryview:
        """Return the bytes of a record that is present."""


class PrivateArena(Arena):
    """Keeps the arrays that it is given, without a limit."""

    room = np.inf

    def __init__(self, count: int) -> None:
        self._starts, self._sizes = untouched_zeros(2 * count, np.int64).reshape(2, count)
        self._arrays: list[Array] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return PrivateArena, (len(self._starts),)

    def put(self, records: Ints, data: Array, bounds: Ints) -> None:
        self._arrays.append(data)
        self._sizes[records] = np.diff(bounds)
        self._starts[records] = data.ctypes.data + bounds[:-1]

    def read(self, record: int) -> bytes:
        return ctypes.string_at(int(self._starts[record]), int(self._sizes[record]))


class SharedMemory:
    """`capacity` bytes, and an arena for each of `counts`, in common with all processes that give this `name`.

    What other `pooled` ones of this process have taken counts against the capacity of a pooled one.
    """

    def __init__(self, name: str, counts: Sequence[int], capacity: int, pooled: bool) -> None:
        self._arguments = name, counts, capacity, pooled
        self.firsts = 2 + 2 * offsets_of(np.array(counts))
        self._header, self._capacity = 8 * int(self.firsts[-1]), capacity
        self._file = open_shared(self, name, self._header + capacity)
        self.bytes = np.frombuffer(mmap.mmap(self._file, self._header + capacity), np.uint8)
        self.words = self.bytes[: self._header].view(np.int64)
        self._pooled = pooled
        if pooled:
            with among_threads:
                _pool[:] = [*(other for other in _pool if other()), weakref.ref(self)]

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, self._arguments

    @property
    def room(self) -> int:
        if self.words[_FULL]:
            return 0
        sharing = filter(None, (other() for other in _pool[:])) if self._pooled else [self]
        return max(self._capacity - sum(int(each.words[_USED]) for each in sharing), 0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with among_threads:
            fcntl.lockf(self._file, fcntl.LOCK_EX)  # The system frees it if the process dies.
            try:
                yield
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)

    def allot(self, sizes: Ints) -> Ints:
        """Return a place for each of these items, up to the first that does not fit. Hold the lock for this."""
        used, room, ends = int(self.words[_USED]), self.room, offsets_of(sizes)
        count = int(np.searchsorted(ends, room, "right")) - 1
        self.words[_USED] = used + ends[count]
        if count < len(sizes) and room:
            # Once one is refused so are all, or each later batch would decode its records twice.
            self.words[_FULL] = True
            log.info("the cache is full at %d bytes; other records are decoded each time", used + ends[count])
        return self._header + used + ends[:count]


class SharedArena(Arena):
    """Arena number `number` of a shared memory."""

    def __init__(self, shared: SharedMemory, number: int) -> None:
        self._shared, self._number, self._origin = shared, number, shared.bytes.ctypes.data
        self._starts, self._sizes = np.split(
            shared.words[shared.firsts[number] : shared.firsts[number + 1]], 2
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArena, (self._shared, self._number)

    @property
    def room(self) -> float:
        return self._shared.room

    def put(self, records: Ints, data: Array, bounds: Ints) -> None:
        sizes = np.diff(bounds)
        with self._shared.locked():
            # A size without a start marks a record that somebody is still copying.
            new = np.flatnonzero(self._sizes[records] == 0)
            places = self._shared.allot(sizes[new])
            new = new[: len(places)]
            self._sizes[records[new]] = sizes[new]
        memory.copy_from(data.ctypes.data + bounds[new], sizes[new], self._shared.bytes, places)
        with self._shared.locked():  # It also keeps the processor from showing the start before the bytes.
            self._starts[records[new]] = places

    def read(self, record: int) -> memoryview:
        start = self._starts.item(record)
        return self._shared.bytes.data[start : start + self._sizes.item(record)]
