"""From what a list or manifest says to an index, and from that to a column.

A plan needs each record's exact number of samples. A stated length that is off by one would lose a sample or
invent one, so statements are believed only where they are precise and a spot check finds them true. All other
lengths come from headers. What was believed is checked again when the record is decoded.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import map_threads
from stoker.corpora import commands
from stoker.corpora.listed_audio import GAIN, SPEED, ListedAudio
from stoker.corpora.members import Members
from stoker.formats.audio import codes as c
from stoker.formats.audio.column import FACTS, Segments
from stoker.formats.audio.headers import Errors, archived, blank_headers, frame_bytes, probe
from stoker.formats.audio.ranges import Ranges
from stoker.io.files import Files
from stoker.io.index import Index, cached_index

MOST_SECONDS = 1e8
_SPOT_CHECKS = 64
_OVERSHOOT_SECONDS = 0.5  # How far a segment may pass the end of its recording, as in Kaldi and Lhotse.
_ROUNDING_SECONDS = 0.1
_MOST_PRECISE_FRAMES = 1 << 21  # Beyond this, a duration that has been a float32 may be off by a sample.
_STEP_RECORDS = 1 << 16  # Times become samples in steps, so that the arrays on the way stay small.


@dataclass(eq=False)
class Listing:
    """What a list says about each of its records. `None`: nothing, for any of them."""

    ids: Strings
    paths: Strings  # Distinct.
    file: Ints
    piped: Array | None = None  # Whether a path is a command.
    offsets: Ints | None = None  # Where the recording starts in an archive.
    members: Members | None = None  # Where it lies in a tar.
    seconds: Array | None = None  # Of the whole recording. NaN if not stated.
    stated: Array | None = None  # The recording's frames, rate and channels. Zeros if not stated.
    # Times are in seconds. Formats give ends or durations, and round them. Infinity is the recording's end.
    starts: Array | None = None
    ends: Array | None = None
    durations: Array | None = None
    in_samples: bool = False  # Whether the times count samples instead.
    rounded: Array | None = None  # Whether a record that nearly reaches the end of its recording means to.
    channels: Array | None = None  # ALL_CHANNELS if not stated.
    changes: Array | None = None  # See `ListedAudio`.
    faults: Errors = field(default_factory=dict)
    companions: Sequence[str] = ()  # Other files that the list has taken text from.


def samples_in(seconds: Array, rate: Array) -> Array:
    """Round a time as Lhotse does: half up, once the error of floating point is gone."""
    samples: Array = np.floor(np.round(seconds * rate, 8) + 0.5)
    return samples


def audio_index(options: object, inputs: Files, build: Callable[[], Index], read_headers: bool) -> Index:
    """Return `build()`, which extends `index_of`, from the cache if that can be trusted."""
    build = functools.cache(build)
    index = cached_index(("audio", options, read_headers), inputs, build)
    if index.arrays["piped"].any() and (index.faults or read_headers):
        return build()  # No stamp tells that a command's output has changed, or that it now works.
    return index


def column_of(index: Index, pick: int, which: Array | slice = slice(None)) -> ListedAudio:
    """Return the audio of an index, or of some of its records. `pick` is the `channel` option."""
    file, offsets, sizes, headers, starts, lengths = (
        index.arrays[name][which] for name in ("file", "offsets", "sizes", "headers", "starts", "lengths")
    )
    picks = np.broadcast_to(np.int64(pick), len(file))
    if (channels := index.arrays.get("channels")) is not None:
        picks = np.where(channels[which] == c.ALL_CHANNELS, picks, channels[which])
    changes = index.arrays["changes"][which] if "changes" in index.arrays else None
    ranges = Ranges(index.files, file, offsets, sizes)
    return ListedAudio(ranges, headers, Segments(starts, lengths, picks), index.arrays["piped"], changes)


def index_of(listing: Listing, read_headers: bool) -> Index:
    """Return the index of a listing. Facts: whether some audio comes from `commands`."""
    prober = _Prober(listing)
    prober.settle(believe=not read_headers)
    ranges, headers, recording = prober.ranges, prober.headers, prober.recording
    if len(headers) != len(recording) or (np.diff(recording) != 1).any():
        ranges, headers = ranges.take(recording), headers[recording]
    faults = Faults(listing.ids).merge(listing.faults)
    unreadable = np.flatnonzero(np.isin(recording, list(prober.faults)))
    faults.add(unreadable, lambda i: prober.faults[int(recording[i])])
    arrays = {"file": ranges.file, "offsets": ranges.offsets, "sizes": ranges.sizes, "piped": prober.piped}
    if (channels := listing.channels) is not None:
        arrays["channels"], problem = channels, "there is no channel {}: the audio has {}, counted from 0."
        absent = np.flatnonzero(channels >= headers[:, c.CHANNELS])
        faults.add(absent, lambda i: ranges.error(i, problem.format(channels[i], headers[i, c.CHANNELS])))
    if listing.changes is not None:
        arrays["changes"] = listing.changes
    starts, lengths = np.zeros(len(headers), np.int64), headers[:, c.FRAMES].copy()
    for first in range(0, len(headers), _STEP_RECORDS) if listing.starts is not None else ():
        step = slice(first, first + _STEP_RECORDS)
        starts[step], lengths[step] = _in_samples(listing, step, ranges, headers[step], faults)
    bad = list(faults)
    headers[bad] = starts[bad] = lengths[bad] = ranges.sizes[bad] = 0
    arrays |= {"headers": headers, "starts": starts, "lengths": lengths}
    return Index(
        listing.ids, ranges.files, arrays, {"commands": bool(prober.commands.any())}, faults.checked()
    )


def _as_stated(listing: Listing, step: slice, headers: Ints) -> Array:
    """Give the records that will be resampled the headers that they then have, and tell which they are."""
    if listing.stated is None:
        return np.zeros(len(headers), bool)
    own = headers[:, c.RATE]
    rates = np.where(listing.stated[step, 1] > 0, listing.stated[step, 1], own)
    speeds, gains = (1, 1) if listing.changes is None else listing.changes[step][:, [SPEED, GAIN]].T
    resampled: Array = (own > 0) & ((rates != own) | (speeds != 1))
    frames = np.floor(headers[:, c.FRAMES] / np.maximum(own, 1) / speeds * rates + 0.5)
    headers[resampled, c.FRAMES], headers[resampled, c.RATE] = frames[resampled], rates[resampled]
    headers[resampled | (gains != 1), c.CODING] = c.UNREAD
    return resampled


def _in_samples(
    listing: Listing, step: slice, ranges: Ranges, headers: Ints, faults: Faults
) -> tuple[Array, Array]:
    """Return the start and length of some records, and add those that miss their recording to `faults`."""
    resampled = _as_stated(listing, step, headers)
    frames, rates = headers[:, c.FRAMES], headers[:, c.RATE]
    scale = np.ones_like(rates) if listing.in_samples else np.maximum(rates, 1)
    assert listing.starts is not None
    if listing.ends is not None:  # As Kaldi rounds.
        starts, ends = (np.floor(times[step] * scale + 0.5) for times in (listing.starts, listing.ends))
    else:
        assert listing.durations is not None
        starts = samples_in(listing.starts[step], scale)
        ends = starts + samples_in(listing.durations[step], scale)
    to_end = np.isinf(ends)
    if listing.rounded is not None:
        to_end |= (
            listing.rounded[step] & ~resampled & (ends < frames) & (frames - ends < _ROUNDING_SECONDS * rates)
        )
    ends = np.where(to_end, frames, ends)

    def misses(record: int) -> FormatError:
        start, end, last = (
            samples[record - step.start] / rates[record - step.start] for samples in (starts, ends, frames)
        )
        problem = (
            f"the record is listed from {start:.3f} s to {end:.3f} s, but the audio ends at {last:.3f} s."
        )
        return ranges.error(record, f"{problem} Check the list, and that the file is whole.")

    outside = ((starts >= frames) & (starts > 0)) | (ends > frames + _OVERSHOOT_SECONDS * rates)
    faults.add(step.start + np.flatnonzero(outside & (rates > 0)), misses)
    starts = np.minimum(starts, frames)
    return starts, np.where(resampled & ~outside, ends, np.minimum(ends, frames)) - starts


class _Prober:
    """Finds the header of each recording. Record `i` is of `recording[i]`, and `users` has one for each."""

    def __init__(self, listing: Listing) -> None:
        self.listing, self.recording = listing, listing.file
        offsets = listing.members.offsets if listing.members else listing.offsets
        if offsets is not None:
            places = np.column_stack([listing.file, offsets])
            self.recording = np.unique(places, axis=0, return_inverse=True)[1].reshape(-1)
        uses = np.bincount(
            np.delete(self.recording, list(listing.faults)), minlength=self.recording.max(initial=-1) + 1
        )
        self.users = np.zeros(len(uses), np.int64)
        self.users[self.recording] = np.arange(len(self.recording))
        self.needed, self.headers, self.faults = uses > 0, blank_headers(len(uses)), Faults(len(uses))
        file = listing.file[self.users]
        if listing.members:
            files, self.headers = listing.members.files, listing.members.headers[self.users]
            self.needed &= self.headers[:, c.RATE] == 0  # Reading those again gives their errors.
        else:
            others = Strings.of(listing.companions)
            files = Files.open(Strings.concat([listing.paths, others]) if others else listing.paths)
        self.piped = np.zeros(len(files), bool)
        self.piped[: len(listing.paths)] = False if listing.piped is None else listing.piped
        self.commands, self.single = self.piped[file], uses == 1
        # A command runs whenever its record is read. For many segments it runs once, into a spool.
        if len(shared := np.flatnonzero(self.commands & (uses > 1))):
            files = files.spooling({int(file[i]): self._output(i, file[i]) for i in shared.tolist()})
            self.piped[file[shared]] = self.needed[list(self.faults)] = False
        self.ranges = self._ranges(files, file)

    def _ranges(self, files: Files, file: Ints) -> Ranges:
        if members := self.listing.members:
            return Ranges(files, file, members.offsets[self.users], members.sizes[self.users])
        offsets, sizes = np.zeros(len(file), np.int64), files.sizes[file]
        if self.listing.offsets is not None:
            inner = np.flatnonzero((self.listing.offsets[self.users] > 0) & (sizes >= 0))
            starts = self.listing.offsets[self.users[inner]]
            rest = Ranges(files, file[inner], starts, np.maximum(sizes[inner] - starts, 0))
            _, _, offsets[inner], sizes[inner] = archived(rest)
        return Ranges(files, file, offsets, sizes)

    def _output(self, recording: int, file: int) -> Iterator[bytes]:
        try:
            yield from commands.output_of(self.listing.paths[file])
        except FormatError as error:
            self.faults.merge({recording: error})

    def settle(self, *, believe: bool) -> None:
        claims = self.listing.seconds if self.listing.stated is None else self.listing.stated[:, 0]
        if believe and claims is not None and not self.listing.members:
            present = (self.ranges.sizes > 0) & ~self.commands | self.piped[self.ranges.file]
            # The header of a recording with many segments is read here, rather than with each of them.
            candidates = np.flatnonzero(self.needed & self.single & (claims[self.users] > 0) & present)
            spots = candidates[:: max(math.ceil(len(candidates) / _SPOT_CHECKS), 1)]
            self._read(spots)
            if len(spots := spots[self.headers[spots, c.RATE] > 0]):
                self._believe(candidates[self.needed[candidates]], spots)
        self._read(np.flatnonzero(self.needed))

    def _claims(self, recordings: Ints, like: Ints) -> Ints:
        """Return the headers that the list states, or that a duration means for audio with the header `like`."""
        headers, users = blank_headers(len(recordings)), self.users[recordings]
        if self.listing.stated is not None:
            headers[:, FACTS] = self.listing.stated[users]
        elif self.listing.seconds is not None:
            headers[:, FACTS] = like[FACTS]
            headers[:, c.FRAMES] = np.floor(self.listing.seconds[users] * like[c.RATE] + 0.5)
        return headers

    def _believe(self, candidates: Ints, spots: Ints) -> None:
        """Take the candidates' headers from the list, if it is right about those in `spots`."""
        first = self.headers[spots[0]]
        if (self._claims(spots, first)[:, FACTS] != self.headers[spots][:, FACTS]).any():
            return
        claims, sure = self._claims(candidates, first), np.ones(len(candidates), bool)
        if self.listing.seconds is not None:
            # With fewer decimals than the rate has digits, rounding may have moved a duration by a sample.
            seconds = self.listing.seconds[self.users[candidates]]
            sure = np.round(seconds, len(str(first[c.RATE])) - 1) != seconds
            sure &= claims[:, c.FRAMES] < _MOST_PRECISE_FRAMES
        if size := int(frame_bytes(first)):  # The size of a PCM file betrays another rate or length.
            spare = self.ranges.sizes[spots[0]] - first[c.FRAMES] * size
            fits = self.ranges.sizes[candidates] == claims[:, c.FRAMES] * size + spare
            sure &= fits | self.commands[candidates]
        self.headers[candidates[sure]], self.needed[candidates[sure]] = claims[sure], False

    def _read(self, recordings: Ints) -> None:
        self.needed[recordings] = False
        live = self.piped[self.ranges.file[recordings]]
        for piped in (False, True):
            if len(which := recordings[~live & (self.commands[recordings] == piped)]):
                self.headers[which], errors = probe(*self.ranges.take(which), piped=piped)
                self.faults.merge({int(which[i]): error for i, error in errors.items()})

        def run(i: int) -> None:
            try:
                self.headers[i] = commands.run(self.listing.paths[self.ranges.file[i]])[1][0]
            except FormatError as error:
                self.faults.merge({i: error.with_traceback(None)})
            advance(1)

        with progress("Running commands to learn lengths", int(live.sum())) as advance:
            map_threads(run, recordings[live].tolist())
