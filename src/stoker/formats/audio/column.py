"""The column that decodes audio."""

from typing import Literal, NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, as_bytes, first_true
from stoker.core.errors import StokerError
from stoker.core.stream import Stream
from stoker.formats.audio import codes as c
from stoker.formats.audio import commands, sndfile
from stoker.formats.audio.headers import frame_bytes, probe
from stoker.formats.audio.ranges import Ranges
from stoker.io.files import Files
from stoker.source.column import Column, DenseColumn, Pieces
from stoker.source.file_columns import InFiles

Channel = int | Literal["mean"] | None

# Coded audio is fetched whole unless it is larger than this, plus so much for each sample that is wanted.
_WHOLE_BYTES, _WHOLE_BYTES_PER_SAMPLE = 1 << 17, 3


class Cuts(NamedTuple):
    """`counts[i]` frames from `starts[i]` of a recording, and the channel that is picked."""

    starts: Ints
    counts: Ints
    picks: Ints

    def take(self, which: Array) -> "Cuts":
        return Cuts(self.starts[which], self.counts[which], self.picks[which])


def pick_of(channel: Channel) -> int:
    """Return the `channel` option as a number."""
    if channel is None or channel == "mean":
        return c.ALL_CHANNELS if channel is None else c.MEAN_CHANNEL
    if not isinstance(channel, int | np.integer) or not 0 <= channel < 1 << 16:
        raise ValueError(f"{channel=} must be a number from 0, 'mean', or None for all channels")
    return int(channel)


def audio_column(
    files: Files, file: Ints, offsets: Ints, sizes: Ints, headers: Ints, channel: Channel = None
) -> Column:
    """Return the whole recordings in these byte ranges, given their headers from `probe`."""
    starts, picks = np.zeros(len(file), np.int64), np.full(len(file), pick_of(channel))
    ranges = Ranges(files, *(np.asarray(array, np.int64) for array in (file, offsets, sizes)))
    return AudioColumn(ranges, headers, Cuts(starts, headers[:, c.FRAMES].copy(), picks))


