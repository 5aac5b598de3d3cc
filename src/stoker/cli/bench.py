"""`stoker bench`: one epoch, as fast as it comes."""

import numpy as np

from stoker.core.progress import progress
from stoker.plan.packers import Buckets, Frames, Packer, Sequences, Truncated
from stoker.reader.reader import Reader
from stoker.source.base import Source, is_sequential, table_of

_FRAMES = 20_000
_SAMPLES = 1_600_000  # Of audio.
_RECORDS = 256
_SIDE = 224


def batchable(source: Source) -> Source:
    """Scale images that may differ in size, as a training script would have to."""
    for name, stream in source.streams.items():
        if stream.shape is None and stream.dtype == np.uint8:
            from stoker.transforms import Scale

            print(f"Scaling {name} to {_SIDE} x {_SIDE}")
            source = source.transform({name: Scale(_SIDE, _SIDE)})
    return source


def choose_packer(
    source: Source, max_frames: int | None, size: int | None, frames: int | None, length: int | None
) -> Packer:
    """Return the packer that the options ask for, or one that suits the source."""
    if (max_frames or frames) and (size or length or (max_frames and frames)):
        raise ValueError("choose one of --max-frames, --frames, and --size with or without --truncate")
    if frames:
        return Frames(frames)
    if length:
        return Truncated(slots=size or 64, length=length)
    timed = [stream for stream in source.streams.values() if stream.timed]
    if size or not (timed or max_frames):
        return Sequences(size or _RECORDS)
    if max_frames is None:
        longest = 0 if is_sequential(source) else int(table_of(source).counted()[1].max(initial=0))
        usual = _SAMPLES if timed and (timed[0].rate or 0) > 1000 else _FRAMES
        max_frames = max(usual, longest)
    return Buckets(max_frames=max_frames)


def read_epoch(reader: Reader, source: Source) -> str:
    """Read one epoch with a progress bar, and return the statistics."""
    with progress("Reading", None if is_sequential(source) else len(reader), after=0) as advance:
        for _ in reader:
            advance(1)
    return str(reader.stats)
