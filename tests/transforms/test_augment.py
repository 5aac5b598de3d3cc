import pickle

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as some
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import stoker as st
from stoker.source.base import files_of, table_of
from stoker.transforms import AddNoise, Fbank, Gain, Resample, Reverb, SpecAugment, SpeedPerturb
from tests.audio.making import rows, write
from tests.transforms.test_audio import noises, tone


def decibels(signal, noise):
    return 10 * np.log10(np.mean(signal**2) / np.mean(noise**2))


def sounds(*arrays):
    return st.from_arrays(sound=[np.asarray(array, np.float32) for array in arrays])


def epoch(source, **options):
    return rows(st.Reader(source, st.Sequences(16), **options))


def test_gain_draws_evenly_in_decibels():
    source = st.from_arrays(audio=[np.ones(3, np.float32)] * 600)
    gains = np.array(
        [row[0] for row in epoch(source.transform(audio=Gain((3, 9), probability=0.5))).values()]
    )
    counts, _ = np.histogram(20 * np.log10(gains), [0, 0.1, 3, 6, 9])
    assert_allclose(counts, [300, 0, 150, 150], rtol=0.2)
    assert Gain().random and not Gain(-3).random


@pytest.mark.parametrize("size", [7, 49, 60])
@pytest.mark.parametrize("planned", [True, False])
def test_noise_starts_anywhere_and_repeats_only_if_short(size, planned):
    ramp, clean = np.arange(1, size + 1.0), noises(50)[0]["audio"]
    noise = sounds([], ramp) if planned else sounds(np.r_[ramp, 0]).transform(sound=lambda x, rng: x[:-1])
    source = st.from_arrays(audio=[clean] * 400).transform(
        audio=AddNoise(noise, snr_db=(0, 6), probability=1)
    )
    starts, ratios = set(), []
    for row in epoch(source).values():
        added = row - clean
        steps = added / np.median(np.diff(added))
        starts.add(start := round(steps[0]) - 1)
        assert_allclose(steps, np.resize(np.roll(ramp, -start), 50), atol=1e-2)
        ratios.append(decibels(clean, added))
    assert starts == set(range(size if size < 50 else size - 49))
    assert_allclose(np.quantile(ratios, [0, 0.5, 1]), [0, 3, 6], atol=0.4)


@pytest.mark.parametrize(("rate", "seconds"), [(8000, 3), (44100, 3), (48000, 0.25)])
def test_noise_keeps_its_pitch_at_any_rate(tmp_path, rate, seconds):
    clean = write(tmp_path / "speech.wav", 16000, 16000, channels=2)
    soundfile.write(tmp_path / "hum.flac", tone(1000, int(rate * seconds), rate), rate)
    step = AddNoise(st.read_audio(tmp_path / "hum.flac"), snr_db=5, probability=1)
    source = st.read_audio(tmp_path / "speech.wav").transform(audio=step)
    added = source[0]["audio"] - clean
    assert np.abs(np.fft.rfft(added, axis=0)).argmax(0).tolist() == [1000, 1000]
    assert decibels(clean, added) == pytest.approx(5, abs=1e-3)
    assert str(tmp_path / "hum.flac") in files_of(source)


def test_only_the_needed_part_of_a_noise_is_read(monkeypatch):
    noise, counts = sounds(np.ones(100_000)), []
    column = table_of(noise).columns["sound"]
    fill = column.fill
    monkeypatch.setattr(
        column, "fill", lambda pieces, *rest: (counts.extend(pieces.counts), fill(pieces, *rest))
    )
    epoch(noises(300, 500).transform(audio=AddNoise(noise, probability=1)), threads=0)
    assert set(counts) == {300, 500}


def test_silence_and_empty_records_stay_finite():
    source = st.from_arrays(audio=[np.zeros(0, np.float32), np.zeros(9, np.float32)])
    steps = [AddNoise(sounds([1, 2]), probability=1), Reverb(sounds([1, 2]), probability=1)]
    assert_equal(epoch(source.transform(audio=steps)), epoch(source))
    assert_equal(noises(9).transform(audio=AddNoise(sounds([0, 0]), probability=1))[0], noises(9)[0])


