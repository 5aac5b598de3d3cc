import datetime
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.formats.parquet import columns, groups, indexing
from stoker.formats.parquet._kernels import find_runs
from stoker.io import unpacked
from tests.parquet.making import assert_holds, batched, sound, write_speech

LAYOUTS = {
    "snappy": {},
    "gzip": {"compression": "gzip", "data_page_version": "2.0"},
    "plain": {"compression": "none", "use_dictionary": False},
    "dictionary": {"compression": "none"},
    "pages": {"compression": "none", "use_dictionary": False, "write_batch_size": 2, "data_page_size": 1},
}


@pytest.fixture
def unpackings(monkeypatch):
    """How often each column of each row group has been unpacked."""
    counts = Counter()

    def counted(groups, name, kind, index, unit):
        counts[name, unit] += 1
        return indexing.unpack(groups, name, kind, index, unit)

    monkeypatch.setattr(columns, "unpack", counted)
    monkeypatch.setattr(unpacked, "_RECENT_BYTES", 0)
    return counts


def table(tmp_path, named, **options):
    pq.write_table(pa.table(named), tmp_path / "a.parquet", row_group_size=2)
    return st.read_parquet(tmp_path / "a.parquet", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_over_epochs_and_ranks(tmp_path, layout):
    truth = write_speech(tmp_path / "a.parquet", range(23), **LAYOUTS[layout])
    truth |= write_speech(tmp_path / "b.parquet", [], **LAYOUTS[layout])
    truth |= write_speech(tmp_path / "c.PARQUET", range(23, 40), **LAYOUTS[layout])
    for source in (st.read_parquet(tmp_path), pickle.loads(pickle.dumps(st.read_parquet(tmp_path)))):
        assert list(source.ids) == list(truth) and source.streams["audio"].rate == 8000
        ranks = [batched(source, st.Buckets(max_seconds=1), rank=rank, world_size=3) for rank in range(3)]
        assert_holds([pair for rank in ranks for pair in rank], truth)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_group_is_unpacked_once_an_epoch_or_read_in_place(tmp_path, layout, unpackings):
    write_speech(tmp_path / "a.parquet", range(60), **LAYOUTS[layout])
    reader = st.Reader(st.read_parquet(tmp_path), st.Sequences(4))
    assert sum(len(batch.ids) for batch in reader) == 60
    packed = layout == "gzip"
    assert unpackings == {("audio", group): 1 for group in range(12 * packed)}


@pytest.mark.parametrize("compression", ["snappy", "lz4", "none"])
@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "write_batch_size": 3}])
def test_values_that_hardly_compress_are_read_where_they_lie(web, unpackings, compression, options):
    rng = np.random.default_rng(0)
    blobs = [b"the same head" * 9 + rng.bytes(rng.integers(1, 200_000)) + bytes(99) for _ in range(30)]
    blobs[7], blobs[20] = b"", b"x"
    pq.write_table(pa.table({"x": blobs}), web.folder / "a.parquet", 12, compression=compression, **options)
    truth = {f"a-{i}": {"x": blob} for i, blob in enumerate(blobs)}
    for home in (web.folder, web.url):
        assert_holds(batched(st.read_parquet(f"{home}/a.parquet")), truth)
    assert not unpackings


@given(some.lists(some.tuples(some.binary(max_size=40), some.binary(max_size=99), some.binary(max_size=9))))
def test_runs_always_add_up_to_the_values(parts):
    values, stored = (np.frombuffer(bytearray().join(p[i] + p[1] for p in parts), np.uint8) for i in (0, 2))
    runs = np.empty((len(values) + 2, 2), np.int64)
    starts, places = runs[: find_runs(values, stored, runs)].T
    sizes = np.diff(starts, append=len(values))
    assert (sizes > 0).all() and sizes.sum() == len(values)
    for start, place, size in zip(starts, places, sizes, strict=True):
        assert place < 0 or stored[place : place + size].tobytes() == values[start : start + size].tobytes()


def test_reading_in_random_order_does_not_unpack_a_group_for_each_record(tmp_path, unpackings):
    truth = write_speech(tmp_path / "a.parquet", range(200), row_group_size=20, compression="gzip")
    source = st.read_parquet(tmp_path)
    keys = np.random.default_rng(0).permutation(list(truth)).tolist()
    assert_holds([(key, source[key]) for key in keys], truth)
    assert max(unpackings.values()) <= 3


def test_a_column_larger_than_memory_allows(tmp_path, monkeypatch):
    for module, name in (
        (groups, "_MOST_READ_BYTES"),
        (groups, "_BATCH_BYTES"),
        (indexing, "_LARGEST_IN_MEMORY"),
    ):
        monkeypatch.setattr(module, name, 9000)
    truth = write_speech(tmp_path / "a.parquet", range(20), row_group_size=20, compression="gzip")
    assert_holds(batched(st.read_parquet(tmp_path)), truth)


@pytest.mark.parametrize("layout", ["gzip", "plain"])
def test_remote_files_and_only_the_columns_in_use(web, layout):
    truth = write_speech(web.folder / "a.parquet", range(150), row_group_size=50, **LAYOUTS[layout])
    assert st.read_parquet(f"{web.url}/a.parquet", ["text"])["u7"] == {"text": "é 7"}
    spans = [headers["Range"][6:].split("-") for _, headers in web.requests if "Range" in headers]
    assert (
        0
        < sum(int(last) - int(first) for first, last in spans)
        < (web.folder / "a.parquet").stat().st_size / 3
    )
    assert_holds(batched(st.read_parquet(f"{web.url}/a.parquet")), truth)


