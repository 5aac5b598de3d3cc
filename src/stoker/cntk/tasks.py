"""The tasks that fill minibatches, with the reader's filler and windows."""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.cntk.cutting import MinibatchPlan, MinibatchRequest, cut_sequences, cut_slots
from stoker.cntk.minibatch import Minibatch, StreamForm
from stoker.cntk.timeline import ShuffleWindow, TimelinePosition, by_window
from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.threads import wait_for
from stoker.plan.layout import Layout
from stoker.reader.fill import Filler, Step
from stoker.reader.windows import Window
from stoker.source.table import Table, chain

Decoded = Mapping[ShuffleWindow, Window | None]  # What holds the decoded records of each, if anything.

_TASKS_PER_PLAN = 16  # Planning has a cost for each call, so several tasks share it.
# A task fills at least two minibatches of up to this size. With one, spliced HTK sequences wait for the GIL, and
# take at least 15% longer.
_PAIRED_BYTES = 1 << 24


class MinibatchStep(NamedTuple):
    """Minibatch `number` of a plan. It is `None` after an error, or if all its sequences were invalid."""

    minibatch: Minibatch | None
    step: Step
    plan: MinibatchPlan
    number: int


class MinibatchTasks:
    """It knows no source, so its threads keep none alive."""

    def __init__(self, forms: Mapping[str, StreamForm], *, skip: bool) -> None:
        self._forms = forms
        self._filler = Filler({name: 0 for name, form in forms.items() if not form.one_hot}, skip)
        self._decoded: dict[Table, Window] = {}  # Whole records, for as long as slots may be in them.
        self._steps_left = 0
        dense = (form.info for form in forms.values() if form.info.storage_format == "dense")
        self._sample_bytes = sum(math.prod(info.sample_shape) * info.dtype.itemsize for info in dense)

    def tasks(
        self, at: TimelinePosition, request: MinibatchRequest
    ) -> Generator[Callable[[], list[MinibatchStep]], None, None]:
        """Yield the tasks for this request, repeated until the limit. The first fills one minibatch."""
        filler, tasks = replace(self._filler), 1
        is_small = request.share * max(request.length, 1) * self._sample_bytes <= _PAIRED_BYTES

        def span() -> int:
            return max(filler.span, 2) if is_small and tasks > 1 else filler.span

        while plan := (
            cut_slots(at.settled(), request, span() * tasks)
            if request.length
            else cut_sequences(at.settled(), request, max(span(), tasks))
        ):
            first, count = 0, len(plan.ends_sweep)
            reads = self._reads_of_slots(plan) if request.length else {w: w.reads for w in plan.windows}
            while first < count:
                numbers = range(first, first := min(first + span(), count))
                yield partial(self._fill, filler, plan, numbers, reads)
            at, tasks = plan.after(count - 1), min(2 * tasks, _TASKS_PER_PLAN)

    def _reads_of_slots(self, plan: MinibatchPlan) -> Decoded:
        assert plan.slot_rows
        if self._steps_left <= 0:
            self._decoded, self._steps_left = {}, int(plan.windows[0].table.counted()[1].max(initial=0))
        self._steps_left -= len(plan.ends_sweep) * plan.slot_rows.width
        for table in {window.table for window in plan.windows} - self._decoded.keys():
            self._decoded[table] = Window(table, table.counted()[1])
        return {window: self._decoded[window.table] for window in plan.windows}

    def _fill(
        self, filler: Filler, plan: MinibatchPlan, numbers: range, reads: Decoded
    ) -> list[MinibatchStep]:
        bounds = plan.bounds[numbers.start : numbers.stop + 1]
        if bounds[0] == bounds[-1]:
            return [MinibatchStep(None, Step(), plan, k) for k in numbers]
        table, layout = _layout(plan, bounds, reads)
        unsized = [name for name, column in table.columns.items() if column.stream.shape is None]
        done = []
        for k, step in zip(numbers, filler.fill(table, layout, None), strict=False):
            minibatch = None
            if step.batch is not None and step.rows:
                rows = plan.slot_rows and plan.slot_rows.take(slice(plan.bounds[k], plan.bounds[k + 1]))
                minibatch = Minibatch.of(step.batch, self._forms, plan.ends_sweep[k], rows)
                for name in unsized:
                    shape, first = step.batch[name].data.shape[1:], self._forms[name].info.sample_shape
                    if shape != first:
                        problem = f"{name!r} has the shape {shape} here, but {first} at first. Add a scale."
                        step.error = FormatError(problem, key=step.batch.ids[0])
            done.append(MinibatchStep(minibatch, step, plan, k))
        return done


def _layout(plan: MinibatchPlan, bounds: Ints, reads: Decoded) -> tuple[Table, Layout]:
    """Return a table that has the rows between these bounds, and their layout in its numbers."""
    rows = slice(bounds[0], bounds[-1])
    starts, bounds = plan.starts[rows], bounds - bounds[0]
    records, frames, tables = np.empty_like(starts), np.empty_like(starts), []
    for window, which in by_window(plan.windows, starts):
        records[which], found = window.locate(starts[which])
        if found is not None:
            frames[which] = found
        if window.fetched:
            wait_for(window.fetched.arrived)
        if near := reads[window]:
            near.prepare(records[which])
        tables.append((near.table if near else window.table, which))
    table = tables[0][0]
    if any(other is not table for other, _ in tables):
        taken, count = [], 0
        for other, which in tables:
            own, numbers = np.unique(records[which], return_inverse=True)
            taken.append(other.take(own))
            records[which], count = numbers + count, count + len(own)
        table = chain(taken)
    if cut := plan.slot_rows and plan.slot_rows.take(rows):
        return table, Layout(records, bounds, cut.starts, cut.counts, width=cut.width, resets=cut.resets)
    if plan.windows[0].firsts is None:
        return table, Layout(records, bounds, frames, np.ones_like(frames), width=1, single_frames=True)
    return table, Layout(records, bounds)
