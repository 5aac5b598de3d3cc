"""Transforms that change pixels' values, and make them float32: `Color`, `Intensity` and `Normalize`."""

import math
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from stoker.core import seeds as draws
from stoker.core.arrays import Array, Ints
from stoker.core.errors import StokerError
from stoker.io.files import PathLike
from stoker.source.column import RecordError
from stoker.source.transform import Scope
from stoker.transforms.images.chain import ImageForm, ImageTransform
from stoker.transforms.images.opencv_xml import OpenCvXml
from stoker.transforms.images.pictures import Affine, Pictures, numbered

_FLOAT = np.dtype(np.float32)


def _is_bgr(stated: bool | None, scope: Scope) -> bool:
    return scope.table.columns[scope.name].stream.bgr if stated is None else stated


class Color(ImageTransform):
    """Change brightness, contrast and saturation, each by a fraction drawn between minus and plus its option.

    Pixels become `x * (1 + contrast) + brightness * mean(x)`, clipped to 0 to 255. Then the HSV saturation of
    three channels is multiplied by `1 + saturation`.
    """

    def __init__(self, *, brightness: float = 0.0, contrast: float = 0.0, saturation: float = 0.0) -> None:
        self.brightness, self.contrast, self.saturation = brightness, contrast, saturation
        for name, radius in vars(self).items():
            if not 0 <= radius <= 1:
                raise ValueError(f"{name}={radius} must be from 0 to 1")

    @property
    def random(self) -> bool:
        return bool(self.brightness or self.contrast or self.saturation)

    def _form_after(self, form: ImageForm, scope: Scope) -> ImageForm:
        return form._replace(floats=True)

    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        if not self.random:
            return pictures.as_floats()
        fractions = 2 * draws.uniform(scope.keys(records), 3) - 1
        return pictures.of(
            self._stacks(pictures, fractions * (self.brightness, self.contrast, self.saturation))
        )

    def _stacks(self, pictures: Pictures, changes: Array) -> Iterator[Array]:
        from stoker.transforms.images._kernels import change_levels, change_saturation

        brightness, (gains, ratios) = changes[:, :1], (1 + changes[:, 1:].T).astype(_FLOAT, order="C")
        for rows, stack in numbered(pictures.copies(_FLOAT)):
            values, shifts = stack.reshape(len(stack), -1), brightness[rows]
            if self.brightness:
                shifts = shifts * values.sum(axis=1, keepdims=True) / values.shape[1]
            change_levels(stack, gains[rows], shifts.astype(_FLOAT))
            if self.saturation and pictures.channels == 3:
                change_saturation(stack, ratios[rows])
            yield stack


class Intensity(ImageTransform):
    """Add one random colour to each image, along the principal components in `file`, and clip to 0 to 255.

    The colour is `EigVec @ (EigVal * normal(0, stddev, 3))`, in the order R, G, B. `bgr` says whether the
    images have the opposite order; by default their source does. A grey image gets the colour's grey level.
    """

    random = True

    def __init__(self, file: PathLike, stddev: float, *, bgr: bool | None = None) -> None:
        if not 0 <= stddev < math.inf:
            raise ValueError(f"{stddev=} must be 0 or more")
        self.file, self.stddev, self.bgr = file, stddev, bgr
        storage = OpenCvXml(file)
        self._files, values = storage.files, storage.numbers("EigVal/data", (3,)).astype(float)
        self._axes = storage.numbers("EigVec/data", (3, 3)) * values

    def _form_after(self, form: ImageForm, scope: Scope) -> ImageForm:
        if form.channels not in (1, 3):
            raise ValueError(f"Intensity needs 1 or 3 channels, but {scope.name!r} has {form.channels}")
        return form._replace(floats=True)

    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        u, v = np.hsplit(draws.uniform(scope.keys(records), 6), 2)
        normal = np.sqrt(-2 * np.log1p(-u)) * np.cos(math.tau * v)  # Box and Muller.
        shifts = (self._axes * normal[:, None]).sum(axis=2) * self.stddev
        if pictures.channels == 1:
            shifts = (shifts * (0.299, 0.587, 0.114)).sum(axis=1, keepdims=True)
        elif _is_bgr(self.bgr, scope):
            shifts = shifts[:, ::-1]
        return pictures.of(self._stacks(pictures, shifts.astype(_FLOAT, order="C")))

    def _stacks(self, pictures: Pictures, shifts: Array) -> Iterator[Array]:
        from stoker.transforms.images._kernels import change_levels

        gains = np.ones(len(shifts), _FLOAT)
        for rows, stack in numbered(pictures.copies(_FLOAT)):
            change_levels(stack, gains[rows], shifts[rows])
            yield stack


