"""Every container: whole, in part, cut short, joined, and files that are no audio."""

import io
import struct

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as some
from numpy.testing import assert_allclose, assert_array_equal

import stoker as st
from stoker.formats.audio.column import coded_audio
from stoker.source.base import table_of
from stoker.source.column import Memo
from tests.audio.making import jsonl, signal, write

SNDFILE = [
    *(("WAV", coding) for coding in ("PCM_16", "ULAW", "IMA_ADPCM", "MS_ADPCM", "GSM610")),
    *((form, "PCM_16") for form in ("AIFF", "AU", "CAF", "NIST", "RF64", "W64", "VOC", "FLAC")),
    ("NIST", "ULAW"),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
    ("MP3", "MPEG_LAYER_III"),
]
FFMPEG = [
    ("m4a", "aac", {}),
    ("mp4", "aac", {"movflags": "faststart"}),
    ("m4a", "alac", {}),
    ("aac", "aac", {}),
    ("webm", "libopus", {}),
    ("mka", "flac", {}),
]


def write_with_av(path, samples, codec, rate=16000, **options):
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def segments(path, starts, count, rate):
    items = [{"audio_filepath": path, "offset": start / rate, "duration": count / rate} for start in starts]
    return [record["audio"] for record in st.read_audio(jsonl(path.with_name("m.jsonl"), items))]


