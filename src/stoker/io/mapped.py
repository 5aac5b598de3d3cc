"""Reading many tiny ranges with one system call.

For a record of a few hundred bytes, `pread` takes longer than all other work. A memory map avoids that, but
touching a map of a file that was cut kills the process. So we never touch it: Linux copies from it
for us (`process_vm_writev`, to our own process), and reports such a fault as an error. A shuffled sweep over
1.2 million CBF records of 190 bytes (`ctf/binary-front`) takes 0.55 s of processor time, and 1.2 s with `pread`.
"""

import sys
import weakref
from dataclasses import fields

import numpy as np

from stoker.core.arrays import Array, Ints, as_bytes
from stoker.io.files import MODIFIED, SIZE, Files

# For each process. Mapped pages are only the page cache's, but they count towards its resident size.
MOST_MAPPED_BYTES = 1 << 28

_MOST_FILES = 256
_LARGEST_MEAN_RANGE = 1 << 10
_FEWEST_RANGES_PER_FILE = 16


class _Maps:
    """A map of each file, which lasts as long as this object."""

    def __init__(self, files: Files) -> None:
        from stoker.io._map_kernels import map_files, unmap_files

        self.addresses, paths = np.empty(len(files), np.int64), files.paths
        map_files(files.folder, paths.data, paths.starts, paths.ends, files.sizes, self.addresses)
        weakref.finalize(self, unmap_files, files.sizes, self.addresses).atexit = False


_maps: weakref.WeakKeyDictionary[Files, _Maps] = weakref.WeakKeyDictionary()


class MappedFiles(Files):
    """`Files` that reads small, scattered ranges through maps if it can, with the same results and errors."""

    @classmethod
    def of(cls, files: Files) -> Files:
        """Return the same files. They are mapped at first need."""
        local = (
            type(files) is Files
            and files.remote is None
            and (files.spooled_at < 0).all()
            and (files.sizes > 0).all()
        )
        if sys.platform != "linux" or not local or len(files) > _MOST_FILES:
            return files
        return cls(*(getattr(files, field.name) for field in fields(files)))

    def read_into(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        if maps := self._maps_for(offsets, sizes):
            from stoker.io._map_kernels import copy_ranges

            copied = copy_ranges(maps.addresses, self.sizes, files, offsets, sizes, as_bytes(out), at)
            compared = np.s_[:, [SIZE, MODIFIED]]
            if copied and np.array_equal(self.current_stamps()[compared], self.stamps[compared]):
                return
        super().read_into(files, offsets, sizes, out, at)  # It says what is wrong, if anything is.

    def _maps_for(self, offsets: Ints, sizes: Ints) -> _Maps | None:
        """Return the maps if they suit these ranges and fit the limit."""
        fewest = _FEWEST_RANGES_PER_FILE * len(self)
        if len(sizes) < fewest or sizes.sum() > _LARGEST_MEAN_RANGE * len(sizes):
            return None
        if np.count_nonzero(np.diff(offsets) != sizes[:-1]) < fewest:  # Ranges that follow on are one read.
            return None
        if self not in _maps:
            holders = [self, *(files for holder in _maps.keyrefs() if (files := holder()))]
            if sum(files.sizes.sum() for files in holders) <= MOST_MAPPED_BYTES:
                _maps[self] = _Maps(self)
        return _maps.get(self)
