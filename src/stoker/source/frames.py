"""Columns whose frames are computed, a whole batch at a time, from those of another."""

import copy
import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, spread
from stoker.source.column import Column, Computed, DenseColumn, Memo, Pieces
from stoker.source.lengths import measured
from stoker.source.memory_columns import ArrayColumn
from stoker.source.transform import Scope


def check_stream(transform: object, column: Column, scope: Scope, *, sparse: bool = False) -> None:
    """Raise unless `column` holds frames of numbers."""
    stream = column.stream
    if not (stream.timed and (stream.is_array or (sparse and stream.kind == "sparse"))):
        raise ValueError(
            f"{type(transform).__name__} needs arrays with a time axis, but stream {scope.name!r} is {stream}"
        )


def hops(lengths: Ints, step: int, *, spare: int) -> Ints:
    """Return how often `step` fits into each length, with `spare` frames more."""
    return lazy.rowwise(_hops, lengths, step=step, spare=spare)


def _hops(lengths: Ints, *, step: int, spare: int) -> Ints:
    return np.maximum(lengths + spare, 0) // step


class FrameColumn(Computed):
    """Frames computed from those of `base`. It is mixed into a `DenseColumn` or a `SparseColumn`."""

    def __init__(self, base: Column, scope: Scope) -> None:
        self.base, self.scope = base, scope
        self.stream, self.exact, self.sliceable = base.stream, base.exact, base.sliceable
        self.lengths = None if base.lengths is None else self.lengths_after(base.lengths)
        self._numbers: Ints | None = None

    def lengths_after(self, lengths: Ints) -> Ints:
        return lengths

    def in_table(self, records: Ints) -> Ints:
        """Return the numbers that these records of `base` have in the table."""
        return records if self._numbers is None else self._numbers[records]

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        if not len(records):
            return []
        if self.exact and self.lengths is not None:
            return super().load(records, memo)  # type: ignore[safe-super]
        # The lengths show only now, so the same work runs over a column of just these records.
        twin = copy.copy(self)
        twin.base, pieces = measured(self.base, records, memo)
        twin.lengths, twin.exact, twin._numbers = self.lengths_after(pieces.counts), True, records
        return twin.load(pieces.records, memo)


class InPlaceColumn(FrameColumn, DenseColumn):
    """The frames of `base`, changed once they lie in the batch. Subclasses write `change`."""

    def __init__(self, base: Column, scope: Scope, *, needs_whole: bool) -> None:
        super().__init__(base, scope)
        self.needs_whole, self.sliceable = needs_whole, base.sliceable and not needs_whole

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        assert self.lengths is not None
        if self.needs_whole and not np.array_equal(pieces.counts, self.lengths[pieces.records]):
            records, which = np.unique(pieces.records, return_inverse=True)
            frames, _ = Pieces.whole(self, records, pieces.memo).gather(self)
            ArrayColumn(frames, self.lengths[records]).fill(pieces.of(which), out, at)
        else:
            self.base.fill(pieces, out, at)
            self.change(pieces, out.reshape(-1), at)

    @abstractmethod
    def change(self, pieces: Pieces, values: Array, at: Ints) -> None:
        """Change the pieces, which start at the frames `at` of the flat array `values`."""


class _Float32(FrameColumn, DenseColumn):
    def __init__(self, base: Column, scope: Scope) -> None:
        super().__init__(base, scope)
        self.stream = replace(base.stream, kind="dense", dtype=np.dtype(np.float32), classes=None)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        out[spread(at, pieces.counts)] = pieces.gather(self.base)[0]


def as_floats(transform: object, column: Column, scope: Scope) -> Column:
    """Return `column` if it is float32 or float64, and other real numbers as float32."""
    check_stream(transform, column, scope)
    if column.stream.dtype.kind == "c":
        raise ValueError(f"{type(transform).__name__} needs real numbers, but {scope.name!r} is complex")
    return column if column.stream.dtype in (np.float32, np.float64) else _Float32(column, scope)


def frame_size(column: Column) -> int:
    """Return how many numbers a frame holds."""
    return math.prod(column.stream.frame_shape)
