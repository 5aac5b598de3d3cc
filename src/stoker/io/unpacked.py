"""Parts of files that can only be unpacked whole, such as gzipped shards and row groups, read as if they were files."""

import os
import tempfile
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any, Self

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints, as_bytes
from stoker.core.errors import ChangedFileError
from stoker.core.strings import Strings, encode
from stoker.core.threads import map_threads
from stoker.io.checksums import CheckedFiles
from stoker.io.files import Files

_RECENT_UNITS, _RECENT_BYTES = 3, 1 << 25  # Of what nobody keeps, the larger of these stays in memory.
_MOST_WASTED = 2  # A unit that was unpacked this often for a few of its bytes moves to a temporary file.


@dataclass(eq=False)
class _Unit:
    lock: threading.Lock = field(default_factory=threading.Lock)
    data: Bytes | None = None
    keepers: int = 0
    served: int = 0  # Bytes.


class _Units:
    """The units that are kept or were read lately. Each process starts with none."""

    def __init__(self, names: Strings, sizes: Ints, unpack: Callable[[int], Bytes], views: bool) -> None:
        self.names, self.sizes, self.unpack, self.views = names, sizes, unpack, views
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Units, (self.names, self.sizes, self.unpack, self.views)

    def _reset(self) -> None:
        self._lock, self._units, self._wasted = threading.Lock(), dict[int, _Unit](), Counter[int]()
        self._spill: IO[bytes] | None = None
        self._spilled_at: dict[int, int] = {}
        self.unpacked_once: set[int] = set()
        self._process = os.getpid()

    def _unit(self, number: int, keepers: int = 0) -> _Unit:
        """Return a unit, as the one used last, and forget those that have not been used for long."""
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            unit = self._units.pop(number) if number in self._units else _Unit()
            self._units[number] = unit
            unit.keepers += keepers
            if self.views:  # They take no memory.
                return unit
            if keepers < 0 and not unit.keepers:
                del self._units[number]
            size, recent = 0, [key for key, each in reversed(self._units.items()) if not each.keepers]
            for age, key in enumerate(recent):
                size += int(self.sizes[key])
                if age >= _RECENT_UNITS and size > _RECENT_BYTES:
                    self._wasted[key] += int(self._units.pop(key).served < self.sizes[key] // 2)
        return unit

    def _data(self, number: int, unit: _Unit) -> Bytes:
        with unit.lock:
            if unit.data is None:
                data = self.unpack(number)
                if len(data) != self.sizes[number]:
                    problem = "the file changed after it was indexed. Open the source again."
                    raise ChangedFileError(problem, file=self.names[number])
                unit.data = data
                self.unpacked_once.add(number)
                if not unit.keepers and self._wasted[number] >= _MOST_WASTED:
                    self._move_to_disk(number, data)
            return unit.data

    def _move_to_disk(self, number: int, data: Bytes) -> None:
        with self._lock, suppress(OSError):  # Without room, reading stays slow but right.
            self._spill = self._spill or tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this
            at = self._spill.seek(0, os.SEEK_END)
            self._spill.write(data.data)
            self._spill.flush()
            self._spilled_at[number] = at

    def copy(self, number: int, ranges: list[list[int]], out: Bytes) -> None:
        """Copy each `(offset, size, at)` of a unit."""
        if self._spill and (start := self._spilled_at.get(number)) is not None:
            for offset, size, at in ranges:
                os.preadv(self._spill.fileno(), [out[at : at + size].data], start + offset)
            return
        unit = self._unit(number)
        data = self._data(number, unit)
        for offset, size, at in ranges:
            out[at : at + size] = data[offset : offset + size]
            unit.served += size

    @contextmanager
    def keep(self, numbers: list[int]) -> Iterator[None]:
        units = [(number, self._unit(number, 1)) for number in numbers]
        try:
            map_threads(lambda pair: self._data(*pair), units)
            yield
        finally:
            for number in numbers:
                self._unit(number, -1)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class VirtualFiles(Files):
    """Files that exist only in the index, and whose bytes a subclass makes of those of `origin`."""

    origin: Files | None

    @classmethod
    def named(cls, names: Strings, sizes: Ints, **own: Any) -> Self:
        stamps, zeros = np.tile(np.array([-1, 0, 0, 0]), (len(sizes), 1)), np.zeros(len(sizes), np.int64)
        return cls(names, encode(""), stamps, sizes, encode(""), zeros, **own)

    @property
    def is_remote(self) -> bool:
        return self.origin is not None and self.origin.is_remote

    def read_into(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        self._copy(files, offsets, sizes, out, self._checked_targets(files, offsets, sizes, out, at))

    @abstractmethod
    def _copy(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        """Do `read_into` for ranges that are sound."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class UnpackedFiles(VirtualFiles):
    """File `i` is what `unpack(i)` returns. It is unpacked once while it is kept, or read in order."""

    units: _Units

    @classmethod
    def of(cls, origin: Files | None, names: Strings, sizes: Ints, unpack: Callable[[int], Bytes]) -> Self:
        """`unpack` reads `origin`, pickles, and is called from many threads. Errors call the units `names`.

        Without an origin, it returns views of memory that is there anyway.
        """
        return cls.named(
            names, sizes, origin=origin, units=_Units(names, sizes, unpack, views=origin is None)
        )

    @property
    def read_whole(self) -> bool:  # type: ignore[override]
        return self.origin is not None

    def _copy(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        ranges: dict[int, list[list[int]]] = {}
        for file, *numbers in np.stack([files, offsets, sizes, at], axis=1)[sizes > 0].tolist():
            ranges.setdefault(file, []).append(numbers)
        for file, wanted in ranges.items():
            self.units.copy(file, wanted, as_bytes(out))

    def confirm(self, files: Array, offsets: Array) -> None:
        if isinstance(self.origin, CheckedFiles):  # Unpacking reads, and so checks, all of a unit.
            with self.units.keep([*{*files.tolist()} - self.units.unpacked_once]):
                pass

    def keep(self, files: Ints, offsets: Ints, sizes: Ints, /, *, shared: bool = False) -> Any:
        return self.units.keep(np.unique(files).tolist())
