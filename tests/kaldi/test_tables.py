import gzip
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.formats.kaldi import script
from stoker.formats.kaldi.tables import archive
from tests.kaldi.writing import (
    MADE_BY_KALDI,
    alignment,
    floats,
    integer,
    matrices,
    posterior,
    printed,
    write_table,
)

FRAMES = {"a": [[(4, 0.5), (7, 0.25)], [], [(0, 1.0)]], "b": [], "c": [[(2, -1.5)], [(2, 3.0)]]}


def values(source):
    return {key: source[key]["data"] for key in source.ids}


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    for key, value in wanted.items():
        assert found[key].dtype == value.dtype and np.array_equal(found[key], value, equal_nan=True), key


def read(source, packer=None):
    """Return what a reader gives, which for pipes takes another path than `source[id]`."""
    batches = st.Reader(source, packer or st.Sequences(3), shuffle=False)
    return {key: row[:n] for batch in batches for key, row, n in zip(batch.ids, *batch["data"], strict=True)}


def table(tmp_path, records, write=floats, name="a.ark"):
    return write_table(tmp_path / name, {key: write(value) for key, value in records.items()})


@given(
    some.lists(some.tuples(some.integers(0, 300), some.sampled_from("fdt")), min_size=1, max_size=12),
    some.data(),
)
def test_mixed_matrices_whatever_the_block_size(tmp_path_factory, shapes, data):
    tmp_path, wanted = tmp_path_factory.mktemp("mixed"), matrices([2, *(n for n, _ in shapes)])
    writers = {"f": floats, "d": lambda x: floats(x.astype(np.float64)), "t": printed}
    forms = ["f", *(form for _, form in shapes)]
    scp = write_table(
        tmp_path / "a.ark", {k: writers[f](x) for (k, x), f in zip(wanted.items(), forms, strict=True)}
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_FIRST_BYTES", "_HEAD_BYTES", "_SCAN_BYTES", "_LARGE_RECORD", "TABLE_BYTES"):
            patch.setattr(archive, name, data.draw(some.integers(1, 3000)))
        patch.setattr(script, "_TEXT_BYTES", data.draw(some.integers(200, 600)))
        for name in (scp, f"ark:{tmp_path}/a.ark", f"ark,s,cs:cat {tmp_path}/a.ark |"):
            assert_same(read(st.read_kaldi(name)), wanted)


def test_compressed_forms_mixed_in_one_archive_have_kaldis_bits():
    mixed, decoded = (st.read_kaldi(MADE_BY_KALDI / name) for name in ("mixed.ark", "mixed.decoded.ark"))
    assert len(mixed) == 16
    for packer in (st.Sequences(5), st.Frames(32), st.Truncated(2, 7)):
        for a, b in zip(st.Reader(mixed, packer), st.Reader(decoded, packer), strict=True):
            assert a["data"].data.tobytes() == b["data"].data.tobytes()


@pytest.mark.parametrize("name", ["cm", "cm2", "cm3", "fm", "dm", "text", "ivector"])
def test_real_features_have_kaldis_bits(shared, kaldi_bin, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shared / "data/kaldi")
    subprocess.run(
        [kaldi_bin / "copy-feats", f"ark:en/feats/{name}.ark", f"ark:{tmp_path}/plain.ark"], check=True
    )
    for form in ("ark", "scp"):
        found = read(st.read_kaldi(f"{form}:en/feats/{name}.{form}"))
        table(tmp_path, {key: value.astype(np.float32) for key, value in found.items()})
        assert (tmp_path / "a.ark").read_bytes() == (tmp_path / "plain.ark").read_bytes()


def test_real_alignments_become_kaldis_pdfs(shared):
    folder = shared / "data/kaldi/en/ali"
    wanted = {
        key: np.array(pdfs, np.int64)
        for key, *pdfs in map(str.split, (folder / "pdf.txt").read_text().splitlines())
    }
    assert_same(read(st.read_kaldi(f"ark:{folder}/ali.*gz", pdfs_from=folder / "trans.mdl")), wanted)
    assert_same(values(st.read_kaldi(folder / "pdf.ark")), wanted)


@pytest.mark.parametrize("model", ["gmm.mdl", "gmm.txt.mdl", "chain.mdl", "chain.txt.mdl"])
def test_transition_ids_become_kaldis_pdfs(tmp_path, model):
    wanted = list(map(int, (MADE_BY_KALDI / f"{model.split('.')[0]}.pdfs").read_text().split()[1:]))
    source = st.read_kaldi(
        table(tmp_path, {"a": range(1, 10), "b": [1, 10]}, alignment), pdfs_from=MADE_BY_KALDI / model
    )
    assert source["a"]["data"].tolist() == wanted and source.streams["data"].classes == max(wanted) + 1
    with pytest.raises(st.FormatError, match=r"key 'b'.*ids 1 to 9, but this record has 10"):
        source["b"]


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "cut.mdl").write_bytes((MADE_BY_KALDI / "gmm.mdl").read_bytes()[:90])
    with pytest.raises(st.FormatError, match=r"cut.mdl.*transition model"):
        st.read_kaldi(table(tmp_path, {"a": [1, 2]}, alignment), pdfs_from=tmp_path / "cut.mdl")


