"""SpeechBrain's dynamic batching, name for name and batch for batch. Only `PaddedBatch` needs PyTorch."""

from stoker.speechbrain.iterators import (
    LengthItem,
    RatioIndex,
    dynamic_bucketed_batch,
    indices_around_random_pivot,
    padding_ratio,
    total_length_with_padding,
)
from stoker.speechbrain.padded import PaddedBatch, PaddedData, batch_pad_right

__all__ = [
    "LengthItem",
    "PaddedBatch",
    "PaddedData",
    "RatioIndex",
    "batch_pad_right",
    "dynamic_bucketed_batch",
    "indices_around_random_pivot",
    "padding_ratio",
    "total_length_with_padding",
]
