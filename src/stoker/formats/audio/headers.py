"""The length, sample rate and channels of many recordings, from their first bytes.

Headers are the rows of one integer array, whose columns are named in `codes`. A row of zeros stands for a
recording that cannot be read.
"""

from typing import BinaryIO

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import REMOTE_THREADS, default_threads, map_on_threads
from stoker.formats.audio import codes as c
from stoker.formats.audio import containers, ffmpeg, sndfile
from stoker.formats.audio.containers import HEAD_BYTES
from stoker.formats.audio.errors import AGAIN, AudioError
from stoker.io.index import Index
from stoker.io.ranges import Ranges

_LONG_HEAD_BYTES = 1 << 14  # For a WAV with long notes before its samples.
_TASK_RECORDINGS = 512
_MOST_FRAMES_PER_BYTE = 1 << 13  # Silence in FLAC, the densest audio there is, stays below this.
_LIMITS = np.array([c.FFMPEG, 1 << 42, 1 << 32, 1 << 16, 1 << 62])  # Of each column.

Errors = dict[int, FormatError]


def blank_headers(count: int) -> Ints:
    return np.zeros((count, c.DETAIL + 1), np.int64)


def probe(
    ranges: Ranges, only: Ints | None = None, *, heads: Strings | None = None, piped: bool = False
) -> tuple[Ints, Errors]:
    """Return the header of the recording in each range, and the error of each that has none.

    The ranges that `only` leaves out get blank headers. `heads` are the ranges' first bytes if the caller has
    them. With `piped`, a WAV may be shorter than it claims. More errors than the cap on bad records raise.
    """
    wanted = np.arange(len(ranges.file)) if only is None else only
    headers, faults = blank_headers(len(ranges.file)), Faults(len(ranges.file))

    def task(which: Ints) -> Errors:
        headers[which], errors = probe_batch(ranges.take(which), heads and heads.take(which), piped=piped)
        return {int(which[i]): error for i, error in errors.items()}

    if len(wanted) <= _TASK_RECORDINGS:
        return headers, task(wanted)
    tasks = np.split(wanted, range(_TASK_RECORDINGS, len(wanted), _TASK_RECORDINGS))
    threads = REMOTE_THREADS if ranges.files.is_remote else default_threads()
    with progress("Reading audio headers", len(wanted)) as advance:
        for which, errors in zip(tasks, map_on_threads(task, tasks, threads), strict=True):
            faults.merge(errors)
            advance(len(which))
    return headers, dict(faults)


