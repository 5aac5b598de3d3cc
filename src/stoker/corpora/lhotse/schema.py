"""The objects in Lhotse's manifests, with the keys that we use."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from stoker.corpora.recordings import MOST_SECONDS

Seconds = Annotated[float, Meta(ge=0, lt=MOST_SECONDS)]
Count = Annotated[int, Meta(ge=0, lt=1 << 40)]
Rate = Annotated[int, Meta(ge=0, lt=1 << 30)]


class AudioSource(Struct, gc=False):
    type: str
    channels: tuple[int, ...]
    source: str


class AudioTransform(Struct, gc=False):
    name: str
    kwargs: dict[str, Any] = {}


class Recording(Struct, gc=False):
    sources: tuple[AudioSource, ...]
    duration: Seconds
    sampling_rate: Rate = 0
    num_samples: Count = 0
    transforms: tuple[AudioTransform, ...] | None = None


class ListedRecording(Recording, gc=False):
    """One in a manifest of its own. Inside cuts, ids would only cost time."""

    id: str = ""


class Features(Struct, gc=False):
    type: str
    num_frames: Count
    num_features: Annotated[int, Meta(gt=0, lt=1 << 20)]
    frame_shift: Annotated[float, Meta(gt=0, lt=1000)]
    sampling_rate: Rate
    start: Seconds
    storage_type: str
    storage_path: str
    storage_key: str
    channels: int | tuple[int, ...] | None = None


class SupervisionSegment(Struct, gc=False):
    start: Annotated[float, Meta(gt=-MOST_SECONDS, lt=MOST_SECONDS)] = 0.0
    duration: Seconds | None = None
    channel: int | tuple[int, ...] = 0
    text: Any = None
    speaker: Any = None
    language: Any = None
    gender: Any = None
    custom: dict[str, Any] | None = None


class ListedSupervision(SupervisionSegment, gc=False, kw_only=True):
    id: str
    recording_id: str


class Cut(Struct, gc=False):
    """A cut of any kind. A mixed cut has tracks, and a padding cut its own sampling rate."""

    id: str
    type: str | None = None
    start: Seconds = 0.0
    duration: Seconds | None = None
    channel: int | tuple[int, ...] | None = None
    supervisions: tuple[SupervisionSegment, ...] = ()
    recording: Recording | None = None
    features: Features | None = None
    custom: dict[str, Any] | None = None
    tracks: "tuple[MixTrack, ...]" = ()
    snr_reference: "MixTrack | None" = None
    transforms: tuple[AudioTransform, ...] | None = None
    sampling_rate: Rate | None = None
    feat_value: float | None = None
    num_frames: Annotated[int, Meta(ge=0, lt=1 << 27)] | None = None
    num_features: Annotated[int, Meta(gt=0, lt=1 << 20)] | None = None
    frame_shift: Annotated[float, Meta(gt=0, lt=1000)] | None = None

    def seconds(self) -> float:
        if self.tracks:
            return round(max(track.offset + track.cut.seconds() for track in self.audible()), 8)
        if self.duration is None:
            raise ValueError(f"the {self.type or 'cut'} has neither a duration nor tracks")
        return self.duration

    def is_padding(self) -> bool:
        return self.sampling_rate is not None

    def audible(self) -> "list[MixTrack]":
        return [track for track in self.tracks if not track.mute] or list(self.tracks)

    def first(self) -> "Cut":
        """Return the first cut in this one that has data, or else its first padding."""
        cuts = [track.cut.first() for track in self.audible()] or [self]
        return next((cut for cut in cuts if not cut.is_padding()), cuts[0])


class MixTrack(Struct, gc=False):
    cut: Cut
    offset: Seconds = 0.0
    snr: Annotated[float, Meta(gt=-300, lt=300)] | None = None
    is_snr_reference: bool = False
    mute: bool = False


def count_samples(seconds: float, rate: float) -> int:
    """Round as Lhotse does: half up, once the error of floating point is gone."""
    return int(round(seconds * rate, 8) + 0.5)


def count_frames(seconds: Any, shift: float, rate: Any) -> Any:
    """Return the frames in a time as Lhotse counts them, for numbers or arrays."""
    hop = np.maximum(np.rint(shift * rate), 1)
    return ((np.rint(seconds * rate) + hop // 2) // hop).astype(np.int64)
