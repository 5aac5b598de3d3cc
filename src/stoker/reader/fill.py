"""Filling the batches of a task, and finding the records to blame if that fails."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.core.batch import Batch
from stoker.core.errors import ChangedFileError, FormatError
from stoker.plan.layout import Layout
from stoker.reader.collate import collate, read_stream
from stoker.source.column import Memo
from stoker.source.table import Table

# The Python work of a task is fixed and holds the GIL, so batches are filled several at a time. Larger tasks touch
# more fresh memory, which only a long run repays: the limits grow with the time spent, over all epochs.
_TASK_SECONDS, _MOST_TASK_SECONDS = 0.008, 0.16
_TASK_BYTES, _MOST_TASK_BYTES = 14 << 20, 95 << 20
_TASK_BATCHES = 256
_DOUBLING_SECONDS = 0.5  # The work after which a task may take twice as long as at first.
_COPYING_BYTES_A_SECOND = 2e9  # Mere copying is quickest while its target stays in the processor's cache.


@dataclass(slots=True)
class Step:
    """All that reaches the training loop's side: a batch, or without one an error or a report."""

    batch: Batch | None = None
    rows: int = 0
    frames: int = 0
    padded_frames: int = 0
    skipped: Sequence[FormatError] = ()
    error: Exception | None = None
    left_out: Mapping[str, int] | None = None
    count: int = 1  # By how much the position advances. Steps that only other ranks take come as one.
    last: bool = False  # Whether the epoch ends with it.
    seen: str = ""  # For a sequential source, a digest of the records read so far.


@dataclass
class Filler:
    """How batches are made, whatever they hold.

    `span` is how many batches a task should fill. Their bits do not depend on that, so it follows the clock.
    """

    pad_values: Mapping[str, float] = field(default_factory=dict)
    skip: bool = False
    hand_over: Callable[[Batch], Batch] | None = None
    reseed: Callable[[np.uint64], None] | None = None  # In a worker process: seeds the global generators.
    span: int = field(default=1, init=False)
    _worked_seconds: float = field(default=0.0, init=False)
    _only_copies: bool = field(default=False, init=False)

    def fill(self, table: Table, layout: Layout, by: str | None) -> list[Step]:
        """Return a step for each batch, up to one with an error. Stream `by` was packed by its lengths."""
        began = time.thread_time()
        try:
            steps = self._steps(table, layout, by)
        except Exception as error:
            steps = self._fill_singly(table, layout, by, error)
        self.handed_over(steps)
        if steps and steps[0].batch is not None and not self.reseed:  # Workers take single steps in turn.
            size = sum(getattr(data, "nbytes", 0) for data, _ in steps[0].batch.values())
            self.span = self._span_after(len(steps), max(size, 1), max(time.thread_time() - began, 1e-6))
        return steps

    def _span_after(self, batches: int, batch_bytes: int, seconds: float) -> int:
        self._worked_seconds += seconds
        self._only_copies |= batches * batch_bytes / seconds > _COPYING_BYTES_A_SECOND
        growth = 1 + self._worked_seconds / _DOUBLING_SECONDS
        by_time = min(_TASK_SECONDS * growth, _MOST_TASK_SECONDS) * batches / seconds
        room = _TASK_BYTES if self._only_copies else min(_TASK_BYTES * max(growth / 2, 1), _MOST_TASK_BYTES)
        return max(int(min(by_time, room / batch_bytes, 4 * batches, _TASK_BATCHES)), 1)

    def handed_over(self, steps: list[Step]) -> list[Step]:
        for step in steps:
            if step.batch is not None and self.hand_over:
                step.batch = self.hand_over(step.batch)
        return steps

    def _steps(self, table: Table, layout: Layout, by: str | None) -> list[Step]:
        return [Step(*filled) for filled in collate(table, layout, by, self.pad_values)]

    def _fill_singly(self, table: Table, layout: Layout, by: str | None, failure: Exception) -> list[Step]:
        """Fill batch by batch after a failure, to find the records that are to blame."""
        steps, faults = [], dict[int, FormatError]()
        try:
            for k in range(len(layout)):
                found = self._faults(table, layout.batch(k).without(list(faults)), by)
                faults.update(found)
                steps += self._steps(table, layout.batch(k).without(list(faults)), by)
                steps[-1].skipped = list(found.values())
        except Exception as error:
            return [*steps, Step(error=error)]
        # An error that does not come again may be a race in a user's function: never hide it.
        return steps if faults else [Step(error=failure)]

    def _faults(self, table: Table, layout: Layout, by: str | None) -> dict[int, FormatError]:
        """Read the records of a batch one by one. Raise for the first bad one, unless they are skipped."""
        faults, rows_of = {}, dict[int, list[int]]()
        for row, record in enumerate(layout.records.tolist()):
            rows_of.setdefault(record, []).append(row)
        rows_of.pop(-1, None)
        for record, mine in rows_of.items():
            rows, memo = layout.rows(np.array(mine), np.array([0, len(mine)])), Memo()
            try:
                for name, column in table.columns.items():
                    table.naming(
                        name, record, functools.partial(read_stream, name, column, rows, memo, pad=0, by=by)
                    )
            except FormatError as error:
                if not self.skip or isinstance(error, ChangedFileError):
                    raise
                faults[record] = error.with_traceback(None)
        return faults
