"""FLAC through dr_flac, which takes two thirds of libsndfile's time and leaves the GIL free.

Each frame of a FLAC file starts with a sync code and its own number. So a part of a recording is found by a
search over a few small windows, and only the frames that hold it are fetched and decoded.
"""

import functools
import itertools
import struct
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, offsets_of
from stoker.core.extras import needs_extra
from stoker.formats.audio import codes as c
from stoker.formats.audio.containers import JOINED
from stoker.formats.audio.ranges import AGAIN, Ranges

_HEADER = struct.Struct(">4sI2H6xQ16x")  # The magic, and a STREAMINFO that is the only block.
_WINDOW_FRAMES = 3
_GUESSES = 3  # After so many guesses by proportion, every other round halves the bracket.


@functools.cache
def _library() -> tuple[Any, Any]:
    with needs_extra("audio"):
        import miniaudio
    return miniaudio.ffi, miniaudio.lib


def decode(ranges: Ranges, headers: Ints, starts: Ints, outs: list[Array]) -> None:
    """Fill `outs[i]`, of shape (frames, channels), from frame `starts[i]` of recording `i`."""
    whole = np.fromiter(map(len, outs), np.int64, len(outs)) == headers[:, c.FRAMES]
    if whole.all():
        _decode_whole(ranges, outs)
        return
    _decode_whole(ranges.take(whole), list(itertools.compress(outs, whole)))
    _decode_parts(
        ranges.take(~whole), headers[~whole], starts[~whole], list(itertools.compress(outs, ~whole))
    )


def _decode(content: Bytes, out: Array) -> int:
    """Return how many more frames `content` has than `out`: 0 if all is well. dr_flac drops a damaged block."""
    ffi, lib = _library()
    if not (decoder := lib.ma_dr_flac_open_memory(ffi.from_buffer(content), len(content), ffi.NULL)):
        return -1
    try:
        count = lib.ma_dr_flac_read_pcm_frames_f32(decoder, len(out), ffi.from_buffer("float[]", out))
        return int(count - len(out) or lib.ma_dr_flac_read_pcm_frames_f32(decoder, 1, ffi.NULL))
    finally:
        lib.ma_dr_flac_close(decoder)


def _decode_whole(ranges: Ranges, outs: list[Array]) -> None:
    data, bounds = ranges.read()
    for i, (first, last) in enumerate(itertools.pairwise(bounds.tolist())):
        content, out = data[first:last], outs[i]
        # dr_flac writes as many channels as the bytes state, whatever an index has said of them.
        fits = len(content) > 20 and (content.item(20) >> 1 & 7) + 1 == out.shape[1]
        if surplus := _decode(content, out) if fits else -1:
            lacking = f"the header promises {len(out)} samples, but some cannot be decoded. {AGAIN}"
            raise ranges.error(i, JOINED if surplus > 0 else lacking)


def _decode_parts(ranges: Ranges, headers: Ints, starts: Ints, outs: list[Array]) -> None:
    everything = np.zeros((len(outs), 4), np.int64)
    everything[:, c.HIGH_BYTE], everything[:, c.HIGH_SAMPLE] = ranges.sizes, headers[:, c.FRAMES]
    low = _search(ranges, headers, starts, everything.copy())[:, : c.HIGH_BYTE]
    everything[:, : c.HIGH_BYTE] = low
    high = _search(ranges, headers, starts + [len(out) - 1 for out in outs], everything)[:, c.HIGH_BYTE :]
    sizes, counts = np.maximum(high - low, 0).T.copy()
    bounds = offsets_of(sizes + _HEADER.size)
    data = memory.empty((int(bounds[-1]),))
    ranges.files.read_into(ranges.file, ranges.offsets + low[:, 0], sizes, data, bounds + _HEADER.size)
    rows = np.column_stack([headers, counts, starts - low[:, 1], bounds[:-1], bounds[1:]]).tolist()
    for i, (_, frames, rate, channels, detail, count, skip, first, last) in enumerate(rows):
        facts = rate << 44 | (channels - 1) << 41 | ((detail & 255) - 1) << 36 | frames
        _HEADER.pack_into(data.data, first, b"fLaC", 0x80000022, detail >> 8, detail >> 8, facts)
        samples = memory.empty((count, channels), np.float32)
        if _decode(data[first:last], samples):  # Damage, or bytes that only looked like a frame's start.
            samples, skip = memory.empty((frames, channels), np.float32), starts[i]
            _decode_whole(ranges.take(np.array([i])), [samples])
        outs[i][:] = samples[skip : skip + len(outs[i])]


def _search(ranges: Ranges, headers: Ints, wanted: Ints, brackets: Ints) -> Ints:
    """Narrow each bracket until it is the frame that holds sample `wanted[i]`, and return them."""
    from stoker.formats.audio._kernels import narrow_brackets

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