def test_doubles_stay_doubles(tmp_path):
    wanted = matrices(dtype=np.float64)
    assert_same(values(st.read_kaldi(table(tmp_path, wanted))), wanted)


@pytest.mark.parametrize("write", [floats, printed])
def test_vectors_of_one_size_have_no_time_axis(tmp_path, write):
    alike = {key: value[0] for key, value in matrices().items()}
    source = st.read_kaldi(table(tmp_path, alike, write))
    assert str(source.streams["data"]) == "float32 (5)"
    assert_same(values(source), alike)
    assert st.read_kaldi(tmp_path / "a.ark", kind="frame_values").streams["data"].timed
    unlike = {key: value[:, 0].copy() for key, value in matrices().items()}
    assert_same(read(st.read_kaldi(table(tmp_path, unlike, write))), unlike)
    frames = [
        b["data"].data
        for b in st.Reader(st.read_kaldi(tmp_path / "a.ark"), st.Truncated(1, 1), shuffle=False)
    ]
    assert np.array_equal(np.ravel(frames), np.concatenate(list(unlike.values())))


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("name", ["a.scp", "a.ark", "cat a.ark |"])
def test_posteriors_are_sparse(tmp_path, monkeypatch, text, name):
    def as_text(frames):
        return ("".join(f"[ {''.join(f'{i} {w} ' for i, w in row)}] " for row in frames) + "\n").encode()

    monkeypatch.chdir(tmp_path)
    table(tmp_path, FRAMES, as_text if text else posterior)
    wanted = np.zeros((5, 8))
    for t, row in enumerate(row for frames in FRAMES.values() for row in frames):
        wanted[t, [i for i, _ in row]] = [w for _, w in row]
    [batch] = st.Reader(st.read_kaldi(name), st.Sequences(3), shuffle=False)
    assert batch["data"].lengths.tolist() == [3, 0, 2] and np.array_equal(
        batch["data"].data.toarray(), wanted
    )
    assert st.read_kaldi(name, classes=20)["c"]["data"].shape == (2, 20)
    with pytest.raises(st.FormatError, match="class 7 is outside 0 to 5"):
        st.read_kaldi(name, classes=6)["a"]


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (b"a 1 2 3 \nb \nc 7\n", [[1, 2, 3], [], [7]]),
        (b"a 7\nb 1 2\n", [[7], [1, 2]]),
        (b"\xef\xbb\xbfa\t1  2\r\n\r\nb 3 4", [[1, 2], [3, 4]]),
        (b"a " + alignment([0, 0]) + b"b " + alignment([5]), [[0, 0], [5]]),
        (b"a " + alignment([]) + b"b " + alignment([5, 1]), [[], [5, 1]]),
        (b"a 120\nb 7\n", [120, 7]),
        (b"a \0B" + integer(3) + b"b \0B" + integer(900), [3, 900]),
        (b"a 1\nb 0.25\n", [1.0, 0.25]),
        (b"a \0B\4" + np.float32(0.5).tobytes() + b"b \0B\4" + np.float32(2).tobytes(), [0.5, 2.0]),
        (b"a [ 1 2 ; 3 -inf ]\nb [ ]\n", [[[1, 2], [3, -np.inf]], []]),
        (b"a  [\r\n 1 2 \r\n 3 4 ]\r\n", [[[1, 2], [3, 4]]]),
        ("a [noise] ça va \r\nb\nc 12 o'clock\nd".encode(), ["[noise] ça va", "", "12 o'clock", ""]),
    ],
)
def test_what_a_table_holds_is_told_from_its_records(tmp_path, content, wanted):
    (tmp_path / "table").write_bytes(content)
    found = [np.asarray(value).tolist() for value in values(st.read_kaldi(tmp_path / "table")).values()]
    assert found == wanted and list(map(type, found)) == list(map(type, wanted))


