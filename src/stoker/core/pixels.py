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
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import FormatError
from stoker.core.extras import needs_extra
from stoker.core.stream import Stream
from stoker.core.strings import Strings

ColorMode = Literal["rgb", "bgr", "gray"]

IMAGE = Stream.of_arrays(None, np.uint8, timed=False)
IMAGE_EXTENSIONS = frozenset(
    {"bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "pbm", "pgm", "png", "pnm", "ppm", "tif", "tiff", "webp"}
)
MOST_PIXELS = 1 << 27
MOST_BYTES = 1 << 30

# libjpeg's warnings that it had to make pixels up. Its other warnings are about harmless quirks.
_DAMAGE = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST|progression", re.IGNORECASE)
_UNWRITTEN, _LAST_BYTES = b"\x5a\xc3\x0f", slice(-3, None)
_CONTEXT_ROWS = 4  # Colours are interpolated from the rows below.
_PILLOW_FORMATS = ("BMP", "GIF", "TIFF", "PPM")
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags.
_HEIGHT = struct.Struct(">H")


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


@dataclass(slots=True, eq=False, repr=False)
class EncodedImage:
    """The bytes of the image file of `record`. `error(record, problem)` says where they came from."""

    data: memoryview
    color: ColorMode
    record: int
    error: Callable[[int, str], FormatError]
    problem: str | None  # What is wrong with the header of a JPEG.

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3

    def decode(self) -> Bytes:
        """Return the upright pixels as a new array of shape (height, width, channels)."""
        if self.problem:
            raise self._unreadable(self.problem)
        try:
            size = _png_or_webp_size(self.data[:32].tobytes())
        except struct.error:
            raise self._unreadable("it ends inside its header") from None
        if size is None:
            return self._in_color(self._by_pillow(self.data.tobytes()))
        self._check_size(*size)
        return self._by_opencv()

    def _check_size(self, width: int, height: int) -> None:
        if not 0 < width * height <= MOST_PIXELS:
            raise self._unreadable(_wrong_size(width, height))

    def _by_opencv(self, flags: int = 0) -> Bytes:
        # Never IMREAD_GRAYSCALE: libpng would then weigh the colours by the file's gamma.
        cv2 = opencv()
        mode = cv2.IMREAD_COLOR if self.color == "bgr" else cv2.IMREAD_COLOR_RGB
        try:
            pixels: Bytes | None = cv2.imdecode(np.asarray(self.data), mode | flags)
        except cv2.error:
            pixels = None
        if pixels is None:
            raise self._unreadable("it is damaged or cut short")
        return self._in_color(pixels) if self.color == "gray" else pixels

    def _by_pillow(self, data: bytes) -> Bytes:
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
            start = f"it starts with {data[:12]!r}" if data else "it is empty"
            raise self._unreadable(f"expected JPEG, PNG, WebP, BMP, GIF, TIFF or PNM, but {start}") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise self._unreadable(str(error)) from None

    def _in_color(self, rgb: Bytes) -> Bytes:
        if self.color == "rgb":
            return rgb
        cv2 = opencv()
        pixels: Bytes = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY if self.color == "gray" else cv2.COLOR_RGB2BGR)
        return pixels.reshape(*rgb.shape[:2], self.channels)

    def _unreadable(self, reason: str) -> FormatError:
        return self.error(self.record, cannot_decode(reason))


def cannot_decode(reason: str) -> str:
    return f"cannot decode the image: {reason}. Replace it, or read with on_error='skip'."


def _wrong_size(width: int, height: int) -> str:
    return f"it has {width} x {height} pixels; expected 1 to {MOST_PIXELS:,} in all"


def encoded_images(
    files: Strings, color: ColorMode, records: list[int], error: Callable[[int, str], FormatError]
) -> list[EncodedImage]:
    """Return the image of each record. The bytes of `files` become theirs, and decoding writes to them."""
    from stoker.core._jpeg_kernels import PROBLEMS, read_headers

    headers, data = np.zeros((len(files), 6), np.int64), files.data.data
    read_headers(files.data, files.starts, files.ends, headers)
    images: list[EncodedImage] = []
    channels = 1 if color == "gray" else 3
    starts, ends = files.starts.tolist(), files.ends.tolist()
    for start, end, record, header in zip(starts, ends, records, headers.tolist(), strict=True):
        fault, height, width, height_at, can_stop, orientation = header
        file = data[start:end], color, record, error
        if fault or not 0 < height * width <= MOST_PIXELS:
            problem = PROBLEMS[fault] if fault else _wrong_size(width, height) if height_at else None
            images.append(EncodedImage(*file, problem))
        else:
            shape = (width, height, channels) if orientation > 4 else (height, width, channels)
            images.append(Jpeg(*file, None, shape, height, width, height_at, can_stop, orientation))
    return images


