"""Where records lie, and how their bytes are fetched ahead.

`Column.places()` lets the reader cut a corpus into blocks: records that are cheap to read together. While the
loop works on one window of blocks, the reader hands `Column.needs(records)` of the next to each `Store`.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.source.index_arrays import chained, derived, taken


@dataclass(frozen=True, eq=False)
class Places:
    """Record `i` starts at `offsets[i]` of shard `file[i]`, and takes about `sizes[i]` bytes while it is kept.

    Records with the same file and offset are never put in different blocks. So those that can only be read
    together, such as a Parquet row group or a compressed shard, all give the offset of the whole. The arrays
    must be the same wherever the corpus is copied to, and `slow` the same on every machine of a job.
    """

    file: Array
    offsets: Ints
    sizes: Array
    slow: bool = False  # Whether reading in random order costs much more. If so, the reader goes by blocks.
    # The size of each file that is only ever read whole, and 0 for the others. Empty if there is none.
    whole_sizes: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def chain(cls, places: Sequence["Places | None"], sizes: Sequence[int]) -> "Places":
        """Return places that put each one after the one before. One without any keeps its order."""
        known = [each or cls.in_order(size) for each, size in zip(places, sizes, strict=True)]
        files = [each.file for each in known]
        counts = derived("file counts", files, lambda: np.array([file.max(initial=0) + 1 for file in files]))
        counts = np.maximum(counts, [len(each.whole_sizes) for each in known])
        firsts = offsets_of(counts)[:-1]
        wholes = (
            np.pad(p.whole_sizes, (0, n - len(p.whole_sizes))) for p, n in zip(known, counts, strict=True)
        )
        return cls(
            derived(f"files {firsts.tolist()}", files, lambda: np.concatenate(files) + firsts.repeat(sizes)),
            chained([each.offsets for each in known]),
            chained([each.sizes for each in known]),
            slow=any(each.slow for each in known),
            whole_sizes=np.concatenate(list(wholes)),
        )

    @classmethod
    def in_order(cls, count: int) -> "Places":
        """Return the places of records that lie in no file."""
        nothing = np.zeros(count, np.int64)
        return cls(nothing, np.arange(count), nothing)

    def take(self, records: Ints) -> "Places":
        file, offsets, sizes = (taken(array, records) for array in (self.file, self.offsets, self.sizes))
        return replace(self, file=file, offsets=offsets, sizes=sizes)

    def on_disk(self) -> Ints:
        """Return the records in the order in which they lie."""
        return np.lexsort((self.offsets, self.file))


def heaviest(candidates: Iterable[Places]) -> Places | None:
    """Return the places with the most bytes. They are the same for a local and a remote copy of a corpus."""
    return max(candidates, key=lambda places: int(places.sizes[:1000].sum()), default=None)


class Store(Protocol):
    """What columns read from: `Files`, or a format's own cache of decoded row groups or shards."""

    @property
    def read_whole(self) -> bool:
        """Whether reading any part of a file costs all of it."""

    def keep(self, files: Ints, offsets: Ints, sizes: Ints, /) -> AbstractContextManager[object]:
        """Fetch these ranges on entry, and serve any thread's reads within them from nearby until the exit.

        The ranges come in any order, and may repeat or overlap. Several calls are open at once, and may share
        ranges. Entry and exit happen on different threads. An error on entry is dropped, so the read that
        needs the bytes must meet it again. Reads of what is not kept must work too.
        """


class Need(NamedTuple):
    """Ranges that a column will read. The reader joins those of all columns that have the same store."""

    store: Store
    files: Ints
    offsets: Ints
    sizes: Ints
