"""Recordings as byte ranges of files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.io.files import Files


class Ranges(NamedTuple):
    """Range `i` is `sizes[i]` bytes from `offsets[i]` of file number `file[i]`."""

    files: Files
    file: Ints
    offsets: Ints
    sizes: Ints

    @classmethod
    def whole(cls, files: Files) -> "Ranges":
        return cls(files, np.arange(len(files)), np.zeros(len(files), np.int64), files.sizes)

    def take(self, which: Array) -> "Ranges":
        return Ranges(self.files, self.file[which], self.offsets[which], self.sizes[which])

    def error(self, i: int, problem: str) -> FormatError:
        return FormatError(problem, file=self.files.paths[self.file[i]], byte=int(self.offsets[i]) or None)

    @contextmanager
    def opened(self, i: int, buffer_bytes: int) -> Iterator[io.BufferedReader]:
        """Give one range as a file. A failed read looks like its end, and is raised on leaving the block.

        That is for C libraries, through which an exception cannot pass.
        """
        raw = _RangeFile(self.files, int(self.file[i]), int(self.offsets[i]), int(self.sizes[i]))
        try:
            yield io.BufferedReader(raw, buffer_bytes)
        finally:
            if raw.failure:
                raise raw.failure from None


class _RangeFile(io.RawIOBase):
    def __init__(self, files: Files, file: int, offset: int, size: int) -> None:
        self._files, self._file, self._offset, self._size, self._at = files, file, offset, size, 0
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = min(max((0, self._at, self._size)[whence] + offset, 0), self._size)
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        count = min(len(buffer), self._size - self._at)
        if count <= 0 or self.failure:
            return 0
        place = np.array([[self._file], [self._offset + self._at], [count], [0]])
        try:
            self._files.read_into(place[0], place[1], place[2], np.frombuffer(buffer, np.uint8), place[3])
        except BaseException as error:
            self.failure = error
            return 0
        self._at += count
        return count
