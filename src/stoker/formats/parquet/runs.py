"""Reading values where they lie, without unpacking their row group.

Audio and images are coded already, so Snappy finds next to nothing in them: the file holds their bytes in long
runs between its own headers. The index notes these runs, and keeps the few bytes that are in none. For 1,000
FLAC files in row groups of 100, an epoch by runs takes half the time and memory of one by unpacked groups.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, offsets_of, spread
from stoker.formats.parquet.groups import RecentReads
from stoker.io.files import Files
from stoker.io.unpacked import VirtualFiles

_LOOK_AHEAD_BYTES = 1 << 17
_BYTES_PER_RUN = 1 << 10  # At least, on average.


class ValueRuns(NamedTuple):
    """Run `i` has `sizes[i]` bytes, from `sources[i]` of the file or, if that is -1, the next of `patches`."""

    sizes: Ints
    sources: Ints
    patches: Bytes

    @property
    def end(self) -> int:
        return int((self.sources + self.sizes).max(initial=0, where=self.sources >= 0))


def one_run(values: Bytes, reads: RecentReads) -> ValueRuns:
    """Return the run of values from an Arrow file. They are a view of what was read, unless they were made of it."""
    for offset, data in reads.by_offset.items():
        if 0 <= (start := values.ctypes.data - data.ctypes.data) <= len(data) - len(values):
            return ValueRuns(np.array([len(values)]), np.array([offset + start]), np.zeros(0, np.uint8))
    return ValueRuns(np.array([len(values)]), np.array([-1]), values.copy())


def find_runs(values: Bytes, reads: RecentReads, after: int) -> ValueRuns | None:
    """Return the runs of values that lie at byte `after` of their file or later, unless they are too short."""
    from stoker.formats.parquet import _kernels

    after = after or next(iter(reads.by_offset), 0)
    found = np.empty((len(values) // _BYTES_PER_RUN + 4, 2), np.int64)
    count = _kernels.find_runs(values, reads.get(after, len(values) + _LOOK_AHEAD_BYTES), found)
    if count < 0:
        return None
    starts, places = found[:count].T
    sizes, absent = np.diff(starts, append=len(values)), places < 0
    return ValueRuns(
        sizes, np.where(absent, -1, after + places), values[spread(starts[absent], sizes[absent])]
    )


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RunFiles(VirtualFiles):
    """File `i` is the values of a column in row group `i`, which is in file `owners[i]` of `origin`.

    Run `j` starts at `starts[j]` of the line through all groups. It comes from `sources[j]` of its file or,
    if that is negative, from `~sources[j]` of `patches`.
    """

    origin: Files
    owners: Ints
    starts: Ints
    sources: Ints
    patches: Bytes

    def _pieces(self, files: Ints, offsets: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Cut ranges where runs end. Return each piece's range, run, and start and end on the line."""
        starts = self.line[files] + offsets
        first = np.searchsorted(self.starts, starts, "right") - 1
        counts = (np.searchsorted(self.starts, starts + sizes) - first) * (sizes > 0)
        which, run = np.arange(len(files)).repeat(counts), spread(first, counts)
        ends = np.minimum(self.starts[run + 1], (starts + sizes)[which])
        return which, run, np.maximum(self.starts[run], starts[which]), ends

    def _copy(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        which, run, starts, ends = self._pieces(files, offsets, sizes)
        at = (at - self.line[files] - offsets)[which] + starts
        sources, skipped, sizes = self.sources[run], starts - self.starts[run], ends - starts
        kept = sources < 0
        memory.copy_ranges(self.patches, (~sources + skipped)[kept], sizes[kept], out, at[kept])
        self.origin.read_into(
            self.owners[files[which[~kept]]], (sources + skipped)[~kept], sizes[~kept], out, at[~kept]
        )

    def keep(
        self, files: Ints, offsets: Ints, sizes: Ints, /, *, shared: bool = False
    ) -> AbstractContextManager[object]:
        which, run, starts, ends = self._pieces(files, offsets, sizes)
        far, sources = self.sources[run] >= 0, self.sources[run] + starts - self.starts[run]
        return self.origin.keep(
            self.owners[files[which[far]]], sources[far], (ends - starts)[far], shared=shared
        )


def run_arrays(batches: list[ValueRuns]) -> dict[str, Array]:
    """Return the `starts`, `sources` and `patches` of `RunFiles`, from the runs of all batches."""
    sizes, sources, patches = map(np.concatenate, zip(*batches, strict=True))
    kept = sources < 0
    sources[kept] = ~offsets_of(sizes[kept])[:-1]
    return {"starts": offsets_of(sizes[sizes > 0]), "sources": sources[sizes > 0], "patches": patches}
