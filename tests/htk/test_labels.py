import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.formats.htk import labels
from stoker.source.base import table_of
from stoker.source.column import Memo, Pieces
from tests.htk.writers import contents, frames_of, write, write_htk

CLEAN = """#!MLF!#
"*/s.1/u.lab"
0 300000 sil[2] -12.5 sil
300000 400000 ah[3]
.
"v.rec"
0 1 ah[3]
1 3 b
.
"""
EXPECTED = {"s.1/u": [0, 0, 0, 1], "v": [1, 2, 2]}


def read(folder, text, states="sil[2]\nah[3]\nb\n", **options):
    return st.read_mlf(write(folder / "a.mlf", text), states and write(folder / "states", states), **options)


def test_classes_for_each_frame(tmp_path):
    source = read(tmp_path, CLEAN)
    assert contents(source) == EXPECTED
    stream = source.streams["data"]
    assert (list(source.streams), stream.dtype, stream.classes, stream.rate) == (["data"], np.int64, 3, 100)
    assert read(tmp_path, CLEAN, keys="name").ids == ["u", "v"]


VARIANTS = {
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", " \n\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "several spaces": CLEAN.replace(" ", "   "),
    "no final dot": CLEAN[:-3],
    "no dots": CLEAN.replace("\n.\n", "\n"),
    "unquoted names": CLEAN.replace('"', ""),
    "joined files": CLEAN.replace('"v', '\ufeff#!MLF!#\n"v'),
    "zero-length segments": CLEAN.replace("300000 4", "300000 300000 sp\n300000 4").replace(
        "1 3", "1 1 b\n1 3"
    ),
    "times that need rounding": CLEAN.replace("300000", "250000").replace("400000", "449999"),
    "a segment of 99999": CLEAN.replace("400000", "399999"),
    "times as floats": CLEAN.replace("300000", "3e+05").replace("400000", "400000.0"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them(tmp_path, variant):
    assert contents(read(tmp_path, VARIANTS[variant])) == EXPECTED


@pytest.mark.parametrize("states", ["sil[2]\nah[3]\nb", "\ufeff\r\nsil[2] \r\n\r\nah[3]\r\nb\r\n"])
def test_state_lists_as_people_save_them(tmp_path, states):
    assert contents(read(tmp_path, CLEAN, states)) == EXPECTED


def test_bad_state_lists(tmp_path):
    with pytest.raises(st.FormatError, match="states, line 4: the state 'b' is listed twice"):
        read(tmp_path, CLEAN, "b\nsil[2]\nah[3]\nb\n")
    with pytest.raises(st.FormatError, match="empty"):
        read(tmp_path, CLEAN, "\n")


def test_a_changed_state_list_is_noticed(tmp_path):
    read(tmp_path, CLEAN)
    source = st.read_mlf(tmp_path / "a.mlf", write(tmp_path / "states", "b\nah[3]\nsil[2]\n"))
    assert source["v"]["data"].tolist() == [1, 0, 0]


def test_more_than_65535_classes(tmp_path):
    source = read(tmp_path, '#!MLF!#\n"u"\n0 1 s69999\n.', "".join(f"s{n}\n" for n in range(70_000)))
    assert (contents(source), source.streams["data"].classes) == ({"u": [69_999]}, 70_000)


def test_classes_from_the_fourth_column(tmp_path):
    source = read(tmp_path, '#!MLF!#\n"u"\n0 2 a 70000\n2 3 b 0\n.', None)
    assert contents(source) == {"u": [70_000, 70_000, 0]}
    assert (source.streams["data"].classes, source.streams["data"].rate) == (70_001, None)
    for line in ("0 1 a", "0 1 a 1 x", "0 1 a 1.5", "0 1 a -1", "0 1 a 9999999999"):
        with pytest.raises(st.FormatError, match=r"line 3, key 'u'.*exactly 4 columns"):
            read(tmp_path, f'#!MLF!#\n"u"\n{line}\n.', None)


def test_a_class_outside_the_dimension_raises_at_once(tmp_path):
    assert read(tmp_path, CLEAN, classes=9).streams["data"].classes == 9
    with pytest.raises(st.FormatError, match=r"line 8, key 'v': '1 3 b'.*dimension of 2"):
        st.read_mlf(tmp_path / "a.mlf", tmp_path / "states", classes=2)


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ('"w"\n1 2 b\n.', 11, "the first at 0"),
        ('"w"\n0 2 b\n3 4 b\n4 5 b\n.', 12, "no gap"),
        ('"w"\n0 2 b\n1 4 b\n.', 12, "or overlap"),
        ('"w"\n0 2 b\n2 1 b\n.', 12, "not before it"),
        ('"w"\n0 2 b\n2 3 zz\n3 4 yy\n.', 12, "'2 3 zz': this state is not in .*states"),
        ('"w"\n.', 10, "no labelled frames"),
        ('"w"\nb\n.', 11, "need times"),
        ('"w"\n0 2\n.', 11, "and a state"),
        ('"w"\n0 2x b\n.', 11, "and a state"),
        ('"w"\n0 1.5 b\n.', 11, "and a state"),
        ('"w"\n0 nan b\n.', 11, "and a state"),
        ('"w"\n0 1e17 b\n.', 11, "at most 16,777,216 frames"),
        ('"w\n0 1 b\n.', 10, "quote at both ends"),
        ('"w" -> "folder"', 10, "other files"),
    ],
)
@pytest.mark.parametrize("block_bytes", [8, 1 << 20])
def test_an_invalid_utterance_is_named_or_skipped(tmp_path, monkeypatch, body, line, words, block_bytes):
    monkeypatch.setattr(labels, "BLOCK_BYTES", block_bytes)
    first = write(tmp_path / "0.mlf", '#!MLF!#\n"t"\n0 1 b\n.\n')
    read(tmp_path, f"{CLEAN}{body}\nx\n0 2 b\n.\n")
    source = st.read_mlf(tmp_path / "*.mlf", tmp_path / "states")
    assert source.ids == [*st.read_mlf(first, tmp_path / "states").ids, *EXPECTED, "w", "x"]
    with pytest.raises(st.FormatError, match=f"a.mlf, line {line}, key 'w': .*{words}"):
        len(st.Reader(source, st.Frames(4)))
    [batch] = st.Reader(source, st.Frames(99), shuffle=False, on_error="skip")
    assert batch["data"].data.tolist() == [2, *EXPECTED["s.1/u"], *EXPECTED["v"], 2, 2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "#!MLF!#"),
        (CLEAN[8:], "#!MLF!#"),
        ("#!MLF!#\n", "no utterances"),
        (CLEAN.encode("utf-16"), "UTF-16"),
    ],
)
def test_what_is_no_mlf(tmp_path, text, words):
    with pytest.raises(st.FormatError, match=words):
        read(tmp_path, text)


