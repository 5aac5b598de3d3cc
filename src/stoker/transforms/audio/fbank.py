"""`Fbank`: log mel filter banks, as Kaldi computes them."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.checks import check_choice
from stoker.core.errors import StokerError
from stoker.core.stream import Stream
from stoker.source.column import Column, Computed, DenseColumn, Memo, Pieces
from stoker.source.places import Places
from stoker.source.transform import Scope, Transform
from stoker.transforms.audio.rates import check_rate, rates_of, require_waveform

_LANES = 16  # Frames transformed at once. Their spectra just fit a first-level cache.
_MOST_WINDOW_SAMPLES = 1 << 16
_WINDOWS: dict[str, Callable[[int], Array]] = {
    "povey": lambda size: np.hanning(size) ** 0.85,
    "hanning": np.hanning,
    "hamming": np.hamming,
    "blackman": np.blackman,
    "rectangular": np.ones,
}


@dataclass(frozen=True)
class Fbank(Transform):
    """Log mel energies of mono audio, as float32 (frames, bins), like those of `compute-fbank-feats`.

    Options and defaults are Kaldi's, except that `dither` is off. Samples are first scaled to Kaldi's range,
    so `dither=1` is Kaldi's. `high_freq` of 0 or less counts from half the sample rate. `use_energy` adds a
    first column. `sample_rate` is for audio that does not know its own.

    >>> from stoker import from_arrays
    >>> source = from_arrays(audio=[np.zeros(16000, np.float32)])
    >>> source.transform(audio=Fbank(80, sample_rate=16000))[0]["audio"].shape
    (98, 80)
    """

    num_mel_bins: int = 23
    _: KW_ONLY
    sample_rate: int | None = None
    frame_length_ms: float = 25
    frame_shift_ms: float = 10
    low_freq: float = 20
    high_freq: float = 0
    window_type: Literal["povey", "hanning", "hamming", "blackman", "rectangular"] = "povey"
    preemphasis: float = 0.97
    remove_dc_offset: bool = True
    snip_edges: bool = True
    use_energy: bool = False
    dither: float = 0

    def __post_init__(self) -> None:
        check_rate("sample_rate", self.sample_rate)
        if not 3 <= operator.index(self.num_mel_bins) <= 1024:
            raise ValueError(f"num_mel_bins={self.num_mel_bins} must be from 3 to 1024")
        if not all(0 < ms < math.inf for ms in (self.frame_length_ms, self.frame_shift_ms)):
            raise ValueError("frame_length_ms and frame_shift_ms must be above 0")
        check_choice("window_type", self.window_type, _WINDOWS)
        if not 0 <= self.preemphasis <= 1:
            raise ValueError(f"preemphasis={self.preemphasis} must be from 0 to 1")
        if not 0 <= self.dither < math.inf:
            raise ValueError(f"dither={self.dither} must be 0 or more")
        if self.sample_rate:
            _design(self, self.sample_rate)

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_waveform(self, column, scope)
        if column.stream.shape not in ((), (1,)):
            raise ValueError(
                f"Fbank needs mono audio, but {scope.name!r} is {column.stream}; read it with channel=0"
            )
        rates = rates_of(column, scope, self.sample_rate, "sample_rate")
        known = np.flatnonzero(rates)
        for i in known[rates[known] != rates[known[:1]]][:1]:
            ids = scope.table.ids
            raise StokerError(
                f"Fbank needs one sample rate, but {ids[known[0]]!r} has {rates[known[0]]} Hz and {ids[i]!r} "
                f"{rates[i]} Hz. Put Resample before it."
            )
        rate = rates[known[0]].item() if len(known) else self.sample_rate or column.stream.rate or 16000
        return _FbankColumn(column, scope, self, rate)


class _Design(NamedTuple):
    """The tables that the kernel takes, in its order."""

    window: Array
    order: Ints  # Bit reversal.
    cosines: Array
    sines: Array
    band_firsts: Ints  # Band `b` weighs the FFT bins from this one ...
    band_bounds: Ints  # ... with the weights between its bounds.
    band_weights: Array


def _samples(rate: float, milliseconds: float) -> int:
    return int(rate * 0.001 * milliseconds)


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


@functools.lru_cache(maxsize=16)
def _design(options: Fbank, rate: float) -> _Design:
    size, shift = _samples(rate, options.frame_length_ms), _samples(rate, options.frame_shift_ms)
    if not (4 <= size <= _MOST_WINDOW_SAMPLES and shift >= 1):
        raise ValueError(
            f"at {rate} Hz, frames would have {size} samples and a shift of {shift}; expected 4 to "
            f"{_MOST_WINDOW_SAMPLES}, and at least 1. The options are in milliseconds."
        )
    low, high = options.low_freq, options.high_freq + (rate / 2 if options.high_freq <= 0 else 0)
    if not 0 <= low < high <= rate / 2:
        raise ValueError(f"the bands would run from {low} to {high} Hz, but the audio has 0 to {rate / 2} Hz")
    order = np.zeros(1, np.int64)
    while 2 * len(order) < size:
        order = np.concatenate([2 * order, 2 * order + 1])
    mels = _mel(np.arange(len(order)) * rate / (2 * len(order)))
    edges = np.linspace(_mel(low), _mel(high), options.num_mel_bins + 2)
    firsts, stops = np.searchsorted(mels, edges[:-2], "right"), np.searchsorted(mels, edges[2:])
    if (stops <= firsts).any():
        raise ValueError(f"num_mel_bins={options.num_mel_bins} is too many for frames of {size} samples")
    distances = np.concatenate(
        [mels[a:b] - peak for a, b, peak in zip(firsts, stops, edges[1:-1], strict=True)]
    )
    weights = 1 - abs(distances) / (edges[1] - edges[0])
    angles = -np.pi * order / len(order)
    window, cosines, sines, weights = (
        array.astype(np.float32)
        for array in (_WINDOWS[options.window_type](size), np.cos(angles), np.sin(angles), weights)
    )
    return _Design(window, order, cosines, sines, firsts, offsets_of(stops - firsts), weights)


class _FbankColumn(Computed, DenseColumn):
    def __init__(self, base: Column, scope: Scope, options: Fbank, rate: float) -> None:
        self.base, self.scope, self.options, self.design = base, scope, options, _design(options, rate)
        self.size, self.shift = len(self.design.window), _samples(rate, options.frame_shift_ms)
        self.stream = Stream(
            "dense", (options.num_mel_bins + bool(options.use_energy),), rate=rate / self.shift
        )
        self.lengths = None if base.lengths is None else self._frames(base.lengths)
        self.exact = base.exact

    def _frames(self, samples: Ints) -> Ints:
        if self.options.snip_edges:
            return np.maximum((samples - self.size) // self.shift + 1, 0)
        return (samples + self.shift // 2) // self.shift

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        if self.exact and self.lengths is not None:
            return super().load(records, memo)
        signals = [np.ravel(value) for value in self.base.load(records, memo)]
        sizes = np.array([len(signal) for signal in signals], np.int64)
        pieces = Pieces(records, np.zeros_like(sizes), self._frames(sizes), memo)
        at = offsets_of(pieces.counts)
        out = np.empty((at[-1], *self.stream.frame_shape), np.float32)
        samples = np.concatenate([np.zeros(0, np.float32), *signals])
        self._compute(samples, offsets_of(sizes), pieces.starts, pieces, out, at[:-1])
        return np.split(out, at[1:])[:-1]

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        assert self.base.lengths is not None
        # The margin holds all that a frame at either end of the record mirrors.
        margin, sizes = (
            0 if self.options.snip_edges else 2 * self.size + self.shift,
            self.base.lengths[pieces.records],
        )
        firsts = np.clip(pieces.starts * self.shift - margin, 0, sizes)
        stops = np.clip((pieces.starts + pieces.counts - 1) * self.shift + self.size + margin, firsts, sizes)
        samples, bounds = self.base.gather(Pieces(pieces.records, firsts, stops - firsts, pieces.memo))
        self._compute(samples, bounds, firsts, pieces, out, at)

    def _compute(
        self, samples: Array, bounds: Ints, firsts: Ints, pieces: Pieces, out: Array, at: Ints
    ) -> None:
        """Fill the pieces from `samples`, which hold each one's record from its sample `firsts`."""
        from stoker.transforms.audio._kernels import filter_banks

        options = self.options
        lead = 0 if options.snip_edges else self.size // 2 - self.shift // 2
        filter_banks(
            np.ascontiguousarray(samples, np.float32).reshape(-1),
            bounds,
            pieces.starts * self.shift - lead - firsts,
            pieces.starts.copy(),
            pieces.counts.copy(),
            self.scope.keys(pieces.records) if options.dither else np.zeros(0, np.uint64),
            self.shift,
            np.float32(options.dither),
            bool(options.remove_dc_offset),
            np.float32(options.preemphasis),
            *self.design,
            _LANES,
            out,
            at.copy(),
        )

    def places(self) -> Places | None:
        return self.base.places()

    def rates(self) -> Array | None:
        return None