@pytest.mark.parametrize("write", [floats, printed])
def test_a_keyless_file_is_one_record(tmp_path, write):
    stats = matrices([2])["utt0"]
    (tmp_path / "cmvn.ark").write_bytes(write(stats))
    (tmp_path / "a.scp").write_text(f"cmvn {tmp_path}/cmvn.ark\n")
    for name in ("cmvn.ark", "a.scp"):
        assert_same(values(st.read_kaldi(tmp_path / name)), {"cmvn": stats})


@pytest.mark.parametrize("form", ["float", "double", "text", "compressed"])
def test_ranges_include_both_ends(tmp_path, form):
    whole = st.read_kaldi(MADE_BY_KALDI / "mixed.decoded.ark")[0]["data"]
    place = f"{MADE_BY_KALDI}/mixed.ark:5"
    if form != "compressed":
        whole = whole.astype(np.float64 if form == "double" else np.float32)
        place = table(tmp_path, {"a": whole}, printed if form == "text" else floats).read_text().split()[1]
    rows = {"[2:5]": whole[2:6], "[11:11]": whole[11:], "[9:14]": whole[9:], "[:]": whole, "": whole}
    columns = {"[2:5,1:3]": whole[2:6, 1:4], "[:,2:4]": whole[:, 2:]}
    for cases in (rows, columns):
        (tmp_path / "r.scp").write_text("".join(f"k{key} {place}{key}\n" for key in cases))
        assert_same(
            read(st.read_kaldi(tmp_path / "r.scp")), {f"k{key}": value for key, value in cases.items()}
        )
    for bad in ("[9:15]", "[12:12]", "[:,0:5]"):
        (tmp_path / "r.scp").write_text(f"a {place}{bad}\n")
        with pytest.raises(st.FormatError, match="does not fit a matrix of 12 x 5"):
            st.read_kaldi(tmp_path / "r.scp")


def test_an_scp_as_people_save_it(tmp_path, monkeypatch):
    (folder := tmp_path / "données à part").mkdir()
    lines = table(folder, matrices()).read_text().replace(f"{tmp_path}/", "").splitlines()
    saved = "\ufeff" + "\r\n\r\n".join(" " + line.replace(" ", "\t ", 1) + " " for line in lines)
    (tmp_path / "feats.scp").write_text(saved, newline="")
    monkeypatch.chdir(tmp_path)
    source = st.read_kaldi("scp:feats.scp")
    monkeypatch.chdir("/")
    assert_same(values(pickle.loads(pickle.dumps(source))), matrices())
    (tmp_path / "feats.scp").write_text(saved, encoding="utf-16")
    with pytest.raises(st.FormatError, match="UTF-16"):
        st.read_kaldi(tmp_path / "feats.scp")


