"""AAC, MP4, WebM and other containers, through PyAV.

Their headers give only a rough length, so the samples are counted by decoding.
"""

import importlib.util
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from stoker.core.arrays import Array, Bytes
from stoker.core.extras import needs_extra
from stoker.formats.audio.containers import JOINED
from stoker.formats.audio.errors import AGAIN, AudioError, check_count

# Playlists are left out: they would open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,aac,asf,avi,amr,wv,ape,ac3,eac3,ogg,wav,caf,aiff"}
_LEAD_SECONDS = 2  # Decoded before a segment, for the codec to settle.
_NEAR_SECONDS = 30  # A segment that starts before this is decoded from the start, which is bit-exact.


class _Track:
    """The first audio track of a container. Its frames after the first usually have one size."""

    def __init__(self, container: Any) -> None:
        if not container.streams.audio:
            raise AudioError("expected audio, but this is a video or other container with no audio track.")
        self.container, self.audio = container, container.streams.audio[0]
        if self.audio.codec_context is None:
            raise AudioError("FFmpeg has no decoder for the audio in this container.")
        self.audio.codec_context.thread_count = 1
        packets = container.demux(self.audio)
        first = next(packets)
        self.start = -self._unskipped(first)
        frames = self._decoded(itertools.chain([first], packets))
        self.firsts = list(itertools.islice(frames, 2))
        if not self.firsts:
            raise AudioError(f"the audio track has no samples. {AGAIN}")
        self.rate, self.channels = self.firsts[0].sample_rate, self.firsts[0].layout.nb_channels
        self._frames: Iterator[Any] = itertools.chain(self.firsts, frames)

    def _unskipped(self, packet: Any) -> int:
        """Return what FFmpeg leaves of Opus's pre-skip, which it scales by the rate before encoding."""
        codec = self.audio.codec_context
        if not (codec.extradata or b"").startswith(b"OpusHead") or not packet.has_sidedata("skip_samples"):
            return 0
        skipped = int.from_bytes(bytes(packet.get_sidedata("skip_samples"))[:4], "little")
        return max(int.from_bytes(codec.extradata[10:12], "little") - skipped, 0)

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in packets:
            if packet.is_corrupt:
                raise AudioError(f"a packet is incomplete. {AGAIN}")
            yield from packet.decode()

    def position(self, frame: Any) -> int | None:
        """Return a frame's first sample by its time stamp, which may be rounded to a millisecond."""
        second = self.firsts[-1]
        if frame.time is None or second.time is None:
            return None
        frames = round((frame.time - second.time) * self.rate / second.samples)
        return int(self.start + self.firsts[0].samples + frames * second.samples)

    def frames(self, near: int = 0) -> Iterator[tuple[int, Any]]:
        """Yield each frame with its first sample, from the start or from before sample `near`."""
        frames, position = self._frames, self.start
        if near:
            seconds = self.firsts[-1].time + near / self.rate - _LEAD_SECONDS
            self.container.seek(int(seconds / self.audio.time_base), stream=self.audio)
            frames = self._decoded(self.container.demux(self.audio))
        for i, frame in enumerate(frames):
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise AudioError(JOINED)
            if near and i < 2:  # The first after a seek may be trimmed.
                position = self.position(frame) or 0
            yield position, frame
            position += frame.samples


def may_decode(ending: str) -> bool:
    """Tell whether to try a file that libsndfile refuses. These containers hold many codecs that it lacks."""
    return ending in ("ogg", "wav", "caf", "aiff") and importlib.util.find_spec("av") is not None


@contextmanager
def _track(file: BinaryIO) -> Iterator[_Track]:
    with needs_extra("ffmpeg"):
        import av

    file.seek(0)
    try:
        with av.open(file, "r", container_options=_OPTIONS) as container:
            yield _Track(container)
    except av.FFmpegError as error:
        raise AudioError(f"the audio cannot be decoded ({error.strerror}). {AGAIN}") from None


def describe(file: BinaryIO) -> tuple[int, int, int, int]:
    """Return the frames, sample rate and channels of a recording, and the last frame to seek to."""
    with _track(file) as track:
        count, last_seek, timely = 0, 0, True
        for i, (position, frame) in enumerate(track.frames()):
            timely = timely and (i == 0 or track.position(frame) == position)
            count, last_seek = position + frame.samples, position if timely else last_seek
        return max(count, 0), track.rate, track.channels, max(last_seek, 0)


def decode(source: Bytes | BinaryIO, start: int, rate: int, last_seek: int, out: Array) -> None:
    """Fill `out`, of shape (frames, channels), from frame `start`."""
    with _track(io.BytesIO(source.data) if isinstance(source, np.ndarray) else source) as track:
        near, done = min(start, last_seek), 0
        for position, frame in track.frames(near if near > _NEAR_SECONDS * rate else 0):
            if position <= start + done < position + frame.samples:
                samples = _samples(frame, track.channels)[start + done - position :][: len(out) - done]
                out[done : done + len(samples)] = samples
                if (done := done + len(samples)) == len(out):
                    break
        check_count(start, len(out), done)


def _samples(frame: Any, channels: int) -> Array:
    values: Array = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(-1, channels)
    if values.dtype.kind == "f":
        return values
    scaled: Array = values / 2 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")
    return scaled