def assert_refused_when_cut(path):
    content = path.read_bytes()
    for size in (30, len(content) // 2, len(content) - 9):
        path.write_bytes(content[:size])
        with pytest.raises(st.FormatError):
            st.read_audio(path)[0]


@pytest.mark.parametrize(("form", "coding"), SNDFILE)
def test_segments_equal_the_whole_and_a_cut_file_is_bad(tmp_path, form, coding):
    path = tmp_path / "a.any"
    whole = write(path, 80_000, format=form, subtype=coding)
    starts = [0, 1, 4096, 30_001, *(len(whole) - n for n in (20_000, 9000, 3000, 800))]
    tolerance = {"OPUS": 1e-4, "MPEG_LAYER_III": 1e-6}.get(coding, 0)
    for start, part in zip(starts, segments(path, starts, 800, 8000), strict=True):
        assert_allclose(part, whole[start : start + 800], atol=tolerance, rtol=0)
    assert_refused_when_cut(path)


@pytest.mark.parametrize(("form", "coding"), [pair for pair in SNDFILE if pair[0] != "VOC"])
def test_joined_files_are_never_taken_for_the_first(tmp_path, form, coding):
    a, b, both = (tmp_path / name for name in "abc")
    write(a, 9000, format=form, subtype=coding)
    write(b, 20_000, seed=1, format=form, subtype=coding)
    for parts in [(a, b), (b, a), (a, a)]:
        both.write_bytes(b"".join(part.read_bytes() for part in parts))
        with pytest.raises(st.FormatError, match="several recordings"):
            st.read_audio(both)[0]


def test_tags_around_an_mp3_are_no_second_recording(tmp_path):
    truth = write(path := tmp_path / "a.mp3", 9000)
    picture = b"ID3\3\0\0\0\0\x20\0" + np.random.default_rng(0).bytes(4096)
    path.write_bytes(picture + path.read_bytes() + picture + b"TAG".ljust(128))
    assert_allclose(st.read_audio(path)[0]["audio"], truth, atol=1e-6)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_segments_of_a_long_mp3(tmp_path, rate):
    path = write_with_av(tmp_path / "a.mp3", signal(rate * 60), "libmp3lame", rate)
    whole = st.read_audio(path)[0]["audio"]
    starts = [0, 64 * 1152 - 2000, *range(70_000, len(whole) - 2000, 61_237), len(whole) - 2000]
    for start, part in zip(starts, segments(path, starts, 2000, rate), strict=True):
        assert_allclose(part, whole[start : start + 2000], atol=1e-6, rtol=0)


def test_mp3_without_a_stated_length(tmp_path):
    path = write_with_av(tmp_path / "a.mp3", signal(20_000), "libmp3lame", write_xing="0")
    count = len(st.read_audio(path)[0]["audio"])
    assert 20_000 <= count < 23_000
    path.write_bytes(path.read_bytes() * 2)
    assert len(st.read_audio(path)[0]["audio"]) == 2 * count
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(st.FormatError, match="cut short"):
        st.read_audio(path)


@pytest.mark.parametrize(("ending", "codec", "options"), FFMPEG)
def test_containers_of_ffmpeg(tmp_path, ending, codec, options):
    tone = (8000 * np.sin(np.arange(16000 * 33 + 7) ** 2 * 1e-7)).astype(np.int16)
    path = write_with_av(tmp_path / f"a.{ending}", tone, codec, **options)
    source = st.read_audio(path)
    whole, rate = source["a"]["audio"], source.streams["audio"].rate
    if codec == "libopus":  # It is decoded at 48 kHz, and has no delay and no padding.
        assert (rate, len(whole)) == (48000, 3 * len(tone))
        assert abs(whole[::3][200_000:240_000] - tone[200_000:240_000] / 32768).mean() < 0.006
    else:
        with av.open(str(path)) as container:
            truth = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        assert_array_equal(whole, truth if truth.dtype.kind == "f" else tone / 32768)
    starts = [5, 31 * rate + 77, len(whole) - 3000]
    for start, part in zip(starts, segments(path, starts, 3000, rate), strict=True):
        assert_allclose(part, whole[start : start + 3000], atol=2e-3, rtol=0)
    assert_refused_when_cut(path)


@pytest.mark.parametrize("riff", [0, 36, 236, 2**31 - 1, 2**32 - 1])
def test_a_data_size_of_zero_means_all_that_follows_unless_that_is_notes(tmp_path, riff):
    truth = write(path := tmp_path / "a.wav", 100)
    content = path.read_bytes()
    header = content[:4] + struct.pack("<I", riff) + content[8:40] + bytes(4)
    path.write_bytes(header + content[44:])
    assert_array_equal(st.read_audio(path)[0]["audio"], truth)
    path.write_bytes(header + b"LIST\4\0\0\0INFO")
    assert len(st.read_audio(path)[0]["audio"]) == 0


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "PNG image"),
        (b"PK\3\4" + bytes(40), "zip archive"),
        (b'{"error": "quota"}', "JSON"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\nother.wav\n", "text"),
        (b"utt1 \0BFM \4" + bytes(40), "Kaldi archive"),
        (bytes(4000), "only zeros"),
        (signal(500).tobytes(), "without a header"),
        (b"NIST_1A\n   1024\nsample_coding -s26 pcm,embedded-shorten-v2.00\n".ljust(2000), "shorten"),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_audio_is_called_what_it_is(tmp_path, content, name):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(st.FormatError, match=name):
        st.read_audio(tmp_path / "a.wav")


@pytest.fixture(scope="module")
def uneven_flac(tmp_path_factory):
    """Ten minutes, most of whose bytes lie in a few stretches."""
    samples = signal(8000 * 600)
    samples[100_000:2_000_000] = samples[2_500_000:4_700_000] = 0
    soundfile.write(path := tmp_path_factory.mktemp("flac") / "a.flac", samples, 8000)
    return path, samples / 32768


@given(start=some.integers(0, 8000 * 599), count=some.integers(1, 8000))
def test_any_range_of_a_long_flac_costs_about_that_range(uneven_flac, fetched, start, count):
    path, truth = uneven_flac
    items = [{"audio_filepath": path, "offset": start / 8000, "duration": count / 8000}]
    source = st.read_audio(jsonl(path.with_name("m.jsonl"), items))
    fetched.clear()
    assert_array_equal(source[0]["audio"], truth[start : start + count])
    assert sum(size for _, size in fetched) < path.stat().st_size / 5


def test_damage_in_flac_spoils_only_the_segments_that_hold_it(tmp_path):
    truth = write(path := tmp_path / "a.flac", 80_000, channels=2, subtype="PCM_24")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert_array_equal(segments(path, [60_000], 9000, 8000)[0], truth[60_000:69_000])
    with pytest.raises(st.FormatError, match="damaged"):
        segments(path, [30_000], 20_000, 8000)


def test_writers_get_whole_files_copied_and_the_rest_coded_exactly(tmp_path):
    for name in ("a.mp3", "b.flac"):
        write(tmp_path / name, 8000)
    items = [{"audio_filepath": "a.mp3"}, {"audio_filepath": "b.flac", "offset": 0.5}]
    source = st.read_audio(jsonl(tmp_path / "m.jsonl", items))
    louder = source.transform(audio=lambda audio, rng: audio * np.float32(1.1))
    for corpus, endings in [(source, ["mp3", "flac"]), (louder, ["wav", "wav"])]:
        coded = coded_audio(table_of(corpus).column("audio"), np.arange(2), Memo())
        assert [audio[1:] for audio in coded] == [(endings[0], 8000, 8000, 1), (endings[1], 4000, 8000, 1)]
        assert (coded[0].data == (tmp_path / "a.mp3").read_bytes()) == (corpus is source)
        assert_array_equal(soundfile.read(io.BytesIO(coded[1].data))[0], corpus[1]["audio"])
