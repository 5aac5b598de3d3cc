import pickle
import struct

import numpy as np
import pytest

import stoker as st
from stoker.formats.cbf import indexing
from stoker.source.base import table_of
from stoker.source.column import Memo, Pieces
from tests.ctf.plain import cbf_bytes, contents, through_reader


def corpus(count=23, shortest=0):
    rng = np.random.default_rng(0)

    def each(make):
        return [make(length) for length in rng.integers(shortest, 6, count)]

    return [
        ("x", False, each(lambda n: rng.integers(-99, 99, (n, 3)) / 8)),
        ("bag", True, each(lambda n: rng.integers(-9, 4, (n, 7)).clip(0) / 2)),
        ("wörter", True, each(lambda n: np.eye(5)[rng.integers(5, size=n)])),
        ("label", True, each(lambda n: np.eye(4)[rng.integers(4, size=1)])),
        ("vector", False, each(lambda n: rng.integers(9, size=(1, 2)))),
    ]


def expected(streams, copies=1):
    count = len(streams[0][2])
    return [
        (str(i), {name: values[i % count].tolist() for name, _, values in streams})
        for i in range(count * copies)
    ]


@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
@pytest.mark.parametrize(
    ("per_chunk", "window", "csr"), [(1, 1 << 20, False), (5, 1, True), (100, 50, False)]
)
def test_all_kinds_of_streams(write, monkeypatch, dtype, per_chunk, window, csr):
    monkeypatch.setattr(indexing, "WINDOW_BYTES", window)
    monkeypatch.setattr(indexing, "TASK_BYTES", 700)
    paths = [write(cbf_bytes(corpus(), per_chunk, dtype)) for _ in range(2)]
    source = pickle.loads(pickle.dumps(st.read_cbf(paths, csr=csr)))
    assert contents(source) == through_reader(source) == expected(corpus(), 2)
    assert sorted(through_reader(source, shuffle=True, window_frames=30)) == sorted(expected(corpus(), 2))


def test_types_of_streams(write):
    path = write(cbf_bytes(corpus()))
    assert list(map(str, st.read_cbf(path).streams.values())) == [
        "float32 (frames, 3)",
        "sparse float32 (frames, 7)",
        "int64 (frames)",
        "int64 ()",
        "float32 (2)",
    ]
    source = st.read_cbf(path, ["label", "vector"], csr=["label"], time_axis=True, dtype="float64")
    assert list(map(str, source.streams.values())) == ["sparse float32 (frames, 4)", "float64 (frames, 2)"]
    assert through_reader(source) == expected(corpus()[3:])


def test_doubles_are_rounded_unless_asked_for(write):
    path = write(cbf_bytes([("x", False, [[[0.1, 1e300]]])], dtype="<f8"))
    assert st.read_cbf(path)[0]["x"].tolist() == [np.float32(0.1), np.inf]
    assert st.read_cbf(path, dtype="float64")[0]["x"].tolist() == [0.1, 1e300]


@pytest.mark.parametrize("last", [[[2, 0], [0, 1]], [[1, 1], [0, 0]], [[0, 0], [0, 1]]])
def test_one_sample_that_is_not_a_single_one_makes_a_stream_csr(write, last):
    source = st.read_cbf(write(cbf_bytes([("y", True, [np.eye(2), last])], 1)))
    assert source[1]["y"].toarray().tolist() == last


def test_renaming_and_checking(write):
    path = write(cbf_bytes(corpus()))
    assert list(st.read_cbf(path, {"b": "bag"}, dims={"b": 7}).streams) == ["b"]
    assert list(st.read_cbf(path, {"b": "bag"}, keep_others=True).streams)[:3] == ["x", "b", "wörter"]
    with pytest.raises(st.FormatError, match=r"no field 'labels'.*Did you mean 'label'"):
        st.read_cbf(path, {"y": "labels"}, keep_others=True)
    with pytest.raises(st.FormatError, match="'bag' has the dimension 7, not 8"):
        st.read_cbf(path, {"b": "bag"}, dims={"b": 8})
    with pytest.raises(ValueError, match="two streams have one name"):
        st.read_cbf(path, {"x": "bag"}, keep_others=True)


