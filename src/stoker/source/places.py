"""Where records lie, and how their bytes are fetched ahead.

`Column.places()` lets the reader cut a corpus into blocks: records that are cheap to read together. While the
loop works on one window of blocks, the reader hands `Column.needs(records)` of the next to each `Store`.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, offsets_of
from stoker.io.derived import remembered, summary
from stoker.plan.blocks import count_shards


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
    file_count: int = 0  # No file has so high a number. By default the highest tells.

    @classmethod
    def chain(cls, places: Sequence["Places | None"], sizes: Sequence[int]) -> "Places":
        """Return places that put each one after the one before. One without any keeps its order."""
        known = [each or cls.in_order(size) for each, size in zip(places, sizes, strict=True)]
        counts = np.array([max(each._count_files(), len(each.whole_sizes)) for each in known])
        firsts = lazy.repeated(offsets_of(counts)[:-1], offsets_of(np.array(sizes)))
        wholes = (
            np.pad(p.whole_sizes, (0, n - len(p.whole_sizes))) for p, n in zip(known, counts, strict=True)
        )
        return cls(
            lazy.rowwise(np.add, lazy.chained([each.file for each in known]), firsts),
            lazy.chained([each.offsets for each in known]),
            lazy.chained([each.sizes for each in known]),
            slow=any(each.slow for each in known),
            whole_sizes=np.concatenate(list(wholes)),
            file_count=int(counts.sum()),
        )

    @classmethod
    def in_order(cls, count: int) -> "Places":
        """Return the places of records that lie in no file."""
        nothing = lazy.constant(np.int64(0), count)
        return cls(nothing, lazy.all_but(count), nothing)

    def take(self, records: Ints) -> "Places":
        file, offsets, sizes = (lazy.taken(array, records) for array in (self.file, self.offsets, self.sizes))
        return replace(self, file=file, offsets=offsets, sizes=sizes, file_count=self._count_files())

    def _count_files(self) -> int:
        return self.file_count or summary(self.file).most + 1

    def shards(self, copies: Ints | None) -> Array:
        """Return the shard of each record. Each of the `copies` of a file is one, since it is fetched anew."""
        return (
            self.file
            if copies is None
            else lazy.rowwise(_shards, self.file, copies, files=self._count_files())
        )

    def count_shards(self, copies: Ints | None) -> int:
        """Return how many `shards` there are, or 0 unless the records come in the order in which they lie."""
        return int(remembered(count_shards, self.file, self.offsets, copies)[0])

    def on_disk(self) -> Ints:
        """Return the records in the order in which they lie."""
        return remembered(np.lexsort, (self.offsets, self.file))


def _shards(file: Array, copies: Ints, *, files: int) -> Ints:
    shards: Ints = copies * files + file
    return shards


def heaviest(candidates: Iterable[Places]) -> Places | None:
    """Return the places with the most bytes. They are the same for a local and a remote copy of a corpus."""
    return max(
        candidates,
        key=lambda places: int(places.sizes[np.arange(min(len(places.sizes), 1000))].sum()),
        default=None,
    )


class Store(Protocol):
    """What columns read from: `Files`, or a format's own cache of decoded row groups or shards."""

    def keep(
        self, files: Ints, offsets: Ints, sizes: Ints, /, *, shared: bool = False
    ) -> AbstractContextManager[object]:
        """Fetch these ranges on entry, and serve any thread's reads within them from nearby until the exit.

        The ranges come in any order, and may repeat or overlap. Several calls are open at once, and may share
        ranges. Entry and exit happen on different threads. An error on entry is dropped, so the read that
        needs the bytes must meet it again. Reads of what is not kept must work too.

        With `shared`, all workers of a rank ask for the same, and what comes over a network should come once.
        """


class Need(NamedTuple):
    """Ranges that a column will read. The reader joins those of all columns that have the same store."""

    store: Store
    files: Ints
    offsets: Ints
    sizes: Ints
