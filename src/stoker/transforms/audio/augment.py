"""`Gain`, `AddNoise` and `Reverb`. None of them changes a length, or clips."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.seeds import uniform
from stoker.source.base import Source, check_source, table_of, traits_of
from stoker.source.column import Column, Pieces
from stoker.source.frames import InPlaceColumn, as_floats, frame_size
from stoker.source.traits import Reads
from stoker.source.transform import Scope, Transform
from stoker.transforms.audio.rates import known_rates, require_waveform
from stoker.transforms.audio.resampling import resampled
from stoker.transforms.audio.sounds import Sounds

Decibels = float | tuple[float, float]

_MOST_DECIBELS = 200
_RINGING = 128  # How many samples, at the lower rate, the resampler spreads an impulse to either side.


@dataclass(frozen=True)
class Gain(Transform):
    """Audio made louder by `db` decibels: a number, or a range to draw from for each record and epoch.

    >>> from stoker import from_arrays
    >>> from_arrays(audio=[np.float32([0.5])]).transform(audio=Gain(20))[0]["audio"].tolist()
    [5.0]
    """

    db: Decibels = (-6, 6)
    _: KW_ONLY
    probability: float = 1

    def __post_init__(self) -> None:
        _range("db", self.db)
        _check_probability(self.probability)

    @property
    def random(self) -> bool:
        return self.probability < 1 or len(set(_range("db", self.db))) > 1

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_waveform(self, column, scope)
        return _Amplified(as_floats(self, column, scope), scope, self)


@dataclass(frozen=True)
class AddNoise(Transform):
    """With this `probability`, audio gets one of the `noises`, at a signal-to-noise ratio from `snr_db`.

    The noise starts at a random place, and only the excerpt that is needed is read. One that is too short
    repeats. The ratio is that of the mean powers over the whole record.
    """

    noises: Source
    _: KW_ONLY
    snr_db: Decibels = (10, 20)
    probability: float = 0.5

    def __post_init__(self) -> None:
        check_source(self.noises)
        _range("snr_db", self.snr_db)
        _check_probability(self.probability)

    @property
    def reads(self) -> Reads:
        return traits_of(self.noises)

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_waveform(self, column, scope)
        noises = Sounds(table_of(self.noises, scope.draw), "noises")
        return _Noisy(as_floats(self, column, scope), scope, self, noises)


@dataclass(frozen=True)
class Reverb(Transform):
    """With this `probability`, audio is convolved with one of the room impulse `responses`.

    It keeps its length and its energy. The direct sound, which is the response's peak, keeps its time.
    """

    responses: Source
    _: KW_ONLY
    probability: float = 0.5

    def __post_init__(self) -> None:
        check_source(self.responses)
        _check_probability(self.probability)

    @property
    def reads(self) -> Reads:
        return traits_of(self.responses)

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_waveform(self, column, scope)
        responses = Sounds(table_of(self.responses, scope.draw), "responses")
        return _Reverberant(as_floats(self, column, scope), scope, self.probability, responses)


def _range(name: str, value: Any) -> tuple[float, float]:
    ends = np.ravel(value).astype(float).tolist()
    if len(ends) not in (1, 2) or not -_MOST_DECIBELS <= ends[0] <= ends[-1] <= _MOST_DECIBELS:
        raise ValueError(f"{name}={value!r} must be decibels: a number, or the lowest and the highest")
    return ends[0], ends[-1]


def _check_probability(probability: float) -> None:
    if not 0 <= probability <= 1:
        raise ValueError(f"{probability=} must be from 0 to 1")


def _amplitudes(decibels: tuple[float, float], draws: Array) -> list[float]:
    low, high = decibels
    return [10 ** ((low + (high - low) * draw) / 20) for draw in draws.tolist()]


def _power(samples: Array) -> float:
    from stoker.transforms.audio._kernels import energy

    return energy(np.ascontiguousarray(samples, np.float32).reshape(-1)) / max(samples.size, 1)


class _Augmented(InPlaceColumn):
    """Audio of which some records, drawn with `probability`, are changed. Subclasses write `augment`."""

    def __init__(self, base: Column, scope: Scope, probability: float, *, needs_whole: bool) -> None:
        super().__init__(base, scope, needs_whole=needs_whole)
        self.probability = probability

    def change(self, pieces: Pieces, values: Array, at: Ints) -> None:
        records = self.in_table(pieces.records)
        draws = uniform(self.scope.keys(records), 4)
        if len(chosen := np.flatnonzero((draws[:, 0] < self.probability) & (pieces.counts > 0))):
            samples = values.reshape(-1, frame_size(self))
            spans = zip(at[chosen].tolist(), pieces.counts[chosen].tolist(), strict=True)
            signals = [samples[first : first + count] for first, count in spans]
            self.augment(signals, records[chosen], draws[chosen, 1:].T)

    @abstractmethod
    def augment(self, signals: list[Array], records: Ints, draws: Array) -> None:
        """Change the (samples, channels) of these records of the table, with three rows of random numbers."""


class _Amplified(_Augmented):
    def __init__(self, base: Column, scope: Scope, gain: Gain) -> None:
        super().__init__(base, scope, gain.probability, needs_whole=False)
        self.decibels = _range("db", gain.db)

    def augment(self, signals: list[Array], records: Ints, draws: Array) -> None:
        for signal, factor in zip(signals, _amplitudes(self.decibels, draws[0]), strict=True):
            signal *= factor


class _WithSounds(_Augmented):
    def __init__(self, base: Column, scope: Scope, probability: float, sounds: Sounds) -> None:
        super().__init__(base, scope, probability, needs_whole=True)
        self.sounds, self.sample_rates = sounds, known_rates(base, len(scope.table))

    def ratios(self, records: Ints, sounds: Ints) -> Array:
        """Return each sound's rate divided by its record's. An unknown rate is taken to be the other."""
        ours, theirs = self.sample_rates[records], self.sounds.rates[sounds]
        return np.where(ours * theirs > 0, theirs / np.maximum(ours, 1), 1)

    def fitted(self, sound: Array) -> Array:
        """Return all the channels of a sound if the audio has as many, and otherwise its first."""
        return sound if sound.shape[1] == frame_size(self) else sound[:, :1]


class _Noisy(_WithSounds):
    def __init__(self, base: Column, scope: Scope, options: AddNoise, noises: Sounds) -> None:
        super().__init__(base, scope, options.probability, noises)
        self.decibels = _range("snr_db", options.snr_db)

    def augment(self, signals: list[Array], records: Ints, draws: Array) -> None:
        chosen, places, snrs = self.sounds.choose(draws[0]), draws[1], _amplitudes(self.decibels, draws[2])
        ratios = self.ratios(records, chosen)
        needed = np.ceil(ratios * [len(signal) for signal in signals]).astype(np.int64)
        for i, excerpt in enumerate(self.sounds.excerpts(chosen, needed, places)):
            signal, is_short = signals[i], len(excerpt) < needed[i]
            length = math.ceil(len(excerpt) / ratios[i]) if is_short else len(signal)
            noise = resampled(self.fitted(excerpt), ratios[i], 1, length)
            if is_short:
                noise = np.roll(noise, -int(places[i] * length), axis=0)
                noise = np.resize(noise, (len(signal), noise.shape[1]))
            if not math.isfinite(power := _power(noise)):
                raise self.sounds.error(chosen[i], "this noise has samples that are not finite")
            if power:
                noise *= math.sqrt(_power(signal) / power) / snrs[i]
                signal += noise


class _Reverberant(_WithSounds):
    def augment(self, signals: list[Array], records: Ints, draws: Array) -> None:
        chosen = self.sounds.choose(draws[0])
        ratios = self.ratios(records, chosen).tolist()
        for i, sound in enumerate(self.sounds.whole(chosen)):
            response, signal = self.fitted(sound), signals[i]
            if not 0 < _power(response) < math.inf:
                raise self.sounds.error(chosen[i], "this impulse response is silent or not finite")
            if ratios[i] != 1:  # Without room for the ringing, a peak at either end would be coloured.
                response = np.pad(response, [(round(_RINGING * max(ratios[i], 1)),) * 2, (0, 0)])
            response = resampled(response, ratios[i], 1, round(len(response) / ratios[i]))
            direct = int(np.abs(response).argmax(axis=0).min())
            wet = _convolved(signal, response[: direct + len(signal)], direct)
            if power := _power(wet):
                np.multiply(wet, math.sqrt(_power(signal) / power), out=signal)


def _convolved(signal: Array, response: Array, skip: int) -> Array:
    """Return as many samples of the convolution as `signal` has, from sample `skip` on.

    This is overlap-save, with a multiple of four blocks: SciPy transforms so many at once. Its own
    `fftconvolve` and `oaconvolve` take five times as long.
    """
    from scipy import fft

    (length, channels), overlap = signal.shape, len(response) - 1
    blocks = 4 * math.ceil(length / (4 * max(3 * overlap, 2048)))
    size = fft.next_fast_len(math.ceil(length / blocks) + overlap, real=True)
    step = size - overlap
    padded = np.zeros((channels, skip + blocks * step + overlap), np.float32)
    padded[:, overlap : overlap + length] = signal.T
    spectra = fft.rfft(np.lib.stride_tricks.sliding_window_view(padded[:, skip:], size, axis=1)[:, ::step])
    spectra *= fft.rfft(response.T, size)[:, None]
    wet: Array = fft.irfft(spectra, size, overwrite_x=True)
    return wet[:, :, overlap:].reshape(channels, -1)[:, :length].T
