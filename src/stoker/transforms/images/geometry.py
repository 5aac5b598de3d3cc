"""Transforms that move pixels: `Crop`, `Scale` and `Flip`."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from stoker.core import seeds as draws
from stoker.core.arrays import Array, Ints
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.pixels import MOST_PIXELS, opencv
from stoker.source.transform import Scope
from stoker.transforms.images.chain import ImageForm, ImageTransform
from stoker.transforms.images.picture import Picture

Position = Literal["center", "random", "ten_views"]
Mode = Literal["fill", "crop", "pad"]
Interpolation = Literal["linear", "nearest", "cubic", "lanczos"]
Ratio = float | Sequence[float]

_ATTEMPTS = 10
_VIEWS = [(0, 0), (0, 2), (2, 0), (2, 2), (1, 1)]  # Top and left, in halves of the room that is left.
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
    return low, high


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
        return form._replace(size=self._size(*form.size, [0.0] * 5))

    def _choices(self, scope: Scope, records: Ints) -> Sequence[Any]:
        """Return two numbers for the place, and three for each attempt at a size."""
        numbers = draws.uniform(scope.keys(records), 2 if self.size else 2 + 3 * _ATTEMPTS)
        if self.position == "ten_views":
            numbers[:, 0] = _views(scope, records)
        choices: list[list[float]] = numbers.tolist()
        return choices

    def _size(self, height: int, width: int, numbers: list[float]) -> tuple[int, int]:
        if self.size:
            return min(self.size[1], height), min(self.size[0], width)
        for at in range(2, len(numbers), 3):
            h, w = height, width
            if self.side_ratio:
                h = w = int(min(height, width) * _between(self.side_ratio, numbers[at]) + 0.5)
            elif self.area_ratio:
                h = w = int(math.sqrt(height * width * _between(self.area_ratio, numbers[at])) + 0.5)
            if (aspect := _between(self.aspect_ratio, numbers[at + 1])) != 1:
                sides = int(math.sqrt(h * w * aspect)), int(math.sqrt(h * w / aspect))
                h, w = sides if numbers[at + 2] < 0.5 else sides[::-1]
            if h <= height and w <= width:
                return h or 1, w or 1
        return height, width

    def _apply(self, picture: Picture, choice: list[float]) -> Picture:
        height, width = self._size(picture.height, picture.width, choice)
        below, beside = picture.height - height, picture.width - width
        if self.position == "random":
            return picture.crop(int(choice[0] * (below + 1)), int(choice[1] * (beside + 1)), height, width)
        view = int(choice[0]) if self.position == "ten_views" else 4
        down, right = _VIEWS[view % 5]
        picture = picture.crop(below * down // 2, beside * right // 2, height, width)
        return picture.mirror() if view >= 5 else picture


def _between(ends: tuple[float, float], fraction: float) -> float:
    return ends[0] + (ends[1] - ends[0]) * fraction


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

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        if self.mode == "fill":
            return self.height, self.width
        wider = width * self.height > height * self.width
        if wider == (self.mode == "pad"):
            return (2 * height * self.width + width) // (2 * width) or 1, self.width
        return self.height, (2 * width * self.height + height) // (2 * height) or 1

    def _apply(self, picture: Picture, choice: Any) -> Picture:
        cv2, channels = opencv(), picture.channels
        height, width = self._scaled_size(picture.height, picture.width)
        if height * width > MOST_PIXELS:
            raise FormatError(
                f"an image of {picture.width} x {picture.height} pixels is too thin for {self}: "
                f"it would grow to more than {MOST_PIXELS:,} pixels."
            )
        if self.draft:
            picture = picture.reduced(height, width)
        if (height, width) != (picture.height, picture.width):
            pixels = cv2.resize(picture.pixels(), (width, height), interpolation=self._method)
            picture = Picture(pixels.reshape(height, width, channels))
        below, beside = self.height - height, self.width - width
        if below <= 0 and beside <= 0:
            return picture.crop(-below // 2, -beside // 2, self.height, self.width)
        margins = (below // 2, below - below // 2, beside // 2, beside - beside // 2)
        border = cv2.BORDER_REPLICATE if self.pad_value is None else cv2.BORDER_CONSTANT
        value = [float(self.pad_value or 0)] * 4
        pixels = cv2.copyMakeBorder(picture.pixels(), *margins, border, value=value)
        return Picture(pixels.reshape(self.height, self.width, channels))


class Flip(ImageTransform):
    """Mirror each image from left to right, with this probability."""

    def __init__(self, probability: float = 0.5) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(f"{probability=} must be from 0 to 1")
        self.probability, self._draws = probability, int(0 < probability < 1)

    def _apply(self, picture: Picture, choice: list[float]) -> Picture:
        return picture.mirror() if (choice[0] < self.probability if choice else self.probability) else picture
