"""Transforms of waveforms."""

from stoker.transforms.audio.augment import AddNoise, Gain, Reverb
from stoker.transforms.audio.fbank import Fbank, Mfcc
from stoker.transforms.audio.resampling import Resample, SpeedPerturb
from stoker.transforms.audio.whisper import WhisperMel

__all__ = ["AddNoise", "Fbank", "Gain", "Mfcc", "Resample", "Reverb", "SpeedPerturb", "WhisperMel"]
