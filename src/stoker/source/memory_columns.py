"""Columns whose records lie ready in memory."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, offsets_of, spread
from stoker.core.sparse import SparseRows
from stoker.core.stream import TEXT, Stream
from stoker.core.strings import Strings
from stoker.source.column import Column, DenseColumn, Memo, Pieces, SparseColumn, ones


class InMemory(Column):
    """A column that gains nothing from a cache."""

    sliceable = light = True


class ArrayColumn(InMemory, DenseColumn):
    """The frames of all records, end to end. Without `lengths`, each frame is a record."""

    def __init__(self, frames: Array, lengths: Ints | None = None, stream: Stream | None = None) -> None:
        self.frames = np.require(frames, frames.dtype.newbyteorder("="), "C")
        self.stream = stream or Stream.of_arrays(
            frames.shape[1:], self.frames.dtype, timed=lengths is not None
        )
        self.lengths = ones(len(frames)) if lengths is None else lengths
        self._firsts = None if lengths is None else offsets_of(lengths)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        firsts = pieces.records if self._firsts is None else self._firsts[pieces.records] + pieces.starts
        size = self.stream.frame_bytes
        memory.copy_from(firsts * size + self.frames.ctypes.data, pieces.counts * size, out, at * size)


class SparseArrayColumn(InMemory, SparseColumn):
    """The sparse frames of all records, end to end. Without `lengths`, each frame is a record."""

    def __init__(self, frames: SparseRows, columns: int, lengths: Ints | None = None) -> None:
        self.frames = frames
        self.stream = Stream("sparse", (columns,), timed=lengths is not None)
        self.lengths = ones(len(frames.indptr) - 1) if lengths is None else lengths
        self._firsts = offsets_of(self.lengths)

    def rows(self, pieces: Pieces) -> SparseRows:
        return self.frames.take(spread(self._firsts[pieces.records] + pieces.starts, pieces.counts))


class TextColumn(InMemory):
    """A string for each record."""

    def __init__(self, texts: Strings) -> None:
        self.texts, self.stream, self.lengths = texts, TEXT, ones(len(texts))

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return list(self.texts.take(records))


class ListColumn(InMemory):
    """Any value for each record, in a stream without a time axis."""

    def __init__(self, values: Sequence[Any], stream: Stream) -> None:
        self.values, self.stream, self.lengths = values, stream, ones(len(values))

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return [copy.deepcopy(self.values[record]) for record in records.tolist()]
