"""`SpecAugment`."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

from stoker.core.arrays import Array, Ints
from stoker.core.checks import check_count
from stoker.source.column import Column, Pieces
from stoker.source.frames import InPlaceColumn, as_floats, frame_size
from stoker.source.transform import Scope, Transform

_PAPER_BINS, _PAPER_MASK_BINS = 80, 27  # Park et al. (2019), the policy "LibriSpeech double".


@dataclass(frozen=True, kw_only=True)
class SpecAugment(Transform):
    """Mask random bands of frequency and runs of time. The masks depend on the seed, the epoch and the id.

    Each band is up to `max_bins` wide: by default 27 of 80 bins, and in proportion for other sizes. Each run
    is up to `max_frames` long, and together they cover at most `max_fraction` of a record. Masks are made
    narrower where they could otherwise hide everything. They hold `value`, a number or the record's "mean".

    Before that, `time_warp` moves one frame by up to so many frames, and stretches both sides to match.
    """

    frequency_masks: int = 2
    max_bins: int | None = None
    time_masks: int = 2
    max_frames: int = 100
    max_fraction: float = 0.2
    value: float | Literal["mean"] = 0.0
    time_warp: int = 0

    def __post_init__(self) -> None:
        for name in ("frequency_masks", "time_masks", "max_frames", "time_warp"):
            check_count(name, getattr(self, name))
        check_count("max_bins", self.max_bins or 0)
        if not 0 <= self.max_fraction < 1:
            raise ValueError(f"max_fraction={self.max_fraction} must be at least 0 and below 1")
        if not (isinstance(self.value, Real) or self.value == "mean"):
            raise ValueError(f"value={self.value!r} must be a number or 'mean'")

    def wrap(self, column: Column, scope: Scope) -> Column:
        column = as_floats(self, column, scope)
        if len(column.stream.frame_shape) != 1:
            raise ValueError(f"SpecAugment needs (frames, bins), but {scope.name!r} is {column.stream}")
        return _Masked(column, scope, self)


class _Masked(InPlaceColumn):
    def __init__(self, base: Column, scope: Scope, policy: SpecAugment) -> None:
        super().__init__(base, scope, needs_whole=policy.value == "mean" or policy.time_warp > 0)
        dim = frame_size(base)
        bins = dim * _PAPER_MASK_BINS // _PAPER_BINS if policy.max_bins is None else policy.max_bins
        self.policy, self.max_bins = policy, int(min(bins, max(dim - 1, 0) // max(policy.frequency_masks, 1)))

    def change(self, pieces: Pieces, values: Array, at: Ints) -> None:
        from stoker.transforms.features._kernels import mask, warp_time

        assert self.lengths is not None
        policy, dim, keys = self.policy, frame_size(self), self.scope.keys(self.in_table(pieces.records))
        if policy.time_warp:
            warp_time(values, dim, at, pieces.counts, keys, int(policy.time_warp))
        mask(
            values,
            dim,
            at,
            pieces.starts,
            pieces.counts,
            self.lengths[pieces.records],
            keys,
            bands=int(policy.frequency_masks),
            max_bins=self.max_bins,
            runs=int(policy.time_masks),
            max_frames=int(policy.max_frames),
            max_fraction=float(policy.max_fraction),
            value=0.0 if policy.value == "mean" else float(policy.value),
            use_mean=policy.value == "mean",
        )
