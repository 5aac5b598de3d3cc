"""`Context` and `Subsample`. Both pick frames, so that one after the other is a single step."""

from dataclasses import dataclass, replace

import numpy as np

from stoker.core.arrays import Array, Ints, as_bytes, offsets_of, spread
from stoker.core.checks import check_count
from stoker.core.sparse import SparseRows
from stoker.source.column import Column, DenseColumn, Pieces, Rearranged, SparseColumn
from stoker.source.frames import FrameColumn, check_stream
from stoker.source.transform import Scope, Transform
from stoker.transforms.features.reach import Reach, widened


@dataclass(frozen=True)
class Context(Transform):
    """Join each frame with `left` frames before it and `right` after it. The edge frames of a record repeat.

    >>> from stoker import from_arrays
    >>> from_arrays(x=[[1, 2, 3]]).transform(x=Context(1, 1))[0]["x"].tolist()
    [[1, 1, 2], [1, 2, 3], [2, 3, 3]]
    """

    left: int
    right: int

    random = False

    def __post_init__(self) -> None:
        check_count("left", self.left)
        check_count("right", self.right)

    def wrap(self, column: Column, scope: Scope) -> Column:
        check_stream(self, column, scope)
        if not (self.left or self.right):
            return column
        return _Spliced(column, scope, left=int(self.left), width=int(self.left + 1 + self.right))


@dataclass(frozen=True)
class Subsample(Transform):
    """Keep the frames `offset`, `offset + factor`, ... of features, labels or sparse rows.

    >>> from stoker import from_arrays
    >>> from_arrays(x=[[0, 1, 2, 3, 4]]).transform(x=Subsample(3))[0]["x"].tolist()
    [0, 3]
    """

    factor: int
    offset: int = 0

    random = False

    def __post_init__(self) -> None:
        check_count("factor", self.factor, 1)
        check_count("offset", self.offset)

    def wrap(self, column: Column, scope: Scope) -> Column:
        check_stream(self, column, scope, sparse=True)
        step, offset = int(self.factor), int(self.offset)
        if isinstance(column, _Spliced):  # The frames that are dropped need never be spliced.
            step, offset = step * column.step, offset * column.step + column.offset
            return _Spliced(
                column.base, scope, step=step, offset=offset, left=column.left, width=column.width
            )
        return (_SparseSteps if column.stream.kind == "sparse" else _Spliced)(
            column, scope, step=step, offset=offset
        )


class _Picked(Rearranged, FrameColumn):
    """Frame `t` is made of `width` frames of `base`, from `offset + t * step - left` on."""

    def __init__(
        self, base: Column, scope: Scope, *, step: int = 1, offset: int = 0, left: int = 0, width: int = 1
    ) -> None:
        self.step, self.offset, self.left, self.width = step, offset, left, width
        self.reach = Reach(step, offset - left, width)
        super().__init__(base, scope)
        stream = base.stream
        shape = widened(stream.frame_shape, width) if width > 1 else stream.shape
        self.stream = replace(stream, shape=shape, rate=stream.rate and stream.rate / step)

    def lengths_after(self, lengths: Ints) -> Ints:
        if (self.step, self.offset) == (1, 0):
            return lengths
        return np.maximum(lengths - self.offset + self.step - 1, 0) // self.step

    def rates(self) -> Array | None:
        return None if self.step > 1 else super().rates()


class _Spliced(_Picked, DenseColumn):
    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.transforms.features._kernels import splice

        stream, single = self.base.stream, pieces.counts.max(initial=0) <= 1
        if single or self.step <= self.width:  # What a piece is made of fits into its own place.
            frames, firsts = out.reshape(len(out) * self.width, *stream.frame_shape), at * self.width
            self.reach.read(self.base, pieces, frames, firsts)
        else:
            frames, firsts = self.reach.gather(self.base, pieces)
        if not single:
            shape = stream.frame_bytes, self.step, self.width
            splice(as_bytes(frames), firsts, pieces.counts, *shape, as_bytes(out), at)


class _SparseSteps(_Picked, SparseColumn):
    def rows(self, pieces: Pieces) -> SparseRows:
        sizes = self.reach.sizes(pieces.counts)
        starts = (pieces.starts * self.step + self.offset) * (sizes > 0)
        rows = self.base.rows(Pieces(pieces.records, starts, sizes, pieces.memo))
        firsts = np.repeat(offsets_of(sizes)[:-1], pieces.counts)
        return rows.take(firsts + spread(np.zeros_like(sizes), pieces.counts) * self.step)
