"""What planning hands to filling."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Array, Ints, grouped, offsets_of

Remainder = Literal["split", "drop", "uneven"]
PerStream = int | Mapping[str, int]


def multiple_of(multiple: PerStream, stream: str) -> int:
    return multiple if isinstance(multiple, int) else multiple.get(stream, 1)


@dataclass(frozen=True, eq=False)
class Layout:
    """The rows of one or more batches. Each row is one piece: frames of one record, from the row's start."""

    records: Ints  # -1 leaves a row empty.
    bounds: Ints  # Batch `k` is rows `bounds[k] .. bounds[k + 1]`.
    starts: Ints | None = None  # With `counts`, the frames of each row. `None`: all that each stream has.
    counts: Ints | None = None
    width: int | None = None  # The frames in a row with its padding. `None`: as in the batch's longest.
    multiple: PerStream = 1  # That longest is rounded up to a multiple of this.
    end_to_end: bool = False  # The rows have no padding, and follow each other along one time axis.
    planned: Collection[str] | None = None  # The streams whose lengths the plan relies on, if not just `by`.
    single_frames: bool = False  # Every row is one frame, and the batch has no time axis.
    resets: NDArray[np.bool_] | None = None
    keeps_shape: bool = False  # A batch never loses a row, and is never 0 frames wide.

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def spans(self) -> Iterator[tuple[int, int]]:
        """The first row of each batch, and the one after its last."""
        return itertools.pairwise(self.bounds.tolist())

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in self.spans]

    @cached_property
    def busy(self) -> Ints | None:
        """The rows that hold a record, unless all do."""
        return None if self.records.min(initial=0) >= 0 else np.flatnonzero(self.records >= 0)

    @property
    def busy_records(self) -> Ints:
        return self.of_busy(self.records)

    @property
    def busy_bounds(self) -> Ints:
        return self.bounds if self.busy is None else np.searchsorted(self.busy, self.bounds)

    def of_busy(self, values: Array) -> Array:
        return values if self.busy is None else values[self.busy]

    def for_all_rows(self, values: Array) -> Array:
        """Return a new array from the values of the busy rows, with 0 for the others."""
        if self.busy is None:
            return values.copy()
        result = np.zeros(len(self.records), values.dtype)
        result[self.busy] = values
        return result

    def split(self, values: Any) -> list[Any]:
        """Return each batch's share of the values of all rows."""
        return [values[start:stop] for start, stop in self.spans]

    def rows(self, which: Array | slice, bounds: Ints) -> "Layout":
        def taken(values: Array | None) -> Array | None:
            return None if values is None else values[which]

        starts, counts, resets = map(taken, (self.starts, self.counts, self.resets))
        return replace(
            self, records=self.records[which], bounds=bounds, starts=starts, counts=counts, resets=resets
        )

    def batch(self, k: int) -> "Layout":
        start, stop = self.bounds[k : k + 2]
        return self.rows(slice(start, stop), np.array([0, stop - start]))

    def without(self, records: list[int]) -> "Layout":
        """Return the layout without these records. Slots keep their rows, and are left empty."""
        gone = np.isin(self.records, records)
        if self.resets is not None or self.keeps_shape:
            return replace(self, records=np.where(gone, -1, self.records))
        return self.rows(~gone, offsets_of(~gone)[self.bounds])


class Turn(NamedTuple):
    """So many steps taken by all ranks of one world size."""

    world_size: int
    steps: int


class Fetch(NamedTuple):
    """Records that lie together, and that steps `first .. stop` read."""

    first: int
    stop: int
    records: Ints


def fetches_of(windows: Ints, records: Ints, firsts: Ints, stops: Ints) -> list[Fetch]:
    """Return one fetch for each window, given each record's window and the steps that read it."""
    return [
        Fetch(int(firsts[group].min()), int(stops[group].max()), records[group]) for group in grouped(windows)
    ]


@dataclass(frozen=True, eq=False)
class Schedule(ABC):
    """One rank's steps through a plan."""

    steps: int
    all_steps: int  # Those of the rank with the most.
    # How many "records" or "frames" all ranks together leave out.
    dropped: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    all_at_once: Ints | None = field(default=None, kw_only=True)  # Records to fetch in place of `fetches`.

    @property
    def decoded_frames(self) -> int:
        """Where batches hold single frames, about how many the records of one window have."""
        return 0

    @property
    @abstractmethod
    def windows(self) -> Ints | None:
        """For each step, the window that it reads from."""

    @abstractmethod
    def fetches(self) -> list[Fetch]:
        """Return what is worth fetching ahead together: nothing, if the records are in no windows."""

    @abstractmethod
    def layout(self, start: int, stop: int) -> Layout:
        """Return the batches of steps `start .. stop`, which read from one window."""


class Plan(ABC):
    """One epoch, or what remains of it, before the ranks get their shares."""

    @abstractmethod
    def schedule(self, rank: int, world_size: int, remainder: Remainder, *, strict: bool = True) -> Schedule:
        """Return a rank's steps. Where equal steps need an empty batch, `strict` makes that an error."""

    @abstractmethod
    def after(self, turn: Turn, remainder: Remainder) -> "Plan":
        """Return what remains after this turn, for another number of ranks."""

    def hold_back(self, world_size: int) -> tuple["Plan", Ints]:
        """Return the plan without the records that are better left for a stream's next buffer, and those."""
        return self, np.zeros(0, np.int64)


class WholePlan(Plan):
    """A plan that has looked at all of its records, as a packer makes it. It can serve as one rank's share."""

    decoded_frames: int | None = None  # As for a schedule.

    @abstractmethod
    def steps_alone(self, *, only_full: bool = False) -> int:
        """Return the steps that one rank needs for it, or with `only_full` for the batches of a fixed size."""

    @abstractmethod
    def alone(self, steps: int, *, only_full: bool = False) -> Schedule:
        """Return it in so many steps of one rank: at least `steps_alone`, or with `only_full` at most."""
