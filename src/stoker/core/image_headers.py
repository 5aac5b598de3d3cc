"""What an image file says about itself, so that its size is known before any memory goes to it."""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

_PNG = b"\x89PNG\r\n\x1a\n"

_ORIENTATION = 274  # The EXIF tag.
_EXIF_NUMBERS = {3: "H", 4: "I"}
_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # A marker with a length; decoders skip all else.
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL, _PROGRESSIVE, _SCAN, _EXIF = (0xC0, 0xC1), 0xC2, 0xDA, 0xE1
_MOST_SCANS = 500  # Each costs a pass over the image. Encoders write about ten.
_MOST_PIXELS_PER_BYTE = 512  # Huffman coding takes at least a bit for each block of 8 x 8.


class Jpeg(NamedTuple):
    height: int  # As stored, before the orientation is applied.
    width: int
    orientation: int  # As in EXIF: 1 is upright.
    height_at: int  # Where the height is written.
    top_down: bool  # Whether the data runs once from top to bottom.


def jpeg_header(data: bytearray) -> Jpeg:
    """Return the facts of a JPEG file. Raises `ValueError` or `struct.error` if it is not whole."""
    at, frame, orientation = 2, 0, 0
    while True:
        if not (found := _SEGMENT.search(data, at)):
            raise ValueError("it ends inside its header")
        at = found.end()
        marker = data[at - 1]
        if marker == _SCAN:
            break
        (size,) = struct.unpack_from(">H", data, at)
        if marker in _FRAMES:
            frame = frame or at
        elif marker == _EXIF and not orientation and data.startswith(b"Exif\0", at + 2):
            orientation = _orientation(data[at + 8 : at + size])
        at += size
    if not frame:
        raise ValueError("its header gives no size")
    coding = data[frame - 1]
    height, width, components = struct.unpack_from(">HHB", data, frame + 3)
    huffman = coding in (*_SEQUENTIAL, _PROGRESSIVE)
    if data.rfind(b"\xff\xd9", at) < 0 or (huffman and height * width > _MOST_PIXELS_PER_BYTE * len(data)):
        raise ValueError("it ends before its last pixel")
    top_down = coding in _SEQUENTIAL and data[at + 2 : at + 3] == bytes([components])
    if not top_down and data.count(b"\xff\xda", at, data.find(b"\xff\xd9", at)) > _MOST_SCANS:
        raise ValueError(f"it has more than {_MOST_SCANS} scans")
    return Jpeg(height, width, orientation or 1, frame + 3, top_down)


def _orientation(exif: bytearray) -> int:
    """Return the orientation in the first directory of an EXIF block."""
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):  # Broken metadata is common, and viewers show such an image as it is stored.
        (first,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, first)
        for at in range(first + 2, first + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == _ORIENTATION and kind in _EXIF_NUMBERS:
                (orientation,) = struct.unpack_from(order + _EXIF_NUMBERS[kind], exif, at + 8)
                return int(orientation) if 1 <= orientation <= 8 else 1
    return 1


def png_or_webp_size(data: bytearray) -> tuple[int, int] | None:
    """Return the width and height, or `None` for another kind of file. Raises `struct.error`."""
    if data.startswith(_PNG) and data.startswith(b"IHDR", 12):
        width, height = struct.unpack_from(">II", data, 16)
        return width, height
    return _webp_size(data) if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8) else None


def _webp_size(data: bytearray) -> tuple[int, int]:
    if data.startswith(b"VP8X", 12):
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data.startswith(b"VP8L", 12):
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF
