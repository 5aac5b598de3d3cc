"""The length, sample rate and channels of many recordings, from their first bytes.

Headers are the rows of one integer array, whose columns are named in `codes`. A row of zeros stands for a
recording that cannot be read.
"""

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.core.threads import map_threads
from stoker.formats.audio import codes as c
from stoker.formats.audio import sndfile
from stoker.formats.audio.ranges import Ranges
from stoker.io.files import Files
from stoker.io.index import MOST_FAULTS

HEAD_BYTES = 512
_LONG_HEAD_BYTES = 1 << 14  # For a WAV with long notes before its samples.
_TASK_RECORDINGS = 512
_MOST_FRAMES_PER_BYTE = 1 << 13  # Silence in FLAC, the densest audio there is, stays below this.

Faults = dict[int, FormatError]


def blank_headers(count: int) -> Ints:
    return np.zeros((count, c.DATA + 1), np.int64)


def probe(
    files: Files,
    file: Ints,
    offsets: Ints,
    sizes: Ints,
    *,
    heads: tuple[Bytes, Ints, Ints] | None = None,
    piped: bool = False,
) -> tuple[Ints, Faults]:
    """Return the header of the recording in each byte range, and the error of each that has none.

    `heads` are the ranges' first bytes if the caller has them: `(data, starts, counts)`. With `piped`, a WAV
    may be shorter than it claims. More than `MOST_FAULTS` errors raise the first.
    """
    ranges = Ranges(files, *(np.ascontiguousarray(array, np.int64) for array in (file, offsets, sizes)))
    headers, faults = blank_headers(len(file)), Faults()

    def task(first: int) -> None:
        which = np.arange(first, min(first + _TASK_RECORDINGS, len(file)))
        mine = heads and (heads[0], heads[1][which].astype(np.int64), heads[2][which].astype(np.int64))
        headers[which], errors = _probe(ranges.take(which), mine, piped)
        faults.update({first + i: error for i, error in errors.items()})
        if len(faults) > MOST_FAULTS:
            raise faults[min(faults.copy())]
        advance(len(which))

    with progress("Reading audio headers", len(file)) as advance:
        firsts = range(0, len(file), _TASK_RECORDINGS)
        if len(firsts) > 1:
            map_threads(task, firsts)
        else:  # As in each fill from a manifest, where even counting the cores would show.
            task(0)
    return headers, dict(sorted(faults.items()))


def _probe(ranges: Ranges, heads: tuple[Bytes, Ints, Ints] | None, piped: bool) -> tuple[Ints, Faults]:
    from stoker.formats.audio._kernels import parse_headers

    headers, outcomes = blank_headers(len(ranges.file)), np.full(len(ranges.file), c.NEEDS_MORE)
    faults = Faults()
    if heads:
        parse_headers(*heads, ranges.sizes, piped, headers, outcomes)
    for size in (HEAD_BYTES, _LONG_HEAD_BYTES):
        if len(which := np.flatnonzero(outcomes == c.NEEDS_MORE)):
            headers[which], outcomes[which] = _parse(ranges.take(which), size, piped)
    for i in np.flatnonzero(outcomes != c.PARSED).tolist():
        try:
            headers[i] = _odd_header(ranges, i, headers[i] if outcomes[i] == c.CUT_SHORT else None)
        except FormatError as error:
            faults[i] = error.with_traceback(None)
    absurd = (headers[:, c.RATE] <= 0) | (headers[:, c.FRAMES] // _MOST_FRAMES_PER_BYTE > ranges.sizes)
    for i in set(np.flatnonzero(absurd).tolist()).difference(faults):
        frames, rate = headers[i, [c.FRAMES, c.RATE]]
        problem = (
            f"the header is damaged: it states {frames} samples at {rate} Hz in {ranges.sizes[i]} bytes."
        )
        faults[i] = ranges.error(i, problem)
    headers[list(faults)] = 0
    return headers, faults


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


def _odd_header(ranges: Ranges, i: int, cut_short: Ints | None) -> tuple[int, ...]:
    """Return the header that the kernel could not, or raise the reason."""
    file, offset, size = (int(array[i]) for array in ranges[1:])
    if size < 0:
        raise ranges.files.fault(file, offset, 0)
    if size == 0:
        raise ranges.error(i, "expected audio, but there is not one byte.")
    if cut_short is not None:
        raise ranges.error(
            i,
            f"{cut_short[c.FRAMES]} samples need {cut_short[c.FRAMES] * frame_bytes(cut_short)} bytes, "
            f"but only {size - cut_short[c.DATA]} remain. The file looks cut short; copy or write it again.",
        )
    return c.LIBRARY, *sndfile.describe(ranges, i), 0


def frame_bytes(headers: Ints) -> Ints:
    """Return the bytes in one sample of all channels of PCM, and 0 for any other coding."""
    sizes: Ints = c.SAMPLE_BYTES[headers[..., c.CODING]] * headers[..., c.CHANNELS]
    return sizes
