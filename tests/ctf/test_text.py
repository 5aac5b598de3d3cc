import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as hs

import stoker as st
from stoker.formats import text_blocks
from stoker.formats.ctf import scanning
from stoker.source.base import table_of
from stoker.source.column import Memo, Pieces
from tests.ctf.plain import contents, dim_of, parse_ctf, through_reader, to_array

CLEAN = "0 |x 1 2 |y 2:1\n0 |x 3 4\n1 |x 5 6 |y 0:1\n"
EXPECTED = [("0", {"x": [[1, 2], [3, 4]], "y": [[0, 0, 1]]}), ("1", {"x": [[5, 6]], "y": [[1, 0, 0]]})]


def test_names_kinds_and_dimensions_are_worked_out(ctf):
    source = ctf(
        "a |w 4:1 |bag |mood 1 |tag 2:1 |v 1\na |w 0:1 |bag 6:0.5 1:2 |v 1 2 3\n"
        "b |tag 0:1 |w 1:1 |v |bag |mood 0"
    )
    assert {name: str(stream) for name, stream in source.streams.items()} == {
        "w": "int64 (frames)",
        "bag": "sparse float32 (frames, 7)",
        "mood": "float32 (1)",
        "tag": "int64 ()",
        "v": "float32 (frames, 3)",
    }
    assert (source.streams["w"].classes, source["a"]["w"].tolist(), source["a"]["tag"]) == (5, [4, 0], 2)


@pytest.mark.parametrize("last", ["1:2", "1:1 2:1", "", "1:0"])
def test_one_sample_that_is_not_a_single_one_makes_a_stream_csr(ctf, last):
    assert ctf("|y 3:1\n|y 2:1.0\n").streams["y"].kind == "integer"
    assert ctf(f"|y 3:1\n|y {last}\n").streams["y"].kind == "sparse"


@pytest.mark.parametrize("csr", [True, ["y"], "y"])
def test_csr_and_a_time_axis_can_be_asked_for(ctf, csr):
    source = ctf(CLEAN, csr=csr, time_axis=True)
    assert str(source.streams["y"]) == "sparse float32 (frames, 3)"
    assert through_reader(source) == EXPECTED


def test_streams_are_chosen_renamed_and_sized(ctf):
    source = ctf(
        "|x 1 2 |junk not numbers |y 1:1 |xx 9\n", {"label": "y", "x": "x"}, dims={"label": 5, "x": (2, 2)}
    )
    assert list(source.streams) == ["label", "x"]
    assert contents(source) == [("0", {"label": [[0, 1, 0, 0, 0]], "x": [[1, 2, 0, 0]]})]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n1", "\n\ufeff1"),
        CLEAN.rstrip(),
        CLEAN.replace(" ", " \t ").replace("\n", " \n"),
        CLEAN.replace(" |", "|"),
        "\n \n" + CLEAN.replace("\n", "\n\r\n") + "\n\n",
        "|# header\n" + CLEAN.replace("\n", "\n|# a |#| b\n".replace("|#|", "|#")),
        CLEAN.replace("\n", " |# é 1:x\n").replace("|x", "|#|x"),
        CLEAN.replace("\n0", "\n0 |other 1\n0"),
        "0 |x 1 2\n0 |y 2:1\n0 |x 3 4\n1 |y 0:1\n1 |x 5 6\n",
        "  " + CLEAN.replace("\n", "\n\t"),
        CLEAN.replace("\n0 ", "\n"),
    ],
    ids=[
        "crlf-bom",
        "inner-bom",
        "unterminated",
        "blanks",
        "tight",
        "blank-lines",
        "comment-lines",
        "comments",
        "unwanted",
        "alternating",
        "indented",
        "id-left-out",
    ],
)
def test_ways_of_writing_one_file(ctf, text):
    assert contents(ctf(text, ["x", "y"])) == EXPECTED


def test_only_lines_with_data_are_numbered(ctf):
    source = ctf("\n|# note\n|x 1\n\n|other 5\n7 |x 2\n", ["x"])
    assert contents(source) == [("0", {"x": [[1]]}), ("2", {"x": [[2]]})]
    assert sum(table_of(source).left_out.values()) == 1


def test_only_the_first_line_with_a_field_tells_whether_there_are_ids(ctf):
    assert ctf("|x 1\n7 |x 2\n7 |x 3\n").ids == ["0", "1", "2"]


