"""Many record numbers, as runs of neighbours."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, offsets_of, spread


@dataclass(frozen=True, eq=False)
class Runs:
    """`counts[k]` numbers from `starts[k]` on, for each `k` in turn.

    >>> Runs(np.array([7, 0]), np.array([3, 4])).cut(slice(2, 5)).numbers()
    array([9, 0, 1])
    """

    starts: Ints
    counts: Ints

    @classmethod
    def between(cls, bounds: Ints) -> "Runs":
        return cls(bounds[:-1], np.diff(bounds))

    @classmethod
    def concat(cls, all_runs: Iterable["Runs"]) -> "Runs":
        listed = [cls.between(np.zeros(1, np.int64)), *all_runs]
        return cls(np.concatenate([r.starts for r in listed]), np.concatenate([r.counts for r in listed]))

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    def numbers(self) -> Ints:
        return lazy.counting(offsets_of(self.counts), self.starts)

    def take(self, which: Array) -> "Runs":
        return Runs(self.starts[which], self.counts[which])

    def sorted(self) -> "Runs":
        return self.take(np.argsort(self.starts))

    def cut(self, span: slice) -> "Runs":
        """Return `numbers()[span]`."""
        bounds = offsets_of(self.counts)
        clipped = bounds.clip(*span.indices(int(bounds[-1]))[:2])
        counts = np.diff(clipped)
        return Runs(self.starts + (clipped - bounds)[:-1], counts).take(counts > 0)

    def others(self, size: int) -> "Runs":
        """Return the other numbers below `size`. These runs must be sorted."""
        starts = np.append(0, self.starts + self.counts)
        counts = np.append(self.starts, size) - starts
        return Runs(starts, counts).take(counts > 0)

    def split(self, edges: Ints) -> tuple["Runs", Ints]:
        """Return the same numbers in runs that cross none of the sorted `edges`, and the old run of each."""
        stops = self.starts + self.counts
        first, last = np.searchsorted(edges, self.starts, "right"), np.searchsorted(edges, stops)
        old, after = np.arange(len(stops)).repeat(last - first + 1), spread(first, last - first + 1)
        starts = np.maximum(np.append(0, edges)[after], self.starts[old])
        return Runs(
            starts, np.minimum(np.append(edges, stops.max(initial=0))[after], stops[old]) - starts
        ), old

    def among(self, others: "Runs") -> tuple["Runs", Ints, Array]:
        """Return what `split` does at the edges of other runs, and whether each new run is in one of those."""
        others = others.sorted()
        edges = np.column_stack([others.starts, others.starts + others.counts]).ravel()
        pieces, old = self.split(edges)
        some = pieces.counts > 0
        return pieces.take(some), old[some], np.searchsorted(edges, pieces.starts[some], "right") % 2 == 1
