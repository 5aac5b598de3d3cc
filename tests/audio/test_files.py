import os
import pickle
import struct

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

import stoker as st
from stoker.core.strings import Strings
from stoker.formats.audio.column import audio_column
from stoker.formats.audio.headers import probe
from stoker.io.files import Files
from stoker.io.ranges import Ranges
from tests.audio.making import jsonl, rows, write

CODINGS = [
    *(("wav", {"subtype": s}) for s in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
    ("wav", {"format": "WAVEX", "subtype": "PCM_24"}),
    ("wav", {"format": "RF64"}),
    ("wav", {"endian": "BIG"}),
    ("flac", {}),
    ("flac", {"subtype": "PCM_24"}),
    ("ogg", {}),
    ("opus", {"format": "OGG", "subtype": "OPUS"}),
    ("mp3", {}),
    ("sph", {"format": "NIST"}),
]


@pytest.mark.parametrize(("ending", "options"), CODINGS)
def test_each_coding_and_channel_equals_libsndfile(tmp_path, ending, options):
    mono, stereo = tmp_path / f"m.{ending}", tmp_path / f"s.{ending}"
    one, two = write(mono, 3001, **options), write(stereo, 2503, channels=2, **options)
    tolerance = 1e-6 if ending == "mp3" else 0
    source = st.read_audio(mono)
    assert (source.ids, source.streams["audio"].rate, source[0]["audio"].dtype) == (["m"], 8000, np.float32)
    assert_allclose(source["m"]["audio"], one, atol=tolerance, rtol=0, strict=True)
    for channel, expected in [(None, two), (1, two[:, 1]), ("mean", two.mean(axis=1))]:
        assert_allclose(st.read_audio(stereo, channel=channel)[0]["audio"], expected, atol=tolerance, rtol=0)


def test_batches_of_several_codings_at_any_thread_count(tmp_path):
    truth = {
        f"u{i}": write(tmp_path / f"u{i}.{ending}", 501 * i, seed=i, subtype=subtype)
        for i, (ending, subtype) in enumerate([("wav", "PCM_16"), ("wav", "PCM_24"), ("flac", "PCM_16")] * 4)
    }
    source = pickle.loads(pickle.dumps(st.read_audio(tmp_path)))
    assert source.ids == list(truth)
    for options in ({"threads": 0}, {"threads": 3, "window_frames": 9000}):
        np.testing.assert_equal(rows(st.Reader(source, st.Buckets(max_seconds=2), **options)), truth)
    frames = [batch["audio"].data for batch in st.Reader(source, st.Frames(700), shuffle=False)]
    assert_array_equal(np.concatenate(frames), np.concatenate(list(truth.values())))


def test_ids_are_stems_unless_those_collide(tmp_path):
    for name in ("en/a.wav", "en/b.v2.WAV", "fr é/a.wav", "fr é/a.flac"):
        write(tmp_path / name, 10)
    (tmp_path / "en/._a.wav").write_text("a resource fork")
    (tmp_path / "en/notes.txt").write_text("notes")
    assert st.read_audio(tmp_path / "en").ids == ["a", "b.v2"]
    assert st.read_audio(tmp_path / "*/a.wav").ids == ["en/a", "fr é/a"]
    assert st.read_audio(tmp_path / "fr é").ids == ["a.flac", "a.wav"]


@pytest.mark.parametrize(("ending", "tolerance"), [("wav", 0), ("flac", 0), ("ogg", 0), ("mp3", 1e-6)])
def test_segments_of_a_long_recording(tmp_path, fetched, ending, tolerance):
    path = tmp_path / f"long.{ending}"
    whole, starts = write(path, 8000 * 240), [0, 1, 8191, 200_001]
    starts += [len(whole) - n for n in (30_000, 9000, 5000, 2500, 1500, 800)]
    items = [{"audio_filepath": path, "offset": start / 8000, "duration": 0.1} for start in starts]
    source = st.read_audio(jsonl(tmp_path / "m.jsonl", items))
    for record, start in zip(source, starts, strict=True):
        assert_allclose(record["audio"], whole[start : start + 800], atol=tolerance, rtol=0)
    fetched.clear()
    source[3]
    if ending != "ogg":
        assert sum(size for _, size in fetched) < (1601 if ending == "wav" else path.stat().st_size / 3)


@pytest.mark.parametrize(
    ("riff", "data"), [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000)]
)
def test_wav_saved_from_a_pipe(tmp_path, riff, data):
    path = tmp_path / "a.wav"
    truth, content = write(path, 100), path.read_bytes()
    path.write_bytes(
        content[:4] + struct.pack("<I", riff) + content[8:40] + struct.pack("<I", data) + content[44:]
    )
    assert_array_equal(st.read_audio(path)[0]["audio"], truth)


@pytest.mark.parametrize("size", [3, 601, 40_000])
def test_chunks_around_the_samples_are_not_audio(tmp_path, size):
    path = tmp_path / "a.wav"
    truth, content = write(path, 100), path.read_bytes()
    chunk = b"JUNK" + struct.pack("<I", size) + b"x" * (size + size % 2)
    body = content[8:36] + chunk + content[36:] + chunk
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert_array_equal(st.read_audio(path)[0]["audio"], truth)


