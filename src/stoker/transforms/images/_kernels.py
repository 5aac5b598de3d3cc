"""Loops over pixels. Unsigned indices and a constant number of channels let the compiler use vectors."""

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.jit import inline, kernel

_u = np.uint64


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
def write_images(pixels: Array, places: Ints, channels: int, mean: Array, factor: Array, out: Array) -> None:
    """Write `(pixels - mean) * factor` to `out`, of shape (images, planes, height, values in a row).

    There is one plane, or one for each channel. Four numbers of `places` hold where an image's window starts in
    `pixels`, the distance between its rows, whether it is mirrored, and its number in `out`. `mean` has the
    shape of one image in `out`, or a height of 1; `factor` is (planes, values in a row).
    """
    _, planes, height, size = out.shape
    width = size * planes // channels
    mirrored = np.empty(width * channels, pixels.dtype)
    for i in range(0, len(places), 4):
        for y in range(height):
            start = places[i] + y * places[i + 1]
            row = pixels[start : start + width * channels]
            if places[i + 2]:
                if channels == 3:
                    _mirror(row, mirrored, width, 3)
                else:
                    _mirror(row, mirrored, width, channels)
                row = mirrored
            for plane in range(planes):
                line, means = out[places[i + 3], plane, y], mean[plane, min(y, mean.shape[1] - 1)]
                if planes == 1:
                    _convert(row, 0, 1, means, factor[plane], line)
                elif planes == 3:
                    _convert(row, plane, 3, means, factor[plane], line)
                else:
                    _convert(row, plane, planes, means, factor[plane], line)


@kernel
def change_saturation(values: Array, ratio: np.float32) -> None:
    """Multiply the HSV saturation of pixels of three channels. That moves each away from the largest."""
    for i in range(len(values) // 3):
        a, b, c = values[_u(3 * i)], values[_u(3 * i + 1)], values[_u(3 * i + 2)]
        top = max(a, b, c)
        factor = min(ratio, top / max(top - min(a, b, c), np.float32(1e-20)))
        values[_u(3 * i)] = max(top - (top - a) * factor, np.float32(0))
        values[_u(3 * i + 1)] = max(top - (top - b) * factor, np.float32(0))
        values[_u(3 * i + 2)] = max(top - (top - c) * factor, np.float32(0))
