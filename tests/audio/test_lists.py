"""`wav.scp`, data directories and manifests."""

import gzip
import shlex
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import stoker as st
from tests.audio.making import jsonl, lhotse_cut, lhotse_recording, rows, write
from tests.shards.servers import serving


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_bytes(text.encode())


def audio_of(source):
    return rows(st.Reader(source, st.Sequences(7)))


def test_segments_round_and_clip_as_in_kaldi(tmp_path):
    audio = write(tmp_path / "my café.wav", 16000, channels=2)
    segments = "a r 0.00006 0.50007 0\nb r 1.5 -1 1\nc r 1.9 2.4 0\n"
    segments += "late r 1 2.6 0\nlost x 0 1 0\nback r 1 1 0\nmute r 0 1 2"
    save(tmp_path, wav_scp="\ufeffr\tmy café.wav \r\n\r\nunused absent.wav", segments=segments)
    source = st.read_audio("wav.scp")
    reader = st.Reader(source, st.Sequences(2), on_error="skip")
    assert_equal(rows(reader), {"a": audio[:4001, 0], "b": audio[12000:, 1], "c": audio[15200:, 0]})
    for key, reason in {
        "late": "ends at 2.000",
        "lost": "'x' is not in",
        "back": "from 1 s",
        "mute": "channel 2",
    }.items():
        with pytest.raises(st.FormatError, match=reason):
            source[key]
    assert st.read_audio("scp:wav.scp", segments=False).ids == ["r", "unused"]


def test_segments_equal_those_of_kaldi(tmp_path, kaldi_bin):
    write(tmp_path / "r.wav", 44100 * 3, 44100)
    starts = np.random.default_rng(0).uniform(0, 2.8, 40)
    segments = "".join(f"u{i:02} r {start:.3f} {start + 0.335:.3f}\n" for i, start in enumerate(starts))
    save(tmp_path, wav_scp="r r.wav\n", segments=segments)
    subprocess.run(
        [kaldi_bin / "extract-segments", "scp:wav.scp", "segments", "ark,scp:cut.ark,cut.scp"], check=True
    )
    assert_equal(audio_of(st.read_audio("wav.scp")), audio_of(st.read_audio("cut.scp")))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav_scp": "a a.wav\n\na b.wav"}, "line 3.*twice"),
        ({"wav_scp": "a.wav"}, "a key and a path"),
        ({"wav_scp": "\n"}, "empty"),
        ({"wav_scp": "a absent.wav"}, "absent.wav.*Relative paths start"),
        ({"wav_scp": "a a.wav", "segments": "u a 0,5 1"}, "segments, line 1.*seconds"),
        ({"wav_scp": "a a.wav", "segments": "u a 0 nan"}, "segments, line 1.*seconds"),
        ({"wav_scp": "a a.wav", "utt2dur": "a"}, "utt2dur, line 1"),
    ],
)
def test_bad_lists(tmp_path, files, message):
    save(tmp_path, **files)
    with pytest.raises(st.FormatError, match=message):
        st.read_audio("wav.scp")


def test_commands_run_only_when_allowed(tmp_path):
    truth = {
        "a": write(tmp_path / "a.wav", 900),
        "b": write(tmp_path / "b.flac", 800),
        "c": write(tmp_path / "c.wav", 70),
    }
    save(tmp_path, wav_scp="c c.wav\na touch ran; cat a.wav |\nb flac -c -d -s b.flac |\n")
    recording = lhotse_recording(tmp_path / "a.wav", 900)
    recording["sources"][0] |= {"type": "command", "source": "touch ran; cat a.wav"}
    manifest = jsonl(tmp_path / "m.jsonl", [recording])
    for _ in range(2):  # A cached index must not lift the ban.
        (tmp_path / "ran").unlink(missing_ok=True)
        for read, path in [(st.read_audio, "wav.scp"), (st.read_kaldi_dir, "."), (st.read_audio, manifest)]:
            with pytest.raises(st.FormatError, match=r"line \d.*allow_commands=True"):
                read(path)
        assert not (tmp_path / "ran").exists()
        assert_equal(audio_of(st.read_audio("wav.scp", allow_commands=True)), truth)
        assert_array_equal(st.read_audio(manifest, allow_commands=True)["a"]["audio"], truth["a"])