def test_wav_over_4_gb(tmp_path):
    path = tmp_path / "a.wav"
    tail, content = write(path, 8000), path.read_bytes()
    with open(path, "wb") as file:  # The length field has wrapped around, and the file is mostly a hole.
        file.write(content[:44])
        file.seek(44 + 2**32)
        file.write(content[44:])
    source = st.read_audio(jsonl(tmp_path / "m.json", [{"audio_filepath": path, "offset": 2**31 / 8000}]))
    assert_array_equal(source[0]["audio"], tail)


def test_flac_that_states_no_length(tmp_path):
    path = tmp_path / "a.flac"
    truth, content = write(path, 9000), path.read_bytes()
    path.write_bytes(content[:22] + bytes(4) + content[26:])
    assert_array_equal(st.read_audio(path)[0]["audio"], truth)


def test_mp3_whose_length_is_guessed_too_short_is_refused(tmp_path):
    path, noise = tmp_path / "a.mp3", np.random.default_rng(0).uniform(-0.5, 0.5, 8000)
    soundfile.write(
        path, np.concatenate([noise, np.zeros(80_000)]), 16000, bitrate_mode="VARIABLE", compression_level=0
    )
    content = path.read_bytes()
    path.write_bytes(content[content.index(b"\xff\xf3", 100) :])  # Without the frame that states the length.
    with pytest.raises(st.FormatError, match="does not state its length"):
        st.read_audio(path)


def test_bad_files_are_named_and_can_be_skipped(tmp_path):
    good = write(tmp_path / "good.wav", 500)
    for name in ("cut.wav", "short.flac"):
        write(tmp_path / name, 9000)
        os.truncate(tmp_path / name, 9000)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "words.ogg").write_text("not audio at all")
    source = st.read_audio([tmp_path, tmp_path / "absent.wav"])
    reasons = {
        "cut": "cut short",
        "short": "damaged",
        "empty": "not one byte",
        "words": "this is text",
        "absent": "No such",
    }
    for key, reason in reasons.items():
        with pytest.raises(st.FormatError, match=f"{key}\\..*'{key}'.*{reason}"):
            source[key]
    with pytest.raises(st.FormatError):
        st.Reader(source, st.Sequences(2))
    descriptors = len(os.listdir("/dev/fd"))
    reader = st.Reader(source, st.Sequences(2), on_error="skip", threads=0)
    np.testing.assert_equal(rows(reader), {"good": good})
    assert (len(reader.stats.skipped), len(os.listdir("/dev/fd"))) == (5, descriptors)


def test_damage_inside_flac_is_no_silence(tmp_path):
    path = tmp_path / "a.flac"
    write(path, 30_000)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(st.FormatError, match="damaged"):
        st.read_audio(path)[0]


def test_a_file_changed_under_the_decoder_is_reported(tmp_path):
    path = tmp_path / "a.flac"
    write(path, 400_000)
    source = st.read_audio(
        jsonl(tmp_path / "m.json", [{"audio_filepath": path, "offset": 9, "duration": 0.1}])
    )
    write(path, 300_000)
    with pytest.raises(st.FormatError, match="changed after"):
        source[0]


def test_channels_must_agree(tmp_path):
    write(tmp_path / "a.wav", 10)
    write(tmp_path / "b.wav", 10, channels=2)
    with pytest.raises(st.StokerError, match="channel='mean'"):
        st.read_audio(tmp_path)
    with pytest.raises(st.FormatError, match=r"a\.wav.*no channel 1"):
        st.read_audio(tmp_path, channel=1)
    with pytest.raises(ValueError, match="channel"):
        st.read_audio(tmp_path, channel=-1)
    assert st.read_audio(tmp_path, channel=0).streams["audio"].shape == ()


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("audio") / f"a.{ending}" for ending in ("wav", "flac", "ogg", "mp3")]
    return [(write(path, 300), path.read_bytes()) for path in paths]


def test_ranges_inside_one_file(contents):
    sizes = np.array([len(content) for _, content in contents])
    data = np.frombuffer(bytearray(b"".join(b"pad" + content for _, content in contents)), np.uint8)
    ranges = Ranges(
        Files.in_memory("shard", data), np.zeros(4, np.int64), np.cumsum(sizes + 3) - sizes, sizes
    )
    headers, faults = probe(ranges)
    assert not faults
    assert_array_equal(probe(ranges, heads=Strings(data, ranges.offsets, ranges.offsets + 30))[0], headers)
    for value, (truth, _) in zip(audio_column(ranges, headers).load(np.arange(4), {}), contents, strict=True):
        assert_allclose(value, truth, atol=1e-6)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_an_ogg_file_cut_at_a_page_or_inside_one_is_no_shorter_recording(tmp_path, subtype):
    truth = write(path := tmp_path / "a.ogg", 40_000, subtype=subtype)
    data = path.read_bytes()
    last = data.rindex(b"OggS")
    for size in (last - 1, last, last + 3, last + 20, last + 28, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(st.FormatError, match="cut short"):
            st.read_audio(path)[0]
    path.write_bytes(data + b"TAG".ljust(128))
    assert len(st.read_audio(path)[0]["audio"]) == len(truth)
