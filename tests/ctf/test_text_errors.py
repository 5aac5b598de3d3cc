import gzip

import pytest

import stoker as st
from stoker.core import faults
from stoker.formats import text_blocks
from stoker.formats.ctf import scanning
from tests.ctf.plain import cbf_bytes, contents, through_reader

STATED = {"dims": {"x": 2, "y": 3}, "sparse": {"x": False, "y": True}}
BEFORE, AFTER = "a |x 1 2 |y 0:1\n\nb |x 3 4 |y 1:1\n", "\nc |x 7 8 |y 2:1\n"
FAULTS = {
    "|x 1-2": "field 'x' is dense, so expected a number, but found '1-2'",
    "|x 1.9x": "found '1.9x'",
    "|x 1,5 2": "found '1,5'",
    "|x 1e 2": "found '1e'",
    "|x 1..2 2": "found '1..2'",
    "|x - 2": "found '-'",
    f"|x {' ' * 64}1\0 2": "found '1\\x00'",
    "|x 0:1": "found '0:1'",
    "|x 1 2 3": "field 'x' has 3 values, but its dimension is 2",
    "|y 3:1": "has the entry '3:1', but its indices go from 0 to 2",
    "|y -1:1": "has the entry '-1:1'",
    "|y 1": "field 'y' is sparse, so expected index:value, but found '1'",
    "|y 1:": "found '1:'",
    "|y :1": "found ':1'",
    "|y 1:1:1": "found '1:1:1'",
    "|y 1.0:1": "found '1.0:1'",
    "stray |# words": "the text 'stray' is outside any field",
    "": "the text 'b' is outside any field",
    "| x 1 2": "a field's name must follow its bar directly",
}


@pytest.mark.parametrize("csr", [False, True])
@pytest.mark.parametrize(("line", "words"), FAULTS.items())
def test_errors_name_the_file_line_and_key(write, line, words, csr):
    path = write(f"{BEFORE}b {line}{AFTER}")
    with pytest.raises(st.FormatError) as caught:
        through_reader(st.read_ctf(path, csr=csr, **STATED))
    assert (caught.value.file, caught.value.line, caught.value.key) == (str(path), 4, "b")
    assert words in caught.value.problem


@pytest.mark.parametrize("line", FAULTS)
def test_max_errors_leaves_out_the_sample_and_skipping_the_record(ctf, line, caplog):
    source = ctf(f"{BEFORE}b {line}{AFTER}", max_errors=1, **STATED)
    assert through_reader(source) == contents(ctf(BEFORE + AFTER))
    assert "passed over 1 errors" in caplog.text
    assert [key for key, _ in through_reader(ctf(f"{BEFORE}b {line}{AFTER}", **STATED), on_error="skip")] == [
        "a",
        "c",
    ]


def test_one_error_above_max_errors_raises_when_opening(ctf):
    with pytest.raises(st.FormatError, match=r"line 4, key '1'.*'b'.*2 errors in all, above max_errors=1"):
        ctf("0 |x a\n0 |x 1\n1 |x 1\n1 |x b\n", max_errors=1)


@pytest.mark.parametrize("token", ["1-2", "--1", "1.2.3", "-", ".", "-.", "1x", "1/2", "1:2", "é", "1\v"])
def test_a_bad_number_is_found_at_every_place_in_a_long_row(ctf, token):
    rows = ["|x " + " ".join(["10"] * i + [token] + ["-2.5"] * (49 - i)) for i in range(50)]
    source = ctf("\n".join(rows), dims={"x": 60}, sparse={"x": False})
    for record in range(50):
        with pytest.raises(st.FormatError, match=f"line {record + 1}.*expected a number"):
            source[record]


def test_extra_values_on_an_unterminated_last_line(ctf):
    with pytest.raises(st.FormatError, match=r"line 2, key '1'.*3 values"):
        contents(ctf("|x 1 2\n|x 1 2 3", dims={"x": 2}))


