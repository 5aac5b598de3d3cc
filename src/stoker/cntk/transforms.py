"""`cntk.io.transforms`. Each function returns a dict of options, on which further ones may be set."""

import os
from collections.abc import Sequence
from typing import Any

__all__ = ["color", "crop", "mean", "scale"]


def crop(
    crop_type: str = "center",
    crop_size: int | Sequence[int] = 0,
    side_ratio: float | Sequence[float] = 0.0,
    area_ratio: float | Sequence[float] = 0.0,
    aspect_ratio: float | Sequence[float] = 1.0,
    jitter_type: str = "none",
) -> dict[str, Any]:
    """Cut out a part: "center", "randomside", "randomarea" or "multiview10". The random two also mirror.

    `crop_size` is one number or (width, height). A ratio is one number or (low, high), of which
    `jitter_type="none"` takes the low end and "uniratio" draws any.
    """
    return {
        "type": "Crop",
        "cropType": crop_type,
        "cropSize": crop_size,
        "sideRatio": side_ratio,
        "areaRatio": area_ratio,
        "aspectRatio": aspect_ratio,
        "jitterType": jitter_type,
    }


def scale(
    width: int,
    height: int,
    channels: int,
    interpolations: str = "linear",
    scale_mode: str = "fill",
    pad_value: int = -1,
) -> dict[str, Any]:
    """Resize by stretching ("fill"), cutting ("crop") or padding ("pad"). One channel means grey."""
    return {
        "type": "Scale",
        "width": width,
        "height": height,
        "channels": channels,
        "interpolations": interpolations,
        "scaleMode": scale_mode,
        "padValue": pad_value,
    }


def mean(filename: str | os.PathLike[str]) -> dict[str, Any]:
    """Subtract the image in an OpenCV XML file."""
    return {"type": "Mean", "meanFile": filename}


def color(
    brightness_radius: float = 0.0, contrast_radius: float = 0.0, saturation_radius: float = 0.0
) -> dict[str, Any]:
    """Change brightness, contrast and saturation at random, each within its radius."""
    return {
        "type": "Color",
        "brightnessRadius": brightness_radius,
        "contrastRadius": contrast_radius,
        "saturationRadius": saturation_radius,
    }
