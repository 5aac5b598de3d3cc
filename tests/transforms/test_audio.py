import pickle
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as some
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import stoker as st
from stoker.core.seeds import EpochSeed
from stoker.source.base import bounding_table, files_of, table_of
from stoker.source.column import Memo, Pieces
from stoker.transforms import Fbank, Mfcc, Resample, SpeedPerturb, WhisperMel
from tests.audio.making import jsonl, rows, signal, write
from tests.transforms.make_fixtures import CASES, FIXTURE, flags, kaldi_features


def tone(hertz, samples, rate):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(samples) / rate)).astype(np.float32)


def noises(*lengths):
    return st.from_arrays(
        audio=[signal(n, seed).astype(np.float32) / 32768 for seed, n in enumerate(lengths)]
    )


@pytest.mark.parametrize("case", CASES)
def test_features_equal_kaldi(tmp_path, case):
    samples, rate, options = CASES[case]
    write(tmp_path / "a.wav", samples, rate)
    (tmp_path / "conf").write_text("\n".join(flags(rate, options)))
    kind = Mfcc if case.startswith("mfcc") else Fbank
    assert kind.from_config(tmp_path / "conf") == kind(sample_rate=rate, **options)
    feats = st.read_audio(tmp_path / "a.wav").transform(audio=kind(**options))[0]["audio"]
    assert_allclose(feats, np.load(FIXTURE)[case], atol=2e-3, strict=True)


