"""Transforms of waveforms."""

from stoker.transforms.audio.fbank import Fbank
from stoker.transforms.audio.resampling import Resample, SpeedPerturb

__all__ = ["Fbank", "Resample", "SpeedPerturb"]