@pytest.mark.parametrize("line", ["lonely", "k a.ark:5[3:1]", "k a.ark:5[a:b]", "k a.ark:" + "9" * 30])
def test_a_bad_line_is_named(tmp_path, line):
    scp = table(tmp_path, matrices())
    scp.write_text(scp.read_text() + f"\n{line}\n")
    with pytest.raises(st.FormatError, match=r"a.scp, line 6"):
        st.Reader(st.read_kaldi(scp), st.Sequences(2))


def test_globs_lists_and_gzip(tmp_path):
    parts = {n: {f"u{n}-{i}": np.arange(n + i) + 1 for i in range(3)} for n in (1, 2, 10)}
    for n, records in parts.items():
        table(tmp_path, records, alignment, f"ali.{n}.ark")
        data = (tmp_path / f"ali.{n}.ark").read_bytes()
        (tmp_path / f"ali.{n}.gz").write_bytes(gzip.compress(data[:9]) + gzip.compress(data[9:]))
    wanted = parts[1] | parts[2] | parts[10]
    mixed = [f"scp:{tmp_path}/ali.1.scp", tmp_path / "ali.2.gz", f"ark:cat {tmp_path}/ali.10.ark |"]
    for tables in (
        f"ark:{tmp_path}/ali.*.gz",
        f"{tmp_path}/ali.*.ark",
        f"scp:cat {tmp_path}/ali.?.scp {tmp_path}/ali.10.scp |",
        mixed,
    ):
        assert_same(read(st.read_kaldi(tables)), wanted)
        assert_same(values(st.join(data=st.read_kaldi(tables))), wanted)
    with pytest.raises(st.FormatError, match="no file matches"):
        st.read_kaldi(f"ark:{tmp_path}/lat.*.gz")
    (tmp_path / "ali.2.gz").write_bytes((tmp_path / "ali.2.gz").read_bytes()[:-3])
    with pytest.raises(st.FormatError, match=r"ali.2.gz.*cut short"):
        len(st.read_kaldi(f"ark:{tmp_path}/ali.*.gz"))


def test_standard_input_and_named_pipes(tmp_path):
    table(tmp_path, matrices())
    program = "from stoker import *; print(*(b.ids for b in Reader(read_kaldi('ark:-'), Sequences(9), shuffle=False)))"
    done = subprocess.run(
        [sys.executable, "-c", program], input=(tmp_path / "a.ark").read_bytes(), capture_output=True
    )
    assert done.stdout.decode().strip() == str(list(matrices()))
    os.mkfifo(tmp_path / "fifo")
    with subprocess.Popen("cat a.ark > fifo", shell=True, cwd=tmp_path):
        assert_same(read(st.read_kaldi(tmp_path / "fifo")), matrices())


def test_a_failed_pipe_is_an_error_even_after_whole_records(tmp_path):
    table(tmp_path, matrices())
    for use in (read, len):
        with pytest.raises(st.StokerError, match="exit status 3"):
            use(st.read_kaldi(f"ark:cat {tmp_path}/a.ark; exit 3 |"))


def test_commands_in_an_scp_need_permission(tmp_path):
    (tmp_path / "one").write_bytes(floats(matrices()["utt0"]))
    (tmp_path / "a.scp").write_text(f"utt0 touch {tmp_path}/ran; cat {tmp_path}/one |\n")
    with pytest.raises(st.StokerError, match="allow_commands=True"):
        st.read_kaldi(tmp_path / "a.scp")
    assert not (tmp_path / "ran").exists()
    assert_same(values(st.read_kaldi(tmp_path / "a.scp", allow_commands=True)), matrices([12]))


@pytest.mark.parametrize(
    "write", [floats, printed, lambda x: alignment(range(len(x))), lambda x: posterior([[(1, 1)]] * len(x))]
)
def test_an_archive_cut_anywhere_inside_a_record_is_an_error(tmp_path, write):
    table(tmp_path, matrices([2, 2], dim=1), write)
    data = (tmp_path / "a.ark").read_bytes()
    second = data.index(b"utt1")
    for size in range(second + 1, len(data) - (write is printed), 1 if write is floats else 3):
        (tmp_path / "cut.ark").write_bytes(data[:size])
        with pytest.raises(st.FormatError, match=r"cut.ark, byte \d+, key 'ut*1?'"):
            st.read_kaldi(tmp_path / "cut.ark")
    assert list(st.read_kaldi(f"ark,p:{tmp_path}/cut.ark").ids) == ["utt0"]