def test_a_command_runs_once_for_all_its_segments(tmp_path):
    audio = write(tmp_path / "a.wav", 9000)
    scp = "a echo run >> runs; head -c 16044 a.wav |\nb exit 3 |\n"  # The header then claims too much.
    save(tmp_path, wav_scp=scp, segments="x a 0 0.5\ny a 0.5 -1\nv b 0 1\nw b 1 2")
    source = st.read_audio("wav.scp", allow_commands=True)
    assert_equal(
        rows(st.Reader(source, st.Sequences(1), on_error="skip")), {"x": audio[:4000], "y": audio[4000:8000]}
    )
    assert (tmp_path / "runs").read_text() == "run\n"
    with pytest.raises(st.FormatError, match="exit status 3"):
        source["w"]


def test_a_failed_command_is_tried_again_at_the_next_open(tmp_path):
    write(tmp_path / "a.wav", 10)
    save(tmp_path, wav_scp="a a.wav\nb cat b.wav |")
    with pytest.raises(st.FormatError, match="exit status 1"):
        st.read_audio("wav.scp", allow_commands=True)["b"]
    truth = write(tmp_path / "b.wav", 20)
    assert_array_equal(st.read_audio("wav.scp", allow_commands=True)["b"]["audio"], truth)


def listed(folder, style, truth, ending, decimals=7, rates=None):
    """Return a list of whole recordings that states their durations."""
    rates = dict.fromkeys(truth, 8000) | (rates or {})
    seconds = {key: round(len(audio) / rates[key], decimals) for key, audio in truth.items()}
    if style == "nemo":
        return jsonl(
            folder / "m.json",
            [{"audio_filepath": f"{k}.{ending}", "duration": s} for k, s in seconds.items()],
        )
    if style == "lhotse":
        recordings = [
            lhotse_recording(folder / f"{k}.{ending}", round(s * rates[k]), rates[k])
            for k, s in seconds.items()
        ]
        return jsonl(folder / "m.jsonl", [lhotse_cut(recording["id"], recording) for recording in recordings])
    scp = "".join(f"{key} {key}.{ending}\n" for key in truth)
    save(folder, wav_scp=scp, utt2dur="".join(f"{key} {value}\n" for key, value in seconds.items()))
    return folder / "wav.scp"


def corpus(folder, ending):
    return {f"u{i}": write(folder / f"u{i}.{ending}", 801 + 2 * i, seed=i) for i in range(130)}


@pytest.mark.parametrize("style", ["nemo", "lhotse", "utt2dur"])
@pytest.mark.parametrize("ending", ["wav", "flac"])
def test_precise_durations_spare_headers_and_rounded_ones_lose_nothing(tmp_path, fetched, style, ending):
    truth = corpus(tmp_path, ending)
    for decimals in (7, 2):
        fetched.clear()
        source = st.read_audio(listed(tmp_path, style, truth, ending, decimals))
        opened = {path for path, _ in fetched if path.endswith(ending)}
        assert len(opened) <= 64 if decimals == 7 else len(opened) == 130
        assert_equal(audio_of(source), truth)


def test_a_false_duration_that_no_spot_check_meets_is_caught(tmp_path):
    truth = corpus(tmp_path, "flac")
    path = listed(tmp_path, "utt2dur", {**truth, "u1": truth["u1"][:-2]}, "flac")
    with pytest.raises(st.FormatError, match=r"'u1'.*801 samples.*803 samples.*read_headers=True"):
        audio_of(st.read_audio(path))
    assert_equal(audio_of(st.read_audio(path, read_headers=True)), truth)


def test_one_wav_at_another_rate_is_noticed_when_indexing(tmp_path):
    truth = corpus(tmp_path, "wav") | {"u1": write(tmp_path / "u1.wav", 1602, 16000)}
    source = st.read_audio(listed(tmp_path, "nemo", truth, "wav", rates={"u1": 16000}))
    with pytest.raises(st.StokerError, match=r"'u1' has 16000 Hz.*Resample"):
        st.Reader(source, st.Sequences(4))


def test_nemo(tmp_path, caplog):
    audio, other = (
        write(tmp_path / "data/wavs/a.wav", 16000),
        write(tmp_path / "data/wavs/b.wav", 8000, seed=1),
    )
    items = [
        {
            "audio_filepath": "wavs/a.wav",
            "offset": 0,
            "duration": 1.95,
            "text": "één",
            "speaker": 7,
            "lang": "nl",
        },
        {"audio_filepath": "wavs/a.wav", "offset": 1.25, "duration": 0.5, "text": "two", "speaker": 8},
        {"audio_filepath": "wavs/b.wav", "duration": 0.5, "text": "", "speaker": 8, "mood": "calm"},
    ]
    path = jsonl(tmp_path / "data/m.json", items)
    source = st.read_audio(path)
    assert_equal(audio_of(source), {"a-0": audio[:15600], "a-1250": audio[10000:14000], "b": other[:4000]})
    assert [(r["text"], r["speaker"], r["language"]) for r in source] == [
        ("één", 7, "nl"),
        ("two", 8, ""),
        ("", 8, ""),
    ]
    assert "2 of 3 records have no 'language'" in caplog.text
    assert list(st.read_audio(path, fields=["mood"]).streams) == ["audio", "mood"]
    with pytest.raises(st.FormatError, match="no record has the field 'txt'"):
        st.read_audio(path, fields=["txt"])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip())
    assert_equal(list(st.read_audio(path)), list(source))
    path.write_bytes(path.read_bytes().replace(b"two", "twó".encode("latin-1")))
    with pytest.raises(st.FormatError, match="UTF-8"):
        st.read_audio(path)


