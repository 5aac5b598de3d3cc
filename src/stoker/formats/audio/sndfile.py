"""Ogg, MP3, AIFF, SPHERE and the rarer codings of WAV, through libsndfile."""

import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes
from stoker.core.extras import needs_extra
from stoker.formats.audio import containers, mp3
from stoker.formats.audio.errors import AGAIN, AudioError, check_count

_UNKNOWN_FRAMES = 2**63 - 1
# What is decoded before a segment, so that it equals the same part of the whole. Frames build on earlier ones.
_LEAD_FRAMES = {"MPEG_LAYER_III": mp3.LEAD, "MPEG_LAYER_II": 2 * mp3.FRAME, "OPUS": 48_000}


class UnknownAudioError(AudioError):
    """libsndfile cannot read this."""


@functools.cache
def _library() -> tuple[Any, type[Exception]]:
    with needs_extra("audio"):
        import soundfile

    class Decoder(soundfile.SoundFile):  # type: ignore[misc]
        can_seek = soundfile.SoundFile.seekable

        def seekable(self) -> bool:
            return False  # Or soundfile seeks after each read, which in Ogg is a binary search.

    return Decoder, soundfile.LibsndfileError


@contextmanager
def _decoder(source: int | BinaryIO) -> Iterator[Any]:
    decoder_type, error_type = _library()
    try:
        with decoder_type(source, "r") as decoder:
            yield decoder
    except error_type as error:
        reason = getattr(error, "error_string", "").removeprefix("Error : ").rstrip(".")
        raise UnknownAudioError(f"the audio cannot be decoded ({reason}). {AGAIN}") from None


def _skip(decoder: Any, frames: int) -> int:
    """Decode and drop up to so many frames. Return how many there were."""
    block, left = np.empty((min(frames, (1 << 18) // decoder.channels), decoder.channels), np.float32), frames
    while left and (count := decoder.buffer_read_into(block[:left], "float32")):
        left -= count
    return frames - left


def describe(file: BinaryIO, size: int, ending: str | None) -> tuple[int, int, int, int]:
    """Return the frames, sample rate and channels of a recording, and the last frame to seek to."""
    last_page = containers.check_ogg(file, size) if ending in ("ogg", "opus") else 0
    framed = mp3.check(file, size) if ending == "mp3" else None
    file.seek(0)
    with _decoder(file) as decoder:
        frames = decoder.frames
        if ending not in ("wav", "aiff") and "truncated" in decoder.extra_info:
            raise AudioError(f"the header states more samples than there are. {AGAIN}")
        if framed is not None or frames == _UNKNOWN_FRAMES:  # For an MP3, libsndfile has only guessed.
            frames = _skip(decoder, frames)
        if framed and frames < framed - mp3.FRAME:
            raise AudioError(
                "this MP3 does not state its length, and libsndfile stops decoding it before the end. "
                "Add the length with `ffmpeg -i OLD.mp3 -c copy NEW.mp3`."
            )
        last_seek = frames if decoder.can_seek() else 0
        if decoder.subtype == "VORBIS":  # A seek into the last page lands in the wrong place.
            last_seek = max(min(last_page, frames) - 8192, 0)
        return frames, decoder.samplerate, decoder.channels, last_seek


def decode(source: Bytes | BinaryIO, start: int, rate: int, last_seek: int, out: Array) -> None:
    """Fill `out`, of shape (frames, channels), from frame `start`. Given bytes, this never needs the GIL."""
    with _decoder(_descriptor_of(source) if isinstance(source, np.ndarray) else source) as decoder:
        if (decoder.samplerate, decoder.channels) != (rate, out.shape[1]):
            raise AudioError("the header is damaged: it states two sample rates or numbers of channels.")
        if first := min(max(start - _LEAD_FRAMES.get(decoder.subtype, 0), 0), last_seek):
            decoder.seek(first)
        _skip(decoder, start - first)
        check_count(start, len(out), decoder.buffer_read_into(out, "float32"))


def _descriptor_of(content: Bytes) -> int:
    """Return a nameless file with this content. libsndfile closes it, even if it cannot read it."""
    with open(memory.nameless_file("audio"), "wb") as file:
        file.write(content.data)
        file.seek(0)
        return os.dup(file.fileno())


def encode(samples: Array, rate: int) -> tuple[bytes, str]:
    """Return a file that holds the samples exactly, and its ending: FLAC if it can, or else WAV."""
    ending, subtype = "wav", "DOUBLE" if samples.dtype == np.float64 else "FLOAT"
    channels = samples.shape[1] if samples.ndim > 1 else 1
    if len(samples) and channels <= 8 and rate <= 655_350 and -1 <= samples.min() <= samples.max() < 1:
        whole = (samples * np.float32(2**31)).astype(np.int32)
        if not (whole & 0xFF).any() and np.array_equal(whole * 2.0**-31, samples):
            ending, subtype, samples = "flac", "PCM_24" if (whole & 0xFFFF).any() else "PCM_16", whole
    with _library()[0](out := io.BytesIO(), "w", rate, channels, subtype, format=ending) as encoder:
        encoder.write(samples if ending == "flac" or subtype == "DOUBLE" else samples.astype(np.float32))
    return out.getvalue(), ending
