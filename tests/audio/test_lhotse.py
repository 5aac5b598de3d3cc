"""`read_lhotse`, against the real Lhotse and against manifests written by hand."""

import gzip
import json
import pickle
import subprocess
from pathlib import Path

import lilcom
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import stoker as st
from tests.audio.making import jsonl, lhotse_cut, lhotse_recording, rows, write
from tests.shards.servers import serving

# The most by which a value may differ from Lhotse's. Resamplers differ, and most at the edges.
TOLERANCES = {
    **dict.fromkeys(["mono", "pairs", "picked", "padding", "supervised", "shar", "shar-opus"], 0),
    **dict.fromkeys(["LilcomChunky", "LilcomFiles", "NumpyFiles", "storages"], 1e-5),
    **dict.fromkeys(["shar-lilcom", "shar-numpy", "shar-later", "Kaldi"], 1e-5),
    "multi": 1e-6,
    "mixed": 1e-6,
    "changed": 2e-3,
    "mixed-feats": 2e-5,
    "random": 1e-5,
    "random-feats": 2e-5,
}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def written(tmp_path_factory, peer_python):
    folder = tmp_path_factory.mktemp("lhotse")
    subprocess.run([peer_python, Path(__file__).with_name("lhotse_cases.py")], cwd=folder, check=True)
    return folder


def assert_as_lhotse(source, folder, case):
    expected, arrays = json.loads((folder / f"{case}.json").read_text()), np.load(folder / f"{case}.npz")
    name, edge = next(iter(source.streams)), 40 * (case == "changed")
    assert list(source.ids) == expected["ids"]
    assert [record.get("text", "") for record in source] == expected["texts"]
    batches = st.Reader(pickle.loads(pickle.dumps(source)), st.Sequences(3), shuffle=False)
    ours = [row[:length] for batch in batches for row, length in zip(*batch[name], strict=True)]
    for value, truth in zip(ours, arrays.values(), strict=True):
        assert value.shape == truth.shape
        assert_allclose(
            value[edge : -edge or None], truth[edge : -edge or None], atol=TOLERANCES[case], rtol=0
        )
    frames = [
        batch[name].data
        for batch in st.Reader(source, st.Frames(50_001 if name == "audio" else 333), shuffle=False)
    ]
    assert_array_equal(np.concatenate(frames), np.concatenate(ours))


@pytest.mark.processes
@pytest.mark.parametrize("case", TOLERANCES)
def test_equal_to_lhotse(written, case):
    path = written / json.loads((written / f"{case}.json").read_text())["path"]
    options = {"supervisions": written / "supervisions.json"} if case == "supervised" else {}
    options |= {"streams": ["audio"]} if case == "random" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(written if case in ("Kaldi", "storages") else ".")  # Kaldi's scp has relative paths.
        for _ in range(2):  # The second comes from the cache.
            assert_as_lhotse(st.read_lhotse(path, **options), written, case)


@pytest.mark.processes
def test_streams_channels_and_remote_copies(written):
    source = st.read_lhotse(written / "shar-lilcom", ["score", "audio", "feats"])
    assert (list(source.streams), source[0]["score"]) == (["score", "audio", "feats"], 2)
    assert [stream.rate for stream in source.streams.values()] == [None, 16000, 100]
    assert list(st.read_audio(written / "LilcomChunky.jsonl.gz").streams) == [
        "audio",
        "text",
        "speaker",
        "language",
    ]
    truth = np.load(written / "multi.npz")["arr_3"]
    for channel, expected in [(3, truth[:, 3]), ("mean", truth.mean(axis=1))]:
        assert_allclose(
            st.read_lhotse(written / "multi.jsonl.gz", channel=channel)[3]["audio"], expected, atol=1e-6
        )
    with serving(written) as web:
        for case in ("mixed", "LilcomChunky"):
            assert_as_lhotse(st.read_lhotse(f"{web.url}/{case}.jsonl.gz"), written, case)
        for case in ("shar", "shar-lilcom"):
            assert_as_lhotse(
                st.read_lhotse(f"{web.url}/{case}/cuts.{{000000..000001}}.jsonl.gz"), written, case
            )