class Normalize(ImageTransform):
    """Turn pixels into float32 `(x - mean) / std`. With no arguments it only converts them.

    Each is a number, or a number for each channel. `mean` may also be an image: an array (height, width,
    channels), or the path of an OpenCV mean file. Such a file is in the order B, G, R, and is reversed
    unless the images are too. `bgr` says whether they are; by default their source does.
    """

    def __init__(
        self, mean: ArrayLike | PathLike = 0.0, std: ArrayLike = 1.0, *, bgr: bool | None = None
    ) -> None:
        self.mean, self.std, self.bgr = mean, std, bgr
        self._origin = "the mean"
        if isinstance(mean, str | os.PathLike):
            storage = OpenCvXml(mean)
            self._files = storage.files
            image = storage.numbers("MeanImg/data", tuple(map(storage.size, ("Row", "Col", "Channel"))))
            mean, self._origin = image[:, :, ::-1], f"the mean in {storage.file}"
        means, stds = np.array(mean, _FLOAT, ndmin=1), np.array(std, _FLOAT, ndmin=1)
        if means.ndim not in (1, 3) or not means.size or not np.isfinite(means).all():
            raise ValueError("mean must be finite: a number, one for each channel, an image or a path")
        if stds.ndim != 1 or not stds.size or not (np.isfinite(stds) & (stds >= np.finfo(_FLOAT).tiny)).all():
            raise ValueError(f"{std=} must be above 0: a number, or one for each channel")
        self._affine = Affine(means, 1 / stds)
        self._for_bgr = Affine(means[..., ::-1], 1 / stds) if self._files else self._affine
        self._only_converts = not means.any() and (stds == 1).all()

    def _form_after(self, form: ImageForm, scope: Scope) -> ImageForm:
        mean, channels = self._affine.mean, form.channels
        for name, values in (("mean", mean), ("std", self._affine.factor)):
            if values.ndim == 1 and len(values) not in (1, channels):
                raise ValueError(
                    f"{name} has {len(values)} numbers, but {scope.name!r} has {channels} channels"
                )
        if mean.ndim == 1:
            return form._replace(floats=True)
        size = form.size or (mean.shape[0], mean.shape[1])
        if (*size, channels) != mean.shape:
            raise StokerError(self._misfit(mean, (*size, channels)))
        return form._replace(size=size, floats=True)

    def _apply(self, pictures: Pictures, scope: Scope, records: Ints) -> Pictures:
        affine = self._for_bgr if _is_bgr(self.bgr, scope) else self._affine
        if affine.mean.ndim == 3 and (shape := pictures.other_shape(affine.mean.shape)):
            raise RecordError(self._misfit(affine.mean, shape))
        return pictures.as_floats() if self._only_converts else pictures.through(affine)

    def _misfit(self, mean: Array, shape: tuple[int, ...]) -> str:
        ours, theirs = (" x ".join(map(str, sizes)) for sizes in (mean.shape, shape))
        return (
            f"{self._origin} is {ours} (height x width x channels), but the image is {theirs}. "
            "Scale the images to the mean's size, or use another mean."
        )
