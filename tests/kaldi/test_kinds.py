"""A table's kind is guessed rightly or not at all, and a wrong one never gives labels."""

from pathlib import Path

import numpy as np
import pytest

import stoker as st
from tests.kaldi.writing import alignment, floats, integer, posterior, write_table


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(objects):
    write_table(Path("a.ark"), {f"{i:05}": stored for i, stored in enumerate(objects)})


def read(name, **options):
    return [np.asarray(record["data"]).tolist() for record in st.read_kaldi(name, **options)]


def one(value):
    return b"\0B" + (integer(value) if isinstance(value, int) else b"\4" + np.float32(value).tobytes())


@pytest.mark.parametrize("name", ["a.ark", "a.scp", "cat a.ark |"])
@pytest.mark.parametrize(
    "values", [[0, 1, 2], [0] * 2000 + [3], [-1, 0], [57_600_000, 16_000], [0.0, 0.5], [0.0] * 2000 + [-1e-9]]
)
def test_single_binary_numbers_keep_their_type(name, values):
    written(map(one, values))
    [batch] = st.Reader(st.read_kaldi(name), st.Sequences(3000), shuffle=False)
    wanted = np.array(values, np.int64 if isinstance(values[0], int) else np.float32)
    np.testing.assert_array_equal(batch["data"].data, wanted, strict=True)


@pytest.mark.parametrize(
    ("objects", "doubt"),
    [
        ([one(0), one(0)], "integers, floats or empty alignments"),
        ([one(5), one(2**30)], "integers or floats"),
        ([b"[ 7 1 ]\n", b"[ 2 0.5 3 0.5 ]\n"], "vectors or posteriors"),
    ],
)
def test_a_doubt_is_not_settled_by_guessing(objects, doubt):
    written(objects)
    with pytest.raises(st.FormatError, match=f"a.ark: the records could be {doubt}.*kind="):
        st.read_kaldi("a.ark")


def test_posteriors_of_one_frame_are_told_from_vectors_as_kaldi_prints_them():
    written([b"[ 3 1 ] \n", b"[ 0 1 ] \n"])
    assert [row["data"].toarray().tolist() for row in st.read_kaldi("a.ark")] == [
        [[0, 0, 0, 1]],
        [[1, 0, 0, 0]],
    ]
    written([b" [ 3 1 ]\n", b" [ 0 1 ]\n"])
    assert read("a.ark") == [[3, 1], [0, 1]]


@pytest.mark.parametrize(
    "first", [b"labels\n", b"1 2 x\n", b"1,2\n", b"1 2.5\n", b"3000000000\n"], ids=lambda line: line.decode()
)
def test_a_bad_first_line_turns_no_labels_into_text_or_floats(first):
    written([first, b"4\n", b"5\n"])
    with pytest.raises(st.FormatError, match=r"key '00000'.*kind="):
        read("a.ark")


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        (["12", "go on", "stop"], ["12", "go on", "stop"]),
        (["007", "07", "7"], ["007", "07", "7"]),
        (["nan", "nan"], ["nan", "nan"]),
        (["103-1240", "19-198"], ["103-1240", "19-198"]),
        ([""] * 3000 + ["1 2"], [[]] * 3000 + [[1, 2]]),
        (["[+1 2]", "[3 4]"], [[1, 2], [3, 4]]),
    ],
)
def test_most_lines_decide_between_words_and_numbers(lines, wanted):
    written(f"{line}\n".encode() for line in lines)
    assert read("a.ark") == wanted


def test_bare_carriage_returns_end_lines():
    Path("a.ark").write_bytes(b"1 5 5\r2\r3 6 6\r")
    assert read("a.ark") == [[5, 5], [], [6, 6]]


def test_a_vector_of_another_size_turns_no_ivectors_into_frames():
    written([floats(np.ones(size, np.float32)) for size in [3] * 20 + [2]])
    with pytest.raises(st.FormatError, match=r"key '00020'.*dimension 2, but the others have 3"):
        read("a.ark")


@pytest.mark.parametrize(
    ("stored", "kind"),
    [
        (posterior([[(7, 1.0)], [(8, 1.0)]]), "alignment"),
        (alignment([7, 8]), "integer"),
        (alignment([7, 8]), "float"),
        (alignment([1, 0, 0, 0, 0]), "posterior"),
    ],
)
def test_an_scp_read_as_the_wrong_kind_gives_no_labels(stored, kind):
    written([stored, stored])
    with pytest.raises(st.FormatError, match=r"a.ark, byte \d+, key '00000'"):
        st.read_kaldi("a.scp", kind=kind)


def test_an_scp_whose_text_archive_was_saved_again_gives_no_shifted_labels():
    written([b"11 12 13\n"] * 12)
    Path("a.ark").write_bytes(Path("a.ark").read_bytes().replace(b"\n", b"\r\n"))
    reader = st.Reader(st.read_kaldi("a.scp"), st.Sequences(20), on_error="skip")
    assert [batch["data"].data.tolist() for batch in reader] == [[[11, 12, 13]]]
    assert all("middle of a line" in str(error) for error in reader.stats.skipped)


def test_labels_are_asked_of_a_table_without_them():
    written([floats(np.ones(2, np.float32))])
    with pytest.raises(st.FormatError, match=r"a.ark: pdfs_from and classes"):
        st.read_kaldi("a.ark", classes=5)
