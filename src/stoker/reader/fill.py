"""Turning a layout into batches of NumPy arrays.

Several small batches are filled at once, as parts of one array, so that they share the Python work.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, as_bytes, offsets_of
from stoker.core.batch import Batch, StreamData
from stoker.core.errors import ChangedFileError, FormatError
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.plan.layout import Layout
from stoker.source.column import Column, Memo, Pieces, RecordError, check_value
from stoker.source.table import Table

IGNORED_CLASS = -100  # What PyTorch's losses skip.


class Filled(NamedTuple):
    """A batch, and what it adds to the statistics."""

    batch: Batch
    rows: int
    frames: int
    padded_frames: int
    skipped: Mapping[int, FormatError]


def pad_value(stream: Stream) -> float:
    return IGNORED_CLASS if stream.dtype.kind == "i" else 0


def fill_batches(
    table: Table, layout: Layout, by: str | None, pad_values: Mapping[str, float]
) -> list[Filled]:
    """Return the batches of `layout`. Stream `by` was packed, so it must have the lengths in the index."""
    rows = _Rows(layout)
    streams, sizes = {}, ([0] * len(layout),) * 2
    for name, column in table.columns.items():
        filling = _Filling(rows, column, pad_values.get(name, pad_value(column.stream)), packed=name == by)
        streams[name] = [
            StreamData(*pair) for pair in zip(filling.data(), rows.split(filling.counts), strict=True)
        ]
        if name == by:
            sizes = filling.frames()
    nothing = [None] * len(layout)
    ids = rows.split_strings(table.ids)
    corpus = nothing if table.corpus is None else rows.split_strings(table.corpus)
    weights = nothing if table.weights is None else rows.split(rows.spread(table.weights[rows.records]))
    resets = nothing if layout.resets is None else rows.split(layout.resets | (layout.records < 0))
    counts = _steps(rows.busy_bounds.tolist())
    return [
        Filled(Batch(dict(zip(streams, data, strict=True)), *extras), count, frames, with_padding, {})
        for data, extras, count, frames, with_padding in zip(
            zip(*streams.values(), strict=True),
            zip(ids, corpus, weights, resets, strict=True),
            counts,
            *sizes,
            strict=True,
        )
    ]


def find_faults(table: Table, layout: Layout, by: str | None, *, skip: bool) -> dict[int, FormatError]:
    """Read the records of a failed batch one by one. Raise for the first bad one, or with `skip` return them."""
    faults = {}
    for record in dict.fromkeys(layout.records[layout.records >= 0].tolist()):
        mine = layout.records == record
        rows = _Rows(layout.rows(mine, np.array([0, mine.sum()])))
        try:
            for name, column in table.columns.items():
                table.naming(name, record, _Filling(rows, column, 0, packed=name == by).data)
        except FormatError as error:
            if not skip or isinstance(error, ChangedFileError):
                raise
            faults[record] = error.with_traceback(None)
    return faults


class _Rows:
    """A layout as filling needs it: the rows that hold a record, and the bounds of the batches."""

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
        starts, ends = self.spread(strings.starts[self.records]), self.spread(strings.ends[self.records])
        return [Strings(strings.data, starts[start:stop], ends[start:stop]) for start, stop in self.spans]


class _Filling:
    """One stream of the batches. `data()` reads it, and sets `counts` to the real frames in each row."""

    counts: Ints

    def __init__(self, rows: _Rows, column: Column, pad: float, *, packed: bool) -> None:
        self.rows, self.column, self.stream, self.pad, self.packed = rows, column, column.stream, pad, packed
        self.widths: list[int] | None = None

    def data(self) -> list[Any]:
        rows, layout, column = self.rows, self.rows.layout, self.column
        if self.stream.kind in ("text", "object") or self.stream.shape is None:
            return self._listed()
        if self.stream.timed and layout.starts is not None and layout.counts is not None:
            pieces = Pieces(rows.records, rows.pick(layout.starts), rows.pick(layout.counts), rows.memo)
        elif column.lengths is not None and (column.exact or self.packed):
            pieces = column.whole(rows.records, rows.memo)
        else:
            return self._sized_now()
        if self.stream.kind == "sparse":
            return self._sparse(column.rows(pieces), pieces.counts)
        return self._dense(pieces.counts, functools.partial(column.fill, pieces))

    def frames(self) -> tuple[list[int], list[int]]:
        """Return the frames in each batch, without and with padding."""
        real = _steps(offsets_of(self.counts)[self.rows.layout.bounds].tolist())
        return real, real if self.widths is None else list(map(operator.mul, self.rows.sizes, self.widths))

    def _sized_now(self) -> list[Any]:
        """Read a stream whose lengths are known only once it is read."""
        values = self.column.lend(self.rows.records, self.rows.memo)
        for value in values:
            check_value(value, self.stream, None)
        counts = np.array([value.shape[0] for value in values], np.int64)
        if self.stream.kind == "sparse":
            return self._sparse(SparseRows.concat([SparseRows.of(value) for value in values]), counts)

        def fill(out: Array, at: Ints) -> None:
            for value, first in zip(values, at.tolist(), strict=True):
                if len(value):
                    out[first : first + len(value)] = value

        return self._dense(counts, fill)

    def _dense(self, counts: Ints, fill: Callable[[Array, Ints], None]) -> list[Any]:
        rows, layout, shape = self.rows, self.rows.layout, self.stream.frame_shape
        self.counts = rows.spread(counts)
        if width := layout.width if self.stream.timed else 1:
            self.widths = [width] * len(layout)
            at = np.arange(0, (len(self.counts) + 1) * width, width)
        else:
            longest = (
                int(self.counts[start:stop].max(initial=layout.keeps_shape)) for start, stop in rows.spans
            )
            self.widths = [-(-frames // layout.multiple) * layout.multiple for frames in longest]
            at = offsets_of(np.array(self.widths).repeat(rows.sizes))
        out = memory.empty((int(at[-1]), *shape), self.stream.dtype)
        if len(counts):
            fill(out, rows.pick(at[:-1]))
        if out.size and (rows.busy is not None or (self.stream.timed and not layout.single_frames)):
            from stoker.core._kernels import pad_rows

            pad_rows(as_bytes(out), at, self.counts, out[0].nbytes, _pattern(self.pad, out.dtype))
        if layout.single_frames or not self.stream.timed:
            return rows.split(out)
        batches, start = [], 0
        for size, width in zip(rows.sizes, self.widths, strict=True):
            batches.append(out[start : start + size * width].reshape(size, width, *shape))
            start += size * width
        return batches

    def _sparse(self, frames: SparseRows, counts: Ints) -> list[Any]:
        self.counts = self.rows.spread(counts)
        bounds = offsets_of(counts)[self.rows.busy_bounds].tolist()
        return [frames.slice(*span).matrix(self.stream.frame_shape[0]) for span in itertools.pairwise(bounds)]

    def _listed(self) -> list[Any]:
        rows = self.rows
        values = self.column.load(rows.records, rows.memo)
        self.counts = rows.spread(np.ones(len(values), np.int64))
        if self.stream.collate:  # What it makes has no place for an empty row.
            return [
                self.stream.collate(values[a:b]) for a, b in itertools.pairwise(rows.busy_bounds.tolist())
            ]
        if rows.busy is not None:
            by_row = dict(zip(rows.busy.tolist(), values, strict=True))
            values = [
                by_row.get(row, "" if self.stream.kind == "text" else None) for row in range(len(self.counts))
            ]
        collate = list if self.stream.kind in ("text", "object") else self._stacked
        return [collate(part) for part in rows.split(values)]

    def _stacked(self, values: list[Any]) -> Array:
        if len(shapes := {np.shape(value) for value in values if value is not None}) > 1:
            raise RecordError(
                f"the records of a batch must have one shape, but these have {sorted(shapes)[:3]}. "
                "Give them one size, for images with stoker.transforms.Scale."
            )
        empty = np.zeros(next(iter(shapes), ()), self.stream.dtype)
        return np.array([empty if value is None else value for value in values], self.stream.dtype)


def _steps(totals: list[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise(totals)]


@functools.lru_cache(maxsize=64)
def _pattern(value: float, dtype: np.dtype[Any]) -> Bytes:
    return as_bytes(np.full(4096 // dtype.itemsize, value, dtype))
