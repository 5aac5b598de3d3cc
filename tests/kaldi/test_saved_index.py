"""An index that is saved beside tables or egs serves every copy of their folder."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from stoker.formats.kaldi.egs import source as egs
from stoker.formats.kaldi.tables import source as tables
from stoker.io import saved_index
from stoker.io.index import saving_indexes
from stoker.io.index_file import laid_out, parse
from tests.kaldi.writing import floats, matrices, write_table

EGS = Path(__file__).parents[1] / "egs/data"
SOURCES = {
    "ark": lambda: st.read_kaldi("a.ark"),
    "scp": lambda: st.read_kaldi("a.scp"),
    "ranges": lambda: st.read_kaldi("scp,p:ranges.scp"),
    "damaged": lambda: st.read_kaldi("ark,p:cut.ark"),
    "text": lambda: st.read_kaldi("text"),
    "egs": lambda: st.read_egs("ark:plain"),
    "languages": lambda: st.read_egs("languages.scp"),
}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EGS, tmp_path / "here"))
    write_table(Path("a.ark"), {key: floats(value) for key, value in matrices((120, 300, 400, 90)).items()})
    place = Path("a.scp").read_text().split()[1]
    Path("ranges.scp").write_text(f"a {place}[1:2,1:3]\nb {place}[999:999]\nc gone.ark:5\nd a.ark:99999999\n")
    Path("cut.ark").write_bytes(Path("a.ark").read_bytes()[:-9])
    Path("text").write_text("a one two\nb\n")


def save_and_copy(name, monkeypatch):
    with saving_indexes() as written:
        SOURCES[name]()
    monkeypatch.chdir(shutil.copytree(".", "../there"))
    return Path(Path(written[0]).name)


def contents(source):
    return [(key, repr(source[key])) for key in source.ids]


@pytest.mark.parametrize("name", SOURCES)
def test_a_copy_opens_without_a_scan(name, monkeypatch, tmp_path):
    expected, saved = contents(SOURCES[name]()), save_and_copy(name, monkeypatch)
    for kind in (tables._ObjectFiles, egs._EgFiles):
        monkeypatch.setattr(kind, "build_index", None)
    assert contents(SOURCES[name]()) == expected
    assert str(tmp_path).encode() not in gzip.decompress(saved.read_bytes())


def test_a_key_that_has_changed_is_noticed_when_its_record_is_read(monkeypatch):
    save_and_copy("ark", monkeypatch)
    monkeypatch.setattr(saved_index, "_CHECKED_AT_ONCE", 0)
    Path("a.ark").write_bytes(Path("a.ark").read_bytes().replace(b"utt2 ", b"new2 "))
    with pytest.raises(st.FormatError, match="saved index"):
        SOURCES["ark"]()["utt2"]
    assert "new2" in SOURCES["ark"]().ids


@pytest.mark.parametrize(
    ("name", "array"), [("ark", "rows"), ("scp", "sizes"), ("ranges", "first_rows"), ("egs", "shape")]
)
def test_an_index_with_impossible_numbers_is_passed_by(name, array, monkeypatch, caplog):
    expected, saved = contents(SOURCES[name]()), save_and_copy(name, monkeypatch)
    header, arrays = parse(np.frombuffer(gzip.decompress(saved.read_bytes()), np.uint8))
    arrays[f"format/{array}"] = arrays[f"format/{array}"] + 2**40
    saved.write_bytes(gzip.compress(b"".join(laid_out(header, arrays))))
    assert contents(SOURCES[name]()) == expected
    assert "this saved index is not used" in caplog.text


def test_an_eg_from_a_command_is_never_cached(monkeypatch):
    first, second, *_ = Path("plain.scp").read_text().splitlines()
    Path("mixed.scp").write_text(f"a cat one |\n{second}\n")
    for line in (first, second):
        key, place = line.split()
        Path("one").write_bytes(Path("plain").read_bytes()[int(place.partition(":")[2]) :])
        found = st.read_egs("mixed.scp", allow_commands=True)["a"]["input"]
        np.testing.assert_array_equal(found, st.read_egs("ark:plain")[key]["input"])
