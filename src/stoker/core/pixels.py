"""Image files in memory, and their decoding.

Formats hand these to the image transforms, which ask for the size first and then for only the rows they need.
"""

import functools
import re
import struct
from typing import Any, Literal

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import FormatError
from stoker.core.extras import needs_extra
from stoker.core.image_headers import Jpeg, jpeg_header, stored_size
from stoker.core.stream import Stream

ColorMode = Literal["rgb", "bgr", "gray"]

IMAGE = Stream.of_arrays(None, np.uint8, timed=False)
IMAGE_EXTENSIONS = frozenset(
    {"bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "pbm", "pgm", "png", "pnm", "ppm", "tif", "tiff", "webp"}
)
MOST_PIXELS = 1 << 27
MOST_BYTES = 1 << 30

# libjpeg's warnings that it had to make pixels up. Its other warnings are about harmless quirks.
_DAMAGE = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST|progression", re.IGNORECASE)
_UNWRITTEN = b"\x5a\xc3\x0f"
_CONTEXT_ROWS = 4  # Colours are interpolated from the rows below.


@functools.cache
def opencv() -> Any:
    with needs_extra("image"):
        import cv2
    return cv2


@functools.cache
def _simplejpeg() -> Any:
    with needs_extra("image"):
        import simplejpeg
    return simplejpeg


class EncodedImage:
    """The bytes of an image file. `file`, `byte` and `line` say where they came from, for errors."""

    __slots__ = ("byte", "color", "data", "file", "line")

    def __init__(
        self,
        data: Bytes,
        color: ColorMode = "rgb",
        file: str | None = None,
        byte: int | None = None,
        line: int | None = None,
    ) -> None:
        self.data, self.color, self.file, self.byte, self.line = data, color, file, byte, line

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3

    def decode(self) -> Bytes:
        """Return the upright pixels as a new array of shape (height, width, channels)."""
        opened = self.open()
        return opened.top_rows(opened.shape[0]) if isinstance(opened, OpenJpeg) else opened

    def open(self) -> "Bytes | OpenJpeg":
        """Return the pixels, or for a JPEG an object that has their shape and can decode part of them."""
        data, jpeg = bytearray(self.data.data), None
        try:
            if data.startswith(b"\xff\xd8\xff"):
                jpeg = jpeg_header(data)
            width, height = (jpeg.width, jpeg.height) if jpeg else stored_size(data)
        except ValueError as error:
            raise self.unreadable(str(error)) from None
        except struct.error:
            raise self.unreadable("it ends inside its header") from None
        if not 0 < width * height <= MOST_PIXELS:
            raise self.unreadable(f"it has {width} x {height} pixels; expected 1 to {MOST_PIXELS:,} in all")
        return OpenJpeg(self, data, jpeg) if jpeg else self.by_opencv()

    def by_opencv(self, flags: int = 0) -> Bytes:
        cv2 = opencv()
        mode = {"rgb": cv2.IMREAD_COLOR_RGB, "bgr": cv2.IMREAD_COLOR, "gray": cv2.IMREAD_GRAYSCALE}[
            self.color
        ]
        try:
            pixels: Bytes | None = cv2.imdecode(self.data, mode | flags)
        except cv2.error:
            pixels = None
        if pixels is None:
            raise self.unreadable("it is damaged or cut short")
        return pixels if pixels.ndim == 3 else pixels[:, :, None]

    def unreadable(self, reason: str) -> FormatError:
        problem = f"cannot decode the image: {reason}. Replace it, or read with on_error='skip'."
        return FormatError(problem, file=self.file, byte=self.byte, line=self.line)


class OpenJpeg:
    """A JPEG whose header has been read. `shape` is that of its upright pixels."""

    __slots__ = ("_data", "_header", "_image", "shape")

    def __init__(self, image: EncodedImage, data: bytearray, header: Jpeg) -> None:
        self._image, self._data, self._header = image, data, header
        sides = (header.width, header.height) if header.orientation > 4 else (header.height, header.width)
        self.shape = (*sides, image.channels)

    def top_rows(self, rows: int) -> Bytes:
        """Return at least the first `rows` rows. They have the same bits however many are asked for."""
        image, header = self._image, self._header
        height = header.height
        if header.top_down and header.orientation == 1:
            height = min(rows + _CONTEXT_ROWS, height)
        # Told that the image ends here, the decoder stops, and then warns of the data that is left.
        struct.pack_into(">H", self._data, header.height_at, height)
        pixels = np.empty((height, header.width, image.channels), np.uint8)
        end = pixels.data.cast("B")[-len(_UNWRITTEN) :]
        end[:] = mark = _UNWRITTEN[: len(end)]
        try:
            _simplejpeg().decode_jpeg(self._data, image.color, buffer=pixels)
        except ValueError as error:
            if _DAMAGE.search(str(error)):
                raise image.unreadable(f"it is damaged or cut short ({error})") from None
            if end == mark or "extraneous bytes" not in str(error):
                # A quirk, such as unusual chroma sampling, stopped this strict decoder before the last row.
                pixels = image.by_opencv(opencv().IMREAD_IGNORE_ORIENTATION)
        return _upright(pixels, header.orientation)


def _upright(pixels: Bytes, orientation: int) -> Bytes:
    if orientation == 1:
        return pixels
    cv2, channels = opencv(), pixels.shape[2]
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if (axis := (None, 1, -1, 0)[(orientation - 1) % 4]) is not None:
        pixels = cv2.flip(pixels, axis)
    return pixels.reshape(*pixels.shape[:2], channels)