def test_data_that_a_shar_left_outside_its_tars_is_not_read_from_the_wrong_place(tmp_path):
    """Shar sets each cut's start to 0, which is true only of what it has packed."""
    truth = write(tmp_path / "a.wav", 8000)
    st.convert(st.read_audio("a.wav"), "shar", format="shar")
    path = Path("shar/cuts.000000.jsonl.gz")
    cut = json.loads(gzip.decompress(path.read_bytes()))
    cut["features"] = stored(np.ones((700, 4), np.float32))[0]["features"]
    path.write_bytes(gzip.compress(json.dumps(cut).encode()))
    assert_equal(list(st.read_lhotse("shar")), [{"audio": truth}])
    with pytest.raises(st.FormatError, match="no stored features"):
        st.read_lhotse("shar", ["feats"])


def spoken(*times):
    return [{"start": start, "duration": span, "text": text, "speaker": "s"} for start, span, text in times]


def test_a_cut_has_only_the_words_inside_it(tmp_path, caplog):
    write(tmp_path / "a.wav", 16000)
    recording = lhotse_recording(tmp_path / "a.wav", 16000)
    around = spoken((-0.4, 0.5, "before"), (0.5, 0.504, "two"), (0, 0.5, "one"), (0.9, 0.2, "after"))
    good = [lhotse_cut(f"g{i}", recording, 0.5, 1, supervisions=around) for i in range(18)]
    bad = [lhotse_cut("split", recording, 0.5, 1, supervisions=around[:1]), lhotse_cut("mute", recording)]
    source = st.read_lhotse(jsonl(tmp_path / "m.jsonl", [*bad, *good]))
    assert [record["text"] for record in source] == ["one two"] * 18
    assert "2 of the 20 records have no true text" in caplog.text
    with pytest.raises(st.FormatError, match=r"2 of the 3 .*missing='drop'"):
        st.read_lhotse(jsonl(tmp_path / "m.jsonl", [*bad, good[0]]))
    assert st.read_lhotse("m.jsonl", missing="drop").ids == ["g0"]
    with pytest.raises(st.FormatError, match="no true text"):
        st.read_audio(jsonl(tmp_path / "m.jsonl", bad[:1]))
    assert st.read_lhotse("m.jsonl", ["audio", "speaker"])["split"]["speaker"] == "s"


@pytest.mark.parametrize("ending", ["wav", "flac"])
@pytest.mark.parametrize("odd", [0, 1])  # A spot check meets only the first.
def test_a_file_at_another_rate_is_resampled_to_its_manifest(tmp_path, ending, odd):
    paths = [tmp_path / f"u{i}.{ending}" for i in range(130)]
    for i, path in enumerate(paths):
        write(path, 1600 if i == odd else 800, 16000 if i == odd else 8000)
    source = st.read_lhotse(jsonl(tmp_path / "m.jsonl", [lhotse_recording(path, 800) for path in paths]))
    expected = st.read_audio(paths[odd]).transform(audio=st.transforms.Resample(8000))[0]["audio"]
    assert_array_equal(rows(st.Reader(source, st.Buckets(max_seconds=2)))[f"u{odd}"], expected)


def test_times_round_as_in_lhotse(tmp_path):
    truth = write(tmp_path / "a.wav", 22050, 22050)
    cut = lhotse_cut(
        "c", lhotse_recording(tmp_path / "a.wav", 22050, 22050), 0.35, 0.57
    )  # Both just below a half.
    assert_array_equal(st.read_lhotse(jsonl(tmp_path / "m.jsonl", [cut]))["c"]["audio"], truth[7718:20287])


