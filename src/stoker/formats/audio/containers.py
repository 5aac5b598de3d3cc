"""What a file is, and whether it is whole and single.

Decoders take a file that is cut short for a shorter recording, and stop at the first of several that were
joined with `cat`. So the sizes that a container states are compared with the file's own.
"""

import re
import struct
from typing import BinaryIO, NamedTuple

from stoker.formats.audio.errors import AGAIN, AudioError

HEAD_BYTES = 512
JOINED = (
    "this file holds several recordings, as after `cat`, and decoders read only the first. Keep them apart, "
    "or make them one with `ffmpeg -i FILE NEW.flac`."
)

_SNDFILE = {
    "wav": rb"(RIFF|RIFX|RF64)....WAVE",
    "flac": rb"fLaC",
    "opus": rb"OggS.{24}OpusHead",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]",
    "aiff": rb"FORM....AIF[FC]",
    "au": rb"\.snd|dns\.",
    "sph": rb"NIST_1A",
    "w64": rb"riff\x2e\x91",
    "caf": rb"caff",
    "voc": rb"Creative Voice",
}
_FFMPEG = {
    "m4a": rb"....(ftyp(?!avi[fs]|hei[cx]|mif1)|moov|mdat|wide)",
    "webm": rb"\x1aE\xdf\xa3",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "wma": rb"0&\xb2u\x8ef",
    "avi": rb"RIFF....AVI ",
    "amr": rb"#!AMR",
    "wv": rb"wvpk",
    "ape": rb"MAC ",
    "ac3": rb"\x0bw",
}
_OTHER_ENDINGS = {"wave", "oga", "aif", "aifc", "rf64", "mp2", "m4b", "mka"}
# Those of containers that often hold video are not among them.
AUDIO_EXTENSIONS = frozenset({*_SNDFILE, *_FFMPEG, *_OTHER_ENDINGS} - {"webm", "avi"})

_NOT_AUDIO = {
    "a Git LFS pointer. Fetch the audio with `git lfs pull`": rb"version https://git-lfs",
    "a git-annex pointer. Fetch the audio with `git annex get`": rb"/annex/objects/",
    "an HTML or XML page, perhaps from a failed download": rb"(?i)\W{0,8}<(!doctype|html|\?xml|head|body)",
    "a zip archive or a spreadsheet. Unpack it, or save it as CSV": rb"PK\x03\x04",
    "gzip data. Unpack it": rb"\x1f\x8b",
    "a tar archive. Use read_webdataset": rb".{257}ustar",
    "a Parquet file. Use read_parquet": rb"PAR1",
    "a Kaldi archive. Use read_kaldi": rb"([!-~]+ )?\0B",
    "a NumPy array": rb"\x93NUMPY",
    "a PNG image": rb"\x89PNG",
    "a JPEG image": rb"\xff\xd8\xff",
    "a PDF document": rb"%PDF",
    "a resource fork from macOS": rb"\0\x05\x16\x07",
    "JSON text": rb"\s*[{\[][^\0-\x08\x0e-\x1f]*\Z",
    "text": rb"[^\0-\x08\x0e-\x1f]*\Z",
    "only zeros, as after a failed copy": rb"\0*\Z",
}


class _Chunks(NamedTuple):
    """A container of chunks: where the first starts, a chunk's header, and the chunk that has the samples."""

    first: int
    header: str
    samples: bytes
    alignment: int = 2
    counts_header: bool = False


_CHUNKS = {
    b"RIFF": _Chunks(12, "<4sI", b"data"),
    b"RIFX": _Chunks(12, ">4sI", b"data"),
    b"FORM": _Chunks(12, ">4sI", b"SSND"),
    b"caff": _Chunks(8, ">4sQ", b"data", 1),
    b"riff": _Chunks(40, "<4s12xQ", b"data", 8, counts_header=True),
}
_MOST_CHUNKS = 1 << 16
_OGG_PAGE = re.compile(rb"OggS\0([\0-\7])(.{8})(.{4})(.{4}).{4}(.)", re.S)
_OGG_WINDOWS, _OGG_WINDOW_BYTES = 6, 1 << 17  # A window holds two of the largest pages.


def _first_match(patterns: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, pattern in patterns.items() if re.match(pattern, head, re.S)), None)


def ending_of(head: bytes) -> str | None:
    """Return the usual ending of the audio that starts with these bytes, if it is audio."""
    return _first_match(_SNDFILE, head) or _first_match(_FFMPEG, head)


def needs_ffmpeg(head: bytes) -> bool:
    return _first_match(_FFMPEG, head) is not None


def not_audio(head: bytes) -> AudioError:
    what = _first_match(_NOT_AUDIO, head) or (
        "not WAV, FLAC, Ogg, MP3 or any other known format. Samples without a header need one, from sox or ffmpeg"
    )
    return AudioError(f"expected audio, but this is {what}.")


def read_at(file: BinaryIO, at: int, size: int) -> bytes:
    file.seek(at)
    return file.read(size)


def after_tags(file: BinaryIO, at: int = 0) -> int:
    """Return the first byte from `at` that is not part of an ID3 tag."""
    while len(head := read_at(file, at, 10)) == 10 and head.startswith((b"ID3", b"TAG")):
        at += 128 if head.startswith(b"TAG") else 10 + sum((head[9 - n] & 127) << 7 * n for n in range(4))
    return at


