"""`Fbank` and `Mfcc`: log mel filter banks and their cepstra, as Kaldi computes them."""

import functools
import math
import operator
import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, Self

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.checks import check_choice
from stoker.core.stream import Stream
from stoker.core.urls import public_name
from stoker.io.files import PathLike
from stoker.source.column import Column, DenseColumn, Pieces
from stoker.source.frames import FrameColumn, hops
from stoker.source.traits import Reads, Traits
from stoker.source.transform import Scope, Transform
from stoker.transforms.audio.analysis import Analysis
from stoker.transforms.audio.kaldi_config import read_options
from stoker.transforms.audio.rates import check_rate, common_rate, require_mono
from stoker.transforms.audio.tables import Bands, Fourier, Framing, Signals, triangles

_MOST_WINDOW_SAMPLES = 1 << 16
_LEAST_ENERGY = float(np.finfo(np.float32).eps)
_WINDOWS: dict[str, Callable[[int], Array]] = {
    "povey": lambda size: np.hanning(size) ** 0.85,
    "hanning": np.hanning,
    "hamming": np.hamming,
    "sine": lambda size: np.hanning(size) ** 0.5,
    "blackman": np.blackman,
    "rectangular": np.ones,
}


@dataclass(frozen=True, kw_only=True)
class _KaldiFeatures(Transform):
    """The options and steps that filter banks and cepstra have in common."""

    num_mel_bins: int = 23
    sample_rate: int | None = None
    frame_length_ms: float = 25
    frame_shift_ms: float = 10
    low_freq: float = 20
    high_freq: float = 0
    window_type: Literal["povey", "hanning", "hamming", "sine", "blackman", "rectangular"] = "povey"
    preemphasis: float = 0.97
    remove_dc_offset: bool = True
    snip_edges: bool = True
    use_energy: bool = False
    raw_energy: bool = True
    energy_floor: float = 0
    htk_compat: bool = False
    dither: float = 0
    _config: Traits | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_rate("sample_rate", self.sample_rate)
        if not 3 <= operator.index(self.num_mel_bins) <= 1024:
            raise ValueError(f"num_mel_bins={self.num_mel_bins} must be from 3 to 1024")
        if not all(0 < ms < math.inf for ms in (self.frame_length_ms, self.frame_shift_ms)):
            raise ValueError("frame_length_ms and frame_shift_ms must be above 0")
        check_choice("window_type", self.window_type, _WINDOWS)
        if not 0 <= self.preemphasis <= 1:
            raise ValueError(f"preemphasis={self.preemphasis} must be from 0 to 1")
        for name in ("dither", "energy_floor"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name}={getattr(self, name)} must be 0 or more")
        if self.sample_rate:
            _analysis(self, self.sample_rate)

    @classmethod
    def from_config(cls, path: PathLike, **options: Any) -> Self:
        """Return the transform that a file such as Kaldi's `conf/mfcc.conf` describes, but for `options`.

        As in Kaldi, the sample rate is 16000 unless it is given. `dither` is off unless it is given.
        """
        listed = read_options(path, {option.name: option.type for option in fields(cls) if option.init})
        try:
            features = cls(**{"sample_rate": 16000, **listed, **options})
        except ValueError as error:
            error.add_note(f"while following the options in {public_name(os.fspath(path))}")
            raise
        object.__setattr__(features, "_config", Traits.of(path))
        return features

    @property
    def random(self) -> bool:
        return self.dither > 0

    @property
    def reads(self) -> Reads:
        return self._config

    @abstractmethod
    def _projection(self) -> Array:
        """Return the matrix that makes the features from the log energy and the log mel energies."""

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_mono(self, column, scope)
        return _FeatureColumn(column, scope, self, common_rate(self, column, scope, self.sample_rate))


@dataclass(frozen=True)
class Fbank(_KaldiFeatures):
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

    def _projection(self) -> Array:
        matrix = np.eye(1 + self.num_mel_bins)
        if not self.use_energy:
            return matrix[1:]
        return np.roll(matrix, -1, axis=0) if self.htk_compat else matrix