def test_sizes_and_chunks_are_the_file_s(write):
    source = st.read_cbf(write(cbf_bytes(corpus(5), 2, sizes=[9, 1, 7, 2, 3])))
    index = next(iter(table_of(source).columns.values())).index
    assert (index.arrays["sizes"].tolist(), index.facts["chunks"]) == ([9, 1, 7, 2, 3], 3)


def test_joining_as_a_secondary(write, ctf):
    source = st.join(ctf("2 |t 5\n0 |t 6\n1 |t 7\n"), st.read_cbf(write(cbf_bytes(corpus(3))), ["x"]))
    assert (source["2"]["t"], source["2"]["x"].tolist()) == (5, corpus(3)[0][2][2].tolist())


def test_parts_of_records(write):
    streams = corpus(4, shortest=4)
    columns = table_of(st.read_cbf(write(cbf_bytes(streams)))).columns
    pieces = Pieces(np.array([3, 0, 3]), np.array([2, 1, 0]), np.array([2, 1, 1]), Memo())
    x, bag, words = (np.concatenate([v[3][2:4], v[0][1:2], v[3][:1]]) for _, _, v in streams[:3])
    assert np.array_equal(pieces.gather(columns["x"])[0], x)
    assert np.array_equal(columns["bag"].rows(pieces).matrix(7).toarray(), bag)
    assert np.array_equal(pieces.gather(columns["wörter"])[0], words.argmax(1))


def patched(data, at, value):
    return data[:at] + struct.pack("<i", value) + data[at + 4 :]


SMALL = cbf_bytes([("y", True, [[[0, 1, 0]], [[0, 0, 1]]])])  # Sequences at bytes 20 and 40; header at 60.
WEIGHTED = cbf_bytes([("y", True, [[[0, 1, 0]], [[0, 0, 5]]])])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "expected CBF"),
        (b"|x 1 2 3 4\n", "use read_ctf"),
        (patched(SMALL, 8, 2), "version 1 of CBF, but found 2"),
        (SMALL[:15], "cut short"),
        (SMALL[:-1], "cut short"),
        (patched(SMALL, 68, 2**31 - 1), "more bytes of the header"),
        (patched(SMALL, 72, 2**31 - 1), "1 to 1000 streams"),
        (patched(SMALL, 77, 2**31 - 1), "a stream's name"),
        (patched(SMALL, 83, 0), "dimension 0"),
        (patched(SMALL, 95, 2**31 - 1), "do not fit the file"),
        (patched(SMALL, 40, 2**31 - 1), "byte 40, key '1'.*do not fit chunk 0"),
        (patched(SMALL, 44, 0), "key '1'.*do not fit chunk 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_that_hides_records_raises_when_opening(write, data, words):
    with pytest.raises(st.FormatError, match=words):
        st.read_cbf(write(data))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (patched(SMALL, 52, 3), "has the index 3, but its dimension is 3"),
        (patched(WEIGHTED, 52, -1), "has the index -1"),
        (patched(WEIGHTED, 56, 2), "the counts of its samples"),
    ],
    ids=["class", "index", "count"],
)
def test_a_damaged_record_is_named_or_skipped(write, data, words):
    source = st.read_cbf(write(data))
    with pytest.raises(st.FormatError, match=f"byte 48, key '1'.*{words}"):
        through_reader(source)
    assert through_reader(source, on_error="skip") == [("0", {"y": [[0, 1, 0]]})]


def test_files_must_have_the_same_streams(write):
    with pytest.raises(st.FormatError, match=r"the streams are 'x' \(dense, 1 float32\), but those of"):
        st.read_cbf([write(SMALL), write(cbf_bytes([("x", False, [[[1]]])]))])
