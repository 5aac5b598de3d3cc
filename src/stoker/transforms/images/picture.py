"""An image on its way through a chain of transforms, with the work that can wait until it is written."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stoker.core.arrays import Array
from stoker.core.pixels import OpenJpeg, opencv
from stoker.source.column import RecordError

# Small images are written many at a call, so that threads seldom wait for the GIL. Crops of 32 x 32 images take a
# fifth longer without that.
_GROUP_BYTES = 1 << 17


@dataclass(frozen=True, eq=False)
class Affine:
    """`(pixels - mean) * factor`. `mean` is float32 (channels,) or a whole image; `factor` is (channels,)."""

    mean: Array
    factor: Array


_UNCHANGED = Affine(np.zeros(1, np.float32), np.ones(1, np.float32))
_CONVERTED = Affine(_UNCHANGED.mean, _UNCHANGED.factor)  # The same values, but as float32.


class Picture:
    """A window of `source`, then mirrored if `mirrored`, then put through `affine`.

    `source` is uint8 or float32 (height, width, channels). It may be borrowed, so it is never changed.
    """

    __slots__ = ("affine", "channels", "height", "left", "mirrored", "source", "top", "width")

    def __init__(self, source: Array | OpenJpeg) -> None:
        self.source = source
        self.height, self.width, self.channels = source.shape
        self.top = self.left = 0
        self.mirrored = False
        self.affine = _UNCHANGED

    def crop(self, top: int, left: int, height: int, width: int) -> "Picture":
        picture = self._movable()
        picture.top += top
        picture.left += picture.width - left - width if picture.mirrored else left
        picture.height, picture.width = height, width
        return picture

    def mirror(self) -> "Picture":
        picture = self._movable()
        picture.mirrored = not picture.mirrored
        return picture

    def through(self, affine: Affine) -> "Picture":
        picture = self if self.affine in (_UNCHANGED, _CONVERTED) else Picture(self.pixels())
        picture.affine = affine
        return picture

    def as_floats(self) -> "Picture":
        return self.through(_CONVERTED) if self.affine is _UNCHANGED else self

    def reduced(self, height: int, width: int) -> "Picture":
        """Return the picture at the smallest scale that JPEG offers and that leaves it at least this size."""
        most = min(self.height // height, self.width // width, 8)
        if most >= 2 and isinstance(self.source, OpenJpeg) and self.affine.mean.ndim == 1:
            self.source.reduce(scale := 1 << (most.bit_length() - 1))
            self.top, self.left = (self.top + scale // 2) // scale, (self.left + scale // 2) // scale
            self.height, self.width = self.height // scale, self.width // scale
        return self

    def _movable(self) -> "Picture":
        """Return the picture with nothing left to do that depends on a pixel's place."""
        return self if self.affine.mean.ndim == 1 else Picture(self.pixels())

    def decoded(self) -> Array:
        """Return `source` as an array, down to the bottom of the window at least."""
        if isinstance(self.source, OpenJpeg):
            self.source = self.source.top_rows(self.top + self.height)
        return self.source

    def pixels(self) -> Array:
        """Return the result so far. It may be a view of `source`."""
        if self.affine is not _UNCHANGED:
            return self.copy(np.dtype(np.float32))
        window = self.decoded()[self.top : self.top + self.height, self.left : self.left + self.width]
        return opencv().flip(window, 1).reshape(window.shape) if self.mirrored else window

    def copy(self, dtype: np.dtype[np.generic], *, transposed: bool = False) -> Array:
        """Return the result so far as a new array."""
        sides = (self.height, self.width)
        out = np.empty((self.channels, *sides) if transposed else (*sides, self.channels), dtype)
        write([self], out[None], [0], transposed=transposed)
        return out


def write(pictures: Iterable[Picture], out: Array, at: list[int], *, transposed: bool) -> None:
    """Finish each picture into `out[at[i]]`. All have been through the same transforms."""
    from stoker.transforms.images._kernels import write_images

    height, width, channels = shape = (*out.shape[2:], out.shape[1]) if transposed else out.shape[1:]
    planes = out.reshape(len(out), channels if transposed else 1, height, -1)
    for affine, sources, places in _runs(pictures, at, shape):
        first = sources[0]
        alone = len(sources) == 1 and first.flags.writeable
        pixels = first.ravel() if alone else np.frombuffer(bytearray().join(sources), first.dtype)  # type: ignore[arg-type]
        mean, factor = _tables(affine, width, channels, transposed)
        write_images(pixels, np.array(places), channels, mean, factor, planes)


def _runs(
    pictures: Iterable[Picture], at: list[int], shape: tuple[int, ...]
) -> Iterator[tuple[Affine, list[Array], list[int]]]:
    """Yield the sources that one call can write, and the `places` of `write_images`."""
    affine, sources, places, size = _UNCHANGED, list[Array](), list[int](), 0
    for picture, number in zip(pictures, at, strict=True):
        if (found := (picture.height, picture.width, picture.channels)) != shape:
            raise RecordError(f"expected an image of shape {shape} like the others, but found {found}.")
        source = picture.decoded()
        large = max(size * source.itemsize, source.nbytes) >= _GROUP_BYTES
        if sources and (large or picture.affine is not affine or source.dtype != sources[0].dtype):
            yield affine, sources, places
            sources, places, size = [], [], 0
        stride = source.shape[1] * shape[2]
        places += (size + picture.top * stride + picture.left * shape[2], stride, picture.mirrored, number)
        sources.append(source)
        affine, size = picture.affine, size + source.size
    if sources:
        yield affine, sources, places


@functools.lru_cache(maxsize=16)
def _tables(affine: Affine, width: int, channels: int, transposed: bool) -> tuple[Array, Array]:
    """Return the mean and the factor as `write_images` takes them."""

    def laid_out(values: Array) -> Array:
        image = np.broadcast_to(values, (len(values) if values.ndim == 3 else 1, width, channels))
        image = image.transpose(2, 0, 1) if transposed else image.reshape(1, len(image), -1)
        return np.array(image, order="C")

    return laid_out(affine.mean), laid_out(affine.factor)[:, 0].copy()