@dataclass(frozen=True)
class Mfcc(_KaldiFeatures):
    """Mel cepstra of mono audio, as float32 (frames, num_ceps), like those of `compute-mfcc-feats`.

    It takes the options of `Fbank` too. `use_energy` puts the log energy in place of the first coefficient.

    >>> from stoker import from_arrays
    >>> source = from_arrays(audio=[np.zeros(16000, np.float32)])
    >>> source.transform(audio=Mfcc(sample_rate=16000))[0]["audio"].shape
    (98, 13)
    """

    num_ceps: int = 13
    _: KW_ONLY
    use_energy: bool = True
    cepstral_lifter: float = 22

    def __post_init__(self) -> None:
        if not 1 <= operator.index(self.num_ceps) <= self.num_mel_bins:
            raise ValueError(f"num_ceps={self.num_ceps} must be from 1 to num_mel_bins={self.num_mel_bins}")
        if not 0 <= self.cepstral_lifter < math.inf:
            raise ValueError(f"cepstral_lifter={self.cepstral_lifter} must be 0 or more")
        super().__post_init__()

    def _projection(self) -> Array:
        bins, lifter, orders = self.num_mel_bins, self.cepstral_lifter, np.arange(self.num_ceps)[:, None]
        matrix = np.zeros((self.num_ceps, 1 + bins))
        matrix[:, 1:] = np.cos(np.pi * orders * (np.arange(bins) + 0.5) / bins) * math.sqrt(2 / bins)
        if lifter:
            matrix *= 1 + lifter / 2 * np.sin(np.pi * orders / lifter)
        if self.use_energy:
            matrix[0] = np.eye(1, 1 + bins)
        elif not self.htk_compat:
            matrix[0] /= math.sqrt(2)
        return np.roll(matrix, -1, axis=0) if self.htk_compat else matrix


def _samples(rate: float, milliseconds: float) -> int:
    return int(rate * 0.001 * milliseconds)


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


@functools.lru_cache(maxsize=16)
def _analysis(options: _KaldiFeatures, rate: float) -> Analysis:
    size, shift = _samples(rate, options.frame_length_ms), _samples(rate, options.frame_shift_ms)
    if not (4 <= size <= _MOST_WINDOW_SAMPLES and 1 <= shift < 1 << 31):
        raise ValueError(
            f"at {rate} Hz, frames would have {size} samples and a shift of {shift}; expected 4 to "
            f"{_MOST_WINDOW_SAMPLES}, and 1 to 2**31. The options are in milliseconds."
        )
    low, high = options.low_freq, options.high_freq + (rate / 2 if options.high_freq <= 0 else 0)
    if not 0 <= low < high <= rate / 2:
        raise ValueError(f"the bands would run from {low} to {high} Hz, but the audio has 0 to {rate / 2} Hz")
    padded = 1 << (size - 1).bit_length()
    edges = np.linspace(_mel(low), _mel(high), options.num_mel_bins + 2)
    filters = triangles(_mel(np.arange(padded // 2) * rate / padded), edges)
    if not filters.any(axis=1).all():
        raise ValueError(f"num_mel_bins={options.num_mel_bins} is too many for frames of {size} samples")
    floors = [max(options.energy_floor, _LEAST_ENERGY)] + [_LEAST_ENERGY] * options.num_mel_bins
    framing = Framing(
        shift=shift,
        window=_WINDOWS[options.window_type](size).astype(np.float32),
        dither=np.float32(options.dither),
        remove_mean=bool(options.remove_dc_offset),
        emphasis=np.float32(options.preemphasis),
        raw_energy=bool(options.raw_energy),
    )
    projection = Bands.of(options._projection())
    return Analysis(framing, Fourier.of(padded), Bands.of(filters), np.array(floors, np.float32), projection)


class _FeatureColumn(FrameColumn, DenseColumn):
    def __init__(self, base: Column, scope: Scope, options: _KaldiFeatures, rate: float) -> None:
        self.analysis, self.snip_edges = _analysis(options, rate), options.snip_edges
        self.size, self.shift = len(self.analysis.framing.window), self.analysis.framing.shift
        super().__init__(base, scope)
        self.stream = Stream("dense", (len(self.analysis.projection.firsts),), rate=rate / self.shift)
        self.sliceable = False  # Single frames are better computed once and kept.

    def lengths_after(self, lengths: Ints) -> Ints:
        return hops(lengths, self.shift, spare=self.shift - self.size if self.snip_edges else self.shift // 2)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        assert self.base.lengths is not None
        # The margin holds all that a frame at either end of the record mirrors.
        margin = 0 if self.snip_edges else 2 * self.size + self.shift
        lead = 0 if self.snip_edges else self.size // 2 - self.shift // 2
        starts, counts = pieces.starts.copy(), pieces.counts.copy()
        offsets, sizes = starts * self.shift, self.base.lengths[pieces.records]
        firsts = np.minimum(np.maximum(offsets - margin, 0), sizes)
        stops = np.minimum(offsets + counts * self.shift + (self.size - self.shift + margin), sizes)
        needed = Pieces(pieces.records, firsts, np.maximum(stops - firsts, 0), pieces.memo)
        samples, bounds = needed.gather(self.base)
        samples = np.ascontiguousarray(samples, np.float32).reshape(-1)
        signals = Signals(samples, bounds, offsets - lead - firsts, counts, starts)
        if self.analysis.framing.dither:
            signals = signals._replace(keys=self.scope.keys(self.in_table(pieces.records)))
        self.analysis.write(signals, out, at.copy())

    def rates(self) -> Array | None:
        return None
