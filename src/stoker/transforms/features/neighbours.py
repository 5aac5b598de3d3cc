"""`Context`, `Subsample` and `Deltas`, which make each frame from its neighbours."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, as_bytes, offsets_of, spread
from stoker.core.checks import check_count
from stoker.core.sparse import SparseRows
from stoker.source.column import Column, DenseColumn, Pieces, Rearranged, SparseColumn
from stoker.source.frames import FrameColumn, as_floats, check_stream, frame_size, hops
from stoker.source.transform import Scope, Transform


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
        return _Spliced(column, scope, _Reach(1, -int(self.left), int(self.left + 1 + self.right)), offset=0)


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
            before = column.reach
            reach = _Reach(step * before.step, before.shift + offset * before.step, before.width)
            return _Spliced(column.base, scope, reach, column.offset + offset * before.step)
        picked = _SparseSteps if column.stream.kind == "sparse" else _Spliced
        return picked(column, scope, _Reach(step, offset, width=1), offset)


@dataclass(frozen=True)
class Deltas(Transform):
    """Append time derivatives up to `order`, each a regression over `window` frames on either side.

    The values are those of Kaldi's `add-deltas`. A frame grows to `order + 1` times its size.

    >>> from stoker import from_arrays
    >>> from_arrays(x=[[0.0, 2.0, 4.0]]).transform(x=Deltas(order=1, window=1))[0]["x"].tolist()
    [[0.0, 1.0], [2.0, 2.0], [4.0, 1.0]]
    """

    order: int = 2
    window: int = 2

    random = False

    def __post_init__(self) -> None:
        check_count("order", self.order, 1)
        check_count("window", self.window, 1)

    def wrap(self, column: Column, scope: Scope) -> Column:
        return _WithDeltas(as_floats(self, column, scope), scope, self._weights())

    def _weights(self) -> Array:
        """Return each derivative's weights for the frames `t`, `t + 1`, ... Those before `t` mirror them."""
        slope = np.arange(-self.window, self.window + 1)
        weights, taps = np.zeros((self.order, self.order * self.window + 1)), np.ones(1)
        for row in weights:
            taps = np.convolve(taps, slope / (slope @ slope))
            row[: len(taps) // 2 + 1] = taps[len(taps) // 2 :]
        return weights


def _widened(shape: tuple[int, ...], times: int) -> tuple[int, ...]:
    """Return the shape of `times` frames, joined along their first axis."""
    return (times * shape[0], *shape[1:]) if shape else (times,)


class _Reach(NamedTuple):
    """Frame `t` of a result is made of `width` frames of its input, from `t * step + shift` on."""

    step: int
    shift: int
    width: int

    def sizes(self, counts: Ints) -> Ints:
        """Return how many frames of the input lie under pieces of these sizes."""
        return (counts * self.step + (self.width - self.step)) * (counts > 0)

    def read(self, base: Column, pieces: Pieces, out: Array, at: Ints) -> None:
        """Write the frames of `base` under piece `i` to `out[at[i]:]`. A record's edge frames repeat."""
        from stoker.transforms.features._kernels import clip_spans, repeat_edges

        assert base.lengths is not None
        starts, counts, firsts, sizes = spans = np.empty((4, len(at)), np.int64)
        clip_spans(pieces.starts, pieces.counts, base.lengths[pieces.records], at, *self, spans)
        base.fill(Pieces(pieces.records, starts, counts, pieces.memo), out, firsts)
        repeat_edges(as_bytes(out), base.stream.frame_bytes, at, sizes, firsts, counts)

    def gather(self, base: Column, pieces: Pieces) -> tuple[Array, Ints]:
        """Return the frames of `base` under the pieces, end to end, and where those of each start."""
        at = offsets_of(self.sizes(pieces.counts))
        frames = memory.empty((int(at[-1]), *base.stream.frame_shape), base.stream.dtype)
        self.read(base, pieces, frames, at[:-1])
        return frames, at[:-1]


class _Picked(Rearranged, FrameColumn):
    """Frame `t` is what `reach` takes around frame `offset + t * step` of `base`."""

    def __init__(self, base: Column, scope: Scope, reach: _Reach, offset: int) -> None:
        self.reach, self.offset, self.step, self.width = reach, offset, reach.step, reach.width
        super().__init__(base, scope)
        stream = base.stream
        shape = _widened(stream.frame_shape, self.width) if self.width > 1 else stream.shape
        self.stream = replace(stream, shape=shape, rate=stream.rate and stream.rate / self.step)

    def lengths_after(self, lengths: Ints) -> Ints:
        if (self.step, self.offset) == (1, 0):
            return lengths
        return hops(lengths, self.step, spare=self.step - 1 - self.offset)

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


class _WithDeltas(FrameColumn, DenseColumn):
    def __init__(self, base: Column, scope: Scope, weights: Array) -> None:
        super().__init__(base, scope)
        self.weights = weights.astype(base.stream.dtype)
        self.stream = replace(base.stream, shape=_widened(base.stream.frame_shape, len(weights) + 1))

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.transforms.features._kernels import add_deltas

        margin, dim = self.weights.shape[1] - 1, frame_size(self.base)
        frames, firsts = _Reach(1, -margin, 2 * margin + 1).gather(self.base, pieces)
        add_deltas(frames.reshape(-1), firsts + margin, pieces.counts, dim, self.weights, out.reshape(-1), at)
