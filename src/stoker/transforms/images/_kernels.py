"""Loops over windows and pixels. Unsigned indices and a constant number of channels let the compiler use vectors."""

import math

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.jit import inline, kernel
from stoker.transforms.images.windows import HEIGHT, LEFT, MIRRORED, TOP, WIDTH

_u = np.uint64
Range = tuple[float, float]


@inline
def _between(ends: Range, fraction: float) -> float:
    return ends[0] + (ends[1] - ends[0]) * fraction


@kernel
def draw_crop_sizes(
    windows: Ints, numbers: Array, side_ratio: Range, area_ratio: Range, aspect_ratio: Range, sizes: Ints
) -> None:
    """Note the first size that fits each window, or else its own. A ratio that is not given is (0, 0).

    Each attempt takes three of a row of random `numbers`, after the first two.
    """
    for i in range(len(windows)):
        height, width = windows[i, HEIGHT], windows[i, WIDTH]
        sizes[i, 0], sizes[i, 1] = height, width
        for at in range(2, numbers.shape[1], 3):
            h, w = height, width
            if side_ratio[0]:
                h = w = int(min(height, width) * _between(side_ratio, numbers[i, at]) + 0.5)
            elif area_ratio[0]:
                h = w = int(math.sqrt(height * width * _between(area_ratio, numbers[i, at])) + 0.5)
            aspect, area = _between(aspect_ratio, numbers[i, at + 1]), h * w
            if aspect != 1:
                tall = numbers[i, at + 2] < 0.5
                h = int(math.sqrt(area * aspect if tall else area / aspect))
                w = int(math.sqrt(area / aspect if tall else area * aspect))
            if h <= height and w <= width:
                sizes[i, 0], sizes[i, 1] = max(h, 1), max(w, 1)
                break


@kernel
def crop_windows(windows: Ints, sizes: Ints, places: Array, spare: int) -> None:
    """Cut each window down to a size. Its row of `places` starts with the shares above and to the left of it.

    They are shares of the pixels that are cut off, and `spare` more.
    """
    for i, window in enumerate(windows):
        below, beside = window[HEIGHT] - sizes[i, 0], window[WIDTH] - sizes[i, 1]
        left = int(places[i, 1] * (beside + spare))
        window[TOP] += int(places[i, 0] * (below + spare))
        window[LEFT] += beside - left if window[MIRRORED] else left
        window[HEIGHT], window[WIDTH] = sizes[i, 0], sizes[i, 1]


@inline
def _mirror(row: Array, out: Array, width: int, channels: int) -> None:
    for x in range(width):
        for channel in range(channels):
            out[_u(x * channels + channel)] = row[_u((width - 1 - x) * channels + channel)]


@inline
def _convert(row: Array, first: int, step: int, mean: Array, factor: Array, out: Array) -> None:
    for x in range(len(out)):
        out[_u(x)] = (np.float32(row[_u(first + x * step)]) - mean[_u(x)]) * factor[_u(x)]


@kernel
def write_images(stack: Array, windows: Ints, mean: Array, factor: Array, out: Array, at: Ints) -> bool:
    """Write `(pixels - mean) * factor` for window `i` of `stack[i]` to `out[at[i]]`, or return False.

    `out` is (images, planes, height, values in a row), with one plane or one for each channel. `mean` has the
    shape of one image in `out`, or a height of 1; `factor` is (planes, values in a row).
    """
    _, planes, height, size = out.shape
    _, rows, columns, channels = stack.shape
    width, pixels = size * planes // channels, stack.reshape(-1)
    mirrored = np.empty(width * channels, stack.dtype)
    for i in range(len(stack)):
        top, left = windows[i, TOP], windows[i, LEFT]
        fits = windows[i, HEIGHT] == height and windows[i, WIDTH] == width
        if not fits or top + height > rows or left + width > columns:
            return False
        for y in range(height):
            start = ((i * rows + top + y) * columns + left) * channels
            row = pixels[start : start + width * channels]
            if windows[i, MIRRORED]:
                if channels == 3:
                    _mirror(row, mirrored, width, 3)
                else:
                    _mirror(row, mirrored, width, channels)
                row = mirrored
            for plane in range(planes):
                line, means = out[at[i], plane, y], mean[plane, min(y, mean.shape[1] - 1)]
                if planes == 1:
                    _convert(row, 0, 1, means, factor[plane], line)
                elif planes == 3:
                    _convert(row, plane, 3, means, factor[plane], line)
                else:
                    _convert(row, plane, planes, means, factor[plane], line)
    return True


@inline
def _clip(value: np.float32) -> np.float32:
    return np.float32(0) if value < 0 else np.float32(255) if value > 255 else value


@kernel
def change_levels(stack: Array, gains: Array, shifts: Array) -> None:
    """Turn image `i` into `pixels * gains[i] + shifts[i]`, clipped. That is one shift, or one for each channel."""
    count, height, width, channels = stack.shape
    rows, shift = stack.reshape(count, height, -1), np.empty(width * channels, np.float32)
    for i in range(count):
        for x in range(len(shift)):
            shift[x] = shifts[i, x % shifts.shape[1]]
        for y in range(height):
            row, gain = rows[i, y], gains[i]
            for x in range(len(row)):
                row[_u(x)] = _clip(row[_u(x)] * gain + shift[_u(x)])


@kernel
def change_saturation(stack: Array, ratios: Array) -> None:
    """Multiply the HSV saturation of images of three channels. That moves each away from the largest."""
    for number in range(len(stack)):
        values, ratio = stack[number].reshape(-1), ratios[number]
        for i in range(len(values) // 3):
            a, b, c = values[_u(3 * i)], values[_u(3 * i + 1)], values[_u(3 * i + 2)]
            top = max(a, b, c)
            factor = min(ratio, top / max(top - min(a, b, c), np.float32(1e-20)))
            values[_u(3 * i)] = max(top - (top - a) * factor, np.float32(0))
            values[_u(3 * i + 1)] = max(top - (top - b) * factor, np.float32(0))
            values[_u(3 * i + 2)] = max(top - (top - c) * factor, np.float32(0))
