from collections import Counter

import numpy as np
import pytest
import scipy.stats

import stoker as st
from stoker.core.seeds import EpochSeed
from stoker.io.files import Files
from stoker.source.base import table_of
from tests.reader.corpora import Counting, corpus, record_of, stream


def epochs(source, count):
    for number in range(count):
        table = table_of(source, EpochSeed(0, number))
        yield [table.record(i) for i in range(len(table))]


def test_the_offset_of_a_crop_is_uniform_and_the_same_for_all_streams():
    source, starts = st.join(corpus([9] * 30), text=tokens(30)).random_crop(4), Counter()
    for records in epochs(source, 20):
        for i, record in enumerate(records):
            start, whole = int(record["x"][0, 1]), record_of(i, 9)
            assert record["y"].tolist() == whole["y"][start : start + 4].tolist()
            assert not (record["s"] != whole["s"][start : start + 4]).nnz and len(record["text"]) == 2
            starts[start] += 1
    assert set(starts) == set(range(6)) and scipy.stats.chisquare(list(starts.values())).pvalue > 0.001


def tokens(count):
    return st.from_arrays(data=[[1, 2]] * count, ids=[f"u{i}" for i in range(count)])


@pytest.mark.parametrize(
    ("short", "frames"), [("pad", [0, 1, None, None, None]), ("repeat", [0, 1, 0, 1, 0]), ("keep", [0, 1])]
)
@pytest.mark.parametrize("packer", [st.Sequences(3), st.Truncated(1, 3), st.Frames(4)])
@pytest.mark.parametrize("make", [corpus, Counting, stream])
def test_short_records(short, frames, packer, make):
    y, sparse = [], []
    for batch in st.Reader(make([5, 2, 5]).random_crop(5, short=short), packer, shuffle=False):
        rows = batch["y"].data.reshape(len(batch.ids), -1)
        y += [label for row, n in zip(rows, batch["y"].lengths, strict=True) for label in row[:n]]
        sparse += batch["s"].data.toarray().sum(axis=1).tolist()
    assert y == [
        *range(5),
        *(-100 if frame is None else 1000 + frame for frame in frames),
        *range(2000, 2005),
    ]
    assert sparse == [*[1] * 5, *(0 if frame is None else 2 for frame in frames), *[3] * 5]


def test_a_crop_in_seconds_keeps_audio_features_and_subsampled_labels_in_step(tmp_path):
    import soundfile

    rng = np.random.default_rng(0)
    for i, samples in enumerate([16000, 20001, 31234]):
        soundfile.write(tmp_path / f"{i}.flac", rng.integers(-9999, 9999, samples, np.int16), 16000)
    audio, fbank = st.read_audio(tmp_path), st.transforms.Fbank(8)
    feats = audio.transform(audio=fbank).rename(audio="feats")
    labels = st.from_arrays(labels=[np.arange(0, len(record["feats"]), 3) for record in feats], ids=feats.ids)
    for records in epochs(st.join(audio, feats, labels).random_crop(seconds=0.3), 4):
        for i, record in enumerate(records):
            start = int(record["labels"][0])
            assert record["labels"].tolist() == list(range(start, start + 30, 3))
            assert np.array_equal(record["audio"], audio[i]["audio"][160 * start : 160 * start + 4800])
            assert np.allclose(record["feats"], feats[i]["feats"][start : start + 30], atol=1e-4)


def test_a_crop_reads_only_its_window(tmp_path, monkeypatch):
    st.convert(st.from_arrays(data=[np.zeros((50_000, 2), np.float32)]), f"ark:{tmp_path}/a.ark")
    source, read, sizes = st.read_kaldi(f"ark:{tmp_path}/a.ark").random_crop(100), Files.read_into, []
    monkeypatch.setattr(Files, "read_into", lambda *args: (sizes.append(args[3].sum()), read(*args)))
    assert source[0]["data"].shape == (100, 2) and sum(sizes) == 800


