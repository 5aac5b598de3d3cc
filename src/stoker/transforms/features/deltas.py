"""`Deltas`."""

from dataclasses import dataclass, replace

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.checks import check_count
from stoker.source.column import Column, DenseColumn, Pieces
from stoker.source.frames import FrameColumn, as_floats, frame_size
from stoker.source.transform import Scope, Transform
from stoker.transforms.features.reach import Reach, widened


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


class _WithDeltas(FrameColumn, DenseColumn):
    def __init__(self, base: Column, scope: Scope, weights: Array) -> None:
        super().__init__(base, scope)
        self.weights = weights.astype(base.stream.dtype)
        self.stream = replace(base.stream, shape=widened(base.stream.frame_shape, len(weights) + 1))

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.transforms.features._kernels import add_deltas

        margin, dim = self.weights.shape[1] - 1, frame_size(self.base)
        frames, firsts = Reach(1, -margin, 2 * margin + 1).gather(self.base, pieces)
        add_deltas(frames.reshape(-1), firsts + margin, pieces.counts, dim, self.weights, out.reshape(-1), at)
