"""Recordings as byte ranges of files."""

import io
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.errors import FormatError
from stoker.formats.fields import Field
from stoker.io.files import Files
from stoker.io.seekable import open_for_callbacks

AGAIN = "The file looks damaged or cut short; copy or write it again."


class Ranges(NamedTuple):
    """Range `i` is `sizes[i]` bytes from `offsets[i]` of file number `file[i]`."""

    files: Files
    file: Ints
    offsets: Ints
    sizes: Ints

    @classmethod
    def whole(cls, files: Files) -> "Ranges":
        return cls(files, np.arange(len(files)), np.zeros(len(files), np.int64), files.sizes)

    @classmethod
    def of(cls, field: Field) -> "Ranges":
        return cls(field.files, field.file, field.offsets, field.sizes)

    def take(self, which: Array) -> "Ranges":
        return Ranges(self.files, self.file[which], self.offsets[which], self.sizes[which])

    def read(self) -> tuple[Bytes, Ints]:
        """Return the ranges end to end, and where each starts, followed by their total."""
        return self.files.read(self.file, self.offsets, self.sizes)

    def opened(self, i: int, buffer_bytes: int) -> AbstractContextManager[io.BufferedReader]:
        place = self.file[i], self.offsets[i], self.sizes[i]
        return open_for_callbacks(self.files, *map(int, place), buffer_bytes=buffer_bytes)

    def error(self, i: int, problem: str) -> FormatError:
        return FormatError(problem, file=self.files.paths[self.file[i]], byte=int(self.offsets[i]) or None)


class AudioError(ValueError):
    """What is wrong with a recording. The caller knows its file, and raises a `FormatError`."""


def check_count(start: int, wanted: int, decoded: int) -> None:
    if decoded < wanted:
        raise AudioError(
            f"the audio ends after {start + decoded} samples, but its header promises at least "
            f"{start + wanted}. {AGAIN}"
        )