def check_size(file: BinaryIO, size: int) -> None:
    """Raise if the container states more than its `size` bytes, or if another follows it."""
    head = read_at(file, 0, HEAD_BYTES)
    try:
        end = _stated_end(file, head, size)
    except struct.error:
        raise AudioError(f"the file ends inside a header. {AGAIN}") from None
    if end is None:
        return
    if end > size:
        raise AudioError(f"the header states {end} bytes, but there are only {size}. {AGAIN}")
    if re.match(rb"(RIFF|RIFX|FORM)", head):  # Notes may follow the samples.
        end = max(end, 8 + int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big"))
    if end and head[:4] in read_at(file, end, 12):
        raise AudioError(JOINED)


def _stated_end(file: BinaryIO, head: bytes, size: int) -> int | None:
    """Return the byte at which the samples end, if the container tells."""
    ending = ending_of(head)
    if head.startswith(b"RF64"):
        return int(struct.unpack_from("<Q", head, 20)[0]) + 8
    if ending and (chunks := _CHUNKS.get(head[:4])):
        return _end_of_chunks(file, chunks, size)
    if ending == "au":
        start, length = struct.unpack_from(">II" if head.startswith(b".") else "<II", head, 4)
        return None if _is_unstated(length) else start + length
    if ending == "sph":
        return _end_of_sphere(read_at(file, 0, 4096))
    if ending == "m4a":
        return _end_of_boxes(file, size)
    if ending == "webm" and (segment := re.search(rb"\x18S\x80g(.{8})", head, re.S)):
        width = 9 - segment[1][0].bit_length()  # The leading zeros tell the bytes of the number.
        length = int.from_bytes(segment[1][:width]) & (unknown := (1 << 7 * width) - 1)
        return None if length == unknown else segment.start(1) + width + length
    if ending == "wma" and (properties := re.search(rb"\xa1\xdc\xab\x8c.{36}(.{8})", head, re.S)):
        return int.from_bytes(properties[1], "little") or None
    return None


def _is_unstated(length: int) -> bool:
    """Programs that write to a pipe cannot know the length. They state 0, or nearly the most that fits."""
    return (
        length == 0 or 0x7F000000 <= length <= 1 << 31 or 0xFFFF0000 <= length <= 1 << 32 or length > 1 << 62
    )


def _end_of_chunks(file: BinaryIO, chunks: _Chunks, size: int) -> int | None:
    at, header_bytes = chunks.first, struct.calcsize(chunks.header)
    for _ in range(_MOST_CHUNKS):
        if at >= size:
            break
        name, length = struct.unpack(chunks.header, read_at(file, at, header_bytes))
        at += length + header_bytes * (not chunks.counts_header)
        if name == chunks.samples:
            return None if _is_unstated(length) else int(at)
        at += -at % chunks.alignment
    return None


def _end_of_sphere(head: bytes) -> int | None:
    if b"shorten" in head:
        raise AudioError(
            "this SPHERE file is compressed with shorten. Read it by a command such as sph2pipe."
        )
    facts = dict(re.findall(rb"\n(\w+) -(?:i|s\d) (\d{1,18})", head))
    if not (start := re.match(rb"NIST_1A\s+(\d{1,9})", head)) or b"sample_count" not in facts:
        return None
    width = int(facts.get(b"channel_count", 1)) * int(facts.get(b"sample_n_bytes", 1))
    return int(start[1]) + int(facts[b"sample_count"]) * width


def _end_of_boxes(file: BinaryIO, size: int) -> int | None:
    at = 0
    for _ in range(_MOST_CHUNKS):
        length, name, long_length = struct.unpack(">I4sQ", read_at(file, at, 16).ljust(16, b"\0"))
        if at and name == b"ftyp":
            raise AudioError(JOINED)
        if not length or not name.isalpha():
            break
        if (at := at + (long_length if length == 1 else length)) > size:
            return int(at)
    return None


def check_ogg(file: BinaryIO, size: int) -> int:
    """Raise unless this is one whole Ogg stream. Return the granule position at which its last page starts."""
    count = min(-(-size // _OGG_WINDOW_BYTES), _OGG_WINDOWS)
    starts = [max(size - _OGG_WINDOW_BYTES, 0) * i // max(count - 1, 1) for i in range(count)]
    serial, seen, number, granules, ended = None, -1, -1, [0], False
    for start in starts:
        window = read_at(file, start, _OGG_WINDOW_BYTES)
        for page in _OGG_PAGE.finditer(window, max(seen + 1 - start, 0)):
            serial, earlier, number = serial or page[3], number, int.from_bytes(page[4], "little")
            if page[3] != serial or number <= earlier:
                raise AudioError(JOINED)
            body = page.end() + page[5][0]  # After the sizes of the segments.
            ended = bool(page[1][0] & 4) and start + body + sum(window[page.end() : body]) <= size
            seen = start + page.start()
            granules.append(int.from_bytes(page[2], "little", signed=True))
    if not ended:
        raise AudioError(f"this Ogg stream lacks its last page. {AGAIN}")
    return max(granules[:-1])