def test_ids_are_any_text_in_any_order_and_may_come_back(ctf):
    text = "spk/é-1 |x 1\nspk/é-1 |x 2\nspk/é-10 |x 3\n007 |x 4\nspk/é-1 |x 5\n"
    assert ctf(text).ids == ["spk/é-1", "spk/é-10", "007", "spk/é-1"]
    assert ctf(text, skip_ids=True).ids == ["0", "1", "2", "3", "4"]


def test_several_files(tmp_path):
    for name, text in {
        "2.ctf": "|x 1\n|x 2",
        "10.ctf": "|x 3 4\n",
        "a.txt": "7 |x 1",
        "b.txt": "7 |x 2",
    }.items():
        (tmp_path / name).write_text(text)
    assert through_reader(st.read_ctf(tmp_path / "*.ctf")) == [
        (str(i), {"x": [row]}) for i, row in enumerate([[1, 0], [2, 0], [3, 4]])
    ]
    assert through_reader(st.read_ctf([tmp_path / "b.txt", tmp_path / "a.txt"])) == [
        ("7", {"x": [[2]]}),
        ("7", {"x": [[1]]}),
    ]


def test_short_rows_are_filled_with_zeros_and_mentioned_unless_the_dimension_is_stated(ctf, caplog):
    text = "|x 1\n|x\n|x 1 2 3\n"
    assert [values["x"] for _, values in contents(ctf(text, dims={"x": 3}))] == [
        [[1, 0, 0]],
        [[0, 0, 0]],
        [[1, 2, 3]],
    ]
    assert not caplog.text
    assert contents(ctf(text)) == contents(ctf(text, dims={"x": 3}))
    assert "0 to 3 values" in caplog.text


def test_sparse_entries_are_sorted_and_repeats_add_up(ctf):
    matrix = ctf("|x 123456789:1 1:2 123456789:0.5\n")[0]["x"]
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([1, 123456789], [2, 1.5])


def test_defines_size_drops_sequences_without_that_stream(ctf):
    source = ctf("0 |x 1 |x 2 |y 1\n1 |x 4\n2 |y 5 |x 6\n", {"a": "x", "b": "y"}, defines_size="b")
    assert contents(source) == [("0", {"a": [[1], [2]], "b": [[1]]}), ("2", {"a": [[6]], "b": [[5]]})]
    assert table_of(source).left_out == {"without 'y'": 1}


def test_places_give_the_bytes_of_whole_sequences(ctf):
    source = ctf("0 |x 1\n1 |x 1\n2 |x 1\n2 |x 1\n2 |x 1\n3 |x 1\n")
    assert next(iter(table_of(source).columns.values())).places().sizes.tolist() == [7, 7, 21, 7]


def test_every_spelling_of_a_number(ctf):
    tokens = [
        "+1",
        "5.",
        ".5",
        "5.e1",
        "-.25E+002",
        "1e50",
        "1e-50",
        "nan",
        "inf",
        "-Infinity",
        "-0",
        "0",
        "00",
        "16777217",
        "123456789.125",
        "0.1",
    ]
    with np.errstate(over="ignore"):
        expected = np.array(list(map(float, tokens))).astype(np.float32)
    record = ctf(f"|x {' '.join(tokens)} |y {' '.join(f'{i}:{token}' for i, token in enumerate(tokens))}")[0]
    np.testing.assert_array_equal(record["x"], expected)
    np.testing.assert_array_equal(record["y"].data, expected)


@pytest.mark.parametrize("odd", [0, 0.02, 0.5])
def test_long_rows_are_exact_in_double_precision(ctf, odd):
    rng = np.random.default_rng(1)

    def token():
        whole, fraction = ("".join(rng.choice(list("00123456789"), n)) for n in rng.integers([1, 0], 8))
        if rng.random() < odd:
            return rng.choice(
                [f"+{whole}", f".{whole}", f"{whole}e-3", f"{whole}12345678", f"0.{whole}12345678"]
            )
        return rng.choice(["0", "0", whole, f"-{whole}", f"{whole}.{fraction}", f"-{whole}.{fraction}"])

    rows = [[token() for _ in range(size)] for size in (1, 7, 30, 300, 1500)]
    text = "".join("|x" + "".join(rng.choice([" ", " ", "\t", "  "]) + t for t in row) + "\n" for row in rows)
    for record, row in zip(ctf(text, dims={"x": 1500}, dtype="float64"), rows, strict=True):
        assert (
            record["x"].tobytes() == np.array([*map(float, row), *[0] * (1500 - len(row))], float).tobytes()
        )


