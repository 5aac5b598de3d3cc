"""A stretch is a run of one rank's steps over one table: a whole epoch, or one buffer of a stream."""

import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints, runs
from stoker.core.batch import Batch
from stoker.core.errors import FormatError
from stoker.plan.layout import Layout, Schedule
from stoker.reader.fill import Filled, fill_batches, find_faults
from stoker.reader.packing import Packed
from stoker.reader.windows import Window
from stoker.source.table import Table

# Batches are filled several at a time while that takes less than this, and their data is no larger.
_TASK_SECONDS = 0.008
_TASK_BYTES = 14 << 20
_TASK_BATCHES = 256
_STEPS_LOOKED_AT = 32  # At a time, to find a window's records.


@dataclass(frozen=True)
class Filler:
    """How batches are made, whatever they hold."""

    pad_values: Mapping[str, float]
    skip: bool
    hand_over: Callable[[Batch], Batch]

    def fill(self, table: Table, layout: Layout, by: str) -> tuple[list[Filled], Exception | None]:
        """Return the batches up to the first that fails, and its error."""
        done: list[Filled] = []
        try:
            done = fill_batches(table, layout, by, self.pad_values)
        except Exception as error:
            failure = error
        else:
            return [filled._replace(batch=self.hand_over(filled.batch)) for filled in done], None
        try:
            faults: dict[int, FormatError] = {}
            for k in range(len(layout)):
                done.append(self._fill_one(table, layout.batch(k), by, faults))
        except Exception as error:
            return done, error
        # An error that does not come again may be a race in a user's function: never hide it.
        return (done, None) if faults else ([], failure)

    def _fill_one(self, table: Table, layout: Layout, by: str, known: dict[int, FormatError]) -> Filled:
        faults = find_faults(table, layout.without(list(known)), by, skip=self.skip)
        known.update(faults)
        [filled] = fill_batches(table, layout.without(list(known)), by, self.pad_values)
        return filled._replace(batch=self.hand_over(filled.batch), skipped=faults)


class Pace:
    """How many batches a task should fill. Their bits do not depend on that, so it can follow the clock."""

    span = 1

    def fill(
        self, filler: Filler, table: Table, layout: Layout, by: str
    ) -> tuple[list[Filled], Exception | None]:
        began = time.thread_time()
        batches, error = filler.fill(table, layout, by)
        if batches:
            size = sum(getattr(data, "nbytes", 0) for data, _ in batches[0].batch.values())
            by_time = _TASK_SECONDS * len(batches) / max(time.thread_time() - began, 1e-6)
            self.span = max(int(min(by_time, _TASK_BYTES / max(size, 1), 4 * len(batches), _TASK_BATCHES)), 1)
        return batches, error


class Outline(NamedTuple):
    """What the training loop's side needs to know of a stretch."""

    number: int
    steps: int
    idle_steps: int  # Those that only other ranks take, after its last.
    last: bool  # Whether the epoch ends with it.
    seen: str
    left_out: Mapping[str, int]
    faults: list[FormatError]


class Done(NamedTuple):
    """The result of one task."""

    outline: Outline
    first: int
    batches: list[Filled]
    error: Exception | None


@dataclass(eq=False)
class Stretch:
    packed: Packed
    schedule: Schedule
    first: int = 0  # The first step that is still to be taken.
    last: bool = True
    seen: str = ""  # For a stream, a digest of the records read so far.
    number: int = 0
    _pace: Pace = field(default_factory=Pace, init=False)
    _windows: dict[int, Window] = field(default_factory=dict, init=False)

    def from_step(self, first: int) -> "Stretch":
        return replace(self, first=first)

    @cached_property
    def outline(self) -> Outline:
        schedule, packed = self.schedule, self.packed
        idle = max(schedule.all_steps - max(schedule.steps, self.first), 0)
        left_out = {**packed.table.left_out, **{f"dropped {unit}": n for unit, n in schedule.dropped.items()}}
        return Outline(
            self.number, schedule.steps, idle, self.last, self.seen, left_out, list(packed.faults.values())
        )

    def tasks(self, filler: Filler, *, paced: bool) -> Generator[Callable[[], Done], None, None]:
        """Yield the tasks that fill the remaining steps, in order. There is at least one."""
        step, steps = self.first, self.schedule.steps
        if step >= steps:
            yield partial(Done, self.outline, step, [], None)
        while step < steps:
            run_end = int(self._runs[np.searchsorted(self._runs, step, "right")])
            stop = min(step + (self._pace.span if paced else 1), run_end)
            yield partial(self._run, filler, self._window(step, read_ahead=True), step, stop)
            step = stop

    def fill(self, filler: Filler, step: int) -> Filled:
        """Return the batch of any one step."""
        done = self._run(filler, self._window(step, read_ahead=False), step, step + 1)
        if done.error:
            raise done.error
        return done.batches[0]

    @cached_property
    def _runs(self) -> Ints:
        """The steps at which the window changes."""
        windows = self.schedule.windows
        return np.array([0, self.schedule.steps]) if windows is None else runs(windows)

    @cached_property
    def _runs_of(self) -> dict[int, list[tuple[int, int]]]:
        assert self.schedule.windows is not None
        spans: dict[int, list[tuple[int, int]]] = {}
        for start, stop in zip(self._runs[:-1].tolist(), self._runs[1:].tolist(), strict=True):
            spans.setdefault(int(self.schedule.windows[start]), []).append((start, stop))
        return spans

    def _window(self, step: int, *, read_ahead: bool) -> Window | None:
        """Return the window of a step, and forget those that are not in use at that step."""
        packed, hold = self.packed, self.packed.plan.cuts_records or self.packed.table.cut
        if self.schedule.windows is None or not (hold or (packed.reads_ahead and read_ahead)):
            return None
        spans, number = self._runs_of, int(self.schedule.windows[step])
        self._windows = {n: w for n, w in self._windows.items() if spans[n][0][0] <= step < spans[n][-1][1]}
        if number not in self._windows:
            records = None
            if read_ahead and packed.reads_ahead:
                left = [(max(start, step), stop) for start, stop in spans[number] if stop > step]
                records = self._as_on_disk(self._records_in(left))
            options = {"hold": hold, "everything": packed.holds_everything}
            self._windows[number] = Window(packed.table, packed.records.lengths, records=records, **options)
        return self._windows[number]

    def _records_in(self, spans: list[tuple[int, int]]) -> Ints:
        """Return the records that these steps read. Of frames in random order, a few steps show nearly all."""
        needed, found = np.zeros(len(self.packed.table), np.bool_), [np.zeros(0, np.int64)]
        for start, stop in spans:
            for first in range(start, stop, _STEPS_LOOKED_AT):
                records = self.schedule.layout(first, min(first + _STEPS_LOOKED_AT, stop)).records
                found.append(records[(records >= 0) & ~needed[records]])
                needed[found[-1]] = True
                if self.packed.plan.cuts_records and not len(found[-1]):
                    return np.unique(np.concatenate(found))
        return np.unique(np.concatenate(found))

    def _as_on_disk(self, records: Ints) -> Ints:
        return records[np.argsort(records if self._places is None else self._places[records])]

    @cached_property
    def _places(self) -> Ints | None:
        on_disk = self.packed.records.on_disk
        return None if on_disk is None else np.argsort(on_disk)

    def _run(self, filler: Filler, window: Window | None, start: int, stop: int) -> Done:
        layout = self.schedule.layout(start, stop)
        if window:
            window.prepare(layout.records)
        table = window.table if window else self.packed.table
        return Done(self.outline, start, *self._pace.fill(filler, table, layout, self.packed.by))
