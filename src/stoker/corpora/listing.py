"""From what a list or manifest says to an index.

A plan needs each record's exact number of samples. A stated length that is off by one would lose a sample or
invent one, so statements are believed only where they are precise and a spot check finds them true. All other
lengths come from headers. What was believed is checked again when the record is decoded.
"""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError, amended
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import map_threads
from stoker.corpora import commands
from stoker.formats.audio import codes as c
from stoker.formats.audio.headers import Errors as Faults
from stoker.formats.audio.headers import archived, blank_headers, frame_bytes, probe
from stoker.formats.audio.ranges import Ranges
from stoker.io.files import Files
from stoker.io.index import MOST_FAULTS, Index

MOST_SECONDS = 1e8
_SPOT_CHECKS = 64
_OVERSHOOT_SECONDS = 0.5  # How far a segment may pass the end of its recording, as in Kaldi.
_ROUNDING_SECONDS = 0.1
_MOST_PRECISE_FRAMES = 1 << 21  # Beyond this, a duration that has been a float32 may be off by a sample.


@dataclass(eq=False)
class Recordings:
    """What a list says about each recording. `None`: nothing, for any of them."""

    paths: Strings
    piped: Array | None = None  # Whether the path is a command.
    offsets: Ints | None = None  # Where it starts in its file.
    seconds: Array | None = None  # NaN if not stated.
    stated: Ints | None = None  # Headers without a coding; zeros if not stated.


@dataclass(eq=False)
class Listing:
    """The records of a list. By default, record `i` is all of recording `i`."""

    ids: Strings
    recordings: Recordings
    recording: Ints | None = None
    starts: Array | None = None  # In seconds.
    # Formats give the one or the other, and round it to samples. Infinity means the end of the recording.
    ends: Array | None = None
    durations: Array | None = None
    rounded: Array | None = None  # Whether a record that nearly reaches the end of its recording means to.
    channels: Ints | None = None  # ALL_CHANNELS if not stated.
    texts: Mapping[str, Strings] = field(default_factory=dict)
    faults: Faults = field(default_factory=dict)


def ids_of(paths: Strings) -> Strings:
    """Return the shortest kind of name that tells files apart: stems, paths without endings, or paths."""
    distinct = len(paths) - len(paths.repeats())
    names = Strings.of(os.path.splitext(os.path.basename(path))[0] for path in paths)
    if len(names) - len(names.repeats()) == distinct:
        return names
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071 - URLs are no paths
    names = Strings.of(os.path.splitext(path[shared:])[0] for path in paths)
    return names if len(names) - len(names.repeats()) == distinct else Strings.of(p[shared:] for p in paths)


def index_of(listing: Listing, read_headers: bool) -> Index:
    """Return the index of a listing that has at least one record."""
    count = len(listing.ids)
    recording = np.arange(count) if listing.recording is None else listing.recording
    listed = np.setdiff1d(np.arange(count), list(listing.faults), assume_unique=True)
    uses = np.bincount(recording[listed], minlength=len(listing.recordings.paths))
    prober = _Prober(listing.recordings, uses)
    prober.settle(believe=not read_headers)
    headers, faults = prober.headers[recording], dict(listing.faults)
    for i in np.flatnonzero(np.isin(recording, list(prober.faults)))[: MOST_FAULTS + 1].tolist():
        faults.setdefault(i, prober.faults[int(recording[i])])
    ranges = prober.ranges.take(recording)
    channels = np.full(count, c.ALL_CHANNELS) if listing.channels is None else listing.channels
    for i in np.flatnonzero(channels >= headers[:, c.CHANNELS])[: MOST_FAULTS + 1].tolist():
        problem = (
            f"there is no channel {channels[i]}: the audio has {headers[i, c.CHANNELS]}, counted from 0."
        )
        faults.setdefault(i, ranges.error(i, problem))
    starts, lengths = _in_samples(listing, ranges, headers, faults)
    if len(faults) == count or len(faults) > MOST_FAULTS:
        raise amended(faults[min(faults)], key=listing.ids[min(faults)])
    bad = sorted(faults)
    headers[bad] = starts[bad] = lengths[bad] = ranges.sizes[bad] = 0
    arrays = {"file": ranges.file, "offsets": ranges.offsets, "sizes": ranges.sizes, "piped": prober.piped}
    arrays |= {"headers": headers, "starts": starts, "lengths": lengths, "channels": channels}
    for i, texts in enumerate(listing.texts.values()):
        arrays[f"text {i}"], arrays[f"text offsets {i}"] = texts.pack()
    facts = {"fields": list(listing.texts)}
    return Index(listing.ids, ranges.files, arrays, facts, {i: faults[i] for i in bad})


