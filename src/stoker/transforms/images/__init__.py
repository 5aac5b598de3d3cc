"""Image transforms. Those that follow one another run as one step, which writes straight into the batch."""

from stoker.transforms.images.chain import Transpose
from stoker.transforms.images.colors import Color, Intensity, Normalize
from stoker.transforms.images.geometry import Crop, Flip, Scale

__all__ = ["Color", "Crop", "Flip", "Intensity", "Normalize", "Scale", "Transpose"]
