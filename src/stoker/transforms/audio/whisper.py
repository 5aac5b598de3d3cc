"""`WhisperMel`: the input of Whisper models."""

import functools
import math
import operator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.errors import FormatError, StokerError
from stoker.core.stream import Stream
from stoker.io.derived import summary
from stoker.source.column import Column, Computed, DenseColumn, Pieces, RecordError
from stoker.source.memory_columns import ArrayColumn
from stoker.source.transform import Scope, Transform
from stoker.transforms.audio.analysis import Analysis
from stoker.transforms.audio.rates import check_rate, first_other, rates_of, require_mono
from stoker.transforms.audio.tables import FULL_SCALE, Bands, Fourier, Framing, Signals, triangles

_RATE, _SAMPLES, _FRAMES = 16000, 480_000, 3000
_SIZE, _SHIFT, _FLOOR = 400, 160, 1e-10
_TOO_LONG = "Whisper takes 30 s at most. Cut long records, or put filter(max_seconds=30) before WhisperMel."


@dataclass(frozen=True)
class WhisperMel(Transform):
    """Whisper's features of up to 30 s of mono audio at 16 kHz, as float32 (3000, bins).

    They are those of Hugging Face's `WhisperFeatureExtractor`, transposed. `bins` is 128 for large-v3 and
    turbo, and 80 for the other models. `sample_rate` is for audio that does not know its own.

    >>> from stoker import from_arrays
    >>> source = from_arrays(audio=[np.zeros(16000, np.float32)])
    >>> source.transform(audio=WhisperMel(80, sample_rate=16000))[0]["audio"].shape
    (3000, 80)
    """

    bins: int = 80
    _: KW_ONLY
    sample_rate: int | None = None

    random = False

    def __post_init__(self) -> None:
        check_rate("sample_rate", self.sample_rate)
        if not 1 <= operator.index(self.bins) <= _SIZE // 2:
            raise ValueError(f"bins={self.bins} must be from 1 to {_SIZE // 2}; Whisper has 80 or 128")

    def wrap(self, column: Column, scope: Scope) -> Column:
        require_mono(self, column, scope)
        rates, ids = rates_of(column, scope, self.sample_rate, "sample_rate"), scope.table.ids
        if (i := first_other(rates, _RATE)) is not None:
            raise StokerError(
                f"WhisperMel needs {_RATE} Hz, but {ids[i]!r} has {rates[i]} Hz. Put Resample({_RATE}) before it."
            )
        if column.lengths is not None and summary(column.lengths).most > _SAMPLES:
            longest = int(column.lengths.argmax())
            with suppress(FormatError):  # Only reading tells whether a function has cut it.
                size = column.lengths[longest]
                if not column.exact:
                    size = len(scope.table.value(scope.name, longest))
                if size > _SAMPLES:
                    raise StokerError(f"record {ids[longest]!r} can last {size / _RATE:g} s, but {_TOO_LONG}")
        return _WhisperColumn(column, len(ids), self.bins)


def _hertz(mels: Array) -> Array:
    """Return the frequencies at points of Slaney's scale, which is linear up to 15 mels, or 1 kHz."""
    hertz: Array = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    return hertz


@functools.cache
def _analysis(bins: int) -> Analysis:
    edges = _hertz(np.linspace(0, 15 + 27 * math.log(_RATE / 2 / 1000, 6.4), bins + 2))
    filters = triangles(np.arange(_SIZE // 2) * _RATE / _SIZE, edges)
    filters *= (2 / (edges[2:] - edges[:-2]))[:, None]  # Each has the same area.
    return Analysis(
        framing=Framing(_SHIFT, (np.hanning(_SIZE + 1)[:-1] / FULL_SCALE).astype(np.float32)),
        fourier=Fourier.of(_SIZE),
        filters=Bands.of(filters),
        floors=np.full(1 + bins, _FLOOR, np.float32),
        projection=Bands.of(np.eye(1 + bins)[1:] / math.log(10)),
    )


class _WhisperColumn(Computed, DenseColumn):
    def __init__(self, base: Column, count: int, bins: int) -> None:
        self.base, self.analysis = base, _analysis(bins)
        self.stream = Stream("dense", (bins,), rate=_RATE / _SHIFT)
        self.lengths = np.broadcast_to(np.int64(_FRAMES), count)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        if (pieces.counts != _FRAMES).any():  # Every frame depends on its record's loudest.
            records, which = np.unique(pieces.records, return_inverse=True)
            whole = Pieces.whole(self, records, pieces.memo)
            ArrayColumn(whole.gather(self)[0], whole.counts).fill(pieces.of(which), out, at)
            return
        from stoker.transforms.audio._spectrum_kernels import pad_and_reflect, scale_for_whisper

        samples, bounds = self._signals(pieces)
        sizes = np.diff(bounds)
        if sizes.max(initial=0) > _SAMPLES:
            raise RecordError(f"it lasts {sizes.max() / _RATE:g} s, but {_TOO_LONG}")
        # Only the frames that touch the audio need an FFT.
        counts = np.minimum((sizes + _SIZE // 2 + _SHIFT - 1) // _SHIFT, _FRAMES)
        places = offsets_of((counts - 1) * _SHIFT + _SIZE)
        padded = memory.empty((int(places[-1]),), np.float32)
        pad_and_reflect(samples, bounds, _SIZE // 2, _SAMPLES, padded, places)
        zeros, at = np.zeros_like(counts), at.copy()
        self.analysis.write(Signals(padded, places, zeros, counts, starts=zeros), out, at)
        scale_for_whisper(out, at, counts, _FRAMES, np.float32(math.log10(_FLOOR)))

    def _signals(self, pieces: Pieces) -> tuple[Array, Ints]:
        """Return the samples of the records end to end, and their bounds."""
        if self.base.exact and self.base.lengths is not None:
            samples, bounds = Pieces.whole(self.base, pieces.records, pieces.memo).gather(self.base)
        else:
            signals = [np.ravel(signal) for signal in self.base.load(pieces.records, pieces.memo)]
            samples = np.concatenate([np.zeros(0, np.float32), *signals])
            bounds = offsets_of(np.array([len(signal) for signal in signals], np.int64))
        return np.ascontiguousarray(samples, np.float32).reshape(-1), bounds

    def rates(self) -> Array | None:
        return None