def probe_batch(ranges: Ranges, heads: Strings | None = None, *, piped: bool = False) -> tuple[Ints, Errors]:
    """Do what `probe` does in one go, on this thread and without the cap on errors."""
    headers, outcomes = _parse(ranges, HEAD_BYTES, piped, heads)
    errors = Errors()
    for size in [HEAD_BYTES, _LONG_HEAD_BYTES] if heads else [_LONG_HEAD_BYTES]:
        if len(which := (outcomes == c.NEEDS_MORE).nonzero()[0]):
            headers[which], outcomes[which] = _parse(ranges.take(which), size, piped)
    for i in outcomes.nonzero()[0].tolist():
        try:
            headers[i] = _odd_header(ranges, i, headers[i], outcomes[i], piped)
        except AudioError as error:
            errors[i] = ranges.error(i, str(error))
        except FormatError as error:
            errors[i] = error.with_traceback(None)
    absurd = (headers[:, c.RATE] <= 0) | (headers[:, c.FRAMES] // _MOST_FRAMES_PER_BYTE > ranges.sizes)
    for i in set(absurd.nonzero()[0].tolist()).difference(errors):
        frames, rate = headers[i, [c.FRAMES, c.RATE]]
        problem = f"the header states {frames} samples at {rate} Hz in {ranges.sizes[i]} bytes. {AGAIN}"
        errors[i] = ranges.error(i, problem)
    if errors:
        headers[list(errors)] = 0
    return headers, dict(sorted(errors.items()))


def _parse(ranges: Ranges, size: int, piped: bool, heads: Strings | None = None) -> tuple[Ints, Ints]:
    """Parse the first bytes of each range. One that cannot be read comes back as FOREIGN."""
    from stoker.formats.audio._kernels import parse_headers

    headers, outcomes = blank_headers(len(ranges.file)), np.full(len(ranges.file), c.FOREIGN)
    try:
        heads = heads or Strings.packed(*ranges._replace(sizes=np.minimum(ranges.sizes, size)).read())
    except FormatError:
        for half in np.array_split(np.arange(len(headers)), 2) if len(headers) > 1 else ():
            headers[half], outcomes[half] = _parse(ranges.take(half), size, piped)
    else:
        counts = heads.ends - heads.starts
        parse_headers(heads.data, heads.starts, counts, ranges.sizes, piped, headers, outcomes)
    return headers, outcomes


def _odd_header(ranges: Ranges, i: int, header: Ints, outcome: int, piped: bool) -> Ints | tuple[int, ...]:
    """Return the header that the kernel could not settle, or raise the reason."""
    file, offset, size = (int(array[i]) for array in ranges[1:])
    if size < 0:
        raise ranges.files.fault(file, offset, 0)
    if size == 0:
        raise AudioError("expected audio, but there is not one byte.")
    if outcome == c.CUT_SHORT:
        raise AudioError(
            f"{header[c.FRAMES]} samples need {header[c.FRAMES] * frame_bytes(header)} bytes, "
            f"but only {size - header[c.DETAIL]} remain. {AGAIN}"
        )
    with ranges.opened(i, _LONG_HEAD_BYTES) as opened:
        if not piped:
            containers.check_size(opened, size)
        return header if outcome == c.TRAILED else _describe(opened, size)


def _describe(opened: BinaryIO, size: int) -> tuple[int, ...]:
    head = containers.read_at(opened, 0, HEAD_BYTES)
    untagged = containers.read_at(opened, containers.after_tags(opened), HEAD_BYTES)
    ending = containers.ending_of(untagged) or containers.ending_of(head)
    if containers.needs_ffmpeg(untagged):
        return c.FFMPEG, *ffmpeg.describe(opened)
    try:
        return c.SNDFILE, *sndfile.describe(opened, size, ending)
    except sndfile.UnknownAudioError:
        if ending is None:
            raise containers.not_audio(head) from None
        if not ffmpeg.may_decode(ending):
            raise
    return c.FFMPEG, *ffmpeg.describe(opened)


def frame_bytes(headers: Ints) -> Ints:
    """Return the bytes in one sample of all channels of PCM, and 0 for any other coding."""
    sizes: Ints = c.SAMPLE_BYTES[headers[..., c.CODING]] * headers[..., c.CHANNELS]
    return sizes


def require_headers(index: Index, name: str, sizes: Ints) -> None:
    """Raise `ValueError` unless a saved index has headers that `probe` could have given for these sizes."""
    headers = index.require(name, np.int64, (len(sizes), c.DETAIL + 1), 0, _LIMITS)
    good = headers[:, c.RATE] > 0
    headers, sizes = headers[good], sizes[good]
    sound = (headers[:, c.CHANNELS] > 0) & (headers[:, c.CODING] != c.UNREAD)
    sound &= headers[:, c.FRAMES] // _MOST_FRAMES_PER_BYTE <= sizes
    pcm_bytes = headers[:, c.FRAMES] * frame_bytes(headers)
    if not (sound & ((pcm_bytes == 0) | (headers[:, c.DETAIL] + pcm_bytes <= sizes))).all():
        raise ValueError("its audio headers are damaged")


def archived(ranges: Ranges) -> Ranges:
    """Return the recordings that start these ranges of Kaldi's or ESPnet's archives, without what follows."""
    offsets, sizes = ranges.offsets.copy(), ranges.sizes.copy()
    for first in range(0, len(sizes), 1 << 16):
        which = first + np.flatnonzero(sizes[first : first + (1 << 16)] >= 16)
        data, _ = ranges.files.read(ranges.file[which], offsets[which], np.full(len(which), 16))
        heads = data.reshape(-1, 16)
        riff = heads[:, 4:8].copy().view("<u4")[:, 0].astype(np.int64)
        wav = (heads[:, :4] == list(b"RIFF")).all(axis=1) & (riff >= 36)
        sizes[which[wav]] = np.minimum(sizes[which], riff + 8)[wav]
        # ESPnet writes "AUDIO", the bytes of the size, the size, and then a file of any format.
        coded = (heads[:, :5] == list(b"AUDIO")).all(axis=1) & (heads[:, 5] <= 7)
        which, widths = which[coded], heads[coded, 5].astype(np.int64)
        lengths = heads[coded, 6:14].copy().view("<i8")[:, 0] & ((1 << 8 * widths) - 1)
        offsets[which] += 6 + widths
        sizes[which] = np.minimum(sizes[which] - 6 - widths, lengths)
    return Ranges(ranges.files, ranges.file, offsets, sizes)
