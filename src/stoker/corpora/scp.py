"""Kaldi's `wav.scp`, with `segments` or `utt2dur`."""

import numpy as np

from stoker.core.arrays import Array, Ints, first_true
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.strings import Strings
from stoker.corpora import commands
from stoker.corpora.names import replaced
from stoker.corpora.recordings import MOST_SECONDS, Listing
from stoker.formats.audio import codes as c
from stoker.formats.kaldi.grammar import EXPECTED
from stoker.formats.kaldi.script import split_places
from stoker.formats.kaldi.specifiers import command_refusal
from stoker.io.files import Files
from stoker.io.lines import line_number, split_lines


class KeyedList:
    """A file of lines that start with a key."""

    def __init__(self, files: Files, file: int) -> None:
        self.name = files.paths[file]
        self.lines = split_lines(files.read_range(file), self.name)
        self.keys, self.values = self.lines.split()

    def line(self, i: int) -> int:
        return line_number(self.lines.data, int(self.lines.starts[i]))

    def error(self, i: int, problem: str) -> FormatError:
        return FormatError(problem, file=self.name, line=self.line(i), key=self.keys[i])

    def require(self, good: Array, expected: str) -> None:
        if (i := first_true(~good)) is not None:
            raise self.error(i, f"expected {expected}, but found {self.lines[i][:200]!r}.")

    def require_keys(self) -> None:
        if not len(self.keys):
            raise FormatError("the list is empty.", file=self.name)
        if len(repeats := self.keys.repeats()):
            raise self.error(repeats[0], "this key is listed twice. Remove one of the lines.")


def _numbers(strings: Strings) -> Array:
    from stoker.corpora._kernels import parse_numbers

    numbers = np.empty(len(strings))
    parse_numbers(strings.data, strings.starts, strings.ends, numbers)
    return numbers


def read_scp(inputs: Files, *, segmented: bool, allow_commands: bool) -> Listing:
    """Read a `wav.scp` and the file that may follow it in `inputs`: `segments`, or else `utt2dur`."""
    scp = KeyedList(inputs, 0)
    scp.require_keys()
    scp.require(scp.values.ends > scp.values.starts, "a key and a path")
    if segmented:
        return _segments(KeyedList(inputs, 1), scp, allow_commands=allow_commands)
    listing = _listing(scp.keys, scp, np.arange(len(scp.keys)), allow_commands=allow_commands)
    if len(inputs) > 1:
        durations = KeyedList(inputs, 1)
        seconds = _numbers(durations.values)
        durations.require((seconds >= 0) & (seconds < MOST_SECONDS), "a key and a number of seconds")
        listing.seconds = np.append(seconds, np.nan)[durations.keys.find(scp.keys)]
    return listing


def _listing(ids: Strings, scp: KeyedList, lines: Ints, *, allow_commands: bool) -> Listing:
    """Return records whose recordings are those on these lines of the scp."""
    places = split_places(scp.values)
    if places.bad is not None:
        raise scp.error(places.bad, f"expected {EXPECTED}, but found {scp.values[places.bad][:200]!r}.")
    piped, paths = np.flatnonzero(places.commands), places.paths
    if len(piped) and not allow_commands:
        raise scp.error(piped[0], f"{command_refusal(paths[piped[0]])}.")
    if places.ranges is not None:  # Audio has no rows to pick, so the brackets are part of a name.
        ends = np.where(places.ranges.max(0) < 0, paths.ends, scp.values.ends)
        paths = Strings(paths.data, paths.starts, ends)
    paths = replaced(paths, piped, Strings.of(map(commands.simplified, paths.take(piped))))
    paths, file = paths.take(lines).unique()
    listing = Listing(ids, paths, file)
    listing.piped = paths.data[paths.ends - 1] == ord("|") if len(piped) else None
    listing.offsets = places.offsets[lines] if places.offsets.any() else None
    return listing


def _segments(segments: KeyedList, scp: KeyedList, *, allow_commands: bool) -> Listing:
    segments.require_keys()
    names, rest = segments.values.split()
    start, rest = rest.split()
    end, channel = rest.split()
    starts, ends, channels = _numbers(start), _numbers(end), _numbers(channel)
    plain = channel.starts == channel.ends
    good = (abs(starts) < MOST_SECONDS) & (abs(ends) < MOST_SECONDS)
    good &= plain | ((channels >= 0) & (channels < 1 << 16) & (channels == np.floor(channels)))
    segments.require(good, "'utterance recording start end', with times in seconds, and perhaps a channel")
    ends[ends == -1] = np.inf
    recording = scp.keys.find(names)

    def fault(i: int) -> FormatError:
        problem = f"a segment cannot run from {start[i]} s to {end[i]} s."
        problem = f"the recording {names[i]!r} is not in {scp.name}." if recording[i] < 0 else problem
        return FormatError(problem, file=segments.name)

    listing = _listing(segments.keys, scp, np.maximum(recording, 0), allow_commands=allow_commands)
    bad = np.flatnonzero((recording < 0) | (starts < 0) | (ends <= starts))
    listing.faults = Faults(listing.ids).add(bad, fault)
    listing.starts, listing.ends = starts, ends
    listing.channels = np.where(plain, c.ALL_CHANNELS, channels).astype(np.int64)
    return listing
