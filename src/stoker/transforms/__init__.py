"""Built-in transforms, for `source.transform(stream=[...])`."""

from stoker.transforms.audio import Fbank, Mfcc, Resample, SpeedPerturb, WhisperMel
from stoker.transforms.features import Cmvn, Context, Deltas, SpecAugment, Subsample
from stoker.transforms.images import Color, Crop, Flip, Intensity, Normalize, Scale, Transpose
from stoker.transforms.text import Tokenize

__all__ = [
    "Cmvn",
    "Color",
    "Context",
    "Crop",
    "Deltas",
    "Fbank",
    "Flip",
    "Intensity",
    "Mfcc",
    "Normalize",
    "Resample",
    "Scale",
    "SpecAugment",
    "SpeedPerturb",
    "Subsample",
    "Tokenize",
    "Transpose",
    "WhisperMel",
]
