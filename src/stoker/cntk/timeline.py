"""CNTK's timeline: sweeps without a break between them, and a position that counts samples.

The timeline is a chain of shuffle windows. Each makes the next when that is first needed, and only positions
refer to windows, so what has been read is freed. An item is a sequence or, in frame mode, a frame. It is known
by the sample at which it starts. Item number `i` of the timeline belongs to worker `i % workers`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.cntk.minibatch import StreamForm
from stoker.core.arrays import Ints, runs
from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.frames import FramePlan
from stoker.reader.fetching import FetchedWindow
from stoker.reader.windows import Window
from stoker.source.table import Table

ENDLESS = 1 << 62
POSITION = "minibatchSourcePosition"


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
    order: Ints | FramePlan  # The records of its sequences, or the frames of its whole sweep.
    table: Table
    load: "Callable[[WindowStart], ShuffleWindow]"
    _: KW_ONLY
    firsts: Ints | None = None  # The first sample of each sequence, from 0, and then their total.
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

    def locate(self, starts: Ints) -> tuple[Ints, Ints | None]:
        """Return the record of the item at each of these samples, and its frame if it is one."""
        items = self.items_at(starts)
        if not isinstance(self.order, FramePlan):
            return self.order[items], None
        first = self.order.window_bounds[self.start.window]
        layout = self.order.lay_out(items + first, np.array([0, len(items)]))
        return layout.records, layout.starts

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


@dataclass(frozen=True)
class SourceSettings:
    """The options of a reader, whether they come from Python or from a config."""

    limit: ReadLimit = ReadLimit()  # noqa: RUF009 - a tuple
    randomize: bool = True
    seed: int = 0
    window: int | None = None  # `None`: all the data.
    window_in_samples: bool = False
    frame_mode: bool = False
    truncation_length: int = 0
    slots: int = 0  # If set, the minibatch size is the truncation length.
    max_errors: int = 0

    @property
    def truncated(self) -> bool:
        return bool(self.truncation_length or self.slots)

    def order(self, sweep: int) -> EpochSeed:
        """Return what shuffles a sweep. As in CNTK, the next sweep has the next seed."""
        return EpochSeed(self.seed + sweep)


class Timeline(ABC):
    """Where the windows come from, and how a position among them is saved."""

    forms: Mapping[str, StreamForm]
    faults: Mapping[int, FormatError]  # The sequences known to be invalid from the start.
    remote = False
    saves_window = False  # Whether finding a sample without its window's start means reading all before it.

    @abstractmethod
    def find(self, sample: int, start: WindowStart) -> ShuffleWindow:
        """Return a window that starts at or before a sample: if `saves_window`, the one at `start`."""

    def saved(self, at: TimelinePosition) -> dict[str, Any]:
        """Return CNTK's position, with the window to load first and the unfinished sequences of slots."""
        state: dict[str, Any] = {POSITION: at.sample}
        if self.saves_window:
            state["window"] = list(at.settled().window.start)
        if at.unfinished:
            state["slots"] = [list(sequence) for sequence in at.unfinished]
        return state

    def restored(self, state: Mapping[str, Any]) -> TimelinePosition:
        try:
            sample, start = int(state[POSITION]), WindowStart(*map(int, state.get("window", ())))
            unfinished = [Unfinished(*map(int, row)) for row in state.get("slots", ())]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise StokerError(f"{state!r:.100} is not a checkpoint of a MinibatchSource") from error
        first = min([sample, *(each.start for each in unfinished)])
        if not 0 <= start.sample <= first <= sample < ENDLESS or any(e.start >= sample for e in unfinished):
            raise StokerError(f"the checkpoint has an impossible position: {state!r:.100}")
        earliest = self.find(first, start)
        for each in unfinished:
            window = earliest.reaching(each.start + 1)
            item = window.items_at(each.start)
            start_there, stop_there = window.samples_of(np.array([item, min(item + 1, len(window))]))
            if start_there != each.start or not 0 <= each.done < stop_there - start_there:
                raise StokerError("the checkpoint does not fit: the data or its order has changed")
        window = earliest.reaching(sample)
        sample = int(window.samples_of(window.items_at(sample)))
        return TimelinePosition(earliest, sample, unfinished).settled()

    def same_as(self, other: "Timeline") -> bool:
        """Tell whether the sequences are known to be those of another timeline."""
        return False

    def close(self) -> None:  # noqa: B027 - most have nothing to stop
        """Stop reading ahead."""
