"""The length, sample rate and channels of many recordings, from their first bytes.

Headers are the rows of one integer array, whose columns are named in `codes`. A row of zeros stands for a
recording that cannot be read.
"""

from typing import BinaryIO

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.progress import progress
from stoker.core.threads import REMOTE_THREADS, default_threads, map_on_threads
from stoker.formats.audio import codes as c
from stoker.formats.audio import containers, ffmpeg, sndfile
from stoker.formats.audio.containers import HEAD_BYTES
from stoker.formats.audio.ranges import AGAIN, AudioError, Ranges
from stoker.io.files import Files

_LONG_HEAD_BYTES = 1 << 14  # For a WAV with long notes before its samples.
_TASK_RECORDINGS = 512
_MOST_FRAMES_PER_BYTE = 1 << 13  # Silence in FLAC, the densest audio there is, stays below this.

Heads = tuple[Bytes, Ints, Ints]  # Some data, and the start and count of each recording's first bytes in it.
Errors = dict[int, FormatError]


def blank_headers(count: int) -> Ints:
    return np.zeros((count, c.DETAIL + 1), np.int64)


def probe(
    files: Files, file: Ints, offsets: Ints, sizes: Ints, *, heads: Heads | None = None, piped: bool = False
) -> tuple[Ints, Errors]:
    """Return the header of the recording in each byte range, and the error of each that has none.

    `heads` are the ranges' first bytes if the caller has them. With `piped`, a WAV may be shorter than it
    claims. More errors than the cap on bad records raise the first.
    """
    ranges = Ranges(files, *(np.ascontiguousarray(array, np.int64) for array in (file, offsets, sizes)))

    def task(first: int) -> tuple[Ints, Errors]:
        which = np.arange(first, min(first + _TASK_RECORDINGS, len(file)))
        mine = heads and (heads[0], heads[1][which].astype(np.int64), heads[2][which].astype(np.int64))
        return _probe(ranges.take(which), mine, piped)

    if len(file) <= _TASK_RECORDINGS:  # As in each fill from a manifest, where starting threads would show.
        return task(0)
    headers, faults = blank_headers(len(file)), Faults(len(file))
    firsts = range(0, len(file), _TASK_RECORDINGS)
    threads = REMOTE_THREADS if files.is_remote else default_threads()
    with progress("Reading audio headers", len(file)) as advance:
        for first, (found, errors) in zip(firsts, map_on_threads(task, firsts, threads), strict=True):
            headers[first : first + len(found)] = found
            faults.merge(errors, first)
            advance(len(found))
    return headers, dict(faults)


def _probe(ranges: Ranges, heads: Heads | None, piped: bool) -> tuple[Ints, Errors]:
    from stoker.formats.audio._kernels import parse_headers

    headers, outcomes = blank_headers(len(ranges.file)), np.full(len(ranges.file), c.NEEDS_MORE)
    errors = Errors()
    if heads:
        parse_headers(*heads, ranges.sizes, piped, headers, outcomes)
    for size in (HEAD_BYTES, _LONG_HEAD_BYTES):
        if len(which := np.flatnonzero(outcomes == c.NEEDS_MORE)):
            headers[which], outcomes[which] = _parse(ranges.take(which), size, piped)
    for i in np.flatnonzero(outcomes != c.PARSED).tolist():
        try:
            headers[i] = _odd_header(ranges, i, headers[i], outcomes[i], piped)
        except AudioError as error:
            errors[i] = ranges.error(i, str(error))
        except FormatError as error:
            errors[i] = error.with_traceback(None)
    absurd = (headers[:, c.RATE] <= 0) | (headers[:, c.FRAMES] // _MOST_FRAMES_PER_BYTE > ranges.sizes)
    for i in set(np.flatnonzero(absurd).tolist()).difference(errors):
        frames, rate = headers[i, [c.FRAMES, c.RATE]]
        problem = f"the header states {frames} samples at {rate} Hz in {ranges.sizes[i]} bytes. {AGAIN}"
        errors[i] = ranges.error(i, problem)
    headers[list(errors)] = 0
    return headers, dict(sorted(errors.items()))


def _parse(ranges: Ranges, size: int, piped: bool) -> tuple[Ints, Ints]:
    """Read and parse the first bytes of each range. One that cannot be read comes back as FOREIGN."""
    from stoker.formats.audio._kernels import parse_headers

    headers, outcomes = blank_headers(len(ranges.file)), np.full(len(ranges.file), c.FOREIGN)
    counts = np.minimum(ranges.sizes, size)
    try:
        data, starts = ranges.files.read(ranges.file, ranges.offsets, counts)
    except FormatError:
        for half in np.array_split(np.arange(len(counts)), 2) if len(counts) > 1 else ():
            headers[half], outcomes[half] = _parse(ranges.take(half), size, piped)
    else:
        parse_headers(data, starts[:-1], counts, ranges.sizes, piped, headers, outcomes)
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
    with ranges.opened(i, _LONG_HEAD_BYTES) as stream:
        if not piped:
            containers.check_size(stream, size)
        return header if outcome == c.TRAILED else _describe(stream, size)


def _describe(stream: BinaryIO, size: int) -> tuple[int, ...]:
    head = containers.read_at(stream, 0, HEAD_BYTES)
    untagged = containers.read_at(stream, containers.after_tags(stream), HEAD_BYTES)
    ending = containers.ending_of(untagged) or containers.ending_of(head)
    if containers.needs_ffmpeg(untagged):
        return c.FFMPEG, *ffmpeg.describe(stream)
    try:
        return c.SNDFILE, *sndfile.describe(stream, size, ending)
    except sndfile.UnknownAudioError:
        if ending is None:
            raise containers.not_audio(head) from None
        if not ffmpeg.may_decode(ending):
            raise
    return c.FFMPEG, *ffmpeg.describe(stream)


def frame_bytes(headers: Ints) -> Ints:
    """Return the bytes in one sample of all channels of PCM, and 0 for any other coding."""
    sizes: Ints = c.SAMPLE_BYTES[headers[..., c.CODING]] * headers[..., c.CHANNELS]
    return sizes


def archived(ranges: Ranges) -> Ranges:
    """Return the recordings that start these ranges of Kaldi's or ESPnet's archives, without what follows."""
    offsets, sizes = ranges.offsets.copy(), ranges.sizes.copy()
    for first in range(0, len(sizes), 1 << 16):
        which = first + np.flatnonzero(sizes[first : first + (1 << 16)] >= 16)
        heads = ranges.files.read(ranges.file[which], offsets[which], np.full(len(which), 16))[0].reshape(
            -1, 16
        )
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
