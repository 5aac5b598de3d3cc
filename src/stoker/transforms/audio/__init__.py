"""Transforms of waveforms."""

from stoker.transforms.audio.fbank import Fbank, Mfcc
from stoker.transforms.audio.resampling import Resample, SpeedPerturb
from stoker.transforms.audio.whisper import WhisperMel

__all__ = ["Fbank", "Mfcc", "Resample", "SpeedPerturb", "WhisperMel"]
