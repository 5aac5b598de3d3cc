"""Reading the rows of a layout into batches.

Several small batches lie in one array for each stream, so that they share the Python work.
"""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, as_bytes, offsets_of
from stoker.core.batch import Batch, StreamData
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.plan.layout import Layout, multiple_of
from stoker.source.column import Column, Memo, Pieces, RecordError
from stoker.source.lengths import measured
from stoker.source.table import Table

# One stream of the batches: the data of each, the real frames in each row, and each one's padded length if any.
_Read = tuple[list[Any], Ints, list[int] | None]


def collate(
    table: Table, layout: Layout, by: str | None, pad_values: Mapping[str, float]
) -> list[tuple[Batch, int, int, int]]:
    """Return each batch with its records, and the frames of stream `by` without and with their padding."""
    streams, memo = {}, Memo()
    frames = with_padding = [0] * len(layout)
    for name, column in table.columns.items():
        pad = pad_values.get(name, column.stream.padding)
        data, counts, widths = read_stream(name, column, layout, memo, pad=pad, by=by)
        streams[name] = [StreamData(*pair) for pair in zip(data, layout.split(counts), strict=True)]
        if name == by:
            frames = _differences(offsets_of(counts)[layout.bounds].tolist())
            with_padding = frames if widths is None else list(map(operator.mul, layout.sizes, widths))
    nothing = [None] * len(layout)
    ids = _strings(table.ids, layout)
    corpus = nothing if table.corpus is None else _strings(table.corpus, layout)
    weights = (
        nothing
        if table.weights is None
        else layout.split(layout.for_all_rows(table.weights[layout.busy_records]))
    )
    resets = nothing if layout.resets is None else layout.split(layout.resets | (layout.records < 0))
    return [
        (Batch(dict(zip(streams, data, strict=True)), *extras), *sizes)
        for data, extras, sizes in zip(
            zip(*streams.values(), strict=True),
            zip(ids, corpus, weights, resets, strict=True),
            zip(_differences(layout.busy_bounds.tolist()), frames, with_padding, strict=True),
            strict=True,
        )
    ]


def read_stream(
    name: str, column: Column, layout: Layout, memo: Memo, *, pad: float, by: str | None
) -> _Read:
    stream = column.stream
    planned = name == by if layout.planned is None else name in layout.planned
    if stream.kind in ("text", "object") or stream.shape is None:
        return (
            _listed(column, layout, memo),
            layout.for_all_rows(np.ones(len(layout.busy_records), np.int64)),
            None,
        )
    if stream.timed and layout.starts is not None and layout.counts is not None:
        pieces = Pieces(
            layout.busy_records, layout.of_busy(layout.starts), layout.of_busy(layout.counts), memo
        )
    elif planned and column.lengths is not None:
        pieces = Pieces.whole(column, layout.busy_records, memo)
    else:
        column, pieces = measured(column, layout.busy_records, memo)
    if stream.kind == "sparse":
        return _sparse(column, pieces, layout)
    return _dense(column, pieces, layout, pad, multiple_of(layout.multiple, name))


def _dense(column: Column, pieces: Pieces, layout: Layout, pad: float, multiple: int) -> _Read:
    stream, counts = column.stream, layout.for_all_rows(pieces.counts)
    shape = stream.frame_shape
    if layout.end_to_end and stream.timed:
        at = offsets_of(counts)
        out = memory.empty((int(at[-1]), *shape), stream.dtype)
        if len(layout.busy_records):
            column.fill(pieces, out, at[:-1])
        return [out[a:b] for a, b in itertools.pairwise(at[layout.bounds].tolist())], counts, None
    if width := layout.width if stream.timed else 1:
        widths = [width] * len(layout)
        at = np.arange(0, (len(counts) + 1) * width, width)
    else:
        longest = (int(counts[start:stop].max(initial=layout.keeps_shape)) for start, stop in layout.spans)
        widths = [-(-frames // multiple) * multiple for frames in longest]
        at = offsets_of(np.array(widths).repeat(layout.sizes))
    out = memory.empty((int(at[-1]), *shape), stream.dtype)
    if len(layout.busy_records):
        column.fill(pieces, out, layout.of_busy(at[:-1]))
    if out.size and (layout.busy is not None or (stream.timed and not layout.single_frames)):
        from stoker.core._kernels import pad_rows

        pad_rows(as_bytes(out), at, counts, out[0].nbytes, _pattern(pad, out.dtype))
    if layout.single_frames or not stream.timed:
        return layout.split(out), counts, widths
    batches, start = [], 0
    for size, width in zip(layout.sizes, widths, strict=True):
        batches.append(out[start : start + size * width].reshape(size, width, *shape))
        start += size * width
    return batches, counts, widths


def _sparse(column: Column, pieces: Pieces, layout: Layout) -> _Read:
    frames, counts = column.rows(pieces), pieces.counts
    spans = itertools.pairwise(offsets_of(counts)[layout.busy_bounds].tolist())
    matrices = [frames.slice(*span).matrix(column.stream.frame_shape[0]) for span in spans]
    return matrices, layout.for_all_rows(counts), None


def _listed(column: Column, layout: Layout, memo: Memo) -> list[Any]:
    values, stream = column.load(layout.busy_records, memo), column.stream
    if stream.collate:  # What it makes has no place for an empty row.
        return [stream.collate(values[a:b]) for a, b in itertools.pairwise(layout.busy_bounds.tolist())]
    if layout.busy is not None:
        by_row = dict(zip(layout.busy.tolist(), values, strict=True))
        blank = "" if stream.kind == "text" else None
        values = [by_row.get(row, blank) for row in range(len(layout.records))]
    batches = layout.split(values)
    return batches if stream.kind in ("text", "object") else [_stacked(rows, stream) for rows in batches]


def _strings(strings: Strings, layout: Layout) -> list[Strings]:
    strings = strings.take(layout.busy_records)
    starts, ends = layout.for_all_rows(strings.starts), layout.for_all_rows(strings.ends)
    return [Strings(strings.data, starts[start:stop], ends[start:stop]) for start, stop in layout.spans]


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
