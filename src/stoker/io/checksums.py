"""Files that are checked against a saved index as they are read.

A copy of a file has a new time and a new ETag, so only its content shows whether an index still describes it.
Reading all of it first would defeat the index. So the files are cut into extents, about one for each record,
and each is compared with its checksum when it is first read. An extent is a run on a line through all files.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Hashes, Ints, first_true, offsets_of, runs, spread
from stoker.core.errors import ChangedFileError
from stoker.core.progress import progress
from stoker.io.files import Files
from stoker.io.scans import Advance, map_scans

MOST_EXTENT_BYTES = 1 << 18
_PAGE_BYTES = 1 << 14  # Records that start in the same page share an extent.
_GROUP_BYTES = 1 << 22
_STEP_RECORDS = 1 << 16  # Keeps the arrays on the way small.


def checksums_of(data: Bytes, starts: Ints, sizes: Ints) -> Hashes:
    """Return the checksum of each range, which must lie within `data`."""
    from stoker.io._checksum_kernels import fill_checksums

    out = np.empty(len(sizes), np.uint64)
    fill_checksums(data, starts, sizes, out)
    return out


def cut_extents(files: Files, file: Array, offsets: Array) -> Ints:
    """Return the bounds of extents that start at these places, and wherever else they must."""
    found = [files.line]
    for first in range(0, len(file), _STEP_RECORDS):
        own, at = file[first : first + _STEP_RECORDS], offsets[first : first + _STEP_RECORDS]
        starts = np.sort(files.line[own] + np.clip(at, 0, np.maximum(files.sizes[own], 0)))
        found.append(starts[runs(starts // _PAGE_BYTES)[:-1]])
    starts = np.sort(np.concatenate(found))
    cuts = np.union1d(starts[runs(starts // _PAGE_BYTES)[:-1]], files.line)
    counts = -(-np.diff(cuts) // MOST_EXTENT_BYTES)
    within = spread(np.zeros_like(counts), counts) * MOST_EXTENT_BYTES
    return np.append(cuts[:-1].repeat(counts) + within, cuts[-1])


def _ranges(files: Files, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
    file = np.searchsorted(files.line, starts, "right") - 1
    return file, starts - files.line[file], ends - starts


def _hash_group(files: Files, cuts: Ints, advance: Advance) -> Hashes:
    advance(int(cuts[-1] - cuts[0]))
    return checksums_of(*files.read(*_ranges(files, cuts[:-1], cuts[1:])), np.diff(cuts))


def hash_extents(files: Files, cuts: Ints) -> Hashes:
    """Return the checksum of each extent. This reads the files whole."""
    firsts = runs(cuts[:-1] // _GROUP_BYTES).tolist()
    groups = [cuts[first : stop + 1] for first, stop in itertools.pairwise(firsts)]
    with progress("Computing checksums", int(cuts[-1])) as advance:
        hashes: Iterator[Hashes] = map_scans(partial(_hash_group, files), groups, files, advance)
        return np.concatenate([np.zeros(0, np.uint64), *hashes])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class CheckedFiles(Files):
    """`Files` that give only bytes of extents whose checksums have been seen to be right."""

    cuts: Ints
    checksums: Hashes
    stale_flag: str  # A file to create at a mismatch, which makes the next open pass the saved index by.
    seen: Array = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "seen", np.zeros(len(self.checksums), bool))

    @classmethod
    def of(cls, files: Files, cuts: Ints, checksums: Hashes, stale_flag: str) -> "CheckedFiles":
        plain = (getattr(files, one.name) for one in fields(Files))
        return cls(*plain, cuts=cuts, checksums=checksums, stale_flag=stale_flag)

    def _unseen(self, files: Ints, offsets: Ints, sizes: Ints, seen: Array) -> tuple[Ints, Ints, Ints]:
        """Return the sound ranges that touch an unseen extent, their places on the line, and all their extents."""
        from stoker.io._checksum_kernels import find_unseen

        starts, sound_sizes = self.line[files] + offsets, sizes * self.holds(files, offsets, sizes)
        firsts, counts = np.empty((2, len(files)), np.int64)
        find_unseen(self.cuts, seen, starts, sound_sizes.astype(np.int64), firsts, counts)
        if not len(which := np.flatnonzero(counts)):
            return which, which, which
        return which, starts[which], np.unique(spread(firsts[which], counts[which]))

    def _read_extents(self, extents: Ints) -> tuple[Bytes, Ints]:
        """Return checked bytes, and where each extent starts in them. Neighbours follow on."""
        file, offsets, sizes = _ranges(self, self.cuts[extents], self.cuts[extents + 1])
        if found := self.remote and self.remote.in_memory(file, offsets, sizes):
            data, places = found
        else:
            data, places = memory.empty((int(sizes.sum()),)), offsets_of(sizes)
            super().read_into(file, offsets, sizes, data, places)
        if (i := first_true(checksums_of(data, places, sizes) != self.checksums[extents])) is not None:
            with suppress(OSError):
                Path(self.stale_flag).touch()
            problem = (
                "the file is not what the saved index in its folder describes. Open the source again, which "
                "indexes it anew, and renew the saved index with `stoker index --save`."
            )
            raise ChangedFileError(problem, file=self.paths[file[i]], byte=offsets[i])
        self.seen[extents] = True
        return data, places

    def read_into(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        which, starts, extents = self._unseen(files, offsets, sizes, self.seen)
        if len(which):
            data, places = self._read_extents(extents)
            first = np.searchsorted(self.cuts[extents], starts, "right") - 1
            memory.copy_ranges(
                data, places[first] + starts - self.cuts[extents[first]], sizes[which], out, at[which]
            )
            files, offsets, sizes, at = (
                np.delete(x[: len(files)], which) for x in (files, offsets, sizes, at)
            )
        super().read_into(files, offsets, sizes, out, at)

    def _read_on(self, file: int, offset: int, out: Bytes) -> bool:
        return False

    def keep(
        self, files: Ints, offsets: Ints, sizes: Ints, /, *, shared: bool = False
    ) -> AbstractContextManager[object]:
        seen = np.zeros(len(self.seen), bool) if shared else self.seen  # Each worker has seen others.
        extents = self._unseen(files, offsets, sizes, seen)[2]
        more = _ranges(self, self.cuts[extents], self.cuts[extents + 1])
        return super().keep(*map(np.append, (files, offsets, sizes), more), shared=shared)

    def confirm(self, files: Array, offsets: Array) -> None:
        extents = self._unseen(files, offsets, np.ones(len(files), np.int64), self.seen)[2]
        step = _GROUP_BYTES // MOST_EXTENT_BYTES * 16
        for first in range(0, len(extents), step):
            self._read_extents(extents[first : first + step])