@given(some.sampled_from([1, 2, 300, 9000, 20_011]), some.integers(1, 900), some.floats(0, 0.99))
def test_reverb_equals_a_plain_convolution(length, taps, where):
    response, direct = np.random.default_rng(taps).uniform(-0.3, 0.3, taps), int(where * taps)
    response[direct] = -1
    clean = noises(length)[0]["audio"]
    wet = np.convolve(clean, response)[direct:][:length]
    found = noises(length).transform(audio=Reverb(sounds(response), probability=1))[0]["audio"]
    assert_allclose(found, wet * np.linalg.norm(clean) / np.linalg.norm(wet), atol=1e-5)


@pytest.mark.parametrize("rate", [8000, 48000])
def test_echoes_keep_their_delay_at_any_rate(tmp_path, rate):
    response = np.zeros((rate // 10, 3))
    response[[0, rate // 20], 0], response[5, 1:] = (0.8, 0.4), 0.9
    soundfile.write(tmp_path / "room.wav", response, rate)
    clean = np.r_[tone(1500, 400, 16000) * np.hanning(400), np.zeros(1600)].astype(np.float32)
    step = Reverb(st.read_audio(tmp_path), probability=1)
    found = st.from_arrays(x=[clean]).transform(x=[Resample(16000, input_rate=16000), step])[0]["x"]
    assert_allclose(found, (clean + np.roll(clean, 800) / 2) / 1.25**0.5, atol=1e-3)


def test_the_whole_recipe_is_new_in_each_epoch_and_the_same_however_it_is_read():
    noise = st.mix({"a": noises(300, 5000), "b": noises(900)})
    steps = [SpeedPerturb(), Reverb(noises(50, 70)), AddNoise(noise), Gain(), Fbank(sample_rate=8000)]
    source = noises(*range(1500, 2700, 100)).transform(audio=[*steps, SpecAugment(time_warp=2)])
    reader = st.Reader(pickle.loads(pickle.dumps(source)), st.Buckets(max_frames=100), seed=2)
    first, second = rows(reader), rows(reader)
    assert not any(np.array_equal(first[key], second[key]) for key in first)
    shares = [epoch(source, seed=2, rank=rank, world_size=2, threads=0) for rank in (0, 1)]
    assert_equal(shares[0] | shares[1], first)
    frames = [batch["audio"].data for batch in st.Reader(source, st.Frames(50), seed=2, shuffle=False)]
    assert_array_equal(np.concatenate(frames), np.concatenate([first[key] for key in source.ids]))


@pytest.mark.parametrize("kind", [AddNoise, Reverb])
def test_half_of_the_records_are_changed_by_default(kind):
    source = noises(*[20] * 300)
    clean, changed = epoch(source), epoch(source.transform(audio=kind(sounds([1, 0.5, 0.2]))))
    assert 120 < sum(np.array_equal(clean[key], changed[key]) for key in clean) < 180


def test_unusable_sounds_are_named(tmp_path):
    write(tmp_path / "good.wav", 100)
    for step, error, message in [
        (AddNoise(st.read_audio([tmp_path / "good.wav", tmp_path / "lost.wav"])), st.FormatError, "lost.wav"),
        (AddNoise(sounds([np.nan]), probability=1), st.FormatError, "'0': this noise"),
        (Reverb(sounds([0, 0]), probability=1), st.FormatError, "silent"),
        (Reverb(sounds([])), st.StokerError, "empty"),
        (Reverb(st.from_arrays(text=["a"])), ValueError, "float samples"),
    ]:
        with pytest.raises(error, match=message):
            noises(50).transform(audio=step)[0]
    with pytest.raises(ValueError, match="snr_db"):
        AddNoise(noises(5), snr_db=(20, 10))
    with pytest.raises(ValueError, match="probability"):
        Gain(probability=50)
