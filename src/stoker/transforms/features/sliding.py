"""`SlidingCmvn`."""

from dataclasses import KW_ONLY, dataclass

from stoker.core.arrays import Array, Ints
from stoker.core.checks import check_count
from stoker.source.column import Column, Pieces
from stoker.source.frames import InPlaceColumn, as_floats, frame_size
from stoker.source.transform import Scope, Transform


@dataclass(frozen=True)
class SlidingCmvn(Transform):
    """Normalize each frame by a window of its record, as Kaldi's `apply-cmvn-sliding` does.

    The window is the frame and the `window` frames before it, but reaches at least to frame `min_window`.
    With `center`, it is `window` frames around the frame, moved so that it lies inside the record.

    >>> from stoker import from_arrays
    >>> from_arrays(x=[[1.0, 3.0, 7.0]]).transform(x=SlidingCmvn(2, center=True))[0]["x"].tolist()
    [-1.0, 1.0, 2.0]
    """

    window: int = 600
    _: KW_ONLY
    center: bool = False
    variance: bool = False
    min_window: int = 100

    random = False

    def __post_init__(self) -> None:
        check_count("window", self.window, 1)
        check_count("min_window", self.min_window, 1)

    def wrap(self, column: Column, scope: Scope) -> Column:
        return _SlidingNormalized(as_floats(self, column, scope), scope, self)


class _SlidingNormalized(InPlaceColumn):
    def __init__(self, base: Column, scope: Scope, options: SlidingCmvn) -> None:
        super().__init__(base, scope, needs_whole=True)
        self.options = options

    def change(self, pieces: Pieces, values: Array, at: Ints) -> None:
        from stoker.transforms.features._cmvn_kernels import normalize_sliding

        normalize_sliding(
            values,
            frame_size(self),
            at,
            pieces.counts,
            window=int(self.options.window),
            min_window=int(self.options.min_window),
            center=bool(self.options.center),
            variance=bool(self.options.variance),
        )
