"""Turning a layout into batches.

Several small batches are filled at once, as parts of one array, so that they share the Python work.
"""

import functools
import itertools
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, as_bytes, offsets_of
from stoker.core.batch import Batch, StreamData
from stoker.core.errors import ChangedFileError, FormatError
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.plan.layout import Layout, multiple_of
from stoker.source.column import Column, Memo, Pieces, RecordError
from stoker.source.lengths import measured
from stoker.source.table import Table

# The Python work of a task is fixed and holds the GIL, so batches are filled several at a time. Larger tasks touch
# more fresh memory, which only a long run repays: the limits grow with the time spent, over all epochs.
_TASK_SECONDS, _MOST_TASK_SECONDS = 0.008, 0.06
_TASK_BYTES, _MOST_TASK_BYTES = 14 << 20, 48 << 20
_TASK_BATCHES = 256
_DOUBLING_SECONDS = 0.5  # The work after which a task may take twice as long as at first.
_COPYING_BYTES_A_SECOND = 1.5e9  # Mere copying is quickest while its target stays in the processor's cache.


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
class _TaskSizer:
    """Sizes tasks by what the earlier ones took. The copies of a `Filler` for each pass share it."""

    worked_seconds: float = 0.0
    only_copies: bool = False

    def span_after(self, batches: int, batch_bytes: int, seconds: float) -> int:
        self.worked_seconds += seconds
        self.only_copies |= batches * batch_bytes / seconds > _COPYING_BYTES_A_SECOND
        growth = 1 + self.worked_seconds / _DOUBLING_SECONDS
        by_time = min(_TASK_SECONDS * growth, _MOST_TASK_SECONDS) * batches / seconds
        room = _TASK_BYTES if self.only_copies else min(_TASK_BYTES * max(growth / 2, 1), _MOST_TASK_BYTES)
        return max(int(min(by_time, room / batch_bytes, 4 * batches, _TASK_BATCHES)), 1)


@dataclass
class Filler:
    """How batches are made, whatever they hold.

    `span` is how many batches a task should fill. Their bits do not depend on that, so it follows the clock.
    """

    pad_values: Mapping[str, float] = field(default_factory=dict)
    skip: bool = False
    hand_over: Callable[[Batch], Batch] | None = None
    reseed: Callable[[np.uint64], None] | None = None  # In a worker process: seeds the global generators.
    sizer: _TaskSizer = field(default_factory=_TaskSizer)
    span: int = field(default=1, init=False)

    def fill(self, table: Table, layout: Layout, by: str | None) -> list[Step]:
        """Return a step for each batch, up to one with an error. Stream `by` was packed by its lengths."""
        began = time.thread_time()
        try:
            steps = _LayoutReader(layout).steps(table, by, self.pad_values)
        except Exception as error:
            steps = self._fill_singly(table, layout, by, error)
        self.handed_over(steps)
        if steps and steps[0].batch is not None and not self.reseed:  # Workers take single steps in turn.
            size = sum(getattr(data, "nbytes", 0) for data, _ in steps[0].batch.values())
            self.span = self.sizer.span_after(len(steps), max(size, 1), max(time.thread_time() - began, 1e-6))
        return steps

    def handed_over(self, steps: list[Step]) -> list[Step]:
        for step in steps:
            if step.batch is not None and self.hand_over:
                step.batch = self.hand_over(step.batch)
        return steps

    def _fill_singly(self, table: Table, layout: Layout, by: str | None, failure: Exception) -> list[Step]:
        """Fill batch by batch after a failure, to find the records that are to blame."""
        steps, faults = [], dict[int, FormatError]()
        try:
            for k in range(len(layout)):
                found = self._faults(table, layout.batch(k).without(list(faults)), by)
                faults.update(found)
                steps += _LayoutReader(layout.batch(k).without(list(faults))).steps(
                    table, by, self.pad_values
                )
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
            rows = _LayoutReader(layout.rows(np.array(mine), np.array([0, len(mine)])))
            try:
                for name, column in table.columns.items():
                    table.naming(name, record, functools.partial(rows.read, name, column, 0, by))
            except FormatError as error:
                if not self.skip or isinstance(error, ChangedFileError):
                    raise
                faults[record] = error.with_traceback(None)
        return faults


# One stream of the batches: the data of each, the real frames in each row, and each one's padded length if any.
_Read = tuple[list[Any], Ints, list[int] | None]


