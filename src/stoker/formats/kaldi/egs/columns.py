"""The streams of indexed egs."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of, spread
from stoker.core.errors import FormatError, ItemError
from stoker.core.sparse import SparseRows
from stoker.core.stream import OBJECT, Stream
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.egs import matrices
from stoker.formats.kaldi.egs.outline import DERIV_WEIGHTS, GRAPHS
from stoker.formats.kaldi.egs.shapes import IN_FLOATS, IN_GRAPHS, IN_SPARSE_ROWS, EgShape, StreamShape
from stoker.formats.kaldi.egs.supervision import RawSupervision, collate
from stoker.io.index import Index
from stoker.source.column import Column, DenseColumn, Memo, Pieces, SparseColumn, ones
from stoker.source.file_columns import InFiles


class _Payloads(InFiles):
    """The bytes of one stream: `count` payloads of each eg, and what stands between them."""

    count = 1

    def __init__(self, index: Index, shapes: list[EgShape], name: str) -> None:
        arrays = index.arrays
        self.files, self.shape, self.origin = index.files, arrays["shape"], (arrays["file"], arrays["byte"])
        self.layouts = [shape.streams[name] for shape in shapes]
        self.by_shape = StreamShape(*np.array(self.layouts, np.int64).T)  # An array for each field.
        first = self.field(self.by_shape.payload, slice(None))
        own = first[:, None] + np.arange(self.count)
        fixed_ends = np.array([shape.fixed_ends for shape in shapes])
        ends = np.cumsum(arrays["sizes"], axis=1) + fixed_ends[self.shape]
        self.payload_sizes = np.take_along_axis(arrays["sizes"], own, 1)
        starts = np.take_along_axis(ends, own, 1) - self.payload_sizes
        self.payload_starts = (starts - starts[:, :1]).astype(np.int32)
        spooled = arrays["spooled"] >= 0
        self.file = np.where(spooled, len(index.files) - 1, arrays["file"])
        self.offsets = np.where(spooled, arrays["spooled"], arrays["byte"]) + starts[:, 0]
        self.sizes = self.payload_starts[:, -1] + self.payload_sizes[:, -1]

    def field(self, values: Any, records: Ints | slice) -> Ints:
        """Return for each record its entry of a field of `by_shape`."""
        found: Ints = values[self.shape[records]]
        return found

    def located(self, error: FormatError, record: int) -> FormatError:
        file, byte = (int(values[record]) for values in self.origin)
        return FormatError(error.problem, file=self.files.paths[file], byte=byte)


class MatrixColumn(_Payloads, DenseColumn):
    """Dense or compressed matrices, of which some rows at the ends may be left out."""

    def __init__(self, index: Index, shapes: list[EgShape], name: str) -> None:
        super().__init__(index, shapes, name)
        self.stream = Stream("dense", (self.layouts[0].columns,))
        self.lengths = self.field(self.by_shape.rows, slice(None))
        self.first_rows = np.zeros(len(shapes), np.int64)  # By shape.

    def cropped(self, first_rows: Ints, lost_rows: Ints) -> Self:
        """Return the column less `lost_rows` rows, `first_rows` of them at the start; both are by shape."""
        column = copy(self)
        column.first_rows = first_rows
        column.lengths = self.field(self.by_shape.rows - lost_rows, slice(None))
        return column

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        forms, counts = self.field(self.by_shape.form, pieces.records), pieces.counts
        firsts = pieces.starts + self.field(self.first_rows, pieces.records)
        if (plain := forms == IN_FLOATS).any():
            files, offsets, _ = self.ranges(pieces.records[plain])
            size = self.stream.frame_bytes
            self.files.read_into(
                files, offsets + firsts[plain] * size, counts[plain] * size, out, at[plain] * size
            )
        if (packed := ~plain).any():
            records, which = np.unique(pieces.records[packed], return_inverse=True)
            data, headers = self.files.read(*self.ranges(records))
            first, stop = firsts[packed], firsts[packed] + counts[packed]
            try:
                compression.decode(
                    data, headers[which], forms[packed], out, at[packed], first_rows=first, stop_rows=stop
                )
            except ItemError as error:
                raise self.located(error, records[which[error.item]]) from None


class SparseMatrixColumn(_Payloads, SparseColumn):
    """Sparse matrices, as wide as the widest."""

    def __init__(self, index: Index, shapes: list[EgShape], name: str) -> None:
        super().__init__(index, shapes, name)
        self.stream = Stream("sparse", (max(layout.columns for layout in self.layouts),))
        self.lengths = self.field(self.by_shape.rows, slice(None))

    def rows(self, pieces: Pieces) -> SparseRows:
        data, _ = self.files.read(*self.ranges(pieces.records))
        firsts = offsets_of(self.field(self.by_shape.rows, pieces.records))
        try:
            whole = SparseRows(
                *matrices.sparse_arrays(data.data, int(firsts[-1]), self.stream.frame_shape[0])
            )
        except ItemError as error:
            record = pieces.records[np.searchsorted(firsts, error.item, "right") - 1]
            raise self.located(error, record) from None
        if pieces.counts.sum() == firsts[-1]:
            return whole
        return whole.take(spread(firsts[:-1] + pieces.starts, pieces.counts))


class SupervisionColumn(_Payloads):
    """Chain outputs. They are decoded a batch at a time, when they are collated."""

    count = DERIV_WEIGHTS + 1
    stream = replace(OBJECT, collate=collate)

    def __init__(self, index: Index, shapes: list[EgShape], name: str) -> None:
        super().__init__(index, shapes, name)
        self.lengths = ones(len(self.shape))
        inputs = [shape.streams.get("input", next(iter(shape.streams.values()))) for shape in shapes]
        self.facts = [
            (layout.rows, layout.columns, layout.first_t - features.first_t, layout.step or 1)
            for layout, features in zip(self.layouts, inputs, strict=True)
        ]

    def with_less_context(self, rows: list[int]) -> Self:
        """Return the column for inputs that have lost so many rows of left context, for each shape."""
        column = copy(self)
        column.facts = [
            (a, b, left - lost, d) for (a, b, left, d), lost in zip(self.facts, rows, strict=True)
        ]
        return column

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        read, at = self.files.read(*self.ranges(records))
        data, starts = read.tobytes(), at[:-1, None] + self.payload_starts[records]
        ends = starts + self.payload_sizes[records]
        files, places = (values[records].tolist() for values in self.origin)
        names = {file: self.files.paths[file] for file in set(files)}
        spans = np.stack(
            (at[:-1], starts[:, GRAPHS], ends[:, GRAPHS], starts[:, -1], at[1:], self.shape[records]), 1
        )
        return [
            RawSupervision(data[b:c], data[a : a + 4], data[d:e], self.facts[shape], names[file], place)
            for (a, b, c, d, e, shape), file, place in zip(spans.tolist(), files, places, strict=True)
        ]


def columns_of(index: Index, shapes: list[EgShape]) -> dict[str, Column]:
    """Return a column for each stream, `input` first: it is the one whose frames count."""
    classes = {IN_SPARSE_ROWS: SparseMatrixColumn, IN_GRAPHS: SupervisionColumn}
    streams = sorted(shapes[0].streams.items(), key=lambda item: item[0] != "input")
    return {name: classes.get(layout.form, MatrixColumn)(index, shapes, name) for name, layout in streams}