def test_supervisions_without_a_recording_are_missing_partners(tmp_path):
    truth = write(tmp_path / "a.wav", 8000, channels=2)
    jsonl(tmp_path / "r.jsonl", [lhotse_recording(tmp_path / "a.wav", 8000, channels=(0, 1))])
    said = {"id": "x", "recording_id": "a", "start": 0.5, "duration": 0.25, "channel": 1, "text": "t"}
    jsonl(tmp_path / "s.jsonl", [said, {**said, "id": "y", "recording_id": "gone"}])
    with pytest.raises(st.FormatError, match=r"no recording, such as \['y'\]"):
        st.read_lhotse("r.jsonl", supervisions="s.jsonl")
    source = st.read_lhotse("r.jsonl", supervisions="s.jsonl", missing="drop")
    assert_equal(list(source), [{"audio": truth[4000:6000, 1], "text": "t"}])
    with pytest.raises(st.FormatError, match="supervisions="):
        st.read_lhotse("s.jsonl")


def stored(matrix, **changes):
    """Return a cut whose features are in lilcom chunks, and those as lilcom reads them."""
    chunks = [
        lilcom.compress(matrix[i : i + 500].copy(), changes.pop("tick", -5))
        for i in range(0, len(matrix), 500)
    ]
    Path("f.lca").write_bytes(b"pad" + b"".join(chunks))
    features = {
        "type": "kaldi-fbank",
        "num_frames": len(matrix),
        "num_features": matrix.shape[1],
        "start": 0,
        "frame_shift": 0.01,
        "sampling_rate": 16000,
        "storage_type": "lilcom_chunky",
        "storage_path": "f.lca",
        "storage_key": ",".join(map(str, [3, *map(len, chunks)])),
    }
    cut = {
        "id": "c",
        "type": "MonoCut",
        "start": 0,
        "duration": len(matrix) / 100,
        "features": features | changes,
    }
    return cut, np.concatenate([*map(lilcom.decompress, chunks)])


@given(
    shape=some.tuples(some.integers(1, 1100), some.integers(1, 9)),
    scale=some.sampled_from([0, 0.01, 1, 1e4, 1e7]),
    tick=some.integers(-8, 2),
    density=some.sampled_from([0.002, 0.3, 1]),
)
def test_our_lilcom_equals_the_library(shape, scale, tick, density):
    rng = np.random.default_rng(shape)
    cut, truth = stored(np.float32(rng.normal(0, scale, shape) * (rng.random(shape) < density)), tick=tick)
    assert_allclose(
        st.read_lhotse(jsonl(Path("m.jsonl"), [cut]))[0]["feats"], truth, rtol=1e-6, atol=1e-6 * scale
    )


def test_features_that_are_not_as_stated_are_bad_records():
    matrix = np.random.default_rng(0).normal(size=(700, 4)).astype(np.float32)
    for changes in ({"num_features": 5}, {"storage_key": "4,300,200"}, {"storage_key": "3,9000,9000"}):
        with pytest.raises(st.FormatError, match=r"f\.lca.*'c'"):
            st.read_lhotse(jsonl(Path("m.jsonl"), [stored(matrix, **changes)[0]]))[0]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda cut: cut["recording"].update(transforms=[{"name": "Tempo"}]), "Tempo"),
        (lambda cut: cut["recording"]["sources"][0].update(type="memory"), "memory"),
        (lambda cut: cut.update(channel=2), "channel 2"),
        (lambda cut: cut.update(stored(np.ones((3, 2), "f"), storage_type="numpy_hdf5")[0]), "numpy_hdf5"),
        (lambda cut: cut.update(custom={"label": {"storage_type": "numpy_files"}}), "'label' is an array"),
        (
            lambda cut: cut.update(
                tracks=[{"cut": dict(cut)}], recording=None, transforms=[{"name": "Reverb"}]
            ),
            "Reverb",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, change, name):
    write(tmp_path / "a.wav", 800)
    change(cut := lhotse_cut("c", lhotse_recording(tmp_path / "a.wav", 800)))
    with pytest.raises(st.FormatError, match=f"m.jsonl, line 1: .*{name}"):
        st.read_lhotse(jsonl(tmp_path / "m.jsonl", [cut]))
