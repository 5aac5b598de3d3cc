"""From what a list or manifest says to an index, and from that to a column."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.corpora.fields import Missing
from stoker.corpora.listed_audio import GAIN, SPEED, ListedAudio
from stoker.corpora.recordings import Listing, Recordings
from stoker.formats.audio import codes as c
from stoker.formats.audio.column import Segments
from stoker.formats.audio.headers import blank_headers
from stoker.io.derived import remembered
from stoker.io.files import Files
from stoker.io.index import Index, cached_index

_PER_RECORD = {"recording", "starts", "lengths", "channels", "changes"}
_OVERSHOOT_SECONDS = 0.5  # How far a segment may pass the end of its recording, as in Kaldi and Lhotse.
_ROUNDING_SECONDS = 0.1
_STEP_RECORDS = 1 << 16  # Times become samples in steps, so that the arrays on the way stay small.


@dataclass(frozen=True, kw_only=True)
class ListOptions:
    """What `read_audio` and `read_lhotse` were asked for. `pick` is their `channel`, as a number."""

    fields: Sequence[str] | None
    columns: Mapping[str, str]
    root: str | None
    pick: int
    missing: Missing
    allow_commands: bool
    read_headers: bool

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, get_args(Missing))

    def key(self) -> object:
        """Return those that an index depends on."""
        return self.fields, self.columns, self.root, self.allow_commands, self.read_headers


def samples_in(seconds: Array, rate: Array) -> Array:
    """Round a time as Lhotse does: half up, once the error of floating point is gone."""
    samples: Array = np.floor(np.round(seconds * rate, 8) + 0.5)
    return samples


def audio_index(kind: object, options: ListOptions, inputs: Files, build: Callable[[], Index]) -> Index:
    """Return `build()`, which extends `index_listing`, from the cache if that can be trusted."""
    build = functools.cache(build)
    index = cached_index(("audio", kind, options.key()), inputs, build)
    if index.arrays["piped"].any() and (index.faults or options.read_headers):
        return build()  # No stamp tells that a command's output has changed, or that it now works.
    return index


def column_of(index: Index, pick: int, which: Ints | None = None) -> ListedAudio:
    """Return the audio of an index, or of some of its records. `pick` is the `channel` option."""
    arrays = {
        name: index.arrays[name] if which is None else remembered(np.take, index.arrays[name], which, 0)
        for name in index.arrays.keys() & _PER_RECORD
    }
    picks = np.broadcast_to(np.int64(pick), len(arrays["starts"]))
    if (own := arrays.get("channels")) is not None:
        picks = remembered(_picks, own, pick)
    segments = Segments(arrays["starts"], arrays["lengths"], picks)
    audio = index.ranges(), index.arrays["headers"], segments, arrays["recording"]
    return ListedAudio(*audio, piped=index.arrays["piped"], changes=arrays.get("changes"))


def _picks(own: Ints, pick: int) -> Ints:
    return np.where(own == c.ALL_CHANNELS, pick, own)


def index_listing(listing: Listing, lists: Files | None, *, read_headers: bool) -> Index:
    """Return the index of a listing that was read from `lists`. Its fact: whether it has `commands`."""
    recordings = Recordings(listing, lists, believe=not read_headers)
    ranges, headers, recording = recordings.ranges, recordings.headers, recordings.of_record
    faults = Faults(listing.ids).merge(listing.faults)
    unreadable = np.flatnonzero(np.isin(recording, list(recordings.faults)))
    faults.add(unreadable, lambda i: recordings.faults[int(recording[i])])
    arrays = {"piped": recordings.piped}

    def error(record: int, problem: str) -> FormatError:
        return recordings.ranges.error(recording[record], problem)

    if (channels := listing.channels) is not None:
        arrays["channels"], counts = channels, headers[recording, c.CHANNELS]
        problem = "there is no channel {}: the audio has {}, counted from 0."
        faults.add(
            np.flatnonzero(channels >= counts), lambda i: error(i, problem.format(channels[i], counts[i]))
        )
    if listing.changes is not None:
        arrays["changes"] = listing.changes
    starts, lengths = np.zeros(len(recording), np.int64), headers[:, c.FRAMES].take(recording)
    odd, odd_headers = (
        [],
        [],
    )  # A record that is changed or bad gets a recording of its own, with another header.
    for first in range(0, len(recording), _STEP_RECORDS) if listing.starts is not None else ():
        step = slice(first, first + _STEP_RECORDS)
        own = headers.take(recording[step], axis=0)
        resampled, changed = _as_stated(listing, step, own)
        starts[step], lengths[step] = _in_samples(listing, step, own, resampled, error, faults)
        odd.append(first + np.flatnonzero(changed))
        odd_headers.append(own[changed])
    bad = np.array([*faults], np.int64)
    if sum(map(len, odd)) or len(bad):
        moved, numbers = np.concatenate([*odd, bad]), np.arange(len(headers))
        ranges, recording = ranges.take(np.append(numbers, recording[moved])), recording.copy()
        headers = np.concatenate([headers, *odd_headers, blank_headers(len(bad))])
        recording[moved] = len(numbers) + np.arange(len(moved))
        recording[bad] = np.arange(len(headers) - len(bad), len(headers))
        starts[bad] = lengths[bad] = ranges.sizes[recording[bad]] = 0
    arrays |= ranges.arrays() | {
        "headers": headers,
        "recording": recording,
        "starts": starts,
        "lengths": lengths,
    }
    facts = {"commands": bool(recordings.commands.any())}
    return Index(listing.ids, ranges.files, arrays, facts, faults.checked())


def _as_stated(listing: Listing, step: slice, headers: Ints) -> tuple[Array, Array]:
    """Give some records the headers that their list means. Tell which are resampled, and which changed at all."""
    if listing.stated is None:
        return (np.zeros(len(headers), bool),) * 2
    own = headers[:, c.RATE]
    rates = np.where(listing.stated[step, 1] > 0, listing.stated[step, 1], own)
    speeds, gains = (1, 1) if listing.changes is None else listing.changes[step][:, [SPEED, GAIN]].T
    resampled = (own > 0) & ((rates != own) | (speeds != 1))
    frames = np.floor(headers[:, c.FRAMES] / np.maximum(own, 1) / speeds * rates + 0.5)
    headers[resampled, c.FRAMES], headers[resampled, c.RATE] = frames[resampled], rates[resampled]
    headers[changed := resampled | (gains != 1), c.CODING] = c.UNREAD
    return resampled, changed


def _in_samples(
    listing: Listing,
    step: slice,
    headers: Ints,
    resampled: Array,
    error: Callable[[int, str], FormatError],
    faults: Faults,
) -> tuple[Array, Array]:
    """Return the start and length of some records, and add those that miss their recording to `faults`."""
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
        nearly = (ends < frames) & (frames - ends < _ROUNDING_SECONDS * rates)
        to_end |= listing.rounded[step] & ~resampled & nearly
    ends = np.where(to_end, frames, ends)

    def misses(record: int) -> FormatError:
        i = record - step.start
        start, end, last = np.array([starts[i], ends[i], frames[i]]) / rates[i]
        problem = (
            f"the record is listed from {start:.3f} s to {end:.3f} s, but the audio ends at {last:.3f} s."
        )
        return error(record, f"{problem} Check the list, and that the file is whole.")

    outside = ((starts >= frames) & (starts > 0)) | (ends > frames + _OVERSHOOT_SECONDS * rates)
    faults.add(step.start + np.flatnonzero(outside & (rates > 0)), misses)
    starts = np.minimum(starts, frames)
    return starts, np.where(resampled & ~outside, ends, np.minimum(ends, frames)) - starts
