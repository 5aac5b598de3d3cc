"""CNTK's timeline: sweeps without a break between them, and a position that counts samples.

The timeline is a chain of shuffle windows. Each makes the next when that is first needed, and only positions
refer to windows, so what has been read is freed. An item is a sequence or, in frame mode, a frame. It is known
by the sample at which it starts. Item number `i` of the timeline belongs to worker `i % workers`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Ints, runs
from stoker.core.errors import StokerError
from stoker.reader.fetching import FetchedWindow
from stoker.reader.windows import Window
from stoker.source.table import Table

ENDLESS = 1 << 62


class WindowStart(NamedTuple):
    sweep: int = 0
    window: int = 0
    sample: int = 0
    item: int = 0  # The number of its first item, which tells the worker that gets it.


class ReadLimit(NamedTuple):
    """An item is delivered if it starts before both."""

    samples: int = ENDLESS
    sweeps: int = ENDLESS


class Partition(NamedTuple):
    rank: int = 0
    workers: int = 1

    def share(self, total: int) -> int:
        return total // self.workers + (self.rank < total % self.workers)


@dataclass(eq=False)
class ShuffleWindow:
    start: WindowStart
    end: WindowStart  # Where the next starts.
    firsts: Ints | None  # Each item's first sample, from 0, and then their total. `None` for frames.
    locate: Callable[[Ints], tuple[Ints, Ints | None]]  # Gives each item's record, and its frame if any.
    table: Table
    load: "Callable[[WindowStart], ShuffleWindow]"
    reads: Window | None = None  # Holds the decoded records, if they should be.
    to_fetch: Ints | None = None  # Records whose bytes should be brought near together.
    invalid: Sequence[int] = ()  # Records that take up their place on the timeline, but are not delivered.
    _following: "ShuffleWindow | None" = field(default=None, init=False, repr=False)

    @cached_property
    def fetched(self) -> FetchedWindow | None:
        return None if self.to_fetch is None else FetchedWindow(self.table, self.to_fetch)

    def __len__(self) -> int:
        return self.end.sample - self.start.sample if self.firsts is None else len(self.firsts) - 1

    def samples_of(self, items: Any) -> Any:
        """Return the sample of the timeline at which an item starts, or each of an array."""
        return self.start.sample + (items if self.firsts is None else self.firsts[items])

    def items_at(self, samples: Any) -> Any:
        """Return the first item that starts at a sample of the window or later, or at each of an array."""
        samples = samples - self.start.sample
        return samples if self.firsts is None else self.firsts.searchsorted(samples)

    def following(self) -> "ShuffleWindow":
        if self._following is None:
            self._following = self.load(self.end)
        return self._following

    def reaching(self, sample: int) -> "ShuffleWindow":
        """Return the first window, from this one on, that does not end before `sample`."""
        window = self
        while sample > window.end.sample:
            window = window.following()
        return window


class Unfinished(NamedTuple):
    """A sequence that a slot has taken from the timeline."""

    slot: int  # -1 while it waits for one.
    start: int
    done: int  # The samples already delivered.
    ends_sweep: int
    new_in_slot: int  # Whether the slot has yet to deliver any of it.


class TimelinePosition(NamedTuple):
    """All that decides what comes next."""

    window: ShuffleWindow  # The first that is still needed, or an earlier one.
    sample: int
    unfinished: Sequence[Unfinished] = ()

    def settled(self) -> "TimelinePosition":
        """Return the same without the windows that are no longer needed."""
        needed = min([self.sample, *(sequence.start + 1 for sequence in self.unfinished)])
        return self._replace(window=self.window.reaching(needed))


def by_window(windows: Sequence[ShuffleWindow], starts: Ints) -> Iterator[tuple[ShuffleWindow, Ints | slice]]:
    """Yield each window in which some of these items lie, and which they are."""
    if len(windows) == 1:
        yield windows[0], slice(None)
        return
    numbers = np.searchsorted([window.end.sample for window in windows], starts, "right")
    order = np.argsort(numbers, kind="stable")
    for first, stop in pairwise(runs(numbers[order]).tolist()):
        yield windows[numbers[order[first]]], order[first:stop]


class Upcoming:
    """A worker's unfinished sequences, and then its next items: at least `samples` in size and `count` in number.

    If the limit comes first, `end` is the sample at which it does.
    """

    def __init__(
        self, at: TimelinePosition, limit: ReadLimit, partition: Partition, *, samples: int, count: int
    ) -> None:
        window, (rank, workers) = at.window, partition
        self.windows, self.end = [window], None
        while at.sample > window.end.sample:
            self.windows.append(window := window.following())
        item = window.items_at(at.sample)
        starts = [np.array([sequence.start for sequence in at.unfinished], np.int64)]
        sizes = [self._sizes(starts[0]) if at.unfinished else starts[0]]
        while samples > 0 or count > 0:
            start, end = window.start, window.end
            stop = window.items_at(min(limit.samples, end.sample)) if start.sweep < limit.sweeps else 0
            if (first := item + (rank - start.item - item) % workers) < stop:
                likely = -(-samples * len(window) // (end.sample - start.sample))
                item = min(int(first) + (max(likely, count) - 1) * workers + 1, stop)
                items = np.arange(first, item, workers)
                starts.append(window.samples_of(items))
                sizes.append(window.samples_of(items + 1) - starts[-1])
                samples, count = samples - int(sizes[-1].sum()), count - len(items)
            elif end.sample >= limit.samples or end.sweep >= limit.sweeps:
                self.end = int(window.samples_of(max(stop, item)))
                break
            elif end.sweep > start.sweep and end.item == 0 and (total := start.item + len(window)) <= rank:
                raise StokerError(f"a sweep has {total} sequences, which leaves none for partition {rank}")
            else:
                window, item = window.following(), 0
                self.windows.append(window)
        self.starts, self.sizes = np.concatenate(starts), np.concatenate(sizes)

    def _sizes(self, starts: Ints) -> Ints:
        sizes = np.empty_like(starts)
        for window, which in by_window(self.windows, starts):
            sizes[which] = window.samples_of(window.items_at(starts[which]) + 1) - starts[which]
        return sizes

    def valid(self) -> NDArray[np.bool_]:
        valid = np.ones(len(self.starts), bool)
        for window, which in by_window(self.windows, self.starts) if len(self.windows[0].invalid) else ():
            valid[which] = ~np.isin(window.locate(window.items_at(self.starts[which]))[0], window.invalid)
        return valid

    def sweeps_ended(self, first: int, then: Ints, looked_on: NDArray[np.bool_] | bool = False) -> Ints:
        """Return how many sweeps end as the position moves from `first` to each of `then` in turn.

        An empty last window comes to light only once the position passes it, or has `looked_on` for more.
        """
        ends = [2 * w.end.sample + (not len(w)) for w in self.windows if w.end.sweep > w.start.sweep]
        passed = np.array(ends, np.int64).searchsorted(np.append(2 * first, 2 * then + looked_on), "right")
        return passed[1:] - passed[:-1]