NUMBERS = hs.integers(-8000, 8000).map(lambda n: f"{n / 8:g}")
FIELDS = {
    "x": hs.lists(NUMBERS, min_size=1, max_size=20),
    "xy": hs.integers(0, 30).map(lambda i: [f"{i}:1"]),
    "z": hs.lists(hs.builds("{}:{}".format, hs.integers(0, 9), NUMBERS), min_size=1, max_size=4),
}


@hs.composite
def texts(draw):
    with_ids, lines = draw(hs.booleans()), []
    for key in draw(hs.lists(hs.sampled_from(["1", "2", "11", "a"]), min_size=1, max_size=8)):
        for step in range(draw(hs.integers(1, 4))):
            names = draw(hs.permutations(list(FIELDS)))[: draw(hs.integers(1, 3)) if step and with_ids else 3]
            fields = [f"|{name} " + " ".join(draw(FIELDS[name])) for name in names]
            start = key if with_ids and (not step or draw(hs.booleans())) else ""
            lines += draw(hs.lists(hs.sampled_from(["", " \r", "|# no data"]), max_size=2))
            lines.append(draw(hs.sampled_from(["", " ", "\t|#c "])).join([start, *fields]))
    return "\n".join(lines) + draw(hs.sampled_from(["", "\n"]))


@given(
    texts(), hs.sampled_from([7, 60, 333, 1 << 20]), hs.sampled_from([1, 2, 1000]), hs.sampled_from([0, 5])
)
def test_blocks_of_any_size_give_what_a_plain_parser_does(ctf, text, block, runs, max_errors):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "BLOCK_BYTES", block)
        patch.setattr(text_blocks, "_SEARCH_BYTES", 4)
        patch.setattr(scanning, "_RUNS_AT_ONCE", runs)
        source = ctf(text, max_errors=max_errors)
    dims = {name: dim_of(stream) for name, stream in source.streams.items()}
    expected = [
        (key, {name: to_array(samples, dims[name]).tolist() for name, samples in fields.items()})
        for key, fields in parse_ctf(text)
    ]
    assert through_reader(source) == expected


@pytest.fixture(scope="module")
def sentences(write):
    lines = (f"{i} |x {i} {t} |w {t}:1 |b {t}:{i + 2}\n" for i in range(300) for t in range(1 + i % 5))
    return write("".join(lines))


def test_a_cached_index_and_a_pickled_source_read_the_same(sentences, monkeypatch):
    expected = through_reader(st.read_ctf(sentences))
    monkeypatch.delattr(scanning.CtfScanner, "run")
    source = pickle.loads(pickle.dumps(st.read_ctf(sentences)))
    assert sorted(through_reader(source, 100, shuffle=True, window_frames=400)) == sorted(expected)


def test_frames_keep_their_streams_together(sentences):
    seen = []
    for batch in st.Reader(st.read_ctf(sentences), st.Frames(64)):
        x, w, b = (batch[name].data for name in "xwb")
        assert x[:, 1].tolist() == w.tolist() == b.indices.tolist() and (x[:, 0] + 2 == b.data).all()
        seen += x.tolist()
    assert sorted(seen) == [[i, t] for i in range(300) for t in range(1 + i % 5)]


def test_parts_of_records(sentences):
    columns = table_of(st.read_ctf(sentences)).columns
    pieces = Pieces(np.array([4, 2, 4]), np.array([3, 0, 1]), np.array([2, 1, 1]), Memo())
    assert pieces.gather(columns["x"])[0].tolist() == [[4, 3], [4, 4], [2, 0], [4, 1]]
    assert (
        pieces.gather(columns["w"])[0].tolist() == columns["b"].rows(pieces).indices.tolist() == [3, 4, 0, 1]
    )


def test_memory_does_not_grow_with_the_text(write, monkeypatch):
    monkeypatch.setattr(scanning, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(scanning, "_RUNS_AT_ONCE", 100)
    line = "|x" + " 0.12345678901234" * 1000 + "\n"
    contents(st.read_ctf(write(line * 9)))  # Loads the kernels.
    path = write(line * 4000)
    tracemalloc.start()
    try:
        source = st.read_ctf(path)
        assert sum(len(record) for record in source) == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size // 8
    finally:
        tracemalloc.stop()
