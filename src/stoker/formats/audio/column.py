"""The columns that decode audio, and a record's audio as a file for writers."""

from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.core import lazy, memory
from stoker.core.arrays import Array, Ints, as_bytes, first_true, offsets_of
from stoker.core.errors import StokerError
from stoker.core.stream import OBJECT, Stream
from stoker.core.strings import Strings
from stoker.formats.audio import codes as c
from stoker.formats.audio import containers, ffmpeg, flac, mp3, sndfile
from stoker.formats.audio.errors import AudioError
from stoker.formats.audio.headers import frame_bytes, probe
from stoker.io.derived import remembered, summary
from stoker.io.ranges import Ranges
from stoker.source.column import Column, DenseColumn, Memo, Pieces, ones
from stoker.source.file_columns import InFiles
from stoker.source.places import Places

Channel = int | Literal["mean"] | None

# Coded audio is fetched whole unless it is larger than this, plus so much for each sample that is wanted.
_WHOLE_BYTES, _WHOLE_BYTES_PER_SAMPLE = 1 << 17, 3
_SEEK_BUFFER_BYTES = 1 << 14
FACTS = [c.FRAMES, c.RATE, c.CHANNELS]


class Segments(NamedTuple):
    """`counts[i]` frames from `starts[i]` of a recording, and the channel that is picked."""

    starts: Ints
    counts: Ints
    picks: Ints

    def take(self, which: Array) -> "Segments":
        return Segments(self.starts[which], self.counts[which], self.picks[which])


class CodedAudio(NamedTuple):
    """The content of an audio file, its usual ending, and what its header says."""

    data: bytes
    ending: str
    frames: int
    rate: int
    channels: int


def pick_of(channel: Channel) -> int:
    """Return the `channel` option as a number."""
    if channel is None or channel == "mean":
        return c.ALL_CHANNELS if channel is None else c.MEAN_CHANNEL
    if not isinstance(channel, int | np.integer) or not 0 <= channel < 1 << 16:
        raise ValueError(f"{channel=} must be a number from 0, 'mean', or None for all channels")
    return int(channel)


def audio_column(ranges: Ranges, headers: Ints, channel: Channel = None) -> Column:
    """Return the whole recordings in these ranges, given their headers from `probe`."""
    starts, picks = (np.broadcast_to(np.int64(n), len(headers)) for n in (0, pick_of(channel)))
    frames = remembered(np.copy, headers[:, c.FRAMES])
    return AudioColumn(ranges, headers, Segments(starts, frames, picks))


