"""Columns whose records are byte ranges of files."""

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.io.files import Files
from stoker.source.column import Column, Memo
from stoker.source.places import Places


class InFiles(Column):
    """A column whose record `i` is `sizes[i]` bytes from `offsets[i]` of file number `file[i]`.

    Mixed into a format's column, this lets a shuffle window read the records in their order on disk.
    """

    files: Files
    file: Array
    offsets: Ints
    sizes: Array

    def ranges(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the arguments of `Files.read` for whole records."""
        return (
            self.file[records].astype(np.int64),
            self.offsets[records],
            self.sizes[records].astype(np.int64),
        )

    def warm(self, records: Ints, memo: Memo) -> None:
        self.files.warm(*self.ranges(records))

    def places(self) -> Places | None:
        return Places.in_files(self.files, self.file, self.offsets)
