"""Columns whose records are byte ranges of files."""

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints
from stoker.io.files import Files
from stoker.source.column import Column
from stoker.source.places import Need, Places


class InFiles(Column):
    """A column whose record `i` is `sizes[i]` bytes from `offsets[i]` of file number `file[i]`.

    Mixed into a format's column, this lets the reader go by blocks and fetch them ahead.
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

    def needs(self, records: Ints) -> list[Need]:
        return [Need(self.files, *self.ranges(records))]

    def places(self) -> Places | None:
        if self.files.read_whole:
            starts = lazy.constant(np.int64(0), len(self.file))
            return Places(self.file, starts, self.sizes, slow=True, whole_sizes=self.files.sizes)
        return Places(self.file, self.offsets, self.sizes, slow=self.files.is_remote)