class AudioColumn(InFiles, DenseColumn):
    """Record `i` is cut `i` of the recording in range `i`. The files marked in `piped` are commands."""

    def __init__(self, ranges: Ranges, headers: Ints, cuts: Cuts, piped: Array | None = None) -> None:
        self.files, self.file, self.offsets, self.sizes = self._ranges = ranges
        self.headers, self.cuts, self.lengths = headers, cuts, cuts.counts
        self.piped = piped if piped is not None and piped.any() else None
        good = np.flatnonzero(headers[:, c.RATE])
        rates, width = headers[good, c.RATE], self._width(good)
        rate = int(rates[0]) if len(good) and (rates == rates[0]).all() else None
        self.stream = Stream("dense", () if width == 1 else (width,), rate=rate)
        self.sliceable = self.piped is None and bool(c.SAMPLE_BYTES[headers[good, c.CODING]].all())

    def _width(self, good: Ints) -> int:
        """Return the channels that each record has. It is the option, not a file, that is wrong otherwise."""
        channels, picks = self.headers[good, c.CHANNELS], self.cuts.picks[good]
        if (i := first_true(picks >= channels)) is not None:
            problem = f"there is no channel {picks[i]}: the audio has {channels[i]}, counted from 0."
            raise self._ranges.error(good[i], problem)
        widths = np.where(picks == c.ALL_CHANNELS, channels, 1)
        if (i := first_true(widths != widths[:1])) is not None:
            first, other = (self.files.paths[self.file[good[j]]] for j in (0, i))
            raise StokerError(
                f"the audio differs in its number of channels: {widths[0]} from {first}, but {widths[i]} "
                f"from {other}. Pass channel=0 or channel='mean'."
            )
        return int(widths[0]) if len(good) else 1

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        if not pieces.counts.all():
            pieces, at = pieces.take(pieces.counts > 0), at[pieces.counts > 0]
        records = pieces.records
        ranges, headers = self._ranges.take(records), self.headers[records]
        cuts = Cuts(self.cuts.starts[records] + pieces.starts, pieces.counts, self.cuts.picks[records])
        if self.piped is not None:
            piped = self.piped[ranges.file]
            for one in np.flatnonzero(piped)[:, None]:
                output, found = commands.run(self.files.paths[ranges.file[one[0]]])
                _check(output, headers[one], found)
                _decode(output, found, cuts.take(one), out, at[one])
            ranges, headers, cuts, at = ranges.take(~piped), headers[~piped], cuts.take(~piped), at[~piped]
        if len(unread := np.flatnonzero(headers[:, c.CODING] == c.UNREAD)):
            found, faults = probe(*ranges.take(unread))
            if faults:
                raise faults[min(faults)]
            _check(ranges.take(unread), headers[unread], found)
            headers[unread] = found
        _decode(ranges, headers, cuts, out, at)

    def ranges(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        """Return about the bytes of each record: a segment's share of its recording."""
        if self.piped is not None:
            records = records[~self.piped[self.file[records]]]
        file, offsets, sizes = super().ranges(records)
        starts, frames = self.cuts.starts[records], np.maximum(self.headers[records, c.FRAMES], 1)
        first, last = (
            (sizes * (n / frames)).astype(np.int64) for n in (starts, starts + self.cuts.counts[records])
        )
        return file, offsets + first, last - first

    def rates(self) -> Array | None:
        return self.headers[:, c.RATE]


def _check(ranges: Ranges, stated: Ints, found: Ints) -> None:
    """Raise unless recordings are what the plan took them for."""
    facts = [c.FRAMES, c.RATE, c.CHANNELS]
    if (i := first_true((stated[:, facts] != found[:, facts]).any(axis=1))) is not None:
        said, real = (
            "{} samples at {} Hz in {} channels".format(*rows[i, facts]) for rows in (stated, found)
        )
        raise ranges.error(
            i,
            f"expected {said}, but found {real}. Pass read_headers=True to take all lengths from the audio "
            "itself, and not from its list.",
        )


def _decode(ranges: Ranges, headers: Ints, cuts: Cuts, out: Array, at: Ints) -> None:
    coded = headers[:, c.CODING] == c.LIBRARY
    if coded.any():
        _decode_coded(ranges.take(coded), headers[coded], cuts.take(coded), out, at[coded])
        ranges, headers, cuts, at = ranges.take(~coded), headers[~coded], cuts.take(~coded), at[~coded]
    if len(at):
        size = frame_bytes(headers)
        offsets = ranges.offsets + headers[:, c.DATA] + cuts.starts * size
        data, bounds = ranges.files.read(ranges.file, offsets, cuts.counts * size)
        _convert(
            data, bounds, headers[:, c.CODING].copy(), headers[:, c.CHANNELS].copy(), cuts.picks, out, at
        )


def _decode_coded(ranges: Ranges, headers: Ints, cuts: Cuts, out: Array, at: Ints) -> None:
    whole = ranges.sizes <= _WHOLE_BYTES + _WHOLE_BYTES_PER_SAMPLE * cuts.counts * headers[:, c.CHANNELS]
    data, bounds = ranges.files.read(ranges.file[whole], ranges.offsets[whole], ranges.sizes[whole])
    contents = iter(np.split(data, bounds[1:-1]))
    rows = np.column_stack([cuts.starts, cuts.counts, headers[:, [c.RATE, c.CHANNELS]], at]).tolist()
    width = out[0].size
    for i, (start, count, rate, channels, first) in enumerate(rows):
        direct = channels == width
        samples = out[first : first + count] if direct else memory.empty((count, channels), np.float32)
        sndfile.decode(
            ranges, i, next(contents) if whole[i] else None, start, rate, samples.reshape(count, -1)
        )
        if not direct:
            piece = np.array([[c.FLOAT32], [channels], [cuts.picks[i]]])
            _convert(
                as_bytes(samples),
                np.array([0, samples.nbytes]),
                piece[0],
                piece[1],
                piece[2],
                out,
                at[i : i + 1],
            )


def _convert(
    data: Array, bounds: Ints, codings: Ints, channels: Ints, picks: Ints, out: Array, at: Ints
) -> None:
    from stoker.formats.audio._kernels import convert_pcm

    if not convert_pcm(data, bounds, codings, channels, picks, out.reshape(-1), at * out[0].size):
        raise IndexError("audio would be written past the end of its array")