@pytest.mark.parametrize("kept_bytes", [0, 1024])
def test_each_type_of_column(tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(indexing, "_KEPT_BYTES", kept_bytes)
    day = datetime.date(2020, 1, 2)
    cases = {
        "text": (pa.array(["a", "", "ü"]).dictionary_encode(), "text"),
        "small": (pa.array([1, -2, 3], pa.int8()), "int8 ()"),
        "flag": (pa.array([True, False, True]), "bool ()"),
        "tokens": (pa.array([[1, 2], [], [3]], pa.large_list(pa.int32())), "int32 (frames)"),
        "mask": (pa.array([[True], [False, True], []]), "bool (frames)"),
        "a.b": (pa.array([[[1.0, 2]], [[3, 4], [5, 6]], [[7, 8]]]), "float64 (frames, 2)"),
        "vector": (pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)), "float32 (2)"),
        "ragged": (pa.array([[[1]], [[2]], [[3, 4]]]), "object"),
        "gaps": (pa.array([[1], [2], [None]]), "object"),
        "words": (pa.array([["a"], [], None]), "object"),
        "raw": (pa.array([b"\xff", b"", None]), "object"),
        "note": (pa.array([{"x": b"\xff"}, {"x": None}, None]), "object"),
        "some text": (pa.array(["a", None, ""]), "object"),
        "some numbers": (pa.array([None, 0, 2**62 + 1]), "object"),
    }
    source = table(tmp_path, {"day": [day] * 3} | {name: array for name, (array, _) in cases.items()})
    assert list(source.ids) == ["a-0", "a-1", "a-2"] and source[0]["day"] == "2020-01-02"
    for name, (array, described) in cases.items():
        values = [record[name] for record in source]
        assert [x.tolist() if isinstance(x, np.ndarray) else x for x in values] == array.to_pylist()
        assert str(source.streams[name]) == described


def test_ids(tmp_path):
    assert list(table(tmp_path, {"id": [7, -1], "x": [1, 2]}, columns="x").ids) == ["7", "-1"]
    assert list(table(tmp_path, {"id": ["a", None], "x": [1, 2]})) == [
        {"id": "a", "x": 1},
        {"id": None, "x": 2},
    ]
    for folder in "pq":
        (tmp_path / folder).mkdir()
        table(tmp_path / folder, {"x": [1]})
    assert list(st.read_parquet(tmp_path / "*/*.parquet").ids) == ["p/a-0", "q/a-0"]


def test_ids_hold_no_secrets(web):
    table(web.folder, {"x": [1]})
    assert list(st.read_parquet(f"{web.url}/a.parquet?signature=a/SECRET.x").ids) == ["a-0"]


@pytest.mark.parametrize("form", ["bare", "bytes", "rate", "path"])
def test_audio_without_notes_is_told_by_its_content_and_name(tmp_path, form):
    soundfile.write(path := tmp_path / "a.mp3", sound(0)[1], 8000)
    value = {
        "bare": path.read_bytes(),
        "bytes": {"bytes": path.read_bytes()},
        "rate": {"bytes": path.read_bytes(), "sampling_rate": 8000},
        "path": {"bytes": None, "path": "a.mp3"},
    }[form]
    pq.write_table(pa.table({"audio": [value]}), tmp_path / "a.parquet")
    found = st.read_parquet(tmp_path / "a.parquet")[0]["audio"]
    np.testing.assert_allclose(found, soundfile.read(path)[0], atol=1e-6)


def test_decoded_audio_keeps_its_rate(tmp_path):
    source = table(tmp_path, {"audio": [{"array": [0.5, 1], "path": "a", "sampling_rate": 8000}]})
    assert source.streams["audio"].rate == 8000 and source[0]["audio"].tolist() == [0.5, 1]


def test_bad_audio_is_a_bad_record(tmp_path):
    source = table(tmp_path, {"audio": [sound(0)[0], b"<html>", None, sound(3)[0]]})
    for key, words in (("a-1", "in 'audio', expected audio"), ("a-2", "'audio' is null")):
        with pytest.raises(st.FormatError, match=rf"a\.parquet, key '{key}': {words}"):
            source[key]
    assert_holds(batched(source, on_error="skip"), {f"a-{i}": {"audio": sound(i)[1]} for i in (0, 3)})


@pytest.mark.parametrize("layout", ["gzip", "plain"])
def test_damaged_and_changed_files(tmp_path, layout):
    write_speech(path := tmp_path / "a.parquet", range(9), **LAYOUTS[layout])
    source, data = st.read_parquet(path), path.read_bytes()
    for damaged in (data[:-9], b"", b"hello" * 9, data[:4] + bytes(99) + data[103:]):
        path.write_bytes(damaged)
        with pytest.raises(st.FormatError, match=r"a\.parquet"):
            st.read_parquet(path)
    with pytest.raises(st.FormatError, match="changed"):
        source[0]


def test_files_that_disagree(tmp_path):
    table(tmp_path, {"x": [1], "y": ["a"]})
    for other, words in (
        ({"x": [1]}, "'y' of the first file is missing"),
        ({"x": [0.5], "y": ["a"]}, "'x' cannot"),
    ):
        pq.write_table(pa.table(other), tmp_path / "b.parquet")
        with pytest.raises(st.FormatError, match=rf"b\.parquet: the column {words}"):
            st.read_parquet(tmp_path)
    with pytest.raises(ValueError, match=r"no column 'z'; the columns are \['x', 'y'\]"):
        st.read_parquet(tmp_path, ["z"])


def test_the_splits_of_a_folder_are_not_mixed(tmp_path):
    for split in ("train", "test"):
        write_speech(tmp_path / f"{split}-00000-of-00001.parquet", [1])
    with pytest.raises(st.FormatError, match=r"has the splits \['test', 'train'\]"):
        st.read_parquet(tmp_path)
    assert len(st.read_parquet(tmp_path / "train-*")) == 1