def test_lhotse(tmp_path):
    audio, third = write(tmp_path / "a.flac", 16000, channels=2), write(tmp_path / "b.wav", 16000, seed=1)
    recording = lhotse_recording(tmp_path / "a.flac", 16000, channels=(0, 1))
    recording["sources"] += lhotse_recording(tmp_path / "b.wav", 16000, channels=(2,))["sources"]
    said = [{"start": 0.5, "text": "b", "speaker": "s"}, {"start": 0, "text": "a", "speaker": "s"}]
    cuts = [
        lhotse_cut("x", recording, 0.25, 1, 1, said),
        lhotse_cut("y", recording, channel=2, supervisions=said[:1]),
    ]
    path = tmp_path / "cuts.jsonl.gz"
    path.write_bytes(gzip.compress(jsonl(tmp_path / "plain.jsonl", cuts).read_bytes()))
    expected = [
        {"audio": audio[2000:10000, 1], "text": "a b", "speaker": "s"},
        {"audio": third, "text": "b", "speaker": "s"},
    ]
    assert_equal(list(st.read_audio(path)), expected)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(st.FormatError, match="cut short"):
        st.read_audio(path)


def test_cuts_equal_those_of_lhotse(tmp_path, peer_python):
    write(tmp_path / "a.flac", 50_001, 22050, channels=2)
    program = """
import lhotse, numpy
whole = lhotse.Recording.from_file("a.flac").to_cut()
cuts = lhotse.CutSet.from_cuts(whole.to_mono()).cut_into_windows(0.333).to_eager()
cuts.to_file("cuts.jsonl.gz")
numpy.savez("truth", **{cut.id: cut.load_audio()[0] for cut in cuts})
"""
    subprocess.run([peer_python, "-c", program], check=True)
    assert_equal(audio_of(st.read_audio("cuts.jsonl.gz")), dict(np.load("truth.npz")))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"audio_filepath": "a.wav", "duration": -1}', "out of range"),
        ('{"audio_filepath": 3}', "a string for 'audio_filepath'"),
        ('{"audio_filepath": "a.wav"', "one JSON object"),
        ('{"id": "m", "tracks": [], "type": "MixedCut"}', "MixedCut"),
        ('{"recording": {"duration": 1}}', "missing required field `sources`"),
        ('{"a": ' + "[" * 100_000, "recursion"),
    ],
    ids=range(6),
)
def test_bad_manifests(tmp_path, line, message):
    save(tmp_path, m_jsonl="\n" + line)
    with pytest.raises(st.FormatError, match=f"m.jsonl, line 2.*{message}"):
        st.read_audio("m.jsonl")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(
    lhotse=some.booleans(),
    place=some.integers(0, 99),
    value=some.sampled_from(
        [None, True, -1, 0, 1e400, 10**400, 2**39, 0.01, "", "\ud800", "\0", [], [[]], {}]
    ),
)
def test_any_value_in_a_manifest_gives_data_or_an_error(tmp_path, lhotse, place, value):
    write(tmp_path / "a.wav", 800)
    item = {"audio_filepath": "a.wav", "offset": 0.01, "duration": 0.05, "text": "t", "id": "a"}
    if lhotse:
        item = lhotse_cut(
            "a", lhotse_recording(tmp_path / "a.wav", 800), supervisions=[{"start": 0, "text": "t"}]
        )
    everywhere = list(places(item))
    holder, key = everywhere[place % len(everywhere)]
    holder[key] = value
    try:
        [record] = st.read_audio(jsonl(tmp_path / "m.jsonl", [item]))
    except st.FormatError:
        return
    assert len(record["audio"]) <= 800