def test_streams_that_do_not_line_up_are_bad_records():
    source = st.from_arrays(x=[np.zeros(50)] * 3, y=[np.zeros(n) for n in (50, 49, 30)]).random_crop(5)
    with pytest.raises(st.FormatError, match=r"key '2'.*'x' has 50 frames and 'y' has 30"):
        st.Reader(source, st.Sequences(2))
    assert [len(batch.ids) for batch in st.Reader(source, st.Sequences(3), on_error="skip")] == [2]


def test_a_ratio_that_the_lengths_leave_open_must_be_given():
    source = st.from_arrays(audio=[np.arange(16000)], labels=[np.arange(98) * 160])
    with pytest.raises(ValueError, match="unclear how the frames of 'labels' line up"):
        source.random_crop(1600)
    for [record] in epochs(source.random_crop(1600, streams={"audio": 16000, "labels": 100}), 5):
        assert record["labels"].tolist() == record["audio"][::160].tolist()


def test_only_the_named_streams_are_cropped():
    assert [value.shape[0] for value in corpus([9]).random_crop(4, streams=["y", "s"])[0].values()] == [
        9,
        4,
        4,
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"frames": 1, "seconds": 1}, {"frames": 0}, {"seconds": 1}, {"frames": 1, "short": "drop"}],
)
def test_bad_crops(options):
    with pytest.raises(ValueError, match=r"frames|short"):
        corpus([3]).random_crop(**options)


@pytest.mark.parametrize(("length", "subsampling"), [(35, 1), (40, 1), (60, 1), (100, 3)])
def test_jitter_moves_chunks_and_their_weights_follow(length, subsampling):
    source = corpus([length]).chunks([30, 21], subsampling=subsampling, weights="w", jitter=True)
    starts = set()
    for chunks in epochs(source, 30):
        starts.add(tuple(int(chunk["y"][0]) for chunk in chunks))
        weights = Counter()
        for chunk in chunks:
            assert (np.diff(chunk["y"]) == subsampling).all() and chunk["y"][0] == chunk["x"][0, 1]
            weights.update(dict(zip(chunk["y"].tolist(), chunk["w"].tolist(), strict=True)))
        assert np.allclose(list(weights.values()), 1)
    assert len(starts) >= 5 and len(set(map(len, starts))) == 1


@pytest.mark.parametrize("packer", [st.Buckets(max_frames=30), st.Frames(5), st.Truncated(2, 3)])
@pytest.mark.parametrize("make", [corpus, Counting])
def test_frames_are_selected_by_a_vad(packer, make):
    lengths, rng = [9, 4, 12, 7], np.random.default_rng(0)
    flags = [(rng.random(n) < 0.6 * (i != 1)).astype(np.float32) for i, n in enumerate(lengths)]
    vad = st.from_arrays(vad=flags, ids=[f"u{i}" for i in range(4)])
    source = st.join(make(lengths), vad).select_frames("vad")
    reader, y = st.Reader(source, packer), []
    for batch in reader:
        labels = batch["y"].data[batch["y"].data >= 0]
        assert batch["s"].data.indices.tolist() == (labels % 5).tolist()
        y += labels.tolist()
    assert sorted(y) == [1000 * i + t for i, voiced in enumerate(flags) for t in np.flatnonzero(voiced)]
    assert list(source.streams) == ["x", "y", "s"] and reader.stats.left_out == {"no voiced frames": 1}


def test_a_vad_must_be_readable_and_as_long_as_the_features():
    damaged = Counting([3] * 5, bad=[3]).select("y").rename(y="vad")
    source = st.join(corpus([3, 2, 3, 3, 3]), damaged).select_frames("vad")
    reader = st.Reader(source, st.Sequences(5), on_error="skip", shuffle=False)
    assert [list(batch.ids) for batch in reader] == [["u0", "u2", "u4"]]
    assert sorted(error.key for error in reader.stats.skipped) == ["u1", "u3"]
