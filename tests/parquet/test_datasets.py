"""Against files that the real Hugging Face datasets writes and reads."""

import io
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import stoker as st
from tests.jobs.corpora import contents
from tests.parquet.making import assert_holds, batched, sound, write_speech

datasets = pytest.importorskip("datasets")


def picture(number):
    pixels = np.random.default_rng(number).integers(256, size=(3 + number, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue(), pixels


def truth_of(numbers):
    return {
        f"u{i}": {
            "audio": sound(i)[1],
            "image": picture(i)[1],
            "text": f"é {i}",
            "label": i % 2,
            "tokens": np.arange(i),
            "feats": np.full((i + 1, 300), i, np.float32),
        }
        for i in numbers
    }


def dataset(count=12):
    truth = truth_of(range(count))
    columns = {name: [record[name] for record in truth.values()] for name in truth["u0"]}
    for name, make in (("audio", sound), ("image", picture)):
        columns[name] = [{"bytes": make(i)[0], "path": None} for i in range(count)]
    columns["feats"] = [feats.tolist() for feats in columns["feats"]]
    made = datasets.Dataset.from_dict({"id": list(truth), **columns})
    features = {
        "audio": datasets.Audio(8000, decode=False),
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "feats": datasets.Array2D((None, 300), "float32"),
    }
    return made.cast(datasets.Features({**made.features, **features}), batch_size=5, writer_batch_size=5)


def records(source):
    return list(zip(source.ids, source, strict=True))


@pytest.mark.parametrize("way", ["parquet", "saved", "in memory", "mapped"])
def test_what_datasets_holds(tmp_path, way):
    if way == "parquet":
        dataset().to_parquet(tmp_path / "a.parquet", batch_size=5)
    else:
        dataset().save_to_disk(tmp_path, num_shards=2)
        datasets.load_from_disk(tmp_path).select([1]).map(lambda row: {"x": 1})  # Leaves a cache there.
    if way in ("parquet", "saved"):
        source = st.read_parquet(tmp_path)
    else:
        source = st.from_dataset(dataset() if way == "in memory" else datasets.load_from_disk(tmp_path))
    assert_holds(records(pickle.loads(pickle.dumps(source))), truth_of(range(12)))
    assert (source.streams["label"].names, source.streams["label"].classes) == (("no", "yes"), 2)
    speech = source.map(lambda record: {name: record[name] for name in ("audio", "tokens")})
    assert_holds(
        batched(speech), {k: {"audio": r["audio"], "tokens": r["tokens"]} for k, r in records(source)}
    )


def test_the_rows_and_columns_that_a_dataset_shows():
    whole = dataset()
    for view in (
        whole.select([11, 0, 0, 10]),
        whole.shuffle(seed=1).select(range(3, 9)),
        whole.select(range(6, 8)),
    ):
        source = st.from_dataset(view)
        assert list(source.ids) == list(view["id"])
        np.testing.assert_equal(list(source), [truth_of(range(12))[key] for key in view["id"]])
    assert list(st.from_dataset(whole.with_format("numpy", ["text"])).streams) == ["text"]
    assert list(st.from_dataset(whole.remove_columns("id").select([7, 2])).ids) == ["7", "2"]
    with pytest.raises(ValueError, match="transform would not run"):
        st.from_dataset(whole.with_transform(dict))
    with pytest.raises(TypeError, match=r"splits \['train', 'test'\]"):
        st.from_dataset(whole.train_test_split(0.5))
    with pytest.raises(TypeError, match="from_iterable"):
        st.from_dataset(whole.to_iterable_dataset())


def test_long_objects_in_a_saved_dataset(tmp_path):
    words = [[{"word": f"w{i}", "start": j / 2} for j in range(100 * i)] for i in range(4)]
    flags = [[True, False] * 900 * i for i in range(4)]
    datasets.Dataset.from_dict({"words": words, "flags": flags}).save_to_disk(tmp_path, num_shards=2)
    source = st.read_parquet(tmp_path)
    assert [record["words"] for record in source] == words
    assert [record["flags"].tolist() for record in source] == flags


def test_a_mapped_dataset_is_not_copied(tmp_path):
    dataset(60).remove_columns(["image", "tokens"]).save_to_disk(tmp_path)
    source = st.from_dataset(datasets.load_from_disk(tmp_path))
    source[0]
    assert len(pickle.dumps(source)) < 30_000 < next(tmp_path.glob("*.arrow")).stat().st_size / 50


def test_audio_comes_at_the_rate_of_its_column():
    source = st.from_dataset(dataset(3).cast_column("audio", datasets.Audio(16000, decode=False)))
    assert source.streams["audio"].rate == 16000 and len(source[1]["audio"]) == 2 * len(sound(1)[1])


@pytest.mark.parametrize("embedded", [(), (1,)])
def test_rows_that_name_files(tmp_path, embedded):
    rows = {"audio": [], "image": []}
    for name, make in (("audio", sound), ("image", picture)):
        for i in range(3):
            (tmp_path / f"{name}{i}").write_bytes(make(i)[0])
            rows[name].append({"bytes": make(i)[0] if i in embedded else None, "path": f"{name}{i}"})
    made = datasets.Dataset.from_dict(rows)
    made = made.cast(datasets.Features(audio=datasets.Audio(decode=False), image=datasets.Image()))
    pq.write_table(made.data.table, tmp_path / "a.parquet")
    truth = [{"audio": sound(i)[1], "image": picture(i)[1]} for i in range(3)]
    np.testing.assert_equal(list(st.read_parquet(tmp_path)), truth)
    (tmp_path / "audio2").unlink()
    with pytest.raises(st.FormatError, match="audio2, key 'a-2': cannot be read"):
        st.read_parquet(tmp_path)[2]


def test_the_splits_of_a_saved_dataset_are_not_mixed(tmp_path):
    dataset().train_test_split(0.5).save_to_disk(tmp_path)
    with pytest.raises(st.FormatError, match="has the splits"):
        st.read_parquet(tmp_path)
    assert len(st.read_parquet(tmp_path / "test")) == 6


def test_datasets_loads_what_convert_writes(tmp_path):
    extra = st.from_arrays(note=[{"a": [i] * i} for i in range(12)], ids=truth_of(range(12)))
    files = st.convert(st.join(st.from_dataset(dataset()), extra), f"parquet:{tmp_path}/out", parts=2)
    loaded = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
    assert loaded.features["audio"] == datasets.Audio(8000) and loaded.features["label"].names == [
        "no",
        "yes",
    ]
    truth = {
        key: record | {"note": {"a": [i] * i}} for i, (key, record) in enumerate(truth_of(range(12)).items())
    }
    assert_holds(records(st.read_parquet(tmp_path / "out")), truth)
    for i, row in enumerate(loaded.cast_column("audio", datasets.Audio(decode=False))):
        assert row["audio"]["bytes"] == sound(i)[0]  # Copied.
        row |= {"audio": sound(i)[1], "image": np.asarray(row["image"])}
        np.testing.assert_equal(row, {"id": f"u{i}", **truth[f"u{i}"]})


def test_changed_audio_and_pixels_are_coded_without_loss(tmp_path):
    source = st.from_dataset(dataset(3)).transform(audio=lambda x, rng: x / 3, image=lambda x, rng: x[::-1])
    np.testing.assert_equal(list(st.read_parquet(st.convert(source, tmp_path / "a.parquet"))), list(source))


def test_audio_at_several_rates_keeps_them(tmp_path):
    for rate in (8000, 16000):
        (tmp_path / f"{rate}.flac").write_bytes(sound(0, rate)[0])
    source = st.read_audio(tmp_path / "*.flac")
    [path] = st.convert(source, tmp_path / "a.parquet")
    rows = datasets.Dataset.from_parquet(path, cache_dir=str(tmp_path / "cache")).data["audio"].to_pylist()
    assert [soundfile.info(io.BytesIO(row["bytes"])).samplerate for row in rows] == [8000, 16000]
    shard = st.read_webdataset(st.convert(source, tmp_path / "a.tar"), decode={"audio.wav": "bytes"})
    assert [soundfile.info(io.BytesIO(record["audio.wav"])).samplerate for record in shard] == [8000, 16000]


def test_processes_write_the_same_bytes(tmp_path):
    write_speech(tmp_path / "in.parquet", range(20))
    for jobs in (1, 2):
        st.convert(
            st.read_parquet(tmp_path / "in.parquet"),
            f"parquet:{tmp_path}/{jobs}",
            parts=3,
            shuffle=True,
            jobs=jobs,
        )
    written = [{k: v for k, v in contents(tmp_path / jobs).items() if k.endswith("parquet")} for jobs in "12"]
    assert written[0] == written[1] != {}


def test_objects_that_differ_in_type_are_refused(tmp_path):
    with pytest.raises(st.StokerError, match="do not fit one Parquet type"):
        st.convert(st.from_arrays(x=[{"a": 1}, {"a": "b"}]), tmp_path / "a.parquet")
    assert not contents(tmp_path)
