import os
import pickle
import struct
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.formats.htk import is_htk
from stoker.formats.htk.script import ScpLines, keys_of, read_scp
from stoker.io.files import Files
from stoker.source.base import table_of
from stoker.source.column import Memo, Pieces
from tests.htk.writers import CHECKSUM, USER, contents, frames_of, write, write_compressed, write_htk


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def frames(here):
    return write_htk(here / "a.htk", frames_of(10))


def read(here, text, **options):
    return st.read_htk(write(here / "list.scp", text), **options)


def test_every_form_of_line(here, frames):
    write_htk(here / "b é/c d.fb", frames[:4])
    write_htk(here / "e.fb", frames)
    text = 'x/y.mfc=a.htk[2,5]\na.htk\nz.mfc=a.htk\ne.fb[9,9]\nb é/c d.fb\n"q r" = "b é/c d.fb"[ 1, 2 ]\n'
    expected = {
        "x/y": frames[2:6],
        "a": frames,
        "z": frames,
        "e": frames[9:],
        "b é/c d": frames[:4],
        "q r": frames[1:3],
    }
    source = read(here, text)
    assert contents(source) == {key: value.tolist() for key, value in expected.items()}
    assert (source.streams["data"].rate, source.streams["data"].dtype) == (100, np.float32)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffu=a.htk[0,3]\nv=a.htk[2,9]\n",
        "u=a.htk[0,3]\r\nv=a.htk[2,9]",
        "\n\nu=a.htk[0,3]  \n \t\n  v=a.htk[2,9]\t\n\n",
        '"u=a.htk[0,3]"\n"v"="a.htk"[2,9]\n',
    ],
)
def test_lists_as_people_save_them(here, frames, text):
    assert contents(read(here, text)) == {"u": frames[:4].tolist(), "v": frames[2:].tolist()}


def test_an_extension_is_stripped_from_the_last_component_only(here, frames):
    text = "a.b/u1=a.htk\na.b/u2=a.htk\nc/u.3.mfc=a.htk\n"
    assert read(here, text).ids == ["a.b/u1", "a.b/u2", "c/u.3"]
    assert read(here, text, keys="name").ids == ["u1", "u2", "u.3"]


def test_dots_and_prefix(here, frames):
    inner = write_htk(here / "sub/a.htk", frames_of(2, seed=1)).tolist()
    odd = write_htk(here / "sub/.../a.htk", frames_of(2, seed=2)).tolist()
    scp = write(here / "sub/a.scp", "u=.../a.htk\nv=a.htk\n.../a.htk\n")
    assert contents(st.read_htk(scp)) == {"u": inner, "v": frames.tolist(), "a": inner}
    assert contents(st.read_htk(scp, prefix=here / "sub")) == {"u": odd, "v": inner, "a": odd}
    write(here / "bare.scp", "u=.../a.htk")
    assert contents(st.read_htk("bare.scp")) == {"u": frames.tolist()}


def test_globs_and_lists_of_scps_each_have_their_own_folder(here):
    expected = {}
    for n in (1, 2, 10):
        expected[f"u{n}"] = write_htk(here / f"{n}/a.htk", frames_of(n, seed=n)).tolist()
        write(here / f"{n}/a.scp", f"u{n}=.../a.htk")
    write(here / "0/a.scp", "")
    assert list(contents(st.read_htk("*/a.scp")).items()) == list(expected.items())
    assert st.read_htk(["2/a.scp", here / "1/a.scp"]).ids == ["u2", "u1"]


def test_feature_files_themselves(here):
    a, b = write_htk(here / "t/s1/u.mfc", frames_of(3)), write_compressed(here / "t/s2/u.mfc", 4)
    assert contents(st.read_htk(here / "t/*/*.mfc")) == {"s1/u": a.tolist(), "s2/u": b.tolist()}
    assert contents(st.read_htk("t/s1/u.mfc")) == {"u": a.tolist()}
    with pytest.raises(ValueError, match="prefix"):
        st.read_htk("t/s1/u.mfc", prefix="t")


def test_records_of_a_repeated_key_are_kept(here, frames):
    source = read(here, "a.htk[0,0]\na.htk[1,1]\n")
    assert (
        source.ids == ["a", "a"]
        and [record["data"].tolist() for record in source] == frames[:2, None].tolist()
    )


