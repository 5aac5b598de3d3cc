"""MP3's frames: whether a file is whole, and the few of them that hold a segment."""

import io
import itertools
import re
import weakref
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from stoker.core.arrays import Array, Bytes
from stoker.formats.audio.containers import JOINED, after_tags, read_at
from stoker.formats.audio.errors import AGAIN, AudioError
from stoker.io.files import Files
from stoker.io.ranges import Ranges

FRAME = 1152  # The samples in a frame, or at low rates in two.
LEAD = 12 * FRAME  # At low bit rates, a frame borrows bits from this far back.

_XING = re.compile(rb"(?:Xing|Info)\0\0\0(.)....(....)", re.S)  # Its flags, and the bytes of the stream.
_RATES = 44100, 48000, 32000
_KILOBITS = {  # Of layer 3, by whether this is MPEG-1.
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_STRIDE = 64  # The frames from one entry of a seek table to the next.

_seek_tables = weakref.WeakKeyDictionary[Files, dict[tuple[int, int], Array]]()


def _frame(head: bytes) -> tuple[int, int, int] | None:
    """Return the bytes, samples and rate of the layer 3 frame that starts like this."""
    if len(head) < 3 or head[0] != 0xFF or head[1] & 0xE6 != 0xE2 or head[2] & 12 == 12:
        return None
    halvings = (2, 2, 1, 0)[head[1] >> 3 & 3]
    rate, samples = _RATES[head[2] >> 2 & 3] >> halvings, 576 if halvings else 1152
    kilobits = _KILOBITS[not halvings][head[2] >> 4]
    return (125 * kilobits * samples // rate + (head[2] >> 1 & 1), samples, rate) if kilobits else None


def _frames(file: BinaryIO, at: int) -> Iterator[tuple[int, int, int]]:
    """Yield the end, samples and rate of the frames that follow one another from `at`."""
    while frame := _frame(read_at(file, at, 3)) or _frame(read_at(file, at := after_tags(file, at), 3)):
        at += frame[0]
        yield at, frame[1], frame[2]


def check(file: BinaryIO, size: int) -> int | None:
    """Raise unless this is one whole MP3. Return the samples in its frames, or None if it states its length."""
    start = after_tags(file)
    xing = _XING.search(read_at(file, start, 64))
    if xing and xing[1][0] & 3 == 3:
        length = int.from_bytes(xing[2])
        if length > size + 128:  # Some encoders count the tags too.
            raise AudioError(f"the header states {length} bytes, but there are only {size}. {AGAIN}")
        rest = read_at(file, start + length, 1 << 16)
        for sync in re.finditer(rb"ID3[\2-\4]\0|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", rest):
            if any(i == 3 for i, _ in enumerate(_frames(io.BytesIO(rest), sync.start()))):
                raise AudioError(JOINED)
        if rest.startswith(b"ID3") and next(_frames(file, start + length), None):
            raise AudioError(JOINED)
    if xing and xing[1][0] & 1:
        return None
    total, rates = 0, set()
    for end, samples, rate in _frames(file, start):
        if end > size:
            raise AudioError(f"the last MP3 frame lacks {end - size} bytes. {AGAIN}")
        total += samples
        rates.add(rate)
    if len(rates) > 1:
        raise AudioError(JOINED)
    return total


def excerpt(ranges: Ranges, i: int, file: BinaryIO, start: int, count: int) -> tuple[Bytes, int] | None:
    """Return a short MP3 that holds a segment of a long one, and where the segment starts in it.

    A frame does not tell its time, so the first call walks over all of them. This needs a Xing frame, which
    says how many samples to drop at the start, and returns None for any other file. Segments of a
    recording of 10 minutes come ten times as fast as by seeking with libsndfile.
    """
    first = after_tags(file)
    if not (frame := _frame(read_at(file, first, 3))):
        return None
    head = read_at(file, first, frame[0])
    if not (xing := _XING.search(head, 0, 64)) or xing[1][0] & 3 != 3:
        return None
    tables, key = _seek_tables.setdefault(ranges.files, {}), (int(ranges.file[i]), int(ranges.offsets[i]))
    if key not in tables:
        ends = itertools.islice(_frames(file, first), 0, None, _STRIDE)
        tables[key] = np.array([*(end for end, _, _ in ends), ranges.sizes[i]])
    table, step = tables[key], _STRIDE * frame[1]
    low, high = max(start - LEAD, 0) // step, min((start + count + 3 * FRAME) // step + 1, len(table) - 1)
    if low >= high:  # Something other than frames has ended the walk.
        return None
    content = bytearray(head + read_at(file, int(table[low]), int(table[high] - table[low])))
    content[slice(*xing.span(2))] = len(content).to_bytes(4)  # Or the decoder prints a warning.
    return np.frombuffer(content, np.uint8), start - low * step
