"""FLAC through dr_flac, which takes two thirds of libsndfile's time and leaves the GIL free.

Each frame of a FLAC file starts with a sync code and its own number. So a segment of a recording is found by a
search over a few small windows, and only the frames that hold it are fetched and decoded. Beside
seeking with libsndfile, that is twice as fast for segments of 12 s, and three times for crops of 2 s.
"""

import functools
import itertools
import struct

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, first_true, offsets_of
from stoker.core.extras import needs_extra
from stoker.formats.audio import codes as c
from stoker.formats.audio.containers import JOINED
from stoker.formats.audio.errors import AGAIN
from stoker.io.ranges import Ranges

_HEADER = struct.Struct(">4sI2H6xQ16x")  # The magic, and a STREAMINFO that is the only block.
_WINDOW_FRAMES = 3
_GUESSES = 3  # After so many guesses by proportion, every other round halves the bracket.


@functools.cache
def _functions() -> Ints:
    """Return the addresses of dr_flac's functions. A kernel calls them, so a batch takes the GIL only once."""
    with needs_extra("audio"):
        from miniaudio import ffi, lib

    names = "open_memory", "read_pcm_frames_f32", "close"
    return np.array([int(ffi.cast("intptr_t", ffi.addressof(lib, f"ma_dr_flac_{name}"))) for name in names])


def decode(ranges: Ranges, headers: Ints, starts: Ints, counts: Ints, out: Array, at: Ints) -> None:
    """Write `counts[i]` frames from `starts[i]` of recording `i`, with all channels, to the flat `out[at[i]:]`."""
    requests, frames = np.array([starts, counts, headers[:, c.CHANNELS], at]).T.copy(), headers[:, c.FRAMES]
    if (whole := counts == frames).all():
        _decode_whole(ranges, frames, requests, out)
        return
    which = np.flatnonzero(~whole)
    # After damage, or bytes that only looked like a frame's start, the whole file tells which it was.
    whole[which] = ~_decode_segments(ranges.take(which), headers[which], requests[which], out)
    if whole.any():
        _decode_whole(ranges.take(whole), frames[whole], requests[whole], out)


def _decode(data: Bytes, bounds: Ints, requests: Ints, out: Array) -> Ints:
    """Return how many frames each file has. dr_flac drops a damaged block, which shows only in this."""
    from stoker.formats.audio._flac_kernels import decode_files

    totals = np.empty(len(requests), np.int64)
    decode_files(_functions(), data, bounds, requests, out, totals)
    return totals


def _decode_whole(ranges: Ranges, frames: Ints, requests: Ints, out: Array) -> None:
    totals = _decode(*ranges.read(), requests, out)
    if (i := first_true(totals != frames)) is not None:
        lacking = f"the header promises {frames[i]} samples, but some cannot be decoded. {AGAIN}"
        raise ranges.error(i, JOINED if totals[i] > frames[i] else lacking)


def _decode_segments(ranges: Ranges, headers: Ints, requests: Ints, out: Array) -> Array:
    """Decode only the frames that hold each segment, as a file of their own. Tell for which that has worked."""
    starts, counts = requests[:, :2].T.copy()
    brackets = np.zeros((len(requests), 4), np.int64)
    brackets[:, c.HIGH_BYTE], brackets[:, c.HIGH_SAMPLE] = ranges.sizes, headers[:, c.FRAMES]
    low = brackets[:, : c.HIGH_BYTE] = _search(ranges, headers, starts, brackets.copy())[:, : c.HIGH_BYTE]
    high = _search(ranges, headers, starts + counts - 1, brackets)[:, c.HIGH_BYTE :]
    sizes, frames = np.maximum(high - low, 0).T.copy()
    bounds = offsets_of(sizes + _HEADER.size)
    data = memory.empty((int(bounds[-1]),))
    ranges.files.read_into(ranges.file, ranges.offsets + low[:, 0], sizes, data, bounds + _HEADER.size)
    for first, (_, total, rate, channels, detail) in zip(bounds.tolist(), headers.tolist(), strict=False):
        facts = rate << 44 | (channels - 1) << 41 | ((detail & 255) - 1) << 36 | total
        _HEADER.pack_into(data.data, first, b"fLaC", 0x80000022, detail >> 8, detail >> 8, facts)
    requests[:, 0] -= low[:, 1]
    sound: Array = _decode(data, bounds, requests, out) == frames
    return sound


def _search(ranges: Ranges, headers: Ints, wanted: Ints, brackets: Ints) -> Ints:
    """Narrow each bracket until it is the frame that holds sample `wanted[i]`, and return them."""
    from stoker.formats.audio._flac_kernels import narrow_brackets

    blocks = headers[:, c.DETAIL] >> 8
    windows = (ranges.sizes / headers[:, c.FRAMES] * blocks * _WINDOW_FRAMES).astype(np.int64) + 1024
    live = np.arange(len(wanted))
    for turn in itertools.count():
        live = live[brackets[live, c.HIGH_SAMPLE] - brackets[live, c.LOW_SAMPLE] > blocks[live]]
        if not len(live):
            break
        mine = brackets[live]
        low, first, high, last = mine.T.copy()
        span = np.maximum(high - low, 0)
        share = 0.5 if turn >= _GUESSES and turn % 2 else (wanted[live] - first) / (last - first)
        sizes = np.minimum(windows[live], span)
        offsets = low + np.clip((span * share).astype(np.int64) - sizes // 2, 0, span - sizes)
        data, bounds = ranges.files.read(ranges.file[live], ranges.offsets[live] + offsets, sizes)
        narrow_brackets(data, bounds, offsets, headers[live], wanted[live], mine)
        windows[live[mine[:, c.HIGH_SAMPLE] - mine[:, c.LOW_SAMPLE] == last - first]] *= 4
        brackets[live], live = mine, live[sizes < span]
    return brackets
