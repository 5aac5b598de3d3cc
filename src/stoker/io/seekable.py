"""One of `Files`, or a range of it, as a file object for libraries: zipfile, pyarrow, audio decoders."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.io.files import Files


class SeekableFile(io.RawIOBase):
    """`size` bytes from `offset` of a file, by default all. Each read fetches exactly what it asks for."""

    def __init__(self, files: Files, file: int, offset: int = 0, size: int | None = None) -> None:
        self._files, self._file, self._offset, self._at = files, int(file), int(offset), 0
        self._size = int(files.sizes[file] - offset if size is None else size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if (at := (0, self._at, self._size)[whence] + offset) < 0:
            raise OSError("a position before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any, /) -> int:
        out = np.frombuffer(buffer, np.uint8)
        if (count := min(len(out), self._size - self._at)) <= 0:
            return 0
        file, offset, size, at = np.array([[self._file], [self._offset + self._at], [count], [0]])
        self._files.read_into(file, offset, size, out, at)
        self._at += count
        return count

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(self._size - self._at, 0)  # A damaged header may ask for any size.
        data = bytearray(left if size is None or size < 0 else min(size, left))
        count = self.readinto(data)
        return bytes(memoryview(data)[:count])

    def readall(self) -> bytes:
        return self.read()


class _QuietFile(SeekableFile):
    failure: BaseException | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(min(max((0, self._at, self._size)[whence] + offset, 0), self._size))

    def readinto(self, buffer: Any, /) -> int:
        try:
            return 0 if self.failure else super().readinto(buffer)
        except BaseException as error:
            self.failure = error
            return 0


@contextmanager
def open_for_callbacks(
    files: Files, file: int, offset: int = 0, size: int | None = None, *, buffer_bytes: int = 1 << 16
) -> Iterator[io.BufferedReader]:
    """Give a buffered `SeekableFile` for a C library, through which an exception cannot pass.

    A failed read looks like the end of the file, and is raised on leaving the block.
    """
    raw = _QuietFile(files, file, offset, size)
    try:
        yield io.BufferedReader(raw, buffer_bytes)
    finally:
        if raw.failure:
            raise raw.failure from None
