"""One rank's steps over one table, as tasks. The table is a whole epoch, or one buffer of a sequential source."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from stoker.core.arrays import Ints, runs
from stoker.plan.layout import Schedule
from stoker.reader.fill import Filler, Step
from stoker.reader.packing import Packed
from stoker.reader.windows import Window

Task = Callable[[], list[Step]]

_STEPS_LOOKED_AT = 32  # At a time, to find a window's records.


@dataclass(eq=False)
class RankPlan:
    packed: Packed
    schedule: Schedule
    first: int = 0  # The first step that is still to be taken.
    last: bool = True  # Whether the epoch ends with this table.
    seen: str = ""  # For a sequential source, a digest of the records read so far.
    _windows: dict[int, Window] = field(default_factory=dict, init=False)

    def tasks(self, filler: Filler) -> Generator[Task, None, None]:
        """Yield the tasks for the remaining steps, in order. The first also reports what is left out."""
        schedule, step = self.schedule, self.first
        if step >= schedule.steps:
            yield partial(self._run, filler, None, step, step)
        while step < schedule.steps:
            stop = min(step + filler.span, int(self._runs[np.searchsorted(self._runs, step, "right")]))
            yield partial(self._run, filler, self._window(step, read_ahead=True), step, stop)
            step = stop

    def fill(self, filler: Filler, step: int) -> Step:
        """Return any one step."""
        [filled] = self._fill(filler, self._window(step, read_ahead=False), step, step + 1)
        if filled.error:
            raise filled.error
        return filled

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

    def _run(self, filler: Filler, window: Window | None, start: int, stop: int) -> list[Step]:
        schedule, packed = self.schedule, self.packed
        steps = self._fill(filler, window, start, stop) if start < stop else []
        if start == self.first:
            dropped = {f"dropped {unit}": count for unit, count in schedule.dropped.items()}
            faults = list(packed.faults.values())
            steps.insert(0, Step(skipped=faults, left_out={**packed.table.left_out, **dropped}, count=0))
        if stop >= schedule.steps:
            if schedule.all_steps > stop:
                steps.append(Step(count=schedule.all_steps - stop))
            steps[-1].last = self.last
        for step in steps if self.seen else ():
            step.seen = self.seen
        return steps

    def _fill(self, filler: Filler, window: Window | None, start: int, stop: int) -> list[Step]:
        layout = self.schedule.layout(start, stop)
        if filler.reseed:  # Its first rows name a step, on whichever rank and world size it is taken.
            firsts = () if layout.starts is None else layout.starts[:8].tolist()
            rows = (*layout.records[:8].tolist(), *firsts)
            filler.reseed(self.packed.records.draw.key("step", *rows))
        if window:
            window.prepare(layout.records)
        return filler.fill(window.table if window else self.packed.table, layout, self.packed.by)
