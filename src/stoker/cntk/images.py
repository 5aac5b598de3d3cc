"""Translating CNTK's image deserializers and transforms."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker import transforms as native
from stoker.cntk.members import CHUNK_BYTES, INPUT, BundleMember, custom_transform, inputs_of, renamed
from stoker.cntk.options import OptionBlock
from stoker.core.errors import FormatError
from stoker.formats.images import read_images
from stoker.source.transform import Transform

IMAGES = ("file", "grayscale", "multiViewCrop")
LABELS = ("labelDim", "labelType")
_RADII = ("brightnessRadius", "contrastRadius", "saturationRadius")
_POSITIONS = {"center": "center", "randomSide": "random", "randomArea": "random", "multiView10": "ten_views"}

TransformStep = tuple[str, Any]
"""A transform's type with its options, or "" with one of stoker's own transforms or a function."""


def image_files(options: OptionBlock, *, base64: bool = False) -> BundleMember:
    inputs = inputs_of(options)
    labels = [stream for stream in inputs.values() if stream.owns("labelDim")]
    images = [stream for stream in inputs.values() if not stream.owns("labelDim")]
    for stream in inputs.values():
        stream.expect(INPUT, LABELS)
    if len(images) != 1 or len(labels) > 1:
        raise options.error("expected one stream with transforms, and at most one with labelDim", "input")
    steps = steps_of(images[0]) if images[0].owns("transforms") else []
    return image_member(options, images[0], labels, steps, base64=base64)


def image_member(
    options: OptionBlock,
    image: OptionBlock,
    labels: Sequence[OptionBlock],
    steps: Sequence[TransformStep],
    *,
    base64: bool = False,
) -> BundleMember:
    file, classes = options.path("file"), None
    for label in labels:
        label.choice("labelType", ("classification", "category"), "classification")
        classes = label.integer("labelDim", least=1)
    color: Any = "gray" if _is_grey(options, steps) else "bgr"
    source = read_images(file, color=color, labels=bool(labels), classes=classes, base64=base64)
    transforms = native_transforms(steps)
    if all(kind in TRANSFORMS for kind, _ in steps):
        transforms.append(native.Normalize())  # The cast to float32, as part of the write to the batch.
    return BundleMember(
        renamed(source, {image.name: "image"} | {label.name: "label" for label in labels}),
        {stream.name: stream for stream in (image, *labels)},
        chunks=os.path.getsize(file) // CHUNK_BYTES + 1 if base64 and os.path.isfile(file) else None,
        transforms={image.name: transforms},
        ten_views=options.flag("multiViewCrop")
        or any(kind == "Crop" and _position(block) == "ten_views" for kind, block in steps),
    )


def steps_of(stream: OptionBlock) -> list[TransformStep]:
    """Return the `transforms` of a stream."""
    steps: list[TransformStep] = []
    for item in stream.array("transforms"):
        if not isinstance(item, Mapping):
            if not (isinstance(item, Transform) or callable(item)):
                raise stream.error(f"transforms must be blocks, but one is {item!r:.60}", "transforms")
            steps.append(("", item))
            continue
        block = OptionBlock(item, "transforms", stream)
        if (kind := block.kind(TRANSFORMS)) in block.types:
            steps += [("", transform) for transform in custom_transform(kind, block)]
        else:
            block.expect(("type", "module", "precision"), TRANSFORMS[kind][1])
            steps.append((kind, block))
    return steps


def native_transforms(steps: Sequence[TransformStep]) -> list[Any]:
    transforms: list[Any] = []
    for kind, step in steps:
        try:
            transforms += TRANSFORMS[kind][0](step) if kind else [step]
        except ValueError as error:
            raise error if isinstance(error, FormatError) else step.error(f"{kind}: {error}") from None
    return transforms


def _is_grey(options: OptionBlock, steps: Sequence[TransformStep]) -> bool:
    scales = [(block.integer("channels"), block) for kind, block in steps if kind == "Scale"]
    grey = options.flag("grayscale", any(channels == 1 for channels, _ in scales))
    for channels, block in scales:
        if channels != (1 if grey else 3):
            expected = "grayscale gives 1" if grey else "a colour image has 3"
            raise block.error(f"channels is {channels}, but {expected}", "channels")
    return grey


def _position(crop: OptionBlock) -> Any:
    return _POSITIONS[crop.choice("cropType", _POSITIONS, "center")]


def _pair(block: OptionBlock, name: str, values: Sequence[Any]) -> tuple[Any, Any]:
    if len(values) not in (1, 2):
        raise block.error(f"{name} must be one number or two", name)
    return values[0], values[-1]


def _crop(block: OptionBlock) -> list[Transform]:
    jitter = block.choice("jitterType", ("none", "uniRatio"), "none") != "none"

    def ratio(name: str, default: float) -> Any:
        low, high = _pair(block, name, block.numbers(name, default))
        if low > high:
            raise block.error(f"{name} must be low:high, but is {low}:{high}", name)
        return None if low == high == 0 else (low, high) if jitter else low

    position, size = _position(block), _pair(block, "cropSize", block.integers("cropSize", 0))
    if min(size) > 0:
        crop = native.Crop(position, size=size)
    else:
        side, area, aspect = ratio("sideRatio", 0), ratio("areaRatio", 0), ratio("aspectRatio", 1)
        crop = native.Crop(position, side_ratio=side, area_ratio=area, aspect_ratio=aspect or 1.0)
    mirrors = position != "ten_views" and block.flag("hflip", position == "random")
    return [crop, native.Flip()] if mirrors else [crop]


def _scale(block: OptionBlock) -> list[Transform]:
    width, height = block.integer("width", least=1), block.integer("height", least=1)
    mode: Any = block.choice("scaleMode", ("fill", "crop", "pad"), "fill")
    method: Any = block.choice("interpolations", ("nearest", "linear", "cubic", "lanczos"), "linear")
    pad = block.integer("padValue", -1, least=-1)
    pad_value = pad if pad >= 0 and mode == "pad" else None
    return [native.Scale(width, height, mode=mode, interpolation=method, pad_value=pad_value)]


def _color(block: OptionBlock) -> list[Transform]:
    radii = {name.removesuffix("Radius"): block.number(name, 0) for name in _RADII}
    return [native.Color(**radii)] if any(radii.values()) else []


def _intensity(block: OptionBlock) -> list[Transform]:
    file, deviation = block.text("intensityFile", ""), block.number("intensityStdDev", 0)
    return [native.Intensity(file, deviation, bgr=True)] if file and deviation else []


def _mean(block: OptionBlock) -> list[Transform]:
    return [native.Normalize(file, bgr=True)] if (file := block.text("meanFile", "")) else []


# For each type, what builds it, and its options.
TRANSFORMS: dict[str, tuple[Callable[[OptionBlock], list[Transform]], Sequence[str]]] = {
    "Crop": (_crop, ("cropType", "cropSize", "sideRatio", "areaRatio", "aspectRatio", "jitterType", "hflip")),
    "Scale": (_scale, ("width", "height", "channels", "interpolations", "scaleMode", "padValue")),
    "Color": (_color, _RADII),
    "Intensity": (_intensity, ("intensityFile", "intensityStdDev")),
    "Mean": (_mean, ("meanFile",)),
    "Transpose": (lambda block: [native.Transpose()], ()),
    "Cast": (lambda block: [], ()),
}