@pytest.fixture
def data_dir(tmp_path):
    """Three utterances of two speakers, as features and as audio. Returns both."""
    feats = {key: np.random.default_rng(i).normal(i, 3, (5 + i, 2)).round(2) for i, key in enumerate("abc")}
    audio = {key: write(tmp_path / f"{key}.wav", 100, seed=i) for i, key in enumerate(feats)}
    stats = {
        speaker: [[*x.sum(0), len(x)], [*(x**2).sum(0), 0]]
        for speaker, x in {"s": np.vstack([feats["a"], feats["b"]]), "t": feats["c"]}.items()
    }
    for key, matrix in (feats | stats).items():
        (tmp_path / f"{key}.mat").write_text(
            "[\n" + "\n".join(" ".join(map(str, row)) for row in matrix) + " ]\n"
        )
    save(
        tmp_path,
        feats_scp="a a.mat\nb b.mat\nc c.mat\n",
        wav_scp="a a.wav\nb b.wav\nc c.wav\n",
        cmvn_scp="s s.mat\nt t.mat\n",
        utt2spk="a s\nb s\nc t\n",
        text="c 1 2\nb\na héllo there\n",
    )
    return feats, audio


def test_data_directory(tmp_path, data_dir):
    feats, audio = data_dir
    source = st.read_kaldi_dir(tmp_path)
    assert list(source.streams) == ["feats", "text", "speaker"]
    assert [(r["text"], r["speaker"]) for r in source] == [("héllo there", "s"), ("", "s"), ("1 2", "t")]
    assert_allclose(source["b"]["feats"], feats["b"], rtol=1e-6)
    assert_equal(st.read_kaldi_dir(".", ["audio", "speaker"])["c"], {"audio": audio["c"], "speaker": "t"})
    (tmp_path / "feats.scp").unlink()
    assert list(st.read_kaldi_dir(".").streams) == ["audio", "text", "speaker"]
    with pytest.raises(ValueError, match="cmvn normalizes 'feats'"):
        st.read_kaldi_dir(".", cmvn=True)
    with pytest.raises(st.FormatError, match=r"no feats\.scp or wav\.scp"):
        st.read_kaldi_dir("absent")


def test_cmvn_by_speaker_by_utterance_and_global(tmp_path, data_dir):
    a, b, c = data_dir[0].values()
    both = np.vstack([a, b])
    save(tmp_path, own_scp="a t.mat\nb t.mat\nc s.mat\n", one_scp="global t.mat\n")
    for options, expected in [
        ({"cmvn": True}, b - both.mean(0)),
        ({"cmvn": True, "variance": True}, (b - both.mean(0)) / both.std(0)),
        ({"cmvn": "own.scp"}, b - c.mean(0)),
        ({"cmvn": "one.scp"}, b - c.mean(0)),
    ]:
        assert_allclose(st.read_kaldi_dir(".", ["feats"], **options)["b"]["feats"], expected, atol=1e-5)
    save(tmp_path, cmvn_scp="other t.mat\n")
    with pytest.raises(st.StokerError, match="no CMVN statistics"):
        st.read_kaldi_dir(".", cmvn=True)


def test_real_data_directory_equals_apply_cmvn(tmp_path, monkeypatch, shared, kaldi_bin):
    monkeypatch.chdir(shared / "data/kaldi")
    arguments = "--norm-vars=true --utt2spk=ark:en/data/utt2spk scp:en/data/cmvn.scp scp:en/data/feats.scp"
    subprocess.run([kaldi_bin / "apply-cmvn", *shlex.split(arguments), f"ark:{tmp_path}/out.ark"], check=True)
    truth = st.read_kaldi(tmp_path / "out.ark")
    source = st.read_kaldi_dir("en/data", ["feats", "audio", "text"], cmvn=True, variance=True)
    assert source.ids == truth.ids
    for ours, theirs in zip(source, truth, strict=True):
        assert_allclose(ours["feats"], theirs["data"], atol=1e-4)
        assert abs(len(ours["audio"]) / source.streams["audio"].rate * 100 - len(ours["feats"])) < 3


def test_lists_and_audio_over_http(tmp_path):
    short, long = write(tmp_path / "a.wav", 900), write(tmp_path / "b.flac", 400_000)
    jsonl(
        tmp_path / "m.jsonl",
        [{"audio_filepath": "a.wav"}, {"audio_filepath": "b.flac", "offset": 30, "duration": 1}],
    )
    with serving(tmp_path) as web:
        assert_equal(audio_of(st.read_audio(f"{web.url}/m.jsonl")), {"a": short, "b": long[240_000:248_000]})
        save(tmp_path, wav_scp=f"a {web.url}/a.wav", text="a hello")
        assert_equal(st.read_kaldi_dir(web.url)["a"], {"audio": short, "text": "hello"})
