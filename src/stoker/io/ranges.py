"""Where records, or one field of each, lie in their files."""

import io
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.errors import FormatError
from stoker.io.files import Files
from stoker.io.seekable import open_for_callbacks


class Ranges(NamedTuple):
    """Range `i` is `sizes[i]` bytes from `offsets[i]` of file number `file[i]`."""

    files: Files
    file: Ints
    offsets: Ints
    sizes: Ints

    @classmethod
    def whole(cls, files: Files) -> "Ranges":
        return cls(files, np.arange(len(files)), np.zeros(len(files), np.int64), files.sizes)

    def take(self, which: Array | slice) -> "Ranges":
        return Ranges(self.files, self.file[which], self.offsets[which], self.sizes[which])

    def arrays(self) -> dict[str, Array]:
        """Return the arrays under the names that `Index.ranges` looks for."""
        return {"file": self.file, "offsets": self.offsets, "sizes": self.sizes}

    def read(self) -> tuple[Bytes, Ints]:
        """Return the ranges end to end, and where each starts, followed by their total."""
        return self.files.read(self.file, self.offsets, self.sizes)

    def opened(self, i: int, buffer_bytes: int) -> AbstractContextManager[io.BufferedReader]:
        place = self.file[i], self.offsets[i], self.sizes[i]
        return open_for_callbacks(self.files, *map(int, place), buffer_bytes=buffer_bytes)

    def error(self, i: int, problem: str) -> FormatError:
        return FormatError(problem, file=self.files.paths[self.file[i]], byte=int(self.offsets[i]) or None)