@pytest.mark.parametrize("max_errors", [0, 10])
def test_a_sequence_without_a_stream_is_always_an_error(ctf, max_errors):
    source = ctf("0 |x 1 |y 1\n1 |x 2\n1 |x 3\n", max_errors=max_errors)
    assert not source.streams["y"].timed
    with pytest.raises(st.FormatError, match="line 2, key '1': this sequence has no field 'y'"):
        st.Reader(source, st.Sequences(1))


def test_a_field_twice_on_a_line(ctf):
    with pytest.raises(st.FormatError, match="'x' occurs 2 times in 1 line"):
        ctf("0 |x 1 |x 2\n")
    assert contents(ctf("0 |x 1 |x 2\n", max_errors=1)) == [("0", {"x": [[1], [2]]})]  # As in CNTK.


def test_faulty_samples_do_not_sway_what_is_worked_out(ctf):
    source = ctf("|x 1 2 |y 1:1\n|x 1 2 oops |y 0:1\n|x 3 4 |y 7\n|x 5 6 |y 2:1\n")
    assert through_reader(source, on_error="skip") == [
        ("0", {"x": [[1, 2]], "y": [[0, 1, 0]]}),
        ("3", {"x": [[5, 6]], "y": [[0, 0, 1]]}),
    ]


def test_lines_are_counted_across_blocks_and_files(write, monkeypatch):
    monkeypatch.setattr(scanning, "BLOCK_BYTES", 50)
    good = "".join(f"{i // 9} |x 1\n\n" for i in range(40))
    paths = [write(good), write(good + "4 |x ?\n")]
    with pytest.raises(st.FormatError) as caught:
        through_reader(st.read_ctf(paths))
    assert (caught.value.file, caught.value.line, caught.value.key) == (str(paths[1]), 81, "4")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "the file is empty"),
        ("\n|# only this\n", "no line has a field"),
        ("1,2,3\n", "no line has a field"),
        ("|x 1\n".encode("utf-16"), "UTF-16"),
        (cbf_bytes([("x", False, [[[1]]])]), "read_cbf"),
        (gzip.compress(b"|x 1\n", mtime=0), "gzipped"),
        ("|x 1\r|x 2\r", "bare carriage return"),
        ("|x\n|x\n", "no values to tell its dimension"),
        ("My corpus\n0 |x 1\n", "line 1.*the text 'My corpus' is outside any field"),
        ("|x 1 |y 1\n0.5 |x 2 |y 2\n", "line 2, key '1': the text '0.5' is outside"),
        ("".join(f"|f{i} 1" for i in range(1001)), "more than 1000 fields"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_files_that_are_not_ctf(ctf, content, words):
    with pytest.raises(st.FormatError, match=words):
        through_reader(ctf(content))


def test_a_misspelt_field_gets_a_suggestion(ctf):
    with pytest.raises(st.FormatError, match=r"no field 'feature'.*Did you mean 'features'"):
        ctf("|features 1 |labels 0\n", ["feature", "labels"])


def test_limits(ctf, monkeypatch):
    monkeypatch.setattr(text_blocks, "MOST_LINE_BYTES", 1 << 15)
    with pytest.raises(st.FormatError, match="longer than the limit"):
        ctf("|x" + " 1" * 30_000)
    monkeypatch.setattr(faults, "MOST_FAULTS", 2)
    with pytest.raises(st.FormatError, match="line 2"):
        ctf("|x 1 |y 1\n" + "|x 1\n" * 3)


@pytest.mark.parametrize(
    "options",
    [
        {"streams": []},
        {"streams": ["|x"]},
        {"streams": {"a": "x", "b": "x"}},
        {"streams": ["x"], "dims": {"y": 1}},
        {"dims": {"z": 1}},
        {"dims": {"x": 0}},
        {"csr": ["z"]},
        {"defines_size": "z"},
        {"max_errors": -1},
        {"dtype": "int32"},
    ],
)
def test_bad_arguments(ctf, options):
    with pytest.raises(ValueError):
        ctf("|x 1 |y 1\n", **options)
