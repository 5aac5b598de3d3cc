"""WAV and FLAC headers, and PCM samples."""

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.audio import codes as c

_RIFF, _WAVE, _FMT, _DATA, _FLAC = (
    int.from_bytes(tag, "little") for tag in (b"RIFF", b"WAVE", b"fmt ", b"data", b"fLaC")
)
_PCM_TAG, _FLOAT_TAG, _EXTENSIBLE_TAG = 1, 3, 0xFFFE


@inline
def _little(data: Bytes, at: int, size: int) -> int:
    value = 0
    for i in range(size):
        value |= int(data[at + i]) << (8 * i)
    return value


@inline
def _parse_format(head: Bytes, at: int, size: int, header: Ints) -> bool:
    """Read a WAV's `fmt ` chunk, and tell whether it describes plain PCM."""
    tag, channels, bits = _little(head, at, 2), _little(head, at + 2, 2), _little(head, at + 14, 2)
    if tag == _EXTENSIBLE_TAG and size >= 40:
        tag = _little(head, at + 24, 4)
    if tag == _PCM_TAG and (bits == 8 or bits == 16 or bits == 24 or bits == 32):
        header[c.CODING] = c.UINT8 + bits // 8 - 1
    elif tag == _FLOAT_TAG and (bits == 32 or bits == 64):
        header[c.CODING] = c.FLOAT32 + bits // 64
    else:
        return False
    header[c.RATE], header[c.CHANNELS] = _little(head, at + 4, 4), channels
    return channels > 0 and _little(head, at + 12, 2) == channels * bits // 8


@inline
def _is_chunk(head: Bytes, at: int, left: int) -> bool:
    """Tell a chunk of notes, which has a name and a size that fits, from samples."""
    for i in range(at, at + 4):
        if not 32 <= head[i] < 127:
            return False
    return _little(head, at + 4, 4) <= left - 8


@inline
def _parse_wav(head: Bytes, size: int, piped: bool, header: Ints) -> int:
    at = 12
    while at + 8 <= len(head):
        tag, length = _little(head, at, 4), _little(head, at + 4, 4)
        at += 8
        if tag == _FMT:
            if at + min(length, 40) > len(head):
                break
            if length < 16 or not _parse_format(head, at, length, header):
                return c.FOREIGN
        elif tag == _DATA:
            if header[c.CODING] == c.UNREAD:
                return c.FOREIGN
            left = size - at
            # Programs that write to a pipe cannot know the length. They state 0, or nearly 2 or 4 GB.
            unknown = piped or 0x7FFF0000 <= length <= 0x80000000 or length >= 0xFFFF0000
            if length == 0 and left >= 8 and at + 8 > len(head):
                break
            if (length > left and unknown) or (length == 0 and not (left >= 8 and _is_chunk(head, at, left))):
                length = left
            elif 0 <= (left - length) & 0xFFFFFFFF < 1 << 16 and left > length:
                length += (left - length) >> 32 << 32  # Beyond 4 GB the field has wrapped around.
            header[c.FRAMES] = length // (c.SAMPLE_BYTES[header[c.CODING]] * header[c.CHANNELS])
            header[c.DETAIL] = at
            if length > left:
                return c.CUT_SHORT
            return c.TRAILED if size > max(_little(head, 4, 4) + 8, at + length) + 44 else c.PARSED
        at += length + (length & 1)
    return c.NEEDS_MORE


@inline
def _parse_flac(head: Bytes, header: Ints) -> int:
    if len(head) < 26:
        return c.NEEDS_MORE
    frames = int(head[21]) & 15
    for i in range(22, 26):
        frames = frames << 8 | int(head[i])
    header[c.CODING], header[c.FRAMES] = c.FLAC, frames
    header[c.RATE] = int(head[18]) << 12 | int(head[19]) << 4 | int(head[20]) >> 4
    header[c.CHANNELS] = (int(head[20]) >> 1 & 7) + 1
    bits = ((int(head[20]) & 1) << 4 | int(head[21]) >> 4) + 1
    header[c.DETAIL] = int(head[10]) << 16 | int(head[11]) << 8 | bits
    # An encoder may not have known the length, and dr_flac does not decode all 32-bit audio.
    return c.PARSED if frames and bits <= 24 and head[4] & 127 == 0 else c.FOREIGN


@kernel
def parse_headers(
    data: Bytes, starts: Ints, counts: Ints, sizes: Ints, piped: bool, headers: Ints, outcomes: Ints
) -> None:
    """Parse recordings of `sizes` bytes, whose first `counts` bytes lie at `starts`."""
    for i in range(len(starts)):
        head, header = data[starts[i] : starts[i] + min(counts[i], sizes[i])], headers[i]
        header[c.CODING] = header[c.DETAIL] = 0
        if len(head) < 12:
            outcomes[i] = c.NEEDS_MORE
        elif _little(head, 0, 4) == _RIFF and _little(head, 8, 4) == _WAVE:
            outcomes[i] = _parse_wav(head, sizes[i], piped, header)
        elif _little(head, 0, 4) == _FLAC:
            outcomes[i] = _parse_flac(head, header)
        else:
            outcomes[i] = c.FOREIGN


@inline
def _scale(samples: Array, factor: float, channels: int, channel: int, out: NDArray[np.float32]) -> None:
    scale = np.float32(factor)
    if channel == c.ALL_CHANNELS or channels == 1:
        for i in range(len(out)):
            out[i] = np.float32(samples[i]) * scale
    elif channel == c.MEAN_CHANNEL:
        for i in range(len(out)):
            total = np.float32(0)
            for j in range(channels):
                total += np.float32(samples[i * channels + j])
            out[i] = total * scale / np.float32(channels)
    else:
        for i in range(len(out)):
            out[i] = np.float32(samples[i * channels + channel]) * scale


@kernel
def convert_pcm(
    data: Bytes,
    bounds: Ints,
    codings: Ints,
    channels: Ints,
    picks: Ints,
    out: NDArray[np.float32],
    at: Ints,
) -> bool:
    """Write channel `picks[i]` of the PCM between neighbouring `bounds` to `out[at[i]:]`, or return False."""
    for i in range(len(codings)):
        raw, coding, pick = data[bounds[i] : bounds[i + 1]], codings[i], picks[i]
        width = c.SAMPLE_BYTES[coding]
        count = len(raw) // width // (1 if pick == c.ALL_CHANNELS else channels[i])
        if pick >= channels[i] or at[i] < 0 or count > len(out) - at[i]:
            return False
        target = out[at[i] : at[i] + count]
        if coding == c.INT16:
            _scale(raw.view(np.int16), 2.0**-15, channels[i], pick, target)
        elif coding == c.INT32:
            _scale(raw.view(np.int32), 2.0**-31, channels[i], pick, target)
        elif coding == c.FLOAT32:
            _scale(raw.view(np.float32), 1.0, channels[i], pick, target)
        elif coding == c.FLOAT64:
            _scale(raw.view(np.float64), 1.0, channels[i], pick, target)
        else:
            wide = np.empty(len(raw) // width, np.int32)
            if coding == c.UINT8:
                for j in range(len(wide)):
                    wide[j] = (int(raw[j]) - 128) << 24
            else:
                for j in range(len(wide)):
                    wide[j] = _little(raw, 3 * j, 3) << 8
            _scale(wide, 2.0**-31, channels[i], pick, target)
    return True
