"""Kaldi's `wav.scp`, with `segments` or `utt2dur`."""

import numpy as np

from stoker.core.arrays import Array, first_true
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora import commands
from stoker.corpora.listing import MOST_SECONDS, Listing, Recordings
from stoker.formats.audio import codes as c
from stoker.formats.kaldi.specifiers import parse_rxfilename
from stoker.io.files import Files
from stoker.io.index import MOST_FAULTS
from stoker.io.lines import line_number, split_lines


class _List:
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
        for i in self.keys.repeats()[:1]:
            raise self.error(i, "this key is listed twice. Remove one of the lines.")


def _numbers(strings: Strings) -> Array:
    from stoker.formats.audio._kernels import parse_numbers

    numbers = np.empty(len(strings))
    parse_numbers(strings.data, strings.starts, strings.ends, numbers)
    return numbers


def read_scp(inputs: Files, segmented: bool, allow_commands: bool) -> Listing:
    """Read a `wav.scp` and the file that may follow it in `inputs`: `segments`, or else `utt2dur`."""
    scp = _List(inputs, 0)
    scp.require_keys()
    scp.require(scp.values.ends > scp.values.starts, "a key and a path")
    recordings = _recordings(scp, allow_commands)
    if segmented:
        return _segments(_List(inputs, 1), scp, recordings)
    if len(inputs) > 1:
        durations = _List(inputs, 1)
        seconds = _numbers(durations.values)
        durations.require((seconds >= 0) & (seconds < MOST_SECONDS), "a key and a number of seconds")
        recordings.seconds = np.append(seconds, np.nan)[durations.keys.find(scp.keys)]
    return Listing(scp.keys, recordings)


def _recordings(scp: _List, allow_commands: bool) -> Recordings:
    values = scp.values
    odd = np.flatnonzero(np.isin(values.data[values.ends - 1], list(b"|0123456789")))
    if not len(odd):
        return Recordings(values)
    paths, piped, offsets = list(values), np.zeros(len(values), bool), np.zeros(len(values), np.int64)
    for i in odd.tolist():
        try:
            place = parse_rxfilename(paths[i])
        except ValueError as error:
            raise scp.error(i, f"{error}.") from None
        if place.kind != "command":
            paths[i], offsets[i] = place.target, place.offset
        elif allow_commands:
            paths[i], piped[i] = commands.simplified(paths[i])
        else:
            raise scp.error(i, commands.refusal(paths[i]))
    return Recordings(Strings.of(paths), piped, offsets)


def _segments(segments: _List, scp: _List, recordings: Recordings) -> Listing:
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
    bad = np.flatnonzero((recording < 0) | (starts < 0) | (ends <= starts))
    faults = {}
    for i in bad[: MOST_FAULTS + 1].tolist():
        problem = f"a segment cannot run from {start[i]} s to {end[i]} s."
        problem = f"the recording {names[i]!r} is not in {scp.name}." if recording[i] < 0 else problem
        faults[i] = FormatError(problem, file=segments.name)
    picks = np.where(plain, c.ALL_CHANNELS, channels).astype(np.int64)
    return Listing(
        segments.keys, recordings, np.maximum(recording, 0), starts, ends, channels=picks, faults=faults
    )
