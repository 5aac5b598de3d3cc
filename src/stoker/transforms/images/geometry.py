"""Transforms that move pixels: `Crop`, `Scale` and `Flip`."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

import numpy as np

from stoker.core import memory
from stoker.core import seeds as draws
from stoker.core.arrays import Array, Ints, first_true
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.pixels import MOST_PIXELS, opencv
from stoker.source.transform import Scope
from stoker.transforms.images.chain import ImageForm, ImageTransform
from stoker.transforms.images.pictures import Pictures
from stoker.transforms.images.windows import HEIGHT, MIRRORED

Position = Literal["center", "random", "ten_views"]
Mode = Literal["fill", "crop", "pad"]
Interpolation = Literal["linear", "nearest", "cubic", "lanczos"]
Ratio = float | Sequence[float]

_ATTEMPTS = 10
_VIEWS = np.array([(0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5)])  # The shares cut off above and to the left.
_STACK_BYTES = 24 << 20
_OPENCV_NAMES = {"linear": "LINEAR", "nearest": "NEAREST", "cubic": "CUBIC", "lanczos": "LANCZOS4"}


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if np.shape(value) not in ((), (2,)):
        raise ValueError(f"{name}={value!r} must be a number or a pair")
    first, second = np.broadcast_to(value, 2).tolist()
    return first, second


def _range(name: str, value: Ratio, most: float) -> tuple[float, float]:
    low, high = _pair(name, value)
    if not 1 / MOST_PIXELS <= low <= high <= most:
        raise ValueError(f"{name}={value!r} must be above 0 and at most {most}, with the lower end first")
    return float(low), float(high)


def _sides(width: int, height: int) -> tuple[int, int]:
    width, height = operator.index(width), operator.index(height)
    if min(width, height) < 1 or width * height > MOST_PIXELS:
        raise ValueError(f"a size of {width} x {height} must be positive, and at most {MOST_PIXELS:,} pixels")
    return width, height


class Crop(ImageTransform):
    """Cut a rectangle out of each image: in the centre, anywhere, or as one of ten fixed views.

    Its size is `size`, a side or (width, height), cut down to the image's. Or it starts as a square, with
    `side_ratio` of the shorter side or `area_ratio` of the area, and is stretched by `aspect_ratio` along a
    random axis. A ratio is a number, or a range (low, high) to draw from. If ten draws do not fit, the crop
    is the whole image.
    """

    def __init__(
        self,
        position: Position = "center",
        *,
        size: int | Sequence[int] | None = None,
        side_ratio: Ratio | None = None,
        area_ratio: Ratio | None = None,
        aspect_ratio: Ratio = 1.0,
    ) -> None:
        check_choice("position", position, get_args(Position))
        self.position = position
        self.size = None if size is None else _sides(*_pair("size", size))
        self.side_ratio = None if side_ratio is None else _range("side_ratio", side_ratio, 1)
        self.area_ratio = None if area_ratio is None else _range("area_ratio", area_ratio, 1)
        self.aspect_ratio = _range("aspect_ratio", aspect_ratio, MOST_PIXELS)
        if self.side_ratio and self.area_ratio:
            raise ValueError("give side_ratio or area_ratio, not both")
        if self.size and (self.side_ratio or self.area_ratio or self.aspect_ratio != (1, 1)):
            raise ValueError("size fixes the crop, so it cannot be combined with a ratio")

    @property
    def _random_size(self) -> bool:
        low, high = self.side_ratio or self.area_ratio or (1, 1)
        return low != high or self.aspect_ratio != (1, 1)

    @property
    def random(self) -> bool:
        return self.position == "random" or self._random_size

    def _form_after(self, form: ImageForm, scope: Scope) -> ImageForm:
        if self.position == "ten_views":
            _views(scope, np.arange(len(scope.table)))
        if form.size is None or self._random_size:
            return form._replace(size=None)
        [(height, width)] = self._sizes(np.array([[0, 0, *form.size, 0]]), np.zeros((1, 5))).tolist()
        return form._replace(size=(height, width))

    def _sizes(self, windows: Ints, numbers: Array) -> Ints:
        from stoker.transforms.images._kernels import draw_crop_sizes

        if self.size:
            return np.minimum(windows[:, HEIGHT:MIRRORED], self.size[::-1])
        sizes, unused = np.empty((len(windows), 2), np.int64), (0.0, 0.0)
        ratios = self.side_ratio or unused, self.area_ratio or unused, self.aspect_ratio
        draw_crop_sizes(windows, numbers, *ratios, sizes)
        return sizes

    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        from stoker.transforms.images._kernels import crop_windows

        pictures = pictures.movable()
        # Two numbers for the place, and three for each attempt at a size.
        numbers = draws.uniform(scope.keys(records), 2 if self.size else 2 + 3 * _ATTEMPTS)
        sizes = self._sizes(pictures.windows, numbers)
        if self.position == "random":
            crop_windows(pictures.windows, sizes, numbers, 1)
        else:
            views = _views(scope, records) if self.position == "ten_views" else np.full(len(records), 4)
            crop_windows(pictures.windows, sizes, _VIEWS[views % 5], 0)
            pictures.windows[:, MIRRORED] ^= views >= 5
        return pictures


def _views(scope: Scope, records: Ints) -> Array:
    """Return the digit that ends each record's id. Unlike its position, that survives filters and joins."""
    ids = scope.table.ids.take(records)
    if (ids.ends - ids.starts >= 2).all():
        views = ids.data[ids.ends - 1] - np.uint8(ord("0"))
        if (views <= 9).all() and (ids.data[ids.ends - 2] == ord("#")).all():
            return views
    raise ValueError(
        'Crop("ten_views") needs each image ten times, with ids that end in #0 to #9: '
        "use read_images(..., ten_views=True)"
    )


