"""What a list says about its records, and the headers of the recordings that it names.

A plan needs each record's exact number of samples. A stated length that is off by one would lose a sample or
invent one, so statements are believed only where they are precise and a spot check finds them true. All other
lengths come from headers. What was believed is checked again when the record is decoded.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import map_threads
from stoker.corpora import commands
from stoker.corpora.members import TarMembers
from stoker.formats.audio import codes as c
from stoker.formats.audio.column import FACTS
from stoker.formats.audio.headers import Errors, archived, blank_headers, frame_bytes, probe, require_headers
from stoker.io.files import Files
from stoker.io.index import Index, Portable, is_saving, saved_or_built
from stoker.io.index_file import blank_ids
from stoker.io.ranges import Ranges

MOST_SECONDS = 1e8
_SPOT_CHECKS = 64
_MOST_PRECISE_FRAMES = 1 << 21  # Beyond this, a duration that has been a float32 may be off by a sample.


@dataclass(eq=False)
class Listing:
    """What a list says about each of its records. `None`: nothing, for any of them."""

    ids: Strings
    paths: Strings  # Distinct.
    file: Ints
    piped: Array | None = None  # Whether a path is a command.
    offsets: Ints | None = None  # Where the recording starts in an archive.
    members: TarMembers | None = None  # Where it lies in a tar.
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


class Recordings:
    """The `ranges`, `headers` and `faults` of a listing's distinct recordings. Record `i` is of `of_record[i]`.

    `commands` marks the recordings that a command gives, and `piped` the files whose command runs at each read.
    A saved index lies beside the `lists`, or without those beside the audio.
    """

    def __init__(self, listing: Listing, lists: Files | None, *, believe: bool) -> None:
        self.listing, self.of_record = listing, listing.file
        if (offsets := listing.members.ranges.offsets if listing.members else listing.offsets) is not None:
            places = np.column_stack([listing.file, offsets])
            self.of_record = np.unique(places, axis=0, return_inverse=True)[1].reshape(-1)
        count = self.of_record.max(initial=-1) + 1
        uses = np.bincount(np.delete(self.of_record, list(listing.faults)), minlength=count)
        self._unread, self._single, self.faults = uses > 0, uses == 1, Faults(len(uses))
        self._users = np.zeros(count, np.int64)  # A record of each recording.
        self._users[self.of_record] = np.arange(len(self.of_record))
        if listing.members:
            _, self.ranges, self.headers = listing.members.take(self._users)
            self.piped, self.commands = np.zeros(len(self.ranges.files), bool), np.zeros(count, bool)
            self._read(np.flatnonzero(self._unread & (self.headers[:, c.RATE] == 0)))  # For their errors.
            return
        self._open()
        if self.commands.any():
            self._settle(believe)
            return
        files = self.ranges.files
        portable = Portable("audio", 1, self._check, _extents, data_files=(lambda: files) if lists else None)
        index = saved_or_built(len(files), lists or files, lambda: self._index(believe), portable)
        self.ranges, self.headers = index.ranges(), index.arrays["headers"]
        self.faults.merge(index.faults)

    def _open(self) -> None:
        """Give each recording the whole of its file as its range."""
        listing, file = self.listing, self.listing.file[self._users]
        others = Strings.of(listing.companions)
        files = Files.open(Strings.concat([listing.paths, others]) if others else listing.paths)
        self.piped = np.zeros(len(files), bool)
        self.piped[: len(listing.paths)] = False if listing.piped is None else listing.piped
        self.commands = self.piped[file]
        # A command runs whenever its record is read. For many segments it runs once, into a spool.
        if len(shared := np.flatnonzero(self.commands & self._unread & ~self._single)):
            files = files.spooling({int(file[i]): self._output(i, file[i]) for i in shared.tolist()})
            self.piped[file[shared]] = self._unread[list(self.faults)] = False
        self.ranges = Ranges(files, file, np.zeros(len(file), np.int64), files.sizes[file])

    def _output(self, recording: int, file: int) -> Iterator[bytes]:
        try:
            yield from commands.output_of(self.listing.paths[file])
        except FormatError as error:
            self.faults.merge({recording: error})

    def _index(self, believe: bool) -> Index:
        """Return all that takes reading, as an index that can be saved. Such a one believes nothing."""
        self._settle(believe and not is_saving())
        arrays = self.ranges.arrays() | {"headers": self.headers}
        return Index(blank_ids(len(self.headers)), self.ranges.files, arrays, faults=dict(self.faults))

    def _check(self, index: Index) -> None:
        file = self.ranges.file
        index.require("file", np.int64, file.shape, file, file)
        offsets = index.require("offsets", np.int64, file.shape, 0, 1 << 60)
        sizes = index.require("sizes", np.int64, file.shape, -1, np.maximum(self.ranges.sizes - offsets, 0))
        require_headers(index, "headers", sizes)

    def _settle(self, believe: bool) -> None:
        """Find the recordings within archives, and then all headers."""
        listing, (files, file, offsets, sizes) = self.listing, self.ranges
        if listing.offsets is not None:
            inner = np.flatnonzero((listing.offsets[self._users] > 0) & (sizes >= 0))
            starts = listing.offsets[self._users[inner]]
            rest = Ranges(files, file[inner], starts, np.maximum(sizes[inner] - starts, 0))
            _, _, offsets[inner], sizes[inner] = archived(rest)
        self.headers = blank_headers(len(file))
        claims = listing.seconds if listing.stated is None else listing.stated[:, 0]
        if believe and claims is not None:
            present = (sizes > 0) & ~self.commands | self.piped[file]
            # The header of a recording with many segments is read here, rather than with each of them.
            candidates = np.flatnonzero(self._single & (claims[self._users] > 0) & present)
            spots = candidates[:: max(math.ceil(len(candidates) / _SPOT_CHECKS), 1)]
            self._read(spots)
            if len(spots := spots[self.headers[spots, c.RATE] > 0]):
                self._believe(candidates[self._unread[candidates]], spots)
        self._read(np.flatnonzero(self._unread))

    def _claims(self, recordings: Ints, like: Ints) -> Ints:
        """Return the headers that the list states, or that a duration means for audio with the header `like`."""
        headers, users = blank_headers(len(recordings)), self._users[recordings]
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
            seconds = self.listing.seconds[self._users[candidates]]
            sure = np.round(seconds, len(str(first[c.RATE])) - 1) != seconds
            sure &= claims[:, c.FRAMES] < _MOST_PRECISE_FRAMES
        if size := int(frame_bytes(first)):  # The size of a PCM file betrays another rate or length.
            spare = self.ranges.sizes[spots[0]] - first[c.FRAMES] * size
            fits = self.ranges.sizes[candidates] == claims[:, c.FRAMES] * size + spare
            sure &= fits | self.commands[candidates]
        self.headers[candidates[sure]], self._unread[candidates[sure]] = claims[sure], False

    def _read(self, recordings: Ints) -> None:
        self._unread[recordings] = False
        live = self.piped[self.ranges.file[recordings]]
        for piped in (False, True):
            if len(which := recordings[~live & (self.commands[recordings] == piped)]):
                self.headers[which], errors = probe(self.ranges.take(which), piped=piped)
                self.faults.merge({int(which[i]): error for i, error in errors.items()})

        def run(i: int) -> None:
            try:
                self.headers[i] = commands.run(self.listing.paths[self.ranges.file[i]])[1][0]
            except FormatError as error:
                self.faults.merge({i: error.with_traceback(None)})
            advance(1)

        with progress("Running commands to learn lengths", int(live.sum())) as advance:
            map_threads(run, recordings[live].tolist())


def _extents(index: Index) -> tuple[Ints, Ints]:
    return index.arrays["file"], index.arrays["offsets"]