class AudioColumn(InFiles, DenseColumn):
    """Record `i` is cut `i` of the recording with range and header number `recording[i]`, or else `i`."""

    def __init__(self, ranges: Ranges, headers: Ints, cuts: Segments, recording: Ints | None = None) -> None:
        self._headers, self._recording, self.cuts, self.lengths = headers, recording, cuts, cuts.counts
        ranges = Ranges(ranges.files, *map(self._by_record, ranges[1:]))
        self.files, self.file, self.offsets, self.sizes = self.recordings = ranges
        codings, rates, channels = (self._by_record(headers[:, x]) for x in (c.CODING, c.RATE, c.CHANNELS))
        found = remembered(_compare_records, codings, rates, channels, picks := cuts.picks)
        rate, width, sliceable, lacking, first, differing = found.tolist()
        if lacking >= 0:
            problem = (
                f"there is no channel {picks[lacking]}: the audio has {channels[lacking]}, counted from 0."
            )
            raise ranges.error(lacking, problem)
        if differing >= 0:  # It is the option that is wrong, rather than a file.
            other = channels[differing] if picks[differing] == c.ALL_CHANNELS else 1
            paths = [self.files.paths[self.file[i]] for i in (first, differing)]
            raise StokerError(
                f"the audio differs in its number of channels: {width} from {paths[0]}, but {other} from "
                f"{paths[1]}. Pass channel=0 or channel='mean'."
            )
        self.stream = Stream("dense", () if width == 1 else (width,), rate=rate or None)
        self.sliceable = bool(sliceable)

    def _by_record(self, values: Ints) -> Ints:
        return values if self._recording is None else lazy.taken(values, self._recording)

    def headers(self, records: Ints) -> Ints:
        return self._headers[records if self._recording is None else self._recording[records]]

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        if not pieces.counts.all():
            pieces, at = pieces.take(pieces.counts > 0), at[pieces.counts > 0]
        records = pieces.records
        cuts = Segments(self.cuts.starts[records] + pieces.starts, pieces.counts, self.cuts.picks[records])
        self.decode(records, cuts, out, at)

    def decode(self, records: Ints, cuts: Segments, out: Array, at: Ints) -> None:
        decode(self.recordings.take(records), self.headers(records), cuts, out, at)

    def rates(self) -> Array | None:
        return self._by_record(self._headers[:, c.RATE])

    def undecoded(self) -> Column | None:
        return _Originals(self)

    def untouched(self, records: Ints) -> Array:
        """Tell which records are just what their files hold."""
        headers = self.headers(records)
        whole = (self.cuts.counts[records] == headers[:, c.FRAMES]) & (headers[:, c.RATE] > 0)
        all_channels = (self.cuts.picks[records] == c.ALL_CHANNELS) | (headers[:, c.CHANNELS] == 1)
        untouched: Array = whole & all_channels
        return untouched

    def ranges(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        """Return about the bytes of each record: a segment's share of its recording."""
        file, offsets, sizes = super().ranges(records)
        (starts, counts, _), frames = self.cuts.take(records), self.headers(records)[:, c.FRAMES]
        return file, offsets + _bytes_before(starts, sizes, frames), _bytes_of(starts, counts, sizes, frames)

    def places(self) -> Places | None:
        (starts, counts, _), frames = self.cuts, self._by_record(self._headers[:, c.FRAMES])
        if self.files.read_whole or not summary(starts).most:
            return super().places()
        offsets = lazy.rowwise(np.add, self.offsets, lazy.rowwise(_bytes_before, starts, self.sizes, frames))
        sizes = lazy.rowwise(_bytes_of, starts, counts, self.sizes, frames)
        return Places(self.file, offsets, sizes, slow=self.files.is_remote)


def _compare_records(codings: Ints, rates: Ints, channels: Ints, picks: Ints) -> Ints:
    """Return the rate of all records or else 0, their channels, whether all are PCM, and three records or -1.

    Those are one that lacks its channel, the first readable one, and one whose channels differ from that one's.
    """
    good, rate = rates > 0, rates.max(initial=0)
    is_pcm = (c.SAMPLE_BYTES > 0)[codings].all(where=good)
    widths = np.where(picks == c.ALL_CHANNELS, channels, 1)
    width = 1 if (first := first_true(good)) is None else widths[first]
    records = first_true(good & (picks >= channels)), first, first_true(good & (widths != width))
    one_rate = rate * (rates == rate).all(where=good)
    return np.array([one_rate, width, is_pcm, *(-1 if record is None else record for record in records)])


def _bytes_before(starts: Ints, sizes: Array, frames: Ints) -> Ints:
    """Return about where frames lie in recordings of so many bytes and frames."""
    before: Ints = (sizes * (starts / np.maximum(frames, 1))).astype(np.int64)
    return before


def _bytes_of(starts: Ints, counts: Ints, sizes: Array, frames: Ints) -> Ints:
    first, last = _bytes_before(starts, sizes, frames), _bytes_before(starts + counts, sizes, frames)
    return np.maximum(np.minimum(last, sizes) - first, 0)


class _Originals(Column):
    """The `CodedAudio` of each record that is a whole file, and `None` for the others."""

    def __init__(self, audio: AudioColumn) -> None:
        self.audio, self.stream, self.lengths = audio, OBJECT, ones(len(audio.file))

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values: list[CodedAudio | None] = [None] * len(records)
        whole = np.flatnonzero(self.audio.untouched(records))
        ranges, headers = self.audio.recordings.take(records[whole]), self.audio.headers(records[whole])
        data, bounds = ranges.read()
        unread = headers[:, c.CODING] == c.UNREAD
        found, _ = probe(ranges, np.flatnonzero(unread), heads=Strings.packed(data, bounds))
        sound = ~unread | (found[:, FACTS] == headers[:, FACTS]).all(axis=1)
        for i in np.flatnonzero(sound).tolist():
            content = data[bounds[i] : bounds[i + 1]].tobytes()
            if ending := containers.ending_of(content):
                values[whole[i]] = CodedAudio(content, ending, *headers[i, FACTS].tolist())
        return values


def coded_audio(column: Column, records: Ints, memo: Memo) -> list[CodedAudio]:
    """Return records of any waveform as files. Whole recordings are copied, and all else is coded exactly."""
    originals = column.undecoded()
    values = originals.load(records, memo) if originals else [None] * len(records)
    others = [i for i, value in enumerate(values) if not isinstance(value, CodedAudio)]
    rates = None if column.stream.rate or not others else column.rates()
    for i, samples in zip(others, column.load(records[others], memo) if others else (), strict=True):
        rate = column.stream.rate if rates is None else rates[records[i]]
        if not rate or rate != int(rate):
            raise StokerError("audio cannot be written without its sample rate; see Resample(input_rate=)")
        channels = samples.shape[1] if samples.ndim > 1 else 1
        values[i] = CodedAudio(*sndfile.encode(samples, int(rate)), len(samples), int(rate), channels)
    return [value for value in values if value]


def decode(ranges: Ranges, headers: Ints, cuts: Segments, out: Array, at: Ints) -> None:
    """Write cut `i` of recording `i` to `out[at[i]:]`."""
    codings = np.maximum(headers[:, c.CODING], c.FLOAT64)  # All PCM goes one way.
    kinds = set(codings.tolist())
    for coding in kinds:
        step = _decode_pcm if coding == c.FLOAT64 else _decode_coded
        if len(kinds) == 1:
            step(ranges, headers, cuts, out, at)
        else:
            which = codings == coding
            step(ranges.take(which), headers[which], cuts.take(which), out, at[which])


def _decode_pcm(ranges: Ranges, headers: Ints, cuts: Segments, out: Array, at: Ints) -> None:
    size = frame_bytes(headers)
    offsets = ranges.offsets + headers[:, c.DETAIL] + cuts.starts * size
    data, bounds = ranges.files.read(ranges.file, offsets, cuts.counts * size)
    _convert(data, bounds, headers[:, c.CODING].copy(), headers[:, c.CHANNELS].copy(), cuts.picks, out, at)


def _decode_coded(ranges: Ranges, headers: Ints, cuts: Segments, out: Array, at: Ints) -> None:
    """Decode recordings of one coding: in place, or if a channel is picked by way of another array."""
    step = flac.decode if headers[0, c.CODING] == c.FLAC else _decode_each
    width, channels = out[0].size, headers[:, c.CHANNELS].copy()
    if (channels == width).all():
        step(ranges, headers, cuts.starts, cuts.counts, out.reshape(-1), at * width)
        return
    bounds = offsets_of(cuts.counts * channels)
    samples = memory.empty((int(bounds[-1]),), np.float32)
    step(ranges, headers, cuts.starts, cuts.counts, samples, bounds[:-1])
    codings = np.full(len(at), c.FLOAT32)
    _convert(as_bytes(samples), bounds * samples.itemsize, codings, channels, cuts.picks, out, at)


def _decode_each(ranges: Ranges, headers: Ints, starts: Ints, counts: Ints, out: Array, at: Ints) -> None:
    library = sndfile.decode if headers[0, c.CODING] == c.SNDFILE else ffmpeg.decode
    whole = ranges.sizes <= _WHOLE_BYTES + _WHOLE_BYTES_PER_SAMPLE * counts * headers[:, c.CHANNELS]
    data, bounds = ranges.take(whole).read()
    contents = iter(np.split(data, bounds[1:-1]))
    rows = np.column_stack([starts, counts, at, headers[:, [c.RATE, c.CHANNELS, c.DETAIL]]]).tolist()
    for i, (start, count, first, rate, channels, last_seek) in enumerate(rows):
        samples = out[first : first + count * channels].reshape(count, channels)
        try:
            if whole[i]:
                library(next(contents), start, rate, last_seek, samples)
            else:
                with ranges.opened(i, _SEEK_BUFFER_BYTES) as file:
                    if short := mp3.excerpt(ranges, i, file, start, count):
                        library(*short, rate, 0, samples)
                    else:
                        file.seek(0)
                        library(file, start, rate, last_seek, samples)
        except AudioError as error:
            raise ranges.error(i, str(error)) from None


def _convert(
    data: Array, bounds: Ints, codings: Ints, channels: Ints, picks: Ints, out: Array, at: Ints
) -> None:
    from stoker.formats.audio._kernels import convert_pcm

    if not convert_pcm(data, bounds, codings, channels, picks, out.reshape(-1), at * out[0].size):
        raise IndexError("audio would be written past the end of its array")