def _png_or_webp_size(head: bytes) -> tuple[int, ...] | None:
    """Return the width and height, or `None` for another kind of file. Raises `struct.error`."""
    if head.startswith(b"\x89PNG\r\n\x1a\n") and head.startswith(b"IHDR", 12):
        return struct.unpack_from(">II", head, 16)
    if not head.startswith(b"RIFF") or not head.startswith(b"WEBP", 8):
        return None
    if head.startswith(b"VP8X", 12):
        return int.from_bytes(head[24:27], "little") + 1, int.from_bytes(head[27:30], "little") + 1
    if head.startswith(b"VP8L", 12):
        (bits,) = struct.unpack_from("<I", head, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", head, 26))


def _high_bytes(image: Any) -> Bytes:
    """Return the top 8 bits of a deep grey image of Pillow's, whose own conversion would clip it."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_BITS, (16,))[0]
    if image.mode == "F" or bits > 16 or tags.get(_SAMPLE_FORMAT, (1,))[0] != 1:
        raise ValueError("its samples are floats, signed or above 16 bits, so they have no range of 0 to 255")
    pixels: Bytes = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    return ~pixels if tags.get(_PHOTOMETRIC) == 0 else pixels  # There, 0 is white.


@dataclass(slots=True, eq=False, repr=False)
class Jpeg(EncodedImage):
    """A JPEG whose header is sound. It tells its size without being decoded, and can be decoded in part."""

    shape: tuple[int, int, int]  # Of the upright pixels.
    height: int  # As the file has them.
    width: int
    height_at: int  # The byte at which the height is written.
    can_stop: int  # Whether the data runs once from the top of the upright image to its bottom.
    orientation: int

    def decode(self) -> Bytes:
        return self.top_rows(self.shape[0])

    def top_rows(self, rows: int, scale: int = 1, buffer: memoryview | None = None) -> Bytes:
        """Return at least the first `rows` rows. They have the same bits however many are asked for.

        A `scale` of 2, 4 or 8 divides the size, which spares most of the inverse transform. The result may lie
        in `buffer`, which has room for the whole image.
        """
        height, width = self.height, self.width
        if self.can_stop and (stop := (rows + _CONTEXT_ROWS) * scale) < height:
            height = stop
        # Told that the image ends here, the decoder stops, and then warns of the data that is left.
        _HEIGHT.pack_into(self.data, self.height_at, height)
        least = 0, 0
        if scale > 1:
            least = height, width = -(-height // scale), -(-width // scale)
        pixels = np.ndarray((height, width, self.shape[2]), np.uint8, buffer)
        buffer = buffer or pixels.data.cast("B")
        end = buffer[: pixels.size][_LAST_BYTES]
        end[:] = mark = _UNWRITTEN[: pixels.size]
        try:
            _simplejpeg().decode_jpeg(
                self.data, self.color, min_height=least[0], min_width=least[1], buffer=buffer
            )
        except ValueError as error:
            stopped_early = "extraneous bytes" in str(error)
            if not stopped_early and _DAMAGE.search(str(error)):
                raise self._unreadable(f"it is damaged or cut short ({error})") from None
            if end == mark or not stopped_early:
                # A quirk, such as unusual chroma sampling, stopped this strict decoder before the last row.
                cv2 = opencv()
                reduced = getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}", 0)  # It only sets the scale.
                _HEIGHT.pack_into(self.data, self.height_at, self.height)
                pixels = self._by_opencv(cv2.IMREAD_IGNORE_ORIENTATION | reduced)
        return pixels if self.orientation == 1 else _upright(pixels, self.orientation)


def _upright(pixels: Bytes, orientation: int) -> Bytes:
    cv2, channels = opencv(), pixels.shape[2]
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if (axis := (None, 1, -1, 0)[(orientation - 1) % 4]) is not None:
        pixels = cv2.flip(pixels, axis)
    return pixels.reshape(*pixels.shape[:2], channels)