def test_a_header_that_would_exhaust_memory_is_refused(tmp_path):
    for rows, columns, problem in [
        (10**6, 1000, "needs 4000000000 bytes, but only 4"),
        (2**31 - 1,) * 2 + ("impossible",),
    ]:
        (tmp_path / "a.ark").write_bytes(b"big \0BFM " + integer(rows) + integer(columns) + b"1234")
        for name in (tmp_path / "a.ark", f"ark:cat {tmp_path}/a.ark |"):
            with pytest.raises(st.FormatError, match=f"key 'big'.*{problem}"):
                read(st.read_kaldi(name))


def test_unreadable_entries_are_raised_before_training_or_skipped(tmp_path, caplog):
    scp = table(
        tmp_path, matrices() | {"wide": np.ones((2, 6), np.float32), "cut": np.ones((9, 5), np.float32)}
    )
    scp.write_text(scp.read_text() + "gone nowhere.ark:5\n")
    os.truncate(tmp_path / "a.ark", (tmp_path / "a.ark").stat().st_size - 1)
    for _ in range(2):  # The second index comes from the cache.
        source = st.read_kaldi(scp)
        with pytest.raises(st.FormatError, match=r"key 'wide'.*dimension 6, but the others have 5"):
            st.Reader(source.filter(min_frames=1), st.Sequences(2))
        with pytest.raises(st.FormatError, match=r"key 'cut'.*needs 180 bytes, but only 179"):
            source["cut"]
    reader = st.Reader(source, st.Sequences(9), on_error="skip")
    assert [sorted(batch.ids) for batch in reader] == [list(matrices())]
    assert {error.key for error in reader.stats.skipped} == {"wide", "cut", "gone"}
    assert_same(values(st.read_kaldi(f"scp,p:{scp}")), matrices())
    assert "3 unreadable records are left out" in caplog.text


def test_wrong_files_say_what_they_are(tmp_path):
    table(tmp_path, matrices())
    (tmp_path / "zipped.ark").write_bytes(gzip.compress((tmp_path / "a.ark").read_bytes()))
    (tmp_path / "egs.ark").write_bytes(b"k \0B<Nnet3ChainEg> <NumInputs> ")
    for name, problem in [
        ("scp:a.ark", "this is an archive"),
        ("ark:zipped.ark", "gzipped"),
        ("ark:egs.ark", "read_egs"),
    ]:
        with pytest.raises(st.FormatError, match=problem):
            st.read_kaldi(name.replace(":", f":{tmp_path}/"))


def test_endings_may_be_in_capitals(tmp_path):
    values = matrices()
    listed = write_table(tmp_path / "a.ark", {key: floats(value) for key, value in values.items()})
    (tmp_path / "A.SCP.GZ").write_bytes(gzip.compress(listed.read_bytes()))
    for path in (tmp_path / "A.SCP.GZ", listed.rename(tmp_path / "A.SCP")):
        np.testing.assert_array_equal(st.read_kaldi(path)["utt2"]["data"], values["utt2"])


def test_the_flag_p_keeps_the_start_of_a_cut_gzip(tmp_path, caplog):
    values = matrices([200] * 8)
    write_table(tmp_path / "a.ark", {key: floats(value) for key, value in values.items()})
    (tmp_path / "a.gz").write_bytes(gzip.compress((tmp_path / "a.ark").read_bytes())[:-5000])
    with pytest.raises(st.FormatError, match="cut short"):
        len(st.read_kaldi(tmp_path / "a.gz"))
    source = st.read_kaldi(f"ark,p:{tmp_path}/a.gz")
    streamed = [key for batch in st.Reader(source, st.Sequences(2), shuffle=False) for key in batch.ids]
    assert streamed == list(source.ids) == list(values)[:6] and "cut short" in caplog.text
