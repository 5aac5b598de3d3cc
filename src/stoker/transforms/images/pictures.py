"""A batch's images on their way through a chain of transforms, with the work that can wait until they are written.

Sizes, crops and flips are worked out for all of them at once. Their pixels then pass a few images at a time, as
stacks of shape (images, height, width, channels), so that large ones never fill the memory.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice

import numpy as np
from numpy.typing import DTypeLike

from stoker.core.arrays import Array, Ints, first_true
from stoker.core.pixels import Jpeg, opencv
from stoker.source.column import RecordError
from stoker.transforms.images.windows import HEIGHT, MIRRORED, TOP

_COPY_VALUES = 1 << 21  # In one stack of `copies`.
_COPIED_BYTES = 1 << 17  # The most that are copied to make one stack of small originals.
_JPEG_SCALES = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8])  # The largest that is at most each number.


@dataclass(frozen=True, eq=False)
class Affine:
    """`(pixels - mean) * factor`. `mean` is float32 (channels,) or a whole image; `factor` is (channels,)."""

    mean: Array
    factor: Array


_UNCHANGED = Affine(np.zeros(1, np.float32), np.ones(1, np.float32))


class Pictures:
    """A window of each image of `source`, then mirrored if it says so, then put through `affine`.

    `source` is a list of the original images, or yields the stacks that a transform makes. Pixels are uint8 or
    float32. They may be borrowed, so they are never changed. Each method uses up the pictures.
    """

    def __init__(
        self, source: list[Array | Jpeg] | Iterator[Array], sizes: Ints, channels: int, *, floats: bool
    ) -> None:
        self.source, self.channels, self.floats = source, channels, floats
        self.windows = np.zeros((len(sizes), MIRRORED + 1), np.int64)
        self.sizes = self.windows[:, HEIGHT:MIRRORED]
        self.sizes[:] = sizes
        self._whole_sizes = sizes
        self.affine: Affine | None = None
        self.scales = [1] * len(sizes)  # At which JPEGs are to be decoded.

    def __len__(self) -> int:
        return len(self.windows)

    def of(self, stacks: Iterator[Array]) -> "Pictures":
        """Return pictures of the same sizes with these pixels, which are float32."""
        return Pictures(stacks, self.sizes, self.channels, floats=True)

    def movable(self) -> "Pictures":
        """Return the pictures with nothing left to do that depends on a pixel's place, so that windows may change."""
        return self.of(self.copies(np.float32)) if self.affine and self.affine.mean.ndim > 1 else self

    def through(self, affine: Affine) -> "Pictures":
        pictures = self if self.affine in (None, _UNCHANGED) else self.of(self.copies(np.float32))
        pictures.affine, pictures.floats = affine, True
        return pictures

    def as_floats(self) -> "Pictures":
        return self if self.floats else self.through(_UNCHANGED)

    def reduced(self, least: Ints) -> "Pictures":
        """Return the pictures at the smallest scales that JPEG offers and that leave them these sizes."""
        pictures = self.movable()
        if isinstance(pictures.source, list):
            is_jpeg = [isinstance(image, Jpeg) for image in pictures.source]
            scales = _JPEG_SCALES[np.minimum((self.sizes // least).min(axis=1), 8) * is_jpeg][:, None]
            self.windows[:, :HEIGHT] += scales // 2
            self.windows[:, :MIRRORED] //= scales
            self.scales = scales[:, 0].tolist()
        return pictures

    def each(self) -> Iterator[Array]:
        """Yield the result so far, image by image. Each lasts only until the next is asked for."""
        if self.affine:
            yield from chain.from_iterable(self.copies(np.float32))
            return
        tops, lefts = self.windows[:, :HEIGHT].T.tolist()
        bottoms, rights = (self.windows[:, :HEIGHT] + self.sizes).T.tolist()
        if isinstance(self.source, list):  # One buffer for all stays in the processor's cache.
            room = max(map(operator.mul, *self._whole_sizes.T.tolist())) * self.channels
            images = _decoded(self.source, bottoms, self.scales, np.empty(room, np.uint8).data)
        else:
            images = chain.from_iterable(self.source)
        mirrored = self.windows[:, MIRRORED].tolist()
        for image, top, bottom, left, right, mirror in zip(
            images, tops, bottoms, lefts, rights, mirrored, strict=True
        ):
            window = image[top:bottom, left:right]
            yield opencv().flip(window, 1).reshape(window.shape) if mirror else window

    def copies(self, dtype: DTypeLike, *, transposed: bool = False) -> Iterator[Array]:
        """Yield the result so far as new stacks."""
        for rows, stack in numbered(self._stacks()):
            windows = self.windows[rows]
            for size, same in groupby(self.sizes[rows].tolist()):
                shape = (self.channels, *size) if transposed else (*size, self.channels)
                while count := len(list(islice(same, _COPY_VALUES // math.prod(shape) + 1))):
                    out = np.empty((count, *shape), dtype)
                    self._write(stack[:count], windows[:count], out, np.arange(count), transposed)
                    stack, windows = stack[count:], windows[count:]
                    yield out

    def write(self, out: Array, at: Ints, *, transposed: bool) -> None:
        """Finish picture `i` into `out[at[i]]`."""
        for rows, stack in numbered(self._stacks()):
            self._write(stack, self.windows[rows], out, at[rows], transposed)

    def other_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the first (height, width, channels) that is not `shape`, if there is one."""
        row = first_true((self.sizes != shape[:2]).any(axis=1)) if shape[2] == self.channels else 0
        return None if row is None else (*self.sizes[row].tolist(), self.channels)

    def _write(self, stack: Array, windows: Ints, out: Array, at: Ints, transposed: bool) -> None:
        from stoker.transforms.images._kernels import write_images

        height, width = out.shape[2:] if transposed else out.shape[1:3]
        planes = out.reshape(len(out), self.channels if transposed else 1, height, -1)
        mean, factor = _tables(self.affine or _UNCHANGED, width, self.channels, transposed)
        if not write_images(stack, windows, mean, factor, planes, at):
            shape = height, width, self.channels
            if found := self.other_shape(shape):
                raise RecordError(f"expected an image of shape {shape} like the others, but found {found}.")
            raise RecordError("the image has fewer pixels than its header states.")

    def _stacks(self) -> Iterator[Array]:
        if not isinstance(self.source, list):
            return self.source
        bottoms = (self.windows[:, TOP] + self.windows[:, HEIGHT]).tolist()
        return _stacked(_decoded(self.source, bottoms, self.scales))


def _decoded(
    images: list[Array | Jpeg], bottoms: list[int], scales: list[int], buffer: memoryview | None = None
) -> Iterator[Array]:
    """Take each image out of the list and yield it, down to its bottom at least. Views of one share its decoding."""
    images.reverse()
    kept_scale = 0  # At which `pixels` holds all of this image, if it does.
    for bottom, scale in zip(bottoms, scales, strict=True):
        image = images.pop()
        again = images and images[-1] is image
        if not isinstance(image, Jpeg):
            pixels = image
        elif scale != kept_scale:
            pixels = image.top_rows(image.shape[0] if again else bottom, scale, buffer)
        kept_scale = scale if again else 0
        yield pixels


def numbered(stacks: Iterable[Array]) -> Iterator[tuple[slice, Array]]:
    """Yield each stack with the numbers of its images."""
    stop = 0
    for stack in stacks:
        yield slice(stop, stop := stop + len(stack)), stack


def _stacked(images: Iterator[Array]) -> Iterator[Array]:
    """Yield large images alone, and small neighbours of one shape together."""
    for _, same in groupby(images, operator.attrgetter("shape")):
        group = iter(same)
        for first in group:
            others = list(islice(group, _COPIED_BYTES // first.nbytes))
            yield np.array([first, *others]) if others or not first.flags.writeable else first[None]


@functools.lru_cache(maxsize=16)
def _tables(affine: Affine, width: int, channels: int, transposed: bool) -> tuple[Array, Array]:
    """Return the mean and the factor as `write_images` takes them."""

    def laid_out(values: Array) -> Array:
        image = np.broadcast_to(values, (len(values) if values.ndim == 3 else 1, width, channels))
        image = image.transpose(2, 0, 1) if transposed else image.reshape(1, len(image), -1)
        return np.array(image, order="C")

    return laid_out(affine.mean), laid_out(affine.factor)[:, 0].copy()
