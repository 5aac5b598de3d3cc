"""Built-in transforms, for `source.transform(stream=[...])`."""

from stoker.source.functions import Apply
from stoker.transforms.audio.augment import AddNoise, Gain, Reverb
from stoker.transforms.audio.fbank import Fbank, Mfcc
from stoker.transforms.audio.resampling import Resample, SpeedPerturb
from stoker.transforms.audio.whisper import WhisperMel
from stoker.transforms.features.augment import SpecAugment
from stoker.transforms.features.cmvn import Cmvn, SlidingCmvn
from stoker.transforms.features.neighbours import Context, Deltas, Subsample
from stoker.transforms.images.chain import Transpose
from stoker.transforms.images.colors import Color, Intensity, Normalize
from stoker.transforms.images.geometry import Crop, Flip, Scale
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
