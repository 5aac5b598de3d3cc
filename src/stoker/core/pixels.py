"""Image files in memory, and their decoding.

Formats hand these to the image transforms, which ask for the size first and then for only the rows they need.
JPEG goes to simplejpeg, and PNG and WebP to OpenCV, which free the GIL. The rarer containers go to Pillow,
because OpenCV multiplies TIFF's colours by their alpha, blackens GIF's transparent pixels and ignores PNM's
maximum.
"""

import functools
import io
import re
import struct
from typing import Any, Literal

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import FormatError
from stoker.core.extras import needs_extra
from stoker.core.image_headers import Jpeg, jpeg_header, png_or_webp_size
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
_PILLOW_FORMATS = ("BMP", "GIF", "TIFF", "PPM")
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF tags.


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
            size = (jpeg.width, jpeg.height) if jpeg else png_or_webp_size(data)
        except ValueError as error:
            raise self.unreadable(str(error)) from None
        except struct.error:
            raise self.unreadable("it ends inside its header") from None
        if size is None:
            return self._in_color(self._by_pillow(data))
        self._check_size(*size)
        return OpenJpeg(self, data, jpeg) if jpeg else self.by_opencv()

    def _check_size(self, width: int, height: int) -> None:
        if not 0 < width * height <= MOST_PIXELS:
            raise self.unreadable(f"it has {width} x {height} pixels; expected 1 to {MOST_PIXELS:,} in all")

    def by_opencv(self, flags: int = 0) -> Bytes:
        # Never IMREAD_GRAYSCALE: libpng would then weigh the colours by the file's gamma.
        cv2 = opencv()
        mode = cv2.IMREAD_COLOR if self.color == "bgr" else cv2.IMREAD_COLOR_RGB
        try:
            pixels: Bytes | None = cv2.imdecode(self.data, mode | flags)
        except cv2.error:
            pixels = None
        if pixels is None:
            raise self.unreadable("it is damaged or cut short")
        return self._in_color(pixels) if self.color == "gray" else pixels

    def _by_pillow(self, data: bytearray) -> Bytes:
        with needs_extra("image"):
            from PIL import Image, UnidentifiedImageError

        try:
            with Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as image:
                self._check_size(*image.size)
                if image.mode != "F" and not image.mode.startswith("I"):
                    return np.array(image.convert("RGB"))
                return _high_bytes(image)[:, :, None].repeat(3, 2)
        except FormatError:
            raise
        except UnidentifiedImageError:
            start = f"it starts with {bytes(data[:12])!r}" if data else "it is empty"
            raise self.unreadable(f"expected JPEG, PNG, WebP, BMP, GIF, TIFF or PNM, but {start}") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise self.unreadable(str(error)) from None

    def _in_color(self, rgb: Bytes) -> Bytes:
        if self.color == "rgb":
            return rgb
        cv2 = opencv()
        pixels: Bytes = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY if self.color == "gray" else cv2.COLOR_RGB2BGR)
        return pixels.reshape(*rgb.shape[:2], self.channels)

    def unreadable(self, reason: str) -> FormatError:
        problem = f"cannot decode the image: {reason}. Replace it, or read with on_error='skip'."
        return FormatError(problem, file=self.file, byte=self.byte, line=self.line)


def _high_bytes(image: Any) -> Bytes:
    """Return the top 8 bits of a deep grey image of Pillow's, whose own conversion would clip it."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_BITS, (16,))[0]
    if image.mode == "F" or bits > 16 or tags.get(_SAMPLE_FORMAT, (1,))[0] != 1:
        raise ValueError("its samples are floats, signed or above 16 bits, so they have no range of 0 to 255")
    pixels = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    return ~pixels if tags.get(_PHOTOMETRIC) == 0 else pixels  # There, 0 is white.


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