def _in_samples(listing: Listing, ranges: Ranges, headers: Ints, faults: Faults) -> tuple[Ints, Ints]:
    """Return the start and length of each record, and add those that miss their recording to `faults`."""
    frames, rates = headers[:, c.FRAMES], headers[:, c.RATE]
    if listing.starts is None:
        return np.zeros_like(frames), frames.copy()
    spans = listing.durations if listing.ends is None else listing.ends
    assert spans is not None
    starts = np.floor(listing.starts * rates + 0.5)
    ends = np.floor(spans * np.maximum(rates, 1) + 0.5) + (starts if listing.ends is None else 0)
    to_end = np.isinf(ends)
    if listing.rounded is not None:
        to_end |= listing.rounded & (ends < frames) & (frames - ends < _ROUNDING_SECONDS * rates)
    ends = np.where(to_end, frames, ends)
    outside = ((starts >= frames) & (starts > 0)) | (ends > frames + _OVERSHOOT_SECONDS * rates)
    for i in np.flatnonzero(outside & (rates > 0))[: MOST_FAULTS + 1].tolist():
        problem = (
            f"the record is listed from {starts[i] / rates[i]:.3f} s to {ends[i] / rates[i]:.3f} s, "
            f"but the audio ends at {frames[i] / rates[i]:.3f} s. Check the list, and that the file is whole."
        )
        faults.setdefault(i, ranges.error(i, problem))
    starts = np.minimum(starts, frames)
    return starts.astype(np.int64), (np.minimum(ends, frames) - starts).astype(np.int64)


class _Prober:
    """Finds the header of each recording that `uses` says is needed."""

    def __init__(self, recordings: Recordings, uses: Ints) -> None:
        self.recordings, self.needed = recordings, uses > 0
        self.headers, self.faults = blank_headers(len(uses)), Faults()
        paths, file = recordings.paths.unique()
        self.commands = np.zeros(len(uses), bool) if recordings.piped is None else recordings.piped
        files = Files.open(paths)
        # A command runs whenever its record is read. For many segments it runs once, into a spool.
        if len(shared := np.flatnonzero(self.commands & (uses > 1))):
            files = files.spooling({int(file[i]): self._output(i) for i in shared.tolist()})
        self.piped = np.zeros(len(paths), bool)
        self.piped[file[self.commands]] = True
        self.piped[file[shared]] = False
        offsets = np.zeros(len(uses), np.int64) if recordings.offsets is None else recordings.offsets
        sizes = files.sizes[file]
        self.ranges = Ranges(files, file, offsets, np.where(sizes < 0, -1, np.maximum(sizes - offsets, 0)))
        if len(inner := np.flatnonzero(offsets)):
            _, _, offsets[inner], self.ranges.sizes[inner] = archived(self.ranges.take(inner))
        self.needed[list(self.faults)] = False

    def _output(self, i: int) -> Iterator[bytes]:
        try:
            yield from commands.output_of(self.recordings.paths[i])
        except FormatError as error:
            self.faults[i] = error

    def settle(self, *, believe: bool) -> None:
        stated, seconds = self.recordings.stated, self.recordings.seconds
        if believe and (stated is not None or seconds is not None):
            claimed = np.zeros(len(self.needed), bool) if stated is None else stated[:, c.RATE] > 0
            claimed = claimed if seconds is None else claimed | (seconds > 0)
            present = (self.ranges.sizes > 0) & ~self.commands | self.piped[self.ranges.file]
            candidates = np.flatnonzero(self.needed & claimed & present)
            spots = candidates[:: max(math.ceil(len(candidates) / _SPOT_CHECKS), 1)]
            self._read(spots)
            spots = spots[self.headers[spots, c.RATE] > 0]
            if len(spots):
                self._believe(candidates[self.needed[candidates]], spots)
        self._read(np.flatnonzero(self.needed))

    def _believe(self, candidates: Ints, spots: Ints) -> None:
        """Take the candidates' headers from the list, if it is right about those in `spots`."""
        stated, seconds = self.recordings.stated, self.recordings.seconds
        first, sure = self.headers[spots[0]], np.ones(len(self.headers), bool)
        if stated is None:
            assert seconds is not None
            stated = np.tile(first, (len(seconds), 1))
            stated[:, c.FRAMES] = np.floor(np.nan_to_num(seconds) * first[c.RATE] + 0.5)
            # With fewer decimals than the rate has digits, rounding may have moved a duration by a sample.
            sure = np.round(seconds, len(str(first[c.RATE])) - 1) != seconds
            sure &= stated[:, c.FRAMES] < _MOST_PRECISE_FRAMES
            if size := int(frame_bytes(first)):  # The size of a PCM file betrays another rate or length.
                spare = self.ranges.sizes - stated[:, c.FRAMES] * size
                sure &= (spare == spare[spots[0]]) | self.commands
            stated[:, [c.CODING, c.DETAIL]] = 0
        facts = [c.FRAMES, c.RATE, c.CHANNELS]
        wrong = stated[spots][:, facts] != self.headers[spots][:, facts]
        if not wrong.any():
            believed = candidates[sure[candidates]]
            self.headers[believed], self.needed[believed] = stated[believed], False

    def _read(self, recordings: Ints) -> None:
        self.needed[recordings] = False
        live = self.piped[self.ranges.file[recordings]]
        for piped in (False, True):
            if len(which := recordings[~live & (self.commands[recordings] == piped)]):
                self.headers[which], faults = probe(*self.ranges.take(which), piped=piped)
                self.faults.update({int(which[i]): error for i, error in faults.items()})

        def run(i: int) -> None:
            try:
                self.headers[i] = commands.run(self.recordings.paths[i])[1][0]
            except FormatError as error:
                self.faults[i] = error.with_traceback(None)
                if len(self.faults) > MOST_FAULTS:
                    raise
            advance(1)

        with progress("Running commands to learn lengths", int(live.sum())) as advance:
            map_threads(run, recordings[live].tolist())
