"""One rank's steps over one table, as tasks. The table is a whole epoch, or one buffer of a sequential source."""

import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from stoker.core.arrays import Ints, runs
from stoker.core.threads import wait_for
from stoker.plan.layout import Fetch, Schedule
from stoker.reader.fetching import FetchedWindow, Fetcher
from stoker.reader.fill import Filler, Step
from stoker.reader.table_plan import TablePlan
from stoker.reader.windows import Window

Task = Callable[[], list[Step]]


@dataclass(eq=False)
class RankPlan:
    planned: TablePlan
    schedule: Schedule
    first: int = 0  # The first step that is still to be taken.
    last: bool = True  # Whether the epoch ends with this table.
    seen: str = ""  # For a sequential source, a digest of the records read so far.
    _windows: dict[int, Window] = field(default_factory=dict, init=False)

    def fetcher(self, filler: Filler) -> Fetcher:
        """Start fetching for the first steps."""
        schedule, fetches = self.schedule, []
        if self.planned.fetches_ahead:
            records = schedule.all_at_once
            fetches = schedule.fetches() if records is None else [Fetch(0, schedule.steps, records)]
        fetcher = Fetcher(self.planned.table, fetches, self.first, shared=filler.reseed is not None)
        fetcher.for_steps(self.first, self.first)
        return fetcher

    def tasks(
        self,
        filler: Filler,
        fetcher: Fetcher | None = None,
        at_last_window: Callable[[], object] | None = None,
    ) -> Generator[Task, None, None]:
        """Yield the tasks for the remaining steps, in order. The first also reports what is left out."""
        step, fetcher = self.first, fetcher or self.fetcher(filler)
        if step >= self.schedule.steps:
            yield partial(self._run, filler, [], None, step, step)
        windows = self._numbers
        for end in [self.schedule.steps] if windows is None else runs(windows).tolist():
            window = self._window(step) if step < end else None
            while step < end:
                # The last tasks are shorter, so that the threads end together.
                span = min(filler.span, max(self.schedule.steps - step, filler.span) // 3 + 1)
                stop = min(step + span, end)
                yield partial(self._run, filler, fetcher.for_steps(step, stop), window, step, stop)
                if at_last_window and fetcher.at_last_window(step):
                    at_last_window()
                step = stop

    def fill(self, filler: Filler, step: int) -> Step:
        """Return any one step."""
        [filled] = self._fill(filler, self._window(step), step, step + 1)
        if filled.error:
            raise filled.error
        return filled

    @cached_property
    def _numbers(self) -> Ints | None:
        """The window of each step."""
        windows, in_one = self.schedule.windows, self.schedule.all_at_once is not None
        return np.zeros(self.schedule.steps, np.int64) if windows is None and in_one else windows

    @cached_property
    def _spans(self) -> dict[int, range]:
        """From the first to the last step of each window."""
        assert self._numbers is not None
        spans: dict[int, range] = {}
        for start, stop in itertools.pairwise(runs(self._numbers).tolist()):
            number = int(self._numbers[start])
            spans[number] = range(spans[number].start if number in spans else start, stop)
        return spans

    def _window(self, step: int) -> Window | None:
        """Return what holds a step's records, if any are cut, and forget the windows that are not in use then."""
        planned, windows = self.planned, self._numbers
        if windows is None or not (
            planned.packer.cuts_records or (planned.table.cut and planned.order.name != "runs")
        ):
            return None
        self._windows = {number: w for number, w in self._windows.items() if step in self._spans[number]}
        if (number := int(windows[step])) not in self._windows:
            self._windows[number] = Window(
                planned.table, planned.lengths, frames=self.schedule.decoded_frames
            )
        return self._windows[number]

    def _run(
        self, filler: Filler, fetched: list[FetchedWindow], window: Window | None, start: int, stop: int
    ) -> list[Step]:
        schedule, planned = self.schedule, self.planned
        for kept in fetched:
            wait_for(kept.arrived)
        steps = self._fill(filler, window, start, stop) if start < stop else []
        if start == self.first:
            dropped = {f"dropped {unit}": count for unit, count in schedule.dropped.items()}
            faults = list(planned.faults.values())
            steps.insert(0, Step(skipped=faults, left_out={**planned.table.left_out, **dropped}, count=0))
        if stop >= schedule.steps:
            if schedule.all_steps > stop:
                steps.append(Step(count=schedule.all_steps - stop))
            steps[-1].last = self.last
        for step in steps if self.seen else ():
            step.seen = self.seen
        return steps

    def _fill(self, filler: Filler, window: Window | None, start: int, stop: int) -> list[Step]:
        layout, draw, reseed = self.schedule.layout(start, stop), self.planned.draw, filler.reseed
        if window:  # A record's values must not depend on the worker or the batch that needs it first.
            window.prepare(layout.records, reseed and (lambda record: reseed(draw.key("record", record))))
        if reseed:  # Its first rows name a step, on whichever rank and world size it is taken.
            firsts = () if layout.starts is None else layout.starts[:8].tolist()
            reseed(draw.key("step", *layout.records[:8].tolist(), *firsts))
        return filler.fill(window.table if window else self.planned.table, layout, self.planned.by)