class Scale(ImageTransform):
    """Give each image the size `width` x `height`, as OpenCV's `resize` does: without antialiasing.

    The mode "fill" stretches it. "crop" keeps its proportions and cuts off the excess; "pad" keeps them and
    fills the rest with `pad_value`, or by default with the edge's pixels.

    With `draft`, a JPEG whose crop is at least twice this size is decoded at a half, a quarter or an eighth of
    its scale. That is quicker and smoother, but the pixels are no longer those of the whole image resized.
    """

    def __init__(
        self,
        width: int,
        height: int,
        *,
        mode: Mode = "fill",
        interpolation: Interpolation = "linear",
        pad_value: int | None = None,
        draft: bool = False,
    ) -> None:
        check_choice("mode", mode, get_args(Mode))
        check_choice("interpolation", interpolation, get_args(Interpolation))
        if pad_value is not None and not 0 <= pad_value <= 255:
            raise ValueError(f"{pad_value=} must be from 0 to 255, or None to repeat the edge")
        self.width, self.height = _sides(width, height)
        self.mode, self.interpolation, self.pad_value = mode, interpolation, pad_value
        self.draft = bool(draft)
        self._method = getattr(opencv(), f"INTER_{_OPENCV_NAMES[interpolation]}")

    def _form_after(self, form: ImageForm, scope: Scope) -> ImageForm:
        return form._replace(size=(self.height, self.width))

    def _scaled_sizes(self, sizes: Ints) -> Ints:
        """Return the size that each image gets before it is cut or padded."""
        target = np.array([self.height, self.width])
        # Each side as it comes out when the other one is made to fit.
        fitted = np.maximum((2 * sizes * target[::-1] + sizes[:, ::-1]) // (2 * sizes[:, ::-1]), 1)
        scaled: Ints = np.minimum(fitted, target) if self.mode == "pad" else np.maximum(fitted, target)
        if (i := first_true(scaled.prod(axis=1, dtype=float) > MOST_PIXELS)) is not None:
            raise FormatError(
                f"an image of {sizes[i, 1]} x {sizes[i, 0]} pixels is too thin for {self}: "
                f"it would grow to more than {MOST_PIXELS:,} pixels."
            )
        return scaled

    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        sizes = np.array([[self.height, self.width]]).repeat(len(pictures), axis=0)
        scaled = sizes if self.mode == "fill" else self._scaled_sizes(pictures.sizes)
        if self.draft:
            pictures = pictures.reduced(scaled)
        return Pictures(self._stacks(pictures, scaled), sizes, pictures.channels, floats=pictures.floats)

    def _stacks(self, pictures: Pictures, scaled: Ints) -> Iterator[Array]:
        resize, method, size = opencv().resize, self._method, (self.width, self.height)
        images, shape = pictures.each(), (self.height, self.width, pictures.channels)
        dtype = np.dtype(np.float32 if pictures.floats else np.uint8)
        most = max(_STACK_BYTES // (math.prod(shape) * dtype.itemsize), 1)
        for first in range(0, len(scaled), most):
            stack = memory.empty((min(most, len(scaled) - first), *shape), dtype)
            if self.mode == "fill":
                for out, image in zip(stack, images, strict=False):
                    resize(image, size, out, 0, 0, method)  # Keywords would hold the GIL longer.
            else:
                for out, (height, width), image in zip(stack, scaled[first:], images, strict=False):
                    self._cut_or_pad(resize(image, (width, height), interpolation=method), out)
            yield stack

    def _cut_or_pad(self, image: Array, out: Array) -> None:
        cv2, below, beside = opencv(), self.height - image.shape[0], self.width - image.shape[1]
        if self.mode == "crop":
            out[:] = np.atleast_3d(image)[-below // 2 :, -beside // 2 :][: self.height, : self.width]
        else:
            margins = (below // 2, below - below // 2, beside // 2, beside - beside // 2)
            border = cv2.BORDER_REPLICATE if self.pad_value is None else cv2.BORDER_CONSTANT
            cv2.copyMakeBorder(image, *margins, border, out, [float(self.pad_value or 0)] * 4)


class Flip(ImageTransform):
    """Mirror each image from left to right, with this probability."""

    def __init__(self, probability: float = 0.5) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(f"{probability=} must be from 0 to 1")
        self.probability = probability

    @property
    def random(self) -> bool:
        return 0 < self.probability < 1

    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        pictures = pictures.movable()
        pictures.windows[:, MIRRORED] ^= draws.uniform(scope.keys(records), 1)[:, 0] < self.probability
        return pictures
