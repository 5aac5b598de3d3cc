"""All that is not PCM in a WAV file, through libsndfile."""

import functools
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Bytes
from stoker.core.extras import needs_extra
from stoker.formats.audio.ranges import Ranges

_HEAD_BUFFER_BYTES = 1 << 14
_SEEK_BUFFER_BYTES = 1 << 16
_OGG_TAIL_BYTES = 1 << 16  # More than the largest page.
_UNKNOWN_FRAMES = 2**63 - 1
_MP3_LEAD_FRAMES = 12 * 1152  # At low bit rates, an MP3 frame borrows bits from this far back.


@functools.cache
def _library() -> tuple[Any, type[Exception]]:
    with needs_extra("audio"):
        import soundfile

    class Decoder(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # Or soundfile seeks after each read, which in FLAC and Ogg is a binary search.

    return Decoder, soundfile.LibsndfileError


@contextmanager
def _decoder(ranges: Ranges, i: int, source: int | io.BufferedReader) -> Iterator[Any]:
    decoder_type, error_type = _library()
    try:
        with decoder_type(source, "r") as decoder:
            yield decoder
    except error_type as error:
        reason = getattr(error, "error_string", "").removeprefix("Error : ").rstrip(".")
        raise ranges.error(i, f"this is damaged, or is not WAV, FLAC, Ogg or MP3 audio ({reason}).") from None


def describe(ranges: Ranges, i: int) -> tuple[int, int, int]:
    """Return the frames, sample rate and channels of one recording."""
    with ranges.opened(i, _HEAD_BUFFER_BYTES) as stream, _decoder(ranges, i, stream) as decoder:
        frames = decoder.frames
        if decoder.format == "OGG" and not _has_last_page(stream):
            problem = "this Ogg stream lacks its last page. The file looks cut short; copy or write it again."
            raise ranges.error(i, problem)
        guessed = decoder.format == "MP3" and not _states_length(stream)
        if guessed or frames == _UNKNOWN_FRAMES:
            block, frames = np.empty(((1 << 18) // decoder.channels, decoder.channels), np.float32), 0
            while count := decoder.buffer_read_into(block[: decoder.frames - frames], "float32"):
                frames += count
        if guessed and frames == decoder.frames and stream.read(2) >= b"\xff\xe0":  # Another frame starts.
            raise ranges.error(
                i,
                "this MP3 does not state its length, and libsndfile stops decoding it before the end. "
                "Add the length with `ffmpeg -i OLD.mp3 -c copy NEW.mp3`.",
            )
        return frames, decoder.samplerate, decoder.channels


def _has_last_page(stream: io.BufferedReader) -> bool:
    """Tell whether the last page of an Ogg file is whole and ends the stream. Ogg states no total length."""
    position = stream.tell()
    stream.seek(-_OGG_TAIL_BYTES, io.SEEK_END)
    _, found, page = stream.read().rpartition(b"OggS\0")
    stream.seek(position)
    if not found or len(page) < 22:
        return False
    body = 22 + page[21]  # After the sizes of the segments.
    return bool(page[0] & 4) and len(page) >= body + sum(page[22:body])


def _states_length(stream: io.BufferedReader) -> bool:
    """Tell whether an MP3 starts with a Xing frame. Without one, libsndfile guesses from the bit rate."""
    position, start = stream.tell(), stream.seek(0)
    while len(head := stream.read(64)) > 10 and head.startswith(b"ID3"):
        start = stream.seek(start + 10 + sum((head[9 - n] & 127) << 7 * n for n in range(4)))
    stream.seek(position)
    return b"Xing" in head or b"Info" in head


def decode(ranges: Ranges, i: int, content: Bytes | None, start: int, rate: int, out: Array) -> None:
    """Fill `out`, of shape (frames, channels), from frame `start` of one recording.

    Given its `content`, decoding never needs the GIL. Without, only the bytes that are needed are fetched.
    """
    if content is None:
        with ranges.opened(i, _SEEK_BUFFER_BYTES) as stream:
            _decode(ranges, i, stream, start, rate, out)
    else:
        _decode(ranges, i, _descriptor_of(content), start, rate, out)


def _decode(
    ranges: Ranges, i: int, source: int | io.BufferedReader, start: int, rate: int, out: Array
) -> None:
    with _decoder(ranges, i, source) as decoder:
        if (decoder.samplerate, decoder.channels) != (rate, out.shape[1]):
            raise ranges.error(i, "the header is damaged: it states two sample rates or numbers of channels.")
        if start:
            lead = min(start, _MP3_LEAD_FRAMES) if decoder.format == "MP3" else 0
            decoder.seek(start - lead)
            decoder.buffer_read(lead, "float32")
        if (count := decoder.buffer_read_into(out, "float32")) < len(out):
            raise ranges.error(
                i,
                f"the audio ends after {start + count} samples, but its header promises at least "
                f"{start + len(out)}. The file looks damaged or cut short; copy or write it again.",
            )


def _descriptor_of(content: Bytes) -> int:
    """Return a nameless file with this content. libsndfile closes it, even if it cannot read it."""
    make = getattr(os, "memfd_create", None)
    with open(make("audio"), "wb") if make else tempfile.TemporaryFile() as file:
        file.write(content.data)
        file.seek(0)
        return os.dup(file.fileno())