def test_cntk_leaves_out_all_records_of_a_repeated_key(here, frames, caplog):
    def opened(lines):
        stream = st.cntk.StreamDef(shape=frames.shape[1], scp=write(here / "list.scp", lines))
        return st.cntk.MinibatchSource(st.cntk.HTKFeatureDeserializer({"x": stream}), max_sweeps=1)

    assert opened("u.a=a.htk\nv=a.htk[1,1]\nu.b=gone.htk\nu=a.htk\n").next_minibatch(99).ids == ["v"]
    assert "3 records" in caplog.text and "['u']" in caplog.text
    with pytest.raises(st.FormatError, match="every key occurs more than once"):
        opened("u=a.htk\nu=a.htk\n")


def test_a_url_that_names_its_record_keeps_its_secrets(here):
    lines = "https://me:secret@127.0.0.1/a/u.mfc?sig=1.2&k=3[0,1]\nv=https://127.0.0.1/v.mfc?sig=4\n"
    listed = read_scp(Files.open([str(write(here / "list.scp", lines))]), 0, None)
    assert keys_of(listed.names, "path") == ["https://127.0.0.1/a/u", "v"]
    assert listed.paths == [
        "https://me:secret@127.0.0.1/a/u.mfc?sig=1.2&k=3",
        "https://127.0.0.1/v.mfc?sig=4",
    ]
    assert keys_of(ScpLines.of_files(list(listed.paths)).names, "path") == ["a/u", "v"]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("period", [0, 256, 65536, 100_000, 625])
@pytest.mark.parametrize(("count", "dim"), [(5, 3), (256, 256), (0, 1)])
def test_byte_order_is_found_with_any_period(here, order, period, count, dim):
    frames = write_htk(here / "a.htk", frames_of(count, dim), order, period=period)
    source = st.read_htk("a.htk")
    assert np.array_equal(source["a"]["data"], frames)
    assert source.streams["data"].rate == (1e7 / period if period else None)


@pytest.mark.parametrize("kind", [1, 6 | 0o100 | 0o400, 7, 8, 11, 12, USER | CHECKSUM])
def test_float_kinds(here, kind):
    frames = write_htk(here / "a.htk", frames_of(4), kind=kind)
    assert contents(st.read_htk("a.htk")) == {"a": frames.tolist()}


