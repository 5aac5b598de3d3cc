"""Transforms of feature frames. Each handles a whole batch at once, in the batch's own memory if it can."""

from stoker.transforms.features.augment import SpecAugment
from stoker.transforms.features.cmvn import Cmvn, SlidingCmvn
from stoker.transforms.features.neighbours import Context, Deltas, Subsample

__all__ = ["Cmvn", "Context", "Deltas", "SlidingCmvn", "SpecAugment", "Subsample"]
