"""Walking through the chunks of a CBF file, from each sequence to the next."""

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

DONE, DAMAGED = 0, -1

_SINGLE_ONE, _DOUBLE_ONE = 0x3F800000, 0x3FF00000  # The bits of 1.0; for a double, its upper half.


@inline
def _u32(data: Bytes, at: int) -> int:
    value = 0
    for i in range(4):
        value |= int(np.int64(data[np.uint64(at + i)])) << 8 * i
    return value


@inline
def _is_one_hot(data: Bytes, values: int, samples: int, value_bytes: int) -> bool:
    """Tell whether a sparse sequence with as many entries as samples has a single 1 in each."""
    counts, good = values + samples * (value_bytes + 4), True
    for i in range(samples):
        good &= _u32(data, counts + 4 * i) == 1
        if value_bytes == 4:
            good &= _u32(data, values + 4 * i) == _SINGLE_ONE
        else:
            good &= _u32(data, values + 8 * i) == 0 and _u32(data, values + 8 * i + 4) == _DOUBLE_ONE
    return good


@kernel
def walk(
    window: Bytes,
    place: Ints,
    bounds: Ints,
    firsts: Ints,
    streams: Ints,
    one_hot: Bytes,
    sizes: Ints,
    offsets: Ints,
    lengths: NDArray[np.uint32],
    entries: NDArray[np.uint32],
    classes: NDArray[np.uint32],
) -> int:
    """Note the sequences whose heads are in `window`. Return `DONE`, `DAMAGED`, or the bytes needed to go on.

    `place` is (chunk, stream, record, byte), with stream -1 for the sizes. The window starts at that byte,
    and the place is moved on. Chunk `c` starts at byte `bounds[c]` and at record `firsts[c]`. A row of
    `streams` is (whether sparse, bytes of a value, dimension). `one_hot` is cleared for a sparse stream that
    is not; `classes` gets the first index of each sequence of one that is.
    """
    chunk, stream, record, byte = place[0], place[1], place[2], place[3]
    base, needed = byte, 0
    while chunk < len(bounds) - 1:
        end = bounds[chunk + 1]
        sparse, value_bytes, dim = streams[stream, 0], streams[stream, 1], streams[stream, 2]
        head = 8 if sparse and stream >= 0 else 4
        while record < firsts[chunk + 1]:
            at, size = byte - base, head
            if head > end - byte or at + head > len(window):
                needed = DAMAGED if head > end - byte else head
                break
            count = _u32(window, at)
            if stream < 0:
                sizes[record] = count
            else:
                values = _u32(window, at + 4) if sparse else count * dim
                size += min(values, end) * value_bytes + (4 * (values + count) if sparse else 0)
                if size > end - byte:
                    needed = DAMAGED
                    break
                if sparse:
                    entries[stream, record] = values
                    if values != count:
                        one_hot[stream] = False
                    elif one_hot[stream] and count:
                        if at + size > len(window):
                            needed = size
                            break
                        one_hot[stream] = _is_one_hot(window, at + head, count, value_bytes)
                        classes[stream, record] = _u32(window, at + head + count * value_bytes)
                offsets[stream, record], lengths[stream, record] = byte + head, count
            record, byte = record + 1, byte + size
        if not needed and stream == len(streams) - 1 and byte != end:
            needed, record = DAMAGED, max(record - 1, firsts[chunk])
        if needed:
            break
        chunk, stream = (chunk + 1, -1) if stream == len(streams) - 1 else (chunk, stream + 1)
        record = firsts[chunk]
    place[0], place[1], place[2], place[3] = chunk, stream, record, byte
    return needed