@pytest.mark.parametrize(("kind", "words"), [(0, "WAVEFORM"), (10, "DISCRETE"), (USER | 0o40000, "_V")])
def test_integer_kinds_are_refused(here, kind, words):
    write_htk(here / "a.htk", frames_of(4), kind=kind)
    with pytest.raises(st.FormatError, match=words):
        st.read_htk("a.htk")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Records in every encoding, and their frames."""
    folder = tmp_path_factory.mktemp("mixed")
    files = [
        write_htk(folder / "0", frames_of(12, 5), ">"),
        write_htk(folder / "1", frames_of(12, 5, seed=1), "<", USER | CHECKSUM),
        write_compressed(folder / "2", 12, 5, ">", USER | CHECKSUM),
        write_compressed(folder / "3", 12, 5, "<", seed=1),
    ]
    scp = write(folder / "a.scp", "".join(f"a{i}=.../{i}[0,8]\nb{i}=.../{i}[3,11]\n" for i in range(4)))
    return scp, [part for frames in files for part in (frames[:9], frames[3:])]


@given(some.lists(some.tuples(some.integers(0, 7), some.integers(0, 9), some.integers(0, 9)), max_size=9))
def test_any_pieces_of_any_encoding(mixed, picks):
    scp, expected = mixed
    records, a, b = np.array(picks, np.int64).reshape(-1, 3).T.copy()
    column = pickle.loads(pickle.dumps(table_of(st.read_htk(scp)).columns["data"]))
    out, _ = Pieces(records, np.minimum(a, b), abs(a - b), Memo()).gather(column)
    assert out.tolist() == [row for r, *ends in picks for row in expected[r][min(ends) : max(ends)].tolist()]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bad=gone.htk", "gone.htk, key 'bad': cannot be read"),
        ("bad=a.htk[5,10]", r"\[5,10\] is not within the file's 10 frames"),
        ("bad=a.htk[5,4]", r"\[5,4\] is not within"),
        ("bad=a.htk[999999999999999990,999999999999999999]", "is not within"),
        ("bad=wide.htk", "wide.htk, key 'bad': this file has dimension 4, .* a.htk, have dimension 3"),
        ("bad=slow.htk", "period 300000"),
        ("bad=mfcc.htk", "kind 0o6"),
        ("bad=cut.htk", "10 frames of 12 bytes, but there are only 9"),
        ("bad=huge.htk", "cut short"),
        ("bad=empty.htk", "12 bytes, but the file only 0"),
        ("bad=list.scp", "not an HTK feature file"),
        ("bad=.", "regular file"),
    ],
)
def test_a_bad_record_stops_training_before_it_starts_or_is_skipped(here, frames, line, words):
    write_htk(here / "wide.htk", frames_of(10, 4))
    write_htk(here / "slow.htk", frames, period=300_000)
    write_htk(here / "mfcc.htk", frames, kind=6)
    write(here / "cut.htk", (here / "a.htk").read_bytes()[:-1])
    write(here / "huge.htk", struct.pack(">iiHH", 2**31 - 1, 100_000, 12, USER))
    write(here / "empty.htk", "")
    source = read(here, f"{line}\nu=a.htk\nv=cut.htk[0,8]\n")
    with pytest.raises(st.FormatError, match=words):
        len(st.Reader(source, st.Sequences(2)))
    [batch] = st.Reader(source, st.Sequences(3), shuffle=False, on_error="skip")
    assert batch.ids == ["u", "v"]
    assert np.array_equal(batch["data"].data[0], frames)


def test_a_file_that_will_not_open_is_one_bad_record(here, frames, monkeypatch):
    write_htk(here / "b.htk", frames)
    stamp = Files.open

    def stamp_and_remove(paths):
        files = stamp(paths)
        if "b.htk" in files.paths:
            os.remove("b.htk")
        return files

    monkeypatch.setattr(Files, "open", stamp_and_remove)
    faults = table_of(read(here, "u=b.htk\na.htk\nv=b.htk\n")).faults
    assert {record: (error.file, error.key) for record, error in faults.items()} == {
        0: ("b.htk", "u"),
        2: ("b.htk", "v"),
    }


@pytest.mark.parametrize(
    "line", ["u=a.htk[0:3]", "u=a.htk[0,3", "u=a.htk[-1,3]", "u=a.htk[,]", "u=", "=a", "1,2]"]
)
def test_a_malformed_line_is_named(here, frames, line):
    with pytest.raises(st.FormatError, match=r"list.scp, line 3: expected logical=path"):
        read(here, f"v=a.htk\n\n{line}\n")


def test_useless_lists_raise_at_once(here):
    for text, words in [("\n", "empty"), ("u=gone.htk", "gone.htk"), ("u=a.htk".encode("utf-16"), "UTF-16")]:
        with pytest.raises(st.FormatError, match=words):
            read(here, text)


def test_a_rewritten_feature_file_is_indexed_again(here, frames):
    assert len(read(here, "a.htk")["a"]["data"]) == 10
    write_htk(here / "a.htk", frames[:3])
    assert len(st.read_htk("list.scp")["a"]["data"]) == 3


def test_htk_files_are_told_from_others(here, frames):
    texts = {"u=a.htk[0,3]": True, "a.htk": True, "u a.ark:5": False, "u a.ark:5[0:3,0:2]": False}
    texts |= {"#!MLF!#\n": False, "|x 1 2": False, "": False, "u \0BFM \4\0\0\0\0\4\0\0\0\0": False}
    assert {text: is_htk(str(write(here / "x", text))) for text in texts} == texts
    assert is_htk("a.htk") and not is_htk("gone") and not is_htk(".")


def test_files_from_kaldi(here, kaldi_bin):
    frames = np.arange(12, dtype=np.float32).reshape(4, 3) / 8
    text = "u [\n" + "\n".join(" ".join(map(str, row)) for row in frames.tolist()) + " ]\n"
    command = [kaldi_bin / "copy-feats-to-htk", "--output-dir=.", "--output-ext=fea", "ark:-"]
    subprocess.run(command, input=text.encode(), check=True, capture_output=True)
    assert contents(st.read_htk("*.fea")) == {"u": frames.tolist()}
