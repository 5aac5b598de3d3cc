"""Running image transforms as one chain: the images go through all of them, and then into the batch."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.pixels import EncodedImage, Jpeg
from stoker.core.stream import Stream
from stoker.source.column import Column, Computed, Memo, Pieces, RecordError, ones
from stoker.source.traits import Reads
from stoker.source.transform import Scope, Transform
from stoker.transforms.images.pictures import Pictures

# Only a JPEG tells its size before it is decoded. Other images wait in memory until they fill this.
_DECODED_BYTES = 1 << 23


class ImageForm(NamedTuple):
    """What all images have in common at one point of a chain."""

    size: tuple[int, int] | None  # Height and width.
    channels: int
    floats: bool
    transposed: bool = False


class ImageTransform(Transform):
    """A step of a chain. It sees every image as (height, width, channels), even after `Transpose`."""

    _files: Reads = None

    @property
    def random(self) -> bool:
        return False

    @property
    def reads(self) -> Reads:
        return self._files

    def wrap(self, column: Column, scope: Scope) -> Column:
        if isinstance(column, _ImageChain):
            base, steps, form = column.base, column.steps, column.form
        else:
            base, steps, form = column, (), _first_form(column, scope, type(self).__name__)
        return _ImageChain(base, (*steps, (self, scope)), self._form_after(form, scope))

    def _form_after(self, form: ImageForm, scope: Scope) -> ImageForm:
        """Return the form of the results, or raise if images of this form do not suit."""
        return form

    @abstractmethod
    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        """Return the transformed pictures of these records. `pictures` is used up."""

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(options)})"


class Transpose(ImageTransform):
    """Put the channels first: (height, width, channels) becomes (channels, height, width)."""

    def _form_after(self, form: ImageForm, scope: Scope) -> ImageForm:
        if form.transposed:
            raise ValueError(f"stream {scope.name!r} has been through Transpose already")
        return form._replace(transposed=True)

    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        return pictures  # The write to the batch does it.


class _ImageChain(Computed):
    def __init__(
        self, base: Column, steps: tuple[tuple[ImageTransform, Scope], ...], form: ImageForm
    ) -> None:
        self.base, self.steps, self.form = base, steps, form
        self.inputs = base.undecoded() or base
        shape = None
        if form.size:
            shape = (form.channels, *form.size) if form.transposed else (*form.size, form.channels)
        stream = Stream.of_arrays(shape, np.float32 if form.floats else np.uint8, timed=False)
        self.stream = replace(stream, bgr=base.stream.bgr)
        self.lengths = ones(len(steps[0][1].table))

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        dtype, transposed = self.stream.dtype, self.form.transposed
        return [
            image
            for _, pictures in self._transformed(records, memo)
            for stack in pictures.copies(dtype, transposed=transposed)
            for image in stack
        ]

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        for rows, pictures in self._transformed(pieces.records, pieces.memo):
            pictures.write(out, np.ascontiguousarray(at[rows]), transposed=self.form.transposed)

    def _transformed(self, records: Ints, memo: Memo) -> Iterator[tuple[slice, Pictures]]:
        """Yield the pictures of some of the records at a time, and usually of all at once."""
        dtype, channels, stop = _pixel_type(self.base.stream), self.form.channels, 0
        values = self.inputs.load(records, memo)
        while values:
            images = _take_opened(values, dtype)
            shapes = np.array([side for image in images for side in image.shape]).reshape(-1, 3)
            if others := set(shapes[:, 2].tolist()) - {channels}:
                raise RecordError(f"expected {channels} channels like the others, but found {others.pop()}.")
            pictures = Pictures(images, shapes[:, :2], channels, floats=dtype is np.float32)
            rows = slice(stop, stop := stop + len(images))
            for step, scope in self.steps:
                pictures = step._apply(pictures, scope, records[rows])
            yield rows, pictures


def _take_opened(values: list[Any], dtype: type[np.generic]) -> list[Array | Jpeg]:
    """Take the first values out of the list, as images whose shapes are known."""
    images: list[Array | Jpeg] = []
    decoded_bytes = 0
    for i, value in enumerate(values):
        if isinstance(value, Jpeg):
            images.append(value)
        elif not isinstance(value, EncodedImage):
            images.append(_as_pixels(value, dtype))
        elif i and value is values[i - 1]:
            images.append(images[-1])
        elif decoded_bytes > _DECODED_BYTES:
            break
        else:
            images.append(pixels := value.decode())
            decoded_bytes += pixels.nbytes
    del values[: len(images)]
    return images


def _pixel_type(stream: Stream) -> type[np.generic]:
    return np.uint8 if stream.dtype == np.uint8 else np.float32


def _as_pixels(value: Any, dtype: type[np.generic]) -> Array:
    """Return a contiguous array of shape (height, width, channels), without a copy if `value` is one."""
    is_array = isinstance(value, np.ndarray)
    is_image = is_array and value.ndim in (2, 3) and value.size
    if not is_image or (dtype is np.uint8 and value.dtype != dtype):
        found = f"{value.dtype} {value.shape}" if is_array else type(value).__name__
        raise RecordError(
            f"expected an image of {dtype.__name__} (height, width, channels), but found {found}."
        )
    pixels = np.ascontiguousarray(value, dtype)
    return pixels if pixels.ndim == 3 else pixels[:, :, None]


def _first_form(column: Column, scope: Scope, transform: str) -> ImageForm:
    """Return the form of a stream that no image transform has just made. One record shows its channels."""
    stream, table, name = column.stream, scope.table, scope.name
    # A list of arrays is taken for sequences, so the first axis of an image may count as time.
    axes = 3 if stream.shape is None else len(stream.shape) + stream.timed
    is_sequence = stream.timed and axes == 2 and stream.dtype != np.uint8
    if stream.kind not in ("dense", "integer") or axes not in (2, 3) or is_sequence:
        raise ValueError(f"{transform} needs images of (height, width, channels), but {name!r} is {stream}")
    floats = _pixel_type(stream) is np.float32

    def first_shape(record: int) -> tuple[int, ...]:
        [value] = (column.undecoded() or column).load(np.array([record]), Memo())
        if isinstance(value, EncodedImage):
            return 0, 0, value.channels
        return _as_pixels(value, np.float32).shape

    fixed = stream.shape is not None and not stream.timed
    if fixed:
        height, width, channels = (*stream.frame_shape, 1)[:3]
    else:
        height, width, channels = table.probe(lambda i: table.naming(name, i, lambda: first_shape(i)))
    if height in (1, 3) and channels > 4:
        raise ValueError(
            f"{transform} needs the channels last, but {name!r} has the shape {(height, width, channels)}. "
            "Put Transpose at the end."
        )
    return ImageForm((height, width) if fixed else None, channels, floats)
