"""`Resample` and `SpeedPerturb`, on libsoxr."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Hashes, Ints
from stoker.core.checks import check_choice
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.seeds import uniform
from stoker.source.column import Column, Computed, Memo
from stoker.source.table import positive_or
from stoker.source.transform import Scope, Transform
from stoker.transforms.audio.rates import check_rate, known_rates, rates_of, require_waveform

Quality = Literal["low", "medium", "high", "very high"]
_RECIPES = {"low": "LQ", "medium": "MQ", "high": "HQ", "very high": "VHQ"}


@dataclass(frozen=True)
class Resample(Transform):
    """Audio at `rate` samples a second, whatever it had. `n` samples become `n * rate / old`, rounded.

    `input_rate` is for audio that does not know its own, such as that of `from_arrays`.

    >>> from stoker import from_arrays
    >>> source = from_arrays(audio=[np.zeros(801, np.float32)])
    >>> source.transform(audio=Resample(16000, input_rate=8000))[0]["audio"].shape
    (1602,)
    """

    rate: int
    _: KW_ONLY
    input_rate: int | None = None
    quality: Quality = "high"

    random = False

    def __post_init__(self) -> None:
        check_rate("rate", self.rate or 0)
        check_rate("input_rate", self.input_rate)
        check_choice("quality", self.quality, _RECIPES)

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_waveform(self, column, scope)
        rates = rates_of(column, scope, self.input_rate, "input_rate")
        if column.stream.rate == self.rate:
            return column
        rates = lazy.rowwise(positive_or, rates, default=self.rate)
        return _Resampled(column, before=rates, after=self.rate, rate=self.rate, quality=self.quality)


@dataclass(frozen=True)
class SpeedPerturb(Transform):
    """Audio played faster or slower, pitch included, by one of `factors`, drawn for each record and epoch.

    `n` samples become `n / factor`, rounded. The sample rate stays. A source with a label for each frame is
    refused, since they would no longer fit.
    """

    factors: Sequence[float] = (0.9, 1.0, 1.1)
    _: KW_ONLY
    quality: Quality = "high"

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", tuple(np.ravel(self.factors).astype(float).tolist()))
        if not self.factors or not all(0.1 <= factor <= 10 for factor in self.factors):
            raise ValueError(f"factors={self.factors} must be from 0.1 to 10, such as (0.9, 1.0, 1.1)")
        check_choice("quality", self.quality, _RECIPES)

    @property
    def random(self) -> bool:
        return len(set(self.factors)) > 1

    @property
    def random_lengths(self) -> bool:
        return self.random

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_waveform(self, column, scope)
        if set(self.factors) != {1}:
            _refuse_frame_labels(column, scope)
        if scope.draw.bounding:
            slowest = sorted(set(self.factors))[: scope.draw.epoch + 1]
            factors = lazy.constant(slowest[-1], len(scope.table))
        else:
            factors = lazy.rowwise(_draw_factors, scope.keys(), factors=np.array(self.factors))
        return _Resampled(column, before=factors, after=1, rate=None, quality=self.quality)


def _draw_factors(keys: Hashes, *, factors: Array) -> Array:
    drawn: Array = factors[(uniform(keys, 1)[:, 0] * len(factors)).astype(int)]
    return drawn


def _refuse_frame_labels(audio: Column, scope: Scope) -> None:
    """Raise if a stream has a label for each frame. Kaldi's alignments have no rate, but their lengths tell."""
    for name, other in scope.table.columns.items():
        if other.stream.kind in ("integer", "sparse") and other.stream.timed:
            aligned = other.stream.rate is not None
            if audio.lengths is not None and other.lengths is not None:
                frames, rates = (
                    other.lengths[some := scope.table.spaced()],
                    known_rates(audio, len(scope.table)),
                )
                seconds = audio.lengths[some] / positive_or(rates[some], default=16000)
                read = (seconds > 0) & (frames > 0) & (frames.max(initial=0) > 20)
                aligned |= any(read.any() and (abs(seconds * n - frames) < 4)[read].all() for n in (50, 100))
            if aligned:
                raise StokerError(
                    f"SpeedPerturb would leave {name!r}, which has a label for each frame, out of step with "
                    f"{scope.name!r}. Drop that stream with select(), or perturb the audio before aligning it."
                )


def resampled(samples: Array, old: float, new: float, length: int, quality: Quality = "high") -> Array:
    """Return exactly `length` float32 samples, with `new` of them for every `old` of `samples`."""
    samples = np.ascontiguousarray(samples, np.float32)
    if old != new and len(samples):
        with needs_extra("audio"):
            import soxr

        samples = soxr.resample(samples, old, new, _RECIPES[quality])
    if len(samples) < length:  # Rounding once, rather than at each step, can differ by a sample or two.
        silence = np.zeros((length - len(samples), *samples.shape[1:]), np.float32)
        return np.concatenate([samples, silence])
    return samples[:length]


class _Resampled(Computed):
    """Every `before[i]` samples of record `i` become `after`. Such steps in a row are resampled as one."""

    def __init__(
        self, base: Column, *, before: Array, after: int, rate: int | None, quality: Quality
    ) -> None:
        self.stream = replace(base.stream, dtype=np.dtype(np.float32), rate=rate or base.stream.rate)
        self.lengths = (
            None if base.lengths is None else lazy.rowwise(_scaled, base.lengths, before, after=after)
        )
        self.exact, self.quality = base.exact, quality
        self.steps: list[tuple[Array, int]] = [(before, after)]
        self.base = base
        if isinstance(base, _Resampled) and base.quality == quality:
            self.base, self.steps = base.base, base.steps + self.steps

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values = self.base.load(records, memo)
        lengths = np.array([len(value) for value in values], np.int64)
        old, new = np.ones(len(records)), 1
        for before, after in self.steps:
            lengths, old, new = _scaled(lengths, before[records], after), old * before[records], new * after
        jobs = zip(values, old.tolist(), lengths.tolist(), strict=True)
        return [resampled(value, rate, new, length, self.quality) for value, rate, length in jobs]

    def rates(self) -> Array | None:
        if self.stream.rate:
            return lazy.constant(np.int64(self.stream.rate), len(self.steps[0][0]))
        return super().rates()


def _scaled(lengths: Ints, before: Array, after: int) -> Ints:
    scaled: Ints = (lengths * after / before + 0.5).astype(np.int64)
    return scaled
