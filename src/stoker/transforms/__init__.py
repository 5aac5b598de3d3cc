"""Built-in transforms, for `source.transform(stream=[...])`."""

from stoker.source.functions import Apply
from stoker.transforms.audio import AddNoise, Fbank, Gain, Mfcc, Resample, Reverb, SpeedPerturb, WhisperMel
from stoker.transforms.features import Cmvn, Context, Deltas, SlidingCmvn, SpecAugment, Subsample
from stoker.transforms.images import Color, Crop, Flip, Intensity, Normalize, Scale, Transpose
from stoker.transforms.text import Tokenize

__all__ = [
    "AddNoise",
    "Apply",
    "Cmvn",
    "Color",
    "Context",
    "Crop",
    "Deltas",
    "Fbank",
    "Flip",
    "Gain",
    "Intensity",
    "Mfcc",
    "Normalize",
    "Resample",
    "Reverb",
    "Scale",
    "SlidingCmvn",
    "SpecAugment",
    "SpeedPerturb",
    "Subsample",
    "Tokenize",
    "Transpose",
    "WhisperMel",
]
