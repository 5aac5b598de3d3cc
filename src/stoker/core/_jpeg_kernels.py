"""What JPEG files say about themselves, so that their size is known before any memory goes to them."""

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

_EXTENDED, _PROGRESSIVE, _START, _END, _SCAN, _EXIF = 0xC1, 0xC2, 0xD8, 0xD9, 0xDA, 0xE1
_MOST_SCANS = 500  # Each costs a pass over the image. Encoders write about ten.
_MOST_PIXELS_PER_BYTE = 512  # Huffman coding takes at least a bit for each block of 8 x 8.
_ORIENTATION, _SHORT, _LONG = 274, 3, 4  # EXIF's tag, and its types of numbers.

_CUT_HEADER, _NO_SIZE, _CUT_DATA, _MANY_SCANS = range(1, 5)
PROBLEMS = {
    _CUT_HEADER: "it ends inside its header",
    _NO_SIZE: "its header gives no size",
    _CUT_DATA: "it ends before its last pixel",
    _MANY_SCANS: f"it has more than {_MOST_SCANS} scans",
}


@inline
def _u16(data: Bytes, at: int) -> int:
    return int(data[at]) << 8 | int(data[at + 1])


@inline
def _exif_number(exif: Bytes, at: int, size: int) -> int:
    """Return a number in the byte order of an EXIF block, or 0 beyond its end."""
    number = 0
    for i in range(size if at + size <= len(exif) else 0):
        number = number << 8 | int(exif[at + size - 1 - i if exif[0] == exif[1] == ord("I") else at + i])
    return number


@inline
def _orientation(exif: Bytes) -> int:
    """Return the orientation in the first directory of an EXIF block. 1 is upright."""
    first = _exif_number(exif, 4, 4)
    for entry in range(_exif_number(exif, first, 2)):
        at = first + 2 + 12 * entry
        kind = _exif_number(exif, at + 2, 2)
        if _exif_number(exif, at, 2) == _ORIENTATION and _SHORT <= kind <= _LONG:
            orientation = _exif_number(exif, at + 8, 2 if kind == _SHORT else 4)
            return orientation if 1 <= orientation <= 8 else 1
    return 1  # Broken metadata is common, and viewers show such an image unturned.


@kernel
def _read_header(data: Bytes, facts: Ints) -> int:
    at, frame, orientation, marker = 2, 0, 0, 0
    while marker != _SCAN:
        if at + 10 > len(data):
            return _CUT_HEADER
        marker = data[at + 1] if data[at] == 0xFF else 0
        if marker <= 1 or 0xD0 <= marker <= 0xD8 or marker == 0xFF:  # It has no length, and decoders skip it.
            at += 1
            continue
        if not frame and 0xC0 <= marker < 0xD0 and marker not in (0xC4, 0xC8, 0xCC):
            frame = at
        elif (
            not orientation
            and marker == _EXIF
            and (_u16(data, at + 4), _u16(data, at + 6)) == (0x4578, 0x6966)
        ):
            orientation = _orientation(data[at + 10 : at + 2 + _u16(data, at + 2)])
        at += 0 if marker == _SCAN else 2 + _u16(data, at + 2)
    if not frame:
        return _NO_SIZE
    coding, height, width = data[frame + 1], _u16(data, frame + 5), _u16(data, frame + 7)
    end = len(data) - 2
    while end > at and _u16(data, end) != 0xFF00 | _END:
        end -= 1
    if end == at or (coding <= _PROGRESSIVE and height * width > _MOST_PIXELS_PER_BYTE * len(data)):
        return _CUT_DATA
    top_down, scans = coding <= _EXTENDED and data[at + 4] == data[frame + 9], 0
    while not top_down and _u16(data, at) != 0xFF00 | _END:
        scans, at = scans + (_u16(data, at) == 0xFF00 | _SCAN), at + 1
    facts[1], facts[2], facts[3] = height, width, frame + 5
    facts[4], facts[5] = top_down and orientation <= 1, max(orientation, 1)
    return _MANY_SCANS if scans > _MOST_SCANS else 0


@kernel
def read_headers(data: Bytes, starts: Ints, ends: Ints, facts: Ints) -> None:
    """Fill a row of zeros for each file that is a JPEG.

    It gets the problem, the height, the width, the byte that has the height, whether the data runs once from the
    top of the upright image to its bottom, and the orientation.
    """
    for i in range(len(facts)):
        file = data[starts[i] : ends[i]]
        if len(file) >= 3 and _u16(file, 0) == 0xFF00 | _START and file[2] == 0xFF:
            facts[i, 0] = _read_header(file, facts[i])