class _LayoutReader:
    """Reads the streams of a layout. Its busy rows are those that hold a record."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.memo = layout, Memo()
        self.spans = list(itertools.pairwise(layout.bounds.tolist()))
        self.sizes = [stop - start for start, stop in self.spans]
        self.busy = None if layout.records.min(initial=0) >= 0 else np.flatnonzero(layout.records >= 0)
        self.busy_bounds = layout.bounds if self.busy is None else np.searchsorted(self.busy, layout.bounds)
        self.records = self.pick(layout.records)

    def pick(self, values: Array) -> Array:
        """Return the values of the busy rows."""
        return values if self.busy is None else values[self.busy]

    def spread(self, values: Array) -> Array:
        """Return a new array for all rows from the values of the busy ones, with 0 for the rest."""
        if self.busy is None:
            return values.copy()
        result = np.zeros(len(self.layout.records), values.dtype)
        result[self.busy] = values
        return result

    def split(self, values: Any) -> list[Any]:
        return [values[start:stop] for start, stop in self.spans]

    def split_strings(self, strings: Strings) -> list[Strings]:
        strings = strings.take(self.records)
        starts, ends = self.spread(strings.starts), self.spread(strings.ends)
        return [Strings(strings.data, starts[start:stop], ends[start:stop]) for start, stop in self.spans]

    def steps(self, table: Table, by: str | None, pad_values: Mapping[str, float]) -> list[Step]:
        layout, streams = self.layout, {}
        frames = with_padding = [0] * len(layout)
        for name, column in table.columns.items():
            pad = pad_values.get(name, column.stream.padding)
            data, counts, widths = self.read(name, column, pad, by)
            streams[name] = [StreamData(*pair) for pair in zip(data, self.split(counts), strict=True)]
            if name == by:
                frames = _differences(offsets_of(counts)[layout.bounds].tolist())
                with_padding = frames if widths is None else list(map(operator.mul, self.sizes, widths))
        nothing = [None] * len(layout)
        ids = self.split_strings(table.ids)
        corpus = nothing if table.corpus is None else self.split_strings(table.corpus)
        weights = nothing if table.weights is None else self.split(self.spread(table.weights[self.records]))
        resets = nothing if layout.resets is None else self.split(layout.resets | (layout.records < 0))
        return [
            Step(Batch(dict(zip(streams, data, strict=True)), *extras), *sizes)
            for data, extras, sizes in zip(
                zip(*streams.values(), strict=True),
                zip(ids, corpus, weights, resets, strict=True),
                zip(_differences(self.busy_bounds.tolist()), frames, with_padding, strict=True),
                strict=True,
            )
        ]

    def read(self, name: str, column: Column, pad: float, by: str | None) -> _Read:
        layout, stream = self.layout, column.stream
        planned = name == by if layout.planned is None else name in layout.planned
        if stream.kind in ("text", "object") or stream.shape is None:
            return self._listed(column), self.spread(np.ones(len(self.records), np.int64)), None
        if stream.timed and layout.starts is not None and layout.counts is not None:
            pieces = Pieces(self.records, self.pick(layout.starts), self.pick(layout.counts), self.memo)
        elif planned and column.lengths is not None:
            pieces = Pieces.whole(column, self.records, self.memo)
        else:
            column, pieces = measured(column, self.records, self.memo)
        if stream.kind == "sparse":
            return self._sparse(column, pieces)
        return self._dense(column, pieces, pad, multiple_of(layout.multiple, name))

    def _dense(self, column: Column, pieces: Pieces, pad: float, multiple: int) -> _Read:
        layout, stream, counts = self.layout, column.stream, self.spread(pieces.counts)
        shape = stream.frame_shape
        if layout.end_to_end and stream.timed:
            at = offsets_of(counts)
            out = memory.empty((int(at[-1]), *shape), stream.dtype)
            if len(self.records):
                column.fill(pieces, out, at[:-1])
            return [out[a:b] for a, b in itertools.pairwise(at[layout.bounds].tolist())], counts, None
        if width := layout.width if stream.timed else 1:
            widths = [width] * len(layout)
            at = np.arange(0, (len(counts) + 1) * width, width)
        else:
            longest = (int(counts[start:stop].max(initial=layout.keeps_shape)) for start, stop in self.spans)
            widths = [-(-frames // multiple) * multiple for frames in longest]
            at = offsets_of(np.array(widths).repeat(self.sizes))
        out = memory.empty((int(at[-1]), *shape), stream.dtype)
        if len(self.records):
            column.fill(pieces, out, self.pick(at[:-1]))
        if out.size and (self.busy is not None or (stream.timed and not layout.single_frames)):
            from stoker.core._kernels import pad_rows

            pad_rows(as_bytes(out), at, counts, out[0].nbytes, _pattern(pad, out.dtype))
        if layout.single_frames or not stream.timed:
            return self.split(out), counts, widths
        batches, start = [], 0
        for size, width in zip(self.sizes, widths, strict=True):
            batches.append(out[start : start + size * width].reshape(size, width, *shape))
            start += size * width
        return batches, counts, widths

    def _sparse(self, column: Column, pieces: Pieces) -> _Read:
        frames, counts = column.rows(pieces), pieces.counts
        spans = itertools.pairwise(offsets_of(counts)[self.busy_bounds].tolist())
        matrices = [frames.slice(*span).matrix(column.stream.frame_shape[0]) for span in spans]
        return matrices, self.spread(counts), None

    def _listed(self, column: Column) -> list[Any]:
        values, stream = column.load(self.records, self.memo), column.stream
        if stream.collate:  # What it makes has no place for an empty row.
            return [stream.collate(values[a:b]) for a, b in itertools.pairwise(self.busy_bounds.tolist())]
        if self.busy is not None:
            by_row = dict(zip(self.busy.tolist(), values, strict=True))
            blank = "" if stream.kind == "text" else None
            values = [by_row.get(row, blank) for row in range(len(self.layout.records))]
        batches = self.split(values)
        return batches if stream.kind in ("text", "object") else [_stacked(rows, stream) for rows in batches]


def _stacked(values: list[Any], stream: Stream) -> Array:
    if len(shapes := {np.shape(value) for value in values if value is not None}) > 1:
        raise RecordError(
            f"the records of a batch must have one shape, but these have {sorted(shapes)[:3]}. "
            "Give them one size, for images with stoker.transforms.Scale."
        )
    empty = np.zeros(next(iter(shapes), ()), stream.dtype)
    return np.array([empty if value is None else value for value in values], stream.dtype)


def _differences(totals: list[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise(totals)]


@functools.lru_cache(maxsize=64)
def _pattern(value: float, dtype: np.dtype[Any]) -> Bytes:
    return as_bytes(np.full(4096 // dtype.itemsize, value, dtype))
