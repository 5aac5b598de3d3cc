"""Image files in memory, and their decoding.

Formats hand these to the image transforms, which ask for the size first and then for only the rows they need.
JPEG goes to simplejpeg, and PNG and WebP to OpenCV, which free the GIL. The rarer containers go to Pillow,
because OpenCV multiplies TIFF's colours by their alpha, blackens GIF's transparent pixels and ignores PNM's
maximum.
"""

import functools
import io
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Bytes, offsets_of
from stoker.core.errors import FormatError
from stoker.core.extras import needs_extra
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
_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLE_FORMAT = 258, 262, 274, 339  # TIFF and EXIF tags.
_EXIF_NUMBERS = {3: "H", 4: "I"}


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
    """The bytes of an image file. `file`, `byte` and `line` say where they came from, for errors."""

    data: Bytes
    color: ColorMode = "rgb"
    file: str | None = None
    byte: int | None = None
    line: int | None = None

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3

    def decode(self) -> Bytes:
        """Return the upright pixels as a new array of shape (height, width, channels)."""
        return decoded(next(open_images([self])))

    def _decode_other(self) -> Bytes:
        try:
            size = _png_or_webp_size(self.data[:32].tobytes())
        except struct.error:
            raise self.unreadable("it ends inside its header") from None
        if size is None:
            return self._in_color(self._by_pillow(self.data.tobytes()))
        self._check_size(*size)
        return self.by_opencv()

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


def open_images(images: Sequence[EncodedImage]) -> Iterator["Bytes | OpenJpeg"]:
    """Yield the pixels of each image, or for a JPEG an object that has their shape and can decode part of them."""
    from stoker.core._jpeg_kernels import PROBLEMS, read_headers

    is_jpeg = [image.data[:3].tobytes() == b"\xff\xd8\xff" for image in images]
    jpegs = [image.data for image in itertools.compress(images, is_jpeg)]
    bounds = offsets_of(np.array([len(jpeg) for jpeg in jpegs], np.int64))
    facts = np.zeros((len(jpegs), 1 + len(JpegHeader._fields)), np.int64)
    if jpegs:  # They are copied, because decoding changes their headers.
        data = np.concatenate(jpegs, out=memory.empty((int(bounds[-1]),))).data
        read_headers(np.asarray(data), bounds, facts)
    headers = zip(itertools.pairwise(bounds.tolist()), facts.tolist(), strict=True)
    for image, jpeg in zip(images, is_jpeg, strict=True):
        if not jpeg:
            yield image._decode_other()
            continue
        (start, stop), (problem, *header) = next(headers)
        if problem:
            raise image.unreadable(PROBLEMS[problem])
        yield OpenJpeg(image, data[start:stop], JpegHeader(*header))


def decoded(opened: "Bytes | OpenJpeg") -> Bytes:
    return opened.top_rows(opened.shape[0]) if isinstance(opened, OpenJpeg) else opened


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


class JpegHeader(NamedTuple):
    height: int
    width: int
    height_at: int  # Where the height is written.
    top_down: int  # Whether the data runs once from top to bottom.
    exif_start: int  # 0 without an EXIF block.
    exif_stop: int


class OpenJpeg:
    """A JPEG whose header has been read. `shape` is that of the upright pixels, after any `reduce`."""

    def __init__(self, image: EncodedImage, data: memoryview, header: JpegHeader) -> None:
        image._check_size(header.width, header.height)
        self._image, self._data, self._header, self._scale = image, data, header, 1
        exif = header.exif_start
        self._orientation = _orientation(data[exif : header.exif_stop]) if exif else 1
        height, width = (header.width, header.height) if self._orientation > 4 else header[:2]
        self.shape = height, width, image.channels

    def reduce(self, scale: int) -> None:
        """Decode at a half, a quarter or an eighth of the size, which spares most of the inverse transform."""
        height, width, channels = self.shape
        self._scale, self.shape = scale, (-(-height // scale), -(-width // scale), channels)

    def top_rows(self, rows: int) -> Bytes:
        """Return at least the first `rows` rows. They have the same bits however many are asked for."""
        image, header, scale = self._image, self._header, self._scale
        stops = header.top_down and self._orientation == 1
        height = min((rows + _CONTEXT_ROWS) * scale, header.height) if stops else header.height
        # Told that the image ends here, the decoder stops, and then warns of the data that is left.
        struct.pack_into(">H", self._data, header.height_at, height)
        height, width = -(-height // scale), -(-header.width // scale)
        pixels, least = np.empty((height, width, self.shape[2]), np.uint8), height if scale > 1 else 0
        end = pixels.data.cast("B")[-len(_UNWRITTEN) :]
        end[:] = mark = _UNWRITTEN[: len(end)]
        try:
            _simplejpeg().decode_jpeg(
                self._data, image.color, min_height=least, min_width=least and width, buffer=pixels
            )
        except ValueError as error:
            stopped_early = "extraneous bytes" in str(error)
            if not stopped_early and _DAMAGE.search(str(error)):
                raise image.unreadable(f"it is damaged or cut short ({error})") from None
            if end == mark or not stopped_early:
                # A quirk, such as unusual chroma sampling, stopped this strict decoder before the last row.
                cv2 = opencv()
                reduced = getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}", 0)  # It only sets the scale.
                pixels = image.by_opencv(cv2.IMREAD_IGNORE_ORIENTATION | reduced)
        return pixels if self._orientation == 1 else _upright(pixels, self._orientation)


def _orientation(exif: memoryview) -> int:
    """Return the orientation in the first directory of an EXIF block. 1 is upright."""
    order = "<" if bytes(exif[:2]) == b"II" else ">"
    with suppress(struct.error):  # Broken metadata is common, and viewers show such an image unturned.
        (first,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, first)
        for at in range(first + 2, first + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == _ORIENTATION and kind in _EXIF_NUMBERS:
                (orientation,) = struct.unpack_from(order + _EXIF_NUMBERS[kind], exif, at + 8)
                return int(orientation) if 1 <= orientation <= 8 else 1
    return 1


def _upright(pixels: Bytes, orientation: int) -> Bytes:
    cv2, channels = opencv(), pixels.shape[2]
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if (axis := (None, 1, -1, 0)[(orientation - 1) % 4]) is not None:
        pixels = cv2.flip(pixels, axis)
    return pixels.reshape(*pixels.shape[:2], channels)
