"""Built-in transforms, for `source.transform(stream=[...])`."""

from stoker.transforms.audio import Fbank, Resample, SpeedPerturb
from stoker.transforms.features import Cmvn, Context, Deltas, SpecAugment, Subsample
from stoker.transforms.images import Color, Crop, Flip, Intensity, Normalize, Scale, Transpose

__all__ = [
    "Cmvn",
    "Color",
    "Context",
    "Crop",
    "Deltas",
    "Fbank",
    "Flip",
    "Intensity",
    "Normalize",
    "Resample",
    "Scale",
    "SpecAugment",
    "SpeedPerturb",
    "Subsample",
    "Transpose",
]
