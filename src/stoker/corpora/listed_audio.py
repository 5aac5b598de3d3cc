"""The audio of a list's records: it may come from commands, and need not be what the list says."""

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.corpora import commands
from stoker.formats.audio import codes as c
from stoker.formats.audio.column import FACTS, AudioColumn, Segments, decode
from stoker.formats.audio.headers import probe_batch
from stoker.io.ranges import Ranges
from stoker.transforms.audio.resampling import resampled

# The columns of a record's changes: where it starts in its file, in seconds, and two factors.
FILE_START, SPEED, GAIN = range(3)
_MOST_DRIFT_SECONDS = 0.001


class ListedAudio(AudioColumn):
    """Records whose headers may be only what a list states. Those are read when the record is.

    The files marked in `piped` are commands. A file at another rate than its header here is resampled, and so
    is a record with `changes` to its speed.
    """

    def __init__(
        self,
        ranges: Ranges,
        headers: Ints,
        cuts: Segments,
        recording: Ints,
        *,
        piped: Array,
        changes: Array | None,
    ) -> None:
        super().__init__(ranges, headers, cuts, recording)
        self.piped, self.changes = piped if piped.any() else None, changes
        self.sliceable = self.sliceable and self.piped is None

    def decode(self, records: Ints, cuts: Segments, out: Array, at: Ints) -> None:
        if self.piped is not None:
            piped = self.piped[self.file[records]]
            for one in np.flatnonzero(piped)[:, None]:
                output, found = commands.run(self.files.paths[self.file[records[one[0]]]])
                self._decode_found(output, found, records[one], cuts.take(one), out, at[one])
            records, cuts, at = records[~piped], cuts.take(~piped), at[~piped]
        ranges, headers = self.recordings.take(records), self.headers(records)
        if not len(unread := np.flatnonzero(headers[:, c.CODING] == c.UNREAD)):
            decode(ranges, headers, cuts, out, at)
            return
        headers[unread], faults = probe_batch(ranges.take(unread))
        if faults:
            raise faults[min(faults)]
        self._decode_found(ranges, headers, records, cuts, out, at)

    def _decode_found(
        self, ranges: Ranges, found: Ints, records: Ints, cuts: Segments, out: Array, at: Ints
    ) -> None:
        odd = (self.headers(records)[:, FACTS] != found[:, FACTS]).any(axis=1)
        if self.changes is not None:
            odd |= (self.changes[records, SPEED:] != 1).any(axis=1)
        if not odd.any():
            decode(ranges, found, cuts, out, at)
            return
        decode(ranges.take(~odd), found[~odd], cuts.take(~odd), out, at[~odd])
        for one in np.flatnonzero(odd)[:, None]:
            i, record = one[0], records[one[0]]
            samples = self._changed(ranges.take(one), found[one], record)
            first = cuts.starts[i] - self.cuts.starts[record]
            out[at[i] : at[i] + cuts.counts[i]] = samples[first : first + cuts.counts[i]]

    def _changed(self, recording: Ranges, found: Ints, record: int) -> Array:
        """Return a whole record at the rate, speed and volume that its list gives it."""
        frames, rate, channels = self.headers(np.array([record]))[0, FACTS]
        own_frames, own_rate, own_channels = found[0, FACTS]
        start, length = self.cuts.starts[record], self.cuts.counts[record]
        seconds, speed, gain = (start / rate, 1, 1) if self.changes is None else self.changes[record]
        drift = abs(own_frames / own_rate / speed - frames / rate)
        if channels != own_channels or drift > (_MOST_DRIFT_SECONDS if own_rate * speed != rate else 0):
            raise recording.error(
                0,
                f"expected {frames} samples at {rate} Hz in {channels} channels, but found {own_frames} "
                f"samples at {own_rate} Hz in {own_channels} channels. Pass read_headers=True to take all "
                "lengths from the audio itself, and not from its list.",
            )
        first = min(int(seconds * own_rate + 0.5), own_frames)
        count = min(int(length * own_rate * speed / rate + 0.5), own_frames - first)
        samples = np.empty((count, *self.stream.frame_shape), np.float32)
        if count:
            cut = Segments(*np.array([[first], [count], [self.cuts.picks[record]]]))
            decode(recording, found, cut, samples, np.zeros(1, np.int64))
        return resampled(samples, float(own_rate * speed), float(rate), int(length)) * np.float32(gain)

    def untouched(self, records: Ints) -> Array:
        file = self.file[records]
        # What a command puts out has not been kept, or has a header that states no true length.
        in_file = (self.files.spooled_at[file] < 0) & (self.sizes[records] > 0)
        unchanged = self.changes is None or (self.changes[records, SPEED:] == 1).all(axis=1)
        untouched: Array = super().untouched(records) & in_file & unchanged
        return untouched

    def ranges(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        file, offsets, sizes = super().ranges(records)
        return file, offsets, sizes if self.piped is None else np.where(self.piped[file], 0, sizes)