segment_lists = some.lists(some.tuples(some.integers(1, 4), some.integers(0, 2)), min_size=1, max_size=9)


@given(some.lists(segment_lists, min_size=1, max_size=5), some.integers(1, 99), some.data())
def test_any_pieces_from_any_blocks(tmp_path_factory, utterances, block_bytes, data):
    text, expected = "#!MLF!#\r\n", {"data": [], "boundaries": []}
    for n, segments in enumerate(utterances):
        text, classes, firsts = text + f"{n}\r\n", [], []
        for size, state in segments:
            text += f"{len(classes)}00000 {len(classes) + size}00000 s {state}\r\n"
            classes, firsts = classes + [state] * size, firsts + [1] + [0] * (size - 1)
        text += ".\r\n"
        expected["data"].append(classes)
        expected["boundaries"].append(firsts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(labels, "BLOCK_BYTES", block_bytes)
        table = table_of(
            labels.read_mlf_with_boundaries(write(tmp_path_factory.mktemp("mlf") / "a.mlf", text))
        )
    picks = []
    for record in data.draw(some.lists(some.integers(0, len(utterances) - 1), min_size=1)):
        start = data.draw(some.integers(0, len(expected["data"][record])))
        picks.append((record, start, data.draw(some.integers(0, len(expected["data"][record]) - start))))
    for name, values in expected.items():
        out, _ = Pieces(*np.array(picks).T.copy(), Memo()).gather(table.columns[name])
        assert out.tolist() == [value for r, start, n in picks for value in values[r][start : start + n]]


@pytest.mark.parametrize("length", [2, 4])
def test_frames_never_get_the_labels_of_another_utterance(tmp_path, length):
    write_htk(tmp_path / "v.fb", frames_of(length))
    corpus = st.join(x=st.read_htk(tmp_path / "v.fb"), y=read(tmp_path, CLEAN))
    with pytest.raises(st.FormatError, match=f"key 'v': 'x' has {length} frames, but 'y' has 3"):
        len(st.Reader(corpus, st.Frames(2)))


def test_an4(shared, tmp_path):
    folder = shared / "data/cntk/an4"
    frames = write_htk(tmp_path / "000000000.chunk", frames_of(252_734, 1))
    names = (folder / "state.list").read_text().split()
    expected = {}
    for key, body in re.findall(r'"(.*)\.lab"\n([^"]*)\n\.', (folder / "glob_0000.mlf").read_text()):
        rows = [line.split() for line in body.splitlines()]
        sizes = [round(int(row[1]) / 1e5) - round(int(row[0]) / 1e5) for row in rows]
        expected[key] = np.repeat([names.index(row[2]) for row in rows], sizes).tolist()
    states = st.read_mlf(folder / "glob_0000.mlf", folder / "state.list")
    assert contents(states) == expected
    corpus = st.join(x=st.read_htk(folder / "glob_0000.scp", prefix=tmp_path), y=states)
    batches = list(st.Reader(corpus, st.Frames(50_000), shuffle=False))
    assert np.array_equal(np.concatenate([batch["x"].data for batch in batches]), frames)
    (tmp_path / "Features").symlink_to(tmp_path)
    numbered = st.read_htk(shared / "data/cntk-examples/an4/ctc_glob_0000.scp", prefix=tmp_path)
    assert np.array_equal(numbered["1"]["data"], frames[368:806])
    assert not table_of(numbered).faults
