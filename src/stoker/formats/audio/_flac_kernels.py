"""Finding FLAC's frames, and calling dr_flac for a whole batch."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.audio import codes as c

_FRAME_HEADER_BYTES = 16  # At most.
_CHANNELS_AT = 20  # The byte of a file that has them.


def _typed_call(typing: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        function = builder.inttoptr(arguments[0], ir.FunctionType(word, [word] * 3).as_pointer())
        return builder.call(function, arguments[1:])

    return types.int64(*[types.int64] * 4), generate


# Calls the C function at an address. Its arguments and its result are pointers or 64-bit integers.
_call_address = cast(Callable[[int, int, int, int], int], intrinsic(_typed_call))


@kernel
def decode_files(
    functions: Ints, data: Bytes, bounds: Ints, requests: Ints, out: NDArray[np.float32], totals: Ints
) -> None:
    """Decode the files between neighbouring `bounds`, and count their frames in `totals`, or give -1.

    A row of `requests` has the frames to skip, the frames to keep, the channels, and where they go in `out`.
    """
    open_memory, read_frames, close = functions[0], functions[1], functions[2]
    for i in range(len(requests)):
        skip, count, channels, at = requests[i]
        content, totals[i] = data[bounds[i] : bounds[i + 1]], -1
        # dr_flac writes as many channels as the bytes state, whatever an index has said of them.
        if (
            len(content) <= _CHANNELS_AT
            or content[0] != ord("f")
            or (content[_CHANNELS_AT] >> 1 & 7) + 1 != channels
        ):
            continue
        if min(skip, count, at) < 0 or at + count * channels > len(out):
            continue
        decoder = _call_address(open_memory, content.ctypes.data, len(content), 0)
        if decoder != 0:
            totals[i] = _call_address(read_frames, decoder, skip, 0)
            totals[i] += _call_address(read_frames, decoder, count, out[at:].ctypes.data)
            totals[i] += _call_address(read_frames, decoder, 1 << 40, 0)
            _call_address(close, decoder, 0, 0)


@inline
def _first_sample(data: Bytes, at: int, header: Ints) -> int:
    """Return the first sample of the FLAC frame whose sync code is at `at`, or -1 if this is no frame."""
    block, rate = int(data[at + 2]) >> 4, int(data[at + 2]) & 15
    layout, lead = int(data[at + 3]) >> 4, int(data[at + 4])
    if block == 0 or data[at + 3] & 1 or (layout + 1 if layout < 8 else 2) != header[c.CHANNELS]:
        return -1
    ones = 0  # The number is coded as UTF-8 codes a character.
    while ones < 8 and lead & (128 >> ones):
        ones += 1
    if ones == 1 or ones == 8:
        return -1
    number, end = lead & (127 >> ones), at + 4 + max(ones, 1)
    for i in range(at + 5, end):
        if data[i] >> 6 != 2:
            return -1
        number = number << 6 | int(data[i]) & 63
    end += (block == 6) + 2 * (block == 7) + (rate == 12) + 2 * (rate == 13 or rate == 14)
    checksum = 0
    for i in range(at, end + 1):
        checksum ^= int(data[i])
        for _ in range(8):
            checksum = checksum << 1 ^ (0x107 if checksum & 128 else 0)
    if checksum:
        return -1
    return number if data[at + 1] & 1 else number * (int(header[c.DETAIL]) >> 8)


@kernel
def narrow_brackets(
    data: Bytes, bounds: Ints, offsets: Ints, headers: Ints, wanted: Ints, brackets: Ints
) -> None:
    """Move bracket `i` to the FLAC frames nearest to sample `wanted[i]`, given bytes from `offsets[i]` on."""
    for i in range(len(wanted)):
        window, bracket = data[bounds[i] : bounds[i + 1]], brackets[i]
        for at in range(len(window) - _FRAME_HEADER_BYTES):
            if window[at] == 0xFF and window[at + 1] >> 1 == 0x7C:
                sample = _first_sample(window, at, headers[i])
                if bracket[c.LOW_SAMPLE] <= sample <= wanted[i]:
                    bracket[c.LOW_BYTE], bracket[c.LOW_SAMPLE] = offsets[i] + at, sample
                elif wanted[i] < sample < bracket[c.HIGH_SAMPLE]:
                    bracket[c.HIGH_BYTE], bracket[c.HIGH_SAMPLE] = offsets[i] + at, sample
                    break