def test_a_config_reads_as_people_type_it(tmp_path):
    text = "# hires\r\n\r\n\t--use-energy=F   # no energy\r\n--num_mel_bins=40\r\n--NUM-CEPS=30\r\n--htk-compat\r\n"
    text += "--allow_downsample=true\r\n--round-to-power-of-two=true\r\n--dither=1.0\r\n--num-ceps=20"
    (path := tmp_path / "é a.conf").write_bytes(text.encode("utf-8-sig"))
    expected = Mfcc(20, num_mel_bins=40, use_energy=False, htk_compat=True, sample_rate=16000)
    assert Mfcc.from_config(path, dither=0) == expected
    assert Mfcc.from_config(path).dither == 1
    assert list(files_of(noises(500).transform(audio=Mfcc.from_config(path)))) == [str(path)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-ceps=13", "no option --num-ceps"),
        ("--use-power=false", "only --use-power=true"),
        ("--num-mel-bins=4.5", "a whole number"),
        ("--snip-edges=no", "true or false"),
        ("num-mel-bins=40", "expected one option"),
        ("--dither=0 --low-freq=40", "expected one option"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, line, message):
    (tmp_path / "conf").write_text(f"# fbank\n\n{line}\n")
    with pytest.raises(st.FormatError, match=f"line 3: .*{message}"):
        Fbank.from_config(tmp_path / "conf")


@pytest.mark.parametrize("bins", [80, 128])
def test_whisper_mel_equals_hugging_face(bins):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(bins)
    waves = [record["audio"] for record in noises(0, 1, 150, 4120, 4121, 479_900, 480_000)]
    waves += [tone(440, 9000, 16000), waves[3] * 1e-5]
    source = st.from_arrays(audio=waves).transform(audio=WhisperMel(bins, sample_rate=16000))
    [batch] = st.Reader(source, st.Sequences(len(waves)), shuffle=False)
    theirs = extractor(waves, sampling_rate=16000, return_tensors="np").input_features
    assert_allclose(batch["audio"].data, theirs.transpose(0, 2, 1), atol=2e-4, strict=True)
    piece = Pieces(np.array([4, 3]), np.array([20, 2990]), np.array([30, 10]), Memo())
    expected = np.concatenate([batch["audio"].data[4, 20:50], batch["audio"].data[3, 2990:]])
    assert_array_equal(piece.gather(table_of(source).columns["audio"])[0], expected)


def test_whisper_mel_refuses_what_it_would_cut_or_mishear():
    step = WhisperMel(sample_rate=16000)
    with pytest.raises(st.StokerError, match=r"'1'.* 30 s at most"):
        noises(100, 480_001).transform(audio=step)
    with pytest.raises(st.StokerError, match="30 s at most"):
        noises(480_001).transform(audio=[lambda x, rng: x / 2, step])
    with pytest.raises(st.StokerError, match=r"Resample\(16000\)"):
        noises(100).transform(audio=WhisperMel(sample_rate=8000))
    cut = noises(480_001).transform(audio=[lambda x, rng: x[:500], step])
    assert_equal(cut[0], st.from_arrays(audio=[noises(480_001)[0]["audio"][:500]]).transform(audio=step)[0])
    with pytest.raises(st.StokerError, match="30 s at most"):
        noises(300_000).transform(audio=[lambda x, rng: np.tile(x, 2), step])[0]


def test_fbank_equals_kaldi_on_speech_and_in_its_dither(tmp_path, shared, kaldi_bin):
    path = shared / "data/kaldi/en/data/wav/en1-rec00.wav"
    feats = st.read_audio(path).transform(audio=Fbank(40))[0]["audio"]
    assert_allclose(
        feats,
        kaldi_features(kaldi_bin, path, soundfile.info(path).samplerate, {"num_mel_bins": 40}),
        atol=2e-3,
    )
    soundfile.write(tmp_path / "quiet.wav", np.zeros(160_000), 16000)
    noise = st.read_audio(tmp_path).transform(audio=Fbank(dither=1))[0]["audio"]
    theirs = kaldi_features(kaldi_bin, tmp_path / "quiet.wav", 16000, {"dither": 1})
    assert_allclose([noise.mean(0), noise.std(0)], [theirs.mean(0), theirs.std(0)], atol=0.15)


def test_fbank_floors_silence_and_keeps_nan_to_its_own_frames():
    samples = np.zeros(2000, np.float32)
    samples[-5] = np.nan
    feats = st.from_arrays(audio=[samples]).transform(audio=Fbank(sample_rate=16000))[0]["audio"]
    assert_allclose(feats[:-1], np.log(np.finfo(np.float32).eps), rtol=1e-6)
    assert np.isnan(feats[-1]).all()


@given(
    some.lists(some.integers(0, 3000), min_size=1, max_size=5),
    some.booleans(),
    some.sampled_from([10, 60]),
    some.data(),
)
def test_fbank_frames_have_the_same_bits_however_they_are_read(lengths, snip, shift, data):
    step = Fbank(sample_rate=8000, snip_edges=snip, frame_shift_ms=shift, dither=1)
    source = noises(*lengths).transform(audio=step)
    alone = dict(zip(source.ids, (record["audio"] for record in source), strict=True))
    assert_equal(rows(st.Reader(source, st.Sequences(3))), alone)
    start = data.draw(some.integers(0, len(alone["0"])))
    count = data.draw(some.integers(0, len(alone["0"]) - start))
    piece = Pieces(np.array([0]), np.array([start]), np.array([count]), Memo())
    assert_array_equal(piece.gather(table_of(source).columns["audio"])[0], alone["0"][start : start + count])


def test_transforms_follow_a_function_that_changes_lengths():
    steps = [Resample(16000, input_rate=8000), Fbank()]
    cut = noises(900, 1200).transform(audio=[lambda x, rng: x[:700], *steps])
    assert_equal(
        cut[1], st.from_arrays(audio=[noises(900, 1200)[1]["audio"][:700]]).transform(audio=steps)[0]
    )
    with pytest.raises(st.StokerError, match="must declare it"):
        rows(st.Reader(cut, st.Buckets(max_frames=100)))


@pytest.mark.parametrize(
    "combine", [st.concat, lambda *parts: st.mix({str(i): p for i, p in enumerate(parts)})]
)
def test_mixed_rates_are_refused_until_resampled(tmp_path, combine):
    for rate in (8000, 16000, 44100):
        soundfile.write(tmp_path / f"{rate}.flac", tone(440, rate // 2, rate), rate)
    source = combine(*(st.read_audio(path).map(dict) for path in sorted(tmp_path.iterdir())))
    with pytest.raises(st.StokerError, match="Resample"):
        st.Reader(source, st.Sequences(2))
    with pytest.raises(st.StokerError, match="Resample"):
        source.transform(audio=Fbank())
    source = pickle.loads(pickle.dumps(source.transform(audio=Resample(16000))))
    [batch] = st.Reader(source, st.Buckets(max_seconds=1.5))
    assert_allclose(batch["audio"].data[:, 200:-200], [tone(440, 8000, 16000)[200:-200]] * 3, atol=1e-3)


def test_resampling_removes_what_would_alias_in_each_channel():
    stereo = np.stack([tone(1000, 8000, 16000), tone(5000, 8000, 16000)], axis=1)
    result = st.from_arrays(x=[stereo]).transform(x=Resample(8000, input_rate=16000))[0]["x"][200:-200]
    assert_allclose(result, np.stack([tone(1000, 4000, 8000)[200:-200], np.zeros(3600)], axis=1), atol=1e-3)


@given(
    some.lists(some.integers(0, 500), min_size=1, max_size=4), some.sampled_from([8000, 11025, 16000, 48000])
)
def test_declared_lengths_are_true(lengths, rate):
    source = noises(*lengths).transform(audio=[SpeedPerturb([0.9]), Resample(16000, input_rate=rate)])
    expected = [int(int(n / 0.9 + 0.5) * 16000 / rate + 0.5) for n in lengths]
    assert [len(row) for row in rows(st.Reader(source, st.Sequences(2), shuffle=False)).values()] == expected


def test_speed_changes_pitch_and_length_anew_in_each_epoch():
    source = st.from_arrays(audio=[tone(500, 990, 8000)] * 150)
    source = source.transform(audio=[Resample(16000, input_rate=8000), SpeedPerturb()])
    reader = st.Reader(source, st.Buckets(max_frames=30_000), seed=3)
    first, second = rows(reader), rows(reader)
    counts = Counter(map(len, first.values()))
    assert set(counts) == {2200, 1980, 1800} and min(counts.values()) > 30
    assert 70 < sum(len(first[key]) != len(second[key]) for key in first) < 130
    for row in first.values():
        assert_allclose(row[300:-300], tone(500 * 1980 / len(row), len(row), 16000)[300:-300], atol=1e-3)
    assert table_of(source, EpochSeed(3, 1)).columns["audio"].lengths.tolist() == [
        len(second[key]) for key in source.ids
    ]
    assert_equal(rows(st.Reader(source, st.Sequences(7), seed=3, threads=0)), first)


def test_speed_is_not_changed_under_labels_for_each_frame():
    def labelled(*counts):
        return st.join(noises(8000, 16000), st.from_arrays(labels=[np.arange(n) for n in counts]))

    with pytest.raises(st.StokerError, match="'labels', which has a label for each frame"):
        labelled(48, 98).transform(audio=SpeedPerturb())
    assert len(labelled(24, 21).transform(audio=SpeedPerturb([0.5]))[0]["audio"]) == 16000


def test_caps_are_checked_at_the_slowest_speed():
    source = noises(100, 479_000).transform(audio=SpeedPerturb([1.0] * 99 + [0.9]))
    assert bounding_table(source).columns["audio"].lengths.tolist() == [111, 532_222]
    with pytest.raises(st.StokerError, match="30 s at most"):
        st.Reader(source.transform(audio=WhisperMel(sample_rate=16000)), st.Sequences(1))


def test_transforms_pass_over_unreadable_records(tmp_path):
    write(tmp_path / "b.wav", 1000)
    source = st.read_audio([tmp_path / "a.wav", tmp_path / "b.wav"])
    source = source.transform(audio=[SpeedPerturb([1.0]), Resample(16000), Fbank()])
    assert_equal(
        {k: v.shape for k, v in rows(st.Reader(source, st.Sequences(2), on_error="skip")).items()},
        {"b": (11, 23)},
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Resample(0), "rate=0"),
        (lambda: Resample(8000), "input_rate="),
        (lambda: SpeedPerturb([90, 110]), "factors"),
        (lambda: Fbank(), "sample_rate="),
        (lambda: Fbank(200, sample_rate=8000), "too many"),
        (lambda: Fbank(sample_rate=8000, frame_length_ms=0.025), "milliseconds"),
        (lambda: Fbank(sample_rate=8000, high_freq=7600), "0 to 4000"),
        (lambda: [Fbank(sample_rate=8000), Fbank()], "mono"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        noises(500).transform(audio=make())


def test_a_stated_rate_cannot_overrule_the_files(tmp_path):
    write(tmp_path / "a.wav", 500)
    with pytest.raises(st.StokerError, match="8000 samples a second"):
        st.read_audio(tmp_path).transform(audio=Fbank(sample_rate=16000))


def test_the_multilingual_example_learns(tmp_path):
    rng, manifests = np.random.default_rng(0), {}
    for language, letters, rate in [("en", "abc", 8000), ("ru", "абвг", 16000)]:
        items = []
        for i in range(40):
            word, path = rng.permutation(len(letters)), tmp_path / f"{language}{i}.wav"
            soundfile.write(path, np.concatenate([tone(400 + 700 * n, rate // 8, rate) for n in word]), rate)
            items.append({"audio_filepath": path, "text": "".join(letters[n] for n in word)})
        manifests[language] = jsonl(tmp_path / f"{language}.jsonl", items)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_multilingual_ctc.py"))
    first, *_, last = example["train"](manifests, epochs=12)
    assert all(last[language] < first[language] / 3 for language in manifests)


def test_caps_are_checked_at_every_speed_that_where_lets_through():
    speech = st.from_arrays(audio=[np.zeros(n, np.float32) for n in (400, 1000, 9000)])
    perturbed = speech.transform(audio=SpeedPerturb((0.5, 1.0, 2.0, 2.0, 2.0, 2.0)))
    for source in (perturbed, perturbed.filter(min_frames=300)):
        kept = source.filter(where=lambda record: record["length"] < 1500)
        with pytest.raises(st.StokerError, match="'1' has 1000 frames"):
            st.Reader(kept, st.Buckets(max_frames=999))
    reader = st.Reader(
        perturbed.filter(where=lambda record: record["length"] < 1500), st.Buckets(max_frames=1000)
    )
    assert {n for _ in range(40) for batch in reader for n in batch["audio"].lengths} == {
        200,
        400,
        500,
        800,
        1000,
    }


def test_a_limit_after_speed_perturbation_holds_through_further_choices():
    speech = st.from_arrays(audio=[np.zeros(n, np.float32) for n in (10, 400, 500, 1000)])
    short = speech.transform(audio=SpeedPerturb()).filter(min_frames=100).filter(max_frames=1000)
    reader = st.Reader(short.filter(ids=["1", "3"]), st.Buckets(max_frames=1000))
    assert max(n for _ in range(20) for batch in reader for n in batch["audio"].lengths) == 1000
